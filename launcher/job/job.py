"""`Job`, which a job's process is given, and `Outcome`, which it returns."""

import errno
import signal
import traceback
import uuid
from bdb import BdbQuit
from collections.abc import Callable
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from omegaconf import OmegaConf

from launcher.config.schema.conditions import Metrics, unmet
from launcher.config.tree import META, Tree, escape, is_program, select
from launcher.runs.code import Code
from launcher.secrets import redact, redact_override
from trainers.errors import InputError, TrainingError

if TYPE_CHECKING:
    from trainers.world import World

_DEBUGGER_QUIT = (
    "The debugger has quit. If it took no input, run a single job on a terminal with debug=pdb: "
    "sweeps, several ranks, jobs with restarts and loader workers can't read from one."
)
#: torch has no class for this error.
_DEAD_WORKER = "RuntimeError: DataLoader worker (pid"
_MAX_TEXT = 8000
ATTRIBUTES_FILE = "attributes.json"
#: The variable that tells a sweep's job how many of its jobs may share this machine.
JOBS_AT_ONCE = "LAUNCHER_JOBS_AT_ONCE"


class Restart(NamedTuple):
    """When and why a job's ranks were started again."""

    time: str
    cause: str
    stack: str  # of a rank that hung


@dataclass(frozen=True)
class Job:
    """All that a process needs to run one job."""

    config: Tree
    directory: Path
    overrides: list[str]
    dry_run: bool = False  # build everything and take one step, but write nothing
    lists_attributes: bool = False  # end by writing ATTRIBUTES_FILE, for check --resume
    log: Path | None = None  # takes the place of stdout and stderr
    rendezvous: str | None = None  # for this launch only, unlike trainer.rendezvous
    node_rank: int | None = None  # where a cluster has numbered the nodes
    #: What to do in place of training, as `launcher eval` does. It is pickled with the job.
    action: Callable[["Job", "World"], "Outcome"] | None = None
    replay: int | None = None  # the step to take again, in place of training
    rung: Fraction | None = None  # the share of the run at which to pause and score it
    code: Code = field(default_factory=dict)  # the user's modules, as they were at the launch
    restarts: tuple[Restart, ...] = ()  # those so far
    id: str = field(default_factory=lambda: uuid.uuid4().hex)

    def __post_init__(self) -> None:
        object.__setattr__(self, "overrides", [*map(redact_override, self.overrides)])

    @property
    def trains(self) -> bool:
        """Whether the job trains a run with our loop, and so has checkpoints to continue from."""
        return not (self.dry_run or self.action or self.replay or is_program(self.config))

    @property
    def max_restarts(self) -> int:
        return self.config["trainer"]["restarts"] if self.trains else 0

    def describe_restart(self) -> str:
        """Return the message about the latest restart."""
        _, cause, stack = self.restarts[-1]
        return f"{stack}Restart {len(self.restarts)} of {self.max_restarts}, after this: {cause}"

    @property
    def environment(self) -> dict[str, str]:
        """The variables that hydra.job.env_set gives the job."""
        if not (variables := select(self.config, f"{META}.hydra.job.env_set")):
            return {}
        folder = escape(str(self.directory.absolute()))
        config = OmegaConf.create(self.config | {"output_dir": folder, META: variables})
        return {name: str(value) for name, value in config[META].items()}


@dataclass(frozen=True)
class Outcome:
    """How a job ended."""

    status: str  # as in run.json
    exit_code: int = 0
    error: str | None = None
    traceback: str | None = None
    directory: Path | None = None  # on several nodes, the first node's choice
    objective: tuple[str, str] | None = None  # its name and mode, from a dry run
    result: dict[str, Any] | None = None  # of an `action` or a replay
    unmet: tuple[str, ...] = ()  # a sentence for each condition of `expect` that fails
    #: Whether memory ran out, or a process got SIGKILL, died in another way or made no progress.
    failure: Literal["memory", "kill", "crash", "hang"] | None = None

    def __post_init__(self) -> None:
        for name in ("error", "traceback"):
            object.__setattr__(self, name, getattr(self, name) and redact(getattr(self, name)))

    @property
    def may_restart(self) -> bool:
        """Whether the job has died or hung. An exception would only come again."""
        return self.failure in ("kill", "crash", "hang")

    @classmethod
    def of_metrics(cls, metrics: Metrics, config: Tree) -> "Outcome":
        """Return the outcome of a finished run, which fails if the config's `expect` is unmet."""
        failures = unmet(config.get("expect", ()), metrics)
        return cls("finished", 1 if failures else 0, unmet=failures)

    @classmethod
    def of_record(cls, record: Tree, config: Tree) -> "Outcome":
        """Return the outcome of a run that has ended earlier."""
        status = record["status"]
        if status == "finished":
            return cls.of_metrics(record["metrics"], config)
        exit_code = 0 if status in ("paused", "pruned", "pending") else 1
        return cls(status, exit_code, record.get("error"))

    @classmethod
    def of_exception(cls, error: BaseException) -> "Outcome":
        """Return the outcome of a job that raised. Only an unforeseen error keeps its traceback."""
        if isinstance(error, InputError | TrainingError):
            return cls("failed", 2 if isinstance(error, InputError) else 1, str(error))
        if isinstance(error, BdbQuit):
            return cls("failed", 1, _DEBUGGER_QUIT)
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            remedy = "Checkpoints are whole. Free some space, then run the same command."
            return cls("failed", 1, f"The disk is full: {error}. {remedy}")
        message = redact(f"{type(error).__name__}: {error}")[:_MAX_TEXT]
        phrases = ("out of memory", "can't allocate memory", "memoryerror")
        if any(phrase in message.lower() for phrase in phrases):
            return cls("failed", 1, f"Out of memory: {message.splitlines()[0]}", failure="memory")
        if message.startswith(_DEAD_WORKER):
            cause = str(error.__cause__ or "")  # which names the signal, if torch has seen it
            text = cause if cause.startswith("DataLoader worker") else str(error)
            return cls("failed", 1, text.strip(), failure="kill" if "Killed" in text else "crash")
        if "view size is not compatible" in message:
            message += " Or, on CUDA, set trainer.channels_last=false."
        trace = redact("".join(traceback.format_exception(error)))
        return cls("failed", 1, message, trace[-_MAX_TEXT:])

    @classmethod
    def of_death(cls, who: str, exit_code: int) -> "Outcome":
        """Return the outcome of a process that ended without reporting one."""
        if exit_code >= 0:
            error = f"{who} exited with code {exit_code} before the run ended."
            return cls("failed", 1, error, failure="crash")
        number = signal.Signals(-exit_code)
        error = f"{who} was killed by {number.name}."
        return cls("failed", 1, error, failure="kill" if number == signal.SIGKILL else "crash")
