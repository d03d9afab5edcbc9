"""The Python API, for using the launcher from a script or a notebook."""

import os
import signal
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from omegaconf import DictConfig, OmegaConf

from launcher.config.tree import META, PROGRAM, Tree, is_program, to_tree, without_meta
from launcher.errors import ConfigError
from launcher.execution.launch import launch
from launcher.results.rows import read_row
from launcher.runs.folder import RunFolder
from launcher.runs.remote import is_remote
from launcher.runs.sources import resolve_source
from launcher.source import Source, as_saved_config
from trainers.errors import TrainingError

if TYPE_CHECKING:
    import torch

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class Run:
    """A run, as its folder describes it.

    Attributes:
        dir: The run's folder.
        status: "running", "finished", "failed", "interrupted", "paused" or "pruned". A job that
            `run` has only submitted, under `cluster.wait=false`, is "pending".
        metrics: The last value of each metric, or None where it was not finite.
        config: The config that the run was started with.
        error: Why the run failed, or None.
        unmet: A sentence for each condition of `expect` that the finished run fails.
    """

    dir: Path
    status: str
    metrics: dict[str, float | None]
    config: DictConfig
    error: str | None
    unmet: tuple[str, ...] = ()

    @property
    def history(self) -> list[dict[str, float | None]]:
        """The events that `metrics.jsonl` holds now. Each has a "step", and the values of it."""
        return list(RunFolder(self.dir).read_events())


def compose(
    *overrides: str, config_dir: PathLike | None = None, config_name: str | None = None
) -> DictConfig:
    """Compose and validate a config, as the command does. This doesn't import torch.

    Args:
        *overrides: Command-line overrides, such as "optimizer=adamw".
        config_dir: A folder of your own options, as for `--config-dir`.
        config_name: Your own primary config, as for `--config-name`.

    Returns:
        A config to edit, save or pass to `run`. Its files need not exist, and required values may
        be missing, until `run` checks them.

    Raises:
        ValueError: With a line for each mistake.
    """
    return _compose(Source(_folders(config_dir), config_name), overrides)


def load_config(path: PathLike, *overrides: str, config_dir: PathLike | None = None) -> DictConfig:
    """Like `compose`, but start from a saved config, as `--from` does.

    Args:
        path: A YAML or JSON file, or a run's folder.
        *overrides: Command-line overrides to apply to it.
        config_dir: A folder of your own options, as for `--config-dir`.
    """
    return _compose(Source(_folders(config_dir), saved=os.fspath(path)), overrides)


def run(config: DictConfig) -> Run:
    """Train in a process of its own, and wait for the end.

    Args:
        config: From `compose` or `load_config`. If its `output_dir` holds a run, that one resumes.

    Returns:
        The run. If training failed, its status is "failed".

    Raises:
        ValueError: If the config or the data is refused before the run begins.
    """
    given = as_saved_config(to_tree(config) | {META: OmegaConf.get_cache(config)[META]}, "config")
    outcome = launch(Source().composer(saved=given).compose([]), [], from_server=True)
    if outcome.exit_code == 128 + signal.SIGINT:
        raise KeyboardInterrupt
    if outcome.status == "pending" and outcome.directory:  # under cluster.wait=false
        return Run(outcome.directory, outcome.status, {}, config, None)
    if outcome.directory and RunFolder(outcome.directory).holds_run:
        found = load_run(outcome.directory)
        if (found.status, found.error) == (outcome.status, outcome.error):
            return replace(found, unmet=outcome.unmet)
    cause = f"{outcome.traceback or ''}{outcome.error or outcome.status}"
    raise ConfigError(cause) if outcome.exit_code == 2 else TrainingError(cause)


def load_run(path: PathLike) -> Run:
    """Read a run's status, metrics and config. This is safe while the run is training.

    Args:
        path: The run's folder, or a sweep's for its best run.

    Raises:
        ValueError: If the folder holds no run, or one that can't be read.
    """
    folder = RunFolder.existing(_source(path))
    config, row = _as_omegaconf(folder.recorded_config()), read_row(folder.path)
    status, metrics, error = (row.record[name] for name in ("status", "metrics", "error"))
    return Run(folder.path, status, metrics, config, error, row.unmet or ())


def load_model(
    path: PathLike,
    *overrides: str,
    code: Literal["saved", "current"] | None = None,
    config_dir: PathLike | None = None,
) -> "torch.nn.Module":
    """Build a run's model with its trained weights, on the CPU and in eval mode.

    This needs no training data, and leaves the seeds, threads and logging of your process alone.
    The run's config names classes that are imported, so load only runs that you trust.

    Args:
        path: A run's folder, one of its checkpoints, or a sweep's folder for its best run.
        *overrides: Overrides of your own classes' arguments, such as a path that has moved.
        code: If your code has changed since the run, "saved" builds the model from the copy in
            the run's folder, and "current" from today's files.
        config_dir: A folder of your own options, as for `--config-dir`.

    Returns:
        The task's `inference_model()`, which includes any output layer that the task has added.

    Raises:
        ValueError: If there are no weights, they don't fit, or your code has changed.

    Example::

        model = launcher.load_model("outputs/first")
        outputs = model(inputs)
    """
    from launcher.inference.load_model import load_trained_model  # imports torch

    given = [*overrides, f"code={code}"] if code else overrides
    return load_trained_model(_source(path), given, _folders(config_dir))


def _source(path: PathLike) -> Path:
    return resolve_source(str(path) if is_remote(path) else Path(path).expanduser().absolute())


def _compose(source: Source, overrides: tuple[str, ...]) -> DictConfig:
    return _as_omegaconf(source.composer(overrides).compose(overrides, complete=False))


def _folders(config_dir: PathLike | None) -> list[str]:
    return [os.fspath(config_dir)] if config_dir else []


def _as_omegaconf(config: Tree) -> DictConfig:
    settings = without_meta(config)
    if is_program(config):
        settings = {name: x for name, x in config[PROGRAM].items() if name != "hydra"}
    node = OmegaConf.create(settings)
    OmegaConf.set_struct(node, True)  # so that assigning to a mistyped key raises
    # META goes in OmegaConf's cache, which is copied with the config, so that users don't see it.
    OmegaConf.get_cache(node)[META] = config[META]
    return node
