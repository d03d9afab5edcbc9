"""Keeps torchmetrics from summing over the ranks what each of them already has whole.

A metric adds up the ranks' states in `compute`. That is right for one that `forward` or `predict`
updates with a rank's own samples. But `infer` gives every rank the outputs of all samples, so a
metric that `evaluate` updates after it would count each sample once for every rank.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

T = TypeVar("T")
Infer = Callable[[Any], Any]


def counting_once(evaluate: Callable[[Infer], T], infer: Infer) -> T:
    """Return `evaluate(infer)`, with no sync for the metrics that get the outputs of `infer`."""
    # Importing it takes seconds, so that is left to the tasks that use it.
    if "torchmetrics" not in sys.modules:
        result = evaluate(infer)
        if "torchmetrics" not in sys.modules:  # or else `evaluate` has only now imported it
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
    """torchmetrics has no hook for an update, but each one sets the metric's count of updates."""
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
