"""The job of a user's Hydra program, in a sweep of `hydra/sweeper=launcher`.

The job runs the program's script from its top, so that the script registers its resolvers and
schemas, and nothing but the config has to travel. Where the script calls its `@hydra.main`
function, that is called once, with the config that the sweep has composed.
"""

import atexit
import faulthandler
import gc
import io
import logging
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import wraps
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.utils import JobRuntime, JobStatus, run_job
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig, flag_override

from launcher import secrets
from launcher.config.freeze import hydra_config_of
from launcher.config.tree import META, Tree, escape, select, to_tree
from launcher.errors import ConfigError
from launcher.job.hydra_job import HydraCallbacks
from launcher.job.job import Job, Outcome
from launcher.runs.code import CodeImporter, write_code
from launcher.runs.folder import FORMAT, Record, RunFolder, config_for_record
from launcher.runs.lock import lock_folder
from launcher.runs.program_scores import returned_scores, scored
from launcher.runs.provenance import provenance
from launcher.scores import FOLDER_VARIABLE, RESTART_MARK, Scores
from trainers.system.signals import STOP_SIGNALS

#: The script's name in the copy of the user's code.
SCRIPT = "__main__.py"
#: Hydra composes this in a job, in place of the program's files, only to reach our sweeper.
_HANDOVER = "_launcher_job_"
_HANDOVER_DEFAULTS = [
    {"override hydra/sweeper": "launcher"},
    {"override hydra/hydra_logging": "none"},
]
_MAX_TEXT = 8000

#: This process's job, from the start of its script until the sweeper has called it.
waiting_job: "_ProgramJob | None" = None


@dataclass(frozen=True)
class Launch:
    """What a job needs to run the program again. It holds no secret, since Slurm stores it."""

    script: str
    module: str | None  # if the program was started with python -m
    arguments: list[str]  # those of the sweep's command
    function: str
    import_path: list[str]
    cwd: str
    #: The modules that the fork server imports for all jobs.
    preloaded: list[str]
    #: The job's config, pickled.
    config: bytes = b""
    #: Hydra's options in the command, such as --config-dir, without --multirun.
    flags: tuple[str, ...] = ()
    #: The overrides of a single run with the job's settings.
    overrides: tuple[str, ...] = ()
    #: The variables whose values are masked in the job's output.
    hidden_variables: tuple[str, ...] = ()

    def mask_hidden_values(self) -> None:
        for name in self.hidden_variables:
            if name in os.environ:
                secrets.mask(os.environ[name], name)


def launch_of(config: Tree) -> Launch:
    return config[META]["launch"]


def function_name(function: Callable[..., Any]) -> str:
    """Return a name that the program's function has in every process that runs the program."""
    named = function if hasattr(function, "__qualname__") else type(function)
    return f"{named.__module__}.{named.__qualname__}"


def run_program(job: Job) -> Outcome:
    """Run the job in this process, which must end afterwards, and return its outcome."""
    folder = RunFolder(job.directory)
    launch = launch_of(job.config)
    with lock_folder(folder.path) as lock, _programs_imports(launch):
        earlier = folder.admit(job.config)
        if earlier and earlier["status"] == "finished":  # while this job was in a queue
            return Outcome.of_record(earlier, job.config)
        launch.mask_hidden_values()
        importer = CodeImporter(job.code, job.config)
        record = _first_record(job, earlier)

        def write(changes: Record) -> Record:
            if problem := lock.problem:
                raise ConfigError(problem)
            listing = write_code(folder.path, importer.used([SCRIPT]))
            record["launches"][-1]["code"] = {file: x["hash"] for file, x in listing.items()}
            now = record | changes | {"code": listing, "updated": _now()}
            folder.write_record(now := scored(folder, now, job.config["objective"]))
            return now

        write({})
        if earlier:
            (folder.path / RESTART_MARK).touch()
        program = _ProgramJob(job)
        outcome = program.run()
        ending = {"status": outcome.status, "error": outcome.error, "returned": program.returned}
        metrics = write(ending)["metrics"]
    return Outcome.of_metrics(metrics, job.config) if outcome.status == "finished" else outcome


