"""The options of the `scheduler` group."""

from collections.abc import Iterator
from itertools import pairwise

from launcher.config.schema.root import Config
from trainers.duration import Duration
from trainers.schema.base import Component, option, rule, setting
from trainers.schema.field_types import Length, Period


@option("scheduler/constant")
class Schedule(Component):
    """Our schedules have none of the keys of `Scheduler`, which are for torch's."""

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


class Steps(Schedule):
    gamma: float = setting("Multiplies the learning rate at each drop.", gt=0, le=1)


@option("scheduler/exponential")
class Exponential(Decay, Steps):
    every: Period = setting("Time between two drops of the learning rate.")


@option("scheduler/piecewise")
class Piecewise(Steps):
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
