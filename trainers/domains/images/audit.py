"""Finds the samples whose embedding is nearer to another class's mean than to their own."""

import math
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional as F

from trainers.data.protocols import Indices
from trainers.errors import TrainingError

_BLOCK_SAMPLES, _BLOCK_CLASSES = 2048, 4096


class Cosines(NamedTuple):
    """Each sample's cosines to the means of two classes. NaN if it is alone in its class."""

    #: To the mean of the other samples of its class.
    own: NDArray[np.float32]
    #: To the mean of the nearest other class, which is `nearest`.
    other: NDArray[np.float32]
    nearest: Indices

    def suspects(self) -> Indices:
        """The samples that are nearer to another class, worst first."""
        margins = self.own - self.other
        found = np.flatnonzero(margins < 0)
        return found[np.argsort(margins[found], kind="stable")]


def compare_with_classes(
    batches: Iterable[torch.Tensor], labels: Indices, device: torch.device, scratch: Path
) -> Cosines:
    """Holds one vector for each class in memory. The embeddings wait on disk, in half precision.

    Args:
        batches: The samples' embeddings, in order.
        labels: The samples' classes.
        device: Where to compute.
        scratch: A folder for the temporary file.
    """
    classes, numbers, counts = np.unique(labels, return_inverse=True, return_counts=True)
    targets = torch.from_numpy(numbers).to(device)
    own, other = np.full((2, len(labels)), math.nan, np.float32)
    nearest, has_peers = labels.copy(), counts[numbers] > 1
    with tempfile.TemporaryFile(dir=scratch) as spool:
        sums, start = torch.empty(0), 0
        for batch in batches:
            units = F.normalize(batch.to(device, torch.float32)).half()
            if start == 0:
                sums = torch.zeros(len(classes), units.shape[1], device=device)
            sums.index_add_(0, targets[start : start + len(units)], units.float())
            spool.write(units.cpu().numpy().tobytes())
            start += len(units)
        lengths = sums.norm(dim=1, keepdim=True).clamp_(min=1e-12)
        if not lengths.isfinite().all():
            raise TrainingError("audit: the model's embeddings are not finite. Did it diverge?")
        means, width = sums.div_(lengths), sums.shape[1]

        spool.seek(0)
        for start in range(0, len(labels), _BLOCK_SAMPLES):
            stored = np.frombuffer(spool.read(2 * width * _BLOCK_SAMPLES), np.float16)
            judged = np.flatnonzero(has_peers[start : start + _BLOCK_SAMPLES])
            if len(rows := start + judged) == 0:
                continue
            units = torch.from_numpy(stored.reshape(-1, width)[judged]).to(device).float()
            # A sample would pull its class's mean towards itself, and so hide in a small class.
            rest = means[targets[rows]] * lengths[targets[rows]] - units
            own[rows] = (units * F.normalize(rest)).sum(dim=1).cpu().numpy()
            cosines, places = _nearest_other(units, targets[rows], means)
            other[rows], nearest[rows] = cosines.cpu().numpy(), classes[places.cpu().numpy()]
    return Cosines(own, other, nearest)


def _nearest_other(
    units: torch.Tensor, targets: torch.Tensor, means: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    best, places = units.new_full((len(units),), -math.inf), targets
    for first in range(0, len(means), _BLOCK_CLASSES):
        cosines = units @ means[first : first + _BLOCK_CLASSES].T
        inside = (targets >= first) & (targets < first + cosines.shape[1])
        cosines[inside, targets[inside] - first] = -math.inf
        top, columns = cosines.max(dim=1)
        best, places = best.maximum(top), torch.where(top > best, first + columns, places)
    return best, places
