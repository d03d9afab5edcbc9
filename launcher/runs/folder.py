"""A run folder: the one reader and writer of its record and its config."""

import json
import os
import pickle
import re
import shlex
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import yaml

from launcher.config.tree import (
    META,
    PROGRAM,
    Tree,
    is_program,
    map_text,
    select,
    to_yaml,
    unescape,
)
from launcher.config.yaml_files import QuickLoader
from launcher.errors import ConfigError
from launcher.runs import migrate
from launcher.runs.code import Code, code_to_run, read_code
from launcher.runs.differences import (
    Differences,
    describe,
    result_changing,
)
from launcher.runs.lock import lock_folder
from trainers.system.atomic_write import replace_file

Record = dict[str, Any]
FORMAT = migrate.FORMAT
#: These settings are not stored, so that a folder can move and `code=` holds for one launch only.
_FOR_ONE_LAUNCH = {"output_dir": None, "code": None}
#: Our other keys stay at their defaults in the job of a Hydra program, and mean nothing there.
_FOR_PROGRAMS = (PROGRAM, "name", "objective", "expect", "cluster", META)
#: In the folder of a sweep's job that failed before its first step, and so has no run.json.
FAILURE_FILE = "failure.json"
_TOP_LEVEL_KEY = re.compile(rb"\n(?=\w)")
_Finite = Annotated[float, msgspec.Meta(ge=-sys.float_info.max, le=sys.float_info.max)]
_Share = Annotated[str, msgspec.Meta(pattern=r"^1/[1-9]\d*$")]
_TAIL_BYTES = 2**15
_EVENT = msgspec.json.Decoder(dict[str, int | float | None])
#: The files that a run writes before its run.json.
_FIRST_FILES = (
    *("config.yaml", "data.json", "config.json", "tokenizer.json", "tokenizer.model"),
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "vocab.txt"),
    *("vocab.json", "merges.txt", "chat_template.jinja", "data_files.zip", "code"),
    *("holdout.json", "trained_on.npy", "center_names.json"),
)
#: A folder that has one of these, but no run.json, is refused as an output_dir.
_OUR_FILES = (
    "checkpoints",
    "frozen",
    "metrics.jsonl",
    "model.safetensors",
    *_FIRST_FILES,
    "train.log",
    "plots.json",
)


class _Objective(msgspec.Struct):
    name: str
    mode: Literal["max", "min"]
    value: _Finite | None


class _Best(msgspec.Struct):
    step: int
    value: _Finite


class _Module(msgspec.Struct):
    hash: str
    origin: str


class _Inputs(msgspec.Struct):
    config: dict[str, Any] | str | None = None
    files: dict[str, str] = {}
    accepted: list[dict[str, Any]] = []


class _Record(msgspec.Struct):
    """The fields of run.json that readers rely on."""

    status: str
    step: int | None = None
    objective: _Objective | None = None
    best: _Best | None = None
    metrics: dict[str, _Finite | None] = {}
    rungs: dict[_Share, _Finite | None] = {}
    error: str | None = None
    overrides: list[str] = []
    code: dict[str, _Module] = {}
    fingerprint: dict[str, Any] = {}
    launches: list[dict[str, Any]] = []
    inputs: _Inputs = msgspec.field(default_factory=_Inputs)


class Unreadable(ConfigError):
    """A run's record or config is damaged."""

    def __init__(self, file: Path, error: Exception, remedy: str) -> None:
        reason = getattr(error, "strerror", None) or getattr(error, "problem", None) or error
        #: The message without the folder and the remedy, for a list of runs.
        self.cause = f"{file.name} can't be read: {' '.join(str(reason).split())}."
        super().__init__(f"{file.parent}/{self.cause} {remedy}".rstrip())

    def __reduce__(self) -> tuple[type, tuple[str, ...]]:
        return ConfigError, tuple(self.problems)


def for_storage(config: Tree) -> Tree:
    """Return the config without what holds for only one launch."""
    meta = {name: value for name, value in config[META].items() if name not in ("data", "launch")}
    return config | _FOR_ONE_LAUNCH | {META: meta}


