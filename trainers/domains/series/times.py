"""Reads a series' time column, and finds the step from one row to the next.

Times are numbers, or dates in any one spelling.
"""

import re
import warnings
from collections.abc import Callable
from contextlib import suppress
from datetime import timezone
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.tseries.api import guess_datetime_format

from trainers.data.delimited import quoted, row_name
from trainers.data.tables import Table
from trainers.errors import InputError

_ISO = "ISO8601"
# Libraries guess the order of day and month from one cell. We try each on the whole column.
_ORDERS = ("%d %m %Y", "%m %d %Y", "%d %m %y", "%m %d %y", "%Y %m %d", "%m %Y")
_DATE_FORMATS = (
    *(order.replace(" ", mark) for order in _ORDERS for mark in "/.-"),
    *("%y-%m-%d", "%d-%b-%Y", "%d-%b-%y", "%b-%Y", "%b-%y"),
    *(day.format(name) for day in ("%d {} %Y", "{} %d, %Y", "{} %Y") for name in ("%b", "%B")),
)
_MONTH = r"(19|20)\d\d(0[1-9]|1[0-2])"
_LIKE_NUMBERS = {_MONTH: "%Y%m", _MONTH + r"[0-3]\d": "%Y%m%d", r"\d\d?\.(19|20)\d\d": "%m.%Y"}
_DAY_AND_CLOCK = (
    r"(?i)^(?P<day>.*?)(?:,? +|T)(?P<h>[01]?\d|2[0-4])[:.](?P<m>[0-5]\d)"
    r"(?:[:.](?P<s>[0-5]\d(?:[.,]\d+)?))?(?: ?(?P<half>[AP])M)?"
    r"(?: ?(?P<zone>Z|UTC|GMT|[-+](?:[01]\d|2[0-3])(?::?[0-5]\d)?))?$"
)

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


class Times(NamedTuple):
    """The times of the rows, indexed by line."""

    local: pd.Series  # numbers, or dates as the clock on the wall shows them
    offsets: pd.Series | None = None  # from UTC


def read_times(table: Table, cells: pd.Series, date_format: str | None) -> Times:
    """Parse a time column. `cells` holds Arrow's strings, which are fast to match."""
    parts = cells.str.extract(_DAY_AND_CLOCK)
    days, parts = parts.day.fillna(cells), parts.fillna("")
    for pattern, spelling in _LIKE_NUMBERS.items():
        if not date_format and days.str.fullmatch(pattern).all():
            date_format = spelling
    numeric = cells.str.fullmatch(r"-?1?[0-9]{1,18}([.,][0-9]*)?([eE][-+]?[0-9]{1,2})?")
    if not date_format and numeric.mean() > 0.5:
        _require(table, cells, numeric, "is not a number, as the other times are.")
        plain = cells.str.replace(r"[.,]0*$", "", regex=True)
        return Times(_numbers(plain, "float64" if plain.str.contains("[.,eE]").any() else "int64"))
    if date_format and (parts.h != "").any():
        date_format = re.sub("(,? +|T)%[HIXTR].*", "", date_format)
    h, m, s = (_numbers("0" + parts[name], "float64") for name in "hms")
    h = h.where(parts.half == "", h % 12 + 12 * parts.half.isin(["P", "p"]))
    clock = ((3600 * h + 60 * m + s) * 1e6).round().astype("int64").astype("timedelta64[us]")
    for quarter, month in enumerate(("01", "04", "07", "10"), 1):
        days = days.str.replace(rf"^(\d{{4}})[- ]?Q{quarter}$", rf"\1-{month}-01", regex=True)
    local = _read_dates(table, days, date_format) + clock
    zoned = parts.zone != ""
    if not zoned.any():
        return Times(local)
    _require(table, cells, zoned, "has no UTC offset, and other times have one. Add it.")
    zones = {z: pd.Timestamp(f"2000-01-01 00:00 {z}").utcoffset() for z in parts.zone.unique()}
    return Times(local, pd.to_timedelta(parts.zone.astype(object).map(zones)))


def _numbers(cells: pd.Series, dtype: str) -> pd.Series:
    return pd.Series(pa.array(cells.str.replace(",", ".")).cast(dtype).to_numpy(), cells.index)


