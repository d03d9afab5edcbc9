"""Finds out how a stream is split among the ranks and their workers.

It may split itself by rank, by worker, by both or not at all. So the readers compare their first
samples, and those that see the same ones form a group, whose members take batches in turn. Samples
that differ show a split only if chance can't be the cause. Otherwise the stream must declare it.
"""

import logging
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from torch.utils.data import IterableDataset

from trainers.data.generators import generator_state, held_generators, seed_generators
from trainers.data.protocols import is_sharded
from trainers.data.streams.cursor import Cursor, digest, untouched
from trainers.data.workers import read_ahead
from trainers.errors import InputError
from trainers.world import World

log = logging.getLogger(__name__)

#: The group of each reader, by rank and then by worker. None is for one that gets no samples.
Groups = list[list[int | None]]

_SAMPLES_TO_COMPARE = 32
#: So many must be equal before readers are grouped though the stream says that it is sharded.
_SAMPLES_TO_OVERRULE = 2048
#: A shuffle of a few files may repeat by chance, so a stream that opens quickly is tried often.
_MOST_REPEATS, _SECONDS_TO_REPEAT = 4, 0.5


@dataclass(frozen=True)
class Start:
    """How the stream begins for one reader."""

    samples: str | None  # a hash of the first ones, or None if there are none
    #: Hashes of the states through which the stream's own generators went after its first sample.
    draws: frozenset[str] = frozenset()
    repeats: bool = True
    #: What `samples` is when the stream's own generators are seeded alike for all readers.
    samples_seeded_alike: str | None = None


@dataclass
class Probe(IterableDataset[Any]):
    """Each reader gives its `Start`."""

    data: Iterable[Any]
    seed: int
    count: int = _SAMPLES_TO_COMPARE

    def __iter__(self) -> Iterator[Any]:
        try:
            yield self.start()
        except InputError as error:
            yield error

    def start(self) -> Start:
        start = untouched(self._read)
        if is_sharded(self.data):
            return start
        alike = untouched(self._read_seeded_alike) if held_generators(self.data) else start
        return replace(start, repeats=self._repeats(start), samples_seeded_alike=alike.samples)

    def _read(self) -> Start:
        generators, samples, states = held_generators(self.data), [], []
        for sample in islice(Cursor(self.data, self.seed).rest_of_epoch(), self.count):
            samples.append(digest(sample))
            states.append({digest(generator_state(generator)) for generator in generators})
        if not samples:
            return Start(None)
        return Start(digest(samples), frozenset(set().union(*states) - states[0]))

    def _read_seeded_alike(self) -> Start:
        seed_generators(held_generators(self.data), self.seed)
        return self._read()

    def _repeats(self, start: Start) -> bool:
        deadline = time.monotonic() + _SECONDS_TO_REPEAT
        for _ in range(_MOST_REPEATS):
            if untouched(self._read).samples != start.samples:
                return False
            if time.monotonic() > deadline:
                break
        return True


def plan_readers(probe: Probe, world: World, workers: int, saved: Groups) -> tuple[Groups, int]:
    """The groups, and the workers of each rank. A stream that splits itself keeps its own."""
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
    log.warning("The stream splits itself, so it keeps its %d worker(s).", len(saved[0]))
    return saved, len(saved[0])


def share_stream(probe: Probe, world: World, batch_size: int) -> Iterator[list[Any]]:
    """This rank's batches of one pass, for evaluation."""
    peers = [world.rank]
    if world.size > 1:
        starts = [own[0].samples for own in _starts(probe, world, workers=0)]
        peers = [other for other, each in enumerate(starts) if each == starts[world.rank]]
    samples = Cursor(probe.data, seed=0).rest_of_epoch()
    batches = iter(lambda: list(islice(samples, batch_size)), [])
    yield from islice(batches, peers.index(world.rank), None, len(peers))


def is_shared(groups: Groups) -> bool:
    """Whether all readers see one stream, whose order then doesn't depend on their number."""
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
    every = [start for own in starts for start in own]
    if not is_sharded(probe.data):
        _check_not_by_chance(probe.data, every)
        return starts
    hashes = [start.samples for start in every if start.samples]
    if len(set(hashes)) < len(hashes):  # its parts begin alike, or it splits only in one way
        return read(replace(probe, count=_SAMPLES_TO_OVERRULE))
    return starts


def _check_not_by_chance(data: object, starts: Sequence[Start]) -> None:
    groups = {start.samples for start in starts}
    groups_seeded_alike = {start.samples_seeded_alike for start in starts}
    if not all(start.repeats for start in starts):
        cause = "gives other samples each time, as with an unseeded shuffle"
    elif len(groups) > len(groups_seeded_alike):
        cause = "holds a random generator that is seeded differently on each rank"
    else:
        return
    raise InputError(
        f"dataset: {type(data).__name__} {cause}, so the launcher can't split it over ranks and "
        "workers, or tell whether it splits itself. If it does, give it the attribute "
        "is_sharded = True. Otherwise give its generator a fixed seed or draw from the global "
        "ones, or read it with trainer.devices=1 trainer.workers=1."
    )


def _check_draws_differ(data: object, starts: Sequence[Start]) -> None:
    """Seeding the stream's generator for each reader is no remedy, as it may decide the split."""
    draws = {start.samples: start.draws for start in starts}.values()
    if len(frozenset().union(*draws)) < sum(map(len, draws)):
        raise InputError(
            f"dataset: {type(data).__name__} splits itself, and its parts would all draw the same "
            "numbers from copies of the random generator that it holds. Draw from the global "
            "generators, or seed it by rank and worker in __iter__. If the parts are meant to "
            "draw alike, give it the attribute is_sharded = True."
        )
