"""Pairs of images to verify: drawn from labelled images, or read from a `.bin` file."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from trainers.data.file_sets import FileSet
from trainers.data.protocols import Indices, Samples
from trainers.data.ragged import ByteStrings
from trainers.domains.images.dataset import Selection
from trainers.domains.images.decode import Preprocessing, Unreadable
from trainers.domains.images.files import EncodedImages
from trainers.domains.images.pickles import as_bytes, as_flags, load_plain
from trainers.errors import InputError
from trainers.seeds import Purpose, derive

_PAIRS_OF_EACH_KIND = 3000

_MAX_BIN_BYTES = 8 * 2**30


@dataclass
class Pairs:
    """Pairs of images, each of one identity or of two."""

    name: str
    images: Samples  # each image once, however many pairs it is in
    members: Indices  # (pairs, 2) positions in `images`
    same: NDArray[np.bool_]

    def among(self, images: Selection) -> "Pairs":
        """Return the pairs whose two images are both in this selection of `self.images`."""
        kept = np.isin(self.members, images.indices).all(axis=1)
        members = np.searchsorted(images.indices, self.members[kept])
        return Pairs(self.name, images, members, self.same[kept])


@dataclass
class TemplatePairs(Pairs):
    """Pairs whose `members` are templates. Each image has a template and a medium, from 0."""

    templates: Indices
    media: Indices
    detector_scores: NDArray[np.float64]


def can_draw_pairs(labels: Indices) -> bool:
    """Return whether there are two images of one identity, and two identities."""
    return 1 < len(np.unique(labels)) < len(labels)


def draw_pairs(name: str, data: Samples, labels: Indices) -> Pairs:
    """Draw matches and mismatches in turn, with no repeats, and the same under every seed."""
    by_label = np.argsort(labels, kind="stable")
    counts = np.bincount(labels)
    starts = np.cumsum(counts) - counts
    if counts.max() < 2:
        raise InputError(f"dataset.{name}: no identity has two images to make a pair of.")

    def draw(purpose: int, below: int | Indices) -> Indices:
        keys = derive(Purpose.PAIRS, purpose, np.arange(4 * _PAIRS_OF_EACH_KIND))
        return (keys >> np.uint64(1)).astype(np.int64) % below

    with_partner = np.flatnonzero(counts[labels] > 1)
    anchors = with_partner[draw(0, len(with_partner))]
    partners = by_label[starts[labels[anchors]] + draw(1, counts[labels[anchors]])]
    matches = _distinct(anchors, partners, anchors != partners)
    left, right = draw(2, len(labels)), draw(3, len(labels))
    mismatches = _distinct(left, right, labels[left] != labels[right])

    if len(mismatches) == 0:
        raise InputError(f"dataset.{name}: verification needs images of two identities.")
    count = min(len(matches), len(mismatches), _PAIRS_OF_EACH_KIND)
    pairs = np.stack([matches[:count], mismatches[:count]], axis=1)
    used, members = np.unique(pairs.ravel(), return_inverse=True)
    images = Selection(data, used, labels[used])
    return Pairs(name, images, members.reshape(-1, 2), np.tile([True, False], count))


def images_to_compare(labels: Indices, drawn: Indices, at_most: int) -> Indices:
    """Return at most this many images: those of the drawn pairs, and then whole identities."""
    others = np.delete(np.arange(len(labels)), drawn)
    by_identity = others[np.argsort(derive(Purpose.PAIRS, labels[others]), kind="stable")]
    return np.union1d(drawn, by_identity[: at_most - len(drawn)])


def _distinct(left: Indices, right: Indices, valid: NDArray[np.bool_]) -> Indices:
    """Return the valid pairs in their order, each only once."""
    low, high = np.minimum(left, right)[valid], np.maximum(left, right)[valid]
    # Each pair becomes one integer, since np.unique is far slower on rows.
    keys = low * (high.max(initial=0) + 1) + high
    first = np.sort(np.unique(keys, return_index=True)[1])
    return np.stack([low[first], high[first]], axis=1)


class _BinImages(EncodedImages):
    """The distinct images of a `.bin` file."""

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
    """Read insightface's format: a pickle of 2N encoded images, and N flags for "same"."""
    if path.stat().st_size > _MAX_BIN_BYTES:
        raise InputError(f"{path}: a .bin file may be at most {_MAX_BIN_BYTES >> 30} GiB.")
    try:
        encoded, same = _parse_bin(path.read_bytes())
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


def _parse_bin(data: bytes) -> tuple[list[bytes], list[bool]]:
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
