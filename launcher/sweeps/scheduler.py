"""Sees a sweep through: feeds jobs to a runner, reports each ending, and ranks the results."""

import signal
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Protocol

from launcher.config.tree import Tree
from launcher.errors import ConfigError
from launcher.execution.runner import Runner
from launcher.execution.signals import on_signals
from launcher.job.job import Job, Outcome
from launcher.results.junit import write_junit
from launcher.results.rows import Row, read_row
from launcher.results.table import csv_text, print_table
from launcher.runs.folder import RunFolder, Unreadable
from launcher.runs.inputs import InputCheck, accepts_changes
from launcher.runs.lock import FolderLock, lock_folder
from launcher.sweeps.folder import SweepFolder
from launcher.sweeps.status import Status
from trainers.atomic_write import replace_file

_SUCCESSES = ("finished", "paused", "pruned")


class Strategy(Protocol):
    total: int

    def next_jobs(self, active: int) -> Sequence[Job]: ...

    def should_prune(self, job: Job) -> bool: ...

    def tell(self, job: Job, status: str) -> None: ...


class Grid:
    def __init__(self, jobs: Sequence[Job]) -> None:
        self._jobs, self.total = jobs, len(jobs)

    def next_jobs(self, active: int) -> Sequence[Job]:
        jobs, self._jobs = self._jobs, []
        return jobs

    def should_prune(self, job: Job) -> bool:
        return False

    def tell(self, job: Job, status: str) -> None:
        """A grid doesn't depend on results."""


class Scheduler:
    def __init__(
        self, folder: SweepFolder, lock: FolderLock, strategy: Strategy, runner: Runner
    ) -> None:
        self._folder, self._lock, self._strategy, self._runner = folder, lock, strategy, runner
        self._status = Status(strategy.total)
        self._active: dict[str, Job] = {}
        self._pruning: set[str] = set()
        self._outcomes: dict[str, Outcome] = {}  # by folder name

    def run(self, junit: Path | None, command: Tree) -> int:
        """Return the exit code. `command` is the config of any job of this command."""
        self._folder.save()
        print(f"Sweep folder: {self._folder.path} ({self._strategy.total} jobs)", file=sys.stderr)
        accept = accepts_changes(command)
        for _, error in self._changed_inputs(accept):
            raise error
        signals: list[int] = []
        passed_on = 0
        with on_signals(signals.append), self._status:
            while (not signals and self._feed()) or self._active:
                for number in signals[passed_on:]:
                    passed_on += 1
                    for job in list(self._active.values()):
                        self._runner.stop(job, number)
                ended = self._runner.poll()
                if problem := self._lock.problem:
                    raise ConfigError(problem)
                for job, outcome in ended:
                    self._end(self._active.pop(job.id), outcome)
                self._prune()
                self._status.draw(self._active.values())
            # The data may have changed while the sweep ran.
            for name, error in self._changed_inputs(accept):
                self._outcomes[name] = Outcome.of_exception(error)
            self._publish()
        write_junit(junit, "launcher sweep", sorted(self._outcomes.items()))
        failed = any(x.unmet or x.status not in _SUCCESSES for x in self._outcomes.values())
        return 128 + signals[0] if signals else int(failed)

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

    def _feed(self) -> bool:
        jobs, fresh = self._strategy.next_jobs(len(self._active)), []
        for job in jobs:
            try:
                record = (run := RunFolder(job.directory)).admit(job.config)
                is_over = record and record["status"] in ("finished", "pruned")
                if record and not is_over:
                    job = replace(job, code=run.code_for(job.config, offered=job.code))
            except ConfigError as error:
                self._end(job, Outcome.of_exception(error))
                continue
            if record and is_over:
                self._end(job, Outcome.of_record(record, job.config), "earlier")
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

    def _end(self, job: Job, outcome: Outcome, remark: str = "") -> None:
        run = RunFolder(job.directory)
        if job.id in self._pruning and outcome.status == "interrupted":
            outcome = Outcome("pruned")
            with lock_folder(run.path):
                run.write_record(run.read_record() | {"status": "pruned"})
        if outcome.error:
            run.write_failure(job.config, outcome.error)
        self._outcomes[self._folder.name_of(job)] = outcome
        if not remark and not outcome.error:
            self._folder.adopt_code(job)
        self._strategy.tell(job, outcome.status)
        if outcome.error:
            remark = f"{outcome.error.splitlines()[0]}\n    log: {job.log}"
        elif outcome.status == "finished":
            objective = run.read_record()["objective"]
            if objective["value"] is not None:
                remark = f"{objective['name']} {objective['value']:.4g}  {remark}"
            remark = "\n    ".join([remark.rstrip(), *outcome.unmet])
        if outcome.status != "pending":
            self._status.ended(job, outcome.status, remark)

    def _publish(self) -> None:
        rows = [self._row(name, entry["config"]) for name, entry in self._folder.jobs.items()]
        # A search doesn't offer the trials of earlier commands again, but they are part of it.
        for name, row in zip(self._folder.jobs, rows, strict=True):
            if "search" in self._folder.command:
                self._outcomes.setdefault(name, Outcome.of_record(row.record, row.config))
        replace_file(self._folder.path / "results.csv", csv_text(rows).encode())
        print_table(rows)

    def _row(self, name: str, config: Tree) -> Row:
        path, outcome = self._folder.path / name, self._outcomes.get(name)
        has_run = RunFolder(path).holds_run or RunFolder(path).read_failure()
        row = read_row(path) if has_run else Row(path, {"status": "pending"}, config)
        if outcome and outcome.error:
            return Row(path, row.record | {"status": "failed", "error": outcome.error}, config)
        if row.config:  # the conditions may have changed since the job ran
            row.config["expect"] = config.get("expect", [])
        return row
