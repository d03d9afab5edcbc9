"""The summary that a run logs before its first step, and the warnings that follow it."""

import logging
import sys

from launcher.config.built_in import built_in_option, option_defaults
from launcher.config.tree import Tree, show
from trainers.data.protocols import length_of
from trainers.dtensors import is_dtensor
from trainers.loop import Trainer
from trainers.scored_task import ScoredTask

log = logging.getLogger(__name__)


def resolved_autos(trainer: Trainer) -> dict[str, str | float]:
    """Return the value in use of each setting that may be `auto`, for the run's record."""
    autos: dict[str, str | float] = {
        "amp": trainer.stepper.precision.name,
        "trainer.device": trainer.world.device.type,
        "trainer.workers": trainer.loader.workers,
    }
    if _may_have_heads():
        from trainers.partial_fc import building

        autos |= building.resolved_autos(trainer.task)
    return autos


def log_summary(config: Tree, trainer: Trainer) -> None:
    stepper, timeline, loader = trainer.stepper, trainer.settings.timeline, trainer.loader
    precision, objective = stepper.precision, trainer.settings.objective
    parameters = sum(parameter.numel() for parameter in trainer.task.model.parameters())
    samples = length_of(trainer.task.train_data)
    amount = "a stream" if samples is None else f"{samples:,}"
    rows = {
        "task": f"{_option(config, 'task')}; objective: {objective.mode} {objective.name}",
        "dataset": f"{_option(config, 'dataset')}, {amount} to train on",
    }
    if isinstance(trainer.task, ScoredTask):
        rows |= trainer.task.describe_data()
    rows["model"] = f"{_with_settings(config, 'model')}; {parameters:,} parameters"
    if frozen := sum(p.numel() for p in trainer.task.model.parameters() if not p.requires_grad):
        rows["model"] += f", of which {parameters - frozen:,} are trained"
    rule_note = ""
    if _may_have_heads():
        from trainers.partial_fc import building

        option, optimizer = built_in_option("head", config.get("head")), stepper.optimizers.factory
        rows |= building.describe_heads(trainer.task, config, option, optimizer)
        rule_note = building.describe_rule(trainer.task, optimizer)
    for group in ("loss", "optimizer", "scheduler"):
        if group in config:
            rows[group] = _with_settings(config, group)
    rows["optimizer"] += rule_note
    rows["precision"] = precision.name + (f", level {precision.level}" if precision.mixed else "")
    rows["batch"] = (
        f"{loader.global_batch} = {loader.batch_size} × {loader.accumulate} accumulated × "
        f"{loader.world.size} {loader.world.device.type} device(s); {loader.workers} worker(s)"
    )
    if sharded := sum(p.numel() for p in trainer.task.parameters() if is_dtensor(p)):
        rows["fsdp"] = f"{sharded:,} parameters are split over the devices"
    rows["duration"] = f"{timeline.total_steps:,} steps"
    if timeline.epoch_steps:
        rows["duration"] += f", {timeline.epoch_steps:,} per epoch"
    if timeline.step_tokens:
        rows["duration"] += f", of about {timeline.step_tokens:,} tokens"
    if limit := config["eval"]["max_samples"]:
        rows["scores"] = f"of only about {limit:,} samples of each set"
    for name, text in rows.items():
        log.info("  %-10s %s", name, text)
    for warning in _warnings_for_unused_settings(config, trainer):
        log.warning(warning)


def _warnings_for_unused_settings(config: Tree, trainer: Trainer) -> list[str]:
    """Return a warning for each setting that is valid, but has no effect in this run."""
    scheduler, timeline = config["scheduler"], trainer.settings.timeline
    amp = built_in_option("amp", config["amp"])
    amp_defaults = option_defaults("amp", amp) if amp else {}
    warnings = {
        "scheduler.warmup is longer than the run, so the rate never reaches its peak.": (
            built_in_option("scheduler", scheduler)
            and timeline.steps(scheduler["warmup"]) > timeline.total_steps + scheduler["start_step"]
        ),
        "scheduler.min_lr applies under this scheduler only past the schedule's end.": (
            _option(config, "scheduler") in ("constant", "inverse_sqrt") and scheduler["min_lr"]
        ),
        "amp=auto is fp32 on a CPU, so the other amp keys have no effect here.": (
            not trainer.stepper.precision.mixed
            and amp_defaults
            and any(config["amp"][key] != value for key, value in amp_defaults.items())
        ),
        "trainer.strategy=fsdp has nothing to split on one device.": (
            config["trainer"]["strategy"] == "fsdp" and trainer.world.size == 1
        ),
        "trainer.shard applies only under trainer.strategy=fsdp.": (
            config["trainer"]["shard"] is not None and config["trainer"]["strategy"] != "fsdp"
        ),
        "On a CPU, trainer.memory_fraction limits only the size of the head.": (
            config["trainer"]["memory_fraction"] and trainer.world.device.type == "cpu"
        ),
    }
    return [warning for warning, applies in warnings.items() if applies]


def _option(config: Tree, group: str) -> str:
    return built_in_option(group, config[group]) or config[group]["_target_"]


def _with_settings(config: Tree, group: str) -> str:
    settings = [
        f"{k}={show(v)}" for k, v in config[group].items() if v and not str(k).startswith("_")
    ]
    return " ".join([_option(config, group), *settings])


def _may_have_heads() -> bool:
    """Return whether the job has imported a head's class, as a user's own task may have."""
    return "trainers.partial_fc.base" in sys.modules
