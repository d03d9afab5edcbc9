"""Starts this node's ranks on torch's elastic launcher, and watches over them."""

import atexit
import logging
import multiprocessing
import os
import re
import signal
import tempfile
import threading
import time
from contextlib import suppress
from dataclasses import replace
from multiprocessing.process import BaseProcess
from multiprocessing.queues import SimpleQueue
from multiprocessing.synchronize import Semaphore

import torch
from torch.distributed import DistError
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.launcher.api import LaunchConfig, elastic_launch

from launcher.config.tree import Tree
from launcher.execution.rendezvous import Rendezvous, loopback_store
from launcher.execution.signals import exit_now
from launcher.job.job import Job, Outcome
from launcher.job.rank import run_rank
from trainers.duration import Duration
from trainers.system.signals import STOP_SIGNALS, die_with_parent, handle_stop_signals

#: A rank reports its number and process id when it starts, and again with its outcome.
RankReport = tuple[int, int, Outcome | None]

# torch has no one class for these errors, and gloo raises a plain RuntimeError.
_FROM_TRANSPORT = re.compile(r"Rank \d+: (Dist\w*Error|RuntimeError: .*(/gloo/|Gloo|NCCL))")
_TIMED_OUT = re.compile(r"timed out|timeout", re.IGNORECASE)
_SECONDS_BETWEEN_POLLS = 0.02
_SECONDS_BETWEEN_NODE_CHECKS = 0.5


def run_ranks(job: Job) -> Outcome:
    """Run this node's ranks of a job, after any other nodes have arrived."""
    trainer = job.config["trainer"]
    if trainer["nodes"] == 1:
        store = loopback_store()
        return _run_agent(job, None, f"{store.host}:{store.port}")
    endpoint = job.rendezvous or trainer["rendezvous"]
    rendezvous = Rendezvous(endpoint, trainer["nodes"], job.node_rank, trainer["timeout"])
    try:
        return _run_agent(job, rendezvous, endpoint)
    finally:
        rendezvous.leave()


def _run_agent(job: Job, rendezvous: Rendezvous | None, endpoint: str) -> Outcome:
    trainer = job.config["trainer"]
    # Forking saves importing torch again. But the agent probes CUDA, after which a forked child
    # can't use it.
    may_use_cuda = torch.cuda.is_available() or os.environ.get("CUDA_VISIBLE_DEVICES")
    start_method = "spawn" if may_use_cuda else "fork"
    scratch = tempfile.TemporaryDirectory()
    config = LaunchConfig(
        logs_specs=DefaultLogsSpecs(scratch.name),
        min_nodes=trainer["nodes"],
        max_nodes=trainer["nodes"],
        nproc_per_node=trainer["devices"],
        run_id="launcher" if rendezvous else job.id,
        local_addr=None if rendezvous else "127.0.0.1",
        max_restarts=0,
        start_method=start_method,
        # For its own signals the agent allows the ranks 30 seconds, too few for a large save.
        signals_to_handle="SIGQUIT",
        monitor_interval=_SECONDS_BETWEEN_POLLS,
        # Unlike c10d, this backend lets us say which node serves the store, and doesn't sleep.
        rdzv_backend="static",
        rdzv_endpoint=endpoint,
        rdzv_configs={
            "rank": rendezvous.rank if rendezvous else 0,
            "timeout": int(Duration.parse(trainer["timeout"]).amount),
        },
    )
    # The agent's account of a failure would bury the rank's own.
    logging.getLogger("torch.distributed.elastic").disabled = True
    logging.disable(logging.ERROR)

    # The store's thread takes the C resolver's lock when a rank connects, and a rank forked at
    # that moment would wait for it for ever. So none connects until all have been forked.
    gate = None if may_use_cuda else multiprocessing.get_context("fork").Semaphore(0)
    monitor = _RankMonitor(
        multiprocessing.get_context(start_method).SimpleQueue(), gate, rendezvous, trainer
    )
    try:
        with scratch, suppress(ChildFailedError):
            elastic_launch(config, _run_rank)(job, monitor.reports, gate)
    except DistError as error:
        message = f"A node was lost before the ranks could start. {str(error).splitlines()[0]}"
        monitor.fail(Outcome("failed", 1, message))
    return monitor.outcome()


