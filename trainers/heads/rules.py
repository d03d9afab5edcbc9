"""Optimizer rules for rows. Each matches `torch.optim`, with a row's own count of steps."""

from dataclasses import dataclass

import torch
from torch import Tensor

from trainers.errors import InputError
from trainers.heads.checks import check_choice, check_number

# The one table that has a number, not a vector, for each class.
UPDATES = "updates"


@dataclass(frozen=True)
class SGD:
    weight_decay: float
    momentum: float = 0.9
    dampening: float = 0.0
    nesterov: bool = False

    def __post_init__(self) -> None:
        check_number("momentum", self.momentum, "[0, 1)")
        check_number("dampening", self.dampening, "[0, 1]")
        if self.nesterov and (self.dampening or not self.momentum):
            raise InputError("nesterov needs momentum above 0, and dampening=0.")
        if self.dampening and not self.momentum:
            raise InputError(f"dampening={self.dampening} needs momentum above 0.")

    @property
    def gradient_decay(self) -> float:
        """The multiple of the centers that the caller adds to their gradient."""
        return self.weight_decay

    @property
    def state(self) -> tuple[str, ...]:
        # A row's first update is not dampened.
        return ("momentum",) * bool(self.momentum) + (UPDATES,) * bool(self.dampening)

    def apply(self, rows: dict[str, Tensor], gradient: Tensor, lr: float) -> None:
        """Update `rows` in place. The gradient is overwritten."""
        if self.dampening:
            gradient.mul_(1 - self.dampening * (rows[UPDATES] > 0)[:, None])
            rows[UPDATES].add_(1)
        if self.momentum:
            velocity = rows["momentum"]
            torch.add(gradient, velocity, alpha=self.momentum, out=velocity)
            gradient = gradient.add_(velocity, alpha=self.momentum) if self.nesterov else velocity
        rows["centers"].add_(gradient, alpha=-lr)


@dataclass(frozen=True)
class Adam:
    weight_decay: float
    decoupled: bool
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8

    state = ("exp_avg", "exp_avg_sq", UPDATES)

    def __post_init__(self) -> None:
        if len(self.betas) != 2:
            raise InputError(f"betas must be two numbers, not {self.betas!r}.")
        for beta in self.betas:
            check_number("Each of betas", beta, "[0, 1)")
        check_number("eps", self.eps, "(0, inf)")

    @property
    def gradient_decay(self) -> float:
        return 0.0 if self.decoupled else self.weight_decay

    def corrections(self, updates: Tensor) -> tuple[Tensor, Tensor]:
        """Per row, the bias corrections of the mean and of the root mean square."""
        first, second = (1 - beta ** updates.double() for beta in self.betas)
        return first.float(), second.sqrt().float()

    def apply(self, rows: dict[str, Tensor], gradient: Tensor, lr: float) -> None:
        beta1, beta2 = self.betas
        first, second = self.corrections(rows[UPDATES].add_(1)[:, None])
        mean = rows["exp_avg"].lerp_(gradient, 1 - beta1)
        square = rows["exp_avg_sq"].mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
        divisor = torch.sqrt(square, out=gradient).mul_(first / second).add_(first * self.eps)
        if self.decoupled:
            rows["centers"].mul_(1 - lr * self.weight_decay)
        rows["centers"].addcdiv_(mean, divisor, value=-lr)


Rule = SGD | Adam


def make_rule(
    name: str,
    weight_decay: float,
    momentum: float,
    dampening: float,
    nesterov: bool,
    betas: tuple[float, float],
    eps: float,
) -> Rule:
    check_choice("rule", name, ("sgd", "adam", "adamw"))
    check_number("weight_decay", weight_decay, "[0, inf)")
    sgd = SGD(weight_decay, momentum, dampening, nesterov)
    adam = Adam(weight_decay, name == "adamw", tuple(betas), eps)  # type: ignore[arg-type]
    if name == "sgd" and adam != Adam(weight_decay, False):
        raise InputError("betas and eps have no effect under rule='sgd'. Leave them out.")
    if name != "sgd" and sgd != SGD(weight_decay):
        raise InputError(
            f"momentum, dampening and nesterov have no effect under rule={name!r}. Use betas."
        )
    return sgd if name == "sgd" else adam
