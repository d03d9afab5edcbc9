"""The data sets that cut a series into windows: from tables, or generated."""

import hashlib
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from pathlib import Path
from textwrap import shorten
from typing import Any

import numpy as np
import pandas as pd
import torch

from trainers.data.file_sets import FileSet
from trainers.data.protocols import Indices
from trainers.data.splits import KEY_OF, SplitDataset, existing, overlap_error
from trainers.data.tables import split_named, unknown_split
from trainers.domains.series.reading import Series, Values, read_series
from trainers.domains.series.times import TimeStep
from trainers.errors import InputError
from trainers.seeds import Keys, Purpose, derive, signed_uniform

log = logging.getLogger(__name__)

Batch = Mapping[str, torch.Tensor]

_PARTS = ("training", "validation", "test")
_SPLITS = ("train", "val", "test")

_SCORED_WINDOWS = 336
# A column's level, its daily and its weekly swing, and its noise.
_SYNTHETIC_COLUMNS = {
    "load": (500, 120, 40, 20),
    "price": (60, 10, 12, 3),
    "temperature": (12, 5, 1, 1),
}


@dataclass(frozen=True)
class Scaling:
    """Standardises each column by the mean and deviation of its training rows."""

    mean: Values
    std: Values

    @classmethod
    def fit(cls, values: Values) -> "Scaling":
        # Rounding leaves a constant column a tiny deviation, which must not divide it.
        constant = values.min(axis=0) == values.max(axis=0)
        std = values.std(axis=0)
        return cls(values.mean(axis=0), np.where(constant | (std == 0), 1.0, std))

    def apply(self, values: Values) -> torch.Tensor:
        """Standardise in float64, so that a large level doesn't swallow small changes."""
        return torch.from_numpy((values - self.mean) / self.std).float()

    def undo(self, scaled: torch.Tensor) -> Values:
        return scaled.double().numpy() * self.std + self.mean


class Windows:
    """Samples with `lookback` rows as "past", and the `horizon` rows after them as "future"."""

    def __init__(
        self, values: Values, scaling: Scaling, lookback: int, horizon: int, stride: int = 1
    ) -> None:
        self.values, self._lookback, self._horizon = values, lookback, horizon
        # A view: (windows, rows, columns).
        self._windows = scaling.apply(values).unfold(0, lookback + horizon, 1).mT[::stride]

    def __len__(self) -> int:
        return len(self._windows)

    def __getitem__(self, index: int) -> Batch:
        return self._parts(self._windows[index])

    def read_batch(self, indices: Indices, keys: Keys | None) -> Batch:
        return self._parts(self._windows.index_select(0, torch.from_numpy(indices)))

    def fingerprint(self) -> str:
        return hashlib.sha256(self.values.tobytes()).hexdigest()

    def _parts(self, rows: torch.Tensor) -> Batch:
        past, future = (x.contiguous() for x in rows.split([self._lookback, self._horizon], -2))
        return {"past": past, "future": future} if self._horizon else {"past": past}


class SeriesDataset(SplitDataset[Windows]):
    """One series, cut by time into training, validation and test rows."""

    def __init__(
        self, lookback: int, horizon: int, stride: int, date_format: str | None, decimal: str | None
    ) -> None:
        super().__init__()
        self.lookback, self.horizon, self._stride = lookback, horizon, stride
        self._date_format, self._decimal = date_format, decimal

    @cached_property
    def series(self) -> Series:
        raise NotImplementedError

    def row_counts(self) -> list[int]:
        """Return the numbers of training, validation and test rows."""
        raise NotImplementedError

    @cached_property
    def metadata(self) -> dict[str, Any]:
        series, rows = self.series, self.row_counts()
        scaling = Scaling.fit(series.values[: rows[0]])
        return {
            "lookback": self.lookback,
            "horizon": self.horizon,
            "time_column": series.time_column,
            "columns": series.columns,
            "time_step": series.step._asdict(),
            "rows": rows,
            "mean": scaling.mean.tolist(),
            "std": scaling.std.tolist(),
        }

    @cached_property
    def scaling(self) -> Scaling:
        return Scaling(np.array(self.metadata["mean"]), np.array(self.metadata["std"]))

    @cached_property
    def train(self) -> Windows:
        return self.windows(self.series.values[: self.metadata["rows"][0]], self._stride)

    @cached_property
    def val(self) -> Windows | None:
        return self.scored_windows("val")

    @cached_property
    def test(self) -> Windows | None:
        return self.scored_windows("test")

    def scored_windows(self, split: str) -> Windows | None:
        """Return the windows of "val" or "test", which may look back on earlier rows."""
        number = _SPLITS.index(split)
        start, count = sum(self.metadata["rows"][:number]), self.metadata["rows"][number]
        if not count:
            return None
        values = self.series.values
        if len(values) < start + count:
            raise InputError(
                f"dataset.path: this split is rows {start + 1:,} to {start + count:,}, and the "
                f"file has {len(values):,}. To score a whole file, give it as dataset.val_path "
                "or dataset.test_path."
            )
        return self.windows(values[start - self.lookback : start + count])

    def windows(self, values: Values, stride: int = 1) -> Windows:
        return Windows(values, self.scaling, self.lookback, self.horizon, stride)

    def last_past(self, values: Values) -> Windows:
        """Return the one window from which to forecast what follows `values`."""
        return Windows(values[-self.lookback :], self.scaling, self.lookback, 0)

    def read(self, path: Path, to_score: bool) -> Series:
        """Read another file, which must have the training data's columns and time step."""
        metadata = self.metadata
        needed = self.lookback + self.horizon if to_score else self.lookback
        series = read_series(
            path,
            metadata["time_column"],
            metadata["columns"],
            self._date_format,
            self._decimal,
            TimeStep(**metadata["time_step"]),
            newest=0 if to_score else needed,
        )
        if len(series.values) < needed:
            keys = "dataset.lookback plus dataset.horizon" if to_score else "dataset.lookback"
            raise InputError(
                f"{path} has {len(series.values):,} rows, and {keys} is {needed:,}. "
                "Add earlier rows."
            )
        return series


