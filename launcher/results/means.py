"""Averages the runs that differ only in some keys, such as their seed."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from launcher.config.tree import select
from launcher.results.comparison import Settings
from launcher.results.ranking import Entry, Ranking

_FOLD = "dataset.fold"
#: The keys that are averaged over unless the user names others, and what a title calls them.
REPEATS = {"seed": "seeds", _FOLD: "folds"}


class Mean(NamedTuple):
    value: float | None
    deviation: float | None  # the sample standard deviation
    samples: int


@dataclass
class Group:
    """The runs that agree on everything that can change a result, but for the averaged keys."""

    settings: Settings
    #: The runs for each value of the averaged keys. A seed that was run twice is one sample.
    samples: list[list[Entry]]
    #: How many samples there are once all have finished, including folds that nobody has run.
    expected: int

    @property
    def finished(self) -> int:
        return sum(any(entry.is_finished for entry in runs) for runs in self.samples)

    def mean(self, metric: str) -> Mean:
        """Return the mean over the finished runs that have a finite value for the metric."""
        values = []
        for runs in self.samples:
            found = (entry.metrics.get(metric) for entry in runs if entry.is_finished)
            if finite := [value for value in found if value is not None]:
                values.append(statistics.fmean(finite))
        return Mean(
            statistics.fmean(values) if values else None,
            statistics.stdev(values) if len(values) > 1 else None,
            len(values),
        )


@dataclass
class Means:
    """A ranking's groups, best first."""

    ranking: Ranking
    over: list[str]  # the averaged keys
    keys: list[str]  # those that tell the groups apart
    groups: list[Group]

    @property
    def title(self) -> str:
        return "Over " + " and ".join(REPEATS.get(key, key) for key in self.over)

    @property
    def has_repeats(self) -> bool:
        return any(len(group.samples) > 1 for group in self.groups)

    @property
    def input_note(self) -> str:
        names = ", ".join(key for key in self.ranking.input_keys if key in self.keys)
        if not names:
            return ""
        return f"These runs had different inputs ({names}), so they are not averaged together."


def average_runs(ranking: Ranking, over: Sequence[str] = ()) -> Means:
    """Group a ranking's runs. One whose config can't be read belongs to no group."""
    averaged = list(dict.fromkeys(over or REPEATS))
    keys = [key for key in ranking.result_keys if key not in averaged]
    entries = [entry for entry in ranking.entries if entry.row.config]
    groups = [_group(runs, keys, averaged) for runs in _split(entries, keys)]
    if objective := ranking.objective:
        groups.sort(key=lambda group: objective.cost(group.mean(objective.name).value))
    return Means(ranking, [key for key in averaged if over or key in ranking.keys], keys, groups)


def _group(entries: list[Entry], keys: list[str], averaged: list[str]) -> Group:
    samples = _split(entries, averaged)
    expected = len(samples)
    folds = select(entries[0].row.config, "dataset.folds")
    if _FOLD in averaged and isinstance(folds, int):
        others = [key for key in averaged if key != _FOLD]
        expected = max(expected, folds * len(_split(entries, others)))
    settings = {key: value for key, value in entries[0].settings.items() if key in keys}
    return Group(settings, samples, expected)


def _split(entries: list[Entry], keys: list[str]) -> list[list[Entry]]:
    """Return the runs for each combination of these keys' values."""
    alike = defaultdict(list)
    for entry in entries:
        alike[repr([entry.settings.get(key, ...) for key in keys])].append(entry)
    return list(alike.values())
