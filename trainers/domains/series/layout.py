"""Finds a series in a table: its header, its time column, and the columns to forecast."""

import logging
import math
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from trainers.data.delimited import quoted
from trainers.data.tables import Row, Table, folded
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


class Layout:
    """A file's cells, as text. A row that holds `known_name` is the header."""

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
        for at in (at for at, name in enumerate(table.names) if at and not name):
            if (row := pc.index(pc.not_equal(self.cells[at], ""), True).as_py()) >= 0:
                problem = f"{quoted(self.cells[at][row].as_py())} is in column {at + 1}"
                raise table.error(self.lines[row], f"{problem}, which has no name. Name it.")

    def find(self, name: str, why: str) -> int:
        if (column := self.table.find(name)) is None:
            hint = suggest(name, filter(None, self.table.names))
            raise InputError(f"{self.table.path} has no column {name} ({why}). {hint}")
        return column

    def time_column(self) -> int:
        names = list(map(folded, self.table.names))
        dated = [at for at in range(len(names)) if self._holds(at, _DATE)]
        dated.sort(key=lambda at: self._holds(at, _CLOCK))  # 18.00.00 looks like a date too
        return [*dated, *(at for at, name in enumerate(names) if name in _TIME_NAMES), 0][0]

    def times(self, column: int) -> tuple[pd.Series, list[int]]:
        """By line, with the columns they are from. While they repeat, finer parts are added."""
        times, used = self._by_line(column), [column]
        for at, mark, part in self._finer_parts(column) if times.duplicated().any() else ():
            joined = times.str.removesuffix(".0") + mark + part
            times = joined.where((times != "") & (part != ""), "")
            used.append(at)
            if not times.duplicated().any():
                break
        return times.str.replace(r"(\d \d\d)$", r"\1:00", regex=True) if used[1:] else times, used

    def names_beside(self, times: list[int]) -> list[str]:
        """The columns to forecast: all but those of words, dates, times of day or counters."""
        path, found = self.table.path, []
        for at, name in enumerate(self.table.names):
            if at in times or _INDEX.fullmatch(name):
                continue
            has_digits = pc.any(pc.match_substring_regex(self.cells[at], r"\d")).as_py()
            if has_digits and not (self._holds(at, _DATE) or self._holds(at, _CLOCK)):
                found.append(at)
            else:
                log.warning("%s: left out the column %s, which holds no numbers.", path, name)
        if not found:
            raise InputError(f"{path} has no column of numbers beside its time column.")
        measured = [at for at in found if not self._counts(at, times[0])] or found
        for at in found:
            name = self.table.names[at]
            if at not in measured:
                log.warning("%s: left out the column %s, which only counts the rows.", path, name)
            elif _ID.fullmatch(name):
                raise InputError(
                    f"{path}: its column {name} may hold identifiers, or values to forecast. Name "
                    "the columns to forecast in dataset.columns."
                )
        return [self.table.names[at] for at in measured]

    def _counts(self, column: int, time_column: int) -> bool:
        """Return whether the column numbers the rows, in any order.

        Its whole numbers are evenly spaced. So may a meter's be, so a counter also starts at 0
        or 1, stands before the time column, or is named as an id or a time.
        """
        if not self._holds(column, _WHOLE):
            return False
        try:
            values = np.sort(self.cells[column].cast(pa.float64()).to_numpy())
        except pa.ArrowInvalid:
            return False
        steps, name = np.diff(values), self.table.names[column]
        if len(steps) < 2 or not steps[0] or (steps != steps[0]).any():
            return False
        is_named = bool(_ID.fullmatch(name)) or folded(name) in _TIME_NAMES
        return values[0] in (0, 1) or column < time_column or is_named

    def _finer_parts(self, column: int) -> Iterator[tuple[int, str, pd.Series]]:
        """Columns such as month or hour, each with the mark that goes before it in a time."""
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
        """Judged away from units at the top and totals at the end."""
        cells = (self.cells[column][len(self.lines) * quarter // 4] for quarter in (1, 2, 3))
        return sum(bool(kind.fullmatch(cell.as_py())) for cell in cells) > 1


def _two_digits_each(cells: pd.Series) -> pd.Series:
    """7 becomes 07. Where the column has longer numbers, 930 becomes 09:30."""
    digits = cells.str.replace(r"\.0$", "", regex=True)
    padded = digits.str.pad(2 * math.ceil(digits.str.len().max() / 2), fillchar="0")
    return padded.str.replace(r"(\d\d)\B", r"\1:", regex=True).where(cells != "", "")


def _count_values(row: Row) -> int:
    return sum(bool(_DATE.fullmatch(cell) or _NUMBER.fullmatch(cell)) for cell in row)


def _header(table: Table, known_name: str | None) -> int:
    """The line of the fullest row above the data, which passes over titles and notes."""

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
