"""Reads UTF-8 text by lines and as delimited rows, with errors that name the file and the line.

`Delimited.blocks` is the one way to the rows, and the `csv` module defines what they are. Arrow is
a faster route to the same cells, for a block of lines that has no quotes and no irregular row.
The helpers for JSON text and for Arrow's arrays, which `tables.py` also needs, are here too.
"""

import csv
import io
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow.csv import ConvertOptions, ParseOptions, ReadOptions, read_csv

from trainers.errors import InputError

MAX_LINE = 10_000_000
BLOCK_BYTES = 2**20
#: What Python's NaN becomes in a JSON table. Most columns take it for a missing cell.
JSON_NAN = "\0NaN"

Block = tuple[np.ndarray, list[pa.Array]]  # the rows' lines, and an array for each column
Numbered = Iterator[tuple[int, Any]]  # rows, each with its line
Skip = Callable[[str], object]

PADDING = '\t ,;"'
_QUOTED = re.compile(r'"(?:[^"]|"")*"')

csv.field_size_limit(max(MAX_LINE, csv.field_size_limit()))
pa.enable_signal_handlers(False)  # a job has its own


def row_name(line: int) -> str:
    """Return what messages call a row. Rows that have no line of their own count down from −1."""
    return f"line {line}" if line >= 0 else f"row {-line}"


def place(path: Path | str, line: int) -> str:
    return f"{path}, {row_name(line)}"


def quoted(cell: str) -> str:
    """Return a cell for a message, in quotes and cut to 60 characters."""
    return repr(cell if len(cell) <= 60 else cell[:60] + "…")


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn an error in reading this file into an `InputError` that names it."""
    try:
        yield
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except (OSError, pa.ArrowException) as error:
        cause = getattr(error, "strerror", None) or str(error).strip().rstrip(".")
        raise InputError(f"{path}: {cause}. Name a file that can be read.") from error


def read_text(path: Path) -> str:
    with reading(path):
        return path.read_text("utf-8-sig")


def read_blocks(path: Path, start: int = 1) -> Iterator[tuple[int, bytes]]:
    """Yield blocks of whole lines from the line `start` on, each after the number of its first."""
    with reading(path), path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        line = 1 + len(list(islice(file, max(start - 1, 0))))
        while text := file.read(BLOCK_BYTES):
            end = file.readline(MAX_LINE)
            text += end
            if len(end) == MAX_LINE:
                where = place(path, line + text.count("\n", 0, -1))
                raise InputError(f"{where}: it is over {MAX_LINE:,} characters. Split it.")
            try:
                data = text.encode()
            except UnicodeEncodeError as error:
                where = place(path, line + text.count("\n", 0, error.start))
                raise InputError(f"{where}: not UTF-8 text. Save it as UTF-8.") from error
            yield line, data
            line += int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n")))


def lines_of(blocks: Iterable[tuple[int, bytes]]) -> Iterator[str]:
    return chain.from_iterable(io.StringIO(data.decode()) for _, data in blocks)


def read_lines(path: Path) -> Iterator[str]:
    return lines_of(read_blocks(path))


def standard_json(text: str) -> str:
    """Replace each NaN, which Python writes and JSON doesn't allow, with the text `JSON_NAN`."""
    if "NaN" not in text:
        return text
    return re.sub(r'("(?:[^"\\]++|\\.)*+")|NaN', lambda found: found[1] or r'"\u0000NaN"', text)


def parse_json(path: Path, text: str, kind: Any, expected: str) -> Any:
    try:
        return msgspec.json.decode(text, type=kind, strict=False)
    except (msgspec.DecodeError, RecursionError) as error:
        byte = re.search(r"\(byte (\d+)\)", str(error))
        where = place(path, text.encode().count(b"\n", 0, int(byte[1])) + 1) if byte else path
        raise InputError(f"{where}: it is not {expected}: {error}.") from error


def refuse_row(problem: str) -> None:
    """Raise for a malformed row, where none may be skipped."""
    raise InputError(problem)


