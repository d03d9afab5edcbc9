"""`launcher.log`, and the numbers in what a Hydra program logs or returns.

A program imports this, so it imports only the standard library.
"""

import json
import math
import os
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, SupportsInt

#: Names the job's folder, for the job's process and for any that it starts.
FOLDER_VARIABLE = "LAUNCHER_JOB_FOLDER"
#: This file marks a job that has started again, and has logged nothing since.
RESTART_MARK = ".restarted"

#: As in run.json, None stands for a value that is not finite.
Scores = dict[str, float | None]


def log(step: SupportsInt, metrics: Mapping[str, Any]) -> None:
    """Add a point to the curves of this job of `hydra/sweeper=launcher`.

    A search prunes by the curve of its objective. Outside such a job, and on any rank but the
    first, this does nothing.

    Args:
        step: The step or the epoch. A search compares its trials at equal steps.
        metrics: Numbers, or tensors with one element, by name. Other values are left out.

    Example::

        launcher.log(epoch, {"val/loss": loss})
    """
    folder = os.environ.get(FOLDER_VARIABLE)
    if not folder or not _is_first_rank():
        return
    file, step = Path(folder, "metrics.jsonl"), int(step)
    with suppress(FileNotFoundError):
        Path(folder, RESTART_MARK).unlink()
        _drop_events_from(step, file)
    scores = {name: value for name, value in numbers_in(metrics).items() if name != "step"}
    with file.open("a", encoding="utf-8") as events:
        events.write(json.dumps({"step": step} | scores) + "\n")


def numbers_in(mapping: Mapping[Any, Any], prefix: str = "") -> Scores:
    """Return the mapping's numbers. Those of an inner mapping are named as in `val/loss`."""
    scores = Scores()
    for name, value in mapping.items():
        if isinstance(value, Mapping):
            scores |= numbers_in(value, f"{prefix}{name}/")
        elif (number := as_number(value)) is not None:
            scores[f"{prefix}{name}"] = number if math.isfinite(number) else None
    return scores


def as_number(value: Any) -> float | None:
    """Return a number, or the only element of a tensor or an array, as a float. Else None."""
    with suppress(TypeError, ValueError, RuntimeError):
        value = value.item() if hasattr(value, "item") else value
        return float(value) if hasattr(value, "__float__") else None
    return None


def _is_first_rank() -> bool:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank() == 0
    return os.environ.get("RANK", os.environ.get("LOCAL_RANK", "0")) == "0"


def _drop_events_from(step: int, file: Path) -> None:
    """Drop the events that the job is about to repeat, and a line that a crash has cut short."""
    length = 0
    for line in file.read_bytes().splitlines(keepends=True):
        with suppress(ValueError, LookupError, TypeError):  # the program may write lines too
            if not line.endswith(b"\n") or json.loads(line)["step"] >= step:
                break
        length += len(line)
    os.truncate(file, length)
