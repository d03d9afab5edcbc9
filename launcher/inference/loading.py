"""`launcher.load_model`: builds a run's model in the caller's own process."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch

from launcher.config.built_in import built_in_option
from launcher.config.tree import Tree
from launcher.errors import ConfigError
from launcher.inference.commands import head_to_score
from launcher.inference.isolation import importing, leaving_no_trace, logging_kept
from launcher.inference.request import Request
from launcher.inference.run_config import compose_for_run, locate
from launcher.job.hydra_job import HydraJob
from launcher.job.targets import Target
from launcher.job.tasks import MODEL_ARGUMENTS, SavedDataset, build_task
from launcher.runs.folder import RunFolder
from trainers.checkpoint.result import Result
from trainers.checkpoint.trained import load_trained, read_trained
from trainers.seeds import Stream, derive, seed_globals
from trainers.task import Task
from trainers.world import World

_CPU = World(torch.device("cpu"))


def load_trained_model(
    path: Path, overrides: Sequence[str], config_dirs: Sequence[str]
) -> torch.nn.Module:
    if path.is_file() and not RunFolder.of_weights(path):
        raise ConfigError(f"{path} is a file of no run. Name the folder of a run.")
    folder, checkpoint = locate(path.parent if path.is_file() else path)
    with leaving_no_trace():
        frozen = compose_for_run(Request("load_model"), folder, overrides, config_dirs)
        with importing(folder.code_for(frozen), frozen):
            config = HydraJob(frozen, folder.path, []).resolved()
            weights = read_trained(checkpoint or folder.path, _CPU)
            Target.of(config, "model")  # imports its library, which sets up its own logging
            with logging_kept(also_new=True):
                return _trained_task(config, folder, weights).inference_model().eval()


def _trained_task(config: Tree, folder: RunFolder, weights: Result) -> Task:
    """A user's own data set may read its files when it is built, so it is built only if needed."""

    def seed() -> None:
        # As in training, for what is random and not among the weights, such as a fixed projection.
        seed_globals(derive(Stream.WEIGHTS, config["seed"])[0])

    def whole_task(dataset: SavedDataset | None) -> Task:
        seed()
        task = build_task(config, head_to_score(config, _CPU), folder, dataset=dataset)
        load_trained(task, weights)
        return task

    metadata = folder.read_metadata() or {}
    saved = SavedDataset(metadata) if MODEL_ARGUMENTS in metadata else None
    if saved is not None:
        with suppress(Exception):  # the user's task may ask anything of its data set
            return whole_task(saved)
    try:
        return whole_task(None)
    except Exception:
        if not built_in_option("dataset", config["dataset"]) and _gives_its_model(config):
            with suppress(Exception):  # the error above says more
                seed()
                return _model_alone(config, folder, weights, saved)
        raise


def _gives_its_model(config: Tree) -> bool:
    task = Target.of(config, "task")
    cls = task.partial.func  # type: ignore[attr-defined]
    is_task = isinstance(cls, type) and issubclass(cls, Task)
    return is_task and "model" in task.parameters and cls.inference_model is Task.inference_model


def _model_alone(
    config: Tree, folder: RunFolder, weights: Result, saved: SavedDataset | None
) -> Task:
    arguments = saved.model_arguments if saved else {}
    task = Task(Target.of(config, "model").build(run_folder=folder.path, **arguments), None)
    own = task.model.state_dict()
    state = {k: x for k, x in weights.state.items() if k in own or not k.startswith("task.")}
    load_trained(task, replace(weights, state=state))
    return task
