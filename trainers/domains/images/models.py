"""Small networks that map images to embeddings, and the layers that larger ones share."""

import math
from collections.abc import Sequence

import torch
from torch import nn
from torch.nn import functional as F


class ConvNet(nn.Module):
    """A small network in which each width adds a 3×3 convolution, and halves the image."""

    def __init__(
        self, input_shape: Sequence[int], widths: Sequence[int], embedding_size: int, dropout: float
    ) -> None:
        super().__init__()
        self.embedding_size = embedding_size
        channels, height, width = input_shape
        self.stages = nn.Sequential()
        for stage_width in widths:
            self.stages.append(_Stage(channels, stage_width))
            channels, height, width = stage_width, (height + 1) // 2, (width + 1) // 2
        self.dropout = nn.Dropout(dropout)
        self.embed = nn.Linear(channels * height * width, embedding_size)
        # With a bias, a margin loss can be lowered by moving all embeddings to one side.
        self.norm = EmbeddingNorm(embedding_size, affine=False)
        # This layout nearly halves the time of a step, also on a CPU.
        self.to(memory_format=torch.channels_last)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.norm(self.embed(self.dropout(self.stages(images).flatten(1))))


class _Stage(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, kernel_size=3, padding=1, bias=False)
        self.norm = nn.BatchNorm2d(outputs)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        # Pooling first leaves a quarter of the work to the activation.
        return F.relu(F.max_pool2d(self.norm(self.conv(x)), 2, ceil_mode=True))


class MLP(nn.Module):
    """A multi-layer perceptron for inputs of any shape.

    It has no batch statistics, so results don't depend on how a batch is divided.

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


class EmbeddingNorm(nn.BatchNorm1d):
    """A batch norm that uses its running statistics for a batch of one, which has no variance."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if not self.training or input.shape[0] > 1:
            return super().forward(input)
        statistics = self.running_mean, self.running_var
        return F.batch_norm(input, *statistics, self.weight, self.bias, eps=self.eps)


def halved(side: int, times: int) -> int:
    """Return an image's side after that many padded convolutions of stride 2."""
    return math.ceil(side / 2**times)
