"""Where a run stands, and how it is judged."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Objective:
    """The metric that ranks a run's steps, and whether its "max" or its "min" is best."""

    name: str
    mode: str

    def beats(self, value: float, best: float | None) -> bool:
        """Return whether a value is finite, and better than the best so far."""
        if not math.isfinite(value):
            return False
        return best is None or (value > best if self.mode == "max" else value < best)


@dataclass
class Progress:
    """The loop's whole state, beside weights. Random state follows from `step` and the seed."""

    step: int = 0
    samples: int = 0
    tokens: int = 0  # the sum of what the task counts
    events: int = 0  # lines in metrics.jsonl
    metrics: dict[str, float] = field(default_factory=dict)  # the last value of each
    totals: dict[str, list[float]] = field(default_factory=dict)  # sum and weight, for log lines
    skipped: int = 0  # steps, since the last log line
    failures: int = 0  # non-finite steps in a row that a lower loss scale can't cure
    damaged: dict[str, str] = field(default_factory=dict)  # training samples that were skipped
    best_value: float | None = None
    best_step: int | None = None
    stale: int = 0  # evaluations since the best
    stopped: bool = False  # a callback has asked to finish

    def count_step(
        self, samples: int, values: Mapping[str, float], weight: float, applied: bool
    ) -> None:
        """Add a step. `values` are its means, and `weight` is its sum of `Task.count`."""
        self.step += 1
        self.samples += samples
        self.tokens += round(weight)
        if applied:
            self.failures = 0
        else:
            self.skipped += 1
        for name, value in values.items():
            total = self.totals.setdefault(name, [0.0, 0.0])
            if math.isfinite(value):
                total[0] += value * weight
                total[1] += weight

    def take_means(self) -> dict[str, float]:
        """Return the weighted means of the finite values since the last call."""
        totals, self.totals = self.totals, {}
        return {name: sum_ / n if n else math.nan for name, (sum_, n) in totals.items()}
