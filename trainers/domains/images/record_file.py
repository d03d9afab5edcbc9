"""The frames and records of an MXNet `.rec` file."""

import os
import struct
import weakref
from collections.abc import Iterator
from itertools import repeat
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trainers.data.protocols import Indices
from trainers.domains.images.decode import MAX_BYTES, TOO_MANY_BYTES, Unreadable

MAGIC = 0xCED7230A
BATCH = 2**15

_FRAME, _HEADER = struct.Struct("<II"), struct.Struct("<IfQQ")
_WHOLE, _FIRST, _MIDDLE, _LAST = range(4)
_LENGTH_BITS = 29
_SEARCH_BYTES = 2**20
_SMALL_RECORD = 1024  # a run of these, such as the identities' records, is read in one piece
#: A frame's first bytes: enough for the class, or for the range of keys in an identity's record.
_HEAD = np.dtype(
    [
        *(("magic", "<u4"), ("length", "<u4"), ("count", "<u4"), ("label", "<f4")),
        *(("id", "<u8"), ("id2", "<u8"), ("vector", "<f4", 2)),
    ]
)


class Record(NamedTuple):
    labels: tuple[float, ...]  # the first is the class; at most two are read
    image: bytes


class RecordFile:
    """Reads by position, so that forked workers can share the descriptor."""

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
        """The start of each record, as if it had one frame, and which records are damaged."""
        size, heads = _HEAD.itemsize, self._raw_heads(offsets)
        length = heads["length"].astype(np.int64)
        plain = (heads["magic"] == MAGIC) & (length >> _LENGTH_BITS == _WHOLE)
        plain &= (image_bytes(heads) >= 0) & (offsets + _FRAME.size + length <= self.size)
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
        """Writers repeat a record's key in its header. It is −1 where that is lost."""
        legible = (heads["magic"] == MAGIC) & (offsets + _FRAME.size + _HEADER.size <= self.size)
        return np.where(legible, heads["id"].astype(np.int64), -1)

    def scan_offsets(self, offset: int = 0) -> Iterator[Indices]:
        """Batches of the offsets where records start, or should, for a file with no index."""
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
                yield np.array(found + [offset] * (offset < self.size), np.int64)
                # The last length may be what is wrong. Writers keep the magic out of the data.
                found, offset = [], self._next_magic(last + 4)
            if len(found) == BATCH:
                yield np.array(found)
                found = []
        yield np.array(found, np.int64)

    def _raw_heads(self, offsets: Indices) -> NDArray[Any]:
        size = _HEAD.itemsize
        if len(offsets) and (span := int(np.ptp(offsets)) + size) <= _SMALL_RECORD * len(offsets):
            start = int(offsets.min())
            data = os.pread(self._descriptor, span, start).ljust(span, b"\0")
            at_each_byte = np.ndarray(span - size + 1, f"V{size}", data, strides=(1,))
            return at_each_byte[offsets - start].view(_HEAD)
        reads = map(os.pread, repeat(self._descriptor), repeat(size), offsets.tolist())
        padded = map(bytes.ljust, reads, repeat(size), repeat(b"\0"))
        return np.frombuffer(bytearray().join(padded), _HEAD)

    def _joined(self, offset: int) -> bytes:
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
        magic, word = _FRAME.unpack(self._read(_FRAME.size, offset).ljust(_FRAME.size, b"\0"))
        return magic, *divmod(word, 1 << _LENGTH_BITS)

    def _next_magic(self, start: int) -> int:
        for offset in range(start, self.size, _SEARCH_BYTES):
            data = self._read(_SEARCH_BYTES, offset)
            if len(hits := np.flatnonzero(np.frombuffer(data, "<u4", len(data) // 4) == MAGIC)):
                return offset + 4 * int(hits[0])
        return self.size + -self.size % 4

    def _read(self, count: int, offset: int) -> bytes:
        try:
            return os.pread(self._descriptor, count, offset)
        except OSError as error:
            raise Unreadable(error.strerror) from error


def image_bytes(heads: NDArray[Any]) -> Indices:
    return heads["length"].astype(np.int64) - _HEADER.size - 4 * heads["count"].astype(np.int64)
