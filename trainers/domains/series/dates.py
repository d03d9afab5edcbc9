"""Reads a time column: dates in any one spelling, or numbers."""

import re
import warnings
from contextlib import suppress
from typing import NamedTuple

import pandas as pd
import pyarrow as pa
from pandas.tseries.api import guess_datetime_format

from trainers.data.delimited import quoted
from trainers.data.tables import Table
from trainers.errors import InputError

_ISO = "ISO8601"
# Libraries guess the order of day and month from one cell. We try each on the whole column.
_ORDERS = ("%d %m %Y", "%m %d %Y", "%d %m %y", "%m %d %y", "%Y %m %d", "%m %Y")
_DAYS = (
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


class Times(NamedTuple):
    """Both are labelled by line."""

    local: pd.Series  # numbers, or dates as the clock on the wall shows them
    offsets: pd.Series | None = None  # from UTC


def read_times(table: Table, cells: pd.Series, date_format: str | None) -> Times:
    """`cells` has Arrow's strings, whose methods run no Python for each row."""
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
    if not (zoned := parts.zone != "").any():
        return Times(local)
    _require(table, cells, zoned, "has no UTC offset, and other times have one. Add it.")
    zones = {z: pd.Timestamp(f"2000-01-01 00:00 {z}").utcoffset() for z in parts.zone.unique()}
    return Times(local, pd.to_timedelta(parts.zone.astype(object).map(zones)))


def _numbers(cells: pd.Series, dtype: str) -> pd.Series:
    return pd.Series(pa.array(cells.str.replace(",", ".")).cast(dtype).to_numpy(), cells.index)


def _read_dates(table: Table, cells: pd.Series, date_format: str | None) -> pd.Series:
    # Away from units at the top and totals at the end.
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
    def fits(spelling: str) -> bool:
        return bool(_convert(pd.Series([cell], dtype=object), spelling).count())

    is_iso = re.match(r"\d{4}-\d\d?(-|$)", cell) and fits(_ISO)
    if is_iso and not (date_format and fits(date_format)):
        return [_ISO]  # under any format, since predict writes it
    if date_format:
        return [date_format]
    with warnings.catch_warnings(action="ignore"):
        named = guess_datetime_format(cell) if re.search("[A-Za-z]{3}", cell) else None
    return list(filter(fits, [*_DAYS, named] if named and "%Y" in named else _DAYS))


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
