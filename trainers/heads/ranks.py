"""The collectives that a head needs. With one process, each returns its input."""

import torch
import torch.distributed as dist
from torch import Tensor

from trainers.heads.checks import require


class Ranks:
    def __init__(self, group: "dist.ProcessGroup | None" = None) -> None:
        self.group = group
        joined = dist.is_available() and dist.is_initialized()
        self.size = dist.get_world_size(group) if joined else 1
        self.rank = dist.get_rank(group) if joined else 0

    def shard(self, count: int) -> range:
        """This rank's part of `count` items. The first ranks take the remainder."""
        share, extra = divmod(count, self.size)
        first = self.rank * share + min(self.rank, extra)
        return range(first, first + share + (self.rank < extra))

    def agree(self, value: int) -> int:
        """The first rank's value."""
        if self.size == 1:
            return value
        box = [value]
        dist.broadcast_object_list(box, group=self.group, group_src=0)
        return box[0]

    def check_same_length(self, batch: Tensor) -> None:
        # A collective of unequal tensors would hang, or abort without saying why.
        if self.size > 1:
            lengths = self.concat(torch.full((1,), len(batch), device=batch.device))
            require(
                (lengths == len(batch)).all(),
                "Every rank must pass the same batch size",
                lambda: f"got {lengths.tolist()}. Pad or drop the last batch.",
            )

    def concat(self, part: Tensor) -> Tensor:
        """Every rank's tensor, joined along the first dimension."""
        if self.size == 1:
            return part
        whole = part.new_empty(self.size * len(part), *part.shape[1:])
        dist.all_gather(list(whole.chunk(self.size)), part.contiguous(), group=self.group)
        return whole

    def own_part(self, whole: Tensor) -> Tensor:
        """The inverse of `concat`."""
        return whole.chunk(self.size)[self.rank]

    def sum(self, term: Tensor) -> Tensor:
        if self.size == 1:
            return term
        total = term.clone()
        dist.all_reduce(total, group=self.group)
        return total

    def sum_own_part(self, whole: Tensor) -> Tensor:
        """`own_part(sum(whole))`, with less traffic."""
        if self.size == 1:
            return whole
        part = torch.empty_like(self.own_part(whole))
        dist.reduce_scatter(part, list(whole.chunk(self.size)), group=self.group)
        return part

    def mean_loss(self, loss: Tensor) -> Tensor:
        """The mean over ranks, with the gradient of this rank's term, which DDP then averages."""
        if self.size == 1:
            return loss
        return self.sum(loss.detach()) / self.size + (loss - loss.detach())
