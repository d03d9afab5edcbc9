"""Level O2: the model computes with half weights, and the optimizer updates fp32 copies."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import nn


class MasterWeights:
    """With no parameters given, every method leaves the model's own weights in charge."""

    def __init__(
        self, model: nn.Module, parameters: Iterable[nn.Parameter], half: torch.dtype
    ) -> None:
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
            self.copy_to_model()
