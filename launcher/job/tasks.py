"""Builds a config's task, with its data set, hold-out, model and head."""

import io
import json
import operator
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import IterableDataset

from launcher.config.built_in import built_in_option
from launcher.config.tree import Tree, select
from launcher.errors import ConfigError
from launcher.job.targets import Target
from launcher.runs.differences import holds_out
from launcher.runs.folder import RunFolder
from launcher.runs.provenance import host_memory
from trainers.data.holdout import NO_KEYS
from trainers.data.migrations import SplitHistory
from trainers.data.protocols import HasInputShape, HasNumClasses, check_data_set, gets_items
from trainers.data.splits import SplitDataset
from trainers.data.streams import first_samples
from trainers.module_state import make_buffers_writable
from trainers.optim.optimizers import OptimizerFactory
from trainers.protocols import offers, sharded_modules
from trainers.scored_task import ScoredTask
from trainers.system.atomic_write import replace_file
from trainers.task import CenterNames, Task, check_model
from trainers.world import World

#: The entry of data.json with the arguments that the model took from a user's own data set.
MODEL_ARGUMENTS = "model_arguments"
#: Lists the held-out part of the data, for people to read.
_HOLDOUT_FILE = "holdout.json"
#: The keys of the identities or samples that the run, or one that it started from, trained on.
_TRAINED_FILE = "trained_on.npy"
#: For each head, the names of its rows' classes.
_CENTER_NAMES_FILE = "center_names.json"
_FOLD_KEYS = ("folds", "fold")


class SavedDataset(SplitDataset[Any]):
    """Stands in for a user's own data set, with only the attributes that its run has saved."""

    def __init__(self, metadata: dict[str, Any]) -> None:
        saved = metadata[MODEL_ARGUMENTS]
        self.model_arguments = {k: tuple(x) if type(x) is list else x for k, x in saved.items()}
        vars(self).update(self.model_arguments, metadata=metadata)

    def __getattr__(self, name: str) -> Any:
        # Not an AttributeError, which would be taken to mean that the real one lacks it too.
        raise LookupError(f"The run has not saved its data set's {name}.")


def build_task(
    config: Tree,
    head: Callable[..., nn.Module] | None,
    trained: RunFolder | None = None,
    related: RunFolder | None = None,
    dataset: Any = None,
    model: Any = None,
    model_from: RunFolder | None = None,
    history: SplitHistory | None = None,
) -> Task:
    """Build the config's task, with its data set and its model.

    Args:
        config: The resolved config.
        head: What builds the head, for a task that takes one.
        trained: A trained run, whose saved files stand in for the training data.
        related: A run whose choices, such as a table's columns, the data set must keep.
        dataset: A data set to use in place of the config's.
        model: A model to use in place of the config's.
        model_from: A run from whose saved files the model is built.
        history: How to split the data. The default is the trained run's way.
    """
    task_target, model_target = (Target.of(config, part) for part in ("task", "model"))
    offered = {k: x for k, x in config["eval"].items() if k not in ("every", "max_samples")}
    if "head" in config:
        offered["head"] = head
    for name in offered.keys() - task_target.parameters.keys():
        if offered[name]:
            key = name if name == "head" else f"eval.{name}"
            raise ConfigError(f"{key}: {task_target.name} has no use for this. Leave it out.")

    saved = {"run_folder": trained.path if trained else None}
    if dataset is None:
        dataset = build_dataset(config, **saved)
    history = history or (history_of(trained) if trained else SplitHistory())
    if isinstance(dataset, SplitDataset):
        if trained and (metadata := trained.read_metadata()) is not None:
            dataset.metadata = metadata
        dataset.legacy = history.legacy_reader
        dataset.keep_choices_of((related and related.read_metadata()) or {})
    arguments = _model_arguments(dataset, model_target, built_in_option("model", config["model"]))
    model_files = {"run_folder": model_from.path} if model_from else saved
    build_model = partial(model_target.build, **model_files, **arguments)
    if model is not None:
        offered["model"] = model
    elif "build_model" in task_target.parameters:
        offered["build_model"] = build_model
    else:
        offered["model"] = build_model()
    task = task_target.build(dataset=dataset, split_history=history, **offered, **saved)
    if not isinstance(task, Task):
        raise ConfigError(f"task._target_: {task_target.name} must subclass trainers.Task.")
    check_model(task.model)
    make_buffers_writable(task)
    if isinstance(task, ScoredTask):
        history = vars(task).setdefault("split_history", history)  # its constructor may have set it
    task.data_metadata = {**task.data_metadata, **history.metadata}
    if not isinstance(dataset, SplitDataset) and not built_in_option("dataset", config["dataset"]):
        with suppress(TypeError):  # as for an input_shape that is no list of numbers
            plain = json.loads(json.dumps(arguments, default=operator.index))
            task.data_metadata = {**task.data_metadata, MODEL_ARGUMENTS: plain}
    return task


