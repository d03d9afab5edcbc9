"""Reads a table's columns by their names."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from trainers.data.damage import Damage
from trainers.data.tables.lines import place, read_blocks
from trainers.data.tables.split_column import COLUMN, lines_by_split, lines_of_others
from trainers.data.tables.table import Row, Table, folded
from trainers.errors import InputError

Record = tuple[int, dict[str, str]]  # a row's line, and its cells by column

_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".parquet", ".arrow")


def has_columns(path: Path) -> bool:
    """Other files are plain text."""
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

    def splits(self, path: Path) -> Collection[str]:
        """Return the splits that the table has rows for, if it has several."""
        return lines_by_split(self._open(path)).keys() if self._may_have_splits else ()

    def read(self, path: Path, damage: Damage, split: str | None = None) -> Iterator[Record]:
        """With `split`, a table that has rows of several splits gives only those of this one."""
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
        """A column of that name may also be the one that is learnt."""
        return COLUMN not in map(folded, self.required)

    def _open(self, path: Path) -> Table:
        order = "\t" if self.verbatim else "\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|"
        table = Table(path, lambda row: not self._absent(row), order)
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
        elif table.is_json and table.find(COLUMN) is None and _mentions_split(path):
            table.names.append(COLUMN)  # it may first appear further down
        return table

    def _absent(self, header: Row) -> list[str]:
        names = set(map(folded, header))
        names |= {name for name, alias in self.aliases if alias in names}
        return [name for name in self.required if folded(name) not in names]


def _mentions_split(path: Path) -> bool:
    return any(f'"{COLUMN}"'.encode() in data.lower() for _, data in read_blocks(path))
