"""The tile's work as three Triton kernels. The matrix products stay with cuBLAS.

Offsets are 64-bit, since tables pass 2³¹ elements. A pointer that is None drops its code.
"""

# Triton reads a kernel's annotations as its own types.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from trainers.errors import InputError
from trainers.heads import kernels
from trainers.heads.kernels import Tile, TorchKernels, Update
from trainers.heads.rules import SGD, UPDATES, coefficients, moments
from trainers.heads.scratch import Scratch

_BLOCK_ELEMENTS = 2048
_LOGIT_BLOCK = 64
_MIN_NORM = tl.constexpr(kernels.MIN_NORM)
_LOWEST_EXPONENT = tl.constexpr(kernels.LOWEST_EXPONENT)


@triton.jit
def _locate(rows, start, size, ROWS: tl.constexpr):
    """This program's places in the tile, and their rows in the tables."""
    place = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    row = start + place
    if rows is not None:
        row = tl.load(rows + place, mask=place < size, other=0)
    return place, row


@triton.jit
def _load(table, row, column, width, mask):
    return tl.load(table + row * width + column, mask=mask, other=0.0).to(tl.float32)


@triton.jit
def _store(table, row, column, width, mask, values, noise, noise_rows, table_number):
    if noise is not None:
        turn = (row + table_number) % noise_rows
        bits = values.to(tl.int32, bitcast=True) + tl.load(noise + turn * width + column, mask=mask)
        values = (bits & -65536).to(tl.float32, bitcast=True)
    tl.store(table + row * width + column, values.to(table.dtype.element_ty), mask=mask)


