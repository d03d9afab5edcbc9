"""Random images with random labels, for measuring speed and memory."""

from typing import Any

import numpy as np
import torch

from trainers.data.protocols import Indices
from trainers.domains.images.labelled import LabelledImages
from trainers.domains.images.transform import Transform
from trainers.seeds import Stream, derive

_DISTINCT_IMAGES = 1021


class Synthetic(LabelledImages):
    # There is nothing to generalise to, so no identities are set aside.
    holdout = 0.0

    def __init__(
        self,
        num_classes: int,
        num_samples: int,
        image_size: int,
        channels: int,
        transform: Any = None,
    ) -> None:
        self.num_classes, self.input_shape = num_classes, (channels, image_size, image_size)
        self.transform = Transform.of(transform)
        keys = derive(Stream.SHAPE, np.arange(num_samples))
        self.labels = (keys % np.uint64(num_classes)).astype(np.int64)
        # A pool made once, so that a speed test measures the trainer and not a generator.
        shape = (min(num_samples, _DISTINCT_IMAGES), *self.input_shape)
        generator = torch.Generator().manual_seed(0)
        self._pool = torch.randint(256, shape, dtype=torch.uint8, generator=generator)

    def read_images(self, indices: Indices) -> torch.Tensor:
        return self._pool[torch.from_numpy(indices % len(self._pool))]
