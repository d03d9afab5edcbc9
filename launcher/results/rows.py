"""Finds runs and reads them, without writing to their folders or taking their locks."""

import os
from dataclasses import dataclass
from pathlib import Path

from launcher.config.schema.conditions import syntax_errors, unmet
from launcher.config.tree import Tree
from launcher.errors import ConfigError
from launcher.runs.folder import FAILURE_FILE, Record, RunFolder, Unreadable
from launcher.runs.lock import may_be_locked

_RUN_PARTS = ("checkpoints", "tensorboard", "wandb")


@dataclass
class RunRow:
    """A run as the tables and the report show it."""

    dir: Path
    record: Record  # only `status` is sure to be there
    config: Tree  # empty if it can't be read

    @property
    def unmet(self) -> tuple[str, ...] | None:
        """Why the run fails its `expect`. None if it has no conditions, or hasn't finished."""
        conditions = self.config.get("expect")
        if self.record["status"] != "finished" or not conditions or any(syntax_errors(conditions)):
            return None
        return unmet(conditions, self.record.get("metrics", {}))

    @property
    def verdict(self) -> str:
        if self.unmet is None:
            return ""
        return "failed" if self.unmet else "passed"


def find_rows(dir: Path) -> list[RunRow]:
    """Return every run at or below `dir`, once each and sorted by path. Links are followed."""
    rows, seen = [], set()
    for folder, children, files in os.walk(dir, followlinks=True):
        stat = os.stat(folder)
        if (stat.st_dev, stat.st_ino) in seen:
            children.clear()
            continue
        seen.add((stat.st_dev, stat.st_ino))
        if "run.json" in files or FAILURE_FILE in files:
            rows.append(read_row(Path(folder)))
        skipped = _RUN_PARTS if "run.json" in files else ()
        children[:] = sorted(c for c in children if c not in skipped and not c.startswith("."))
    return rows


def rows_below(*folders: Path) -> list[RunRow]:
    """Return the runs at or below the folders, once each, and refuse a folder without any."""
    found: dict[str, RunRow] = {}
    for folder in folders:
        if not os.path.isdir(folder):
            raise ConfigError(f"There is no folder {folder}. Name one that holds runs.")
        if not (rows := find_rows(folder)):
            raise ConfigError(f"{folder} holds no runs: there is no run.json below it.")
        for row in rows:
            found.setdefault(os.path.realpath(row.dir), row)
    return list(found.values())


def read_row(dir: Path) -> RunRow:
    """Read a run. A bad file raises nothing, but is named in the record's `error`.

    If the record itself is bad, the status is "damaged".
    """
    folder = RunFolder(dir)
    record = _record(folder)
    if record["status"] == "running" and not may_be_locked(dir):
        # Read again, since the job may have ended properly between the two looks.
        latest = _record(folder)
        record = record | {"status": "interrupted"} if latest == record else latest
    try:
        return RunRow(dir, record, folder.recorded_config(record, to_show=True))
    except Unreadable as error:
        return RunRow(dir, record | {"error": record.get("error") or error.cause}, {})


def _record(folder: RunFolder) -> Record:
    try:
        return folder.read_failure() or folder.read_record()
    except Unreadable as error:
        return {"status": "damaged", "error": error.cause}
