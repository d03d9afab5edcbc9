"""The force lists: run chosen functions and modules in one dtype, whatever autocast prefers."""

from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from trainers.errors import InputError, nearest
from trainers.model_protocols import KeepsFp32, recomputes_activations
from trainers.offers import offers

_NAMESPACES = (torch, nn.functional, torch.Tensor, torch.linalg, torch.fft, torch.special)
# These update statistics in their other arguments, so a cast copy would lose the update.
_CAST_INPUT_ONLY = {"batch_norm", "instance_norm"}


class ForcedDtypes(TorchFunctionMode):
    def __init__(self, device: torch.device, half: torch.dtype) -> None:
        super().__init__()
        self._device, self._half = device, half
        self._functions: dict[str, torch.dtype] = {}
        self.modules: dict[nn.Module, torch.dtype] = {}
        self._inside: torch.dtype | None = None
        self._called: set[str] = set()

    def resolve(
        self, model: nn.Module, force_half: Sequence[str], force_fp32: Sequence[str]
    ) -> None:
        """Sort the entries into this model's modules and torch's functions."""
        modules = {name: module for name, module in model.named_modules() if name}
        lists = (("force_half", force_half, self._half), ("force_fp32", force_fp32, torch.float32))
        for key, entries, dtype in lists:
            for entry in entries:
                matches = [name for name in modules if fnmatchcase(name, entry)]
                chosen: dict[Any, torch.dtype] = self.modules
                targets: dict[Any, str] = {modules[name]: name for name in matches}
                if not matches:
                    chosen = self._functions
                    targets = {_function_name(f"amp.{key}", entry, list(modules)): entry}
                for target, name in targets.items():
                    if chosen.setdefault(target, dtype) != dtype:
                        raise InputError(
                            f"amp.force_half and amp.force_fp32 both cover {name!r}. "
                            "Keep it in one of them."
                        )
        for name in model.fp32_modules if offers(model, KeepsFp32) else ():
            self.modules.setdefault(modules[name], torch.float32)
        # The backward pass recomputes outside this mode, and would get other types.
        if recomputes_activations(model) and (force_half or self._functions):
            raise InputError(
                "model.checkpointing doesn't go with amp.force_half, or with functions in "
                "amp.force_fp32. Name modules in amp.force_fp32, or turn checkpointing off."
            )

    def install(self) -> None:
        for module, dtype in self.modules.items():
            module.forward = partial(self._run_module, module.forward, dtype)

    def never_called(self) -> list[str]:
        return sorted(self._functions.keys() - self._called)

    def _run_module(
        self, forward: Callable[..., Any], dtype: torch.dtype, /, *args: Any, **kwargs: Any
    ) -> Any:
        args, kwargs = _cast((args, kwargs), dtype)
        outer, self._inside = self._inside, dtype
        try:
            with torch.autocast(self._device.type, enabled=False):
                return forward(*args, **kwargs)
        finally:
            self._inside = outer

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        dtype = self._functions.get(name)
        if dtype is not None:
            self._called.add(name)
        elif any(isinstance(arg, nn.Parameter) for arg in (*args, *kwargs.values())):
            dtype = self._inside
        if dtype is None:
            return func(*args, **kwargs)
        if name in _CAST_INPUT_ONLY:
            args = (args[0].to(dtype), *args[1:])
        else:
            args, kwargs = _cast((args, kwargs), dtype)
        with torch.autocast(self._device.type, enabled=False):
            return func(*args, **kwargs)


def _cast(values: Any, dtype: torch.dtype) -> Any:
    return tree_map_only(
        torch.Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, values
    )


def _function_name(key: str, entry: str, module_names: list[str]) -> str:
    prefix, _, name = entry.rpartition(".")
    functions = {
        function
        for namespace in _NAMESPACES
        for function in dir(namespace)
        if function.islower() and not function.startswith("_")
    }
    if prefix.split(".")[0] in ("", "torch", "nn", "F") and name in functions:
        found = (getattr(namespace, name, None) for namespace in _NAMESPACES)
        if function := next(filter(callable, found), None):
            return function.__name__
    close = nearest(entry, [*module_names, *functions])
    hint = f"Did you mean {close}?" if close else f"Modules: {', '.join(module_names[:8])}."
    raise InputError(f"{key}: {entry!r} matches no module and no torch function. {hint}")
