"""What the fork server does once, so that no job has to. Only the server imports this module.

Nothing here may import the user's code, use CUDA or start a thread. A shipped task names further
modules in its schema's `preloaded`.
"""

import atexit
import gc
import os
import platform
from importlib import import_module

_MODULES = (
    "torch._dynamo",  # every optimizer imports it
    "launcher.execution.process",
    "launcher.job.rank",
    "trainers.monitor.tensorboard",
    "tensorboard.plugins.hparams.metadata",
    "filelock",
    "encodings.utf_8_sig",
    "multiprocessing.popen_forkserver",
    "numpy.ctypeslib",
)


def _preload() -> None:
    # The imports make many lasting objects. A collection would walk them in vain, and in a job
    # it would also copy every page that they are on.
    gc.disable()
    try:
        for name in _MODULES:
            import_module(name)
        _fill_caches()
    finally:
        gc.freeze()
        gc.enable()


def _fill_caches() -> None:
    from launcher.config.built_in import option_defaults
    from launcher.config.schema import COMPONENTS, OPTIONS
    from launcher.job.hydra_job import hydra_defaults
    from launcher.runs.provenance import library_versions

    for group in (*COMPONENTS, "tracker"):
        for name in OPTIONS[group]:
            option_defaults(group, name)
    hydra_defaults()
    library_versions()
    platform.platform()  # the first call starts a process


_preload()
# Taking torch apart takes half a second, for which a pipe from the command would stay open.
atexit.register(os._exit, 0)
