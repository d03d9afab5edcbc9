"""The signs of life that a rank leaves in shared memory, for a watchdog in another process.

Only another process can see a hang in C code that holds the GIL. Until `connect` is called, the
functions here write to memory that nobody reads.
"""

import faulthandler
import math
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator, MutableSequence
from contextlib import contextmanager
from typing import Any, NamedTuple

#: Makes a process write its Python stacks. Any other process ignores this signal.
STACK_SIGNAL = signal.SIGURG
_SECONDS_BETWEEN_TICKS = 0.2


class Heartbeat(NamedTuple):
    """The values that one rank shares, in their order in memory."""

    pid: float = 0
    beats: float = 0  # grows with each step, batch or line of output
    ticks: float = 0  # grows unless a thread keeps the GIL
    step_seconds: float = 0  # how long the last step took; 0 outside the steps, and in the first
    saves: float = 0  # how many are under way
    collectives: float = 0  # how many exchanges with the other ranks this one has begun


_PID, _BEATS, _TICKS, _STEP_SECONDS, _SAVES, _COLLECTIVES = range(len(Heartbeat._fields))
_values: MutableSequence[float] = list(Heartbeat())
_stacks: int | None = None
_main_thread: int | None = None
_last_step_seconds = 0.0
_saves_lock = threading.Lock()
_counters: list[Callable[[], float]] = []


def connect(values: MutableSequence[float], stacks: int) -> None:
    """Share this rank's `Heartbeat` in `values`, and write its stacks to a file descriptor."""
    global _values, _stacks, _main_thread
    _values, _stacks, _main_thread = values, stacks, threading.get_native_id()
    faulthandler.register(STACK_SIGNAL, stacks)  # forked processes inherit this
    values[_PID] = os.getpid()
    threading.Thread(target=_tick, name="heartbeat", daemon=True).start()


def is_watched() -> bool:
    return _stacks is not None


def beat() -> None:
    _values[_BEATS] += 1


def begin_step() -> None:
    _values[_STEP_SECONDS] = _last_step_seconds


def end_step(seconds: float) -> None:
    global _last_step_seconds
    _last_step_seconds, _values[_STEP_SECONDS] = seconds, 0
    _values[_BEATS] += 1


def note_output() -> None:
    """Count output as progress, but not in a step or from the background, where it is a retry's."""
    if not _values[_STEP_SECONDS] and threading.get_native_id() == _main_thread:
        beat()


@contextmanager
def saving() -> Iterator[None]:
    """Mark work that a stop signal must not cut short. Any thread may do this."""
    with _saves_lock:
        _values[_SAVES] += 1
    try:
        yield
    finally:
        with _saves_lock:
            _values[_SAVES] -= 1
        beat()


def name_reader(name: str) -> None:
    """Tell the watchdog that this forked process reads data, and what to call it."""
    if _stacks is not None:
        os.write(_stacks, f"Reader {os.getpid()}: {name}\n".encode())


def count_collectives(backend: Any) -> None:
    """Share how many exchanges a process group's backend has begun. A stuck rank has the fewest."""
    _counters.append(backend._get_sequence_number_for_group)


def leave() -> None:
    """Note that this rank has done its part, and so is behind no other."""
    _counters[:] = [lambda: math.inf]


def _tick() -> None:
    while True:
        _values[_TICKS] += 1
        _values[_COLLECTIVES] = sum(count() for count in _counters)
        time.sleep(_SECONDS_BETWEEN_TICKS)
