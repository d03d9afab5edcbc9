"""Finds what has state that a module's own `state_dict` leaves out."""

import sys
from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only
from torch.utils.data import IterableDataset

from trainers.data.protocols import Stateful
from trainers.offers import offers

# Anything deeper or longer is data, which would take long to search.
_MAX_DEPTH, _MAX_ITEMS = 4, 1000
# The loader saves a stream's state, from the worker that reads it.
_NEVER_SEARCHED = (type, ModuleType, torch.Tensor, IterableDataset, str, int, float, type(None))
_MODULE_INTERNALS = frozenset(vars(nn.Module()))


def stateful_in(task: nn.Module) -> dict[str, Stateful]:
    """Such as optimizers and schedulers in the task's attributes, and torchmetrics' metrics."""
    modules = {f"task.{name}".rstrip("."): module for name, module in task.named_modules()}
    found = _search(modules, skipped=modules.values())
    if metrics := sys.modules.get("torchmetrics"):
        found |= {k: v for k, v in modules.items() if isinstance(v, metrics.Metric)}
        for name, each in found.items():
            if isinstance(each, metrics.Metric):
                found[name] = _MetricState(each)
    return found


def stateful_below(name: str, owner: object, skipped: Iterable[object]) -> dict[str, Stateful]:
    """Such as the optimizer that a wrapper leaves out of its own `state_dict`."""
    return _search({name: owner}, (owner, *skipped))


def _search(roots: Mapping[str, object], skipped: Iterable[object]) -> dict[str, Stateful]:
    """Breadth first, so that each object is named by its shortest path."""
    seen, found = set(map(id, skipped)), dict[str, Stateful]()
    queue = deque((name, root, 0) for name, root in roots.items())
    while queue:
        path, owner, depth = queue.popleft()
        for key, value in _members(owner):
            if id(value) in seen or isinstance(value, _NEVER_SEARCHED):
                continue
            seen.add(id(value))
            if offers(type(value), Stateful):
                found[f"{path}.{key}"] = value
            if depth < _MAX_DEPTH:
                queue.append((f"{path}.{key}", value, depth + 1))
    return found


def _members(owner: object) -> Iterable[tuple[object, Any]]:
    if isinstance(owner, dict | list | tuple):
        if len(owner) > _MAX_ITEMS:
            return ()
        items = owner.items() if isinstance(owner, dict) else enumerate(owner)
        return [(key, value) for key, value in items if isinstance(key, str | int)]
    try:
        return [(key, value) for key, value in vars(owner).items() if key not in _MODULE_INTERNALS]
    except TypeError:
        return ()


@dataclass
class _MetricState:
    """A metric's own `state_dict` is empty, unless its user has made it persistent."""

    metric: Any

    def state_dict(self) -> dict[str, Any]:
        return {**self.metric.metric_state, "_update_count": self.metric.update_count}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.metric.reset()
        for name, value in state.items():
            moved = tree_map_only(torch.Tensor, lambda x: x.to(self.metric.device), value)
            setattr(self.metric, name, moved)
