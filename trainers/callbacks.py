"""Callbacks: the class that users extend, the runner that calls it, and the two built-in ones."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.profiler import ProfilerActivity, profile

from trainers.dtensors import local, split_like, whole
from trainers.module_state import EXTRA_STATE, FlatCopy, copy_of, is_dense, update_state
from trainers.monitor.values import Values, convert, numbers_in
from trainers.progress import Progress
from trainers.protocols import sharded_modules
from trainers.seeds import derive_seed, seed_globals
from trainers.step import Stepper, StepResult
from trainers.task import Task

log = logging.getLogger(__name__)


@dataclass
class Context:
    """What a callback sees of the run.

    Attributes:
        task: The task, with the network as `task.model`.
        optimizer: The main optimizer. Its `register_step_pre_hook` shows each step's gradients.
        parameters: The trained parameters by their names in the task. These are fp32 even where
            `amp.level=O2` keeps the model in half precision.
        output_dir: The run's folder.
        rank: The number of this process. Callbacks run on every rank.
        total_steps: The planned length of the run.
        step: The number of steps taken so far.
        loss: The last step's loss, as a mean over all ranks.
        skipped: Whether the last step changed nothing, since its gradients weren't finite.
        metrics: The last logged value of each metric.
    """

    task: Task
    optimizer: torch.optim.Optimizer
    parameters: Mapping[str, torch.Tensor]
    output_dir: Path
    rank: int
    total_steps: int
    step: int = 0
    loss: float = float("nan")
    skipped: bool = False
    metrics: Mapping[str, float] = field(default_factory=dict)
    _logged: dict[str, Any] = field(default_factory=dict, init=False)
    _stop: bool = field(default=False, init=False)

    def log(self, values: Mapping[str, Any]) -> None:
        """Record values at this step. Only those of rank 0 are kept.

        Args:
            values: By name: numbers, text, PIL images, matplotlib figures, and tensors or arrays,
                which become histograms.
        """
        self._logged.update({name: whole(value) for name, value in values.items()})

    def stop(self) -> None:
        """Finish the run at this step, with its last validation and save. Any rank may ask."""
        self._stop = True


class Callback:
    """Watches a run, logs, changes weights between steps, or asks to stop.

    Name a subclass as the `_target_` of `callbacks.NAME`, and write the methods that you need.
    They run on every rank, without gradients, and with the global random generators seeded from
    the run's seed and the step. A resume is exact if `state_dict` holds all that they remember.

    Attributes:
        replicated: Set this if the state is the same on every rank, so that it is saved once.

    Example::

        class StopWhenGood(Callback):
            def on_evaluate(self, context):
                if context.metrics["val/accuracy"] > 0.99:
                    context.stop()
    """

    replicated: bool = False

    def on_start(self, context: Context) -> None:
        """Set up. This runs in each launch, before a checkpoint's weights and state are loaded.

        Args:
            context: The run, as it stands at step 0.
        """

    def on_step(self, context: Context) -> None:
        """Act after each step, before the run logs, validates or saves.

        Args:
            context: The run.
        """

    def on_evaluate(self, context: Context) -> None:
        """Act after each validation, while the model is in eval mode and has the scored weights.

        Args:
            context: The run, with the new scores in `metrics`. A number that is logged here with
                the prefix "val/" can be the objective.
        """

    def on_end(self, context: Context) -> None:
        """Act once the run has finished, while the model has the weights that it keeps.

        Args:
            context: The run.
        """

    def scored_weights(self) -> Mapping[str, torch.Tensor]:
        """Offer other weights to score and to keep than those that are being trained.

        Returns:
            Tensors by their names in `task.state_dict()`. By default there are none.
        """
        return {}

    def state_dict(self) -> dict[str, Any]:
        """Give what a checkpoint must hold.

        Returns:
            Tensors, arrays, numbers and text, and lists and dicts of those.
        """
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from a checkpoint.

        Args:
            state: What `state_dict` gave, with its tensors on the CPU.
        """


