"""What the data sets that read image files share: folders, lists and RecordIO.

`EncodedImages` is the base of each of their splits. `Numbering` turns a file's integer labels into
classes, and `cached_scan` keeps the result of a long scan in the user's cache.
"""

import hashlib
import logging
import math
import os
import re
import time
import unicodedata
import uuid
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock, Timeout
from numpy.typing import NDArray
from platformdirs import user_cache_path

from trainers.data.file_sets import FileSet, stamp
from trainers.data.holdout import keys_of
from trainers.data.protocols import Indices
from trainers.data.ragged import ByteStrings
from trainers.domains.images.alignment import AlignedBy
from trainers.domains.images.dataset import LabelledImages
from trainers.domains.images.decode import (
    MAX_BYTES,
    TOO_MANY_BYTES,
    Fit,
    Preprocessing,
    UnknownRange,
    Unreadable,
    decode_image,
    fills_range,
)
from trainers.errors import DamagedSample, InputError
from trainers.seeds import Keys, Purpose, derive

log = logging.getLogger(__name__)

Arrays = dict[str, NDArray[Any]]

_CACHE_BYTES = 128 * 2**20  # a split whose decoded images fit in this is kept in memory
# The most images that are read for a fingerprint, and for the range of pixels.
_HASHED_IMAGES, _IMAGES_FOR_THE_RANGE = 1024, 64
_PATHS_AT_ONCE = 2**15

_SCAN_FORMAT = 4  # raise it when a scan comes to give other arrays
_MIN_SAMPLES = 20_000  # a shorter scan isn't worth keeping
_SECONDS_BETWEEN_REPORTS = 5


