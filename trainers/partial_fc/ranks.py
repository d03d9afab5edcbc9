"""What the ranks of a head send each other. With one process, each collective returns its input."""

import torch
import torch.distributed as dist
from torch import Tensor

from trainers.errors import InputError
from trainers.partial_fc import checks, hardware

# Newer releases of torch have renamed these two.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor

_SAME_SIZE = "Every rank must pass the same batch size"
# In place of a label, _NOTICE + n says that the sender's batch size has changed to n.
_NOTICE = -(2**62)


class Ranks:
    """The processes of `group`, or with `alone`, just this one."""

    def __init__(self, group: "dist.ProcessGroup | None" = None, alone: bool = False) -> None:
        self.group = group
        joined = not alone and dist.is_available() and dist.is_initialized()
        self.size = dist.get_world_size(group) if joined else 1
        self.rank = dist.get_rank(group) if joined else 0

    def shard(self, count: int) -> range:
        """Return this rank's part of `count` items. The first ranks take the remainder."""
        share, extra = divmod(count, self.size)
        start, stop = (rank * share + min(rank, extra) for rank in (self.rank, self.rank + 1))
        return range(start, stop)

    def broadcast(self, value: int) -> int:
        """Return the first rank's value."""
        if self.size == 1:
            return value
        box = [value]
        dist.broadcast_object_list(box, group=self.group, group_src=0)
        return box[0]

    def concat(self, part: Tensor) -> Tensor:
        """Return every rank's tensor, joined along the first dimension."""
        if self.size == 1:
            return part
        whole = part.new_empty(self.size * len(part), *part.shape[1:])
        _all_gather(whole, part.contiguous(), group=self.group)
        return whole

    def own_part(self, whole: Tensor, dim: int = 0) -> Tensor:
        """Return this rank's part of a tensor that `concat` has joined."""
        length = whole.shape[dim] // self.size
        return whole if self.size == 1 else whole.narrow(dim, self.rank * length, length)

    def sum(self, term: Tensor) -> Tensor:
        """Return the sum of every rank's tensor."""
        if self.size == 1:
            return term
        total = term.clone()
        dist.all_reduce(total, group=self.group)
        return total

    def sum_and_scatter(self, wholes: list[Tensor], shared: Tensor) -> tuple[list[Tensor], Tensor]:
        """Return `own_part(sum(x))` for each of `wholes`, and `sum(shared)`, in one collective."""
        if self.size == 1:
            return wholes, shared
        pieces = [whole.reshape(self.size, -1) for whole in wholes]
        pieces.append(shared.reshape(1, -1).expand(self.size, -1))
        packed = torch.cat(pieces, dim=1)
        received = packed.new_empty(packed.shape[1])
        _reduce_scatter(received, packed.view(-1), group=self.group)
        *parts, total = received.split([piece.shape[1] for piece in pieces])
        shaped = [part.view(-1, *like.shape[1:]) for part, like in zip(parts, wholes, strict=True)]
        return shaped, total.view(shared.shape)


class BatchExchange:
    """Gives every rank the whole batch, in one collective that also checks the batch sizes.

    A collective of unequal tensors would hang, or abort without saying why. So ranks always send
    as many rows as they last agreed on. A rank whose batch has another size fills those rows with
    a notice, and sends its batch only if all the others gave the same notice.
    """

    def __init__(self, ranks: Ranks, num_classes: int) -> None:
        self._ranks = ranks
        self._num_classes = num_classes
        self._agreed_size = 1

    def __call__(self, embeddings: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Return all ranks' fp32 embeddings and labels. This rank's keep their gradient."""
        labels, size = labels.long(), len(labels)
        # Labels are checked after the exchange, so that all ranks raise together. Those that are
        # about to leave the host are also checked before, while a plain error is still possible.
        if self._ranks.size == 1 or labels.device != embeddings.device:
            checks.check_label_range(labels, self._num_classes)
        labels = hardware.send(labels, embeddings.device).contiguous()
        if self._ranks.size == 1:
            return embeddings, labels

        if size != self._agreed_size:
            blank = embeddings.new_zeros(self._agreed_size, embeddings.shape[1])
            _, notices = self._gather(blank, labels.new_full(blank.shape[:1], _NOTICE + size))
            same = (notices == _NOTICE + size).all()
            checks.require(same, _SAME_SIZE, lambda: self._describe_sizes(notices))
            self._agreed_size = size
        whole, labels = self._gather(embeddings.detach(), labels)
        if not hardware.on_host(labels):
            # A GPU's one assertion catches both a bad label and another rank's notice.
            checks.check_label_range(labels, self._num_classes, also=f". {_SAME_SIZE}")
        elif labels.min() < _NOTICE // 2:
            raise InputError(f"{_SAME_SIZE}: {self._describe_sizes(labels)}")
        else:
            checks.check_label_range(labels, self._num_classes)
        start = self._ranks.rank * size
        return torch.cat([whole[:start], embeddings, whole[start + size :]]), labels

    def _gather(self, embeddings: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Gather both in one tensor, with each label's bits in two more columns."""
        parts = [embeddings.view(torch.int32), labels.view(torch.int32).view(-1, 2)]
        whole = self._ranks.concat(torch.cat(parts, dim=1))
        labels = whole[:, -2:].clone(memory_format=torch.contiguous_format).view(torch.int64)
        return whole[:, :-2].view(torch.float32), labels.view(-1)

    def _describe_sizes(self, labels: Tensor) -> str:
        firsts = labels[:: self._agreed_size].tolist()
        sizes = [x - _NOTICE if x < _NOTICE // 2 else self._agreed_size for x in firsts]
        return f"got {sizes}. Pad or drop the last batch."
