"""Puts runs in order of their objective."""

import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from launcher.config.tree import PROGRAM, is_program, select
from launcher.results.comparison import Settings, differing_runs, is_bookkeeping
from launcher.results.rows import RunRow
from launcher.runs.rungs import how_far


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
    rank: int | None = None  # equal scores share a rank

    @property
    def status(self) -> str:
        return self.row.record["status"]

    @property
    def is_finished(self) -> bool:
        return self.status == "finished"

    @property
    def is_final(self) -> bool:
        """Whether the run has finished with a finite score."""
        return self.is_finished and self.score is not None

    @property
    def metrics(self) -> dict[str, float | None]:
        """The last value of each metric, or None where it was not finite."""
        metrics = self.row.record.get("metrics", {})
        objective = _objective_of(self.row)
        return metrics | {objective.name: self.score} if objective and self.is_final else metrics

    @property
    def has_diverged(self) -> bool:
        """Whether the objective's last value was NaN or infinite."""
        objective = _objective_of(self.row)
        return objective is not None and self.metrics.get(objective.name, 0) is None

    @property
    def cause(self) -> str:
        """What has gone wrong with the run, on one line, or "" if nothing has."""
        causes = [self.row.record.get("error") or "", *(self.row.unmet or ())]
        objective = _objective_of(self.row)
        if objective and not any(causes):
            if self.has_diverged:
                return f"{objective.name} is not finite."
            if self.is_finished and not self.is_final:
                return f"It has no value for {objective.name}."
        return " ".join(" ".join(causes).split())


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
    def result_keys(self) -> list[str]:
        """The keys that differ and can change a result."""
        if any(is_program(entry.row.config) for entry in self.entries):
            return self.keys  # we can't know what a key means to the user's program
        return [key for key in self.keys if key in self.input_keys or not is_bookkeeping(key)]

    @property
    def metric_names(self) -> list[str]:
        return sorted({name for entry in self.entries for name in entry.metrics})

    @property
    def main_metrics(self) -> list[str]:
        """The objective and the same score on the test data, or else all test scores.

        Without an objective, these are all metrics.
        """
        if not self.objective:
            return self.metric_names
        tests = [name for name in self.metric_names if name.startswith("test/")]
        name = self.objective.name
        same = f"test/{name.removeprefix('val/').removeprefix('test/')}"
        return list(dict.fromkeys([name, *([same] if same in tests else tests)]))


def rank_runs(rows: Sequence[RunRow]) -> list[Ranking]:
    """Return a separate ranking for each objective, beginning with the one that has most runs."""
    groups: dict[RankedObjective | None, list[RunRow]] = defaultdict(list)
    for row, objective in zip(rows, _objectives(rows), strict=True):
        groups[objective].append(row)
    ordered = sorted(groups.items(), key=lambda group: (group[0] is None, -len(group[1])))
    root = os.path.commonpath([row.dir.absolute().parent for row in rows]) if rows else ""
    return [_ranking(objective, members, root) for objective, members in ordered]


def _objective_of(row: RunRow) -> RankedObjective | None:
    objective = row.record.get("objective")
    return RankedObjective(objective["name"], objective["mode"]) if objective else None


def _objectives(rows: Sequence[RunRow]) -> list[RankedObjective | None]:
    """Return each run's objective. A job that has not begun is listed with the runs like it."""
    by_kind: dict[str, set[RankedObjective]] = defaultdict(set)
    for row in rows:
        if objective := _objective_of(row):
            by_kind[_kind(row)].add(objective)
    known = {objective for objectives in by_kind.values() for objective in objectives}

    def borrowed(row: RunRow) -> RankedObjective | None:
        candidates = by_kind[_kind(row)]
        if not is_program(row.config):
            candidates = candidates or known
        elif row.record["status"] == "finished":  # its sweep ranks no jobs
            return None
        return next(iter(candidates)) if len(candidates) == 1 else None

    return [_objective_of(row) or borrowed(row) for row in rows]


def _kind(row: RunRow) -> str:
    """Return a text that runs with the same task, or of the same Hydra program, share."""
    keys = [f"{PROGRAM}.hydra.function"] if is_program(row.config) else ["task", "objective"]
    return repr([select(row.config, key) for key in keys])


def _lag(entry: Entry) -> tuple[float, bool]:
    """Return a sort key that puts a run which stopped at a rung below those that went on."""
    if entry.is_final:
        return 0, False
    rung, went_on = how_far(entry.row.record)
    return -float(rung), not went_on


def _ranking(objective: RankedObjective | None, rows: list[RunRow], root: str) -> Ranking:
    differing, entries = differing_runs(rows), []
    for row, values in zip(rows, differing.values, strict=True):
        name = str(row.dir.absolute()).removeprefix(root).lstrip("/")
        if row.record["status"] == "finished":
            score = select(row.record, "objective.value")
        else:
            score = row.record.get("metrics", {}).get(objective.name) if objective else None
        entries.append(Entry(row, name, values, score))
    if objective:
        entries.sort(key=lambda e: (not e.is_final, _lag(e), objective.cost(e.score), e.name))
    places: dict[float | None, int] = {}
    for place, entry in enumerate(entries, start=1):
        if entry.is_final:
            entry.rank = places.setdefault(entry.score, place)
    return Ranking(objective, differing.keys, differing.input_keys, entries)
