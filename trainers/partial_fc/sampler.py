"""Chooses a step's classes, at a cost that follows their number and not the size of the shard."""

import math
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from trainers.partial_fc import checks, hardware
from trainers.partial_fc.memory import negative_count

# Up to this many classes, shuffling them all is the cheaper way.
SHUFFLE_LIMIT = 8192
FEISTEL_ROUNDS = 4


@dataclass(frozen=True)
class SampledClasses:
    """Distinct rows of one shard: the labels' classes, then negatives, then padding.

    A position in this list is a *slot*. Only a GPU needs padding: the host doesn't know how many
    distinct labels there are, so it leaves room for the most that there can be.
    """

    capacity: int  # The most slots that this many labels can need.
    rows: Tensor | None  # None for the whole shard, in order.
    live: Tensor | None  # How many slots come before the padding; None if there is none.
    label_slots_end: int  # No label has a slot from here on.
    labels: Tensor  # The step's labels from all ranks, sorted.
    slots: Tensor  # The slot of each label; −1 for another rank's class, and for the label −100.

    @property
    def size(self) -> int:
        return self.capacity if self.rows is None else len(self.rows)

    def slots_of(self, labels: Tensor, check: bool = True) -> Tensor:
        """Return the slot of each label, or −1 if another rank holds its class."""
        position = _search(self.labels, labels)
        if check:
            known = self.labels[position] == labels
            checks.require(
                known.all(),
                "A label was not passed to head.sample()",
                lambda: f"{int(labels[~known][0])}. Pass it the labels of all the step's batches.",
            )
        return self.slots[position]


def sample_classes(labels: Tensor, shard: range, rate: float, seed: int) -> SampledClasses:
    """Take the shard's classes among `labels`, and ⌈rate × shard size⌉ others, if it has them."""
    labels = labels.sort().values
    rows = labels - shard.start if shard.start else labels
    in_shard = rows.clamp(0, len(shard) - 1) == rows
    negatives = negative_count(len(shard), rate)
    if negatives == len(shard):
        return SampledClasses(len(shard), None, None, len(shard), labels, rows.where(in_shard, -1))

    size = min(len(shard), negatives + len(labels))
    candidates = _shuffled(len(shard), size, seed, labels.device)
    is_negative = (candidates < len(shard)) & (rows[_search(rows, candidates)] != candidates)
    # Of equal labels, only the first is wanted.
    wanted = torch.cat([in_shard[:1], in_shard[1:] & (rows[1:] != rows[:-1]), is_negative])
    chosen = torch.cat([rows, candidates])[wanted.nonzero_static(size=size)[:, 0]]
    positives_so_far = wanted[: len(labels)].cumsum(0)
    slots = (positives_so_far * in_shard).sub_(1)
    live = positives_so_far[-1] + negatives
    if not hardware.on_host(live):
        return SampledClasses(size, chosen, live, len(labels), labels, slots)
    # A CPU reads tables faster in order. These slots hold negatives, however many labels repeat.
    middle = chosen[len(labels) : negatives]
    middle.copy_(middle.int().sort().values)
    return SampledClasses(size, chosen[: int(live)], None, len(labels), labels, slots)


class Correction(NamedTuple):
    """What makes the sum of the sampled classes' exponentials unbiased for the whole shard."""

    first_negative: Tensor  # The slots before it hold the labels' classes, which are certain.
    offset: Tensor  # What the other slots' logits get: log2(1 / the chance to be drawn).


def logq_correction(sampled: SampledClasses, shard: range, rate: float) -> Correction | None:
    """Return the correction for a sample that was drawn at this rate, unless it is everything."""
    if sampled.rows is None:
        return None
    negatives = negative_count(len(shard), rate)
    live = sampled.labels.new_full((), sampled.size) if sampled.live is None else sampled.live
    positives = live - negatives
    return Correction(positives, ((len(shard) - positives) / negatives).clamp_(min=1).log2_())


def feistel_network(limit: int, count: int, seed: int, device: torch.device) -> tuple[Tensor, int]:
    """Return random round functions, and how many lines of their grid to evaluate.

    A Feistel network permutes the cells of a square grid, and can be evaluated for just the first
    ones. The grid is a little larger than `limit`, and the lines hold enough cells that at least
    `count` of them land below it.
    """
    side = math.isqrt(limit - 1) + 1
    make = partial(torch.randint, side, (FEISTEL_ROUNDS, side), dtype=torch.int32)
    return hardware.draw(make, seed, device), math.ceil((count + side**2 - limit) / side)


def _search(ordered: Tensor, values: Tensor) -> Tensor:
    """Return the first index of each value in `ordered`, or some valid index if it is absent."""
    return torch.searchsorted(ordered[:-1], values)


def _shuffled(limit: int, count: int, seed: int, device: torch.device) -> Tensor:
    """Return distinct numbers in random order, of which at least `count` are below `limit`."""
    if limit <= SHUFFLE_LIMIT:
        return hardware.draw(partial(torch.randperm, limit), seed, device)[:count]
    (first, *rounds), lines = feistel_network(limit, count, seed, device)
    side = len(first)
    left = torch.arange(side, dtype=torch.int32, device=device)
    right = (first + left[:lines, None]).remainder_(side)
    for offsets in rounds:
        looked_up = offsets.index_select(0, right.view(-1)).view_as(right)
        left, right = right, looked_up.add_(left).remainder_(side)
    return right.long().add_(left, alpha=side).view(-1)
