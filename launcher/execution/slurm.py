"""Submits frozen jobs to Slurm through submitit, and follows them in the queue."""

import json
import math
import shlex
import shutil
import signal
import sys
import time
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from launcher.config.tree import Tree
from launcher.errors import ConfigError
from launcher.execution.runner import NEVER_STARTED
from launcher.execution.signals import on_signals
from launcher.extras import require_extra
from launcher.job.job import Job, Outcome
from launcher.runs.differences import describe, differences
from launcher.runs.folder import for_storage
from launcher.runs.lock import may_be_locked
from launcher.runs.stop_request import StopFile
from trainers.duration import Duration
from trainers.system.atomic_write import replace_file

try:
    from submitit.core.utils import FailedJobError, JobPaths, pickle_load

    from launcher.execution.slurm_commands import (
        NoAnswerError,
        Sbatch,
        SlurmId,
        cancel,
        requested_clusters,
        still_queued,
    )
    from launcher.execution.slurm_node import run_on_node
except ImportError:
    require_extra("cluster=slurm", "slurm")
    raise

_MAX_ARRAY = 1000  # Slurm's default MaxArraySize
#: The seconds between two calls of squeue.
_SHORTEST_WAIT, _LONGEST_WAIT = 0.5, 30
#: The seconds that a node's result file may take to show up here.
_FILE_SYSTEM_LAG = 10


