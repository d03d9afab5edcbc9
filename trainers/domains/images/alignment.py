"""Cuts a face or another object out of its image, by five landmarks or by a box.

Coordinates are in pixels of the upright image.
"""

from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from trainers.domains.images.decode import Preprocessing, Unreadable

AlignedBy = Literal["landmarks", "box"]
# A point is the complex number x + iy, so that a similarity transform is a line, az + b.
Points = NDArray[np.complex128]

#: The side of insightface's crop.
SIDE = 112
# The eyes, the nose and the corners of the mouth, where that crop has them.
_LANDMARKS_X = (38.2946, 73.5318, 56.0252, 41.5493, 70.7299)
_LANDMARKS_Y = (51.6963, 51.5014, 71.7366, 92.3655, 92.2041)
_LANDMARKS = np.array(_LANDMARKS_X) + 1j * np.array(_LANDMARKS_Y)


@dataclass(frozen=True, kw_only=True)
class Alignment(Preprocessing):
    """Aligns one face to insightface's crop, and then resizes that like any image."""

    landmarks: Points
    side: int = SIDE

    def cut(self, image: Image.Image) -> Image.Image:
        """Warp the image by the least-squares similarity transform, bilinearly and on black."""
        scale, shift = np.polyfit(self.landmarks, _LANDMARKS * (self.side / SIDE), 1)
        sources = torch.view_as_real(torch.from_numpy((_pixels(self.side) - shift) / scale))
        grid = ((2 * sources + 1) / torch.tensor(image.size) - 1).float()
        pixels = torch.from_numpy(np.atleast_3d(np.array(image, np.float32))).permute(2, 0, 1)
        crop = torch.nn.functional.grid_sample(pixels[None], grid[None], align_corners=False)[0]
        return Image.fromarray(crop.round().byte().permute(1, 2, 0).squeeze().numpy())


@dataclass(frozen=True, kw_only=True)
class _ListedFace(Alignment):
    def cut(self, image: Image.Image) -> Image.Image:
        center = self.landmarks.mean()
        if not (0 <= center.real < image.width and 0 <= center.imag < image.height):
            raise Unreadable(f"its landmarks lie outside its {image.width}×{image.height} pixels")
        return super().cut(image)


@dataclass(frozen=True, kw_only=True)
class _Box(Preprocessing):
    """Keeps the part of an image that lies in a box, and then resizes that like any image."""

    edges: NDArray[np.floating]  # left, top, right and bottom

    def cut(self, image: Image.Image) -> Image.Image:
        left, top, right, bottom = map(round, self.edges.clip(0, image.size * 2).tolist())
        if left == right or top == bottom:
            raise Unreadable(f"its box lies outside its {image.width}×{image.height} pixels")
        return image.crop((left, top, right, bottom))


@dataclass(frozen=True)
class Regions:
    """Where the object is in each image of a list."""

    kind: AlignedBy
    #: A row for each image: x and y of each landmark, or a box's left, top, right and bottom.
    coordinates: NDArray[np.float32]

    def preprocessing_of(self, index: int, usual: Preprocessing) -> Preprocessing:
        row = self.coordinates[index].astype(np.float64)
        if self.kind == "box":
            return _Box(**vars(usual), edges=row)
        landmarks = row[::2] + 1j * row[1::2]
        return _ListedFace(**vars(usual), landmarks=landmarks, side=_side_for(usual))


def describe_alignment(kind: AlignedBy, usual: Preprocessing) -> dict[str, Any]:
    """Return how an image is cut before it is resized, as JSON values for an export."""
    if kind == "box":
        return {"by": "box"}
    side = _side_for(usual)
    points = (_LANDMARKS * (side / SIDE)).round(4).tolist()
    return {"by": "landmarks", "side": side, "landmarks": [[z.real, z.imag] for z in points]}


def _side_for(preprocessing: Preprocessing) -> int:
    """Return the side of an aligned crop. A model with larger inputs gets a sharper one."""
    return max(SIDE, *preprocessing.shape[1:])


@cache
def _pixels(side: int) -> Points:
    return np.arange(side) + 1j * np.arange(side)[:, None]
