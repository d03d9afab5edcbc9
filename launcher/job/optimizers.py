"""Builds a config's optimizers, and the schedule of their learning rates."""

import math
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from torch.optim import AdamW, Optimizer
from torch.optim.lr_scheduler import LRScheduler, OneCycleLR

from launcher.config.built_in import option_defaults
from launcher.config.schema.root import follows_scores
from launcher.config.tree import META, Tree, assign, map_text
from launcher.errors import ConfigError
from launcher.job.targets import Target
from trainers.duration import Duration, Timeline
from trainers.errors import InputError
from trainers.optim.optimizers import OptimizerFactory, Optimizers
from trainers.optim.schedules import Scheduler, TorchScheduler
from trainers.progress import Objective
from trainers.task import Task, score_mode

#: What schedulers call the run's length: those of torch, and of transformers.
_LENGTHS = ("total_steps", "T_max", "num_training_steps")


def build_optimizer(config: Tree) -> OptimizerFactory:
    """Return the config's optimizer, ready to be given parameters."""
    settings = config["optimizer"]
    not_arguments, adamw = ["no_decay", "groups"], None
    if settings["_target_"] == option_defaults("optimizer", "muon")["_target_"]:
        not_arguments.append("adamw")
        arguments = {key: settings[key] for key in ("lr", "weight_decay") if key in settings}
        arguments |= {key: x for key, x in settings.get("adamw", {}).items() if x is not None}
        adamw = OptimizerFactory(partial(AdamW, **arguments), key="optimizer.adamw")
    groups = settings.get("groups") or {}
    return OptimizerFactory(
        Target.of(config, "optimizer", skip=tuple(not_arguments)).partial,
        lr=settings.get("lr"),
        no_decay=settings.get("no_decay", []),
        groups={str(name): _group(config, name) for name, group in groups.items() if group},
        adamw=adamw,
    )


def _group(config: Tree, name: str) -> Tree:
    """Return an entry of `optimizer.groups`, with a factory in place of any `_target_`."""
    key, settings = f"optimizer.groups.{name}", config["optimizer"]["groups"][name]
    if "_target_" not in settings:
        return settings
    target = Target.of(config, key, skip=("params",))
    build = target.partial
    if "lr" in target.parameters and "lr" in config["optimizer"]:
        build = partial(build, lr=config["optimizer"]["lr"])
    return {"params": settings["params"], "optimizer": OptimizerFactory(build, key=key)}


def build_scheduler(
    config: Tree,
    task: Task,
    timeline: Timeline,
    objective: Objective,
    optimizers: Optimizers,
    resumes: bool = False,
) -> Scheduler:
    """Return what sets the optimizers' rates: one of our schedules, or torch's schedulers."""
    settings = dict(config["scheduler"])
    interval, monitor = settings.pop("interval", 1), settings.pop("monitor", None)
    if not _takes_optimizer(config, "scheduler", settings):
        schedule = Target.of(config, "scheduler").build(timeline=timeline)
        return Scheduler(optimizers, partial(schedule, lr=optimizers.base_lr))
    if "reference_batch" in settings:
        raise ConfigError(
            "scheduler._target_: the settings of one of our schedules are still there, and a "
            "torch scheduler takes none of them. Add scheduler=custom."
        )
    if follows_scores(config["scheduler"]):
        if not monitor and settings.get("mode", objective.mode) != objective.mode:
            raise ConfigError(
                f"scheduler.mode: it follows the objective, {objective.name}, of which the "
                f"{objective.mode} is best. Leave this out, or name a score in scheduler.monitor."
            )
        monitor = monitor or objective.name
        if "mode" not in settings and "mode" in _target(config, "scheduler", settings).parameters:
            mode = objective.mode if monitor == objective.name else score_mode(task, monitor)
            if mode:
                settings["mode"] = mode
            elif not resumes:  # a checkpoint holds the mode, with the scheduler's other state
                raise ConfigError(
                    f"scheduler.mode: the task doesn't say whether a high or a low {monitor} is "
                    "better. Add +scheduler.mode=max or +scheduler.mode=min."
                )
    steps = max(1, timeline.steps(interval))
    build = partial(_torch_scheduler, config, "scheduler", settings, timeline, steps)
    return TorchScheduler(optimizers, build, steps, monitor)


def _torch_scheduler(
    config: Tree, key: str, settings: Tree, timeline: Timeline, interval: int, optimizer: Optimizer
) -> Any:
    """Build a torch scheduler. It counts its own calls, so durations are converted to those."""

    def in_calls(text: str) -> str | int:
        with suppress(InputError):
            length = Duration.parse(text)
            if not text.isdecimal() and not length.is_time:
                return max(1, timeline.steps(text) // interval) if length.amount else 0
        return text

    settings, rates = map_text(settings, in_calls), [g["lr"] for g in optimizer.param_groups]
    offered: Tree = {"optimizer": optimizer, "max_lr": rates}
    for name, value in list(settings.items()):
        if _are_schedulers(config, f"{key}.{name}", value):  # as in SequentialLR
            offered[name] = [
                _torch_scheduler(
                    config, f"{key}.{name}.{index}", node, timeline, interval, optimizer
                )
                for index, node in enumerate(settings.pop(name))
            ]
    calls = max(1, math.ceil(timeline.total_steps / interval))
    if "epochs" not in settings:
        offered |= dict.fromkeys(_LENGTHS, calls)
    target = _target(config, key, settings)
    if "optimizer" not in target.parameters:  # a subclass that passes on its *args
        target = replace(target, partial=partial(target.partial, optimizer))
    try:
        scheduler = target.build(**offered)
    except (ValueError, TypeError, ZeroDivisionError) as error:
        if isinstance(error, ConfigError):
            raise
        raise ConfigError(f"{key}: {target.name} refused its settings: {error}") from error
    if key == "scheduler" and isinstance(scheduler, OneCycleLR) and scheduler.total_steps < calls:
        raise ConfigError(
            f"scheduler: the cycle ends after {scheduler.total_steps} of the run's {calls} steps. "
            "Leave out total_steps and epochs, and it spans the run."
        )
    return scheduler


def _are_schedulers(config: Tree, key: str, value: Any) -> bool:
    nodes = value if isinstance(value, list) else []
    return bool(nodes) and all(
        isinstance(node, dict) and _takes_optimizer(config, f"{key}.{index}", node)
        for index, node in enumerate(nodes)
    )


def _takes_optimizer(config: Tree, key: str, settings: Tree) -> bool:
    if "_target_" not in settings:
        return False
    target = _target(config, key, {"_target_": settings["_target_"]})
    built = target.partial.func  # type: ignore[attr-defined]
    is_torchs = isinstance(built, type) and issubclass(built, LRScheduler)
    return is_torchs or "optimizer" in target.parameters


def _target(config: Tree, key: str, settings: Tree) -> Target:
    """Return a scheduler's target, with plain values as arguments, since it saves them as state."""
    tree = {META: config.get(META, {})}
    assign(tree, key, {"_convert_": "all", **settings})
    return Target.of(tree, key)
