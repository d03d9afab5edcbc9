"""Runs a task's `predict` over data, with each sample seen once by one of the ranks."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any, Protocol

import torch
from torch.utils._pytree import tree_map_only

from trainers.data.loader import Loader
from trainers.data.protocols import Samples
from trainers.data.transfer import to_device
from trainers.errors import InputError
from trainers.metric_sync import counting_once
from trainers.monitor.values import convert
from trainers.offers import offers
from trainers.optim.precision import Precision
from trainers.parallel import state_of_main_rank
from trainers.task import Infer, Row, Scores, Task, evaluating

_ONLY_THE_FIRST = (
    "Under eval.max_samples, which debug=fast sets, infer gives the outputs of the first samples "
    "only. If evaluate needs them all, add eval.max_samples=null."
)


class HasFinalScores(Protocol):
    """A task with validation scores that are computed only for a run's final weights."""

    @property
    def final_names(self) -> Sequence[str]: ...

    def evaluate_final(self, infer: Infer) -> Scores: ...


class OmitsScores(Protocol):
    """A task that leaves out a score which its data is too small for, unless told to keep it."""

    def keep_reporting(self, name: str) -> None: ...


@dataclass(frozen=True)
class Evaluator:
    task: Task
    loader: Loader
    precision: Precision

    def scores(self, split: str) -> Scores:
        return self._scored(split, lambda infer: self.task.evaluate(split, infer))

    @property
    def final_names(self) -> list[str]:
        """The names in `final_scores`."""
        names = self.task.final_names if offers(self.task, HasFinalScores) else ()
        return [f"val/{name}" for name in names]

    def final_scores(self) -> Scores:
        """The validation scores that `scores` leaves out, since they take long."""
        if not offers(task := self.task, HasFinalScores) or not task.final_names:
            return {}
        return self._scored("val", task.evaluate_final)

    def _scored(self, split: str, evaluate: Callable[[Infer], Scores]) -> Scores:
        world, infer = self.loader.world, self._infer
        try:
            with state_of_main_rank(self.task, world), evaluating(self.task):
                scores = counting_once(evaluate, infer) if world.size > 1 else evaluate(infer)
        except Exception as error:
            if self.task.max_eval_samples:
                error.add_note(_ONLY_THE_FIRST)
            raise
        return convert({f"{split}/{name}": value for name, value in scores.items()})

    def rows(self, path: Path) -> Iterator[Row]:
        """On one device."""
        with evaluating(self.task):
            yield from self.task.predict_file(path, self._stream)

    def outputs(self, data: Samples, function: Callable[[Any], Any]) -> Iterator[Any]:
        """Of `function` for each batch of this rank's share, on the CPU."""
        for batch in self.loader.share(data):
            with self.precision.autocast():
                output = function(to_device(batch, self.loader.world.device))
            yield tree_map_only(torch.Tensor, torch.Tensor.cpu, output)

    def _infer(self, data: Samples) -> Any:
        world, limit = self.loader.world, self.task.max_eval_samples
        batches = limit and math.ceil(limit / (self.loader.batch_size * world.size))
        shares = world.together(lambda: [*islice(self.outputs(data, self.task.predict), batches)])
        return _join([x for x in chain.from_iterable(zip_longest(*shares)) if x is not None])

    def _stream(self, data: Samples) -> Iterator[Any]:
        return chain.from_iterable(map(_entries, self.outputs(data, self.task.predict)))


def _join(outputs: list[Any]) -> Any:
    first = outputs[0]
    if isinstance(first, torch.Tensor):
        if first.ndim == 0:
            raise InputError(
                "task: predict must give an entry for each sample, and not one number."
            )
        if all(output.shape[1:] == first.shape[1:] for output in outputs):
            return torch.cat(outputs)
    if isinstance(first, Mapping):
        return {key: _join([output[key] for output in outputs]) for key in first}
    if isinstance(first, tuple):
        return tuple(_join(list(column)) for column in zip(*outputs, strict=True))
    return list(chain.from_iterable(outputs))


def _entries(output: Any) -> Iterator[Any]:
    if isinstance(output, Mapping):
        return (dict(zip(output, row, strict=True)) for row in _entries(tuple(output.values())))
    if isinstance(output, tuple):
        return zip(*map(_entries, output), strict=True)
    return iter(output)
