"""Reads tables: delimited text, JSON Lines, a JSON array, Parquet and Arrow.

`Table` reads columns by position, and `Columns` by name. Cells stay text, since only the caller
knows whether `007` is a number. A column named `split` says whether each row is for training,
validation or testing.
"""

import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import compress, islice
from pathlib import Path
from typing import Any, Literal

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainers.data.delimited import (
    JSON_NAN,
    Block,
    Delimited,
    Numbered,
    Skip,
    batched,
    parse_json,
    place,
    quoted,
    read_blocks,
    read_lines,
    read_text,
    reading,
    refuse_row,
    standard_json,
    to_numpy,
)
from trainers.data.protocols import Damage, Indices
from trainers.data.splits import SPLIT_NAMES
from trainers.errors import InputError

_HEAD_ROWS = 200
_JSON = re.compile(r'(\[\s*)?\{\s*"')
_PARQUET, _ARROW = b"PAR1\x15", b"\xff\xff\xff\xff"  # how their files begin
_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".parquet", ".arrow")
SPLIT_COLUMN = "split"

Cells = list[str]
Record = tuple[int, dict[str, str]]  # a row's line, and its cells by column


def _ignore(problem: str) -> None:
    """Pass over a malformed row, which is reported when the whole file is read."""


class Table:
    """A file of rows.

    Constructing one reads only `head`, which maps the line of each top row to its cells. `above` is
    the part of `head` before the line `start`.

    Args:
        path: The file, or a folder that the `datasets` library saved.
        begins: Tells the header, or the first row of data, from a title. The first line that it
            accepts becomes `start`, and the separator that made it fit is used for the file.
        separators: Those to try, the likeliest first.
        quotes: With "none", `"` is an ordinary character. With "usual", a cell between tabs can
            be quoted only as a whole, and with "csv" it may also hold tabs and line breaks.
        max_gib: The limit of the file's size.
    """

    nested = False  # lists and objects are given as JSON, and not as missing cells
    keeps_nan: Sequence[str] = ()  # the keys whose NaN is given as text, and not as a missing cell

    def __init__(
        self,
        path: Path,
        begins: Callable[[Cells], object] = any,
        separators: str = "\t;|,",
        quotes: Literal["none", "usual", "csv"] = "usual",
        max_gib: int = 64,
    ) -> None:
        self.path, self._shards = path, sorted(path.glob("data-*.arrow")) or [path]
        self.names: Cells = []  # for delimited text, the caller picks them from `head`
        self.delimited: Delimited | None = None
        if splits := sorted(path.glob("*/data-00000-*.arrow")):
            raise InputError(f"{path} holds several splits. Name one, such as {splits[-1].parent}.")
        if path.suffix.lower() in (".gz", ".bz2", ".xz", ".zst", ".zip", ".xlsx", ".xls", ".ods"):
            raise InputError(f"{path}: such files are not read. Unpack it, or save it as CSV.")
        with reading(path):
            if path.stat().st_size > max_gib * 2**30:
                raise InputError(f"{path} is larger than {max_gib} GiB. Keep fewer rows.")
            with self._shards[0].open("rb") as file:
                self._top = file.read(4096)
            self._top_text = self._top.decode("utf-8-sig", "replace").lstrip()
            self.is_json = bool(_JSON.match(self._top_text)) or "json" in path.suffix.lower()
            if self.is_json:
                top = [row for _, row in islice(self._objects(_ignore), _HEAD_ROWS)]
                self.names = list(dict.fromkeys(key for row in top for key in row))
                if len(top) == 1 and all(isinstance(x, dict | list) for x in top[0].values()):
                    raise InputError(
                        f"{path} is one JSON object. Save an object for each row, as pandas' "
                        "to_json does with orient='records'."
                    )
                if not self.names:
                    next(self._objects(refuse_row), None)  # says what the file has instead
            elif self._top.startswith((_PARQUET, _ARROW)):
                self.names = next((batch.schema.names for batch in self._batches(None)), [])
            else:
                texts = [Delimited(path, separator, quotes) for separator in separators]
                lines = list(islice(read_lines(path), 2 * _HEAD_ROWS))
                tops = [(text, _head(text.rows(1, iter(lines), _ignore))) for text in texts]
                self.delimited, self.head = min(tops, key=lambda top: _rank(top[1], begins))
        if not self.delimited:
            self.head, begins = _head(self.rows(range(len(self.names)), _ignore)), any
        self.start = next((line for line, row in self.head.items() if begins(row)), 0)
        self.above = {line: row for line, row in self.head.items() if 0 < line < self.start}

    def error(self, line: int, problem: str) -> InputError:
        return InputError(f"{place(self.path, line)}: {problem}")

    def header(self) -> Cells:
        """Return `names`, or else the row above `start` if it names every cell but an index."""
        if self.names or not self.above:
            return self.names
        above, row = self.above[max(self.above)], self.head[self.start]
        fits = len(above) == len(row) and all(compress(above[1:], row[1:]))
        return above if fits else []

    def find(self, name: str) -> int | None:
        """Return the column of that name, or else the one that has it in another letter case."""
        found = [i for i, other in enumerate(self.names) if other == name]
        found = found or [i for i, other in enumerate(self.names) if folded(other) == folded(name)]
        if len(found) > 1 and not self.is_json:  # JSON rows may each spell a key differently
            raise self.error(self.start, f"{len(found)} columns are named {name}. Rename them.")
        return found[0] if found else None

    def blocks(self, columns: Sequence[int], skip: Skip = refuse_row) -> Iterator[Block]:
        """Yield blocks of the rows from `start` on, without blank ones and the header.

        A missing cell is null.

        Args:
            columns: Positions from 0. Without `names`, no row may have cells past the highest.
            skip: Is told of each malformed row, which is then left out.
        """
        if self.delimited:
            yield from self.delimited.blocks(self.start, self.names, columns, skip)
        elif self.is_json:
            keys = [self.names[column] for column in columns]
            for lines, rows in batched(self._objects(skip)):
                rows = [(row, {folded(key): value for key, value in row.items()}) for row in rows]
                yield lines, [self._json_column(key, rows) for key in keys]
        else:
            names, done = [self.names[column] for column in columns], 0
            for batch in self._batches(names):
                numbers = -1 - done - np.arange(len(batch))  # see `row_name`
                yield numbers, [self._cast(batch[name]) for name in names]
                done += len(batch)
        pa.default_memory_pool().release_unused()

    def rows(self, columns: Sequence[int], skip: Skip = refuse_row) -> Numbered:
        """Yield the rows that `blocks` gives, each as its line and a tuple of its cells."""
        for lines, cells in self.blocks(columns, skip) if columns else ():
            rows = zip(*(column.to_pylist() for column in cells), strict=True)
            yield from zip(lines.tolist(), rows, strict=True)

    def numbers(self, lines: np.ndarray, cells: pa.Array, dtype: str = "float64") -> np.ndarray:
        """Convert a block's column to numbers, or raise for the first cell that is none."""
        try:
            return to_numpy(pc.ascii_trim_whitespace(cells), dtype)
        except pa.ArrowInvalid:
            if len(cells) == 1:
                kind = "whole number" if "int" in dtype else "number"
                cell = quoted(cells[0].as_py() or "")
                raise self.error(lines[0], f"expected a {kind}, but got {cell}.") from None
        # Halve the column until the first bad cell stands alone.
        halves = slice(len(cells) // 2), slice(len(cells) // 2, None)
        return np.concatenate([self.numbers(lines[half], cells[half], dtype) for half in halves])

    def _json_column(self, key: str, rows: list[tuple[dict[str, Any], dict[str, Any]]]) -> pa.Array:
        """Return one column. Each row is given as it is written, and with its keys folded."""
        nan = "NaN" if folded(key) in self.keeps_nan else None
        values = (row.get(key, alike.get(folded(key))) for row, alike in rows)
        return self._as_text(nan if value == JSON_NAN else value for value in values)

    def _objects(self, skip: Skip) -> Numbered:
        decode, is_array = msgspec.json.Decoder(dict).decode, self._top_text.startswith("[")
        for line, text in self._items if is_array else enumerate(read_lines(self.path), 1):
            try:
                if text.strip():
                    yield line, decode(standard_json(text))
            except (msgspec.DecodeError, RecursionError) as error:
                skip(f"{place(self.path, line)}: expected a JSON object: {error}.")

    @cached_property
    def _items(self) -> list[tuple[int, str]]:
        """The items of a JSON array, each with its line, or with its row if some share a line."""
        text, lines, start, end = standard_json(read_text(self.path)), [1], 0, 0
        raw = parse_json(self.path, text, list[msgspec.Raw], "a JSON array")
        items = [str(item, "utf-8") for item in raw]
        for item in items:
            before, start = start, text.index(item, end)
            lines.append(lines[-1] + text.count("\n", before, start))
            end = start + len(item)
        apart = len(set(lines[1:])) == len(items)
        return [*zip(lines[1:] if apart else range(-1, -1 - len(items), -1), items, strict=True)]

    def _batches(self, names: Cells | None) -> Iterator[pa.RecordBatch]:
        from pyarrow.parquet import ParquetFile  # it loads the clients of cloud file systems

        for shard in self._shards:
            with reading(shard), shard.open("rb") as file:
                if self._top.startswith(_PARQUET):
                    reader = ParquetFile(file, pre_buffer=False, buffer_size=2**20)
                    yield from reader.iter_batches(2**12, columns=names, use_threads=False)
                else:
                    yield from pa.ipc.open_stream(file)

    def _cast(self, column: pa.Array) -> pa.Array:
        try:
            return column.cast(pa.string())
        except pa.ArrowException:
            return self._as_text(column.to_pylist())

    def _as_text(self, values: Iterable[Any]) -> pa.Array:
        kinds = (int, float, list, dict) if self.nested else (int, float)
        cells = (msgspec.json.encode(v).decode() if isinstance(v, kinds) else v for v in values)
        return pa.array([cell if isinstance(cell, str) else None for cell in cells], pa.string())


@lru_cache(4096)
def folded(name: str) -> str:
    """Return a column's name in the form by which names are compared."""
    return unicodedata.normalize("NFC", name).strip().casefold()


def _head(rows: Numbered) -> dict[int, Cells]:
    stripped = ((line, [(cell or "").strip() for cell in row]) for line, row in rows)
    return dict(islice(((line, row) for line, row in stripped if any(row)), _HEAD_ROWS))


def _rank(head: dict[int, Cells], begins: Callable[[Cells], object]) -> tuple[float, int]:
    """Return a sort key for a separator: the earlier that its rows fit `begins`, the better."""
    fits = ((line, len(row) == 1) for line, row in head.items() if begins(row))
    return next(fits, (np.inf, -sum(len(row) > 1 for row in head.values())))


def split_named(cell: str) -> str | None:
    """Return "train", "val" or "test" by the cell's first word, as in `dev-clean` or `train2`."""
    return SPLIT_NAMES.get(re.split("[^a-z]", folded(cell))[0])


def unknown_split(cell: str) -> str:
    return (
        f"its split is {quoted(cell)}, and not train, val or test. Correct it, or rename the "
        "column to use all rows."
    )


def lines_by_split(table: Table) -> dict[str, Indices]:
    """Return the lines of each split's rows, or nothing if the rows are all of one split."""
    column = table.find(SPLIT_COLUMN)
    if column is None:
        return {}
    by_cell: dict[str, list[Indices]] = {}
    # Malformed rows are reported by the reader of the other columns.
    for lines, (cells,) in table.blocks([column], _ignore):
        encoded = cells.dictionary_encode(null_encoding="encode")
        codes = to_numpy(encoded.indices, "int32")
        for code, cell in enumerate(encoded.dictionary.to_pylist()):
            by_cell.setdefault((cell or "").strip(), []).append(lines[codes == code])
    if len(by_cell) < 2:
        return {}
    by_split: dict[str, list[Indices]] = {}
    for cell, parts in by_cell.items():
        split = split_named(cell)
        if not split:
            raise table.error(parts[0][0], unknown_split(cell))
        by_split.setdefault(split, []).extend(parts)
    return {split: np.concatenate(x) for split, x in by_split.items()} if len(by_split) > 1 else {}


def lines_of_others(table: Table, split: str | None) -> Indices:
    """Return the lines to leave out when reading this split. With None, all rows are read."""
    lines = lines_by_split(table) if split else {}
    if lines and split not in lines:
        raise InputError(
            f"{table.path} has rows of the splits {' and '.join(lines)}, and none of {split}. "
            "Correct its column split, or rename that to use all rows."
        )
    others = [part for name, part in lines.items() if name != split]
    return np.concatenate(others) if others else np.zeros(0, np.int64)


def has_columns(path: Path) -> bool:
    """Return whether a path names a table. Any other file is plain text."""
    return path.suffix.lower() in _SUFFIXES or path.is_dir()


@dataclass(frozen=True)
class Columns:
    """The columns to read. Their names match in any case."""

    required: Sequence[str]
    optional: Sequence[str]
    remedy: str  # what to do about a missing column
    #: Tabs are the only separator, and `"` is an ordinary character: always, or unless the whole
    #: file turns out to have CSV's quoting.
    verbatim: Literal["always", "unless quoted"] | None = None
    unnamed: Sequence[str] = ()  # the columns of a file that has no header
    aliases: Sequence[tuple[str, str]] = ()  # a column, and another name that it may have
    nested: bool = False  # as in `Table`
    keeps_nan: Sequence[str] = ()  # as in `Table`

    def split_names(self, path: Path) -> Collection[str]:
        """Return the splits that the table has rows for, if it has several."""
        return lines_by_split(self._open(path)).keys() if self._may_have_splits else ()

    def read(self, path: Path, damage: Damage, split: str | None = None) -> Iterator[Record]:
        """Yield each row's line and cells. A table of several splits gives only `split`."""
        table = self._open(path)
        others = set(lines_of_others(table, split if self._may_have_splits else None).tolist())
        wanted = [*((name, name) for name in (*self.required, *self.optional)), *self.aliases]
        if table.is_json:  # a key may first appear further down
            table.names += [alias for _, alias in wanted if table.find(alias) is None]
        present = [(name, at) for name, alias in wanted if (at := table.find(alias)) is not None]
        for line, row in table.rows([at for _, at in present], damage.skip):
            if line in others:
                continue
            cells: dict[str, str] = {}
            for (name, _), cell in zip(present, row, strict=True):
                if cell is not None:
                    cells.setdefault(name, cell)
            if absent := [name for name in self.required if name not in cells]:
                damage.skip(f"{place(path, line)}: it has no {absent[0]}.")
            else:
                yield line, cells

    @property
    def _may_have_splits(self) -> bool:
        """Whether a column `split` marks the splits. It doesn't if it is a required column."""
        return SPLIT_COLUMN not in map(folded, self.required)

    def _open(self, path: Path) -> Table:
        separators = "\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|"
        if self.verbatim:
            separators = "\t"
        table = Table(path, lambda row: not self._absent(row), separators)
        table.nested, table.keeps_nan = self.nested, self.keeps_nan
        table.names = table.names or table.head.get(table.start) or list(self.unnamed)
        if self._absent(table.names):
            found = table.names or max([*table.head.values()][:3], key=len, default=[])
            absent = self._absent(found)
            start = f"It begins with: {', '.join(found)[:200]}" if found else "It is empty"
            raise InputError(f"{path} has no column {' or '.join(absent)}. {start}. {self.remedy}")
        if table.delimited and self.verbatim:
            is_quoted = self.verbatim == "unless quoted" and table.delimited.is_quoted()
            table.delimited.quotes = "usual" if is_quoted else "none"
        elif table.delimited:
            table.delimited.allow_line_breaks(table.start)
        elif table.is_json and table.find(SPLIT_COLUMN) is None and _mentions_split(path):
            table.names.append(SPLIT_COLUMN)  # it may first appear further down
        return table

    def _absent(self, header: Cells) -> list[str]:
        names = set(map(folded, header))
        names |= {name for name, alias in self.aliases if alias in names}
        return [name for name in self.required if folded(name) not in names]


def _mentions_split(path: Path) -> bool:
    return any(f'"{SPLIT_COLUMN}"'.encode() in data.lower() for _, data in read_blocks(path))