class EncodedImages(LabelledImages):
    """Images that are stored as JPEG, PNG or the like, and are decoded when they are read."""

    #: Whether the files give the images' classes.
    labelled = True
    #: Whether they give them as numbers, and not as names.
    is_numbered = False
    #: What the images are aligned by, if their list says where each object is.
    aligned_by: AlignedBy | None = None
    #: What the user can do about a damaged image.
    remedy = "Replace or remove it."

    def __init__(self, labels: Indices, preprocessing: Preprocessing) -> None:
        shape = preprocessing.shape
        self.labels, self.input_shape, self.preprocessing = labels, shape, preprocessing
        self.num_classes = int(labels.max()) + 1
        cached = len(labels) if len(labels) * math.prod(shape) <= _CACHE_BYTES else 0
        self._cache = np.empty((cached, *shape), np.uint8)
        self._is_cached = np.zeros(cached, bool)

    def encoded(self, index: int) -> bytes:
        """Return the image's bytes, or raise `Unreadable`."""
        raise NotImplementedError

    def place(self, index: int) -> str:
        """Return where the user finds this image: its file, and its line or key."""
        raise NotImplementedError

    def name(self, index: int) -> str:
        """Return what `predict` calls this image: its path from the folder, or its key."""
        return str(index)

    def name_keys(self) -> Keys:
        """Return a hash of each image's name, from which the hold-out follows."""
        return keys_of(map(self.name, range(len(self))))

    def storage(self) -> NDArray[np.int64]:
        """Return two numbers for each image: one for where it is stored, and its rough size.

        The first is the same under any path or link to the image. It is −1 for a missing one.
        """
        raise NotImplementedError

    def label(self, index: int) -> str | None:
        """Return the image's class as the files write it, or None if they give no classes."""
        if not self.labelled:
            return None
        number = self.labels[index]
        return self.class_names[number] if self.class_names else str(number)

    def written_classes(self) -> list[str]:
        """Return what the files call each class, from which a hold-out of identities follows."""
        return self.class_names or list(map(str, range(self.num_classes)))

    def listing(self) -> Iterable[NDArray[np.integer]]:
        """Return the arrays that say which images these are, for the fingerprint."""
        raise NotImplementedError

    def file_sets(self) -> list[FileSet]:
        raise NotImplementedError

    def preprocessing_of(self, index: int) -> Preprocessing:
        return self.preprocessing

    def read_images(self, indices: Indices) -> torch.Tensor:
        if len(self._cache) == 0:
            return torch.from_numpy(self._decode(indices))
        new = indices[~self._is_cached[indices]]
        self._cache[new], self._is_cached[new] = self._decode(new), True
        return torch.from_numpy(self._cache[indices])

    def read_fitted(self, indices: Indices, fits: Sequence[Fit]) -> torch.Tensor:
        return torch.from_numpy(self._decode(indices, fits))

    def fingerprint(self) -> str:
        """Hash every name and label, and the content of some evenly spaced images."""
        digest = hashlib.sha256(self.labels.data)
        for part in self.listing():
            digest.update(part.data)
        for data in self._some_encoded(_HASHED_IMAGES):
            digest.update(data)
        return digest.hexdigest()

    def evenly_spaced(self, at_most: int) -> range:
        """Return the indices of some images from all over the split."""
        return range(0, len(self), math.ceil(len(self) / at_most))

    def problem(self, index: int, cause: object) -> str:
        """Return the message for an image that can't be read."""
        return f"{self.place(index)}: can't be read ({cause}). {self.remedy}"

    def _decode(self, indices: Indices, fits: Sequence[Fit] = ()) -> NDArray[np.uint8]:
        images = np.empty((len(indices), *self.input_shape), np.uint8)
        for row, (index, fit) in enumerate(zip_longest(indices.tolist(), fits)):
            try:
                data, preprocessing = self.encoded(index), self.preprocessing_of(index)
                images[row] = decode_image(data, preprocessing, fit, lambda: self._fills_range)
            except Unreadable as error:
                raise DamagedSample(self.problem(index, error)) from error
            except UnknownRange as error:
                raise InputError(f"{self.place(index)}: {error}") from error
        return images

    @cached_property
    def _fills_range(self) -> bool:
        return any(map(fills_range, self._some_encoded(_IMAGES_FOR_THE_RANGE)))

    def _some_encoded(self, at_most: int) -> Iterator[bytes]:
        for index in self.evenly_spaced(at_most):
            with suppress(Unreadable):  # the loader decides whether to go on without it
                yield self.encoded(index)


class ImageFiles(EncodedImages):
    """Images that are each a file, named by their paths from the folder `root`."""

    #: The file that lists these images, if one does.
    table: Path | None = None
    #: If they were found by scanning the folder, a pattern for the paths that a scan takes.
    pattern = ""

    def __init__(
        self, root: Path, names: ByteStrings, labels: Indices, preprocessing: Preprocessing
    ) -> None:
        super().__init__(labels, preprocessing)
        self.root, self._names = str(root), names

    def name(self, index: int) -> str:
        return os.fsdecode(self._names[index])

    def name_keys(self) -> Keys:
        names = self._names
        # A list may spell one path as both a/1.jpg and ./a/1.jpg.
        if re.search(rb"[./]/", names.data.data):
            names = ByteStrings.of(os.path.normpath(names[index]) for index in range(len(names)))
        return keys_of_paths(names)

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
        """Return the image's file, or None. Its accents may be decomposed, as macOS stores them."""
        name = self.name(index)
        for spelling in (name, *(unicodedata.normalize(form, name) for form in ("NFC", "NFD"))):
            if os.path.isfile(path := os.path.join(self.root, spelling)):
                return path
        return None


