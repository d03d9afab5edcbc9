"""Delivers a run's values to a tracker, and repeats the calls that fail.

A remote tracker gets a process of its own. A thread would not do: it can't be stopped when a server
hangs, and HTTP clients draw their retry delays from the global random generator, which would change
what the training draws.
"""

import atexit
import gc
import logging
import math
import mmap
import multiprocessing
import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, MutableSequence, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from queue import Empty
from typing import Any, Protocol, cast, runtime_checkable
from urllib.parse import quote

import torch

from trainers.errors import InputError
from trainers.monitor.tracker import RunInfo, Tracker
from trainers.system.atomic_write import replace_file
from trainers.system.huge_pages import withheld_from_forks
from trainers.system.signals import STOP_SIGNALS, handle_stop_signals, stop_signals_blocked

log = logging.getLogger(__name__)

#: The methods of `Tracker` that take values, and what messages call those values.
VALUE_METHODS = {
    "log_metrics": "numbers",
    "log_text": "texts",
    "log_histogram": "histograms",
    "log_image": "pictures",
}
_LONGEST_PAUSE_SECONDS = 15
_EVENTS_IN_A_BATCH = 200
# How long the end of a launch waits. The first two add up to less than the 60 s that srun allows.
_SECONDS_FOR_VALUES = 40
_SECONDS_FOR_STATUS = 15
_SECONDS_FOR_AN_OUTAGE = 20
_SECONDS_FOR_OTHER_FAILURES = 2
_SECONDS_AFTER_A_KILL = 3
_SECONDS_BETWEEN_TRIES = 0.5
#: Further pictures are dropped, so that a long outage can't fill the memory.
_MAX_WAITING_PICTURES = 500


@runtime_checkable
class TakesBatches(Protocol):
    """A tracker that can take many events in one request, and so keeps up with a fast loop."""

    def log_events(self, events: Sequence[tuple[int, Mapping[str, float]]]) -> None: ...


@dataclass(eq=False)
class Call:
    """A call of one of the tracker's methods, with the history of its failures."""

    method: str
    arguments: tuple[Any, ...] = ()
    failures: int = 0
    failed_at: float = -math.inf

    @property
    def size(self) -> int:
        """The number of values in the call."""
        return len(self.arguments[1]) if self.method == "log_metrics" else 1

    def is_due(self, longest_pause: float) -> bool:
        """Return whether the pause after the last failure, which doubles each time, is over."""
        pause = 0.1 * 2 ** min(self.failures, 30)
        return time.monotonic() >= self.failed_at + min(pause, longest_pause)

    def split(self) -> list["Call"]:
        """Return a call for each value."""
        if self.size == 1:
            return [self]
        step, metrics = self.arguments
        return [Call(self.method, (step, {name: value})) for name, value in metrics.items()]


