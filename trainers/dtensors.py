"""Tensors whose rows are split over the ranks, as FSDP's parameters and optimizer state are.

torch's `DTensor` is slow to import, so a job without FSDP never does.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def is_dtensor(value: object) -> bool:
    return isinstance(value, Tensor) and hasattr(value, "device_mesh")


def local(tensor: Tensor) -> Tensor:
    """Return the part of a tensor that this rank holds, which of a plain one is all."""
    return getattr(tensor, "_local_tensor", tensor)


def whole(value: Any) -> Any:
    """Gather a DTensor, which all ranks must do together. Return anything else as it is."""
    if is_dtensor(value):
        value = value.detach()  # within an evaluation, this has already gathered a parameter
    return value.full_tensor() if is_dtensor(value) else value


def whole_norms(parts: Sequence[Tensor], of: Sequence[Tensor]) -> Tensor:
    """Return the norms of whole tensors, given this rank's parts, in at most one exchange.

    Args:
        parts: Plain tensors.
        of: For each part, a tensor that is split in the same way, or is not split.
    """
    norms = torch._foreach_norm(list(parts))
    if places := [place for place, tensor in enumerate(of) if is_dtensor(tensor)]:
        squares = torch.stack([norms[place] for place in places]).double().square()
        dist.all_reduce(squares)
        summed = dict(zip(places, squares.sqrt(), strict=True))
        norms = tuple(summed.get(place, norm).to(norm.dtype) for place, norm in enumerate(norms))
    return torch.stack(norms)


def has_split_rows(value: Any) -> bool:
    """Return whether this is a DTensor that is split along its first dimension."""
    return is_dtensor(value) and value.placements[0].is_shard(0)


def own_rows(rows: int, rank: int, ranks: int) -> range:
    """Return the rows that a rank holds of so many. As in `torch.chunk`, the last may hold none."""
    share = -(-rows // ranks)
    return range(min(rank * share, rows), min((rank + 1) * share, rows))


def from_own_rows(rows: Tensor, shape: torch.Size, mesh: Any) -> Tensor:
    """Return the DTensor of this shape, given this rank's rows of it. This takes no exchange."""
    from torch.distributed.tensor import DTensor, Shard

    stride = torch.empty(shape, device="meta").stride()
    return DTensor.from_local(rows, mesh, [Shard(0)], shape=shape, stride=stride)


def split(value: Tensor, mesh: Any) -> Tensor:
    """Return a DTensor with a copy of this rank's rows of a tensor that all ranks have."""
    own = own_rows(len(value), mesh.get_local_rank(), mesh.size())
    rows = value.detach()[own.start : own.stop]
    rows = rows.to(mesh.device_type, copy=True, memory_format=torch.contiguous_format)
    return from_own_rows(rows, value.shape, mesh)


def split_like(target: Any, value: Tensor) -> Tensor:
    """Return the values of a tensor of `target`'s shape, split over the ranks if that is."""
    if not is_dtensor(target):
        return whole(value)
    return value if is_dtensor(value) else split(value, target.device_mesh)
