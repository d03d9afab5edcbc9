"""Hydra's sweep syntax: the values that each override stands for."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from hydra.core.override_parser.types import Glob

from launcher.config.overrides import Override, parse_with_hydra, split_items
from launcher.config.schema import SETTINGS
from launcher.config.search_path import SearchPath
from launcher.errors import ConfigError

MAX_JOBS = 10_000
_FUNCTION = re.compile(r"(choice|range|interval|glob|tag|sort|shuffle|int|float|str|bool)\(.*\)")


@dataclass(frozen=True)
class Span:
    """Numbers for a search to draw from."""

    low: float
    high: float
    log: bool
    whole: bool


@dataclass(frozen=True)
class Axis:
    override: Override
    values: Sequence[str] | Span
    swept: bool = True
    #: How many earlier axes have the same key.
    repeat: int = 0

    @property
    def key(self) -> str:
        return self.override.key

    @property
    def name(self) -> str:
        """Unlike the key, this belongs to only one axis of a sweep."""
        return f"{self.key} ({self.repeat + 1})" if self.repeat else self.key

    @property
    def has_dicts(self) -> bool:
        return any(str(value).startswith("{") for value in self.probes)

    @property
    def probes(self) -> Sequence[object]:
        """The values, or the two ends of a span."""
        return [self.values.low, self.values.high] if isinstance(self.values, Span) else self.values

    def at(self, value: object) -> str:
        """The override that sets one of the values."""
        return str(replace(self.override, text=str(value)) if self.swept else self.override)


def read_axes(arguments: Sequence[str], search_path: SearchPath) -> list[Axis]:
    """The last override with the same key and prefix wins, except that dicts merge, as in a job."""
    axes: list[Axis] = []
    problems = []
    for argument in arguments:
        try:
            axis = _axis(Override.parse(argument), search_path)
        except ConfigError as error:
            problems += error.problems
            continue
        same_key = [other for other in axes if other.key == axis.key]
        earlier = [other for other in same_key if other.override.prefix == axis.override.prefix]
        if earlier and not (earlier[-1].has_dicts and axis.has_dicts):
            axes[axes.index(earlier[-1])] = replace(axis, repeat=earlier[-1].repeat)
        else:
            axes.append(replace(axis, repeat=len(same_key)))
    if problems:
        raise ConfigError(*problems)
    return axes


def too_many(count: float) -> ConfigError:
    return ConfigError(
        f"This sweep has {count:,.0f} jobs, and the limit is {MAX_JOBS:,}. "
        "Use fewer values, or search with sweep.trials=N and interval(…)."
    )


def _axis(override: Override, search_path: SearchPath) -> Axis:
    text = override.text or ""
    # Split here, so that each value keeps its spelling and needs no quotes.
    if len(items := split_items(text)) > 1:
        return _swept(override, items)
    if not _FUNCTION.fullmatch(text):
        return Axis(override, [text], swept=False)
    parsed = parse_with_hydra(f"key={text}")
    if parsed is None:
        raise ConfigError(f"{override}: Hydra can't read this. Quote it if it is plain text.")
    sweep: Any = parsed.value()
    if not parsed.is_sweep_override():
        return Axis(override, [text], swept=False)
    if isinstance(sweep, Glob):
        return _swept(override, sweep.filter(search_path.options(override.key.partition("@")[0])))
    if parsed.is_interval_sweep():
        known = SETTINGS.get(override.key)
        is_whole = known is not None and known.type.expected.startswith("a whole number")
        whole = isinstance(sweep.start, int) or is_whole
        span = Span(sweep.start, sweep.end, "log" in sweep.tags, whole)
        if not 0 < span.high - span.low < math.inf or (span.log and span.low <= 0):
            raise ConfigError(f"{override}: an interval must rise, and be above 0 to be log.")
        return _swept(override, span)
    if parsed.is_range_sweep():
        count = (sweep.stop - sweep.start) / sweep.step if sweep.step else math.inf
        if not count <= MAX_JOBS:
            raise too_many(count)
    return _swept(override, list(parsed.sweep_string_iterator()))


def _swept(override: Override, values: Sequence[str] | Span) -> Axis:
    if not values:
        raise ConfigError(f"{override}: this gives no values.")
    if override.key in ("output_dir", "expect") or override.key.startswith(
        ("sweep.", "hydra.", "hydra/")
    ):
        if override.key.startswith("hydra.sweeper.params."):
            return Axis(override, [override.text or ""], swept=False)
        raise ConfigError(f"{override}: the whole sweep shares this. Quote it if it is one value.")
    return Axis(override, values)
