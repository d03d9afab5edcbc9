"""Gives lazy modules their parameters, which optimizers and DDP need before the first step."""

import copy
from contextlib import ExitStack
from typing import Any

import numpy as np
from torch import nn

from trainers.checkpoint.objects import stateful_in
from trainers.data.loader import Request, read_batch
from trainers.data.prefetch import to_device
from trainers.data.protocols import length_of
from trainers.errors import InputError
from trainers.module_state import (
    Backup,
    State,
    copy_of,
    forward_undone,
    has_lazy_tensors,
    state_of,
    update_state,
)
from trainers.protocols import self_updating_modules
from trainers.seeds import Purpose, derive, seed_globals
from trainers.task import Task, enter_training_mode
from trainers.world import World


def initialize_lazy_modules(task: Task, world: World, seed: int) -> None:
    """Run the task on one batch if it has lazy modules, and undo all else that this changes."""
    lazy = _lazy_modules(task)
    if not lazy:
        return
    enter_training_mode(task.to(world.device), task.model)
    first: dict[nn.Module, State] = {}

    def keep_first_state(module: nn.Module, _inputs: Any) -> None:
        first.setdefault(module, copy_of(state_of(module)))

    backup = Backup(task)
    backup.save()
    objects = [(each, copy.deepcopy(each.state_dict())) for each in stateful_in(task).values()]
    batch = _example_batch(task)
    seed_globals(derive(Purpose.WEIGHTS, seed, 1)[0], world.device)
    with forward_undone(task.model), ExitStack() as hooks:
        for module in lazy.values():
            # This runs after the module's own hook has initialised it.
            hooks.enter_context(module.register_forward_pre_hook(keep_first_state))
        for turn in task.alternates or [""]:
            if turn:
                task.turn = turn
            task.begin_step([batch])
            task(to_device(batch, world.device))
            for part in self_updating_modules(task).values():
                part.zero_grad()
    if unused := list(_lazy_modules(task)):
        raise InputError(
            f"model: the lazy module {unused[0]} got no input from the first batch, so its size "
            "is unknown. Give it its size, or call it once in the constructor."
        )
    backup.restore()
    for each, state in objects:
        each.load_state_dict(state)
    for module, state in first.items():
        update_state(module, state)


def _lazy_modules(task: Task) -> dict[str, nn.Module]:
    return {name: module for name, module in task.named_modules() if has_lazy_tensors(module)}


def _example_batch(task: Task) -> Any:
    data, indices = task.train_data, np.arange(task.samples_per_batch)
    if size := length_of(data):
        indices %= size
    return read_batch(data, Request(indices, derive(Purpose.SAMPLE, indices)), task.collate)