class SlurmRunner:
    """Runs jobs on Slurm, up to `parallel` at once.

    `folder` takes the scripts, the logs, and the ids by which a later launch finds queued jobs.
    """

    def __init__(self, folder: Path, parallel: int | None = None) -> None:
        if not shutil.which("sbatch"):
            raise ConfigError("cluster=slurm: sbatch is not on the PATH. Run this on a login node.")
        self._folder, self._parallel = folder, parallel
        self._jobs: dict[SlurmId, Job] = {}
        self._stopped: dict[SlurmId, int] = {}  # the signal that each was stopped for
        self._abandoned: set[SlurmId] = set()  # told twice to stop
        self._queued: set[SlurmId] | None = None  # this folder's jobs, from any launch
        self._stop_file = StopFile(folder.parent)
        self._is_answering = True
        self._wait, self._next_query = _SHORTEST_WAIT, 0.0

    def submit(self, jobs: Sequence[Job]) -> None:
        if self._queued is None:
            self._queued = self._queued_earlier()
        arrays: dict[str, list[Job]] = {}
        for job in jobs:
            file = self._submission_file(job)
            earlier = json.loads(file.read_bytes()) if file.is_file() else {}
            if earlier and (known := _id_in_submission(earlier)) in self._queued:
                changes = differences(earlier["config"], _as_json(job.config))
                changes.pop("cluster.wait", None)
                if changes:
                    raise ConfigError(
                        f"{job.directory} is in the queue with other settings:\n"
                        f"{describe(changes)}\nUndo the change, or run: "
                        f"{shlex.join(known.cancel_command)}"
                    )
                print(f"{job.directory.name}: already in the queue as {known.id}", file=sys.stderr)
                self._jobs[known] = job
            else:
                arrays.setdefault(json.dumps(sbatch_settings(job.config)), []).append(job)
        # Slurm can limit how many jobs run at once only within one array. So each array takes some
        # of the `parallel` slots, and depends on the jobs that had them before. Unlike holding jobs
        # back here, that keeps working after this process has ended.
        slots = _slots(self._queued, self._parallel or len(jobs) + len(self._queued))
        for settings, alike in arrays.items():
            for start in range(0, len(alike), _MAX_ARRAY):
                part = alike[start : start + _MAX_ARRAY]
                taken, slots = slots[: len(part)], slots[len(part) :]
                after = set[SlurmId]().union(*taken)
                ids = self._submit_array(json.loads(settings), part, len(taken), after)
                self._queued.update(ids)
                slots += [{ids[0].array}] * len(taken)
        self._wait, self._next_query = _SHORTEST_WAIT, 0.0

    def poll(self) -> list[tuple[Job, Outcome]]:
        if self._stop_file.is_requested():
            for job in [job for key, job in self._jobs.items() if key not in self._stopped]:
                self.stop(job, signal.SIGTERM)
        if time.monotonic() < self._next_query:
            time.sleep(0.1)
            return []
        # Each wait is longer than the last, to spare the controller.
        self._wait = min(1.1 * self._wait, _LONGEST_WAIT)
        self._next_query = time.monotonic() + self._wait
        try:
            queue = still_queued([*self._jobs, *(self._queued or ())])
        except NoAnswerError as error:
            return self._without_answer(error)
        self._is_answering = True
        if self._queued:
            self._queued &= queue
        ended = [(key, self._jobs.pop(key)) for key in list(self._jobs) if key not in queue]
        return [(job, self._outcome(key, job.config["trainer"]["nodes"])) for key, job in ended]

    def running(self) -> list[Job]:
        return [job for job in self._jobs.values() if may_be_locked(job.directory)]

    def stop(self, job: Job, number: int) -> None:
        for slurm_id in (key for key, queued in self._jobs.items() if queued.id == job.id):
            # A running job sees the file of `launcher stop` itself, and then has time to save.
            by_file = number == signal.SIGTERM and self._stop_file.is_requested(look_now=True)
            cancel(slurm_id, only_waiting=by_file)
            if slurm_id in self._stopped and not by_file:
                self._abandoned.add(slurm_id)
            self._stopped[slurm_id] = number
        self._wait, self._next_query = _SHORTEST_WAIT, 0.0

    def _queued_earlier(self) -> set[SlurmId]:
        try:
            return still_queued(submitted_jobs(self._folder.glob("*.submitted")))
        except NoAnswerError as error:
            raise ConfigError(
                f"cluster: {error}\nEarlier jobs of {self._folder.parent} may still be in the "
                "queue, so nothing was submitted. Run the command again when squeue works."
            ) from error

    def _without_answer(self, error: Exception) -> list[tuple[Job, Outcome]]:
        """Go on waiting, except for the jobs that were told twice to stop."""
        if self._is_answering:
            print(f"{error}\nStill waiting. To give up, press Ctrl-C twice.", file=sys.stderr)
        self._is_answering = False
        if left := [key for key in self._jobs if key in self._abandoned]:
            commands = "; ".join(shlex.join(key.cancel_command) for key in left)
            print(f"Jobs may still be queued. Run: {commands}", file=sys.stderr)
        return [(self._jobs.pop(key), NEVER_STARTED) for key in left]

    def _submit_array(
        self, settings: dict[str, Any], jobs: list[Job], at_once: int, after: set[SlurmId]
    ) -> list[SlurmId]:
        if after:
            _add_dependency(after, settings["additional_parameters"])
        sbatch = Sbatch(self._folder)
        sbatch.update_parameters(**settings, array_parallelism=at_once)
        try:
            ids = sbatch.submit_calls(partial(run_on_node, stop_file=self._stop_file), jobs)
        except FailedJobError as error:
            raise ConfigError(f"cluster: sbatch refused the job. {str(error).strip()}") from error
        for job, slurm_id in zip(jobs, ids, strict=True):
            self._jobs[slurm_id] = job
            submission = slurm_id._asdict() | {"config": _as_json(job.config)}
            replace_file(self._submission_file(job), json.dumps(submission).encode())
        array = ids[0].array
        name = f"{array.id} on cluster {array.cluster}" if array.cluster else array.id
        print(f"Submitted Slurm job {name}. Its logs are in {self._folder}", file=sys.stderr)
        return ids

    def _submission_file(self, job: Job) -> Path:
        return self._folder / f"{job.log.stem if job.log else job.directory.name}.submitted"

    def _outcome(self, slurm_id: SlurmId, nodes: int) -> Outcome:
        paths = [JobPaths(self._folder, slurm_id.id, task_id=node) for node in range(nodes)]
        number, log = self._stopped.get(slurm_id), paths[0].stdout
        deadline = time.monotonic() + (0 if number else _FILE_SYSTEM_LAG)
        while not paths[0].result_pickle.exists() and time.monotonic() < deadline:
            time.sleep(0.2)
        # A node that fails before the nodes have met can't tell the first one.
        results = [_result(node) for node in paths]
        failures = (result for result in results if result and result.status == "failed")
        if outcome := next(failures, results[0]):
            return outcome
        if number:
            return Outcome("interrupted", 128 + number) if log.exists() else NEVER_STARTED
        return Outcome("failed", 1, f"Slurm job {slurm_id.id} left no result. See {log}")