class Outbox:
    """Makes the calls to one tracker. No method raises, and none waits except inside the tracker.

    An exception doesn't tell whether the server is down or the value is at fault. The value is at
    fault if the tracker takes a later value of the same kind.

    Args:
        name: The tracker's name in messages.
        tracker: The tracker, which the first `send` starts.
        run: The argument of its `start`.
        delivered: Counts the values that the tracker has taken, in the order of `VALUE_METHODS`.
    """

    def __init__(
        self, name: str, tracker: Tracker, run: RunInfo, delivered: MutableSequence[int]
    ) -> None:
        self._name, self._tracker, self._delivered = name, tracker, delivered
        self._start = Call("start", (run,))
        self.is_started = False
        #: Whether `start` has raised an `InputError`, which no further try can cure.
        self.is_misconfigured = False
        self._queues: dict[str, deque[Call]] = {method: deque() for method in VALUE_METHODS}
        #: Calls that failed although the tracker took a later one. They hold up no other.
        self._refused: list[Call] = []
        self._warned: set[str] = set()

    @property
    def has_sent_numbers(self) -> bool:
        """Whether the tracker has taken every number that it doesn't refuse."""
        return self.is_started and not self._queues["log_metrics"]

    @property
    def is_empty(self) -> bool:
        return not self._refused and not any(self._queues.values())

    def add(self, call: Call) -> None:
        if not self.is_misconfigured:
            self._queues[call.method].append(call)

    def send(self, longest_pause: float = math.inf) -> None:
        """Make the new calls, and the failed ones whose pause is over."""
        pause = min(longest_pause, _LONGEST_PAUSE_SECONDS)
        if not self.is_started and not self.is_misconfigured and self._start.is_due(pause):
            self.is_started = self.attempt(self._start)
        if not self.is_started:
            return
        for queue in self._queues.values():
            if queue and (queue[0].is_due(pause) or not queue[-1].failures):
                self._send_in_order(queue)
        for call in [call for call in self._refused if call.is_due(longest_pause)]:
            if self.attempt(call):
                self._refused.remove(call)

    def attempt(self, call: Call) -> bool:
        """Make one call, and return whether it succeeded."""
        return self._attempt([call], lambda: getattr(self._tracker, call.method)(*call.arguments))

    def _send_in_order(self, queue: deque[Call]) -> None:
        while queue:
            if self._send_batch(queue):
                continue
            # Twice, so that a single dropped connection doesn't change the order.
            if self.attempt(queue[0]) or self.attempt(queue[0]):
                queue.popleft()
                continue
            queue.extendleft(reversed(queue.popleft().split()))
            passed = self._send_any(queue)
            if not passed:
                return
            # The server is up, so a call that fails now is at fault itself.
            while (call := queue.popleft()) is not passed:
                if not self.attempt(call):
                    self._refused += [part for part in call.split() if not self.attempt(part)]

    def _send_batch(self, queue: deque[Call]) -> bool:
        tracker, calls = self._tracker, list(islice(queue, _EVENTS_IN_A_BATCH))
        if len(calls) < 2 or calls[0].method != "log_metrics":
            return False
        if not isinstance(tracker, TakesBatches):
            return False
        if not self._attempt(calls, lambda: tracker.log_events([c.arguments for c in calls])):
            return False
        for _ in calls:
            queue.popleft()
        return True

    def _send_any(self, queue: deque[Call]) -> Call | None:
        """Try the new calls, or else the one that failed longest ago.

        Return the first to succeed.
        """
        new = [call for call in queue if not call.failures]
        candidates = new or [min(queue, key=lambda call: call.failed_at)]
        return next(filter(self.attempt, candidates), None)

    def _attempt(self, calls: list[Call], action: Callable[[], object]) -> bool:
        method = calls[0].method
        try:
            action()
        except Exception as error:  # a failing dashboard must not end the run
            calls[0].failures += 1
            calls[0].failed_at = time.monotonic()
            if method == "start" and isinstance(error, InputError):
                self.is_misconfigured = True
                log.warning("The tracker %s can't start: %s", self._name, error)
            elif method not in self._warned:
                self._warned.add(method)
                log.warning(
                    "The tracker %s failed in %s, and will try again: %r", self._name, method, error
                )
            return False
        if method in VALUE_METHODS:
            self._delivered[list(VALUE_METHODS).index(method)] += sum(call.size for call in calls)
        return True


class Delivery:
    """Calls a local tracker in this process."""

    def __init__(self, name: str, tracker: Tracker, run: RunInfo) -> None:
        self.name, self.tracker = name, tracker
        self._submitted = dict.fromkeys(VALUE_METHODS, 0)
        self._dropped_pictures = 0
        # In shared memory, so that the counts are known even if the tracker's process is killed.
        self._delivered = _shared_counters(len(VALUE_METHODS))
        self._is_closed = _shared_counters(1)
        self._outbox = Outbox(name, tracker, run, self._delivered)
        self._flush: Call | None = None
        self._position = run.directory / "trackers" / f"{quote(name, safe='')}.txt"

    def start(self, events: int) -> int:
        """Return how many of the `events` in metrics.jsonl need not be sent in this launch."""
        with suppress(OSError, ValueError):
            events = min(events, int(self._position.read_text()))
        self._save_position(events)
        self._begin()
        return events

    def implements(self, method: str) -> bool:
        """Return whether the tracker has its own version of this method."""
        own = getattr(self.tracker, method)
        return getattr(own, "__func__", own) is not getattr(Tracker, method)

    def log(self, method: str, *arguments: object) -> None:
        if not self.implements(method):
            return
        call = Call(method, arguments)
        self._submitted[method] += call.size
        if method == "log_image":
            waiting = self._undelivered()[method] - self._dropped_pictures
            if waiting > _MAX_WAITING_PICTURES:
                self._dropped_pictures += 1
                return
        self._submit(call)

    def flush(self, events: int) -> None:
        """Flush the tracker once it has this many events. A later launch won't resend them."""
        self._submit(Call("flush", (events,)))

    def close(self, status: str) -> None:
        """Begin to close the tracker. `wait` must follow."""
        self._outbox.send(longest_pause=0)
        self._flush_if_sent()
        if self._outbox.is_started and self._outbox.attempt(Call("close", (status,))):
            self._is_closed[0] = 1

    def wait(self) -> None:
        """Warn about the values that the tracker did not get."""
        missing = [
            f"{VALUE_METHODS[method]}: {n}" for method, n in self._undelivered().items() if n
        ]
        if not self._is_closed[0]:
            missing.append("the run's final status")
        if missing:
            log.warning(
                "Not delivered to the tracker %s: %s. All numbers are in metrics.jsonl.",
                self.name,
                ", ".join(missing),
            )

    def _begin(self) -> None:
        self._outbox.send()

    def _submit(self, call: Call) -> None:
        self._accept(call)
        self._outbox.send()
        self._flush_if_sent()

    def _accept(self, call: Call) -> None:
        if call.method == "flush":
            self._flush = call
        else:
            self._outbox.add(call)

    def _flush_if_sent(self) -> None:
        if self._flush and self._outbox.has_sent_numbers:
            (events,), self._flush = self._flush.arguments, None
            if self._outbox.attempt(Call("flush")):
                self._save_position(events)

    def _save_position(self, events: int) -> None:
        with suppress(OSError):  # at worst, the next launch sends some events again
            self._position.parent.mkdir(exist_ok=True)
            replace_file(self._position, f"{events}\n".encode())

    def _undelivered(self) -> dict[str, int]:
        counts = zip(VALUE_METHODS, self._delivered, strict=True)
        return {method: self._submitted[method] - delivered for method, delivered in counts}


