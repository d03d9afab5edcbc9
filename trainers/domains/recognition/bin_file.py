"""insightface's verification sets: a pickle of 2N encoded images, and N flags for "same"."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from trainers.data.file_sets import FileSet
from trainers.data.protocols import Indices
from trainers.data.ragged import ByteStrings
from trainers.domains.images.decode import Preprocessing, Unreadable
from trainers.domains.images.encoded import EncodedImages
from trainers.domains.images.pickles import as_bytes, as_flags, load_plain
from trainers.domains.recognition.pairs import Pairs
from trainers.errors import InputError

_MAX_BYTES = 8 * 2**30


class _BinImages(EncodedImages):
    remedy = "Get the file again."

    def __init__(
        self, path: Path, images: ByteStrings, members: Indices, preprocessing: Preprocessing
    ) -> None:
        super().__init__(np.zeros(len(images), np.int64), preprocessing)
        self._path, self._images, self._members = path, images, members

    def encoded(self, index: int) -> bytes:
        return self._images[index]

    def name(self, index: int) -> str:
        position = int(np.argmax(self._members == index))
        return f"image {position} (pair {position // 2})"

    def place(self, index: int) -> str:
        return f"{self._path}, {self.name(index)}, counting from 0"

    def file_sets(self) -> list[FileSet]:
        return [FileSet.at(self._path)]

    def listing(self) -> Iterable[NDArray[np.integer]]:
        return (self._images.bounds,)


def read_bin(path: Path, preprocessing: Preprocessing) -> Pairs:
    if path.stat().st_size > _MAX_BYTES:
        raise InputError(f"{path}: a .bin file may be at most {_MAX_BYTES >> 30} GiB.")
    try:
        encoded, same = _parse(path.read_bytes())
    except Unreadable as error:
        raise InputError(
            f"{path}: can't be read ({error}). A .bin file is a pickle of a list of 2N encoded "
            "images and a list of N booleans."
        ) from error
    # A third of LFW's 12,000 are repeats, which need embedding only once.
    positions: dict[bytes, int] = {}
    members = np.array([positions.setdefault(image, len(positions)) for image in encoded])
    images = _BinImages(path, ByteStrings.of(positions), members, preprocessing)
    return Pairs(path.stem, images, members.reshape(-1, 2), np.array(same))


def _parse(data: bytes) -> tuple[list[bytes], list[bool]]:
    match load_plain(data):
        case [[*images], flags]:
            same = as_flags(flags)
        case _:
            raise Unreadable("it holds something else")
    if len(images) != 2 * len(same):
        raise Unreadable(f"it has {len(images)} images and {len(same)} flags")
    if len(same) < 2:
        raise Unreadable(f"it has {len(same)} pair(s), and scoring needs two")
    return [as_bytes(image) for image in images], same
