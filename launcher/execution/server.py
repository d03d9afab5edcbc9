"""The fork server, which imports torch once for many jobs, and never touches CUDA."""

import multiprocessing
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from multiprocessing import forkserver, resource_tracker
from multiprocessing.process import BaseProcess
from types import ModuleType
from typing import Any

from trainers.system.signals import stop_signals_blocked

TRAINING_PRELOAD = "launcher.execution.preload"


def start_from_server(
    target: Callable[..., None], arguments: tuple[Any, ...], preloaded: list[str] | None = None
) -> BaseProcess:
    """Start a process from the server, and the server too if it isn't running.

    The process gets the server's environment, so `target` must set its own. A new server imports
    the `preloaded` modules, which by default are those of a training job.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(preloaded or [TRAINING_PRELOAD])
    # The server would look in the working folder first, where a user's `trainers/` may hide ours.
    import_path = {"PYTHONSAFEPATH": "1", "PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    # These two must outlive a signal to the whole process group, to report how jobs ended.
    for helper in (resource_tracker, forkserver):
        with stop_signals_blocked(), _with_variables(import_path):
            helper.ensure_running()
    process = context.Process(target=target, args=arguments)
    # Otherwise multiprocessing would run the caller's script again in the child.
    main, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
    try:
        process.start()
    finally:
        sys.modules["__main__"] = main
    return process


@contextmanager
def _with_variables(variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(before)
