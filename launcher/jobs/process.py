"""Runs a job in its own process, so that even a crash or a kill leaves a true record."""

import multiprocessing
import os
import signal
import sys
from contextlib import suppress
from multiprocessing.connection import Connection

from launcher.errors import ConfigError
from launcher.jobs.job import Job, Outcome
from launcher.runs.folder import RunFolder
from trainers.lifetime import die_with
from trainers.stopping import STOP_SIGNALS, stop_signals_blocked


class JobProcess:
    def __init__(self, job: Job) -> None:
        self.job = job
        self._stop_signal = 0
        # A fork is safe here, since this process has no threads and has not touched CUDA.
        context = multiprocessing.get_context("fork")
        self._reports, sender = context.Pipe(duplex=False)
        self._process = context.Process(target=_work, args=(job, sender, os.getpid()))
        with stop_signals_blocked():
            self._process.start()
        sender.close()

    def stop(self, number: int) -> None:
        """Pass a signal on. A second Ctrl-C doesn't wait for the checkpoint."""
        impatient = self._stop_signal == number == signal.SIGINT
        self._stop_signal = self._stop_signal or number
        assert self._process.pid is not None
        with suppress(ProcessLookupError):
            os.kill(self._process.pid, signal.SIGKILL if impatient else number)

    def wait(self) -> Outcome:
        self._process.join()
        outcome = None
        with self._reports, suppress(EOFError):
            outcome = self._reports.recv() if self._reports.poll() else None
        exit_code = self._process.exitcode or 0
        number = self._stop_signal or (-exit_code if -exit_code in STOP_SIGNALS else 0)
        if outcome is None and number:
            outcome = Outcome("interrupted", 128 + number)
        outcome = outcome or Outcome.of_death("The job", exit_code)
        if outcome.exit_code:
            self._record(outcome)
        return outcome

    def _record(self, outcome: Outcome) -> None:
        """Rank 0 may have died, or known only that another rank was gone."""
        folder = RunFolder(self.job.directory)
        with suppress(ConfigError, OSError):
            if folder.holds_run and folder.read_record().get("launch") == self.job.id:
                folder.lock()
                record = folder.read_record()
                ending = {"status": outcome.status, "error": outcome.error}
                if record["status"] in ("running", "failed") and record | ending != record:
                    folder.write_record(record | ending)
                    with (folder.path / "train.log").open("a", encoding="utf-8") as log:
                        log.write(f"{outcome.traceback or ''}{outcome.error or outcome.status}\n")
        folder.unlock()


def run_in_process(job: Job) -> Outcome:
    """Wait for the job, and pass stop signals on to it."""
    with stop_signals_blocked():
        process = JobProcess(job)
        before = {n: signal.signal(n, lambda number, _: process.stop(number)) for n in STOP_SIGNALS}
    try:
        return process.wait()
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _work(job: Job, reports: Connection, parent: int) -> None:
    die_with(parent)
    # Until training starts there is nothing to save, so a signal may simply end the process.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    trainer = job.config["trainer"]
    try:
        if trainer["devices"] * trainer["nodes"] > 1:
            from launcher.jobs.elastic import run_ranks

            outcome = run_ranks(job)
        else:
            from launcher.jobs.rank import run_rank

            outcome = run_rank(job)
    except Exception as error:
        outcome = Outcome.of_exception(error)
    reports.send(outcome)
    exit_now(0)


def exit_now(code: int) -> None:
    """Skip the wait for loader workers and threads, which after a failure may never end."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError):
            stream.flush()
    os._exit(code)
