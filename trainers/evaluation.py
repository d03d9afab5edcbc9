"""Scores a task, with each sample predicted once by one of the ranks."""

from collections.abc import Mapping
from itertools import chain, zip_longest
from typing import Any

import torch
from PIL.Image import Image
from torch.utils._pytree import tree_map_only

from trainers.data.loader import Loader, Samples, to_device
from trainers.precision.modes import Precision
from trainers.tasks.task import Task


@torch.no_grad()
def evaluate(
    task: Task, split: str, loader: Loader, precision: Precision
) -> dict[str, float | Image]:
    world = loader.world

    def predict_share(data: Samples) -> list[Any]:
        outputs = []
        for batch in loader.share(data):
            with precision.autocast():
                output = task.predict(to_device(batch, world.device))
            outputs.append(tree_map_only(torch.Tensor, torch.Tensor.cpu, output))
        return outputs

    def infer(data: Samples) -> Any:
        shares = world.together(lambda: predict_share(data))
        return _join([x for x in chain.from_iterable(zip_longest(*shares)) if x is not None])

    # Checkpoints hold rank 0's running statistics, so those are the ones to score.
    for buffer in task.buffers():
        world.broadcast_(buffer)
    modes = {module: module.training for module in task.modules()}
    task.eval()
    try:
        scores = task.evaluate(split, infer)
    finally:
        for module, training in modes.items():
            module.training = training
    return {
        f"{split}/{name}": value if isinstance(value, Image) else float(value)
        for name, value in scores.items()
    }


def _join(outputs: list[Any]) -> Any:
    first = outputs[0]
    if isinstance(first, torch.Tensor):
        return torch.cat(outputs)
    if isinstance(first, Mapping):
        return {key: _join([output[key] for output in outputs]) for key in first}
    if isinstance(first, tuple):
        return tuple(_join(list(column)) for column in zip(*outputs, strict=True))
    return list(chain.from_iterable(outputs))
