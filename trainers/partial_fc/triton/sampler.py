"""`sampler.sample_classes` in two kernels and a running count. It draws the same classes."""

# Triton reads a kernel's annotations as its own types.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators

import triton
import triton.language as tl
from torch import Tensor

from trainers.partial_fc import sampler
from trainers.partial_fc.memory import negative_count
from trainers.partial_fc.sampler import SampledClasses
from trainers.partial_fc.triton import launch

_BLOCK = 512
_ROUNDS = tl.constexpr(sampler.FEISTEL_ROUNDS)


@triton.jit(do_not_specialize=["label_count", "count", "first_class", "shard_size", "side"])
def propose_kernel(
    labels,
    rounds,
    proposed,
    wanted,
    label_count,
    count,
    first_class,
    shard_size,
    side,
    HALVINGS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """List the sorted labels' rows, then the permutation's cells, and mark those to be taken."""
    place = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    is_label = place < label_count
    label = tl.load(labels + place, mask=is_label, other=0)
    previous = tl.load(labels + place - 1, mask=is_label & (place > 0), other=-1)

    cell = tl.maximum(place - label_count, 0)
    left, right = (cell // side).to(tl.int32), (cell % side).to(tl.int32)
    for turn in tl.static_range(_ROUNDS):
        left, right = right, (tl.load(rounds + turn * side + right) + left) % side
    candidate = left.to(tl.int64) * side + right + first_class
    # A binary search for the last label that is not above the candidate.
    found = tl.zeros((BLOCK,), tl.int32)
    for halving in range(HALVINGS):
        probe = tl.minimum(found + (1 << (HALVINGS - 1 - halving)), label_count - 1)
        found = tl.where(tl.load(labels + probe) <= candidate, probe, found)

    row = tl.where(is_label, label, candidate) - first_class
    new = tl.where(is_label, label != previous, tl.load(labels + found) != candidate)
    tl.store(proposed + place, row, mask=place < count)
    tl.store(
        wanted + place, (new & (row >= 0) & (row < shard_size)).to(tl.int64), mask=place < count
    )


@triton.jit(do_not_specialize=["label_count", "count", "shard_size", "negatives", "size"])
def take_kernel(
    proposed,
    counts,
    rows,
    slots,
    live,
    label_count,
    count,
    shard_size,
    negatives,
    size,
    BLOCK: tl.constexpr,
):
    """Move the first `size` wanted rows to their slots, given the running count of them."""
    place = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    present = place < count
    row = tl.load(proposed + place, mask=present, other=0)
    slot = tl.load(counts + place, mask=present, other=0) - 1
    before = tl.load(counts + place - 1, mask=present & (place > 0), other=0)
    tl.store(rows + slot, row, mask=present & (slot == before) & (slot < size))
    held = (row >= 0) & (row < shard_size)
    tl.store(slots + place, tl.where(held, slot, -1), mask=place < label_count)
    tl.store(live + 0 * place, slot + 1 + negatives, mask=place == label_count - 1)


def sample_classes(labels: Tensor, shard: range, rate: float, seed: int) -> SampledClasses:
    negatives = negative_count(len(shard), rate)
    if negatives == len(shard) or len(shard) <= sampler.SHUFFLE_LIMIT:
        return sampler.sample_classes(labels, shard, rate, seed)
    labels, size = labels.sort().values, min(len(shard), negatives + len(labels))
    rounds, lines = sampler.feistel_network(len(shard), size, seed, labels.device)
    count = len(labels) + lines * rounds.shape[1]
    pieces = size, len(labels), 1, count, count
    rows, slots, live, proposed, wanted = labels.new_empty(sum(pieces)).split(pieces)
    grid = (triton.cdiv(count, _BLOCK),)
    common = {"label_count": len(labels), "count": count, "shard_size": len(shard), "BLOCK": _BLOCK}
    launch.launch(
        propose_kernel,
        grid,
        labels=labels,
        rounds=rounds,
        proposed=proposed,
        wanted=wanted,
        first_class=shard.start,
        side=rounds.shape[1],
        HALVINGS=len(labels).bit_length(),
        **common,
    )
    launch.launch(
        take_kernel,
        grid,
        proposed=proposed,
        counts=wanted.cumsum(0),
        rows=rows,
        slots=slots,
        live=live,
        negatives=negatives,
        size=size,
        **common,
    )
    return SampledClasses(size, rows, live[0], len(labels), labels, slots)
