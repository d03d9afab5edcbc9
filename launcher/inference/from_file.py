"""Builds a task around a weights file or an ONNX file, without a run."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from launcher.config.built_in import built_in_option
from launcher.config.tree import Tree
from launcher.errors import ConfigError
from launcher.inference.model_file import ModelFile
from launcher.inference.request import Request
from launcher.job.holdouts import history_of
from launcher.job.targets import Target
from launcher.job.tasks import build_task
from launcher.runs.folder import RunFolder
from trainers.checkpoint.sources import Origin, load_whole
from trainers.checkpoint.torch_file import StateDict
from trainers.checkpoint.weights_file import read_weights
from trainers.data.migrations import SplitHistory
from trainers.data.splits import Splits
from trainers.domains.images.files import ImageSplits
from trainers.export.metadata import is_onnx
from trainers.partial_fc.base import Head
from trainers.task import Task

log = logging.getLogger(__name__)


def task_from_file(
    config: Tree, request: Request, file: ModelFile, head: Callable[..., Head] | None
) -> Task:
    dataset = Target.of(config, "dataset").build(run_folder=None)
    model, weights, width = None, StateDict(), None
    if is_onnx(file.path):
        model = Target.of(config, "model").build(path=str(file.path))
        if isinstance(dataset, ImageSplits):
            _take_input_shape(dataset, model.input_shape, request)
        width = model.output_size
    else:
        weights = read_weights(file.path)
        width = next((len(x) for k, x in weights.items() if k == "task.classifier.bias"), None)

    if isinstance(dataset, ImageSplits):
        channels, height, across = dataset.preprocessing.shape
        log.info("Images are resized to %d×%d, with %d channel(s).", across, height, channels)
        dataset.metadata = {"input_shape": dataset.preprocessing.shape}
        if built_in_option("task", config["task"]) != "recognition":
            dataset.metadata |= _classes(dataset, config, request, file, width)
    elif isinstance(dataset, Splits) and file.recipe.data:
        dataset.metadata = file.recipe.data
    if isinstance(dataset, Splits) and isinstance(names := file.metadata.get("classes"), list):
        dataset.metadata = dataset.metadata | {"class_names": names}
    task = build_task(config, head, dataset=dataset, model=model, history=_history(file))
    if model is None:
        _load(task, weights, file, config, request)
    return task


def _history(file: ModelFile) -> SplitHistory:
    """A hold-out of dataset.path is chosen as it was for the run that the file comes from."""
    if run := RunFolder.of_weights(file.path):
        return history_of(run)
    return SplitHistory.of(file.recipe.data) if file.recipe.options else SplitHistory()


def _take_input_shape(dataset: ImageSplits, sizes: Sequence[int | None], request: Request) -> None:
    """A size that the user has given stays, and the model then refuses it if it doesn't fit."""
    keys = ("dataset.channels", "dataset.image_size", "dataset.image_size")
    shape: Any = tuple(
        configured if size is None or key in request.given else size
        for key, size, configured in zip(keys, sizes, dataset.preprocessing.shape, strict=True)
    )
    if shape[0] not in (1, 3):
        raise ConfigError(f"{request.file} takes {shape[0]} channels, and images have 1 or 3.")
    dataset.preprocessing = replace(dataset.preprocessing, shape=shape)


def _classes(
    dataset: ImageSplits, config: Tree, request: Request, file: ModelFile, width: int | None
) -> dict[str, Any]:
    """Those that the file records, or else those of the data, or else numbers."""
    if names := file.metadata.get("classes") or file.recipe.data.get("class_names"):
        return {"num_classes": len(names), "class_names": names}
    count = config["dataset"]["num_classes"] or file.recipe.data.get("num_classes") or width
    data = dataset.train if dataset.paths["train"] else dataset.split(request.split)
    if data is not None and count in (None, data.num_classes):
        return {"num_classes": data.num_classes, "class_names": data.class_names}
    if count is None and built_in_option("task", config["task"]):
        raise ConfigError(
            f"dataset.num_classes: {file.path} doesn't record its classes. Give their number, or "
            "for their names the training data as dataset.path."
        )
    return {"num_classes": count, "class_names": None} if count else {}


def _load(task: Task, saved: StateDict, file: ModelFile, config: Tree, request: Request) -> None:
    is_ours = bool(file.recipe.options)
    advice = "Give the model, its settings and the size of its input as they were in training."
    if not file.recipe.options.get("model") and not {"model", "experiment"} & request.given:
        default = built_in_option("model", config["model"]) or config["model"]["_target_"]
        advice = f"It doesn't name its model, so {default} was tried. Add model=NAME. {advice}"
    load_whole(task, saved, Origin(str(file.path), is_ours, advice), config["weights_skip"])
