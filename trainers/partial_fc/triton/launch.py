"""What the kernels share: how they are started, and how they read and write rows."""

# Triton reads a kernel's annotations as its own types.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators

from typing import Any

import torch
import triton
import triton.language as tl

from trainers.errors import InputError
from trainers.partial_fc.tables import MIN_NORM

_BLOCK_ELEMENTS = 2048
_MIN_NORM = tl.constexpr(MIN_NORM)


def launch(kernel: Any, grid: tuple[int, ...], **arguments: Any) -> None:
    """Run a kernel on the device of its first argument."""
    with torch.cuda.device_of(next(iter(arguments.values()))):
        kernel[grid](**arguments)


def over_rows(kernel: Any, size: int, width: int, **arguments: Any) -> None:
    """Run a kernel whose programs each take `ROWS` of `size` rows, whole."""
    columns = triton.next_power_of_2(width)
    rows = min(max(1, _BLOCK_ELEMENTS // columns), 64)
    grid = (triton.cdiv(size, rows),)
    launch(kernel, grid, **arguments, size=size, width=width, ROWS=rows, COLUMNS=columns)


def check_device(device: torch.device) -> None:
    if device.type != "cuda" and not triton.knobs.runtime.interpret:
        raise InputError(
            f"backend='triton' needs a CUDA device, not {device}. Use backend='torch', "
            "or set TRITON_INTERPRET=1 to test the kernels slowly."
        )


@triton.jit
def places(ROWS: tl.constexpr):
    """Return this program's rows as a column, in 64 bits, since tables pass 2³¹ elements."""
    return tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]


@triton.jit
def load(table, row, column, width, mask):
    return tl.load(table + row * width + column, mask=mask, other=0.0).to(tl.float32)


@triton.jit
def store(table, row, column, width, mask, values):
    tl.store(table + row * width + column, values.to(table.dtype.element_ty), mask=mask)


@triton.jit
def at_least(values, bound):
    # A NaN survives, so that a broken center or embedding shows in the loss.
    return tl.where(values < bound, bound, values)


@triton.jit
def norm_of(vectors):
    return at_least(tl.sqrt(tl.sum(vectors * vectors, 1, keep_dims=True)), _MIN_NORM)
