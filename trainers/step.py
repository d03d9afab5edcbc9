"""One training step: accumulation, loss scaling, the check for overflow, clipping, the update."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from trainers.data.prefetch import to_device
from trainers.dtensors import local
from trainers.errors import InputError
from trainers.module_state import Backup, FlatCopy
from trainers.optim.freezing import held_in_each_turn, requiring_grad
from trainers.optim.optimizers import Optimizers
from trainers.optim.precision import Precision
from trainers.optim.schedules import Scheduler
from trainers.parallel import Parallel
from trainers.protocols import recomputes_activations
from trainers.seeds import Purpose, derive_seed, seed_globals
from trainers.task import Task

SyncFlags = Callable[[], Sequence[float]]


@dataclass
class StepResult:
    """What a step has measured. It is the same on every rank."""

    means: dict[str, float]  # the loss, the task's other values, and grad_norm
    count: float  # the sum of `Task.count` over all micro-batches
    applied: bool  # false if the loss or a gradient wasn't finite
    sync_flags: list[float]  # summed over the ranks


class Stepper:
    """Takes training steps. Logging, evaluation and saving belong to its caller."""

    def __init__(
        self,
        task: Task,
        parallel: Parallel,
        precision: Precision,
        optimizers: Optimizers,
        scheduler: Scheduler,
        seed: int,
        clip_norm: float | None = None,
    ) -> None:
        self.task, self.parallel, self.world = task, parallel, parallel.world
        self.precision, self.optimizers, self.scheduler = precision, optimizers, scheduler
        self.seed, self._clip_norm = seed, clip_norm
        self._held = held_in_each_turn(task)
        self._backup = Backup(task)
        # A model's own checkpointing would count each batch twice in the running statistics.
        self._recomputed = [*task.model.buffers()] if recomputes_activations(task.model) else []

    def step(
        self,
        number: int,
        batches: Sequence[Any],
        position: int | None = None,
        sync_flags: SyncFlags = tuple,
    ) -> StepResult:
        """Train on this rank's micro-batches.

        Args:
            number: The number of steps before this one.
            batches: The micro-batches, on the CPU.
            position: The step of the schedule, if that goes by tokens. Default: `number`.
            sync_flags: Gives the caller's own values, to be summed in the step's one all-reduce.
        """
        self._backup.save()
        counts, total = self._begin(number, batches)

        means: dict[str, Tensor] = {}
        with self._hold_other_turns():
            for index, (batch, count) in enumerate(zip(batches, counts, strict=True), start=1):
                share = count / (total or 1)
                with self.parallel.sync_gradients(index == len(batches)):
                    with self.precision.autocast():
                        values = _named(self.parallel.forward(to_device(batch, self.world.device)))
                    self._backward(values["loss"], share)
                _add_share(means, values, share)

        result = self._unscale_and_check_all_ranks(means, total, sync_flags)
        self.scheduler.apply(number if position is None else position)
        if result.applied:
            self._clip_gradients(result.means["grad_norm"])
            with self.parallel.updating():
                self.optimizers.step(self.precision.scale)
        else:
            self._backup.restore()
            self.optimizers.skip_step()
        self.optimizers.zero_grad()
        self.precision.update_scale(result.applied)
        return result

    def _begin(self, number: int, batches: Sequence[Any]) -> tuple[list[int], float]:
        """Prepare the task, and return each micro-batch's count and their sum over all ranks."""
        task = self.task
        self.optimizers.begin_step(number)
        if task.alternates:
            task.turn = task.alternates[number % len(task.alternates)]
        counts = [task.count(batch) for batch in batches]
        total = self.parallel.begin_step(sum(counts))
        seed = derive_seed(Purpose.FORWARD, self.seed, number, self.world.rank)
        seed_globals(seed, self.world.device)
        with self.parallel.between_steps():
            task.begin_step(batches)
        self.optimizers.add_unfrozen()
        self.parallel.set_trained(self.optimizers.trained)
        return counts, total

    def _hold_other_turns(self) -> AbstractContextManager[None]:
        # Without a gradient, a parameter gets no momentum and no weight decay either.
        return requiring_grad(self._held[self.task.turn], False) if self._held else nullcontext()

    def _backward(self, loss: Tensor, share: float) -> None:
        """Add the gradient of a micro-batch that has this share of the global batch."""
        if not share:
            self._backward_to_zeros(loss)
            return
        if not loss.requires_grad:
            raise InputError(
                "task: the loss depends on no parameter that is trained. Check trainer.freeze, "
                "and that forward doesn't detach it."
            )
        # The ranks' gradients are averaged, so each weighs in with `size` times its share.
        self._run_backward(_times(loss, share * self.world.size * self.precision.scale))

    def _backward_to_zeros(self, loss: Tensor) -> None:
        """Give zero gradients for a micro-batch that counts nothing, and whose mean may be 0 / 0.

        The pass can't be left out, since other ranks may wait for this one within it.
        """
        with ExitStack() as hooks:
            for parameter in self.optimizers.trained:
                if parameter.requires_grad:
                    hooks.enter_context(self.parallel.gradient_hook(parameter, _zeros_like))
            self._run_backward(loss * 0)

    def _run_backward(self, loss: Tensor) -> None:
        statistics = FlatCopy(self._recomputed) if self._recomputed else None
        self.parallel.backward(loss)
        if statistics:
            statistics.copy_to(self._recomputed)

    def _unscale_and_check_all_ranks(
        self, means: Mapping[str, Tensor], count: float, sync_flags: SyncFlags
    ) -> StepResult:
        """Divide the gradients by the loss scale, and agree on whether to apply them."""
        self.precision.masters.take_gradients()
        clipped = _gradients(self.optimizers.clipped)
        gradients = clipped + _gradients(self.optimizers.unclipped)
        if gradients and self.precision.scale != 1:
            torch._foreach_mul_(gradients, 1 / self.precision.scale)
        norms_on_device = torch._foreach_norm(gradients) if gradients else ()

        read = _to_floats([*means.values(), *norms_on_device])
        own_means, norms = read[: len(means)], read[len(means) :]
        # One rank can overflow alone. All must skip together, or their weights drift apart.
        overflow = 0.0 if math.isfinite(sum(norms)) else 1.0
        overflows, *sums = self.world.sum([overflow, *own_means, *sync_flags()])
        totals = dict(zip(means, sums, strict=False))
        totals["grad_norm"] = self.parallel.gradient_norm(
            self.optimizers.clipped, norms[: len(clipped)]
        )
        applied = not overflows and math.isfinite(totals["loss"])
        return StepResult(totals, count, applied, sums[len(means) :])

    def _clip_gradients(self, norm: float) -> None:
        if self._clip_norm is not None and norm > self._clip_norm:
            torch._foreach_mul_(_gradients(self.optimizers.clipped), self._clip_norm / norm)


