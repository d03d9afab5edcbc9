"""Seeds the random generators for each sample: the global ones, and those that a data set holds.

Left alone, each loader worker would get a copy of a held generator and repeat the others' draws,
and a resume would start it over.
"""

import gc
import logging
import random
import sysconfig
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from types import (
    CodeType,
    FrameType,
    FunctionType,
    MethodDescriptorType,
    MethodType,
    ModuleType,
    WrapperDescriptorType,
)
from typing import Any, Generic, TypeGuard

import numpy as np
import torch
from torch.utils.data import Dataset

from trainers.data.read_errors import note_sample, sample_name
from trainers.seeds import Keys, derive_seed, seed_globals

RandomGenerator = random.Random | np.random.RandomState | np.random.BitGenerator | torch.Generator

_HOLD_NO_GENERATOR = (
    *(MethodDescriptorType, WrapperDescriptorType),
    *(str, bytes, int, float, type(None), np.ndarray, np.generic, torch.Tensor),
    *(ModuleType, CodeType, FrameType, logging.Logger, random.SystemRandom),
)
_GLOBAL = (vars(random)["_inst"], vars(np.random.mtrand)["_rand"], torch.default_generator)
_OUR_FOLDER = Path(__file__).parents[1]
#: A longer container holds a data set's samples, which would take seconds to search.
_LONG_CONTAINER = 256
#: More generators are seeded once for each batch, since each takes up to 10 microseconds.
_MOST_FOR_EACH_SAMPLE = 16
#: The functions that read a global generator's seed or state, and leave it unchanged.
_STATE_GETTERS = frozenset({"initial_seed", "get_rng_state", "fork_rng", "get_state", "getstate"})

_in_use: ContextVar[Sequence[RandomGenerator]] = ContextVar("generators", default=())


class SampleReader:
    """Reads samples as if each one were seeded, but saves the seeding while none of them draws.

    Seeding takes longer than reading a sample from a tensor. So a batch is seeded once, and the
    generators are checked afterwards. If one has moved, the batch is read again with a seed for
    each sample, and so is every later batch.
    """

    def __init__(self, data: Any, seed_each: bool = True) -> None:
        self._data, self._seed_each, self._is_first_batch = data, seed_each, True

    def read(self, indices: list[int], keys: Keys) -> list[Any]:
        samples: list[Any] = []
        try:
            self._read_into(samples, indices, keys)
        except Exception as error:
            note_sample(error, f"sample {sample_name(self._data, indices[len(samples)])}")
            raise
        return samples

    def _read_into(self, samples: list[Any], indices: list[int], keys: Keys) -> None:
        data = self._data
        if not self._seed_each and len(indices) > 1:
            # The last sample is always seeded, since `collate` goes on with its generators. Most
            # data sets that draw do so in their very first sample, which needs no second read.
            count = 1 if self._is_first_batch else len(indices) - 1
            seed_globals(keys[0])
            samples.extend(data[index] for index in indices[:count])
            self._seed_each, self._is_first_batch = _has_drawn_since(keys[0]), False
            if self._seed_each and count > 1:
                samples.clear()
        for position in range(len(samples), len(indices)):
            seed_sample(keys[position])
            samples.append(data[indices[position]])


def _has_drawn_since(key: np.uint64) -> bool:
    """Return whether any global generator has moved since they were seeded with this key."""

    def states() -> tuple[float, float, bytes]:
        # Drawing the next number is many times faster than asking Python or NumPy for the state.
        return random.random(), np.random.random(), torch.get_rng_state().numpy().tobytes()

    now = states()
    seed_globals(key)
    return now != states()


def seed_sample(key: int | np.uint64) -> None:
    """Seed the global generators, and those that `seeded_by_sample` was given."""
    seed_globals(key)
    seed_generators(_in_use.get(), key)


@contextmanager
def seeded_by_sample(
    generators: Sequence[RandomGenerator], batch_key: int | np.uint64
) -> Iterator[None]:
    """Let `seed_sample` seed these generators too, while one batch is read."""
    if len(generators) > _MOST_FOR_EACH_SAMPLE:
        seed_generators(generators, batch_key)
        generators = ()
    token = _in_use.set(generators)
    try:
        yield
    finally:
        _in_use.reset(token)


def seed_generators(generators: Sequence[RandomGenerator], key: int | np.uint64) -> None:
    """Give each generator a seed of its own, which follows from the key."""
    for number, generator in enumerate(generators):
        seed = derive_seed("generator", int(key), number)
        if isinstance(generator, torch.Generator):
            generator.manual_seed(seed)
        elif isinstance(generator, np.random.BitGenerator):
            generator.state = type(generator)(seed).state
        elif isinstance(generator, np.random.RandomState):
            generator.seed(divmod(seed, 2**32))
        else:
            generator.seed(seed)


