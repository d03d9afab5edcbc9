"""Holds parameters still: for the whole run, or while another part of the task has its turn."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from torch import Tensor, nn

from trainers.errors import InputError
from trainers.globs import select
from trainers.protocols import self_updating_modules
from trainers.task import Task


def freeze(task: Task, globs: Sequence[str]) -> None:
    """Stop training what the globs name. Frozen norm layers also keep their statistics."""
    frozen = select(task, "trainer.freeze", globs)
    for parameter in task.parameters():
        if parameter in frozen:
            parameter.requires_grad_(False)
    for module in task.modules():
        own = set(module.parameters(recurse=False))
        if "running_mean" in module._buffers and (module in frozen or (own and own <= frozen)):
            # This must outlast a later `model.train()`, as by a callback that has drawn samples.
            module.train = partial(_stay_in_eval_mode, module)  # type: ignore[method-assign]
            module.train(module.training)
    self_updating = self_updating_modules(task).values()
    for each in self_updating:
        if each in frozen:
            each.lr_scale = 0

    has_parameters = any(parameter.requires_grad for parameter in task.parameters())
    if not has_parameters and not any(each.lr_scale for each in self_updating):
        key = "trainer.freeze" if globs else "model"
        raise InputError(f"{key}: no parameter is left to train.")


def _stay_in_eval_mode(module: nn.Module, mode: bool = True) -> nn.Module:
    type(module).train(module, False)
    for part in module.children():  # such as the dropout in one of timm's norms
        part.train(mode)
    return module


def held_in_each_turn(task: Task) -> dict[str, list[Tensor]]:
    """Map each glob of `task.alternates` to the parameters that get no gradient in its turn."""
    globs = task.alternates
    if not globs:
        return {}
    if isinstance(globs, str) or len(set(globs)) < 2:
        raise InputError(
            'task.alternates: expected two or more globs, as in ("discriminator", "generator").'
        )
    parts = {glob: select(task, "task.alternates", [glob]) for glob in globs}
    alternating = set().union(*parts.values())
    return {
        glob: [p for p in task.parameters() if p in alternating and p not in part]
        for glob, part in parts.items()
    }


@contextmanager
def requiring_grad(parameters: Iterable[Tensor], value: bool) -> Iterator[None]:
    """Set `requires_grad` on the parameters for the length of the block."""
    changed = [parameter for parameter in parameters if parameter.requires_grad != value]
    for parameter in changed:
        parameter.requires_grad_(value)
    try:
        yield
    finally:
        for parameter in changed:
            parameter.requires_grad_(not value)
