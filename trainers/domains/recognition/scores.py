"""Scores of embeddings: verification by insightface's protocol, retrieval, and IJB's templates.

A pair counts as a match if its cosine is above the threshold.
"""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from trainers.data.protocols import Indices

Floats = NDArray[np.float64]
Cosines = NDArray[np.floating]
Flags = NDArray[np.bool_]

#: The false accept rates that are reported are 1e-1 to 1e-6.
FAR_POWERS = range(1, 7)
_DISTANCE_THRESHOLDS = np.arange(0, 4, 0.01)
_FOLDS = 10
_BIN_EDGES = np.linspace(-1, 1, 401, dtype=np.float32)[1:-1]

RETRIEVAL_SCORES = ("rank1", "rank5", "map_at_r")
_BLOCK_ROWS = 512
_MAX_GENUINE = 2**21  # beyond this, as with a few large classes, the ROC takes every n-th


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
        """Trace the curve from `total` impostors that come in blocks, which it sorts in place."""
        # The curve bends only at a genuine pair's score, so impostors are counted at those.
        bends, ties = np.unique(genuine, return_counts=True)
        # The impostors that score less than each bend, and those that don't score more.
        rejected = np.zeros((2, len(bends)), np.int64)
        highest = _Highest(total // 10 ** FAR_POWERS[0] + 1)
        histograms = np.stack([_histogram(np.sort(genuine)), _histogram(genuine[:0])])
        for block in impostors:
            block.sort()
            below = np.searchsorted(block, bends)
            rejected[0] += below
            tied = block.take(below, mode="clip") == bends if len(block) else []
            below[tied] = np.searchsorted(block, bends[tied], "right")
            rejected[1] += below
            histograms[1] += _histogram(block)
            highest.add(block)
        true = np.append(0, np.cumsum(ties[::-1])).repeat(2)
        false = np.concatenate([[0], total - rejected.T.ravel()[::-1], [total]])
        top = highest.rising()
        thresholds = {n: just_above(top[-1 - total // 10**n], top, bends) for n in FAR_POWERS}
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


def just_above(score: np.floating, *others: Cosines) -> float:
    """Return halfway to the next higher score, so that rounding moves no pair across it."""
    higher = (rising[np.searchsorted(rising, score, "right") :] for rising in others)
    nearest = min((part[0] for part in higher if len(part)), default=score + 1e-6)
    return (float(score) + float(nearest)) / 2


def squared_distances(first: Floats, second: Floats) -> Floats:
    """Return the squared distance between each two rows, once they have unit length."""
    first, second = (
        x / np.linalg.norm(x, axis=1, keepdims=True).clip(min=1e-30) for x in (first, second)
    )
    return np.square(first - second).sum(axis=1)


def fold_accuracies(distances: Floats, same: Flags) -> Floats:
    """Return each consecutive fold's accuracy, at the threshold that is best on the other folds."""
    folds = np.array_split(np.arange(len(same)), min(_FOLDS, len(same)))
    correct = np.stack([_correct_by_threshold(distances[fold], same[fold]) for fold in folds])
    best = (correct.sum(axis=0) - correct).argmax(axis=1)
    return correct[np.arange(len(folds)), best] / [len(fold) for fold in folds]


def best_threshold(distances: Floats, same: Flags) -> float:
    """Return the cosine with the best accuracy on all pairs, or the middle of a range of such."""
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


# Retrieval: each labelled embedding is compared with all others, a block of rows at a time.


class Comparison(NamedTuple):
    #: The `RETRIEVAL_SCORES`, over the queries whose class has another member.
    retrieval: dict[str, float]
    #: Each embedding with the nearest of another class, and with the farthest of its own.
    hardest: ScoredPairs
    roc: Roc | None


def compare_all(embeddings: torch.Tensor, labels: Indices, roc: bool = True) -> Comparison:
    """Score retrieval and trace the ROC, in one pass over all pairs.

    Args:
        embeddings: Rows of unit length.
        labels: Each row's class. There must be two classes, and one with two members.
        roc: Whether to trace the ROC, whose memory grows with the number of pairs.
    """
    search = _Search(embeddings, labels)
    curve = None
    if roc:
        curve = Roc.of_blocks(search.genuine(), search.impostor_blocks(), search.impostors)
    else:
        for rows in search.blocks:
            search.rank(rows, *search.cosines(rows))
    means = np.concatenate(search.scores).mean(axis=0).tolist()
    members, cosines, same = map(np.concatenate, zip(*search.hardest, strict=True))
    hardest = ScoredPairs(search.order[members], cosines, same)
    return Comparison(dict(zip(RETRIEVAL_SCORES, means, strict=True)), hardest, curve)


class _Search:
    """Ranks the neighbours of each embedding.

    The rows are sorted by class, so that the classes of a block of rows fill one span of columns.
    """

    def __init__(self, embeddings: torch.Tensor, labels: Indices) -> None:
        self.order, size = np.argsort(labels, kind="stable"), len(labels)
        self._units = embeddings[self.order].float()
        counts = np.unique(labels, return_counts=True)[1]
        self._ends = np.cumsum(counts).repeat(counts)  # of each row's class
        self._starts = self._ends - counts.repeat(counts)
        self._matches = int((counts * (counts - 1) // 2).sum())
        self.impostors = size * (size - 1) // 2 - self._matches
        self.blocks = np.split(np.arange(size), range(_BLOCK_ROWS, size, _BLOCK_ROWS))
        self.scores: list[Floats] = []
        self.hardest: list[ScoredPairs] = []

    def genuine(self) -> Cosines:
        """Return the cosines of the pairs within a class."""
        stride, parts = math.ceil(self._matches / _MAX_GENUINE), []
        for rows in self.blocks:
            columns = np.arange(rows[0], self._ends[rows[-1]])
            block = (self._units[rows] @ self._units[columns].T).numpy()
            later = (columns > rows[:, None]) & (columns < self._ends[rows, None])
            parts.append(block[later][::stride].copy())
        return np.concatenate(parts)

    def impostor_blocks(self) -> Iterator[Cosines]:
        """Yield the cosine of each pair of two classes once, and rank the rows on the way."""
        for rows in self.blocks:
            own, others = self.cosines(rows)
            first, last = self._ends[rows[[0, -1]]]
            beyond = np.arange(first, last) >= self._ends[rows, None]
            yield np.concatenate([others[:, first:last][beyond], others[:, last:]], axis=None)
            self.rank(rows, own, others)

    def cosines(self, rows: Indices) -> tuple[Cosines, Cosines]:
        """Return the rows' cosines with their own classes, and with the other classes.

        The first has only the columns of the span. In both, a pair of the other kind is −∞.
        """
        others = (self._units[rows] @ self._units.T).numpy()
        columns = np.arange(self._starts[rows[0]], self._ends[rows[-1]])
        span = others[:, columns[0] : columns[-1] + 1]
        is_own = (columns >= self._starts[rows, None]) & (columns < self._ends[rows, None])
        own = np.where(is_own & (columns != rows[:, None]), span, np.float32(-np.inf))
        span[is_own] = -np.inf
        return own, others

    def rank(self, rows: Indices, own: Cosines, others: Cosines) -> None:
        """Note the rows' scores and hardest pairs. This reorders `own` and `others`."""
        relevant = self._ends[rows] - self._starts[rows] - 1
        nearest, queries = others.argmax(axis=1), relevant > 0
        self._note(rows, nearest, others[np.arange(len(rows)), nearest], same=False)
        if not queries.any():
            return
        finite = np.where(own > -np.inf, own, np.inf)[queries]
        farthest = self._starts[rows[0]] + finite.argmin(axis=1)
        self._note(rows[queries], farthest, finite.min(axis=1), same=True)

        depth = min(max(5, relevant.max()), others.shape[1])
        others.partition(-depth)
        own.sort()
        rivals, matches = np.sort(others[:, -depth:]), own[:, ::-1][:, : relevant.max()].copy()
        # A tie goes to the other class, or a model that has collapsed would score well.
        ahead = depth - torch.searchsorted(*map(torch.from_numpy, (rivals, matches))).numpy()
        found = np.arange(1, matches.shape[1] + 1)
        place = ahead + found
        precisions = (found / place).sum(axis=1, where=place <= relevant[:, None])
        scores = [place[:, 0] == 1, place[:, 0] <= 5, precisions / relevant.clip(min=1)]
        self.scores.append(np.stack(scores, axis=1)[queries])

    def _note(self, rows: Indices, partners: Indices, cosines: Cosines, same: bool) -> None:
        members = np.stack([rows, partners], axis=1)
        self.hardest.append(ScoredPairs(members, cosines, np.full(len(rows), same)))


# IJB's protocol: faces are pooled into templates, and pairs of those are scored.


def pooling_weights(templates: Indices, media: Indices, detector_scores: Floats) -> Floats:
    """Return each face's weight in its template. The frames of one video count as one image."""
    keys = templates * (media.max() + 1) + media
    _, medium, faces = np.unique(keys, return_inverse=True, return_counts=True)
    return detector_scores / faces[medium]


def pair_cosines(units: torch.Tensor, members: NDArray[np.integer]) -> NDArray[np.float32]:
    """Return the cosine of each pair of `members`, which are positions among rows of unit length.

    IJB pairs each of a few thousand templates with thousands of others. Products of matrices give
    those far sooner than gathering two rows for each pair would.
    """
    uses = sum(np.bincount(side, minlength=len(units)) for side in members.T)
    order = np.argsort(-uses, kind="stable")
    # With the most used templates first, few blocks of rows hold all the pairs.
    first, second = np.argsort(order).astype(np.int32)[members.T]
    rows, columns, units = np.minimum(first, second), np.maximum(first, second), units[order]
    del first, second
    blocks = (rows // _BLOCK_ROWS).astype(np.uint16)  # which NumPy sorts in linear time
    groups = np.split(np.argsort(blocks, kind="stable"), np.cumsum(np.bincount(blocks)))
    cosines = np.empty(len(members), np.float32)
    for pairs in filter(len, groups):
        down, across = rows[pairs], columns[pairs]
        top, left = down.min(), across.min()
        product = units[top : down.max() + 1] @ units[left : across.max() + 1].T
        cosines[pairs] = product.numpy()[down - top, across - left]
    return cosines
