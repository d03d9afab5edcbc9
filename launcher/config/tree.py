"""Helpers for a frozen config, which is nested plain dicts."""

import copy
import json
import pickle
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from omegaconf import DictConfig, OmegaConf

Tree = dict[str, Any]
REQUIRED = "???"
#: The section that records how a config was composed. It holds no settings, only these entries:
#: - `options`: the chosen option of each group.
#: - `own`: the names that look like ours but are the user's.
#: - `schemas`: the dataclass of each structured node.
#: - `hidden`: the text by which each hidden value is compared.
#: - `hydra`: those of Hydra's settings that the job follows.
#: - `data`: "current" if the command has `data=current`. This entry is never stored.
#: - `launch`: what the job of a Hydra program needs to start. This entry is never stored.
META = "_meta_"
#: A job of a user's Hydra program has the program's whole config under this key, where none of our
#: names applies. Our own keys beside it say only where the job runs and how it is scored.
PROGRAM = "_program_"


def is_program(config: Tree) -> bool:
    """Return whether this is the config of a job of `hydra/sweeper=launcher`."""
    return PROGRAM in config


def select(tree: Any, key: str, default: Any = None) -> Any:
    """Return the value at a dotted key, or the default."""
    for part in key.split("."):
        if not (isinstance(tree, dict) and part in tree):
            return default
        tree = tree[part]
    return tree


def has(tree: Tree, key: str) -> bool:
    return select(tree, key, ...) is not ...


def assign(tree: Tree, key: str, value: Any) -> None:
    """Set the value at a dotted key, and create the sections above it."""
    *parents, name = key.split(".")
    for part in parents:
        tree = tree.setdefault(part, {})
    tree[name] = value


def remove(tree: Tree, key: str) -> Any:
    """Remove a dotted key, and return its value."""
    parent, _, name = key.rpartition(".")
    return (select(tree, parent) if parent else tree).pop(name)


def leaves(tree: Tree, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the dotted key and the value of each setting."""
    for name, value in tree.items():
        if not isinstance(value, dict):
            yield f"{prefix}{name}", value
        elif name != META:
            yield from leaves(value, f"{prefix}{name}.")


def without_meta(tree: Tree) -> Tree:
    return {name: value for name, value in tree.items() if name != META}


def map_text(value: Any, change: Callable[[str], Any]) -> Any:
    """Return a deep copy in which `change` was applied to each string."""
    if isinstance(value, dict):
        return {name: map_text(item, change) for name, item in value.items()}
    if isinstance(value, list):
        return [map_text(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def escape(text: str) -> str:
    """Escape each `${`, so that OmegaConf reads it as text and not as an interpolation."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text) if "${" in text else text


def unescape(text: str) -> str:
    return re.sub(r"(\\*)\1\\\$\{", r"\1${", text) if "${" in text else text


def show(value: Any) -> str:
    """Return a value as it would be typed on the command line."""
    if isinstance(value, str) and value:
        return value
    return json.dumps(value, ensure_ascii=False, default=str)


def to_tree(config: DictConfig, resolve: bool = False) -> Tree:
    return OmegaConf.to_container(config, resolve=resolve)  # type: ignore[return-value]


def copier(config: DictConfig) -> Callable[[], DictConfig]:
    """Return a function that copies the config as it is now.

    It unpickles, which is five times as fast as `deepcopy`.
    """
    try:
        return partial(pickle.loads, pickle.dumps(config))
    except (pickle.PicklingError, AttributeError, TypeError):  # as for a schema inside a function
        return partial(copy.deepcopy, copy.deepcopy(config))


def to_yaml(tree: Tree) -> str:
    return OmegaConf.to_yaml(tree)
