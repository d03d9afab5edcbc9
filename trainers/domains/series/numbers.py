"""Reads cells as numbers, with a decimal point or a decimal comma."""

import re
from contextlib import suppress

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from trainers.data.delimited import quoted
from trainers.data.tables import Table

Values = NDArray[np.float64]

_LARGEST = 1e30  # fits in float32, and its square in float64
_MARKS = {"point": (".", ","), "comma": (",", ".")}  # before decimals, between thousands
_PLAIN = str.maketrans({"−": "-", "\xa0": " ", "\u202f": " ", "'": " ", "\u2019": " "})
_MISSING = ("", "-", "?", "na", "n/a", "#n/a", "nan", "none", "null")


def read_numbers(
    table: Table, lines: np.ndarray, cells: pa.Table, rows: np.ndarray, decimal: str | None
) -> Values:
    """Only `rows` must be whole, but any row may show which decimal mark the file has."""
    values = _parse(table, lines, cells, decimal).reshape(cells.num_columns, -1).T[rows]
    if not len(wrong := np.argwhere(~(np.abs(values) <= _LARGEST))):
        return np.ascontiguousarray(values)
    row, name = rows[wrong[0, 0]], cells.column_names[wrong[0, 1]]
    cell = cells[name][row].as_py()
    more = f" (and {len(wrong) - 1:,} more cells)" if len(wrong) > 1 else ""
    if cell.lower() in _MISSING:
        problem = f"{name} has no value{more}. Fill it in"
    else:
        problem = f"{name} is {quoted(cell)}{more}. Write a plain number within ±1e30"
        problem += ", with the file's own decimal mark" if re.search("[.,]", cell) else ""
    raise table.error(lines[row], f"{problem}, or leave the column out of dataset.columns.")


def _parse(table: Table, lines: np.ndarray, cells: pa.Table, decimal: str | None) -> Values:
    """One column after another, with NaN where a cell is no number."""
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
    whole = rf"\d+|[1-9]\d{{0,2}}([{group} ]\d{{3}})+"
    number = re.compile(rf"[-+]?(({whole})([{mark}]\d*)?|[{mark}]\d+)([eE][-+]?\d+)?")
    bare = str.maketrans({mark: ".", group: None, " ": None})
    return np.array([float(c.translate(bare)) if number.fullmatch(c) else np.nan for c in cells])
