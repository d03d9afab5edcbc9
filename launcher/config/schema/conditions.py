"""The conditions of `expect`, such as val/loss<=0.5."""

import math
import operator
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass

from launcher.errors import ConfigError
from trainers.errors import suggest

_COMPARISONS = {
    ">=": operator.ge,
    "<=": operator.le,
    "==": operator.eq,
    ">": operator.gt,
    "<": operator.lt,
}
_CONDITION = re.compile(rf"\s*([^<>=!]*[^<>=!\s])\s*({'|'.join(_COMPARISONS)})([^<>=]+)")

#: As in run.json, None stands for a value that is not finite.
Metrics = Mapping[str, float | None]


@dataclass(frozen=True)
class Condition:
    metric: str
    comparison: str
    bound: float

    @classmethod
    def parse(cls, text: str) -> "Condition":
        match = _CONDITION.fullmatch(text)
        with suppress(ValueError):  # the bound may be no number
            if match and math.isfinite(float(match[3])):
                return cls(match[1], match[2], float(match[3]))
        raise ValueError(
            f"expect: can't read the condition {text!r}. Write a metric, one of "
            f"{' '.join(_COMPARISONS)}, and a number. Quote it for the shell, as in "
            "'expect=[val/loss<=0.5]'."
        )

    def why_unmet(self, metrics: Metrics) -> str | None:
        """Return why the metrics fail this condition, or None if they meet it."""
        if self.metric not in metrics:
            return no_such_metric(self.metric, metrics)
        value = metrics[self.metric]
        if value is None or not math.isfinite(value):
            return f"{self.metric} is not finite."
        if _COMPARISONS[self.comparison](value, self.bound):
            return None
        short = f"{value:.6g}"
        return f"{self.metric} is {value if float(short) == self.bound else short}."


def syntax_errors(conditions: Iterable[str]) -> Iterator[str]:
    for text in conditions:
        try:
            Condition.parse(text)
        except ValueError as error:
            yield str(error)


def metrics_in(conditions: Iterable[str]) -> list[str]:
    return [Condition.parse(text).metric for text in conditions]


def unmet(conditions: Iterable[str], metrics: Metrics) -> tuple[str, ...]:
    """Return a sentence for each condition that fails."""
    causes = ((text, Condition.parse(text).why_unmet(metrics)) for text in conditions)
    return tuple(f"Expected {text.strip()}, but {cause}" for text, cause in causes if cause)


def refuse_unknown_metrics(conditions: Iterable[str], known: Collection[str]) -> None:
    if unknown := [name for name in metrics_in(conditions) if name not in known]:
        raise ConfigError(*(f"expect: {no_such_metric(name, known)}" for name in unknown))


def no_such_metric(name: str, known: Iterable[str]) -> str:
    known = list(known)
    hint = f"Did you mean val/{name}?" if f"val/{name}" in known else suggest(name, known)
    return f"there is no metric {name}. {hint if known else ''}".rstrip()
