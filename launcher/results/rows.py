"""Finds runs and reads them, without writing to their folders or taking their locks."""

import os
from dataclasses import dataclass
from pathlib import Path

from launcher.config.schema.conditions import syntax_errors, unmet
from launcher.config.tree import Tree, map_text, unescape
from launcher.errors import ConfigError
from launcher.runs.folder import FAILURE_FILE, Record, RunFolder, Unreadable
from launcher.runs.lock import may_be_locked
from launcher.runs.program_scores import scored
from launcher.runs.sweep_file import waiting_jobs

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
    """Return every run at or below `dir`, once each and sorted by path. Links are followed.

    A sweep's jobs that have not begun are among them, with the status "pending".
    """
    rows, seen = [], set()
    for folder, children, files in os.walk(dir, followlinks=True):
        stat = os.stat(folder)
        if (stat.st_dev, stat.st_ino) in seen:
            children.clear()
            continue
        seen.add((stat.st_dev, stat.st_ino))
        if "run.json" in files or FAILURE_FILE in files:
            rows.append(read_row(Path(folder)))
        if "sweep.json" in files:
            for name, config in waiting_jobs(Path(folder)).items():
                rows.append(waiting_row(Path(folder, name), config))
        skipped = _RUN_PARTS if "run.json" in files else ()
        children[:] = sorted(c for c in children if c not in skipped and not c.startswith("."))
    # A job that began during the walk was found twice, and its later row is the newer.
    return sorted({row.dir: row for row in rows}.values(), key=lambda row: row.dir)


def waiting_row(dir: Path, config: Tree) -> RunRow:
    """Return the row of a sweep's job that has not begun."""
    return RunRow(dir, {"status": "pending"}, map_text(config, unescape))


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
    record = latest_record(dir)
    try:
        return RunRow(dir, record, RunFolder(dir).recorded_config(record, to_show=True))
    except Unreadable as error:
        return RunRow(dir, record | {"error": record.get("error") or error.cause}, {})


def latest_record(dir: Path) -> Record:
    """Return a run's record as of now. A job that runs has its latest step and metrics in it."""
    folder = RunFolder(dir)
    record = _record(folder)
    if record["status"] == "running" and not may_be_locked(dir):
        # Read again, since the job may have ended properly between the two looks.
        latest = _record(folder)
        record = record | {"status": "interrupted"} if latest == record else latest
    # A Hydra program's record is written only at its start and, unless it dies, at its end.
    if "returned" in record and record["returned"] is None:
        return scored(folder, record, record["objective"] or {"name": None, "mode": None})
    if record["status"] != "running":
        return record
    # The record is written only every few seconds, and each event at once.
    step, metrics = record.get("step") or 0, dict(record.get("metrics", {}))
    for event in folder.read_last_events():
        if (logged_at := event.pop("step", None) or 0) >= step:
            step = logged_at
            metrics |= event
    return record | {"step": step, "metrics": metrics}


def _record(folder: RunFolder) -> Record:
    try:
        return folder.read_failure() or folder.read_record()
    except Unreadable as error:
        return {"status": "damaged", "error": error.cause}
