"""A task's trained state, as a run's `model.safetensors` and an export hold it.

In such a file, the model's state has its own names, and the task's other state begins with `task.`.
A head, here, is any module with sharded state. Its weights are in the file only if the task needs
them to score, and are otherwise read from the checkpoint of the same step.
"""

import json
import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from trainers.checkpoint.migrations import migrate_result
from trainers.checkpoint.state_file import (
    CHECKSUM,
    RESULT,
    DamagedCheckpoint,
    read_state_file,
    tensor_digest,
    write_state_file,
)
from trainers.checkpoint.store import MANIFEST, Checkpoint, load_from, saved_steps
from trainers.errors import InputError
from trainers.module_state import Shape, State, is_dense, load_own_state, state_of
from trainers.protocols import HasShardedState, sharded_modules
from trainers.rows import BLOCK_ROWS, Tables, copy_range, scale_key, with_scale
from trainers.task import Task, enter_training_mode
from trainers.world import World

#: In our own files, this begins the names of the task's state that is outside its model.
TASK_PREFIX = "task."
_HEADS = "head_prefixes"  # the entry of the metadata that says which names belong to heads


@dataclass
class Result:
    """Trained weights.

    Attributes:
        state: The state, under the names that it has in a file.
        source: The file or the checkpoint that it was read from.
        is_ours: Whether a run or an export wrote it.
        head_prefixes: How the names of the heads in `state` begin.
    """

    state: State
    source: Path
    is_ours: bool = True
    head_prefixes: tuple[str, ...] = ()

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "Result":
        result = cls(checkpoint.read_model(), checkpoint.directory)
        result.checkpoint = checkpoint
        return result

    @cached_property
    def checkpoint(self) -> Checkpoint | None:
        """The checkpoint with these weights, if it is still there. It holds every head."""
        candidates = list(_checkpoints_with_final_scores(self.source))
        own = _digests(self.state) if candidates else {}
        for checkpoint in candidates:
            with suppress(DamagedCheckpoint):
                if _digests(checkpoint.read_model()).items() <= own.items():
                    return checkpoint
        return None

    def head_shape(self, name: str, key: str) -> Shape | None:
        """Return the shape of the saved weights, `key`, of the head with this name, if any."""
        if tables := self._head_tables(name, key):
            return tuple(tables[key].shape)
        heads = self.checkpoint.read_state(tensors=False)["heads"] if self.checkpoint else {}
        return heads[name]["shape"] if name in heads else None

    def head_blocks(self, name: str, key: str) -> Iterator[tuple[int, Tables]]:
        """Yield a head's saved weights in order, as each block's first row and its tables."""
        tables = self._head_tables(name, key)
        if not tables:
            assert self.checkpoint is not None
            for rows, file in self.checkpoint.row_files(name):
                yield rows.start, self.checkpoint.read_tensors(file)
            return
        for first in range(0, len(tables[key]), BLOCK_ROWS):
            yield first, {k: x[first : first + BLOCK_ROWS] for k, x in tables.items()}

    @torch.no_grad()
    def load_head_weights(self, name: str, head: HasShardedState) -> None:
        """Load this rank's rows of a head's saved weights, which must have the head's shape."""
        key = weights_key(head)
        if tables := self._head_tables(name, key):
            copy_range(key, tables, head.first_row, head.rows())
        else:
            assert self.checkpoint is not None
            self.checkpoint.load_rows(name, head, [key])

    def _head_tables(self, name: str, key: str) -> Tables:
        """Return a head's weights and their scales, or nothing if only a checkpoint has them."""
        names = with_scale(self.state, _name_in_file(f"{name}.{key}"))
        return {x.rpartition(".")[2]: self.state[x] for x in names if x in self.state}


def collect_result(task: Task, world: World) -> State:
    """Return the state that a run keeps. All ranks call this, and rank 0 gets the whole heads."""
    state = state_of(task)
    if not task.keeps_heads:
        return as_file_state(task, state)
    for name, head in sharded_modules(task).items():
        for key in with_scale(head.rows(), weights_key(head)):
            weights = head.rows()[key].detach().cpu()
            shards = world.gather_on_main(weights) if head.sharded else []
            state[f"{name}.{key}"] = torch.cat(shards) if len(shards) > 1 else weights
    return {_name_in_file(name): value for name, value in state.items()}


def write_result(task: Task, state: State, path: Path, about: Mapping[str, str]) -> None:
    """Write what `collect_result` has returned, with `about` as the file's metadata."""
    if task.keeps_heads and sharded_modules(task):
        about = {**about, _HEADS: json.dumps(head_prefixes(task))}
    write_state_file(path, state, about)


def has_result(folder: Path) -> bool:
    """Return whether a folder has a `model.safetensors`, and is no checkpoint."""
    return (folder / RESULT).is_file() and not (folder / MANIFEST).is_file()


def read_result(path: Path) -> Result:
    """Read any safetensors file. One that a run has written is refused if it is damaged."""
    folder = path.parent
    if path.name == RESULT and folder.name.startswith("step-") and (folder / MANIFEST).is_file():
        return Result.of(Checkpoint(folder))
    state, metadata = read_state_file(path)
    if CHECKSUM in metadata:
        return Result(state, path, head_prefixes=tuple(json.loads(metadata.get(_HEADS, "[]"))))
    result = Result(state, path, is_ours=path.name == RESULT and (folder / "run.json").is_file())
    if result.is_ours:
        candidates = _checkpoints_with_final_scores(path)
        result.state = migrate_result(path, state, result.checkpoint, candidates)
    return result


