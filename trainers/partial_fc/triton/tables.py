"""Kernels for `Tables`: one reads a tile's centers, and one updates its rows.

An argument that is None drops its code.
"""

# Triton reads a kernel's annotations as its own types.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from trainers.partial_fc.tables import (
    NOISE_LEVELS,
    SCALES,
    SGD,
    UPDATES,
    Rule,
    Tables,
    Tile,
    Update,
)
from trainers.partial_fc.triton import launch
from trainers.partial_fc.triton.launch import at_least, load, norm_of, places, store
from trainers.rows import INT8_LIMIT, MIN_SCALE

_NOISE_LEVELS = tl.constexpr(NOISE_LEVELS)
_INT8_LIMIT = tl.constexpr(float(INT8_LIMIT))
_MIN_SCALE = tl.constexpr(MIN_SCALE)


@triton.jit
def _locate(rows, start, size, ROWS: tl.constexpr):
    """Return this program's places in the tile, and their rows in the tables."""
    place = places(ROWS)
    row = start + place
    if rows is not None:
        row = tl.load(rows + place, mask=place < size, other=0)
    return place, row


@triton.jit
def _round_to_bf16(values, noise, noise_rows, row, column, width, mask):
    """Round stochastically to bf16 values, if there is noise."""
    if noise is not None:
        added = tl.load(noise + row % noise_rows * width + column, mask=mask, other=0)
        values = ((values.to(tl.int32, bitcast=True) + added) & -65536).to(tl.float32, bitcast=True)
    return values


@triton.jit
def _round_to_int8(values, noise, noise_rows, row, column, width, mask):
    """Return the values as whole numbers, rounded stochastically, and each row's scale."""
    largest = tl.max(tl.where(mask, tl.abs(values), 0.0), 1, keep_dims=True)
    scale = at_least(largest / _INT8_LIMIT, _MIN_SCALE)
    uniform = (load(noise, row % noise_rows, column, width, mask) + 0.5) / _NOISE_LEVELS
    rounded = tl.floor(values / scale + uniform)
    return tl.minimum(tl.maximum(rounded, -_INT8_LIMIT), _INT8_LIMIT), scale


