"""Choose a step's classes, at a cost that follows the sample and not the class count."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from trainers.heads import checks
from trainers.heads.memory import negative_count
from trainers.heads.tables import send

# Up to this many classes, shuffling them all is the cheaper way.
_SHUFFLE_LIMIT = 8192
_FEISTEL_ROUNDS = 4


@dataclass(frozen=True)
class Sample:
    """Distinct rows of one shard: the step's own classes, then negatives, then padding.

    A position in the sample is a "slot". Only a GPU needs padding: the host doesn't know how many
    distinct labels there are, so it leaves room for the most that there can be.
    """

    capacity: int  # The most slots that this many labels can need.
    rows: Tensor | None  # None for the whole shard, in order.
    live: Tensor | None  # How many slots come before the padding; None if there is none.
    label_slots_end: int  # No label has a slot from here on.
    labels: Tensor  # The step's labels from all ranks, sorted.
    slots: Tensor  # The slot of each, or −1 if another rank holds it.

    @property
    def size(self) -> int:
        return self.capacity if self.rows is None else len(self.rows)

    def find(self, labels: Tensor) -> Tensor:
        """The slot of each label, or −1 if another rank holds it."""
        position = torch.searchsorted(self.labels, labels).clamp_(max=len(self.labels) - 1)
        known = self.labels[position] == labels
        checks.require(
            known.all(),
            "A label was not passed to head.sample()",
            lambda: f"{int(labels[~known][0])}. Pass it the labels of all the step's batches.",
        )
        return self.slots[position]


def draw_sample(labels: Tensor, shard: range, rate: float, seed: int) -> Sample:
    """The shard's classes among `labels`, and ⌈rate × shard size⌉ others or all that remain."""
    labels = labels.sort().values
    rows = labels - shard.start
    held = (rows >= 0) & (rows < len(shard))
    negatives = negative_count(len(shard), rate)
    if negatives == len(shard):
        return Sample(len(shard), None, None, len(shard), labels, rows.where(held, -1))

    positive = held & (rows.diff(prepend=rows[:1] - 1) != 0)
    size = min(len(shard), negatives + len(labels))
    candidates = _shuffled(len(shard), size, seed, labels.device)
    nearest = rows[torch.searchsorted(rows, candidates).clamp_(max=len(rows) - 1)]
    free = (candidates < len(shard)) & (nearest != candidates)
    chosen = _first(torch.cat([rows, candidates]), torch.cat([positive, free]), size)
    # Tables are read faster in order. These slots hold negatives, however many labels repeat.
    middle = chosen[len(labels) : negatives]
    middle.copy_(middle.int().sort().values)

    counts = positive.cumsum(0)
    slots, live = (counts - 1).where(held, -1), counts[-1] + negatives
    if checks.on_host(live):
        return Sample(size, chosen[: int(live)], None, len(labels), labels, slots)
    return Sample(size, chosen, live, len(labels), labels, slots)


def _first(values: Tensor, wanted: Tensor, count: int) -> Tensor:
    """`values[wanted][:count]`, in a form whose shapes the host knows."""
    target = (wanted.cumsum(0) - 1).where(wanted, count).clamp_(max=count)
    return values.new_empty(count + 1).scatter_(0, target, values)[:count]


def _shuffled(limit: int, count: int, seed: int, device: torch.device) -> Tensor:
    """Distinct numbers in random order, of which at least `count` are below `limit`."""
    generator = torch.Generator().manual_seed(seed)
    if limit <= _SHUFFLE_LIMIT:
        return send(torch.randperm(limit, generator=generator, device="cpu")[:count], device)
    # A Feistel network with random round functions permutes a side × side grid, and can be
    # evaluated for just the first cells. Few cells lie past the limit, so take that many more.
    side = math.isqrt(limit - 1) + 1
    rounds = torch.randint(side, (_FEISTEL_ROUNDS, side), generator=generator, device="cpu")
    line = torch.arange(side, dtype=torch.int32, device=device)
    height = math.ceil((count + side**2 - limit) / side)
    left, right = (grid.flatten() for grid in torch.meshgrid(line[:height], line, indexing="ij"))
    for offsets in send(rounds.int(), device):
        left, right = right, offsets.index_select(0, right).add_(left).remainder_(side)
    return left.long().mul_(side).add_(right)
