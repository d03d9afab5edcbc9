"""Starts this node's ranks on torch's elastic agent, and decides whether it restarts them."""

import atexit
import logging
import multiprocessing
import os
import re
import signal
import sys
import tempfile
import threading
import time
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from multiprocessing.process import BaseProcess
from multiprocessing.queues import SimpleQueue
from multiprocessing.synchronize import Semaphore

import torch
from torch.distributed import DistError
from torch.distributed.elastic.agent.server import WorkerSpec
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, SignalException
from torch.distributed.elastic.rendezvous import RendezvousClosedError, RendezvousInfo
from torch.distributed.elastic.rendezvous.static_tcp_rendezvous import StaticTCPRendezvous

from launcher.execution.rendezvous import Rendezvous, loopback_store
from launcher.execution.signals import exit_now
from launcher.execution.watchdog import HeartbeatFile, Watchdog
from launcher.job.job import Job, Outcome, Restart
from launcher.job.rank import run_rank
from trainers.duration import Duration
from trainers.system import heartbeat
from trainers.system.signals import STOP_SIGNALS, die_with_parent, handle_stop_signals

#: A rank reports its number and process id when it starts, and again with its outcome.
RankReport = tuple[int, int, Outcome | None]

# torch has no one class for these errors, and gloo raises a plain RuntimeError.
_FROM_TRANSPORT = re.compile(r"Dist\w*Error|RuntimeError: .*(/gloo/|Gloo|NCCL)")
_SECONDS_BETWEEN_POLLS = 0.02
_SECONDS_BETWEEN_NODE_CHECKS = 0.5
#: A lost connection usually follows from a failure on another node. It is reported after this
#: delay, so that the other node's error becomes the job's.
_SECONDS_FOR_THE_CAUSE = 3


def run_ranks(job: Job) -> Outcome:
    """Run this node's ranks of a job, after any other nodes have arrived."""
    trainer = job.config["trainer"]
    if trainer["nodes"] == 1:
        store = loopback_store()
        return _Attempts(job, None, store.host, store.port).run()
    endpoint = job.rendezvous or trainer["rendezvous"]
    rendezvous = Rendezvous(endpoint, trainer["nodes"], job.node_rank, trainer["timeout"])
    try:
        return _Attempts(job, rendezvous, rendezvous.host, rendezvous.port).run()
    finally:
        rendezvous.leave()


class _Attempts(StaticTCPRendezvous):
    """The rendezvous that the agent goes through before each start of the ranks.

    The agent would restart them after any failure. Closing the rendezvous keeps it from doing so.
    Unlike c10d, the static backend lets us say which node serves the store, and doesn't sleep.
    """

    def __init__(self, job: Job, rendezvous: Rendezvous | None, host: str, port: int) -> None:
        trainer = job.config["trainer"]
        node, seconds = rendezvous.rank if rendezvous else 0, Duration.parse(trainer["timeout"])
        super().__init__(host, port, node, trainer["nodes"], "launcher", int(seconds.amount))
        self._job, self._rendezvous = job, rendezvous
        self._monitor: _RankMonitor | None = None
        self._stop_signal = 0
        # Forking saves importing torch again. But the agent probes CUDA, after which a forked
        # child can't use it.
        may_use_cuda = torch.cuda.is_available() or os.environ.get("CUDA_VISIBLE_DEVICES")
        self._start_method = "spawn" if may_use_cuda else "fork"
        self._spec = WorkerSpec(
            role="default",
            local_world_size=trainer["devices"],
            rdzv_handler=self,
            entrypoint=_run_rank,
            max_restarts=job.max_restarts,
            monitor_interval=_SECONDS_BETWEEN_POLLS,
            master_addr=host,
            master_port=port,
        )

    def run(self) -> Outcome:
        # For its own signals the agent allows the ranks 30 seconds, too few for a large save.
        os.environ["TORCHELASTIC_SIGNALS_TO_HANDLE"] = "SIGQUIT"
        handle_stop_signals(self._stop)
        # The agent's account of a failure would bury the rank's own.
        logging.getLogger("torch.distributed.elastic").disabled = True
        logging.disable(logging.ERROR)
        with tempfile.TemporaryDirectory() as scratch:
            agent = LocalElasticAgent(self._spec, DefaultLogsSpecs(scratch), self._start_method)
            try:
                with suppress(RendezvousClosedError, SignalException):
                    agent.run()
            except DistError as error:
                lost = f"A node was lost before the ranks could start. {str(error).splitlines()[0]}"
                assert self._monitor is not None
                self._monitor.fail(Outcome("failed", 1, lost))
        assert self._monitor is not None
        self._spec.args = ()  # they hold the monitor's queue
        outcome, restarts = self._monitor.outcome(), len(self._job.restarts)
        if self._stop_signal and outcome.may_restart and restarts < self._job.max_restarts:
            outcome = replace(outcome, status="interrupted", exit_code=128 + self._stop_signal)
        elif restarts and outcome.may_restart:
            outcome = replace(outcome, error=f"{outcome.error} This was after restart {restarts}.")
        if restarts and not outcome.directory:  # with which Slurm's warning requeues the job
            outcome = replace(outcome, directory=self._job.directory)
        return outcome

    def next_rendezvous(self) -> RendezvousInfo:
        if self._monitor:
            self._prepare_restart(self._monitor)
        monitor = self._monitor = _RankMonitor(self._job, self._start_method, self._rendezvous)
        if self._stop_signal:
            monitor.stop(self._stop_signal)
        self._spec.args = (self._job, monitor.reports, monitor.gate, monitor.watchdog.file)
        self.run_id = f"launcher-{len(self._job.restarts)}"  # the prefix of the agents' keys
        return super().next_rendezvous()

    def _prepare_restart(self, monitor: "_RankMonitor") -> None:
        """Note why the ranks start again, or else close the rendezvous."""
        outcome, job = monitor.outcome(), self._job
        agrees = outcome.may_restart and not (self._stop_signal or monitor.work_is_done)
        if self._rendezvous:
            agrees = self._rendezvous.meet_again(agrees)
        if not agrees:
            raise RendezvousClosedError
        now = datetime.now(UTC).isoformat(timespec="seconds")
        restart = Restart(now, outcome.error or "", outcome.traceback or "")
        self._job = replace(job, restarts=(*job.restarts, restart))
        with suppress(OSError):
            print(self._job.describe_restart(), file=sys.stderr, flush=True)

    def _stop(self, number: int, _frame: object) -> None:
        self._stop_signal = self._stop_signal or number
        if not self._job.restarts and not (self._monitor and self._monitor.has_ranks):
            exit_now(128 + number)  # still waiting for the other nodes
        if self._monitor:
            self._monitor.stop(number)


