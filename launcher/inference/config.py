"""Composes the config under which a trained model is used: for a run, or for a file without one."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from launcher.config.built_in import built_in_option, option_defaults, schema_of
from launcher.config.hidden import has_same_value, hidden_in, value_of
from launcher.config.keys import is_users_own
from launcher.config.overrides import Override, parse_with_hydra, quoted, split_items
from launcher.config.schema import task_schemas
from launcher.config.schema.evaluation import VALIDATION_KEYS
from launcher.config.search_path import BUILT_IN_ROOT
from launcher.config.tree import REQUIRED, Tree, has, leaves, select, show
from launcher.config.validate import missing_extras, missing_files, required
from launcher.errors import ConfigError
from launcher.inference.model_file import ModelFile
from launcher.inference.request import (
    MODEL_GROUPS,
    Request,
    has_effect,
    has_effect_on_file,
    is_within,
    refuse_unused,
    task_eval_of,
)
from launcher.runs.differences import holds_out
from launcher.runs.folder import RunFolder
from launcher.source import Source
from trainers.export.metadata import is_onnx
from trainers.schema.base import Component
from trainers.schema.components import Dataset, Task

_DATA_KEYS = ("dataset.val_path", "dataset.test_path", "dataset.path")
#: These undo what a project's own primary config, or an experiment, may have set for training.
_ONE_PROCESS = ("trainer.devices=1", "trainer.nodes=1", "log.ranks=[0]", "fork_from=null")


def values_in(overrides: Sequence[str]) -> dict[str, str]:
    """Return the text of each override's value, by key."""
    return {override.key: override.text or "" for override in map(Override.parse, overrides)}


def locate_run(path: Path) -> tuple[RunFolder, Path | None]:
    """Return the run that `path` lies in, and the checkpoint that it names, if it names one."""
    if path.is_dir() and path.parent.name == "checkpoints" and not RunFolder(path).holds_run:
        return RunFolder.existing(path.parent.parent), path
    if not path.exists():
        raise ConfigError(f"{path} does not exist.")
    return RunFolder.existing(path), None


def compose_for_run(
    request: Request, folder: RunFolder, overrides: Sequence[str], config_dirs: Sequence[str]
) -> Tree:
    """Return the run's config with the user's overrides, set up for one process on this machine."""
    command, given = request.command, values_in(overrides)
    saved = _without_training_setup(folder.read_config())
    refuse_unused([key for key in given if not has_effect(key, request, saved)], request)
    if given.get("debug", "pdb") != "pdb":
        raise ConfigError(f"debug: {command} trains nothing, so it takes only debug=pdb.")
    overrides = [*_implied_overrides(command, saved, given), *overrides]
    config = Source(config_dirs).composer(saved=saved).compose(overrides, complete=False)

    problems = [*missing_files(config, given), *missing_extras(config)]
    problems += _changed_variables(saved, config, given)
    if holds_out(config) and not holds_out(saved):
        problems.append("eval: this run held nothing out of training. Give it validation data.")
    if command == "eval" and "dataset.path" in given and not _eval_reads_path(config):
        problems.append("dataset.path: eval doesn't read the training data. Set dataset.val_path.")
    if problems:
        raise ConfigError(*problems)
    return config


def _without_training_setup(config: Tree) -> Tree:
    """Return a run's config without its hardware, and without what only training needs."""
    config.pop("cluster", None)
    # These, and the user's own top-level keys, may need secrets that are no longer set.
    config |= {"tracker": {}, "callbacks": {}, "weights": None, "weights_skip": []}
    config["remote_dir"] = None
    for name in {key.partition(".")[0] for key in hidden_in(config)} - {"hydra"}:
        is_referred_to = re.search(rf"\$\{{\.*{re.escape(name)}\b", str(config))
        if is_users_own(config, name) and not is_referred_to:
            config.pop(name, None)
    trainer = config["trainer"]
    trainer |= {"devices": 1, "nodes": 1, "rendezvous": None, "memory_fraction": None}
    trainer |= {"compile": False, "device": "cpu" if trainer["device"] == "cpu" else "auto"}
    config["log"]["ranks"] = [0]
    return config


def _eval_reads_path(config: Tree) -> bool:
    """Return whether `eval` reads the training data at `dataset.path`."""
    if holds_out(config) or not has(config, "dataset.holdout"):
        return True
    return schema_of(config, "dataset", Dataset).val_needs_path


