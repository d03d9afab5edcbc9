"""Overrides that choose a group's option: checked, and put in the form that Hydra takes."""

import os
from collections.abc import Sequence
from dataclasses import replace
from itertools import product

from launcher.config.overrides import Override, split_items
from launcher.config.schema import COMPONENTS, GROUPS, OPTIONS
from launcher.config.search_path import SearchPath
from launcher.errors import ConfigError
from trainers.errors import nearest
from trainers.schema.components import Task

#: The groups whose files set values and options for the others.
RECIPES = ("task", "experiment")
_OFF = ("false", "off", "no", "none", "null", "0", "o0")
_SWITCHES = {"amp": ("fp32", "auto"), "tracker": ("none", "tensorboard")}


def names_in(choice: Override) -> list[str]:
    text = choice.text or ""
    items = split_items(text[1:-1]) if text.startswith("[") and text.endswith("]") else [text]
    return [item.strip("'\"") for item in items]


def check_choice(search_path: SearchPath, choice: Override) -> None:
    group, text = choice.key.partition("@")[0], choice.text or ""
    if choice.prefix == "~" and choice.key in COMPONENTS:
        raise ConfigError(f"{choice}: this can't be removed. Choose an option with {group}=NAME.")
    if choice.prefix == "~" or (text == "null" and choice.key not in COMPONENTS):
        return
    if not text.startswith(("[", "'", '"')) and ("," in text or "(" in text):
        raise ConfigError(f"{choice}: this is several options. Add -m to sweep over them.")
    names = names_in(choice)
    if choice.key in COMPONENTS and len(OPTIONS[group].keys() & names) > 1:
        raise ConfigError(f"{choice}: a run has one {group}. To sweep, use -m {group}=a,b.")
    for name in names:
        if "${" not in name and not search_path.source_of(f"{group}/{name}"):
            refuse_unsearched(replace(choice, text=name))
            options = search_path.options(group)
            close = nearest(name, options)
            if group in _SWITCHES and name.lower() in (*_OFF, "true", "on"):
                close = _SWITCHES[group][name.lower() not in _OFF]
            hint = f"Did you mean {close}? " if close else ""
            raise ConfigError(f"{choice}: no such option. {hint}Options: {', '.join(options)}.")


def refuse_unsearched(override: Override) -> None:
    """For an override that names no option on the search path, but one in a usual folder."""
    for folder, suffix in product(("conf", "configs"), ("yaml", "yml")):
        if os.path.isfile(file := f"{folder}/{override.key}/{override.text}.{suffix}"):
            raise ConfigError(f"{override}: to use {file}, add --config-dir {folder}.")


def for_hydra(choices: Sequence[Override]) -> list[str]:
    """Names are quoted, so that 50 and 1.10 are names too, and null chooses nothing."""

    def spelled(choice: Override) -> Override:
        if choice.text is None or choice.text.startswith(("[", "'", '"')):
            return choice
        return replace(choice, text="[]" if choice.text == "null" else f"'{choice.text}'")

    return [str(spelled(choice)) for choice in choices]


def with_own_synthetic(choice: Override, task: str | None) -> Override:
    """`dataset=synthetic` means the task's own generated data."""
    schema = OPTIONS["task"].get(task or "", Task)
    if (choice.key, choice.text) == ("dataset", "synthetic") and issubclass(schema, Task):
        return replace(choice, text=schema.synthetic)
    return choice


def with_needed_plus(
    search_path: SearchPath, root: str | None, choices: Sequence[Override]
) -> list[Override]:
    """Hydra wants + for a group that no defaults list has, and refuses it for the others.

    For our own groups, either form is taken.
    """
    ours = {c.key: c for c in choices if c.key in GROUPS and c.prefix != "~"}
    context = [c for c in choices if c.key not in GROUPS and c.prefix == "+"]
    context += [c for c in choices if c.key in RECIPES and c.prefix == "~"]
    for key in sorted(ours, key=_rank):
        others = [c for k, c in ours.items() if k != key and k in RECIPES[: _rank(key)]]
        try:
            plain = replace(ours[key], prefix="")
            search_path.defaults_list(root, for_hydra([*context, *others, plain]))
            ours[key] = plain
        except ConfigError as error:
            if f"+{key}=" not in str(error):  # the cause lies elsewhere
                continue
            if key in ("head", "loss") and not ours[key].prefix:
                task = ours.get("task", "this task")
                raise ConfigError(f"{ours[key]}: {task} has no {key}.") from error
            ours[key] = replace(ours[key], prefix="+")
    rest = [c for c in choices if c.key not in ours]
    return [*ours.values(), *rest]


def _rank(key: str) -> int:
    return (*RECIPES, key).index(key)