class _RankMonitor:
    """Follows one start of the ranks: ends them all when one fails, and finds the first cause."""

    def __init__(self, job: Job, start_method: str, rendezvous: Rendezvous | None) -> None:
        trainer, context = job.config["trainer"], multiprocessing.get_context(start_method)
        self.reports: SimpleQueue[RankReport] = context.SimpleQueue()
        # The store's thread takes the C resolver's lock when a rank connects, and a rank forked at
        # that moment would wait for it for ever. So none connects until all have been forked.
        self.gate = context.Semaphore(0) if start_method == "fork" else None
        self.watchdog = Watchdog(trainer["timeout"], trainer["devices"], rendezvous)
        self._rendezvous, self._is_gate_open = rendezvous, False
        self._devices, self._next_node_check = trainer["devices"], 0.0
        self._is_alone = trainer["devices"] * trainer["nodes"] == 1
        self._processes: dict[int, BaseProcess] = {}
        self._ranks: dict[int, int] = {}  # by process id
        self._signalled: set[int] = set()
        self._outcomes: dict[int, Outcome] = {}  # by process id, in order of arrival
        self._cause: Outcome | None = None
        self._running = True
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._thread.start()

    @property
    def has_ranks(self) -> bool:
        return bool(self._ranks)

    @property
    def work_is_done(self) -> bool:
        """Whether a rank has ended well, which means that the run's record has its ending."""
        return any(outcome.status != "failed" for outcome in self._outcomes.values())

    def stop(self, number: int) -> None:
        """Have the signal passed to each rank, also to one that is still starting."""
        self.watchdog.stop_signal = self.watchdog.stop_signal or number

    def outcome(self) -> Outcome:
        """Stop monitoring, and return the first failure, or else the lowest rank's outcome."""
        if self._running:
            self._running = False
            self._thread.join()
            self._poll()
            del self.reports  # frees its semaphores, which the job's quick exit would leave behind
        if self._cause or self._outcomes:
            return self._cause or self._outcomes[min(self._outcomes, key=self._ranks.__getitem__)]
        return Outcome("failed", 1, "The ranks ended before they could start.")

    def fail(self, cause: Outcome, delay: float = 0) -> None:
        """Kill this node's ranks, and after the delay tell the other nodes why."""
        self._kill_ranks()
        self._cause = self._rendezvous.share(cause, delay) if self._rendezvous else cause

    def _watch(self) -> None:
        while self._running:
            self._poll()
            if not self._cause and (hang := self.watchdog.check()):
                # A rank that hangs on its way out has done its work.
                has_reported = len(self._outcomes) == self._devices and self.work_is_done
                self.fail(self._outcomes[min(self._outcomes)] if has_reported else hang)
            time.sleep(_SECONDS_BETWEEN_POLLS)

    def _poll(self) -> None:
        # active_children() reaps ended processes, so it is called only until all ranks are known.
        if len(self._processes) < self._devices:
            self._processes |= {p.pid: p for p in multiprocessing.active_children() if p.pid}
        codes = {pid: _exit_code(pid, process) for pid, process in self._processes.items()}
        self._read_reports()
        exits = {
            pid: code
            for pid, code in codes.items()
            if code is not None and (code or pid not in self._outcomes)
        }
        if self.watchdog.stop_signal:
            for pid in self._ranks.keys() - self._signalled - exits.keys():
                self._signalled.add(pid)
                with suppress(ProcessLookupError):
                    os.kill(pid, self.watchdog.stop_signal)
        if not self._is_gate_open and len(self._ranks) == self._devices:
            self._open_gate()
        if exits and not self._cause:
            self._fail_after(exits)
        if self._rendezvous and not self._cause and time.monotonic() > self._next_node_check:
            self._next_node_check = time.monotonic() + _SECONDS_BETWEEN_NODE_CHECKS
            self._cause = self._rendezvous.failure()
        if self._cause:
            self._kill_ranks()

    def _read_reports(self) -> None:
        while not self.reports.empty():
            rank, pid, outcome = self.reports.get()
            self._ranks[pid] = rank
            if outcome:
                self._outcomes[pid] = outcome
            if outcome and outcome.status != "failed" and self._rendezvous:
                self._rendezvous.refuse_restarts()

    def _open_gate(self) -> None:
        if self._cause or (self._rendezvous and not self._rendezvous.first_node_has_started()):
            return
        self._is_gate_open = True
        if self.gate:
            for _ in self._ranks:
                self.gate.release()

    def _kill_ranks(self) -> None:
        """Kill all ranks, which under NCCL would wait for a dead one until the timeout."""
        for process in list(self._processes.values()):
            process.kill()

    def _fail_after(self, exits: dict[int, int]) -> None:
        """End the attempt, given the exit codes of the ranks that have failed."""
        cause, delay = self._first_cause(exits)
        self.fail(cause, delay)
        if len(exits) == self._devices and not any(exits.values()):
            # After os._exit(0), the agent would wait for the ranks' results for ever.
            os.kill(os.getpid(), signal.SIGQUIT)

    def _first_cause(self, exits: dict[int, int]) -> tuple[Outcome, float]:
        """Return why the attempt has failed, and how long to wait for another node's cause."""
        silent = {pid: code for pid, code in exits.items() if pid not in self._outcomes}
        for pid, code in silent.items():
            if -code not in STOP_SIGNALS:
                who = "The job" if self._is_alone else f"Rank {self._ranks.get(pid, '?')}"
                return Outcome.of_death(who, code), 0
        failures = [item for item in self._outcomes.items() if item[1].status == "failed"]
        # After a failure, the agent itself sends SIGTERM to the other ranks.
        if silent and (self.watchdog.stop_signal or not failures):
            return Outcome("interrupted", 128 - next(iter(silent.values()))), 0
        if not failures:  # a crash on the way out, with the work done
            return self._outcomes[next(iter(exits))], 0
        pid, first = failures[0]
        where = f"Rank {self._ranks[pid]}: " if first.traceback and not self._is_alone else ""
        if where and _FROM_TRANSPORT.match(first.error or ""):
            error = f"A rank lost its connection to the others.\n{where}{first.error}"
            return replace(first, error=error, failure="crash"), _SECONDS_FOR_THE_CAUSE
        return replace(first, error=f"{where}{first.error}"), 0