class TimeSeries(SeriesDataset):
    """A series from a table. Its validation and test rows may have files of their own."""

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
        self._path, self._sizes = path, splits
        self._own_paths = {"val": val_path, "test": test_path}
        self._time_column, self._columns, self._trained = time_column, columns, bool(run_folder)
        self._others: dict[str, Series] = {}

    @cached_property
    def series(self) -> Series:
        path = existing("dataset.path", self._path)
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
        return [FileSet.table(self._own_paths.get(split) or self._path)]

    def row_counts(self) -> list[int]:
        if marked := self._marked_counts():
            return marked
        total, sizes = len(self.series.values), list(self._sizes)
        for number, split in enumerate(_SPLITS):
            if self._own_paths.get(split):
                sizes[number] = 0
        if sum(self._sizes) < 2:  # they are shares, and not numbers of rows
            held_out = [round(share * total) for share in sizes[1:]]
            counts = [total - sum(held_out), *held_out]
        else:
            counts = [int(size) for size in sizes]
        if sum(counts) > total:
            raise InputError(
                f"dataset.splits: these are {sum(counts):,} rows, and {self._path} has "
                f"{total:,}. Give smaller counts, or shares such as [0.7,0.1,0.2]."
            )
        needs = (self.lookback + self.horizon, self.horizon, self.horizon)
        for part, size, count, needed in zip(_PARTS, sizes, counts, needs, strict=True):
            if size and count < needed:
                keys = "dataset.horizon"
                if part == "training":
                    keys = f"dataset.lookback or {keys}"
                raise InputError(
                    f"dataset.splits: {part} gets {count:,} of the {total:,} rows of "
                    f"{self._path}, and one window takes {needed:,}. "
                    f"Give it more, or lower {keys}."
                )
        return counts

    def scored_windows(self, split: str) -> Windows | None:
        if self._own_paths[split]:
            return self.windows(self._own_series(split).values)
        return super().scored_windows(split)

    def check_unseen(self) -> None:
        """Refuse a file that scores training rows. It may look back on them."""
        trained = slice(self.metadata["rows"][0])
        for split, path in self._own_paths.items():
            if self.legacy or not path:
                continue
            other, scored = self._own_series(split), slice(self.lookback, None)
            _, ours, theirs = np.intersect1d(
                self.series.times[trained], other.times[scored], return_indices=True
            )
            if len(ours) and np.allclose(self.series.values[ours], other.values[scored][theirs]):
                evidence = f"{len(ours):,} of its rows have the times and values of training rows."
                raise overlap_error(KEY_OF[split], evidence)

    def _own_series(self, split: str) -> Series:
        """Return the series in the file that is given for "val" or "test"."""
        if split not in self._others:
            path = existing(KEY_OF[split], self._own_paths[split] or "")
            self._others[split] = self.read(path, to_score=True)
        return self._others[split]

    def _marked_counts(self) -> list[int] | None:
        """Return the sizes of the parts, if the file's column `split` marks several."""
        if self.legacy or self.series.split_cells is None:
            return None
        cells = self.series.split_cells.to_pylist()
        named = {cell: split_named(cell) for cell in cells}
        # Without a split's name in it, the column holds something else, such as a stock's splits.
        if len(set(named.values())) < 2:
            return None
        path = self._path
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
            needed = self.horizon + (self.lookback if split == "train" else 0)
            if count < needed:
                raise InputError(
                    f"{path}: its split {split} has {count:,} rows, and one window takes "
                    f"{needed:,}. Give it more, or lower dataset.lookback or dataset.horizon."
                )
        log.info("%s: its column split takes the place of dataset.splits.", path)
        return [counts.get(split, 0) for split in _SPLITS]


class SyntheticSeries(SeriesDataset):
    """A generated hourly series with daily and weekly cycles, the same under every seed."""

    def __init__(
        self,
        num_samples: int,
        lookback: int,
        horizon: int,
        stride: int,
        date_format: str | None,
        decimal: str | None,
    ) -> None:
        super().__init__(lookback, horizon, stride, date_format, decimal)
        self._span = (num_samples - 1) * stride

    def row_counts(self) -> list[int]:
        scored = self.horizon + _SCORED_WINDOWS - 1
        return [self._span + self.lookback + self.horizon, scored, scored]

    @cached_property
    def series(self) -> Series:
        hours, phases = np.arange(sum(self.row_counts())), np.arange(len(_SYNTHETIC_COLUMNS))
        level, daily, weekly, noise = np.array(list(_SYNTHETIC_COLUMNS.values())).T
        days = 2 * np.pi * hours[:, None] / 24
        values = level + daily * np.sin(days + phases) + weekly * np.sin(days / 7 + 2 * phases)
        values += (
            noise
            * signed_uniform(derive(Purpose.VARIATION, hours), len(_SYNTHETIC_COLUMNS)).numpy()
        )
        # Rounded, since the last bit of a sine differs between machines.
        end = pd.Timestamp("2024-12-31 23:00")
        return Series(
            "date", list(_SYNTHETIC_COLUMNS), values.round(2), TimeStep(3600, "second"), end
        )
