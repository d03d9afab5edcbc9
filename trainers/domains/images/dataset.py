"""Data sets of (input, label): the base of the built-in ones, selections, labels and pictures.

In a user's own data set, a sample's own label always wins. An attribute `labels` or `targets` only
spares us from reading every sample. It may be out of date, as under torchvision's
`target_transform`, so it is compared with the samples that are read.
"""

import logging
import math
import reprlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import ArrayLike
from PIL import Image
from torch.utils.data import ConcatDataset, IterableDataset, Subset, default_collate
from torch.utils.weak import WeakIdKeyDictionary

from trainers.data.loader import Request, read_batch
from trainers.data.protocols import (
    HasNumClasses,
    HasSampleWeights,
    Indices,
    ReadsBatches,
    Samples,
    is_built_in,
    length_of,
    may_read_early,
    must_be,
    name_of,
)
from trainers.domains.images.augment import Augment, RandomCrop, Transform
from trainers.domains.images.decode import BILINEAR, Fit, Preprocessing, Shape
from trainers.errors import DamagedSample, InputError
from trainers.protocols import offers
from trainers.seeds import Keys, derive, globals_kept

log = logging.getLogger(__name__)

_COMPARED_AT_THE_START = 128
_GRID_COLUMNS, _GRID_ROWS = 8, 4

#: For each of a user's data sets, the labels that a hold-out, pairs or a count of classes rest on.
_labels_in_use = WeakIdKeyDictionary()


# What a user's data set may offer to the image tasks, besides `trainers.data.protocols`.


class HasLabels(Protocol):
    """A data set that tells each sample's class without reading the sample."""

    labels: ArrayLike


class HasTargets(Protocol):
    """A data set that has its `labels` under torchvision's name."""

    targets: ArrayLike


def _is_list(value: object, _owner: object) -> bool:
    return isinstance(value, Sequence | np.ndarray) and not isinstance(value, str)


@must_be("a list with a name for each class", _is_list)
class HasClassNames(Protocol):
    """A data set that names its classes, for predictions and for matching those of two splits."""

    class_names: Sequence[str]


@must_be(
    "the Preprocessing of a built-in image data set",
    lambda value, _owner: isinstance(value, Preprocessing),
)
class HasPreprocessing(Protocol):
    """A data set that says how an image file becomes an input, which `predict` needs."""

    preprocessing: Preprocessing


class LabelledImages:
    """The base of the built-in data sets: uint8 images of one shape, with labels from 0."""

    input_shape: Shape
    num_classes: int
    labels: Indices
    #: What the files call each class, or None if they call it by its number.
    class_names: list[str] | None = None
    augment = Augment()
    transform: Transform | None = None
    may_read_early = True

    @cached_property
    def preprocessing(self) -> Preprocessing:
        return Preprocessing(self.input_shape)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> Any:
        images, labels = self.read_batch(np.array([index]), None)
        return images[0], int(labels[0])

    def read_batch(self, indices: Indices, keys: Keys | None) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the images and their labels. With `keys`, the images are augmented."""
        labels = torch.from_numpy(self.labels[indices])
        if keys is None:
            return self.read_images(indices), labels
        if self.transform or self.augment.crop < 1:
            crops, seeds = RandomCrop.for_each(keys, self.augment.crop), derive(keys, 1)
            fits = [
                partial(self._fit_at_random, crop, seed)
                for crop, seed in zip(crops, seeds, strict=True)
            ]
            images = self.read_fitted(indices, fits)
        else:
            images = self.read_images(indices)
        return self.augment(images, keys), labels

    def read_images(self, indices: Indices) -> torch.Tensor:
        """Return the images as a new tensor of shape (N, C, H, W), without augmentation."""
        raise NotImplementedError

    def read_fitted(self, indices: Indices, fits: Sequence[Fit]) -> torch.Tensor:
        """Return the images, each brought to the model's size by its own function."""
        arrays = self.read_images(indices).permute(0, 2, 3, 1).squeeze(3).numpy()
        images = [fit(Image.fromarray(array)) for fit, array in zip(fits, arrays, strict=True)]
        pixels = np.stack([np.atleast_3d(np.asarray(image)) for image in images])
        return torch.from_numpy(pixels.transpose(0, 3, 1, 2).copy())

    def _fit_at_random(self, crop: RandomCrop, seed: int, image: Image.Image) -> Image.Image:
        """Crop and transform a training image, and resize it unless one of those has."""
        _, height, width = self.input_shape
        size, original_size, is_cropped = (width, height), image.size, crop.smallest < 1
        if is_cropped:
            image = image.crop(crop.box(*original_size, width / height)).resize(size, BILINEAR)
        if self.transform:
            image = self.transform(image, seed)
        was_resized = image.size == size and (is_cropped or original_size != size)
        return image if was_resized else self.preprocessing.fit(image)


