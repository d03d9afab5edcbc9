"""Sets the learning rate for each step, by one of our schedules or by torch's schedulers."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch.optim import Optimizer

from trainers.duration import Timeline
from trainers.errors import InputError, suggest
from trainers.optim.optimizers import Optimizers, needs_arguments


class Scheduler:
    """Passes the rate `schedule(step)` to the optimizers. It has no state.

    Attributes:
        monitor: The validation score that the rate follows, if any.
        scores: The values of that score so far.
    """

    monitor: str | None = None

    def __init__(self, optimizers: Optimizers, schedule: Callable[[int], float]) -> None:
        self._optimizers, self._schedule = optimizers, schedule
        self.scores: list[float] = []

    def apply(self, step: int) -> None:
        """Set the optimizers' rates for this step."""
        self._optimizers.set_lr(self._schedule(step))

    def check_monitor(self, scores: Mapping[str, float]) -> None:
        """Refuse a `monitor` that is not among a validation's scores."""
        if self.monitor and self.monitor not in scores:
            hint = suggest(self.monitor, scores) if scores else "Give it validation data."
            raise InputError(
                f"scheduler.monitor: this run has no validation score {self.monitor}. {hint}"
            )

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from `state_dict`."""

    def fork(self, state: dict[str, Any]) -> None:
        """Take from another run's state only what can't follow from this run's settings."""


class TorchScheduler(Scheduler):
    """Steps a torch scheduler for each optimizer, every `interval` steps or on each new score.

    A scheduler catches up with the run in `apply`. So a new one, as in a fork, goes through the
    steps so far under its own settings.
    """

    def __init__(
        self,
        optimizers: Optimizers,
        build: Callable[[Optimizer], Any],
        interval: int = 1,
        monitor: str | None = None,
    ) -> None:
        self._optimizers, self._build, self._interval = optimizers, build, interval
        self.monitor, self.scores = monitor, []
        self._schedulers: dict[str, Any] = {}
        self._calls: dict[str, int] = {}
        self._scheduled: dict[str, Optimizer] = {}
        trained = [group for group in optimizers.groups if group.scale]
        # Self-updating modules follow the rate and the momentum of this group.
        self._reference = next((group for group in trained if group.is_default), trained[0])
        self._initial_momentum, self._cycles_momentum = self._momentum(), False
        self._build_missing()
        scales = {each.scale for each in trained}
        rates = {float(each.group["lr"]) for each in trained}
        if len(scales) > 1 and len(rates) == 1 and rates != {0}:
            raise InputError(
                "scheduler: its settings give all groups the same rate, in place of their own. "
                "Leave out scheduler.max_lr and scheduler.base_lr."
            )

    def apply(self, step: int) -> None:
        self._build_missing()
        due = len(self.scores) if self.monitor else step // self._interval
        for name, scheduler in self._schedulers.items():
            for call in range(self._calls[name], due):
                if self.monitor:
                    scheduler.step(self.scores[call])
                else:
                    scheduler.step()
                self._calls[name] += 1
        self._optimizers.set_module_lr(float(self._reference.group["lr"]) / self._reference.scale)
        momentum = self._momentum()
        if momentum != self._initial_momentum:
            self._cycles_momentum = True
        if self._cycles_momentum and momentum is not None:
            self._optimizers.set_module_momentum(momentum)

    def state_dict(self) -> dict[str, Any]:
        self._build_missing()
        states = {name: scheduler.state_dict() for name, scheduler in self._schedulers.items()}
        return {"monitor": self.monitor, "scores": self.scores, "calls": self._calls, "of": states}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._build_missing()
        self.scores, self._calls = state["scores"], self._calls | state["calls"]
        for name, saved in state["of"].items():
            self._schedulers[name].load_state_dict(saved)

    def fork(self, state: dict[str, Any]) -> None:
        self._build_missing()
        self.scores = state["scores"] if state and state["monitor"] == self.monitor else []

    def _build_missing(self) -> None:
        """Build schedulers for new optimizers, which come with parameters that are unfrozen."""
        optimizers = self._optimizers.by_name
        if self._scheduled == optimizers:
            return
        for name, optimizer in optimizers.items():
            if self._scheduled.get(name) is not optimizer:
                self._schedulers[name], self._calls[name] = self._build(optimizer), 0
                self._check_takes_score(self._schedulers[name])
                # A skipped step counts too, so torch's warning about the order doesn't apply.
                optimizer._opt_called = True  # type: ignore[attr-defined]
        self._scheduled = dict(optimizers)
        self._schedulers = {name: self._schedulers[name] for name in optimizers}

    def _check_takes_score(self, scheduler: Any) -> None:
        needs_score, name = needs_arguments(scheduler.step), type(scheduler).__name__
        if needs_score and not self.monitor:
            raise InputError(f"scheduler.monitor: {name} follows a score. Name one, as val/loss.")
        if self.monitor and not needs_score:
            raise InputError(f"scheduler.monitor: {name} follows no score. Leave this out.")

    def _momentum(self) -> float | None:
        group = self._reference.group
        return group["betas"][0] if "betas" in group else group.get("momentum")


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """A rate that warms up, holds, and then decays as a subclass says. The formulas are NeMo's."""

    timeline: Timeline
    warmup: str | int = 0
    hold: str | int = 0
    min_lr: float = 0.0
    start_step: int = 0
    reference_batch: int | None = None

    def __call__(self, step: int, lr: float) -> float:
        """Return the rate of update number `step`, counted from 0, given the optimizer's `lr`."""
        if self.reference_batch:
            lr *= self.timeline.global_batch / self.reference_batch
        return self._rate(step + self.start_step, lr, self._warmup_steps)

    @cached_property
    def _warmup_steps(self) -> int:
        return self.timeline.steps(self.warmup)

    @cached_property
    def _hold_steps(self) -> int:
        return self.timeline.steps(self.hold)

    def _rate(self, t: int, peak: float, warmup: int) -> float:
        start = warmup + self._hold_steps
        if t < warmup:
            return peak * (t + 1) / (warmup + 1)
        if t > self.timeline.total_steps:
            return self.min_lr
        return peak if t < start else self._decay(t, start, peak)

    def _decay(self, t: int, start: int, peak: float) -> float:
        raise NotImplementedError

    def _progress(self, t: int, start: int) -> float:
        return (t - start) / max(1, self.timeline.total_steps - start)


