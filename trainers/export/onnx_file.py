"""Writes ONNX, but only once ONNX Runtime has reproduced the model's outputs."""

import logging
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from trainers.atomic_write import replace_file
from trainers.errors import TrainingError
from trainers.graph import Graph

_OPSET = 18
_TOLERANCE = 1e-4  # of an output's largest magnitude, or of 1 if that is less
_MAX_BYTES = 2**31 - 2**20  # protobuf's limit


class _Traceable(nn.Module):
    def __init__(self, owner: nn.Module, graph: Graph) -> None:
        super().__init__()
        self.owner, self._graph = owner, graph

    def forward(self, *inputs: torch.Tensor) -> Any:
        return self._graph.function(*inputs)


def write_onnx(owner: nn.Module, graph: Graph, about: Mapping[str, str], path: Path) -> float:
    """`owner` holds the graph's weights. Returns the largest difference from PyTorch."""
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