def build_dataset(config: Tree, run_folder: Path | None = None) -> Any:
    """Build the config's data set. `run_folder` is a trained run whose files it may read."""
    settings = config["dataset"]
    # The task splits the data, so a constructor need not take these and pass them on.
    folds = {name: settings[name] for name in _FOLD_KEYS} if _has_fold_keys(config) else {}
    target = Target.of(config, "dataset", skip=(*folds,))
    dataset = target.build(run_folder=run_folder, **folds)
    for name in folds.keys() - target.parameters.keys():
        setattr(dataset, name, folds[name])
    if isinstance(dataset, SplitDataset) and isinstance(select(config, "dataset.path"), list):
        constructor = Target.of(config, "task").partial.func  # type: ignore[attr-defined]
        dataset.shares_classes = getattr(constructor, "shares_classes", None)
    return dataset


def _has_fold_keys(config: Tree) -> bool:
    return {"holdout", *_FOLD_KEYS} <= config["dataset"].keys()


def check_fold_is_held_out(config: Tree, task: Task) -> None:
    """Refuse `dataset.folds` where all folds would train and be scored on the same data."""
    has_folds = _has_fold_keys(config) and config["dataset"]["folds"]
    if has_folds and not (isinstance(task, ScoredTask) and task.holdout):
        raise ConfigError(
            "dataset.folds: this job holds nothing out, since it has validation data of its own, "
            "dataset.holdout=0, or a task of yours. Leave that out, or set dataset.folds=null."
        )


def build_head(
    config: Tree, world: World, optimizer: OptimizerFactory, num_classes: int, embedding_size: int
) -> nn.Module:
    """Build the config's head, once its task knows these sizes."""
    from trainers.partial_fc import building, planning  # a job without a head needs neither

    option, rule = built_in_option("head", config["head"]), building.rule_of(optimizer)
    sizes = num_classes, embedding_size, world.device.type
    plan = planning.HeadPlan(option, config["head"], config["trainer"], rule, *sizes)
    settings = building.fit_to_devices(plan, _device_memory(config["trainer"], world.device), world)
    # The plan's rule has these settings already. A user's own class gets those that are set.
    in_rule = [k for k in planning.RULE_KEYS if option or settings.get(k) is None]
    head = Target.of(config | {"head": settings}, "head", skip=("lr_scale", *in_rule)).build(
        num_classes=num_classes,
        embedding_size=embedding_size,
        margin=Target.of(config, "loss").build() if "loss" in config else None,
        seed=config["seed"],
        device=world.device,
        **plan.rule,
    )
    head.lr_scale = settings.get("lr_scale", 1.0)
    head.follows_momentum = settings.get("momentum") is None
    return head


def _device_memory(settings: Tree, device: torch.device) -> float:
    """Return the bytes that this rank may use on its device."""
    fraction = settings["memory_fraction"] or 1
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        return min(free, total * fraction)
    return host_memory() * fraction / settings["devices"]


def _model_arguments(dataset: Any, model: Target, built_in: str | None) -> dict[str, Any]:
    """Return the arguments that a model's constructor may take from the data set."""
    if isinstance(dataset, SavedDataset):
        return dataset.model_arguments
    if isinstance(dataset, SplitDataset):
        return dataset.metadata
    metadata: dict[str, Any] = {}
    for name, protocol in (("num_classes", HasNumClasses), ("input_shape", HasInputShape)):
        if built_in and name in model.parameters:
            offers(dataset, protocol)  # raises for a value that a shipped model can't take
        if (value := getattr(dataset, name, None)) is not None:
            metadata[name] = value
    if "input_shape" in model.parameters and "input_shape" not in metadata:
        metadata["input_shape"] = _shape_of_first_input(dataset, model)
    return metadata