class _RankMonitor:
    """Passes signals to the ranks, ends them all when one fails, and finds the first cause."""

    def __init__(
        self,
        reports: "SimpleQueue[RankReport]",
        gate: Semaphore | None,
        rendezvous: Rendezvous | None,
        trainer: Tree,
    ) -> None:
        self.reports, self._rendezvous, self._timeout = reports, rendezvous, trainer["timeout"]
        self._gate, self._is_gate_open = gate, False
        self._devices, self._next_node_check = trainer["devices"], 0.0
        self._processes: dict[int, BaseProcess] = {}
        self._ranks: dict[int, int] = {}  # by process id
        self._outcomes: dict[int, Outcome] = {}  # by process id, in order of arrival
        self._cause: Outcome | None = None
        self._running = True
        handle_stop_signals(self._pass_on)
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._thread.start()

    def outcome(self) -> Outcome:
        """Stop monitoring, and return the first failure, or else the lowest rank's outcome."""
        self._running = False
        self._thread.join()
        self._poll()
        del self.reports  # frees its semaphores, which the job's quick exit would leave behind
        if self._cause or self._outcomes:
            return self._cause or self._outcomes[min(self._outcomes, key=self._ranks.__getitem__)]
        return Outcome("failed", 1, "The ranks ended before they could start.")

    def fail(self, cause: Outcome) -> None:
        """Kill this node's ranks, and tell the other nodes why.

        A lost connection usually follows from a failure on another node. It is reported after a
        delay, so that the other node's error becomes the job's.
        """
        self._kill_ranks()
        delay = 0
        if cause.error and _FROM_TRANSPORT.match(cause.error):
            delay, error = 3, "A rank lost its connection to the others."
            if _TIMED_OUT.search(cause.error):
                delay, error = 1, f"trainer.timeout: a rank waited {self._timeout} for the others. "
                error += "If they are slow and not stuck, raise trainer.timeout."
            cause = replace(cause, error=f"{error}\n{cause.error}")
        self._cause = self._rendezvous.share(cause, delay) if self._rendezvous else cause

    def _pass_on(self, number: int, _frame: object) -> None:
        if not self._ranks:  # still waiting for the other nodes
            exit_now(128 + number)
        for pid in list(self._ranks):
            with suppress(ProcessLookupError):
                os.kill(pid, number)

    def _watch(self) -> None:
        while self._running:
            self._poll()
            time.sleep(_SECONDS_BETWEEN_POLLS)

    def _poll(self) -> None:
        # active_children() reaps ended processes, so it is called only until all ranks are known.
        if len(self._processes) < self._devices:
            self._processes |= {p.pid: p for p in multiprocessing.active_children() if p.pid}
        exits = {pid: code for pid, p in self._processes.items() if (code := _exit_code(pid, p))}
        while not self.reports.empty():
            rank, pid, outcome = self.reports.get()
            self._ranks[pid] = rank
            if outcome:
                self._outcomes[pid] = outcome
        if not self._is_gate_open and len(self._ranks) == self._devices:
            self._open_gate()
        if exits and not self._cause:
            self.fail(self._first_cause(exits))
        if self._rendezvous and not self._cause and time.monotonic() > self._next_node_check:
            self._next_node_check = time.monotonic() + _SECONDS_BETWEEN_NODE_CHECKS
            self._cause = self._rendezvous.failure()
        if self._cause:
            self._kill_ranks()

    def _open_gate(self) -> None:
        if self._cause or (self._rendezvous and not self._rendezvous.first_node_has_started()):
            return
        self._is_gate_open = True
        if self._gate:
            for _ in self._ranks:
                self._gate.release()

    def _kill_ranks(self) -> None:
        """Kill all ranks, which under NCCL would wait for a dead one until the timeout."""
        for process in list(self._processes.values()):
            process.kill()

    def _first_cause(self, exits: dict[int, int]) -> Outcome:
        for pid, code in exits.items():
            if pid not in self._outcomes and -code in STOP_SIGNALS:
                return Outcome("interrupted", 128 - code)
            if pid not in self._outcomes:
                return Outcome.of_death(f"Rank {self._ranks.get(pid, '?')}", code)
        failures = (item for item in self._outcomes.items() if item[1].status == "failed")
        if not (failure := next(failures, None)):  # a crash on the way out, with the work done
            return self._outcomes[next(iter(exits))]
        pid, first = failure
        where = f"Rank {self._ranks[pid]}: " if first.traceback else ""
        return replace(first, error=f"{where}{first.error}")


def _exit_code(pid: int, process: BaseProcess) -> int | None:
    """Return a process's exit code without reaping it, which the agent's thread must do."""
    try:
        ended = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return process.exitcode
    if ended is None:
        return None
    return ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status


def _run_rank(job: Job, reports: "SimpleQueue[RankReport]", gate: Semaphore | None) -> None:
    die_with_parent()
    atexit._clear()  # multiprocessing's handler would wait for the loader's workers
    handle_stop_signals(signal.SIG_DFL)
    signal.signal(signal.SIGQUIT, signal.SIG_DFL)
    logging.disable(logging.NOTSET)
    rank = int(os.environ["RANK"])
    reports.put((rank, os.getpid(), None))
    if gate:
        gate.acquire()
    outcome = run_rank(job, ends_process=True)
    reports.put((rank, os.getpid(), outcome))
    if outcome.status == "failed":
        exit_now(1)
    if torch.distributed.is_initialized():  # a user's atexit handler may have done this
        torch.distributed.destroy_process_group()
