"""The order of an epoch's samples, as a pure function of the seed and the epoch."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from trainers.seeds import Stream, derive

_BATCHES_PER_POOL = 16


def epoch_order(
    samples: int, batch: int, seed: int, epoch: int, lengths: ArrayLike | None, grouped: bool
) -> NDArray[np.int64]:
    """One row per global batch.

    With `lengths`, each row is sorted by them, so that its micro-batches pad little. If also
    `grouped`, the whole row is of similar length.
    """
    order = np.argsort(derive(Stream.ORDER, seed, epoch, np.arange(samples)))
    order = order[: samples - samples % batch]
    if lengths is None:
        return order.reshape(-1, batch)
    # Sorting within pools, and not overall, gives a sample other neighbours in each epoch.
    pools = np.arange(len(order)) // (batch * (_BATCHES_PER_POOL if grouped else 1))
    batches = order[np.lexsort((np.asarray(lengths)[order], pools))].reshape(-1, batch)
    return batches[np.argsort(derive(Stream.BATCHES, seed, epoch, np.arange(len(batches))))]
