"""The work of `eval`, `predict`, `export` and `audit` in the job. It never writes to a run."""

import logging
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

import msgspec

from launcher.config.built_in import built_in_option, schema_of
from launcher.config.schema import task_schemas
from launcher.config.schema.evaluation import VALIDATION_KEYS
from launcher.config.tree import Tree, has, select
from launcher.errors import ConfigError
from launcher.inference.model_file import CONFIG_ENTRY, ExportedConfig, ModelFile
from launcher.inference.predictions import write_rows
from launcher.inference.request import MODEL_GROUPS, Request, task_eval_of
from launcher.job.build import build_loader, choose_memory_format, compile_model, set_up
from launcher.job.hydra_job import HydraJob
from launcher.job.inputs import changed_training_files
from launcher.job.job import Job, Outcome
from launcher.job.optimizers import build_optimizer
from launcher.job.targets import Target
from launcher.job.tasks import build_dataset, build_head, build_task, history_of, read_center_names
from launcher.runs.differences import holds_out
from launcher.runs.folder import RunFolder
from launcher.runs.inputs import accepts_changes
from launcher.runs.outputs import writing
from trainers.checkpoint.centers import centers_in
from trainers.checkpoint.result import Result, load_trained, read_trained, weights_key
from trainers.checkpoint.sources import Origin, load_whole
from trainers.checkpoint.weights_file import StateDict, read_weights
from trainers.data.migrations import SplitHistory
from trainers.data.splits import SplitDataset
from trainers.evaluation import Evaluator
from trainers.export.centers import write_centers
from trainers.export.formats import export
from trainers.export.metadata import is_onnx
from trainers.export.pretrained import PretrainedExport
from trainers.monitor.recorder import finite_or_none
from trainers.monitor.values import numbers_in
from trainers.protocols import offers, sharded_modules
from trainers.schema.components import Task as TaskSchema
from trainers.system.atomic_write import replace_file
from trainers.task import Row, Task
from trainers.world import World

log = logging.getLogger(__name__)


class Findings(Protocol):
    """The training samples that look mislabelled."""

    columns: Sequence[str]
    #: The counts that the command prints.
    summary: Mapping[str, int]

    def rows(self) -> Iterable[Row]: ...

    def page(self) -> str: ...


class CanAudit(Protocol):
    """A task that can look for mislabelled training samples, for `launcher audit`."""

    def audit(self, evaluator: Evaluator, scratch: Path) -> Findings: ...


class AdaptsToModel(Protocol):
    """A data set that can describe itself to a model which comes without its training data."""

    def describe_inputs(
        self, shape: Sequence[int | None] | None, given: Collection[str]
    ) -> dict[str, Any]:
        """Adopt the model's input shape, but for the `given` keys, and return the metadata."""

    def describe_classes(self, count: int | None, split: str) -> dict[str, Any]:
        """Return the metadata for a model with this many classes, or nothing if it is unknown."""


def run_inference(job: Job, request: Request, world: World) -> Outcome:
    """Build the trained task, carry out the request, and return its result in the outcome."""
    folder = RunFolder(job.directory)
    config = HydraJob(job.config, folder.path, job.overrides).resolved()
    settings = config["trainer"]
    precision = set_up(config, world.device)
    head = head_builder(config, world)
    source: ModelFile | Path
    pretrained = None
    if request.file:
        source = ModelFile.read(request.file)
        task = _task_from_file(config, request, source, head)
    else:
        trained = read_trained(request.checkpoint or folder.path, world)
        source = trained.source
        log.info("Using the weights in %s.", source)
        task = build_task(config, head, folder)
        if request.exports_centers:
            return _export_centers(task, trained, folder, request.out)
        if request.out_is_folder:
            pretrained = PretrainedExport(task)
        load_trained(task, trained)
        del trained
    choose_memory_format(task.to(world.device).model, settings, world.device)
    precision.prepare(task.model)
    if settings["compile"]:
        compile_model(task.model)
    evaluator = Evaluator(task, build_loader(config, world, task), precision)

    if request.command == "eval":
        return Outcome("finished", result=_evaluate(evaluator, request, config, folder))
    result: Mapping[str, Any]
    try:
        request.out.parent.mkdir(parents=True, exist_ok=True)
        if request.command == "predict":
            result = {"rows": write_rows(request.out, evaluator.rows(request.input))}
        elif request.command == "audit":
            result = _audit(evaluator, request.out)
        elif pretrained:
            result = pretrained.write(request.out)
        else:
            scores = _scores_to_export(evaluator, request, config, source)
            # This takes the job's own config, in which secrets are still interpolations.
            exported = ExportedConfig.of(job.config, dict(task.data_metadata))
            metadata = {**scores, CONFIG_ENTRY: msgspec.to_builtins(exported)}
            result = {**export(task, request.out, **metadata), **scores}
    except (PermissionError, NotADirectoryError, FileExistsError) as error:
        raise ConfigError(f"{request.command}: {error.filename}: {error.strerror}.") from error
    return Outcome("finished", result={"out": str(request.out), **result})


