"""Learning rates as pure functions of the step. The formulas are NeMo's."""

import math
from dataclasses import dataclass

from trainers.duration import Timeline


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """Warm up, hold, then decay as the subclass says."""

    timeline: Timeline
    warmup: str | int = 0
    hold: str | int = 0
    min_lr: float = 0.0
    start_step: int = 0
    reference_batch: int | None = None

    def __call__(self, step: int, lr: float) -> float:
        """The rate of update number `step`, counted from 0, given the optimizer's `lr`."""
        if self.reference_batch:
            lr *= self.timeline.global_batch / self.reference_batch
        return self._rate(step + self.start_step, lr, self.timeline.steps(self.warmup))

    def _rate(self, t: int, peak: float, warmup: int) -> float:
        start = warmup + self.timeline.steps(self.hold)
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
