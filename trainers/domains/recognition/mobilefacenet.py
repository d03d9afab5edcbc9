"""MobileFaceNet, as in Table 1 of Chen, Liu, Gao and Han (2018)."""

from collections.abc import Sequence

import torch
from torch import nn

from trainers.domains.images.layers import EmbeddingNorm, halved, run_blocks

# Expansion, output channels, repeats, and the first repeat's stride.
_STAGES = ((2, 64, 5, 2), (4, 128, 1, 2), (2, 128, 6, 1), (4, 128, 1, 2), (2, 128, 2, 1))
_STEM, _TOP = 64, 512


class MobileFaceNet(nn.Module):
    def __init__(
        self, input_shape: Sequence[int], embedding_size: int, dropout: float, checkpointing: bool
    ) -> None:
        super().__init__()
        self.embedding_size, self.recomputes_activations = embedding_size, checkpointing
        channels, height, width = input_shape
        self.blocks = nn.Sequential(
            _layer(channels, _STEM, kernel=3, stride=2), _layer(_STEM, _STEM, 3, depthwise=True)
        )
        channels = _STEM
        for expansion, outputs, repeats, stride in _STAGES:
            for repeat in range(repeats):
                self.blocks.append(
                    _Bottleneck(channels, outputs, expansion, 1 if repeat else stride)
                )
                channels = outputs
        self.blocks.append(_layer(channels, _TOP))
        # A learnt weight for each position, in place of average pooling.
        whole = halved(height, 4), halved(width, 4)
        self.pool = nn.Conv2d(_TOP, _TOP, whole, groups=_TOP, bias=False)
        self.embed = nn.Sequential(
            EmbeddingNorm(_TOP),
            nn.Dropout(dropout),
            nn.Linear(_TOP, embedding_size, bias=False),
            EmbeddingNorm(embedding_size),
        )

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        x = run_blocks(self.blocks, images, self.recomputes_activations)
        return self.embed(self.pool(x).flatten(1))


class _Bottleneck(nn.Sequential):
    def __init__(self, inputs: int, outputs: int, expansion: int, stride: int) -> None:
        wide = inputs * expansion
        super().__init__(
            _layer(inputs, wide),
            _layer(wide, wide, 3, stride, depthwise=True),
            _layer(wide, outputs, linear=True),
        )
        self._residual = stride == 1 and inputs == outputs

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        output = super().forward(input)
        return input + output if self._residual else output


def _layer(
    inputs: int,
    outputs: int,
    kernel: int = 1,
    stride: int = 1,
    depthwise: bool = False,
    linear: bool = False,
) -> nn.Sequential:
    groups = inputs if depthwise else 1
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    layer = nn.Sequential(convolution, nn.BatchNorm2d(outputs))
    return layer if linear else layer.append(nn.PReLU(outputs))