@triton.jit(do_not_specialize=["start", "size"])
def gather_kernel(
    centers, rows, norms, out, start, size, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    place, row = _locate(rows, start, size, ROWS)
    column = tl.arange(0, COLUMNS)[None, :]
    mask = (place < size) & (column < width)
    center = _load(centers, row, column, width, mask)
    norm = tl.maximum(tl.sqrt(tl.sum(center * center, 1, keep_dims=True)), _MIN_NORM)
    tl.store(norms + place, norm, mask=place < size)
    tl.store(out + place * width + column, (center / norm).to(out.dtype.element_ty), mask=mask)


@triton.jit(do_not_specialize=["size"])
def softmax_kernel(logits, shift, out, partial_sums, size, batch, BLOCK: tl.constexpr):
    block = tl.program_id(0).to(tl.int64)
    place = block * BLOCK + tl.arange(0, BLOCK)[:, None]
    sample = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    mask = (place < size) & (sample < batch)
    exponent = tl.load(logits + place * batch + sample, mask=mask, other=0.0)
    exponent -= tl.load(shift + sample, mask=sample < batch, other=0.0)
    terms = tl.where(mask, tl.exp2(tl.maximum(exponent, _LOWEST_EXPONENT)), 0.0)
    tl.store(out + place * batch + sample, terms.to(out.dtype.element_ty), mask=mask)
    if partial_sums is not None:
        # Not atomic adds, whose order would change from run to run.
        sums = tl.sum(terms, 0, keep_dims=True)
        tl.store(partial_sums + block * batch + sample, sums, mask=sample < batch)


@triton.jit(do_not_specialize=["start", "size"])
def update_kernel(
    centers,
    first_moment,
    second_moment,
    updates,
    rows,
    norms,
    gradients,
    gradient_scale,
    live,
    noise,
    noise_rows,
    start,
    size,
    width,
    lr,
    decay,
    shrink,
    keep1,
    take1,
    keep2,
    take2,
    log_beta1,
    log_beta2,
    eps,
    NESTEROV: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """The numbers from `lr` to `eps` are those of `rules.coefficients`."""
    place, row = _locate(rows, start, size, ROWS)
    column = tl.arange(0, COLUMNS)[None, :]
    active = place < size
    if live is not None:
        active = active & (start + place < tl.load(live))
    mask = active & (column < width)

    center = _load(centers, row, column, width, mask)
    inverse = 1.0 / tl.load(norms + place, mask=active, other=1.0)
    unit = center * inverse
    gradient = _load(gradients, place, column, width, mask)
    gradient -= unit * tl.sum(gradient * unit, 1, keep_dims=True)
    gradient = gradient * (inverse * tl.load(gradient_scale)) + decay * center

    direction = gradient
    if updates is not None:
        count = tl.load(updates + row, mask=active, other=0) + 1
    if first_moment is not None:
        taken = take1 * gradient
        if updates is not None and second_moment is None:
            taken = tl.where(count > 1, taken, gradient)
        first = keep1 * _load(first_moment, row, column, width, mask) + taken
        direction = gradient + keep1 * first if NESTEROV else first
    if second_moment is not None:
        second = keep2 * _load(second_moment, row, column, width, mask)
        second += take2 * gradient * gradient
        correction1 = (1.0 - tl.exp(count.to(tl.float64) * log_beta1)).to(tl.float32)
        correction2 = (1.0 - tl.exp(count.to(tl.float64) * log_beta2)).to(tl.float32)
        direction = first / correction1 / (tl.sqrt(second / correction2) + eps)

    # Several threads may load one value, and none may see another's store.
    tl.debug_barrier()
    center = shrink * center - lr * direction
    _store(centers, row, column, width, mask, center, noise, noise_rows, 0)
    if first_moment is not None:
        _store(first_moment, row, column, width, mask, first, noise, noise_rows, 1)
    if second_moment is not None:
        _store(second_moment, row, column, width, mask, second, noise, noise_rows, 2)
    if updates is not None:
        tl.store(updates + row, count, mask=active)


class TritonKernels(TorchKernels):
    def __init__(self, tables: dict[str, Tensor], scratch: Scratch) -> None:
        super().__init__(tables, scratch)
        self._width = tables["centers"].shape[1]
        columns = triton.next_power_of_2(self._width)
        self._block = {"ROWS": max(1, _BLOCK_ELEMENTS // columns), "COLUMNS": columns}

    def unit_centers(self, tile: Tile, dtype: torch.dtype) -> Tensor:
        out = self.scratch.take("centers", tile.size, self._width, dtype=dtype)
        self._launch_over_rows(gather_kernel, tile, out=out)
        return out

    def exponentiate(self, logits: Tensor, shift: Tensor, out: Tensor, sums: Tensor | None) -> None:
        size, batch = logits.shape
        grid = triton.cdiv(size, _LOGIT_BLOCK), triton.cdiv(batch, _LOGIT_BLOCK)
        partial_sums = None if sums is None else self.scratch.take("sums", grid[0], batch)
        self._launch(
            softmax_kernel,
            grid,
            logits=logits,
            shift=shift,
            out=out,
            partial_sums=partial_sums,
            size=size,
            batch=batch,
            BLOCK=_LOGIT_BLOCK,
        )
        if sums is not None and partial_sums is not None:
            sums.add_(partial_sums.sum(0))

    def update(self, tile: Tile, gradient: Tensor, update: Update) -> None:
        first_moment, second_moment = moments(self.tables)
        self._launch_over_rows(
            update_kernel,
            tile,
            first_moment=first_moment,
            second_moment=second_moment,
            updates=self.tables.get(UPDATES),
            gradients=gradient,
            gradient_scale=update.gradient_scale,
            live=update.live,
            noise=update.noise,
            noise_rows=0 if update.noise is None else len(update.noise),
            NESTEROV=isinstance(update.rule, SGD) and update.rule.nesterov,
            # As floats, or Triton would compile anew for a whole number.
            **{name: float(value) for name, value in coefficients(update.rule, update.lr).items()},
        )

    def _launch_over_rows(self, kernel: Any, tile: Tile, **arguments: Any) -> None:
        self._launch(
            kernel,
            (triton.cdiv(tile.size, self._block["ROWS"]),),
            centers=self.tables["centers"],
            rows=tile.rows,
            norms=tile.norms,
            start=tile.start,
            size=tile.size,
            width=self._width,
            **self._block,
            **arguments,
        )

    def _launch(self, kernel: Any, grid: tuple[int, ...], **arguments: Any) -> None:
        with torch.cuda.device_of(self.tables["centers"]):
            kernel[grid](**arguments)


def check_device(device: torch.device) -> None:
    interpreted = not isinstance(gather_kernel, triton.JITFunction)
    if device.type != "cuda" and not interpreted:
        raise InputError(
            f"backend='triton' needs a CUDA device, not {device}. Use backend='torch', "
            "or set TRITON_INTERPRET=1 to test the kernels slowly."
        )
