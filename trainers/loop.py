"""The training loop: when to step, log, evaluate, save and stop."""

import logging
import math
import shlex
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path
from typing import Any

from trainers.callbacks import CallbackRunner
from trainers.checkpoint.store import CheckpointStore
from trainers.checkpoint.training import TrainingState
from trainers.data.loader import Loader
from trainers.duration import Interval, Timeline
from trainers.errors import InputError, TrainingError, suggest
from trainers.evaluation import Evaluator
from trainers.module_state import forward_undone
from trainers.monitor.console import ROUTINE, log_scores, training_line
from trainers.monitor.meters import Timings, peak_memory
from trainers.monitor.plots import Plot
from trainers.monitor.recorder import Recorder
from trainers.monitor.values import Values, numbers_in
from trainers.progress import Objective, Progress
from trainers.seeds import derive_seed, seed_globals
from trainers.step import Stepper, StepResult, SyncFlags
from trainers.system import heartbeat
from trainers.system.signals import STOP_SIGNALS, StopRequest
from trainers.task import evaluating

log = logging.getLogger(__name__)

_MAX_FAILURES = 20  # steps in a row that aren't finite


@dataclass(frozen=True)
class LoopSettings:
    """How long a run is, what ranks it, and how often it logs, evaluates and saves."""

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
    """Why the loop has returned."""

    status: str  # finished, paused or interrupted
    signal: int = 0
    objective: float | None = None


