"""The interface for running many jobs, and its implementation on this machine."""

import os
import subprocess
from collections import deque
from collections.abc import Sequence
from multiprocessing.connection import wait
from typing import NamedTuple, Protocol

from launcher.execution.process import JobProcess
from launcher.job.job import JOBS_AT_ONCE, Job, Outcome

#: The outcome of a job that was stopped while it still waited.
NEVER_STARTED = Outcome("pending")


class Runner(Protocol):
    """What runs a sweep's jobs: this machine, or a cluster."""

    def submit(self, jobs: Sequence[Job]) -> None: ...

    def poll(self) -> list[tuple[Job, Outcome]]:
        """Return the jobs that have ended since the last call. This may wait briefly."""

    def running(self) -> list[Job]:
        """Return the jobs that have started and not yet ended."""

    def stop(self, job: Job, number: int) -> None:
        """Ask a job to save and stop, with this signal. It still comes back from `poll`."""


class _Slot(NamedTuple):
    process: JobProcess
    number: int
    gpus: list[str]


class LocalRunner:
    """Runs up to `parallel` jobs on this machine, each with its own GPUs or share of the cores."""

    def __init__(self, parallel: int) -> None:
        self._parallel = parallel
        self._gpus = visible_gpus() if parallel > 1 else []
        self._waiting: deque[Job] = deque()
        self._running: dict[str, _Slot] = {}
        self._ended: list[tuple[Job, Outcome]] = []

    def submit(self, jobs: Sequence[Job]) -> None:
        self._waiting += jobs

    def poll(self) -> list[tuple[Job, Outcome]]:
        if not self._start_next():
            wait([slot.process.sentinel for slot in self._running.values()], timeout=0.05)
        for job_id, slot in list(self._running.items()):
            if not slot.process.poll():
                del self._running[job_id]
                self._ended.append((slot.process.job, slot.process.wait()))
        ended, self._ended = self._ended, []
        return ended

    def running(self) -> list[Job]:
        return [slot.process.job for slot in self._running.values()]

    def stop(self, job: Job, number: int) -> None:
        if job.id in self._running:
            self._running[job.id].process.stop(number)
        elif job in self._waiting:
            self._waiting.remove(job)
            self._ended.append((job, NEVER_STARTED))

    def _start_next(self) -> bool:
        """Start the next job if a slot and its GPUs are free, and return whether it started."""
        if not self._waiting or len(self._running) >= self._parallel:
            return False
        trainer = self._waiting[0].config["trainer"]
        # A job that wants more GPUs than there are gets all of them, and then reports the lack.
        wanted = 0 if trainer["device"] == "cpu" else min(trainer["devices"], len(self._gpus))
        taken = {gpu for slot in self._running.values() for gpu in slot.gpus}
        gpus = [gpu for gpu in self._gpus if gpu not in taken][:wanted]
        if len(gpus) < wanted:
            return False
        job = self._waiting.popleft()
        number = min(set(range(self._parallel)) - {slot.number for slot in self._running.values()})
        environment = {"CUDA_VISIBLE_DEVICES": ",".join(gpus)} if gpus else {}
        environment[JOBS_AT_ONCE] = str(self._parallel)
        cpus = self._share_of_cores(number)
        process = JobProcess(job, from_server=True, environment=environment, cpus=cpus)
        self._running[job.id] = _Slot(process, number, gpus)
        return True

    def _share_of_cores(self, slot: int) -> list[int] | None:
        if self._parallel == 1 or not hasattr(os, "sched_getaffinity"):
            return None
        cores = sorted(os.sched_getaffinity(0))
        # Equal shares, since the thread count can change a result's last bits.
        share = max(1, len(cores) // self._parallel)
        first = slot * share % len(cores)
        return cores[first : first + share]


def visible_gpus() -> list[str]:
    """Return the GPUs' ids. This avoids torch, since a process that has used CUDA can't fork."""
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [gpu.strip() for gpu in listed.split(",") if gpu.strip() not in ("", "-1")]
    query = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
    try:
        return subprocess.run(query, capture_output=True, text=True, check=True).stdout.split()
    except (OSError, subprocess.CalledProcessError):
        return []
