"""Finds the graph of a task that describes none, by watching how it calls its model."""

import inspect
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import MappingKey, SequenceKey, tree_flatten_with_path, tree_unflatten
from torch.utils.data import IterableDataset

from trainers.data.loader import Request, read_batch
from trainers.errors import InputError
from trainers.graph import Graph
from trainers.task import Task

_BATCH_SIZE, _BATCHES = 2, 8


class _Called(Exception):
    """Ends the task's method once its model is called."""


def traced_graph(task: Task) -> Graph:
    """Of `task.inference_model()`. A size that varies among some training batches is left free."""
    model, signature = task.inference_model(), inspect.signature(task.model.forward)
    calls = [_call_of_model(task, batch) for batch in _batches(task)]
    inputs = [_tensors_in(signature.bind(*args, **kwargs).arguments, "") for args, kwargs in calls]
    flat, structure = tree_flatten_with_path(calls[0])
    leaves = [leaf for _, leaf in flat]
    places = [place for place, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
    names = {id(tensor): name for name, tensor in inputs[0].items()}
    if not places or len(names) != len(places):
        raise _needs_graph(task, "its model doesn't take distinct tensors")
    examples = {names[id(leaves[place])]: leaves[place] for place in places}
    if len({tensor.shape[:1] for tensor in examples.values()} | {()}) != 2 or any(
        tensor.ndim == 0 for tensor in examples.values()
    ):
        raise _needs_graph(task, "not all inputs of its model begin with the batch size")

    def outputs(*tensors: torch.Tensor) -> dict[str, torch.Tensor]:
        given = dict(zip(places, tensors, strict=True))
        args, kwargs = tree_unflatten([given.get(i, x) for i, x in enumerate(leaves)], structure)
        return _tensors_in(model(*args, **kwargs), "output")

    if not (output_names := list(outputs(*examples.values()))):
        raise _needs_graph(task, "its model returns no tensor")
    free_axes = {
        name: {
            axis: f"{name}_{axis}"
            for axis in range(1, example.ndim)
            if len({call[name].shape[axis] for call in inputs if name in call}) > 1
        }
        for name, example in examples.items()
    }
    return Graph(lambda *x: tuple(outputs(*x).values()), examples, output_names, {}, free_axes)


def _batches(task: Task) -> Iterable[Any]:
    data: Any = task.train_data
    if isinstance(data, IterableDataset):
        samples = iter(data)
        groups = ([*islice(samples, _BATCH_SIZE)] for _ in range(_BATCHES))
        return (task.collate(group) for group in groups if group)
    spread = np.linspace(0, len(data) - 1, _BATCHES * _BATCH_SIZE).astype(np.int64)
    return (read_batch(data, Request(x, None), task.collate) for x in np.split(spread, _BATCHES))


def _call_of_model(task: Task, batch: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """`predict` comes first, since `forward` may also give the model its labels."""

    def stop(_model: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        raise _Called(args, kwargs)

    with task.model.register_forward_pre_hook(stop, prepend=True, with_kwargs=True):
        for method in (task.predict, task.forward):
            try:
                with suppress(NotImplementedError):
                    method(batch)
            except _Called as call:
                return call.args[0], call.args[1]
    raise _needs_graph(task, "neither its predict nor its forward calls self.model(...)")


def _tensors_in(tree: Any, fallback: str) -> dict[str, torch.Tensor]:
    """By their keys, with `fallback` in front of those that have only a place."""
    found = {}
    for path, leaf in tree_flatten_with_path(dict(tree) if isinstance(tree, Mapping) else tree)[0]:
        if isinstance(leaf, torch.Tensor):
            keys = [
                str(key.key if isinstance(key, MappingKey) else key).strip(".[]") for key in path
            ]
            is_named = path and not isinstance(path[0], SequenceKey)
            found["_".join(keys if is_named else [fallback, *keys])] = leaf
    return found


def _needs_graph(task: Task, reason: str) -> InputError:
    name = type(task).__name__
    return InputError(f"--out: give {name} a method graph() to export it as ONNX, since {reason}.")
