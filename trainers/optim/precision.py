"""The `amp` options: autocast, fp16's loss scale, level O2's fp32 copies, and the force lists."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from trainers.activation_checkpointing import is_checkpointed
from trainers.dtensors import is_dtensor, local, split_like
from trainers.errors import InputError, nearest
from trainers.globs import matches
from trainers.module_state import update_state
from trainers.protocols import KeepsFp32, offers, recomputes_activations

_DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
_NAMESPACES = (torch, nn.functional, torch.Tensor, torch.linalg, torch.fft, torch.special)
# These update statistics in their other arguments, so a cast copy would lose the update.
_CAST_INPUT_ONLY = {"batch_norm", "instance_norm"}


class Precision:
    """The dtypes that a model computes in. `name` is "fp32", "fp16" or "bf16"."""

    def __init__(
        self,
        name: str,
        device: torch.device,
        level: str = "O1",
        force_half: Sequence[str] = (),
        force_fp32: Sequence[str] = (),
        **scaling: Any,
    ) -> None:
        self.name, self.level, self.device, self.dtype = name, level, device, _DTYPES[name]
        self.loss_scale = LossScale(**scaling) if name == "fp16" else None
        self._lists = force_half, force_fp32
        # Under fp32 the lists are still checked, and need a second dtype to conflict in.
        self.forced = ForcedDtypes(device, self.dtype if self.mixed else torch.float16)
        self.masters = MasterWeights(nn.Module(), [], self.dtype)  # none, until `prepare`

    @property
    def mixed(self) -> bool:
        return self.name != "fp32"

    @property
    def scale(self) -> float:
        return self.loss_scale.value if self.loss_scale else 1.0

    def prepare(self, model: nn.Module) -> None:
        """Apply the force lists and the level to a model whose weights are fp32."""
        self.forced.resolve(model, *self._lists)
        if self.mixed:
            self.forced.install()
        halved = self._halved_parameters(model) if self.mixed and self.level == "O2" else []
        self.masters = MasterWeights(model, halved, self.dtype)

    def update_scale(self, finite: bool) -> None:
        if self.loss_scale:
            self.loss_scale.update(finite)

    def autocast(self) -> AbstractContextManager[None]:
        return self._autocast() if self.mixed else nullcontext()

    @contextmanager
    def _autocast(self) -> Iterator[None]:
        forced = self.forced if any(self._lists) else nullcontext()
        with torch.autocast(self.device.type, self.dtype), forced:
            yield

    def _halved_parameters(self, model: nn.Module) -> list[nn.Parameter]:
        kept = [m for m, dtype in self.forced.modules.items() if dtype == torch.float32]
        full = {parameter for module in kept for parameter in module.parameters()}
        # The class's name also finds other libraries' norms, such as RMSNorm and BatchNormAct2d.
        norms = (module for module in model.modules() if "Norm" in type(module).__name__)
        full |= {parameter for norm in norms for parameter in norm.parameters(recurse=False)}
        # A master copy of a frozen weight would cost memory, and undo what its owner does to it.
        full |= {parameter for parameter in model.parameters() if not parameter.requires_grad}
        return [p for p in model.parameters() if p not in full and p.dtype == torch.float32]


def fp32(device: torch.device) -> Precision:
    return Precision("fp32", device)


def fp16(device: torch.device, **settings: Any) -> Precision:
    return Precision("fp16", device, **settings)


def bf16(device: torch.device, **settings: Any) -> Precision:
    if device.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False):
        raise InputError("amp=bf16: this GPU has no bf16. Use amp=fp16.")
    return Precision("bf16", device, **settings)


def auto(device: torch.device, **settings: Any) -> Precision:
    """Return fp32 on a CPU. On a GPU, return bf16 if it has that, and otherwise fp16."""
    if device.type != "cuda":
        return Precision("fp32", device, **settings)
    native = torch.cuda.is_bf16_supported(including_emulation=False)
    return Precision("bf16" if native else "fp16", device, **settings)


@dataclass
class LossScale:
    """fp16's factor on the loss. It grows after many finite steps, and falls after overflows."""

    init_scale: float
    max_scale: float
    dynamic: bool
    growth_interval: int
    growth_factor: float
    backoff_interval: int
    backoff_factor: float

    def __post_init__(self) -> None:
        self.value = self.init_scale
        self._floor = min(1.0, self.init_scale)
        self._finite_steps = self._overflows = 0

    @property
    def can_fall(self) -> bool:
        return self.dynamic and self.value > self._floor

    def update(self, finite: bool) -> None:
        if not self.dynamic:
            return
        self._finite_steps = self._finite_steps + 1 if finite else 0
        self._overflows = 0 if finite else self._overflows + 1
        if self._finite_steps >= self.growth_interval:
            self.value, self._finite_steps = min(self.value * self.growth_factor, self.max_scale), 0
        elif self._overflows >= self.backoff_interval:
            self.value, self._overflows = max(self.value * self.backoff_factor, self._floor), 0

    def state_dict(self) -> dict[str, float]:
        return {"value": self.value, "finite": self._finite_steps, "overflows": self._overflows}

    def load_state_dict(self, state: dict[str, float]) -> None:
        # A fork may fix the scale, or lower its cap.
        if self.dynamic:
            self.value = min(state["value"], self.max_scale)
            self._finite_steps, self._overflows = int(state["finite"]), int(state["overflows"])


