"""`dataset=recordio`: MXNet's RecordIO, in the layouts of insightface and of im2rec.

A `.rec` file is a series of frames. A record is one frame or several, and holds a header with its
labels and then an encoded image. The `.idx` file beside it lists each record's key and offset.
In insightface's layout, record 0 and the last ones hold no image, but a range of keys: record 0
that of the identities' records, and each of those that of one identity's images.
"""

import os
import re
import struct
import weakref
from collections.abc import Iterable, Iterator
from itertools import repeat
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trainers.data.file_sets import FileSet, stamp
from trainers.data.protocols import Damage, Indices
from trainers.data.splits import SPLIT_OF, TRAINING
from trainers.data.tables import Table
from trainers.domains.images.decode import MAX_BYTES, TOO_MANY_BYTES, Preprocessing, Unreadable
from trainers.domains.images.files import (
    Arrays,
    EncodedImages,
    Numbering,
    ScanProgress,
    cached_scan,
    unchanged,
)
from trainers.domains.images.splits import ImageSplits
from trainers.errors import InputError
from trainers.seeds import Keys, Purpose, derive

MAGIC = 0xCED7230A
BATCH = 2**15  # how many headers are read at once

_FRAME, _HEADER = struct.Struct("<II"), struct.Struct("<IfQQ")
_WHOLE, _FIRST, _MIDDLE, _LAST = range(4)  # which part of its record a frame is
_LENGTH_BITS = 29
_SEARCH_BYTES = 2**20
_SMALL_RECORD = 1024  # a run of these, such as the identities' records, is read in one piece
#: A frame's first bytes: enough for the class, or for the range of keys in an identity's record.
_HEAD = np.dtype(
    [
        ("magic", "<u4"),
        ("length", "<u4"),
        ("count", "<u4"),
        ("label", "<f4"),
        ("id", "<u8"),
        ("id2", "<u8"),
        ("vector", "<f4", 2),
    ]
)

_REMEDY = "Get the .rec and its .idx again."
_IDX_REMEDY = "Restore the file, or remove it, and the .rec is scanned instead."

_MAX_LABEL = 2**24  # above this, float32 skips whole numbers
# A scan puts these in place of the label of a record that has none.
_UNREAD, _DAMAGED, _KEY_RANGE = -1, -2, -3

Labels = NDArray[np.int32]


class Record(NamedTuple):
    labels: tuple[float, ...]  # the first is the class; at most two are read
    image: bytes