class Constant(Schedule):
    def _decay(self, t: int, start: int, peak: float) -> float:
        return peak


class Cosine(Schedule):
    def _decay(self, t: int, start: int, peak: float) -> float:
        remaining = (1 + math.cos(math.pi * self._progress(t, start))) / 2
        return self.min_lr + (peak - self.min_lr) * remaining


class Linear(Schedule):
    def _decay(self, t: int, start: int, peak: float) -> float:
        return self.min_lr + (peak - self.min_lr) * (1 - self._progress(t, start))


@dataclass(frozen=True, kw_only=True)
class Polynomial(Schedule):
    power: float

    def _decay(self, t: int, start: int, peak: float) -> float:
        return self.min_lr + (peak - self.min_lr) * (1 - self._progress(t, start)) ** self.power


@dataclass(frozen=True, kw_only=True)
class Piecewise(Schedule):
    boundaries: list[str | int]
    gamma: float

    def _decay(self, t: int, start: int, peak: float) -> float:
        drops = sum(self.timeline.steps(boundary) <= t for boundary in self.boundaries)
        return max(self.min_lr, peak * self.gamma**drops)


@dataclass(frozen=True, kw_only=True)
class Exponential(Schedule):
    gamma: float
    every: str | int

    def _decay(self, t: int, start: int, peak: float) -> float:
        drops = (t - start) // max(1, self.timeline.steps(self.every))
        return max(self.min_lr, peak * self.gamma**drops)


class InverseSqrt(Schedule):
    def _decay(self, t: int, start: int, peak: float) -> float:
        return peak * math.sqrt((start + 1) / (t + 1))


@dataclass(frozen=True, kw_only=True)
class Noam(Schedule):
    d_model: int | None

    def _rate(self, t: int, peak: float, warmup: int) -> float:
        update, warmup = max(t, 1), max(warmup, 1)
        factor = self.d_model**-0.5 if self.d_model else math.sqrt(warmup)
        rate = peak * factor * min(update**-0.5, update * warmup**-1.5)
        return max(rate, self.min_lr) if update > warmup else rate
