"""Builds a config's head, if it fits the device."""

import torch
from torch.optim import SGD, Adam, AdamW

from launcher.config.built_in import built_in_option
from launcher.config.tree import Tree
from launcher.errors import ConfigError
from launcher.job.memory import Rule, choose_rule, head_memory, in_units, remedies, workspace_for
from launcher.job.targets import Target
from launcher.runs.differences import global_batch
from launcher.runs.provenance import host_memory
from trainers.optim.optimizers import OptimizerFactory
from trainers.partial_fc.base import Head
from trainers.world import World


def build_head(
    config: Tree, world: World, optimizer: OptimizerFactory, num_classes: int, embedding_size: int
) -> Head:
    available, settings = _device_memory(config["trainer"], world.device), config["head"]
    rule, sizes = rule_of(optimizer), (num_classes, embedding_size, world.device.type)
    if built_in_option("head", settings) == "partial_fc" and settings["workspace_mb"] == "auto":
        size = workspace_for(config, rule, *sizes, available)
        # The run records one size, which must fit every rank's device.
        config = config | {"head": settings | {"workspace_mb": min(world.gather(size))}}
    needed = head_memory(config, rule, *sizes)
    if needed and needed > available:
        one_sample = config | {"trainer": config["trainer"] | {"batch_size": 1, "accumulate": 1}}
        least = head_memory(one_sample, rule, *sizes)
        if least and least < available:
            raise ConfigError(
                f"trainer.batch_size: with a global batch of {global_batch(config):,}, the head "
                f"needs {in_units(needed)} per device, and there are {in_units(available)}. "
                "Lower it."
            )
        raise ConfigError(
            f"head: {num_classes:,} classes of {embedding_size} dimensions need "
            f"{in_units(needed)} per device, and there are {in_units(available)}. "
            f"{remedies(config, rule)}"
        )
    head = Target.of(config, "head", skip=("lr_scale",)).build(
        num_classes=num_classes,
        embedding_size=embedding_size,
        margin=Target.of(config, "loss").build() if "loss" in config else None,
        seed=config["seed"],
        device=world.device,
        **rule,
    )
    head.lr_scale = config["head"].get("lr_scale", 1.0)
    return head


def rule_of(optimizer: OptimizerFactory) -> Rule:
    """Return the rule for the centers that is nearest to the run's optimizer."""
    classes = type(optimizer.rest.example).__mro__
    names = [each.__name__ for each in classes if each.__module__.startswith("torch.optim.")]
    rule = choose_rule(names, optimizer.rest.defaults)
    return rule | {"weight_decay": 0.0} if optimizer.skips_decay("head.centers") else rule


def rule_is_exact(optimizer: OptimizerFactory) -> bool:
    """Return whether Partial FC has this very optimizer's rule, and not just the nearest one."""
    is_torchs = type(optimizer.rest.example) in (SGD, Adam, AdamW)
    return is_torchs and not optimizer.rest.defaults.get("amsgrad")


def _device_memory(settings: Tree, device: torch.device) -> float:
    fraction = settings["memory_fraction"] or 1
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        return min(free, total * fraction)
    return host_memory() * fraction / settings["devices"]
