"""Reads, writes and copies the rows of sharded tables, whatever dtype they are stored in.

A table of int8 has a second one beside it, with an fp32 scale for each of its vectors: its values
are `tables["centers"] * tables["centers_scale"]`. The functions here take a module's live `rows()`
as well as the tensors of a checkpoint's file. They make an fp32 copy of the rows that they are
given, so go through a large table in blocks.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

#: The largest magnitude in each vector of an int8 table.
INT8_LIMIT = 127
#: A vector of zeros gets this scale, so that it can be divided by.
MIN_SCALE = 1e-30
BLOCK_ROWS = 2**16

Tables = Mapping[str, Tensor]
Index = slice | Tensor


def scale_key(key: str) -> str:
    """Return the name of the table that holds an int8 table's scales."""
    return f"{key}_scale"


def with_scale(tables: Tables, key: str) -> list[str]:
    """Return the name of a table, and that of its scales if it has them."""
    return [key, scale_key(key)] if scale_key(key) in tables else [key]


def without_scales(tables: Tables) -> list[str]:
    """Return the names of the tables, other than those that hold another's scales."""
    scales = {scale_key(key) for key in tables}
    return [key for key in tables if key not in scales]


def read_floats(tables: Tables, key: str, rows: Index) -> Tensor:
    """Return a copy of these rows of a table, in fp32."""
    values = tables[key][rows].to(torch.float32, copy=True)
    return values.mul_(tables[scale_key(key)][rows]) if scale_key(key) in tables else values


@torch.no_grad()
def write_floats(tables: Tables, key: str, rows: Index, values: Tensor) -> None:
    """Set these rows of a table to the nearest values that it can hold."""
    table = tables[key]
    values = values.to(table.device)
    if scale_key(key) in tables:
        largest = values.float().abs().amax(-1, keepdim=True)
        scales = largest.div_(INT8_LIMIT).clamp_(min=MIN_SCALE)
        tables[scale_key(key)][rows] = scales
        values = (values / scales).round_()
    table[rows] = values.to(table.dtype)


@torch.no_grad()
def copy_rows(key: str, source: Tables, source_rows: Index, target: Tables, rows: Index) -> None:
    """Copy rows of a table, with their scales. They keep their bits if the dtypes are the same."""
    if with_scale(source, key) != with_scale(target, key):
        write_floats(target, key, rows, read_floats(source, key, source_rows))
        return
    for name in with_scale(source, key):
        saved = source[name][source_rows]
        if isinstance(rows, slice):
            target[name][rows].copy_(saved)
        else:
            target[name][rows] = saved.to(target[name])


def copy_range(key: str, source: Tables, first: int, target: Tables) -> None:
    """Fill a whole table from the source's rows that begin at `first`, in blocks."""
    count = len(target[key])
    for start in range(0, count, BLOCK_ROWS):
        stop = min(start + BLOCK_ROWS, count)
        copy_rows(key, source, slice(first + start, first + stop), target, slice(start, stop))
