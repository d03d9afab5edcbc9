"""Batches as a pure function of (seed, step), so that a loader has no state to save."""

from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils._pytree import tree_map_only
from torch.utils.data import DataLoader, Dataset, default_collate

from trainers.errors import InputError
from trainers.heads.tables import withheld_from_forks
from trainers.lifetime import die_with_parent
from trainers.seeds import Keys, Stream, derive, seed_globals
from trainers.stopping import stop_signals_blocked
from trainers.world import World

Indices = NDArray[np.int64]
Collate = Callable[[list[Any]], Any]


class Samples(Protocol):
    """A map-style data set. It may also offer `read_batch(indices, keys)`, which is faster."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


class Request(NamedTuple):
    indices: Indices
    keys: Keys | None  # one per sample, for augmentation; None in evaluation


def read_batch(data: Samples, request: Request, collate: Collate = default_collate) -> Any:
    if hasattr(data, "read_batch"):
        return data.read_batch(*request)
    keys = derive(Stream.SAMPLE, request.indices) if request.keys is None else request.keys
    samples = []
    for index, key in zip(request.indices.tolist(), keys, strict=True):
        # A user's own transforms draw from the global generators.
        seed_globals(key)
        samples.append(data[index])
    return collate(samples)


def to_device(batch: Any, device: torch.device) -> Any:
    if device.type == "cpu":
        return batch
    return tree_map_only(torch.Tensor, lambda x: x.to(device, non_blocking=True), batch)


@dataclass(frozen=True)
class Loader:
    world: World
    collate: Collate
    seed: int
    batch_size: int
    accumulate: int
    workers: int

    @property
    def global_batch(self) -> int:
        return self.batch_size * self.accumulate * self.world.size

    def steps(self, data: Samples, start: int, stop: int) -> Generator[list[Any]]:
        """This rank's micro-batches for each step from `start` up to `stop`."""
        batches = self._load(data, self._training_requests(len(data), start, stop))
        try:
            for _ in range(start, stop):
                yield [next(batches) for _ in range(self.accumulate)]
        finally:
            batches.close()

    def share(self, data: Samples) -> Iterator[Any]:
        """Batches number rank, rank + size, … of the data in order, with none padded or dropped."""
        size = self.batch_size
        starts = range(self.world.rank * size, len(data), self.world.size * size)
        return self._load(
            data, (Request(np.arange(i, min(i + size, len(data))), None) for i in starts)
        )

    def _training_requests(self, samples: int, start: int, stop: int) -> Iterator[Request]:
        step_shape = (self.accumulate, self.world.size, self.batch_size)
        global_batch = self.global_batch
        for step in range(start, stop):
            epoch, position = divmod(step, samples // global_batch)
            if position == 0 or step == start:
                order = np.argsort(derive(Stream.ORDER, self.seed, epoch, np.arange(samples)))
                keys = derive(Stream.SAMPLE, self.seed, epoch, np.arange(samples))
            chosen = order[position * global_batch : (position + 1) * global_batch]
            for indices in chosen.reshape(step_shape)[:, self.world.rank]:
                yield Request(indices, keys[indices])

    def _load(self, data: Samples, requests: Iterable[Request]) -> Generator[Any]:
        if not self.workers and self.world.device.type == "cpu":
            yield from (read_batch(data, request, self.collate) for request in requests)
            return
        loader = DataLoader(
            _Reader(data, self.collate),
            batch_size=None,
            sampler=requests,
            collate_fn=_unchanged,
            num_workers=self.workers,
            multiprocessing_context="fork" if self.workers else None,
            worker_init_fn=lambda _worker: die_with_parent(),
            pin_memory=self.world.device.type == "cuda",
            generator=torch.Generator(),
        )
        # Terminals and schedulers signal every process, and workers must outlive the last step.
        with stop_signals_blocked(), withheld_from_forks():
            batches = iter(loader)
        for batch in batches:
            if isinstance(batch, InputError):
                raise batch
            yield batch


@dataclass
class _Reader(Dataset[Any]):
    data: Samples
    collate: Collate

    def __getitem__(self, index: Request) -> Any:
        try:
            return read_batch(self.data, index, self.collate)
        except InputError as error:
            # Returned, since a worker's exception comes back buried in its traceback.
            return error


def _unchanged(batch: Any) -> Any:
    return batch
