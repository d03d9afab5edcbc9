"""The launcher from a script or a notebook."""

import os
import signal
from dataclasses import dataclass
from pathlib import Path

from omegaconf import DictConfig, OmegaConf

from launcher.config.compose import Composer
from launcher.config.library import built_in
from launcher.config.tree import Tree, escaped
from launcher.errors import ConfigError
from launcher.results.rows import read_row
from launcher.runs.folder import RunFolder
from launcher.train import launch
from trainers.errors import TrainingError

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class Run:
    dir: Path
    status: str
    metrics: dict[str, float | None]
    config: DictConfig
    error: str | None


def compose(*overrides: str, config_dir: PathLike | None = None) -> DictConfig:
    """A validated config. Files and required values are looked for by `run`."""
    return _as_omegaconf(Composer.create(_folders(config_dir)).compose(overrides, complete=False))


def load_config(path: PathLike, *overrides: str, config_dir: PathLike | None = None) -> DictConfig:
    """Like `compose`, from a saved YAML or JSON file or a run folder."""
    composer = Composer.create(_folders(config_dir), saved=Path(path).expanduser())
    return _as_omegaconf(composer.compose(overrides, complete=False))


def run(config: DictConfig) -> Run:
    """Train in a process of its own, and wait. A run that fails has the status "failed".

    Raises ValueError for a config or input that is refused before the run begins.
    """
    given: Tree = OmegaConf.to_container(config)  # type: ignore[assignment]
    outcome = launch(Composer(built_in(), saved=given).compose([]), [], from_server=True)
    if outcome.exit_code == 128 + signal.SIGINT:
        raise KeyboardInterrupt
    if outcome.directory and RunFolder(outcome.directory).holds_run:
        found = load_run(outcome.directory)
        if (found.status, found.error) == (outcome.status, outcome.error):
            return found
    cause = f"{outcome.traceback or ''}{outcome.error or outcome.status}"
    raise ConfigError(cause) if outcome.exit_code == 2 else TrainingError(cause)


def load_run(path: PathLike) -> Run:
    folder = RunFolder(Path(path).expanduser().absolute())
    if not folder.holds_run:
        raise ConfigError(f"{folder.path} is not a run folder, since it has no run.json.")
    folder.read_record()  # refuses a damaged record, or a newer format
    record, config = read_row(folder.path).record, _as_omegaconf(folder.read_config())
    return Run(folder.path, record["status"], record["metrics"], config, record["error"])


def _folders(config_dir: PathLike | None) -> list[Path]:
    return [Path(config_dir).expanduser()] if config_dir else []


def _as_omegaconf(config: Tree) -> DictConfig:
    node = OmegaConf.create(escaped(config))
    OmegaConf.set_struct(node, True)  # so that assigning to a mistyped key raises
    return node
