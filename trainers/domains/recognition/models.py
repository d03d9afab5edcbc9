"""The usual networks for faces: the improved ResNets, and MobileFaceNet."""

from collections.abc import Sequence

import torch
from torch import nn

from trainers.activation_checkpointing import checkpoint_activations, checkpoint_repeated_blocks
from trainers.domains.images.models import EmbeddingNorm, halved

_WIDTHS = (64, 128, 256, 512)  # of a ResNet's stages

# MobileFaceNet's stages: expansion, output channels, repeats, and the first repeat's stride.
_STAGES = ((2, 64, 5, 2), (4, 128, 1, 2), (2, 128, 6, 1), (4, 128, 1, 2), (2, 128, 2, 1))
_STEM, _TOP = 64, 512  # the channels before and after those


class IResNet(nn.Module):
    """The improved ResNet of the ArcFace paper (Deng et al., 2019).

    Its layers have the names that arcface_torch gives them, so that those weights load.
    """

    depths: tuple[int, int, int, int]

    def __init__(
        self, input_shape: Sequence[int], embedding_size: int, dropout: float, checkpointing: bool
    ) -> None:
        super().__init__()
        self.embedding_size = embedding_size
        channels, height, width = input_shape
        self.conv1 = _convolution(channels, _WIDTHS[0], kernel=3, stride=1)
        self.bn1, self.prelu = nn.BatchNorm2d(_WIDTHS[0]), nn.PReLU(_WIDTHS[0])
        self.layer1, self.layer2, self.layer3, self.layer4 = map(
            _stage, (_WIDTHS[0], *_WIDTHS), _WIDTHS, self.depths
        )
        self.bn2, self.dropout = nn.BatchNorm2d(_WIDTHS[-1]), nn.Dropout(dropout)
        self.fc = _Float32Linear(_WIDTHS[-1] * halved(height, 4) * halved(width, 4), embedding_size)
        self.features = EmbeddingNorm(embedding_size)
        self.features.weight.requires_grad_(False)
        if checkpointing:
            checkpoint_repeated_blocks(self)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        x = self.prelu(self.bn1(self.conv1(images)))
        for stage in (self.layer1, self.layer2, self.layer3, self.layer4):
            x = stage(x)
        return self.features(self.fc(self.dropout(self.bn2(x).flatten(1))))


class IResNet18(IResNet):
    depths = (2, 2, 2, 2)


class IResNet34(IResNet):
    depths = (3, 4, 6, 3)


class IResNet50(IResNet):
    depths = (3, 4, 14, 3)


class IResNet100(IResNet):
    depths = (3, 13, 30, 3)


class _Unit(nn.Module):
    """Norm, convolution, norm, PReLU, convolution, norm; the second convolution has the stride."""

    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.bn1, self.conv1 = nn.BatchNorm2d(inputs), _convolution(inputs, outputs, 3, 1)
        self.bn2, self.prelu = nn.BatchNorm2d(outputs), nn.PReLU(outputs)
        self.conv2, self.bn3 = _convolution(outputs, outputs, 3, stride), nn.BatchNorm2d(outputs)
        self.downsample = nn.Sequential()
        if stride > 1:
            self.downsample.extend([_convolution(inputs, outputs, 1, 2), nn.BatchNorm2d(outputs)])

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        inner = self.prelu(self.bn2(self.conv1(self.bn1(x))))
        return self.bn3(self.conv2(inner)) + self.downsample(x)


class _Float32Linear(nn.Linear):
    """A linear layer that stays in fp32, as in arcface_torch, since it sums 25,088 terms."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        with torch.autocast("cuda" if input.is_cuda else "cpu", enabled=False):
            return nn.functional.linear(input.float(), self.weight.float(), self.bias.float())


def _stage(inputs: int, outputs: int, depth: int) -> nn.Sequential:
    first = _Unit(inputs, outputs, stride=2)
    return nn.Sequential(first, *(_Unit(outputs, outputs, stride=1) for _ in range(depth - 1)))


def _convolution(inputs: int, outputs: int, kernel: int, stride: int) -> nn.Conv2d:
    layer = nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2, bias=False)
    # Under batch norm this sets the effective rate, which the published recipes rely on.
    nn.init.normal_(layer.weight, std=0.1)
    return layer


class MobileFaceNet(nn.Module):
    """The network in Table 1 of Chen, Liu, Gao and Han (2018)."""

    def __init__(
        self, input_shape: Sequence[int], embedding_size: int, dropout: float, checkpointing: bool
    ) -> None:
        super().__init__()
        self.embedding_size = embedding_size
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
        if checkpointing:
            checkpoint_activations(self.blocks)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.embed(self.pool(self.blocks(images)).flatten(1))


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
