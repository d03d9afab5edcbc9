"""Reads IJB-B and IJB-C as insightface distributes them, and aligns their faces."""

import os
import re
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from trainers.data.file_sets import FileSet
from trainers.data.protocols import Indices
from trainers.data.ragged import ByteStrings
from trainers.data.tables import Table
from trainers.domains.images.alignment import Alignment, Points
from trainers.domains.images.decode import Preprocessing
from trainers.domains.images.files import ImageFiles
from trainers.domains.recognition.pairs import TemplatePairs
from trainers.errors import InputError

_FILES = ("name_5pts_score.txt", "face_tid_mid.txt", "template_pair_label.txt")
_NUMBER = re.compile(r"[-.\d][-+.,eE\d]*")


class _Faces(ImageFiles):
    """Loose crops of faces, which are aligned by their landmarks when they are read."""

    landmarks: Points
    tables: list[Path]

    def preprocessing_of(self, index: int) -> Preprocessing:
        return Alignment(**vars(self.preprocessing), landmarks=self.landmarks[index])

    def file_sets(self) -> list[FileSet]:
        return [*super().file_sets(), *map(FileSet.at, self.tables)]


class _Meta(Table):
    """One of the three tables in the folder `meta`."""

    def __init__(self, path: Path) -> None:
        def has_numbers(row: list[str]) -> bool:
            return len([cell for cell in row if _NUMBER.fullmatch(cell)]) > 1

        super().__init__(path, has_numbers, "\t;, ")
        if not self.start:
            raise InputError(f"{path} has no row with numbers. Get the file again.")

    def faces(self, count: int) -> tuple[Indices, list[str], np.ndarray]:
        """Return the lines, the images' names, and the `count` columns of numbers after them."""
        lines, names, numbers = [], [], []
        for block, (files, *columns) in self.blocks(range(1 + count)):
            lines.append(block)
            names += [name.strip().replace("\\", "/") for name in files.to_pylist()]
            numbers.append(self.finite(block, [pc.replace_substring(x, ",", ".") for x in columns]))
        return np.concatenate(lines), names, np.hstack(numbers)

    def finite(self, lines: Indices, columns: list[pa.Array]) -> np.ndarray:
        """Return the columns as finite floats. Ids are read so too, since NumPy saves them so."""
        numbers = np.stack([self.numbers(lines, column) for column in columns])
        self.refuse(lines, ~np.isfinite(numbers).all(axis=0), "a number is not finite.")
        return numbers

    def refuse(self, lines: Indices, wrong: NDArray[np.bool_], problem: str) -> None:
        if wrong.any():
            raise self.error(lines[wrong.argmax()], problem)


def read_ijb(folder: Path, preprocessing: Preprocessing) -> TemplatePairs:
    """Read the faces, their templates and the pairs of those, and check that all agree."""
    found = list(folder.glob(f"meta/[!.]*_{_FILES[0]}"))
    if len(found) != 1:
        raise InputError(
            f"eval.targets: {folder} has {len(found)} files named meta/*_{_FILES[0]}, and an IJB "
            "folder has one. Give a folder of labelled images as dataset.val_path."
        )
    paths = [found[0].with_name(found[0].name.replace(_FILES[0], name)) for name in _FILES]
    detections, sources, pairs = map(_Meta, paths)

    lines, names, numbers = detections.faces(11)
    encoded = ByteStrings.of(map(os.fsencode, names))
    faces = _Faces(folder / "loose_crop", encoded, np.zeros(len(names), np.int64), preprocessing)
    faces.landmarks, faces.tables = (numbers[:10:2] + 1j * numbers[1:10:2]).T, paths
    detections.refuse(lines, faces.landmarks.std(axis=1) < 1e-6, "the landmarks are one point.")
    present = set(os.listdir(faces.root))  # now, and not after days of training
    missing = np.array([name not in present and not faces.find(i) for i, name in enumerate(names)])
    detections.refuse(lines, missing, f"there is no image {faces.path(int(missing.argmax()))}.")

    lines, listed, ids = sources.faces(2)
    if len(listed) != len(names):
        raise InputError(f"{paths[1]} has {len(listed)} faces, but {paths[0]} has {len(names)}.")
    differs = np.array(listed, object) != np.array(names, object)
    sources.refuse(lines, differs, f"{paths[0].name} has another image in this place.")
    sources.refuse(lines, (ids % 1).any(axis=0), "templates and media must be whole numbers.")
    (known, templates), (_, media) = (np.unique(column, return_inverse=True) for column in ids)

    members, same = [], []
    for lines, cells in pairs.blocks(range(3)):
        *sides, labels = pairs.finite(lines, cells)
        places = np.searchsorted(known[:-1], sides)
        pairs.refuse(lines, (labels != 0) & (labels != 1), "the label is neither 1 nor 0.")
        unknown = (known[places] != sides).any(axis=0)
        pairs.refuse(lines, unknown, f"{paths[1].name} has no such template.")
        members.append(places.T.astype(np.min_scalar_type(len(known))))
        same.append(labels == 1)
    if (flags := np.concatenate(same)).all() or not flags.any():
        raise InputError(f"{paths[2]}: scoring needs pairs with the label 1, and pairs with 0.")
    name = os.path.basename(os.path.abspath(folder))
    return TemplatePairs(name, faces, np.concatenate(members), flags, templates, media, numbers[10])
