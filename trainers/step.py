"""One optimisation step: accumulation, precision, the overflow decision, clipping, the update."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from trainers.data.transfer import to_device
from trainers.errors import InputError
from trainers.model_protocols import recomputes_activations
from trainers.module_modes import enter_training_mode
from trainers.module_state import Backup, FlatCopy, heads_in
from trainers.optim.factory import OptimizerFactory
from trainers.optim.freezing import Turns, freeze
from trainers.optim.modes import in_eval_mode
from trainers.optim.names import Names
from trainers.optim.optimizers import Optimizers
from trainers.optim.precision import Precision
from trainers.optim.rates import Rates
from trainers.optim.trainable import Trainable
from trainers.parallel import DataParallel
from trainers.seeds import Stream, derive_seed, seed_globals
from trainers.task import Task
from trainers.world import World

SyncFlags = Callable[[], Sequence[float]]


@dataclass
class StepResult:
    """The same on every rank."""

    means: dict[str, float]  # the loss, the task's other values, and grad_norm
    count: float
    applied: bool
    sync_flags: list[float]  # summed over the ranks


class Stepper:
    def __init__(
        self,
        task: Task,
        optimizer: OptimizerFactory,
        precision: Precision,
        world: World,
        seed: int,
        clip_norm: float | None = None,
        frozen: Sequence[str] = (),
    ) -> None:
        self.task, self.precision, self.world = task.to(world.device), precision, world
        self._seed, self._clip_norm = seed, clip_norm
        self.heads = heads_in(task)
        names = Names(task)
        enter_training_mode(task, task.model)
        self._turns = Turns(names, task.alternates) if task.alternates else None
        self.masters = precision.prepare(task.model)  # before freezing, as in `launcher eval`
        named = freeze(task, names, frozen)

        scales = {name: 0 if head in named else head.lr_scale for name, head in self.heads.items()}
        if not any([*scales.values(), *(p.requires_grad for p in task.parameters())]):
            raise InputError(
                f"{'trainer.freeze' if frozen else 'model'}: no parameter is left to train."
            )
        self.optimizers = Optimizers(optimizer, task, names, scales)
        self.trainable = Trainable(task, names, self.optimizers, self.masters.of)
        self.parameters_in_task = self.trainable.in_task
        #: Constant, until the run's length is known.
        self.schedule = Rates(self.optimizers)
        #: The learning rates of the last step, by the names that they are logged under.
        self.rates: dict[str, float] = {}
        self._backup = Backup(task)
        # Recomputing activations would count each batch twice in the running statistics.
        self._recomputed = [*task.model.buffers()] if recomputes_activations(task.model) else []
        self._parallel: DataParallel | None = None
        self._replicate()

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        """The config's main one, which in most runs is the only one."""
        return self.optimizers.by_name.get("optimizer") or self.optimizers.slots[0].optimizer

    @property
    def parameters(self) -> dict[str, torch.Tensor]:
        """Those that are trained, at full precision."""
        return self.trainable.by_name

    def step(
        self,
        number: int,
        batches: Sequence[Any],
        lr: float | None = None,
        sync_flags: SyncFlags = tuple,
        position: int | None = None,
    ) -> StepResult:
        """Train on the micro-batches. `lr` takes the place of the schedule.

        `sync_flags` gives the loop's own values, to be summed in the step's one all-reduce.
        `position` is the step of the schedule, where that goes by tokens.
        """
        self._backup.save()
        self.trainable.begin()
        for head in self.heads.values():
            if head.steps != number:  # after a skipped step
                head.steps = number
        means, count = self._accumulate(number, batches)
        norms, center_norms = self._unscale()

        # Our only read from the device. Summed, it makes all ranks skip an overflow together.
        read = torch.stack([*means.values(), *norms, *center_norms]).tolist()
        norm = math.hypot(*read[len(means) : len(means) + len(norms)])
        overflow = not math.isfinite(sum(read[len(means) :]))
        overflows, *sums = self.world.sum([overflow, *read[: len(means)], *sync_flags()])
        totals = dict(zip(means, sums, strict=False), grad_norm=norm)
        applied = not overflows and math.isfinite(totals["loss"])

        schedule = self.schedule if lr is None else Rates(self.optimizers, lambda _: lr)
        self.rates = schedule.apply(number if position is None else position)
        if applied:
            self._update(norm)
        else:
            self._backup.restore()
            for head in self.heads.values():
                head.zero_grad()
        self._clear_gradients()
        if self.precision.loss_scale:
            self.precision.loss_scale.update(applied)
        return StepResult(totals, count, applied, sums[len(means) :])

    def observe(self, scores: Mapping[str, float]) -> None:
        """Take a validation's scores, which a scheduler may follow. All ranks call this."""
        if monitor := self.schedule.monitor:
            score = self.world.on_main(lambda: scores.get(monitor))
            self.schedule.scores += [] if score is None else [score]

    @contextmanager
    def scored_weights(self) -> Iterator[None]:
        """Within this, the model has the weights to score and to keep as the result."""
        with ExitStack() as stack:
            for optimizer in self.optimizers.by_name.values():
                stack.enter_context(in_eval_mode(optimizer))
            self.masters.copy_to_model()
            yield
        self.masters.copy_to_model()

    def _replicate(self) -> None:
        """Prepare for the gradients of the parameters that are now trained."""
        centers = {f"{name}.centers" for name in self.heads}
        self._clipped = [p for name, p in self.parameters.items() if name not in centers]
        self._dense_centers = [p for name, p in self.parameters.items() if name in centers]
        self._replicated = len(self.parameters)
        if self._parallel:
            self._parallel.close()
        if self.world.size > 1:
            self._parallel = DataParallel(self.task, self.trainable.originals(), self.world)

    def _accumulate(
        self, number: int, batches: Sequence[Any]
    ) -> tuple[dict[str, torch.Tensor], float]:
        """Leaves scaled gradients, and returns this rank's share of each global mean."""
        if self._turns:
            self.task.turn = self._turns.at(number)
        counts = [self.task.count(batch) for batch in batches]
        total = self._parallel.begin_step(sum(counts)) if self._parallel else sum(counts)
        key = derive_seed(Stream.FORWARD, self._seed, number, self.world.rank)
        seed_globals(key, self.world.device)
        self.task.begin_step(batches)
        self.trainable.add_unfrozen()
        if self._replicated != len(self.parameters):
            self._replicate()
        with self._turns.others_resting(number) if self._turns else nullcontext():
            return self._passes(batches, [count / (total or 1) for count in counts]), total

    def _passes(self, batches: Sequence[Any], shares: Sequence[float]) -> dict[str, torch.Tensor]:
        means: dict[str, torch.Tensor] = {}
        for index, (batch, share) in enumerate(zip(batches, shares, strict=True)):
            forward = partial(self.task, to_device(batch, self.world.device))
            with self.precision.autocast():
                last = index == len(batches) - 1
                values = _named(
                    self._parallel.forward(forward, last) if self._parallel else forward()
                )
            if share:
                # DDP averages gradients, so each rank weighs in with `size` times its share.
                self._backward(values["loss"], share * self.world.size * self.precision.scale)
            else:
                self._backward_without_weight(values["loss"])
            for name, value in values.items():
                part = _times(value.detach(), share) if share else torch.zeros_like(value)
                means[name] = means[name] + part if name in means else part
        if self._parallel:
            self._parallel.finish()
        return means

    def _backward(self, loss: torch.Tensor, weight: float) -> None:
        if not loss.requires_grad:
            raise InputError(
                "task: the loss depends on no parameter that is trained. Check trainer.freeze, "
                "and that forward doesn't detach it."
            )
        statistics = FlatCopy(self._recomputed) if self._recomputed else None
        _times(loss, weight).backward()
        if statistics:
            statistics.copy_to(self._recomputed)

    def _backward_without_weight(self, loss: torch.Tensor) -> None:
        """Give zero gradients for a micro-batch that counts nothing, and whose mean may be 0 / 0.

        The pass can't be left out, since other ranks may wait for this one within it.
        """
        if not loss.requires_grad:
            return
        with ExitStack() as hooks:
            for parameter in self.trainable.originals():
                if parameter.requires_grad:
                    hooks.enter_context(parameter.register_hook(_zeros_like))
            self._backward(loss, 0)

    def _unscale(self) -> tuple[Sequence[torch.Tensor], Sequence[torch.Tensor]]:
        """Returns the norm of each of the model's gradients, and of any dense centers'."""
        self.masters.take_gradients()
        model, centers = _gradients(self._clipped), _gradients(self._dense_centers)
        if not (gradients := model + centers):
            return (), ()
        if self.precision.scale != 1:
            torch._foreach_mul_(gradients, 1 / self.precision.scale)
        norms = torch._foreach_norm(gradients)
        return norms[: len(model)], norms[len(model) :]

    def _update(self, norm: float) -> None:
        if self._clip_norm is not None and norm > self._clip_norm:
            torch._foreach_mul_(_gradients(self._clipped), self._clip_norm / norm)
        for optimizer in self.optimizers.by_name.values():
            optimizer.step()
        self.masters.copy_to_model()
        for name, head in self.heads.items():
            if self.schedule.momentum is not None:
                head.set_momentum(self.schedule.momentum)
            head.step(self.rates[f"lr/{name}"], grad_scale=self.precision.scale)

    def _clear_gradients(self) -> None:
        optimizers = self.optimizers.by_name.values()
        if any(type(each).zero_grad is not torch.optim.Optimizer.zero_grad for each in optimizers):
            for optimizer in optimizers:
                optimizer.zero_grad()
            return
        # The wrappers of torch's own zero_grad cost more than its work.
        for parameter in self.parameters.values():
            parameter.grad = None


def _named(output: torch.Tensor | Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    if isinstance(output, torch.Tensor) and output.ndim == 0:
        return {"loss": output.float()}
    values = output if isinstance(output, Mapping) else {"loss": output}
    if "loss" not in values or any(torch.as_tensor(v).ndim for v in values.values()):
        raise InputError(
            "task: forward must return the mean loss as a scalar tensor, "
            'or a mapping of "loss" and other scalar tensors.'
        )
    device = values["loss"].device
    return {name: torch.as_tensor(value, device=device).float() for name, value in values.items()}


def _times(value: torch.Tensor, factor: float) -> torch.Tensor:
    return value if factor == 1 else value * factor


def _zeros_like(gradient: torch.Tensor | None) -> torch.Tensor | None:
    return None if gradient is None else torch.zeros_like(gradient)


def _gradients(parameters: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Return the gradients that exist. A sparse one is measured and scaled through its values."""
    gradients = []
    for parameter in parameters:
        if (gradient := parameter.grad) is None:
            continue
        if gradient.is_sparse:
            parameter.grad = gradient.coalesce()
            gradient = parameter.grad.values()
        gradients.append(gradient)
    return gradients