class _Timeout(BaseException):
    """Interrupts a call that hangs. It is no `Exception`, which a client might catch."""


class RemoteDelivery(Delivery):
    """Calls a tracker in a forked process, so that the training never waits for a server."""

    def close(self, status: str) -> None:
        self._status.write(status.encode())
        self._submit(Call("close"))
        self._deadline = time.monotonic() + _SECONDS_FOR_VALUES

    def wait(self) -> None:
        self._join(self._deadline)
        self._join(self._deadline + _SECONDS_FOR_STATUS)
        self._process.kill()
        self._process.join()
        self._calls.close()
        super().wait()

    def _join(self, deadline: float) -> None:
        """Wait for the process. If it is still there at the deadline, interrupt its call."""
        # Polled, since the processes that a client starts may inherit the pipe that join() watches.
        while self._process.is_alive() and time.monotonic() < deadline:
            time.sleep(0.01)
        if self._process.is_alive():
            os.kill(cast(int, self._process.pid), signal.SIGALRM)

    def _begin(self) -> None:
        fork = multiprocessing.get_context("fork")
        self._calls: multiprocessing.Queue[Call] = fork.Queue()
        self._calls.cancel_join_thread()
        self._status = mmap.mmap(-1, 32)
        self._parent = os.getpid()
        self._process = fork.Process(target=self._serve, name=f"tracker {self.name}")
        with stop_signals_blocked(), withheld_from_forks():
            self._process.start()

    def _submit(self, call: Call) -> None:
        self._calls.put(call)

    # The methods below run in the tracker's process.

    def _serve(self) -> None:
        gc.freeze()  # a collection must not free the parent's CUDA memory
        torch.set_num_threads(1)  # OpenMP's threads don't survive a fork
        atexit._clear()  # the parent runs its own
        # A stop signal reaches every process of the job, but this one still has the end to report.
        handle_stop_signals(lambda _number, _frame: None)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        with suppress(_Timeout):
            signal.signal(signal.SIGALRM, _interrupt)
            threading.Thread(target=_exit_with_parent, args=(self._parent,), daemon=True).start()
            while self._receive():
                self._outbox.send()
                self._flush_if_sent()
            self._send_the_rest()
            signal.signal(signal.SIGALRM, signal.SIG_IGN)
        if self._outbox.is_started:
            self._flush_if_sent()
            self._send_status()
        atexit._run_exitfuncs()

    def _receive(self) -> bool:
        """Accept the calls that have arrived. Return whether more will come."""
        with suppress(Empty):
            call = self._calls.get(timeout=_SECONDS_BETWEEN_TRIES)
            while call.method != "close":
                self._accept(call)
                call = self._calls.get_nowait()
            return False
        return True

    def _send_the_rest(self) -> None:
        outbox, began = self._outbox, time.monotonic()
        while True:
            outbox.send(longest_pause=_SECONDS_BETWEEN_TRIES)
            if outbox.is_misconfigured or (outbox.is_started and outbox.is_empty):
                return
            is_up = outbox.has_sent_numbers
            patience = _SECONDS_FOR_OTHER_FAILURES if is_up else _SECONDS_FOR_AN_OUTAGE
            if time.monotonic() - began >= patience:
                return
            time.sleep(0.05)

    def _send_status(self) -> None:
        # A job that was killed has written no status.
        status = self._status[:].rstrip(b"\0").decode() or "failed"
        call = Call("close", (status,))
        for _ in range(5):
            if self._outbox.attempt(call):
                self._is_closed[0] = 1
                return
            time.sleep(_SECONDS_BETWEEN_TRIES)


def _shared_counters(count: int) -> MutableSequence[int]:
    """Return zeros in memory that a forked process shares with this one."""
    return cast(MutableSequence[int], memoryview(mmap.mmap(-1, 8 * count)).cast("q"))


def _exit_with_parent(parent: int) -> None:
    """When the job has been killed, allow this process a moment to report that, and kill it."""
    while os.getppid() == parent:
        time.sleep(0.1)
    signal.pthread_kill(cast(int, threading.main_thread().ident), signal.SIGALRM)
    time.sleep(_SECONDS_AFTER_A_KILL)
    os.kill(os.getpid(), signal.SIGKILL)


def _interrupt(_number: int, _frame: object) -> None:
    signal.signal(signal.SIGALRM, signal.SIG_IGN)
    raise _Timeout
