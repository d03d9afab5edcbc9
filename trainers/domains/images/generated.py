"""Generated images, which need no files: `dataset=glyphs` and `dataset=synthetic`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from trainers.data.protocols import Indices, Share
from trainers.domains.images.augment import Augment, Transform
from trainers.domains.images.dataset import LabelledImages
from trainers.domains.images.decode import image_shape
from trainers.seeds import Purpose, derive, signed_uniform

_STROKES = 4

_DISTINCT_IMAGES = 1021


class Glyphs(LabelledImages):
    """Generated identities: each is a glyph of a few strokes, drawn anew by an unsteady hand.

    The images are rendered on demand, and are the same under every seed.
    """

    def __init__(
        self,
        num_classes: int,
        samples_per_class: int,
        image_size: int | Sequence[int],
        holdout: Share,
        augment: dict[str, Any],
        transform: Any = None,
    ) -> None:
        self.num_classes, self.input_shape = num_classes, image_shape(1, image_size)
        self.holdout = holdout
        self.augment, self.transform = Augment(**augment), Transform.of(transform)
        self.labels = np.arange(num_classes).repeat(samples_per_class)
        axes = ((2 * torch.arange(side) + 1) / side - 1 for side in self.input_shape[1:])
        self._y, self._x = torch.cartesian_prod(*axes).T.contiguous()

    def read_images(self, indices: Indices) -> torch.Tensor:
        pixels = len(self._x)
        ends = 0.75 * signed_uniform(derive(Purpose.SHAPE, self.labels[indices]), 4 * _STROKES)
        draws = signed_uniform(derive(Purpose.VARIATION, indices), 4 * _STROKES + 9 + pixels)
        tremor, pose, noise = draws.split([4 * _STROKES, 9, pixels], dim=1)
        turn, size, shift_x, shift_y, width, contrast, light, slope_x, slope_y = pose.T[..., None]

        x, y = (ends + 0.07 * tremor).chunk(2, dim=1)
        cos, sin = (1 + 0.1 * size) * (0.15 * turn).cos(), (1 + 0.1 * size) * (0.15 * turn).sin()
        x, y = cos * x - sin * y + 0.1 * shift_x, sin * x + cos * y + 0.1 * shift_y
        ink = ((0.17 + 0.04 * width - self._distance_to_strokes(x, y)) / 0.12).clamp(0, 1)

        paper = 0.3 + 0.2 * light + 0.15 * (slope_x * self._x + slope_y * self._y)
        image = paper + (0.4 + 0.12 * contrast) * ink + 0.05 * noise
        return (255 * image.clamp(0, 1)).byte().view(-1, *self.input_shape)

    def _distance_to_strokes(self, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        """Return each pixel's distance to the nearest stroke, given the strokes' two ends."""
        (x0, x1), (y0, y1) = x[..., None].chunk(2, dim=1), y[..., None].chunk(2, dim=1)
        dx, dy, px, py = x1 - x0, y1 - y0, self._x - x0, self._y - y0
        along = ((px * dx + py * dy) / (dx * dx + dy * dy + 1e-6)).clamp(0, 1)
        return ((px - along * dx).square() + (py - along * dy).square()).amin(dim=1).sqrt()


class Synthetic(LabelledImages):
    """Random images with random labels, for measuring speed and memory."""

    # There is nothing to generalise to, so no identities are set aside.
    holdout = 0.0

    def __init__(
        self,
        num_classes: int,
        num_samples: int,
        image_size: int | Sequence[int],
        channels: int,
        transform: Any = None,
    ) -> None:
        self.num_classes, self.input_shape = num_classes, image_shape(channels, image_size)
        self.transform = Transform.of(transform)
        keys = derive(Purpose.SHAPE, np.arange(num_samples))
        self.labels = (keys % np.uint64(num_classes)).astype(np.int64)
        # A pool made once, so that a speed test measures the trainer and not a generator.
        shape = (min(num_samples, _DISTINCT_IMAGES), *self.input_shape)
        generator = torch.Generator().manual_seed(0)
        self._pool = torch.randint(256, shape, dtype=torch.uint8, generator=generator)

    def read_images(self, indices: Indices) -> torch.Tensor:
        return self._pool[torch.from_numpy(indices % len(self._pool))]