class CallbackRunner:
    """Calls a run's callbacks on all ranks together. Each hook returns what was logged in it."""

    def __init__(
        self,
        named: Mapping[str, Callback],
        stepper: Stepper,
        output_dir: Path,
        total_steps: int,
    ) -> None:
        self.named, self._seed, self._world = named, stepper.seed, stepper.world
        self._task, self._optimizers = stepper.task, stepper.optimizers
        self._masters, self._parallel = stepper.precision.masters, stepper.parallel
        self._context = Context(
            task=stepper.task,
            optimizer=stepper.optimizers.main,
            parameters=stepper.optimizers.parameters_in_task,
            output_dir=output_dir,
            rank=stepper.world.rank,
            total_steps=total_steps,
        )
        self._logged_at_start: Values | None = None
        # EMA neither logs nor stops, so with it alone the ranks have nothing to exchange.
        self._is_silent = all(type(each) is EMA for each in named.values())

    def start(self) -> Values:
        """Run `on_start`, unless it has run already."""
        if self._logged_at_start is None:
            self._logged_at_start = self._call("start", Progress())
        return self._logged_at_start

    def step(self, progress: Progress, result: StepResult) -> Values:
        self._context.loss, self._context.skipped = result.means["loss"], not result.applied
        return self._call("step", progress)

    def evaluate(self, progress: Progress, scores: Values) -> Values:
        return self._call("evaluate", progress, scores)

    def end(self, progress: Progress) -> Values:
        return self._call("end", progress)

    def scored_state(self) -> dict[str, Tensor]:
        """Return the entries of the task's state dict that are scored with other values.

        They come from schedule-free optimizers and from callbacks, of which the last one wins.
        """
        offered = self._optimizers.scored_weights()
        for callback in self.named.values():
            offered.update(callback.scored_weights())
        if not offered:
            return {}
        task = self._task
        with self._masters.in_model():
            state = task.state_dict(keep_vars=True)  # a wrapper may rename its parts in this
            named = {**dict(task.named_parameters()), **dict(task.named_buffers()), **state}
        # Going by identity also finds the other names of a tied weight.
        by_id = {id(named[name]): value for name, value in offered.items()}
        scored = {
            id(x): by_id[id(x)].to(x.device, x.dtype) for x in state.values() if id(x) in by_id
        }
        return {name: scored[id(x)] for name, x in state.items() if id(x) in scored}

    @contextmanager
    def scored_weights(self) -> Iterator[None]:
        """Give the task its `scored_state` for the length of the block."""
        scored = self.scored_state()
        if not scored:
            yield
            return
        with self._masters.in_model():
            trained = copy_of({k: x for k, x in self._task.state_dict().items() if k in scored})
            update_state(self._task, scored)
        try:
            yield
        finally:
            with self._masters.in_model():
                update_state(self._task, trained)

    def _call(self, event: str, progress: Progress, scores: Values | None = None) -> Values:
        if not self.named:
            return {}
        context, world = self._context, self._world
        context.step, context.metrics = progress.step, progress.metrics | numbers_in(scores or {})
        # The seed is the same on every rank, so that a random change of the weights is too.
        seed_globals(derive_seed(event, self._seed, progress.step), world.device)
        is_scored = event in ("evaluate", "end")
        using_model = self._parallel.evaluating if is_scored else self._parallel.between_steps
        with torch.no_grad():
            with nullcontext() if self._is_silent else using_model():
                for callback in self.named.values():
                    getattr(callback, f"on_{event}")(context)
                # In here, since a value may be a weight that is gathered only for now.
                logged: Values = convert(context._logged) if world.is_main else {}
            self._masters.take_changed_weights()
        if self._is_silent:
            return {}
        stops, logs = world.sum([float(context._stop), len(logged)])
        context._logged, context._stop = {}, False
        if stops:
            progress.stopped = True
        numbers = world.on_main(lambda: numbers_in(logged)) if logs else {}
        return {**numbers, **logged}


