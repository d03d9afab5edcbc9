"""Data sets of (input, label): the base of the built-in ones, parts of any, and their labels."""

import logging
import reprlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, Subset
from torch.utils.weak import WeakIdKeyDictionary

from trainers.data.loader import Request, read_batch
from trainers.data.protocols import (
    HasLabels,
    HasTargets,
    Indices,
    Samples,
    length_of,
    may_read_early,
    name_of,
)
from trainers.domains.images.augment import Augment, RandomCrop, Transform
from trainers.domains.images.decode import BILINEAR, Preprocessing, Shape
from trainers.errors import DamagedSample, InputError
from trainers.offers import offers
from trainers.seeds import Keys, derive, globals_kept

log = logging.getLogger(__name__)

#: From a full-size image to one of the model's size, in one sample's random way.
Vary = Callable[[Image.Image], Image.Image]


_COMPARED_AT_THE_START = 128

#: By data set, the labels that a hold-out, pairs or a count of classes rest on.
_in_use = WeakIdKeyDictionary()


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


@dataclass
class Selection:
    """Some samples of a data set of (input, label), under new labels."""

    source: Samples
    indices: Indices
    labels: Indices

    @property
    def may_read_early(self) -> bool:
        return may_read_early(self.source)

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> Any:
        return self.source[int(self.indices[index])][0], int(self.labels[index])

    def name(self, index: int) -> str:
        """Its path or its key in the files, or else its number in the data set."""
        return name_of(self.source, int(self.indices[index]))

    def read_batch(self, indices: Indices, keys: Keys | None) -> tuple[Any, torch.Tensor]:
        chosen = self.indices[indices]
        inputs, own_labels, *_ = read_batch(self.source, Request(chosen, keys))
        confirm_labels(self.source, chosen, own_labels)
        return inputs, torch.from_numpy(self.labels[indices])


def own_labels(data: Samples) -> Indices:
    """Return each sample's label. Unless the data set lists them rightly, all samples are read."""
    if (labels := listed_labels(data)) is not None:
        return labels
    if len(data) > _COMPARED_AT_THE_START:
        log.info(
            f"Reading all {len(data):,} samples of {type(data).__name__} for their labels. An "
            "attribute `labels` that equals them would spare this."
        )
    with globals_kept():
        labels = np.array([_read_label(data, index) for index in range(len(data))], np.int64)
    return _remember(data, labels)


def listed_labels(data: Samples) -> Indices | None:
    """Return the labels that the data set lists, if they agree with samples from all over it."""
    if (known := _remembered(data)) is not None:
        return known
    count = min(len(data), _COMPARED_AT_THE_START)
    spread = np.linspace(0, len(data) - 1, count).round().astype(np.int64).tolist()
    with globals_kept():
        for labels in label_lists(data):
            if all(_has_label(data, index, labels[index]) for index in spread):
                return _remember(data, labels)
    return None


def label_lists(data: object) -> Iterator[Indices]:
    """Yield what may be the data set's labels: lists with an integer for each sample."""
    lists: list[Any] = []
    if offers(data, HasLabels):
        lists.append(data.labels)
    if offers(data, HasTargets):
        lists.append(data.targets)
    if isinstance(data, Subset):
        lists += [whole[np.asarray(data.indices, np.int64)] for whole in label_lists(data.dataset)]
    if isinstance(data, ConcatDataset):
        lists += map(np.concatenate, zip(*map(label_lists, data.datasets), strict=False))
    for each in lists:
        with suppress(ValueError):  # it is ragged
            labels = np.asarray(each)
            is_integers = labels.ndim == 1 and labels.dtype.kind in "iu"
            if is_integers and length_of(data) in (None, len(labels)):
                yield labels.astype(np.int64, copy=False)


def confirm_labels(data: Samples, indices: Indices, found: torch.Tensor) -> None:
    """Refuse samples whose labels differ from those that `own_labels` gave for them."""
    if (labels := _remembered(data)) is None:
        return
    if len(wrong := np.flatnonzero(labels[indices] != np.asarray(found))):
        index, name = indices[wrong[0]], type(data).__name__
        raise InputError(
            f"dataset: sample {index} of {name} has the label {int(found[wrong[0]])}, but its "
            f"`labels` or `targets`, or an earlier read, gave {labels[index]}. Correct or remove "
            "that attribute, and give a sample the same label each time."
        )


def label_of(sample: Any, data: object) -> int:
    """Return the label of one of the data set's samples, and refuse any but (input, label)."""
    name = type(data).__name__
    if not isinstance(sample, tuple | list) or len(sample) < 2:
        raise InputError(
            f"dataset: this task needs samples of (input, label), but {name} gave a "
            f"{type(sample).__name__}. Return such a pair, or write a task of your own."
        )
    label = sample[1]
    if isinstance(label, torch.Tensor | np.ndarray | np.generic) and label.ndim == 0:
        label = label.item()
    if not isinstance(label, int) or isinstance(label, bool):
        raise InputError(
            f"dataset: {name} gave the label {reprlib.repr(label)}. Labels must be integers from "
            "0 to num_classes − 1."
        )
    return label


def _read_label(data: Samples, index: int) -> int:
    def labels_only(samples: Sequence[Any]) -> tuple[None, list[int]]:
        return None, [label_of(sample, data) for sample in samples]

    return int(read_batch(data, Request(np.array([index]), None), labels_only)[1][0])


def _has_label(data: Samples, index: int, label: int) -> bool:
    try:
        return _read_label(data, index) == label
    except DamagedSample:  # it is skipped or refused when its turn comes
        return True


def _remember(data: object, labels: Indices) -> Indices:
    if hasattr(data, "__weakref__"):  # a plain list has none
        _in_use[data] = labels
    return labels


def _remembered(data: object) -> Indices | None:
    return _in_use.get(data) if hasattr(data, "__weakref__") else None
