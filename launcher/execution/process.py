"""Runs a job in its own process, so that run.json says how it ended even after a crash."""

import atexit
import gc
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, chdir, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from multiprocessing.connection import Connection

from launcher import secrets
from launcher.config.built_in import schema_of
from launcher.config.search_path import extend_import_path
from launcher.config.tree import is_program
from launcher.errors import ConfigError
from launcher.execution.masked_output import MaskedOutput, masked_here, write_to
from launcher.execution.out_of_memory import with_memory_advice
from launcher.execution.server import TRAINING_PRELOAD, start_from_server
from launcher.execution.signals import exit_now, on_signals
from launcher.execution.watchdog import HeartbeatFile, Watchdog
from launcher.job.debugger import Prompt
from launcher.job.hydra_job import mask_hidden_values
from launcher.job.job import Job, Outcome
from launcher.job.program import launch_of, run_program
from launcher.runs.folder import RunFolder
from launcher.runs.lock import lock_folder
from launcher.runs.stop_request import StopFile
from trainers.schema.components import Task
from trainers.system.signals import (
    STOP_SIGNALS,
    die_with_parent,
    handle_stop_signals,
    stop_signals_blocked,
)

_SECONDS_BETWEEN_CHECKS = 0.1


class JobProcess:
    """The process of one job, which starts at once."""

    def __init__(
        self,
        job: Job,
        from_server: bool,
        environment: Mapping[str, str] | None = None,
        cpus: list[int] | None = None,
        stop_file: StopFile | None = None,
    ) -> None:
        """Start the job.

        Args:
            job: The job to run.
            from_server: Whether to start it from the fork server. If not, the calling process is
                forked, and so must have no threads and must not have used CUDA.
            environment: More variables for the job.
            cpus: The cores that the job is bound to.
            stop_file: Where `launcher stop` reaches the job, besides in the job's own folder.
        """
        self.job = job
        self._stop_signal = 0
        self._stop_files = [stop_file] if stop_file else []
        if job.trains or is_program(job.config):
            self._stop_files.append(StopFile(job.directory))
        # The agent has a watchdog of its own, and a user's program gives no signs of progress.
        is_watched = not (_needs_agent(job) or is_program(job.config))
        self._watchdog = Watchdog(job.config["trainer"]["timeout"]) if is_watched else None
        self._hang: Outcome | None = None
        self._after_end = ExitStack()
        self._reports, sender = multiprocessing.Pipe(duplex=False)
        variables = {**os.environ, **job.environment, **(environment or {})}
        self._prompt = None if from_server or job.log or _needs_agent(job) else Prompt()
        masks = _masks_for(job)
        self._output = MaskedOutput(masks, job.log) if masks else None
        streams = self._output.streams if self._output else []
        heartbeats = self._watchdog.file if self._watchdog else None
        arguments = (job, sender, variables, cpus, self._prompt, streams, heartbeats)
        if from_server:
            self._process = start_from_server(_job_main, arguments, _preloaded_for(job))
        else:
            # A single job is forked directly, before torch is imported. Starting the server pays
            # only for a sweep, or where the caller may have threads or have used CUDA.
            fork = multiprocessing.get_context("fork")
            self._process = fork.Process(target=_job_main, args=arguments)
            with stop_signals_blocked():
                self._process.start()
        sender.close()

    def poll(self) -> bool:
        """Act on a hang and on `launcher stop`, and return whether the job still runs."""
        if not self._process.is_alive():
            return False
        if not self._stop_signal and any(file.is_requested() for file in self._stop_files):
            self.stop(signal.SIGTERM)
        if self._watchdog and not self._hang:
            self._watchdog.stop_signal = self._stop_signal
            self._hang = self._watchdog.check()
        if self._hang:
            self._process.kill()
        return True

    @property
    def sentinel(self) -> int:
        """A handle for `multiprocessing.connection.wait`, which is ready once the process ends."""
        return self._process.sentinel

    def stop(self, number: int) -> None:
        """Pass a signal on. A second Ctrl-C doesn't wait for the checkpoint."""
        if number == signal.SIGINT and self._prompt and self._prompt.is_open:
            return  # the terminal has sent it to the debugger too
        is_second_ctrl_c = self._stop_signal == number == signal.SIGINT
        self._stop_signal = self._stop_signal or number
        assert self._process.pid is not None
        if is_program(self.job.config):
            self._after_end.enter_context(_ending_descendants(self._process.pid))
        with suppress(ProcessLookupError):
            os.kill(self._process.pid, signal.SIGKILL if is_second_ctrl_c else number)

    def wait(self) -> Outcome:
        """Wait for the process to end, and return the job's outcome."""
        while self.poll():
            self._process.join(_SECONDS_BETWEEN_CHECKS)
        self._after_end.close()
        if self._output:
            self._output.close()
        outcome = None
        with self._reports, suppress(EOFError):
            outcome = self._reports.recv() if self._reports.poll() else None
        outcome, exit_code = outcome or self._hang, self._process.exitcode or 0
        number = self._stop_signal or (-exit_code if -exit_code in STOP_SIGNALS else 0)
        if outcome is None and number:
            outcome = Outcome("interrupted", 128 + number)
        outcome = with_memory_advice(outcome or Outcome.of_death("The job", exit_code), self.job)
        if outcome.error and self.job.log:
            with suppress(OSError), self.job.log.open("a", encoding="utf-8") as log:
                log.write(f"{outcome.traceback or ''}error: {outcome.error}\n")
        if outcome.exit_code:
            self._record(outcome)
        if outcome.error and not outcome.directory:
            return replace(outcome, directory=self.job.directory)
        return outcome

    def _record(self, outcome: Outcome) -> None:
        """Put the outcome in the run's record. Rank 0 may have died, or not known the cause."""
        folder = RunFolder(self.job.directory)
        with suppress(ConfigError, OSError):
            if not folder.holds_run or folder.read_record().get("launch") != self.job.id:
                return
            with lock_folder(folder.path):
                record = folder.read_record()
                ending = {"status": outcome.status, "error": outcome.error}
                if record["status"] in ("running", "failed") and record | ending != record:
                    folder.write_record(record | ending)
                    with (folder.path / "train.log").open("a", encoding="utf-8") as log:
                        log.write(f"{outcome.traceback or ''}{outcome.error or outcome.status}\n")


