"""A search with Optuna. The study lives in the sweep's folder, and jobs know nothing of it."""

import json
import math
import os
import statistics
import sys
import time
from bisect import bisect_left
from collections.abc import Sequence
from pathlib import Path

import optuna
from optuna.storages.journal import JournalFileBackend, JournalStorage
from optuna.trial import Trial, TrialState

from launcher.config.tree import Tree, is_program, select
from launcher.errors import ConfigError
from launcher.job.job import Job
from launcher.runs.folder import RunFolder, Unreadable
from launcher.secrets import redact_override
from launcher.sweeps.folder import SweepFolder, slug, subdir
from launcher.sweeps.matrix import Axis, Matrix, Point, SearchRange

_SECONDS_BETWEEN_CHECKS = 0.1
#: Optuna's sampler ranks pruned trials by the step that they reached. So that trials of different
#: lengths compare, we report each trial's progress on a scale of this many steps.
_STUDY_STEPS = 10_000
#: No trial is pruned until this many have finished.
_MIN_FINISHED_TRIALS = 5

#: A trial's scores, as pairs of the share of the run that was done and the score at that point.
#: The length of a Hydra program's job is unknown, so its pairs have the step in place of the share.
ScoreHistory = list[tuple[float, float]]


class Search:
    """Draws each job's values with Optuna, and prunes the jobs that fall behind."""

    stage, continues_pruned = "", False

    def __init__(
        self, folder: SweepFolder, matrix: Matrix, first: Tree, objective: Sequence[str]
    ) -> None:
        """Open the study. `first` is the first job's config, which gives the seed and `expect`."""
        settings = matrix.settings()
        self._folder, self._matrix, self._seed = folder, matrix, first["seed"]
        self._counts_steps = is_program(first)
        self._parallel = settings["parallel"] or 1
        for earlier in folder.jobs.values():
            earlier["config"]["expect"] = first["expect"]
        self._objective, self._mode = objective
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        journal = folder.path / "study.journal"
        # We hold the folder's lock, so Optuna's can only be that of a killed sweep.
        journal.with_name(f"{journal.name}.lock").unlink(missing_ok=True)
        _drop_torn_line(journal)
        self._study = optuna.create_study(
            study_name="sweep",
            storage=JournalStorage(JournalFileBackend(str(journal))),
            direction="maximize" if self._mode == "max" else "minimize",
            load_if_exists=True,
        )
        # Failed and interrupted trials stay RUNNING in the study, so that a rerun takes them up.
        unfinished = self._study.get_trials(states=[TrialState.RUNNING])
        self._unfinished = [Trial(self._study, trial._trial_id) for trial in unfinished]
        self._new = max(0, settings["trials"] - len(self._study.trials))
        self.total = len(self._unfinished) + self._new
        self._trials: dict[str, Trial] = {}  # by the job's id
        self._checked_at: dict[str, float] = {}
        self._reported: dict[str, int] = {}  # how many scores, by the job's id
        self._finished: dict[int, ScoreHistory] = {}  # by the trial's number
        #: A program's jobs that have finished without the objective, while no other has it.
        self._unscored: list[Job] = []
        self._may_draw = True

    def next_jobs(self, active: int) -> Sequence[Job]:
        while active < self._parallel and (self._unfinished or (self._new and self._may_draw)):
            trial = self._unfinished.pop(0) if self._unfinished else self._ask()
            point = self._point(trial)
            if point.problems:
                # Values that are each valid may not fit together. The sampler learns to avoid them.
                trial.set_user_attr("problems", point.problems)
                self._study.tell(trial, state=TrialState.PRUNED)
                self.total -= 1
                print(f"trial {trial.number} skipped: {point.problems[0]}", file=sys.stderr)
                if not (self._new or self._folder.jobs):
                    raise ConfigError("sweep.trials: no draw was valid. Narrow the ranges.")
                continue
            name = _prefix(trial.number) + (subdir(point.config) or slug(point.swept))
            job = self._folder.add(name, point.config, point.overrides)
            self._folder.save()
            self._trials[job.id] = trial
            return [job]
        return []

    def should_prune(self, job: Job) -> bool:
        if time.monotonic() - self._checked_at.get(job.id, 0) < _SECONDS_BETWEEN_CHECKS:
            return False
        self._checked_at[job.id] = time.monotonic()
        curve = self._report_scores(job)
        if not curve:
            return False
        finished = self._finished_curves()
        end = max((x[-1][0] for x in finished if x), default=0) if self._counts_steps else 1
        return is_behind(curve, finished, self._mode, end)

    def tell(self, job: Job, status: str) -> None:
        trial = self._trials[job.id]
        self._report_scores(job)
        if status == "pruned":
            self._study.tell(trial, state=TrialState.PRUNED)
        elif status == "finished":
            record = RunFolder(job.directory).read_record()
            lacks_score = select(record, "objective.name") not in record["metrics"]
            if self._counts_steps and lacks_score and not self._finished_curves():
                # The objective may be misnamed, so the trial waits for the right name. If the
                # user repeats the command instead, the search tries another.
                self._unscored.append(job)
                self._may_draw &= record["launch"] != job.id
                return
            self.complete(job, select(record, "objective.value"))
            self._may_draw = True
            while self._unscored:
                self.complete(self._unscored.pop(), None)

    def complete(self, job: Job, value: float | None) -> None:
        """End a job's trial with this score, or with None if it has no finite one."""
        state = TrialState.FAIL if value is None else TrialState.COMPLETE
        self._study.tell(self._trials[job.id], value, state)

    def all_jobs(self) -> list[Job]:
        """Return a job for each trial so far, with the settings of today's command."""
        points = {x: self._folder.compose_again(x, self._matrix) for x in self._folder.jobs}
        jobs = [self._folder.add(name, x.config, x.overrides) for name, x in points.items()]
        self._folder.save()
        return jobs

    def _ask(self) -> Trial:
        self._new -= 1
        return self._study.ask()

    def _point(self, trial: Trial) -> Point:
        # Seeded by the trial, so that a resumed search draws what an unbroken one would.
        seed = (1_000_003 * self._seed + trial.number) % 2**32
        self._study.sampler = optuna.samplers.TPESampler(seed=seed)
        values = {axis.name: _suggest(trial, axis) for axis in self._matrix.swept}
        return self._matrix.point(values, trial.number)

    def _report_scores(self, job: Job) -> ScoreHistory:
        """Pass new values of the objective to Optuna. If there were any, return the job's curve."""
        curve, reported = read_scores(job.directory, self._objective), self._reported.get(job.id, 0)
        if len(curve) == reported:
            return []
        self._reported[job.id] = len(curve)
        trial = self._trials[job.id]
        known = self._study.get_trials(deepcopy=False)[trial.number].intermediate_values
        scale = 1 if self._counts_steps else _STUDY_STEPS
        scores = {math.ceil(share * scale): score for share, score in curve}
        for step in sorted(scores.keys() - known.keys()):
            trial.report(scores[step], step)
        return curve

    def _finished_curves(self) -> list[ScoreHistory]:
        """Return the finished trials' scores. Only their folders know each trial's length."""
        for trial in self._study.get_trials(deepcopy=False, states=[TrialState.COMPLETE]):
            if trial.number not in self._finished:
                names = [x for x in self._folder.jobs if x.startswith(_prefix(trial.number))]
                curve = read_scores(self._folder.path / names[-1], self._objective) if names else []
                self._finished[trial.number] = curve
        return list(self._finished.values())


