"""Activation checkpointing: a block keeps only its inputs, and runs again in the backward pass.

torch's `checkpoint` restores its own random state for the second run. A block may also read and
change its buffers, its attributes and its arguments, as a batch norm or a key-value cache does.
So the second run gets these as the first one found them, and its changes to them are dropped.
"""

import copy
import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten
from torch.utils.checkpoint import checkpoint

from trainers.blocks import repeated_blocks
from trainers.errors import InputError
from trainers.module_state import has_lazy_tensors


def checkpoint_activations(blocks: Iterable[nn.Module]) -> None:
    """Have each block run again in the backward pass. Its state dict stays as it is."""
    for block in blocks:
        if not is_checkpointed(block):
            block.forward = _Checkpointed(block)


def checkpoint_repeated_blocks(model: nn.Module) -> None:
    """Apply `model.checkpointing`."""
    blocks = repeated_blocks(model)
    if not blocks:
        raise InputError(
            f"model.checkpointing: {type(model).__name__} has no repeated blocks. Name the modules "
            "in trainer.activation_checkpointing instead."
        )
    checkpoint_activations(blocks)


def is_checkpointed(module: nn.Module) -> bool:
    return isinstance(vars(module).get("forward"), _Checkpointed)


def compile_checkpointed_blocks(model: nn.Module) -> None:
    """Compile each such block by itself, since the compiler doesn't enter a checkpoint of ours."""
    for module in filter(is_checkpointed, model.modules()):
        wrapper = vars(module)["forward"]
        wrapper.__wrapped__ = torch.compile(wrapper.__wrapped__)


class _Checkpointed:
    """Takes the place of a block's `forward`."""

    def __init__(self, block: nn.Module) -> None:
        self._block = block
        self.__wrapped__: Callable[..., Any] = block.forward  # for `inspect.signature`

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return self.__wrapped__(*args, **kwargs)
        # Not as a decorator, which would import the compiler in every job.
        return torch.compiler.disable(self._checkpoint)(args, kwargs)

    def _checkpoint(self, args: Any, kwargs: Any) -> Any:
        parts = list(self._block.modules())
        if any(map(has_lazy_tensors, parts)):
            return self.__wrapped__(*args, **kwargs)
        before = _State(parts).with_own_buffers()
        # `checkpoint` watches, and takes the devices from, only the tensors among its arguments.
        leaves, structure = tree_flatten((args, kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        others = _copy_without_tensors([_TENSOR if isinstance(x, Tensor) else x for x in leaves])
        first = [(args, kwargs)]

        def run(*inputs: Tensor) -> Any:
            if first:
                args, kwargs = first.pop()
                return self.__wrapped__(*args, **kwargs)
            remaining = iter(inputs)
            again = [next(remaining) if x is _TENSOR else x for x in _copy_without_tensors(others)]
            args, kwargs = tree_unflatten(again, structure)
            with before.with_own_buffers().applied():
                return self.__wrapped__(*args, **kwargs)

        return checkpoint(run, *tensors, use_reentrant=False)


_TENSOR = object()  # marks a tensor's place among the arguments


class _State:
    """Some modules' attributes and buffers, and the random states of Python and NumPy."""

    def __init__(self, parts: list[nn.Module]) -> None:
        self._parts = parts
        self._attributes = [dict(vars(part)) for part in parts]
        self._buffers = [dict(part._buffers.items()) for part in parts]
        self._random = random.getstate(), np.random.get_state()

    def with_own_buffers(self) -> "_State":
        """Return a copy that no change of a buffer in place will reach."""
        state = copy.copy(self)
        state._buffers = [
            {name: x if x is None else x.clone() for name, x in buffers.items()}
            for buffers in self._buffers
        ]
        return state

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Give the modules this state for the length of the block."""
        now = _State(self._parts)
        self._apply()
        try:
            yield
        finally:
            now._apply()

    def _apply(self) -> None:
        for part, attributes, buffers in zip(
            self._parts, self._attributes, self._buffers, strict=True
        ):
            vars(part).update(attributes)
            for name, buffer in buffers.items():
                part._buffers[name] = buffer
        random.setstate(self._random[0])
        np.random.set_state(self._random[1])


def _copy_without_tensors(value: Any, copies: dict[int, Any] | None = None) -> Any:
    """Return a deep copy of lists, dicts and plain objects, which shares tensors and modules."""
    copies = {} if copies is None else copies
    if id(value) in copies:
        return copies[id(value)]
    if type(value) in (list, tuple):
        return type(value)(_copy_without_tensors(item, copies) for item in value)
    if type(value) is dict:
        return {key: _copy_without_tensors(item, copies) for key, item in value.items()}
    if isinstance(value, Tensor) or callable(value) or not getattr(value, "__dict__", None):
        return value
    try:
        copied = copies[id(value)] = copy.copy(value)
    except TypeError:  # such as an open file
        return value
    if copied is not value:
        vars(copied).update(_copy_without_tensors(vars(value), copies))
    return copied
