"""A Hydra-based experiment launcher for PyTorch. Only the names in `__all__` are public."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from launcher.api import compose, load_config, load_model, load_run, run
    from launcher.scores import log

__all__ = ["compose", "load_config", "load_model", "load_run", "log", "run"]


def __getattr__(name: str) -> Any:
    # The import waits until a name is used, since `__main__` must fix the import path first.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module("launcher.scores" if name == "log" else "launcher.api"), name)
