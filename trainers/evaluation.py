"""Runs a task's `predict` over data, with each sample seen once by one of the ranks."""

import copy
import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any, Protocol

import torch
from torch.utils._pytree import tree_map_only

from trainers.checkpoint.objects import stateful_in
from trainers.data.loader import Loader
from trainers.data.prefetch import to_device
from trainers.data.protocols import Samples
from trainers.errors import InputError
from trainers.monitor.values import convert
from trainers.optim.precision import Precision
from trainers.parallel import Parallel, state_of_main_rank
from trainers.protocols import offers, sharded_modules
from trainers.task import Infer, Row, Scores, Task, evaluating

_MAX_SAMPLES_NOTE = (
    "Under eval.max_samples, which debug=fast sets, infer gives the outputs of the first samples "
    "only. If evaluate needs them all, add eval.max_samples=null."
)


class HasFinalScores(Protocol):
    """A task with validation scores that are computed only for a run's final weights."""

    @property
    def final_names(self) -> Sequence[str]: ...

    def evaluate_final(self, infer: Infer) -> Scores: ...


@dataclass(frozen=True)
class Evaluator:
    """Gives a task the `infer` and `stream` functions that it scores and predicts with."""

    task: Task
    loader: Loader
    precision: Precision
    parallel: Parallel | None = None  # in training

    def scores(self, split: str) -> Scores:
        """Return the task's scores for "val" or "test", with that prefix. All ranks call this."""
        return self._scored(split, lambda infer: self.task.evaluate(split, infer))

    @property
    def final_names(self) -> list[str]:
        """The names in `final_scores`."""
        names = self.task.final_names if offers(self.task, HasFinalScores) else ()
        return [f"val/{name}" for name in names]

    def final_scores(self) -> Scores:
        """Return the validation scores that `scores` leaves out, since they take long."""
        task = self.task
        if not offers(task, HasFinalScores) or not task.final_names:
            return {}
        return self._scored("val", task.evaluate_final)

    def infer_all(self, use: Callable[[Infer], None]) -> None:
        """Call `use` as a task's `evaluate` is called, but with no limit on the samples."""

        def without_scores(infer: Infer) -> Scores:
            use(infer)
            return {}

        limit, self.task.max_eval_samples = self.task.max_eval_samples, None
        try:
            self._scored("train", without_scores)
        finally:
            self.task.max_eval_samples = limit

    def _scored(self, split: str, evaluate: Callable[[Infer], Scores]) -> Scores:
        world, infer = self.loader.world, self._infer
        try:
            with state_of_main_rank(self.task, world), evaluating(self.task), self._using_model():
                scores = _counting_once(evaluate, infer) if world.size > 1 else evaluate(infer)
                return convert({f"{split}/{name}": value for name, value in scores.items()})
        except Exception as error:
            if self.task.max_eval_samples:
                error.add_note(_MAX_SAMPLES_NOTE)
            raise

    def rows(self, path: Path) -> Iterator[Row]:
        """Yield the rows of `launcher predict`, which runs on one device."""
        with evaluating(self.task):
            yield from self.task.predict_file(path, self._stream)

    def outputs(self, data: Samples, function: Callable[[Any], Any]) -> Iterator[Any]:
        """Yield `function(batch)` for each batch of this rank's share, moved to the CPU."""
        for batch in self.loader.share(data):
            yield self._output(batch, function)

    def _output(self, batch: Any, function: Callable[[Any], Any]) -> Any:
        with self.precision.autocast():
            output = function(to_device(batch, self.loader.world.device))
        return tree_map_only(torch.Tensor, torch.Tensor.cpu, output)

    def _infer(self, data: Samples) -> Any:
        """Return the joined outputs of all ranks, in the order of the data."""
        world, limit = self.loader.world, self.task.max_eval_samples
        batches = math.ceil(limit / (self.loader.batch_size * world.size)) if limit else None
        is_sharded = any(head.sharded for head in sharded_modules(self.task).values())
        if world.size > 1 and is_sharded and self.task.keeps_heads:
            shares = world.gather(
                [*self._predict_in_step(islice(self.loader.share(data), batches))]
            )
        else:
            shares = world.together(lambda: self._predict_alone(data, batches))
        return _join([x for x in chain.from_iterable(zip_longest(*shares)) if x is not None])

    def _predict_alone(self, data: Samples, batches: int | None) -> list[Any]:
        with self._using_model():
            return [*islice(self.outputs(data, self.task.predict), batches)]

    def _predict_in_step(self, batches: Iterator[Any]) -> Iterator[Any]:
        """Yield this rank's outputs, and call `predict` equally often on all ranks.

        A sharded head needs all ranks in each of its calls. So once some have run out of batches,
        all take each batch that is left, and only its own rank keeps the output.
        """
        world, waiting = self.loader.world, list[Any]()

        def load_next() -> bool:
            waiting[:] = islice(batches, 1)
            return bool(waiting)

        while any(has_batch := world.together(load_next)):
            if all(has_batch):
                yield self._output(waiting[0], self.task.predict)
                continue
            for rank, left in enumerate(world.gather(waiting)):
                if left and rank == world.rank:
                    yield self._output(left[0], self.task.predict)
                elif left:
                    with _objects_restored(self.task):
                        self._output(left[0], self.task.predict)

    def _using_model(self) -> AbstractContextManager[None]:
        return self.parallel.evaluating() if self.parallel else nullcontext()

    def _stream(self, data: Samples) -> Iterator[Any]:
        return chain.from_iterable(map(_entries, self.outputs(data, self.task.predict)))


