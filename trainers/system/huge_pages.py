"""Large tensors in huge pages, which forked loader workers don't inherit."""

import contextlib
import math
import mmap
import weakref
from collections.abc import Iterator

import torch
from torch import Tensor

_HUGE_PAGE_BYTES = 2 << 20

_mappings: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()


def allocate(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return an empty tensor. On Linux a large one gets huge pages, for faster random access."""
    size = math.prod(shape) * dtype.itemsize
    if device.type != "cpu" or size < 8 * _HUGE_PAGE_BYTES or not hasattr(mmap, "MADV_HUGEPAGE"):
        return torch.empty(shape, dtype=dtype, device=device)
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(OSError):  # The kernel may be built without them.
        pages.madvise(mmap.MADV_HUGEPAGE)
    _mappings.add(pages)
    return torch.frombuffer(pages, dtype=dtype).view(shape)


@contextlib.contextmanager
def withheld_from_forks() -> Iterator[None]:
    """Hide the tensors in huge pages from processes that are forked within this block.

    Otherwise a loader's workers keep the old copy of every page that training changes, until the
    tables take twice their memory.
    """
    mappings = list(_mappings)
    for pages in mappings:
        pages.madvise(mmap.MADV_DONTFORK)
    try:
        yield
    finally:
        for pages in mappings:
            pages.madvise(mmap.MADV_DOFORK)
