"""A multi-layer perceptron that maps inputs of any shape to embeddings."""

import math
from collections.abc import Sequence

import torch
from torch import nn
from torch.nn import functional as F


class MLP(nn.Module):
    """It has no batch statistics, so results don't depend on how a batch is divided.

    Each input is standardised, and the layers are odd functions. Otherwise all embeddings share
    an offset, and a margin loss collapses them onto it.
    """

    def __init__(
        self, input_shape: Sequence[int], widths: Sequence[int], embedding_size: int, dropout: float
    ) -> None:
        super().__init__()
        self.embedding_size = embedding_size
        features = math.prod(input_shape)
        self.layers = nn.Sequential()
        for width in widths:
            norm = nn.LayerNorm(width, elementwise_affine=False)
            self.layers.extend([nn.Linear(features, width, bias=False), norm, nn.Tanh()])
            features = width
        self.dropout = nn.Dropout(dropout)
        self.embed = nn.Linear(features, embedding_size, bias=False)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        flat = inputs.flatten(1)
        return self.embed(self.dropout(self.layers(F.layer_norm(flat, flat.shape[1:]))))
