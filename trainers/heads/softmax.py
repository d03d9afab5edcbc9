"""One step's softmax over the sampled classes, walked in tiles so that it is never held whole.

Logits here are in base 2, since exp2 is the faster exponential.
"""

import math
from dataclasses import dataclass, field
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from trainers.heads.kernels import HEADROOM, ProductSum, Tile, TorchKernels, Update, multiply
from trainers.heads.memory import Plan
from trainers.heads.ranks import Ranks
from trainers.heads.sampler import Sample

LN2 = math.log(2)
# Factors below this are dropped, or their products would be denormal.
_NEGLIGIBLE = 1e-18
# Finite, so that a shard with no other class gives no NaN.
_NO_LOGIT_YET = -1e30


@dataclass
class Batch:
    """A micro-batch from all ranks, and what its forward pass leaves for the update."""

    queries: Tensor  # Unit embeddings times scale / ln 2, in the dtype of the products.
    slots: Tensor  # Of each sample's own class; −1 where another rank holds it.
    others: Tensor = field(init=False)  # Log-sum-exp of the other classes' logits, on all ranks.
    # The exponentials of as many of the first tiles as fit the workspace.
    kept: list[Tensor] = field(default_factory=list)
    # What was subtracted from the logits of each kept tile, and then from those of the last tile.
    shifts: list[Tensor] = field(default_factory=list)
    # (2, batch): the loss's gradient for `others`, and for the own class's logit before the margin.
    weights: Tensor = field(init=False)

    @cached_property
    def columns(self) -> Tensor:
        # With this copy in place of a transposed view, the CPU's product is up to a fifth faster.
        return self.queries.T.contiguous() if self.queries.is_cpu else self.queries.T

    def factors(self) -> Tensor:
        """For each of `shifts`, what turns the exponentials into the logits' gradient."""
        return _flush(torch.stack(self.shifts).sub_(self.others).exp2_().mul_(self.weights[0]))