@dataclass
class Delimited:
    """A file of delimited text, with the separator and the quoting that it is read by."""

    path: Path
    separator: str  # a space stands for any run of spaces
    quotes: str  # as in `Table`
    split_once: bool = False  # there are two columns, and the first may hold the separator

    def blocks(
        self, start: int, header: list[str], columns: Sequence[int], skip: Skip
    ) -> Iterator[Block]:
        """Yield these columns from the line `start` on, without blank rows and the header."""
        width = len(header) or max(columns) + 1
        blocks = read_blocks(self.path, start)
        for first, data in blocks:
            quoted = self.quotes != "none" and b'"' in data
            if self.split_once:
                yield self._split_at_last(first, data)
            elif not quoted and (parsed := self._parse_with_arrow(data, header, width)):
                yield first + np.arange(len(parsed[0])), [parsed[at] for at in columns]
            else:
                # A quoted cell may go on in the later blocks.
                rest = blocks if quoted and not self._one_row_per_line else ()
                rows = self.rows(first, lines_of(chain([(first, data)], rest)), skip)
                for lines, batch in batched(self._data_rows(rows, header, width, skip)):
                    cells = ([x[at] if at < len(x) else None for x in batch] for at in columns)
                    yield lines, [pa.array(column, pa.string()) for column in cells]

    def rows(self, first: int, lines: Iterator[str], skip: Skip) -> Numbered:
        """Parse lines that begin at the line `first`, and yield each row after its line."""
        lines = map(str.strip, lines) if self.separator == " " else lines
        reader = csv.reader(
            lines,
            delimiter=self.separator,
            quoting=csv.QUOTE_NONE if self._one_row_per_line else csv.QUOTE_MINIMAL,
            skipinitialspace=not self._one_row_per_line,
            strict=True,
        )
        unquotes = self._one_row_per_line and self.quotes == "usual"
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
        """Allow quoted line breaks in a TSV file, if only that gives all rows one width.

        That is how pandas writes them.
        """

        def is_even(text: Delimited) -> bool:
            problems: list[str] = []
            rows = text.rows(start, lines_of(read_blocks(self.path, start)), problems.append)
            return len({len(row) for _, row in rows if any(row)}) == 1 and not problems

        may_quote = self._one_row_per_line and self.quotes == "usual"
        has_quotes = may_quote and any(b'"' in data for _, data in read_blocks(self.path, start))
        if has_quotes and not is_even(self) and is_even(replace(self, quotes="csv")):
            self.quotes = "csv"

    def is_quoted(self) -> bool:
        """Return whether a TSV file that should quote nothing was saved with CSV's quoting.

        It was if each cell that has a quote is quoted as a whole, and some cell shows that the
        quotes are not the text's own: it has doubled ones, or it begins the file.
        """
        first_quoted, is_certain = 0, False
        for line, row in replace(self, quotes="none").rows(1, read_lines(self.path), refuse_row):
            cells = [cell for cell in row if '"' in cell]
            if not cells:
                continue
            if not all(map(_QUOTED.fullmatch, cells)):
                return False
            first_quoted = first_quoted or line
            if any('""' in cell[1:-1] for cell in cells) or (line == 1 and '"' in row[0]):
                is_certain = True
        if first_quoted and not is_certain:
            raise InputError(
                f"{place(self.path, first_quoted)}: the quotes around a cell may be part of its "
                "text, or CSV's quoting. Save the file with every cell quoted, or as JSON Lines."
            )
        return is_certain

    @property
    def _one_row_per_line(self) -> bool:
        """Whether a quote can't span lines. Most TSV files quote nothing, and have stray ones."""
        return self.separator == "\t" and self.quotes != "csv"

    def _split_at_last(self, first: int, data: bytes) -> Block:
        """Split each line at its last separator, for a list whose paths may hold separators."""
        ends = np.flatnonzero(np.frombuffer(data, np.uint8)[:-1] == ord("\n")) + 1
        bounds = pa.py_buffer(np.concatenate([[0], ends, [len(data)]], dtype=np.int32))
        lines = pa.StringArray.from_buffers(len(ends) + 1, bounds, pa.py_buffer(data))
        lines = pc.ascii_trim(lines, PADDING + "\n")
        once = {"max_splits": 1, "reverse": True}
        kept = np.flatnonzero(to_numpy(pc.binary_length(lines), "int32"))
        lines = lines if len(kept) == len(lines) else _take(lines, kept)
        if self.separator.isspace():
            rows = pc.ascii_split_whitespace(lines, **once)
        else:
            rows = pc.split_pattern(lines, self.separator, **once)
        cells = rows.values
        if len(cells) < 2 * len(kept):  # a missing cell becomes null
            cells = pc.list_slice(rows, 0, 2, return_fixed_size_list=True).values
        return first + kept, [_take(cells, np.arange(at, len(cells), 2)) for at in (0, 1)]

    def _parse_with_arrow(
        self, data: bytes, header: list[str], width: int
    ) -> list[pa.Array] | None:
        """Return a block's columns, or None if a row is ragged or may be blank or the header.

        The block must have no quotes, since Arrow silently joins two rows that have stray ones.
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
        return (
            cells if self._one_row_per_line else [pc.ascii_ltrim(column, " ") for column in cells]
        )

    def _data_rows(self, rows: Numbered, header: list[str], width: int, skip: Skip) -> Numbered:
        """Yield the rows that are neither blank nor the header, and skip those too wide."""
        for line, row in rows:
            if len(row) > width and "".join(row[width:]).strip():
                fix = "Quote any cell with a separator"
                if self._one_row_per_line:
                    fix = "Remove its stray tab"
                skip(f"{place(self.path, line)}: it has {len(row)} columns, not {width}. {fix}.")
            elif "".join(row).strip() and not (header and [*map(str.strip, row)] == header):
                yield line, row


def _unquoted(cell: str) -> str:
    return cell[1:-1].replace('""', '"') if _QUOTED.fullmatch(cell) else cell


def batched(rows: Numbered) -> Iterator[tuple[np.ndarray, list[Any]]]:
    """Yield the rows a few thousand at a time, as an array of their lines and a list of them."""
    while batch := list(islice(rows, 2**12)):
        yield np.array([line for line, _ in batch]), [row for _, row in batch]


def _take(values: pa.Array, rows: np.ndarray) -> pa.Array:
    """Select rows without importing pandas, which `take` does when it is given a NumPy array."""
    return values.take(pa.Array.from_buffers(pa.int64(), len(rows), [None, pa.py_buffer(rows)]))


def to_numpy(values: pa.Array, dtype: str) -> np.ndarray:
    """Convert an Arrow array to NumPy, without the import of pandas that Arrow's way costs."""
    values = values.cast(dtype)
    if values.null_count:
        raise pa.ArrowInvalid("a value is missing")
    return np.frombuffer(values.buffers()[1] or b"", dtype)[values.offset :][: len(values)]
