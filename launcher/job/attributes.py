"""Lists the plain attributes of a task, so that `check --resume` can name one that is lost."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch

from trainers.loop import Trainer


def write_attributes(trainer: Trainer, path: Path) -> None:
    owners: dict[str, Any] = dict(trainer.task.named_modules(prefix="task"))
    owners |= {"optimizer": trainer.stepper.optimizers.main, "dataset": trainer.task.dataset}
    attributes = {
        f"{name}.{attribute}": summary
        for name, owner in owners.items()
        for attribute, value in getattr(owner, "__dict__", {}).items()
        if (summary := _summary(value)) is not None
    }
    path.write_text(json.dumps(attributes))


def _summary(value: Any) -> str | None:
    if isinstance(value, torch.Tensor) and value.layout == torch.strided:
        return repr(value.detach().sum().item())
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return repr(value.sum())
    if isinstance(value, list | tuple):
        return repr([len(value), *map(_summary, value[-3:])])
    return repr(value) if isinstance(value, int | float | np.number) else None
