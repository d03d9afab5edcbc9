"""Reads batches ahead of the training: in worker processes, and on to the GPU.

A loader hands out batches on the CPU, where a task counts and previews them. The copies to the GPU
that it has begun wait here, under their source tensors, until `to_device` asks for them.
"""

import copy
import gc
import time
from collections.abc import Generator, Iterable, Iterator, MutableMapping
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple, TypeVar

import torch
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.data import DataLoader, Dataset
from torch.utils.weak import WeakIdKeyDictionary

from trainers.errors import InputError, TrainingError
from trainers.system import heartbeat
from trainers.system.huge_pages import withheld_from_forks
from trainers.system.signals import die_with_parent, stop_signals_blocked

T = TypeVar("T")
#: The `_Copy` that has begun for each source tensor.
_copies = WeakIdKeyDictionary()


def read_ahead(
    reader: Dataset[Any],
    requests: Iterable[Any] | None,
    workers: int,
    device: torch.device,
    seed: int,
) -> Generator[Any]:
    """Yield what `reader` gives for each request, or as it iterates.

    The reader returns an error, from `from_worker`, to have it raised here.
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
        worker_init_fn=lambda worker: begin_child(f"loader worker {worker}"),
        pin_memory=device.type == "cuda",
        generator=generator,
    )
    # Terminals and schedulers signal every process, and workers must outlive the last step.
    with stop_signals_blocked(), forking():
        results: Iterable[Any] = iter(loader)
    if device.type != "cpu":
        results = copied_ahead(results, device)
    try:
        for result in results:
            if isinstance(result, InputError | TrainingError):
                del results  # The traceback would keep the workers alive, and delay the exit.
                raise result
            yield result
    except (ConnectionError, EOFError):
        if workers:  # One is dying. Once it is dead, torch's SIGCHLD handler raises the cause.
            time.sleep(1)
        raise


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


def begin_child(name: str) -> None:
    """Tie a forked reader to its parent, and keep its garbage collector off the parent's objects.

    Freeing one of the parent's pinned batches would call CUDA, which aborts a forked process.
    """
    gc.freeze()
    gc.enable()
    die_with_parent()
    heartbeat.name_reader(name)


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


class _Copy(NamedTuple):
    """A tensor that is on its way to the GPU."""

    tensor: torch.Tensor
    arrival: torch.cuda.Event
    version: int  # of the source, which a task may still change in place


def copied_ahead(batches: Iterable[T], device: torch.device) -> Iterator[T]:
    """Yield the same batches, each once the copy of the next one to the device has begun."""
    waiting: list[T] = []
    for batch in batches:
        _begin_copy(batch, device)
        yield from waiting
        waiting = [batch]
    yield from waiting


def to_device(batch: Any, device: torch.device) -> Any:
    """Return the batch on the device. The host doesn't wait for the copy, but later kernels do."""
    if device.type == "cpu":
        return batch

    def move(leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf.to(device) if hasattr(leaf, "to") else leaf  # such as a BatchEncoding
        copy = _copies.pop(leaf, None)
        if copy is None or copy.version != leaf._version:
            return leaf.to(device, non_blocking=True)
        stream = torch.cuda.current_stream(device)
        stream.wait_event(copy.arrival)
        # Without this, the side stream could reuse the memory before the kernels read it.
        copy.tensor.record_stream(stream)
        return copy.tensor

    return tree_map(move, batch)


def _begin_copy(batch: Any, device: torch.device) -> None:
    sources = [x for x in tree_leaves(batch) if isinstance(x, torch.Tensor) and x.is_cpu]
    stream = _side_stream(device)
    with torch.cuda.stream(stream):
        tensors = [source.to(device, non_blocking=True) for source in sources]
    arrival = stream.record_event()
    for source, tensor in zip(sources, tensors, strict=True):
        _copies[source] = _Copy(tensor, arrival, source._version)


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    # Only one, since torch keeps a pool of freed memory for each stream.
    return torch.cuda.Stream(device)