def _exit_code(pid: int, process: BaseProcess) -> int | None:
    """Return a process's exit code without reaping it, which the agent's thread must do."""
    try:
        ended = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return process.exitcode
    if ended is None:
        return None
    return ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status


def _run_rank(
    job: Job, reports: "SimpleQueue[RankReport]", gate: Semaphore | None, heartbeats: HeartbeatFile
) -> None:
    die_with_parent()
    atexit._clear()  # multiprocessing's handler would wait for the loader's workers
    handle_stop_signals(signal.SIG_DFL)
    signal.signal(signal.SIGQUIT, signal.SIG_DFL)
    logging.disable(logging.NOTSET)
    heartbeats.connect(int(os.environ["LOCAL_RANK"]))
    rank = int(os.environ["RANK"])
    reports.put((rank, os.getpid(), None))
    if gate:
        gate.acquire()
    try:
        outcome = run_rank(job, ends_process=True)
    except Exception as error:  # which the agent would hide
        outcome = Outcome.of_exception(error)
    reports.put((rank, os.getpid(), outcome))
    if outcome.status == "failed":
        exit_now(1)
    heartbeat.leave()
    if torch.distributed.is_initialized():  # a user's atexit handler may have done this
        torch.distributed.destroy_process_group()
    # A spawned rank would take torch apart, whose finalizers fail without their exit handler.
    atexit.register(exit_now, 0)
