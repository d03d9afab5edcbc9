"""The process that copies a run or a sweep to `remote_dir` while its jobs train.

It is a process of its own, so that a server which hangs holds up no step, and the client's retries
draw none of the run's random numbers.
"""

import multiprocessing
import os
import resource
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple, Self

from launcher import secrets
from launcher.config.tree import Tree
from launcher.errors import ConfigError
from launcher.execution.server import start_from_server
from launcher.execution.signals import on_signals
from launcher.job.hydra_job import mask_hidden_values
from launcher.job.job import Job, Outcome
from launcher.runs.folder import RunFolder
from launcher.runs.remote import RemoteError, remote_of
from launcher.runs.remote_copy import RunUploader, SweepUploader, Uploader
from trainers.duration import Duration
from trainers.system.signals import (
    STOP_SIGNALS,
    die_with_parent,
    handle_stop_signals,
    stop_signals_blocked,
)

_SECONDS_BETWEEN_LOOKS = 0.25
#: Between checkpoints, the logs and the metrics are sent this often.
_SECONDS_BETWEEN_UPLOADS = 60
_LONGEST_PAUSE_SECONDS = 15
_SECONDS_BETWEEN_WARNINGS = 300
#: How long a command that has nothing else to do waits for an outage to end.
_OUTAGE_SECONDS = 60


def with_remote_copy(job: Job, run: Callable[[], Outcome], from_server: bool = False) -> Outcome:
    """Call `run` while the job's folder is copied, and fail if the copy can't be completed."""
    remote = remote_of(job.config)
    if remote is None:
        return run()
    mask_hidden_values(job.config)  # on a cluster's node, nothing has done so yet
    uploader = RunUploader(job.directory, remote, launch=job.id)
    with Mirror(uploader, job.config, from_server) as mirror:
        outcome = run()
        has_result = outcome.status in ("finished", "paused") and RunFolder(job.directory).holds_run
        problem = mirror.finish() if has_result or uploader.has_begun() else None
    if problem and outcome.exit_code:  # its own cause matters more
        print(f"error: {problem}", file=sys.stderr)
    elif problem:
        return replace(outcome, exit_code=1, error=problem)
    return outcome


def with_remote_sweep(folder: Path, config: Tree, run: Callable[[], int]) -> int:
    """Call `run` while a sweep is copied, and return the exit code. `config` is any job's."""
    remote = remote_of(config)
    if remote is None:
        return run()
    with Mirror(SweepUploader(folder, remote, "cluster" in config), config) as mirror:
        exit_code = run()
        problem = mirror.finish()
    if problem:
        print(f"error: {problem}", file=sys.stderr)
    return exit_code or (1 if problem else 0)


class _Failure(NamedTuple):
    cause: str
    may_pass: bool


class Mirror:
    """A process that uploads whatever is new, until it is told to finish or its block ends."""

    def __init__(self, uploader: Uploader, config: Tree, from_server: bool = False) -> None:
        """Start the process. Unless it comes from the fork server, the caller is forked."""
        self._uploader, self._timeout = uploader, config["trainer"]["timeout"]
        self._pipe, other_end = multiprocessing.Pipe()
        arguments = (uploader, other_end, dict(os.environ), secrets.masks)
        if from_server:
            self._process = start_from_server(_mirror_main, arguments)
        else:
            fork = multiprocessing.get_context("fork")
            self._process = fork.Process(target=_mirror_main, args=arguments)
            with stop_signals_blocked():
                self._process.start()
        other_end.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.join()
        self._pipe.close()

    def finish(self) -> str | None:
        """Wait for one more upload of everything. Return a message if the copy lacks something."""
        try:
            self._pipe.send("finish")
            cause = self._wait()
        except (OSError, EOFError):
            cause = "The process that copies it has died."
        if cause is None:
            return None
        return secrets.redact(
            f"remote_dir: the copy in {self._uploader.remote} is not up to date. {cause} Nothing "
            f"is lost in {self._uploader.folder}. To complete the copy, resume it."
        )

    def _wait(self) -> str | None:
        signals: list[int] = []
        began, seconds = time.monotonic(), float(Duration.parse(self._timeout).amount)
        failing_since, cause, has_told = None, "", False
        with on_signals(signals.append):
            while not signals:
                if self._pipe.poll(_SECONDS_BETWEEN_LOOKS):
                    failure: _Failure | None = self._pipe.recv()
                    if failure is None:
                        return None
                    failing_since, cause = failing_since or time.monotonic(), failure.cause
                    if not failure.may_pass or time.monotonic() - failing_since >= _OUTAGE_SECONDS:
                        return cause
                waited = time.monotonic() - began
                if waited > seconds:
                    return cause or f"The upload took longer than trainer.timeout={self._timeout}."
                if waited > 2 and not has_told:
                    has_told = True
                    _say(f"Waiting for the copy in {self._uploader.remote}. Ctrl-C gives up.")
        return "A signal ended the wait for it."


def _mirror_main(
    uploader: Uploader, pipe: Connection, environment: dict[str, str], masks: dict[str, str]
) -> None:
    die_with_parent()
    handle_stop_signals(signal.SIG_IGN)  # the last checkpoint comes after such a signal
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)  # Slurm's warning
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    os.environ.clear()
    os.environ.update(environment)
    secrets.masks.update(masks)
    with suppress(ValueError, OSError):  # all files of the waiting checkpoints are held open
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    while not (uploader.has_begun() or pipe.poll(_SECONDS_BETWEEN_LOOKS)):
        pass
    _keep_uploading(uploader, pipe)


def _keep_uploading(uploader: Uploader, pipe: Connection) -> None:
    """Upload until an attempt that began after the word to finish has succeeded."""
    failures, warned_at, is_finishing = 0, None, False
    while True:
        if not is_finishing and pipe.poll():
            is_finishing = bool(pipe.recv())
        news = uploader.news()
        failure = _attempt(uploader)
        if failure is None:
            if warned_at:
                _report(uploader, f"remote_dir: the copy in {uploader.remote} is up to date again.")
            if is_finishing:
                pipe.send(None)
                return
            failures, warned_at = 0, None
            due = time.monotonic() + _SECONDS_BETWEEN_UPLOADS
            while time.monotonic() < due and uploader.news() == news:
                if pipe.poll(_SECONDS_BETWEEN_LOOKS):
                    break
            continue

        failures += 1
        if is_finishing:
            pipe.send(failure)
        is_due = not warned_at or time.monotonic() - warned_at > _SECONDS_BETWEEN_WARNINGS
        if failures > 1 and is_due:  # one alone may be of a file that was just pruned
            warned_at = time.monotonic()
            _report(uploader, f"warning: remote_dir: {failure.cause} Trying again.")
        pipe.poll(min(0.25 * 2 ** min(failures, 10), _LONGEST_PAUSE_SECONDS))


def _attempt(uploader: Uploader) -> _Failure | None:
    try:
        uploader.upload()
    except ConfigError as error:
        return _Failure(str(error).removeprefix("remote_dir: "), isinstance(error, RemoteError))
    except Exception as error:  # whatever it is, training must go on
        return _Failure(f"{type(error).__name__}: {error}.", may_pass=True)
    return None


def _report(uploader: Uploader, message: str) -> None:
    """Print a message, and add it to the run's log."""
    _say(message)
    if (log := uploader.folder / "train.log").is_file():
        with suppress(OSError), log.open("a", encoding="utf-8") as file:
            file.write(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {secrets.redact(message)}\n")


def _say(message: str) -> None:
    with suppress(OSError):  # the terminal may have closed
        print(secrets.redact(message), file=sys.stderr, flush=True)
