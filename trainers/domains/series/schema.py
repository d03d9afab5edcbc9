"""Forecasting, with its data sets and models."""

import math
from collections.abc import Iterator
from typing import Literal

from trainers.schema.base import Section, option, rule, setting
from trainers.schema.components import PLOTTING, Dataset, Files, Generated, Model, Task


class Series(Dataset):
    lookback: int = setting("Number of rows that a forecast is made from.", ge=1)
    horizon: int = setting("Number of rows to forecast.", ge=1)
    stride: int = setting("Rows between the starts of two training windows.", ge=1)
    date_format: str | None = setting(
        "How to read ambiguous dates like 01/02/2024, such as %d/%m/%Y.", inference="predict"
    )
    decimal: Literal["point", "comma"] | None = setting(
        "The decimal mark, for ambiguous numbers like 1,234.", inference="predict"
    )


@option("dataset/synthetic_series")
class SyntheticSeries(Series, Generated):
    pass


@option("dataset/timeseries")
class TimeSeries(Series, Files):
    auto_duration = "10epochs"
    splits: tuple[float, float, float] = setting(
        "Sizes of the training, validation and test parts, as shares or numbers of rows.", ge=0
    )
    time_column: str | None = setting("The column of times. Default: the first that holds dates.")
    columns: list[str] = setting("The columns to forecast. With none, all columns of numbers.")

    @rule
    def splits_are_shares_or_rows(self, config: Section) -> Iterator[str]:
        if not self.splits[0]:
            yield "dataset.splits: the first is for training, and can't be 0."
        elif any(size % 1 for size in self.splits) and not math.isclose(sum(self.splits), 1):
            yield (
                "dataset.splits: give shares that add up to 1, such as [0.7,0.1,0.2], "
                "or whole numbers of rows."
            )

    @rule
    def columns_differ(self, config: Section) -> Iterator[str]:
        for name in sorted({name for name in self.columns if self.columns.count(name) > 1}):
            yield f"dataset.columns: {name} is listed twice."


@option("model/nlinear")
class Forecaster(Model):
    pass


@option("model/dlinear")
class DLinear(Forecaster):
    moving_average: int = setting("Number of rows that are averaged to find the trend.", ge=1)


@option("task/forecasting")
class Forecasting(Task):
    extra = "forecasting"
    datasets = (Series,)
    models = (Forecaster,)
    synthetic = "synthetic_series"
    default_reader = "timeseries"
    preloaded = ("trainers.domains.series.task", *PLOTTING)
