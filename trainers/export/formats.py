"""Writes a trained task for deployment, together with how to prepare its inputs."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from trainers.atomic_write import replace_file
from trainers.checkpoint.state_file import serialise
from trainers.checkpoint.trained import result_of
from trainers.export.metadata import is_onnx
from trainers.export.tracing import traced_graph
from trainers.task import Task, evaluating
from trainers.world import World


def export(task: Task, path: Path, **metadata: Any) -> Mapping[str, Any]:
    """`metadata` joins the graph's own, as JSON. Returns what there is to report."""
    with evaluating(task):
        graph = task.graph()
        metadata = {**(graph.about if graph else {}), **metadata}
        about = {name: json.dumps(value) for name, value in metadata.items()}
        if is_onnx(path):
            from trainers.export.onnx_file import write_onnx

            graph = graph or traced_graph(task)
            return {"largest_difference": write_onnx(task, graph, about, path)}
    # Not in eval mode, in which a module may have other weights than `load_state_dict` expects.
    state = result_of(task, World(torch.device("cpu")))
    replace_file(path, serialise(state, about))
    return {"tensors": len(state)}