class MasterWeights:
    """Level O2: the model computes with half weights, and the optimizer updates fp32 copies.

    At other levels no `parameters` are given, and the methods change nothing.
    """

    def __init__(
        self, model: nn.Module, parameters: Iterable[nn.Parameter], half: torch.dtype
    ) -> None:
        self._model = model
        self._masters: dict[torch.Tensor, nn.Parameter] = {}
        for parameter in parameters:
            self._masters[parameter] = nn.Parameter(parameter.detach().clone())
            parameter.data = parameter.data.to(half)
        self._places = [
            (module, name, parameter)
            for module in model.modules()
            for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False)
            if parameter in self._masters
        ]

    def follow_model(self) -> None:
        """Move and shard each copy as its parameter has been since the copy was made."""
        current: dict[torch.Tensor, nn.Parameter] = {
            old: getattr(module, name) for module, name, old in self._places
        }
        before, self._masters = self._masters, {}
        for old in list(before):
            new, master = current[old], before.pop(old)
            self._masters[new] = nn.Parameter(split_like(new, master).detach().to(new.device))
        self._places = [(module, name, getattr(module, name)) for module, name, _ in self._places]

    def of(self, parameter: torch.Tensor) -> torch.Tensor:
        """Return the tensor that the optimizer updates for this parameter."""
        return self._masters.get(parameter, parameter)

    def take_gradients(self) -> None:
        for parameter, master in self._masters.items():
            master.grad = None if parameter.grad is None else parameter.grad.float()
            parameter.grad = None

    def take_changed_weights(self) -> None:
        """Keep a callback's changes to the model's weights, which an update would overwrite."""
        for half, master in self._masters.items():
            master.copy_(torch.where(half == master.to(half.dtype), master, half))

    def copy_to_model(self) -> None:
        if self._masters:
            with torch.no_grad():
                halves, masters = map(local, self._masters), map(local, self._masters.values())
                torch._foreach_copy_(list(halves), list(masters))

    @contextmanager
    def in_model(self) -> Iterator[None]:
        """Within this, the model's `state_dict` and `load_state_dict` work on the fp32 copies."""
        # Not by changing a parameter's dtype, which would detach DDP's hook from it.
        for module, name, parameter in self._places:
            module._parameters[name] = self._masters[parameter]
        try:
            yield
        finally:
            for module, name, parameter in self._places:
                module._parameters[name] = parameter
            if any(map(is_dtensor, self._masters)):
                update_state(self._model, {})  # FSDP shards whatever was in place at the last load
            self.copy_to_model()


class ForcedDtypes(TorchFunctionMode):
    """Runs the functions and modules of the force lists in one dtype, whatever autocast does."""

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
                # A module inside a named one may be in the other list.
                named = [name for name in modules if matches(entry, name, "model", parents=False)]
                chosen: dict[Any, torch.dtype] = self.modules
                targets: dict[Any, str] = {modules[name]: name for name in named}
                if not named:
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
        recomputes = recomputes_activations(model) or any(map(is_checkpointed, model.modules()))
        if recomputes and (force_half or self._functions):
            raise InputError(
                "trainer.activation_checkpointing and model.checkpointing don't go with "
                "amp.force_half, or with functions in amp.force_fp32. Name modules in "
                "amp.force_fp32, or turn checkpointing off."
            )

    def install(self) -> None:
        """Wrap the `forward` of each listed module, so that it runs in its dtype."""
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
    """Return the name of the torch function that an entry of a force list means, or refuse it."""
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
