"""Finds the classes that are nearest to some embeddings, without ever holding all the cosines."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from trainers.partial_fc.hardware import multiply
from trainers.partial_fc.ranks import Ranks
from trainers.partial_fc.tables import Tables, Tile

#: The centers in a block on a CPU and on a GPU. With `_QUERIES`, its cosines take 16 or 256 MiB.
_CPU_CENTERS, _GPU_CENTERS = 2**12, 2**16
_QUERIES = 1024


def nearest_classes(
    embeddings: Tensor, k: int, tables: Tables, first_class: int, ranks: Ranks
) -> tuple[Tensor, Tensor]:
    """Return the k largest cosines of this rank's embeddings on all shards, and their classes."""
    count = len(embeddings)
    missing = ranks.largest(count, embeddings.device) - count
    queries = ranks.concat(F.pad(F.normalize(embeddings), (0, 0, 0, missing)))
    cosines, rows = _search_shard(queries, k, tables)
    # Each rank is sent every shard's candidates for its own embeddings.
    cosines, classes = (
        ranks.transpose(found)[:, :count].movedim(0, 1).flatten(1)
        for found in (cosines, rows.add_(first_class))
    )
    return _largest(cosines, classes, k)


def _search_shard(queries: Tensor, k: int, tables: Tables) -> tuple[Tensor, Tensor]:
    """Return each query's k largest cosines and their rows. A shard with fewer fills up with −∞."""
    best = queries.new_full((len(queries), k), -math.inf)
    best_rows = torch.zeros_like(best, dtype=torch.long)
    classes, sub_centers = len(tables.tensors["centers"]), tables.sub_centers
    block = (_CPU_CENTERS if queries.is_cpu else _GPU_CENTERS) // sub_centers
    for start in range(0, classes, block):
        size = min(block, classes - start)
        tile = Tile(start, size, None, queries.new_empty(size * sub_centers, 1))
        centers = tables.unit_centers(tile, torch.float32)
        for first in range(0, len(queries), _QUERIES):
            part = slice(first, first + _QUERIES)
            out = tables.scratch.take("cosines", len(queries[part]), len(centers))
            cosines = multiply(queries[part], centers.T, out)
            if sub_centers > 1:
                cosines = cosines.unflatten(1, (size, sub_centers)).amax(2)
            found, places = cosines.topk(min(k, size), sorted=False)
            rows = torch.cat([best_rows[part], places.add_(start)], 1)
            best[part], best_rows[part] = _largest(torch.cat([best[part], found], 1), rows, k)
    return best, best_rows


def _largest(cosines: Tensor, classes: Tensor, k: int) -> tuple[Tensor, Tensor]:
    largest, places = cosines.topk(k)
    return largest, classes.gather(1, places)