def read_trained(folder: Path, world: World) -> Result:
    """Read a checkpoint, a finished run's result, or an unfinished run's newest checkpoint."""
    if has_result(folder):
        return read_result(folder / RESULT)
    found: list[Result] = []
    if not load_from(folder, world, lambda checkpoint: found.append(Result.of(checkpoint))):
        raise InputError(f"{folder} has no weights yet: no model.safetensors, and no checkpoint.")
    return found[-1]


def load_trained(task: Task, result: Result) -> None:
    """Load all that the task holds, or refuse. The task is left in training mode."""
    # State is saved in this mode. A module may change its weights with its mode, as LoRA does.
    enter_training_mode(task, task.model)
    load_heads(task, result)
    # The file may hold a head that the task builds only to train.
    saved = {k: x for k, x in result.state.items() if not k.startswith(result.head_prefixes)}
    heads = tuple(f"{name}." for name in sharded_modules(task))
    state = {k: x for k, x in as_task_state(task, saved).items() if not k.startswith(heads)}
    state |= {name: x for name, x in state_of(task).items() if name.startswith(heads)}
    if problem := load_own_state(task, state).problem:
        raise InputError(
            f"{result.source} doesn't fit the run's model, since {problem}. "
            "Has the model's code changed?"
        )


def load_heads(task: Task, result: Result) -> None:
    """Load each of the task's heads, or refuse."""
    for name, head in sharded_modules(task).items():
        key = weights_key(head)
        shape = result.head_shape(name, key)
        if shape is None:
            raise InputError(
                f"{result.source} lacks the {key} of the task's {name}, and no checkpoint "
                "of the same step holds them. Name a checkpoint of the run that has them."
            )
        if shape != weights_shape(head):
            raise InputError(
                f"The task's {name} has {key} of shape {weights_shape(head)}, and those in "
                f"{result.source} have {shape}. Has the task's code or its data changed?"
            )
        prefix, state = f"{name}.", as_task_state(task, result.state)
        is_in_file = state.pop(prefix + key, None) is not None
        state.pop(prefix + scale_key(key), None)
        if not is_in_file and result.checkpoint:
            state = result.checkpoint.read_state()["task"]
        own = {k.removeprefix(prefix): x for k, x in state.items() if k.startswith(prefix)}
        load_own_state(task.get_submodule(name), own)
        result.load_head_weights(name, head)


def as_file_state(task: Task, state: Mapping[str, Any]) -> State:
    """Return a task's state under the names that it has in a file, and without the heads."""
    heads = tuple(f"{name}." for name in sharded_modules(task))
    return {_name_in_file(name): x for name, x in state.items() if not name.startswith(heads)}


def as_task_state(task: Task, saved: Mapping[str, Any]) -> State:
    """Return a file's state under the names that it has in the task."""
    in_model = task.model.state_dict().keys()

    def name_in_task(name: str) -> str:
        if name.startswith(TASK_PREFIX) and name not in in_model:
            return name.removeprefix(TASK_PREFIX)
        return f"model.{name}"

    return {name_in_task(name): value for name, value in saved.items()}


def tensors_of(task: Task) -> dict[str, torch.Tensor]:
    """Return the task's own tensors under the names that they have in a file, without the heads."""
    state = as_file_state(task, state_of(task))
    return {name: value for name, value in state.items() if isinstance(value, torch.Tensor)}


def head_prefixes(task: Task) -> tuple[str, ...]:
    """Return how the names of the task's heads begin in a file."""
    return tuple(_name_in_file(f"{name}.") for name in sharded_modules(task))


def weights_key(head: HasShardedState) -> str:
    """Return the name of the table that holds a head's weights, such as "centers"."""
    return next(iter(head.rows()))


def weights_shape(head: HasShardedState) -> Shape:
    """Return the shape of a head's weights on all ranks together."""
    return head.total_rows, *head.rows()[weights_key(head)].shape[1:]


def _name_in_file(name: str) -> str:
    return name.removeprefix("model.") if name.startswith("model.") else TASK_PREFIX + name


def _digests(state: State) -> dict[str, object]:
    return {name: tensor_digest(value) for name, value in state.items() if is_dense(value)}


def _checkpoints_with_final_scores(path: Path) -> Iterator[Checkpoint]:
    """If `path` is a run's result, yield its last or best checkpoint, if that has its scores."""
    if path.name != RESULT:
        return
    try:
        record = json.loads((path.parent / "run.json").read_bytes())
        last, final = record["step"], _validation_scores(record["metrics"])
    except (OSError, ValueError, KeyError, TypeError):  # the file lies in no run
        return
    for step in saved_steps(path.parent / "checkpoints"):
        try:
            checkpoint = Checkpoint(path.parent / "checkpoints" / f"step-{step}")
            progress = checkpoint.read_state(tensors=False)["progress"]
        except DamagedCheckpoint:
            continue
        # The run has further scores, of sets that are scored only at its end.
        scores = _validation_scores(progress["metrics"])
        if step in (last, progress["best_step"]) and scores.items() <= final.items():
            yield checkpoint


def _validation_scores(metrics: Mapping[str, Any]) -> dict[str, float]:
    scores = {name: x for name, x in metrics.items() if name.startswith("val/") and x is not None}
    return {name: x for name, x in scores.items() if math.isfinite(x)}
