"""Reads a table as a series of evenly spaced rows, with `read_series`.

It finds the header, the time column, the columns to forecast and the decimal mark.
"""

import logging
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from trainers.data.delimited import quoted
from trainers.data.tables import SPLIT_COLUMN, Cells, Table, folded
from trainers.domains.series.times import TimeStep, find_step, in_order, read_times, times_after
from trainers.errors import InputError, suggest

log = logging.getLogger(__name__)

MAX_GIB = 1
_TIME_NAMES = ("date", "datetime", "time", "timestamp", "ds", "t", "step", "year")
_MONTHS = "jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
_DATE = re.compile(
    rf"(\d{{1,4}}([-/.])\d\d?\2\d{{1,4}}(?![\d,.])|\d{{4}}([-/]|[- ]?Q)\d|\d\d?/\d{{4}}"
    rf"|(\w+,? )?(\d\d?[-. ]+)?({_MONTHS})[a-z]*[-., ]+\d)[^\t;|]*",
    re.IGNORECASE,
)
_DIGITS_OF_A_DAY = re.compile(r"\d{8}")
_CLOCK = re.compile(r"\d\d?(:\d\d.*|\.\d\d\.\d\d)")
_INDEX = re.compile(r"|Unnamed: 0(\.\d+)?|__index_level_\d+__")  # as pandas saves its own
_WHOLE = re.compile(r"-?\d+(\.0*)?")
_ID = re.compile(r"(?i:(.*[_ .-])?(id|idx))|.*[a-z](Id|ID)")
_NUMBER = re.compile(r"[-+−]?[.,]?\d[\d.,'\u2019\s]*(e[-+]?\d+)?", re.IGNORECASE)

Values = NDArray[np.float64]

_LARGEST = 1e30  # fits in float32, and its square in float64
_MARKS = {"point": (".", ","), "comma": (",", ".")}  # before decimals, between thousands
_PLAIN = str.maketrans({"−": "-", "\xa0": " ", "\u202f": " ", "'": " ", "\u2019": " "})
_MISSING = ("", "-", "?", "na", "n/a", "#n/a", "nan", "none", "null")


