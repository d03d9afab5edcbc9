"""Reads an `IterableDataset` epoch after epoch, and finds its way back to a saved position."""

import copy
import hashlib
import io
import logging
import os
import pickle
import traceback
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, TypeVar

import torch

from trainers.data.protocols import SetsEpoch, Stateful
from trainers.data.workers import begin_child, forking
from trainers.errors import InputError
from trainers.offers import offers
from trainers.seeds import derive_seed, seed_globals

log = logging.getLogger(__name__)

T = TypeVar("T")


@dataclass(frozen=True)
class Position:
    """Just before the last sample that was read, so that reading it again proves the position."""

    epoch: int
    samples: int  # read in this epoch
    of_data: Any  # from `state_dict`
    of_iterator: Any
    last: str  # the hash of that sample
    first: str  # and of the stream's very first one


class Cursor:
    def __init__(self, data: Iterable[Any], seed: int, group: int = 0) -> None:
        self._data, self._seed, self._group = data, seed, group
        self._iterator: Iterator[Any] | None = None
        self.epoch, self.read, self._first = 0, 0, ""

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
            self.read, self._first = self.read + 1, self._first or digest(sample)
            yield sample

    def take(self, count: int) -> tuple[list[Any], Position]:
        samples = list(islice(self._endless(), count - 1))
        before = self.epoch, self.read, _state_of(self._data), _state_of(self._iterator)
        samples.append(next(self._endless()))
        return samples, Position(*before, digest(samples[-1]), self._first)

    def skip(self, count: int) -> None:
        for _ in islice(self._endless(), count):
            pass

    def go_to(self, position: Position) -> None:
        """By the quickest way that proves right.

        A state may leave out a shuffle buffer, and an epoch may depend on those before it.
        """
        has_state = position.of_data is not None or position.of_iterator is not None
        ways = [self._load] * has_state + [self._read_epoch] * bool(position.epoch)
        way = ways[0] if ways else self._read_all
        if ways and untouched(self._next_hash) == position.first:  # else no other way is better
            proven = (w for w in ways if untouched(partial(w, position)) == position.last)
            way = next(proven, self._read_all)
        name, self._first = type(self._data).__name__, position.first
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
        return digest(next(self._endless()))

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
        _give_state(self._data, of_data)
        seed_globals(derive_seed("stream", self._seed, self.epoch))
        self._iterator = iter(self._data)
        _give_state(self._iterator, of_iterator)
        return self._iterator


def first_samples(data: Iterable[Any], count: int, seed: int = 0) -> list[Any]:
    return untouched(lambda: list(islice(Cursor(data, seed).rest_of_epoch(), count)))


def untouched(action: Callable[[], T]) -> T:
    """Run it in a fork, since reading a stream may change or use up the object."""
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
    if isinstance(result := pickle.loads(answer), Exception):
        raise result
    return result


def digest(sample: Any) -> str:
    pickler = _ContentPickler(content := io.BytesIO())
    pickler.fast = True  # or the bytes would show which of two equal objects are the same one
    try:
        pickler.dump(sample)
    except (pickle.PicklingError, AttributeError, TypeError, ValueError) as error:
        raise InputError(f"dataset: a stream's samples must be picklable, but: {error}.") from error
    return hashlib.sha256(content.getvalue()).hexdigest()[:16]


def _answer(action: Callable[[], object], descriptor: int) -> None:
    try:
        begin_child()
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


def _give_state(owner: object, state: Any) -> None:
    if state is not None and offers(owner, Stateful):
        owner.load_state_dict(copy.deepcopy(state))
