"""A module's state, read through its `state_dict` and written through its `load_state_dict`.

The per-class tables of a head are left out. They may be sharded and very large, and have files of
their own.
"""

import copy
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch._utils import _flatten_dense_tensors
from torch.nn.parameter import is_lazy

from trainers.checkpoint.fit import Fit, load_state
from trainers.partial_fc.base import Head

State = dict[str, Any]
EXTRA_STATE = "_extra_state"  # where a state dict holds what `get_extra_state` returned


def heads_in(module: nn.Module) -> dict[str, Head]:
    return {name: part for name, part in module.named_modules() if isinstance(part, Head)}


def state_of(module: nn.Module) -> State:
    """Return the state dict. Its parameters and buffers are the module's own, and no copies."""
    state = module.state_dict(keep_vars=True)
    for name in _row_names(module):
        state.pop(name, None)
    return state


def load_own_state(
    module: nn.Module, state: Mapping[str, Any], optional: Sequence[str] = ()
) -> Fit:
    """Load state that the same model has saved, and report how it fitted.

    Args:
        module: What to load into.
        state: The whole state dict.
        optional: The prefixes of names that may be absent from the state or from the module.
    """
    own, versioned = state_of(module), OrderedDict(state)
    # Without the versions of its layout, a module would take the state for an old one.
    versioned._metadata = getattr(own, "_metadata", None)  # type: ignore[attr-defined]
    fit = load_state(module, versioned, resize_buffers=True)
    # A state-dict hook may add or drop entries, and have no load hook to make up for that.
    fit.unexpected = [x for x in fit.unexpected if x not in own and not x.startswith((*optional,))]
    lacking = [name for name in own if name not in state] if fit.missing else []
    fit.missing = [name for name in lacking if not name.startswith((*optional,))]
    return fit


def update_state(module: nn.Module, entries: Mapping[str, Any]) -> None:
    """Replace some entries. Load hooks get the whole state dict, as they expect."""
    load_own_state(module, {**state_of(module), **entries})


@contextmanager
def state_replaced(module: nn.Module, entries: Mapping[str, Any]) -> Iterator[None]:
    """Within this, the module has these entries in place of its own."""
    before = copy_of({name: x for name, x in state_of(module).items() if name in entries})
    update_state(module, entries)
    try:
        yield
    finally:
        update_state(module, before)


def copy_of(state: Mapping[str, Any]) -> State:
    return {
        name: value.detach().clone() if isinstance(value, Tensor) else copy.deepcopy(value)
        for name, value in state.items()
    }


def is_dense(value: object) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided and not is_lazy(value)


class FlatCopy:
    """A copy of many tensors that takes one kernel, and one message, for each dtype.

    Attributes:
        flat: The values of each dtype and device, joined into one contiguous tensor.
    """

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._shapes = [tensor.shape for tensor in tensors]
        groups: dict[object, list[int]] = {}
        for place, tensor in enumerate(tensors):
            groups.setdefault((tensor.dtype, tensor.device), []).append(place)
        self._groups = list(groups.values())
        self.flat: list[Tensor] = []
        for places in self._groups:
            flat = _flatten_dense_tensors([tensors[place] for place in places]).detach()
            self.flat.append(flat if len(places) > 1 else flat.clone())  # one alone is only viewed

    def tensors(self) -> list[Tensor]:
        """Return views of `flat`, in the order and the shapes of the originals."""
        views: dict[int, Tensor] = {}
        for flat, places in zip(self.flat, self._groups, strict=True):
            parts = flat.split([self._shapes[place].numel() for place in places])
            views |= {i: part.view(self._shapes[i]) for i, part in zip(places, parts, strict=True)}
        return [views[place] for place in range(len(views))]

    @torch.no_grad()
    def copy_to(self, tensors: Sequence[Tensor]) -> None:
        views = self.tensors()
        for places in self._groups:
            torch._foreach_copy_([tensors[i] for i in places], [views[i] for i in places])


class Backup:
    """Undoes what forward passes do to buffers and extra state, which may then be infinite."""

    def __init__(self, module: nn.Module) -> None:
        # `save` runs in every step, so it asks only the parts that have such state.
        self._owners = [(owner, _row_names(owner)) for owner in _owners_of_state(module)]
        self._unfilled = [
            (part, name)
            for part in module.modules()
            for name, buffer in part._buffers.items()
            if buffer is None
        ]

    def save(self) -> None:
        self._empty = [(part, name) for part, name in self._unfilled if getattr(part, name) is None]
        self._states: list[State] = []
        self._places: list[tuple[State, str]] = []
        tensors = []
        for owner, rows in self._owners:
            state: State = {}
            self._states.append(state)
            for name, value in owner.state_dict(keep_vars=True).items():
                if type(value) is nn.Parameter or name in rows:  # quicker than isinstance
                    continue
                if type(value) is Tensor and value.layout is torch.strided:
                    self._places.append((state, name))
                    tensors.append(value)
                elif not (isinstance(value, nn.Parameter) or is_lazy(value)):
                    state |= copy_of({name: value})
        self._tensors = FlatCopy(tensors)

    def restore(self) -> None:
        for (state, name), tensor in zip(self._places, self._tensors.tensors(), strict=True):
            state[name] = tensor
        for (owner, _), state in zip(self._owners, self._states, strict=True):
            update_state(owner, state)
        for part, name in self._empty:  # a state dict has no way to say this
            setattr(part, name, None)


def _owners_of_state(module: nn.Module) -> list[nn.Module]:
    """Return the outermost parts that have saved buffers or extra state of their own."""
    unsaved = module._non_persistent_buffers_set
    has_buffers = any(name not in unsaved for name, _ in module._buffers.items())
    if has_buffers or type(module).get_extra_state is not nn.Module.get_extra_state:
        return [module]
    return [owner for part in module.children() for owner in _owners_of_state(part)]


def _row_names(module: nn.Module) -> set[str]:
    parts = module.named_modules(remove_duplicate=False)
    return {
        f"{name}.{table}".lstrip(".")
        for name, part in parts
        if isinstance(part, Head)
        for table in part.rows()
    }
