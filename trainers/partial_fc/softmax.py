"""One step's softmax over the sampled classes, in two passes over tiles of them.

Each sample's loss depends on two *scores*: the log-sum-exp of the other classes' logits over the
scale, and the cosine to its own class. `Softmax.score` computes those in the first pass, with
their gradient for the embeddings. `Softmax.update` forms the centers' gradient in the second, and
applies it. So neither the logits nor that gradient need ever be whole in memory. A CPU takes many
tiles that fit its cache, and a GPU usually takes one.

Logits are in base 2, since exp2 is the faster exponential. They are laid out (center, sample), and
a class's sub-centers follow each other. `triton/softmax.py` fuses all but the matrix products.
"""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from trainers.partial_fc import hardware
from trainers.partial_fc.hardware import multiply
from trainers.partial_fc.margin import Margin
from trainers.partial_fc.memory import Tiling
from trainers.partial_fc.ranks import Ranks
from trainers.partial_fc.sampler import Correction, SampledClasses
from trainers.partial_fc.tables import MIN_NORM, Tables, Tile, Update

# A sample's largest exponential is 2^HEADROOM, near the top of fp16, so that small ones survive.
HEADROOM = 14.0
# Lower exponents are raised to this. The error is 2^−56 of the largest term, and it keeps denormal
# numbers, which stall many CPUs, out of the products.
LOWEST_EXPONENT = HEADROOM - 56.0
# The shift of a sample that has no other class on this rank. −∞ would give NaN.
LOWEST_SHIFT = -1e30
# This is added to a logit to leave it out. Unlike −∞, it can be multiplied by a mask.
_LEFT_OUT = 1e3 * LOWEST_SHIFT
# On a CPU, factors below this become zero, or their products would be denormal.
_NEGLIGIBLE = 1e-18
_LN2 = math.log(2)


@dataclass
class MicroBatch:
    """A micro-batch from all ranks, with what the first pass leaves for the second."""

    queries: Tensor  # The unit embeddings times `Softmax.logit_scale`, in the products' dtype.
    slots: Tensor  # The slot of each sample's own class; −1 where another rank holds it.
    # slot × sub-centers + the own class's nearest sub-center; negative where the slot is.
    own_places: Tensor = field(init=False)
    log_sum: Tensor = field(init=False)  # The log-sum-exp of the other classes' logits.
    # 2^(logit − shift) and the shift, for as many of the first tiles as the workspace holds.
    kept: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    final_shift: Tensor = field(init=False)  # The largest shift, which suits every tile.
    score_grads: Tensor = field(init=False)  # (2, batch): the loss's gradient for the scores.

    @cached_property
    def columns(self) -> Tensor:
        """The transposed queries. With a copy, the CPU's product is up to a fifth faster."""
        return self.queries.T.contiguous() if self.queries.is_cpu else self.queries.T


class Sums(NamedTuple):
    """For each sample, sums over the other classes that this rank has sampled."""

    shift: Tensor
    total: Tensor  # The sum of 2^(logit − shift).
    weighted: Tensor | None  # The sum of that times the unit center. Only training needs it.


class Scores(NamedTuple):
    """The result of the first pass."""

    values: Tensor  # (2, batch), and the same on all ranks.
    batch: MicroBatch
    embedding_norms: Tensor
    # This rank's part of each score's gradient for the unit embeddings. The first is the mean of
    # the unit centers under the softmax, and only training needs it.
    mean_centers: Tensor | None
    own_centers: Tensor