def _prefix(number: int) -> str:
    return f"trial-{number:03d}_"


def _drop_torn_line(journal: Path) -> None:
    """Remove a last line that a crash cut short. The trial that it was about is taken up again."""
    lines = journal.read_bytes().splitlines(keepends=True) if journal.exists() else []
    for number, line in enumerate(lines, start=1):
        try:
            is_whole = isinstance(json.loads(line), dict) and line.endswith(b"\n")
        except ValueError:
            is_whole = False
        if is_whole:
            continue
        if number < len(lines):
            raise ConfigError(
                f"{journal}, line {number}: this line is damaged. Restore the file, or remove "
                "the line and all that follow it."
            )
        os.truncate(journal, sum(map(len, lines[:-1])))


def _suggest(trial: Trial, axis: Axis) -> object:
    span = axis.values
    if not isinstance(span, SearchRange):
        # The study is stored, and a choice may hold a secret.
        choices = {redact_override(axis.at(value)).partition("=")[2]: value for value in span}
        return choices[str(trial.suggest_categorical(axis.name, list(choices)))]
    if span.is_integer:
        return trial.suggest_int(axis.name, int(span.low), int(span.high), log=span.log)
    return f"{trial.suggest_float(axis.name, span.low, span.high, log=span.log):.6g}"


def read_scores(path: Path, objective: str) -> ScoreHistory:
    """Return a trial's scores, without that of step 0, which says nothing about its values."""
    run = RunFolder(path)
    try:
        total_steps = select(run.read_record(), "timeline.total_steps", 1)
    except Unreadable:  # the job has not begun
        return []
    events = run.read_events(objective) if objective else ()  # a program need not name it
    scores = {event.get("step", 0): event[objective] for event in events}
    return [
        (step / total_steps, math.nan if score is None else score)
        for step, score in scores.items()
        if step > 0
    ]


def is_behind(
    curve: ScoreHistory, finished: Sequence[ScoreHistory], mode: str, end: float = 1
) -> bool:
    """Return whether a trial's best score is worse than the others' median at the same share.

    Optuna's own pruner compares equal steps, which mean nothing if the batch or the duration is
    swept. A trial that has reached the `end` is never behind, since stopping it saves nothing.
    """
    share = curve[-1][0]
    if len(finished) < _MIN_FINISHED_TRIALS or share >= end:
        return False
    if not (scores := [score for _, score in curve if not math.isnan(score)]):
        return True
    others = [x for x in (_score_at(other, share) for other in finished) if not math.isnan(x)]
    if not others:
        return False
    median = statistics.median(others)
    return max(scores) < median if mode == "max" else min(scores) > median


def _score_at(curve: ScoreHistory, share: float) -> float:
    """Interpolate between the two nearest scores. Before the first or past the last, it is NaN."""
    place = bisect_left(curve, share, key=lambda point: point[0])
    if place < len(curve) and curve[place][0] == share:
        return curve[place][1]
    if place in (0, len(curve)):
        return math.nan
    (start, before), (end, after) = curve[place - 1], curve[place]
    return before + (after - before) * (share - start) / (end - start)