@triton.jit(do_not_specialize=["start", "size"])
def gather_kernel(
    centers,
    rows,
    norms,
    out,
    start,
    size,
    width,
    SUB_CENTERS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    place, row = _locate(rows, start, size, ROWS)
    column = tl.arange(0, COLUMNS)[None, :]
    mask = (place < size) & (column < width)
    for k in range(SUB_CENTERS):
        center = load(centers, row * SUB_CENTERS + k, column, width, mask)
        norm = norm_of(center)
        tl.store(norms + place * SUB_CENTERS + k, norm, mask=place < size)
        store(out, place * SUB_CENTERS + k, column, width, mask, center / norm)


@triton.jit(do_not_specialize=["start", "size"])
def update_kernel(
    centers,
    scales,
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
    SUB_CENTERS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """The numbers from `lr` to `eps` are those of `_coefficients`."""
    place, row = _locate(rows, start, size, ROWS)
    column = tl.arange(0, COLUMNS)[None, :]
    active = place < size
    if live is not None:
        active = active & (start + place < tl.load(live))
    mask = active & (column < width)
    if updates is not None:
        count = tl.load(updates + row, mask=active, other=0) + 1
    if second_moment is not None:
        correction1 = (1.0 - tl.exp(count.to(tl.float64) * log_beta1)).to(tl.float32)
        correction2 = (1.0 - tl.exp(count.to(tl.float64) * log_beta2)).to(tl.float32)

    whole = SUB_CENTERS * width
    for k in range(SUB_CENTERS):
        offset = k * width + column
        center = load(centers, row, offset, whole, mask)
        inverse = 1.0 / tl.load(norms + place * SUB_CENTERS + k, mask=active, other=1.0)
        unit = center * inverse
        if scales is not None:
            scale = tl.load(scales + row * SUB_CENTERS + k, mask=active, other=1.0)
            center, inverse = center * scale, inverse / scale
        gradient = load(gradients, place, offset, whole, mask)
        gradient -= unit * tl.sum(gradient * unit, 1, keep_dims=True)
        gradient = gradient * (inverse * tl.load(gradient_scale)) + decay * center

        direction = gradient
        if first_moment is not None:
            taken = take1 * gradient
            if updates is not None and second_moment is None:
                taken = tl.where(count > 1, taken, gradient)
            first = keep1 * load(first_moment, row, offset, whole, mask) + taken
            direction = gradient + keep1 * first if NESTEROV else first
        if second_moment is not None:
            second = keep2 * load(second_moment, row, offset, whole, mask)
            second += take2 * gradient * gradient
            direction = first / correction1 / (tl.sqrt(second / correction2) + eps)

        # Several threads may load one value, and none may see another's store.
        tl.debug_barrier()
        center = shrink * center - lr * direction
        if scales is None:
            center = _round_to_bf16(center, noise, noise_rows, row, offset, whole, mask)
        else:
            center, scale = _round_to_int8(center, noise, noise_rows, row, offset, whole, mask)
            tl.store(scales + row * SUB_CENTERS + k, scale, mask=active)
        store(centers, row, offset, whole, mask, center)
        if first_moment is not None:
            first = _round_to_bf16(first, noise, noise_rows, row + 1, offset, whole, mask)
            store(first_moment, row, offset, whole, mask, first)
        if second_moment is not None:
            second = _round_to_bf16(second, noise, noise_rows, row + 2, offset, whole, mask)
            store(second_moment, row, offset, whole, mask, second)
    if updates is not None:
        tl.store(updates + row, count, mask=active)


class TritonTables(Tables):
    def unit_centers(self, tile: Tile, dtype: torch.dtype) -> Tensor:
        out = self.scratch.take("centers", len(tile.norms), self.embedding_size, dtype=dtype)
        self._launch(gather_kernel, tile, out=out)
        return out

    def update(self, tile: Tile, gradient: Tensor, update: Update) -> None:
        self._launch(
            update_kernel,
            tile,
            scales=self.tensors.get(SCALES),
            first_moment=self.tensors.get("momentum", self.tensors.get("exp_avg")),
            second_moment=self.tensors.get("exp_avg_sq"),
            updates=self.tensors.get(UPDATES),
            gradients=gradient,
            gradient_scale=update.gradient_scale,
            live=update.live,
            noise=update.noise,
            noise_rows=0 if update.noise is None else len(update.noise),
            NESTEROV=isinstance(update.rule, SGD) and update.rule.nesterov,
            # As floats, or Triton would compile anew for a whole number.
            **{name: float(value) for name, value in _coefficients(update.rule, update.lr).items()},
        )

    def _launch(self, kernel: Any, tile: Tile, **arguments: Any) -> None:
        launch.over_rows(
            kernel,
            tile.size,
            self.embedding_size,
            centers=self.tensors["centers"],
            rows=tile.rows,
            norms=tile.norms,
            start=tile.start,
            SUB_CENTERS=self.sub_centers,
            **arguments,
        )


def _coefficients(rule: Rule, lr: float) -> dict[str, float]:
    """Return either rule in the one form that `update_kernel` takes.

    Each moment becomes keep · moment + take · gradient. With two moments, the rule is Adam.
    """
    common = {"lr": lr, "decay": rule.weight_decay, "shrink": 1.0}
    if isinstance(rule, SGD):
        unused = dict.fromkeys(("keep2", "take2", "log_beta1", "log_beta2", "eps"), 0.0)
        return common | unused | {"keep1": rule.momentum, "take1": 1 - rule.dampening}
    if rule.decoupled:
        common |= {"decay": 0.0, "shrink": 1 - lr * rule.weight_decay}
    for number, beta in enumerate(rule.betas, start=1):
        common[f"keep{number}"], common[f"take{number}"] = beta, 1 - beta
        common[f"log_beta{number}"] = math.log(beta) if beta else -math.inf
    return common | {"eps": rule.eps}
