"""A generated series that a linear model can learn."""

from functools import cached_property

import numpy as np
import pandas as pd

from trainers.domains.series.series import Series
from trainers.domains.series.steps import Step
from trainers.domains.series.windows import SeriesSplits
from trainers.seeds import Purpose, derive, signed_uniform

_SCORED_WINDOWS = 336
# A column's level, its daily and its weekly swing, and its noise.
_COLUMNS = {"load": (500, 120, 40, 20), "price": (60, 10, 12, 3), "temperature": (12, 5, 1, 1)}


class SyntheticSeries(SeriesSplits):
    """Hourly, with daily and weekly cycles. The same under every seed."""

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
        hours, phases = np.arange(sum(self.row_counts())), np.arange(len(_COLUMNS))
        level, daily, weekly, noise = np.array(list(_COLUMNS.values())).T
        days = 2 * np.pi * hours[:, None] / 24
        values = level + daily * np.sin(days + phases) + weekly * np.sin(days / 7 + 2 * phases)
        values += noise * signed_uniform(derive(Purpose.VARIATION, hours), len(_COLUMNS)).numpy()
        # Rounded, since the last bit of a sine differs between machines.
        end = pd.Timestamp("2024-12-31 23:00")
        return Series("date", list(_COLUMNS), values.round(2), Step(3600, "second"), end)
