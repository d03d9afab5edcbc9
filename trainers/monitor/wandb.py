"""The Weights & Biases tracker."""

import html
import logging
import os
import secrets
import shlex
import signal
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from trainers.errors import InputError
from trainers.monitor.tracker import RunInfo, Tracker
from trainers.system.atomic_write import replace_file

if TYPE_CHECKING:
    from PIL.Image import Image

log = logging.getLogger(__name__)

# W&B would otherwise wait for a lost network for ever. What isn't sent stays for `wandb sync`.
_SECONDS_FOR_LAST_UPLOAD = 45


class WeightsAndBiases(Tracker):
    def __init__(self, entity: str | None, project: str | None) -> None:
        # A wandb/ folder of logs in the working folder is found too, but has no origin.
        if not getattr(find_spec("wandb"), "origin", None):
            raise InputError(
                "tracker=wandb needs the wandb package. In a clone of launcher, run: "
                'pip install ".[wandb]"'
            )
        self._entity, self._project = entity, project

    def start(self, run: RunInfo) -> None:
        import wandb  # only now, so that other ranks don't pay for it

        self._wandb = wandb
        training_process = os.getppid()
        try:
            self._run = wandb.init(
                entity=self._entity,
                project=self._project,
                name=f"{run.name}/{run.directory.name}",
                id=_run_id(run.directory / "wandb" / "id"),
                resume="allow",
                dir=run.directory,
                config=_nested(run.settings),
                # TensorBoard's files hold pictures that `log.images` may keep from W&B.
                sync_tensorboard=False,
                settings=wandb.Settings(
                    console="off",
                    quiet=True,
                    finish_timeout=_SECONDS_FOR_LAST_UPLOAD,
                    finish_timeout_raises=True,
                    x_stats_pid=training_process,
                    stop_fn=lambda: os.kill(training_process, signal.SIGINT),
                ),
            )
        except wandb.errors.UsageError as error:
            raise InputError(str(error)) from error
        except Exception:
            wandb.teardown()  # or its service would keep the run's id, and refuse the next try
            raise
        # W&B drops events whose own step isn't new, as those repeated after a crash aren't.
        # So its step only counts events, and ours is the charts' axis.
        self._run.define_metric("step", hidden=True)
        self._run.define_metric("*", step_metric="step")

    def log_metrics(self, step: int, metrics: Mapping[str, float]) -> None:
        self._run.log({**metrics, "step": step})

    def log_text(self, step: int, name: str, text: str) -> None:
        page = self._wandb.Html(f"<pre>{html.escape(text)}</pre>", data_is_not_path=True)
        self._run.log({name: page, "step": step})

    def log_image(self, step: int, name: str, image: "Image") -> None:
        self._run.log({name: self._wandb.Image(image), "step": step})

    def log_histogram(
        self, step: int, name: str, counts: Sequence[int], edges: Sequence[float]
    ) -> None:
        bins = np.array(counts), np.array(edges)
        self._run.log({name: self._wandb.Histogram(np_histogram=bins), "step": step})

    def close(self, status: str) -> None:
        folder = shlex.quote(str(Path(self._run.dir).parent))
        try:
            self._run.finish(exit_code=1 if status == "failed" else 0)
        except Exception as error:  # a second call of finish() would do nothing
            log.warning("W&B's upload failed with %r. To complete it: wandb sync %s", error, folder)


def _run_id(file: Path) -> str:
    """Return the run's W&B id.

    It is kept in the run's folder, so it survives a move but not a fork.
    """
    if not file.exists():
        file.parent.mkdir(exist_ok=True)
        replace_file(file, secrets.token_hex(8).encode())
    return file.read_text(encoding="ascii").strip()


def _nested(settings: Mapping[str, object]) -> dict[str, Any]:
    """Return the settings as nested dicts, since W&B's filters don't take dots in a key."""
    tree: dict[str, Any] = {}
    for key, value in settings.items():
        *sections, name = key.split(".")
        node = tree
        for section in sections:
            node = node.setdefault(section, {})
        node[name] = value
    return tree
