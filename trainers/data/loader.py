"""Reads the batches of training and evaluation.

The order of the samples and their random numbers are functions of the seed and the step, so only a
stream has state to save.
"""

import copy
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from torch.utils.data import Dataset, IterableDataset, default_collate

from trainers.data.generators import (
    RandomGenerator,
    SampleReader,
    held_generators,
    reads_generator_state,
    seed_sample,
    seeded_by_sample,
)
from trainers.data.prefetch import read_ahead
from trainers.data.protocols import (
    ChoosesGrouping,
    Damage,
    HasLengths,
    Indices,
    ReadsBatches,
    Samples,
    gets_items,
    is_built_in,
    may_read_early,
)
from trainers.data.read_errors import from_worker, note_sample, sample_name
from trainers.data.sampling import Weights, draw_epoch, weights_of
from trainers.data.streams import (
    Collate,
    Probe,
    StreamReader,
    StreamState,
    first_samples,
    plan_readers,
    share_stream,
)
from trainers.errors import DamagedSample, InputError
from trainers.protocols import offers
from trainers.seeds import Keys, Purpose, derive
from trainers.system import heartbeat
from trainers.world import World

_BURST_BATCHES = 8
_BURST_SECONDS = 0.01

_BATCHES_PER_POOL = 16
_NAMED_SAMPLES = 8


