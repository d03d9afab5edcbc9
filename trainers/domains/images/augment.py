"""Image augmentation, a batch at a time, from one key per sample."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch.nn import functional as F

from trainers.seeds import Keys, derive, signed_uniform

_CROP_ATTEMPTS = 10
_WIDEST = 4 / 3


class ToMirror(NamedTuple):
    """A batch of images, with those marked that the device is still to mirror."""

    images: torch.Tensor
    chosen: torch.Tensor

    def mirrored(self) -> torch.Tensor:
        # Unlike a mask, this reads nothing back from a GPU. Unlike `where`, it is quick on a CPU.
        rows = torch.arange(count := len(self.chosen), device=self.chosen.device)
        both = torch.cat([self.images, self.images.flip(-1)])
        return both.index_select(0, rows + count * self.chosen)


@dataclass(frozen=True)
class Augment:
    """Each amount is the largest change, drawn uniformly in both directions."""

    flip: bool = False
    rotate: float = 0
    shift: float = 0
    zoom: float = 0
    shear: float = 0
    brightness: float = 0
    #: The least of an image's area that a random crop keeps.
    crop: float = 1

    def __call__(
        self, images: torch.Tensor, keys: Keys, mirror_later: bool = False
    ) -> torch.Tensor | ToMirror:
        """Change a uint8 batch of shape (N, C, H, W)."""
        warps = self.rotate or self.shift or self.zoom or self.shear
        if not (warps or self.flip or self.brightness):
            return images
        draws = signed_uniform(keys, 8)
        chosen = draws[:, 0] < 0
        # Mirroring after a warp would give other pixels.
        mirror_later = mirror_later and self.flip and not warps
        if self.flip and not mirror_later:
            images = ToMirror(images, chosen).mirrored()
        if warps:
            images = self._warp(images.float(), draws[:, 2:])
        if self.brightness:
            images = images * (1 + self.brightness * draws[:, 1, None, None, None])
        images = images.round().clamp(0, 255).byte() if images.is_floating_point() else images
        return ToMirror(images, chosen) if mirror_later else images

    def _warp(self, images: torch.Tensor, draws: torch.Tensor) -> torch.Tensor:
        angle = math.radians(self.rotate) * draws[:, 0]
        skewed = angle + math.radians(self.shear) * draws[:, 1]
        zoom_x, zoom_y = (1 + self.zoom * draws[:, 2:4]).T
        shift_x, shift_y = (2 * self.shift * draws[:, 4:6]).T  # the grid spans 2 units
        rows = (
            (angle.cos() / zoom_x, -skewed.sin() / zoom_x, shift_x),
            (angle.sin() / zoom_y, skewed.cos() / zoom_y, shift_y),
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
        # Derived again, so as not to share draws with `Augment`.
        draws = (signed_uniform(derive(keys, 0), 2 + 2 * _CROP_ATTEMPTS) + 1) / 2
        return [cls(smallest, row) for row in draws.tolist()]

    def box(self, width: int, height: int) -> tuple[int, int, int, int]:
        x, y, *attempts = self.draws
        for share, shape in zip(attempts[::2], attempts[1::2], strict=True):
            area = width * height * (self.smallest + (1 - self.smallest) * share)
            aspect = _WIDEST ** (2 * shape - 1)
            w, h = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
            if 0 < w <= width and 0 < h <= height:
                break
        else:
            w, h = min(width, round(height * _WIDEST)), min(height, round(width * _WIDEST))
        left, top = int(x * (width - w + 1)), int(y * (height - h + 1))
        return left, top, left + w, top + h
