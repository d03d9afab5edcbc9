"""Reads an `IterableDataset`, here called a stream, on several ranks and workers, and resumes it.

A stream may split itself by rank, by worker, by both or not at all. So the readers compare their
first samples, and those that see the same ones form a group, whose members take batches in turn.
Samples that differ show a split only if chance can't be the cause. Otherwise the stream must
declare it with `is_sharded`.

`Cursor` reads and resumes one copy of the stream, `plan_readers` forms the groups, and
`StreamReader` gives each reader its batches.
"""

import copy
import hashlib
import heapq
import io
import logging
import os
import pickle
import time
import traceback
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from multiprocessing.sharedctypes import RawValue
from typing import Any, NamedTuple, TypeVar

import torch
from torch.utils.data import IterableDataset, get_worker_info

from trainers.data.generators import generator_state, held_generators, seed_generators
from trainers.data.prefetch import begin_child, forking, read_ahead
from trainers.data.protocols import SetsEpoch, Stateful, is_sharded
from trainers.data.read_errors import from_worker, note_sample
from trainers.errors import InputError
from trainers.protocols import offers
from trainers.seeds import derive_seed, globals_kept, seed_globals
from trainers.system import heartbeat
from trainers.world import World

log = logging.getLogger(__name__)

T = TypeVar("T")

#: The group of each reader, by rank and then by worker. None is for one that gets no samples.
Groups = list[list[int | None]]

_SAMPLES_TO_COMPARE = 32
#: A stream that says it is sharded is taken to be shared only if this many samples are equal.
_SAMPLES_TO_OVERRULE = 2048
#: A shuffle of a few files may repeat by chance, so a stream that opens quickly is tried often.
_MOST_REPEATS = 4
_SECONDS_TO_REPEAT = 0.5

Collate = Callable[[list[Any]], Any]


@dataclass(frozen=True)
class Position:
    """The place just before the last sample that was read.

    A resume reads that sample again, and its hash proves that the place is right.
    """

    epoch: int
    samples: int  # read in this epoch
    of_data: Any  # the stream's `state_dict`, if it has one
    of_iterator: Any  # that of its iterator
    last: str  # the hash of the last sample that was read
    first: str  # the hash of the stream's very first sample


