"""Images that a table lists with their labels."""

import os
from collections.abc import Collection
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

from trainers.data.labels import refuse_lists
from trainers.data.splits import SPLIT_OF, TRAINING, existing
from trainers.data.tables.lines import place
from trainers.domains.images.decode import Preprocessing, Unreadable
from trainers.domains.images.image_files import ImageFiles
from trainers.domains.images.list_file import Listed, Purpose, parse_list, splits_in_list
from trainers.domains.images.numbering import Numbering
from trainers.domains.images.pickles import as_bytes, load_plain
from trainers.domains.images.splits import ImageSplits
from trainers.errors import InputError

_USUAL_NAMES = {
    TRAINING: ("train_list.txt", "label.txt"),
    "dataset.val_path": ("val_list.txt", "label.txt"),
    "dataset.test_path": ("test_list.txt", "label.txt"),
}
_FILES_TO_FIND_THE_FOLDER = 32
_FILES_LOOKED_FOR = 1024


class ListedImages(ImageFiles):
    def __init__(
        self, file: Path, listed: Listed, packed: bool, preprocessing: Preprocessing
    ) -> None:
        self.numbering = Numbering.of(file, listed.labels)
        super().__init__(file.parent, listed.names, self.numbering.labels(), preprocessing)
        self.class_names = listed.classes or self.numbering.class_names()
        self.labelled = listed.classes != []
        self.table, self._lines, self._packed = file, listed.lines, packed

    def line(self, index: int) -> str:
        return place(self.table or "", self._lines[index])

    def place(self, index: int) -> str:
        return f"{self.line(index)}: {self.path(index)}"

    def encoded(self, index: int) -> bytes:
        data = super().encoded(index)
        return _unpack(data) if self._packed else data

    def problem(self, index: int, cause: object) -> str:
        with suppress(Unreadable):
            if not self._packed and _unpack(super().encoded(index)):
                return f"{self.place(index)} is a packed file. Set dataset.packed=true."
        return super().problem(index, cause)


class ImageList(ImageSplits):
    def __init__(
        self, label_file: str | None = None, packed: bool = False, **settings: Any
    ) -> None:
        super().__init__(**settings)
        self._label_file, self._packed = label_file, packed

    def open(self, key: str, path: Path, purpose: Purpose = "score") -> ListedImages:
        has_own_list = purpose == "predict" or self.paths[SPLIT_OF[key]]
        file = self._list_for(key if has_own_list else TRAINING, path)
        split = None if purpose == "predict" else self.rows_for(key)
        listed = parse_list(file, "train" if key == TRAINING else purpose, self.exact_labels, split)
        if key == TRAINING and listed.classes and not (self.exact_labels or self.legacy):
            refuse_lists(listed.classes, file)
        images = ListedImages(file, listed, self._packed, self.preprocessing)
        if key == TRAINING:
            images.numbering.check_for_training(self.stated_classes(key), images.line)
        self._find_folder(images, [path, Path(self.paths["train"] or "")])
        if not self.damage.allowed:
            # Looking for millions would take too long. The test set is otherwise read only last.
            some = images.spread(_FILES_LOOKED_FOR if key == TRAINING else len(images))
            for index in chain(some, [len(images) - 1]):  # the last row may be a total
                if not images.find(index):
                    raise self.damage.refusal(images.problem(index, "there is no such file"))
        return images

    def splits_in(self, path: Path) -> Collection[str]:
        try:
            file = self._list_for(TRAINING, path)
        except InputError:  # a trained run is also used without its training list
            return ()
        return splits_in_list(file)

    def _list_for(self, key: str, path: Path) -> Path:
        if key == TRAINING and self._label_file:
            return existing("dataset.label_file", self._label_file)
        for file in (path, *(path / name for name in _USUAL_NAMES[key])):
            if file.is_file():
                return file
        setting = "dataset.label_file" if key == TRAINING else key
        raise InputError(
            f"{key}: {path} has no {' or '.join(_USUAL_NAMES[key])}. "
            f"Name the list, with {setting}=FILE."
        )

    def _find_folder(self, images: ListedImages, given: list[Path]) -> None:
        """The paths in a list start from its own split's folder, or else from training's."""
        folders = dict.fromkeys(str(path if path.is_dir() else path.parent) for path in given)
        for images.root in folders:
            if any(map(images.find, images.spread(_FILES_TO_FIND_THE_FOLDER))):
                return
        tried = " or ".join(os.path.join(folder, images.name(0)) for folder in folders)
        raise InputError(
            f"{images.line(0)}: there is no {tried}, nor others of the list. Set dataset.path to "
            "the folder that its paths start from, and dataset.label_file to the training list."
        )


def _unpack(data: bytes) -> bytes:
    """PLSC's packed file: a key and then a pickle of the image, each after its length."""
    start = 8 + int.from_bytes(data[:4], "little")
    end = start + int.from_bytes(data[start - 4 : start], "little")
    if end > len(data):
        raise Unreadable("it is cut short, or not packed as dataset.packed=true says")
    return as_bytes(load_plain(data[start:end]))
