"""Optimizers into and out of a checkpoint, through their own `state_dict`."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.optim import Optimizer

from trainers.module_state import is_dense

log = logging.getLogger(__name__)

Group = dict[str, Any]
# These follow from the model and the device at hand, and never from a checkpoint.
_LOCAL = ("params", "fused", "foreach", "capturable")
# These change under the run's scheduler, and a fork has its own.
_SCHEDULED = {"lr", "momentum", "betas"}


class OptimizerState:
    """`names` lets a parameter find its state in a fork that groups the parameters otherwise."""

    def __init__(
        self, optimizer: Optimizer, names: Mapping[torch.Tensor, str], scheduled: bool = False
    ) -> None:
        self.optimizer, self._names = optimizer, names
        self._scheduled = _SCHEDULED if scheduled else set()
        self._first_settings = [_as_text(group) for group in optimizer.param_groups]

    def saved(self) -> dict[str, Any]:
        groups = zip(self._first_settings, map(_as_text, self.optimizer.param_groups), strict=False)
        changed = {key for was, now in groups for key, _ in now.items() - was.items()}
        return {
            "type": type(self.optimizer).__name__,
            "parameters": list(self._parameters()),
            # Some optimizers keep running values among their settings. A fork must take those.
            "running": sorted(changed - self._scheduled),
            "state_dict": self.optimizer.state_dict(),
        }

    def load(self, name: str, saved: dict[str, Any], forking: bool) -> None:
        optimizer, state = self.optimizer, saved["state_dict"]
        fresh = optimizer.state_dict()
        if not self._fits(saved, fresh):
            log.warning("The %s is of another kind now, so its state starts anew.", name)
            return
        own = [dict(group) for group in optimizer.param_groups]
        if _has_torchs_layout(fresh):
            state = fresh | state | self._rearranged(saved, fresh)
        optimizer.load_state_dict(state)
        for group, settings in zip(optimizer.param_groups, own, strict=False):
            kept = settings.keys() - saved["running"] if forking else settings.keys() & _LOCAL
            group.update({key: settings[key] for key in kept})

    def _parameters(self) -> dict[str, torch.Tensor]:
        ordered = (p for group in self.optimizer.param_groups for p in group["params"])
        return {self._names.get(p, f"#{index}"): p for index, p in enumerate(ordered)}

    def _fits(self, saved: dict[str, Any], fresh: Any) -> bool:
        if saved["type"] != type(self.optimizer).__name__:
            return False
        if _has_torchs_layout(fresh) and len(saved["state_dict"]) == 2:
            was = _amsgrad(saved["parameters"], saved["state_dict"])
            now = _amsgrad(list(self._parameters()), fresh)
            return all(was[name] == now[name] for name in was.keys() & now.keys())
        # Whatever else a state holds may go by the order of the parameters.
        same_layout = fresh.keys() <= saved["state_dict"].keys()
        return same_layout and saved["parameters"] == list(self._parameters())

    def _rearranged(self, saved: dict[str, Any], fresh: dict[str, Any]) -> dict[str, Any]:
        parameters, old_names = self._parameters(), dict(enumerate(saved["parameters"]))
        positions, state = {name: i for i, name in enumerate(parameters)}, dict(fresh["state"])
        for key, entry in saved["state_dict"]["state"].items():
            if key not in old_names:  # state of the optimizer as a whole
                state[key] = entry
            elif (name := old_names[key]) in parameters:
                state[positions[name]] = _laid_out_like(parameters[name], entry)
        old_groups, groups = saved["state_dict"]["param_groups"], []
        for number, group in enumerate(fresh["param_groups"]):
            old = old_groups[min(number, len(old_groups) - 1)]
            groups.append(group | {key: value for key, value in old.items() if key not in _LOCAL})
        return {"state": state, "param_groups": groups}


@contextmanager
def links_kept(optimizers: Sequence[Optimizer]) -> Iterator[None]:
    """Loading replaces an optimizer's groups and state, which its wrapper may share with it.

    The wrapped one would then no longer get its learning rate. Give it before its wrapper.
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


def _amsgrad(names: Sequence[str], state: dict[str, Any]) -> dict[str, bool]:
    """By parameter. With it, Adam needs one more tensor of state."""
    groups = state["param_groups"]
    by_index = {i: bool(group.get("amsgrad")) for group in groups for i in group.get("params", ())}
    return {name: by_index.get(i, bool(groups[0].get("amsgrad"))) for i, name in enumerate(names)}


def _as_text(group: Group) -> dict[str, str]:
    return {key: repr(value) for key, value in group.items() if key != "params"}


def _laid_out_like(parameter: torch.Tensor, value: Any) -> Any:
    # Files are contiguous, but fused optimizers need state in the parameter's memory format.
    if isinstance(value, dict):
        return {key: _laid_out_like(parameter, item) for key, item in value.items()}
    if is_dense(value) and value.shape == parameter.shape and value.ndim > 1:
        return torch.empty_like(parameter, dtype=value.dtype).copy_(value)
    return value
