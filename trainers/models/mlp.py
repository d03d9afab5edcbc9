"""A multi-layer perceptron that maps inputs of any shape to embeddings."""

import math
from collections.abc import Sequence

import torch
from torch import nn


class MLP(nn.Module):
    """It has no batch statistics, so results don't depend on how a batch is divided."""

    def __init__(
        self, input_shape: Sequence[int], widths: Sequence[int], embedding_size: int, dropout: float
    ) -> None:
        super().__init__()
        features = math.prod(input_shape)
        self.layers = nn.Sequential()
        for width in widths:
            self.layers.extend([nn.Linear(features, width), nn.LayerNorm(width), nn.GELU()])
            features = width
        self.dropout = nn.Dropout(dropout)
        self.embed = nn.Linear(features, embedding_size)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return self.embed(self.dropout(self.layers(inputs.flatten(1))))
