"""Holds the calls that a tracker has not taken yet, and repeats those that fail.

An exception doesn't tell whether the server is down or the value is at fault. What does tell is
whether the tracker takes a later value of the same kind.
"""

import logging
import math
import time
from collections import deque
from collections.abc import Callable, Mapping, MutableSequence, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, Protocol, runtime_checkable

from trainers.errors import InputError
from trainers.monitor.tracker import RunInfo, Tracker

log = logging.getLogger(__name__)

#: The methods of `Tracker` that take values, and what messages call those values.
KINDS = {
    "log_metrics": "numbers",
    "log_text": "texts",
    "log_histogram": "histograms",
    "log_image": "pictures",
}
_LONGEST_PAUSE_SECONDS = 15
_EVENTS_IN_A_BATCH = 200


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

    Args:
        name: The tracker's name in messages.
        tracker: The tracker, which the first `send` starts.
        run: The argument of its `start`.
        delivered: Counts the values that the tracker has taken, in the order of `KINDS`.
    """

    def __init__(
        self, name: str, tracker: Tracker, run: RunInfo, delivered: MutableSequence[int]
    ) -> None:
        self._name, self._tracker, self._delivered = name, tracker, delivered
        self._start = Call("start", (run,))
        self.is_started = False
        #: Whether `start` has raised an `InputError`, which no further try can cure.
        self.is_misconfigured = False
        self._queues: dict[str, deque[Call]] = {method: deque() for method in KINDS}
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
            if not (passed := self._send_any(queue)):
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
        """Try the new calls, or else the one that failed longest ago. Return the first to pass."""
        new = [call for call in queue if not call.failures]
        candidates = new or [min(queue, key=lambda call: call.failed_at)]
        return next(filter(self.attempt, candidates), None)

    def _attempt(self, calls: list[Call], action: Callable[[], object]) -> bool:
        method = calls[0].method
        try:
            action()
        except Exception as error:  # a dashboard is not worth a run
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
        if method in KINDS:
            self._delivered[list(KINDS).index(method)] += sum(call.size for call in calls)
        return True
