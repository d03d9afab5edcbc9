"""One step's softmax over the sampled classes, walked in tiles so that it is never held whole."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

from trainers.heads.kernels import HEADROOM, Tile, TorchKernels, Update, multiply
from trainers.heads.memory import Plan
from trainers.heads.ranks import Ranks
from trainers.heads.sampler import Sample

# Factors below this are dropped, or their products would be denormal.
_NEGLIGIBLE = 1e-18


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


class TiledSoftmax:
    def __init__(self, kernels: TorchKernels, sample: Sample, plan: Plan, ranks: Ranks) -> None:
        self.kernels = kernels
        self.sample = sample
        self.plan = plan
        self.ranks = ranks
        self._room: Tensor | None = None

    def score(self, batch: Batch, for_training: bool) -> Tensor | None:
        """Set `batch.others`. For training, return this shard's part of its gradient.

        That gradient, for the queries, is the mean of the unit centers under the softmax.
        """
        queries = batch.queries
        total = queries.new_zeros(len(queries), dtype=torch.float32)
        shift = torch.full_like(total, torch.finfo(total.dtype).min)
        weighted = total.new_zeros(queries.shape) if for_training else None
        for tile in self._tiles(self.sample.live):
            centers = self.kernels.unit_centers(tile, queries.dtype)
            room = self._reserve(tile, batch) if for_training else None
            terms, raised, sums = self._exponentials(tile, centers, batch, shift, room)
            decay = _flush((shift - raised).exp_())
            total, shift = sums.addcmul_(total, decay), raised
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

    def update(self, batches: list[Batch], update: Update, live: Tensor | None) -> None:
        """Form each tile's gradient from the batches' weights, and update its rows at once."""
        for number, tile in enumerate(self._tiles(live)):
            gradient = self.kernels.scratch.take("gradient", tile.size, batches[0].queries.shape[1])
            centers = None
            for batch in batches:
                if number < len(batch.kept):
                    terms, shift = batch.kept[number]
                else:
                    if centers is None or centers.dtype != batch.queries.dtype:
                        centers = self.kernels.unit_centers(tile, batch.queries.dtype)
                    terms, shift, _ = self._exponentials(tile, centers, batch, batch.shift, None)
                terms.mul_(_flush((shift - batch.others).exp_().mul_(batch.weights[0])))
                self._add_to_own_entries(terms, tile, batch, batch.weights[1])
                multiply(terms, batch.queries, gradient, add=batch is not batches[0])
            self.kernels.update(tile, gradient, update)

    def _tiles(self, live: Tensor | None) -> Iterator[Tile]:
        rows = self.sample.rows
        for start in range(0, self.sample.size, self.plan.tile_rows):
            stop = min(start + self.plan.tile_rows, self.sample.size)
            yield Tile(start, stop - start, None if rows is None else rows[start:stop], live)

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

    def _exponentials(
        self, tile: Tile, centers: Tensor, batch: Batch, shift: Tensor, out: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """exp(logit − shift) without the samples' own classes, the shift used, and the sums."""
        scratch, shape = self.kernels.scratch, (tile.size, len(batch.queries))
        if out is None:
            out = scratch.take("exponentials", *shape, dtype=centers.dtype)
        logits = out if out.dtype == torch.float32 else scratch.take("logits", *shape)
        multiply(centers, batch.queries.T, logits)
        self._add_to_own_entries(logits, tile, batch, -math.inf)
        sample = self.sample
        if sample.live is not None and tile.start + tile.size > sample.size - len(sample.labels):
            logits.masked_fill_(~tile.before(sample.live)[:, None], -math.inf)
        return out, *self.kernels.exponentiate(logits, shift, out)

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
        _flush(batch.weights.div_(factor))
    return factor


def _flush(values: Tensor) -> Tensor:
    return torch.hardshrink(values, _NEGLIGIBLE, out=values)
