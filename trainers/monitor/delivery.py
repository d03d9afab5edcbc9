"""Delivers a run's values to a tracker. A remote tracker gets a process of its own.

A thread would not do. It can't be stopped when a server hangs, and HTTP clients draw their retry
delays from the global random generator, which would change what the training draws.
"""

import atexit
import gc
import logging
import mmap
import multiprocessing
import os
import queue
import signal
import threading
import time
from collections.abc import MutableSequence
from contextlib import suppress
from typing import cast
from urllib.parse import quote

import torch

from trainers.atomic_write import replace_file
from trainers.huge_pages import withheld_from_forks
from trainers.monitor.outbox import KINDS, Call, Outbox
from trainers.monitor.tracker import RunInfo, Tracker
from trainers.stopping import STOP_SIGNALS, handle_stop_signals, stop_signals_blocked

log = logging.getLogger(__name__)

# At the end of a launch. The sum of the first two stays below the 60 s that srun waits for a node.
_SECONDS_FOR_VALUES = 40
_SECONDS_FOR_STATUS = 15
_SECONDS_FOR_AN_OUTAGE = 20
_SECONDS_FOR_OTHER_FAILURES = 2
_SECONDS_AFTER_A_KILL = 3
_SECONDS_BETWEEN_TRIES = 0.5
#: Bounds the memory that a long outage takes.
_MAX_WAITING_PICTURES = 500


class Delivery:
    """Calls a local tracker in this process."""

    def __init__(self, name: str, tracker: Tracker, run: RunInfo) -> None:
        self.name, self.tracker = name, tracker
        self._given = dict.fromkeys(KINDS, 0)
        self._dropped_pictures = 0
        # In shared memory, so that the counts are known even if the tracker's process is killed.
        self._delivered = _shared_counters(len(KINDS))
        self._closes = _shared_counters(1)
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

    def takes(self, method: str) -> bool:
        """Return whether the tracker has its own version of this method."""
        own = getattr(self.tracker, method)
        return getattr(own, "__func__", own) is not getattr(Tracker, method)

    def log(self, method: str, *arguments: object) -> None:
        if not self.takes(method):
            return
        call = Call(method, arguments)
        self._given[method] += call.size
        if method == "log_image":
            waiting = self._undelivered()[method] - self._dropped_pictures
            if waiting > _MAX_WAITING_PICTURES:
                self._dropped_pictures += 1
                return
        self._hand_over(call)

    def flush(self, events: int) -> None:
        """Once the tracker has these events, note that a later launch need not send them."""
        self._hand_over(Call("flush", (events,)))

    def close(self, status: str) -> None:
        """Begin to close the tracker. `wait` must follow."""
        self._outbox.send(longest_pause=0)
        self._flush_if_sent()
        if self._outbox.is_started and self._outbox.attempt(Call("close", (status,))):
            self._closes[0] += 1

    def wait(self) -> None:
        """Say what the tracker did not get."""
        missing = [f"{KINDS[method]}: {n}" for method, n in self._undelivered().items() if n]
        if not self._closes[0]:
            missing.append("the run's final status")
        if missing:
            log.warning(
                "Not delivered to the tracker %s: %s. All numbers are in metrics.jsonl.",
                self.name,
                ", ".join(missing),
            )

    def _begin(self) -> None:
        self._outbox.send()

    def _hand_over(self, call: Call) -> None:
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
        counts = zip(KINDS, self._delivered, strict=True)
        return {method: self._given[method] - delivered for method, delivered in counts}


class _TimeIsUp(BaseException):
    """Interrupts a call that hangs. It is no `Exception`, which a client might catch."""


class RemoteDelivery(Delivery):
    """Calls a tracker in a forked process, so that the training never waits for a server."""

    def close(self, status: str) -> None:
        self._status.write(status.encode())
        self._hand_over(Call("close"))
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

    def _hand_over(self, call: Call) -> None:
        self._calls.put(call)

    # The methods below run in the tracker's process.

    def _serve(self) -> None:
        gc.freeze()  # a collection must not free the parent's CUDA memory
        torch.set_num_threads(1)  # OpenMP's threads don't survive a fork
        atexit._clear()  # the parent runs its own
        # A stop signal reaches every process of the job, but this one still has the end to report.
        handle_stop_signals(lambda _number, _frame: None)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        with suppress(_TimeIsUp):
            signal.signal(signal.SIGALRM, _interrupt)
            threading.Thread(target=_end_with, args=(self._parent,), daemon=True).start()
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
        with suppress(queue.Empty):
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
        # A job that was killed has written none.
        status = self._status[:].rstrip(b"\0").decode() or "failed"
        call = Call("close", (status,))
        for _ in range(5):
            if self._outbox.attempt(call):
                self._closes[0] += 1
                return
            time.sleep(_SECONDS_BETWEEN_TRIES)


def _shared_counters(count: int) -> MutableSequence[int]:
    """Return zeros in memory that a forked process shares with this one."""
    return cast(MutableSequence[int], memoryview(mmap.mmap(-1, 8 * count)).cast("q"))


def _end_with(parent: int) -> None:
    """When the job has been killed, allow this process a moment to report that, and kill it."""
    while os.getppid() == parent:
        time.sleep(0.1)
    signal.pthread_kill(cast(int, threading.main_thread().ident), signal.SIGALRM)
    time.sleep(_SECONDS_AFTER_A_KILL)
    os.kill(os.getpid(), signal.SIGKILL)


def _interrupt(_number: int, _frame: object) -> None:
    signal.signal(signal.SIGALRM, signal.SIG_IGN)
    raise _TimeIsUp
