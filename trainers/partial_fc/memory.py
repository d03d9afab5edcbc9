"""How the heads spend memory. Imports no torch, so a config can be checked without it."""

import math
from dataclasses import dataclass
from typing import Literal

# From this many multiplications, a CPU's product goes to oneDNN, which compiles for each shape.
LARGE_PRODUCT = 2**24

# By dtype: the bytes of a center's number, of its scale, and of a number of the rule's state.
_STORAGE_BYTES = {"fp32": (4, 0, 4), "bf16": (2, 0, 2), "int8": (1, 4, 2)}
_CPU_WORKSPACE_MB = 256
# What is taken to be free on a GPU that can't be asked, as when a config is checked.
_NOMINAL_FREE_BYTES = 64 * 2**30
# Elements in a tile's centers and in its logits, such that the CPU's cache holds the work.
_CPU_CENTERS, _CPU_LOGITS = 1024 * 512, 512 * 1024
# Fewer rows than this make the products slow, whatever the cache.
_CPU_MIN_ROWS = 512
_MIN_TILE_ROWS = 16
# The most fp32 buffers of a tile's rows: centers and their half-precision copy, the gradient
# before and after projection, two of state, and the old values that a GPU may have to restore.
_ROW_BUFFERS = 6.5
# The Triton kernels need only the unit centers, their gradient, and a micro-batch's part of it.
_FUSED_ROW_BUFFERS = 2.5
# fp32 buffers of a tile's logits: the logits, and their half-precision copy.
_LOGIT_BUFFERS = 1.5
# To find the nearest sub-center, torch makes a value and an index for each class and sample.
_NEAREST_BYTES = 12


@dataclass(frozen=True)
class Tiling:
    """How a step spends its workspace."""

    tile_classes: int
    keep_bytes: int  # Room for the probabilities that the update needn't compute again.


def negative_count(shard_size: int, sample_rate: float) -> int:
    """Return how many negatives a step draws from a shard."""
    # Rounding first keeps 0.07 × 100 = 7.000000000000001 from becoming 8.
    return max(1, math.ceil(round(sample_rate * shard_size, 6)))


def auto_workspace_mb(device: str, free_bytes: float | None = None) -> int:
    """Return what `workspace_mb="auto"` is, given the memory that the tables leave free."""
    if device == "cpu":
        return _CPU_WORKSPACE_MB
    quarter = int((_NOMINAL_FREE_BYTES if free_bytes is None else free_bytes) / 4 / 2**20)
    # In coarse steps, so that runs on one kind of card tile alike, and so give the same bits.
    if quarter >= 1024:
        return quarter - quarter % 1024
    return 2 ** max(0, quarter.bit_length() - 1)


