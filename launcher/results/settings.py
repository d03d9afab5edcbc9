"""The settings that tell runs apart."""

from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from launcher.config.library import built_in_options
from launcher.config.schema import PARTS
from launcher.config.tree import Tree, leaves
from launcher.runs.differences import OPERATIONAL

Settings = dict[str, Any]  # by dotted key

_PLACEMENT = ("output_dir", "sweep", "cluster")


@dataclass
class Differing:
    keys: list[str]
    values: list[Settings]  # for each config; a key that it lacks is left out


def is_bookkeeping(key: str) -> bool:
    """Whether runs that differ only in this key are the same experiment."""
    return key == "tracker" or any(fnmatchcase(key, glob) for glob in OPERATIONAL)


def differing(configs: Sequence[Tree], with_implied: bool = False) -> Differing:
    """A group's option appears by name, and stands for the values that came with it.

    `with_implied` lists those values too. Empty configs are unknown, and differ from nothing.
    """
    flat = [_flatten(config) for config in configs]
    known = [settings for settings in flat if settings]
    keys = [key for key in {k: None for s in known for k in s} if _varies(key, known)]
    for part in PARTS:
        if any(key.startswith(f"{part}.") or key == part for key in keys):
            chosen = _name_options(part, known)
            inside = [key for key in keys if key.startswith(f"{part}.")]
            keys = [key for key in keys if key != part and key not in inside]
            if _varies(part, known):
                keys += [part, *(key for key in inside if with_implied or key in chosen)]
            else:
                keys += inside
    keys.sort(key=lambda key: (key == "seed", key))
    return Differing(keys, [{key: s[key] for key in keys if key in s} for s in flat])


def _flatten(config: Tree) -> Settings:
    """Each group's key holds its `_target_`, and `tracker` the trackers' names."""
    settings = {
        key.removesuffix("._target_"): value
        for key, value in leaves({k: v for k, v in config.items() if k not in _PLACEMENT})
    }
    if isinstance(trackers := config.get("tracker", {}), dict) and settings:
        for name in trackers:
            settings.pop(f"tracker.{name}", None)
        settings["tracker"] = ",".join(trackers) or "none"
    return settings


def _varies(key: str, runs: Sequence[Settings]) -> bool:
    first = runs[0].get(key, ...)
    return any(run.get(key, ...) != first for run in runs)


def _name_options(part: str, runs: Sequence[Settings]) -> set[str]:
    """Replace our own targets by their options' names, and return the keys set to other values."""
    options = {name: _flatten({part: tree}) for name, tree in built_in_options(part).items()}
    chosen: set[str] = set()
    for run in runs:
        own = {key: value for key, value in run.items() if key.startswith(f"{part}.")}
        changes = {
            name: {key for key, value in own.items() if option.get(key, ...) != value}
            for name, option in options.items()
            if option[part] == run.get(part)
        }
        if changes:  # options may share a target, so take the nearest
            run[part] = min(changes, key=lambda name: len(changes[name]))
        chosen |= changes[run[part]] if changes else own.keys()
    return chosen
