"""Finds each record's offset and label, reading as few headers as the layout allows."""

import os
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainers.data.damage import Damage
from trainers.data.listing import stamp
from trainers.data.protocols import Indices
from trainers.data.tables.table import Table
from trainers.domains.images.decode import Unreadable
from trainers.domains.images.record_file import BATCH, RecordFile, image_bytes
from trainers.domains.images.scans import Arrays, Progress, cached_scan, unchanged
from trainers.errors import InputError

REMEDY = "Get the .rec and its .idx again."
_IDX_REMEDY = "Restore the file, or remove it, and the .rec is scanned instead."

_MAX_LABEL = 2**24  # above this, float32 skips whole numbers
# What stands for the label of a record that has none.
_UNREAD, _DAMAGED, _KEY_RANGE = -1, -2, -3

Labels = NDArray[np.int32]


def index_images(file: RecordFile, damage: Damage) -> tuple[Indices, Indices, Labels]:
    """The keys, offsets and labels of the images, in the order of the file."""
    idx = file.path.with_suffix(".idx")
    sources = [file.path, idx] if idx.exists() else [file.path]
    scan = _Scan(file, damage)

    def scan_anew() -> Arrays:
        stamps = np.array([stamp(os.stat(source)) for source in sources])
        return {"stamps": stamps, **(scan.indexed(idx) if idx in sources else scan.without_index())}

    found = cached_scan(file.path, scan_anew, lambda kept: unchanged(sources, kept["stamps"]))
    keys, offsets, labels = found["keys"], found["offsets"], found["labels"]
    scan.skip(keys[labels == _DAMAGED], offsets[labels == _DAMAGED])  # again, if it was cached
    return keys[labels >= 0], offsets[labels >= 0], labels[labels >= 0]


def place_of(file: RecordFile, key: int, offset: int) -> str:
    return f"{file.path}, {f'key {key}' if key >= 0 else f'the record at byte {offset}'}"


class _Scan:
    def __init__(self, file: RecordFile, damage: Damage) -> None:
        self._file, self._damage, self._progress = file, damage, Progress(file.path)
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

    def indexed(self, idx: Path) -> Arrays:
        keys, offsets = parse_idx(idx)
        labels = np.full(len(keys), _UNREAD, np.int32)
        found: Arrays = {"keys": keys, "offsets": offsets, "labels": labels}
        if (repeated := offsets[1:] == offsets[:-1]).any():
            row = repeated.argmax()
            raise InputError(
                f"{idx}: key {keys[row]} and key {keys[row + 1]} have the same offset, "
                f"{offsets[row]}. {_IDX_REMEDY}"
            )
        # The end first, so that a download that broke off is refused at once.
        last = max(0, int(np.searchsorted(offsets, self._file.size)) - 1)
        self._read(found, np.arange(last, len(keys)))
        if labels[-1] != _DAMAGED and len(next(self._file.scan_offsets(int(offsets[-1])))) > 1:
            raise InputError(f"{idx} is truncated: its .rec has further records. {_IDX_REMEDY}")
        self._infer_from_identities(found, idx)
        self._read(found, np.flatnonzero(labels == _UNREAD))
        return found

    def skip(self, keys: Indices, offsets: Indices) -> None:
        for key, offset in zip(keys, offsets, strict=True):
            try:
                self._file.record(int(offset))
                cause = "it has no image"
            except Unreadable as error:
                cause = str(error)
            place = place_of(self._file, key, offset)
            self._damage.skip(f"{place}: can't be read ({cause}). {REMEDY}")

    def _infer_from_identities(self, found: Arrays, idx: Path) -> None:
        """In insightface's layout, the labels at the two ends of an identity give all between.

        Keys above 2²⁴, which Glint360K has, are rounded in the ranges. So the headers are read
        all around each boundary, and only a stretch with one label at both ends is filled.
        """
        keys, labels = found["keys"], found["labels"]
        self._read(found, zero := np.flatnonzero(keys == 0))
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
        for start in range(0, len(rows), BATCH):
            self._progress(start, len(rows), "records")
            batch = rows[start : start + BATCH]
            batch = batch[found["labels"][batch] == _UNREAD]
            keys, offsets = found["keys"][batch], found["offsets"][batch]
            found["labels"][batch] = self._labels(keys, offsets, *self._file.heads(offsets))

    def _labels(
        self, keys: Indices, offsets: Indices, heads: NDArray[Any], damaged: NDArray[np.bool_]
    ) -> Labels:
        (first, second), empty = heads["vector"].T, image_bytes(heads) == 0
        with np.errstate(invalid="ignore"):  # damaged bytes can be any float
            is_range = (first >= 1) & (second >= np.maximum(first, 2)) & (second < 2.0**62)
            is_range &= ~damaged & empty & (heads["count"] == 2)
            written = np.where(heads["count"] > 0, first, heads["label"])
            valid = (written >= 0) & (written <= _MAX_LABEL) & (written == np.floor(written))
        damaged = damaged | (empty & ~is_range)
        self.skip(keys[damaged], offsets[damaged])
        if (wrong := ~(valid | damaged | is_range)).any():
            row = wrong.argmax()
            raise InputError(
                f"{place_of(self._file, keys[row], offsets[row])}: the label is "
                f"{written[row]:.9g}. It must be a whole number from 0 to {_MAX_LABEL}, above "
                "which the format's float32 merges classes. Renumber them, and pack the file again."
            )
        self._ranges.append(heads["vector"][is_range])
        return np.select([damaged, is_range], [_DAMAGED, _KEY_RANGE], written).astype(np.int32)


def parse_idx(idx: Path) -> tuple[Indices, Indices]:
    """Its keys and offsets, in the order of the offsets."""
    try:
        table = Table(idx, lambda row: any(map(str.isdigit, row)), "\t ", "none", max_gib=16)
        blocks = [
            [table.numbers(lines, cells, "uint64") for cells in columns]
            for lines, columns in table.blocks([0, 1])
        ]
        if not blocks or (entries := np.hstack(blocks)).max() >= 10**18:
            raise InputError(f"{idx}: expected lines of a key and an offset.")
        keys, offsets = entries.astype(np.int64)
        order = np.argsort(offsets, kind="stable")
        return keys[order], offsets[order]
    except InputError as error:
        raise InputError(f"{error} {_IDX_REMEDY}") from error


def _rounding(keys: Any) -> Any:
    """How far the true key may be from a float32."""
    return (np.spacing(keys) // 2).astype(np.int64)
