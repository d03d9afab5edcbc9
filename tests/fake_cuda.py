"""A stand-in for a GPU: the meta device, held to CUDA's rules, with a count of what a step costs.

    with FakeCuda(ranks=8) as gpu:
        head = PartialFC(2_000_000, 512, 0.1, device=gpu.device)
        gpu.reset()
        with torch.autocast(gpu.device.type, torch.bfloat16):
            ...
        assert not gpu.waits

Meta tensors have shapes and types but no values, so this proves nothing about results.
"""

from contextlib import ExitStack, nullcontext
from types import SimpleNamespace
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch._prims_common import suggest_memory_format
from torch.overrides import TorchFunctionMode
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

DEVICE = torch.device("meta")
_FUSING = ["cpu", "meta"]

# Not tagged as views, though they too launch no kernel.
_NO_KERNEL = {
    *("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"),
    *("_unsafe_view", "resize_", "set_", "record_stream", "is_pinned"),
}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
# Besides the pointwise operations, these take a CPU tensor of no dimensions as a number.
_TAKE_NUMBERS = {"fill_", "masked_fill", "masked_fill_", "index_fill", "index_fill_", *_INDEXING}
# Meta lets their operands differ in type, and cuBLAS and cuDNN don't.
_PRODUCTS = {"mm", "bmm", "addmm", "addmm_", "baddbmm", "baddbmm_", "mv", "dot", "convolution"}

# Of CUDA's autocast lists (aten/src/ATen/autocast_mode.h), the functions that models call.
_AUTOCAST_HALF = {
    *("conv1d", "conv2d", "conv3d", "linear", "prelu", "scaled_dot_product_attention"),
    *("mm", "bmm", "mv", "addmm", "baddbmm", "matmul", "__matmul__", "einsum", "linalg_vecdot"),
}
_AUTOCAST_FP32 = {
    *("exp", "log", "log1p", "pow", "__pow__", "rsqrt", "reciprocal", "acos", "softplus"),
    *("softmax", "log_softmax", "logsumexp", "sum", "prod", "cumsum", "norm", "normalize"),
    *("layer_norm", "group_norm", "cross_entropy", "nll_loss", "mse_loss", "ctc_loss"),
}


class FakeCuda(TorchDispatchMode):
    """Within this, an operation that mixes devices raises as it would on CUDA.

    Args:
        ranks: With more than 1, this process is rank 0 of a default process group of that size,
            whose collectives move nothing.

    Attributes:
        operations: The name of each operation on the device, but for views and allocations.
        collectives: The name of each collective on the device.
        reads: The name of each operation that brought a value to the host. It is given ones.
        waits: The reads, and the copies to the device that block until its queue is empty.
    """

    device = DEVICE

    def __init__(self, ranks=1):
        super().__init__()
        self.ranks = ranks
        self.reset()

    def reset(self):
        self.operations, self.collectives, self.reads, self.waits = [], [], [], []

    def __enter__(self):
        with ExitStack() as stack:
            if self.ranks > 1:
                dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=self.ranks)
                stack.callback(dist.destroy_process_group)
            for replacement in _patches(stack.enter_context(_Functions(self))):
                stack.enter_context(replacement)
            self._stack = stack.pop_all()
        return super().__enter__()

    def __exit__(self, *error):
        super().__exit__(*error)
        self._stack.close()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        if kwargs.get("pin_memory"):
            kwargs["pin_memory"] = False
        if not (kwargs.get("device") == DEVICE or any(x.is_meta for x in tensors)):
            return func(*args, **kwargs)
        if func.namespace == "c10d":
            return self._collective(func, args, kwargs, tensors)
        if name in ("_to_copy", "copy_"):
            return self._copy(func, args, kwargs)
        if name.startswith("_fused_") and any(x.is_sparse for x in tensors):
            raise RuntimeError(f"{name} does not support sparse gradients.")
        _check_operands(func, args, kwargs, tensors)
        if not (func.is_view or torch.Tag.inplace_view in func.tags or name in _NO_KERNEL):
            self.operations.append(name)
        if _needs_values(func, args, kwargs):
            self._read(name)
            return _from_ones(func, args, kwargs)
        if name in _INDEXING and any(x is not None and x.is_cpu for x in args[1]):
            self.waits.append(f"{name} by a CPU tensor")
        if name.startswith("_fused_") and name.endswith("_"):
            return None  # the optimizers' kernels work in place, and not all exist for meta
        return func(*args, **kwargs)

    def _read(self, name):
        self.reads.append(name)
        self.waits.append(name)

    def _copy(self, func, args, kwargs):
        in_place = func is torch.ops.aten.copy_.default
        source = args[1] if in_place else args[0]
        target = args[0].device if in_place else kwargs.get("device") or source.device
        self.operations.append(func.overloadpacket.__name__)
        if target != DEVICE:
            self._read("copy to the host")
            return func(*tree_map_only(torch.Tensor, _ones, args), **kwargs)
        blocking = not (kwargs.get("non_blocking") or any(args[2:]))
        if blocking and isinstance(source, torch.Tensor) and source.is_cpu:
            self.waits.append("blocking copy to the device")
        return func(*args, **kwargs)

    def _collective(self, func, args, kwargs, tensors):
        name = func.overloadpacket.__name__
        if not all(x.is_meta for x in tensors):
            raise RuntimeError(f"{name}: Expected all tensors to be on the same device.")
        # As in ProcessGroupNCCL.cpp's check_gpu_single_tensor.
        if any(x.is_sparse for x in tensors):
            raise ValueError(f"{name}: Tensors must be CUDA and dense.")
        if not all(x.is_contiguous(memory_format=suggest_memory_format(x)) for x in tensors):
            raise ValueError(f"{name}: Tensors must be contiguous.")
        self.collectives.append(name)
        # The fake process group knows no meta device, and its handle is all that is needed.
        return func(*tree_map_only(torch.Tensor, _ones, args), **kwargs)