def plan_workspace(
    sampled: int,
    sub_centers: int,
    embedding_size: int,
    batch_size: int,
    workspace_mb: float,
    device: str,
    backend: str,
) -> Tiling:
    """Split the workspace between the tile in hand and kept probabilities."""
    budget, fused = int(workspace_mb * 2**20), backend == "triton"
    row_buffers = _FUSED_ROW_BUFFERS if fused else _ROW_BUFFERS
    class_bytes = int(
        4 * sub_centers * (row_buffers * embedding_size + _LOGIT_BUFFERS * batch_size)
    )
    if sub_centers > 1 and not fused:
        class_bytes += _NEAREST_BYTES * batch_size
    classes = budget // 2 // class_bytes
    if device == "cpu":
        rows = max(_CPU_MIN_ROWS, min(_CPU_CENTERS // embedding_size, _CPU_LOGITS // batch_size))
        classes = min(classes, rows // sub_centers)
    classes = min(sampled, max(_MIN_TILE_ROWS, classes - classes % _MIN_TILE_ROWS))
    if device != "cpu" and sampled * (class_bytes + 4 * sub_centers * batch_size) <= budget:
        classes = sampled  # All fits, and one tile takes the fewest launches.
    rows = classes * sub_centers
    if device == "cpu" and rows * embedding_size * batch_size >= LARGE_PRODUCT:
        # oneDNN allocates its results and copies of its operands, and the allocator holds them.
        budget -= 2 * 4 * (rows * batch_size + (rows + batch_size) * embedding_size)
    return Tiling(classes, max(0, budget - classes * class_bytes))


def table_bytes(
    *,
    shard_size: int,
    sub_centers: int,
    embedding_size: int,
    rule: str,
    momentum: float,
    dtype: str,
) -> int:
    """Return the bytes of one rank's centers and their optimizer state."""
    number, scale, state = _STORAGE_BYTES[dtype]
    center = embedding_size * (number + _state_tables(rule, momentum) * state) + scale
    counter = 0 if rule == "sgd" else 4
    return shard_size * (sub_centers * center + counter)


def head_bytes(
    *,
    num_classes: int,
    embedding_size: int,
    sample_rate: float,
    batch_size: int,
    accumulate: int,
    ranks: int,
    rule: str,
    momentum: float,
    dtype: str,
    backend: str,
    workspace_mb: float | Literal["auto"],
    device: str,
    sub_centers: int = 1,
) -> int:
    """Return `PartialFC`'s peak bytes on one device. `batch_size` spans all ranks."""
    shard = -(-num_classes // ranks)
    labels = batch_size * accumulate
    sampled = min(shard, negative_count(shard, sample_rate) + labels)
    tables = table_bytes(
        shard_size=shard,
        sub_centers=sub_centers,
        embedding_size=embedding_size,
        rule=rule,
        momentum=momentum,
        dtype=dtype,
    )
    if workspace_mb == "auto":
        workspace_mb = auto_workspace_mb(device, max(0, _NOMINAL_FREE_BYTES - tables))

    tiling = plan_workspace(
        sampled, sub_centers, embedding_size, batch_size, workspace_mb, device, backend
    )
    kept = min(tiling.keep_bytes, 4 * sampled * sub_centers * labels)

    # The fp32 buffers that have a row for each center of a tile.
    if backend == "triton":
        row_buffers = _FUSED_ROW_BUFFERS
    else:
        row_buffers = 2  # The unit centers, and their gradient.
        updates_in_place = device == "cpu" and sample_rate == 1 and dtype == "fp32"
        if not updates_in_place:
            row_buffers += _state_tables(rule, momentum)
        if dtype != "fp32":
            row_buffers += 0.5
        if device != "cpu":
            row_buffers += 2.5  # The rest of `_ROW_BUFFERS`.
    logit_buffers = _LOGIT_BUFFERS
    if device == "cpu":
        # Logits that will be kept are made where they stay, so only the others need a buffer.
        logit_buffers = 1 if kept == tiling.keep_bytes else 0
    class_bytes = 4 * sub_centers * (row_buffers * embedding_size + logit_buffers * batch_size)
    multiplications = tiling.tile_classes * sub_centers * embedding_size * batch_size
    if device == "cpu" and multiplications >= LARGE_PRODUCT and accumulate > 1:
        # oneDNN allocates each micro-batch's gradient, which is then added to the first one's.
        class_bytes += 4 * sub_centers * embedding_size
    if sub_centers > 1 and backend != "triton":
        class_bytes += _NEAREST_BYTES * batch_size
    workspace = int(tiling.tile_classes * class_bytes) + kept

    # The sampler's temporaries, or just the norms and the slots.
    indices = sampled * (64 if sample_rate < 1 else 12)
    # Two copies of each micro-batch await the update, and the one being scored has more.
    working_copies = 4 + 2 * sub_centers
    embeddings = 4 * embedding_size * (2 * labels + working_copies * batch_size)
    return tables + workspace + indices + embeddings


def dense_head_bytes(
    *, num_classes: int, embedding_size: int, batch_size: int, rule: str, momentum: float
) -> int:
    """Return `DenseHead`'s peak bytes with its optimizer state. `batch_size` is one device's."""
    table, logits = 4 * num_classes * embedding_size, 4 * num_classes * batch_size
    # Autograd peaks either in the softmax or in the gradient of the centers' normalisation.
    return (1 + _state_tables(rule, momentum)) * table + max(table + 5 * logits, 5 * table)


def _state_tables(rule: str, momentum: float) -> int:
    if rule != "sgd":
        return 2
    return 1 if momentum > 0 else 0
