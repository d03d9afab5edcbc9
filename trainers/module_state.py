"""A module's state, read through its `state_dict` and written through its `load_state_dict`.

Tables of sharded state, such as a head's centers, are left out. They may be very large, and a
checkpoint has files of their own for them.
"""

import copy
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch._utils import _flatten_dense_tensors
from torch.nn.parameter import is_lazy

from trainers.dtensors import is_dtensor, local, split_like
from trainers.errors import InputError
from trainers.protocols import HasShardedState, offers

State = dict[str, Any]
Shape = tuple[int, ...]
EXTRA_STATE = "_extra_state"  # where a state dict holds what `get_extra_state` returned


def state_of(module: nn.Module) -> State:
    """Return the state dict without sharded tables. Its tensors are the module's, not copies."""
    state = module.state_dict(keep_vars=True)
    for name in _row_names(module):
        state.pop(name, None)
    return state


@dataclass
class FitReport:
    """How saved state fitted a module. All names are those after the module's load hooks.

    Attributes:
        loaded: The saved tensors that were copied into the module.
        missing: The module's state that was not saved.
        misshapen: For each tensor that was saved in another shape, that shape and the module's.
        unexpected: The saved state that the module has no use for.
    """

    loaded: dict[str, Tensor] = field(default_factory=dict)
    missing: list[str] = field(default_factory=list)
    misshapen: dict[str, tuple[Shape, Shape]] = field(default_factory=dict)
    unexpected: list[str] = field(default_factory=list)

    @property
    def problem(self) -> str | None:
        """What doesn't fit, as a clause such as "it lacks fc.bias", or None if all of it fits."""
        if self.missing:
            return f"it lacks {first_names(self.missing)}"
        if self.misshapen:
            name, (saved, own) = next(iter(self.misshapen.items()))
            return f"its {name} has the shape {saved}, and the model's has {own}"
        if self.unexpected:
            return f"it also holds {first_names(self.unexpected)}"
        return None


def load_state(
    module: nn.Module,
    state: Mapping[str, Any],
    skip: Callable[[str], bool] = lambda name: False,
    resize_buffers: bool = False,
) -> FitReport:
    """Load all of a state dict that fits the module. The caller decides if that is enough.

    This is the one check that weights fit. It has to load them, since a module's load hooks may
    rename, convert or resize its state, so that names and shapes can't be compared beforehand.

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
    fit = FitReport()
    device = next(module.parameters(), torch.empty(0)).device

    def take_what_fits(part: nn.Module, given: dict[str, Any], prefix: str, *_: Any) -> None:
        unsaved = part._non_persistent_buffers_set
        buffers = {key: x for key, x in part._buffers.items() if key not in unsaved}
        for key, own in (*part._parameters.items(), *buffers.items()):
            name = prefix + key
            saved = given.get(name)
            if not isinstance(saved, Tensor) or is_lazy(saved):
                continue
            if key in buffers and own is not None and not torch.can_cast(saved.dtype, own.dtype):
                # A buffer that began as `tensor(0)` may hold fractions by now.
                own = own.to(saved.dtype)
                setattr(part, key, own)
            if skip(name):
                del given[name]
            elif own is None:
                if key in buffers:
                    setattr(part, key, torch.empty_like(saved, device=device))
                    fit.loaded[name] = saved
            # Early releases of torch saved a scalar with the shape (1,), and torch still takes it.
            elif saved.shape == own.shape or (saved.shape, own.shape) == ((1,), ()):
                fit.loaded[name], given[name] = saved, split_like(own, saved)
            elif resize_buffers and key in buffers:
                setattr(part, key, own.new_empty(saved.shape))
                fit.loaded[name] = saved
            else:
                fit.misshapen[name] = tuple(saved.shape), tuple(own.shape)
                del given[name]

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
    """Drop the names that were loaded under another name. A file may hold a tied weight once."""
    if not absent:
        return []
    state = module.state_dict(keep_vars=True)
    memory = {name: memory_of(x) for name, x in state.items() if is_dense(x)}
    filled = [memory[name] for name in loaded if name in memory]

    def is_filled(start: int, end: int) -> bool:
        return any(first <= start < end <= last for first, last in filled)

    return [name for name in absent if name not in memory or not is_filled(*memory[name])]


def memory_of(tensor: Tensor) -> tuple[int, int]:
    """Return where a tensor's values begin and end. Tied weights have the same answer."""
    if is_dtensor(tensor):  # a rank may hold none of its rows, so it goes by its identity
        return -id(tensor), 1 - id(tensor)
    return tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes


def first_names(names: Iterable[str]) -> str:
    """Return the first few names, for a message."""
    names = list(names)
    if len(names) > 4:
        return f"{', '.join(names[:4])} and {len(names) - 4} more"
    return ", ".join(names) or "no tensors"


def load_own_state(
    module: nn.Module, state: Mapping[str, Any], optional: Sequence[str] = ()
) -> FitReport:
    """Load state that the same model has saved, and report how it fitted.

    Args:
        module: What to load into.
        state: The whole state dict.
        optional: The prefixes of names that may be absent from the state or from the module.
    """
    own, versioned = state_of(module), OrderedDict(state)
    prefixes = tuple(optional)
    # Without the versions of its layout, a module would take the state for an old one.
    versioned._metadata = getattr(own, "_metadata", None)  # type: ignore[attr-defined]
    fit = load_state(module, versioned, resize_buffers=True)
    # A state-dict hook may add or drop entries, and have no load hook to make up for that.
    fit.unexpected = [x for x in fit.unexpected if x not in own and not x.startswith(prefixes)]
    lacking = [name for name in own if name not in state] if fit.missing else []
    fit.missing = [name for name in lacking if not name.startswith(prefixes)]
    return fit


