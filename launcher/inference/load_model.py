"""`launcher.load_model`: builds a run's model in the caller's own process."""

import linecache
import logging
import os
import random
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from hydra.core.hydra_config import HydraConfig

import trainers
from launcher.config.built_in import built_in_option
from launcher.config.targets import find_module
from launcher.config.tree import Tree
from launcher.errors import ConfigError
from launcher.inference.commands import head_builder
from launcher.inference.config import compose_for_run, locate_run
from launcher.inference.request import Request
from launcher.job.hydra_job import HydraJob
from launcher.job.targets import Target
from launcher.job.tasks import MODEL_ARGUMENTS, SavedDataset, build_task
from launcher.runs.code import Code, CodeImporter, module_name, own_module
from launcher.runs.folder import RunFolder
from trainers.checkpoint.result import Result, load_trained, read_trained
from trainers.seeds import Purpose, derive, seed_globals
from trainers.task import Task
from trainers.world import World

_CPU = World(torch.device("cpu"))


def load_trained_model(
    path: Path, overrides: Sequence[str], config_dirs: Sequence[str]
) -> torch.nn.Module:
    """Return the model of the run, checkpoint or weights file at `path`, in eval mode."""
    if path.is_file() and not RunFolder.of_weights(path):
        raise ConfigError(f"{path} is a file of no run. Name the folder of a run.")
    folder, checkpoint = locate_run(path.parent if path.is_file() else path)
    with _global_state_restored():
        frozen = compose_for_run(Request("load_model"), folder, overrides, config_dirs)
        with _run_modules_imported(folder.code_for(frozen), frozen):
            config = HydraJob(frozen, folder.path, []).resolved()
            weights = read_trained(checkpoint or folder.path, _CPU)
            Target.of(config, "model")  # imports its library, which sets up its own logging
            with _logging_restored(reset_new_loggers=True):
                return _trained_task(config, folder, weights).inference_model().eval()


def _trained_task(config: Tree, folder: RunFolder, weights: Result) -> Task:
    """Build the trained task, if possible without the user's data set, whose files may be gone."""

    def seed() -> None:
        # Seed as training did, for random values that aren't saved, such as a fixed projection.
        seed_globals(derive(Purpose.WEIGHTS, config["seed"])[0])

    def whole_task(dataset: SavedDataset | None) -> Task:
        seed()
        task = build_task(config, head_builder(config, _CPU), folder, dataset=dataset)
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
        if not built_in_option("dataset", config["dataset"]) and _returns_plain_model(config):
            with suppress(Exception):  # the error above says more
                seed()
                return _model_alone(config, folder, weights, saved)
        raise


def _returns_plain_model(config: Tree) -> bool:
    """Return whether the task's `inference_model` is simply the model that it is given."""
    task = Target.of(config, "task")
    cls = task.partial.func  # type: ignore[attr-defined]
    is_task = isinstance(cls, type) and issubclass(cls, Task)
    return is_task and "model" in task.parameters and cls.inference_model is Task.inference_model


def _model_alone(
    config: Tree, folder: RunFolder, weights: Result, saved: SavedDataset | None
) -> Task:
    """Build the trained model inside a plain `Task`, which needs no data set."""
    arguments = saved.model_arguments if saved else {}
    task = Task(Target.of(config, "model").build(run_folder=folder.path, **arguments), None)
    own = task.model.state_dict()
    state = {k: x for k, x in weights.state.items() if k in own or not k.startswith("task.")}
    load_trained(task, replace(weights, state=state))
    return task


@contextmanager
def _global_state_restored() -> Iterator[None]:
    """On exit, restore the seeds, threads, logging, environment, import path and Hydra's config."""
    with ExitStack() as undo:
        undo.enter_context(torch.random.fork_rng(devices=[]))
        undo.enter_context(warnings.catch_warnings())
        undo.enter_context(_logging_restored())
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        undo.callback(_set_threads, torch.get_num_threads())
        undo.callback(_set_environment, dict(os.environ))
        undo.callback(setattr, HydraConfig.instance(), "cfg", HydraConfig.instance().cfg)
        for paths in (sys.path, trainers.__path__):
            undo.callback(paths.__setitem__, slice(None), list(paths))
        yield


@contextmanager
def _run_modules_imported(code: Code, config: Tree) -> Iterator[None]:
    """Let the run's copy of the user's modules be imported, and then restore the caller's.

    If the caller's modules are the same files, they are shared, and stay imported.
    """
    files = {module_name(file): file for file in code}
    names = {name.rsplit(".", depth)[0] for name in files for depth in range(name.count(".") + 1)}
    names.discard("trainers")
    shared = all(_callers_module(name) == {file: code[file]} for name, file in files.items())
    hidden = {} if shared else {name: sys.modules.pop(name) for name in names & sys.modules.keys()}
    importer = CodeImporter(code, config)
    try:
        yield
    finally:
        sys.meta_path.remove(importer)
        if not shared:
            for name in names:
                sys.modules.pop(name, None)
        sys.modules.update(hidden)
        for module in code.values():
            linecache.cache.pop(module.origin, None)


@contextmanager
def _logging_restored(reset_new_loggers: bool = False) -> Iterator[None]:
    """On exit, restore the log levels, the root's handlers and transformers' progress bars.

    By default a new logger keeps its level, since its library may have set that on import.
    """
    levels, handlers = {logger: logger.level for logger in _loggers()}, logging.root.handlers[:]
    hub = sys.modules.get("transformers.utils.logging")
    had_bars = hub and hub.is_progress_bar_enabled()
    try:
        yield
    finally:
        logging.root.handlers[:] = handlers
        for logger in _loggers():
            default = logging.NOTSET if reset_new_loggers and not logger.handlers else logger.level
            level = levels.get(logger, default)
            if logger.level != level:
                logger.setLevel(level)
        if hub and had_bars and not hub.is_progress_bar_enabled():
            hub.enable_progress_bar()


def _loggers() -> list[logging.Logger]:
    named = logging.root.manager.loggerDict.copy().values()
    return [logging.root, *(logger for logger in named if isinstance(logger, logging.Logger))]


def _callers_module(name: str) -> Code:
    with suppress(ImportError, ValueError):
        if spec := find_module(name):
            return own_module(name, spec.origin)
    return {}


def _set_threads(count: int) -> None:
    if torch.get_num_threads() != count:
        torch.set_num_threads(count)


def _set_environment(variables: dict[str, str]) -> None:
    for name in os.environ.keys() - variables.keys():
        del os.environ[name]
    os.environ.update(variables)
