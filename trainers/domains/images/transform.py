"""`dataset.transform`: the user's own augmentation of each training image."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image

from trainers.data.generators import seed_sample
from trainers.errors import InputError

_PROBES = 15
_TOLERANCE = 0.05


@dataclass
class Transform:
    """Its result goes back to bytes, so that training and evaluation are scaled by one rule."""

    function: Callable[[Image.Image], Any]
    _black: int | None = None  # of its float tensors, in which white is 1

    @classmethod
    def of(cls, function: Any) -> "Transform | None":
        if function is not None and not callable(function):
            raise InputError(
                f"dataset.transform: it gives a {type(function).__name__}, which can't be "
                "called on an image. If its _target_ is a function of one, add _partial_: true."
            )
        return None if function is None else cls(function)

    def __call__(self, image: Image.Image, seed: int) -> Image.Image:
        result = self._apply(image, seed)
        if isinstance(result, Image.Image):
            return result
        if result.is_floating_point():
            if self._black is None:
                self._black = self._find_black(image)
            levels = (result.float() - self._black) * (255 / (1 - self._black))
            result = levels.round().clamp(0, 255).byte()
        return Image.fromarray(result.permute(1, 2, 0).squeeze(2).numpy())

    def _apply(self, image: Image.Image, seed: int) -> Image.Image | torch.Tensor:
        seed_sample(seed)
        result, channels = self.function(image), len(image.mode)
        if isinstance(result, Image.Image):
            fits, given = result.mode == image.mode, f"an image of mode {result.mode}"
        elif isinstance(result, torch.Tensor):
            is_pixels = result.dtype == torch.uint8 or result.is_floating_point()
            fits = is_pixels and result.shape[:-2] == (channels,)
            given = f"a {result.dtype} tensor of shape {tuple(result.shape)}"
        else:
            fits, given = False, f"a {type(result).__name__}"
        if not fits:
            raise InputError(
                f"dataset.transform: it gave {given}. It must give a PIL image of mode "
                f"{image.mode}, or a uint8 or float tensor of shape ({channels}, height, width)."
            )
        return result

    def _find_black(self, like: Image.Image) -> int:
        """Plain black and white images show its scale, however it is written."""

        def level(color: str, seed: int) -> torch.Tensor:
            result = self._apply(Image.new(like.mode, like.size, color), seed)
            return torch.as_tensor(result).float().flatten(1).median(dim=1).values

        # By seed, color and channel. Some draws invert, dim or erase the image.
        ends = torch.stack([level(c, n) for n in range(_PROBES) for c in ("black", "white")])
        ends = ends.view(_PROBES, 2, -1)
        low, high = ends.amin(dim=1).quantile(0.25, dim=0), ends.amax(dim=(0, 1))
        for black in (0, -1):
            if (low - black).abs().max() < _TOLERANCE and 0.75 < high.min() <= high.max() < 1.05:
                return black
        raise InputError(
            f"dataset.transform: it scales images to about [{low.min():.3g}, {high.max():.3g}], "
            "but evaluation, predict and exports scale them to [-1, 1]. Remove its Normalize or "
            "other scaling. timm's models normalize their input themselves, and a model of your "
            "own can do so in its forward."
        )