def _to_floats(scalars: list[Tensor]) -> list[float]:
    if scalars[0].is_cpu:
        return [scalar.item() for scalar in scalars]  # quicker than stacking them
    return torch.stack(scalars).tolist()  # the step's only wait for the device


def _add_share(means: dict[str, Tensor], values: Mapping[str, Tensor], share: float) -> None:
    """Add a micro-batch's part to the step's means."""
    for name, value in values.items():
        part = _times(value.detach(), share) if share else torch.zeros_like(value)
        means[name] = means[name] + part if name in means else part


def _named(output: Tensor | Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return what a task's `forward` gave as fp32 scalars by name."""
    if isinstance(output, Tensor) and output.ndim == 0:
        return {"loss": output.float()}
    values = output if isinstance(output, Mapping) else {"loss": output}
    if "loss" not in values or any(torch.as_tensor(v).ndim for v in values.values()):
        raise InputError(
            "task: forward must return the mean loss as a scalar tensor, "
            'or a mapping of "loss" and other scalar tensors.'
        )
    device = values["loss"].device
    return {name: torch.as_tensor(value, device=device).float() for name, value in values.items()}


def _times(value: Tensor, factor: float) -> Tensor:
    return value if factor == 1 else value * factor


def _zeros_like(gradient: Tensor | None) -> Tensor | None:
    return None if gradient is None else torch.zeros_like(gradient)


def _gradients(parameters: Sequence[Tensor]) -> list[Tensor]:
    """Return this rank's part of each gradient that exists. Of a sparse one, that is its values."""
    gradients = []
    for parameter in parameters:
        gradient = parameter.grad
        if gradient is None:
            continue
        if gradient.is_sparse:
            parameter.grad = gradient.coalesce()
            gradient = parameter.grad.values()
        gradients.append(local(gradient))
    return gradients
