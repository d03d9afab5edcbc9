"""The base of the image data sets that read files."""

import hashlib
import logging
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainers.data.file_sets import FileSet
from trainers.data.overlap import overlap_error
from trainers.data.protocols import Indices, Share
from trainers.data.splits import TRAINING, Splits, file_sets_of
from trainers.domains.images.augment import Augment
from trainers.domains.images.decode import Preprocessing, Unreadable
from trainers.domains.images.encoded import EncodedImages
from trainers.domains.images.levels import Range
from trainers.domains.images.transform import Transform

log = logging.getLogger(__name__)

_COMPARED_IMAGES = 5000


class ImageSplits(Splits[EncodedImages]):
    def __init__(
        self,
        path: str,
        val_path: str | None = None,
        test_path: str | None = None,
        num_classes: int | None = None,
        image_size: int = 112,
        channels: int = 3,
        center_crop: float | None = None,
        pixel_range: Range | None = None,
        holdout: Share = 0,
        max_damaged: int = 0,
        augment: dict[str, Any] | None = None,
        transform: Any = None,
        exact_labels: bool = False,
    ) -> None:
        super().__init__((path, val_path, test_path), max_damaged)
        self._stated_classes, self.exact_labels = num_classes, exact_labels
        shape = (channels, image_size, image_size)
        self.preprocessing = Preprocessing(shape, center_crop, pixel_range)
        self._transform = Transform.of(transform)
        self.holdout, self.augment = holdout, Augment(**augment or {})

    def files_of(self, split: str) -> list[FileSet]:
        return file_sets_of(self.split(split))

    def refuse_overlap(self, key: str, split: str) -> None:
        scored = self.split(split)
        assert scored is not None
        (places, sizes), (trained_places, trained_sizes) = scored.storage().T, self._storage.T
        if len(same := np.flatnonzero(np.isin(places, trained_places) & (places != -1))):
            raise overlap_error(
                key,
                f"{len(same):,} of its {len(scored):,} images are training images, such as "
                f"{scored.place(int(same[0]))}.",
            )
        # Only images of equal size are read, and of a large set only some of those.
        alike = np.flatnonzero(np.isin(trained_sizes, sizes))
        alike = alike[:: max(1, -(-len(alike) // _COMPARED_IMAGES))]
        trained = set(_digests(self.train, alike).values())
        candidates = np.flatnonzero(np.isin(sizes, trained_sizes[alike]))[:_COMPARED_IMAGES]
        if copies := [i for i, x in _digests(scored, candidates).items() if x in trained]:
            log.warning(
                "%s: at least %d of its %d images are copies of training images, such as %s.",
                *(key, len(copies), len(scored), scored.place(copies[0])),
            )

    def stated_classes(self, key: str) -> int | None:
        """Validation identities are other people, so only training is held to the count."""
        return self._stated_classes if key == TRAINING else None

    @cached_property
    def metadata(self) -> dict[str, Any]:
        return {
            "input_shape": self.preprocessing.shape,
            "num_classes": self.train.num_classes,
            "class_names": self.train.class_names,
        }

    @cached_property
    def train(self) -> EncodedImages:
        images = super().train
        images.augment, images.transform = self.augment, self._transform
        return images

    @cached_property
    def _storage(self) -> NDArray[np.int64]:
        return self.train.storage()


def _digests(images: EncodedImages, indices: Indices) -> dict[int, bytes]:
    digests = {}
    for index in indices.tolist():
        with suppress(Unreadable):  # it is reported when it is used
            digests[index] = hashlib.sha256(images.encoded(index)).digest()
    return digests
