"""A table's column `split`, which says whether each row is for training, validation or testing."""

import re

import numpy as np

from trainers.data.protocols import Indices
from trainers.data.tables.delimited import to_numpy
from trainers.data.tables.lines import quoted
from trainers.data.tables.table import Table, folded
from trainers.errors import InputError

COLUMN = "split"
_SPELLINGS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev", "development"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


def split_named(cell: str) -> str | None:
    """Return "train", "val" or "test" by the cell's first word, as in `dev-clean` or `train2`."""
    return _SPELLINGS.get(re.split("[^a-z]", folded(cell))[0])


def unknown_split(cell: str) -> str:
    return (
        f"its split is {quoted(cell)}, and not train, val or test. Correct it, or rename the "
        "column to use all rows."
    )


def lines_by_split(table: Table) -> dict[str, Indices]:
    """Return the lines of each split's rows, or nothing if the rows are all of one split."""
    if (column := table.find(COLUMN)) is None:
        return {}
    by_cell: dict[str, list[Indices]] = {}
    # Malformed rows are reported by the reader of the other columns.
    for lines, (cells,) in table.blocks([column], lambda problem: None):
        encoded = cells.dictionary_encode(null_encoding="encode")
        codes = to_numpy(encoded.indices, "int32")
        for code, cell in enumerate(encoded.dictionary.to_pylist()):
            by_cell.setdefault((cell or "").strip(), []).append(lines[codes == code])
    if len(by_cell) < 2:
        return {}
    by_split: dict[str, list[Indices]] = {}
    for cell, parts in by_cell.items():
        if not (split := split_named(cell)):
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