class Softmax:
    """Scores a step's micro-batches against its sampled classes, and then updates those."""

    def __init__(
        self,
        tables: Tables,
        sampled: SampledClasses,
        tiling: Tiling,
        ranks: Ranks,
        *,
        scale: float,
        filter_threshold: float | None,
        correction: Correction | None,
        dtype: torch.dtype,
    ) -> None:
        self.tables, self.sampled, self.tiling, self.ranks = tables, sampled, tiling, ranks
        self.scratch, self.sub_centers = tables.scratch, tables.sub_centers
        self.dtype = dtype  # That of the products' operands.
        self.logit_scale = scale / _LN2
        # Other classes with a logit above this are left out.
        self.ceiling = None if filter_threshold is None else filter_threshold * self.logit_scale
        self.correction = correction
        self._tiles = self._split_into_tiles()
        self._free_room: Tensor | None = None

    def score(self, embeddings: Tensor, slots: Tensor, training: bool) -> Scores:
        """Score all ranks' contiguous embeddings, given the slot of each one's class."""
        norms, queries = self._normalize(embeddings)
        batch = MicroBatch(queries, slots)
        sums = self._sum_over_tiles(batch, training)
        statistics, own_centers = self._shard_statistics(batch, embeddings, norms, sums)
        scores = self._combine_shards(batch, self.ranks.concat(statistics[None]), sums)
        return Scores(scores, batch, norms, sums.weighted, own_centers)

    def apply_margin(
        self, scores: Tensor, margin: Margin, shares: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Return each sample's loss, and the gradient of their mean for the scores.

        `shares` has each sample's share of that mean, unless they are all the same.
        """
        target, slope = margin.target_and_slope(scores[1])
        excess = (scores[0] - target).mul_(margin.scale)
        for_others, for_own = gradient = torch.zeros_like(scores)
        probability_of_others = excess.sigmoid()
        if shares is None:
            torch.mul(probability_of_others, margin.scale / len(excess), out=for_others)
        else:
            for_others.addcmul_(probability_of_others, shares, value=margin.scale)
        for_own.addcmul_(for_others, slope, value=-1)
        return F.softplus(excess), gradient

    def update(self, batches: list[MicroBatch], update: Update) -> None:
        """Form each tile's gradient from the batches' `score_grads`, and apply it."""
        # Backwards, since the last tiles are still in the cache.
        for number, tile in reversed(list(enumerate(self._tiles))):
            centers = gradient = None
            for batch in batches:
                if number < len(batch.kept):
                    terms, shift = batch.kept[number]
                else:
                    if centers is None:
                        centers = self.tables.unit_centers(tile, self.dtype)
                    logits, terms = self._logits(centers, batch)
                    shift = batch.final_shift
                    self._exponentiate(logits, terms, tile, batch, shift)
                gradient = self._form_gradient(tile, batch, terms, shift, gradient)
            assert gradient is not None
            self.tables.update(tile, gradient, update)

    def _split_into_tiles(self) -> list[Tile]:
        sampled, step = self.sampled, self.tiling.tile_classes
        norms = sampled.labels.new_empty(sampled.size * self.sub_centers, 1, dtype=torch.float32)
        tiles = []
        for start in range(0, sampled.size, step):
            stop = min(start + step, sampled.size)
            rows = None if sampled.rows is None else sampled.rows[start:stop]
            own_norms = norms[start * self.sub_centers : stop * self.sub_centers]
            tiles.append(Tile(start, stop - start, rows, own_norms))
        return tiles

    def _sum_over_tiles(self, batch: MicroBatch, training: bool) -> Sums:
        """Make the first pass. When a tile raises the shift, the sums so far are scaled down."""
        weighted = _WeightedSum(batch.queries) if training else None
        sums: Sums | None = None
        for tile in self._tiles:
            centers = self.tables.unit_centers(tile, self.dtype)
            room = self._room_to_keep(tile, batch) if training else None
            logits, terms = self._logits(centers, batch, room)
            lowest_shift = None if sums is None else sums.shift
            shift, total = self._sum_exponentials(logits, terms, tile, batch, lowest_shift)
            decay = None
            if sums is not None:
                decay = _flush_tiny((sums.shift - shift).exp2_())
                total.addcmul_(sums.total, decay)
            sums = Sums(shift, total, None)
            if weighted is not None:
                weighted.add(decay, terms, centers)
            if room is not None:
                batch.kept.append((terms, shift))
        assert sums is not None
        batch.final_shift = sums.shift
        return sums if weighted is None else sums._replace(weighted=weighted.total())

    def _room_to_keep(self, tile: Tile, batch: MicroBatch) -> Tensor | None:
        """Return room to keep this tile's exponentials in, or None if the workspace is full."""
        if self._free_room is None:
            needed = self.sampled.capacity * self.sub_centers * len(self.sampled.labels)
            size = min(needed, self.tiling.keep_bytes // self.dtype.itemsize)
            self._free_room = self.scratch.take("kept", size, dtype=self.dtype)
        count = len(tile.norms) * len(batch.queries)
        earlier_are_kept = tile.start == len(batch.kept) * self.tiling.tile_classes
        if not earlier_are_kept or count > len(self._free_room):
            return None
        room, self._free_room = self._free_room[:count], self._free_room[count:]
        return room.view(len(tile.norms), len(batch.queries))

    def _logits(
        self, centers: Tensor, batch: MicroBatch, room: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return a tile's fp32 logits, and room for their exponentials, which may be the same."""
        shape = len(centers), len(batch.queries)
        if room is None:
            room = self.scratch.take("logits", *shape, dtype=self.dtype)
        logits = room if room.dtype == torch.float32 else self.scratch.take("logits", *shape)
        return multiply(centers, batch.columns, logits), room

    def _form_gradient(
        self, tile: Tile, batch: MicroBatch, terms: Tensor, shift: Tensor, earlier: Tensor | None
    ) -> Tensor:
        """Return the batch's gradient for the tile's unit centers, added to any `earlier` one."""
        # For each sample, this turns 2^(logit − shift) into the gradient of that cosine.
        factors = _flush_tiny((shift - batch.log_sum).exp2_().mul_(batch.score_grads[0]))
        # Past the labels' slots, the factors can go on the queries, which saves a GPU a pass over
        # the terms. fp16 lacks the range for that, and a CPU has the terms in its cache anyway.
        split = max(0, self.sampled.label_slots_end - tile.start) * self.sub_centers
        if terms.dtype == torch.float16 or hardware.on_host(terms):
            split = len(terms)
        if split > 0:
            self._to_cosine_gradient(terms[:split], tile, batch, factors)
        if earlier is None and split >= len(terms) and hardware.uses_onednn(terms, batch.queries):
            return hardware.multiply_in_onednn(terms, batch.queries)  # It has no `out` to copy to.
        out, add = earlier, earlier is not None
        if out is None:
            out = self.scratch.take("gradient", len(terms), self.tables.embedding_size)
        if split > 0:
            multiply(terms[:split], batch.queries, out[:split], add)
        if split < len(terms):
            queries = self.scratch.take("queries", *batch.queries.shape, dtype=terms.dtype)
            torch.mul(batch.queries, factors[:, None], out=queries)
            multiply(terms[split:], queries, out[split:], add)
        return out

    # `TritonSoftmax` replaces `apply_margin` and the next six methods with kernels.

    def _normalize(self, embeddings: Tensor) -> tuple[Tensor, Tensor]:
        """Return the embeddings' norms, and the queries."""
        norms = _norms(embeddings)
        queries = torch.empty_like(embeddings, dtype=self.dtype)
        return norms, torch.mul(embeddings / norms, self.logit_scale, out=queries)

    def _sum_exponentials(
        self, logits: Tensor, out: Tensor, tile: Tile, batch: MicroBatch, lowest: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Do as `_exponentiate`, with a shift that suits the tile and is at least `lowest`.

        Return that shift, and each sample's sum.
        """
        self._mask(logits, tile, batch)
        shift = logits.amax(0).sub_(HEADROOM)
        shift = shift.clamp_(min=LOWEST_SHIFT) if lowest is None else shift.clamp_(min=lowest)
        _shifted_exp2(logits, shift, out)
        return shift, logits.sum(0)

    def _exponentiate(
        self, logits: Tensor, out: Tensor, tile: Tile, batch: MicroBatch, shift: Tensor
    ) -> None:
        """Write 2^(logits − shift) to `out`, and next to nothing for what the softmax leaves out.

        `logits` is overwritten, and may be `out`.
        """
        self._mask(logits, tile, batch)
        _shifted_exp2(logits, shift, out)

    def _to_cosine_gradient(
        self, terms: Tensor, tile: Tile, batch: MicroBatch, factors: Tensor
    ) -> None:
        """Turn the exponentials of the tile's first centers into the gradient of their cosines."""
        terms.mul_(factors)
        if tile.start < self.sampled.label_slots_end:
            first = tile.start * self.sub_centers
            _add_at(terms[:, None], batch.own_places, first, batch.score_grads[1])

    def _shard_statistics(
        self, batch: MicroBatch, embeddings: Tensor, norms: Tensor, sums: Sums
    ) -> tuple[Tensor, Tensor]:
        """Return this rank's log-sum-exp and own cosine as (2, batch), and the own unit centers.

        The cosine and the center are zero where another rank holds the class. This also sets
        `batch.own_places`.
        """
        # Where the slot is −1, any row will do.
        rows = self.sampled.rows
        rows = batch.slots.clamp(min=0) if rows is None else rows[batch.slots]
        centers = self.tables.centers_at(rows)
        centers.div_(_norms(centers))
        if self.ranks.size > 1:
            centers.mul_((batch.slots >= 0)[:, None, None])
        products = (centers * embeddings[:, None]).sum(2)
        batch.own_places = batch.slots
        if self.sub_centers > 1:
            products, nearest = products.max(1, keepdim=True)
            centers = centers.take_along_dim(nearest[:, :, None], 1)
            batch.own_places = nearest[:, 0].add(batch.slots, alpha=self.sub_centers)
        statistics = norms.new_empty(2, len(norms))
        torch.add(sums.total.log2_(), sums.shift, out=statistics[0])
        torch.div(products[:, 0], norms[:, 0], out=statistics[1])
        return statistics, centers[:, 0]

    def _combine_shards(self, batch: MicroBatch, statistics: Tensor, sums: Sums) -> Tensor:
        """Return the scores, given every rank's statistics as (ranks, 2, batch).

        This also sets `batch.log_sum`, and turns `sums.weighted` into this rank's part of the mean
        center.
        """
        if self.ranks.size == 1:
            batch.log_sum = statistics[0, 0]
        else:
            batch.log_sum = (statistics[:, 0] * _LN2).logsumexp(0).div_(_LN2)
            # Rounding must not take it below the shift of a sample that has no other class.
            batch.log_sum.clamp_(min=LOWEST_SHIFT)
        if sums.weighted is not None:
            sums.weighted.mul_((sums.shift - batch.log_sum).exp2_()[:, None])
        scores = statistics.new_empty(statistics.shape[1:])
        torch.div(batch.log_sum, self.logit_scale, out=scores[0])
        torch.sum(statistics[:, 1], 0, out=scores[1])
        return scores

    def _mask(self, logits: Tensor, tile: Tile, batch: MicroBatch) -> None:
        """Leave out each class's farther sub-centers, filtered classes, own classes and padding.

        The correction for the sampling comes after the filter, which goes by the cosine.
        """
        sampled, by_class = self.sampled, logits.view(tile.size, self.sub_centers, -1)
        if self.sub_centers > 1:
            largest, nearest = by_class.max(1, keepdim=True)
            by_class.fill_(-math.inf).scatter_(1, nearest, largest)
        if self.ceiling is not None:
            logits.masked_fill_(logits > self.ceiling, -math.inf)
        if self.correction is not None:
            is_negative = tile.slots >= self.correction.first_negative
            by_class.add_((is_negative * self.correction.offset)[:, None, None])
        if tile.start < sampled.label_slots_end:
            _add_at(by_class, batch.slots, tile.start, _LEFT_OUT)
        # The padding is at the end, and has at most a slot for each label.
        first, stop = max(tile.start, sampled.size - len(sampled.labels)), tile.start + tile.size
        if sampled.live is not None and first < stop:
            is_padding = tile.slots[first - tile.start :] >= sampled.live
            by_class[first - tile.start :].masked_fill_(is_padding[:, None, None], -math.inf)


class _WeightedSum:
    """A running sum of terms.T @ centers over the tiles, with a row for each query."""

    def __init__(self, queries: Tensor) -> None:
        # MKL is slow to share so deep and narrow a product among threads, so it gets two halves.
        self._in_halves = queries.is_cpu and queries.dtype == torch.float32
        if self._in_halves:
            self._parts = queries.new_zeros(2, *queries.shape)
        else:
            self._parts = queries.new_empty(1, *queries.shape, dtype=torch.float32)

    def add(self, decay: Tensor | None, terms: Tensor, centers: Tensor) -> None:
        """Multiply the sum so far by `decay`, which is None for the first tile, and add a tile."""
        if decay is not None:
            self._parts.mul_(decay[:, None])
        _, batch, width = self._parts.shape
        if self._in_halves and len(terms) % 2 == 0 and not hardware.uses_onednn(terms.T, centers):
            self._parts.baddbmm_(terms.view(2, -1, batch).mT, centers.view(2, -1, width))
        else:
            multiply(terms.T, centers, self._parts[0], add=decay is not None)

    def total(self) -> Tensor:
        return self._parts.sum(0) if self._in_halves else self._parts[0]


def normalize_score_grads(batches: list[MicroBatch]) -> Tensor:
    """Divide all `score_grads` by one factor, and return it. It is finite only if they all are.

    Whatever the loss scale, the logits' gradient then fills the range of fp16 and no more.
    """
    grads = [batch.score_grads for batch in batches]
    joined = torch.cat(grads, dim=1) if len(grads) > 1 else grads[0]
    largest = torch.linalg.vector_norm(joined, math.inf)
    factor = largest.mul_(2**-HEADROOM).clamp_(min=torch.finfo(largest.dtype).tiny)
    for batch in batches:
        batch.score_grads = _flush_tiny(batch.score_grads / factor)
    return factor


def _flush_tiny(values: Tensor) -> Tensor:
    return values.hardshrink(_NEGLIGIBLE) if values.is_cpu else values


def _norms(vectors: Tensor) -> Tensor:
    return torch.linalg.vector_norm(vectors, dim=-1, keepdim=True).clamp_(min=MIN_NORM)


def _shifted_exp2(logits: Tensor, shift: Tensor, out: Tensor) -> None:
    """Replace the logits with 2^(logits − shift), and copy that to `out`."""
    logits.sub_(shift).clamp_(min=LOWEST_EXPONENT).exp2_()
    if out is not logits:
        out.copy_(logits)


def _add_at(target: Tensor, places: Tensor, first: int, values: Tensor | float) -> None:
    """Add each sample's value to target[place − first, :, sample], where that place exists."""
    # Other samples add zero to the nearest place, so that no shape depends on the data.
    offsets = places - first if first else places
    nearest, shape = offsets.clamp(0, len(target) - 1), (1, *target.shape[1:])
    added = torch.mul(nearest == offsets, values, out=target.new_empty(len(places)))
    target.scatter_add_(0, nearest.expand(shape), added.expand(shape))
