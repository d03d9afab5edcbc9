"""Finds runs and reads them, without writing to their folders or taking their locks."""

import json
import os
import re
import sys
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Literal

import msgspec
import yaml

from launcher.config.tree import Tree, map_text
from launcher.runs.folder import FORMAT, Record

_RUN_PARTS = ("checkpoints", "tensorboard", "wandb")
_TOP_LEVEL_KEY = re.compile(rb"\n(?=\w)")
_Finite = Annotated[float, msgspec.Meta(ge=-sys.float_info.max, le=sys.float_info.max)]


@dataclass
class Row:
    dir: Path
    record: Record  # only `status` is sure to be there
    config: Tree  # empty if it can't be read


class _Objective(msgspec.Struct):
    name: str
    mode: Literal["max", "min"]
    value: _Finite | None


class _Record(msgspec.Struct):
    """The fields that results rely on."""

    status: str
    step: int | None = None
    objective: _Objective | None = None
    metrics: dict[str, _Finite | None] = {}
    error: str | None = None


def find_rows(dir: Path) -> list[Row]:
    """Every run at or below `dir`, once each, by path. Links are followed."""
    rows, seen = [], set()
    for folder, children, files in os.walk(dir, followlinks=True):
        stat = os.stat(folder)
        if (stat.st_dev, stat.st_ino) in seen:
            children.clear()
            continue
        seen.add((stat.st_dev, stat.st_ino))
        if "run.json" in files:
            rows.append(read_row(Path(folder)))
        skipped = _RUN_PARTS if "run.json" in files else ()
        children[:] = sorted(c for c in children if c not in skipped and not c.startswith("."))
    return rows


def read_row(dir: Path) -> Row:
    """Never raises for a bad file: `error` names it, and a bad record's status is "damaged".

    Don't call it in the process that holds the run's lock: closing the file would drop it.
    """
    record = _read_record(dir)
    if record["status"] == "running" and not _may_be_locked(dir):
        # Read again, since the job may have ended properly between the two looks.
        latest = _read_record(dir)
        record = record | {"status": "interrupted"} if latest == record else latest
    try:
        return Row(dir, record, _read_config(dir / "config.yaml"))
    except (OSError, yaml.YAMLError, ValueError, TypeError, RecursionError) as error:
        return Row(dir, record | {"error": record.get("error") or _cause("config.yaml", error)}, {})


def _read_record(dir: Path) -> Record:
    try:
        record = json.loads((dir / "run.json").read_bytes(), parse_constant=lambda _: None)
        if not isinstance(record, dict) or "format" not in record:
            raise ValueError("it is not a run's record")
        if record["format"] > FORMAT:
            raise ValueError(f"it has format {record['format']}. Upgrade launcher")
        msgspec.convert(record, _Record)
    except (OSError, ValueError, TypeError, RecursionError, msgspec.ValidationError) as error:
        return {"status": "damaged", "error": _cause("run.json", error)}
    return record


def _may_be_locked(dir: Path) -> bool:
    try:
        with (dir / ".lock").open("rb") as lock:
            os.lockf(lock.fileno(), os.F_TEST, 0)  # only asks, so it can't get in a launch's way
    except OSError as error:
        return not isinstance(error, FileNotFoundError)
    return False


def _read_config(file: Path) -> Tree:
    # Parsing YAML is most of the cost of a run, and runs share most of their sections.
    config: Tree = {}
    for section in _TOP_LEVEL_KEY.split(file.read_bytes()):
        config |= _parse(section)
    if not config:
        raise ValueError("it is empty")
    return map_text(config, lambda text: text.replace(r"\${", "${"))  # also copies the sections


@lru_cache(maxsize=1024)
def _parse(section: bytes) -> Tree:
    content = yaml.load(section, yaml.CSafeLoader) or {}
    if not isinstance(content, dict):
        raise ValueError("expected lines of 'key: value'")
    return msgspec.to_builtins(content, str_keys=True)


def _cause(file: str, error: Exception) -> str:
    reason = getattr(error, "strerror", None) or getattr(error, "problem", None) or error
    return f"{file} can't be read: {' '.join(str(reason).split())}."