def keys_of_paths(paths: ByteStrings) -> Keys:
    """Hash each path without its suffix, so that converting a file doesn't move it.

    A list may have 40 million, so many are hashed at once, eight bytes at a time.
    """
    keys = np.empty(len(paths), np.uint64)
    masks = np.array([256**count - 1 for count in range(9)], np.uint64)
    for first in range(0, len(paths), _PATHS_AT_ONCE):
        bounds = paths.bounds[first : first + _PATHS_AT_ONCE + 1]
        data, starts = paths.data[bounds[0] : bounds[-1]], bounds[:-1] - bounds[0]
        lengths = _ends_of_stems(data, starts, bounds[1:] - bounds[0]) - starts
        data = np.append(data, np.zeros(lengths.max() + 8, np.uint8))
        words: Keys = np.ndarray(len(data) - 7, "<u8", data, strides=(1,))
        hashes, bits = derive(Purpose.SPLIT, lengths), np.zeros(len(lengths), np.uint64)
        for offset in range(0, lengths.max(), 8):
            word = words[starts + offset] & masks[(lengths - offset).clip(0, 8)]
            hashes = np.where(lengths > offset, derive(hashes ^ word), hashes)
            bits |= word
        # Paths that are not ASCII may have accents, which macOS stores decomposed.
        rows = np.flatnonzero(bits & np.uint64(0x8080808080808080)).tolist()
        stems = (paths[first + row][: lengths[row]] for row in rows)
        hashes[rows] = keys_of(stem.decode(errors="surrogateescape") for stem in stems)
        keys[first : first + len(hashes)] = hashes
    return keys


def _ends_of_stems(data: NDArray[np.uint8], starts: Indices, ends: Indices) -> Indices:
    """Return where each path's suffix begins, or else where the path ends."""
    marks = np.append(-1, np.flatnonzero((data == ord(".")) | (data == ord("/"))))
    last = marks[marks.searchsorted(ends) - 1]
    return np.where((last > starts) & (data[last] == ord(".")), last, ends)


def _read(path: str) -> bytes:
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # a pipe would wait for its writer
    try:
        size = os.fstat(descriptor).st_size
        if size > MAX_BYTES:
            raise Unreadable(TOO_MANY_BYTES)
        return os.read(descriptor, size)
    finally:
        os.close(descriptor)


@dataclass(frozen=True)
class Numbering:
    """Maps the integer labels in a user's file to classes numbered from 0, with no gaps."""

    source: Path
    written: NDArray[np.integer]  # each sample's label, as in the file
    present: NDArray[np.integer]  # the distinct ones, in rising order

    @classmethod
    def of(cls, source: Path, written: NDArray[np.integer]) -> "Numbering":
        if len(written) == 0:
            raise InputError(f"{source} holds no images.")
        highest = int(written.max())
        if written.min() < 0 or highest >= len(written):
            return cls(source, written, np.unique(written))
        seen = np.zeros(highest + 1, bool)  # much quicker than sorting millions of labels
        seen[written] = True
        return cls(source, written, np.flatnonzero(seen))

    def labels(self) -> Indices:
        if self._has_no_gaps:
            return self.written.astype(np.int64, copy=False)
        return np.searchsorted(self.present, self.written)

    def class_names(self) -> list[str] | None:
        return None if self._has_no_gaps else [str(label) for label in self.present.tolist()]

    def check_for_training(
        self, stated: int | None, fewest: int, place: Callable[[int], str]
    ) -> None:
        """Refuse too few classes, or a number of classes other than the `stated` one.

        `stated` may count the classes that have images, or all numbers up to the highest label.
        """
        if stated is not None:
            self.check_within(stated, f"dataset.num_classes={stated}", place)
            if stated not in (len(self.present), self.present[-1] + 1):
                raise InputError(
                    f"dataset.num_classes={stated}, but {self.source} has {len(self.present)} "
                    "classes. Set it to null, or check dataset.path."
                )
        if len(self.present) < fewest:
            raise InputError(
                f"{self.source}: every image has the label {self.present[0]}, and training needs "
                "two classes."
            )

    def check_within(self, count: int, stated_by: str, place: Callable[[int], str]) -> None:
        """Refuse a label that is too high for `count` classes, numbered from 0 or from 1."""
        counts_from_one = self.present[0] == 1 and self.present[-1] == len(self.present)
        lowest = 1 if counts_from_one else 0
        if self.present[-1] >= lowest + count:
            index = int(np.argmax(self.written >= lowest + count))
            raise InputError(
                f"{place(index)}: the label {self.written[index]} is outside {lowest} to "
                f"{lowest + count - 1}, the range of {stated_by}. Correct the label or the count."
            )

    @property
    def _has_no_gaps(self) -> bool:
        return bool(self.present[-1] == len(self.present) - 1)


