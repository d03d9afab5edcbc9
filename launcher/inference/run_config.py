"""Finds a trained run, and composes the config under which it is used."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from launcher.config.hidden import has_same_value, hidden_in, value_of
from launcher.config.overrides import Override, split_items
from launcher.config.schema import SETTINGS
from launcher.config.schema.evaluation import pair_lists
from launcher.config.sections import is_users_own
from launcher.config.tree import Tree, has, select, show
from launcher.config.validate import missing_extras, missing_files
from launcher.errors import ConfigError
from launcher.inference.request import Request
from launcher.runs.differences import VALIDATION_SOURCES, holds_out
from launcher.runs.folder import RunFolder
from launcher.source import Source
from trainers.schema.base import INFERENCE_COMMANDS

VALIDATION_KEYS = (*VALIDATION_SOURCES, "eval.images")


def open_keys(command: str) -> list[str]:
    """The keys that have an effect on the command."""
    if command == "load_model":
        return ["code"]
    if command == "audit":
        return sorted({*open_keys("predict"), "dataset.path", "dataset.label_file"} - {"eval.flip"})
    levels = INFERENCE_COMMANDS[: INFERENCE_COMMANDS.index(command) + 1]
    keys = [key for key, setting in SETTINGS.items() if setting.inference in levels]
    # From validation data, export finds the thresholds.
    return sorted([*keys, *VALIDATION_KEYS] if command == "export" else [*keys, "amp"])


def locate(path: Path) -> tuple[RunFolder, Path | None]:
    """The run, and the checkpoint of it that `path` names, if any."""
    if path.is_dir() and path.parent.name == "checkpoints" and not RunFolder(path).holds_run:
        return RunFolder.existing(path.parent.parent), path
    if not path.exists():
        raise ConfigError(f"{path} does not exist.")
    return RunFolder.existing(path), None


def values_in(overrides: Sequence[str]) -> dict[str, str]:
    return {override.key: override.text or "" for override in map(Override.parse, overrides)}


def compose_for_run(
    request: Request, folder: RunFolder, overrides: Sequence[str], config_dirs: Sequence[str]
) -> Tree:
    command, given = request.command, values_in(overrides)
    saved = for_this_machine(folder.read_config())
    refuse_idle([key for key in given if not has_effect(key, request, saved)], request)
    if given.get("debug", "pdb") != "pdb":
        raise ConfigError(f"debug: {command} trains nothing, so it takes only debug=pdb.")
    overrides = [*implied_by(command, saved, given), *overrides]
    config = Source(config_dirs).composer(saved=saved).compose(overrides, complete=False)

    problems = [*missing_files(config, given), *missing_extras(config)]
    problems += _changed_variables(saved, config, given)
    if holds_out(config) and not holds_out(saved):
        problems.append("eval: this run held nothing out of training. Give it validation data.")
    reads_path = (
        holds_out(config) or not has(config, "dataset.holdout") or has(config, "dataset.packed")
    )
    if command == "eval" and "dataset.path" in given and not reads_path:
        problems.append("dataset.path: eval doesn't read the training data. Set dataset.val_path.")
    if problems:
        raise ConfigError(*problems)
    return config


def _changed_variables(saved: Tree, config: Tree, given: Mapping[str, str]) -> list[str]:
    """A hidden value is read again from the environment, and must be what it was in training."""
    return [
        f"{key}: {show(value_of(saved, key))} has another value than in training. Set the variable "
        f"as it was. If the change is meant, add {key}=VALUE."
        for key in hidden_in(saved)
        if key.startswith(("task.", "dataset.", "model.")) and key not in given
        if value_of(config, key) is not None and not has_same_value(key, saved, config)
    ]


def has_effect(key: str, request: Request, config: Tree) -> bool:
    if key.startswith(("task.", "dataset.", "model.")) and is_users_own(config, key):
        return True
    if key == "data":
        return request.command == "eval" and not request.file
    if key == "debug":
        return request.command != "load_model"
    if request.command == "export" and key in VALIDATION_KEYS:
        return has(config, "eval.targets")  # only recognition has thresholds
    other_split = ("dataset.test_path",) if request.split == "val" else VALIDATION_KEYS
    return key not in other_split and key in open_keys(request.command)


def refuse_idle(keys: Sequence[str], request: Request) -> None:
    command = request.command
    named = f"eval --split {request.split}" if command == "eval" else command
    see = "" if command == "load_model" else f" See launcher {command} --help."
    if keys:
        raise ConfigError(*(f"{key}: {named} has no use for this.{see}" for key in keys))


def implied_by(command: str, base: Tree, given: Mapping[str, str]) -> list[str]:
    """The overrides that the user's own come after."""
    implied = ["expect=[]", "trainer.pdb=false"]  # a recipe's are about its training
    if command == "export":
        implied += ["amp=fp32", "trainer.device=cpu"]
    if command == "predict" and has(base, "dataset.max_damaged"):
        implied.append("dataset.max_damaged=0")  # that allowance was for the training data
    if command == "audit" and "dataset.path" in given and select(base, "dataset.num_classes"):
        implied.append("dataset.num_classes=null")  # cleaning may have removed some
    if given.keys() & VALIDATION_SOURCES:
        # New data replaces the old, whichever key that came by.
        implied += [f"{key}=null" for key in VALIDATION_SOURCES if select(base, key)]
        targets = split_items(given.get("eval.targets", "").strip("[]"))
        if select(base, "eval.images") and not pair_lists([t.strip("'\" ") for t in targets]):
            implied.append("eval.images=null")
    return implied


def for_this_machine(config: Tree) -> Tree:
    """Without what tied the training to its hardware, or belongs to training alone."""
    config.pop("cluster", None)
    # These may need secrets.
    config |= {"tracker": {}, "callbacks": {}, "weights": None, "weights_skip": []}
    for name in {key.partition(".")[0] for key in hidden_in(config)} - {"hydra"}:
        is_referred_to = re.search(rf"\$\{{\.*{re.escape(name)}\b", str(config))
        if is_users_own(config, name) and not is_referred_to:
            config.pop(name, None)
    trainer = config["trainer"]
    trainer |= {"devices": 1, "nodes": 1, "rendezvous": None, "memory_fraction": None}
    trainer |= {"compile": False, "device": "cpu" if trainer["device"] == "cpu" else "auto"}
    config["log"]["ranks"] = [0]
    return config
