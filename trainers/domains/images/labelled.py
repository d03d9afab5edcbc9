"""What the built-in image data sets share."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from PIL import Image

from trainers.data.protocols import Indices
from trainers.domains.images.augment import Augment, RandomCrop
from trainers.domains.images.decode import BILINEAR, Preprocessing, Shape
from trainers.domains.images.transform import Transform
from trainers.seeds import Keys, derive

#: From a full-size image to one of the model's size, in one sample's random way.
Vary = Callable[[Image.Image], Image.Image]


class LabelledImages:
    """uint8 images of one shape, with labels from 0 to `num_classes` − 1."""

    input_shape: Shape
    num_classes: int
    labels: Indices
    #: What the files call each class. None if that is its number.
    class_names: list[str] | None = None
    augment = Augment()
    transform: Transform | None = None
    #: Set by a task that takes a `ToMirror` in place of a batch's images.
    mirror_later = False
    may_read_early = True

    @cached_property
    def preprocessing(self) -> Preprocessing:
        return Preprocessing(self.input_shape)

    def read_images(self, indices: Indices) -> torch.Tensor:
        raise NotImplementedError

    def read_varied(self, indices: Indices, varies: Sequence[Vary]) -> torch.Tensor:
        arrays = self.read_images(indices).permute(0, 2, 3, 1).squeeze(3).numpy()
        images = [vary(Image.fromarray(x)) for vary, x in zip(varies, arrays, strict=True)]
        pixels = np.stack([np.atleast_3d(np.asarray(image)) for image in images])
        return torch.from_numpy(pixels.transpose(0, 3, 1, 2).copy())

    def read_batch(self, indices: Indices, keys: Keys | None) -> tuple[Any, torch.Tensor]:
        labels = torch.from_numpy(self.labels[indices])
        if keys is None:
            return self.read_images(indices), labels
        if self.transform or self.augment.crop < 1:
            draws = zip(RandomCrop.for_each(keys, self.augment.crop), derive(keys, 1), strict=True)
            images = self.read_varied(indices, [partial(self._vary, *each) for each in draws])
        else:
            images = self.read_images(indices)
        return self.augment(images, keys, self.mirror_later), labels

    def _vary(self, crop: RandomCrop, seed: int, image: Image.Image) -> Image.Image:
        size, given = self.input_shape[:0:-1], image.size
        if crop.smallest < 1:
            image = image.crop(crop.box(*given)).resize(size, BILINEAR)
        image = self.transform(image, seed) if self.transform else image
        is_sized = image.size == size and (crop.smallest < 1 or given != size)
        return image if is_sized else self.preprocessing.fit(image)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> Any:
        images, labels = self.read_batch(np.array([index]), None)
        return images[0], int(labels[0])
