"""Traces a task's graph, and writes it as ONNX once ONNX Runtime has reproduced its outputs."""

import inspect
import logging
import warnings
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
from torch import nn
from torch.utils._pytree import (
    MappingKey,
    SequenceKey,
    tree_flatten_with_path,
    tree_leaves,
    tree_unflatten,
)
from torch.utils.data import IterableDataset

from trainers.data.loader import Request, read_batch
from trainers.errors import InputError, TrainingError
from trainers.system.atomic_write import replace_file
from trainers.task import Graph, Task

_OPSET = 18
_TOLERANCE = 1e-4  # of an output's largest magnitude, or of 1 if that is less
_MAX_BYTES = 2**31 - 2**20  # protobuf's limit
_BATCH_SIZE, _BATCHES = 2, 8  # of the examples that a task is traced with


class _Traceable(nn.Module):
    """A graph's function as a module that holds its weights, as torch's exporter needs it."""

    def __init__(self, owner: nn.Module, graph: Graph) -> None:
        super().__init__()
        self.owner, self._graph = owner, graph

    def forward(self, *inputs: torch.Tensor) -> Any:
        return self._graph.function(*inputs)


def write_onnx(owner: nn.Module, graph: Graph, about: Mapping[str, str], path: Path) -> float:
    """Write a graph as an ONNX file, and return its outputs' largest difference from PyTorch's.

    Args:
        owner: The module that holds the graph's weights.
        graph: What to write.
        about: The file's metadata.
        path: Where to write it.
    """
    if sum(tensor.nbytes for tensor in owner.parameters()) > _MAX_BYTES:
        raise TrainingError("export: one ONNX file holds at most 2 GiB. Use .safetensors.")
    model = _convert(_Traceable(owner, graph).eval(), graph)
    for key, value in about.items():
        model.metadata_props.add(key=key, value=value)
    content = model.SerializeToString()
    difference = _compare(content, graph)
    replace_file(path, content)
    return difference


def _convert(module: nn.Module, graph: Graph) -> Any:
    """Return the ONNX model of a module, with a free batch size."""
    axes = tuple({0: "batch", **graph.free_axes.get(name, {})} for name in graph.inputs)
    # The exporter and its optimiser report on every pass.
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                module,
                tuple(graph.inputs.values()),
                input_names=list(graph.inputs),
                output_names=list(graph.outputs),
                dynamic_shapes=(axes,),
                opset_version=_OPSET,
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().splitlines()[0]
        raise TrainingError(f"export: torch can't turn this model into ONNX: {cause}") from error
    finally:
        logging.disable(logging.NOTSET)
    assert program is not None
    model = program.model_proto
    for node in model.graph.node:
        del node.metadata_props[:]  # stack traces, with the paths of this machine
    return model


def _compare(content: bytes, graph: Graph) -> float:
    """Return how far ONNX Runtime's outputs are from PyTorch's, and refuse if that is too far."""
    onnxruntime.disable_telemetry_events()
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    size, largest = len(next(iter(graph.inputs.values()))), 0.0
    for batch in (1, size + 1):  # other sizes than the example's
        inputs = {name: x[torch.arange(batch) % size] for name, x in graph.inputs.items()}
        feed = {given.name: inputs[given.name].numpy() for given in session.get_inputs()}
        expected = tree_leaves(graph.function(*inputs.values()))
        for name, got, wanted in zip(graph.outputs, session.run(None, feed), expected, strict=True):
            difference = float(np.abs(got - wanted.numpy()).max())
            if not difference <= _TOLERANCE * max(1, float(wanted.abs().max())):
                raise TrainingError(
                    f"export: ONNX Runtime's {name} differs from PyTorch's by {difference:.2g}, "
                    "so nothing was written. Use .safetensors."
                )
            largest = max(largest, difference)
    return largest


class _Called(Exception):
    """Stops a task's method where it calls the model, and carries the arguments of that call."""


def traced_graph(task: Task) -> Graph:
    """Return the graph of a task that describes none, by watching how it calls its model.

    The graph is that of `task.inference_model()`. A size that varies among a few training batches
    is left free.
    """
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
    batch_sizes = {len(tensor) if tensor.ndim else None for tensor in examples.values()}
    if len(batch_sizes) != 1 or None in batch_sizes:
        raise _needs_graph(task, "not all inputs of its model begin with the batch size")

    def outputs(*tensors: torch.Tensor) -> dict[str, torch.Tensor]:
        given = dict(zip(places, tensors, strict=True))
        args, kwargs = tree_unflatten([given.get(i, x) for i, x in enumerate(leaves)], structure)
        return _tensors_in(model(*args, **kwargs), "output")

    output_names = list(outputs(*examples.values()))
    if not output_names:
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
    """Return a few small batches of the training data."""
    data: Any = task.train_data
    if isinstance(data, IterableDataset):
        samples = iter(data)
        groups = ([*islice(samples, _BATCH_SIZE)] for _ in range(_BATCHES))
        return (task.collate(group) for group in groups if group)
    spread = np.linspace(0, len(data) - 1, _BATCHES * _BATCH_SIZE).astype(np.int64)
    return (read_batch(data, Request(x, None), task.collate) for x in np.split(spread, _BATCHES))


def _call_of_model(task: Task, batch: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Return the arguments with which the task calls its model for this batch."""

    def stop(_model: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        raise _Called(args, kwargs)

    with task.model.register_forward_pre_hook(stop, prepend=True, with_kwargs=True):
        # `predict` comes first, since `forward` may also give the model its labels.
        for method in (task.predict, task.forward):
            try:
                with suppress(NotImplementedError):
                    method(batch)
            except _Called as call:
                return call.args[0], call.args[1]
    raise _needs_graph(task, "neither its predict nor its forward calls self.model(...)")


def _tensors_in(tree: Any, fallback: str) -> dict[str, torch.Tensor]:
    """Name each tensor of a nested value by its keys, or by `fallback` and its position."""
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
