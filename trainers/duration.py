"""Lengths of training, such as `20epochs`: their conversion to steps, and recurring intervals."""

import math
import re
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cache

from trainers.errors import InputError

_PATTERN = re.compile(r"((?:\d{1,18}\.?\d{0,18}|\.\d{1,18})(?:e[+-]?\d{1,2})?) *([a-z]*|%)", re.A)
_UNITS = {"": "steps", "%": "%"} | {
    spelling: unit
    for unit in ("steps", "epochs", "samples", "tokens")
    for spelling in (unit, unit[:-1])
}
_SECONDS = {"s": 1, "min": 60, "h": 3600}


@dataclass(frozen=True)
class Duration:
    """A length as a user gives it, such as `500steps`, `10%` or `2h`."""

    amount: Fraction
    unit: str  # steps, epochs, samples, tokens, % or seconds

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


def check_batch(samples: int | None, global_batch: int) -> None:
    """Refuse a global batch that is larger than the data."""
    if samples is not None and samples < global_batch:
        raise InputError(
            f"trainer.batch_size: the global batch is {global_batch}, but there are only "
            f"{samples} training samples. Lower trainer.batch_size or trainer.accumulate."
        )


@dataclass(frozen=True)
class Timeline:
    """The sizes of one run. An epoch is the whole global batches that the data holds.

    Tokens are what the task counts. Where their number differs from step to step, a run that is
    measured in them ends when it has seen them, and `total_steps` is an estimate.
    """

    global_batch: int
    epoch_steps: int  # 0 for a stream of unknown length
    total_steps: int
    step_tokens: int = 0  # on average; 0 if no length is given in tokens
    total_tokens: int = 0

    @classmethod
    def of(
        cls, duration: str, samples: int | None, global_batch: int, step_tokens: int = 0
    ) -> "Timeline":
        """Return the timeline of a run of this length. `samples` is None for an unsized stream."""
        check_batch(samples, global_batch)
        sizes = cls(global_batch, (samples or 0) // global_batch, 0, step_tokens)
        length, total_steps = Duration.parse(duration), sizes.steps(duration)
        if total_steps == 0 and length.amount:
            raise InputError(f"trainer.duration: {duration} is less than one step. Lengthen it.")
        total_tokens = int(length.amount) if length.unit == "tokens" else 0
        return replace(sizes, total_steps=total_steps, total_tokens=total_tokens)

    @cache  # noqa: B019 (a schedule asks in every step, and a process has few timelines)
    def steps(self, length: str | int) -> int:
        """Convert a duration to a number of steps."""
        duration = Duration.parse(length)
        if duration.unit in ("samples", "tokens"):
            per_step = self.global_batch if duration.unit == "samples" else self.step_tokens
            return math.ceil(duration.amount / per_step)
        if duration.unit == "%":
            return math.floor(duration.amount * self.total_steps / 100)
        if duration.unit == "epochs" and not self.epoch_steps:
            raise InputError(
                f"{length}: the stream has no __len__, and so no epochs. Give trainer.duration "
                "and the other lengths in steps, samples or tokens."
            )
        return math.floor(duration.amount * {"steps": 1, "epochs": self.epoch_steps}[duration.unit])

    def position(self, step: int, tokens: int) -> int:
        """Return the step of the schedule that a run has reached. At `total_steps` it is over."""
        if not self.total_tokens:
            return step
        if tokens >= self.total_tokens:
            return self.total_steps
        return tokens // self.step_tokens


class Interval:
    """Says when something recurs: every so many steps or tokens, or after some time."""

    def __init__(self, every: str | int | None, timeline: Timeline) -> None:
        self._steps, self._seconds, self._last_time = 0, math.inf, 0.0
        self._tokens = 0
        if every is None:
            return
        if (duration := Duration.parse(every)).is_time:
            self._seconds = float(duration.amount)
        elif duration.unit == "tokens":
            self._tokens = int(duration.amount)
        else:
            self._steps = max(1, timeline.steps(every))

    def due(self, step: int, elapsed: float, tokens: range = range(0)) -> bool:
        """Return whether it recurs at this step, which took the run through the range `tokens`."""
        if elapsed - self._last_time >= self._seconds:
            self._last_time = elapsed
            return True
        if self._tokens:
            return tokens.start // self._tokens < tokens.stop // self._tokens
        return self._steps > 0 and step % self._steps == 0

    def past(self, step: int, tokens: int = 0) -> bool:
        """Return whether the run has already reached the end of the first interval."""
        return 0 < self._steps <= step or 0 < self._tokens <= tokens

    def first_reached(self, step: int, elapsed: float, tokens: range = range(0)) -> bool:
        """Return whether the first interval ends with this step."""
        by_tokens = tokens.start < self._tokens <= tokens.stop
        return step == self._steps or by_tokens or elapsed >= self._seconds