class Selection:
    """Some samples of a data set of (input, label), under new labels.

    Args:
        source: The data set. If it is a selection too, batches are read straight from its data.
        indices: The positions of the samples in `source`.
        labels: The label of each selected sample.
        collate: Joins samples into a batch, unless the data set reads whole batches. A selection
            of a selection keeps that of the first.
    """

    def __init__(
        self,
        source: Samples,
        indices: Indices,
        labels: Indices,
        collate: Callable[[list[Any]], Any] = default_collate,
    ) -> None:
        self.indices, self.labels = indices, labels
        #: The whole data set, and the positions of the samples in it.
        self.data: Samples = source
        self.rows: Indices = indices
        self._collate = collate
        if isinstance(source, Selection):
            self.data, self.rows, self._collate = source.data, source.rows[indices], source._collate

    @property
    def may_read_early(self) -> bool:
        return may_read_early(self.data)

    @property
    def sample_weights(self) -> ArrayLike | None:
        data = self.data
        return (
            np.asarray(data.sample_weights)[self.rows] if offers(data, HasSampleWeights) else None
        )

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Any:
        return self.data[int(self.rows[index])][0], int(self.labels[index])

    def name(self, index: int) -> str:
        """Return the sample's path or key in the files, or else its number in the data set."""
        return name_of(self.data, int(self.rows[index]))

    def read_batch(self, indices: Indices, keys: Keys | None) -> Any:
        data, rows, labels = self.data, self.rows[indices], self.labels[indices]
        if offers(data, ReadsBatches):
            inputs, found, *_ = read_batch(self.data, Request(rows, keys))
            _confirm_labels(data, rows, found)
            return inputs, torch.from_numpy(labels)

        def collate(samples: list[Any]) -> Any:
            _confirm_labels(data, rows, [label_of(sample, data) for sample in samples])
            relabelled = zip(samples, labels.tolist(), strict=True)
            return self._collate([(sample[0], label, *sample[2:]) for sample, label in relabelled])

        return read_batch(data, Request(rows, keys), collate)


# Batches as pictures, for dashboards and reports.


def are_images(inputs: object) -> bool:
    """Return whether the inputs are a batch of shape (N, 1 or 3, H, W)."""
    return isinstance(inputs, torch.Tensor) and inputs.ndim == 4 and inputs.shape[1] in (1, 3)


def as_pictures(images: torch.Tensor) -> list[Image.Image]:
    """Return a batch of images in RGB. Floats are stretched to the whole range of brightness."""
    if images.dtype != torch.uint8:
        images = images.float() - images.min()
        images = (255 * images / images.max().clamp(min=1e-12)).byte()
    arrays = images.cpu().expand(-1, 3, -1, -1).permute(0, 2, 3, 1).numpy()
    return [Image.fromarray(array) for array in arrays]


def image_grid(images: torch.Tensor) -> Image.Image:
    """Return one picture of the first images of a batch."""
    pictures = as_pictures(images[: _GRID_COLUMNS * _GRID_ROWS])
    height, width = (side + 2 for side in images.shape[2:])
    rows = math.ceil(len(pictures) / _GRID_COLUMNS)
    grid = Image.new("RGB", (_GRID_COLUMNS * width, rows * height), "white")
    for number, picture in enumerate(pictures):
        row, column = divmod(number, _GRID_COLUMNS)
        grid.paste(picture, (column * width + 1, row * height + 1))
    return grid


# The classes and labels of any data set.


def class_names_of(dataset: object) -> Sequence[str] | None:
    if not offers(dataset, HasClassNames):
        return None
    names = dataset.class_names
    return names.tolist() if isinstance(names, np.ndarray) else names


def num_classes_of(dataset: Any) -> int:
    """Return the number of classes that the data set states, or else its highest label plus one."""
    if not offers(dataset, HasNumClasses):
        return int(labels_of(dataset).max()) + 1
    stated = int(dataset.num_classes)
    if not is_built_in(dataset) and not isinstance(dataset, IterableDataset):
        labels = _listed_labels(dataset)
        if labels is not None:
            _check_range(labels, stated)
    return stated


