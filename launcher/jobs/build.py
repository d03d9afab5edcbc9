"""From a checked config to a trainer that is ready to run."""

import os
from functools import partial
from pathlib import Path
from typing import Any

import torch

from launcher.config.tree import Tree
from launcher.errors import ConfigError
from launcher.jobs.memory import head_memory, host_memory, in_units, remedies
from launcher.jobs.targets import Target
from launcher.runs.differences import global_batch
from launcher.runs.provenance import cores
from trainers.checkpoint.store import CheckpointStore
from trainers.data.loader import Loader
from trainers.duration import Timeline
from trainers.heads.base import Head
from trainers.loop import Plan, Trainer
from trainers.monitor.recorder import Recorder
from trainers.optim.factory import OptimizerFactory
from trainers.progress import Objective
from trainers.seeds import Stream, derive, seed_globals
from trainers.stepper import Stepper
from trainers.tasks.task import Task
from trainers.world import World

_MAX_AUTO_WORKERS = 8


def build_trainer(
    config: Tree, world: World, directory: Path, timeline: Timeline | None = None
) -> Trainer:
    """`timeline` is that of the run being continued, whose schedule must not shift."""
    settings, seed = config["trainer"], config["seed"]
    _set_up_torch(settings, world.device)
    optimizer = _optimizer(config["optimizer"])
    scheduler = Target.of("scheduler", config["scheduler"])
    trackers = [Target.of(f"tracker.{k}", v).build() for k, v in config.get("tracker", {}).items()]
    precision = Target.of("amp", config["amp"]).build(device=world.device)
    seed_globals(derive(Stream.WEIGHTS, seed)[0], world.device)
    task = _task(config, world, optimizer)
    if settings["channels_last"] and world.device.type == "cuda":
        _use_channels_last(task.model)
    stepper = Stepper(task, optimizer, precision, world, seed, settings["clip_norm"])
    if settings["compile"]:
        task.model.compile()

    own_timeline = Timeline.of(settings["duration"], len(task.train_data), global_batch(config))
    timeline = timeline or own_timeline
    plan = Plan(
        timeline=timeline,
        rate=partial(scheduler.build(timeline=timeline), lr=optimizer.lr),
        objective=_objective(config, task),
        log_every=config["log"]["every"],
        eval_every=config["eval"]["every"],
        checkpoint_every=config["checkpoint"]["every"],
        stop_after=settings["stop_after"],
        patience=settings["patience"],
        log_memory=config["log"]["memory"],
    )
    workers = _workers(settings, world.device)
    loader = Loader(
        world, task.collate, seed, settings["batch_size"], settings["accumulate"], workers
    )
    store = CheckpointStore(directory / "checkpoints", world, config["checkpoint"]["keep"])
    return Trainer(stepper, loader, plan, store, Recorder(trackers))


def _set_up_torch(settings: Tree, device: torch.device) -> None:
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, min(torch.get_num_threads(), cores() // settings["devices"])))
    torch.backends.cudnn.benchmark = not settings["deterministic"]
    if settings["deterministic"]:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    if settings["memory_fraction"] and device.type == "cuda":
        torch.cuda.set_per_process_memory_fraction(settings["memory_fraction"], device)


def _use_channels_last(model: torch.nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, torch.nn.Conv2d):
            module.to(memory_format=torch.channels_last)


def _workers(settings: Tree, device: torch.device) -> int:
    if settings["workers"] != "auto":
        return settings["workers"]
    spare_cores = cores() // settings["devices"] - 1 if device.type == "cuda" else 0
    return max(0, min(_MAX_AUTO_WORKERS, spare_cores))


def _objective(config: Tree, task: Task) -> Objective:
    unscored = config["eval"]["every"] is None and task.objective[0].startswith("val/")
    return Objective.choose(**config["objective"], default=(Task if unscored else task).objective)


def _optimizer(node: Tree) -> OptimizerFactory:
    target = Target.of("optimizer", node, skip=("no_decay",))
    try:
        return OptimizerFactory(target.partial, node.get("no_decay", []))
    except (ValueError, TypeError) as error:
        raise ConfigError(f"optimizer: {target.name} refused its settings: {error}") from error


def _task(config: Tree, world: World, optimizer: OptimizerFactory) -> Task:
    task_target, model_target = (Target.of(part, config[part]) for part in ("task", "model"))
    offered = {key: value for key, value in config["eval"].items() if key != "every"}
    if "head" in config:
        offered["head"] = partial(_head, config, world, optimizer)
    for name in offered.keys() - task_target.parameters.keys():
        if offered[name]:
            key = name if name == "head" else f"eval.{name}"
            raise ConfigError(f"{key}: {task_target.name} has no use for this. Leave it out.")

    dataset = Target.of("dataset", config["dataset"]).build()
    model = model_target.build(**_facts(dataset, model_target))
    task = task_target.build(model=model, dataset=dataset, **offered)
    if not isinstance(task, Task):
        raise ConfigError(f"task._target_: {task_target.name} must subclass trainers.Task.")
    return task


def _facts(dataset: Any, model: Target) -> dict[str, Any]:
    """What a model's constructor may learn from the data."""
    facts = {n: getattr(dataset, n) for n in ("input_shape", "num_classes") if hasattr(dataset, n)}
    if "input_shape" in model.parameters and "input_shape" not in facts:
        facts["input_shape"] = tuple(dataset[0][0].shape)
    return facts


def _head(
    config: Tree, world: World, optimizer: OptimizerFactory, num_classes: int, embedding_size: int
) -> Head:
    needed = head_memory(config, num_classes, embedding_size, world.device.type)
    if needed and needed > (available := _device_memory(config["trainer"], world.device)):
        raise ConfigError(
            f"head: {num_classes:,} classes of {embedding_size} dimensions need "
            f"{in_units(needed)} per device, and there are {in_units(available)}. "
            f"{remedies(config)}"
        )
    head = Target.of("head", config["head"], skip=("lr_scale",)).build(
        num_classes=num_classes,
        embedding_size=embedding_size,
        margin=Target.of("loss", config["loss"]).build() if "loss" in config else None,
        seed=config["seed"],
        device=world.device,
        **optimizer.row_rule(),
    )
    head.lr_scale = config["head"].get("lr_scale", 1.0)
    return head


def _device_memory(settings: Tree, device: torch.device) -> float:
    fraction = settings["memory_fraction"] or 1
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        return min(free, total * fraction)
    return host_memory() * fraction / settings["devices"]
