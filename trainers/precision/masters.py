"""Level O2: the model computes with half weights, and the optimizer updates fp32 copies."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn


class MasterWeights:
    """With no parameters given, every method leaves the model's own weights in charge."""

    def __init__(self, parameters: Iterable[nn.Parameter], half: torch.dtype) -> None:
        self._masters: dict[torch.Tensor, torch.Tensor] = {}
        for parameter in parameters:
            self._masters[parameter] = parameter.detach().clone().requires_grad_()
            parameter.data = parameter.data.to(half)

    def of(self, parameter: torch.Tensor) -> torch.Tensor:
        return self._masters.get(parameter, parameter)

    def take_gradients(self) -> None:
        for parameter, master in self._masters.items():
            master.grad = None if parameter.grad is None else parameter.grad.float()
            parameter.grad = None

    def copy_to_model(self) -> None:
        if self._masters:
            with torch.no_grad():
                torch._foreach_copy_(list(self._masters), list(self._masters.values()))

    def state_of(self, module: nn.Module) -> dict[str, Any]:
        """The module's state, at full precision."""
        return {
            name: self.of(value).detach() if isinstance(value, torch.Tensor) else value
            for name, value in module.state_dict(keep_vars=True).items()
        }

    @torch.no_grad()
    def load_into(self, module: nn.Module, state: Mapping[str, Any]) -> None:
        module.load_state_dict(state, strict=False)
        for name, parameter in module.named_parameters(remove_duplicate=False):
            if parameter in self._masters and name in state:
                self._masters[parameter].copy_(state[name])