def _export_centers(task: Task, trained: Result, folder: RunFolder, out: Path) -> Outcome:
    keys = {name: weights_key(head) for name, head in sharded_modules(task).items()}
    if len(keys) > 1:
        raise ConfigError("--out: .npz takes one head, and the task has several. Use .safetensors.")
    name, key = next(iter(keys.items()), ("head", "centers"))  # a task may build one only to train
    saved = centers_in(trained, name, key, read_center_names(folder).get(name))
    if saved is None:
        raise ConfigError(
            f"--out: .npz takes class centers, and {trained.source} has none, nor has a checkpoint "
            "of the same step. If the run has a head, name one of its checkpoints."
        )
    if saved.names is None and (names := task.center_names(name)) is not None:
        # The run hasn't recorded them, so they follow from today's data.
        was = folder.read_record()["fingerprint"]["training data"]
        if was != task.fingerprint()["training data"]:
            raise ConfigError(
                "export: the names of this run's centers follow from its training data, which has "
                "changed. Restore it."
            )
        saved = replace(saved, names=names)
    with writing("--out", out):
        return Outcome("finished", result={"out": str(out), **write_centers(out, saved, key)})


def head_builder(config: Tree, world: World) -> Callable[..., Any] | None:
    """Return what builds a trained task's head, or None if the task needs it only to train."""

    def build(num_classes: int, embedding_size: int) -> Any:
        return build_head(config, world, build_optimizer(config), num_classes, embedding_size)

    constructor = Target.of(config, "task").partial.func  # type: ignore[attr-defined]
    return build if getattr(constructor, "keeps_heads", True) else None


def _task_from_file(
    config: Tree, request: Request, file: ModelFile, head: Callable[..., Any] | None
) -> Task:
    """Build the task around a weights file or an ONNX file."""
    dataset = build_dataset(config)
    if is_onnx(file.path):
        model = Target.of(config, "model").build(path=str(file.path))
        _set_metadata(dataset, config, request, file, model.input_shape, model.output_size)
        return build_task(config, head, dataset=dataset, model=model, history=_history(file))
    weights = read_weights(file.path)
    bias = weights.get("task.classifier.bias")
    _set_metadata(dataset, config, request, file, None, None if bias is None else len(bias))
    task = build_task(config, head, dataset=dataset, history=_history(file))
    _load_weights(task, weights, file, config, request)
    return task


def _set_metadata(
    dataset: Any,
    config: Tree,
    request: Request,
    file: ModelFile,
    input_shape: Sequence[int | None] | None,
    output_size: int | None,
) -> None:
    """Give the data set what it would otherwise have to learn from the training data."""
    metadata = file.config.data
    if offers(dataset, AdaptsToModel):
        metadata = metadata | dataset.describe_inputs(input_shape, request.given)
        if schema_of(config, "task", TaskSchema).keeps_classes:
            metadata |= _classes(dataset, config, request, file, output_size)
    if not isinstance(dataset, SplitDataset):
        return
    if metadata:
        dataset.metadata = metadata
    names = file.metadata.get("classes")
    if isinstance(names, list):
        dataset.metadata = dataset.metadata | {"class_names": names}


def _classes(
    dataset: AdaptsToModel, config: Tree, request: Request, file: ModelFile, output_size: int | None
) -> dict[str, Any]:
    """Return the classes that the file records, or else those of the data."""
    if names := file.metadata.get("classes") or file.config.data.get("class_names"):
        return {"num_classes": len(names), "class_names": names}
    count = config["dataset"]["num_classes"] or file.config.data.get("num_classes") or output_size
    classes = dataset.describe_classes(count, request.split)
    if not classes and built_in_option("task", config["task"]):
        raise ConfigError(
            f"dataset.num_classes: {file.path} doesn't record its classes. Give their number, or "
            "for their names the training data as dataset.path."
        )
    return classes


def _history(file: ModelFile) -> SplitHistory:
    """Return how the run that the file comes from split its data, to hold out the same part."""
    if run := RunFolder.of_weights(file.path):
        return history_of(run)
    return SplitHistory.of(file.config.data) if file.config.options else SplitHistory()


def _load_weights(
    task: Task, saved: StateDict, file: ModelFile, config: Tree, request: Request
) -> None:
    is_ours = bool(file.config.options)
    advice = "Give the model, its settings and the size of its input as they were in training."
    if not file.config.options.get("model") and not {"model", "experiment"} & request.given:
        default = built_in_option("model", config["model"]) or config["model"]["_target_"]
        advice = f"It doesn't name its model, so {default} was tried. Add model=NAME. {advice}"
    load_whole(task, saved, Origin(str(file.path), is_ours, advice), config["weights_skip"])


