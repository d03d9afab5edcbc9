"""Image files below one folder."""

import os
import unicodedata
from array import array
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from trainers.data.file_sets import FileSet
from trainers.data.holdout import keys_of_paths
from trainers.data.protocols import Indices
from trainers.data.ragged import ByteStrings
from trainers.domains.images.decode import MAX_BYTES, TOO_MANY_BYTES, Preprocessing, Unreadable
from trainers.domains.images.encoded import EncodedImages
from trainers.seeds import Keys


class ImageFiles(EncodedImages):
    #: The file that lists these images, or else a pattern for the paths that a scan would take.
    table: Path | None = None
    pattern = ""

    def __init__(
        self, root: Path, names: ByteStrings, labels: Indices, preprocessing: Preprocessing
    ) -> None:
        super().__init__(labels, preprocessing)
        self.root, self._names = str(root), names

    def name(self, index: int) -> str:
        return os.fsdecode(self._names[index])

    def name_keys(self) -> Keys:
        return keys_of_paths(self._names)

    def storage(self) -> NDArray[np.int64]:
        root, found = os.fsencode(os.path.join(self.root, "")), array("q")
        for index in range(len(self)):
            name = self._names[index]
            try:
                status = os.stat(name if name.startswith(b"/") else root + name)
                found.extend((hash((status.st_dev, status.st_ino)), status.st_size))
            except OSError:
                found.extend((-1, -1))
        return np.frombuffer(found, np.int64).reshape(-1, 2)

    def path(self, index: int) -> str:
        return os.path.join(self.root, self.name(index))

    def place(self, index: int) -> str:
        return self.path(index)

    def listing(self) -> Iterable[NDArray[np.integer]]:
        return self._names.data, self._names.bounds

    def file_sets(self) -> list[FileSet]:
        names = np.insert(self._names.data, self._names.bounds[1:], 0).tobytes()
        images = FileSet(os.path.abspath(self.root), names, pattern=self.pattern)
        return [images, FileSet.table(self.table)] if self.table else [images]

    def encoded(self, index: int) -> bytes:
        try:
            try:
                return _read(self.path(index))
            except FileNotFoundError:
                return _read(self.find(index) or self.path(index))
        except OSError as error:
            raise Unreadable(error.strerror) from error

    def find(self, index: int) -> str | None:
        """The file, if there is one. Its accents may be decomposed, as macOS stores them."""
        name = self.name(index)
        spellings = (name, *(unicodedata.normalize(form, name) for form in ("NFC", "NFD")))
        return next(filter(os.path.isfile, (os.path.join(self.root, s) for s in spellings)), None)


def _read(path: str) -> bytes:
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # a pipe would wait for its writer
    try:
        size = os.fstat(descriptor).st_size
        if size > MAX_BYTES:
            raise Unreadable(TOO_MANY_BYTES)
        return os.read(descriptor, size)
    finally:
        os.close(descriptor)
