"""Class centers that come from elsewhere: finds them, and loads each under its class's name."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray

from trainers.checkpoint.result import Result, weights_key, weights_shape
from trainers.checkpoint.shards import rank_files
from trainers.checkpoint.weights_file import read_weights
from trainers.errors import InputError
from trainers.module_state import Shape
from trainers.protocols import HasShardedState, offers, sharded_modules
from trainers.rows import Tables, copy_rows, read_floats, write_floats
from trainers.task import CenterNames, Infer, Task

log = logging.getLogger(__name__)

#: Where a checkpoint of arcface_torch has its rank's share of the centers.
ARCFACE_CENTERS = "state_dict_softmax_fc.weight"

Mask = NDArray[np.bool_]
#: The name of each saved center, or None for one that is known to have none in this run.
SavedNames = Sequence[str | int | None]


class EmbedsClasses(Protocol):
    """A task that can say where its model puts the samples of some classes."""

    def mean_embeddings(
        self, wanted: Mask, infer: Infer
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Yield some of the wanted rows of the head at a time, with their mean embeddings."""


class MatchesCenters(Protocol):
    """A task that knows which of its classes the centers from elsewhere belong to.

    Its head may have rows for only some of the data's classes, and their names may depend on the
    other data sets in the run.
    """

    def classes_in_order(self, count: int) -> CenterNames | None:
        """Name this many centers that are in the order of some data's labels, if that is known."""

    def rename_centers(
        self,
        names: CenterNames,
        fingerprint: Mapping[str, str],
        settings: tuple[Mapping[str, Any], Mapping[str, Any]],
    ) -> SavedNames:
        """Return what this task calls each of an earlier run's centers, or None for the others.

        Args:
            names: What that run called them. It is empty if they had no names.
            fingerprint: That run's fingerprint.
            settings: The config's section `dataset`, of that run and of this one.
        """


@dataclass(frozen=True)
class SavedCenters:
    """The centers of a head in another run or program.

    Attributes:
        shape: The shape of the centers of all ranks together.
        names: The name or the label of each row's class, if those are known.
        blocks: Yields the rows in order, as the number of a block's first row and its tables.
    """

    shape: Shape
    names: SavedNames | None
    blocks: Callable[[], Iterator[tuple[int, Tables]]]


def centers_in(
    result: Result, name: str, key: str, names: SavedNames | None
) -> SavedCenters | None:
    """Return the centers that a run or an export has for the head `name`, in the table `key`."""
    shape = result.head_shape(name, key)
    if shape is None:
        return None
    fitting = names if names is not None and len(names) == shape[0] else None
    return SavedCenters(shape, fitting, lambda: result.head_blocks(name, key))


def load_centers(
    task: Task, name: str, result: Result, names: SavedNames | None, same_classes: bool
) -> Mask:
    """Load the centers that suit the task's head `name`, and return which of all rows are new.

    Args:
        task: The task that starts from other weights.
        name: The head's name in the task.
        result: Those weights.
        names: The names of their centers, if those are known.
        same_classes: Whether the fingerprints say that they were trained for the same classes.
    """
    head = sharded_modules(task)[name]
    key, shape, own = weights_key(head), weights_shape(head), task.center_names(name)
    if ARCFACE_CENTERS in result.state or offers(task, MatchesCenters):
        own = own or range(head.total_rows)
    saved: SavedCenters | None
    if own and ARCFACE_CENTERS in result.state:
        saved, same_classes = _arcface_centers(result, key, task, own), False
    else:
        saved = centers_in(result, name, key, names)
    if saved and saved.names and own:
        same_classes = same_classes and list(saved.names) == list(own)

    kept = np.zeros(head.total_rows, bool)
    if saved is None:
        log.info("Not loaded: the %s. %s holds the model alone.", name, result.source)
    elif saved.shape[1:] != shape[1:]:
        log.warning("Not loaded: the %s. Its %s had shape %s.", name, key, saved.shape)
    elif same_classes and saved.shape == shape:
        result.load_head_weights(name, head)
        kept[:] = True
    else:
        if saved.names and own:
            kept = _load_named(head, own, saved)
        if not kept.any():
            log.warning("Not loaded: the %s, which was trained for other classes.", name)
    if kept.any():
        log.info("Loaded %d of the %s's %d %s.", kept.sum(), name, len(kept), key)
    return ~kept


def _arcface_centers(result: Result, key: str, task: Task, own: CenterNames) -> SavedCenters:
    """Return the centers in an arcface_torch checkpoint, and in those of its other ranks.

    They have no names, but are in the order of the labels. So they are those of the data's
    classes if there are as many of them. `own` names the rows of the task's head.
    """
    file, saved = result.source, result.state
    files, shapes = rank_files(file), []
    weight = next(iter(saved))  # the backbone's first, which DDP keeps the same on all ranks
    for other in files:
        state = saved if other == file else read_weights(other)
        if not ({ARCFACE_CENTERS, weight} <= state.keys() and state[weight].equal(saved[weight])):
            raise InputError(
                f"weights: {other} and {file.name} are not of the same step of one run. Move the "
                "file away if it is left over, or add 'weights_skip=[head]' to do without centers."
            )
        shapes.append(state[ARCFACE_CENTERS].shape)

    def blocks() -> Iterator[tuple[int, Tables]]:
        first = 0
        for other in files:
            centers = (saved if other == file else read_weights(other))[ARCFACE_CENTERS]
            yield first, {key: centers}
            first += len(centers)

    count = sum(shape[0] for shape in shapes)
    names = own if count == len(own) else None
    if offers(task, MatchesCenters):
        names = task.classes_in_order(count)
    if names is None:
        log.warning(
            "%s and the files of its other ranks, %d in all, hold %d centers, and the data has "
            "another number of classes. If they were trained on it, a rank's file is missing.",
            *(file, len(files), count),
        )
    return SavedCenters((count, *shapes[0][1:]), names, blocks)


def _load_named(head: HasShardedState, names: CenterNames, saved: SavedCenters) -> Mask:
    """Load each of this rank's rows whose name is saved, and return which of all rows have one."""
    assert saved.names is not None
    row_of: dict[object, int] = {name: row for row, name in enumerate(saved.names)}
    sources = np.array([row_of.get(name, -1) for name in names])
    tables, key = head.rows(), weights_key(head)
    own = torch.from_numpy(sources[head.first_row : head.first_row + len(tables[key])])
    own, rows = own.sort()
    for first, block in saved.blocks():
        bounds = torch.tensor([first, first + len(block[key])])
        start, stop = torch.searchsorted(own, bounds).tolist()
        if start < stop:
            target = rows[start:stop].to(tables[key].device)
            copy_rows(key, block, own[start:stop] - first, tables, target)
    return sources >= 0


def start_from_means(task: EmbedsClasses, head: HasShardedState, new: Mask, infer: Infer) -> None:
    """Point each new center at its class's mean embedding. All ranks call this."""
    tables, key = head.rows(), weights_key(head)
    for classes, means in task.mean_embeddings(new, infer):
        rows = classes - head.first_row
        is_own = (rows >= 0) & (rows < len(tables[key]))
        is_own &= means.isfinite().all(1) & means.any(1)
        rows = rows[is_own].to(tables[key].device)
        centers = read_floats(tables, key, rows)
        # Further sub-centers stay random, since equal ones would never part.
        first = centers if centers.ndim == 2 else centers[:, 0]
        # The length stays too, since it sets how fast the center learns.
        first.copy_(F.normalize(means[is_own]).to(first) * first.norm(dim=1, keepdim=True))
        write_floats(tables, key, rows, centers)
