"""Reads ahead of the training: in worker processes, and on to the GPU."""

import copy
import gc
from collections.abc import Generator, Iterable, Iterator, MutableMapping
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils._pytree import tree_map
from torch.utils.data import DataLoader, Dataset

from trainers.data.transfer import copied_ahead
from trainers.errors import InputError
from trainers.huge_pages import withheld_from_forks
from trainers.lifetime import die_with_parent
from trainers.stopping import stop_signals_blocked


def read_ahead(
    reader: Dataset[Any],
    requests: Iterable[Any] | None,
    workers: int,
    device: torch.device,
    seed: int,
) -> Generator[Any]:
    """What `reader` gives for each request, or as it iterates.

    It returns an `InputError` to have it raised here, since a worker's own exception comes back
    buried in its traceback.
    """
    # A data set may draw from `get_worker_info().seed`, which comes from this generator.
    generator = torch.Generator()
    generator.manual_seed(generator.initial_seed() + seed)
    loader = DataLoader(
        reader,
        batch_size=None,
        sampler=requests,
        collate_fn=(lambda batch: batch) if device.type == "cpu" else _pinnable,
        num_workers=workers,
        multiprocessing_context="fork" if workers else None,
        worker_init_fn=lambda _worker: begin_child(),
        pin_memory=device.type == "cuda",
        generator=generator,
    )
    # Terminals and schedulers signal every process, and workers must outlive the last step.
    with stop_signals_blocked(), forking():
        results: Iterable[Any] = iter(loader)
    results = results if device.type == "cpu" else copied_ahead(results, device)
    for result in results:
        if isinstance(result, InputError):
            del results  # or the traceback would keep the workers, and the exit wait for them
            raise result
        yield result


@contextmanager
def forking() -> Iterator[None]:
    """Prepare to fork processes that read data. Each must call `begin_child` first."""
    was_collecting = gc.isenabled()
    gc.disable()  # until the child has frozen what it inherits
    try:
        with withheld_from_forks():
            yield
    finally:
        if was_collecting:
            gc.enable()


def begin_child() -> None:
    """Tie a forked reader to its parent, and keep its garbage collector off the parent's objects.

    Freeing one of the parent's pinned batches would call CUDA, which aborts a forked process.
    """
    gc.freeze()
    gc.enable()
    die_with_parent()


def _pinnable(batch: Any) -> Any:
    """Copy the batch's expanded tensors, whose elements share memory and so can't be pinned."""

    def unexpanded(leaf: Any) -> Any:
        if isinstance(leaf, MutableMapping):  # such as a BatchEncoding, which torch pins too
            leaf = copy.copy(leaf)
            leaf.update(_pinnable(dict(leaf)))
        elif isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided and 0 in leaf.stride():
            leaf = leaf.contiguous()
        return leaf

    return tree_map(unexpanded, batch)
