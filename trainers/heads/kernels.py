"""The work on one tile of sampled classes, in torch operations.

`triton_kernels.py` fuses the public methods. Logits are laid out (class, sample).
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from trainers.heads import checks
from trainers.heads.rules import UPDATES, Rule
from trainers.heads.scratch import Scratch

# A sample's largest exponential is 2^HEADROOM, near the top of fp16, so that small ones survive.
HEADROOM = 14.0
# Exponents are raised to this. The error is 2^−56 of the largest term, and it keeps denormal
# numbers, which stall many CPUs, out of the products.
LOWEST_EXPONENT = HEADROOM - 56.0
MIN_NORM = 1e-12


@dataclass(frozen=True)
class Tile:
    start: int  # Its first slot in the sample.
    size: int
    rows: Tensor | None  # Its rows in the tables; None if they equal its slots.
    norms: Tensor  # (size, 1): `unit_centers` writes them, and `update` reads them.

    def slots(self) -> Tensor:
        return torch.arange(self.start, self.start + self.size, device=self.norms.device)


@dataclass(frozen=True)
class Update:
    rule: Rule
    lr: float
    gradient_scale: Tensor  # What to multiply each tile's gradient by.
    live: Tensor | None  # Slots from this one on must be left alone; None if there are none.
    noise: Tensor | None  # For bf16 tables: row r of table t rounds with noise[(r + t) % len].


def multiply(left: Tensor, right: Tensor, out: Tensor, add: bool = False) -> Tensor:
    """A matrix product with an fp32 result, written or added to `out`."""
    if left.dtype == torch.float32 or left.is_cpu:
        return out.addmm_(left.float(), right.float(), beta=int(add))
    if add:
        return out.add_(torch.mm(left, right, out_dtype=torch.float32))
    return torch.mm(left, right, out_dtype=torch.float32, out=out)


class ProductSum:
    """A running sum of terms.T @ centers over tiles, with a row for each query."""

    def __init__(self, queries: Tensor) -> None:
        # MKL is slow to share so deep and narrow a product among threads, so hand it two halves.
        halves = queries.is_cpu and queries.dtype == torch.float32
        self._parts = queries.new_zeros(1 + halves, *queries.shape, dtype=torch.float32)

    def add(self, decay: Tensor, terms: Tensor, centers: Tensor) -> None:
        """Multiply the sum so far by `decay`, and add a tile."""
        parts = self._parts.mul_(decay[:, None])
        count, batch, width = parts.shape
        if count == 2 and len(terms) % 2 == 0:
            parts.baddbmm_(terms.view(2, -1, batch).mT, centers.view(2, -1, width))
        else:
            multiply(terms.T, centers, parts[0], add=True)

    def total(self) -> Tensor:
        return self._parts.sum(0)


class TorchKernels:
    def __init__(self, tables: dict[str, Tensor], scratch: Scratch) -> None:
        self.tables = tables
        self.scratch = scratch

    def unit_centers(self, tile: Tile, dtype: torch.dtype) -> Tensor:
        """The tile's centers, at unit length."""
        centers = self._read("centers", tile)
        torch.linalg.vector_norm(centers, dim=1, keepdim=True, out=tile.norms).clamp_(min=MIN_NORM)
        out = self.scratch.take("centers", *centers.shape, dtype=dtype)
        return torch.mul(centers, tile.norms.reciprocal(), out=out)

    def exponentiate(self, logits: Tensor, shift: Tensor, out: Tensor, sums: Tensor | None) -> None:
        """Write 2^(logits − shift) to `out`, and add each sample's sum to `sums`, if given.

        `logits` is overwritten, and may be `out`.
        """
        logits.sub_(shift).clamp_(min=LOWEST_EXPONENT).exp2_()
        if out is not logits:
            out.copy_(logits)
        if sums is not None:
            sums.add_(logits.sum(0))

    def update(self, tile: Tile, gradient: Tensor, update: Update) -> None:
        """Apply the rule to the tile's rows, given the gradient of their unit vectors."""
        # Rows that may have to stay as they are can't be updated where they lie.
        rows = {name: self._read(name, tile, copy=update.live is not None) for name in self.tables}
        gradient = _project(gradient, rows["centers"], tile.norms, update.gradient_scale)
        update.rule.apply(rows, gradient, update.lr)
        live = None if update.live is None else tile.slots() < update.live
        for number, (name, values) in enumerate(rows.items()):
            if update.noise is not None and name != UPDATES:
                _round(values, tile, update.noise, number, spare=gradient)
            self._write(name, tile, values, live)

    def _stored(self, table: Tensor, tile: Tile, buffer: str) -> Tensor:
        if tile.rows is None:
            return table[tile.start : tile.start + tile.size]
        out = self.scratch.take(buffer, tile.size, *table.shape[1:], dtype=table.dtype)
        return torch.index_select(table, 0, tile.rows, out=out)

    def _read(self, name: str, tile: Tile, copy: bool = False) -> Tensor:
        """The tile's part of a table, with bf16 widened to fp32. Without `copy`, maybe a view."""
        table = self.tables[name]
        if table.dtype == torch.bfloat16:
            stored = self._stored(table, tile, "narrow")
            return self.scratch.take(name, *stored.shape).copy_(stored)
        stored = self._stored(table, tile, name)
        if copy and tile.rows is None:
            return self.scratch.take(name, *stored.shape, dtype=table.dtype).copy_(stored)
        return stored

    def _write(self, name: str, tile: Tile, values: Tensor, live: Tensor | None) -> None:
        table = self.tables[name]
        if table.dtype != values.dtype:
            values = self.scratch.take("narrow", *values.shape, dtype=table.dtype).copy_(values)
        if live is not None:
            live = live if table.ndim == 1 else live[:, None]
            torch.where(live, values, self._stored(table, tile, "old"), out=values)
        if tile.rows is None:
            # This costs nothing if the values are a view of these very rows.
            table[tile.start : tile.start + tile.size].copy_(values)
        else:
            _widen(table).index_copy_(0, tile.rows, _widen(values))


def _project(gradient: Tensor, centers: Tensor, norms: Tensor, scale: Tensor) -> Tensor:
    """From the unit vectors' gradient, `scale` times that of the centers."""
    if checks.on_host(gradient):
        # In place, since the page faults of a new result can cost a CPU a quarter of the step.
        along = torch.empty_like(norms)  # Autocast leaves alone a product that is given `out`.
        torch.bmm(gradient[:, None], centers[:, None].mT, out=along[:, None])
        return gradient.addcmul_(centers, along.div_(norms.square()), value=-1).mul_(scale / norms)
    scales = scale.expand_as(norms).contiguous()
    return torch.ops.aten._weight_norm_interface_backward(gradient, centers, scales, norms, 0)[0]


def _round(values: Tensor, tile: Tile, noise: Tensor, table_number: int, spare: Tensor) -> None:
    """Round to a bf16 value, away from zero with a chance equal to the share that is cut off."""
    rows = tile.slots() if tile.rows is None else tile.rows
    turns = (rows + table_number).remainder_(len(noise))
    bits = torch.index_select(noise, 0, turns, out=spare.view(torch.int32))
    values.view(torch.int32).add_(bits).bitwise_and_(-(1 << 16))


def _widen(matrix: Tensor) -> Tensor:
    """The same rows as fewer, wider elements, since `index_copy_` moves one element at a time."""
    wide = torch.complex128
    fits = matrix.ndim == 2 and matrix.shape[1] * matrix.itemsize % wide.itemsize == 0
    return matrix.view(wide) if fits else matrix
