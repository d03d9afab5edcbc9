"""Finds and reads the columns of an image list that hold five landmarks or a box."""

import re
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from trainers.data.labels import label_key
from trainers.data.tables import Table, folded
from trainers.domains.images.alignment import AlignedBy

_LANDMARKS = tuple(f"{axis}{number}" for number in range(1, 6) for axis in "xy")
_EDGES = (
    ("left", "top", "right", "bottom"),
    ("xmin", "ymin", "xmax", "ymax"),
    ("x1", "y1", "x2", "y2"),
)
_CORNER_AND_SIZE = (("x", "y", "w", "h"), ("x", "y", "width", "height"))
#: A column with such a name may hold coordinates. That only leads to a refusal.
_MAY_BE_REGION = re.compile(r"landmark|keypoint|(?<![a-z])(b?box(es)?|lmks?|kps?)(?![a-z])")
_FEWEST_COORDINATES = 4
_SMALLEST_PIXELS = 2  # coordinates that span less are shares of the image's sides

_REMEDY = (
    "To align the images, name the columns x1, y1 to x5, y5 for five landmarks, or left, top, "
    "right, bottom for a box. To ignore them, set dataset.align=false."
)


@dataclass(frozen=True)
class RegionColumns:
    """The columns of a table that say where the object is in each image."""

    table: Table
    kind: AlignedBy
    names: tuple[str, ...]

    @classmethod
    def find(cls, table: Table) -> "RegionColumns | None":
        """Return the columns of the landmarks, or else those of a box, or None."""
        names = set(map(folded, table.names))
        if names.issuperset(_LANDMARKS) and "x6" not in names:
            return cls(table, "landmarks", _LANDMARKS)
        if "x3" not in names:
            for box in (*_EDGES, *_CORNER_AND_SIZE):
                if names.issuperset(box):
                    return cls(table, "box", box)
        return None

    @property
    def positions(self) -> list[int]:
        names = list(map(folded, self.table.names))
        for name in self.names:
            # A box and landmarks may both have an x1. pandas calls the second one x1.1.
            if names.count(name) > 1 or f"{name}.1" in names:
                problem = f"two columns are called {name}. Call a box's left, top, right, bottom."
                raise self.table.error(self.table.start, problem)
        return [names.index(name) for name in self.names]

    def read(self, lines: np.ndarray, cells: list[pa.Array]) -> NDArray[np.float32]:
        """Return the `Regions.coordinates` of a block of rows."""
        with_points = (pc.replace_substring(column, ",", ".") for column in cells)
        rows = np.stack([self.table.numbers(lines, x, "float32") for x in with_points], axis=1)
        self._refuse(lines, ~np.isfinite(rows).all(axis=1), "a coordinate is not finite.")
        if self.kind == "landmarks":
            span = np.maximum(np.ptp(rows[:, ::2], axis=1), np.ptp(rows[:, 1::2], axis=1))
            problem = "the landmarks are nearly one point. Give them in pixels."
        else:
            if self.names in _CORNER_AND_SIZE:
                rows[:, 2:] += rows[:, :2]
            span = (rows[:, 2:] - rows[:, :2]).min(axis=1)
            problem = f"the box is empty, or nearly so. Give {', '.join(self.names)} in pixels."
        self._refuse(lines, span < _SMALLEST_PIXELS, problem)
        return rows

    def _refuse(self, lines: np.ndarray, wrong: NDArray[np.bool_], problem: str) -> None:
        if wrong.any():
            raise self.table.error(lines[wrong.argmax()], problem)


def refuse_unknown_coordinates(table: Table, path_column: int, known: Collection[str]) -> None:
    """Refuse a list with other columns than the `known` ones that may be landmarks or a box."""
    names = [name for name in map(folded, table.names) if name not in known]
    if names and not any(table.names):
        cells = table.head.get(table.start, [])[path_column + 1 :]
        count = sum(not isinstance(label_key(cell), str) for cell in cells)
        if count >= _FEWEST_COORDINATES:
            problem = f"{count} numbers follow the path, and the list has no header."
            raise table.error(table.start, f"{problem} {_REMEDY}")
    points = _paired(names, "x", "y") + _paired(names, "left", "top")
    sizes = _paired(names, "w", "h") + _paired(names, "width", "height")
    suspects = list(filter(_MAY_BE_REGION.search, names))
    if points and 2 * len(points + sizes) >= _FEWEST_COORDINATES:
        suspects += points
    for box in (*_EDGES, *_CORNER_AND_SIZE):
        present = [name for name in box if name in names]
        if len(present) == len(box) - 1:  # the fourth is missing or mistyped
            suspects += present
    if suspects:
        problem = f"the column {suspects[0]} may belong to landmarks or a box."
        raise table.error(table.start, f"{problem} {_REMEDY}")


def _paired(names: list[str], first: str, second: str) -> list[str]:
    """Return the names that give another column's if `first` becomes `second`, as `nose_x` may."""
    return [
        name
        for name in names
        for found in re.finditer(first, name)
        if name[: found.start()] + second + name[found.end() :] in names
    ]