def _first_record(job: Job, earlier: Record | None) -> Record:
    made_with = provenance()
    return {
        "format": FORMAT,
        "name": job.config["name"],
        "status": "running",
        "overrides": job.overrides,
        "started": earlier["started"] if earlier else _now(),
        "launch": job.id,
        "provenance": made_with,
        "launches": [*(earlier["launches"] if earlier else ()), {"started": _now(), **made_with}],
        "error": None,
        "returned": None,
        "inputs": {"config": config_for_record(job.config), "files": {}},
    }


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


class _FunctionEnded(BaseException):
    """Leaves the script, since what follows its call of the function is for the sweep's end."""


class _ProgramJob:
    """Runs the program's script, and calls its function with the job's config."""

    def __init__(self, job: Job) -> None:
        self._job, self._launch = job, launch_of(job.config)
        self._outcome: Outcome | None = None
        self.returned = Scores()

    def run(self) -> Outcome:
        global waiting_job
        self._prepare_process()
        waiting_job, hydra.main = self, self._handing_over(hydra.main)
        try:
            self._run_script()
        except BaseException as error:
            self._outcome = self._outcome or self._outcome_of(
                error, "before it called its function"
            )
        outcome = self._outcome or Outcome(
            "failed", 1, f"The program ended without a call of {self._launch.function}."
        )
        if outcome.status == "finished":
            threading._shutdown()  # type: ignore[attr-defined]  # one may still be saving results
        _run_exit_handlers()
        return outcome

    def call(self, context: HydraContext, function: TaskFunction) -> NoReturn:
        """Call the program's function as Hydra's own launcher would. The sweeper calls this."""
        global waiting_job
        waiting_job = None

        @wraps(function)
        def masked(config: DictConfig) -> None:
            _mask_log_handlers()
            return function(config)

        try:
            os.chdir(self._launch.cwd)
            # Trackers record these, and Lightning starts the other ranks with them.
            sys.argv[1:] = [*self._launch.flags, *self._launch.overrides]
            config = self._config()
            JobRuntime().set("name", config.hydra.job.name)
            with hydra_config_of(config):
                context = replace(context, callbacks=_JobCallbacks(config))  # type: ignore[arg-type]
            result = run_job(masked, config, "hydra.sweep.dir", "hydra.sweep.subdir", context)
            if result.status is JobStatus.COMPLETED and (stopped := self._interruption()):
                self._outcome = stopped
            else:
                self.returned = returned_scores(result.return_value)  # this raises its error
                self._outcome = Outcome("finished")
        except BaseException as error:
            is_done = isinstance(error, SystemExit) and not error.code and not self._interruption()
            self._outcome = Outcome("finished") if is_done else self._outcome_of(error)
        raise _FunctionEnded

    def _prepare_process(self) -> None:
        """Make this process, which was forked, like a new one that runs the program."""
        os.environ[FOLDER_VARIABLE] = str(self._job.directory)
        multiprocessing.set_start_method(None, force=True)
        faulthandler.enable()
        # Otherwise all jobs that set no seed would draw the fork server's random numbers.
        if "numpy.random" in sys.modules:
            sys.modules["numpy.random"].seed()
        if "torch" in sys.modules:
            sys.modules["torch"].default_generator.seed()

        # A program may catch a stop signal and return, as if it had finished. Python notes each
        # signal in this pipe, whatever handlers the program sets.
        self._signals, writer = os.pipe()
        for descriptor in (self._signals, writer):
            os.set_blocking(descriptor, False)
        signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
        os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))
        self._received = b""
        signal.signal(signal.SIGINT, _interrupt_once)

    def _run_script(self) -> None:
        launch = self._launch
        main = sys.modules["__main__"] = sys.modules["__mp_main__"] = ModuleType("__main__")
        main.__file__, sys.argv = launch.script, [launch.script, *launch.arguments]
        if launch.module:
            main.__spec__ = find_spec(launch.module)
            main.__package__ = launch.module.rpartition(".")[0]
        saved = self._job.code.get(SCRIPT)  # an installed program has no copy
        source = saved.source if saved else Path(launch.script).read_bytes()
        exec(compile(source, launch.script, "exec", dont_inherit=True), vars(main))

    def _handing_over(self, hydra_main: Callable[..., Any]) -> Callable[..., Any]:
        """Return a `hydra.main` that goes straight to our sweeper.

        Hydra's own would read the program's files, which may have been edited since the launch,
        and tell the program's callbacks that a sweep begins.
        """

        def main(*arguments: Any, **keywords: Any) -> Callable[[TaskFunction], Any]:
            decorate = hydra_main(*arguments, **keywords)

            def decorator(function: TaskFunction) -> Callable[..., Any]:
                decorated = decorate(function)

                @wraps(decorated)
                def call(cfg_passthrough: DictConfig | None = None) -> Any:
                    if waiting_job is None or cfg_passthrough is not None:
                        return decorated(cfg_passthrough)
                    if function_name(function) != self._launch.function:
                        return None  # the script sweeps that function before this one
                    ConfigStore.instance().store(_HANDOVER, {"defaults": _HANDOVER_DEFAULTS})
                    sys.argv[1:] = [*self._launch.flags, "--multirun", "--config-name", _HANDOVER]
                    return decorated()

                return call

            return decorator

        return main

    def _config(self) -> DictConfig:
        config = pickle.loads(self._launch.config)
        settings, folder = config.hydra, self._job.directory
        number = select(self._job.config, f"{META}.hydra.job.num")
        with flag_override(settings, ["readonly", "struct"], False):
            sweep = settings.sweep.dir
            settings.sweep.subdir = escape(str(folder.relative_to(sweep)))
            settings.run.dir = settings.runtime.output_dir = escape(str(folder))
            settings.job.num, settings.job.id = number, str(number)
        with hydra_config_of(config), flag_override(settings, ["readonly", "struct"], False):
            # Hydra 1.4 would write the values of these to hydra.yaml.
            for name, written in to_tree(settings.job.env_set).items():
                if "${oc.env:" in written:
                    os.environ[name] = settings.job.env_set.pop(name)
        return config

    def _interruption(self) -> Outcome | None:
        """Return the outcome of a stopped job, if this process has had a stop signal."""
        with suppress(BlockingIOError):
            self._received += os.read(self._signals, 1 << 16)
        numbers = [number for number in self._received if number in STOP_SIGNALS]
        return Outcome("interrupted", 128 + numbers[0]) if numbers else None

    def _outcome_of(self, error: BaseException, when: str = "") -> Outcome:
        if stopped := self._interruption():
            return stopped
        if isinstance(error, SystemExit):
            return Outcome(
                "failed", 1, f"The program called sys.exit({error.code!r}) {when}".strip() + "."
            )
        message = secrets.redact(f"{type(error).__name__}: {error}")
        trace = secrets.redact("".join(traceback.format_exception(error)))
        return Outcome("failed", 1, message[:_MAX_TEXT], trace[-_MAX_TEXT:])


