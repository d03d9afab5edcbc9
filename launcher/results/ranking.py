"""Puts runs in order of their objective, and averages them over seeds."""

import os
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from launcher.results.comparison import Settings, differing_runs, is_bookkeeping
from launcher.results.rows import RunRow


class RankedObjective(NamedTuple):
    """The objective by which a ranking is ordered, as the runs' records name it."""

    name: str
    mode: str

    def cost(self, score: float | None) -> float:
        """Return a sort key that puts the best score first, and a missing one last."""
        if score is None:
            return float("inf")
        return -score if self.mode == "max" else score


@dataclass
class Entry:
    """A run in a ranking."""

    row: RunRow
    name: str  # the folder's path, without the part that all runs share
    settings: Settings
    score: float | None  # the objective's value; until the run has one, its latest score
    is_final: bool
    rank: int | None = None  # equal scores share a rank


@dataclass
class Average:
    """The mean score of the runs that differ only in their seed."""

    settings: Settings
    mean: float
    deviation: float | None  # the sample standard deviation
    seeds: int
    seeds_tried: int
    entries: list[Entry]


@dataclass
class Ranking:
    """The runs that share an objective, best first."""

    objective: RankedObjective | None
    keys: list[str]  # of the settings and the inputs that differ
    input_keys: list[str]
    entries: list[Entry]

    @property
    def title(self) -> str:
        if not self.objective:
            return "Runs without an objective"
        end = "highest" if self.objective.mode == "max" else "lowest"
        return f"Ranked by {self.objective.name}, {end} first"

    @property
    def swept_keys(self) -> list[str]:
        """The keys on which runs must agree to be averaged."""
        return [
            key
            for key in self.keys
            if key in self.input_keys or (key != "seed" and not is_bookkeeping(key))
        ]

    @property
    def input_note(self) -> str:
        if not self.input_keys:
            return ""
        names = ", ".join(self.input_keys)
        return f"These runs had different inputs ({names}), so they are not averaged together."

    @property
    def errors(self) -> list[tuple[str, str]]:
        """The name of each run that has an error, with its cause on one line."""
        rows = {entry.name: entry.row for entry in self.entries}
        causes = {k: x.record.get("error") or " ".join(x.unmet or ()) for k, x in rows.items()}
        return [(name, " ".join(cause.split())) for name, cause in causes.items() if cause]

    def averages(self) -> list[Average]:
        """Return the means over seeds, best first, or nothing if no settings had several."""
        if not self.objective or "seed" not in self.keys:
            return []
        keys, cost = self.swept_keys, self.objective.cost
        alike = defaultdict(list)
        for entry in self.entries:
            if entry.row.config:
                alike[repr([entry.settings.get(key, ...) for key in keys])].append(entry)
        averages = list(filter(None, (_average(entries, keys) for entries in alike.values())))
        if all(average.seeds_tried == 1 for average in averages):
            return []
        return sorted(averages, key=lambda average: cost(average.mean))


def rank_runs(rows: Sequence[RunRow]) -> list[Ranking]:
    """Return a separate ranking for each objective, beginning with the one that has most runs."""
    groups: dict[RankedObjective | None, list[RunRow]] = defaultdict(list)
    for row in rows:
        groups[_objective_of(row)].append(row)
    unknown = groups.pop(None, [])
    ordered = sorted(groups.items(), key=lambda group: -len(group[1]))
    if len(ordered) == 1:
        ordered[0][1].extend(unknown)
    elif unknown:
        ordered.append((None, unknown))
    root = os.path.commonpath([row.dir.absolute().parent for row in rows]) if rows else ""
    return [_ranking(objective, members, root) for objective, members in ordered]


def _objective_of(row: RunRow) -> RankedObjective | None:
    objective = row.record.get("objective")
    return RankedObjective(objective["name"], objective["mode"]) if objective else None


def _ranking(objective: RankedObjective | None, rows: list[RunRow], root: str) -> Ranking:
    differing, entries = differing_runs(rows), []
    for row, values in zip(rows, differing.values, strict=True):
        name = str(row.dir.absolute()).removeprefix(root).lstrip("/")
        final = (row.record.get("objective") or {}).get("value")
        if final is not None and row.record["status"] == "finished":
            entries.append(Entry(row, name, values, final, is_final=True))
        else:
            latest = row.record.get("metrics", {}).get(objective.name) if objective else None
            entries.append(Entry(row, name, values, latest, is_final=False))
    if objective:
        entries.sort(key=lambda e: (not e.is_final, objective.cost(e.score), e.name))
    places: dict[float | None, int] = {}
    for place, entry in enumerate(entries, start=1):
        if entry.is_final:
            entry.rank = places.setdefault(entry.score, place)
    return Ranking(objective, differing.keys, differing.input_keys, entries)


def _average(entries: list[Entry], keys: list[str]) -> Average | None:
    repeats = defaultdict(list)
    for entry in entries:
        if entry.is_final and entry.score is not None:
            repeats[repr(entry.settings.get("seed"))].append(entry.score)
    if not repeats:
        return None
    # A seed that was run twice is still one sample.
    scores = [statistics.fmean(values) for values in repeats.values()]
    return Average(
        settings={key: value for key, value in entries[0].settings.items() if key in keys},
        mean=statistics.fmean(scores),
        deviation=statistics.stdev(scores) if len(scores) > 1 else None,
        seeds=len(scores),
        seeds_tried=len({repr(entry.settings.get("seed")) for entry in entries}),
        entries=entries,
    )
