"""The MLflow tracker."""

import json
import logging
import os
import re
import time
import uuid
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock

from trainers.monitor.plots import chart
from trainers.monitor.tracker import RunInfo, Tracker
from trainers.system.atomic_write import replace_file

if TYPE_CHECKING:
    from PIL.Image import Image

log = logging.getLogger(__name__)

_SQLITE = "sqlite:///"
_STATUSES = {"finished": "FINISHED", "failed": "FAILED"}
_CLIENT_DEFAULTS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    # Failed calls are made again anyway. The client's own tries take minutes, and say nothing.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "30",
}
_LAUNCH_TAG = "launcher_launch"


class MLflow(Tracker):
    def __init__(self, uri: str | None, experiment: str | None) -> None:
        self._uri = uri or os.environ.get("MLFLOW_TRACKING_URI") or f"{_SQLITE}mlflow.db"
        self._experiment = experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME") or "Default"
        self._launch: str | None = None
        self._timestamps: dict[int, int] = {}  # by step

    def start(self, run: RunInfo) -> None:
        for name, value in _CLIENT_DEFAULTS.items():
            os.environ.setdefault(name, value)
        import mlflow  # only now, so that other ranks don't pay for it

        self._mlflow, file = mlflow, run.directory / "mlflow.json"
        earlier = json.loads(file.read_bytes()) if file.exists() else {}
        # A resume from another working folder must find the same database.
        folder = earlier["cwd"] if os.path.isdir(earlier.get("cwd", "")) else os.getcwd()
        uri, lock = _locate(self._uri, Path(folder))
        with lock:
            self._client: Any = mlflow.MlflowClient(uri)
            tracked = self._reopen(earlier.get("run_id")) or self._create(run)
        self._id = tracked.info.run_id
        replace_file(file, json.dumps({"run_id": self._id, "cwd": folder}).encode())
        # MLflow refuses another value for a parameter, so those of the first launch stay.
        settings = {_valid_name(key): str(value) for key, value in run.settings.items()}
        new = settings.keys() - tracked.data.params.keys()
        self._log_params([mlflow.entities.Param(key, settings[key]) for key in new])

    def log_metrics(self, step: int, metrics: Mapping[str, float]) -> None:
        self.log_events([(step, metrics)])

    def log_events(self, events: Sequence[tuple[int, Mapping[str, float]]]) -> None:
        batch = []
        for step, metrics in events:
            # The server ignores a repeated value only if its timestamp is the same.
            timestamp = self._timestamps.setdefault(step, int(1000 * time.time()))
            for name, value in metrics.items():
                batch.append(
                    self._mlflow.entities.Metric(_valid_name(name), value, timestamp, step)
                )
        self._client.log_batch(self._id, batch, synchronous=True)

    def log_text(self, step: int, name: str, text: str) -> None:
        self._client.log_text(self._id, text, f"text/{_valid_name(name)}/step-{step}.txt")

    def log_image(self, step: int, name: str, image: "Image") -> None:
        key = _valid_name(name).encode("ascii", "replace").decode().replace("?", "_")
        self._client.log_image(self._id, image, key=key, step=step, synchronous=True)

    def log_histogram(
        self, step: int, name: str, counts: Sequence[int], edges: Sequence[float]
    ) -> None:
        """Log a histogram as a picture, since MLflow has no histograms."""

        def draw(figure: Any) -> None:
            figure.add_subplot().stairs(counts, edges, fill=True)

        self.log_image(step, name, chart((4.8, 3.6), draw))

    def close(self, status: str) -> None:
        self._client.set_terminated(self._id, _STATUSES.get(status, "KILLED"))

    def _reopen(self, run_id: str | None) -> Any:
        """Return the MLflow run of an earlier launch, or None if it doesn't exist."""
        if not run_id:
            return None
        try:
            if (tracked := self._client.get_run(run_id)).info.lifecycle_stage == "active":
                self._client.update_run(run_id, status="RUNNING")
                return tracked
        except self._mlflow.MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
        log.warning("MLflow no longer has the run %s, so it gets a new one.", run_id)
        return None

    def _create(self, run: RunInfo) -> Any:
        client, name = self._client, f"{run.name}/{run.directory.name}"
        try:
            if not client.get_experiment_by_name(self._experiment):
                client.create_experiment(self._experiment)
        except self._mlflow.MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":  # as by another job of the sweep
                raise
        experiment = client.get_experiment_by_name(self._experiment)
        if self._launch:  # the server may have created the run, although its answer was lost
            query = f"tags.{_LAUNCH_TAG} = '{self._launch}'"
            if found := client.search_runs([experiment.experiment_id], query):
                return found[0]
        self._launch = uuid.uuid4().hex
        tags = {_LAUNCH_TAG: self._launch}
        return client.create_run(experiment.experiment_id, run_name=name, tags=tags)

    def _log_params(self, params: list[Any]) -> None:
        """Log the parameters, except those that the server refuses, such as a long value."""
        try:
            self._client.log_batch(self._id, params=params, synchronous=True)
        except self._mlflow.MlflowException as error:
            if error.error_code != "INVALID_PARAMETER_VALUE":
                raise
            if len(params) == 1:
                log.warning("MLflow refuses the setting %s: %s", params[0].key, error)
                return
            self._log_params(params[: len(params) // 2])
            self._log_params(params[len(params) // 2 :])


def _locate(uri: str, folder: Path) -> tuple[str, AbstractContextManager[Any]]:
    """Return the URI with an absolute path, and a lock if it names a local database.

    Without the lock, jobs that start together would all create the database's tables.
    """
    if not uri.startswith(_SQLITE):
        return uri, nullcontext()
    file, mark, options = uri.removeprefix(_SQLITE).partition("?")
    path = folder / os.path.expanduser(file)
    return f"{_SQLITE}{path}{mark}{options}", FileLock(f"{path}.lock")


def _valid_name(name: str) -> str:
    """Return the name as MLflow takes it: a tidy relative path of a few kinds of character."""
    parts = (re.sub(r"[^\w.\- ]", "_", part).strip(".") for part in name.split("/"))
    return "/".join(part or "_" for part in parts)[:250]
