"""Identification: finds each probe's nearest identities in a gallery, and scores that.

A probe's score for an identity is its highest cosine with any of that identity's images. The probe
is given the best identity's name if that score is above the threshold.
"""

import math
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from trainers.data.protocols import Indices
from trainers.domains.recognition.scores import Flags, just_above

Embeddings = NDArray[np.float32]

#: How many identities are found for each probe.
RANKS = 5
#: The false positive identification rates that are reported are 1e-1 to 1e-6.
FPIR_POWERS = range(1, 7)
_PROBES_AT_ONCE = 1024


class Nearest:
    """Keeps each probe's nearest identities, while it is shown the gallery a part at a time.

    The gallery is never in memory whole, so it may be of any size.

    Attributes:
        identities: A row of `ranks` identities for each probe, the nearest first. It is filled up
            with −1 if there are fewer.
        cosines: The probe's score for each of those.
    """

    def __init__(self, probes: Embeddings, ranks: int = RANKS) -> None:
        self._probes = probes
        self.identities = np.full((len(probes), ranks), -1)
        self.cosines = np.full((len(probes), ranks), -np.inf, np.float32)

    def add(
        self, gallery: Embeddings, labels: Indices, left_out: Iterable[tuple[int, int]] = ()
    ) -> None:
        """Compare all probes with some of the gallery's images.

        Args:
            gallery: Their embeddings, of unit length.
            labels: Their identities.
            left_out: Pairs of a probe and one of these images, which are not compared.
        """
        probes, images = np.array([*left_out], np.int64).reshape(-1, 2).T
        for first in range(0, len(self._probes), _PROBES_AT_ONCE):
            block = self._probes[first : first + _PROBES_AT_ONCE] @ gallery.T
            here = (first <= probes) & (probes < first + len(block))
            block[probes[here] - first, images[here]] = -np.inf
            self._take_best(first + np.arange(len(block)), block, labels)

    def _take_best(self, probes: Indices, block: Embeddings, labels: Indices) -> None:
        """Take each probe's best identity out of the block, until none beats those it has.

        Most probes are done after one look, which costs far less than sorting their rows.
        """
        while len(probes):
            images = block.argmax(axis=1)
            cosines = block[np.arange(len(block)), images]
            better = cosines > self.cosines[probes, -1]
            probes, block, identities = probes[better], block[better], labels[images[better]]
            self._insert(probes, identities, cosines[better])
            block[labels == identities[:, None]] = -np.inf

    def _insert(self, probes: Indices, identities: Indices, cosines: Embeddings) -> None:
        """Give each probe one more identity in place of its last, or a better score for one."""
        listed = self.identities[probes] == identities[:, None]
        ranks = np.where(listed.any(axis=1), listed.argmax(axis=1), -1)
        self.identities[probes, ranks] = identities
        self.cosines[probes, ranks] = np.maximum(self.cosines[probes, ranks], cosines)
        order = np.argsort(-self.cosines[probes], axis=1, kind="stable")
        for table in (self.identities, self.cosines):
            table[probes] = np.take_along_axis(table[probes], order, axis=1)


def fpir_powers(strangers: int) -> list[int]:
    """Return the `FPIR_POWERS` whose rate is at least one of this many strangers."""
    return [power for power in FPIR_POWERS if strangers >= 10**power]


def identification_scores(
    nearest: Nearest, truth: Indices, is_known: Flags, threshold: float | None = None
) -> dict[str, float]:
    """Return the closed-set scores of the known probes, and with strangers the open-set ones.

    Args:
        nearest: What the probes found in the whole gallery.
        truth: Each probe's identity.
        is_known: Whether the gallery has that identity. The other probes are strangers.
        threshold: A threshold whose own rates are wanted too.
    """
    hits = (nearest.identities == truth[:, None])[is_known]
    best = nearest.cosines[:, 0].astype(np.float64)
    named_rightly, strangers = np.sort(best[is_known][hits[:, 0]]), np.sort(best[~is_known])

    def tpir(above: float) -> float:
        return np.count_nonzero(named_rightly > above) / len(hits)

    scores = {"rank1": tpir(-math.inf), "rank5": float(hits.any(axis=1).mean())}
    for power in fpir_powers(len(strangers)):
        first_rejected = strangers[-1 - len(strangers) // 10**power]
        above = just_above(first_rejected, strangers, named_rightly)
        scores[f"tpir_at_fpir_1e-{power}"] = tpir(above)
        scores[f"threshold_at_fpir_1e-{power}"] = above
    if threshold is not None:
        scores["tpir"] = tpir(threshold)
        if len(strangers):
            scores["fpir"] = float((strangers > threshold).mean())
    return {name: float(value) for name, value in scores.items()}