class Cursor:
    """Reads a stream epoch after epoch, and finds its way back to a saved position."""

    def __init__(self, data: Iterable[Any], seed: int, group: int = 0) -> None:
        self._data, self._seed, self._group = data, seed, group
        self._iterator: Iterator[Any] | None = None
        self.epoch = 0
        self.read = 0  # samples of this epoch
        self._first = ""

    def rest_of_epoch(self) -> Iterator[Any]:
        iterator = self._open() if self._iterator is None else self._iterator
        while True:
            # A user's own shuffling and transforms draw from the global generators. Up to the
            # first sample all groups draw alike, as a stream may shuffle its files to split them.
            group = self._group if self.read else 0
            seed_globals(derive_seed("stream", self._seed, self.epoch, group, self.read))
            try:
                sample = next(iterator)
            except StopIteration:
                return
            except Exception as error:
                note_sample(error, f"sample {self.read} of the stream, in epoch {self.epoch}")
                raise
            heartbeat.beat()
            self.read += 1
            self._first = self._first or content_hash(sample)
            yield sample

    def take(self, count: int) -> tuple[list[Any], Position]:
        """Return the next samples, and the position from which to resume after them."""
        samples = list(islice(self._endless(), count - 1))
        before = self.epoch, self.read, _state_of(self._data), _state_of(self._iterator)
        samples.append(next(self._endless()))
        return samples, Position(*before, content_hash(samples[-1]), self._first)

    def skip(self, count: int) -> None:
        for _ in islice(self._endless(), count):
            pass

    def go_to(self, position: Position) -> None:
        """Move to a saved position, by the quickest way that leads to the same sample.

        The ways are to load the stream's state, to read this epoch again, and to read all epochs
        again. A state may leave out a shuffle buffer, and an epoch may depend on those before it.
        """
        has_state = position.of_data is not None or position.of_iterator is not None
        ways = [self._load] if has_state else []
        if position.epoch:
            ways.append(self._read_epoch)
        way = ways[0] if ways else self._read_all
        # If the stream begins differently than before, no way can be proven right.
        if ways and in_fork(self._next_hash) == position.first:
            proven = (w for w in ways if in_fork(partial(w, position)) == position.last)
            way = next(proven, self._read_all)
        self._first = position.first
        name = type(self._data).__name__
        if has_state and way != self._load:
            log.info("The state of %s doesn't restore its order, so it is read again.", name)
        if way(position) != position.last:
            log.warning(
                "%s gives other samples than it did before the resume. Draw its random numbers "
                "from the global generators, or save its own in state_dict.",
                name,
            )

    def _load(self, position: Position) -> str:
        self.epoch, self.read = position.epoch, position.samples
        self._open(position.of_data, position.of_iterator)
        return self._next_hash()

    def _read_epoch(self, position: Position) -> str:
        self.epoch = position.epoch
        return self._read_all(position)

    def _read_all(self, position: Position) -> str:
        samples = self._endless()
        while (self.epoch, self.read) < (position.epoch, position.samples):
            next(samples)
        return self._next_hash()

    def _next_hash(self) -> str:
        return content_hash(next(self._endless()))

    def _endless(self) -> Iterator[Any]:
        while True:
            yield from self.rest_of_epoch()
            if not self.read:
                raise InputError(
                    f"dataset: {type(self._data).__name__} gave no samples in epoch "
                    f"{self.epoch + 1}. A stream that ends must start again in its next __iter__."
                )
            self.epoch, self.read, self._iterator = self.epoch + 1, 0, None

    def _open(self, of_data: Any = None, of_iterator: Any = None) -> Iterator[Any]:
        if offers(self._data, SetsEpoch):
            self._data.set_epoch(self.epoch)
        _load_state(self._data, of_data)
        seed_globals(derive_seed("stream", self._seed, self.epoch))
        self._iterator = iter(self._data)
        _load_state(self._iterator, of_iterator)
        return self._iterator


def first_samples(data: Iterable[Any], count: int, seed: int = 0) -> list[Any]:
    """Return the stream's first samples, and leave the stream as it is."""
    return in_fork(lambda: list(islice(Cursor(data, seed).rest_of_epoch(), count)))


def in_fork(action: Callable[[], T]) -> T:
    """Run the action in a forked process, since reading a stream may change it or use it up."""
    reading, writing = os.pipe()
    with forking():
        child = os.fork()
        if not child:
            _answer(action, writing)
    os.close(writing)
    with open(reading, "rb") as pipe:
        answer = pipe.read()
    os.waitpid(child, 0)
    if not answer:
        raise InputError("dataset: a process died as it read the stream. Is there enough memory?")
    result = pickle.loads(answer)
    if isinstance(result, Exception):
        raise result
    return result


def content_hash(sample: Any) -> str:
    """Return a hash of a sample's content."""
    content = io.BytesIO()
    pickler = _ContentPickler(content)
    pickler.fast = True  # or the bytes would show which of two equal objects are the same one
    try:
        pickler.dump(sample)
    except (pickle.PicklingError, AttributeError, TypeError, ValueError) as error:
        raise InputError(f"dataset: a stream's samples must be picklable, but: {error}.") from error
    return hashlib.sha256(content.getvalue()).hexdigest()[:16]


def _answer(action: Callable[[], object], descriptor: int) -> None:
    """In the forked process, write the action's result or error to the pipe, and exit."""
    try:
        begin_child("the stream's reader")
        torch.set_num_threads(1)  # OpenMP's threads don't survive a fork
        try:
            answer = pickle.dumps(action())
        except Exception as error:
            error.add_note(traceback.format_exc())
            answer = pickle.dumps(error)
        with open(descriptor, "wb") as pipe:
            pipe.write(answer)
    finally:
        os._exit(0)


