"""Takes one step of a run again, and describes its samples and what wasn't finite in it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import IterableDataset

from trainers.data.protocols import name_of
from trainers.errors import InputError
from trainers.loop import Trainer
from trainers.parallel import Parallel

_MAX_SUSPECTS, _MAX_TEXT = 8, 200


def replay(trainer: Trainer, step: int) -> dict[str, Any]:
    """Train up to `step`, which counts from 1, and return a report on it. All ranks call this."""
    stream = trainer.loader.stream
    if stream.workers == 0:
        stream.workers = 1  # the stream is opened twice, and must be the same object each time
    trainer.train_until(step - 1)
    if trainer.done:
        raise InputError(f"--step: this run ends at step {trainer.progress.step}.")
    loader, data = trainer.loader, trainer.task.train_data
    with closing(loader.steps(data, step - 1, step)) as steps:
        batches = next(steps)
    # This comes before the step, since a task may change its batch in place.
    bad_rows = [_non_finite_rows(_tensors_in(batch), loader.batch_size) for batch in batches]
    finder = NonFiniteFinder(loader.batch_size)
    with finder.watching(trainer.stepper.parallel), torch.compiler.set_stance("force_eager"):
        result = trainer.take_step(batches)

    found = None if result.applied else finder.forward or finder.backward
    # A batch norm spreads one sample's fault over the batch. If all rows are bad, none is blamed.
    if found and not any(bad_rows) and len(found.rows) < max(2, loader.batch_size):
        bad_rows[found.micro_batch] = found.rows
    names = _names(trainer, step, len(batches))
    suspects = [
        {"sample": names[number][row], "values": dict(_row_of(batches[number], row, len(names[0])))}
        for number, rows in enumerate(bad_rows if found else [])
        for row in rows[:_MAX_SUSPECTS]
    ]
    origin = {"module": found.module, "class": found.kind, "in": found.what} if found else None
    # A fault in one rank's forward pass reaches the others only in their backward pass. So we
    # prefer a rank with a finding, then one that made it in the forward pass, then one with
    # suspects.
    preference = origin is not None, finder.forward is not None, len(suspects) > 0
    origins = trainer.world.gather((preference, origin))
    return {
        "step": step,
        **result.means,
        "skipped": not result.applied,
        "not_finite": max(origins, key=lambda each: each[0])[1],
        "suspects": [suspect for rank in trainer.world.gather(suspects) for suspect in rank],
        "samples": [x for rank in trainer.world.gather(names) for batch in rank for x in batch],
    }


def _names(trainer: Trainer, step: int, micro_batches: int) -> list[list[str]]:
    """Return each sample's name or index. In a stream, that is its place among all samples read."""
    loader, world, data = trainer.loader, trainer.world, trainer.task.train_data
    if isinstance(data, IterableDataset):
        size = loader.batch_size
        before = 0 if loader.overfit else (step - 1) * loader.global_batch
        starts = (before + (each * world.size + world.rank) * size for each in range(micro_batches))
        return [[*map(str, range(start, start + size))] for start in starts]
    return [[name_of(data, i) for i in batch.tolist()] for batch in loader.indices(data, step - 1)]


def _row_of(batch: Any, row: int, size: int, key: str = "batch") -> Iterator[tuple[str, str]]:
    """Yield the place and a description of each value that a batch has for one sample."""
    if isinstance(batch, torch.Tensor):
        if batch.shape[:1] == (size,):
            yield key, _describe(batch[row])
    elif isinstance(batch, Sequence) and len(batch) == size and not _tensors_in(batch):
        yield key, str(batch[row])[:_MAX_TEXT]
    elif isinstance(batch, Mapping | list | tuple):
        for name, part in batch.items() if isinstance(batch, Mapping) else enumerate(batch):
            yield from _row_of(part, row, size, f"{key}[{name!r}]")


def _describe(tensor: torch.Tensor) -> str:
    if tensor.numel() <= 8:
        return str(tensor.tolist())
    finite = tensor[tensor.isfinite()].double()
    spread = f", from {finite.min():.4g} to {finite.max():.4g}" if len(finite) else ""
    return f"shape {tuple(tensor.shape)}{spread}, {tensor.numel() - len(finite)} not finite"


