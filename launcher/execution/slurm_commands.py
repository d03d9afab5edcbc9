"""Runs sbatch, squeue and scancel so that the caller's environment doesn't change their meaning."""

import os
import re
import shlex
import subprocess
import sys
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import submitit
from submitit.core.utils import DelayedSubmission, JobPaths

#: A job that submits another has these, and they describe its own allocation. sbatch would pass
#: them on, and the new job's srun would take them for options.
_OUTER_JOB_PREFIXES = ("SLURM_", "SLURMD_", "SRUN_", "SUBMITIT_", "PMI_", "PMIX_")
#: These say how to reach Slurm, or are defaults for sbatch.
_KEPT = (
    *("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SLURM_SACK_KEY", "SLURM_SACK_JWKS"),
    *("SLURM_CLUSTERS", "SLURM_HINT"),
)
#: These would make a single job an array, or keep sbatch from returning.
_NEVER_WANTED = ("SBATCH_ARRAY_INX", "SBATCH_WAIT")
#: --gpus-per-node doesn't override these. sbatch would combine them with it, or refuse the job.
_OTHER_GPU_REQUESTS = ("SBATCH_GPUS", "SBATCH_GPUS_PER_SOCKET", "SBATCH_GPUS_PER_TASK")


class NoAnswerError(Exception):
    """squeue has failed, which says nothing about what is in the queue."""


class SlurmId(NamedTuple):
    """A job, a job array or one of its tasks. Each cluster counts its own."""

    id: str
    cluster: str = ""  # empty for the cluster of this machine

    @property
    def array(self) -> "SlurmId":
        return SlurmId(self.id.partition("_")[0], self.cluster)

    @property
    def cancel_command(self) -> list[str]:
        return ["scancel", *_cluster_option(self.cluster), self.id]


class Sbatch(submitit.SlurmExecutor):
    """submitit's executor, with the options on the command line and the job's cluster noted."""

    def __init__(self, folder: Path) -> None:
        # -P keeps a user's `trainers/` folder from hiding ours.
        super().__init__(folder, python=f"{shlex.quote(sys.executable)} -P")
        self._cluster = ""

    def submit_calls(self, function: Callable[[Any], Any], values: Sequence[Any]) -> list[SlurmId]:
        """Submit a job that calls the function for each value, and several as an array.

        `map_array` can't do it, since it submits an array through submitit's own class.
        """
        self.folder.mkdir(parents=True, exist_ok=True)
        files = [self.folder / f"{uuid.uuid4().hex}.pkl" for _ in values]
        for file, value in zip(files, values, strict=True):
            DelayedSubmission(function, value).dump(file)
        is_array = len(values) > 1
        if is_array:
            self.parameters["map_count"] = len(values)
        number = self._submit_command(self._submitit_command_str).job_id
        ids = [f"{number}_{task}" for task in range(len(values))] if is_array else [number]
        for job_id, file in zip(ids, files, strict=True):
            JobPaths(self.folder, job_id).move_temporary_file(file, "submitted_pickle")
        return [SlurmId(job_id, self._cluster) for job_id in ids]

    def _make_submission_command(self, submission_file_path: Path) -> list[str]:
        """Put the script's #SBATCH lines on the command line, where they beat SBATCH_* values."""
        options = []
        for line in submission_file_path.read_text().splitlines():
            if line.startswith("#SBATCH "):
                options += shlex.split(line.removeprefix("#SBATCH "))
        changes = _environment_changes(asks_for_gpus=bool(self.parameters["gpus_per_node"]))
        return ["env", *changes, "sbatch", *options, str(submission_file_path)]

    def _get_job_id_from_submission_command(self, string: bytes | str) -> str:  # type: ignore[override]
        if match := re.search(r"job \d+ on cluster (\S+)", os.fsdecode(string)):
            self._cluster = match[1]
        return super()._get_job_id_from_submission_command(string)


def requested_clusters(options: Mapping[str, object]) -> list[str]:
    """Return the clusters among which sbatch would choose, in its order of precedence."""
    sources = [options.get("clusters"), options.get("cluster")]
    sources += [os.environ.get("SLURM_CLUSTERS"), os.environ.get("SBATCH_CLUSTERS")]
    return str(next(filter(None, sources), "")).split(",")


def still_queued(jobs: Iterable[SlurmId]) -> set[SlurmId]:
    """Return those of the jobs that are waiting or running, also in hidden partitions."""
    wanted, found = set(jobs), set[SlurmId]()
    for cluster in {job.cluster for job in wanted}:
        query = ["squeue", "--me", "--all", "--noheader", "--array", "--format=%i"]
        try:
            done = subprocess.run(
                [*query, *_cluster_option(cluster)],
                capture_output=True,
                text=True,
                env=_without_filters(),
                timeout=120,
                check=False,
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise NoAnswerError(f"squeue failed: {error}") from error
        if done.returncode:
            raise NoAnswerError(f"squeue failed: {done.stderr.strip()}")
        found.update(SlurmId(job_id, cluster) for job_id in done.stdout.split())
    return wanted & found


def cancel(job: SlurmId, only_waiting: bool = False) -> None:
    """Cancel a job. A running one gets SIGTERM, on which it saves, and soon after SIGKILL."""
    program, *arguments = job.cancel_command
    options = ["--quiet", "--state=PENDING"] if only_waiting else []
    subprocess.run([program, *options, *arguments], env=_without_filters(), check=False)


def _cluster_option(cluster: str) -> list[str]:
    return [f"--clusters={cluster}"] if cluster else []


def _environment_changes(asks_for_gpus: bool) -> list[str]:
    """Return the arguments with which `env` prepares the environment of sbatch."""
    unset = [x for x in os.environ if x.startswith(_OUTER_JOB_PREFIXES) and x not in _KEPT]
    unset += _NEVER_WANTED
    assignments = []
    if asks_for_gpus:
        unset += [*_OTHER_GPU_REQUESTS, "SBATCH_GRES"]
        resources = os.environ.get("SBATCH_GRES", "").split(",")
        if others := [x for x in resources if x and x.partition(":")[0] != "gpu"]:
            assignments.append(f"SBATCH_GRES={','.join(others)}")
    return [*(word for name in unset for word in ("-u", name)), *assignments]


def _without_filters() -> dict[str, str]:
    """Return the environment without variables that would hide our jobs, as SQUEUE_PARTITION."""
    filters = ("SQUEUE_", "SCANCEL_", "SLURM_CLUSTERS")
    return {name: value for name, value in os.environ.items() if not name.startswith(filters)}
