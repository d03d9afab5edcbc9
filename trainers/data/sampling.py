"""Draws some training samples more often than others: `dataset.balance` and `sample_weights`."""

from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

from trainers.data.protocols import HasSampleWeights, Indices, is_number_for_each_sample, must_be
from trainers.errors import InputError
from trainers.protocols import offers
from trainers.seeds import Purpose, derive

Weights = NDArray[np.float64]


@must_be("a number for each sample", is_number_for_each_sample)
class _HasClasses(Protocol):
    labels: ArrayLike


def weights_of(data: object, balance: float) -> Weights | None:
    """Return each sample's weight, or None if all are drawn alike.

    With `balance`, a class is drawn in proportion to its size to the power 1 − balance.
    """
    if not balance:
        if offers(data, HasSampleWeights):
            return np.asarray(data.sample_weights).astype(np.float64)
        return None
    if not offers(data, _HasClasses):
        raise InputError(
            f"dataset.balance: this task trains on a {type(data).__name__}, which has no `labels`. "
            "Give it those, or set dataset.balance=0."
        )
    labels = np.asarray(data.labels)
    return np.bincount(labels)[labels] ** -float(balance)


def draw_epoch(weights: Weights, seed: int, epoch: int) -> Indices:
    """Return as many indices as there are samples, each in proportion to its weight.

    This is systematic sampling: a sample that is due 2.3 times is drawn twice or three times.
    Independent draws would leave out a third of the samples, even if all had the same weight.
    """
    count = len(weights)
    keys = derive(Purpose.DRAWS, seed, epoch, np.arange(count + 1))
    order, offset = np.argsort(keys[:count]), int(keys[count]) / 2**64
    order = order[weights[order] > 0]
    ends = np.cumsum(weights[order] / weights.max())
    points = (np.arange(count) + offset) * (ends[-1] / count)
    return order[np.searchsorted(ends[:-1], points, "right")]
