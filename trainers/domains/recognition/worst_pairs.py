"""Finds the pairs that a model gets most wrong, and reads their images for a picture."""

import numpy as np

from trainers.data.loader import Request, read_batch
from trainers.data.protocols import Samples
from trainers.domains.images.encoded import EncodedImages
from trainers.domains.images.selection import Selection
from trainers.domains.images.task import are_images
from trainers.domains.recognition.verification import ScoredPairs
from trainers.domains.recognition.verification_plots import (
    WORST_OF_EACH_KIND,
    ShownPair,
    pairs_plot,
)
from trainers.monitor.pictures import as_pictures
from trainers.monitor.plots import Plot


def worst_of(pairs: ScoredPairs) -> ScoredPairs:
    """The genuine pairs with the lowest cosines, then the impostors with the highest."""
    chosen: list[int] = []
    for kind, sign in ((pairs.same, 1), (~pairs.same, -1)):
        keys = np.where(kind, sign * pairs.cosines, np.inf)
        # Twice as many, since a pair may be listed in both orders.
        count = min(2 * WORST_OF_EACH_KIND, int(kind.sum()))
        worst = np.argpartition(keys, count - 1)[:count]
        worst = worst[np.argsort(keys[worst], kind="stable")]
        firsts = np.unique(np.sort(pairs.members[worst]), axis=0, return_index=True)[1]
        chosen += worst[np.sort(firsts)[:WORST_OF_EACH_KIND]].tolist()
    return ScoredPairs(pairs.members[chosen], pairs.cosines[chosen], pairs.same[chosen])


def worst_pairs_plot(name: str, data: Samples, pairs: ScoredPairs) -> dict[str, Plot]:
    """As a score, if the samples are images. A user's own data set may hold anything."""
    indices = pairs.members.ravel().astype(np.int64)
    if not are_images(read_batch(data, Request(indices[:1], None))[0]):
        return {}

    def read() -> list[ShownPair]:
        images = as_pictures(read_batch(data, Request(indices, None))[0])
        names = [_name(data, index) for index in indices.tolist()]
        return [
            ShownPair(bool(same), float(cosine), names[2 * n :][:2], images[2 * n :][:2])
            for n, (same, cosine) in enumerate(zip(pairs.same, pairs.cosines, strict=True))
        ]

    return {"worst_pairs": pairs_plot(name, read)}


def _name(data: Samples, index: int) -> str:
    if isinstance(data, Selection):
        return _name(data.source, int(data.indices[index]))
    return data.name(index) if isinstance(data, EncodedImages) else f"sample {index}"
