"""The training loop: when to step, log, evaluate, save and stop."""

import logging
import math
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path
from typing import Any

from trainers.callbacks.runner import Callbacks
from trainers.checkpoint.store import CheckpointStore
from trainers.checkpoint.training import TrainingState
from trainers.data.loader import Loader
from trainers.duration import Interval, Timeline
from trainers.errors import TrainingError
from trainers.evaluation import Evaluator
from trainers.failures import count_failure
from trainers.monitor.console import ROUTINE
from trainers.monitor.lines import training_line
from trainers.monitor.meters import Timings, peak_memory
from trainers.monitor.recorder import Recorder
from trainers.monitor.values import Values
from trainers.progress import Objective, Progress
from trainers.scoring import Scoring, unknown_objective
from trainers.step import Stepper, StepResult, SyncFlags
from trainers.stopping import STOP_SIGNALS, StopRequest

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoopSettings:
    timeline: Timeline
    objective: Objective
    log_every: str | int
    eval_every: str | int | None
    checkpoint_every: str | int | None
    stop_after: str | int | None
    patience: int | None
    log_memory: bool


@dataclass(frozen=True)
class Ending:
    status: str  # finished, paused or interrupted
    signal: int = 0
    objective: float | None = None


class Trainer:
    def __init__(
        self,
        stepper: Stepper,
        loader: Loader,
        plan: LoopSettings,
        store: CheckpointStore,
        recorder: Recorder,
        callbacks: Callbacks,
    ) -> None:
        self.stepper, self.loader, self.plan = stepper, loader, plan
        self.store, self.recorder, self.callbacks = store, recorder, callbacks
        self.task, self.world = stepper.task, stepper.world
        self.state = TrainingState(stepper, callbacks, loader)
        evaluator = Evaluator(self.task, loader, stepper.precision)
        rules = plan.objective, plan.eval_every is not None, plan.patience
        self.scoring = Scoring(self.state, evaluator, callbacks, self._record, *rules)
        self._timings = Timings()

    @property
    def progress(self) -> Progress:
        return self.state.progress

    @property
    def position(self) -> int:
        """How far the run is, out of the timeline's `total_steps`."""
        return self.plan.timeline.position(self.progress.step, self.progress.tokens)

    def begin(self) -> None:
        """For a run that isn't resumed. What is wrong with its data or its state shows here."""
        self.loader.prepare(self.task.train_data)
        self.scoring.score_baseline()
        self.state.check()

    def run(self, stop: StopRequest, after_step: Callable[[], None], model: Path) -> Ending:
        """Train from the current step. If the run finishes, write its weights to `model`."""
        self.scoring.report_baseline()
        ending = self._train(stop, self.plan.stop_after, self.save, after_step)
        return ending or Ending("finished", objective=self.scoring.finish(self.store, model))

    def train_until(self, step: int) -> None:
        """Train as `run` does, but save nothing."""
        if self.progress.step < step:
            self._train(StopRequest(), step, save=lambda: None, after_step=lambda: None)

    def take_step(self, batches: Sequence[Any], sync_flags: SyncFlags = tuple) -> StepResult:
        step = self.progress.step
        return self.stepper.step(step, batches, sync_flags=sync_flags, position=self.position)

    def dry_run(self) -> None:
        """Take one step that nothing records."""
        step, loader = self.progress.step, self.loader
        if self.stepper.precision.mixed and self.world.device.type == "cpu":
            # Most CPUs emulate half precision, and would take many minutes over a GPU's batch.
            loader = replace(loader, batch_size=min(2, loader.batch_size))
        with closing(loader.steps(self.task.train_data, step, step + 1)) as steps:
            result = self.take_step(next(steps))
        if not math.isfinite(result.means["loss"]):
            raise TrainingError(f"The first step's loss is {result.means['loss']}.")
        self.state.check()

    def save(self) -> None:
        self.world.on_main(self.recorder.sync)
        self.state.save(self.store)

    @property
    def done(self) -> bool:
        patience = self.plan.patience or math.inf
        return (
            self.position >= self.plan.timeline.total_steps
            or self.progress.stale >= patience
            or self.progress.stopped
        )

    def _train(
        self,
        stop: StopRequest,
        stop_after: str | int | None,
        save: Callable[[], None],
        after_step: Callable[[], None],
    ) -> Ending | None:
        plan, progress, began = self.plan, self.progress, time.perf_counter()
        logs, evaluations, saves, pause = (
            Interval(every, plan.timeline)
            for every in (plan.log_every, plan.eval_every, plan.checkpoint_every, stop_after)
        )
        self.loader.damage.skipped |= progress.damaged
        last = sys.maxsize if plan.timeline.total_tokens else plan.timeline.total_steps
        with closing(self.loader.steps(self.task.train_data, progress.step, last)) as steps:
            while not self.done:
                tokens = progress.tokens
                elapsed, signal = self._step(steps, stop, began)
                now, done = (progress.step, elapsed, range(tokens, progress.tokens)), self.done
                if logs.due(*now) or done:
                    self._log()
                scores = plan.eval_every is not None and (evaluations.due(*now) or done)
                improved = scores and self.scoring.validate()

                halt, done = signal or pause.first_reached(*now), self.done
                if done and progress.totals:  # the validation has ended the run
                    self._log()
                # While steps keep failing, a routine save could push out the last healthy one.
                if (saves.due(*now) and not progress.failures) or improved or halt or done:
                    save()
                after_step()
                if halt and not done:
                    return Ending("interrupted" if signal else "paused", signal)
        return None

    def _step(
        self, steps: Iterator[list[Any]], stop: StopRequest, began: float
    ) -> tuple[float, int]:
        """Returns the time since `began`, and any signal to stop, as all ranks agree on them."""

        def sync_flags() -> list[float]:
            elapsed = (time.perf_counter() - began) / self.world.size
            signalled = (stop.signal == number for number in STOP_SIGNALS)
            return [elapsed, len(self.loader.unread), *signalled]

        progress, started = self.progress, time.perf_counter()
        batches = next(steps)
        loaded = time.perf_counter()
        result = self.take_step(batches, sync_flags)
        self._timings.add(time.perf_counter() - started, loaded - started)
        elapsed, unread, *signalled = result.sync_flags
        if unread:
            self._note_damage()
        progress.count_step(self.loader.global_batch, result.means, result.count, result.applied)
        if not result.applied:
            scale, run = self.stepper.precision.loss_scale, self.store.directory.parent
            count_failure(progress, result.means["loss"], scale, self.plan.timeline, run)
        if progress.step == 1:
            self._after_first_step(batches[0])
        if self.callbacks.named:
            self._record(self.callbacks.step(progress, result))
        return elapsed, next(compress(STOP_SIGNALS, signalled), 0)

    def _note_damage(self) -> None:
        for unread in self.world.gather(dict(self.loader.unread)):
            for index, problem in unread.items():
                self.loader.damage.skip(problem, key=str(index))
                self.progress.damaged[str(index)] = problem
        self.loader.unread.clear()

    def _after_first_step(self, batch: object) -> None:
        self.state.check()  # again, since most optimizers make their state in their first step
        if self.world.is_main and (picture := self.task.preview(batch)):
            self.recorder.record(0, {"train/inputs": picture})
        precision = self.stepper.precision
        if precision.mixed and (unused := precision.forced.never_called()):
            log.warning("amp force lists: the model never calls %s.", ", ".join(unused))

    def _log(self) -> None:
        progress, precision = self.progress, self.stepper.precision
        values = {f"train/{name}": mean for name, mean in progress.take_means().items()}
        values["train/skipped"], progress.skipped = progress.skipped, 0
        if self.loader.damage.allowed:
            values["train/damaged"] = len(self.loader.damage.skipped)
        values |= self.stepper.rates
        if self.plan.timeline.step_tokens:
            values["tokens"] = progress.tokens
        if precision.loss_scale:
            values["amp/scale"] = precision.scale
        values |= self._timings.take(self.loader.global_batch)
        if self.plan.log_memory:
            values |= peak_memory(self.world.device)
        self._record(values)
        if (name := self.plan.objective.name).startswith("train/") and name not in progress.metrics:
            raise unknown_objective(name, list(progress.metrics))
        log.info(training_line(progress.step, self.plan.timeline, values), extra=ROUTINE)

    def _record(self, values: Values) -> dict[str, float]:
        if not values:
            return {}
        numbers = self.recorder.record(self.progress.step, values, final=self.done)
        self.progress.events += bool(numbers)
        self.progress.metrics |= numbers
        return numbers
