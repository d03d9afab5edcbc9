"""From a checked config to a trainer that is ready to run."""

import os
from dataclasses import replace
from functools import partial
from pathlib import Path

from torch.utils.data import IterableDataset

from launcher.config.built_in import built_in_option
from launcher.config.tree import Tree
from launcher.errors import ConfigError
from launcher.job.devices import choose_memory_format, compile_model, loader_workers, set_up
from launcher.job.heads import build_head
from launcher.job.holdouts import history_for
from launcher.job.optimizers import build_optimizer, build_scheduler
from launcher.job.targets import Target
from launcher.job.tasks import build_task
from launcher.job.timeline import build_timeline
from launcher.runs.folder import RunFolder
from trainers.callbacks import EMA, Callback, CallbackRunner
from trainers.checkpoint.store import CheckpointStore, saved_steps
from trainers.data.loader import Loader
from trainers.data.protocols import damage_of
from trainers.data.splits import SplitDataset
from trainers.duration import Timeline
from trainers.lazy import initialize_lazy_modules
from trainers.loop import LoopSettings, Trainer
from trainers.monitor.recorder import Recorder
from trainers.optim.freezing import freeze
from trainers.optim.optimizers import OptimizerFactory, Optimizers
from trainers.optim.precision import Precision
from trainers.parallel import DDP, Parallel
from trainers.progress import Objective
from trainers.step import Stepper
from trainers.task import Task, enter_training_mode
from trainers.world import World


def build_trainer(
    config: Tree,
    world: World,
    directory: Path,
    timeline: Timeline | None = None,
    scratch: Path | None = None,
) -> Trainer:
    """`timeline` is that of the run being continued, whose schedule must not shift.

    With `scratch`, callbacks write there and not to the run's `directory`.
    """
    settings, seed = config["trainer"], config["seed"]
    optimizer = build_optimizer(config)
    trackers = {
        name: Target.of(config, f"tracker.{name}").build() for name in config.get("tracker", {})
    }
    precision = set_up(config, world.device)
    like = _kin(config, directory)
    history = history_for(config, directory, like)
    head = partial(build_head, config, world, optimizer)
    task = build_task(
        config, head, like=like, history=history, model_from=_stand_in_for_model(config, directory)
    )
    if isinstance(task.dataset, SplitDataset):
        world.on_main(task.dataset.check_unseen)
    task.max_eval_samples = config["eval"]["max_samples"]
    task.samples_per_batch = settings["batch_size"]
    initialize_lazy_modules(task, world, seed)

    loader = build_loader(config, world, task)
    timeline = build_timeline(config, task, loader, timeline)
    plan = LoopSettings(
        timeline=timeline,
        objective=_objective(config, task),
        log_every=config["log"]["every"],
        eval_every=config["eval"]["every"],
        checkpoint_every=config["checkpoint"]["every"],
        stop_after=settings["stop_after"],
        patience=settings["patience"],
        log_memory=config["log"]["memory"],
    )
    stepper = build_stepper(config, task, world, precision, optimizer, timeline, plan.objective)
    store = CheckpointStore(directory / "checkpoints", world, config["checkpoint"]["keep"])
    output_dir = scratch or directory
    callbacks = CallbackRunner(_callbacks(config), stepper, output_dir, timeline.total_steps)
    recorder = Recorder(trackers, config["log"]["images"])
    return Trainer(stepper, loader, plan, store, recorder, callbacks)


def build_stepper(
    config: Tree,
    task: Task,
    world: World,
    precision: Precision,
    optimizer: OptimizerFactory,
    timeline: Timeline,
    objective: Objective,
) -> Stepper:
    """Make a task ready to train. Each stage relies on those before it, so the order is fixed."""
    settings = config["trainer"]
    choose_memory_format(task.model, settings, world.device)
    enter_training_mode(task.to(world.device), task.model)
    precision.prepare(task.model)  # before freezing, so that the dtypes are as in `launcher eval`
    freeze(task, settings["freeze"])
    parallel = DDP(world) if world.size > 1 else Parallel(world)
    parallel.apply(task)
    if settings["compile"]:
        compile_model(task.model)
    optimizers = Optimizers(task, optimizer, precision.masters)
    scheduler = build_scheduler(config, optimizers, timeline, objective)
    seed, clip_norm = config["seed"], settings["clip_norm"]
    return Stepper(task, parallel, precision, optimizers, scheduler, seed, clip_norm)


def _callbacks(config: Tree) -> dict[str, Callback]:
    callbacks: dict[str, Callback] = {}
    nodes = config.get("callbacks") or {}
    for key in (f"callbacks.{name}" for name, node in nodes.items() if node):
        target = Target.of(config, key)
        if not isinstance(callback := target.build(), Callback):
            raise ConfigError(f"{key}._target_: {target.name} must subclass trainers.Callback.")
        callbacks[key] = callback
    decay = config["trainer"]["ema"]
    return callbacks | ({"trainer.ema": EMA(decay)} if decay else {})


def _stand_in_for_model(config: Tree, directory: Path) -> RunFolder | None:
    """Return the run itself, if it has a checkpoint and the folder of its model is gone."""
    paths = [x for x in config["model"].values() if isinstance(x, str) and os.path.isabs(x)]
    if not built_in_option("model", config["model"]) or all(map(os.path.exists, paths)):
        return None
    return RunFolder(directory) if saved_steps(directory / "checkpoints") else None


def _kin(config: Tree, directory: Path) -> RunFolder | None:
    """The run whose hold-out this one must share: itself, its source, or another of its sweep."""
    if (own := RunFolder(directory)).holds_run:
        return own
    if config["fork_from"] and (source := RunFolder.around(Path(config["fork_from"]))):
        return source
    in_sweep = (directory.parent / "sweep.json").is_file()
    other = next(directory.parent.glob("*/run.json"), None) if in_sweep else None
    return RunFolder(other.parent) if other else None


def build_loader(config: Tree, world: World, task: Task) -> Loader:
    settings = config["trainer"]
    sizes = settings["batch_size"], settings["accumulate"], loader_workers(settings, world.device)
    damage = damage_of(task.dataset)
    loader = Loader(
        world, task.collate, config["seed"], *sizes, damage, overfit=settings["overfit"]
    )
    if isinstance(task.dataset, IterableDataset):
        rebuild = partial(Target.of(config, "dataset").build, run_folder=None)
        return replace(loader, rebuild_stream=rebuild)
    return loader


def _objective(config: Tree, task: Task) -> Objective:
    unscored = config["eval"]["every"] is None and task.objective[0].startswith("val/")
    return Objective.choose(**config["objective"], default=(Task if unscored else task).objective)
