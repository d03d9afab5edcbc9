"""MXNet's RecordIO, in the layouts of insightface and of im2rec."""

import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from trainers.data.damage import Damage
from trainers.data.file_sets import FileSet
from trainers.data.splits import TRAINING
from trainers.domains.images.decode import Preprocessing, Unreadable
from trainers.domains.images.encoded import EncodedImages
from trainers.domains.images.numbering import Numbering
from trainers.domains.images.record_file import RecordFile
from trainers.domains.images.record_index import REMEDY, index_images, place_of
from trainers.domains.images.splits import ImageSplits
from trainers.errors import InputError
from trainers.seeds import Keys, Stream, derive

_USUAL_NAMES = {TRAINING: "train", "dataset.val_path": "val", "dataset.test_path": "test"}


class Records(EncodedImages):
    remedy = REMEDY

    def __init__(self, path: Path, damage: Damage, preprocessing: Preprocessing) -> None:
        self._file = RecordFile(path)
        self.keys, self._offsets, written = index_images(self._file, damage)
        self.numbering = Numbering.of(path, written)
        super().__init__(self.numbering.labels(), preprocessing)
        self.class_names = self.numbering.class_names()

    def encoded(self, index: int) -> bytes:
        labels, image = self._file.record(int(self._offsets[index]))
        # Most labels were inferred from the identities' records, and are first seen here.
        if labels[0] != (expected := int(self.numbering.written[index])):
            raise Unreadable(f"its label is {labels[0]:.9g}, and its identity's is {expected}")
        return image

    def name(self, index: int) -> str:
        return str(self.keys[index])

    def name_keys(self) -> Keys:
        return derive(Stream.SPLIT, self.keys)

    def storage(self) -> NDArray[np.int64]:
        status, order = self._file.path.stat(), np.argsort(self._offsets)
        sizes = np.empty(len(self), np.int64)
        sizes[order] = np.diff(self._offsets[order], append=status.st_size)
        places = derive(hash((status.st_dev, status.st_ino)), self._offsets)
        return np.stack([places.view(np.int64), sizes], axis=1)

    def place(self, index: int) -> str:
        return place_of(self._file, self.keys[index], self._offsets[index])

    def file_sets(self) -> list[FileSet]:
        rec, idx = self._file.path, self._file.path.with_suffix(".idx")
        return [FileSet.of(rec.parent, [rec.name, idx.name] if idx.exists() else [rec.name])]

    def listing(self) -> Iterable[NDArray[np.integer]]:
        return (self._offsets,)


class RecordIO(ImageSplits):
    def open(self, key: str, path: Path) -> Records:
        try:
            file = find_rec(key, path)
            records = Records(file, self.damage, self.preprocessing)
            if key == TRAINING:
                self._check_classes(records, file.with_name("property"))
        except (OSError, Unreadable) as error:
            raise InputError(f"{key}: can't read {path}: {error}.") from error
        return records

    def _check_classes(self, records: Records, property_file: Path) -> None:
        stated = self.stated_classes(TRAINING)
        if stated is None and property_file.is_file():
            count = _classes_in(property_file)
            stated_by = f"the {count} classes in {property_file}"
            records.numbering.check_within(count, stated_by, records.place)
        records.numbering.check_for_training(stated, records.place)


def find_rec(key: str, path: Path) -> Path:
    if not path.is_dir():
        return path.with_suffix(".rec") if path.suffix == ".idx" else path
    files = sorted(file for file in path.iterdir() if re.fullmatch(r"[^.].*\.rec", file.name))
    if (usual := path / f"{_USUAL_NAMES[key]}.rec") in files:
        return usual
    if len(files) != 1:
        names = ", ".join(file.name for file in files[:5]) or "no .rec file"
        raise InputError(f"{key}: {path} has {names}. Give the path of one .rec file.")
    return files[0]


def _classes_in(path: Path) -> int:
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        found = re.search(r'^[ \t"]*+(\d{1,18})[ \t"]*+([,;\d]|$)', file.read(4096), re.MULTILINE)
    if not found:
        raise InputError(
            f"{path}: expected 'classes,height,width'. Correct or remove it, or give "
            "dataset.num_classes."
        )
    return int(found[1])
