"""Builds a config's optimizers, and the schedule of their learning rates."""

import math
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from torch.optim import AdamW, Optimizer
from torch.optim.lr_scheduler import LRScheduler, OneCycleLR

from launcher.config.built_in import option_defaults
from launcher.config.schema.optimization import follows_scores
from launcher.config.tree import META, Tree, assign, map_text
from launcher.errors import ConfigError
from launcher.job.targets import Target
from trainers.duration import Duration, Timeline
from trainers.errors import InputError
from trainers.optim.factory import Group, OptimizerFactory
from trainers.optim.optimizers import Optimizers
from trainers.optim.rates import Rates, TorchRates
from trainers.progress import Objective

#: What schedulers call the run's length: those of torch, and of transformers.
_LENGTHS = ("total_steps", "T_max", "num_training_steps")


def build_optimizer(config: Tree) -> OptimizerFactory:
    settings = config["optimizer"]
    is_muon = settings["_target_"] == option_defaults("optimizer", "muon")["_target_"]
    build = Target.of(
        config, "optimizer", skip=("no_decay", "groups", *["adamw"] * is_muon)
    ).partial
    named = settings.get("groups") or {}
    groups = {str(name): _group(config, name) for name, group in named.items() if group}
    shared = {key: settings[key] for key in ("lr", "weight_decay") if key in settings}
    adamw = None
    if is_muon:
        own = {key: x for key, x in settings.get("adamw", {}).items() if x is not None}
        adamw = partial(AdamW, **(shared | own))
    return OptimizerFactory(build, settings.get("no_decay", []), groups, adamw)


def _group(config: Tree, name: str) -> Group:
    key, settings = f"optimizer.groups.{name}", dict(config["optimizer"]["groups"][name])
    params = settings.pop("params")
    if "_target_" not in settings:
        return Group(params, settings)
    target = Target.of(config, key, skip=("params",))
    inherits = "lr" in target.parameters and "lr" in config["optimizer"]
    lr = {"lr": config["optimizer"]["lr"]} if inherits else {}
    return Group(params, build=partial(target.partial, **lr))


def build_schedule(
    config: Tree, optimizers: Optimizers, timeline: Timeline, objective: Objective
) -> Rates:
    settings = dict(config["scheduler"])
    interval, monitor = settings.pop("interval", 1), settings.pop("monitor", None)
    if not _takes_optimizer(config, "scheduler", settings):
        schedule = Target.of(config, "scheduler").build(timeline=timeline)
        return Rates(optimizers, partial(schedule, lr=optimizers.lr))
    if "reference_batch" in settings:
        raise ConfigError(
            "scheduler._target_: the settings of one of our schedules are still there, and a "
            "torch scheduler takes none of them. Add scheduler=custom."
        )
    if follows_scores(config["scheduler"]):
        default = objective.name, objective.mode
        if not monitor and settings.get("mode", objective.mode) != objective.mode:
            raise ConfigError(
                f"scheduler.mode: it follows the objective, {objective.name}, of which the "
                f"{objective.mode} is best. Leave this out, or name a score in scheduler.monitor."
            )
        monitor = monitor or objective.name
        if "mode" in _target(config, "scheduler", settings).parameters:
            settings["mode"] = Objective.choose(monitor, None, default).mode
    steps = max(1, timeline.steps(interval))
    build = partial(_scheduler, config, "scheduler", settings, timeline, steps)
    return TorchRates(optimizers, build, steps, monitor)


def _scheduler(
    config: Tree, key: str, settings: Tree, timeline: Timeline, interval: int, optimizer: Optimizer
) -> Any:
    """A scheduler counts its own calls, so lengths are given to it in those."""

    def in_calls(text: str) -> str | int:
        with suppress(InputError):
            if not text.isdecimal() and not (length := Duration.parse(text)).is_time:
                return max(bool(length.amount), timeline.steps(text) // interval)
        return text

    settings, rates = map_text(settings, in_calls), [g["lr"] for g in optimizer.param_groups]
    offered: Tree = {"optimizer": optimizer, "max_lr": rates}
    for name, value in list(settings.items()):
        if _are_schedulers(config, f"{key}.{name}", value):  # as in SequentialLR
            offered[name] = [
                _scheduler(config, f"{key}.{name}.{index}", node, timeline, interval, optimizer)
                for index, node in enumerate(settings.pop(name))
            ]
    calls = max(1, math.ceil(timeline.total_steps / interval))
    offered |= {} if "epochs" in settings else dict.fromkeys(_LENGTHS, calls)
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
    """Its arguments are plain values, since a scheduler keeps them in its state."""
    tree = {META: config.get(META, {})}
    assign(tree, key, {"_convert_": "all", **settings})
    return Target.of(tree, key)