# Long scans of the data: their progress, and their results in the user's cache folder.


class ScanProgress:
    """Logs how far a scan has come, every few seconds."""

    def __init__(self, source: Path) -> None:
        self._source, self._reported = source, time.monotonic()

    def __call__(self, done: int, total: int, unit: str) -> None:
        if time.monotonic() - self._reported >= _SECONDS_BETWEEN_REPORTS:
            self._reported = time.monotonic()
            log.info("Scanning %s: %s of %s %s.", self._source, f"{done:,}", f"{total:,}", unit)


def unchanged(paths: Iterable[str | bytes | Path], stamps: NDArray[np.int64]) -> bool:
    """Return whether the files or folders still have these stamps."""
    return np.array_equal([stamp(os.stat(path)) for path in paths], stamps)


def cached_scan(
    source: Path,
    scan: Callable[[], Arrays],
    is_current: Callable[[Arrays], bool],
    settings: object = None,
) -> Arrays:
    """Return the result of a scan, from the cache if it is there. A faulty cache stops no run.

    Args:
        source: The file or folder that is scanned.
        scan: Returns the arrays to keep, of which "labels" has an entry for each sample.
        is_current: Tells whether arrays from the cache still describe the source.
        settings: Whatever else the result depends on.
    """
    key = os.fsencode(f"{_SCAN_FORMAT} {source.resolve()} {settings}")
    name = hashlib.sha256(key).hexdigest()[:32]
    file = user_cache_path("launcher") / "indexes" / f"{name}.npz"
    if arrays := _load_scan(file, is_current):
        return arrays
    with _scan_lock(file.parent.with_name("locks") / name, source):
        if arrays := _load_scan(file, is_current):
            return arrays
        arrays = scan()
        if len(arrays["labels"]) >= _MIN_SAMPLES:
            _save_scan(file, arrays, source)
    return arrays


def _load_scan(file: Path, is_current: Callable[[Arrays], bool]) -> Arrays | None:
    # The archive has checksums, and its readers raise many kinds of error.
    with suppress(Exception), file.open("rb") as stream, np.load(stream) as archive:
        arrays = dict(archive)
        return arrays if is_current(arrays) else None
    return None


def _save_scan(file: Path, arrays: dict[str, Any], source: Path) -> None:
    partial = file.with_suffix(f".{uuid.uuid4().hex}.npz")  # locks may not reach other nodes
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        np.savez(partial, **arrays)
        partial.replace(file)
        log.info("Kept the index of %s in %s.", source, file)
    except OSError as error:
        log.warning(
            f"Can't keep the index of {source} in {file.parent} ({error.strerror}), so each start "
            "scans again. Set XDG_CACHE_HOME to a folder that can be written."
        )
    finally:
        with suppress(OSError):
            partial.unlink()


@contextmanager
def _scan_lock(path: Path, source: Path) -> Iterator[None]:
    """Make other ranks and jobs wait for this scan. Where locks don't work, each scans."""
    # A soft lock would outlive a killed job.
    lock = FileLock(path, fallback_to_soft=False)
    with ExitStack() as stack:
        with suppress(OSError, NotImplementedError):
            try:
                stack.enter_context(lock.acquire(blocking=False))
            except Timeout:
                log.info("Waiting for another process that is scanning %s.", source)
                stack.enter_context(lock)
        yield