def run_on_slurm(job: Job) -> Outcome:
    """Submit one job. Unless `cluster.wait` is false, wait for it, passing stop signals on."""
    runner, signals = SlurmRunner(job.directory / "slurm"), list[int]()
    passed_on = 0
    with on_signals(signals.append):
        runner.submit([job])
        if not job.config["cluster"]["wait"] and not signals:
            return Outcome("pending", directory=job.directory)
        while not (ended := runner.poll()):
            if signals:
                passed_on = signals.pop()
                runner.stop(job, passed_on)
    outcome = ended[0][1]
    if outcome is NEVER_STARTED:
        return Outcome("interrupted", 128 + (passed_on or signal.SIGTERM))
    return outcome


def submitted_jobs(files: Iterable[Path]) -> list[SlurmId]:
    """Return the jobs that these `*.submitted` files name."""
    return [_id_in_submission(json.loads(file.read_bytes())) for file in files]


def sbatch_settings(config: Tree) -> dict[str, Any]:
    """Return submitit's parameters for a job. Each node gets one task, which starts its ranks."""
    cluster, trainer = config["cluster"], config["trainer"]
    gpus = cluster["gpus"]
    if gpus is None:
        gpus = 0 if trainer["device"] == "cpu" else trainer["devices"]
    workers = trainer["workers"]
    if workers == "auto":
        workers = 4 if gpus else 0
    options = (option.removeprefix("--").partition("=") for option in cluster["options"])
    # With submitit's spelling, the user's option replaces one of ours that has the same name.
    extra = {name.replace("-", "_"): value or True for name, _, value in options}
    return {
        "job_name": "".join(c if c.isalnum() else "-" for c in config["name"]),
        "partition": cluster["partition"],
        "account": cluster["account"],
        "time": math.ceil(Duration.parse(cluster["time"]).amount / 60),
        "signal_delay_s": math.ceil(Duration.parse(cluster["grace"]).amount),
        "nodes": trainer["nodes"],
        "ntasks_per_node": 1,
        "gpus_per_node": gpus or None,
        "cpus_per_task": cluster["cpus"] or trainer["devices"] * (1 + workers),
        "mem": cluster["memory"],
        "stderr_to_stdout": True,
        # When one node ends, the others get time to record why, but don't wait for it for long.
        "srun_args": ["--kill-on-bad-exit=0", "--wait=60", "--export=ALL"],
        "setup": [
            # Some versions of srun don't inherit --cpus-per-task.
            "export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK",
            # srun and scontrol must talk to the cluster that runs the job.
            "unset SLURM_CLUSTERS",
        ],
        "wckey": None,  # submitit's default would replace the user's SBATCH_WCKEY
        "additional_parameters": extra if "no_requeue" in extra else {"requeue": True} | extra,
    }


def _as_json(config: Tree) -> Tree:
    return json.loads(json.dumps(for_storage(config)))


def _result(paths: JobPaths) -> Outcome | None:
    if not paths.result_pickle.exists():
        return None
    kind, result = pickle_load(paths.result_pickle)
    if kind == "success":
        return result
    return Outcome("failed", 1, f"{result.splitlines()[-1]} See {paths.stdout}", result)


def _slots(queued: set[SlurmId], count: int) -> list[set[SlurmId]]:
    """Return the jobs that must end before each slot is free, with the free slots first."""
    if len(queued) > count:  # any of them may be the last to run
        return [{job.array for job in queued}] * count
    return [set() for _ in range(count - len(queued))] + [{key} for key in sorted(queued)]


def _id_in_submission(submission: Tree) -> SlurmId:
    return SlurmId(submission["id"], submission.get("cluster", ""))


def _add_dependency(after: set[SlurmId], options: dict[str, Any]) -> None:
    """Change an array's sbatch options, so that it starts only when these jobs have ended."""
    own = [str(options["dependency"])] if "dependency" in options else []
    if own and "?" in own[0]:
        raise ConfigError(
            "cluster.options: Slurm can't join a dependency with '?' to those that "
            "sweep.parallel needs. Leave one of the two out."
        )
    cluster, *others = {job.cluster for job in after}
    requested = requested_clusters(options)
    if others or not (cluster in requested or (cluster and "all" in requested)):
        raise ConfigError(
            "sweep.parallel: Slurm can't make a job wait for one on another cluster. "
            "Submit the whole sweep to one cluster, or set sweep.parallel=null."
        )
    if cluster:
        options.pop("cluster", None)
        options["clusters"] = cluster
    ids = sorted((job.id for job in after), key=lambda job_id: int(job_id.partition("_")[0]))
    options["dependency"] = ",".join([*own, ":".join(["afterany", *ids])])
