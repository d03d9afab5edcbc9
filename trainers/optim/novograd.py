"""NovoGrad (Ginsburg et al., 2019): Adam with one second moment per tensor."""

from typing import Any

import torch
from torch.optim.optimizer import Optimizer, ParamsT

from trainers.dtensors import local, whole_norms


class NovoGrad(Optimizer):
    """The NovoGrad optimizer, which divides each gradient by a running average of its norm."""

    def __init__(
        self,
        params: ParamsT,
        lr: float,
        betas: tuple[float, float],
        eps: float,
        weight_decay: float,
        grad_averaging: bool,
        amsgrad: bool,
    ) -> None:
        settings = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, settings | {"grad_averaging": grad_averaging, "amsgrad": amsgrad})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            if weights := [p for p in group["params"] if p.grad is not None]:
                self._update(weights, group)

    def _update(self, weights: list[Any], group: dict[str, Any]) -> None:
        beta1, beta2 = group["betas"]
        for weight in weights:
            if not self.state[weight]:
                self.state[weight] = {
                    "momentum": torch.zeros_like(weight),
                    "square_norm": local(weight).new_zeros(()),
                    "max_square_norm": local(weight).new_zeros(()),
                }
        momenta, averages, maxima = (
            [local(self.state[weight][name]) for weight in weights]
            for name in ("momentum", "square_norm", "max_square_norm")
        )
        own, grads = list(map(local, weights)), [local(weight.grad) for weight in weights]

        current, before = whole_norms(grads, of=weights).square(), torch.stack(averages)
        average = torch.where(before == 0, current, before.lerp(current, 1 - beta2))
        torch._foreach_copy_(averages, average.unbind())
        if group["amsgrad"]:
            average = torch.maximum(average, torch.stack(maxima))
            torch._foreach_copy_(maxima, average.unbind())

        directions = torch._foreach_div(grads, (average.sqrt() + group["eps"]).unbind())
        torch._foreach_add_(directions, own, alpha=group["weight_decay"])
        torch._foreach_mul_(momenta, beta1)
        torch._foreach_add_(momenta, directions, alpha=1 - beta1 if group["grad_averaging"] else 1)
        torch._foreach_add_(own, momenta, alpha=-group["lr"])