class Request(NamedTuple):
    """The samples of one batch, with their seeds."""

    indices: Indices
    keys: Keys | None  # one per sample, for augmentation; None in evaluation

    def seeds(self) -> Keys:
        """Return a key for each sample. In evaluation, it follows from the index alone."""
        return derive(Purpose.SAMPLE, self.indices) if self.keys is None else self.keys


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
    """Gives one rank its share of the batches, from a map-style data set or from a stream."""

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
    #: The value of `dataset.balance`, and whether a data set's own `sample_weights` count.
    balance: float = 0
    uses_weights: bool = True
    #: Constructs the training stream anew, to find out whether its constructor shuffles it.
    rebuild_stream: Callable[[], Any] | None = None

    @property
    def global_batch(self) -> int:
        return self.batch_size * self.accumulate * self.world.size

    def steps(self, data: Samples, start: int, stop: int) -> Generator[list[Any]]:
        """Yield this rank's micro-batches for each step from `start` up to `stop`.

        A stream goes on from the positions in `self.stream`. All ranks must call this together.
        """
        if self.overfit:
            first = next(replace(self, overfit=False, stream=StreamState()).steps(data, 0, 1))
            yield from (copy.deepcopy(first) for _ in range(start, stop))
            return
        if isinstance(data, IterableDataset):
            self.prepare(data)
            state, world = self.stream, self.world
            stream = StreamReader(data, self.collate, self.seed, self.batch_size, world.rank, state)
            batches = stream.in_order(
                read_ahead(stream, None, state.workers or 0, world.device, self.seed)
            )
        else:
            reader = _BatchReader(data, self.collate, self.damage)
            batches = self._load(reader, self._training_requests(data, start, stop))
        with closing(batches):
            for _ in range(start, stop):
                yield [next(batches) for _ in range(self.accumulate)]

    def prepare(self, data: Samples) -> None:
        """Check that these ranks can read the data, so that it isn't refused only at a step."""
        if not isinstance(data, IterableDataset):
            _grouping(data)
            self._weights(data)
        elif self.stream.workers is None:
            state = self.stream
            probe = Probe(data, self.seed, rebuild=self.rebuild_stream)
            state.groups, state.workers = plan_readers(
                probe, self.world, self.workers, state.groups
            )

    def share(self, data: Samples) -> Iterator[Any]:
        """Return this rank's batches of one pass in order, with no sample padded or dropped.

        It gets the batches numbered rank, rank + world size, and so on.
        """
        size = self.batch_size
        if isinstance(data, IterableDataset):
            return map(self.collate, share_stream(Probe(data, self.seed), self.world, size))
        starts = range(self.world.rank * size, len(data), self.world.size * size)
        requests = (Request(np.arange(i, min(i + size, len(data))), None) for i in starts)
        return self._load(_BatchReader(data, self.collate), requests)

    def indices(self, data: Samples, step: int) -> list[Indices]:
        """Return the indices of the samples in each of this rank's micro-batches of a step."""
        number = 0 if self.overfit else step
        return [request.indices for request in self._training_requests(data, number, number + 1)]

    def _training_requests(self, data: Samples, start: int, stop: int) -> Iterator[Request]:
        step_shape = (self.accumulate, self.world.size, self.batch_size)
        samples = len(data)
        (lengths, grouped), weights = _grouping(data), self._weights(data)
        for step in range(start, stop):
            epoch, position = divmod(step, samples // self.global_batch)
            if position == 0 or step == start:
                # The order and the keys are those of the draws, so that a sample which is drawn
                # twice is augmented in two ways. Without weights, draw i is sample i.
                drawn = None if weights is None else draw_epoch(weights, self.seed, epoch)
                sizes = lengths if lengths is None or drawn is None else np.asarray(lengths)[drawn]
                order = epoch_order(samples, self.global_batch, self.seed, epoch, sizes, grouped)
                keys = derive(Purpose.SAMPLE, self.seed, epoch, np.arange(samples))
            for draws in order[position].reshape(step_shape)[:, self.world.rank]:
                yield Request(draws if drawn is None else drawn[draws], keys[draws])

    def _weights(self, data: Samples) -> Weights | None:
        return weights_of(data, self.balance) if self.balance or self.uses_weights else None

    def _load(self, reader: "_BatchReader", requests: Iterable[Request]) -> Generator[Any]:
        results: Iterator[Any] = map(reader.__getitem__, requests)
        if self.workers or self.world.device.type != "cpu":
            results = read_ahead(reader, requests, self.workers, self.world.device, self.seed)
        elif may_read_early(reader.data):
            results = _in_bursts(results)
        for result in results:
            if isinstance(result, InputError):  # It is raised at its step, though read early.
                raise result
            batch, unread = result
            self.unread.update(unread)
            heartbeat.beat()
            yield batch


@dataclass
class _BatchReader(Dataset[Any]):
    """Maps a request to its batch and to the damaged samples that were replaced in it."""

    data: Samples
    collate: Collate
    damage: Damage | None = None
    _generators: list[RandomGenerator] | None = None
    _samples: SampleReader | None = None

    def __getitem__(self, index: Request) -> Any:
        try:
            return self._read_first(index) if self._generators is None else self._read_seeded(index)
        except Exception as error:
            names = [sample_name(self.data, i) for i in index.indices[:_NAMED_SAMPLES].tolist()]
            more = " and more" if len(index.indices) > len(names) else ""
            note_sample(error, f"the batch of samples {', '.join(names)}{more}")
            return from_worker(error)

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
        readable = [self._next_readable(i, self.damage, unread) for i in request.indices.tolist()]
        request = Request(np.array(readable), request.keys)
        return read_batch(self.data, request, self.collate), unread

    def _next_readable(self, start: int, damage: Damage, unread: dict[int, str]) -> int:
        """Return the first readable sample from `start` on, and add the others to `unread`.

        A neighbour replaces a damaged sample, so batches keep their size and a resume stays exact.
        """
        for index in chain(range(start, len(self.data)), range(start)):
            problem = problem_of(self.data, index)
            if not problem:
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
    """Read a sample, and return what is wrong with it if it is damaged."""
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


def epoch_order(
    samples: int, batch: int, seed: int, epoch: int, lengths: ArrayLike | None, grouped: bool
) -> NDArray[np.int64]:
    """Return the indices of an epoch's samples, with one row for each global batch.

    With `lengths`, each row is sorted by them, so that its micro-batches need little padding. If
    `grouped` is true too, the samples of a whole row are of similar length.
    """
    order = np.argsort(derive(Purpose.ORDER, seed, epoch, np.arange(samples)))
    order = order[: samples - samples % batch]
    if lengths is None:
        return order.reshape(-1, batch)
    # Sorting within pools, and not overall, gives a sample other neighbours in each epoch.
    pools = np.arange(len(order)) // (batch * (_BATCHES_PER_POOL if grouped else 1))
    batches = order[np.lexsort((np.asarray(lengths)[order], pools))].reshape(-1, batch)
    return batches[np.argsort(derive(Purpose.BATCHES, seed, epoch, np.arange(len(batches))))]
