"""Finds, saves and loads the objects with state that the task's own `state_dict` leaves out.

These are the run's optimizers and callbacks, and whatever the task keeps in its attributes, such as
a second optimizer or a metric. All of their state moves through their own `state_dict`.
"""

import logging
import sys
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from enum import Enum
from functools import cache
from itertools import chain
from types import MemberDescriptorType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.distributed._composable_state import _State as FSDPState
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only
from torch.utils.data import Dataset, IterableDataset

from trainers.data.protocols import Stateful
from trainers.dtensors import split_like
from trainers.errors import InputError
from trainers.module_state import is_dense
from trainers.protocols import offers

log = logging.getLogger(__name__)

Group = dict[str, Any]

# The loader saves a stream's state, from the worker that reads it. Classes, Python's modules and
# loggers belong to the whole process, and lead to everything else in it. FSDP's state on a module
# leads back to the whole task.
_NEVER_SEARCHED = (
    *(IterableDataset, type, ModuleType, logging.Logger, FSDPState),
    *(torch.Tensor, np.ndarray, np.generic, str, bytes, int, float, type(None)),
)
_MODULE_INTERNALS = frozenset(vars(nn.Module()))
# Within a data set, a longer list or dict holds its samples, of which there may be millions.
_MANY_ITEMS = 1000

# These settings of an optimizer follow from the model and the device, and never from a checkpoint.
_LOCAL_SETTINGS = ("params", "fused", "foreach", "capturable")
# The run's scheduler changes these, and a fork has its own.
_SCHEDULED_SETTINGS = frozenset({"lr", "momentum", "betas"})


def stateful_in(task: nn.Module) -> dict[str, Stateful]:
    """Return the objects with state in the attributes of a task or its modules, at any depth."""
    modules = {f"task.{name}".rstrip("."): module for name, module in task.named_modules()}
    data = [vars(task).get(name) for name in ("dataset", "train_data")]
    found = _search(modules, skipped=modules.values(), data=data)
    if metrics := sys.modules.get("torchmetrics"):
        found |= {name: x for name, x in modules.items() if isinstance(x, metrics.Metric)}
        for name, each in found.items():
            if isinstance(each, metrics.Metric):
                found[name] = _MetricState(each)
    return found


def stateful_below(name: str, owner: object, skipped: Iterable[object]) -> dict[str, Stateful]:
    """Return the objects with state in `owner`'s attributes, such as an optimizer that it wraps."""
    return _search({name: owner}, (owner, *skipped))


def _search(
    roots: Mapping[str, object], skipped: Iterable[object], data: Iterable[object] = ()
) -> dict[str, Stateful]:
    """Return the objects with state that the roots lead to, each under its shortest path.

    Args:
        roots: Where to begin, by name.
        skipped: Objects that are neither returned nor entered.
        data: Objects that are data sets, though they may not be of torch's class.
    """
    seen, data_ids = set(map(id, skipped)), set(map(id, data))
    found: dict[str, Stateful] = {}
    queue = deque((name, root, False) for name, root in roots.items())
    while queue:
        path, owner, in_data = queue.popleft()
        for key, value in [*_attributes(owner), *_items(owner, in_data)]:
            if id(value) in seen or isinstance(value, _NEVER_SEARCHED):
                continue
            seen.add(id(value))
            name = f"{path}.{key}"
            if offers(type(value), Stateful):
                found[name] = value
            is_data = in_data or id(value) in data_ids or isinstance(value, Dataset)
            queue.append((name, value, is_data))
            if isinstance(value, nn.Module):
                # Its `state_dict` covers its submodules, but not what their attributes hold.
                parts = value.named_modules(prefix=name)
                queue.extend((k, part, is_data) for k, part in parts if id(part) not in seen)
    return found


def _attributes(owner: object) -> list[tuple[str, Any]]:
    """Return an object's attributes, without running any of its properties."""
    found = []
    with suppress(TypeError):
        found = [(key, x) for key, x in vars(owner).items() if key not in _MODULE_INTERNALS]
    kind: type = type(owner)
    for slot in _slots_of(kind):
        with suppress(AttributeError, TypeError):
            found.append((slot.__name__, slot.__get__(owner)))
    return found


@cache
def _slots_of(kind: type) -> list[MemberDescriptorType]:
    members = (x for base in kind.__mro__ if "__slots__" in vars(base) for x in vars(base).values())
    return [member for member in members if isinstance(member, MemberDescriptorType)]


def _items(owner: object, in_data: bool) -> list[tuple[object, Any]]:
    """Return a container's items, each under a key that is the same in every launch."""
    if not isinstance(owner, dict | list | tuple | deque):
        return []
    if len(owner) > _MANY_ITEMS and (in_data or _is_table_of_values(_values(owner))):
        return []
    if not isinstance(owner, dict):
        return list(enumerate(owner))
    return [
        (key if isinstance(key, str | int | Enum) else f"#{position}", value)
        for position, (key, value) in enumerate(owner.items())
        # An optimizer's state by parameter is in its own `state_dict`.
        if not isinstance(key, torch.Tensor)
    ]


