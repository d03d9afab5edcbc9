"""Changes training images at random: `dataset.augment`, and the user's `dataset.transform`."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image
from torch.nn import functional as F

from trainers.data.generators import seed_sample
from trainers.errors import InputError
from trainers.seeds import Keys, derive, signed_uniform

_CROP_ATTEMPTS = 10
_MAX_ASPECT = 4 / 3
# How many plain images show the scale of a transform, and how near to 0 or −1 its black must be.
_PROBES, _TOLERANCE = 15, 0.05


@dataclass(frozen=True)
class Augment:
    """Augments a batch at a time, from one random key for each sample.

    Each amount is the largest change, which is drawn uniformly in both directions.
    """

    flip: bool = False
    rotate: float = 0
    shift: float = 0
    zoom: float = 0
    shear: float = 0
    brightness: float = 0
    #: The smallest share of an image's area that a random crop keeps.
    crop: float = 1

    def __call__(self, images: torch.Tensor, keys: Keys) -> torch.Tensor:
        """Return the augmented uint8 batch of shape (N, C, H, W). It is mirrored in place."""
        warps = self.rotate or self.shift or self.zoom or self.shear
        if not (warps or self.flip or self.brightness):
            return images
        draws = signed_uniform(keys, 8)
        if self.flip:
            # One image at a time stays in the CPU's cache, and is five times as fast as a mask.
            for row in (draws[:, 0] < 0).nonzero().flatten().tolist():
                images[row] = images[row].flip(-1)
        if warps:
            images = self._warp(images.float(), draws[:, 2:])
        if self.brightness:
            images = images * (1 + self.brightness * draws[:, 1, None, None, None])
        return images.round().clamp(0, 255).byte() if images.is_floating_point() else images

    def _warp(self, images: torch.Tensor, draws: torch.Tensor) -> torch.Tensor:
        angle = math.radians(self.rotate) * draws[:, 0]
        skewed = angle + math.radians(self.shear) * draws[:, 1]
        zoom_x, zoom_y = (1 + self.zoom * draws[:, 2:4]).T
        shift_x, shift_y = (2 * self.shift * draws[:, 4:6]).T  # the grid spans 2 units
        aspect = images.shape[3] / images.shape[2]  # and it does so along both sides
        rows = (
            (angle.cos() / zoom_x, -skewed.sin() / zoom_x / aspect, shift_x),
            (angle.sin() / zoom_y * aspect, skewed.cos() / zoom_y, shift_y),
        )
        matrices = torch.stack([torch.stack(row, dim=1) for row in rows], dim=1)
        grid = F.affine_grid(matrices, list(images.shape), align_corners=False)
        return F.grid_sample(images, grid, padding_mode="border", align_corners=False)


@dataclass(frozen=True)
class RandomCrop:
    """Inception's crop: any share of the area from `smallest` up, at an aspect of 3/4 to 4/3."""

    smallest: float
    draws: list[float]  # from 0 to 1

    @classmethod
    def for_each(cls, keys: Keys, smallest: float) -> list["RandomCrop"]:
        """Return a crop for each sample's key."""
        # The keys are derived again, so as not to share draws with `Augment`.
        draws = (signed_uniform(derive(keys, 0), 2 + 2 * _CROP_ATTEMPTS) + 1) / 2
        return [cls(smallest, row) for row in draws.tolist()]

    def box(self, width: int, height: int, usual: float = 1) -> tuple[int, int, int, int]:
        """Return the left, top, right and bottom of the crop in an image of this size.

        The crop's aspect is relative to `usual`, the width over the height of the model's input.
        """
        x, y, *attempts = self.draws
        for share, shape in zip(attempts[::2], attempts[1::2], strict=True):
            area = width * height * (self.smallest + (1 - self.smallest) * share)
            aspect = usual * _MAX_ASPECT ** (2 * shape - 1)
            w, h = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
            if 0 < w <= width and 0 < h <= height:
                break
        else:
            w = min(width, max(1, round(height * _MAX_ASPECT * usual)))
            h = min(height, max(1, round(width * _MAX_ASPECT / usual)))
        left, top = int(x * (width - w + 1)), int(y * (height - h + 1))
        return left, top, left + w, top + h


@dataclass
class Transform:
    """Applies the user's `dataset.transform` to a training image.

    The result is turned back into bytes, so that training and evaluation are scaled by one rule.
    """

    function: Callable[[Image.Image], Any]
    #: The value of black in the function's float tensors, in which white is 1.
    _black: int | None = None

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
        """Return the value of black, 0 or −1, by transforming plain black and white images."""

        def level(color: str, seed: int) -> torch.Tensor:
            result = self._apply(Image.new(like.mode, like.size, color), seed)
            return torch.as_tensor(result).float().flatten(1).median(dim=1).values

        # Several seeds are tried, since some draws invert, dim or erase the image.
        levels = [level(color, seed) for seed in range(_PROBES) for color in ("black", "white")]
        ends = torch.stack(levels).view(_PROBES, 2, -1)  # by seed, color and channel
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
