"""`Job`, which a job's process is given, and `Outcome`, which it returns."""

import errno
import signal
import traceback
import uuid
from bdb import BdbQuit
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from omegaconf import OmegaConf

from launcher.config.schema.conditions import Metrics, unmet
from launcher.config.tree import META, Tree, escape, select
from launcher.runs.code import Code
from launcher.secrets import redact, redact_override
from trainers.errors import InputError, TrainingError

if TYPE_CHECKING:
    from trainers.world import World

_LESS_MEMORY = (
    "Lower trainer.batch_size (and raise trainer.accumulate to match), head.workspace_mb or "
    "head.sample_rate; or use head.dtype=bf16, mixed precision or more trainer.devices."
)
_DEBUGGER_QUIT = (
    "The debugger has quit. If it took no input, run a single job on a terminal with debug=pdb: "
    "sweeps, several ranks and data loader workers can't read from one."
)
_MAX_TEXT = 8000
ATTRIBUTES_FILE = "attributes.json"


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
    code: Code = field(default_factory=dict)  # the user's modules, as they were at the launch
    id: str = field(default_factory=lambda: uuid.uuid4().hex)

    def __post_init__(self) -> None:
        object.__setattr__(self, "overrides", [*map(redact_override, self.overrides)])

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

    def __post_init__(self) -> None:
        for name in ("error", "traceback"):
            object.__setattr__(self, name, getattr(self, name) and redact(getattr(self, name)))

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
            return cls("failed", 1, f"Out of memory. {_LESS_MEMORY}\n{message.splitlines()[0]}")
        if "view size is not compatible" in message:
            message += " Or, on CUDA, set trainer.channels_last=false."
        trace = redact("".join(traceback.format_exception(error)))
        return cls("failed", 1, message, trace[-_MAX_TEXT:])

    @classmethod
    def of_death(cls, who: str, exit_code: int, is_program: bool = False) -> "Outcome":
        """Return the outcome of a process that ended without reporting one."""
        if exit_code >= 0:
            return cls("failed", 1, f"{who} exited with code {exit_code} before the run ended.")
        number = signal.Signals(-exit_code)
        hint = ""
        if number == signal.SIGKILL and is_program:
            hint = " That may have been for lack of memory."
        elif number == signal.SIGKILL:
            hint = f" If that was for lack of memory: {_LESS_MEMORY}"
        return cls("failed", 1, f"{who} was killed by {number.name}.{hint}")