class TiledSoftmax:
    def __init__(self, kernels: TorchKernels, sample: Sample, plan: Plan, ranks: Ranks) -> None:
        self.kernels = kernels
        self.sample = sample
        self.plan = plan
        self.ranks = ranks
        self._room: Tensor | None = None
        norms = sample.labels.new_empty(sample.size, 1, dtype=torch.float32).split(plan.tile_rows)
        rows = [None] * len(norms) if sample.rows is None else sample.rows.split(plan.tile_rows)
        self._tiles = [
            Tile(number * plan.tile_rows, len(column), rows[number], column)
            for number, column in enumerate(norms)
        ]

    def score(self, batch: Batch, for_training: bool) -> Tensor | None:
        """Set `batch.others`. For training, return this shard's part of its gradient.

        That gradient, for the queries, is the mean of the unit centers under the softmax.
        """
        queries = batch.queries
        total = queries.new_zeros(len(queries), dtype=torch.float32)
        shift = torch.full_like(total, _NO_LOGIT_YET)
        weighted = ProductSum(queries) if for_training else None
        for tile in self._tiles:
            centers = self.kernels.unit_centers(tile, queries.dtype)
            room = self._reserve(tile, batch) if for_training else None
            logits, terms = self._logits(tile, centers, batch, room)
            previous, shift = shift, logits.amax(0).sub_(HEADROOM).clamp_(min=shift)
            decay = _flush((previous - shift).exp2_())
            self.kernels.exponentiate(logits, shift, terms, total.mul_(decay))
            if weighted is not None:
                weighted.add(decay, terms, centers)
            if room is not None:
                batch.kept.append(terms)
                batch.shifts.append(shift)
        batch.shifts.append(shift)
        batch.others = total.log2_().add_(shift)
        if self.ranks.size > 1:
            batch.others = self.ranks.concat(batch.others[None] * LN2).logsumexp(0) / LN2
        return None if weighted is None else weighted.total((shift - batch.others).exp2_())

    def own_centers(self, batch: Batch) -> Tensor:
        """Each sample's own unit center, or zero where another rank holds it."""
        slots = batch.slots.clamp(min=0)
        rows = slots if self.sample.rows is None else self.sample.rows[slots]
        centers = self.kernels.tables["centers"].index_select(0, rows).float()
        return F.normalize(centers, out=centers).mul_((batch.slots >= 0)[:, None])

    def update(self, batches: list[Batch], update: Update) -> None:
        """Form each tile's gradient from the batches' weights, and update its rows at once."""
        width = batches[0].queries.shape[1]
        factors = [batch.factors() for batch in batches]
        # Backwards, since the last tiles are still in the cache.
        for number, tile in reversed(list(enumerate(self._tiles))):
            gradient = self.kernels.scratch.take("gradient", tile.size, width)
            centers = None
            for batch, factor in zip(batches, factors, strict=True):
                if number < len(batch.kept):
                    terms = batch.kept[number].mul_(factor[number])
                else:
                    if centers is None or centers.dtype != batch.queries.dtype:
                        centers = self.kernels.unit_centers(tile, batch.queries.dtype)
                    logits, terms = self._logits(tile, centers, batch)
                    self.kernels.exponentiate(logits, batch.shifts[-1], terms, None)
                    terms.mul_(factor[-1])
                if tile.start < self.sample.label_slots_end:
                    _add_to_own_entries(terms, tile, batch, batch.weights[1])
                multiply(terms, batch.queries, gradient, add=batch is not batches[0])
            self.kernels.update(tile, gradient, update)

    def _reserve(self, tile: Tile, batch: Batch) -> Tensor | None:
        """Room to keep this tile's exponentials in, while any is left."""
        dtype, count = batch.queries.dtype, tile.size * len(batch.queries)
        if self._room is None:
            needed = self.sample.capacity * len(self.sample.labels)
            size = min(needed, self.plan.keep_bytes // dtype.itemsize)
            self._room = self.kernels.scratch.take("kept", size, dtype=dtype)
        follows_kept = tile.start == len(batch.kept) * self.plan.tile_rows
        if not follows_kept or count > len(self._room) or dtype != self._room.dtype:
            return None
        room, self._room = self._room[:count], self._room[count:]
        return room.view(tile.size, -1)

    def _logits(
        self, tile: Tile, centers: Tensor, batch: Batch, room: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The tile's logits, less own classes and padding, and a place for their exponentials."""
        sample, scratch, shape = self.sample, self.kernels.scratch, (tile.size, len(batch.queries))
        if room is None:
            room = scratch.take("logits", *shape, dtype=centers.dtype)
        logits = room if room.dtype == torch.float32 else scratch.take("logits", *shape)
        multiply(centers, batch.columns, logits)
        if tile.start < sample.label_slots_end:
            _add_to_own_entries(logits, tile, batch, -math.inf)
        if sample.live is not None and tile.start + tile.size > sample.size - len(sample.labels):
            logits.masked_fill_((tile.slots() >= sample.live)[:, None], -math.inf)
        return logits, room


def normalize_weights(batches: list[Batch]) -> Tensor:
    """Divide the weights by a common factor, and return it. It is finite only if they all are.

    Whatever the loss scale, the logits' gradient then fills the range of fp16 and no more.
    """
    largest = torch.cat([batch.weights for batch in batches], dim=1).abs().amax()
    factor = largest.mul_(2**-HEADROOM).clamp_(min=torch.finfo(largest.dtype).tiny)
    for batch in batches:
        batch.weights = _flush(batch.weights / factor)
    return factor


def _add_to_own_entries(matrix: Tensor, tile: Tile, batch: Batch, values: Tensor | float) -> None:
    # A sample whose class lies elsewhere adds zero to the nearest row, so no shape depends on data.
    offsets = batch.slots[None] - tile.start
    nearest = offsets.clamp(0, tile.size - 1)
    matrix.scatter_add_(0, nearest, torch.where(nearest == offsets, values, 0).to(matrix.dtype))


def _flush(values: Tensor) -> Tensor:
    return values.hardshrink(_NEGLIGIBLE)