def _shape_of_first_input(dataset: Any, model: Target) -> tuple[int, ...]:
    check_data_set(dataset)
    name = type(dataset).__name__
    if isinstance(dataset, IterableDataset):
        samples = first_samples(dataset, 1)
    else:
        samples = dataset.__getitems__([0]) if gets_items(dataset) else [dataset[0]]
    if not samples:
        raise ConfigError(f"dataset: {name} gave no samples.")
    sample = samples[0]
    if not isinstance(sample, tuple | list):
        found = f"a {type(sample).__name__} as a sample"
    elif not hasattr(sample[0], "shape"):
        found = f"a {type(sample[0]).__name__} as an input"
    else:
        return tuple(sample[0].shape)
    raise ConfigError(
        f"dataset: {model.name} needs the shape of an input, but {name} gave {found}. Let it give "
        "(tensor, label), or give it an attribute `input_shape`, if the model takes such inputs."
    )


def history_of(run: RunFolder) -> SplitHistory:
    """Return how this run splits its data."""
    metadata, file = run.read_metadata(), run.path / _TRAINED_FILE
    if metadata is None:
        history = SplitHistory.without_metadata(run.read_record()["format"])
    else:
        history = SplitHistory.of(metadata)
    if not file.exists():
        return history
    try:
        return replace(history, seen=np.load(file, mmap_mode="r"))
    except (OSError, ValueError, EOFError) as error:
        raise ConfigError(f"{file} is damaged. Restore it, or remove it.") from error


def history_for(config: Tree, directory: Path, related: RunFolder | None) -> SplitHistory:
    """Return how a training job splits its data.

    Args:
        config: The job's config.
        directory: The job's folder.
        related: The run whose way of splitting the job must share: its own, the one that it forks
            from, or another of its sweep.
    """
    history = history_of(related) if related else SplitHistory()
    if related and (related.path == directory or config["fork_from"]):
        return history
    source = RunFolder.around(Path(config["weights"])) if config["weights"] else None
    if source is None:
        return replace(history, seen=NO_KEYS)
    theirs = history_of(source)
    before = source.read_config() if theirs.legacy_holdout and holds_out(config) else None
    if before is None or not holds_out(before):
        return replace(history, seen=theirs.seen)
    return history.starting_from_legacy(
        theirs,
        task=built_in_option("task", before["task"]),
        metadata=source.read_metadata() or {},
        fingerprint=source.read_record()["fingerprint"],
        same_data=select(before, "dataset.path") == select(config, "dataset.path"),
        is_alone=related is None,
    )


def write_holdout(folder: Path, task: Task) -> None:
    """Record the hold-out, and the keys of the data that this run and its sources train on."""
    if not isinstance(task, ScoredTask):
        return
    holdout = task.holdout
    if holdout and holdout.names:
        record = {"unit": holdout.unit, "samples": len(holdout.held), "held_out": holdout.names()}
        text = json.dumps(record, indent=2, ensure_ascii=False) + "\n"
        replace_file(folder / _HOLDOUT_FILE, text.encode(errors="backslashreplace"))
    trained = holdout.trained if holdout else task.training_keys()
    if trained is not None:
        seen, content = task.split_history.seen, io.BytesIO()
        np.save(content, np.union1d(trained, seen) if len(seen) else trained)
        replace_file(folder / _TRAINED_FILE, content.getvalue())


def write_center_names(folder: Path, task: Task) -> None:
    """Record which class each of the heads' centers belongs to, if the task can say."""
    by_head = {}
    for name, head in sharded_modules(task).items():
        if (given := task.center_names(name)) is None:
            continue
        names = by_head[name] = [x if isinstance(x, str) else operator.index(x) for x in given]
        if not len(names) == len(set(names)) == head.total_rows:
            raise ConfigError(
                f"task: center_names gives {len(names)} names, {len(set(names))} of them distinct, "
                f"for the {head.total_rows} classes of its {name}. Give each class its own name."
            )
    if by_head:
        replace_file(folder / _CENTER_NAMES_FILE, json.dumps(by_head).encode())


def read_center_names(run: RunFolder) -> dict[str, CenterNames]:
    """Return what `write_center_names` has recorded, which may be nothing."""
    file = run.path / _CENTER_NAMES_FILE
    try:
        return dict(json.loads(file.read_bytes())) if file.exists() else {}
    except (ValueError, TypeError) as error:
        raise ConfigError(f"{file} is damaged. Restore it, or remove it.") from error