class Layout:
    """A table's cells as text, and the role of each column.

    A row that holds `known_name` is taken for the header.
    """

    def __init__(self, path: Path, known_name: str | None) -> None:
        table = Table(path, lambda row: _count_values(row) > 1, quotes="csv", max_gib=MAX_GIB)
        self.table = table
        if not any(len(row) > 1 for row in table.head.values()):
            raise InputError(f"{path} holds no table. It needs a column of times and of numbers.")
        if table.delimited:
            table.start = _header(table, known_name)
            table.names = table.head[table.start]
        blocks = list(table.blocks(range(len(table.names))))
        if not blocks:
            raise InputError(f"{path} has no rows below its header.")
        self.lines = np.concatenate([lines for lines, _ in blocks])
        columns = map(pa.chunked_array, zip(*(cells for _, cells in blocks), strict=True))
        self.cells = [pc.utf8_trim_whitespace(column).fill_null("") for column in columns]
        # Only the first column may lack a name, as when pandas saves an index.
        unnamed = [at for at, name in enumerate(table.names) if at > 0 and not name]
        for at in unnamed:
            row = pc.index(pc.not_equal(self.cells[at], ""), True).as_py()
            if row >= 0:
                problem = f"{quoted(self.cells[at][row].as_py())} is in column {at + 1}"
                raise table.error(self.lines[row], f"{problem}, which has no name. Name it.")

    def find(self, name: str, why: str) -> int:
        column = self.table.find(name)
        if column is None:
            hint = suggest(name, filter(None, self.table.names))
            raise InputError(f"{self.table.path} has no column {name} ({why}). {hint}")
        return column

    def time_column(self) -> int:
        """Return the first column of dates, or else one that is named like a time, or else 0."""
        names = list(map(folded, self.table.names))
        dated = [at for at in range(len(names)) if self._holds(at, _DATE)]
        dated.sort(key=lambda at: self._holds(at, _CLOCK))  # 18.00.00 looks like a date too
        return [*dated, *(at for at, name in enumerate(names) if name in _TIME_NAMES), 0][0]

    def times(self, column: int) -> tuple[pd.Series, list[int]]:
        """Return the times by line, and the columns that they come from.

        As long as times repeat, finer parts such as a column of hours are added to them.
        """
        times, used = self._by_line(column), [column]
        if not times.duplicated().any():
            return times, used
        for at, mark, part in self._finer_parts(column):
            joined = times.str.removesuffix(".0") + mark + part
            times = joined.where((times != "") & (part != ""), "")
            used.append(at)
            if not times.duplicated().any():
                break
        if len(used) > 1:
            times = times.str.replace(r"(\d \d\d)$", r"\1:00", regex=True)  # an hour alone
        return times, used

    def columns_to_forecast(self, times: list[int]) -> list[str]:
        """Return the names of all columns but those of words, dates, times or counters."""
        path, found = self.table.path, []
        for at, name in enumerate(self.table.names):
            if at in times or _INDEX.fullmatch(name):
                continue
            has_digits = pc.any(pc.match_substring_regex(self.cells[at], r"\d")).as_py()
            if has_digits and not (self._holds(at, _DATE) or self._holds(at, _CLOCK)):
                found.append(at)
            else:
                _warn_left_out(path, name, "holds no numbers")
        if not found:
            raise InputError(f"{path} has no column of numbers beside its time column.")
        measured = [at for at in found if not self._is_counter(at)] or found
        for at in found:
            name = self.table.names[at]
            if at not in measured:
                _warn_left_out(path, name, "only counts the rows")
            elif _ID.fullmatch(name) or (len(found) > 1 and self._may_identify_rows(at, times[0])):
                raise InputError(
                    f"{path}: its column {name} may hold identifiers, or values to forecast. Name "
                    "the columns to forecast in dataset.columns."
                )
        return [self.table.names[at] for at in measured]

    def _is_counter(self, column: int) -> bool:
        """Return whether the column has evenly spaced whole numbers from 0 or 1, in any order."""
        return self._start_of_even_steps(column) in (0, 1)

    def _may_identify_rows(self, column: int, time_column: int) -> bool:
        """Return whether the column may be an index or a second time, or else a steady meter."""
        is_suspect = column < time_column or folded(self.table.names[column]) in _TIME_NAMES
        return is_suspect and self._start_of_even_steps(column) is not None

    def _start_of_even_steps(self, column: int) -> float | None:
        """Return the lowest value, if the sorted whole numbers are evenly spaced."""
        if not self._holds(column, _WHOLE):
            return None
        try:
            values = np.sort(self.cells[column].cast(pa.float64()).to_numpy())
        except pa.ArrowInvalid:
            return None
        steps = np.diff(values)
        if len(steps) < 2 or not steps[0] or (steps != steps[0]).any():
            return None
        return values[0]

    def _finer_parts(self, column: int) -> Iterator[tuple[int, str, pd.Series]]:
        """Yield columns such as month or hour, each with the mark that goes before it."""
        names = list(map(folded, self.table.names))

        def named(mark: str, *spellings: str) -> list[tuple[int, str, pd.Series]]:
            found = [at for at, name in enumerate(names) if name in spellings and at != column]
            return [(at, mark, _two_digits_each(self._by_line(at))) for at in found[:1]]

        if names[column] == "year":
            yield from named("-", "month") + named("-", "day")
        elif not (self._holds(column, _DATE) or self._holds(column, _DIGITS_OF_A_DAY)):
            return
        if clocks := [at for at in range(len(names)) if at != column and self._holds(at, _CLOCK)]:
            yield clocks[0], " ", self._by_line(clocks[0])
        else:
            yield from named(" ", "hour", "hr", "time", "hhmm", "hhmmss")
            yield from named(":", "minute", "min") + named(":", "second", "sec")

    def _by_line(self, column: int) -> pd.Series:
        return pd.Series(pd.arrays.ArrowExtensionArray(self.cells[column]), self.lines)

    def _holds(self, column: int, kind: re.Pattern[str]) -> bool:
        """Return whether two of three cells match. They skip units on top, and totals below."""
        cells = (self.cells[column][len(self.lines) * quarter // 4] for quarter in (1, 2, 3))
        return sum(bool(kind.fullmatch(cell.as_py())) for cell in cells) > 1


def _warn_left_out(path: Path, column: str, reason: str) -> None:
    log.warning(
        "%s: left out the column %s, which %s. To choose the columns, set dataset.columns.",
        path,
        column,
        reason,
    )


def _two_digits_each(cells: pd.Series) -> pd.Series:
    """Turn 7 into 07, and in a column with longer numbers 930 into 09:30."""
    digits = cells.str.replace(r"\.0$", "", regex=True)
    padded = digits.str.pad(2 * math.ceil(digits.str.len().max() / 2), fillchar="0")
    return padded.str.replace(r"(\d\d)\B", r"\1:", regex=True).where(cells != "", "")


def _count_values(row: Cells) -> int:
    return sum(bool(_DATE.fullmatch(cell) or _NUMBER.fullmatch(cell)) for cell in row)


def _header(table: Table, known_name: str | None) -> int:
    """Return the line of the fullest row above the data, which passes over titles and notes."""

    def rank(line: int) -> tuple[bool, bool, int, int]:
        names = [folded(cell) for cell in table.head[line] if cell]
        known, timed = folded(known_name or "") in names, _count_values(table.head[line][:1])
        return known, not timed, len(names), line if table.start else -line

    data = table.start or max(table.head)
    if above := [line for line, row in table.head.items() if line < data and any(row[1:])]:
        return max(above, key=rank)
    row = table.head[data]  # columns may be named by numbers, as in "date,0,1,2"
    has_name = _count_values(row) < sum(map(bool, row)) or not row[0]
    if has_name and not any(map(_DATE.fullmatch, row)):
        return data
    raise InputError(f"{table.path} has no header. Add a first line that names the columns.")


def read_numbers(
    table: Table, lines: np.ndarray, cells: pa.Table, rows: np.ndarray, decimal: str | None
) -> Values:
    """Return `rows` as numbers. The other rows may have gaps, but help to find the decimal mark."""
    values = _parse_numbers(table, lines, cells, decimal).reshape(cells.num_columns, -1).T[rows]
    wrong = np.argwhere(~(np.abs(values) <= _LARGEST))
    if not len(wrong):
        return np.ascontiguousarray(values)
    row, name = rows[wrong[0, 0]], cells.column_names[wrong[0, 1]]
    cell = cells[name][row].as_py()
    more = f" (and {len(wrong) - 1:,} more cells)" if len(wrong) > 1 else ""
    if cell.lower() in _MISSING:
        problem = f"{name} has no value{more}. Fill it in"
    else:
        problem = f"{name} is {quoted(cell)}{more}. Write a plain number within ±1e30"
        if re.search("[.,]", cell):
            problem += ", with the file's own decimal mark"
    raise table.error(lines[row], f"{problem}, or leave the column out of dataset.columns.")


def _parse_numbers(table: Table, lines: np.ndarray, cells: pa.Table, decimal: str | None) -> Values:
    """Return the numbers of one column after another, with NaN where a cell is no number."""
    text = pa.chunked_array([chunk for column in cells.columns for chunk in column.chunks])
    has_points = not table.delimited or table.delimited.separator == ","
    if not table.delimited or (has_points and decimal != "comma"):
        with suppress(pa.ArrowInvalid):
            return text.cast(pa.float64()).to_numpy()
    encoded = text.dictionary_encode().combine_chunks()
    codes = encoded.indices.to_numpy()
    plain = [cell.translate(_PLAIN) for cell in encoded.dictionary.to_pylist()]
    readings = {name: _reading(plain, *marks) for name, marks in _MARKS.items()}
    point, comma = (np.isfinite(reading) for reading in readings.values())
    if point.sum() != comma.sum():
        decimal = "point" if point.sum() > comma.sum() else "comma"
    elif not decimal:
        for code in np.flatnonzero(point & comma & (readings["point"] != readings["comma"])):
            if "," in plain[code] or not has_points:
                column, row = divmod(int(np.argmax(codes == code)), len(lines))
                raise table.error(
                    lines[row],
                    f"{cells.column_names[column]} is {plain[code]}, which could be "
                    f"{readings['point'][code]:g} or {readings['comma'][code]:g}. "
                    "Set dataset.decimal=point for the first, or comma for the second.",
                )
    return readings[decimal or "point"][codes]


def _reading(cells: list[str], mark: str, group: str) -> Values:
    """Return the cells as numbers, with this decimal mark and this mark between thousands."""
    whole = rf"\d+|[1-9]\d{{0,2}}([{group} ]\d{{3}})+"
    number = re.compile(rf"[-+]?(({whole})([{mark}]\d*)?|[{mark}]\d+)([eE][-+]?\d+)?")
    bare = str.maketrans({mark: ".", group: None, " ": None})
    return np.array([float(c.translate(bare)) if number.fullmatch(c) else np.nan for c in cells])


@dataclass(frozen=True)
class Series:
    """Evenly spaced rows of numbers."""

    time_column: str
    columns: list[str]
    values: Values  # a row per time, oldest first
    step: TimeStep
    last_time: Any
    last_offset: Any = None  # from UTC
    #: For a series from a file: each row's time, and its cell in the column `split`, if any.
    times: Any = None
    split_cells: pa.ChunkedArray | None = None

    def next_times(self, count: int) -> list[float | str]:
        return times_after(self.last_time, self.last_offset, self.step, count)


def read_series(
    path: Path,
    time_column: str | None = None,
    columns: Sequence[str] = (),
    date_format: str | None = None,
    decimal: str | None = None,
    step: TimeStep | None = None,
    newest: int = 0,
) -> Series:
    """Read a series, and find in the file whatever is not given.

    With `newest`, only so many of the last rows are used, and older ones may have gaps.
    """
    layout = Layout(path, time_column)
    table = layout.table

    def find(name: str, key: str) -> int:
        return layout.find(name, "the training data has it" if step else key)

    time = find(time_column, "dataset.time_column") if time_column else layout.time_column()
    cells, of_time = layout.times(time)
    chosen = [
        find(name, "dataset.columns") for name in columns or layout.columns_to_forecast(of_time)
    ]
    if time in chosen:
        raise InputError(f"dataset.columns: {table.names[time]} is the time column. Leave it out.")
    times = read_times(table, cells, date_format)
    instants = in_order(times)
    if 0 < newest < len(instants):
        # With ties, so that a repeated time at the cut is still seen.
        instants = instants[instants >= instants.iloc[-newest]]
    step, last = find_step(table, times, instants, step), instants.index[-1]
    text = pa.table([layout.cells[at] for at in chosen], [table.names[at] for at in chosen])
    rows = cells.index.get_indexer(instants.index)
    split = table.find(SPLIT_COLUMN)
    return Series(
        time_column=table.names[time],
        columns=text.column_names,
        values=read_numbers(table, layout.lines, text, rows, decimal),
        step=step,
        last_time=times.local[last],
        last_offset=None if times.offsets is None else times.offsets[last],
        times=instants.to_numpy(),
        split_cells=None if split is None else layout.cells[split].take(rows),
    )