def update_state(module: nn.Module, entries: Mapping[str, Any]) -> None:
    """Replace some entries of a module's state. Its load hooks still get the whole state dict."""
    load_own_state(module, {**state_of(module), **entries})


@contextmanager
def state_replaced(module: nn.Module, entries: Mapping[str, Any]) -> Iterator[None]:
    """Replace some entries of a module's state, and put the old ones back on leaving."""
    before = copy_of({name: x for name, x in state_of(module).items() if name in entries})
    update_state(module, entries)
    try:
        yield
    finally:
        update_state(module, before)


@contextmanager
def forward_undone(module: nn.Module) -> Iterator[None]:
    """Undo what the block's forward passes change in a module, other than in frozen parameters.

    A layer such as ActNorm initialises itself from the first batch that it sees, in any mode. That
    must be the first training batch, as in a plain loop.
    """

    def changeable_state() -> State:
        return {
            name: x
            for name, x in state_of(module).items()
            if not is_lazy(x) and (not isinstance(x, nn.Parameter) or x.requires_grad)
        }

    before = copy_of(changeable_state())
    # Such a layer may note that it is initialised in any attribute. A lazy one stays initialised.
    parts = [
        (part, dict(vars(part)), dict(part._buffers.items()))
        for part in module.modules()
        if not has_lazy_tensors(part)
    ]
    yield
    after = changeable_state()
    if before.keys() == after.keys() and all(_equal(x, after[k]) for k, x in before.items()):
        return
    for part, attributes, buffers in parts:
        vars(part).update(attributes)
        for name, buffer in buffers.items():
            part._buffers[name] = buffer
    update_state(module, before)


def _equal(first: Any, second: Any) -> bool:
    """Return whether these are equal dense tensors. Other state may not be comparable."""
    return is_dense(first) and is_dense(second) and torch.equal(local(first), local(second))


def has_lazy_tensors(module: nn.Module) -> bool:
    """Return whether any of the module's own parameters and buffers is still to be initialised."""
    return any(map(is_lazy, (*module.parameters(recurse=False), *module.buffers(recurse=False))))


def make_buffers_writable(module: nn.Module) -> None:
    """Give each entry of an expanded buffer its own memory, so that it can be loaded into."""
    for buffer in module.buffers():
        if is_dense(buffer) and 0 in buffer.stride():
            buffer.data = buffer.contiguous()


def copy_of(state: Mapping[str, Any]) -> State:
    """Return a copy of the state that shares no memory with it."""
    return {
        name: value.detach().clone() if isinstance(value, Tensor) else copy.deepcopy(value)
        for name, value in state.items()
    }


def is_dense(value: object) -> bool:
    """Return whether this is an ordinary tensor: neither sparse nor still to be initialised."""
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
            # Of a single tensor, torch returns a view and no copy.
            self.flat.append(flat if len(places) > 1 else flat.clone())

    def tensors(self) -> list[Tensor]:
        """Return views of `flat`, in the order and the shapes of the originals."""
        views: dict[int, Tensor] = {}
        for flat, places in zip(self.flat, self._groups, strict=True):
            parts = flat.split([self._shapes[place].numel() for place in places])
            views |= {i: part.view(self._shapes[i]) for i, part in zip(places, parts, strict=True)}
        return [views[place] for place in range(len(views))]

    @torch.no_grad()
    def copy_to(self, tensors: Sequence[Tensor]) -> None:
        """Write the copied values into tensors of the originals' order and shapes."""
        views = self.tensors()
        for places in self._groups:
            torch._foreach_copy_([tensors[i] for i in places], [views[i] for i in places])


class Backup:
    """A copy of a module's buffers and extra state, with which a forward pass can be undone.

    A step that is skipped may have left infinite values there, such as in a batch norm's mean.
    """

    def __init__(self, module: nn.Module) -> None:
        # `save` runs in every step, so it asks only the parts that have such state.
        self._owners = [(owner, _row_names(owner)) for owner in _owners_of_state(module)]
        self._optional_buffers = [
            (part, name)
            for part in module.modules()
            for name, buffer in part._buffers.items()
            if buffer is None
        ]

    def save(self) -> None:
        """Copy the state as it is now."""
        self._none_buffers = [
            (part, name) for part, name in self._optional_buffers if getattr(part, name) is None
        ]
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
        """Put back the state that `save` last copied."""
        for (state, name), tensor in zip(self._places, self._tensors.tensors(), strict=True):
            state[name] = tensor
        for (owner, _), state in zip(self._owners, self._states, strict=True):
            update_state(owner, state)
        for part, name in self._none_buffers:  # a state dict can't say that a buffer is None
            setattr(part, name, None)


def _owners_of_state(module: nn.Module) -> list[nn.Module]:
    """Return the outermost parts that have saved buffers or extra state of their own."""
    unsaved = module._non_persistent_buffers_set
    has_buffers = any(name not in unsaved for name, _ in module._buffers.items())
    if has_buffers or type(module).get_extra_state is not nn.Module.get_extra_state:
        return [module]
    return [owner for part in module.children() for owner in _owners_of_state(part)]


def _row_names(module: nn.Module) -> set[str]:
    """Return the names that tables of sharded state have in the module's state dict."""
    parts = module.named_modules(remove_duplicate=False)
    return {
        f"{name}.{table}".lstrip(".")
        for name, part in parts
        if offers(part, HasShardedState)
        for table in part.rows()
    }
