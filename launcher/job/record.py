"""Keeps `run.json` up to date while a job runs, and lists attributes for `check --resume`."""

import json
import math
import time
from dataclasses import asdict
from datetime import UTC, datetime
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
import torch

from launcher.config.tree import META, Tree
from launcher.job.inputs import JobInputs
from launcher.job.job import Job
from launcher.job.summary import resolved_autos
from launcher.runs.code import CodeImporter, write_code
from launcher.runs.folder import FORMAT, Record, RunFolder, config_for_record
from launcher.runs.lock import FolderLock
from launcher.runs.provenance import provenance
from launcher.runs.rungs import rung_step
from trainers.errors import TrainingError
from trainers.loop import Trainer
from trainers.monitor.recorder import finite_or_none
from trainers.scored_task import ScoredTask
from trainers.system.gpus import device_name

_SECONDS_TO_FIRST_UPDATE, _SECONDS_BETWEEN_UPDATES = 1.0, 5.0


class LiveRecord:
    """The record of a running job, which rank 0 writes to `run.json`."""

    def __init__(
        self,
        folder: RunFolder,
        lock: FolderLock,
        job: Job,
        config: Tree,
        trainer: Trainer,
        earlier: Record | None,
        importer: CodeImporter,
        inputs: JobInputs,
    ) -> None:
        """Prepare the record. `config` is the job's, after any change to keep the global batch."""
        self._folder, self._lock, self._trainer, self._last_write = folder, lock, trainer, 0.0
        self._interval = _SECONDS_TO_FIRST_UPDATE
        self._inputs, self._config = inputs, config_for_record(config)
        made_with = launch_provenance(trainer)
        self._launch = {"started": _now(), "step": trainer.progress.step, **made_with}
        # A run that began without a copy of its code never gets one.
        self._importer = importer if not earlier or "code" in earlier else None
        importer.used(earlier.get("code", ()) if earlier else ())
        self._record: Record = {
            "format": FORMAT,
            "id": earlier.get("id") if earlier else job.id,
            "name": job.config["name"],
            "status": "running",
            "options": job.config[META].get("options", {}),
            "overrides": earlier["overrides"] if earlier else job.overrides,
            "started": earlier["started"] if earlier else _now(),
            "launch": job.id,
            "asked_accumulate": job.config["trainer"]["accumulate"],
            "timeline": asdict(trainer.settings.timeline),
            "fingerprint": trainer.state.fingerprint,
            "provenance": made_with,
            "launches": [*(earlier["launches"] if earlier else ()), self._launch],
        }
        restarts = earlier.get("restarts", []) if earlier else []
        own = [{"time": each.time, "cause": each.cause} for each in job.restarts]
        if earlier and earlier.get("launch") == job.id:  # it has the first of these already
            own = own[earlier["launches"][-1].get("restart", 0) :]
        self._record["restarts"] = [*restarts, *own]
        if job.restarts:
            self._launch["restart"] = len(job.restarts)
        if earlier and "rungs" in earlier:
            self._record["rungs"] = earlier["rungs"]
        if isinstance(task := trainer.task, ScoredTask) and task.holdout:
            self._record["holdout_format"] = task.split_history.holdout_format

    def write(
        self, status: str = "running", objective: float | None = None, error: str | None = None
    ) -> None:
        if problem := self._lock.problem:
            raise TrainingError(problem)
        if status != "running":
            self._inputs.note_outputs()
        progress = self._trainer.progress
        value = objective if objective is not None and math.isfinite(objective) else None
        best = {"step": progress.best_step, "value": progress.best_value}
        self._record |= {
            "status": status,
            "updated": _now(),
            "step": progress.step,
            "samples": progress.samples,
            "metrics": finite_or_none(progress.metrics),
            "objective": asdict(self._trainer.settings.objective) | {"value": value},
            "best": None if progress.best_step is None else best,
            "error": error,
        }
        code = self._importer.used() if self._importer else None
        if code is not None and ("code" not in self._record or code.keys() - self._record["code"]):
            listing = self._record["code"] = write_code(self._folder.path, code)
            self._launch["code"] = {file: entry["hash"] for file, entry in listing.items()}
        inputs = self._inputs.for_record() | {"config": self._config}
        self._folder.write_record(self._record | {"inputs": inputs})
        self._last_write = time.monotonic()

    def rung_step(self, rung: Fraction) -> int:
        return rung_step(self._record, rung)

    def write_rung(self, rung: Fraction, score: float) -> None:
        """Record that the run has paused at a rung, with the objective's value there."""
        self._record["rungs"] = self._record.get("rungs", {}) | finite_or_none({str(rung): score})
        # This makes it the run's latest score. Its checkpoint was written before, and lacks it.
        self._trainer.progress.metrics[self._trainer.settings.objective.name] = score
        self.write("paused")

    def refresh(self) -> None:
        """Write the record, unless that was done a moment ago."""
        if time.monotonic() - self._last_write > self._interval:
            self._interval = min(2 * self._interval, _SECONDS_BETWEEN_UPDATES)
            self.write()


def launch_provenance(trainer: Trainer) -> dict[str, Any]:
    """Return the versions, the hardware and the values of `auto` that this launch has."""
    made_with, world = provenance(), trainer.world
    made_with["hardware"] |= {
        "device": device_name(world.device),
        "ranks": world.size,
        "threads": torch.get_num_threads(),
        "instructions": torch.backends.cpu.get_cpu_capability(),
    }
    return made_with | {"auto": resolved_autos(trainer)}


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def write_attributes(trainer: Trainer, path: Path) -> None:
    """List the task's plain attributes, so that `check --resume` can name one that is lost."""
    owners: dict[str, Any] = dict(trainer.task.named_modules(prefix="task"))
    owners |= {"optimizer": trainer.stepper.optimizers.main, "dataset": trainer.task.dataset}
    attributes = {
        f"{name}.{attribute}": summary
        for name, owner in owners.items()
        for attribute, value in getattr(owner, "__dict__", {}).items()
        if (summary := _summarize(value)) is not None
    }
    path.write_text(json.dumps(attributes))


def _summarize(value: Any) -> str | None:
    if isinstance(value, torch.Tensor) and value.layout == torch.strided:
        return repr(value.detach().sum().item())
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return repr(value.sum())
    if isinstance(value, list | tuple):
        return repr([len(value), *map(_summarize, value[-3:])])
    return repr(value) if isinstance(value, int | float | np.number) else None