def config_for_record(config: Tree) -> Tree | str:
    """Return the config for run.json. It is YAML text if JSON can't hold it, as with `.inf`."""
    stored = for_storage(config)
    if is_program(config):
        stored = {key: stored[key] for key in _FOR_PROGRAMS if key in stored}
    with suppress(ValueError, TypeError):
        if json.loads(json.dumps(stored, allow_nan=False)) == stored:
            return stored
    return to_yaml(stored)


def hashed_keys(record: Record) -> set[str]:
    """Return the keys whose files the run has hashed, such as `weights` or `dataset.root`."""
    labels = select(record, "inputs.files", {})
    return {label for label in labels if "." in label or label in ("weights", "fork_from")}


def comparable_configs(configs: Sequence[Tree]) -> list[Tree]:
    """Return the recorded configs of several runs, in a form in which they can be compared."""
    return migrate.complete_configs(configs)


def new_run_path(name: str) -> Path:
    """Return a new folder's path. A random suffix keeps apart runs that start in one second."""
    slug = "".join(c if c.isalnum() or c in "._-" else "-" for c in name)[:40]
    return (
        Path.cwd() / "outputs" / f"{datetime.now():%Y-%m-%d/%H-%M-%S}_{slug}_{os.urandom(2).hex()}"
    )


