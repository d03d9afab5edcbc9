"""What Slurm runs on each node of a job."""

import os
import signal
import subprocess
import sys
import zlib
from dataclasses import replace

import submitit
from submitit.core.utils import cloudpickle_dump, temporary_save_path

from launcher.execution.mirror import with_remote_copy
from launcher.execution.process import run_in_process
from launcher.execution.signals import on_signals
from launcher.job.job import Job, Outcome
from launcher.runs.stop_request import StopFile


def run_on_node(job: Job, stop_file: StopFile | None = None) -> Outcome:
    """Run this node's part of a job. On Slurm's warning of the time limit, save and requeue.

    `stop_file` is that of the run or the sweep, as it was when the job was submitted.
    """
    node = submitit.JobEnvironment()
    port = 20000 + zlib.crc32(node.job_id.encode()) % 10000
    job = replace(job, rendezvous=f"{node.hostnames[0]}:{port}", node_rank=node.node)
    node.paths.result_pickle.unlink(missing_ok=True)  # from before a requeue

    warned: list[int] = []

    def save_and_stop(number: int) -> None:
        warned.append(number)
        os.kill(os.getpid(), signal.SIGTERM)

    def run_or_requeue() -> Outcome:
        outcome = run_in_process(job, stop_file=stop_file)
        # Without a folder the job had not begun to train, and would get no further next time.
        can_continue = warned and outcome.status == "interrupted" and outcome.directory
        is_stopped = stop_file and stop_file.is_requested(look_now=True)
        if can_continue and not is_stopped and (node.global_rank != 0 or _requeue(node.job_id)):
            sys.exit(0)  # without waiting for the remote copy, which the next launch completes
        return outcome

    # submitit's own handler would requeue at once, before the checkpoint is written.
    with on_signals(save_and_stop, [signal.SIGUSR2]):
        outcome = with_remote_copy(job, run_or_requeue)
    if outcome.exit_code:
        # On a return submitit exits with 0, which Slurm records as COMPLETED.
        with temporary_save_path(node.paths.result_pickle) as path:
            cloudpickle_dump(("success", outcome), path)
        sys.exit(outcome.exit_code)
    return outcome


def _requeue(job_id: str) -> bool:
    """Return whether Slurm has agreed, which it doesn't under --no-requeue."""
    return subprocess.run(["scontrol", "requeue", job_id], check=False).returncode == 0