def _changed_variables(saved: Tree, config: Tree, given: Mapping[str, str]) -> list[str]:
    """Return a problem for each value from the environment that is not what it was in training."""
    return [
        f"{key}: {show(value_of(saved, key))} has another value than in training. Set the variable "
        f"as it was. If the change is meant, add {key}=VALUE."
        for key in hidden_in(saved)
        if key.startswith(("task.", "dataset.", "model.")) and key not in given
        if value_of(config, key) is not None and not has_same_value(key, saved, config)
    ]


def _implied_overrides(command: str, base: Tree, given: Mapping[str, str]) -> list[str]:
    """Return the overrides that the command stands for. The user's own come after them."""
    implied = ["expect=[]", "trainer.pdb=false"]  # the config's values were meant for training
    if command == "export":
        implied += ["amp=fp32", "trainer.device=cpu"]
    if command == "predict" and has(base, "dataset.max_damaged"):
        implied.append("dataset.max_damaged=0")  # the run's limit was for its training data
    if command == "audit" and "dataset.path" in given and select(base, "dataset.num_classes"):
        implied.append("dataset.num_classes=null")  # the new data may have fewer classes
    cleared = task_eval_of(base).cleared_by(command, given)
    implied += [f"{key}=null" for key in cleared if select(base, key) is not None]
    new_data = {key: _paths_in(given[key]) for key in VALIDATION_KEYS if key in given}
    if new_data:  # new validation data replaces all of the old, under any key
        kept = task_eval_of(base).kept_with(new_data)
        implied += [
            f"{key}=null" for key in VALIDATION_KEYS if select(base, key) and key not in kept
        ]
    return implied


def _paths_in(text: str) -> list[str]:
    return [item.strip("'\" ") for item in split_items(text.strip("[]"))]


def compose_for_file(
    request: Request, file: ModelFile, overrides: Sequence[str], config_dirs: Sequence[str]
) -> Tree:
    """Return the config for a weights or ONNX file: what it records, with the user's overrides."""
    given, onnx = values_in(overrides), is_onnx(file.path)
    composer = Source(config_dirs, BUILT_IN_ROOT if onnx else None).composer(overrides)
    user_choices = [text for text in overrides if composer.is_choice(Override.parse(text))]
    options = _recorded_options(file, given)

    def compose(*values: str) -> Tree:
        choices = [f"{group}={name}" for group, name in options.items()]
        return composer.compose([*choices, *user_choices, *values], complete=False)

    base = compose()
    _check_task_suits_file(file, base, given)
    if reader := _choose_reader(base, given, is_recorded="dataset" in options):
        options["dataset"] = reader
        base = compose()
    groups = values_in(user_choices)
    refuse_unused(
        [key for key in given if not has_effect_on_file(key, request, base, key in groups)], request
    )

    implied = [*_ONE_PROCESS, *_recorded_overrides(file, base)]
    implied += _implied_overrides(request.command, base, given)
    if request.command != "eval":  # an experiment's validation data need not exist here
        implied += [
            f"{key}=null" for key in VALIDATION_KEYS if key.startswith("eval.") and has(base, key)
        ]
    if "weights_skip" in given:
        implied.append(f"weights={quoted(str(file.path))}")
    values = [text for text in overrides if text not in user_choices]
    if onnx:  # its own model section is made below
        values = [text for text in values if not is_within(Override.parse(text).key, ["model"])]
    config = compose(*implied, *values)
    config.pop("cluster", None)
    config |= {"tracker": {}, "callbacks": {}, "weights": None}
    if select(config, "dataset.path") == REQUIRED:
        config["dataset"]["path"] = ""
        if has(config, "dataset.holdout") and request.command == "eval":
            config["dataset"]["holdout"] = 0
    if not any(is_within(key, ["amp"]) for key in given):
        # A file doesn't say whether half precision is safe for it, and published scores use fp32.
        config["amp"] = dict(option_defaults("amp", "fp32"))
    if onnx:
        task_eval_of(config).fit_to_onnx(config["eval"], file.path, file.metadata)
        config["model"] = _onnx_model_section(schema_of(config, "task", Task), given)
    _check_is_complete(config, given)
    return config


def _recorded_options(file: ModelFile, given: Mapping[str, str]) -> dict[str, str]:
    """Return the options that the file records, but for those that the user's choices replace."""
    if "experiment" in given:
        return {}
    options = {group: name for group, name in file.config.options.items() if name}
    if is_onnx(file.path):
        options.pop("model", None)
    if "task" in given and given["task"] != options.pop("task", None):
        task = task_schemas().get(given["task"])
        options = {group: x for group, x in options.items() if task and x in task.fitting(group)}
    return {group: name for group, name in options.items() if group not in given}