def _is_table_of_values(rows: Collection[Any]) -> bool:
    """Return whether these are plain values, or tuples, lists or dicts of them.

    This passes over a vocabulary or a list of file names much faster than the search would.
    """
    kinds = set(map(type, rows))
    if kinds <= {tuple, list, dict}:
        kinds = set(map(type, chain.from_iterable(map(_values, rows))))
    return all(issubclass(kind, _NEVER_SEARCHED) for kind in kinds)


def _values(container: Collection[Any]) -> Collection[Any]:
    return container.values() if isinstance(container, dict) else container


@dataclass
class _MetricState:
    """The state of a metric of torchmetrics, whose own `state_dict` is empty by default."""

    metric: Any

    def state_dict(self) -> dict[str, Any]:
        return {**self.metric.metric_state, "_update_count": self.metric.update_count}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.metric.reset()
        for name, value in state.items():
            moved = tree_map_only(torch.Tensor, lambda x: x.to(self.metric.device), value)
            setattr(self.metric, name, moved)


class StatefulObjects:
    """Some objects with state, which are saved and loaded together under their names.

    Args:
        objects: The objects by name. A wrapper comes before what it wraps.
        parameter_names: The name of each of the task's parameters.
        scheduled: Whether the run's scheduler drives the optimizers among them.
    """

    def __init__(
        self,
        objects: Mapping[str, Stateful],
        parameter_names: Mapping[torch.Tensor, str],
        scheduled: bool,
    ) -> None:
        self.objects = objects
        self._optimizers = {
            name: _OptimizerState(each, parameter_names, scheduled)
            for name, each in objects.items()
            if isinstance(each, Optimizer)
        }

    def take_over(self, earlier: "StatefulObjects") -> None:
        """Keep the first settings that `earlier` has noted of the optimizers that both hold."""
        for name, state in earlier._optimizers.items():
            if self.objects.get(name) is state.optimizer:
                self._optimizers[name] = state

    def state_dict(self) -> dict[str, Any]:
        """Return an entry for each object, with its type and its own `state_dict`."""
        return {
            name: self._optimizers[name].entry()
            if name in self._optimizers
            else {"type": type(each).__name__, "state_dict": each.state_dict()}
            for name, each in self.objects.items()
        }

    def load_state_dict(self, saved: Mapping[str, Any], forking: bool) -> None:
        """Load each object's entry. One that has none, or one of another type, starts anew."""
        inner_first = list(self.objects)[::-1]
        optimizers = [state.optimizer for state in reversed(self._optimizers.values())]
        with _keeping_shared_groups(optimizers):
            for name in inner_first:
                if name not in saved:
                    log.warning("The checkpoint has no %s, so its state starts anew.", name)
                elif not self._load(name, saved[name], forking):
                    log.warning("The %s is of another kind now, so its state starts anew.", name)

    def _load(self, name: str, entry: dict[str, Any], forking: bool) -> bool:
        """Load one object, and return whether the entry was of its kind."""
        try:
            if name in self._optimizers:
                return self._optimizers[name].load(entry, forking)
            if entry["type"] != type(self.objects[name]).__name__:
                return False
            self.objects[name].load_state_dict(entry["state_dict"])
        except (KeyError, ValueError, RuntimeError) as error:
            raise InputError(
                f"{name} refused its saved state: {error!r}. Correct its load_state_dict, or "
                "use weights= to load the model alone."
            ) from error
        return True