class RecordFile:
    """An open `.rec` file. It reads by position, so that forked workers can share it."""

    def __init__(self, path: Path) -> None:
        self.path, self._descriptor = path, os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        weakref.finalize(self, os.close, self._descriptor)
        self.size = os.fstat(self._descriptor).st_size

    def record(self, offset: int) -> Record:
        data = self._joined(offset)
        count, label, _, _ = _HEADER.unpack_from(data)
        labels = struct.unpack_from(f"<{min(count, 2)}f", data, _HEADER.size) or (label,)
        return Record(labels, data[_HEADER.size + 4 * count :])

    def heads(self, offsets: Indices) -> tuple[NDArray[Any], NDArray[np.bool_]]:
        """Return the start of each record, as if it had one frame, and which are damaged."""
        size, heads = _HEAD.itemsize, self._raw_heads(offsets)
        length = heads["length"].astype(np.int64)
        plain = (heads["magic"] == MAGIC) & (length >> _LENGTH_BITS == _WHOLE)
        plain &= (_image_lengths(heads) >= 0) & (offsets + _FRAME.size + length <= self.size)
        damaged = np.zeros(len(offsets), bool)
        for row in np.flatnonzero(~plain):
            try:
                data = self._joined(int(offsets[row]))
                whole = _FRAME.pack(MAGIC, len(data)) + data[:size]
                heads[row] = np.frombuffer(whole.ljust(size, b"\0"), _HEAD, 1)[0]
            except Unreadable:
                damaged[row] = True
        return heads, damaged

    def ids(self, heads: NDArray[Any], offsets: Indices) -> Indices:
        """Return the key that each record repeats in its header, or −1 where that is lost."""
        legible = (heads["magic"] == MAGIC) & (offsets + _FRAME.size + _HEADER.size <= self.size)
        return np.where(legible, heads["id"].astype(np.int64), -1)

    def scan_offsets(self, offset: int = 0) -> Iterator[Indices]:
        """Walk over the frames, and yield batches of the offsets where records should start."""
        found: list[int] = []
        last, continued = offset, False
        while offset != self.size + -self.size % 4:
            magic, flag, length = self._frame(offset)
            if magic == MAGIC:
                if not (continued and flag in (_MIDDLE, _LAST)):
                    found.append(offset)
                continued, last = flag in (_FIRST, _MIDDLE), offset
                offset += _FRAME.size + length + -length % 4
            else:
                if offset < self.size:
                    found.append(offset)
                yield np.array(found, np.int64)
                # The last length may be what is wrong. Writers keep the magic out of the data.
                found, offset = [], self._next_magic(last + 4)
            if len(found) == BATCH:
                yield np.array(found)
                found = []
        yield np.array(found, np.int64)

    def _raw_heads(self, offsets: Indices) -> NDArray[Any]:
        size = _HEAD.itemsize
        span = int(np.ptp(offsets)) + size if len(offsets) else size
        if span <= _SMALL_RECORD * len(offsets):
            start = int(offsets.min())
            data = os.pread(self._descriptor, span, start).ljust(span, b"\0")
            at_each_byte = np.ndarray(span - size + 1, f"V{size}", data, strides=(1,))
            return at_each_byte[offsets - start].view(_HEAD)
        reads = map(os.pread, repeat(self._descriptor), repeat(size), offsets.tolist())
        padded = map(bytes.ljust, reads, repeat(size), repeat(b"\0"))
        return np.frombuffer(bytearray().join(padded), _HEAD)

    def _joined(self, offset: int) -> bytes:
        """Return a record's bytes. Writers cut it into frames wherever it has the magic."""
        parts: list[bytes] = []
        position, total = offset, 0
        while True:
            magic, flag, length = self._frame(position)
            start, total = position + _FRAME.size, total + length + 4
            if offset >= self.size:
                raise Unreadable(f"its offset is {offset}, but the file ends at {self.size}")
            if start > self.size or (magic == MAGIC and start + length > self.size):
                raise Unreadable(f"the file is truncated, at byte {self.size}")
            if magic != MAGIC or flag not in ((_MIDDLE, _LAST) if parts else (_WHOLE, _FIRST)):
                what = "its next part is missing" if parts else "no record starts"
                raise Unreadable(f"{what} at offset {position}")
            if total > MAX_BYTES:
                raise Unreadable(TOO_MANY_BYTES)
            parts.append(self._read(length, start))
            if flag in (_WHOLE, _LAST):
                break
            position = start + length + -length % 4
        data = MAGIC.to_bytes(4, "little").join(parts)
        if len(data) < _HEADER.size + 4 * int.from_bytes(data[:4], "little"):
            raise Unreadable("it is shorter than its header")
        return data

    def _frame(self, offset: int) -> tuple[int, int, int]:
        """Return a frame's magic, which part of its record it is, and its length."""
        magic, word = _FRAME.unpack(self._read(_FRAME.size, offset).ljust(_FRAME.size, b"\0"))
        return magic, *divmod(word, 1 << _LENGTH_BITS)

    def _next_magic(self, start: int) -> int:
        for offset in range(start, self.size, _SEARCH_BYTES):
            data = self._read(_SEARCH_BYTES, offset)
            hits = np.flatnonzero(np.frombuffer(data, "<u4", len(data) // 4) == MAGIC)
            if len(hits):
                return offset + 4 * int(hits[0])
        return self.size + -self.size % 4

    def _read(self, count: int, offset: int) -> bytes:
        try:
            return os.pread(self._descriptor, count, offset)
        except OSError as error:
            raise Unreadable(error.strerror) from error


def _image_lengths(heads: NDArray[Any]) -> Indices:
    return heads["length"].astype(np.int64) - _HEADER.size - 4 * heads["count"].astype(np.int64)


def _index_images(file: RecordFile, damage: Damage) -> tuple[Indices, Indices, Labels]:
    """Return the keys, offsets and labels of the images, in the order of the file."""
    idx = file.path.with_suffix(".idx")
    sources = [file.path, idx] if idx.exists() else [file.path]
    scan = _Scan(file, damage)

    def scan_anew() -> Arrays:
        stamps = np.array([stamp(os.stat(source)) for source in sources])
        arrays = scan.with_index(idx) if idx in sources else scan.without_index()
        return {"stamps": stamps, **arrays}

    found = cached_scan(file.path, scan_anew, lambda kept: unchanged(sources, kept["stamps"]))
    keys, offsets, labels = found["keys"], found["offsets"], found["labels"]
    scan.skip(keys[labels == _DAMAGED], offsets[labels == _DAMAGED])  # again, if it was cached
    return keys[labels >= 0], offsets[labels >= 0], labels[labels >= 0]


def _place_of(file: RecordFile, key: int, offset: int) -> str:
    record = f"key {key}" if key >= 0 else f"the record at byte {offset}"
    return f"{file.path}, {record}"


class _Scan:
    """Finds each record's key, offset and label, reading as few headers as the layout allows."""

    def __init__(self, file: RecordFile, damage: Damage) -> None:
        self._file, self._damage, self._progress = file, damage, ScanProgress(file.path)
        self._ranges = [np.zeros((0, 2), np.float32)]

    def without_index(self) -> Arrays:
        batches = []
        for offsets in self._file.scan_offsets():
            heads, damaged = self._file.heads(offsets)
            keys = self._file.ids(heads, offsets)
            batches.append((keys, offsets, self._labels(keys, offsets, heads, damaged)))
            self._progress(int(offsets.max(initial=0)) >> 20, self._file.size >> 20, "MiB")
        columns = map(np.concatenate, zip(*batches, strict=True))
        return dict(zip(("keys", "offsets", "labels"), columns, strict=True))

    def with_index(self, idx: Path) -> Arrays:
        keys, offsets = parse_idx(idx)
        labels = np.full(len(keys), _UNREAD, np.int32)
        found: Arrays = {"keys": keys, "offsets": offsets, "labels": labels}
        repeated = offsets[1:] == offsets[:-1]
        if repeated.any():
            row = repeated.argmax()
            raise InputError(
                f"{idx}: key {keys[row]} and key {keys[row + 1]} have the same offset, "
                f"{offsets[row]}. {_IDX_REMEDY}"
            )
        # The end is read first, so that a download that broke off is refused at once.
        last = max(0, int(np.searchsorted(offsets, self._file.size)) - 1)
        self._read(found, np.arange(last, len(keys)))
        if labels[-1] != _DAMAGED and len(next(self._file.scan_offsets(int(offsets[-1])))) > 1:
            raise InputError(f"{idx} is truncated: its .rec has further records. {_IDX_REMEDY}")
        self._infer_from_identities(found, idx)
        self._read(found, np.flatnonzero(labels == _UNREAD))
        return found

    def skip(self, keys: Indices, offsets: Indices) -> None:
        """Count these records as damaged, each with its cause."""
        for key, offset in zip(keys, offsets, strict=True):
            try:
                self._file.record(int(offset))
                cause = "it has no image"
            except Unreadable as error:
                cause = str(error)
            place = _place_of(self._file, key, offset)
            self._damage.skip(f"{place}: can't be read ({cause}). {_REMEDY}")

    def _infer_from_identities(self, found: Arrays, idx: Path) -> None:
        """In insightface's layout, fill in each identity's labels from those at its two ends.

        Keys above 2²⁴, which Glint360K has, are rounded in the ranges. So the headers are read
        all around each boundary, and only a stretch with one label at both ends is filled.
        """
        keys, labels = found["keys"], found["labels"]
        zero = np.flatnonzero(keys == 0)
        self._read(found, zero)
        if labels[zero].tolist() != [_KEY_RANGE]:
            return
        first_identity = np.float32(self._file.record(int(found["offsets"][zero[0]])).labels[0])
        is_image = (keys > 0) & (keys < int(first_identity) - _rounding(first_identity))
        # Record 0 may be last in the .rec and first in the index, and so hide a missing end.
        if keys.max() + 1 == len(keys) < int(first_identity) - _rounding(first_identity):
            listed = f"{len(keys) - 1:,} of {first_identity - 1:,.0f} images"
            raise InputError(f"{idx} is truncated: it lists {listed}. {_IDX_REMEDY}")
        self._read(found, np.flatnonzero(~is_image))
        rows, ranges = np.flatnonzero(is_image), np.concatenate(self._ranges)
        starts, ends = np.sort(ranges[ranges[:, 0] < first_identity], axis=0).T
        tiled = np.array_equal(np.append(starts, first_identity), np.append(1, ends))
        if not (tiled and len(rows) and np.array_equal(keys[rows], np.arange(1, len(rows) + 1))):
            return

        boundaries = np.append(starts, first_identity).clip(max=len(rows) + 1).astype(np.float32)
        slack, probed = _rounding(boundaries), np.zeros(len(rows), bool)
        for shift in range(-slack.max() - 1, slack.max() + 1):
            near = boundaries[(-slack - 1 <= shift) & (shift <= slack)].astype(np.int64) + shift
            probed[near.clip(1, len(rows)) - 1] = True
        self._read(found, rows[probed])
        known = labels[rows[probed]]
        between = np.where((known[:-1] == known[1:]) & (known[1:] >= 0), known[1:], _UNREAD)
        unread = rows[~probed]
        inferred = between.repeat(np.diff(np.flatnonzero(probed)) - 1)
        labels[unread] = np.where(labels[unread] == _UNREAD, inferred, labels[unread])

    def _read(self, found: Arrays, rows: Indices) -> None:
        """Fill in the labels of these rows from their records' headers."""
        for start in range(0, len(rows), BATCH):
            self._progress(start, len(rows), "records")
            batch = rows[start : start + BATCH]
            batch = batch[found["labels"][batch] == _UNREAD]
            keys, offsets = found["keys"][batch], found["offsets"][batch]
            found["labels"][batch] = self._labels(keys, offsets, *self._file.heads(offsets))

    def _labels(
        self, keys: Indices, offsets: Indices, heads: NDArray[Any], damaged: NDArray[np.bool_]
    ) -> Labels:
        (first, second), empty = heads["vector"].T, _image_lengths(heads) == 0
        with np.errstate(invalid="ignore"):  # damaged bytes can be any float
            is_range = (first >= 1) & (second >= np.maximum(first, 2)) & (second < 2.0**62)
            is_range &= ~damaged & empty & (heads["count"] == 2)
            written = np.where(heads["count"] > 0, first, heads["label"])
            valid = (written >= 0) & (written <= _MAX_LABEL) & (written == np.floor(written))
        damaged = damaged | (empty & ~is_range)
        self.skip(keys[damaged], offsets[damaged])
        wrong = ~(valid | damaged | is_range)
        if wrong.any():
            row = wrong.argmax()
            raise InputError(
                f"{_place_of(self._file, keys[row], offsets[row])}: the label is "
                f"{written[row]:.9g}. It must be a whole number from 0 to {_MAX_LABEL}, above "
                "which the format's float32 merges classes. Renumber them, and pack the file again."
            )
        self._ranges.append(heads["vector"][is_range])
        return np.select([damaged, is_range], [_DAMAGED, _KEY_RANGE], written).astype(np.int32)


def parse_idx(idx: Path) -> tuple[Indices, Indices]:
    """Return the keys and offsets of an `.idx` file, in the order of the offsets."""
    try:
        table = Table(idx, lambda row: any(map(str.isdigit, row)), "\t ", "none", max_gib=16)
        blocks = [
            [table.numbers(lines, cells, "uint64") for cells in columns]
            for lines, columns in table.blocks([0, 1])
        ]
        entries = np.hstack(blocks) if blocks else None
        del blocks  # as large as the entries
        if entries is None or entries.max() >= 10**18:
            raise InputError(f"{idx}: expected lines of a key and an offset.")
        keys, offsets = entries.view(np.int64)
        order = np.argsort(offsets, kind="stable")
        return keys[order], offsets[order]
    except InputError as error:
        raise InputError(f"{error} {_IDX_REMEDY}") from error


def _rounding(keys: Any) -> Any:
    """Return how far each true key may be from the float32 that stores it."""
    return (np.spacing(keys) // 2).astype(np.int64)


class Records(EncodedImages):
    """The images of one `.rec` file."""

    remedy = _REMEDY
    is_numbered = True

    def __init__(self, path: Path, damage: Damage, preprocessing: Preprocessing) -> None:
        self._file = RecordFile(path)
        self.keys, self._offsets, written = _index_images(self._file, damage)
        self.numbering = Numbering.of(path, written)
        super().__init__(self.numbering.labels(), preprocessing)
        self.class_names = self.numbering.class_names()

    def encoded(self, index: int) -> bytes:
        labels, image = self._file.record(int(self._offsets[index]))
        # Most labels were inferred from the identities' records, and are first seen here.
        expected = int(self.numbering.written[index])
        if labels[0] != expected:
            raise Unreadable(f"its label is {labels[0]:.9g}, and its identity's is {expected}")
        return image

    def name(self, index: int) -> str:
        return str(self.keys[index])

    def name_keys(self) -> Keys:
        return derive(Purpose.SPLIT, self.keys)

    def storage(self) -> NDArray[np.int64]:
        status, order = self._file.path.stat(), np.argsort(self._offsets)
        sizes = np.empty(len(self), np.int64)
        sizes[order] = np.diff(self._offsets[order], append=status.st_size)
        places = derive(hash((status.st_dev, status.st_ino)), self._offsets)
        return np.stack([places.view(np.int64), sizes], axis=1)

    def place(self, index: int) -> str:
        return _place_of(self._file, self.keys[index], self._offsets[index])

    def file_sets(self) -> list[FileSet]:
        rec, idx = self._file.path, self._file.path.with_suffix(".idx")
        return [FileSet.of(rec.parent, [rec.name, idx.name] if idx.exists() else [rec.name])]

    def listing(self) -> Iterable[NDArray[np.integer]]:
        return (self._offsets,)


class RecordIO(ImageSplits):
    """Images in RecordIO files. A split's path is a `.rec` file, or the folder that has it."""

    option = "recordio"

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
        records.numbering.check_for_training(stated, self.fewest_classes, records.place)


def find_rec(key: str, path: Path) -> Path:
    """Return the `.rec` that a setting means by its own path, its `.idx` or its folder."""
    if not path.is_dir():
        return path.with_suffix(".rec") if path.suffix == ".idx" else path
    files = sorted(file for file in path.iterdir() if re.fullmatch(r"[^.].*\.rec", file.name))
    if key in SPLIT_OF and (usual := path / f"{SPLIT_OF[key]}.rec") in files:
        return usual
    if len(files) != 1:
        names = ", ".join(file.name for file in files[:5]) or "no .rec file"
        raise InputError(f"{key}: {path} has {names}. Give the path of one .rec file.")
    return files[0]


def _classes_in(path: Path) -> int:
    """Return the number of classes in insightface's file `property`."""
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        found = re.search(r'^[ \t"]*+(\d{1,18})[ \t"]*+([,;\d]|$)', file.read(4096), re.MULTILINE)
    if not found:
        raise InputError(
            f"{path}: expected 'classes,height,width'. Correct or remove it, or give "
            "dataset.num_classes."
        )
    return int(found[1])
