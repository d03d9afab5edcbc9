"""A task's description of its deployable model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch


@dataclass(frozen=True)
class Graph:
    """What `launcher export` writes as ONNX. `Task.graph` returns one.

    Args:
        function: Maps the inputs, in their order, to a tensor or a tuple of them.
        inputs: An example of each input by name, with a batch of two or more. The first size of
            each is the batch size, which is left free.
        outputs: A name for each output.
        about: The file's metadata, as JSON values: how to prepare inputs and read outputs.
        free_axes: Other sizes to leave free, such as `{"input_ids": {1: "tokens"}}`.

    Example::

        def graph(self):
            return Graph(self.model.decoder, {"codes": torch.randn(2, 16)}, ["images"])
    """

    function: Callable[..., Any]
    inputs: Mapping[str, torch.Tensor]
    outputs: Sequence[str]
    about: Mapping[str, Any] = field(default_factory=dict)
    free_axes: Mapping[str, Mapping[int, str]] = field(default_factory=dict)