class _ContentPickler(pickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        if not isinstance(obj, torch.Tensor):
            return NotImplemented
        # A tensor's own pickle holds its address.
        flat = obj.detach().to_dense().flatten().clone(memory_format=torch.contiguous_format)
        return bytes, (flat.view(torch.uint8).numpy().tobytes(),)


def _state_of(owner: object) -> Any:
    return copy.deepcopy(owner.state_dict()) if offers(owner, Stateful) else None


def _load_state(owner: object, state: Any) -> None:
    if state is not None and offers(owner, Stateful):
        owner.load_state_dict(copy.deepcopy(state))


@dataclass(frozen=True)
class Start:
    """How the stream begins for one reader."""

    samples: str | None  # a hash of the first ones, or None if there are none
    #: Hashes of the states through which the stream's own generators went after its first sample.
    draws: frozenset[str] = frozenset()
    #: Whether the stream begins with the same samples each time that it is read.
    repeats: bool = True
    #: What `samples` is when the stream's own generators are seeded alike for all readers.
    samples_seeded_alike: str | None = None


@dataclass
class Probe(IterableDataset[Any]):
    """Yields one `Start` in each reader, so that the readers can be compared."""

    data: Iterable[Any]
    seed: int
    count: int = _SAMPLES_TO_COMPARE
    rebuild: Callable[[], Any] | None = None

    def __iter__(self) -> Iterator[Any]:
        try:
            yield self.start()
        except Exception as error:
            yield from_worker(error)

    def start(self) -> Start:
        start = in_fork(self._read)
        if is_sharded(self.data):
            return start
        alike = in_fork(self._read_seeded_alike) if held_generators(self.data) else start
        return replace(start, repeats=self._repeats(start), samples_seeded_alike=alike.samples)

    def is_built_alike(self) -> bool:
        """Return whether the stream begins the same each time that it is constructed."""
        if self.rebuild is None:
            return True
        starts = set()
        for _ in range(_MOST_REPEATS):
            with globals_kept():
                seed_globals(self.seed)
                starts.add(in_fork(replace(self, data=self.rebuild())._read_seeded_alike).samples)
        return len(starts) == 1

    def _read(self) -> Start:
        generators, samples, states = held_generators(self.data), [], []
        for sample in islice(Cursor(self.data, self.seed).rest_of_epoch(), self.count):
            samples.append(content_hash(sample))
            states.append({content_hash(generator_state(generator)) for generator in generators})
        if not samples:
            return Start(None)
        return Start(content_hash(samples), frozenset(set().union(*states) - states[0]))

    def _read_seeded_alike(self) -> Start:
        seed_generators(held_generators(self.data), self.seed)
        return self._read()

    def _repeats(self, start: Start) -> bool:
        deadline = time.monotonic() + _SECONDS_TO_REPEAT
        for _ in range(_MOST_REPEATS):
            if in_fork(self._read).samples != start.samples:
                return False
            if time.monotonic() > deadline:
                break
        return True


def plan_readers(probe: Probe, world: World, workers: int, saved: Groups) -> tuple[Groups, int]:
    """Return the groups of readers, and the number of workers for each rank.

    A resumed stream that splits itself keeps its `saved` groups, and so its number of workers.
    """
    if not saved or is_shared(saved):
        groups = _group_readers(probe, world, workers)
        if not saved or is_shared(groups):
            return groups, workers
    if len(saved) != world.size:
        raise InputError(
            f"trainer.devices: the stream has split itself among {len(saved)} rank(s), so "
            f"{world.size} would repeat some samples and miss others. Use {len(saved)}."
        )
    if len(saved[0]) == max(1, workers):
        return saved, workers
    log.warning(
        "trainer.workers: the stream has split itself among %d worker(s), so the run keeps that "
        "number. To use another, start a new run.",
        len(saved[0]),
    )
    return saved, len(saved[0])


def share_stream(probe: Probe, world: World, batch_size: int) -> Iterator[list[Any]]:
    """Yield this rank's batches of one pass, for evaluation."""
    peers = [world.rank]
    if world.size > 1:
        starts = [own[0].samples for own in _starts(probe, world, workers=0)]
        peers = [other for other, each in enumerate(starts) if each == starts[world.rank]]
    samples = Cursor(probe.data, seed=0).rest_of_epoch()
    batches = iter(lambda: list(islice(samples, batch_size)), [])
    yield from islice(batches, peers.index(world.rank), None, len(peers))


def is_shared(groups: Groups) -> bool:
    """Return whether all readers see one stream. Its order then doesn't depend on their number."""
    return all(group == 0 for own in groups for group in own)


def _group_readers(probe: Probe, world: World, workers: int) -> Groups:
    if world.size * max(1, workers) == 1:
        return [[0]]
    starts = _starts(probe, world, workers)
    hashes = [[start.samples for start in own] for own in starts]
    if idle := [rank for rank, own in enumerate(hashes) if not any(own)]:
        remedy = "Split it into more parts, or lower trainer.devices" if idle[0] else "Check it"
        raise InputError(f"dataset: the stream gives rank {idle[0]} no samples. {remedy}.")
    if not is_sharded(probe.data):
        _check_draws_differ(probe.data, [start for own in starts for start in own])
    distinct = list(dict.fromkeys(each for own in hashes for each in own if each))
    return [[distinct.index(each) if each else None for each in own] for own in hashes]


def _starts(probe: Probe, world: World, workers: int) -> list[list[Start]]:
    """Return each reader's start, by rank and worker. All ranks refuse a stream together."""

    def read(probe: Probe) -> list[list[Start]]:
        return world.together(lambda: [*read_ahead(probe, None, workers, world.device, probe.seed)])

    starts = read(probe)
    if not is_sharded(probe.data):
        _check_not_by_chance(probe, world, starts)
        return starts
    hashes = [start.samples for own in starts for start in own if start.samples]
    if len(set(hashes)) < len(hashes):  # its parts begin alike, or it splits only in one way
        return read(replace(probe, count=_SAMPLES_TO_OVERRULE))
    return starts


def _check_not_by_chance(probe: Probe, world: World, by_rank: list[list[Start]]) -> None:
    """Refuse a stream whose readers may see different samples without being given a part each."""
    starts = [start for own in by_rank for start in own]
    ranks_differ = len({own[0].samples for own in by_rank}) > 1
    groups = {start.samples for start in starts}
    groups_seeded_alike = {start.samples_seeded_alike for start in starts}
    if not all(start.repeats for start in starts):
        cause = "gives other samples each time, as with an unseeded shuffle"
    elif len(groups) > len(groups_seeded_alike):
        cause = "holds a random generator that is seeded differently on each rank"
    elif ranks_differ and not all(world.together(probe.is_built_alike)):
        cause = "has another order each time that it is constructed"
    else:
        return
    raise InputError(
        f"dataset: {type(probe.data).__name__} {cause}, so the launcher can't split it over "
        "ranks and workers, or tell whether it splits itself. If it does, give it the attribute "
        "is_sharded = True. Otherwise give its generator a fixed seed or draw from the global "
        "ones, or read it with trainer.devices=1 trainer.workers=1."
    )


def _check_draws_differ(data: object, starts: Sequence[Start]) -> None:
    """Refuse a stream whose parts draw the same numbers from copies of one generator.

    We can't seed that generator for each reader, as it may also decide the split.
    """
    draws = {start.samples: start.draws for start in starts}.values()
    if len(frozenset().union(*draws)) < sum(map(len, draws)):
        raise InputError(
            f"dataset: {type(data).__name__} splits itself, and its parts would all draw the same "
            "numbers from copies of the random generator that it holds. Draw from the global "
            "generators, or seed it by rank and worker in __iter__. If the parts are meant to "
            "draw alike, give it the attribute is_sharded = True."
        )


Positions = dict[tuple[int, int], Position]  # by rank and worker


@dataclass
class StreamState:
    """What a checkpoint keeps of a stream."""

    groups: Groups = field(default_factory=list)
    positions: Positions = field(default_factory=dict)
    workers: int | None = None  # of this launch, once its readers are grouped

    def merged(self, by_rank: list[Positions]) -> dict[str, Any]:
        """Return the state as plain values, from the positions of each rank's own readers."""
        every = {k: x for rank, own in enumerate(by_rank) for k, x in own.items() if k[0] == rank}
        if every and is_shared(self.groups):
            every = {(0, 0): _furthest(every)}
        return {"groups": self.groups, "positions": {k: vars(every[k]) for k in sorted(every)}}

    def load(self, saved: dict[str, Any]) -> None:
        self.groups, self.workers = saved["groups"], None
        self.positions = {reader: Position(**each) for reader, each in saved["positions"].items()}


class _PlacedBatch(NamedTuple):
    """A batch, after the three fields that give its place in the order of a rank's batches."""

    epoch: int
    progress: float  # within the epoch
    worker: int
    position: Position
    batch: Any


@dataclass
class StreamReader(IterableDataset[Any]):
    """Yields the batches of one reader. `in_order` joins those of a rank's readers."""

    data: Iterable[Any]
    collate: Collate
    seed: int
    batch_size: int
    rank: int
    state: StreamState
    _epoch: Any = field(default_factory=lambda: RawValue("q"))  # the rank's, for workers to read

    def __iter__(self) -> Iterator[Any]:
        worker = get_worker_info()
        try:
            yield from self._batches(worker.id if worker else 0)
        except Exception as error:
            yield from_worker(error)

    def in_order(self, results: Iterator[_PlacedBatch | None]) -> Generator[Any]:
        """Yield the workers' batches in a fixed order, and note their positions.

        A worker with a shorter part waits for the others, or it would repeat its samples.
        """
        groups = enumerate(self.state.groups[self.rank])
        queues = {worker: deque[_PlacedBatch]() for worker, group in groups if group is not None}

        def batches_of(worker: int) -> Iterator[_PlacedBatch]:
            while True:
                while not queues[worker]:
                    read = next(results)
                    if read is not None:
                        queues[read.worker].append(read)
                yield queues[worker].popleft()

        for read in heapq.merge(*map(batches_of, queues), key=lambda read: read[:3]):
            self._epoch.value = read.epoch
            self.state.positions[self.rank, read.worker] = read.position
            yield read.batch

    def _batches(self, worker: int) -> Iterator[_PlacedBatch | None]:
        groups, positions = self.state.groups, self.state.positions
        group = groups[self.rank][worker]
        if group is None:
            return
        readers = ((rank, other) for other in range(len(groups[0])) for rank in range(len(groups)))
        members = [(rank, other) for rank, other in readers if groups[rank][other] == group]
        cursor = Cursor(self.data, self.seed, group)
        batches_to_skip = members.index((self.rank, worker))
        if positions and is_shared(groups):
            cursor.go_to(_furthest(positions))
        elif own := positions.get((self.rank, worker)):
            cursor.go_to(own)
            batches_to_skip = len(members) - 1
        while True:
            cursor.skip(batches_to_skip * self.batch_size)
            samples, position = cursor.take(self.batch_size)
            batches_to_skip = len(members) - 1
            progress = cursor.read / len(members)
            yield _PlacedBatch(cursor.epoch, progress, worker, position, self.collate(samples))
            while cursor.epoch > self._epoch.value:  # Wait for the rank's other workers.
                yield None


def _furthest(positions: Positions) -> Position:
    return max(positions.values(), key=lambda position: (position.epoch, position.samples))
