"""QuartzNet (Kriman et al., 2019), and the vocabularies that map transcripts to CTC's classes."""

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import sentencepiece
import torch
from torch import nn
from torch.nn import functional as F

from trainers.errors import InputError
from trainers.system.atomic_write import replace_file

_FILE = "tokenizer.model"


class QuartzNet(nn.Module):
    """Residual blocks of time-channel separable convolutions.

    Each width and kernel but the last makes a stage of blocks. The last makes the dilated layer.
    """

    stride = 2

    def __init__(
        self,
        widths: Sequence[int],
        kernels: Sequence[int],
        blocks: int,
        repeats: int,
        dropout: float,
        tokenizer: str | None,
        lower_case: bool | None,
        num_bands: int,
        characters: Sequence[str],
        lower_case_characters: Sequence[str],
        run_folder: Path | None,
    ) -> None:
        super().__init__()
        self.vocabulary = (
            Pieces(run_folder or tokenizer, lower_case)
            if tokenizer
            else Vocabulary(lower_case_characters if lower_case else characters, bool(lower_case))
        )
        self.activation = nn.Sequential(nn.ReLU(inplace=True), nn.Dropout(dropout))
        self.stem = _Separable(num_bands, widths[0], kernels[0], stride=self.stride)
        self.blocks, channels = nn.ModuleList(), widths[0]
        for width, kernel in zip(widths[:-1], kernels[:-1], strict=True):
            for _ in range(blocks):
                self.blocks.append(_Block(channels, width, kernel, repeats, self.activation))
                channels = width
        self.dilated = _Separable(channels, widths[-1], kernels[-1], dilation=2)
        self.wide = _pointwise(widths[-1], 2 * widths[-1])
        self.output = _Conv(2 * widths[-1], self.vocabulary.blank + 1, 1)

    def forward(self, features: torch.Tensor, frames: torch.Tensor) -> torch.Tensor:
        """Map (batch, frames, bands) to logits of (batch, frames / stride, classes)."""
        x = features[:, :, None].permute(0, 3, 1, 2)
        x = x if x.is_cpu else x.contiguous()
        times = torch.arange(features.shape[1], device=features.device)
        valid = (times < frames[:, None])[:, None, :, None]
        x, valid = self.activation(self.stem(x, valid)), valid[:, :, :: self.stride]
        for block in self.blocks:
            x = block(x, valid)
        x = self.activation(self.dilated(x, valid))
        return self.output(self.activation(self.wide(x))).squeeze(3).transpose(1, 2)


class QuartzNet15x5(QuartzNet):
    """The same network, as a class of its own because an option is known by its class."""


class _Block(nn.Module):
    def __init__(
        self, channels: int, width: int, kernel: int, repeats: int, activation: nn.Module
    ) -> None:
        super().__init__()
        inputs = [channels] + [width] * (repeats - 1)
        self.layers = nn.ModuleList(_Separable(size, width, kernel) for size in inputs)
        self.shortcut, self.activation = _pointwise(channels, width), activation

    def forward(self, x: torch.Tensor, valid: torch.Tensor) -> torch.Tensor:
        y = x
        for number, layer in enumerate(self.layers):
            y = layer(self.activation(y) if number else y, valid)
        return self.activation(y + self.shortcut(x))


class _Separable(nn.Module):
    def __init__(
        self, channels: int, width: int, kernel: int, stride: int = 1, dilation: int = 1
    ) -> None:
        super().__init__()
        padding = dilation * (kernel // 2)
        self.depthwise = _Conv(
            channels, channels, kernel, stride, padding, dilation, groups=channels, bias=False
        )
        self.pointwise = _pointwise(channels, width)

    def forward(self, x: torch.Tensor, valid: torch.Tensor) -> torch.Tensor:
        # Past its end a clip must see zeros, as it would with no longer clip beside it.
        return self.pointwise(self.depthwise(x * valid.to(x.dtype)))


class _Conv(nn.Conv1d):
    """A 1-D convolution of inputs with the shape (batch, channels, time, 1).

    Only four axes have a channels-last form, in which a CPU runs depthwise convolutions several
    times faster.
    """

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        # By way of one axis, which gives the gradient the strides that DDP expects.
        weight = self.weight.flatten().view(*self.weight.shape, 1)
        sizes: Any = (*self.stride, 1), (*self.padding, 0), (*self.dilation, 1), self.groups
        return F.conv2d(input, weight, self.bias, *sizes)


def _pointwise(channels: int, width: int) -> nn.Module:
    return nn.Sequential(_Conv(channels, width, 1, bias=False), nn.BatchNorm2d(width))


class Vocabulary:
    """Maps single characters to classes. The blank is the last class."""

    def __init__(self, tokens: Sequence[str], lower_case: bool = False) -> None:
        if not tokens:
            raise InputError("dataset.path: every transcript is empty. Fill in `text`.")
        self.tokens, self.blank, self._lower_case = list(tokens), len(tokens), lower_case
        self._numbers = {token: number for number, token in enumerate(tokens)}
        self.unknown: int | None = None

    def normalise(self, text: str) -> str:
        """Return the transcript as the model should write it."""
        return text.lower() if self._lower_case else text

    def encode(self, text: str) -> list[int]:
        """Return the classes of a text. Characters that training didn't have are left out."""
        return [self._numbers[c] for c in self.normalise(text) if c in self._numbers]

    def decode(self, numbers: list[int]) -> str:
        return "".join(self.tokens[number] for number in numbers)

    def transcript(self, path: Sequence[int]) -> str:
        """Decode the best class of each frame, dropping repeats and blanks."""
        changes = [now for before, now in zip([-1, *path], path, strict=False) if now != before]
        return " ".join(self.decode([now for now in changes if now != self.blank]).split())

    def fingerprint(self) -> str:
        digest = hashlib.sha256(ascii(self.tokens).encode()).hexdigest()
        return f"{len(self.tokens)} tokens, hash {digest[:16]}"

    def save(self, folder: Path) -> None:
        """Save nothing, since the characters are in the data's metadata, which the run keeps."""


class Pieces(Vocabulary):
    """The vocabulary of a SentencePiece file, or of the tokenizer.model in a folder."""

    def __init__(self, source: str | Path, lower_case: bool | None) -> None:
        path = Path(os.path.expanduser(source))
        path = path / _FILE if path.is_dir() else path
        self._pieces = sentencepiece.SentencePieceProcessor()
        try:
            self._content = path.read_bytes()
            self._pieces.LoadFromSerializedProto(self._content)
        except (OSError, RuntimeError) as error:
            cause = getattr(error, "strerror", "Not in SentencePiece's format")
            raise InputError(
                f"model.tokenizer: {path}: {cause}. Name a SentencePiece .model file, "
                "or set it to null for characters."
            ) from error
        if lower_case is False and self._pieces.normalize("A") == self._pieces.normalize("a"):
            raise InputError(f"model.lower_case=false, but {path} folds case. Set it to null.")
        super().__init__(self._pieces.id_to_piece([*range(len(self._pieces))]), bool(lower_case))
        self.unknown = self._pieces.unk_id()

    def normalise(self, text: str) -> str:
        return self._pieces.normalize(super().normalise(text)).replace("▁", " ").strip()

    def encode(self, text: str) -> list[int]:
        return self._pieces.encode(super().normalise(text))

    def decode(self, numbers: list[int]) -> str:
        return self._pieces.decode(numbers)

    def save(self, folder: Path) -> None:
        replace_file(folder / _FILE, self._content)
