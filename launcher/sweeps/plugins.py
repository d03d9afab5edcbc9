"""Sweeps under a third-party Hydra sweeper or launcher. Each job returns its objective."""

from collections.abc import Sequence
from dataclasses import dataclass

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.hydra import Hydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from omegaconf import DictConfig

from launcher.config.compose import Composer, Source
from launcher.errors import ConfigError
from launcher.runs.folder import RunFolder
from launcher.train import launch, report
from trainers.errors import TrainingError


@dataclass(frozen=True)
class _Job:
    source: Source

    def __call__(self, _config: DictConfig) -> float | None:
        hydra = HydraConfig.get()
        overrides = list(hydra.overrides.task)
        config = self.source.composer().compose(overrides)
        outcome = launch(config | {"output_dir": hydra.runtime.output_dir}, overrides, True)
        if report(outcome) or not outcome.directory:
            raise TrainingError(f"{hydra.runtime.output_dir}: {outcome.error or outcome.status}")
        return RunFolder(outcome.directory).read_record()["objective"]["value"]


def sweep_with_plugins(
    source: Source, composer: Composer, overrides: Sequence[str], folder: str
) -> int:
    if source.saved or composer.saved:
        raise ConfigError("--from: Hydra's plugins compose from the config groups. Leave it out.")
    quoted = folder.replace("'", r"\'")
    own = [text for text in overrides if not text.startswith("output_dir=")]
    hydra = Hydra("launcher", ConfigLoaderImpl(composer.library.search_path))
    try:
        hydra.multirun(composer.root, _Job(source), [*own, f"hydra.sweep.dir='{quoted}'"])
    except HydraException as error:
        raise ConfigError(str(error)) from error
    except TrainingError:  # the job has printed its cause
        return 1
    return 0
