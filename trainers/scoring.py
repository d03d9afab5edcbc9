"""Scores a run before, during and after training, and decides which weights it keeps."""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from trainers.callbacks.runner import Callbacks
from trainers.checkpoint.store import CheckpointStore
from trainers.checkpoint.training import TrainingState
from trainers.errors import InputError, suggest
from trainers.evaluation import Evaluator
from trainers.monitor.lines import scores_line
from trainers.monitor.plots import Plot
from trainers.monitor.values import Values, numbers_in
from trainers.progress import Objective
from trainers.task import evaluating

log = logging.getLogger(__name__)


@dataclass
class Scoring:
    _state: TrainingState
    _evaluator: Evaluator
    _callbacks: Callbacks
    _record: Callable[[Values], dict[str, float]]
    _objective: Objective
    _validates: bool
    _patience: int | None
    _baseline: Values | None = None  # which a resumed run doesn't score
    _has_plots: bool = False

    def score_baseline(self) -> None:
        """Evaluate before training, which also proves the validation data and the objective."""
        self._baseline = self._callbacks.start()
        if self._validates:
            self._baseline = {**self._baseline, **self._evaluate("val")}
        self._state.stepper.schedule.check(numbers_in(self._baseline))
        name = self._objective.name
        if name not in (known := self.known_names([name])) and not name.startswith("train/"):
            raise unknown_objective(name, known)
        if self._patience and not name.startswith("val/"):
            raise InputError(
                f"trainer.patience needs a validation score, but the objective is {name}. "
                "Give validation data, or set trainer.patience=null."
            )
        if self._patience and name in self._evaluator.final_names:
            raise InputError(
                f"trainer.patience can't follow {name}, which is scored only after the last step. "
                "Choose another objective.name, or set trainer.patience=null."
            )

    def report_baseline(self) -> None:
        self._report(self._baseline or {})

    def known_names(self, wanted: Iterable[str]) -> list[str]:
        """The metrics that this run is sure to have. A wanted test score costs an evaluation."""
        seen = self._state.progress.metrics if self._baseline is None else self._baseline
        known = [*numbers_in(seen), "train/loss"]
        if self._validates:
            known += self._evaluator.final_names
        if any(name.startswith("test/") for name in wanted):
            known += numbers_in(self._evaluate("test"))
        return list(dict.fromkeys(known))

    def validate(self) -> bool:
        """Returns whether this is the best score yet."""
        progress, objective = self._state.progress, self._objective
        values = self._evaluate("val")
        self._has_plots = any(isinstance(value, Plot) for value in values.values())
        # A score that this evaluation lacks is of other weights.
        progress.metrics = {k: v for k, v in progress.metrics.items() if not k.startswith("val/")}
        scores = self._report(values)
        self._state.stepper.observe(scores)
        if objective.name not in scores:
            return False
        progress.stale += 1
        if objective.beats(scores[objective.name], progress.best_value):
            progress.best_value, progress.best_step = scores[objective.name], progress.step
            progress.stale = 0
        return progress.stale == 0

    def finish(self, store: CheckpointStore, model: Path) -> float | None:
        """Write the weights that the run keeps to `model`, and return their objective."""
        progress = self._state.progress
        if self._patience and progress.best_step not in (None, progress.step):
            assert progress.best_step is not None
            if self._state.return_to(store.path(progress.best_step)):
                log.info(
                    "Keeping the best weights and their scores, from step %d.", progress.best_step
                )
                self._redraw()
        with self._scored_weights():
            self._state.export_model(model)  # first, since the test data may prove to be damaged
            if self._validates:
                self._report(self._evaluator.final_scores())
            self._report(self._evaluator.scores("test"))
            self._report(self._callbacks.end(progress))
        return progress.metrics.get(self._objective.name)

    def _redraw(self) -> None:
        """The newest plots are of the last weights."""
        if self._has_plots:
            with self._scored_weights():
                scores = self._evaluator.scores("val")
            self._record({name: x for name, x in scores.items() if isinstance(x, Plot)})

    def _evaluate(self, split: str) -> Values:
        with self._scored_weights():
            scores = self._evaluator.scores(split)
            if split == "val" and self._callbacks.named:
                with evaluating(self._evaluator.task):
                    return {**scores, **self._callbacks.evaluate(self._state.progress, scores)}
            return scores

    @contextmanager
    def _scored_weights(self) -> Iterator[None]:
        with self._state.stepper.scored_weights(), self._callbacks.scored_weights():
            yield

    def _report(self, scores: Values) -> dict[str, float]:
        if numbers := self._record(scores):
            log.info(scores_line(self._state.progress.step, numbers))
        return numbers


def unknown_objective(name: str, known: list[str]) -> InputError:
    return InputError(f"objective.name: this run has no score {name}. {suggest(name, known)}")
