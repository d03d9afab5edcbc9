"""Calls a run's callbacks, and keeps the ranks and the weights in step with what they do."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import torch

from trainers.callbacks.callback import Callback, Context
from trainers.callbacks.ema import EMA
from trainers.module_state import copy_of, update_state
from trainers.monitor.values import Values, convert, numbers_in
from trainers.progress import Progress
from trainers.seeds import derive_seed, seed_globals
from trainers.step import Stepper, StepResult


class Callbacks:
    """Each hook returns what was logged in it. All ranks call them together."""

    def __init__(
        self,
        named: Mapping[str, Callback],
        stepper: Stepper,
        seed: int,
        output_dir: Path,
        total_steps: int,
    ) -> None:
        self.named, self._stepper, self._seed = named, stepper, seed
        task, masters = stepper.task, stepper.masters
        self._halved = [(p, masters.of(p)) for p in task.parameters() if masters.of(p) is not p]
        parameters = stepper.parameters_in_task  # it grows when weights are unfrozen
        rank = stepper.world.rank
        self._context = Context(task, stepper.optimizer, parameters, output_dir, rank, total_steps)
        self._logged_at_start: Values | None = None
        # The average neither logs nor stops, so the ranks have nothing to exchange.
        self._is_silent = all(type(each) is EMA for each in named.values())

    def start(self) -> Values:
        """Runs `on_start` only the first time."""
        if self._logged_at_start is None:
            self._logged_at_start = self._call("start", Progress(), lambda each: each.on_start)
        return self._logged_at_start

    def step(self, progress: Progress, result: StepResult) -> Values:
        self._context.loss, self._context.skipped = result.means["loss"], not result.applied
        return self._call("step", progress, lambda each: each.on_step)

    def evaluate(self, progress: Progress, scores: Values) -> Values:
        return self._call("evaluate", progress, lambda each: each.on_evaluate, scores)

    def end(self, progress: Progress) -> Values:
        return self._call("end", progress, lambda each: each.on_end)

    def replacements(self) -> dict[str, torch.Tensor]:
        """The weights to score in place of the task's, under every name of a tied one."""
        offered = {k: x for each in self.named.values() for k, x in each.scored_weights().items()}
        if not offered:
            return {}
        task = self._stepper.task
        with self._stepper.masters.in_model():
            own = task.state_dict(keep_vars=True)  # a wrapper may rename its parts in this
            named = {**dict(task.named_parameters()), **dict(task.named_buffers()), **own}
        by_id = {id(named[name]): value for name, value in offered.items()}
        return {name: by_id[id(x)].to(x) for name, x in own.items() if id(x) in by_id}

    @contextmanager
    def scored_weights(self) -> Iterator[None]:
        if not (replacements := self.replacements()):
            yield
            return
        task, masters = self._stepper.task, self._stepper.masters
        with masters.in_model():
            trained = copy_of({k: x for k, x in task.state_dict().items() if k in replacements})
            update_state(task, replacements)
        try:
            yield
        finally:
            with masters.in_model():
                update_state(task, trained)

    def _call(
        self,
        moment: str,
        progress: Progress,
        hook_of: Callable[[Callback], Callable[[Context], None]],
        scores: Values | None = None,
    ) -> Values:
        if not self.named:
            return {}
        context, world = self._context, self._stepper.world
        context.step, context.metrics = progress.step, progress.metrics | numbers_in(scores or {})
        # The same on every rank, so that a random change of the weights is too.
        seed_globals(derive_seed(moment, self._seed, progress.step), world.device)
        with torch.no_grad():
            for callback in self.named.values():
                hook_of(callback)(context)
            self._take_changed_weights()
        if self._is_silent:
            return {}
        logged: Values = convert(context._logged) if world.is_main else {}
        stops, logs = world.sum([context._stop, len(logged)])
        context._logged, context._stop = {}, False
        progress.stopped |= bool(stops)
        numbers = world.on_main(lambda: numbers_in(logged)) if logs else {}
        return {**numbers, **logged}

    def _take_changed_weights(self) -> None:
        """At level O2, the next update would overwrite a change to the model's own weights."""
        for half, master in self._halved:
            master.copy_(torch.where(half == master.to(half.dtype), master, half))
