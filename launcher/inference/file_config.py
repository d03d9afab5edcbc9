"""Composes the config for a weights file or an ONNX file, which comes without a run."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from launcher.config.built_in import built_in_option, option_defaults
from launcher.config.overrides import Override, parse_with_hydra, quoted
from launcher.config.schema import GROUPS, OPTIONS
from launcher.config.search_path import BUILT_IN_ROOT
from launcher.config.sections import is_users_own
from launcher.config.tree import REQUIRED, Tree, has, leaves, select, show
from launcher.config.validate import missing_extras, missing_files, required
from launcher.errors import ConfigError
from launcher.inference.model_file import IMAGE_TASKS, PARTS, ModelFile
from launcher.inference.request import Request
from launcher.inference.run_config import (
    VALIDATION_KEYS,
    has_effect,
    implied_by,
    refuse_idle,
    values_in,
)
from launcher.source import Source
from trainers.export.metadata import is_onnx
from trainers.schema.components import Task

_ONNX_KEYS = ("model.mean", "model.std", "model.bgr")
_TORCH_ONLY = ("amp", "model", "weights_skip", "trainer.compile", "trainer.channels_last")
_TRAINING_ONLY = ("dataset.augment", "dataset.transform", "model.pretrained", "model.checkpointing")
_DATA_KEYS = ("dataset.val_path", "dataset.test_path", "dataset.path")
# What a project's own primary config, or an experiment, may have set for training.
_ONE_PROCESS = ("trainer.devices=1", "trainer.nodes=1", "log.ranks=[0]", "fork_from=null")


def compose_for_file(
    request: Request, file: ModelFile, overrides: Sequence[str], config_dirs: Sequence[str]
) -> Tree:
    """The file's own recipe comes first, and the user's overrides lie over it."""
    given, onnx = values_in(overrides), is_onnx(file.path)
    composer = Source(config_dirs, BUILT_IN_ROOT if onnx else None).composer(overrides)
    typed = [text for text in overrides if composer.is_choice(Override.parse(text))]
    recorded = {
        group: name
        for group, name in file.recipe.options.items()
        if name and not {group, "experiment"} & given.keys() and not (onnx and group == "model")
    }
    if "task" in given and given["task"] not in IMAGE_TASKS:
        recorded = recorded if given["task"] == file.recipe.options.get("task") else {}

    def choices() -> list[str]:
        return [*(f"{group}={name}" for group, name in recorded.items()), *typed]

    base = composer.compose(choices(), complete=False)
    _check_kind(file, base, given)
    if dataset := _dataset_for(base, given, is_recorded="dataset" in recorded):
        recorded["dataset"] = dataset
        base = composer.compose(choices(), complete=False)
    groups = values_in(typed).keys()
    refuse_idle([key for key in given if not _has_effect(key, request, base, groups)], request)

    implied = [*_ONE_PROCESS, *_from_file(file, base), *implied_by(request.command, base, given)]
    if has(base, "eval.targets") and request.command != "eval":
        implied += ["eval.targets=[]", "eval.images=null"]
    if "weights_skip" in given:
        implied.append(f"weights={quoted(str(file.path))}")
    values = [
        text
        for text in overrides
        if text not in typed and not (onnx and Override.parse(text).key in _ONNX_KEYS)
    ]
    config = composer.compose([*choices(), *implied, *values], complete=False)
    config.pop("cluster", None)
    config |= {"tracker": {}, "callbacks": {}, "weights": None}
    if select(config, "dataset.path") == REQUIRED:
        config["dataset"]["path"] = ""
        if has(config, "dataset.holdout") and request.command == "eval":
            config["dataset"]["holdout"] = 0
    if not any(_is_in(key, ["amp"]) for key in given):
        # A file doesn't say what precision it can bear, and published scores are in fp32.
        config["amp"] = dict(option_defaults("amp", "fp32"))
    if onnx:
        config["model"] = _onnx_section(file, config, given)

    parts = leaves({part: config.get(part, {}) for part in PARTS})
    problems = [required(key) for key, value in parts if value == REQUIRED]
    problems += [
        f"{part}: none is chosen. Add {part}=NAME." for part in PARTS if part not in config
    ]
    if problems := [*problems, *missing_files(config, given), *missing_extras(config)]:
        raise ConfigError(*problems)
    return config


def _check_kind(file: ModelFile, base: Tree, given: Mapping[str, str]) -> None:
    options, task = file.recipe.options, built_in_option("task", base.get("task"))
    if is_onnx(file.path) and not {task, options.get("task", task)} <= set(IMAGE_TASKS):
        raise ConfigError(
            f"{file.path}: only recognition and classification run ONNX files. "
            "Name the run, or its weights."
        )
    # Our default in place of the user's class would give other results without a word.
    for group in ("task", "dataset"):
        is_lost = options.get(group, "") is None and built_in_option(group, base.get(group))
        if is_lost and group not in given:
            raise ConfigError(
                f"{group}: {file.path} was trained with a class of your own. Add {group}=NAME."
            )


def _dataset_for(base: Tree, given: Mapping[str, str], is_recorded: bool) -> str | None:
    """The option that reads the user's files, in place of generated data or another format."""
    task = built_in_option("task", base.get("task"))
    is_generated = built_in_option("dataset", base.get("dataset")) and not has(base, "dataset.path")
    if "dataset" in given or not task or not (is_generated or is_recorded):
        return None
    paths = [Path(given[key].strip("'\"")).expanduser() for key in _DATA_KEYS if key in given]
    if not is_generated:
        return _image_format(paths[0]) if paths and task in IMAGE_TASKS else None
    schema = OPTIONS["task"][task]
    assert issubclass(schema, Task)
    readers = [x for x in schema.fitting("dataset") if "path" in option_defaults("dataset", x)]
    reader = "text" if "text" in readers else readers[0]
    if task in IMAGE_TASKS:
        reader = _image_format(paths[0]) if paths else "image_folder"
    keys = [key for key in given if key.startswith("dataset.")]
    generates = any(not has({"dataset": option_defaults("dataset", reader)}, key) for key in keys)
    return None if (is_recorded or generates) and all(has(base, key) for key in keys) else reader


