"""The one check that saved state fits a module: load it through `load_state_dict`, and report.

Names and shapes can't be compared beforehand, since a module's load hooks may rename, convert or
resize its state.
"""

from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from trainers.errors import InputError

Shape = tuple[int, ...]


@dataclass
class Fit:
    """How saved state fitted a module. All names are those after the module's load hooks.

    Attributes:
        loaded: The saved tensors that were copied into the module.
        missing: The module's state that was not saved.
        misshapen: For each tensor that was saved in another shape, that shape and the module's.
        unexpected: The saved state that the module has no use for.
    """

    loaded: dict[str, torch.Tensor] = field(default_factory=dict)
    missing: list[str] = field(default_factory=list)
    misshapen: dict[str, tuple[Shape, Shape]] = field(default_factory=dict)
    unexpected: list[str] = field(default_factory=list)

    @property
    def problem(self) -> str | None:
        """A clause about the saved state, such as "it lacks fc.bias", or None if all of it fits."""
        if self.missing:
            return f"it lacks {some(self.missing)}"
        for name, (saved, own) in self.misshapen.items():
            return f"its {name} has the shape {saved}, and the model's has {own}"
        if self.unexpected:
            return f"it also holds {some(self.unexpected)}"
        return None


def load_state(
    module: nn.Module,
    state: Mapping[str, Any],
    skip: Callable[[str], bool] = lambda name: False,
    resize_buffers: bool = False,
) -> Fit:
    """Load all of a state dict that fits the module. The caller decides if that is enough.

    Args:
        module: What to load into.
        state: A state dict, with or without `_metadata`.
        skip: Whether a name is neither loaded nor reported.
        resize_buffers: Give each buffer its saved shape. This is right only if the same model
            saved the state, so that a buffer can differ only by having grown in training. A buffer
            that is None always takes the saved tensor.

    Raises:
        InputError: If the module's own code refuses the state.
    """
    fit = Fit()
    device = next(module.parameters(), torch.empty(0)).device

    def take_what_fits(part: nn.Module, local: dict[str, Any], prefix: str, *_: Any) -> None:
        unsaved = part._non_persistent_buffers_set
        buffers = {key: x for key, x in part._buffers.items() if key not in unsaved}
        for key, own in (*part._parameters.items(), *buffers.items()):
            saved = local.get(name := prefix + key)
            if not isinstance(saved, torch.Tensor) or is_lazy(saved):
                continue
            if skip(name):
                del local[name]
            elif own is None:
                if key in buffers:
                    setattr(part, key, torch.empty_like(saved, device=device))
                    fit.loaded[name] = saved
            # Early releases of torch saved a scalar with the shape (1,), and torch still takes it.
            elif saved.shape == own.shape or (saved.shape, own.shape) == ((1,), ()):
                fit.loaded[name] = saved
            elif resize_buffers and key in buffers:
                setattr(part, key, own.new_empty(saved.shape))
                fit.loaded[name] = saved
            else:
                fit.misshapen[name] = tuple(saved.shape), tuple(own.shape)
                del local[name]

    with ExitStack() as hooks:
        for part in module.modules():
            # Added last, so it sees what the module's own hooks have made of the state. It is
            # called through the class, since a scripted module hides the method.
            add_hook = nn.Module._register_load_state_dict_pre_hook
            hooks.enter_context(add_hook(part, take_what_fits, with_module=True))
        try:
            result = module.load_state_dict(state, strict=False)
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, KeyError, ValueError) as error:
            cause = " ".join(str(error).split())
            raise InputError(
                f"{type(module).__name__}.load_state_dict refused the weights, with "
                f"{type(error).__name__}: {cause}"
            ) from error

    # A model that overrides load_state_dict often returns nothing.
    missing, unexpected = result or (module.state_dict().keys() - {*state, *fit.loaded}, [])
    absent = [name for name in missing if not skip(name) and name not in fit.misshapen]
    fit.missing = _without_tied(module, absent, fit.loaded)
    fit.unexpected = [name for name in unexpected if not skip(name)]
    return fit


def _without_tied(module: nn.Module, absent: list[str], loaded: Iterable[str]) -> list[str]:
    """Drop the names whose memory was filled under another name, as files hold ties only once."""
    if not absent:
        return []
    memory = {
        name: (x.data_ptr(), x.data_ptr() + x.nbytes)
        for name, x in module.state_dict().items()
        if isinstance(x, torch.Tensor) and not is_lazy(x) and x.layout == torch.strided
    }
    filled = [memory[name] for name in loaded if name in memory]

    def is_filled(start: int, end: int) -> bool:
        return any(first <= start < end <= last for first, last in filled)

    return [name for name in absent if name not in memory or not is_filled(*memory[name])]


def some(names: Iterable[str]) -> str:
    """Return the first few names, for a message."""
    names = list(names)
    more = f" and {len(names) - 4} more" if len(names) > 4 else ""
    return ", ".join(names[:4]) + more if names else "no tensors"
