"""What a job does for its head: fit it to the optimizer and the device, and describe it.

A job without a head never imports this module.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import SGD, Adam, AdamW

from trainers.errors import InputError, in_units
from trainers.optim.optimizers import OptimizerFactory
from trainers.partial_fc.backends import check_backend, triton_verdict
from trainers.partial_fc.base import Head
from trainers.partial_fc.head import PartialFC
from trainers.partial_fc.planning import HeadPlan, RuleSettings, choose_rule
from trainers.world import World


def try_kernels(settings: Mapping[str, Any], local_rank: int) -> None:
    """Make the trial that `head.backend=auto` will ask for, before this process takes its GPU."""
    has_gpu = torch.cuda.is_available() and local_rank < torch.cuda.device_count()
    if settings.get("backend") == "auto" and has_gpu:
        triton_verdict(torch.device("cuda", local_rank))


def rule_of(optimizer: OptimizerFactory) -> RuleSettings:
    """Return the rule for the centers that is nearest to the run's optimizer."""
    classes = type(optimizer.rest.example).__mro__
    names = [each.__name__ for each in classes if each.__module__.startswith("torch.optim.")]
    rule = choose_rule(names, optimizer.rest.defaults)
    return rule | {"weight_decay": 0.0} if optimizer.skips_decay("head.centers") else rule


def fit_to_devices(plan: HeadPlan, available: float, world: World) -> dict[str, Any]:
    """Return the head's settings with its workspace chosen, or refuse a head that doesn't fit.

    All ranks must call this, each with the bytes that are `available` on its device.
    """
    if plan.option == "partial_fc" and plan.settings["workspace_mb"] == "auto":
        # The run records one size, which must fit every rank's device.
        plan = plan.with_settings(workspace_mb=min(world.gather(plan.workspace_mb(available))))
    plan.check_fits(available)
    return dict(plan.settings)


def with_earlier_choices(
    settings: Mapping[str, Any], earlier: Mapping[str, Any], world: World
) -> dict[str, Any]:
    """Return the head's settings, with each `auto` as an earlier launch chose it.

    `earlier` is that launch's `resolved_autos`. A choice is kept only if it works on all ranks,
    and all of them must call this.
    """
    kept = {
        name: earlier[f"head.{name}"]
        for name, value in settings.items()
        if value == "auto" and f"head.{name}" in earlier
    }
    if "backend" in kept:
        try:
            check_backend(str(kept["backend"]), world.device)
        except InputError:  # such as without its compiler
            del kept["backend"]
    by_rank = world.gather(kept)
    shared = {name: x for name, x in kept.items() if all(name in other for other in by_rank)}
    return {**settings, **shared}


def heads_in(task: nn.Module) -> dict[str, Head]:
    return {name: part for name, part in task.named_modules() if isinstance(part, Head)}


def resolved_autos(task: nn.Module) -> dict[str, str | float]:
    """Return the values that the task's heads have chosen for `auto`, by key."""
    autos: dict[str, str | float] = {}
    for name, head in heads_in(task).items():
        autos[f"{name}.backend"] = head.backend
        if head.workspace_mb is not None:
            autos[f"{name}.workspace_mb"] = head.workspace_mb
    return autos


def describe_heads(
    task: nn.Module, config: Mapping[str, Any], option: str | None, optimizer: OptimizerFactory
) -> dict[str, str]:
    """Return a line for each of the task's heads. The line of a shipped head adds its memory."""
    heads = heads_in(task)
    lines = {name: head.describe() for name, head in heads.items()}
    if option and "head" in heads:
        head = heads["head"]
        sizes = head.num_classes, head.embedding_size, head.centers.device.type
        plan = HeadPlan(option, config["head"], config["trainer"], rule_of(optimizer), *sizes)
        size = plan.with_settings(backend=head.backend, workspace_mb=head.workspace_mb).peak_bytes()
        if size:
            lines["head"] += f"; {in_units(size)} per device"
    return lines


def describe_rule(task: nn.Module, optimizer: OptimizerFactory) -> str:
    """Return a note for the optimizer's line if the centers don't follow its own rule."""
    is_torchs = type(optimizer.rest.example) in (SGD, Adam, AdamW)
    is_exact = is_torchs and not optimizer.rest.defaults.get("amsgrad")
    heads = [head for head in heads_in(task).values() if isinstance(head, PartialFC)]
    if not heads or (is_exact and heads[0].rule == rule_of(optimizer)["rule"]):
        return ""
    name = "SGD" if heads[0].rule == "sgd" else "Adam"
    return f"; the centers use the {name} rule"
