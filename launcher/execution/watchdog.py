"""Tells a job that hangs from one that is slow, and finds the process that is stuck.

A job makes progress while any of its ranks takes a step, reads a batch, prints, moves data or
takes more memory. Time in which the watchdog itself is suspended doesn't count.
"""

import mmap
import os
import tempfile
import time
from collections.abc import MutableSequence
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import NamedTuple, Protocol, cast

from launcher.job.job import Outcome
from trainers.duration import Duration
from trainers.system import heartbeat
from trainers.system.heartbeat import Heartbeat

#: Outside the steps, a job that keeps a core busy may be compiling or in a long computation, which
#: looks just like an endless loop. It gets this many times the usual limit.
_COMPUTING_FACTOR = 10
#: A step may always take this many times as long as the one before it.
_STEP_FACTOR = 3
#: The limit after a stop signal, except while the job saves.
_SECONDS_AFTER_STOP = 30
#: Another node whose rank is behind has this long to say so, before this node ends the job.
_SECONDS_FOR_OTHER_NODE = 30
#: Threads that only poll or log stay well below these.
_BUSY_SHARE_OF_CORE, _BUSY_BYTES_PER_SECOND, _MEMORY_GROWTH = 0.05, 2**15, 2**20
_LOOKS_PER_LIMIT = 10
_MOST_RANKS_SHOWN = 3
_HEARTBEAT_BYTES = 8 * len(Heartbeat._fields)


class HeartbeatFile:
    """A nameless file with the heartbeats of a node's ranks, followed by any stacks they write."""

    def __init__(self, ranks: int) -> None:
        self._ranks = ranks
        with tempfile.TemporaryFile("a+b", buffering=0) as file:
            file.write(bytes(ranks * _HEARTBEAT_BYTES) + b"\n")
            # Unlike a bare descriptor, this can be sent to another process.
            self._file = Connection(os.dup(file.fileno()))

    def connect(self, local_rank: int) -> None:
        """Make this process the rank with this number on its node."""
        heartbeat.connect(self.map()[local_rank], os.dup(self.fileno()))

    def map(self) -> list[MutableSequence[float]]:
        """Return the shared memory that holds the values of each rank's `Heartbeat`."""
        memory = memoryview(mmap.mmap(self.fileno(), self._ranks * _HEARTBEAT_BYTES))
        starts = range(0, len(memory), _HEARTBEAT_BYTES)
        parts = [memory[start : start + _HEARTBEAT_BYTES].cast("d") for start in starts]
        return cast(list[MutableSequence[float]], parts)

    def fileno(self) -> int:
        return self._file.fileno()


class NodeState(NamedTuple):
    """What the watchdog of one node tells the others."""

    progress: float = 0  # grows while the node makes progress
    computing: int = 0  # grows while it computes outside the steps
    step_seconds: float = 0
    is_saving: bool = False
    blocks_saves: bool = False  # a step keeps the GIL from the thread that writes a checkpoint
    stop_signal: int = 0
    fewest_collectives: float = 0
    most_collectives: float = 0


class Nodes(Protocol):
    """A node's connection to the other nodes of its job."""

    rank: int

    def exchange(self, own: NodeState) -> list[NodeState]:
        """Share this node's state, and return the latest of each node."""


class _Usage(NamedTuple):
    """What a rank and the processes that it has started have used so far."""

    time: float
    cpu_seconds: float
    bytes_moved: int
    peak_memory: int
    ticks: float