def _check_task_suits_file(file: ModelFile, base: Tree, given: Mapping[str, str]) -> None:
    recorded, task = file.config.options, built_in_option("task", base.get("task"))
    run_onnx = [name for name, schema in task_schemas().items() if schema.onnx_model]
    if is_onnx(file.path) and not {task, recorded.get("task", task)} <= set(run_onnx):
        raise ConfigError(
            f"{file.path}: only task={' or '.join(run_onnx)} runs ONNX files. "
            "Name the run, or its weights."
        )
    # Our default in place of the user's class would silently give other results.
    for group in ("task", "dataset"):
        was_users_own = group in recorded and recorded[group] is None
        if was_users_own and built_in_option(group, base.get(group)) and group not in given:
            raise ConfigError(
                f"{group}: {file.path} was trained with a class of your own. Add {group}=NAME."
            )


def _choose_reader(base: Tree, given: Mapping[str, str], is_recorded: bool) -> str | None:
    """Return the data set that reads the user's files, or None to keep the config's.

    Args:
        base: The config before any values are overridden.
        given: The user's overrides.
        is_recorded: Whether the config's data set is the one that the file records.
    """
    if "dataset" in given or not built_in_option("task", base.get("task")):
        return None
    task = schema_of(base, "task", Task)
    is_generated = built_in_option("dataset", base.get("dataset")) and not has(base, "dataset.path")
    if not is_generated:
        return _reader_of_paths(task, given) if is_recorded else None
    reader = _reader_of_paths(task, given) or task.default_reader
    # Generated data stays if the file records it, or if the user has set a key that only it has.
    keys = [key for key in given if key.startswith("dataset.")]
    of_reader = {"dataset": option_defaults("dataset", reader)}
    is_wanted = is_recorded or not all(has(of_reader, key) for key in keys)
    return None if is_wanted and all(has(base, key) for key in keys) else reader


def _reader_of_paths(task: type[Task], given: Mapping[str, str]) -> str | None:
    """Return the only data set that can read the user's data, or None if the path doesn't tell."""
    key = next((key for key in _DATA_KEYS if key in given), None)
    if key is None:
        return None
    path = Path(given[key].strip("'\"")).expanduser()
    readers = task.readers_for(path)
    if len(readers) > 1:
        choices = " or ".join(f"dataset={name}" for name in readers)
        raise ConfigError(f"{key}: {path} can be read in more than one way. Add {choices}.")
    return readers[0] if readers else None


def _recorded_overrides(file: ModelFile, base: Tree) -> list[str]:
    """Return an override for each of the file's settings that applies to this config."""
    settings = dict(file.config.settings)
    # A key means the same in all data sets, but not in all tasks or models.
    for group in ("task", "model"):
        if built_in_option(group, base.get(group)) != file.config.options.get(group):
            settings = {key: x for key, x in settings.items() if not is_within(key, [group])}
    if has(base, "dataset.path"):
        settings.pop("dataset.num_classes", None)
    for schema in (*(schema_of(base, x, Component) for x in MODEL_GROUPS), task_eval_of(base)):
        settings |= schema.settings_for_file(file.metadata, is_onnx(file.path))
    return [
        f"{key}={_override_text(value)}"
        for key, value in settings.items()
        if has(base, key) and not is_users_own(base, key)
    ]


def _override_text(value: Any) -> str:
    if isinstance(value, list):
        return f"[{','.join(map(_override_text, value))}]"
    return quoted(value) if isinstance(value, str) else show(value)


def _onnx_model_section(task: type[Task], given: Mapping[str, str]) -> Tree:
    section: Tree = {"_target_": task.onnx_model}
    for name in task.onnx_settings:
        if (text := given.get(f"model.{name}")) is not None:
            parsed = parse_with_hydra(f"model.{name}={text}")
            # The model refuses what isn't a plain value, with a message of its own.
            section[name] = parsed.value() if parsed and not parsed.is_sweep_override() else text
    return section


def _check_is_complete(config: Tree, given: Mapping[str, str]) -> None:
    """Refuse a config that lacks something which the task, the data set or the model needs."""
    values = leaves({group: config.get(group, {}) for group in MODEL_GROUPS})
    problems = [required(key) for key, value in values if value == REQUIRED]
    problems += [f"{x}: none is chosen. Add {x}=NAME." for x in MODEL_GROUPS if x not in config]
    problems += [*missing_files(config, given), *missing_extras(config)]
    if problems:
        raise ConfigError(*problems)
