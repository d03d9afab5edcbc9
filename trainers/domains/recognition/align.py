"""Aligns faces to insightface's 112 × 112 crop, by their five landmarks."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from trainers.domains.images.decode import Preprocessing

# A point is the complex number x + iy, so that a similarity transform is a line, az + b.
Points = NDArray[np.complex128]
_X, _Y = (
    (38.2946, 73.5318, 56.0252, 41.5493, 70.7299),
    (51.6963, 51.5014, 71.7366, 92.3655, 92.2041),
)
_LANDMARKS = np.array(_X) + 1j * np.array(_Y)
_PIXELS = np.arange(112) + 1j * np.arange(112)[:, None]


@dataclass(frozen=True, kw_only=True)
class Alignment(Preprocessing):
    """For one image. The crop then goes the way of any other input."""

    landmarks: Points

    def fit(self, image: Image.Image) -> Image.Image:
        scale, shift = np.polyfit(self.landmarks, _LANDMARKS, 1)
        sources = torch.view_as_real(torch.from_numpy((_PIXELS - shift) / scale))
        grid = ((2 * sources + 1) / torch.tensor(image.size) - 1).float()
        pixels = torch.from_numpy(np.atleast_3d(np.array(image, np.float32))).permute(2, 0, 1)
        crop = torch.nn.functional.grid_sample(pixels[None], grid[None], align_corners=False)[0]
        return super().fit(Image.fromarray(crop.round().byte().permute(1, 2, 0).squeeze().numpy()))
