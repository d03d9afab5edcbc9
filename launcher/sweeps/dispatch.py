"""Runs a sweep's jobs to their end, and shows their progress."""

import signal
import sys
import time
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Protocol, Self

from rich.console import Console
from rich.live import Live
from rich.table import Table
from rich.text import Text

from launcher.config.tree import Tree, select
from launcher.errors import ConfigError
from launcher.execution.runner import Runner
from launcher.execution.signals import on_signals
from launcher.job.job import Job, Outcome
from launcher.results.outcomes import print_submitted, write_junit
from launcher.results.rows import RunRow, read_row
from launcher.results.table import csv_text, print_table
from launcher.runs.folder import Record, RunFolder, Unreadable
from launcher.runs.inputs import InputCheck, accepts_changes
from launcher.runs.lock import FolderLock, lock_folder
from launcher.sweeps.folder import SweepFolder
from trainers.system.atomic_write import replace_file

_SUCCESSES = ("finished", "paused", "pruned")


class Strategy(Protocol):
    """Decides which jobs a sweep runs: a `Grid`, or a `Search`."""

    total: int

    def next_jobs(self, active: int) -> Sequence[Job]:
        """Return the jobs to submit now, given how many are waiting or running."""

    def should_prune(self, job: Job) -> bool:
        """Return whether to stop this job early."""

    def tell(self, job: Job, status: str) -> None:
        """Note that a job has ended."""


class Grid:
    """Submits a fixed list of jobs at once."""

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
        self._display = ProgressDisplay(strategy.total)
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
                if not signals and self._lock.stop_file.is_requested():
                    signals.append(signal.SIGTERM)
                for number in signals[passed_on:]:
                    passed_on += 1
                    for job in list(self._active.values()):
                        self._runner.stop(job, number)
                ended = self._runner.poll()
                if problem := self._lock.problem:
                    raise ConfigError(problem)
                for job, outcome in ended:
                    self._finish_job(self._active.pop(job.id), outcome)
                self._prune()
                self._display.draw(self._active.values())
            # The data may have changed while the sweep ran.
            for name, error in self._changed_inputs(accept):
                self._outcomes[name] = Outcome.of_exception(error)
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
        for job in jobs:
            try:
                run = RunFolder(job.directory)
                record = run.admit(job.config)
                is_over = record and record["status"] in ("finished", "pruned")
                if record and not is_over:
                    job = replace(job, code=run.code_for(job.config, offered=job.code))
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
            with lock_folder(run.path):
                run.write_record(run.read_record() | {"status": "pruned"})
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
            if objective["value"] is not None:
                remark = f"{objective['name']} {objective['value']:.4g}  {remark}"
            remark = "\n    ".join([remark.rstrip(), *outcome.unmet])
        if outcome.status != "pending":
            self._display.ended(job, outcome.status, remark)

    def _write_results(self) -> None:
        rows = [self._row(name, entry["config"]) for name, entry in self._folder.jobs.items()]
        # A search doesn't offer the trials of earlier commands again, but they are part of it.
        if "search" in self._folder.command:
            for name, row in zip(self._folder.jobs, rows, strict=True):
                if row.record["status"] != "pending":  # a pending one's folder was deleted
                    self._outcomes.setdefault(name, Outcome.of_record(row.record, row.config))
        replace_file(self._folder.path / "results.csv", csv_text(rows).encode())
        print_table(rows)

    def _row(self, name: str, config: Tree) -> RunRow:
        path, outcome = self._folder.path / name, self._outcomes.get(name)
        has_run = RunFolder(path).holds_run or RunFolder(path).read_failure()
        row = read_row(path) if has_run else RunRow(path, {"status": "pending"}, config)
        if outcome and outcome.error:
            return RunRow(path, row.record | {"status": "failed", "error": outcome.error}, config)
        if row.config:  # the conditions may have changed since the job ran
            row.config["expect"] = config.get("expect", [])
        return row


class ProgressDisplay:
    """Shows a line on stderr for each job that ends, and on a terminal a table of the others."""

    def __init__(self, total: int) -> None:
        self._total, self._drawn = total, 0.0
        self._ended: Counter[str] = Counter()
        self._live = Live(console=Console(stderr=True), transient=True, auto_refresh=False)

    def __enter__(self) -> Self:
        if sys.stderr.isatty():
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._live.stop()

    def ended(self, job: Job, status: str, detail: str = "") -> None:
        self._ended[status] += 1
        count = f"[{self._ended.total()}/{self._total}]"
        with suppress(OSError):
            print(f"{count} {status:<11} {job.directory.name}  {detail}".rstrip(), file=sys.stderr)

    def draw(self, active: Collection[Job]) -> None:
        if not self._live.is_started or time.monotonic() - self._drawn < 0.5:
            return
        self._drawn = time.monotonic()
        counts = ", ".join(f"{count} {status}" for status, count in self._ended.items())
        left = self._total - self._ended.total()
        table = Table("running", "step", "loss", "objective", box=None, caption_justify="left")
        table.caption = f"{left} to go" + (f"; {counts}" if counts else "")
        for job in list(active)[:100]:
            if (record := _record_if_any(job)).get("launch") == job.id:
                scores = (
                    record["metrics"].get(n) for n in ("train/loss", record["objective"]["name"])
                )
                table.add_row(
                    Text(job.directory.name),
                    f"{record['step']}/{record['timeline']['total_steps']}",
                    *("" if score is None else f"{score:.4g}" for score in scores),
                )
        self._live.update(table, refresh=True)


def _record_if_any(job: Job) -> Record:
    with suppress(OSError, ConfigError):
        return RunFolder(job.directory).read_record()
    return {}
