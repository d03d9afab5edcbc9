"""A series from tables."""

import logging
from collections.abc import Mapping
from functools import cached_property
from itertools import groupby
from pathlib import Path
from textwrap import shorten
from typing import Any

import numpy as np

from trainers.data.file_sets import FileSet
from trainers.data.splits import existing, overlap_error
from trainers.data.tables import split_named, unknown_split
from trainers.domains.series.series import Series, read_series
from trainers.domains.series.windows import SeriesSplits, Windows
from trainers.errors import InputError

log = logging.getLogger(__name__)

_PARTS = ("training", "validation", "test")
_SPLITS = ("train", "val", "test")
_KEYS = ("dataset.path", "dataset.val_path", "dataset.test_path")


class TimeSeries(SeriesSplits):
    def __init__(
        self,
        path: str,
        val_path: str | None,
        test_path: str | None,
        splits: list[float],
        time_column: str | None,
        columns: list[str],
        lookback: int,
        horizon: int,
        stride: int,
        date_format: str | None,
        decimal: str | None,
        run_folder: Path | None,
    ) -> None:
        super().__init__(lookback, horizon, stride, date_format, decimal)
        self._paths, self._splits = (path, val_path, test_path), splits
        self._time_column, self._columns, self._trained = time_column, columns, bool(run_folder)
        self._others: dict[int, Series] = {}

    @cached_property
    def series(self) -> Series:
        path = existing("dataset.path", self._paths[0])
        if self._trained:
            return self.read(path, to_score=True)
        found = read_series(
            path, self._time_column, self._columns, self._date_format, self._decimal
        )
        names = shorten(", ".join(found.columns), 200)
        log.info("%s: %d rows, %s apart, of %s", path.name, len(found.values), found.step, names)
        return found

    def keep_choices_of(self, metadata: Mapping[str, Any]) -> None:
        self._columns = self._columns or metadata.get("columns", [])

    def files_of(self, split: str) -> list[FileSet]:
        own = self._paths[_SPLITS.index(split)]
        return [FileSet.table(own or self._paths[0])]

    def row_counts(self) -> list[int]:
        if marked := self._marked_counts():
            return marked
        total, sizes = len(self.series.values), list(self._splits)
        for number in (1, 2):
            sizes[number] *= not self._paths[number]
        if sum(self._splits) < 2:
            held_out = [round(share * total) for share in sizes[1:]]
            counts = [total - sum(held_out), *held_out]
        elif sum(counts := [int(size) for size in sizes]) > total:
            raise InputError(
                f"dataset.splits: these are {sum(counts):,} rows, and {self._paths[0]} has "
                f"{total:,}. Give smaller counts, or shares such as [0.7,0.1,0.2]."
            )
        needs = (self.lookback + self.horizon, self.horizon, self.horizon)
        for part, size, count, needed in zip(_PARTS, sizes, counts, needs, strict=True):
            if size and count < needed:
                keys = "dataset.lookback or " * (part == "training") + "dataset.horizon"
                raise InputError(
                    f"dataset.splits: {part} gets {count:,} of the {total:,} rows of "
                    f"{self._paths[0]}, and one window takes {needed:,}. "
                    f"Give it more, or lower {keys}."
                )
        return counts

    def part(self, number: int) -> Windows | None:
        return (
            self.windows(self._other(number).values)
            if self._paths[number]
            else super().part(number)
        )

    def check_unseen(self) -> None:
        """Another file may begin with training rows, as long as it only looks back on them."""
        trained = slice(self.metadata["rows"][0])
        for number in (1, 2):
            if self.legacy or not self._paths[number]:
                continue
            other, scored = self._other(number), slice(self.lookback, None)
            _, ours, theirs = np.intersect1d(
                self.series.times[trained], other.times[scored], return_indices=True
            )
            if len(ours) and np.allclose(self.series.values[ours], other.values[scored][theirs]):
                evidence = f"{len(ours):,} of its rows have the times and values of training rows."
                raise overlap_error(_KEYS[number], evidence)

    def _other(self, number: int) -> Series:
        if number not in self._others:
            path = existing(_KEYS[number], self._paths[number] or "")
            self._others[number] = self.read(path, to_score=True)
        return self._others[number]

    def _marked_counts(self) -> list[int] | None:
        """Return the sizes of the parts, if the file's column `split` marks several."""
        cells = [] if self.legacy or self.series.splits is None else self.series.splits.to_pylist()
        named = {cell: split_named(cell) for cell in cells}
        # Without a split's name in it, the column holds something else, such as a stock's splits.
        if len(set(named.values())) < 2:
            return None
        path = self._paths[0]
        if unknown := [cell for cell, split in named.items() if not split]:
            raise InputError(f"{path} has a row where {unknown_split(unknown[0])}")
        runs = [(split, len(list(rows))) for split, rows in groupby(map(named.get, cells))]
        counts = dict(runs)
        if [split for split, _ in runs] != ["train", *(x for x in _SPLITS[1:] if x in counts)]:
            raise InputError(
                f"{path}: in the order of time, its column split must have train, then val, then "
                "test. Correct it, or rename it to cut the series by dataset.splits."
            )
        for split, count in counts.items():
            if count < (needed := self.horizon + (self.lookback if split == "train" else 0)):
                raise InputError(
                    f"{path}: its split {split} has {count:,} rows, and one window takes "
                    f"{needed:,}. Give it more, or lower dataset.lookback or dataset.horizon."
                )
        log.info("%s: its column split takes the place of dataset.splits.", path)
        return [counts.get(split, 0) for split in _SPLITS]
