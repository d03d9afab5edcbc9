"""From the integer labels in users' files to classes numbered from 0, with no gaps."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from trainers.data.protocols import Indices
from trainers.errors import InputError


@dataclass(frozen=True)
class Numbering:
    source: Path
    written: NDArray[np.integer]  # each sample's label, as in the file
    present: NDArray[np.integer]  # the distinct ones, in rising order

    @classmethod
    def of(cls, source: Path, written: NDArray[np.integer]) -> "Numbering":
        if len(written) == 0:
            raise InputError(f"{source} holds no images.")
        if not 0 <= written.min() <= (highest := int(written.max())) < len(written):
            return cls(source, written, np.unique(written))
        seen = np.zeros(highest + 1, bool)  # much quicker, for millions of labels
        seen[written] = True
        return cls(source, written, np.flatnonzero(seen))

    def labels(self) -> Indices:
        if self._is_plain:
            return self.written.astype(np.int64, copy=False)
        return np.searchsorted(self.present, self.written)

    def class_names(self) -> list[str] | None:
        return None if self._is_plain else [str(label) for label in self.present.tolist()]

    def check_for_training(self, stated: int | None, place: Callable[[int], str]) -> None:
        """`stated` may count the classes that have images, or all numbers up to the highest."""
        if stated is not None:
            self.check_within(stated, f"dataset.num_classes={stated}", place)
            if stated not in (len(self.present), self.present[-1] + 1):
                raise InputError(
                    f"dataset.num_classes={stated}, but {self.source} has {len(self.present)} "
                    "classes. Set it to null, or check dataset.path."
                )
        if len(self.present) < 2:
            raise InputError(
                f"{self.source}: every image has the label {self.present[0]}, and training needs "
                "two classes."
            )

    def check_within(self, count: int, stated_by: str, place: Callable[[int], str]) -> None:
        lowest = int(np.array_equal(self.present[[0, -1]], [1, len(self.present)]))
        if self.present[-1] >= lowest + count:
            index = int(np.argmax(self.written >= lowest + count))
            raise InputError(
                f"{place(index)}: the label {self.written[index]} is outside {lowest} to "
                f"{lowest + count - 1}, the range of {stated_by}. Correct the label or the count."
            )

    @property
    def _is_plain(self) -> bool:
        return bool(self.present[-1] == len(self.present) - 1)