@contextmanager
def _objects_restored(task: Task) -> Iterator[None]:
    """Undo what the block does to the task's objects with state, such as its metrics."""
    states = [(each, copy.deepcopy(each.state_dict())) for each in stateful_in(task).values()]
    yield
    for each, state in states:
        each.load_state_dict(state)


def _join(outputs: list[Any]) -> Any:
    """Join the outputs of several batches into one of the same structure."""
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
    """Split a batch's output into an entry for each sample."""
    if isinstance(output, Mapping):
        return (dict(zip(output, row, strict=True)) for row in _entries(tuple(output.values())))
    if isinstance(output, tuple):
        return zip(*map(_entries, output), strict=True)
    return iter(output)


def _counting_once(evaluate: Callable[[Infer], Scores], infer: Infer) -> Scores:
    """Return `evaluate(infer)`, and keep torchmetrics from counting a sample once for each rank.

    A metric adds up the ranks' states in `compute`. That is right for one that `forward` or
    `predict` updates with a rank's own samples. But `infer` gives every rank the outputs of all
    samples, so a metric that `evaluate` updates after it must not be synchronised.
    """
    # Importing torchmetrics takes seconds, so only the tasks that use it do so.
    if "torchmetrics" not in sys.modules:
        result = evaluate(infer)
        if "torchmetrics" not in sys.modules:  # if `evaluate` has imported it, score again
            return result
    has_all_outputs = False

    def infer_and_note(data: Any) -> Any:
        nonlocal has_all_outputs
        has_all_outputs = False
        outputs = infer(data)
        has_all_outputs = True
        return outputs

    with _unsynced_if_updated(sys.modules["torchmetrics"].Metric, lambda: has_all_outputs):
        return evaluate(infer_and_note)


@contextmanager
def _unsynced_if_updated(metric_class: Any, applies: Callable[[], bool]) -> Iterator[None]:
    """Turn off the synchronisation of each metric whose last update came while `applies()`."""
    # torchmetrics has no hook for an update, but each one sets the metric's count of updates.
    set_attribute = metric_class.__setattr__
    unsynced: dict[int, tuple[Any, Any]] = {}

    def set_and_note(metric: Any, name: str, value: Any) -> None:
        set_attribute(metric, name, value)
        if name == "_update_count" and value and applies():
            unsynced.setdefault(id(metric), (metric, metric.distributed_available_fn))
            metric.distributed_available_fn = _never
        elif name == "_update_count" and value and id(metric) in unsynced:
            metric.distributed_available_fn = unsynced.pop(id(metric))[1]

    metric_class.__setattr__ = set_and_note
    try:
        yield
    finally:
        metric_class.__setattr__ = set_attribute
        for metric, is_available in unsynced.values():
            metric.distributed_available_fn = is_available


def _never() -> bool:
    return False
