"""IJB's protocol after embedding: faces are pooled into templates, and pairs of those scored."""

import numpy as np
import torch
from numpy.typing import NDArray

from trainers.data.protocols import Indices
from trainers.domains.recognition.verification import Floats

_BLOCK_ROWS = 512


def pooling_weights(templates: Indices, media: Indices, detector_scores: Floats) -> Floats:
    """Each face's factor in its template's sum. The frames of one video count as one image."""
    keys = templates * (media.max() + 1) + media
    _, medium, faces = np.unique(keys, return_inverse=True, return_counts=True)
    return detector_scores / faces[medium]


def pair_cosines(units: torch.Tensor, members: NDArray[np.integer]) -> NDArray[np.float32]:
    """The cosines of (pairs, 2) positions among rows of unit length.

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
