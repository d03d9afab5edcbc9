"""The state beside the weights: the optimizer's, and that of each stateful object in the task."""

import logging
from collections.abc import Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from trainers.callbacks.callback import Callback
from trainers.checkpoint.objects import Stateful, stateful_below, stateful_in
from trainers.checkpoint.optimizer_state import OptimizerState, links_kept
from trainers.errors import InputError
from trainers.step import Stepper

log = logging.getLogger(__name__)


class Parts:
    """Some objects with their names, saved and loaded together."""

    def __init__(self, objects: Mapping[str, Stateful], names: Mapping[torch.Tensor, str]) -> None:
        self.objects, self._names = objects, names
        self._optimizers = {
            name: OptimizerState(each, names, scheduled=name.startswith("optimizer"))
            for name, each in objects.items()
            if isinstance(each, Optimizer)
        }

    @classmethod
    def of(cls, stepper: Stepper, callbacks: Mapping[str, Callback]) -> tuple["Parts", "Parts"]:
        """Those that are the same on all ranks, like the optimizer, and those that may differ."""
        task, optimizers = stepper.task, stepper.optimizers.by_name
        names: dict[torch.Tensor, str] = {p: name for name, p in task.named_parameters()}
        names |= {parameter: name for name, parameter in stepper.parameters.items()}
        shared, own = dict[str, Stateful](), stateful_in(task)
        for name, optimizer in optimizers.items():
            shared |= {name: optimizer, **stateful_below(name, optimizer, skipped=task.modules())}
        for name, callback in callbacks.items():
            (shared if callback.replicated else own)[name] = callback
        return cls(shared, names), cls(own, names)

    def replacing(self, earlier: "Parts") -> "Parts":
        """With what `earlier` has learned of the optimizers that are still there."""
        for name, state in earlier._optimizers.items():
            if self.objects.get(name) is state.optimizer:
                self._optimizers[name] = state
        return self

    def saved(self) -> dict[str, Any]:
        return {name: self._saved(name) for name in self.objects}

    def load(self, saved: Mapping[str, Any], forking: bool) -> None:
        inner_first = list(self.objects)[::-1]
        with links_kept(
            [self._optimizers[n].optimizer for n in inner_first if n in self._optimizers]
        ):
            for name in inner_first:
                if name in saved:
                    self._load(name, saved[name], forking)
                else:
                    log.warning("The checkpoint has no %s, so its state starts anew.", name)

    def _saved(self, name: str) -> dict[str, Any]:
        if name in self._optimizers:
            loose = [parameter.detach() for parameter in self._loose_parameters(name)]
            return self._optimizers[name].saved() | {"loose": loose}
        each = self.objects[name]
        return {"type": type(each).__name__, "state_dict": each.state_dict()}

    def _load(self, name: str, saved: dict[str, Any], forking: bool) -> None:
        try:
            if name in self._optimizers:
                self._optimizers[name].load(name, saved, forking)
                for own, value in zip(self._loose_parameters(name), saved["loose"], strict=False):
                    own.detach().copy_(value)
            elif saved["type"] == type(self.objects[name]).__name__:
                self.objects[name].load_state_dict(saved["state_dict"])
            else:
                log.warning("The %s is of another kind now, so its state starts anew.", name)
        except (KeyError, ValueError, RuntimeError) as error:
            raise InputError(
                f"{name} refused its saved state: {error!r}. Correct its load_state_dict, or "
                "use weights= to load the model alone."
            ) from error

    def _loose_parameters(self, name: str) -> list[torch.Tensor]:
        """Those that an optimizer trains, and that no module holds."""
        groups = self._optimizers[name].optimizer.param_groups
        return [p for group in groups for p in group["params"] if p not in self._names]
