"""Reads delimited text with the `csv` module, or with Arrow where a block of lines is tidy."""

import csv
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow.csv import ConvertOptions, ParseOptions, ReadOptions, read_csv

from trainers.data.tables.lines import MAX_LINE, lines_of, place, read_blocks
from trainers.errors import InputError

Block = tuple[np.ndarray, list[pa.Array]]  # the rows' lines, and an array for each column
Numbered = Iterator[tuple[int, Any]]  # rows, each with its line
Skip = Callable[[str], object]

PADDING = '\t ,;"'
_QUOTED = re.compile(r'"(?:[^"]|"")*"')

csv.field_size_limit(max(MAX_LINE, csv.field_size_limit()))
pa.enable_signal_handlers(False)  # a job has its own


@dataclass
class Delimited:
    path: Path
    separator: str  # a space stands for any run of spaces
    quotes: str  # as in `Table`
    split_once: bool = False  # there are two columns, and the first may hold the separator

    def blocks(
        self, start: int, header: list[str], columns: Sequence[int], skip: Skip
    ) -> Iterator[Block]:
        width = len(header) or max(columns) + 1
        for first, data in (blocks := read_blocks(self.path, start)):
            quoted = self.quotes != "none" and b'"' in data
            if self.split_once:
                yield self._split_at_last(first, data)
            elif not quoted and (tidy := self._parse(data, header, width)):
                yield first + np.arange(len(tidy[0])), [tidy[at] for at in columns]
            else:
                rest = blocks if quoted and not self._by_line else ()  # a cell may go on in them
                rows = self.rows(first, lines_of(chain([(first, data)], rest)), skip)
                for lines, batch in batched(self._data_among(rows, header, width, skip)):
                    cells = ([x[at] if at < len(x) else None for x in batch] for at in columns)
                    yield lines, [pa.array(column, pa.string()) for column in cells]

    def rows(self, first: int, lines: Iterator[str], skip: Skip) -> Numbered:
        lines = map(str.strip, lines) if self.separator == " " else lines
        reader = csv.reader(
            lines,
            delimiter=self.separator,
            quoting=csv.QUOTE_NONE if self._by_line else csv.QUOTE_MINIMAL,
            skipinitialspace=not self._by_line,
            strict=True,
        )
        unquotes = self._by_line and self.quotes == "usual"
        while True:
            line = first + reader.line_num
            try:
                row = next(reader)
                yield line, [_unquoted(x) if '"' in x else x for x in row] if unquotes else row
            except StopIteration:
                return
            except csv.Error:
                skip(f"{place(self.path, line)}: its quotes don't pair up. Double those in a cell.")

    def allow_line_breaks(self, start: int) -> None:
        """Take quoted ones in a TSV file, as pandas writes them, if only that makes rows whole."""

        def is_even(text: Delimited) -> bool:
            problems: list[str] = []
            rows = text.rows(start, lines_of(read_blocks(self.path, start)), problems.append)
            return len({len(row) for _, row in rows if any(row)}) == 1 and not problems

        may_quote = self._by_line and self.quotes == "usual"
        has_quotes = may_quote and any(b'"' in data for _, data in read_blocks(self.path, start))
        if has_quotes and not is_even(self) and is_even(replace(self, quotes="csv")):
            self.quotes = "csv"

    def is_quoted(self) -> bool:
        """Return whether a TSV file that should quote nothing was saved with CSV's quoting.

        It was if each cell that has a quote is quoted as a whole, and some cell shows that the
        quotes are not the text's own: it has doubled ones, or it begins the file.
        """
        first_quoted, is_certain = 0, False
        for line, text in enumerate(lines_of(read_blocks(self.path)), 1):
            if '"' not in text:
                continue
            cells = [cell for cell in text.removesuffix("\n").split("\t") if '"' in cell]
            if not all(map(_QUOTED.fullmatch, cells)):
                return False
            first_quoted = first_quoted or line
            is_certain |= any('""' in cell[1:-1] for cell in cells) or (line, text[0]) == (1, '"')
        if first_quoted and not is_certain:
            raise InputError(
                f"{place(self.path, first_quoted)}: the quotes around a cell may be part of its "
                "text, or CSV's quoting. Save the file with every cell quoted, or as JSON Lines."
            )
        return is_certain

    @property
    def _by_line(self) -> bool:
        """Most TSV files quote nothing, so a stray quote must not swallow the lines below."""
        return self.separator == "\t" and self.quotes != "csv"

    def _split_at_last(self, first: int, data: bytes) -> Block:
        ends = np.flatnonzero(np.frombuffer(data, np.uint8)[:-1] == ord("\n")) + 1
        bounds = pa.py_buffer(np.concatenate([[0], ends, [len(data)]], dtype=np.int32))
        lines = pa.StringArray.from_buffers(len(ends) + 1, bounds, pa.py_buffer(data))
        lines, once = pc.ascii_trim(lines, PADDING + "\n"), {"max_splits": 1, "reverse": True}
        kept = np.flatnonzero(to_numpy(pc.binary_length(lines), "int32"))
        lines = lines if len(kept) == len(lines) else _take(lines, kept)
        if self.separator.isspace():
            rows = pc.ascii_split_whitespace(lines, **once)
        else:
            rows = pc.split_pattern(lines, self.separator, **once)
        if len(cells := rows.values) < 2 * len(kept):  # a missing cell becomes null
            cells = pc.list_slice(rows, 0, 2, return_fixed_size_list=True).values
        return first + kept, [_take(cells, np.arange(at, len(cells), 2)) for at in (0, 1)]

    def _parse(self, data: bytes, header: list[str], width: int) -> list[pa.Array] | None:
        """Unless a row is ragged, or may be blank or the header.

        Quotes never get here, since Arrow joins two rows that have stray ones, and says nothing.
        """
        types = dict.fromkeys(map(str, range(width)), pa.string())
        try:
            table = read_csv(
                pa.py_buffer(data),
                ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=[*types]),
                ParseOptions(delimiter=self.separator, quote_char=False, ignore_empty_lines=False),
                ConvertOptions(column_types=types, check_utf8=False),
            )
        except pa.ArrowInvalid:
            return None
        cells = [x.chunk(0) if x.num_chunks == 1 else x.combine_chunks() for x in table.columns]
        blank = pc.min(pc.binary_length(cells[0])).as_py() == 0
        if blank or pc.any(pc.utf8_is_space(cells[0])).as_py():
            return None
        if any(header) and pc.index(pc.utf8_trim_whitespace(cells[0]), header[0]).as_py() >= 0:
            return None
        return cells if self._by_line else [pc.ascii_ltrim(column, " ") for column in cells]

    def _data_among(self, rows: Numbered, header: list[str], width: int, skip: Skip) -> Numbered:
        for line, row in rows:
            if len(row) > width and "".join(row[width:]).strip():
                fix = "Remove its stray tab" if self._by_line else "Quote any cell with a separator"
                skip(f"{place(self.path, line)}: it has {len(row)} columns, not {width}. {fix}.")
            elif "".join(row).strip() and not (header and [*map(str.strip, row)] == header):
                yield line, row


def _unquoted(cell: str) -> str:
    return cell[1:-1].replace('""', '"') if _QUOTED.fullmatch(cell) else cell


def batched(rows: Numbered) -> Iterator[tuple[np.ndarray, list[Any]]]:
    while batch := list(islice(rows, 2**12)):
        yield np.array([line for line, _ in batch]), [row for _, row in batch]


def _take(values: pa.Array, rows: np.ndarray) -> pa.Array:
    """Without pandas, as in `to_numpy`."""
    return values.take(pa.Array.from_buffers(pa.int64(), len(rows), [None, pa.py_buffer(rows)]))


def to_numpy(values: pa.Array, dtype: str) -> np.ndarray:
    """Arrow's own conversions import pandas, which takes as long as reading a million lines."""
    values = values.cast(dtype)
    if values.null_count:
        raise pa.ArrowInvalid("a value is missing")
    return np.frombuffer(values.buffers()[1] or b"", dtype)[values.offset :][: len(values)]
