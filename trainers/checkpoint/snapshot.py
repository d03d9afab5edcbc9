"""The copy of a checkpoint's tensors in host memory, which is written while training goes on."""

import mmap
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress

import torch
from torch import Tensor

_ALIGNMENT = 64


class Snapshot:
    """Copies tensors into buffers that every checkpoint uses again, as far as memory allows.

    Args:
        device: Where the run trains.
        spare_memory: Returns how many more bytes this process could take, even at its peak.
    """

    def __init__(self, device: torch.device, spare_memory: Callable[[], int]) -> None:
        self._on_gpu, self._spare_memory = device.type != "cpu", spare_memory
        self._buffers: dict[str, _Buffer] = {}
        self._earlier: dict[str, _Buffer] = {}
        self._room = 0

    def begin(self) -> None:
        """Start the copy for another checkpoint, which overwrites the last one."""
        self._earlier, self._buffers = self._buffers, {}
        held = sum(len(buffer.content) for buffer in self._earlier.values())
        # Only half, since the job's peak may yet rise, and so may that of other programs.
        self._room = (self._spare_memory() + held) // 2

    def copy(self, name: str, tensors: Sequence[Tensor]) -> list[Tensor] | None:
        """Return contiguous copies of all the tensors, or None if there is no room for them."""
        sizes = [x.nbytes + -x.nbytes % _ALIGNMENT for x in tensors]
        total = max(sum(sizes), _ALIGNMENT)
        if total > self._room:
            return None
        self._room -= total
        if name in self._earlier and len(self._earlier[name].content) < total:
            del self._earlier[name]  # before a larger one is made
        buffer = self._earlier.pop(name, None) or _Buffer(total, pinned=self._on_gpu)
        self._buffers[name] = buffer
        copies, start = [], 0
        for tensor, size in zip(tensors, sizes, strict=True):
            place = buffer.content[start : start + tensor.nbytes].view(tensor.dtype)
            copies.append(place.view(tensor.shape).copy_(tensor, non_blocking=True))
            start += size
        return copies

    def complete(self) -> None:
        """Wait until all copies have arrived, and free the buffers that were not used again."""
        if self._on_gpu:
            torch.cuda.current_stream().synchronize()
        self._earlier.clear()

    def release(self) -> None:
        """Let the system take the memory back if it runs short. The copies are then invalid."""
        if not self._on_gpu:
            for buffer in self._buffers.values():
                buffer.advise("MADV_FREE")


class _Buffer:
    """Host memory that forked loader workers don't inherit."""

    def __init__(self, size: int, pinned: bool) -> None:
        self._pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        self.advise("MADV_HUGEPAGE")  # or else page faults take longer than the copy
        self.advise("MADV_DONTFORK")
        self.content = torch.frombuffer(self._pages, dtype=torch.uint8)
        if pinned:
            # Not by `pin_memory`, whose allocator rounds up to a power of two, and never frees.
            cuda, address = torch.cuda.cudart(), self.content.data_ptr()
            torch.cuda.check_error(cuda.cudaHostRegister(address, size, 0))
            weakref.finalize(self, cuda.cudaHostUnregister, address).atexit = False

    def advise(self, advice: str) -> None:
        with suppress(AttributeError, OSError):  # not every system has it
            self._pages.madvise(getattr(mmap, advice))
