"""Looks for a `_target_` in source files, without importing anything."""

import ast
import os
import sys
from collections.abc import Iterator
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, resolve_name
from pathlib import Path
from typing import Any

import trainers
from launcher.config.built_in import option_defaults
from launcher.config.schema import OPTIONS
from launcher.config.tree import META
from trainers.errors import nearest

# A module that uses one of these may have names that its source doesn't show.
_DYNAMIC = ("__getattr__", "globals()", "sys.modules", "exec(", "__path__")


def targets_in(node: Any, prefix: str = "") -> Iterator[tuple[str, str]]:
    """Yield the key and the value of each `_target_` in a config."""
    for name, value in node.items() if isinstance(node, dict) else enumerate(node):
        if name == "_target_" and isinstance(value, str):
            yield f"{prefix}{name}", value
        elif isinstance(value, dict | list) and name != META:
            yield from targets_in(value, f"{prefix}{name}.")


def where_moved(target: str) -> str | None:
    """Return advice for a `_target_` in `trainers` that is gone, if an option has such a class."""
    if not target.startswith("trainers.") or not _why_missing(target):
        return None
    for group, names in OPTIONS.items():
        for name in names:
            ours = option_defaults(group, name).get("_target_", "")
            if ours.rpartition(".")[2] == target.rpartition(".")[2]:
                return (
                    f"It is now {ours}. To follow such moves, leave _target_ out of your file in "
                    f"{group}/, and extend our option with the line defaults: [{name}]"
                )
    return None


def why_not_found(target: str) -> str | None:
    """Return why a `_target_` doesn't exist, or None if it does or only an import could tell."""
    return where_moved(target) or _why_missing(target)


def _why_missing(target: str) -> str | None:
    parts = target.split(".")
    if not all(part.isidentifier() for part in parts) or parts[0] == "__main__":
        return None
    if (spec := find_module(parts[0])) is None:
        return f"No module named '{parts[0]}'."
    for name in parts[1:]:
        if inner := find_module(f"{spec.name}.{name}"):
            spec = inner
            continue
        names = _names(spec.name)
        if names is None or name in names:
            return None
        close = nearest(name, names)
        return f"{spec.name} has no {name}." + (f" Did you mean {close}?" if close else "")
    return None


def find_module(module: str) -> ModuleSpec | None:
    parent = module.rpartition(".")[0]
    if not parent:
        if module in sys.modules:  # which may have no spec, as a script's __main__ has none
            return getattr(sys.modules[module], "__spec__", None)
        return find_spec(module)
    outer = find_module(parent)
    folders = list(outer.submodule_search_locations or []) if outer else []
    if parent == "trainers":  # the user may have a package of that name too
        folders.append(os.path.abspath("trainers"))
    # By its last name alone, since a namespace package would look for its parent in sys.modules.
    if not (found := PathFinder.find_spec(module.rpartition(".")[2], folders)):
        return None
    spec = ModuleSpec(module, None, origin=found.origin)
    spec.submodule_search_locations = list(found.submodule_search_locations or []) or None
    return spec


def _names(module: str, importing: tuple[str, ...] = ()) -> set[str] | None:
    """Return all names that a module may define, or None if its source can't tell."""
    if (spec := find_module(module)) is None or module in importing:
        return None
    if module == "trainers":
        return set(trainers.__all__)
    # A folder without __init__.py, or a module that only a run's copy of the code still has.
    if spec.origin is None or (spec.origin.endswith(".py") and not os.path.exists(spec.origin)):
        return set()
    if not spec.origin.endswith(".py") or not (parsed := _parse(Path(spec.origin).read_bytes())):
        return None
    names = set(parsed[0])
    for relative in parsed[1]:
        package = module if spec.submodule_search_locations else module.rpartition(".")[0]
        if (more := _names(resolve_name(relative, package), (*importing, module))) is None:
            return None
        names |= more
    return names


@cache
def _parse(source: bytes) -> tuple[set[str], list[str]] | None:
    """Return the names that the source binds anywhere, and the modules that it imports * from."""
    if any(word.encode() in source for word in _DYNAMIC):
        return None
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError):
        return None
    names, starred = set(), []
    for node in nodes:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            names.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
        elif isinstance(node, ast.alias):
            names.add(node.asname or node.name.partition(".")[0])
        if isinstance(node, ast.ImportFrom) and node.names[0].name == "*":
            starred.append("." * node.level + (node.module or ""))
    return names, starred
