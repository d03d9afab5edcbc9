"""Lengths of training, such as `20epochs`, and their conversion to steps."""

import math
import re
from dataclasses import dataclass
from fractions import Fraction
from functools import cache

from trainers.errors import InputError

_PATTERN = re.compile(r"((?:\d{1,18}\.?\d{0,18}|\.\d{1,18})(?:e[+-]?\d{1,2})?) *([a-z]*|%)", re.A)
_UNITS = {"": "steps", "%": "%"} | {
    spelling: unit for unit in ("steps", "epochs", "samples") for spelling in (unit, unit[:-1])
}
_SECONDS = {"s": 1, "min": 60, "h": 3600}


@dataclass(frozen=True)
class Duration:
    amount: Fraction
    unit: str  # steps, epochs, samples, % or seconds

    @classmethod
    def parse(cls, value: str | int) -> "Duration":
        match = _PATTERN.fullmatch(str(value).strip().lower().replace("_", ""))
        if match and match[2] in _SECONDS:
            return cls(Fraction(match[1]) * _SECONDS[match[2]], "seconds")
        if match and match[2] in _UNITS:
            amount, unit = Fraction(match[1]), _UNITS[match[2]]
            if amount.denominator == 1 or unit in ("epochs", "%"):
                return cls(amount, unit)
        raise InputError(f"{value!r} is not a duration such as 500steps, 20epochs or 10%.")

    @property
    def is_time(self) -> bool:
        return self.unit == "seconds"


@dataclass(frozen=True)
class Timeline:
    """The sizes of one run. An epoch is the whole global batches that the data holds."""

    global_batch: int
    epoch_steps: int
    total_steps: int

    @classmethod
    def of(cls, duration: str, samples: int, global_batch: int) -> "Timeline":
        if samples < global_batch:
            raise InputError(
                f"trainer.batch_size: the global batch is {global_batch}, but there are only "
                f"{samples} training samples. Lower trainer.batch_size or trainer.accumulate."
            )
        epoch_steps = samples // global_batch
        total_steps = cls(global_batch, epoch_steps, 0).steps(duration)
        if total_steps == 0 and Duration.parse(duration).amount:
            raise InputError(f"trainer.duration: {duration} is less than one step. Lengthen it.")
        return cls(global_batch, epoch_steps, total_steps)

    @cache  # noqa: B019 (a schedule asks in every step, and a process has few timelines)
    def steps(self, length: str | int) -> int:
        duration = Duration.parse(length)
        if duration.unit == "samples":
            return math.ceil(duration.amount / self.global_batch)
        if duration.unit == "%":
            return math.floor(duration.amount * self.total_steps / 100)
        return math.floor(duration.amount * {"steps": 1, "epochs": self.epoch_steps}[duration.unit])


class Interval:
    """Says when something recurs: at multiples of a step count, or after some time."""

    def __init__(self, every: str | int | None, timeline: Timeline) -> None:
        self._steps, self._seconds, self._last_time = 0, math.inf, 0.0
        if every is not None and (duration := Duration.parse(every)).is_time:
            self._seconds = float(duration.amount)
        elif every is not None:
            self._steps = max(1, timeline.steps(every))

    def due(self, step: int, elapsed: float) -> bool:
        if elapsed - self._last_time >= self._seconds:
            self._last_time = elapsed
            return True
        return self._steps > 0 and step % self._steps == 0

    def past(self, step: int) -> bool:
        return 0 < self._steps <= step

    def first_reached(self, step: int, elapsed: float) -> bool:
        return step == self._steps or elapsed >= self._seconds
