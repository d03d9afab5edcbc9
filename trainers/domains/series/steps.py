"""The time between a series' rows: finding it, checking it, and carrying it on."""

import warnings
from collections.abc import Callable
from datetime import timezone
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from trainers.data.delimited import row_name
from trainers.data.tables import Table
from trainers.domains.series.dates import Times
from trainers.errors import InputError

_DAY = 86400
_SLACK = 1 / 8  # of a step, for times with fractions, which are rounded
_MONTHLY: dict[str, Callable[[int], Any]] = {
    "month": lambda months: pd.DateOffset(months=months),
    "month end": pd.offsets.MonthEnd,
    "business month start": pd.offsets.BMonthBegin,
    "business month end": pd.offsets.BMonthEnd,
}
_OFFSETS: dict[str, Callable[[Any], Any]] = _MONTHLY | {
    "number": lambda size: size,
    "second": lambda seconds: pd.Timedelta(seconds=seconds).round("us").as_unit("us"),
    "business day": pd.offsets.BDay,
}


class Step(NamedTuple):
    size: float
    unit: str

    @property
    def offset(self) -> Any:
        return _OFFSETS[self.unit](self.size)

    @property
    def whole_days(self) -> bool:
        return self.unit != "second" or self.size % _DAY == 0

    def __str__(self) -> str:
        """The same for months, whichever of their days stands for them."""
        size, unit = self.size, "month" if self.unit in _MONTHLY else self.unit
        for larger, seconds in (("day", _DAY), ("hour", 3600), ("minute", 60)):
            if unit == "second" and size % seconds == 0:
                size, unit = size // seconds, larger
        return f"{size:.15g}" + ("" if unit == "number" else f" {unit}{'s' * (size != 1)}")


def in_order(times: Times) -> pd.Series:
    """Oldest first, and in UTC if the offsets are known."""
    instants = times.local if times.offsets is None else times.local - times.offsets
    return instants.sort_values(kind="stable")


def find_step(table: Table, times: Times, instants: pd.Series, expected: Step | None) -> Step:
    """The step that leads from each of `instants` to the next."""
    rows, local = instants.index, times.local[instants.index]
    if (repeated := instants.duplicated()).any():
        at = int(repeated.argmax())
        raise table.error(
            rows[at],
            f"the time {local.iloc[at]} is on {row_name(rows[at - 1])} too. Keep one row "
            "per time, with a column per series. If the clocks went back, add UTC offsets.",
        )
    steps = _candidates(instants) + [step for step in _candidates(local) if step.whole_days]
    if expected and (expected.unit == "number") == (local.dtype.kind != "M"):
        steps.insert(0, expected)
    steps = list(dict.fromkeys(steps))
    if not steps:
        raise InputError(f"{table.path} has only one row. Give more.")
    # Days follow the clock on the wall, over a change to summer time. Hours don't.
    trials = [(step, local) for step in steps if step.whole_days]
    trials += [(step, instants) for step in steps]
    step, clock = min(trials, key=lambda trial: len(_breaks(*trial)))
    if len(breaks := _breaks(step, clock)):
        at, more = breaks[0], f" (and {len(breaks) - 1:,} more breaks)" * (len(breaks) > 1)
        raise table.error(
            rows[at + 1],
            f"{local.iloc[at + 1]} follows {local.iloc[at]}, but the usual step is {step}, so "
            f"{local.iloc[at] + step.offset} should{more}. Fill the gap or resample. To ignore "
            "gaps, train with a column that counts the rows as dataset.time_column.",
        )
    if expected and str(step) != str(expected):
        raise InputError(
            f"{table.path} has a time step of {step}, and the training data one of {expected}. "
            "Resample it, or train on this step."
        )
    return step


def following(last: Any, offset: pd.Timedelta | None, step: Step, count: int) -> list[float | str]:
    """The next times, with dates in ISO 8601."""
    if step.unit == "number":
        times = [last.item() + step.size * ahead for ahead in range(1, count + 1)]
        return [time if isinstance(time, int) else float(f"{time:.15g}") for time in times]
    dates = [last + step.offset * ahead for ahead in range(1, count + 1)]
    if offset is not None:  # it stays, since an offset doesn't say when the clocks change next
        return [str(date.tz_localize(timezone(offset))) for date in dates]
    if step.whole_days and last == last.normalize():
        return [str(date.date()) for date in dates]
    fractions = any(date.microsecond for date in dates)
    return [date.isoformat(" ", "microseconds" if fractions else "seconds") for date in dates]


def _candidates(clock: pd.Series) -> list[Step]:
    gaps, counts = np.unique(np.diff(clock), return_counts=True)
    if not len(gaps) or not (usual := gaps[counts.argmax()]):
        return []
    if _has_fractions(clock):
        middle = gaps.repeat(counts)[counts.sum() // 2]
        usual = gaps.repeat(counts * (abs(gaps - middle) <= middle / 2)).mean()
    if clock.dtype.kind != "M":
        return [Step(int(usual) if clock.dtype.kind == "i" else float(f"{usual:.6g}"), "number")]
    seconds = float(usual / np.timedelta64(1, "s"))
    steps = [Step(seconds, "second")]
    if seconds >= 28 * _DAY:
        months = round(seconds / _DAY / (365.25 / 12))
        return [Step(months, unit) for unit in _MONTHLY] + steps
    return [*steps, Step(1, "business day")] if seconds >= _DAY else steps


def _breaks(step: Step, clock: pd.Series) -> Any:
    with warnings.catch_warnings(action="ignore"):  # that an offset isn't vectorised
        due = clock.iloc[:-1] + step.offset
    was, should = clock.to_numpy(), due.to_numpy()
    slack = (should - was[:-1]) * (_SLACK if _has_fractions(clock) else 0)
    return np.flatnonzero(abs(was[1:] - should) > slack)


def _has_fractions(clock: pd.Series) -> bool:
    return bool(clock.dt.microsecond.any() if clock.dtype.kind == "M" else clock.dtype.kind == "f")
