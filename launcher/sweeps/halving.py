"""Successive halving: all jobs train to a rung, and the best of them go on to the next.

Every decision follows from the scores in the runs' records. So a sweep that is resumed or extended
decides everything again, and starts only the jobs that have yet to reach their rung.
"""

import math
import statistics
import uuid
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import TYPE_CHECKING

from launcher.config.overrides import key_of
from launcher.errors import ConfigError
from launcher.job.job import Job
from launcher.results.ranking import RankedObjective
from launcher.runs.folder import Record, RunFolder, Unreadable
from launcher.runs.rungs import how_far, rung_scores, rung_step, rungs_of
from launcher.sweeps.progress import say

if TYPE_CHECKING:
    from launcher.sweeps.search import Search

#: Jobs that differ only in these keys are repeats of one setting.
_REPEATED_OVER = ("seed", "dataset.fold")

#: The jobs of one setting, which are scored and promoted together.
Setting = list[Job]


class Halving:
    """Runs the jobs of a grid, or the trials of a search, rung by rung."""

    continues_pruned = True

    def __init__(self, factor: int, jobs: Sequence[Job] = (), search: "Search | None" = None):
        self._factor, self._rungs = factor, rungs_of(factor)
        self._grid, self._search = jobs, search
        self.stage, self.total = _stage(self._rungs[0]), search.total if search else len(jobs)
        self._drawn: set[str] = set()  # the ids of the jobs that the search has offered
        self._dropped: set[str] = set()  # the folders of the jobs that ended short of their rung
        self._batches = self._all_batches()

    def next_jobs(self, active: int) -> Sequence[Job]:
        if self._search and (trials := self._search.next_jobs(active)):
            self.total = self._search.total
            self._drawn |= {job.id for job in trials}
            return [replace(job, rung=self._rungs[0]) for job in trials]
        return [] if active else next(self._batches, [])

    def should_prune(self, job: Job) -> bool:
        return False

    def tell(self, job: Job, status: str) -> None:
        record = _record_of(job)
        # A job that an earlier command left in Slurm's queue may end at that command's rung.
        is_at_a_rung = status == "paused" and "rungs" in record and not how_far(record)[1]
        is_past = status == "paused" and job.rung is not None and _is_past(record, job.rung)
        if not (status == "finished" or is_at_a_rung or is_past):
            self._dropped.add(str(job.directory))
        elif self._search and job.id in self._drawn:
            # The sampler can't wait for final scores, so it learns from those of the first rung.
            self._search.complete(job, _scores(record, self._rungs[0]).get(self._rungs[0]))

    def _all_batches(self) -> Iterator[list[Job]]:
        """Yield the jobs to run next. Each batch has ended before the next one is asked for."""
        settings = _settings(self._search.all_jobs() if self._search else self._grid)
        places: dict[RankedObjective, int] = {}
        for rung in self._rungs:
            yield from self._train(settings, rung)
            promoted = self._promote(settings, rung, places)
            say(f"At rung {rung}, {len(promoted)} of {len(settings)} settings go on.")
            if not (settings := promoted):
                return
        yield from self._train(settings, None)

    def _train(self, settings: list[Setting], rung: Fraction | None) -> Iterator[list[Job]]:
        """Yield the jobs that have yet to reach this rung, or without one the end of their runs."""
        jobs = [job for setting in settings for job in setting]
        while jobs := [job for job in jobs if self._has_to_train(job, rung)]:
            self.stage, self.total = _stage(rung), len(jobs)
            yield [replace(job, rung=rung, id=uuid.uuid4().hex) for job in jobs]

    def _has_to_train(self, job: Job, rung: Fraction | None) -> bool:
        record = _record_of(job)
        if str(job.directory) in self._dropped or record.get("status") == "finished":
            return False
        return rung is None or not (rung in rung_scores(record) or _is_past(record, rung))

    def _promote(
        self, settings: list[Setting], rung: Fraction, places: dict[RankedObjective, int]
    ) -> list[Setting]:
        """Return the settings that go on, and mark the others' runs as pruned.

        Only settings with the same objective compete. `places` has how many of each could go on
        from the last rung, and is updated for this one.
        """
        standings = [_standing(setting, rung) for setting in settings]
        cutoffs = {}
        for objective in {x.objective for x in standings if x.objective}:
            costs = sorted(x.cost for x in standings if x.objective == objective)
            places[objective] = math.ceil(places.get(objective, len(costs)) / self._factor)
            cutoffs[objective] = costs[: places[objective]][-1]
        promoted = []
        for setting, standing in zip(settings, standings, strict=True):
            # All that tie for the last place go on, since they may differ only later in the run.
            is_ahead = standing.objective and standing.cost <= cutoffs[standing.objective]
            if standing.is_past or (is_ahead and standing.mean is not None):
                promoted.append(setting)
            else:
                _mark_pruned(setting, rung)
        return promoted


@dataclass
class _Standing:
    """How a setting has done at a rung."""

    objective: RankedObjective | None = None  # None if none of its jobs was scored
    mean: float | None = None  # of the finite scores
    missing: float = 0  # the share of its jobs that have failed, or whose score is not finite
    is_past: bool = False  # all of its jobs went past the rung unscored, as in a sweep without it

    @property
    def cost(self) -> tuple[float, float]:
        assert self.objective is not None
        return self.missing, self.objective.cost(self.mean)


def _standing(setting: Setting, rung: Fraction) -> _Standing:
    records = [record for record in map(_record_of, setting) if not _is_past(record, rung)]
    scored = [record for record in records if rung in _scores(record, rung)]
    if not scored:
        return _Standing(is_past=not records)
    objective = scored[0]["objective"]
    finite = [x for x in (_scores(record, rung)[rung] for record in scored) if x is not None]
    return _Standing(
        objective=RankedObjective(objective["name"], objective["mode"]),
        mean=statistics.fmean(finite) if finite else None,
        missing=1 - len(finite) / len(records),
    )


def _scores(record: Record, rung: Fraction) -> dict[Fraction, float | None]:
    """Return a run's scores by rung. One that finished before this rung has its final score."""
    if record.get("status") == "finished" and record["step"] <= rung_step(record, rung):
        return {rung: record["objective"]["value"]} | rung_scores(record)
    return rung_scores(record)


def _is_past(record: Record, rung: Fraction) -> bool:
    """Return whether a run has gone past a rung without being scored there."""
    if not record or rung in rung_scores(record):
        return False
    return record["step"] > rung_step(record, rung)


def _mark_pruned(setting: Setting, rung: Fraction) -> None:
    for job in setting:
        record = _record_of(job)
        if rung in rung_scores(record) and record["status"] not in ("finished", "pruned"):
            with suppress(ConfigError):  # another launch is continuing it
                RunFolder(job.directory).write_status("pruned")


def _settings(jobs: Sequence[Job]) -> list[Setting]:
    # By the overrides, since in the configs other keys may follow the seed.
    alike = defaultdict(list)
    for job in jobs:
        alike[tuple(x for x in job.overrides if key_of(x) not in _REPEATED_OVER)].append(job)
    return list(alike.values())


def _record_of(job: Job) -> Record:
    with suppress(Unreadable):  # the job has not begun, or else it fails when it is submitted
        return RunFolder(job.directory).read_record()
    return {}


def _stage(rung: Fraction | None) -> str:
    return f"Training to rung {rung}" if rung else "Training to the end"
