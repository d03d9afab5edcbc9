"""The options that ship in conf/: their defaults, and which of them a config's sections are."""

import copy
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from launcher.config.schema import COMPONENTS, OPTIONS, option_key
from launcher.config.tree import Tree, assign, select
from launcher.config.yaml_files import read_built_in
from trainers.schema.base import Component

_Schema = TypeVar("_Schema", bound=Component)
_PACKAGE = Path(__file__).resolve().parent.parent
# A wheel carries conf/ inside the package; a checkout has it alongside.
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"


def _read(config_path: str) -> Tree:
    return read_built_in(CONF / f"{config_path}.yaml").content


@cache
def option_defaults(group: str, name: str) -> Tree:
    """Return the values in a shipped option's file, with those of the option that it extends."""
    values = dict(_read(f"{group}/{name}"))
    bases = [entry for entry in values.pop("defaults", []) if entry in [*OPTIONS[group]]]
    own = values.get(name if group == "tracker" else group, values)
    return (option_defaults(group, bases[0]) if bases else {}) | own


def pretrained_rates() -> dict[str, dict[str, float]]:
    """Return the learning rates for pretrained models, by model and optimizer."""
    return _read("pretrained_lr")


def root_defaults() -> Tree:
    """Return a copy of the values in conf/config.yaml."""
    return copy.deepcopy({key: x for key, x in _read("config").items() if key != "defaults"})


def components(config: Tree) -> Iterator[tuple[str, str, Tree]]:
    """Yield the key, the group and the settings of each section that builds an object."""
    keys = {group: group for group in COMPONENTS}
    if isinstance(trackers := config.get("tracker"), dict):
        keys |= {option_key("tracker", name): "tracker" for name in trackers}
    for key, group in keys.items():
        if isinstance(node := select(config, key), dict):
            yield key, group, node


def built_in_option(group: str, node: Any) -> str | None:
    """Return the name of the shipped option that builds the same class as `node`, if any."""
    target = node.get("_target_") if isinstance(node, dict) else None
    return _names_by_target(group).get(target) if isinstance(target, str) else None


def schema_of(config: Tree, group: str, base: type[_Schema]) -> type[_Schema]:
    """Return the schema of the group's shipped option, or `base` for a class of the user's."""
    schema = OPTIONS[group].get(built_in_option(group, config.get(group)) or "", base)
    assert issubclass(schema, base)
    return schema


@cache
def _names_by_target(group: str) -> dict[str, str]:
    return {option_defaults(group, name)["_target_"]: name for name in OPTIONS[group]}


def is_ours(group: str, node: Tree) -> bool:
    """Return whether the section's class is in `trainers`, so that we know all of its arguments."""
    return bool(built_in_option(group, node)) and node["_target_"].startswith("trainers.")


def missing_defaults(config: Tree) -> Iterator[tuple[str, Any]]:
    """Yield each key that the config leaves out, with its default."""
    defaults = {key: value for key, value in _read("config").items() if key != "defaults"}
    for entry in _read("config")["defaults"]:
        for group in {"scheduler", "amp"}.intersection(entry).difference(config):
            defaults[group] = option_defaults(group, entry[group])
    if "cluster" in config:
        defaults["cluster"] = option_defaults("cluster", "slurm")
    for key, group, node in components(config):
        if is_ours(group, node):
            assign(defaults, key, option_defaults(group, str(built_in_option(group, node))))
    defaults["eval"] = defaults["eval"] | _eval_defaults(config, defaults["eval"])
    return _missing(config, defaults, "")


def _eval_defaults(config: Tree, common: Tree) -> Tree:
    """Return the keys that a shipped task adds to `eval`, if the config has any of them."""
    given = config.get("eval")
    added = given.keys() - common.keys() if isinstance(given, dict) else set()
    for name in OPTIONS["task"] if added else ():
        own = {k: x for k, x in _read(f"task/{name}").get("eval", {}).items() if k not in common}
        if added & own.keys():
            return own
    return {}


def _missing(given: Tree, defaults: Tree, prefix: str) -> Iterator[tuple[str, Any]]:
    for name, default in defaults.items():
        if name not in given:
            yield prefix + name, copy.deepcopy(default)
        elif isinstance(default, dict) and isinstance(given[name], dict):
            yield from _missing(given[name], default, f"{prefix}{name}.")


def fill_defaults(config: Tree) -> None:
    """Add each key that the config leaves out, with its default."""
    for key, value in list(missing_defaults(config)):
        assign(config, key, value)
