"""Verification sets: pairs of images, each of one identity or of two."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from trainers.data.protocols import Indices, Samples
from trainers.domains.images.selection import Selection
from trainers.errors import InputError
from trainers.seeds import Stream, derive

_PAIRS_OF_EACH_KIND = 3000


@dataclass
class Pairs:
    name: str
    images: Samples  # each image once, however many pairs it is in
    members: Indices  # (pairs, 2) positions in `images`
    same: NDArray[np.bool_]

    def among(self, images: Selection) -> "Pairs":
        """The pairs that are left if only a selection of the images is."""
        kept = np.isin(self.members, images.indices).all(axis=1)
        members = np.searchsorted(images.indices, self.members[kept])
        return Pairs(self.name, images, members, self.same[kept])


@dataclass
class TemplatePairs(Pairs):
    """The `members` are templates. Each image has a template and a medium, numbered from 0."""

    templates: Indices
    media: Indices
    detector_scores: NDArray[np.float64]


def draw_pairs(name: str, data: Samples, labels: Indices) -> Pairs:
    """Alternate matches and mismatches, with no repeats. They are the same under every seed."""
    by_label = np.argsort(labels, kind="stable")
    counts = np.bincount(labels)
    starts = np.cumsum(counts) - counts
    if counts.max() < 2:
        raise InputError(f"dataset.{name}: no identity has two images to make a pair of.")

    def draw(purpose: int, below: int | Indices) -> Indices:
        keys = derive(Stream.PAIRS, purpose, np.arange(4 * _PAIRS_OF_EACH_KIND))
        return (keys >> np.uint64(1)).astype(np.int64) % below

    with_partner = np.flatnonzero(counts[labels] > 1)
    anchors = with_partner[draw(0, len(with_partner))]
    partners = by_label[starts[labels[anchors]] + draw(1, counts[labels[anchors]])]
    matches = _distinct(anchors, partners, anchors != partners)
    left, right = draw(2, len(labels)), draw(3, len(labels))
    mismatches = _distinct(left, right, labels[left] != labels[right])

    if len(mismatches) == 0:
        raise InputError(f"dataset.{name}: verification needs images of two identities.")
    count = min(len(matches), len(mismatches), _PAIRS_OF_EACH_KIND)
    pairs = np.stack([matches[:count], mismatches[:count]], axis=1)
    used, members = np.unique(pairs.ravel(), return_inverse=True)
    images = Selection(data, used, labels[used])
    return Pairs(name, images, members.reshape(-1, 2), np.tile([True, False], count))


def images_to_compare(labels: Indices, drawn: Indices, at_most: int) -> Indices:
    """All; or of a larger set, those of the drawn pairs, and then whole identities."""
    others = np.delete(np.arange(len(labels)), drawn)
    by_identity = others[np.argsort(derive(Stream.PAIRS, labels[others]), kind="stable")]
    return np.union1d(drawn, by_identity[: at_most - len(drawn)])


def _distinct(left: Indices, right: Indices, valid: NDArray[np.bool_]) -> Indices:
    pairs = np.sort(np.stack([left, right], axis=1)[valid], axis=1)
    return pairs[np.sort(np.unique(pairs, axis=0, return_index=True)[1])]