class RunFolder:
    """The folder of one run, which need not exist yet."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @classmethod
    def existing(cls, path: Path) -> "RunFolder":
        """Return the run in a folder that the user has named, or refuse the folder."""
        if cls(path).holds_run:
            return cls(path)
        if not os.path.exists(path):
            raise ConfigError(f"{path} is not a run folder, since it does not exist.")
        if (run := cls.around(path)) and run.owns(path):
            raise ConfigError(f"{path} is a part of a run. Name the run's folder, {run.path}.")
        raise ConfigError(
            f"{path} is not a run folder, since it has no run.json. "
            "To list the runs below a folder, use: launcher runs DIR"
        )

    @classmethod
    def of_weights(cls, file: Path) -> "RunFolder | None":
        """Return the run that wrote this file, as its result or in a checkpoint, if any did.

        What a user's Hydra program has saved in its job's folder is a file like any other.
        """
        run = cls.around(file.parent)
        return run if run and run.owns(file) and not run.holds_program() else None

    @classmethod
    def around(cls, path: Path) -> "RunFolder | None":
        """Return the run at this path, or the run whose checkpoint is there."""
        return next((run for run in map(cls, (path, *path.parents[:2])) if run.holds_run), None)

    @property
    def holds_run(self) -> bool:
        return os.path.isfile(self.path / "run.json")

    def holds_program(self, record: Record | None = None) -> bool:
        """Return whether this run is a job of a user's Hydra program."""
        return is_program(_config_in(record or self.read_record()) or {})

    def owns(self, file: Path) -> bool:
        """Return whether the run has, or may yet write, this file."""
        file, root = file.resolve(), self.path.resolve()
        trackers = ("trackers", "tensorboard", "wandb", "mlflow.json")
        ours = (
            "run.json",
            FAILURE_FILE,
            "written_files.jsonl",
            ".lock",
            ".stop",
            "slurm",
            *trackers,
            *_OUR_FILES,
        )
        return any(file.is_relative_to(root / name) for name in ours)

    def read_record(self) -> Record:
        return self._read_record(self.path / "run.json")

    def read_failure(self) -> Record | None:
        """Return a record of why the job failed, if it did so before it could begin its run."""
        file = self.path / FAILURE_FILE
        return self._read_record(file) if not self.holds_run and file.is_file() else None

    def write_failure(self, config: Tree, error: str) -> None:
        """Write why the job failed, for `runs` and `report`, unless the folder holds a run."""
        if self.holds_run:
            return
        record = {"format": FORMAT, "name": config["name"], "status": "failed", "error": error}
        record["inputs"] = {"config": config_for_record(config)}
        with suppress(OSError):  # the cause may be that the folder can't be written
            self.path.mkdir(parents=True, exist_ok=True)
            replace_file(self.path / FAILURE_FILE, json.dumps(record, indent=2).encode() + b"\n")

    def clear_failure(self) -> None:
        with suppress(OSError):
            (self.path / FAILURE_FILE).unlink()

    def _read_record(self, file: Path) -> Record:
        fork = f"if the folder has checkpoints, add fork_from={shlex.quote(str(self.path))}"
        remedy = (
            f"Restore it, delete the folder to start again, or choose another output_dir; {fork}."
        )
        try:
            record = json.loads(file.read_bytes(), parse_constant=lambda _: None)
            if not isinstance(record, dict) or "format" not in record:
                raise ValueError("it is not a run's record")
            if record["format"] > FORMAT:
                remedy = ""
                raise ValueError(f"it has format {record['format']}. Upgrade launcher")
            msgspec.convert(record, _Record)
        except (OSError, ValueError, TypeError, RecursionError, msgspec.ValidationError) as error:
            raise Unreadable(file, error, remedy) from error
        return migrate.migrate_record(record)

    def write_record(self, record: Record) -> None:
        replace_file(self.path / "run.json", json.dumps(record, indent=2).encode() + b"\n")

    def write_status(self, status: str) -> None:
        """Change the status of a run that is not running."""
        with lock_folder(self.path):
            self.write_record(self.read_record() | {"status": status, "error": None})

    def recorded_config(self, record: Record | None = None, to_show: bool = False) -> Tree:
        """Return the config that the run was made with, in today's format.

        Args:
            record: The run's record, if the caller has read it already.
            to_show: Whether to undo the escaping of text that looks like an interpolation.
        """
        record = record or self.read_record()
        config = _config_in(record)
        if config is None:
            return self._parse_config(record, to_show)
        return _upgraded(map_text(config, unescape if to_show else str), record)

    def comparable_config(self, current: Tree, record: Record | None = None) -> Tree:
        """Return the recorded config, in a form in which it can be compared with `current`."""
        return migrate.complete_config(self.recorded_config(record), current)

    def read_config(self, any_edit: bool = False) -> Tree:
        """Return config.yaml, in today's format.

        Unless `any_edit` is set, a file is refused whose edits would change the run's results.
        """
        record = self.read_record()
        if self.holds_program(record):
            raise ConfigError(
                f"{self.path} is a job of your own Hydra program, and only that can load or "
                "continue it. To finish its sweep, give launcher resume the sweep's folder."
            )
        config = self._parse_config(record, to_show=False)
        if any_edit or _config_in(record) is None or self.recorded_config(record) == config:
            return config
        recorded = self.comparable_config(config, record)
        if changes := result_changing(recorded, config, select(record, "timeline.global_batch")):
            raise ConfigError(
                f"{self.path / 'config.yaml'} was edited, and these settings would change the "
                f"run's results.\n{describe(changes)}\nUndo the edit. To start a new run with "
                f"it, use: launcher --from {shlex.quote(str(self.path))}"
            )
        return config

    def _parse_config(self, record: Record, to_show: bool) -> Tree:
        file, config, recorded = self.path / "config.yaml", Tree(), _config_in(record)
        try:
            text = file.read_bytes()
            # Parsing YAML is most of the cost of listing runs, which share most of their sections.
            for section in _TOP_LEVEL_KEY.split(text):
                config |= pickle.loads(_parse(section, to_show))
            if not config:
                raise ValueError("it is empty")
            if recorded not in (None, config):
                whole = to_yaml(recorded or {}).encode()
                if whole != text and whole.startswith(text):
                    raise ValueError("it is cut short")
            return _upgraded(config, record)
        except (OSError, yaml.YAMLError, ValueError, RecursionError) as error:
            source = " from inputs.config in run.json" if recorded else ""
            remedy = f"Restore it{source}, or choose another output_dir."
            raise Unreadable(file, error, remedy) from error

    def write_config(self, config: Tree) -> None:
        replace_file(self.path / "config.yaml", to_yaml(for_storage(config)).encode())

    def keep_config(self, config: Tree) -> None:
        """Leave the config of a job that failed before its run began. The folder stays free."""
        self._check_is_free()
        self.path.mkdir(parents=True, exist_ok=True)
        (self.path / ".lock").touch()
        self.write_config(config)

    def read_events(self, having: str = "step") -> Iterator[dict[str, Any]]:
        """Yield the events of `metrics.jsonl` that have this name, and skip any torn line."""
        name = json.dumps(having).encode()
        with suppress(OSError), (self.path / "metrics.jsonl").open("rb") as lines:
            yield from _decoded(line for line in lines if name in line)

    def read_last_events(self) -> Iterator[dict[str, Any]]:
        """Yield the events near the end of `metrics.jsonl`, however long the file is."""
        with suppress(OSError), (self.path / "metrics.jsonl").open("rb") as lines:
            lines.seek(max(0, os.fstat(lines.fileno()).st_size - _TAIL_BYTES))
            yield from _decoded(lines)

    def read_metadata(self) -> dict[str, Any] | None:
        """Return what the run learnt of its training data, such as the names of the classes."""
        file = self.path / "data.json"
        try:
            return dict(json.loads(file.read_bytes())) if file.exists() else None
        except (ValueError, TypeError) as error:
            raise ConfigError(f"{file} is damaged. Remove it, to read the data again.") from error

    def write_metadata(self, metadata: dict[str, Any]) -> None:
        replace_file(self.path / "data.json", json.dumps(metadata).encode())

    def admit(self, config: Tree) -> Record | None:
        """Return the record of the run that `config` continues, or None if the folder is free.

        Raises:
            ConfigError: If the folder holds other files, or a run with other settings.
        """
        if not self.holds_run:
            self._check_is_free()
            return None
        record = self.read_record()
        stored = self.comparable_config(config, record)
        planned_batch = select(record, "timeline.global_batch")
        asked = config["trainer"]["accumulate"]
        if asked == record.get("asked_accumulate"):  # the job changed it, to keep the global batch
            stored["trainer"]["accumulate"] = asked
        if changes := result_changing(stored, config, planned_batch, hashed_keys(record)):
            raise self.refusal("these settings would change its results", changes)
        return record

    def code_for(self, config: Tree, offered: Code | None = None) -> Code:
        """Return the user's code for a job in this folder, as the config's `code` chooses it."""
        record = self.read_record() if self.holds_run else {}
        saved = read_code(self.path, record.get("code"))
        if config["code"] == "saved" and record and saved is None:
            raise ConfigError(f"code=saved: {self.path} has no copy of its code. Leave this out.")
        return code_to_run([config], saved, self.path, offered)

    def refusal(self, reason: str, changes: Differences) -> ConfigError:
        """Return the error for a launch that can't continue this run."""
        fork = f"; to carry this run's state there, add fork_from={shlex.quote(str(self.path))}"
        return ConfigError(
            f"Can't continue {self.path}: {reason}.\n{describe(changes)}\nUndo the change, or "
            f"choose a new output_dir{fork if any(self.path.glob('checkpoints/step-*')) else ''}."
        )

    def _check_is_free(self) -> None:
        ancestor = next(path for path in (self.path, *self.path.parents) if os.path.exists(path))
        if not ancestor.is_dir():
            raise ConfigError(f"output_dir: {ancestor} is a file. Choose a folder.")
        if (self.path / "sweep.json").exists():
            raise ConfigError(f"output_dir: {self.path} holds a sweep. Add -m, or choose another.")
        found = [name for name in _OUR_FILES if os.path.exists(self.path / name)]
        # A launch that was killed at its very start leaves just the lock and the first files.
        if found and not (set(found) <= set(_FIRST_FILES) and (self.path / ".lock").exists()):
            raise ConfigError(
                f"output_dir: {self.path} has no run.json, but a {found[0]} that a run would "
                "overwrite. Choose another folder."
            )


def _decoded(lines: Iterable[bytes]) -> Iterator[dict[str, Any]]:
    for line in lines:
        try:
            yield _EVENT.decode(line)
        except (msgspec.DecodeError, UnicodeDecodeError):
            continue


def _upgraded(config: Tree, record: Record) -> Tree:
    written_in = record.get("format", migrate.FORMAT)  # a damaged run's stand-in record has none
    return migrate.migrate_stored_config(config, written_in, record.get("overrides", []))


def _config_in(record: Record) -> Tree | None:
    config = select(record, "inputs.config")
    return yaml.load(config, QuickLoader) if isinstance(config, str) else config


@lru_cache(maxsize=1024)
def _parse(section: bytes, to_show: bool) -> bytes:
    """Parse one section, and return it pickled: unpickling gives each caller a quick copy."""
    content = yaml.load(section, QuickLoader) or {}
    if not isinstance(content, dict):
        raise ValueError("expected lines of 'key: value'")
    return pickle.dumps(map_text(content, unescape if to_show else str))