def _image_format(path: Path) -> str:
    if path.suffix in (".rec", ".idx") or any(path.glob("[!.]*.rec")):
        return "recordio"
    has_list = any(path.glob("*_list.txt")) or (path / "label.txt").is_file()
    return "image_list" if path.is_file() or has_list else "image_folder"


def _has_effect(key: str, request: Request, base: Tree, groups: Collection[str]) -> bool:
    assert request.file is not None
    if is_onnx(request.file) and _is_in(key, (*_TORCH_ONLY, "trainer.tf32")):
        return key in _ONNX_KEYS
    if key in groups:
        return key in (*PARTS, "experiment") or key not in GROUPS or has_effect(key, request, base)
    if key in (*VALIDATION_KEYS, "dataset.test_path", "code"):
        return key != "code" and has_effect(key, request, base)
    if _is_in(key, PARTS):
        return not _is_in(key, _TRAINING_ONLY) or is_users_own(base, key)
    return key == "weights_skip" or is_users_own(base, key) or has_effect(key, request, base)


def _is_in(key: str, sections: Sequence[str]) -> bool:
    return any(key == section or key.startswith(f"{section}.") for section in sections)


def _from_file(file: ModelFile, base: Tree) -> list[str]:
    """The overrides that the file's recipe stands for."""
    recipe = file.recipe
    settings = dict(recipe.settings)
    for group in ("task", "model"):  # data sets share their keys, and models only the names
        if built_in_option(group, base.get(group)) != recipe.options.get(group):
            settings = {key: x for key, x in settings.items() if not _is_in(key, [group])}
    if has(base, "dataset.path"):
        settings.pop("dataset.num_classes", None)
    if isinstance(about := file.metadata.get("preprocessing"), dict) and "colours" in about:
        settings["dataset.channels"] = 3 if about["colours"] == "RGB" else 1
    if file.metadata.get("flip") is True:
        settings["eval.flip"] = True
    if is_onnx(file.path) and file.metadata.get("flip") is True:  # the graph mirrors by itself
        settings |= {"eval.flip": None, "dataset.augment.flip": False}
    settings["model.pretrained"] = False  # the file replaces those weights
    return [
        f"{key}={_as_typed(value)}"
        for key, value in settings.items()
        if has(base, key) and not is_users_own(base, key)
    ]


def _as_typed(value: Any) -> str:
    if isinstance(value, list):
        return f"[{','.join(map(_as_typed, value))}]"
    return quoted(value) if isinstance(value, str) else show(value)


def _onnx_section(file: ModelFile, config: Tree, given: Mapping[str, str]) -> Tree:
    if file.metadata.get("flip") is True and has(config, "eval.flip"):
        if config["eval"]["flip"] is False:
            raise ConfigError(
                f"eval.flip: {file.path} adds the mirror image by itself. "
                "Export the run again, with eval.flip=false."
            )
        config["eval"]["flip"] = None
    section: Tree = {"_target_": "trainers.export.onnx_model.OnnxModel"}
    for key in given.keys() & set(_ONNX_KEYS):
        parsed = parse_with_hydra(f"{key}={given[key]}")
        is_plain = parsed and not parsed.is_sweep_override()
        section[key.removeprefix("model.")] = parsed.value() if parsed and is_plain else given[key]
    return section