def labels_of(dataset: Any) -> Indices:
    """Return the class of each sample."""
    if is_built_in(dataset):
        labels = np.asarray(dataset.labels)
    elif isinstance(dataset, IterableDataset):
        labels = next(_label_lists(dataset), np.zeros(0, np.int64))
        if labels.size == 0:
            raise InputError(
                f"dataset: {type(dataset).__name__} is a stream, whose labels can't be read "
                "beforehand. To train on it, give it an attribute `num_classes`."
            )
    else:
        listed = _listed_labels(dataset)
        labels = _read_all_labels(dataset) if listed is None else listed
    _check_range(labels, int(dataset.num_classes) if offers(dataset, HasNumClasses) else math.inf)
    return labels.astype(np.int64, copy=False)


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


def _check_range(labels: Indices, num_classes: float) -> None:
    wrong = (labels < 0) | (labels >= num_classes)
    if wrong.any():
        raise InputError(
            f"dataset: sample {wrong.argmax()} has the label {labels[wrong.argmax()]}. "
            "Labels must be integers from 0 to num_classes − 1."
        )


def _listed_labels(data: Any) -> Indices | None:
    """Return the labels that the data set lists, if they agree with samples from all over it."""
    if (known := _remembered_labels(data)) is not None:
        return known
    count = min(len(data), _COMPARED_AT_THE_START)
    compared = np.linspace(0, len(data) - 1, count).round().astype(np.int64).tolist()
    with globals_kept():
        for labels in _label_lists(data):
            if all(_has_label(data, index, labels[index]) for index in compared):
                _remember_labels(data, labels)
                return labels
    return None


def _label_lists(data: object) -> Iterator[Indices]:
    """Yield what may be the data set's labels: lists with an integer for each sample."""
    lists: list[Any] = []
    if offers(data, HasLabels):
        lists.append(data.labels)
    if offers(data, HasTargets):
        lists.append(data.targets)
    if isinstance(data, Subset):
        lists += [whole[np.asarray(data.indices, np.int64)] for whole in _label_lists(data.dataset)]
    if isinstance(data, ConcatDataset):
        lists += map(np.concatenate, zip(*map(_label_lists, data.datasets), strict=False))
    for each in lists:
        with suppress(ValueError):  # it is ragged
            labels = np.asarray(each)
            is_integers = labels.ndim == 1 and labels.dtype.kind in "iu"
            if is_integers and length_of(data) in (None, len(labels)):
                yield labels.astype(np.int64, copy=False)


def _read_all_labels(data: Samples) -> Indices:
    if len(data) > _COMPARED_AT_THE_START:
        log.info(
            f"Reading all {len(data):,} samples of {type(data).__name__} for their labels. An "
            "attribute `labels` that equals them would spare this."
        )
    with globals_kept():
        labels = np.array([_read_label(data, index) for index in range(len(data))], np.int64)
    _remember_labels(data, labels)
    return labels


def _read_label(data: Samples, index: int) -> int:
    def labels_only(samples: Sequence[Any]) -> tuple[None, list[int]]:
        return None, [label_of(sample, data) for sample in samples]

    _, labels, *_ = read_batch(data, Request(np.array([index]), None), labels_only)
    return int(labels[0])


def _has_label(data: Samples, index: int, label: int) -> bool:
    try:
        return _read_label(data, index) == label
    except DamagedSample:  # it is skipped or refused when its turn comes
        return True


def _confirm_labels(data: object, indices: Indices, found: Any) -> None:
    """Refuse samples whose labels differ from those that `labels_of` gave for them."""
    labels = _remembered_labels(data)
    if labels is None:
        return
    wrong = np.flatnonzero(labels[indices] != np.asarray(found))
    if len(wrong):
        index, name = indices[wrong[0]], type(data).__name__
        raise InputError(
            f"dataset: sample {index} of {name} has the label {int(found[wrong[0]])}, but its "
            f"`labels` or `targets`, or an earlier read, gave {labels[index]}. Correct or remove "
            "that attribute, and give a sample the same label each time."
        )


def _remember_labels(data: object, labels: Indices) -> None:
    if hasattr(data, "__weakref__"):  # a plain list has none
        _labels_in_use[data] = labels


def _remembered_labels(data: object) -> Indices | None:
    return _labels_in_use.get(data) if hasattr(data, "__weakref__") else None