def run_in_process(
    job: Job, from_server: bool = False, stop_file: StopFile | None = None
) -> Outcome:
    """Run the job in a process of its own and wait for it, passing stop signals on."""
    if job.config["trainer"]["pdb"] and not from_server:
        return run_here(job)
    early: list[int] = []
    with on_signals(early.append):
        process = JobProcess(job, from_server, stop_file=stop_file)
        with on_signals(process.stop):
            for number in early:
                process.stop(number)
            return process.wait()


@contextmanager
def _ending_descendants(pid: int) -> Iterator[None]:
    """Note a process's descendants, and terminate them at the end of the block.

    A program that is stopped may leave its workers behind, on the GPU that the next job gets.
    """
    import psutil  # slow to import, and few jobs get here

    descendants = []
    with suppress(psutil.NoSuchProcess):
        descendants = psutil.Process(pid).children(recursive=True)
    yield
    for process in descendants:
        with suppress(psutil.Error):
            process.terminate()


def _needs_agent(job: Job) -> bool:
    """Return whether torch's elastic agent runs the job, for its ranks or for its restarts."""
    trainer = job.config["trainer"]
    return trainer["devices"] * trainer["nodes"] > 1 or job.max_restarts > 0


def _preloaded_for(job: Job) -> list[str]:
    """Return the modules that the fork server imports, if this job is its first."""
    if is_program(job.config):
        return launch_of(job.config).preloaded
    # A library may read the environment as it loads, and must then see the job's own variables.
    of_task = () if job.environment else schema_of(job.config, "task", Task).preloaded
    return [TRAINING_PRELOAD, *of_task]


def _masks_for(job: Job) -> dict[str, str]:
    """Return what to mask in the job's output, even if another process composed its config."""
    if is_program(job.config):
        launch_of(job.config).mask_hidden_values()
    else:
        mask_hidden_values(job.config)
    return secrets.masks


def run_here(job: Job) -> Outcome:
    """Run the job in this process, as torchrun and an editor's debugger need."""
    os.environ.update(job.environment)
    from launcher.job.rank import run_rank

    masks, debugged = _masks_for(job), job.config["trainer"]["pdb"]
    masking = masked_here(masks) if masks else nullcontext()
    stopping = _obeying(StopFile(job.directory)) if job.trains else nullcontext()
    with masking, stopping, chdir(os.getcwd()):  # hydra.job.chdir is for the job alone
        outcome = run_rank(job, debugged=debugged)
    outcome = with_memory_advice(outcome, job)
    # The debugger has printed the traceback already.
    return replace(outcome, traceback=None) if debugged else outcome


@contextmanager
def _obeying(stop_file: StopFile) -> Iterator[None]:
    """Turn a request of `launcher stop` into a signal, in a job that has no parent to do so."""
    has_ended = threading.Event()

    def watch() -> None:
        while not has_ended.wait(_SECONDS_BETWEEN_CHECKS):
            if stop_file.is_requested():
                os.kill(os.getpid(), signal.SIGTERM)
                return

    threading.Thread(target=watch, name="stop-file", daemon=True).start()
    try:
        yield
    finally:
        has_ended.set()


def _job_main(
    job: Job,
    reports: Connection,
    environment: dict[str, str],
    cpus: list[int] | None,
    prompt: Prompt | None,
    masked_streams: list[Connection],
    heartbeats: HeartbeatFile | None,
) -> None:
    """Set up the job's process, run the job, and send its outcome to the parent."""
    die_with_parent()
    if not is_program(job.config):  # it needs the handlers of the libraries that it shares
        atexit._clear()  # the parent runs its own
    os.environ.clear()
    os.environ.update(environment)
    extend_import_path()
    if cpus:
        os.sched_setaffinity(0, cpus)
    if masked_streams:
        write_to(masked_streams)
    elif job.log:
        log = os.open(job.log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        os.dup2(log, 1)
        os.dup2(log, 2)
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)  # Slurm's warning is for the parent
    # Until training starts there is nothing to save, so a signal may simply end the process.
    handle_stop_signals(signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    try:
        if heartbeats:
            heartbeats.connect(0)
        if prompt:
            prompt.connect()
        # Importing torch makes many lasting objects, which collections would walk in vain.
        gc.disable()
        run: Callable[[Job], Outcome]
        if is_program(job.config):
            run = run_program
        elif _needs_agent(job):
            from launcher.execution.elastic import run_ranks as run
        else:
            from launcher.job.rank import run_rank

            run = partial(run_rank, ends_process=True)
        gc.freeze()
        gc.enable()
        outcome = run(job)
    except Exception as error:
        outcome = Outcome.of_exception(error)
    reports.send(outcome)
    exit_now(0)
