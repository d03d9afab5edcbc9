"""A small convolutional network that maps images to embeddings."""

from collections.abc import Sequence

import torch
from torch import nn
from torch.nn import functional as F

from trainers.domains.images.layers import EmbeddingNorm


class ConvNet(nn.Module):
    """Each width adds a 3×3 convolution with batch norm, and halves the image."""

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
        # Also on a CPU, where it nearly halves the time of a step.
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