class Watchdog:
    """Watches the ranks of one node. Call `check` every `interval` seconds, or more often."""

    def __init__(self, timeout: str, ranks: int = 1, nodes: Nodes | None = None) -> None:
        """Make the file that the ranks must connect to.

        Args:
            timeout: The value of `trainer.timeout`.
            ranks: The number of ranks on each node.
            nodes: The connection to the other nodes, if there are any.
        """
        self.file = HeartbeatFile(ranks)
        #: The owner sets this when the job has been asked to stop.
        self.stop_signal = 0
        self._timeout, self._seconds = timeout, float(Duration.parse(timeout).amount)
        self.interval = min(1.0, self._seconds / _LOOKS_PER_LIMIT)
        self._others, self._node = nodes, nodes.rank if nodes else 0
        self._shared = self.file.map()
        self._last_check = time.monotonic()
        self._nodes = [NodeState()]
        self._signs_of_progress = self._signs_of_computing = 0
        self._usage: dict[int, _Usage] = {}  # by process id
        self._ranks = [Heartbeat()] * ranks  # as they were at the last check
        # The seconds since the last beat or look at the processes here, since progress on any
        # node, since progress or computing, and since a stop signal.
        self._unmeasured = self._stalled = self._idle = self._stopping = 0.0

    def check(self) -> Outcome | None:
        """Return the outcome with which the job must be ended, if it hangs."""
        now = time.monotonic()
        if now - self._last_check < self.interval:
            return None
        elapsed, self._last_check = min(now - self._last_check, 2 * self.interval), now
        ranks = [Heartbeat(*values) for values in self._shared]
        own = self._own_state(ranks, elapsed)
        before, self._nodes = self._nodes, self._others.exchange(own) if self._others else [own]
        self._run_clocks(before, elapsed)

        # The node with the rank that is furthest behind knows the cause, and so speaks first.
        is_ahead = own.fewest_collectives > min(x.fewest_collectives for x in self._nodes)
        delay = _SECONDS_FOR_OTHER_NODE if is_ahead else 0
        overdue = max(
            self._idle - self._limit,
            self._stalled - _COMPUTING_FACTOR * self._limit,
            self._stopping - _COMPUTING_FACTOR * max(self._seconds, self._limit),
        )
        if overdue < delay:
            return None
        return self._blame_other_node() if is_ahead else self._blame_own_ranks(ranks)

    @property
    def _signal(self) -> int:
        return max(node.stop_signal for node in self._nodes)

    @property
    def _is_saving(self) -> bool:
        nodes = self._nodes
        return any(x.is_saving for x in nodes) and not any(x.blocks_saves for x in nodes)

    @property
    def _limit(self) -> float:
        """The seconds for which the job may be idle."""
        limit = self._seconds
        if self._signal and not self._is_saving:
            limit = min(limit, _SECONDS_AFTER_STOP)
        return max(limit, *(_STEP_FACTOR * node.step_seconds for node in self._nodes))

    def _own_state(self, ranks: list[Heartbeat], elapsed: float) -> NodeState:
        before, self._ranks = self._ranks, ranks
        beats = sum(rank.beats for rank in ranks)
        self._unmeasured += elapsed
        if beats != sum(rank.beats for rank in before):
            self._unmeasured, self._usage = 0, {}
        elif self._unmeasured >= self._limit / _LOOKS_PER_LIMIT:  # never, in most jobs
            self._unmeasured = 0
            self._look_at_processes(ranks)
        collectives = [rank.collectives for rank in ranks]
        return NodeState(
            beats + self._signs_of_progress,
            self._signs_of_computing,
            max(rank.step_seconds for rank in ranks),
            any(rank.saves for rank in ranks),
            any(x.step_seconds and x.ticks == y.ticks for x, y in zip(ranks, before, strict=True)),
            self.stop_signal,
            min(collectives),
            max(collectives),
        )

    def _run_clocks(self, before: list[NodeState], elapsed: float) -> None:
        self._idle += elapsed
        self._stalled += elapsed
        if self._signal and not self._is_saving:
            self._stopping += elapsed
        has_progressed = sum(x.progress for x in before) != sum(x.progress for x in self._nodes)
        # A stop signal shortens the limit, which then counts from the signal.
        if has_progressed or self._signal != max(x.stop_signal for x in before):
            self._idle = self._stalled = 0
        if sum(x.computing for x in before) != sum(x.computing for x in self._nodes):
            self._idle = 0

    def _look_at_processes(self, ranks: list[Heartbeat]) -> None:
        """Count the signs of progress and of computing that the operating system gives."""
        import psutil  # slow to import, and few jobs get here

        states = []
        for rank in ranks:
            if not rank.pid:  # it is still importing torch
                self._signs_of_computing += 1
                continue
            with suppress(psutil.Error):
                process = psutil.Process(int(rank.pid))
                if self._signal:
                    process.resume()  # a suspended rank can't save
                states.append(process.status())
                self._compare_usage(rank)
        # One suspended rank holds up the others. If all are, someone has paused the job.
        is_paused = not self._others and set(states) == {psutil.STATUS_STOPPED}
        if not self._signal and (is_paused or psutil.STATUS_TRACING_STOP in states):
            self._signs_of_progress += 1

    def _compare_usage(self, rank: Heartbeat) -> None:
        now = _usage_of(rank)
        before = self._usage.get(int(rank.pid), now)
        seconds = now.time - before.time
        has_grown = now.peak_memory > before.peak_memory + _MEMORY_GROWTH
        self._usage[int(rank.pid)] = (
            now if has_grown else now._replace(peak_memory=before.peak_memory)
        )
        if has_grown or now.bytes_moved - before.bytes_moved > _BUSY_BYTES_PER_SECOND * seconds:
            self._signs_of_progress += 1
        # Being busy says nothing in a step, since a process that waits for its GPU spins.
        is_busy = now.cpu_seconds - before.cpu_seconds > _BUSY_SHARE_OF_CORE * seconds
        if is_busy and not rank.step_seconds and now.ticks > before.ticks:
            self._signs_of_computing += 1

    def _blame_own_ranks(self, ranks: list[Heartbeat]) -> Outcome | None:
        """Name the ranks that the others wait for. Return None if they are rightly waiting."""
        from launcher.execution.stacks import Stuck, stuck_in_rank

        fewest, size = min(rank.collectives for rank in ranks), len(ranks) * len(self._nodes)
        numbered = enumerate(ranks, start=self._node * len(ranks))
        behind = [(number, rank) for number, rank in numbered if rank.collectives == fewest]
        stuck = []
        for number, rank in behind:
            name = f"rank {number}" if size > 1 else "the job"
            pid = int(rank.pid)
            stuck += stuck_in_rank(pid, name, self.file.fileno()) if pid else [Stuck(name, [])]
        if not stuck:  # they have just ended
            return None
        # If none of them holds the lock, another job does, as it builds an index or downloads.
        waits_for_other_job = all(process.waits_for_file_lock for process in stuck)
        is_debugged = any(process.is_in_debugger for process in stuck)
        if not self._signal and (waits_for_other_job or is_debugged):
            self._signs_of_progress += 1
            return None
        suspended = [process for process in stuck if process.was_suspended]
        stuck = suspended or sorted(stuck, key=lambda process: process.waits_for_file_lock)
        shown = stuck[:_MOST_RANKS_SHOWN]
        who = " and ".join(process.place for process in shown)
        if len(stuck) > len(shown):
            who += f" and {len(stuck) - len(shown)} more,"
        is_tie = size > 1 and all(node.most_collectives == fewest for node in self._nodes)
        note = ""
        if is_tie and not suspended:
            note = " No rank is ahead of another, so any of them may be the cause."
        return self._outcome(who, note, "".join(process.format() for process in shown))

    def _blame_other_node(self) -> Outcome:
        counts = [node.fewest_collectives for node in self._nodes]
        first = counts.index(min(counts)) * len(self._shared)
        return self._outcome(f"the node of rank {first}, which doesn't answer,", "", "")

    def _outcome(self, who: str, note: str, stacks: str) -> Outcome:
        if self._signal:
            error = f"Killed after a stop signal, since {who} didn't stop in time.{note}"
            return Outcome("interrupted", 128 + self._signal, error, stacks or None)
        error = (
            f"trainer.timeout={self._timeout}: {who} made no progress for "
            f"{self._stalled:.0f} seconds.{note} If it is slow and not stuck, raise the timeout."
        )
        return Outcome("failed", 1, error, stacks or None, failure="hang")


def _usage_of(rank: Heartbeat) -> _Usage:
    import psutil

    process = psutil.Process(int(rank.pid))
    cpu_seconds, bytes_moved = 0.0, 0
    for member in (process, *process.children(recursive=True)):
        with suppress(psutil.Error):
            cpu_seconds += sum(member.cpu_times()[:4])  # with that of its ended children
            if psutil.LINUX:
                io = member.io_counters()
                bytes_moved += io.read_chars + io.write_chars + io.read_bytes
    memory = process.memory_info().rss
    return _Usage(time.monotonic(), cpu_seconds, bytes_moved, memory, rank.ticks)
