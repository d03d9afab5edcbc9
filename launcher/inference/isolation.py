"""Does a job's work in the caller's process, and puts back the global state that it touches."""

import linecache
import logging
import os
import random
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import numpy as np
import torch
from hydra.core.hydra_config import HydraConfig

import trainers
from launcher.config.targets import find_module
from launcher.config.tree import Tree
from launcher.job.code_import import CodeImporter
from launcher.runs.code import Code, module_name, own_module


@contextmanager
def leaving_no_trace() -> Iterator[None]:
    """Keeps the seeds, threads, logging, environment, import path and Hydra's config."""
    with ExitStack() as undo:
        undo.enter_context(torch.random.fork_rng(devices=[]))
        undo.enter_context(warnings.catch_warnings())
        undo.enter_context(logging_kept())
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        undo.callback(_set_threads, torch.get_num_threads())
        undo.callback(_set_environment, dict(os.environ))
        undo.callback(setattr, HydraConfig.instance(), "cfg", HydraConfig.instance().cfg)
        for paths in (sys.path, trainers.__path__):
            undo.callback(paths.__setitem__, slice(None), list(paths))
        yield


@contextmanager
def importing(code: Code, config: Tree) -> Iterator[None]:
    """Serves the run's modules. They stay imported only if they are the caller's own too."""
    files = {module_name(file): file for file in code}
    names = {name.rsplit(".", depth)[0] for name in files for depth in range(name.count(".") + 1)}
    names.discard("trainers")
    shared = all(_as_the_caller_has_it(name) == {file: code[file]} for name, file in files.items())
    hidden = {} if shared else {name: sys.modules.pop(name) for name in names & sys.modules.keys()}
    importer = CodeImporter(code, config)
    try:
        yield
    finally:
        sys.meta_path.remove(importer)
        for name in () if shared else names:
            sys.modules.pop(name, None)
        sys.modules.update(hidden)
        for module in code.values():
            linecache.cache.pop(module.origin, None)


@contextmanager
def logging_kept(also_new: bool = False) -> Iterator[None]:
    """Loggers made meanwhile keep their level unless `also_new`, as an import may have set it."""
    levels, handlers = {logger: logger.level for logger in _loggers()}, logging.root.handlers[:]
    hub = sys.modules.get("transformers.utils.logging")
    had_bars = hub and hub.is_progress_bar_enabled()
    try:
        yield
    finally:
        logging.root.handlers[:] = handlers
        for logger in _loggers():
            default = logging.NOTSET if also_new and not logger.handlers else logger.level
            if logger.level != (level := levels.get(logger, default)):
                logger.setLevel(level)
        if hub and had_bars and not hub.is_progress_bar_enabled():
            hub.enable_progress_bar()


def _loggers() -> list[logging.Logger]:
    named = logging.root.manager.loggerDict.copy().values()
    return [logging.root, *(logger for logger in named if isinstance(logger, logging.Logger))]


def _as_the_caller_has_it(name: str) -> Code:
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
