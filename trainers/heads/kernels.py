"""The work on one tile of sampled classes, in torch operations.

`triton_kernels.py` fuses the same methods. Logits are laid out (class, sample).
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from trainers.heads.rules import UPDATES, Rule
from trainers.heads.tables import allocate

# A sample's largest exponential is e^HEADROOM, near the top of fp16, so that small ones survive.
HEADROOM = 10.0
# Exponents are raised to this. The error is e^−40 of the largest term, and it keeps denormal
# numbers, which stall many CPUs, out of the products.
LOWEST_EXPONENT = HEADROOM - 40.0
MIN_NORM = 1e-12


@dataclass(frozen=True)
class Tile:
    start: int  # Its first slot in the sample.
    size: int
    rows: Tensor | None  # Its rows in the tables; None if they equal its slots.
    live: Tensor | None  # Slots from this one on must be left alone; None if there are none.

    def before(self, slot: Tensor) -> Tensor:
        return torch.arange(self.start, self.start + self.size, device=slot.device) < slot


@dataclass(frozen=True)
class Update:
    rule: Rule
    lr: float
    gradient_scale: Tensor  # What to multiply each tile's gradient by.
    noise: Tensor | None  # For bf16 tables: row r of table t rounds with noise[(r + t) % len].


class Scratch:
    """Named buffers that outlive a step, since fresh memory costs a page fault every 4 KB."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._buffers: dict[str, Tensor] = {}

    def take(self, name: str, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        count = math.prod(shape)
        buffer = self._buffers.get(name)
        if buffer is None or len(buffer) < count or buffer.dtype != dtype:
            # Free the old one first.
            del buffer
            self._buffers.pop(name, None)
            # A buffer first used in validation must stay writable in training.
            with torch.inference_mode(False):
                buffer = self._buffers[name] = allocate((count,), dtype, self.device)
        return buffer[:count].view(shape)


def multiply(left: Tensor, right: Tensor, out: Tensor, add: bool = False) -> Tensor:
    """A matrix product with an fp32 result, written or added to `out`."""
    if left.dtype == torch.float32 or not left.is_cuda:
        return out.addmm_(left.float(), right.float(), beta=int(add))
    if add:
        return out.add_(torch.mm(left, right, out_dtype=torch.float32))
    return torch.mm(left, right, out_dtype=torch.float32, out=out)


class TorchKernels:
    def __init__(self, tables: dict[str, Tensor]) -> None:
        self.tables = tables
        self.scratch = Scratch(tables["centers"].device)

    def unit_centers(self, tile: Tile, dtype: torch.dtype) -> Tensor:
        """The tile's centers, at unit length."""
        centers = self._read("centers", tile)
        out = self.scratch.take("unit centers", *centers.shape, dtype=dtype)
        return torch.mul(centers, _inverse_norms(centers), out=out)

    def exponentiate(self, logits: Tensor, shift: Tensor, out: Tensor) -> tuple[Tensor, Tensor]:
        """Raise `shift` to suit these logits, and write exp(logits − shift) to `out`.

        Returns the new shift and each sample's sum. `out` may be `logits`, which is overwritten.
        """
        shift = torch.maximum(shift, logits.amax(0).sub_(HEADROOM))
        logits.sub_(shift).clamp_(min=LOWEST_EXPONENT).exp_()
        if out is not logits:
            out.copy_(logits)
        return shift, logits.sum(0)

    def update(self, tile: Tile, gradient: Tensor, update: Update) -> None:
        """Apply the rule to the tile's rows, given the gradient of their unit vectors."""
        rows = {name: self._read(name, tile) for name in self.tables}
        centers = rows["centers"]
        inverse = _inverse_norms(centers)
        product = torch.mul(gradient, centers, out=self.scratch.take("spare", *centers.shape))
        factor = inverse * update.gradient_scale
        # Normalising removes the gradient's part along the center, and decay adds to that part.
        along = product.sum(1, keepdim=True).mul_(inverse).mul_(inverse).mul_(factor)
        gradient.mul_(factor).addcmul_(centers, update.rule.gradient_decay - along)
        update.rule.apply(rows, gradient, update.lr)
        for number, (name, values) in enumerate(rows.items()):
            if update.noise is not None and name != UPDATES:
                self._round(values, tile, update.noise, number)
            self._write(name, tile, values)

    def _in_place(self, table: Tensor, tile: Tile) -> bool:
        return tile.rows is None and tile.live is None and table.dtype != torch.bfloat16

    def _stored(self, table: Tensor, tile: Tile, buffer: str) -> Tensor:
        if tile.rows is None:
            return table[tile.start : tile.start + tile.size]
        out = self.scratch.take(buffer, tile.size, *table.shape[1:], dtype=table.dtype)
        return torch.index_select(table, 0, tile.rows, out=out)

    def _read(self, name: str, tile: Tile) -> Tensor:
        """The tile's part of a table, with bf16 widened to fp32."""
        table = self.tables[name]
        if table.dtype == torch.bfloat16:
            stored = self._stored(table, tile, "narrow")
            return self.scratch.take(name, *stored.shape).copy_(stored)
        stored = self._stored(table, tile, name)
        if tile.rows is None and tile.live is not None:
            return self.scratch.take(name, *stored.shape, dtype=table.dtype).copy_(stored)
        return stored

    def _write(self, name: str, tile: Tile, values: Tensor) -> None:
        table = self.tables[name]
        if self._in_place(table, tile):
            return
        if table.dtype != values.dtype:
            values = self.scratch.take("narrow", *values.shape, dtype=table.dtype).copy_(values)
        if tile.live is not None:
            live = tile.before(tile.live).view(-1, *[1] * (table.ndim - 1))
            torch.where(live, values, self._stored(table, tile, f"old {table.dtype}"), out=values)
        if tile.rows is None:
            table[tile.start : tile.start + tile.size] = values
        else:
            table.index_copy_(0, tile.rows, values)

    def _round(self, values: Tensor, tile: Tile, noise: Tensor, table_number: int) -> None:
        """Round to a bf16 value, away from zero with a chance equal to the part that is cut."""
        rows = tile.rows
        if rows is None:
            rows = torch.arange(tile.start, tile.start + tile.size, device=values.device)
        out = self.scratch.take("spare", *values.shape).view(torch.int32)
        torch.index_select(noise, 0, (rows + table_number) % len(noise), out=out)
        values.view(torch.int32).add_(out).bitwise_and_(-(1 << 16))


def _inverse_norms(centers: Tensor) -> Tensor:
    return torch.linalg.vector_norm(centers, dim=1, keepdim=True).clamp_(min=MIN_NORM).reciprocal_()