def _read_dates(table: Table, cells: pd.Series, date_format: str | None) -> pd.Series:
    # The samples are from the middle, since units may stand at the top and totals at the end.
    for sample in (cells.iloc[len(cells) * quarter // 4] for quarter in (2, 1, 3)):
        if formats := _formats(sample, date_format):
            break
    else:
        raise table.error(
            cells.index[0],
            f"times such as {quoted(cells.iloc[0])} are neither numbers nor dates in a known "
            "spelling. Name the right column with dataset.time_column, or set "
            "dataset.date_format, such as '%d/%m/%Y %H:%M'.",
        )
    readings = {spelling: _convert(cells, spelling) for spelling in formats}
    best = max(readings, key=lambda spelling: readings[spelling].count())
    dates = readings[best]
    like = f"dataset.date_format={date_format}" if date_format else quoted(sample)
    _require(table, cells, dates.notna(), f"is not a date like {like}.")
    for spelling, other in readings.items():
        if other.notna().all() and not other.equals(dates):
            row = cells.index[int((other != dates).argmax())]
            raise table.error(
                row,
                f"{cells[row]} could be {dates[row]:%d %B %Y} or {other[row]:%d %B %Y}. "
                f"Set dataset.date_format='{best}' for the first, or '{spelling}' for the second.",
            )
    return dates


def _formats(cell: str, date_format: str | None) -> list[str]:
    """Return the date formats that can read this cell."""

    def fits(spelling: str) -> bool:
        return bool(_convert(pd.Series([cell], dtype=object), spelling).count())

    is_iso = re.match(r"\d{4}-\d\d?(-|$)", cell) and fits(_ISO)
    if is_iso and not (date_format and fits(date_format)):
        return [_ISO]  # under any format, since predict writes it
    if date_format:
        return [date_format]
    with warnings.catch_warnings(action="ignore"):
        named = guess_datetime_format(cell) if re.search("[A-Za-z]{3}", cell) else None
    return list(filter(fits, [*_DATE_FORMATS, named] if named and "%Y" in named else _DATE_FORMATS))


def _convert(cells: pd.Series, spelling: str) -> pd.Series:
    with suppress(ValueError, re.error):
        codes, distinct = cells.factorize()
        days = pd.Series(distinct, dtype=object)
        days = days.where(~days.isin(["now", "today"]))  # pandas reads these under any format
        dates = pd.to_datetime(days, format=spelling, errors="coerce").dt.tz_localize(None)
        return dates.iloc[codes].set_axis(cells.index)
    raise InputError(
        f"dataset.date_format: can't read the dates as {spelling}. "
        "Use strptime's codes, such as '%d/%m/%Y %H:%M'."
    )


def _require(table: Table, cells: pd.Series, fine: pd.Series, problem: str) -> None:
    if not fine.all():
        row = cells.index[int(fine.argmin())]
        what = f"{quoted(cells[row])} {problem}" if cells[row] else "the time is missing."
        raise table.error(row, f"{what} Correct the line, or delete it if it isn't data.")


class TimeStep(NamedTuple):
    """The time from one row to the next."""

    size: float
    unit: str

    @property
    def offset(self) -> Any:
        return _OFFSETS[self.unit](self.size)

    @property
    def whole_days(self) -> bool:
        return self.unit != "second" or self.size % _DAY == 0

    def __str__(self) -> str:
        """Return the step in words. Months read the same whichever day stands for them."""
        size, unit = self.size, "month" if self.unit in _MONTHLY else self.unit
        for larger, seconds in (("day", _DAY), ("hour", 3600), ("minute", 60)):
            if unit == "second" and size % seconds == 0:
                size, unit = size // seconds, larger
        if unit == "number":
            return f"{size:.15g}"
        return f"1 {unit}" if size == 1 else f"{size:.15g} {unit}s"


def in_order(times: Times) -> pd.Series:
    """Return the times with the oldest first, and in UTC if the offsets are known."""
    instants = times.local if times.offsets is None else times.local - times.offsets
    return instants.sort_values(kind="stable")


def find_step(
    table: Table, times: Times, instants: pd.Series, expected: TimeStep | None
) -> TimeStep:
    """Return the step from each of `instants` to the next, or raise at the first gap."""
    rows, local = instants.index, times.local[instants.index]
    repeated = instants.duplicated()
    if repeated.any():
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
    breaks = _breaks(step, clock)
    if len(breaks):
        at = breaks[0]
        more = f" (and {len(breaks) - 1:,} more breaks)" if len(breaks) > 1 else ""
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


def times_after(
    last: Any, offset: pd.Timedelta | None, step: TimeStep, count: int
) -> list[float | str]:
    """Return the next times, with dates in ISO 8601."""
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


def _candidates(clock: pd.Series) -> list[TimeStep]:
    """Return the steps that the usual gap between these times may stand for."""
    gaps, counts = np.unique(np.diff(clock), return_counts=True)
    usual: Any = gaps[counts.argmax()] if len(gaps) else 0
    if not usual:
        return []
    if _has_fractions(clock):
        middle = gaps.repeat(counts)[counts.sum() // 2]
        usual = gaps.repeat(np.where(abs(gaps - middle) <= middle / 2, counts, 0)).mean()
    if clock.dtype.kind != "M":
        return [
            TimeStep(int(usual) if clock.dtype.kind == "i" else float(f"{usual:.6g}"), "number")
        ]
    seconds = float(usual / np.timedelta64(1, "s"))
    steps = [TimeStep(seconds, "second")]
    if seconds >= 28 * _DAY:
        months = round(seconds / _DAY / (365.25 / 12))
        return [TimeStep(months, unit) for unit in _MONTHLY] + steps
    return [*steps, TimeStep(1, "business day")] if seconds >= _DAY else steps


def _breaks(step: TimeStep, clock: pd.Series) -> Any:
    """Return the rows after which the next time is not one step later."""
    with warnings.catch_warnings(action="ignore"):  # that an offset isn't vectorised
        due = clock.iloc[:-1] + step.offset
    was, should = clock.to_numpy(), due.to_numpy()
    slack = (should - was[:-1]) * (_SLACK if _has_fractions(clock) else 0)
    return np.flatnonzero(abs(was[1:] - should) > slack)


def _has_fractions(clock: pd.Series) -> bool:
    return bool(clock.dt.microsecond.any() if clock.dtype.kind == "M" else clock.dtype.kind == "f")
