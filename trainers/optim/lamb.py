"""LAMB (You et al., 2020): Adam's direction, at a length set by each tensor's norm."""

from typing import Any

import torch
from torch.optim.optimizer import Optimizer, ParamsT

from trainers.dtensors import local, whole_norms


class Lamb(Optimizer):
    """The LAMB optimizer. As in BERT's recipe, 1-D tensors such as biases skip the trust ratio."""

    def __init__(
        self,
        params: ParamsT,
        lr: float,
        betas: tuple[float, float],
        eps: float,
        weight_decay: float,
    ) -> None:
        super().__init__(
            params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        )

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            if weights := [p for p in group["params"] if p.grad is not None]:
                updates = self._adam_directions(weights, group)
                own = [local(weight) for weight in weights]
                torch._foreach_add_(updates, own, alpha=group["weight_decay"])
                if matrices := [i for i, weight in enumerate(weights) if weight.ndim > 1]:
                    _apply_trust([updates[i] for i in matrices], [weights[i] for i in matrices])
                torch._foreach_add_(own, updates, alpha=-group["lr"])

    def _adam_directions(self, weights: list[Any], group: dict[str, Any]) -> list[torch.Tensor]:
        beta1, beta2 = group["betas"]
        for weight in weights:
            if not (state := self.state[weight]):
                state.update(step=0, mean=torch.zeros_like(weight), square=torch.zeros_like(weight))
            state["step"] += 1
        steps, means, squares = (
            [self.state[weight][name] for weight in weights] for name in ("step", "mean", "square")
        )
        means, squares = list(map(local, means)), list(map(local, squares))
        grads = [local(weight.grad) for weight in weights]
        torch._foreach_lerp_(means, grads, 1 - beta1)
        torch._foreach_mul_(squares, beta2)
        torch._foreach_addcmul_(squares, grads, grads, 1 - beta2)

        spreads = torch._foreach_div(squares, [1 - beta2**step for step in steps])
        torch._foreach_sqrt_(spreads)
        torch._foreach_add_(spreads, group["eps"])
        torch._foreach_mul_(spreads, [1 - beta1**step for step in steps])
        return list(torch._foreach_div(means, spreads))


def _apply_trust(updates: list[torch.Tensor], weights: list[torch.Tensor]) -> None:
    update_norms = whole_norms(updates, of=weights)
    weight_norms = whole_norms(list(map(local, weights)), of=weights)
    ratios = torch.where((update_norms > 0) & (weight_norms > 0), weight_norms / update_norms, 1)
    torch._foreach_mul_(updates, ratios.unbind())
