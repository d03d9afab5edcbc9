"""Plain PyTorch training code. Only the names in `__all__` are public."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trainers.callbacks import Callback, Context
    from trainers.data.file_sets import FileSet
    from trainers.monitor.tracker import Tracker
    from trainers.partial_fc.head import PartialFC
    from trainers.partial_fc.margin import Margin
    from trainers.task import Graph, Task

__all__ = ["Callback", "Context", "FileSet", "Graph", "Margin", "PartialFC", "Task", "Tracker"]

# Imported on first use, so that config checks can use the modules that need no torch.
_MODULE_OF = {
    "Callback": "callbacks",
    "Context": "callbacks",
    "FileSet": "data.file_sets",
    "Graph": "task",
    "Margin": "partial_fc.margin",
    "PartialFC": "partial_fc.head",
    "Task": "task",
    "Tracker": "monitor.tracker",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULE_OF[name]}"), name)
