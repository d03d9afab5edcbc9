"""What the ranks of a head send each other. With one process, each collective returns its input."""

from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from trainers.errors import InputError
from trainers.partial_fc import PADDING, checks, hardware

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

    def largest(self, count: int, device: torch.device) -> int:
        """Return the largest of the ranks' counts. This waits for the device."""
        if self.size == 1:
            return count
        largest = torch.full((), count, device=device)
        dist.all_reduce(largest, dist.ReduceOp.MAX, self.group)
        return int(largest)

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

    def transpose(self, whole: Tensor) -> Tensor:
        """Return this rank's part of every rank's tensor, stacked along a new first dimension."""
        parts = whole.unflatten(0, (self.size, len(whole) // self.size))
        if self.size == 1:
            return parts
        received = torch.empty_like(parts)
        dist.all_to_all_single(received, parts, group=self.group)
        return received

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


class Batch(NamedTuple):
    """The samples of all ranks."""

    embeddings: Tensor  # In fp32. Those of padding are ones, whatever they were.
    labels: Tensor
    # These two are None if it is known that there is no padding, and that all weights are 1.
    is_padding: Tensor | None
    shares: Tensor | None  # Each sample's share of the mean loss.

    def mean(self, losses: Tensor) -> Tensor:
        """Return the weighted mean of the samples' losses, which is 0 if nothing counts."""
        return losses.mean() if self.shares is None else losses.dot(self.shares)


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

    def __call__(self, embeddings: Tensor, labels: Tensor, weights: Tensor | None) -> Batch:
        """Return the checked batch of all ranks. With several, its embeddings have no gradient."""
        device, is_weighted = embeddings.device, weights is not None
        labels = self._to_device(labels, device)
        weights = _weights_of(labels, weights)
        if self._ranks.size > 1:
            embeddings, labels, weights = self._exchange(embeddings.detach(), labels, weights)

        # Checked after the exchange, so that all ranks raise together. A GPU's one assertion
        # catches both a bad label and another rank's notice.
        on_host = hardware.on_host(labels)
        also = f". {_SAME_SIZE}" if self._ranks.size > 1 and not on_host else ""
        is_padding = checks.check_label_range(labels, self._num_classes, also)
        if on_host and weights.eq(1).all():
            return Batch(embeddings, labels, None, None)
        if on_host or is_weighted:
            checks.check_weights_range(weights)
        shares = weights / weights.sum().clamp_(min=torch.finfo(weights.dtype).tiny)
        # Padding may have any embedding, and a share of 0 would not undo a NaN.
        return Batch(embeddings.masked_fill(is_padding[:, None], 1), labels, is_padding, shares)

    def _to_device(self, labels: Tensor, device: torch.device) -> Tensor:
        labels = labels.long()
        if labels.device != device:
            # While they are on the host, an error can still name the label.
            checks.check_label_range(labels, self._num_classes)
        return hardware.send(labels, device).contiguous()

    def _exchange(
        self, embeddings: Tensor, labels: Tensor, weights: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        size = len(labels)
        if size != self._agreed_size:
            blank = embeddings.new_zeros(self._agreed_size, embeddings.shape[1])
            notice = labels.new_full(blank.shape[:1], _NOTICE + size)
            _, notices, _ = self._gather(blank, notice, blank.new_zeros(len(blank)))
            same = (notices == _NOTICE + size).all()
            checks.require(same, _SAME_SIZE, lambda: self._describe_sizes(notices))
            self._agreed_size = size
        embeddings, labels, weights = self._gather(embeddings, labels, weights)
        if hardware.on_host(labels) and labels.min() < _NOTICE // 2:
            raise InputError(f"{_SAME_SIZE}: {self._describe_sizes(labels)}")
        return embeddings, labels, weights

    def _gather(
        self, embeddings: Tensor, labels: Tensor, weights: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Gather all three in one tensor, with each label's bits in its last two columns."""
        floats = [part.view(torch.int32) for part in (embeddings, weights[:, None])]
        whole = self._ranks.concat(torch.cat([*floats, labels.view(torch.int32).view(-1, 2)], 1))
        labels = whole[:, -2:].clone(memory_format=torch.contiguous_format).view(torch.int64)
        whole = whole.view(torch.float32)
        return whole[:, :-3], labels.view(-1), whole[:, -3]

    def _describe_sizes(self, labels: Tensor) -> str:
        firsts = labels[:: self._agreed_size].tolist()
        sizes = [x - _NOTICE if x < _NOTICE // 2 else self._agreed_size for x in firsts]
        return f"got {sizes}. Pad the shorter batches, with the label {PADDING}."


def _weights_of(labels: Tensor, weights: Tensor | None) -> Tensor:
    """Return each sample's weight in fp32: 0 for padding, and otherwise 1 unless one is given."""
    if weights is None:
        return torch.ne(labels, PADDING, out=torch.empty_like(labels, dtype=torch.float32))
    return hardware.send(weights.detach(), labels.device).float().masked_fill(labels == PADDING, 0)
