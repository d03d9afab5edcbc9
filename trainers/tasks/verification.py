"""Scores for telling whether two embeddings show one identity, by insightface's protocol."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]

_THRESHOLDS = np.arange(0, 4, 0.01)
_FOLDS = 10


class Roc(NamedTuple):
    """False and true accept rates at every threshold, from the strictest to the loosest."""

    far: Floats
    tar: Floats

    @classmethod
    def of(cls, similarity: Floats, same: Flags) -> "Roc":
        order = np.argsort(-similarity)
        # Tied scores are accepted together.
        last_of_ties = np.append(np.diff(similarity[order]) != 0, True)
        false, true = (np.append(0, np.cumsum(x[order])[last_of_ties]) for x in (~same, same))
        return cls(false / false[-1], true / true[-1])

    def area(self) -> float:
        return float(np.sum(np.diff(self.far) * (self.tar[1:] + self.tar[:-1]) / 2))

    def tar_at(self, far: float) -> float:
        return float(self.tar[self.far <= far].max())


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


def _correct_by_threshold(distances: Floats, same: Flags) -> NDArray[np.int64]:
    accepted, false = (np.searchsorted(np.sort(distances[x]), _THRESHOLDS) for x in (same, ~same))
    return accepted + np.count_nonzero(~same) - false
