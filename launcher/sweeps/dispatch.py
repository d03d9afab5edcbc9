"""Runs a sweep's jobs to their end, and shows their progress."""

import math
import signal
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Protocol

from launcher.config.tree import Tree, select
from launcher.errors import ConfigError
from launcher.execution.runner import Runner
from launcher.execution.signals import on_signals
from launcher.job.job import Job, Outcome
from launcher.results.outcomes import print_submitted, write_junit
from launcher.results.rows import RunRow, read_row, waiting_row
from launcher.results.table import csv_text, print_table
from launcher.runs.folder import RunFolder, Unreadable
from launcher.runs.inputs import InputCheck, accepts_changes
from launcher.runs.lock import FolderLock
from launcher.runs.rungs import rung_scores
from launcher.sweeps.folder import SweepFolder
from launcher.sweeps.progress import ProgressDisplay
from trainers.system.atomic_write import replace_file

_SUCCESSES = ("finished", "paused", "pruned")


class Strategy(Protocol):
    """Decides which jobs a sweep runs: a `Grid`, a `Search`, or `Halving` of either."""

    #: What the sweep is doing, if it has several stages, and the number of jobs in that stage.
    stage: str
    total: int
    #: Whether a job that was pruned goes on when it is offered again.
    continues_pruned: bool

    def next_jobs(self, active: int) -> Sequence[Job]:
        """Return the jobs to submit now, given how many are waiting or running."""

    def should_prune(self, job: Job) -> bool:
        """Return whether to stop this job early."""

    def tell(self, job: Job, status: str) -> None:
        """Note that a job has ended."""


class Grid:
    """Submits a fixed list of jobs at once."""

    stage, continues_pruned = "", True

    def __init__(self, jobs: Sequence[Job]) -> None:
        self._jobs, self.total = jobs, len(jobs)

    def next_jobs(self, active: int) -> Sequence[Job]:
        jobs, self._jobs = self._jobs, []
        return jobs

    def should_prune(self, job: Job) -> bool:
        return False

    def tell(self, job: Job, status: str) -> None:
        """Do nothing, since a grid doesn't depend on results."""


