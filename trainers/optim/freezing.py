"""Which of a task's parameters are trained, and which of its norms keep their statistics."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial

from torch import Tensor, nn

from trainers.errors import InputError
from trainers.optim.names import Names


def freeze(task: nn.Module, names: Names, globs: Sequence[str]) -> set[object]:
    """Returns the modules and parameters that the globs name."""
    named = names.matching("trainer.freeze", globs)
    for parameter in task.parameters():
        if parameter in named:
            parameter.requires_grad_(False)
    for module in task.modules():
        own = set(module.parameters(recurse=False))
        if "running_mean" in module._buffers and (module in named or (own and own <= named)):
            # Also after a later `model.train()`, as by a callback that has drawn samples.
            module.train = partial(_stay_in_eval_mode, module)  # type: ignore[method-assign]
            module.train(module.training)
    return named


def _stay_in_eval_mode(module: nn.Module, mode: bool = True) -> nn.Module:
    type(module).train(module, False)
    for part in module.children():  # such as the dropout in one of timm's norms
        part.train(mode)
    return module


class Turns:
    """Under `Task.alternates`, a step trains one part of the task and holds the others still."""

    def __init__(self, names: Names, globs: Sequence[str]) -> None:
        if isinstance(globs, str) or len(set(globs)) < 2:
            raise InputError(
                'task.alternates: expected two or more globs, as in ("discriminator", "generator").'
            )
        self._globs = globs
        parts = {glob: names.matching("task.alternates", [glob]) for glob in globs}
        taking_turns = set().union(*parts.values())
        self._resting: dict[str, list[Tensor]] = {
            glob: [p for p in names.parameters.values() if p in taking_turns and p not in part]
            for glob, part in parts.items()
        }

    def at(self, step: int) -> str:
        return self._globs[step % len(self._globs)]

    def others_resting(self, step: int) -> AbstractContextManager[None]:
        """Without a gradient, a parameter gets no momentum and no weight decay either."""
        return requiring_grad(self._resting[self.at(step)], False)


@contextmanager
def requiring_grad(parameters: Iterable[Tensor], value: bool) -> Iterator[None]:
    changed = [parameter for parameter in parameters if parameter.requires_grad != value]
    for parameter in changed:
        parameter.requires_grad_(value)
    try:
        yield
    finally:
        for parameter in changed:
            parameter.requires_grad_(not value)
