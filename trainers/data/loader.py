"""Batches as a pure function of (seed, step), so that only a stream has state to save."""

import copy
import time
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from torch.utils.data import Dataset, IterableDataset, default_collate

from trainers.data.checks import is_built_in
from trainers.data.damage import Damage
from trainers.data.generators import (
    RandomGenerator,
    SampleReader,
    held_generators,
    reads_generator_state,
    seed_sample,
    seeded_by_sample,
)
from trainers.data.order import epoch_order
from trainers.data.protocols import (
    ChoosesGrouping,
    HasLengths,
    Indices,
    ReadsBatches,
    Samples,
    gets_items,
    may_read_early,
)
from trainers.data.streams.cursor import first_samples
from trainers.data.streams.groups import Probe, plan_readers, share_stream
from trainers.data.streams.turns import Collate, StreamState, Turns
from trainers.data.workers import read_ahead
from trainers.errors import DamagedSample, InputError
from trainers.offers import offers
from trainers.seeds import Keys, Stream, derive
from trainers.world import World

_BURST_BATCHES, _BURST_SECONDS = 8, 0.01


class Request(NamedTuple):
    indices: Indices
    keys: Keys | None  # one per sample, for augmentation; None in evaluation

    def seeds(self) -> Keys:
        """Return a key for each sample. In evaluation, it follows from the index alone."""
        return derive(Stream.SAMPLE, self.indices) if self.keys is None else self.keys


def read_batch(
    data: Samples,
    request: Request,
    collate: Collate = default_collate,
    samples: SampleReader | None = None,
) -> Any:
    """Read one batch. A stream has no indices, so it gives its first samples, as an example."""
    if isinstance(data, IterableDataset):
        return collate(first_samples(data, len(request.indices)))
    # A user's own code draws from the global generators, or from those that it holds.
    if offers(data, ReadsBatches):
        if not is_built_in(data):
            seed_sample(request.seeds()[0])
        return data.read_batch(*request)
    if gets_items(data):
        seed_sample(request.seeds()[0])
        return collate(data.__getitems__(request.indices.tolist()))
    samples = samples or SampleReader(data)
    return collate(samples.read(request.indices.tolist(), request.seeds()))


