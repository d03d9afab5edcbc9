"""The options of the `optimizer` group. `custom` has only the keys that all optimizers share."""

from collections.abc import Iterator
from typing import Literal

from launcher.config.schema.optimization import Optimizer
from launcher.config.schema.root import Config
from trainers.schema.base import Section, option, rule, setting


@option("optimizer/sgd")
class SGD(Optimizer):
    momentum: float = setting("Momentum factor.", ge=0, lt=1)
    dampening: float = setting("Share of the gradient that the momentum leaves out.", ge=0, lt=1)
    nesterov: bool = setting("Use Nesterov momentum.")

    @rule
    def nesterov_has_momentum(self, config: Config) -> Iterator[str]:
        if self.nesterov and (not self.momentum or self.dampening):
            yield "optimizer.nesterov: needs optimizer.momentum above 0, and no dampening."


@option("optimizer/lamb")
class Adaptive(Optimizer):
    betas: tuple[float, float] = setting("Decay rates of the first and second moments.", ge=0, lt=1)
    eps: float = setting("Added to the denominator, for numerical stability.", gt=0)


@option("optimizer/adam", "optimizer/adamw")
class Adam(Adaptive):
    amsgrad: bool = setting("Divide by the largest second moment so far, as AMSGrad does.")


@option("optimizer/novograd")
class NovoGrad(Adam):
    grad_averaging: bool = setting("Multiply the gradient by 1 − betas[0] in the first moment.")


class AdamWBesideMuon(Section):
    lr: float | None = setting(
        "Peak learning rate of all that is not a hidden matrix. Default: optimizer.lr.", gt=0
    )
    betas: tuple[float, float] = setting("Decay rates of AdamW's two moments.", ge=0, lt=1)
    eps: float = setting("Added to AdamW's denominator, for numerical stability.", gt=0)


@option("optimizer/muon")
class Muon(Optimizer):
    momentum: float = setting("Momentum factor.", ge=0, lt=1)
    nesterov: bool = setting("Use Nesterov momentum.")
    ns_steps: int = setting("Newton-Schulz iterations that orthogonalize an update.", ge=1, lt=100)
    adjust_lr_fn: Literal["match_rms_adamw", "original"] = setting(
        "How a matrix's shape scales its learning rate. With match_rms_adamw, a rate that suits "
        "AdamW suits Muon too."
    )
    adamw: AdamWBesideMuon