class _OptimizerState:
    """Saves an optimizer's state by parameter name, so that a fork may group them otherwise."""

    def __init__(
        self, optimizer: Optimizer, names: Mapping[torch.Tensor, str], scheduled: bool
    ) -> None:
        self.optimizer, self._names = optimizer, names
        self._scheduled = _SCHEDULED_SETTINGS if scheduled else frozenset()
        self._first_settings = [_settings_as_text(group) for group in optimizer.param_groups]

    def entry(self) -> dict[str, Any]:
        """Return what a checkpoint holds of the optimizer."""
        settings = map(_settings_as_text, self.optimizer.param_groups)
        groups = zip(self._first_settings, settings, strict=False)
        changed = {key for first, now in groups for key, _ in now.items() - first.items()}
        return {
            "type": type(self.optimizer).__name__,
            "parameters": list(self._parameters()),
            # Some optimizers keep state among their settings, such as a count. A fork needs that.
            "changed_settings": sorted(changed - self._scheduled),
            "state_dict": self.optimizer.state_dict(),
            "extra_parameters": self._extra_parameters(),
        }

    def load(self, entry: dict[str, Any], forking: bool) -> bool:
        """Load an entry, and return whether its state suited this optimizer."""
        optimizer, state = self.optimizer, entry["state_dict"]
        fresh = optimizer.state_dict()
        is_same_kind = self._is_same_kind(entry, fresh)
        if is_same_kind:
            own = [dict(group) for group in optimizer.param_groups]
            if _has_torchs_layout(fresh):
                state = fresh | state | self._in_own_order(entry, fresh)
            optimizer.load_state_dict(state)
            for group, settings in zip(optimizer.param_groups, own, strict=False):
                if forking:
                    kept = settings.keys() - entry["changed_settings"]
                else:
                    kept = settings.keys() & _LOCAL_SETTINGS
                group.update({key: settings[key] for key in kept})
        for tensor, value in zip(self._extra_parameters(), entry["extra_parameters"], strict=False):
            tensor.copy_(value)
        return is_same_kind

    def _parameters(self) -> dict[str, torch.Tensor]:
        ordered = (p for group in self.optimizer.param_groups for p in group["params"])
        return {self._names.get(p, f"#{index}"): p for index, p in enumerate(ordered)}

    def _extra_parameters(self) -> list[torch.Tensor]:
        """Return the tensors that the optimizer trains and that no module holds."""
        groups = self.optimizer.param_groups
        return [p.detach() for group in groups for p in group["params"] if p not in self._names]

    def _is_same_kind(self, entry: dict[str, Any], fresh: Any) -> bool:
        if entry["type"] != type(self.optimizer).__name__:
            return False
        if _has_torchs_layout(fresh) and len(entry["state_dict"]) == 2:
            was = _uses_amsgrad(entry["parameters"], entry["state_dict"])
            now = _uses_amsgrad(list(self._parameters()), fresh)
            return all(was[name] == now[name] for name in was.keys() & now.keys())
        # Whatever else a state holds may depend on the order of the parameters.
        same_layout = fresh.keys() <= entry["state_dict"].keys()
        return same_layout and entry["parameters"] == list(self._parameters())

    def _in_own_order(self, entry: dict[str, Any], fresh: dict[str, Any]) -> dict[str, Any]:
        """Return the saved `state` and `param_groups`, arranged for this optimizer's groups."""
        parameters, old_names = self._parameters(), dict(enumerate(entry["parameters"]))
        positions = {name: position for position, name in enumerate(parameters)}
        state = dict(fresh["state"])
        for key, value in entry["state_dict"]["state"].items():
            if key not in old_names:  # state of the optimizer as a whole
                state[key] = value
            elif old_names[key] in parameters:
                name = old_names[key]
                state[positions[name]] = _in_memory_format_of(parameters[name], value)
        old_groups, groups = entry["state_dict"]["param_groups"], []
        for number, group in enumerate(fresh["param_groups"]):
            old = old_groups[min(number, len(old_groups) - 1)]
            groups.append(group | {key: x for key, x in old.items() if key not in _LOCAL_SETTINGS})
        return {"state": state, "param_groups": groups}


@contextmanager
def _keeping_shared_groups(optimizers: Sequence[Optimizer]) -> Iterator[None]:
    """Keep each optimizer's `param_groups` and `state` the same objects while it is loaded.

    `load_state_dict` replaces both. An optimizer that shared them with its wrapper would then no
    longer get its learning rate. `optimizers` must list it before its wrapper.
    """
    before = [(each, each.param_groups, list(each.param_groups), each.state) for each in optimizers]
    yield
    for optimizer, groups, members, state in before:
        if optimizer.param_groups is not groups:
            for old, new in zip(members, optimizer.param_groups, strict=False):
                old.update(new)
            optimizer.param_groups = groups
        if optimizer.state is not state:
            state.update(optimizer.state)
            optimizer.state = state


def _has_torchs_layout(state: Any) -> bool:
    return isinstance(state, dict) and {"state", "param_groups"} <= state.keys()


def _uses_amsgrad(names: Sequence[str], state: dict[str, Any]) -> dict[str, bool]:
    """Return whether each parameter has `amsgrad`, for which Adam needs one more tensor."""
    groups = state["param_groups"]
    by_index = {i: bool(group.get("amsgrad")) for group in groups for i in group.get("params", ())}
    return {name: by_index.get(i, bool(groups[0].get("amsgrad"))) for i, name in enumerate(names)}


def _settings_as_text(group: Group) -> dict[str, str]:
    return {key: repr(value) for key, value in group.items() if key != "params"}


def _in_memory_format_of(parameter: torch.Tensor, value: Any) -> Any:
    """Return saved state with a parameter's sharding, and the strides that fused kernels need."""
    if isinstance(value, dict):
        return {key: _in_memory_format_of(parameter, item) for key, item in value.items()}
    if not is_dense(value) or value.shape != parameter.shape:
        return value
    value = split_like(parameter, value)
    if value.stride() == parameter.stride():
        return value
    return torch.empty_like(parameter, dtype=value.dtype).copy_(value)
