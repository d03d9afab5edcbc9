"""Scores for telling whether two embeddings show one identity, by insightface's protocol.

A pair counts as a match if its cosine is above the threshold.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Cosines = NDArray[np.floating]
Flags = NDArray[np.bool_]

#: The false accept rates that are reported are 1e-1 to 1e-6.
FAR_POWERS = range(1, 7)
_DISTANCE_THRESHOLDS = np.arange(0, 4, 0.01)
_FOLDS = 10
_BIN_EDGES = np.linspace(-1, 1, 401, dtype=np.float32)[1:-1]


class ScoredPairs(NamedTuple):
    members: NDArray[np.integer]  # (pairs, 2)
    cosines: Cosines
    same: Flags


class Roc(NamedTuple):
    """False and true accept rates at every threshold, from the strictest to the loosest."""

    far: Floats
    tar: Floats
    impostors: int
    #: For each of `FAR_POWERS`, the cosine that gives that rate.
    thresholds: dict[int, float]
    #: How many genuine pairs, and how many impostors, lie in each of equal bins from −1 to 1.
    histograms: NDArray[np.int64]

    @classmethod
    def of(cls, cosines: Cosines, same: Flags) -> "Roc":
        impostors = cosines[~same]
        return cls.of_blocks(cosines[same], [impostors], len(impostors))

    @classmethod
    def of_blocks(cls, genuine: Cosines, impostors: Iterable[Cosines], total: int) -> "Roc":
        """From `total` impostors that come a block at a time. Each block is sorted in place."""
        # The curve bends only at a genuine pair's score, so impostors are counted at those.
        bends, ties = np.unique(genuine, return_counts=True)
        # The impostors that score less than each bend, and those that don't score more.
        rejected = np.zeros((2, len(bends)), np.int64)
        highest = _Highest(total // 10 ** FAR_POWERS[0] + 1)
        histograms = np.stack([_histogram(np.sort(genuine)), _histogram(genuine[:0])])
        for block in impostors:
            block.sort()
            rejected[0] += (below := np.searchsorted(block, bends))
            tied = block.take(below, mode="clip") == bends if len(block) else []
            below[tied] = np.searchsorted(block, bends[tied], "right")
            rejected[1] += below
            histograms[1] += _histogram(block)
            highest.add(block)
        true = np.append(0, np.cumsum(ties[::-1])).repeat(2)
        false = np.concatenate([[0], total - rejected.T.ravel()[::-1], [total]])
        top = highest.rising()
        thresholds = {n: _just_above(top[-1 - total // 10**n], top, bends) for n in FAR_POWERS}
        return cls(false / total, true / true[-1], total, thresholds, histograms)

    def area(self) -> float:
        return float(np.sum(np.diff(self.far) * (self.tar[1:] + self.tar[:-1]) / 2))

    def tar_at(self, far: float) -> float:
        return float(self.tar[self.far <= far].max())


class _Highest:
    """Keeps the `count` highest values of sorted blocks, and at most about as many again."""

    def __init__(self, count: int) -> None:
        self._count, self._parts = count, list[Cosines]()
        self._floor = np.float32(-np.inf)

    def add(self, block: Cosines) -> None:
        above = block[np.searchsorted(block, self._floor, "right") :]
        self._parts.append(above[-self._count :].copy())
        if sum(map(len, self._parts)) > 2 * self._count:
            self._trim()

    def rising(self) -> Cosines:
        self._trim()
        self._parts[0].sort()
        return self._parts[0]

    def _trim(self) -> None:
        values, self._parts = np.concatenate(self._parts), []
        values.partition(-self._count)
        self._parts, self._floor = [values[-self._count :].copy()], values[-self._count]


def _histogram(rising: Cosines) -> NDArray[np.int64]:
    return np.diff(np.searchsorted(rising, _BIN_EDGES), prepend=0, append=len(rising))


def _just_above(score: np.floating, *others: Cosines) -> float:
    """Halfway to the next higher score, so that rounding moves no pair across it."""
    higher = (rising[np.searchsorted(rising, score, "right") :] for rising in others)
    nearest = min((part[0] for part in higher if len(part)), default=score + 1e-6)
    return (float(score) + float(nearest)) / 2


def squared_distances(first: Floats, second: Floats) -> Floats:
    """Between the rows, once each has unit length."""
    first, second = (
        x / np.linalg.norm(x, axis=1, keepdims=True).clip(min=1e-30) for x in (first, second)
    )
    return np.square(first - second).sum(axis=1)


def fold_accuracies(distances: Floats, same: Flags) -> Floats:
    """Each consecutive fold's accuracy, at the threshold that is best on the other folds."""
    folds = np.array_split(np.arange(len(same)), min(_FOLDS, len(same)))
    correct = np.stack([_correct_by_threshold(distances[fold], same[fold]) for fold in folds])
    best = (correct.sum(axis=0) - correct).argmax(axis=1)
    return correct[np.arange(len(folds)), best] / [len(fold) for fold in folds]


def best_threshold(distances: Floats, same: Flags) -> float:
    """The cosine with the best accuracy on all folds. Of a range of equals, it is the middle."""
    correct = _correct_by_threshold(distances, same)
    is_best = correct == correct.max()
    starts, stops = np.flatnonzero(np.diff(is_best, prepend=False, append=False)).reshape(-1, 2).T
    widest = (stops - starts).argmax()
    middle = (starts[widest] + stops[widest] - 1) // 2
    return round(1 - float(_DISTANCE_THRESHOLDS[middle]) / 2, 3)


def _correct_by_threshold(distances: Floats, same: Flags) -> NDArray[np.int64]:
    accepted, false = (
        np.searchsorted(np.sort(distances[kind]), _DISTANCE_THRESHOLDS) for kind in (same, ~same)
    )
    return accepted + np.count_nonzero(~same) - false
