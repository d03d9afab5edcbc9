"""The options of the groups `amp`, `optimizer`, `scheduler` and `tracker`."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Literal

from launcher.config.schema.root import Amp, Config, Optimizer, TrackerSection
from trainers.duration import Duration
from trainers.schema.base import Component, Section, option, rule, setting
from trainers.schema.field_types import Length, Period


@option("amp/fp32")
class Fp32(Amp):
    pass


@option("amp/bf16")
class MixedPrecision(Amp):
    level: Literal["O1", "O2"] = setting(
        "O1 is autocast. O2 also stores half-precision weights, with fp32 master copies.",
        inference="predict",
    )
    force_half: list[str] = setting(
        "Torch functions, or globs of modules, to run in half precision.", inference="predict"
    )
    force_fp32: list[str] = setting(
        "Torch functions, or globs of modules, to run in fp32.", inference="predict"
    )

    @rule
    def lists_do_not_overlap(self, config: Config) -> Iterator[str]:
        for entry in sorted(set(self.force_half) & set(self.force_fp32)):
            yield f"amp.force_half: {entry} is in amp.force_fp32 too. Keep it in one of them."


@option("amp/auto", "amp/fp16")
class LossScaling(MixedPrecision):
    init_scale: float = setting("The loss scale at the start of training.", gt=0)
    max_scale: float = setting("The loss scale never grows past this.", gt=0)
    dynamic: bool = setting("Adapt the loss scale to overflows. If false, it stays at init_scale.")
    growth_interval: int = setting("Steps without overflow before the loss scale grows.", ge=1)
    growth_factor: float = setting(
        "Multiplies the loss scale after growth_interval steps without overflow.", gt=1
    )
    backoff_interval: int = setting("Overflows in a row before the loss scale falls.", ge=1)
    backoff_factor: float = setting(
        "Multiplies the loss scale after backoff_interval overflows.", gt=0, lt=1
    )

    @rule
    def scale_is_under_its_cap(self, config: Config) -> Iterator[str]:
        if self.init_scale > self.max_scale:
            yield (
                f"amp.init_scale: {self.init_scale:g} is above amp.max_scale, "
                f"{self.max_scale:g}. Lower the one or raise the other."
            )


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


@option("scheduler/constant")
class Schedule(Component):
    """The keys that all of our schedules have, in place of those of `Scheduler`."""

    warmup: Length = setting("Length of the linear rise to the peak learning rate.")
    min_lr: float = setting("Learning rate at the end of the decay, and past the end.", ge=0)
    start_step: int = setting("Begin this many steps into the schedule.", ge=0)
    reference_batch: int | None = setting(
        "Scale the learning rate by the global batch size divided by this.", ge=1
    )

    @rule
    def min_lr_is_below_the_peak(self, config: Config) -> Iterator[str]:
        if self.reference_batch is None and self.min_lr > (peak := config.optimizer.lr):
            yield f"scheduler.min_lr: {self.min_lr} is above optimizer.lr, {peak}. Lower it."

    @rule
    def warmup_fits_the_run(self, config: Config) -> Iterator[str]:
        warmup = Duration.parse(self.warmup)
        if warmup.unit == "%" and warmup.amount > 100:
            yield f"scheduler.warmup: {self.warmup} is longer than the run. Shorten it."


@option("scheduler/cosine", "scheduler/linear", "scheduler/inverse_sqrt")
class Decay(Schedule):
    hold: Length = setting("How long the learning rate stays at its peak after the warm-up.")


@option("scheduler/polynomial")
class Polynomial(Decay):
    power: float = setting("Exponent of the polynomial.", gt=0)


class StepDecay(Schedule):
    gamma: float = setting("Multiplies the learning rate at each drop.", gt=0, le=1)


@option("scheduler/exponential")
class Exponential(Decay, StepDecay):
    every: Period = setting("Time between two drops of the learning rate.")


@option("scheduler/piecewise")
class Piecewise(StepDecay):
    boundaries: list[Length] = setting("Where the learning rate drops, counted from step 0.")

    @rule
    def boundaries_rise(self, config: Config) -> Iterator[str]:
        for earlier, later in pairwise(map(Duration.parse, self.boundaries)):
            if earlier.unit == later.unit and earlier.amount >= later.amount:
                yield "scheduler.boundaries: each must be later than the one before."


@option("scheduler/noam")
class Noam(Schedule):
    d_model: int | None = setting(
        "Divide the learning rate by the square root of this. Default: peak at optimizer.lr.", ge=1
    )


@option("tracker/tensorboard")
class TensorBoard(TrackerSection):
    pass


@option("tracker/wandb")
class WeightsAndBiases(TrackerSection):
    entity: str | None = setting("The W&B user or team. Default: that of your W&B account.")
    project: str | None = setting("The W&B project to log to.")


@option("tracker/mlflow")
class MLflow(TrackerSection):
    extra = "mlflow"
    uri: str | None = setting(
        "The MLflow server or database. Default: $MLFLOW_TRACKING_URI, or sqlite:///mlflow.db."
    )
    experiment: str | None = setting(
        "The MLflow experiment, which is created if needed. Default: $MLFLOW_EXPERIMENT_NAME, or "
        "Default."
    )
