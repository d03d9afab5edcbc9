"""Compares each labelled embedding with all the others, a block of rows at a time."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from trainers.data.protocols import Indices
from trainers.domains.recognition.verification import Cosines, Floats, Roc, ScoredPairs

RETRIEVAL_SCORES = ("rank1", "rank5", "map_at_r")
_BLOCK_ROWS = 512
_MAX_GENUINE = 2**21  # beyond this, as with a few large classes, the ROC takes every n-th


class Comparison(NamedTuple):
    #: The `RETRIEVAL_SCORES`, over the queries whose class has another member.
    retrieval: dict[str, float]
    #: Each embedding with the nearest of another class, and with the farthest of its own.
    hardest: ScoredPairs
    roc: Roc | None


def compare_all(embeddings: torch.Tensor, labels: Indices, roc: bool = True) -> Comparison:
    """One pass over all pairs serves both retrieval and the ROC.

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
    """Rows are sorted by class, so that the classes of a block of rows fill a span of columns."""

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
        stride, parts = -(-self._matches // _MAX_GENUINE), []
        for rows in self.blocks:
            columns = np.arange(rows[0], self._ends[rows[-1]])
            block = (self._units[rows] @ self._units[columns].T).numpy()
            later = (columns > rows[:, None]) & (columns < self._ends[rows, None])
            parts.append(block[later][::stride].copy())
        return np.concatenate(parts)

    def impostor_blocks(self) -> Iterator[Cosines]:
        """Each pair once. The rows are ranked on the way."""
        for rows in self.blocks:
            own, others = self.cosines(rows)
            first, last = self._ends[rows[[0, -1]]]
            beyond = np.arange(first, last) >= self._ends[rows, None]
            yield np.concatenate([others[:, first:last][beyond], others[:, last:]], axis=None)
            self.rank(rows, own, others)

    def cosines(self, rows: Indices) -> tuple[Cosines, Cosines]:
        """With their own class, in the span, and with all other classes. The rest is −∞."""
        others = (self._units[rows] @ self._units.T).numpy()
        columns = np.arange(self._starts[rows[0]], self._ends[rows[-1]])
        span = others[:, columns[0] : columns[-1] + 1]
        is_own = (columns >= self._starts[rows, None]) & (columns < self._ends[rows, None])
        own = np.where(is_own & (columns != rows[:, None]), span, np.float32(-np.inf))
        span[is_own] = -np.inf
        return own, others

    def rank(self, rows: Indices, own: Cosines, others: Cosines) -> None:
        """Reorders the values in `own` and `others`."""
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