class Trainer:
    """Runs the loop. All ranks call each of its methods together."""

    def __init__(
        self,
        stepper: Stepper,
        loader: Loader,
        settings: LoopSettings,
        store: CheckpointStore,
        recorder: Recorder,
        callbacks: CallbackRunner,
    ) -> None:
        self.stepper, self.loader, self.settings = stepper, loader, settings
        self.store, self.recorder, self.callbacks = store, recorder, callbacks
        self.task, self.world = stepper.task, stepper.world
        self.state = TrainingState(stepper, callbacks, loader)
        self.evaluator = Evaluator(self.task, loader, stepper.precision, stepper.parallel)
        self._validates = settings.eval_every is not None
        self._baseline: Values | None = None  # the scores at step 0; None in a resumed run
        self._has_plots = False
        self._validated_at: int | None = None  # the step of this launch's last validation
        self._timings = Timings()

    @property
    def progress(self) -> Progress:
        return self.state.progress

    @property
    def position(self) -> int:
        """How far the run is, out of the timeline's `total_steps`."""
        return self.settings.timeline.position(self.progress.step, self.progress.tokens)

    @property
    def done(self) -> bool:
        """Whether the run has reached its length, lost its patience, or been asked to stop."""
        patience = self.settings.patience or math.inf
        return (
            self.position >= self.settings.timeline.total_steps
            or self.progress.stale >= patience
            or self.progress.stopped
        )

    def begin(self) -> None:
        """Check a new run's data, objective and state, and score it before its first step."""
        self.loader.prepare(self.task.train_data)
        self._baseline = self.callbacks.start()
        if self._validates:
            with forward_undone(self.task.model):
                self._baseline = {**self._baseline, **self._evaluate("val")}
        self.stepper.scheduler.check_monitor(numbers_in(self._baseline))
        self._check_objective()
        self.state.check()

    def run(
        self,
        stop: StopRequest,
        after_step: Callable[[], None],
        model: Path,
        pause_at: int | None = None,
    ) -> Ending:
        """Train from the current step. If the run finishes, write its weights to `model`.

        It pauses at the step `pause_at`, or at once if it has got that far already.
        """
        if pause_at is not None and self.progress.step >= pause_at and not self.done:
            return Ending("paused")
        self._report(self._baseline or {})
        try:
            ending = self._train(stop, self.settings.stop_after, self.save, after_step, pause_at)
        except (Exception, SystemExit):
            with suppress(Exception):  # the first error is the one to report
                self.store.wait()  # a checkpoint from before the error is worth keeping
            raise
        return ending or Ending("finished", objective=self._finish(model))

    def train_until(self, step: int) -> None:
        """Train as `run` does, but save nothing."""
        if self.progress.step < step:
            self._train(StopRequest(), step, save=lambda _: None, after_step=lambda: None)

    def take_step(self, batches: Sequence[Any], sync_flags: SyncFlags = tuple) -> StepResult:
        """Take the run's next step, but don't count or log it."""
        return self.stepper.step(self.progress.step, batches, self.position, sync_flags)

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

    @heartbeat.saving()
    def save(self, background: bool = False) -> None:
        """Write a checkpoint. In the `background`, it is whole only some time after this call."""
        self.world.on_main(self.recorder.sync)
        self.state.save(self.store, background)

    def validate(self) -> bool:
        """Score the validation data, and return whether the objective is the best so far."""
        progress, objective = self.progress, self.settings.objective
        values, self._validated_at = self._evaluate("val"), progress.step
        self._has_plots = any(isinstance(value, Plot) for value in values.values())
        # An earlier score that this evaluation lacks is of other weights, and must go.
        progress.metrics = {k: v for k, v in progress.metrics.items() if not k.startswith("val/")}
        scores = self._report(values)
        if monitor := self.stepper.scheduler.monitor:
            score = self.world.on_main(lambda: scores.get(monitor))
            if score is not None:
                self.stepper.scheduler.scores.append(score)
        if objective.name not in scores:
            return False
        if not objective.beats(scores[objective.name], progress.best_value):
            progress.stale += 1
            return False
        progress.best_value, progress.best_step = scores[objective.name], progress.step
        progress.stale = 0
        return True

    def score_paused_run(self) -> float:
        """Return the objective that the run would have if it ended here, or NaN if it has none.

        This is no validation of the run: it is not logged, and no schedule or patience counts it.
        Scoring may still change the task, so the run must go on from its checkpoint.
        """
        progress, objective = self.progress, self.settings.objective
        name, scores = objective.name, dict(progress.metrics)
        seed_globals(derive_seed("paused", self.stepper.seed, progress.step), self.world.device)
        if name.startswith("train/"):
            means = replace(progress).take_means()  # of the steps since the last log line
            scores |= {f"train/{key}": mean for key, mean in means.items()}
        elif name.startswith("test/"):
            scores = numbers_in(self._evaluate("test"))
        elif name in self.evaluator.final_names:
            with self.callbacks.scored_weights():
                scores = numbers_in(self.evaluator.final_scores())
        elif self._validates and self._validated_at != progress.step:
            scores = {key: x for key, x in scores.items() if not key.startswith("val/")}
            scores |= numbers_in(self._evaluate("val", only_for=name))
        score, best = scores.get(name, math.nan), progress.best_value
        if self.settings.patience and best is not None and not objective.beats(score, best):
            return best
        return score

    def known_metrics(self, wanted: Iterable[str]) -> list[str]:
        """Return the metrics that this run is sure to have.

        If a test score is among the `wanted` ones, this evaluates the test data to learn its names.
        """
        seen = self.progress.metrics if self._baseline is None else self._baseline
        known = [*numbers_in(seen), "train/loss"]
        if self._validates:
            known += self.evaluator.final_names
        if any(name.startswith("test/") for name in wanted):
            with forward_undone(self.task.model):
                known += numbers_in(self._evaluate("test"))
        return list(dict.fromkeys(known))

    def _train(
        self,
        stop: StopRequest,
        stop_after: str | int | None,
        save: Callable[[bool], None],
        after_step: Callable[[], None],
        pause_at: int | None = None,
    ) -> Ending | None:
        """Take steps until the run is done, or else return why it has stopped early."""
        settings, progress, began = self.settings, self.progress, time.perf_counter()
        logs, evaluations, saves, pause = (
            Interval(every, settings.timeline)
            for every in (
                settings.log_every,
                settings.eval_every,
                settings.checkpoint_every,
                stop_after,
            )
        )
        self.loader.damage.skipped |= progress.damaged
        last = sys.maxsize if settings.timeline.total_tokens else settings.timeline.total_steps
        with closing(self.loader.steps(self.task.train_data, progress.step, last)) as steps:
            while not self.done:
                tokens = progress.tokens
                elapsed, signal = self._step(steps, stop, began)
                now = progress.step, elapsed, range(tokens, progress.tokens)
                done, improved = self.done, False
                if logs.due(*now) or done:
                    self._log()
                if self._validates and (evaluations.due(*now) or done):
                    improved = self.validate()
                    done = self.done
                if done and progress.totals:  # the validation has ended the run
                    self._log()

                halts = signal or pause.first_reached(*now) or progress.step == pause_at
                # While steps keep failing, a routine save could push out the last healthy one.
                if (saves.due(*now) and not progress.failures) or improved or halts or done:
                    background = not (halts or done)
                    save(background)
                after_step()
                if halts and not done:
                    return Ending("interrupted" if signal else "paused", signal)
        return None

    def _step(
        self, steps: Iterator[list[Any]], stop: StopRequest, began: float
    ) -> tuple[float, int]:
        """Take a step. Return the time since `began` and any stop signal, the same on all ranks."""

        def sync_flags() -> list[float]:
            elapsed = (time.perf_counter() - began) / self.world.size
            signalled = (float(stop.signal == number) for number in STOP_SIGNALS)
            return [elapsed, len(self.loader.unread), self.store.has_failed, *signalled]

        progress, started = self.progress, time.perf_counter()
        heartbeat.begin_step()
        batches = next(steps)
        loaded = time.perf_counter()
        result = self.take_step(batches, sync_flags)
        seconds = time.perf_counter() - started
        heartbeat.end_step(seconds)
        self._timings.add(seconds, loaded - started, result.count)
        elapsed, unread, write_failed, *signalled = result.sync_flags
        if write_failed:
            self.store.wait()  # which raises the cause on every rank
        if unread:
            self._note_damage()
        progress.count_step(self.loader.global_batch, result.means, result.count, result.applied)
        if not result.applied:
            self._count_failure(result.means["loss"])
        if progress.step == 1:
            self._after_first_step(batches[0])
        if self.callbacks.named:
            self._record(self.callbacks.step(progress, result))
        return elapsed, next(compress(STOP_SIGNALS, signalled), 0)

    def _count_failure(self, loss: float) -> None:
        """Report a skipped step, and end the run after too many in a row."""
        progress, scale = self.progress, self.stepper.precision.loss_scale
        bad_loss = not math.isfinite(loss)
        if scale and scale.can_fall and not bad_loss:
            log.info("step %d skipped: overflow; loss scale now %g", progress.step, scale.value)
            return
        progress.failures += 1
        cause = f"the loss is {loss}" if bad_loss else "gradients are not finite"
        first = progress.step - progress.failures + 1
        run = shlex.quote(str(self.store.directory.parent))
        replay = f"To find the cause, run: launcher replay {run} --step {first}"
        hint = replay if progress.failures == 1 else ""
        log.warning("step %d skipped: %s. %s", progress.step, cause, hint)
        if progress.failures >= min(_MAX_FAILURES, max(1, self.settings.timeline.total_steps // 2)):
            remedy = "Lower optimizer.lr, set trainer.clip_norm, or check the data for NaN"
            if scale and bad_loss:
                remedy += "; if fp16's range is the cause, use amp=bf16 or amp.force_fp32"
            elif scale and not scale.dynamic:
                remedy = "Lower amp.init_scale, or set amp.dynamic=true"
            raise TrainingError(
                f"Stopped at step {progress.step}, after {progress.failures} non-finite step(s) "
                f"in a row: {cause}. {remedy}.\n{replay}"
            )

    def _note_damage(self) -> None:
        """Count the damaged samples that any rank has met."""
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
            log.warning(
                "amp.force_half or amp.force_fp32 names %s, which the model never calls. Remove "
                "it from the list, or name the module that should have that dtype.",
                ", ".join(unused),
            )

    def _log(self) -> None:
        progress, precision = self.progress, self.stepper.precision
        values = {f"train/{name}": mean for name, mean in progress.take_means().items()}
        values["train/skipped"], progress.skipped = progress.skipped, 0
        if self.loader.damage.allowed:
            values["train/damaged"] = len(self.loader.damage.skipped)
        values |= self.stepper.optimizers.logged_rates()
        if self.settings.timeline.step_tokens:
            values["tokens"] = progress.tokens
        if precision.loss_scale:
            values["amp/scale"] = precision.scale
        counts_tokens = progress.tokens > progress.samples
        values |= self._timings.take(self.loader.global_batch, counts_tokens)
        if self.settings.log_memory:
            values |= peak_memory(self.world.device)
        self._record(values)
        objective = self.settings.objective.name
        if objective.startswith("train/") and objective not in progress.metrics:
            raise _unknown_objective(objective, list(progress.metrics))
        log.info(training_line(progress.step, self.settings.timeline, values), extra=ROUTINE)

    def _check_objective(self) -> None:
        name = self.settings.objective.name
        known = self.known_metrics([name])
        if name not in known and not name.startswith("train/"):  # `_log` checks those
            raise _unknown_objective(name, known)
        if self.settings.patience and not name.startswith("val/"):
            raise InputError(
                f"trainer.patience needs a validation score, but the objective is {name}. "
                "Give validation data, or set trainer.patience=null."
            )
        if self.settings.patience and name in self.evaluator.final_names:
            raise InputError(
                f"trainer.patience can't follow {name}, which is scored only after the last step. "
                "Choose another objective.name, or set trainer.patience=null."
            )

    def _evaluate(self, split: str, only_for: str | None = None) -> Values:
        """Return a split's scores. Callbacks aren't called if the task gives `only_for` itself."""
        with self.callbacks.scored_weights():
            scores = self.evaluator.scores(split)
            if split == "val" and self.callbacks.named and only_for not in scores:
                with evaluating(self.task):
                    return {**scores, **self.callbacks.evaluate(self.progress, scores)}
            return scores

    def _finish(self, model: Path) -> float | None:
        """Write the weights that the run keeps to `model`, and return their objective."""
        best = self.progress.best_step
        if self.settings.patience and best is not None and best != self.progress.step:
            self._return_to(best)
        with self.callbacks.scored_weights():
            with heartbeat.saving():  # first, since the test data may prove to be damaged
                self.state.export_model(model)
            if self._validates:
                self._report(self.evaluator.final_scores())
            self._report(self.evaluator.scores("test"))
            self._report(self.callbacks.end(self.progress))
        return self.progress.metrics.get(self.settings.objective.name)

    def _return_to(self, best_step: int) -> None:
        """Load the best weights, and draw the plots again, since they show the last weights."""
        if not self.state.return_to(self.store.path(best_step)):
            return
        log.info("Keeping the best weights and their scores, from step %d.", best_step)
        if self._has_plots:
            with self.callbacks.scored_weights():
                scores = self.evaluator.scores("val")
            self._record({name: x for name, x in scores.items() if isinstance(x, Plot)})

    def _report(self, scores: Values) -> dict[str, float]:
        """Record scores and print them. Return those that are numbers."""
        numbers = self._record(scores)
        if numbers:
            log_scores(
                self.progress.step, numbers, self.settings.objective.name, self.task.shown_scores
            )
        return numbers

    def _record(self, values: Values) -> dict[str, float]:
        if not values:
            return {}
        numbers = self.recorder.record(self.progress.step, values, final=self.done)
        if numbers:
            self.progress.events += 1
        self.progress.metrics |= numbers
        return numbers


def _unknown_objective(name: str, known: list[str]) -> InputError:
    return InputError(f"objective.name: this run has no score {name}. {suggest(name, known)}")