class Dispatcher:
    """Gives a strategy's jobs to a runner, reports each ending, and ranks the results."""

    def __init__(
        self, folder: SweepFolder, lock: FolderLock, strategy: Strategy, runner: Runner
    ) -> None:
        self._folder, self._lock, self._strategy, self._runner = folder, lock, strategy, runner
        self._display = ProgressDisplay()
        self._active: dict[str, Job] = {}
        self._pruning: set[str] = set()
        self._outcomes: dict[str, Outcome] = {}  # by folder name

    def run(self, junit: Path | None, config: Tree) -> int:
        """Run the sweep, and return its exit code. `config` is that of any of its jobs."""
        self._folder.save()
        print(f"Sweep folder: {self._folder.path} ({self._strategy.total} jobs)", file=sys.stderr)
        accept = accepts_changes(config)
        for _, error in self._changed_inputs(accept):
            raise error
        if not select(config, "cluster.wait", True):
            self._submit_next()
            if self._active:
                return self._leave_to_cluster(junit)
        signals: list[int] = []
        passed_on = 0
        with on_signals(signals.append), self._display:
            while (not signals and self._submit_next()) or self._active:
                for number in signals[passed_on:]:
                    passed_on += 1
                    for job in list(self._active.values()):
                        self._runner.stop(job, number)
                ended = self._runner.poll()
                if problem := self._lock.problem:
                    raise ConfigError(problem)
                for job, outcome in ended:
                    self._finish_job(self._active.pop(job.id), outcome)
                # A job may see a request first, and no other may then be started in its place.
                if not signals and self._lock.stop_file.is_requested(look_now=bool(ended)):
                    signals.append(signal.SIGTERM)
                self._prune()
                self._display.draw(self._runner.running)
            # The data may have changed while the sweep ran.
            for name, error in self._changed_inputs(accept):
                self._outcomes[name] = Outcome.of_exception(error)
            self._display.close()
            self._write_results()
        write_junit(junit, "launcher sweep", sorted(self._outcomes.items()))
        failed = any(x.unmet or x.status not in _SUCCESSES for x in self._outcomes.values())
        if signals:
            return 128 + signals[0]
        return 1 if failed else 0

    def _leave_to_cluster(self, junit: Path | None) -> int:
        """End the command while its jobs are in the queue, and return the exit code."""
        for job in self._active.values():
            self._outcomes[self._folder.name_of(job)] = Outcome("pending")
        write_junit(junit, "launcher sweep", sorted(self._outcomes.items()))
        print_submitted(self._folder.path)
        return 1 if any(outcome.exit_code for outcome in self._outcomes.values()) else 0

    def _changed_inputs(self, accept: bool) -> Iterator[tuple[str, ConfigError]]:
        """Yield the name of each job with a result whose files have changed, and the refusal."""
        check = InputCheck()
        for name, job in self._folder.jobs.items():
            run = RunFolder(self._folder.path / name)
            try:
                record = run.read_record()
            except Unreadable:  # it has not begun, or else it fails alone when its turn comes
                continue
            try:
                if record["status"] in _SUCCESSES:
                    check.check(run, record, job["config"], accept)
            except ConfigError as error:
                yield name, error

    def _submit_next(self) -> bool:
        """Submit the strategy's next jobs that aren't over yet. Return whether it had any."""
        jobs, fresh = self._strategy.next_jobs(len(self._active)), []
        over = ("finished",) if self._strategy.continues_pruned else ("finished", "pruned")
        if jobs:
            self._display.set_stage(self._strategy.stage, self._strategy.total)
        for job in jobs:
            try:
                run = RunFolder(job.directory)
                record = run.admit(job.config)
                is_over = record and record["status"] in over
                if record and not is_over:
                    job = replace(job, code=run.code_for(job.config, offered=job.code))
                    if record["status"] == "pruned":
                        run.write_status("paused")
            except ConfigError as error:
                self._finish_job(job, Outcome.of_exception(error))
                continue
            if record and is_over:
                self._finish_job(job, Outcome.of_record(record, job.config), is_earlier=True)
            else:
                run.clear_failure()
                fresh.append(job)
        if fresh:
            self._active |= {job.id: job for job in fresh}
            self._runner.submit(fresh)
        return bool(jobs)

    def _prune(self) -> None:
        for job in self._active.values():
            if job.id not in self._pruning and self._strategy.should_prune(job):
                self._pruning.add(job.id)
                self._runner.stop(job, signal.SIGTERM)

    def _finish_job(self, job: Job, outcome: Outcome, is_earlier: bool = False) -> None:
        """Record and show a job's outcome. With `is_earlier`, it is from an earlier command."""
        run = RunFolder(job.directory)
        if job.id in self._pruning and outcome.status == "interrupted":
            outcome = Outcome("pruned")
            run.write_status("pruned")
        if outcome.error:
            run.write_failure(job.config, outcome.error)
        self._outcomes[self._folder.name_of(job)] = outcome
        if not is_earlier and not outcome.error:
            self._folder.store_code_snapshot(job)
        self._strategy.tell(job, outcome.status)
        remark = "earlier" if is_earlier else ""
        if outcome.error:
            remark = f"{outcome.error.splitlines()[0]}\n    log: {job.log}"
        elif outcome.status == "finished":
            objective = run.read_record()["objective"]
            if objective and objective["value"] is not None:
                remark = f"{objective['name']} {objective['value']:.4g}  {remark}"
            remark = "\n    ".join([remark.rstrip(), *outcome.unmet])
        elif outcome.status == "paused" and job.rung in rung_scores(record := run.read_record()):
            score = rung_scores(record)[job.rung]
            remark = f"{record['objective']['name']} {math.nan if score is None else score:.4g}"
        if outcome.status != "pending":
            self._display.ended(job, outcome.status, remark)

    def _write_results(self) -> None:
        rows = [self._row(name, entry["config"]) for name, entry in self._folder.jobs.items()]
        # A search, or halving, doesn't offer the jobs that earlier commands have ended. And halving
        # prunes jobs that have paused.
        included = set(self._folder.command.get("jobs", self._folder.jobs))
        for name, row in zip(self._folder.jobs, rows, strict=True):
            outcome, has_begun = self._outcomes.get(name), row.record["status"] != "pending"
            if name in included and has_begun and (not outcome or outcome.status == "paused"):
                self._outcomes[name] = Outcome.of_record(row.record, row.config)
        replace_file(self._folder.path / "results.csv", csv_text(rows).encode())
        print_table(rows)

    def _row(self, name: str, config: Tree) -> RunRow:
        path, outcome = self._folder.path / name, self._outcomes.get(name)
        has_run = RunFolder(path).holds_run or RunFolder(path).read_failure()
        row = read_row(path) if has_run else waiting_row(path, config)
        if outcome and outcome.error:
            return RunRow(path, row.record | {"status": "failed", "error": outcome.error}, config)
        if row.config:  # the conditions may have changed since the job ran
            row.config["expect"] = config.get("expect", [])
        return row
