"""A finished run's `model.safetensors`, and the checkpoint of the same step."""

import json
import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from trainers.checkpoint.archive import MANIFEST, Archive, DamagedCheckpoint
from trainers.checkpoint.migrations import has_scored_weights
from trainers.checkpoint.state_file import CHECKSUM, State, damaged, digest, read_state_file
from trainers.checkpoint.store import saved_steps

RESULT = "model.safetensors"


@dataclass
class Result:
    """Trained weights.

    Attributes:
        state: The model's state under its own names, and the task's other state under `task.`.
        source: The file or the checkpoint that it was read from.
        is_ours: Whether a run or an export wrote it.
    """

    state: State
    source: Path
    is_ours: bool = True

    @classmethod
    def of(cls, checkpoint: Archive) -> "Result":
        result = cls(checkpoint.read_model(), checkpoint.directory)
        result.checkpoint = checkpoint
        return result

    @cached_property
    def checkpoint(self) -> Archive | None:
        """The checkpoint with these weights, if it is still there. It holds every head."""
        own = {k: digest(x) for k, x in self.state.items() if _is_dense(x)}
        for archive in _checkpoints_with_final_scores(self.source):
            with suppress(DamagedCheckpoint):
                saved = {k: digest(x) for k, x in archive.read_model().items() if _is_dense(x)}
                if saved.items() <= own.items():
                    return archive
        return None


def read_result(path: Path) -> Result:
    """Read any safetensors file. One that a run has written is refused if it is damaged."""
    folder = path.parent
    if path.name == RESULT and folder.name.startswith("step-") and (folder / MANIFEST).is_file():
        return Result.of(Archive(folder))
    state, metadata = read_state_file(path)
    result = Result(state, path)
    if CHECKSUM in metadata:
        return result
    result.is_ours = path.name == RESULT and (folder / "run.json").is_file()
    # Without a checksum, only a checkpoint can vouch for a run's file, and give its extra state.
    for archive in _checkpoints_with_final_scores(path):
        if result.checkpoint:
            result.state = result.checkpoint.read_model()
            break
        with suppress(DamagedCheckpoint):
            archive.read_model()  # a damaged checkpoint says nothing about the file
            if has_scored_weights(archive.format, archive.read_plain_state()):
                raise damaged(path, "it differs from the checkpoint that it was written from")
    return result


def _checkpoints_with_final_scores(path: Path) -> Iterator[Archive]:
    """If `path` is a run's result, yield the last or the best checkpoint, by the run's scores."""
    try:
        record = json.loads((path.parent / "run.json").read_bytes())
        last, final = record["step"], _validation_scores(record["metrics"])
    except (OSError, ValueError, KeyError, TypeError):  # the file lies in no run
        return
    for step in saved_steps(path.parent / "checkpoints") if path.name == RESULT else ():
        try:
            archive = Archive(path.parent / "checkpoints" / f"step-{step}")
            progress = archive.read_plain_state()["progress"]
        except DamagedCheckpoint:
            continue
        # The run has further scores, of sets that are scored only at its end.
        scores = _validation_scores(progress["metrics"])
        if step in (last, progress["best_step"]) and scores.items() <= final.items():
            yield archive


def _validation_scores(metrics: Mapping[str, Any]) -> dict[str, float]:
    scores = {name: x for name, x in metrics.items() if name.startswith("val/") and x is not None}
    return {name: x for name, x in scores.items() if math.isfinite(x)}


def _is_dense(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.layout == torch.strided