class _Functions(TorchFunctionMode):
    """What happens above the dispatcher: CUDA's autocast, and tensors made from Python values."""

    def __init__(self, gpu):
        super().__init__()
        self._gpu = gpu

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if torch.is_autocast_enabled("cuda") and "out" not in kwargs:
            if name in _AUTOCAST_HALF:
                args, kwargs = _cast((args, kwargs), torch.get_autocast_dtype("cuda"))
            elif name in _AUTOCAST_FP32:
                args, kwargs = _cast((args, kwargs), torch.float32)
        result = func(*args, **kwargs)
        if name in ("tensor", "as_tensor", "new_tensor") and result.is_meta:
            data = args[name == "new_tensor"]
            if not isinstance(data, torch.Tensor):
                self._gpu.waits.append("blocking copy to the device")
        if name == "__setitem__" and args[0].is_meta and isinstance(args[2], int | float):
            # Under CUDA the number starts as a CPU tensor, which only a mask can use as it is.
            indices = [x for x in tree_leaves(args[1]) if isinstance(x, torch.Tensor)]
            if any(index.dtype != torch.bool for index in indices):
                self._gpu.waits.append("blocking copy of a number to the device")
        return result


def _check_operands(func, args, kwargs, tensors):
    name = func.overloadpacket.__name__
    allowed = []
    if name in _INDEXING and args[0].is_meta:
        allowed += args[1]
    pointwise = torch.Tag.pointwise in func.tags or name.startswith("_foreach_")
    if pointwise or name in _TAKE_NUMBERS:
        written = tree_leaves([args[0] if name.endswith("_") else None, kwargs.get("out")])
        allowed += [x for x in tensors if x.ndim == 0 and not any(x is y for y in written)]
    if name.endswith("_like") or name.startswith("new_"):
        allowed += tensors
    for tensor in tensors:
        if not tensor.is_meta and not any(tensor is x for x in allowed):
            raise RuntimeError(
                f"{func}: Expected all tensors to be on the same device, but one of shape "
                f"{tuple(tensor.shape)} is on {tensor.device}."
            )
    dtypes = {x.dtype for x in tensors}
    if name in _PRODUCTS and len(dtypes) > 1 and not func._overloadname.startswith("dtype"):
        raise RuntimeError(f"{func}: Expected operands of the same dtype, but got {dtypes}.")


def _needs_values(func, args, kwargs):
    """Whether the result is a Python value, or has a shape that depends on values."""
    name = func.overloadpacket.__name__
    if name in _INDEXING:
        masks = [x for x in args[1] if x is not None and x.is_meta and x.dtype == torch.bool]
        # One number put under one mask becomes a masked_fill.
        return bool(masks) and (name == "index" or len(args[1]) > 1 or args[2].ndim > 0)
    if name == "repeat_interleave":
        return kwargs.get("output_size") is None
    return bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*func.tags})


def _from_ones(func, args, kwargs):
    if func.overloadpacket.__name__.endswith("_"):
        return args[0]
    args, kwargs = tree_map_only(torch.Tensor, _ones, (args, kwargs))
    return tree_map_only(torch.Tensor, lambda x: x.to(DEVICE), func(*args, **kwargs))


def _ones(tensor):
    return torch.ones(tensor.shape, dtype=tensor.dtype) if tensor.is_meta else tensor


def _cast(values, dtype):
    def cast(x):
        eligible = x.is_meta and x.is_floating_point() and x.dtype != torch.float64
        return x.to(dtype) if eligible else x

    return tree_map_only(torch.Tensor, cast, values)


def _pinned(tensor):
    """As in ATen's `_pin_memory`, which copies into a tensor of the same strides."""
    if any(size > 1 and not tensor.stride(axis) for axis, size in enumerate(tensor.shape)):
        raise RuntimeError(
            "pin_memory: more than one element of the written-to tensor refers to a single "
            "memory location."
        )
    return tensor


def _stream(device=None):
    return SimpleNamespace(record_event=object, wait_event=lambda event: None)


def _patches(functions):
    """Autocast for "meta" is CUDA's. Streams do nothing, and pinning only checks its tensor."""

    def as_cuda(function):
        return lambda kind="cuda": function("cuda" if kind == "meta" else kind)

    def start_autocast(self, device_type, *args, **kwargs):
        with (
            patch("torch.cuda.amp.common.amp_definitely_not_available", lambda: False),
            patch("torch.cuda.is_bf16_supported", lambda: True),
        ):
            start(self, "cuda" if device_type == "meta" else device_type, *args, **kwargs)

    def run_backward(*args, **kwargs):
        with functions:  # for recomputed activations
            return backward(*args, **kwargs)

    start, backward = torch.autocast.__init__, torch.autograd._engine_run_backward
    return [
        patch.object(torch.autograd, "_engine_run_backward", run_backward),
        patch.object(torch.amp, "is_autocast_available", as_cuda(torch.amp.is_autocast_available)),
        patch.object(torch.autocast, "__init__", start_autocast),
        patch.object(torch, "is_autocast_enabled", as_cuda(torch.is_autocast_enabled)),
        patch.object(torch, "get_autocast_dtype", as_cuda(torch.get_autocast_dtype)),
        patch.object(torch.Tensor, "pin_memory", _pinned),
        patch.object(torch.Tensor, "record_stream", lambda tensor, stream: None),
        patch.multiple(torch.cuda, current_stream=_stream, stream=nullcontext),
        patch("trainers.data.prefetch._side_stream", _stream),
        patch("torch.optim.optimizer._get_fused_kernels_supported_devices", lambda: _FUSING),
    ]
