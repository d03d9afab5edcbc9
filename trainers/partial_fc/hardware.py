"""What the head does differently on a CPU and on a GPU: transfers, buffers and matrix products."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from trainers.partial_fc.memory import LARGE_PRODUCT
from trainers.system.huge_pages import allocate


def on_host(tensor: Tensor) -> bool:
    """Return whether Python can read the tensor's values without waiting for a device."""
    return tensor.is_cpu


def resolve_device(device: torch.device | str | None) -> torch.device:
    """Return the device with its index, or torch's default device for None."""
    return torch.empty(0, device=device).device


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a tensor to the device, without waiting for the work that is queued there."""
    if not tensor.is_cpu:
        return tensor.to(device)
    if device.type == "cuda":
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)


def draw(make: Callable[..., Tensor], seed: int, device: torch.device) -> Tensor:
    """Return random numbers on the device. `make` takes `device` and `generator`.

    They are drawn on the host, so that a seed gives the same numbers on any device. A CUDA graph
    would replay those for ever, so while one is captured they come from the GPU's generator.
    """
    if _capturing(device):
        return make(device=device)
    return send(make(device="cpu", generator=torch.Generator().manual_seed(seed)), device)


def _capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


class Scratch:
    """Buffers that outlive a step, since fresh memory costs a CPU a page fault every 4 KB."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._buffers: dict[tuple[str, torch.dtype], Tensor] = {}

    def take(self, name: str, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """Return an uninitialised tensor. Those of one name and dtype share their memory."""
        key, count = (name, dtype), math.prod(shape)
        if key not in self._buffers or self._buffers[key].numel() < count:
            self._buffers.pop(key, None)  # Free it before allocating the next.
            # A buffer first used in validation must stay writable in training.
            with torch.inference_mode(False):
                self._buffers[key] = allocate(shape, dtype, self._device)
        buffer = self._buffers[key]
        return buffer if buffer.shape == shape else buffer.view(-1)[:count].view(shape)


def product_dtype(device: torch.device) -> torch.dtype:
    """Return the dtype for the operands of the head's matrix products, which follows autocast."""
    kind = "cpu" if device.type == "cpu" else "cuda"
    if not torch.is_autocast_enabled(kind):
        return torch.float32
    dtype = torch.get_autocast_dtype(kind)
    if kind == "cuda" or (dtype == torch.bfloat16 and cpu_has_bf16_units()):
        return dtype
    # Without units for them, a CPU's half-precision products are many times slower than fp32 ones.
    return torch.float32


def cpu_has_bf16_units() -> bool:
    """Return whether torch multiplies bf16 matrices with AVX512-BF16 or AMX on this CPU."""
    has_units = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    # oneDNN does those products. It may be switched off, or held to older instructions.
    return has_units and _has_onednn() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def multiply(left: Tensor, right: Tensor, out: Tensor, add: bool = False) -> Tensor:
    """Write a matrix product to the fp32 tensor `out`, or add it to that. Return `out`."""
    if uses_onednn(left, right):
        product = multiply_in_onednn(left, right)
    elif left.is_cpu and left.dtype == torch.bfloat16:
        # On a CPU, torch has no bf16 product with an fp32 result. It rounds the finished sums.
        product = left @ right
    elif left.is_cpu or left.dtype == torch.float32:
        return out.addmm_(left.float(), right.float(), beta=1 if add else 0)
    elif add:
        # Not addmm, which in some releases of torch refuses an fp32 sum beside half operands.
        product = torch.mm(left, right, out_dtype=torch.float32)
    else:
        return torch.mm(left, right, out_dtype=torch.float32, out=out)
    return out.add_(product) if add else out.copy_(product)


def uses_onednn(left: Tensor, right: Tensor) -> bool:
    """Return whether `multiply` gives this fp32 product to oneDNN, where `torch.mm` takes MKL.

    Both libraries come with torch for x86. On AMD's CPUs, MKL runs at under half oneDNN's speed.
    """
    return (
        left.is_cpu
        and left.dtype == torch.float32
        and left.numel() * right.shape[1] >= LARGE_PRODUCT
        and torch.backends.mkl.is_available()
        and _has_onednn()
    )


def multiply_in_onednn(left: Tensor, right: Tensor) -> Tensor:
    """Return `left @ right`, from the operator that `torch.compile` uses for a linear layer."""
    return torch.ops.mkldnn._linear_pointwise(left, right.T, None, "none", [], "")


def _has_onednn() -> bool:
    return torch.backends.mkldnn.is_available() and bool(torch.backends.mkldnn.enabled)