@dataclass(frozen=True)
class Finding:
    """The first place in a pass where a tensor was not finite."""

    module: str
    kind: str  # the module's class
    what: str  # such as "output"
    micro_batch: int
    rows: list[int]  # of the micro-batch, where the tensor tells them


@dataclass
class NonFiniteFinder:
    """Finds where the forward and the backward passes of a step stop being finite."""

    batch_size: int
    forward: Finding | None = None
    backward: Finding | None = None
    _micro_batch: int = -1
    _blamed_output: Tensor | None = None

    @contextmanager
    def watching(self, parallel: Parallel) -> Iterator[None]:
        """Check every module's outputs and gradients for the length of the block."""
        task = parallel.task
        with ExitStack() as hooks:
            hooks.enter_context(task.register_forward_pre_hook(self._next_micro_batch))
            for name, module in task.named_modules(prefix="task"):
                hook = partial(self._after_forward, name)
                hooks.enter_context(module.register_forward_hook(hook, with_kwargs=True))
                for own, parameter in module.named_parameters(recurse=False):
                    if parameter.requires_grad:
                        check = partial(self._check_gradient, name, module, f"{own}'s gradient")
                        hooks.enter_context(parallel.gradient_hook(parameter, check))
            yield

    def _next_micro_batch(self, *_: Any) -> None:
        self._micro_batch += 1

    def _after_forward(
        self, name: str, module: nn.Module, args: Any, kwargs: Any, output: Any
    ) -> None:
        inputs, outputs = _tensors_in((args, kwargs)), _tensors_in(output)
        found = self.forward
        if not all(map(_is_finite, outputs)):
            self.forward = found or self._finding(name, module, "output", outputs)
        elif found and found.micro_batch == self._micro_batch and _holds(name, found.module):
            self.forward = None  # the outer module absorbed it, as with a mask's −inf
        # A module such as Identity returns its input, which then counts only as an output.
        inputs = [x for x in inputs if all(x is not other for other in outputs)]
        for what, tensors in (("input's gradient", inputs), ("output's gradient", outputs)):
            for tensor in (x for x in tensors if x.grad_fn):
                tensor.register_hook(partial(self._check_gradient, name, module, what))

    def _check_gradient(self, name: str, module: nn.Module, what: str, gradient: Tensor) -> None:
        # One module's output is the next one's input, and it is the latter that made the gradient.
        passed_on = gradient is self._blamed_output and what == "input's gradient"
        if (self.backward is None or passed_on) and not _is_finite(gradient):
            of_samples = [gradient] if what.startswith(("input'", "output'")) else []
            self.backward = self._finding(name, module, what, of_samples)
            self._blamed_output = gradient if what == "output's gradient" else None

    def _finding(self, name: str, module: nn.Module, what: str, tensors: list[Tensor]) -> Finding:
        rows = _non_finite_rows(tensors, self.batch_size)
        name = name.removeprefix("task.")
        return Finding(name, type(module).__name__, what, self._micro_batch, rows)


def _tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Mapping | list | tuple):
        items = value.values() if isinstance(value, Mapping) else value
        return [tensor for item in items for tensor in _tensors_in(item)]
    return [value] if isinstance(value, Tensor) and value.layout == torch.strided else []


def _is_finite(tensor: Tensor | None) -> bool:
    return tensor is None or tensor.is_sparse or bool(tensor.isfinite().all())


def _non_finite_rows(tensors: list[Tensor], batch_size: int) -> list[int]:
    by_sample = (x.detach().reshape(len(x), -1) for x in tensors if x.shape[:1] == (batch_size,))
    return sorted(
        {row for x in by_sample for row in (~x.isfinite()).any(1).nonzero()[:, 0].tolist()}
    )


def _holds(outer: str, inner: str) -> bool:
    """Return whether the module `inner` lies in `outer`, whose name begins with `task`."""
    return f"task.{inner}".startswith(f"{outer}.")
