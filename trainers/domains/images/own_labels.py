"""The labels of a user's own data set of (input, label). A sample's own label always wins.

An attribute `labels` or `targets` only spares us from reading every sample. It may be out of date,
as under torchvision's `target_transform`, so it is compared with the samples that are read.
"""

import logging
import reprlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset
from torch.utils.weak import WeakIdKeyDictionary

from trainers.data.loader import Request, read_batch
from trainers.data.protocols import HasLabels, HasTargets, Indices, Samples, length_of
from trainers.errors import DamagedSample, InputError
from trainers.offers import offers
from trainers.seeds import globals_kept

log = logging.getLogger(__name__)

_COMPARED_AT_THE_START = 128

#: By data set, the labels that a hold-out, pairs or a count of classes rest on.
_in_use = WeakIdKeyDictionary()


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
