"""Random numbers as pure functions of keys such as (seed, step, sample index).

Nothing here has state, so a resumed run draws the same numbers as an unbroken one.
"""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum, auto

import numpy as np
import torch
from numpy.typing import NDArray

Keys = NDArray[np.uint64]


class Purpose(IntEnum):
    """Keeps apart the numbers that are drawn for different purposes. Add new ones at the end."""

    WEIGHTS = auto()
    ORDER = auto()
    SAMPLE = auto()
    FORWARD = auto()
    SHAPE = auto()
    VARIATION = auto()
    SPLIT = auto()
    PAIRS = auto()
    BATCHES = auto()
    MASKS = auto()
    DRAWS = auto()


def derive(*parts: int | NDArray[np.integer]) -> Keys:
    """Hash integers, or arrays of them elementwise, with SplitMix64's finaliser."""
    keys = np.zeros(1, dtype=np.uint64)
    for part in parts:
        keys = keys + np.asarray(part).astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
        keys = (keys ^ (keys >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        keys = (keys ^ (keys >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        keys ^= keys >> np.uint64(31)
    return keys


def derive_seed(*keys: int | str) -> int:
    """Hash the keys to a single seed. It is faster than `derive`, which calls NumPy."""
    digest = hashlib.blake2b(" ".join(map(str, keys)).encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 2


def signed_uniform(keys: Keys, count: int) -> torch.Tensor:
    """Return a row of `count` numbers in [-1, 1) for each key."""
    bits = derive(keys[:, None], np.arange(count)) >> np.uint64(40)
    return torch.from_numpy(bits.astype(np.float32)) / 2**23 - 1


def seed_globals(key: int | np.uint64, device: torch.device | None = None) -> None:
    """Seed the generators that dropout and users' own code draw from."""
    seed = int(key)
    random.seed(seed)
    np.random.seed(seed >> 32)
    torch.default_generator.manual_seed(seed)
    if device is not None and device.type == "cuda":
        torch.cuda.manual_seed(seed)


@contextmanager
def globals_kept() -> Iterator[None]:
    """Restore the CPU's global generators afterwards, so that reading data changes no draw."""
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])