class EMA(Callback):
    """`trainer.ema`: a moving average of the trained parameters and the floating-point buffers.

    Counters, indices, extra state and modules with sharded state are scored as they are.
    """

    replicated = True  # ranks differ only in their buffers, and those of rank 0 are scored

    def __init__(self, decay: float) -> None:
        self._decay = decay
        self._averages: dict[str, Tensor] = {}
        # False if a checkpoint says that only the buffers which have an average may get one.
        self._adds_buffers = True

    def on_start(self, context: Context) -> None:
        self._task, self._parameters = context.task, context.parameters
        self._sharded = tuple(f"{name}." for name in sharded_modules(context.task))
        self._names = {p: name for name, p in context.task.named_parameters()}

    def on_step(self, context: Context) -> None:
        if context.skipped:
            return
        parameters, buffers = self._current()
        self._update(parameters)
        kept = self._update(buffers)
        if kept:
            # Averaging an infinity, such as a mask's, gives NaN. Take the buffer's value there.
            averages = [self._averages[name] for name in kept]
            flat_averages = FlatCopy(averages)
            current = FlatCopy([buffers[name] for name in kept])
            for average, value in zip(flat_averages.flat, current.flat, strict=True):
                average.copy_(average.where(average.isfinite(), value))
            flat_averages.copy_to(averages)
        for name in self._averages.keys() - parameters.keys() - buffers.keys():
            del self._averages[name]  # a buffer that is None again

    def scored_weights(self) -> dict[str, Tensor]:
        return self._averages

    def state_dict(self) -> dict[str, Any]:
        return {"averages": self._averages, "adds_buffers": self._adds_buffers}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # An average may go by its name in the state dict, or by its name among the parameters.
        live = dict(self._task.named_parameters()) | dict(self._task.named_buffers())
        by_tensor = {id(live[name]): x for name, x in state["averages"].items() if name in live}
        own = self._task.state_dict(keep_vars=True)
        saved = {name: by_tensor[id(x)] for name, x in own.items() if id(x) in by_tensor}
        saved |= state["averages"]
        self._averages = saved  # for `_current`, which may keep only buffers that have an average
        self._adds_buffers = state["adds_buffers"]
        parameters, buffers = self._current()
        # A fork may train parameters that its source had frozen.
        self._averages = {
            name: torch.empty_like(x).copy_(split_like(x, saved[name]))
            for name, x in (parameters | buffers).items()
            if name in saved and saved[name].shape == x.shape
        }

    def _update(self, current: dict[str, Tensor]) -> list[str]:
        """Move the averages towards these values, and return the names that had an average."""
        kept = []
        for name, value in current.items():
            if name in self._averages and self._averages[name].shape == value.shape:
                kept.append(name)
            else:  # at the first step, for a weight that is unfrozen, or a buffer that is resized
                self._averages[name] = value.clone()
        if kept:
            averages, values = (
                [local(self._averages[k]) for k in kept],
                [local(current[k]) for k in kept],
            )
            torch._foreach_lerp_(averages, values, 1 - self._decay)
        return kept

    def _current(self) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Return the trained parameters and the buffers. A tied one has only its first name."""
        parameters, buffers, seen = {}, {}, set()
        for name, value in self._task.state_dict(keep_vars=True).items():
            if id(value) in seen or name.startswith(self._sharded) or name.endswith(EXTRA_STATE):
                continue
            seen.add(id(value))
            if isinstance(value, nn.Parameter):
                master = self._parameters.get(self._names.get(value, name))
                if master is not None:
                    parameters[name] = _at_least_fp32(master)
            elif is_dense(value) and (value.is_floating_point() or value.is_complex()):  # noqa: SIM102
                if self._adds_buffers or name in self._averages:
                    buffers[name] = _at_least_fp32(value)
        return parameters, buffers


def _at_least_fp32(tensor: Tensor) -> Tensor:
    """Widen a half-precision tensor, in which a small share of a change would round to nothing."""
    is_narrow = tensor.is_floating_point() and tensor.element_size() < 4
    return tensor.detach().float() if is_narrow else tensor.detach()


class Profile(Callback):
    """`debug=profile`: traces the steps after `warmup`, and lists the costliest operations."""

    def __init__(self, warmup: int, steps: int, rows: int) -> None:
        self._warmup, self._steps, self._rows = warmup, steps, rows
        self._profiler: profile | None = None

    def on_step(self, context: Context) -> None:
        last = min(self._warmup + self._steps, context.total_steps)
        on_gpu = any(parameter.is_cuda for parameter in context.parameters.values())
        first = max(1, min(self._warmup, last - 1))
        if context.step == first and first < last:
            activities = [ProfilerActivity.CPU]
            if on_gpu:
                activities.append(ProfilerActivity.CUDA)
            self._profiler = profile(activities=activities, record_shapes=True, acc_events=True)
            self._profiler.start()
        elif self._profiler and context.step == last:
            self._profiler.stop()
            name = f"profile-rank-{context.rank}" if context.rank else "profile"
            trace = context.output_dir / f"{name}.json"
            self._profiler.export_chrome_trace(str(trace))
            order = "self_device_time_total" if on_gpu else "self_cpu_time_total"
            table = self._profiler.key_averages().table(sort_by=order, row_limit=self._rows)
            trace.with_suffix(".txt").write_text(table, encoding="utf-8")
            log.info("%s\nThe trace is in %s. Open it in Perfetto.", table.rstrip(), trace)
            self._profiler = None
