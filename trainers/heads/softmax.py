"""One step's softmax over the sampled classes, walked in tiles so that it is never held whole."""

import math
from dataclasses import dataclass, field
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from trainers.heads.kernels import HEADROOM, Tile, TorchKernels, Update, multiply
from trainers.heads.memory import Plan
from trainers.heads.ranks import Ranks
from trainers.heads.sampler import Sample

# Factors below this are dropped, or their products would be denormal.
_NEGLIGIBLE = 1e-18
# Finite, so that a shard with no other class gives no NaN.
_NO_LOGIT_YET = -1e30


@dataclass
class Batch:
    """A micro-batch from all ranks, and what its forward pass leaves for the update."""

    queries: Tensor  # Unit embeddings times the margin's scale, in the dtype of the products.
    slots: Tensor  # Of each sample's own class; −1 where another rank holds it.
    shift: Tensor = field(init=False)  # What the last tile subtracted from its logits.
    others: Tensor = field(init=False)  # Log-sum-exp of the other classes' logits, on all ranks.
    # Exponentials and their shift, for as many of the first tiles as fit the workspace.
    kept: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    # (2, batch): the loss's gradient for `others`, and for the own class's logit before the margin.
    weights: Tensor = field(init=False)

    @cached_property
    def columns(self) -> Tensor:
        # With this copy in place of a transposed view, the CPU's product is up to a fifth faster.
        return self.queries.T.contiguous() if self.queries.is_cpu else self.queries.T


class TiledSoftmax:
    def __init__(self, kernels: TorchKernels, sample: Sample, plan: Plan, ranks: Ranks) -> None:
        self.kernels = kernels
        self.sample = sample
        self.plan = plan
        self.ranks = ranks
        self._room: Tensor | None = None
        self._tiles: list[Tile] = []
        norms = sample.labels.new_empty(sample.size, 1, dtype=torch.float32)
        for start in range(0, sample.size, plan.tile_rows):
            span = slice(start, min(start + plan.tile_rows, sample.size))
            rows = None if sample.rows is None else sample.rows[span]
            self._tiles.append(Tile(start, span.stop - start, rows, norms[span]))

    def score(self, batch: Batch, for_training: bool) -> Tensor | None:
        """Set `batch.others`. For training, return this shard's part of its gradient.

        That gradient, for the queries, is the mean of the unit centers under the softmax.
        """
        queries = batch.queries
        total = queries.new_zeros(len(queries), dtype=torch.float32)
        shift = torch.full_like(total, _NO_LOGIT_YET)
        weighted = total.new_zeros(queries.shape) if for_training else None
        for tile in self._tiles:
            centers = self.kernels.unit_centers(tile, queries.dtype)
            room = self._reserve(tile, batch) if for_training else None
            logits, terms = self._logits(tile, centers, batch, room)
            previous, shift = shift, logits.amax(0).sub_(HEADROOM).clamp_(min=shift)
            decay = _flush((previous - shift).exp_())
            self.kernels.exponentiate(logits, shift, terms, total.mul_(decay))
            if weighted is not None:
                multiply(terms.T, centers, weighted.mul_(decay[:, None]), add=True)
            if room is not None:
                batch.kept.append((terms, shift))
        batch.shift, batch.others = shift, total.log_().add_(shift)
        if self.ranks.size > 1:
            batch.others = self.ranks.concat(batch.others[None]).logsumexp(0)
        return None if weighted is None else weighted.mul_((shift - batch.others).exp_()[:, None])

    def own_centers(self, batch: Batch) -> Tensor:
        """Each sample's own unit center, or zero where another rank holds it."""
        slots = batch.slots.clamp(min=0)
        rows = slots if self.sample.rows is None else self.sample.rows[slots]
        centers = self.kernels.tables["centers"].index_select(0, rows).float()
        return F.normalize(centers, out=centers).mul_((batch.slots >= 0)[:, None])

    def update(self, batches: list[Batch], update: Update) -> None:
        """Form each tile's gradient from the batches' weights, and update its rows at once."""
        for number, tile in enumerate(self._tiles):
            gradient = self.kernels.scratch.take("gradient", tile.size, batches[0].queries.shape[1])
            centers = None
            for batch in batches:
                if number < len(batch.kept):
                    terms, shift = batch.kept[number]
                else:
                    if centers is None or centers.dtype != batch.queries.dtype:
                        centers = self.kernels.unit_centers(tile, batch.queries.dtype)
                    (logits, terms), shift = self._logits(tile, centers, batch), batch.shift
                    self.kernels.exponentiate(logits, shift, terms, None)
                terms.mul_(_flush((shift - batch.others).exp_().mul_(batch.weights[0])))
                self._add_to_own_entries(terms, tile, batch, batch.weights[1])
                multiply(terms, batch.queries, gradient, add=batch is not batches[0])
            self.kernels.update(tile, gradient, update)

    def _reserve(self, tile: Tile, batch: Batch) -> Tensor | None:
        """Room to keep this tile's exponentials in, while any is left."""
        dtype, count = batch.queries.dtype, tile.size * len(batch.queries)
        if self._room is None:
            needed = self.sample.size * len(self.sample.labels)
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
        scratch, shape = self.kernels.scratch, (tile.size, len(batch.queries))
        if room is None:
            room = scratch.take("logits", *shape, dtype=centers.dtype)
        logits = room if room.dtype == torch.float32 else scratch.take("logits", *shape)
        multiply(centers, batch.columns, logits)
        self._add_to_own_entries(logits, tile, batch, -math.inf)
        sample = self.sample
        if sample.live is not None and tile.start + tile.size > sample.size - len(sample.labels):
            logits.masked_fill_((tile.slots() >= sample.live)[:, None], -math.inf)
        return logits, room

    def _add_to_own_entries(
        self, matrix: Tensor, tile: Tile, batch: Batch, values: Tensor | float
    ) -> None:
        if tile.start < self.sample.label_slots_end:
            offsets = batch.slots - tile.start
            inside = offsets.clamp(0, tile.size - 1)
            values = torch.where(inside == offsets, values, 0).to(matrix.dtype)
            matrix.scatter_add_(0, inside[None], values[None])


def normalize_weights(batches: list[Batch]) -> Tensor:
    """Divide the weights by a common factor, and return it. It is finite only if they all are.

    Whatever the loss scale, the logits' gradient then fills the range of fp16 and no more.
    """
    largest = torch.cat([batch.weights for batch in batches], dim=1).abs().amax()
    factor = largest.mul_(math.exp(-HEADROOM)).clamp_(min=torch.finfo(largest.dtype).tiny)
    for batch in batches:
        batch.weights = _flush(batch.weights / factor)
    return factor


def _flush(values: Tensor) -> Tensor:
    return values.hardshrink(_NEGLIGIBLE)