class _JobCallbacks(HydraCallbacks):
    """The job's callbacks, as Hydra's `run_job` calls them."""

    def on_job_start(self, config: DictConfig, **arguments: Any) -> None:
        self.notify("on_job_start", **arguments)

    def on_job_end(self, config: DictConfig, **arguments: Any) -> None:
        self.notify("on_job_end", **arguments)


@contextmanager
def _programs_imports(launch: Launch) -> Iterator[None]:
    """Let imports find what they do in the program, which may have its own `trainers`."""
    sys.path[:] = launch.import_path
    shadowed = [
        name
        for name in ("launcher", "trainers")
        if (theirs := PathFinder.find_spec(name)) and theirs.origin
        if not os.path.samefile(theirs.origin, str(sys.modules[name].__file__))
    ]
    ours = [name for name in sys.modules if name.partition(".")[0] in shadowed]
    # This module stays, since the sweeper finds the job here.
    set_aside = {name: sys.modules.pop(name) for name in ours if name != __name__}
    try:
        yield
    finally:
        sys.modules.update(set_aside)


def _interrupt_once(_number: int, _frame: object) -> None:
    # A Ctrl-C comes both from the terminal and from the sweep, which kills the job at a second one.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    raise KeyboardInterrupt


def _mask_log_handlers() -> None:
    """Keep hidden values out of the files that Hydra's logging writes."""
    if not secrets.masks:
        return
    for logger in (logging.root, *logging.root.manager.loggerDict.values()):
        for handler in getattr(logger, "handlers", ()):
            handler.addFilter(secrets.redact_record)


def _run_exit_handlers() -> None:
    """Do what Python does at its exit, since a forked process ends without that."""
    atexit._run_exitfuncs()
    for file in (x for x in gc.get_objects() if type(x) in (io.TextIOWrapper, io.BufferedWriter)):
        with suppress(OSError, ValueError):
            file.flush()
