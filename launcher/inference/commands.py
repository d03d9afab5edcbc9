"""What a job does for `eval`, `predict`, `export` and `audit`. It never writes to a run."""

import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import msgspec

from launcher.config.tree import Tree, has, select
from launcher.errors import ConfigError
from launcher.inference.audit import audit
from launcher.inference.from_file import task_from_file
from launcher.inference.model_file import PARTS, RECIPE, ModelFile, Recipe, thresholds_in
from launcher.inference.predictions import write_rows
from launcher.inference.request import Request
from launcher.job.build import build_loader
from launcher.job.devices import choose_memory_format, compile_model, set_up
from launcher.job.heads import build_head
from launcher.job.hydra_job import HydraJob
from launcher.job.inputs import changed_training_files
from launcher.job.job import Job, Outcome
from launcher.job.optimizers import build_optimizer
from launcher.job.targets import Target
from launcher.job.tasks import build_task
from launcher.runs.differences import VALIDATION_SOURCES, holds_out
from launcher.runs.folder import RunFolder
from launcher.runs.inputs import accepts_changes
from trainers.checkpoint.trained import load_trained, read_trained
from trainers.evaluation import Evaluator
from trainers.export.formats import export
from trainers.monitor.recorder import finite_or_none
from trainers.monitor.values import numbers_in
from trainers.partial_fc.base import Head
from trainers.task import Task
from trainers.world import World

log = logging.getLogger(__name__)


def run_inference(job: Job, request: Request, world: World) -> Outcome:
    folder = RunFolder(job.directory)
    config = HydraJob(job.config, folder.path, job.overrides).resolved()
    settings = config["trainer"]
    precision = set_up(config, world.device)
    head = head_to_score(config, world)
    source: ModelFile | Path
    if request.file:
        source = ModelFile.read(request.file)
        task = task_from_file(config, request, source, head)
    else:
        trained = read_trained(request.checkpoint or folder.path, world)
        source = trained.source
        log.info("Using the weights in %s.", source)
        task = build_task(config, head, folder)
        load_trained(task, trained)
        del trained
    choose_memory_format(task.to(world.device).model, settings, world.device)
    precision.prepare(task.model)
    if settings["compile"]:
        compile_model(task.model)
    evaluator = Evaluator(task, build_loader(config, world, task), precision)

    if request.command == "eval":
        if request.split == "val" and holds_out(config) and not request.file:
            _check_training_data(task, config, folder)
        elif request.split == "val" and holds_out(config) and has(config, "dataset.path"):
            log.info("Scoring a hold-out of dataset.path. To score it all, use dataset.val_path.")
        return Outcome("finished", result=dict(finite_or_none(_scores(evaluator, request, config))))
    result: Mapping[str, Any]
    try:
        request.out.parent.mkdir(parents=True, exist_ok=True)
        if request.command == "predict":
            result = {"rows": write_rows(request.out, evaluator.rows(request.input))}
        elif request.command == "audit":
            result = audit(evaluator, request.out)
        else:
            thresholds = _thresholds(evaluator, request, config, source)
            # The job's own config, in which secrets are still interpolations.
            recipe = msgspec.to_builtins(Recipe.of(job.config, dict(task.data_metadata)))
            result = {**export(task, request.out, **thresholds, **{RECIPE: recipe}), **thresholds}
    except (PermissionError, NotADirectoryError, FileExistsError) as error:
        raise ConfigError(f"{request.command}: {error.filename}: {error.strerror}.") from error
    return Outcome("finished", result={"out": str(request.out), **result})


def head_to_score(config: Tree, world: World) -> Callable[..., Head] | None:
    """Return the `head` for a trained task, or None if the task needs it only to train."""

    def build(num_classes: int, embedding_size: int) -> Head:
        return build_head(config, world, build_optimizer(config), num_classes, embedding_size)

    constructor = Target.of(config, "task").partial.func  # type: ignore[attr-defined]
    return build if getattr(constructor, "keeps_heads", True) else None


def _scores(evaluator: Evaluator, request: Request, config: Tree) -> dict[str, float]:
    scores = numbers_in(evaluator.scores(request.split))
    if request.split == "val":
        scores |= numbers_in(evaluator.final_scores())
    if not scores:
        has_targets = request.split == "val" and has(config, "eval.targets")
        raise ConfigError(
            f"{request.command}: there is no labelled {request.split} data. Give some, as with "
            f"dataset.{request.split}_path=PATH"
            + (" or 'eval.targets=[FILE]'." if has_targets else ".")
        )
    return scores


def _thresholds(
    evaluator: Evaluator, request: Request, config: Tree, source: ModelFile | Path
) -> dict[str, float]:
    """Only those that were measured on these very weights, with the same preprocessing."""
    if not has(config, "eval.targets"):
        return {}
    if any(select(config, key) for key in request.given.intersection(VALIDATION_SOURCES)):
        return thresholds_in(finite_or_none(_scores(evaluator, request, config)))
    found = {}
    if not any(key.startswith(("eval.", "experiment", *PARTS)) for key in request.given):
        found = source.thresholds if isinstance(source, ModelFile) else _recorded(source, config)
    if not found:
        log.warning(
            "The export has no threshold, since this model was not scored as it is exported. "
            "For one, give validation data, as with 'eval.targets=[FILE]' or dataset.val_path=PATH."
        )
    return found


def _recorded(weights: Path, config: Tree) -> dict[str, float]:
    """`weights` is a finished run's file, or a checkpoint."""
    if config["code"] == "current" or config["eval"]["max_samples"]:
        return {}
    if weights.is_file():
        return thresholds_in(RunFolder(weights.parent).read_record()["metrics"])
    for event in RunFolder(weights.parents[1]).read_events():
        # Only the first: with patience, the final scores that follow are of other weights.
        is_scored = any(name.startswith("val/") for name in event)
        if is_scored and weights.name == f"step-{event['step']}":
            return thresholds_in(event)
    return {}


def _check_training_data(task: Task, config: Tree, folder: RunFolder) -> None:
    """From other data, the hold-out would take samples that the run has trained on."""
    if accepts_changes(config):
        return
    if changes := changed_training_files(task, config, folder.path):
        path = max(changes, key=changes.__getitem__)
        has = "has" if changes[path] else "may have"
        raise ConfigError(
            f"eval: this run validates on a hold-out of its training data, in which {path} {has} "
            "changed. Restore it, give other data as dataset.val_path, or add data=current."
        )
    was = folder.read_record()["fingerprint"].get("training data")
    if was != (now := task.fingerprint().get("training data")):
        raise ConfigError(
            f"eval: this run validates on a hold-out of its training data, which was {was}, and "
            f"is now {now}. Restore it, give other data as dataset.val_path, or add data=current."
        )
