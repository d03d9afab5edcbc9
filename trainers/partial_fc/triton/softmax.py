"""Kernels for `Softmax`, which fuse all its work but the matrix products.

The work on each sample is little, but in torch operations it would take the host longer than the
whole step takes the GPU. An argument that is None drops its code.
"""

# Triton reads a kernel's annotations as its own types.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from trainers.partial_fc import softmax
from trainers.partial_fc.margin import Margin
from trainers.partial_fc.softmax import MicroBatch, Softmax, Sums
from trainers.partial_fc.tables import Tile
from trainers.partial_fc.triton import launch
from trainers.partial_fc.triton.launch import at_least, load, norm_of, places, store

_LOGIT_BLOCK = 64
_MARGIN_BLOCK = 128
_HEADROOM = tl.constexpr(softmax.HEADROOM)
_LOWEST_EXPONENT = tl.constexpr(softmax.LOWEST_EXPONENT)
_LOWEST_SHIFT = tl.constexpr(softmax.LOWEST_SHIFT)
_LEFT_OUT = tl.constexpr(float("-inf"))
_HALF_PI = tl.constexpr(math.pi / 2)
_COSINE_LIMIT = tl.constexpr(1 - torch.finfo(torch.float32).eps)


@triton.jit
def normalize_kernel(
    embeddings, norms, queries, factor, size, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    sample, column = places(ROWS), tl.arange(0, COLUMNS)[None, :]
    mask = (sample < size) & (column < width)
    embedding = load(embeddings, sample, column, width, mask)
    norm = norm_of(embedding)
    tl.store(norms + sample, norm, mask=sample < size)
    store(queries, sample, column, width, mask, embedding / norm * factor)


@triton.jit(do_not_specialize=["start", "size"])
def softmax_kernel(
    logits,
    slots,
    live,
    ceiling,
    first_negative,
    offset,
    shifts,
    out,
    partials,
    start,
    size,
    batch,
    SUB_CENTERS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Without `shifts`, write to `partials` the shift that each block of classes would need.

    With them, write the exponentials to `out`, and each block's sums to `partials`.
    """
    place = places(BLOCK)
    sample = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    mask = (place < size) & (sample < batch)
    logit = load(logits, place * SUB_CENTERS, sample, batch, mask)
    nearest = tl.zeros((BLOCK, BLOCK), tl.int32)
    for k in range(1, SUB_CENTERS):
        other = load(logits, place * SUB_CENTERS + k, sample, batch, mask)
        nearer = (other > logit) | (other != other)
        logit, nearest = tl.where(nearer, other, logit), tl.where(nearer, k, nearest)

    counted = size
    if live is not None:
        counted = tl.minimum(tl.load(live) - start, size)
    own = tl.load(slots + sample, mask=sample < batch, other=-1) - start
    logit = tl.where((place >= counted) | (place == own), _LEFT_OUT, logit)
    if ceiling is not None:
        logit = tl.where(logit > ceiling, _LEFT_OUT, logit)
    if offset is not None:
        logit = tl.where(place >= tl.load(first_negative) - start, logit + tl.load(offset), logit)

    if shifts is None:
        partial = at_least(tl.max(logit, 0, keep_dims=True) - _HEADROOM, _LOWEST_SHIFT)
    else:
        exponent = logit - tl.load(shifts + sample, mask=sample < batch, other=0.0)
        terms = tl.exp2(at_least(exponent, _LOWEST_EXPONENT))
        # `out` may be `logits`, and no thread may see another's store.
        tl.debug_barrier()
        for k in range(SUB_CENTERS):
            kept = terms if SUB_CENTERS == 1 else tl.where(nearest == k, terms, 0.0)
            store(out, place * SUB_CENTERS + k, sample, batch, mask, kept)
        partial = tl.sum(terms, 0, keep_dims=True)
    if partials is not None:
        # Not atomic operations, whose order would change from run to run.
        store(partials, tl.program_id(0).to(tl.int64), sample, batch, sample < batch, partial)


@triton.jit(do_not_specialize=["start", "size"])
def cosine_gradient_kernel(
    terms, factors, own_places, own_grads, start, size, batch, BLOCK: tl.constexpr
):
    place = places(BLOCK)
    sample = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    present = sample < batch
    mask = (place < size) & present
    values = load(terms, place, sample, batch, mask) * tl.load(factors + sample, mask=present)
    own = place == tl.load(own_places + sample, mask=present) - start
    values = tl.where(own, tl.load(own_grads + sample, mask=present), values)
    tl.debug_barrier()
    store(terms, place, sample, batch, mask, values)


@triton.jit
def statistics_kernel(
    centers,
    rows,
    slots,
    embeddings,
    norms,
    shifts,
    totals,
    statistics,
    own_centers,
    own_places,
    size,
    width,
    SUB_CENTERS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    sample, column = places(ROWS), tl.arange(0, COLUMNS)[None, :]
    present = sample < size
    mask = present & (column < width)
    slot = tl.load(slots + sample, mask=present, other=-1)
    row = slot
    if rows is not None:
        row = tl.load(rows + slot, mask=slot >= 0, other=0)
    unit = load(embeddings, sample, column, width, mask)
    unit /= tl.load(norms + sample, mask=present, other=1.0)

    own, own_place = tl.zeros_like(unit), slot * SUB_CENTERS
    largest = tl.full((ROWS, 1), -2.0, tl.float32)
    for k in range(SUB_CENTERS):
        center = load(centers, row * SUB_CENTERS + k, column, width, mask & (slot >= 0))
        center /= norm_of(center)
        cosine = tl.sum(center * unit, 1, keep_dims=True)
        nearer = (cosine > largest) | (cosine != cosine)
        largest, own = tl.where(nearer, cosine, largest), tl.where(nearer, center, own)
        own_place = tl.where(nearer, slot * SUB_CENTERS + k, own_place)
    store(own_centers, sample, column, width, mask, own)
    if own_places is not None:
        tl.store(own_places + sample, own_place, mask=present)

    total = tl.load(totals + sample, mask=present, other=1.0)
    others = tl.log2(total) + tl.load(shifts + sample, mask=present, other=0.0)
    tl.store(statistics + sample, others, mask=present)
    tl.store(statistics + size + sample, largest, mask=present)


@triton.jit
def combine_kernel(
    statistics,
    shifts,
    weighted,
    results,
    factor,
    size,
    width,
    RANKS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """`results` is (3, size): the two scores, and the log-sum-exp of the other classes."""
    sample = places(ROWS)
    present = sample < size
    others = tl.load(statistics + sample, mask=present, other=0.0)
    own = tl.load(statistics + size + sample, mask=present, other=0.0)
    total = tl.full((ROWS, 1), 1.0, tl.float32)
    for rank in range(1, RANKS):
        part = tl.load(statistics + 2 * rank * size + sample, mask=present, other=0.0)
        largest = at_least(others, part)
        total = total * tl.exp2(others - largest) + tl.exp2(part - largest)
        others = largest
        own += tl.load(statistics + (2 * rank + 1) * size + sample, mask=present, other=0.0)
    others += tl.log2(total)
    tl.store(results + sample, others / factor, mask=present)
    tl.store(results + size + sample, own, mask=present)
    tl.store(results + 2 * size + sample, others, mask=present)
    if weighted is not None:
        column = tl.arange(0, COLUMNS)[None, :]
        mask = present & (column < width)
        share = tl.exp2(tl.load(shifts + sample, mask=present, other=0.0) - others)
        mean = load(weighted, sample, column, width, mask) * share
        # Several threads may load one value, and none may see another's store.
        tl.debug_barrier()
        store(weighted, sample, column, width, mask, mean)


@triton.jit
def margin_kernel(
    scores,
    shares,
    results,
    size,
    scale,
    m1,
    m2,
    m3,
    ANGULAR: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """`results` is (3, size): the gradient for the two scores, and the loss."""
    sample = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    present = sample < size
    target = tl.load(scores + size + sample, mask=present, other=0.0)
    slope = 1.0
    if ANGULAR:
        cosine = -at_least(-at_least(target, -_COSINE_LIMIT), -_COSINE_LIMIT)
        sine = tl.sqrt((1.0 - cosine) * (1.0 + cosine))
        # Triton has no acos of its own. Each round adds the sine of the error, which cubes it.
        angle = _HALF_PI * (1.0 - cosine)
        for _ in range(3):
            angle += sine * tl.cos(angle) - cosine * tl.sin(angle)
        slope = tl.where(cosine == target, m1 * tl.sin(m1 * angle + m2) / sine, 0.0)
        target = tl.cos(m1 * angle + m2)
    excess = scale * (tl.load(scores + sample, mask=present, other=0.0) - (target - m3))

    small = tl.exp(-tl.abs(excess))
    # log(1 + small), with a series where the sum would lose digits.
    tail = tl.where(small < 4e-3, small * (1.0 - small * (0.5 - small / 3)), tl.log(1.0 + small))
    tl.store(results + 2 * size + sample, at_least(excess, 0.0) + tail, mask=present)
    for_others = tl.where(excess > 0, 1.0, small) / (1.0 + small)
    if shares is None:
        for_others *= scale / size
    else:
        for_others *= scale * tl.load(shares + sample, mask=present, other=0.0)
    tl.store(results + sample, for_others, mask=present)
    tl.store(results + size + sample, -for_others * slope, mask=present)


class TritonSoftmax(Softmax):
    def apply_margin(
        self, scores: Tensor, margin: Margin, shares: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        size = scores.shape[1]
        results = scores.new_empty(3, size)
        launch.launch(
            margin_kernel,
            (triton.cdiv(size, _MARGIN_BLOCK),),
            scores=scores,
            shares=shares,
            results=results,
            size=size,
            **{name: float(getattr(margin, name)) for name in ("scale", "m1", "m2", "m3")},
            ANGULAR=margin.angular,
            BLOCK=_MARGIN_BLOCK,
        )
        return results[2], results[:2]

    def _normalize(self, embeddings: Tensor) -> tuple[Tensor, Tensor]:
        norms = embeddings.new_empty(len(embeddings), 1)
        queries = torch.empty_like(embeddings, dtype=self.dtype)
        launch.over_rows(
            normalize_kernel,
            *embeddings.shape,
            embeddings=embeddings,
            norms=norms,
            queries=queries,
            factor=self.logit_scale,
        )
        return norms, queries

    def _sum_exponentials(
        self, logits: Tensor, out: Tensor, tile: Tile, batch: MicroBatch, lowest: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        blocks = triton.cdiv(tile.size, _LOGIT_BLOCK)
        partials = self.scratch.take("partials", blocks, len(batch.queries))
        self._launch_softmax(logits, tile, batch, shifts=None, out=None, partials=partials)
        shift = partials.amax(0) if lowest is None else partials.amax(0).clamp_(min=lowest)
        self._launch_softmax(logits, tile, batch, shifts=shift, out=out, partials=partials)
        return shift, partials.sum(0)

    def _exponentiate(
        self, logits: Tensor, out: Tensor, tile: Tile, batch: MicroBatch, shift: Tensor
    ) -> None:
        self._launch_softmax(logits, tile, batch, shifts=shift, out=out, partials=None)

    def _to_cosine_gradient(
        self, terms: Tensor, tile: Tile, batch: MicroBatch, factors: Tensor
    ) -> None:
        _over_logits(
            cosine_gradient_kernel,
            *terms.shape,
            terms=terms,
            factors=factors,
            own_places=batch.own_places,
            own_grads=batch.score_grads[1],
            start=tile.start * self.sub_centers,
        )

    def _shard_statistics(
        self, batch: MicroBatch, embeddings: Tensor, norms: Tensor, sums: Sums
    ) -> tuple[Tensor, Tensor]:
        statistics, own_centers = norms.new_empty(2, len(norms)), torch.empty_like(embeddings)
        several = self.sub_centers > 1
        batch.own_places = torch.empty_like(batch.slots) if several else batch.slots
        launch.over_rows(
            statistics_kernel,
            *embeddings.shape,
            centers=self.tables.tensors["centers"],
            rows=self.sampled.rows,
            slots=batch.slots,
            embeddings=embeddings,
            norms=norms,
            shifts=sums.shift,
            totals=sums.total,
            statistics=statistics,
            own_centers=own_centers,
            own_places=batch.own_places if several else None,
            SUB_CENTERS=self.sub_centers,
        )
        return statistics, own_centers

    def _combine_shards(self, batch: MicroBatch, statistics: Tensor, sums: Sums) -> Tensor:
        results = statistics.new_empty(3, len(batch.queries))
        launch.over_rows(
            combine_kernel,
            *batch.queries.shape,
            statistics=statistics,
            shifts=sums.shift,
            weighted=sums.weighted,
            results=results,
            factor=self.logit_scale,
            RANKS=self.ranks.size,
        )
        # Detached, or through their common base the batch would hold its own autograd graph.
        batch.log_sum = results[2].detach()
        return results[:2]

    def _launch_softmax(
        self, logits: Tensor, tile: Tile, batch: MicroBatch, **arguments: Any
    ) -> None:
        first_negative, offset = self.correction or (None, None)
        _over_logits(
            softmax_kernel,
            tile.size,
            len(batch.queries),
            logits=logits,
            slots=batch.slots,
            live=self.sampled.live,
            ceiling=self.ceiling,
            first_negative=first_negative,
            offset=offset,
            start=tile.start,
            SUB_CENTERS=self.sub_centers,
            **arguments,
        )


def _over_logits(kernel: Any, size: int, batch: int, **arguments: Any) -> None:
    """Run a kernel whose programs each take a square block of a (size, batch) matrix."""
    grid = triton.cdiv(size, _LOGIT_BLOCK), triton.cdiv(batch, _LOGIT_BLOCK)
    launch.launch(
        kernel, grid, **arguments, size=size, batch=batch, BLOCK=_LOGIT_BLOCK, num_warps=8
    )
