"""The samples of a series, and the base of the data sets that cut them."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from trainers.data.protocols import Indices
from trainers.data.splits import SplitDataset
from trainers.domains.series.numbers import Values
from trainers.domains.series.series import Series, read_series
from trainers.domains.series.steps import Step
from trainers.errors import InputError
from trainers.seeds import Keys

Batch = Mapping[str, torch.Tensor]


@dataclass(frozen=True)
class Scaling:
    mean: Values
    std: Values

    @classmethod
    def fit(cls, values: Values) -> "Scaling":
        # Rounding leaves a constant column a tiny deviation, which must not divide it.
        constant = values.min(axis=0) == values.max(axis=0)
        std = values.std(axis=0)
        return cls(values.mean(axis=0), np.where(constant | (std == 0), 1.0, std))

    def apply(self, values: Values) -> torch.Tensor:
        """In float64 first, so that a large level doesn't swallow small changes."""
        return torch.from_numpy((values - self.mean) / self.std).float()

    def undo(self, scaled: torch.Tensor) -> Values:
        return scaled.double().numpy() * self.std + self.mean


class Windows:
    """Each is "past", of `lookback` rows, and the "future" after it, unless `horizon` is 0."""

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


class SeriesSplits(SplitDataset[Windows]):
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
        """Of training, validation and test."""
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
        return self.part(1)

    @cached_property
    def test(self) -> Windows | None:
        return self.part(2)

    def part(self, number: int) -> Windows | None:
        """It looks back into the rows before it, but is scored only on its own."""
        start, count = sum(self.metadata["rows"][:number]), self.metadata["rows"][number]
        if not count:
            return None
        if len(values := self.series.values) < start + count:
            raise InputError(
                f"dataset.path: this split is rows {start + 1:,} to {start + count:,}, and the "
                f"file has {len(values):,}. To score a whole file, give it as dataset.val_path "
                "or dataset.test_path."
            )
        return self.windows(values[start - self.lookback : start + count])

    def windows(self, values: Values, stride: int = 1) -> Windows:
        return Windows(values, self.scaling, self.lookback, self.horizon, stride)

    def last_past(self, values: Values) -> Windows:
        """The one window from which to forecast what follows `values`."""
        return Windows(values[-self.lookback :], self.scaling, self.lookback, 0)

    def read(self, path: Path, to_score: bool) -> Series:
        """Another file with the training data's columns and time step."""
        metadata, needed = self.metadata, self.lookback + self.horizon * to_score
        series = read_series(
            path,
            metadata["time_column"],
            metadata["columns"],
            self._date_format,
            self._decimal,
            Step(**metadata["time_step"]),
            newest=0 if to_score else needed,
        )
        if len(series.values) < needed:
            raise InputError(
                f"{path} has {len(series.values):,} rows, and dataset.lookback"
                f"{' plus dataset.horizon' * to_score} is {needed:,}. Add earlier rows."
            )
        return series