def _evaluate(
    evaluator: Evaluator, request: Request, config: Tree, folder: RunFolder
) -> dict[str, Any]:
    if request.split == "val" and holds_out(config):
        if not request.file:
            _check_training_data(evaluator.task, config, folder)
        elif has(config, "dataset.path"):
            log.info("Scoring a hold-out of dataset.path. To score it all, use dataset.val_path.")
    return _scores(evaluator, request, config)


def _check_training_data(task: Task, config: Tree, folder: RunFolder) -> None:
    """Refuse changed training data, whose hold-out could take samples that the run has seen."""
    if accepts_changes(config):
        return
    if changes := changed_training_files(task, config, folder.path):
        path = max(changes, key=changes.__getitem__)
        verb = "has" if changes[path] else "may have"
        raise ConfigError(
            f"eval: this run validates on a hold-out of its training data, in which {path} {verb} "
            "changed. Restore it, give other data as dataset.val_path, or add data=current."
        )
    was = folder.read_record()["fingerprint"].get("training data")
    now = task.fingerprint().get("training data")
    if was != now:
        raise ConfigError(
            f"eval: this run validates on a hold-out of its training data, which was {was}, and "
            f"is now {now}. Restore it, give other data as dataset.val_path, or add data=current."
        )


def _scores(evaluator: Evaluator, request: Request, config: Tree) -> dict[str, Any]:
    """Return the scores of the requested split, with None for those that aren't finite."""
    scores = numbers_in(evaluator.scores(request.split))
    if request.split == "val":
        scores |= numbers_in(evaluator.final_scores())
    if not scores:
        raise ConfigError(
            f"{request.command}: there is no labelled {request.split} data. Give some, as with "
            f"{_how_to_give(request.split, config)}."
        )
    return dict(finite_or_none(scores))


def _how_to_give(split: str, config: Tree) -> str:
    """Return examples of the overrides that give data for the split."""
    by_path, other = f"dataset.{split}_path=PATH", task_eval_of(config).example
    return f"{by_path} or {other}" if other and split == "val" else by_path


def _audit(evaluator: Evaluator, out: Path) -> Mapping[str, int]:
    task = evaluator.task
    if not offers(task, CanAudit):
        tasks = " or ".join(f"task={name}" for name, x in task_schemas().items() if x.has_audit)
        raise ConfigError(f"audit: this takes a run of {tasks}.")
    findings = task.audit(evaluator, out.parent)
    if out.suffix.lower() == ".html":
        replace_file(out, findings.page().encode(errors="backslashreplace"))
    else:
        write_rows(out, findings.rows(), findings.columns)
    return findings.summary


def _scores_to_export(
    evaluator: Evaluator, request: Request, config: Tree, source: ModelFile | Path
) -> dict[str, float]:
    """Return the scores that the task exports, if they hold for these weights and settings."""
    name = task_eval_of(config).exported_score
    if name is None:
        return {}
    if any(select(config, key) for key in request.given.intersection(VALIDATION_KEYS)):
        return _pick_scores(_scores(evaluator, request, config), name)
    if any(key.startswith(("eval.", "experiment", *MODEL_GROUPS)) for key in request.given):
        scores = {}
    elif isinstance(source, ModelFile):
        scores = _pick_scores(source.metadata, name, prefix="")
    else:
        scores = _pick_scores(_logged_scores(source, config), name)
    if not scores:
        log.warning(
            "The export has no %s, since this model was not scored as it is exported. "
            "For one, give validation data, as with %s.",
            name,
            _how_to_give("val", config),
        )
    return scores


def _pick_scores(values: Mapping[str, Any], name: str, prefix: str = "val/") -> dict[str, float]:
    """Return the numbers whose names begin with `prefix + name`, without the prefix."""
    return {
        key.removeprefix(prefix): value
        for key, value in values.items()
        if key.startswith(prefix + name) and isinstance(value, float)
    }


def _logged_scores(weights: Path, config: Tree) -> Mapping[str, Any]:
    """Return what a run has logged for its final weights file, or for one of its checkpoints."""
    if config["code"] == "current" or config["eval"]["max_samples"]:
        return {}
    if weights.is_file():
        return RunFolder(weights.parent).read_record()["metrics"]
    for event in RunFolder(weights.parents[1]).read_events():
        # The first event counts. With patience, the final scores after it are of other weights.
        is_scored = any(name.startswith("val/") for name in event)
        if is_scored and weights.name == f"step-{event['step']}":
            return event
    return {}
