"""Writes a trained task for deployment, together with how to prepare its inputs."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from trainers.checkpoint.result import collect_result, write_result
from trainers.export.metadata import is_onnx
from trainers.task import Task, evaluating
from trainers.world import World


def export(task: Task, path: Path, **metadata: Any) -> Mapping[str, Any]:
    """Write a task as ONNX or safetensors, by the path's suffix, and return figures to report.

    Each entry of `metadata`, and of the task's own description of its graph, is stored as JSON.
    """
    with evaluating(task):
        graph = task.graph()
        metadata = {**(graph.about if graph else {}), **metadata}
        about = {name: json.dumps(value) for name, value in metadata.items()}
        if is_onnx(path):
            # ONNX is an optional dependency.
            from trainers.export.onnx_file import traced_graph, write_onnx

            graph = graph or traced_graph(task)
            return {"largest_difference": write_onnx(task, graph, about, path)}
    # State is saved in training mode, since a module may change its weights in eval mode.
    state = collect_result(task, World(torch.device("cpu")))
    write_result(task, state, path, about)
    return {"tensors": len(state)}
