"""Images that are stored encoded, wherever that is."""

import hashlib
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import zip_longest

import numpy as np
import torch
from numpy.typing import NDArray

from trainers.data.file_sets import FileSet
from trainers.data.holdout import keys_of
from trainers.data.protocols import Indices
from trainers.domains.images.decode import Preprocessing, Unreadable, decode_image, fills_range
from trainers.domains.images.labelled import LabelledImages, Vary
from trainers.domains.images.levels import UnknownRange
from trainers.errors import DamagedSample, InputError
from trainers.seeds import Keys

_CACHE_BYTES = 128 * 2**20
_HASHED_IMAGES, _IMAGES_FOR_THE_RANGE = 1024, 64


class EncodedImages(LabelledImages):
    labelled = True
    remedy = "Replace or remove it."

    def __init__(self, labels: Indices, preprocessing: Preprocessing) -> None:
        shape = preprocessing.shape
        self.labels, self.input_shape, self.preprocessing = labels, shape, preprocessing
        self.num_classes = int(labels.max()) + 1
        cached = len(labels) if len(labels) * math.prod(shape) <= _CACHE_BYTES else 0
        self._cache, self._is_cached = np.empty((cached, *shape), np.uint8), np.zeros(cached, bool)

    def encoded(self, index: int) -> bytes:
        """Raises `Unreadable`."""
        raise NotImplementedError

    def place(self, index: int) -> str:
        """Where the user finds this image: its file, and its line or key."""
        raise NotImplementedError

    def name(self, index: int) -> str:
        """What `predict` calls this image: its path from the folder, or its key."""
        return str(index)

    def name_keys(self) -> Keys:
        """A hash of each image's name, from which the hold-out follows."""
        return keys_of(map(self.name, range(len(self))))

    def storage(self) -> NDArray[np.int64]:
        """A row for each image: a number for where it is stored, and about its size in bytes.

        The number is the same under any path or link to the image. It is −1 for a missing one.
        """
        raise NotImplementedError

    def label(self, index: int) -> str | None:
        """Its class as the files write it, or None if they give no classes."""
        number = self.labels[index]
        return (
            (self.class_names[number] if self.class_names else str(number))
            if self.labelled
            else None
        )

    def listing(self) -> Iterable[NDArray[np.integer]]:
        """What says which images these are, besides their labels."""
        raise NotImplementedError

    def file_sets(self) -> list[FileSet]:
        raise NotImplementedError

    def preprocessing_of(self, index: int) -> Preprocessing:
        return self.preprocessing

    def read_images(self, indices: Indices) -> torch.Tensor:
        if len(self._cache) == 0:
            return torch.from_numpy(self._decode(indices))
        new = indices[~self._is_cached[indices]]
        self._cache[new], self._is_cached[new] = self._decode(new), True
        return torch.from_numpy(self._cache[indices])

    def read_varied(self, indices: Indices, varies: Sequence[Vary]) -> torch.Tensor:
        return torch.from_numpy(self._decode(indices, varies))

    def fingerprint(self) -> str:
        """Covers every name and label, and the content of evenly spread images."""
        digest = hashlib.sha256(self.labels.data)
        for part in self.listing():
            digest.update(part.data)
        for data in self._some_encoded(_HASHED_IMAGES):
            digest.update(data)
        return digest.hexdigest()

    def spread(self, at_most: int) -> range:
        return range(0, len(self), math.ceil(len(self) / at_most))

    def problem(self, index: int, cause: object) -> str:
        return f"{self.place(index)}: can't be read ({cause}). {self.remedy}"

    def _decode(self, indices: Indices, varies: Sequence[Vary] = ()) -> NDArray[np.uint8]:
        images = np.empty((len(indices), *self.input_shape), np.uint8)
        for row, (index, vary) in enumerate(zip_longest(indices.tolist(), varies)):
            try:
                data, preprocessing = self.encoded(index), self.preprocessing_of(index)
                images[row] = decode_image(data, preprocessing, vary, lambda: self._fills_range)
            except Unreadable as error:
                raise DamagedSample(self.problem(index, error)) from error
            except UnknownRange as error:
                raise InputError(f"{self.place(index)}: {error}") from error
        return images

    @cached_property
    def _fills_range(self) -> bool:
        return any(map(fills_range, self._some_encoded(_IMAGES_FOR_THE_RANGE)))

    def _some_encoded(self, at_most: int) -> Iterator[bytes]:
        for index in self.spread(at_most):
            with suppress(Unreadable):  # the loader decides whether to go on without it
                yield self.encoded(index)