def generator_state(generator: RandomGenerator) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    if isinstance(generator, np.random.BitGenerator):
        return generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state()
    return generator.getstate()


def held_generators(data: object, collate: object = None) -> list[RandomGenerator]:
    """Return the generators, other than the global ones, that reading a batch may draw from.

    Their order depends only on where they are held, so it is the same in every process.
    """
    return [thing for thing in _reachable(data, collate) if _can_be_seeded(thing)]


def reads_generator_state(data: object) -> bool:
    """Return whether a data set's code may use a generator without moving it.

    One example is `np.random.default_rng(torch.initial_seed() + index)`.
    """
    codes = (thing.__code__ for thing in _reachable(data) if isinstance(thing, FunctionType))
    return any(
        _STATE_GETTERS.intersection(_names_in(code))
        for code in codes
        if _is_user_code(code.co_filename) or code.co_name in ("__getitem__", "__call__", "forward")
    )


def _reachable(data: object, collate: object = None) -> Iterator[object]:
    """Yield the objects, classes and functions that reading a batch may use."""
    seen: dict[int, object] = {id(generator): generator for generator in _GLOBAL}
    waiting = [*_used_by(collate), data]
    while waiting:
        thing = waiting.pop()
        if isinstance(thing, _HOLD_NO_GENERATOR) or id(thing) in seen:
            continue
        if isinstance(thing, MethodType) and thing == collate:
            continue  # the data may hold it too, and it leads to the whole task with its model
        seen[id(thing)] = thing
        yield thing
        if not _can_be_seeded(thing):
            waiting.extend(_parts_of(thing))


def _can_be_seeded(thing: object) -> TypeGuard[RandomGenerator]:
    if isinstance(thing, np.random.RandomState):  # other kinds are seeded via their BitGenerator
        return thing.get_state(legacy=False)["bit_generator"] == "MT19937"
    return isinstance(thing, RandomGenerator)


def _parts_of(thing: object) -> Iterable[object]:
    if thing is Generic or type(thing).__module__ == "typing":
        return []  # Their caches lead to every generic class in the process.
    if isinstance(thing, FunctionType):
        return [thing.__closure__, thing.__defaults__, thing.__kwdefaults__, *_globals_of(thing)]
    if isinstance(thing, type):
        return [*vars(thing).values(), *thing.__bases__]
    if type(thing) is dict and "__builtins__" in thing:  # the globals of a compiled function
        return []
    parts = gc.get_referents(thing)
    if isinstance(thing, list | tuple | dict | set | deque) and len(thing) > _LONG_CONTAINER:
        kinds = set(filter(_may_draw, set(map(type, parts))))
        return [part for part in parts if type(part) in kinds] if kinds else []
    return parts


def _may_draw(kind: type) -> bool:
    """Return whether this is a class of data sets, transforms or generators, not of samples."""
    is_transform = any("__call__" in vars(base) for base in kind.__mro__)
    return is_transform or issubclass(kind, Dataset | RandomGenerator | np.random.Generator)


def _globals_of(function: FunctionType) -> list[object]:
    """Return the globals that a user's function names, also those of a module that it imports."""
    if not _is_user_code(function.__code__.co_filename):
        return []
    names = _names_in(function.__code__)
    values = _named(function.__globals__, names)
    for module in [value for value in values if isinstance(value, ModuleType)]:
        if _is_user_code(vars(module).get("__file__")):
            values += _named(vars(module), names)
    return values


def _used_by(collate: object) -> list[object]:
    """Return what a task's `collate` uses. The task's other generators may belong to its model."""
    if not isinstance(collate, MethodType):
        return [collate]
    task, used = collate.__self__, [collate.__func__]
    namespaces = [vars(owner) for owner in (task, *type(task).__mro__)]
    if isinstance(task, torch.nn.Module):  # a transform may be a module
        namespaces.append({name: x for name, x in task.named_children() if name != "model"})
    for function in used:  # grows by the methods that it calls
        if isinstance(function, FunctionType):
            for namespace in namespaces:
                members = _named(namespace, _names_in(function.__code__))
                used += [x for x in members if not any(x is other for other in used)]
    return list(used)


def _names_in(code: CodeType) -> list[str]:
    inner = (each for each in code.co_consts if isinstance(each, CodeType))
    return [*code.co_names, *(name for each in inner for name in _names_in(each))]


def _named(namespace: Mapping[str, Any], names: Iterable[str]) -> list[Any]:
    return [namespace[name] for name in names if name in namespace]


@cache
def _is_user_code(file: str | None) -> bool:
    """Return whether a file is neither Python's, an installed library's nor ours."""
    if file is None or file.startswith("<frozen"):
        return False
    path = Path(file)
    if {"site-packages", "dist-packages"}.intersection(path.parts):
        return False
    return not (
        path.is_relative_to(sysconfig.get_path("stdlib")) or path.is_relative_to(_OUR_FOLDER)
    )
