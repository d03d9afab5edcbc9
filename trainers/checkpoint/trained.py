"""A task's trained state: the model's under its own names, and any other under `task.`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from trainers.checkpoint.archive import MANIFEST
from trainers.checkpoint.result import RESULT, Result, read_result
from trainers.checkpoint.rows import read_rows
from trainers.checkpoint.store import load_from
from trainers.errors import InputError
from trainers.module_modes import enter_training_mode
from trainers.module_state import State, heads_in, is_dense, load_own_state, state_of, update_state
from trainers.partial_fc.base import Head
from trainers.task import Task
from trainers.world import World

Weights = dict[str, torch.Tensor]
_BESIDE_THE_MODEL = "task."
_WORTH_SHARING = 0.01  # below this, it is better that a checkpoint can be read on its own


def model_state_in(task: Task, state: Mapping[str, Any]) -> State:
    """Return the task's `state` as a checkpoint's model file holds it, without the heads."""
    heads = tuple(f"{name}." for name in heads_in(task))
    return {_name_in_file(name): x for name, x in state.items() if not name.startswith(heads)}


def weights_in(task: Task, state: Mapping[str, Any]) -> Weights:
    """Return the tensors of `model_state_in`."""
    return {k: x for k, x in model_state_in(task, state).items() if isinstance(x, torch.Tensor)}


def result_of(task: Task, world: World) -> State:
    """Return the state that a run keeps. All ranks call this, and rank 0 gets the whole heads."""
    state = state_of(task)
    if not task.keeps_heads:
        return model_state_in(task, state)
    for name, head in heads_in(task).items():
        centers = head.centers.detach().cpu()
        shards = world.gather_on_main(centers) if head.sharded else []
        state[f"{name}.centers"] = torch.cat(shards) if len(shards) > 1 else centers
    return {_name_in_file(name): value for name, value in state.items()}


def frozen_in(task: Task) -> list[str]:
    """The weights to store apart from checkpoints, if enough of them are frozen to be worth it."""
    weights = {k: x for k, x in weights_in(task, state_of(task)).items() if is_dense(x)}
    frozen = {name: x for name, x in weights.items() if not x.requires_grad}
    size = sum(x.numel() for x in frozen.values() if isinstance(x, torch.nn.Parameter))
    return list(frozen) if size > _WORTH_SHARING * sum(map(torch.numel, weights.values())) else []


def as_task_state(task: Task, saved: Mapping[str, Any]) -> State:
    """Return a file's state under the names that it has in the task."""
    own = task.model.state_dict().keys()
    return {
        name.removeprefix(_BESIDE_THE_MODEL)
        if name.startswith(_BESIDE_THE_MODEL) and name not in own
        else f"model.{name}": value
        for name, value in saved.items()
    }


def read_trained(folder: Path, world: World) -> Result:
    """Read a checkpoint, a finished run's result, or another run's newest checkpoint."""
    if (file := folder / RESULT).is_file() and not (folder / MANIFEST).is_file():
        return read_result(file)
    found: list[Result] = []
    if not load_from(folder, world, lambda archive: found.append(Result.of(archive))):
        raise InputError(f"{folder} has no weights yet: no model.safetensors, and no checkpoint.")
    return found[-1]


def load_trained(task: Task, result: Result) -> None:
    """Load all that the task holds, or refuse. The task is left in training mode."""
    # State is saved in this mode. A module may change its weights with its mode, as LoRA does.
    enter_training_mode(task, task.model)
    load_heads(task, result)
    heads = [f"{name}." for name in heads_in(task)]
    state = as_task_state(task, without_heads(result.state))
    state |= {name: x for name, x in state_of(task).items() if name.startswith((*heads,))}
    if problem := load_own_state(task, state).problem:
        raise InputError(
            f"{result.source} doesn't fit the run's model, since {problem}. "
            "Has the model's code changed?"
        )


def without_heads(saved: Mapping[str, Any]) -> State:
    """Return a file's state without that of heads, which a task may build only to train."""
    holders = (name.removesuffix("centers") for name in saved if name.endswith(".centers"))
    heads = tuple(name for name in holders if {f"{name}seed", f"{name}steps"} <= saved.keys())
    return {name: value for name, value in saved.items() if not name.startswith(heads)}


def load_heads(task: Task, result: Result) -> None:
    """Load each of the task's heads, or refuse."""
    for name, head in heads_in(task).items():
        if (shape := centers_shape(name, result)) is None:
            raise InputError(
                f"{result.source} lacks the class centers of the task's {name}, and no checkpoint "
                "of the same step holds them. Name a checkpoint of the run that has them."
            )
        if shape != head.centers_shape:
            raise InputError(
                f"The task's {name} has centers of shape {head.centers_shape}, and those in "
                f"{result.source} have {shape}. Has the task's code or its data changed?"
            )
        prefix, state = f"{name}.", as_task_state(task, result.state)
        if state.pop(f"{prefix}centers", None) is None and result.checkpoint:
            state = result.checkpoint.read_state()["task"]
        own = {k.removeprefix(prefix): x for k, x in state.items() if k.startswith(prefix)}
        load_own_state(head, own)
        load_centers(name, head, result)


def centers_shape(name: str, result: Result) -> tuple[int, ...] | None:
    """Return the shape of the saved centers of the head with this name, if there are any."""
    if (centers := result.state.get(_name_in_file(f"{name}.centers"))) is not None:
        return tuple(centers.shape)
    heads = result.checkpoint.read_plain_state()["heads"] if result.checkpoint else {}
    return heads[name]["shape"] if name in heads else None


def load_centers(name: str, head: Head, result: Result) -> None:
    """Load this rank's share of the saved centers, which must have the head's shape."""
    if (centers := result.state.get(_name_in_file(f"{name}.centers"))) is not None:
        shard = centers[head.first_class : head.first_class + len(head.centers)]
        update_state(head, {"centers": shard})
    else:
        assert result.checkpoint is not None
        read_rows(result.checkpoint, name, head, ["centers"])


def prefixes_of_heads(task: Task) -> tuple[str, ...]:
    """Return how the names of the task's heads begin in a file."""
    return tuple(_name_in_file(f"{name}.") for name in heads_in(task))


def _name_in_file(name: str) -> str:
    return name.removeprefix("model.") if name.startswith("model.") else _BESIDE_THE_MODEL + name