@dataclass(frozen=True)
class Loader:
    world: World
    collate: Collate
    seed: int
    batch_size: int
    accumulate: int
    workers: int
    damage: Damage = field(default_factory=Damage)
    #: The damaged training samples that this rank has met, until the loop takes note of them.
    unread: dict[int, str] = field(default_factory=dict)

    stream: StreamState = field(default_factory=StreamState)
    overfit: bool = False

    @property
    def global_batch(self) -> int:
        return self.batch_size * self.accumulate * self.world.size

    def steps(self, data: Samples, start: int, stop: int) -> Generator[list[Any]]:
        """This rank's micro-batches for each step from `start` up to `stop`.

        A stream goes on from where `self.stream` stands. All ranks begin together.
        """
        if self.overfit:
            first = next(replace(self, overfit=False, stream=StreamState()).steps(data, 0, 1))
            yield from (copy.deepcopy(first) for _ in range(start, stop))
            return
        if isinstance(data, IterableDataset):
            self.prepare(data)
            state, world = self.stream, self.world
            turns = Turns(data, self.collate, self.seed, self.batch_size, world.rank, state)
            batches = turns.in_order(
                read_ahead(turns, None, state.workers or 0, world.device, self.seed)
            )
        else:
            reader = _Reader(data, self.collate, self.damage)
            batches = self._load(reader, self._training_requests(data, start, stop))
        with closing(batches):
            for _ in range(start, stop):
                yield [next(batches) for _ in range(self.accumulate)]

    def prepare(self, data: Samples) -> None:
        """Refuse now, and not at the first step, data that these ranks can't read."""
        if not isinstance(data, IterableDataset):
            _grouping(data)
        elif (state := self.stream).workers is None:
            plan = plan_readers(Probe(data, self.seed), self.world, self.workers, state.groups)
            state.groups, state.workers = plan

    def share(self, data: Samples) -> Iterator[Any]:
        """Batches number rank, rank + size, … of the data in order, with none padded or dropped."""
        size = self.batch_size
        if isinstance(data, IterableDataset):
            return map(self.collate, share_stream(Probe(data, self.seed), self.world, size))
        starts = range(self.world.rank * size, len(data), self.world.size * size)
        requests = (Request(np.arange(i, min(i + size, len(data))), None) for i in starts)
        return self._load(_Reader(data, self.collate), requests)

    def indices(self, data: Samples, step: int) -> list[Indices]:
        """The samples in each of this rank's micro-batches."""
        number = 0 if self.overfit else step
        return [request.indices for request in self._training_requests(data, number, number + 1)]

    def _training_requests(self, data: Samples, start: int, stop: int) -> Iterator[Request]:
        step_shape = (self.accumulate, self.world.size, self.batch_size)
        samples, (lengths, grouped) = len(data), _grouping(data)
        for step in range(start, stop):
            epoch, position = divmod(step, samples // self.global_batch)
            if position == 0 or step == start:
                order = epoch_order(samples, self.global_batch, self.seed, epoch, lengths, grouped)
                keys = derive(Stream.SAMPLE, self.seed, epoch, np.arange(samples))
            for indices in order[position].reshape(step_shape)[:, self.world.rank]:
                yield Request(indices, keys[indices])

    def _load(self, reader: "_Reader", requests: Iterable[Request]) -> Generator[Any]:
        results: Iterator[Any] = map(reader.__getitem__, requests)
        if self.workers or self.world.device.type != "cpu":
            results = read_ahead(reader, requests, self.workers, self.world.device, self.seed)
        elif may_read_early(reader.data):
            results = _in_bursts(results)
        for result in results:
            if isinstance(result, InputError):  # at its own step, though it was read early
                raise result
            self.unread.update(result[1])
            yield result[0]


@dataclass
class _Reader(Dataset[Any]):
    """Gives a batch, and the damaged samples that were replaced in it."""

    data: Samples
    collate: Collate
    damage: Damage | None = None
    _generators: list[RandomGenerator] | None = None
    _samples: SampleReader | None = None

    def __getitem__(self, index: Request) -> Any:
        try:
            return self._read_first(index) if self._generators is None else self._read_seeded(index)
        except InputError as error:
            return error

    def _read_first(self, request: Request) -> tuple[Any, dict[int, str]]:
        """Read the first batch, and again if that made the data set create a generator."""
        self._generators = before = held_generators(self.data, self.collate)
        if not (before or is_built_in(self.data) or reads_generator_state(self.data)):
            self._samples = SampleReader(self.data, seed_each=False)
        result = self._read_seeded(request)
        self._generators = held_generators(self.data, self.collate)
        if self._generators == before:
            return result
        self._samples = None
        return self._read_seeded(request)

    def _read_seeded(self, request: Request) -> tuple[Any, dict[int, str]]:
        if not self._generators:
            return self._read(request)
        with seeded_by_sample(self._generators, request.seeds()[0]):
            return self._read(request)

    def _read(self, request: Request) -> tuple[Any, dict[int, str]]:
        unread: dict[int, str] = {}
        try:
            return read_batch(self.data, request, self.collate, self._samples), unread
        except DamagedSample:
            if self.damage is None:
                raise
        whole = [self._next_whole(index, self.damage, unread) for index in request.indices.tolist()]
        return read_batch(self.data, Request(np.array(whole), request.keys), self.collate), unread

    def _next_whole(self, start: int, damage: Damage, unread: dict[int, str]) -> int:
        """A neighbour stands in, so that batches keep their size and a resume stays exact."""
        for index in chain(range(start, len(self.data)), range(start)):
            if not (problem := problem_of(self.data, index)):
                return index
            unread[index] = problem
            if len(unread) > damage.allowed:
                raise damage.refusal(problem)
        raise InputError(f"No training sample can be read. {problem}")


def _grouping(data: Samples) -> tuple[ArrayLike | None, bool]:
    """Return any lengths of the samples, and whether whole steps are to be of similar length."""
    lengths = data.lengths if offers(data, HasLengths) else None
    if lengths is not None and offers(data, ChoosesGrouping):
        return lengths, data.grouped
    return lengths, True


def problem_of(data: Samples, index: int) -> str | None:
    try:
        data[index]
    except DamagedSample as error:
        return str(error)
    return None


def _in_bursts(results: Iterator[Any]) -> Iterator[Any]:
    """Make quick reads back to back, since a step in between evicts their code from the caches."""
    burst, began = [], time.perf_counter()
    for result in results:
        burst.append(result)
        if len(burst) == _BURST_BATCHES or time.perf_counter() - began > _BURST_SECONDS:
            yield from burst
            burst, began = [], time.perf_counter()
    yield from burst
