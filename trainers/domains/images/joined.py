"""Several image data sets as one, for `dataset.path=[A,B]`."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from itertools import accumulate, chain
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from trainers.data.file_sets import FileSet
from trainers.data.labels import merge_labels
from trainers.data.protocols import Indices
from trainers.data.splits import TRAINING
from trainers.domains.images.decode import Preprocessing
from trainers.domains.images.files import EncodedImages
from trainers.errors import InputError
from trainers.seeds import Keys

#: Many data sets have a file or a folder of such a name, so the folder above tells them apart.
_USUAL_NAMES = ("train", "train_list", "label", "images")


def data_set_name(path: Path) -> str:
    """Return what a data set is called, whichever others it is used with."""
    names = (path.name if path.is_dir() else path.stem, *(folder.name for folder in path.parents))
    return next(name for name in names if name.lower() not in _USUAL_NAMES)


class JoinedImages(EncodedImages):
    """The images of several data sets, one set after the other.

    Args:
        parts: The name of each data set, and its images.
        shares_classes: Whether a label means the same class in all of them. Otherwise each class
            is called NAME/LABEL.
        exact_labels: Each spelling of a shared label is a class of its own.
    """

    def __init__(
        self, parts: Sequence[tuple[str, EncodedImages]], shares_classes: bool, exact_labels: bool
    ) -> None:
        self._names, self._parts = [name for name, _ in parts], [part for _, part in parts]
        self._starts = [0, *accumulate(map(len, self._parts))]
        self._written = [part.written_classes() for part in self._parts]
        self._shares_classes = shares_classes
        classes, numbers = self._shared(exact_labels) if shares_classes else self._kept_apart()
        labels = [own[part.labels] for own, part in zip(numbers, self._parts, strict=True)]
        super().__init__(np.concatenate(labels), self._parts[0].preprocessing)
        self.class_names = classes
        self.aligned_by = next(filter(None, (part.aligned_by for part in self._parts)), None)

    def _shared(self, exact: bool) -> tuple[list[str], list[Indices]]:
        """Return the names of all classes, and for each data set the numbers of its own."""
        merged = merge_labels(chain(*self._written), TRAINING, exact)
        classes = sorted(set(merged.values()))
        if all(map(str.isdecimal, classes)):
            classes.sort(key=int)
        number_of = {name: number for number, name in enumerate(classes)}
        return classes, [np.array([number_of[merged[x]] for x in own]) for own in self._written]

    def _kept_apart(self) -> tuple[list[str], list[Indices]]:
        """Return the names of all classes, and for each data set the numbers of its own."""
        classes: list[str] = []
        numbers = []
        for name, own in zip(self._names, self._written, strict=True):
            if self._names.count(name) > 1:
                raise InputError(
                    f"{TRAINING}: two of these are called {name}, so their identities would get "
                    "the same names. Rename one, or give it through a link of another name."
                )
            numbers.append(len(classes) + np.arange(len(own)))
            classes += [f"{name}/{label}" for label in own]
        return classes, numbers

    def parts_kept_apart(self) -> dict[str, EncodedImages]:
        """Return the data sets by name, or none if they share their classes."""
        return {} if self._shares_classes else dict(zip(self._names, self._parts, strict=True))

    def written_classes(self) -> list[str]:
        return super().written_classes() if self._shares_classes else [*chain(*self._written)]

    def _locate(self, index: int) -> tuple[EncodedImages, int]:
        """Return the data set that has this image, and the image's position in it."""
        number = bisect_right(self._starts, index) - 1
        return self._parts[number], index - self._starts[number]

    def encoded(self, index: int) -> bytes:
        part, position = self._locate(index)
        return part.encoded(position)

    def preprocessing_of(self, index: int) -> Preprocessing:
        part, position = self._locate(index)
        return part.preprocessing_of(position)

    def place(self, index: int) -> str:
        part, position = self._locate(index)
        return part.place(position)

    def problem(self, index: int, cause: object) -> str:
        part, position = self._locate(index)
        return part.problem(position, cause)

    def name(self, index: int) -> str:
        part, position = self._locate(index)
        return f"{self._names[self._parts.index(part)]}/{part.name(position)}"

    def name_keys(self) -> Keys:
        # Without the data sets' names, so that each has the hold-out that it would have alone.
        return np.concatenate([part.name_keys() for part in self._parts])

    def storage(self) -> NDArray[np.int64]:
        return np.concatenate([part.storage() for part in self._parts])

    def listing(self) -> Iterable[NDArray[np.integer]]:
        return [array for part in self._parts for array in part.listing()]

    def file_sets(self) -> list[FileSet]:
        return [files for part in self._parts for files in part.file_sets()]
