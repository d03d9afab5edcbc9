"""`launcher stop`, which makes a running job or a whole sweep save and stop."""

import argparse
import shlex
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from launcher.cli.parser import path_argument
from launcher.errors import ConfigError
from launcher.runs.folder import RunFolder
from launcher.runs.lock import TRANSFER_LOCK, may_be_locked
from launcher.runs.stop_request import request_stop

_SECONDS_BETWEEN_LOOKS = 0.1
_LONGEST_SECONDS_BETWEEN_QUERIES = 10


def define_stop(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dir", type=path_argument, metavar="DIR", help="A run's or sweep's folder.")
    parser.set_defaults(handler=_stop)


def _stop(args: argparse.Namespace) -> int:
    folder, submissions = args.dir, _submissions(args.dir)
    if not (submissions or (folder / ".lock").is_file()):
        raise ConfigError(
            f"{folder} is not the folder of a run or a sweep. A new job has none until it is "
            "built. To list the runs below a folder, use: launcher runs DIR"
        )
    is_locked = _is_busy(folder)
    if is_locked or submissions or _may_be_restarting(folder):
        try:
            if folder.is_dir():  # a sweep's job has none while it waits
                request_stop(folder)
        except OSError as error:
            raise ConfigError(f"stop: can't write to {folder}: {error.strerror}.") from error
    wait_for_slurm = _cancel_waiting_jobs(submissions) if submissions else None
    if not (is_locked or wait_for_slurm):
        print(f"No job is running in {folder}.", file=sys.stderr)
        return 0
    print(f"Waiting for {folder} to save and stop. Ctrl-C ends only this wait.", file=sys.stderr)
    while is_locked and _is_busy(folder):
        time.sleep(_SECONDS_BETWEEN_LOOKS)
    if wait_for_slurm:
        wait_for_slurm()
    has_begun = RunFolder(folder).holds_run or (folder / "sweep.json").is_file()
    how = f"launcher resume {shlex.quote(str(folder))}" if has_begun else "run its command again."
    print(f"Stopped. To continue: {how}", file=sys.stderr)
    return 0


def _is_busy(folder: Path) -> bool:
    """Return whether a launch uses the folder, or still sends its last files to `remote_dir`."""
    if may_be_locked(folder):
        return True
    sweep = _sweep_around(folder)  # one that goes on also goes on copying its jobs
    return may_be_locked(folder, TRANSFER_LOCK) and not (sweep and may_be_locked(sweep))


def _sweep_around(folder: Path) -> Path | None:
    return next((x for x in folder.parents if (x / "sweep.json").is_file()), None)


def _submissions(folder: Path) -> list[Path]:
    """Return the files that name the Slurm jobs of a run, a sweep or one job of a sweep."""
    if sweep := _sweep_around(folder):
        name = str(folder.relative_to(sweep)).replace("/", "_")
        if (file := sweep / "slurm" / f"{name}.submitted").is_file():
            return [file, *folder.glob("slurm/*.submitted")]
    return [*folder.glob("slurm/*.submitted")]


def _may_be_restarting(folder: Path) -> bool:
    """Return whether the run's job may live, although it holds no lock between two starts."""
    with suppress(ConfigError):
        return RunFolder(folder).read_record()["status"] in ("running", "failed")
    return False


def _cancel_waiting_jobs(submissions: list[Path]) -> Callable[[], None] | None:
    """Cancel the jobs that wait in Slurm's queue. If any are there, return a wait for their end."""
    from launcher.execution.slurm import NoAnswerError, cancel, still_queued, submitted_jobs

    try:
        queued = still_queued(submitted_jobs(submissions))
    except NoAnswerError as error:
        print(f"warning: {error}\nJobs in the queue stop only once they start.", file=sys.stderr)
        return None

    def wait() -> None:
        left, pause = queued, _SECONDS_BETWEEN_LOOKS
        while left:
            time.sleep(pause)
            pause = min(1.5 * pause, _LONGEST_SECONDS_BETWEEN_QUERIES)
            with suppress(NoAnswerError):
                left = still_queued(left)

    for job in queued:
        cancel(job, only_waiting=True)
    return wait if queued else None
