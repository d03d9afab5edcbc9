"""Builds a trainer from a checked config, on the job's device."""

import logging
import os
import shutil
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch.utils.data import IterableDataset

from launcher.config.built_in import built_in_option, schema_of
from launcher.config.tree import Tree, leaves
from launcher.errors import ConfigError
from launcher.job.job import JOBS_AT_ONCE
from launcher.job.optimizers import build_optimizer, build_scheduler
from launcher.job.targets import Target
from launcher.job.tasks import (
    build_dataset,
    build_head,
    build_task,
    check_fold_is_held_out,
    history_for,
)
from launcher.runs.folder import RunFolder
from launcher.runs.provenance import cores, spare_memory
from trainers.activation_checkpointing import checkpoint_activations, compile_checkpointed_blocks
from trainers.blocks import named_blocks, repeated_blocks
from trainers.callbacks import EMA, Callback, CallbackRunner
from trainers.checkpoint.store import CheckpointStore, saved_steps
from trainers.data.loader import Loader
from trainers.data.migrations import SplitHistory
from trainers.data.protocols import check_data_set, damage_of, length_of
from trainers.data.splits import SplitDataset
from trainers.data.streams import StreamState
from trainers.dtensors import is_dtensor
from trainers.duration import Duration, Timeline, check_batch
from trainers.errors import InputError, nearest
from trainers.lazy import initialize_lazy_modules
from trainers.loop import LoopSettings, Trainer
from trainers.monitor.recorder import Recorder
from trainers.optim.freezing import freeze
from trainers.optim.optimizers import OptimizerFactory, Optimizers
from trainers.optim.precision import Precision
from trainers.optim.schedules import Scheduler
from trainers.parallel import DDP, Parallel
from trainers.progress import Objective
from trainers.schema import components
from trainers.seeds import Purpose, derive, seed_globals
from trainers.step import Stepper
from trainers.system.allocator import return_freed_tensors
from trainers.task import Task, enter_training_mode, score_mode
from trainers.world import World

log = logging.getLogger(__name__)

_MAX_AUTO_WORKERS = 16
#: Workers pass their batches through shared memory, and each may have three batches there.
_SHARED_MEMORY, _SHARED_BYTES_PER_WORKER = "/dev/shm", 2**27
#: The tokens of a step are counted as a mean over this many steps.
_COUNTED_STEPS = 32


def build_trainer(
    config: Tree,
    world: World,
    directory: Path,
    timeline: Timeline | None = None,
    scratch: Path | None = None,
) -> Trainer:
    """Build all of a job's objects.

    Args:
        config: The resolved config.
        world: The job's ranks.
        directory: The run's folder.
        timeline: The timeline of the run that the job continues, so that its schedule is kept.
        scratch: A folder for callbacks to write to, in place of the run's.
    """
    settings, seed = config["trainer"], config["seed"]
    optimizer = build_optimizer(config)
    trackers = {
        name: Target.of(config, f"tracker.{name}").build() for name in config.get("tracker", {})
    }
    if settings["strategy"] == "fsdp" and world.size > 1 and world.device.type == "cpu":
        return_freed_tensors()
    precision = set_up(config, world.device)
    related = _related_run(config, directory)
    history = history_for(config, directory, related)
    head = partial(build_head, config, world, optimizer)
    model_from = _run_with_model_files(config, directory)
    task = _unsharded(
        partial(build_task, config, head, related=related, history=history, model_from=model_from)
    )
    check_fold_is_held_out(config, task)
    if isinstance(task.dataset, SplitDataset):
        world.on_main(task.dataset.check_unseen)
    task.max_eval_samples = config["eval"]["max_samples"]
    task.samples_per_batch = settings["batch_size"]
    initialize_lazy_modules(task, world, seed)

    loader = build_loader(config, world, task)
    timeline = build_timeline(config, task, loader, timeline)
    loop = LoopSettings(
        timeline=timeline,
        objective=_objective(config, task, directory, related),
        log_every=config["log"]["every"],
        eval_every=config["eval"]["every"],
        checkpoint_every=config["checkpoint"]["every"],
        stop_after=settings["stop_after"],
        patience=settings["patience"],
        log_memory=config["log"]["memory"],
    )
    resumes = bool(saved_steps(directory / "checkpoints"))
    scheduler = partial(build_scheduler, config, task, timeline, loop.objective, resumes=resumes)
    stepper = build_stepper(config, task, world, precision, optimizer, scheduler)
    store = build_store(config, world, directory)
    output_dir = scratch or directory
    callbacks = CallbackRunner(_callbacks(config), stepper, output_dir, timeline.total_steps)
    recorder = Recorder(trackers, config["log"]["images"])
    return Trainer(stepper, loader, loop, store, recorder, callbacks)


def build_store(config: Tree, world: World, directory: Path) -> CheckpointStore:
    """Return the store of checkpoints, which knows how many ranks share this machine's memory."""
    settings = config["trainer"]
    jobs = int(os.environ.get(JOBS_AT_ONCE, 1))
    fraction = settings["memory_fraction"] if world.device.type == "cpu" else None
    spare = partial(spare_memory, jobs * settings["devices"], fraction or 1)
    return CheckpointStore(directory / "checkpoints", world, config["checkpoint"]["keep"], spare)


def build_stepper(
    config: Tree,
    task: Task,
    world: World,
    precision: Precision,
    optimizer: OptimizerFactory,
    make_scheduler: Callable[[Optimizers], Scheduler],
) -> Stepper:
    """Make a task ready to train. Each stage relies on those before it, so the order is fixed."""
    settings = config["trainer"]
    choose_memory_format(task.model, settings, world.device)
    enter_training_mode(task, task.model)
    recomputed = settings["activation_checkpointing"]
    checkpoint_activations(named_blocks(task, "trainer.activation_checkpointing", recomputed))
    precision.prepare(task.model)  # before freezing, so that the dtypes are as in `launcher eval`
    freeze(task, settings["freeze"])
    parallel = _build_parallel(settings, task, world, optimizer)
    parallel.apply(task)
    precision.masters.follow_model()
    if settings["compile"]:
        compile_model(task.model)
    optimizers = Optimizers(task, optimizer, precision.masters)
    scheduler = make_scheduler(optimizers)
    seed, clip_norm = config["seed"], settings["clip_norm"]
    return Stepper(task, parallel, precision, optimizers, scheduler, seed, clip_norm)


def _unsharded(build: Callable[[], Task]) -> Task:
    """Build the task, and refuse it if its own code shards it."""
    refusal = ConfigError(
        "model: its code shards it, which the trainer must do. Leave out fully_shard, set "
        "trainer.strategy=fsdp, and name the modules that you gave it in trainer.shard."
    )
    try:
        task = build()
    except ValueError as error:  # a single rank has no process group to shard over
        frames = traceback.walk_tb(error.__traceback__)
        if any(frame.f_code.co_name == "fully_shard" for frame, _ in frames):
            raise refusal from error
        raise
    if any(map(is_dtensor, task.parameters())):
        raise refusal
    return task


def _build_parallel(
    settings: Tree, task: Task, world: World, optimizer: OptimizerFactory
) -> Parallel:
    if settings["strategy"] == "ddp":
        return DDP(world) if world.size > 1 else Parallel(world)
    globs = settings["shard"]
    blocks = repeated_blocks(task) if globs is None else named_blocks(task, "trainer.shard", globs)
    if world.size == 1:
        return Parallel(world)
    # These are slow to import.
    from trainers.fsdp import FSDP
    from trainers.optim.sharding_trial import check_optimizers_shard

    parallel = FSDP(world, blocks)
    check_optimizers_shard(optimizer, parallel.mesh)
    return parallel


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


def _run_with_model_files(config: Tree, directory: Path) -> RunFolder | None:
    """Return the run itself, if it has a checkpoint and the folder of its model is gone."""
    paths = [x for x in config["model"].values() if isinstance(x, str) and os.path.isabs(x)]
    if not built_in_option("model", config["model"]) or all(map(os.path.exists, paths)):
        return None
    return RunFolder(directory) if saved_steps(directory / "checkpoints") else None


def _related_run(config: Tree, directory: Path) -> RunFolder | None:
    """Return the run whose hold-out this job shares: its own, its source, or one of its sweep."""
    own = RunFolder(directory)
    if own.holds_run:
        return own
    if config["fork_from"] and (source := RunFolder.around(Path(config["fork_from"]))):
        return source
    in_sweep = (directory.parent / "sweep.json").is_file()
    other = next(directory.parent.glob("*/run.json"), None) if in_sweep else None
    return RunFolder(other.parent) if other else None


def build_loader(config: Tree, world: World, task: Task) -> Loader:
    settings = config["trainer"]
    loader = Loader(
        world,
        task.collate,
        config["seed"],
        settings["batch_size"],
        settings["accumulate"],
        loader_workers(settings, world.device),
        damage_of(task.dataset),
        overfit=settings["overfit"],
        balance=task.dataset.balance if isinstance(task.dataset, SplitDataset) else 0,
        uses_weights=not SplitHistory.of(task.data_metadata).legacy_reader,
    )
    if isinstance(task.dataset, IterableDataset):
        rebuild = partial(build_dataset, config)
        return replace(loader, rebuild_stream=rebuild)
    return loader


def _objective(config: Tree, task: Task, directory: Path, related: RunFolder | None) -> Objective:
    """Return the run's objective. Refuse one that is not known to be maximized or minimized."""
    default = task.objective
    if config["eval"]["every"] is None and default[0].startswith("val/"):
        default = Task.objective
    name = config["objective"]["name"] or default[0]
    mode = (
        config["objective"]["mode"]
        or _recorded_mode(RunFolder(directory), name)
        or score_mode(task, name)
        or _recorded_mode(related, name)
    )
    if mode is None:
        known = [default[0], *(f"val/{score}" for score in task.score_modes)]
        close = nearest(name, known, cutoff=0.85)
        raise ConfigError(
            f"objective.mode: the task doesn't say whether a high or a low {name} is better. "
            "Add objective.mode=max or objective.mode=min."
            + (f" Did you mean {close}?" if close else "")
        )
    return Objective(name, mode)


def _recorded_mode(run: RunFolder | None, name: str) -> str | None:
    """Return the mode of a run's objective, if that has this name."""
    objective = run.read_record().get("objective") if run and run.holds_run else None
    return objective["mode"] if objective and objective["name"] == name else None


def set_up(config: Tree, device: torch.device) -> Precision:
    """Apply torch's global settings, and seed the initial weights. Build the task right after."""
    _set_up_torch(config["trainer"], device)
    precision = Target.of(config, "amp").build(device=device)
    seed_globals(derive(Purpose.WEIGHTS, config["seed"])[0], device)
    return precision


def _set_up_torch(settings: Tree, device: torch.device) -> None:
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, min(torch.get_num_threads(), cores() // settings["devices"])))
    torch.backends.cudnn.benchmark = not settings["deterministic"]
    torch.autograd.set_detect_anomaly(settings["detect_anomaly"])
    if settings["tf32"] is not None:
        # After torch's newer fp32_precision is set, any library that reads these flags raises.
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = settings["tf32"]
    if settings["deterministic"]:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    if settings["memory_fraction"] and device.type == "cuda":
        torch.cuda.set_per_process_memory_fraction(settings["memory_fraction"], device)


def choose_memory_format(model: torch.nn.Module, settings: Tree, device: torch.device) -> None:
    if not settings["channels_last"] or device.type != "cuda":
        return
    for module in model.modules():
        if isinstance(module, torch.nn.Conv2d):
            module.to(memory_format=torch.channels_last)


def compile_model(model: torch.nn.Module) -> None:
    compile_checkpointed_blocks(model)
    # Under torch 2.11, model.compile() skips a forward that is torch's own, as a Sequential's is.
    model.forward = torch.compile(model.forward)


def loader_workers(settings: Tree, device: torch.device) -> int:
    """Return the number of workers for each rank. `auto` takes the cores that ranks leave free."""
    if settings["workers"] != "auto":
        return settings["workers"]
    if device.type != "cuda":
        return 0
    # One worker pays even without a core of its own, since a rank mostly waits for its GPU.
    wanted = max(1, min(_MAX_AUTO_WORKERS, cores() // settings["devices"] - 1))
    if not os.path.isdir(_SHARED_MEMORY):
        return wanted
    shared = shutil.disk_usage(_SHARED_MEMORY).total
    room = max(1, shared // settings["devices"] // _SHARED_BYTES_PER_WORKER)
    if room < wanted:
        log.warning(
            "%s has only %d MiB, so trainer.workers=auto is %d instead of %d. "
            "In Docker, enlarge it with --shm-size or --ipc=host.",
            _SHARED_MEMORY,
            shared // 2**20,
            room,
            wanted,
        )
    return min(wanted, room)


def build_timeline(config: Tree, task: Task, loader: Loader, earlier: Timeline | None) -> Timeline:
    """Return the run's length in steps. A run that continues keeps its `earlier` one."""
    check_data_set(task.train_data)
    step_tokens = earlier.step_tokens if earlier else 0
    if not step_tokens and (key := _key_in_tokens(config)):
        step_tokens = _count_tokens(key, task, loader)
    duration, samples = config["trainer"]["duration"], length_of(task.train_data)
    if duration == "auto":
        duration = _auto_duration(config, samples, loader.global_batch)
    own = Timeline.of(duration, samples, loader.global_batch, step_tokens)
    return replace(earlier, step_tokens=step_tokens) if earlier else own


def _auto_duration(config: Tree, samples: int | None, global_batch: int) -> str:
    """Return what `trainer.duration=auto` stands for."""
    dataset = schema_of(config, "dataset", components.Dataset)
    if issubclass(dataset, components.Files):
        return dataset.auto_duration
    if built_in_option("dataset", config["dataset"]):
        task = schema_of(config, "task", components.Task)
        return task.generated_duration or dataset.auto_duration
    if samples is None:
        raise ConfigError(
            "trainer.duration: the stream has no __len__, so give the run's length, as in "
            "trainer.duration=10000steps, 1e6samples or 2e9tokens."
        )
    covers_data = Duration.parse(dataset.auto_duration).amount >= samples // global_batch
    return dataset.auto_duration if covers_data else "1epochs"


def _key_in_tokens(config: Tree) -> str | None:
    """Return a key whose value is a number of tokens, if there is one."""
    timed = {name: config[name] for name in ("trainer", "eval", "log", "checkpoint", "scheduler")}
    for key, value in leaves(timed):
        for each in value if isinstance(value, list) else [value]:
            with suppress(InputError):
                if Duration.parse(each).unit == "tokens":
                    return key
    return None


def _count_tokens(key: str, task: Task, loader: Loader) -> int:
    """Return how many tokens the task counts in a step, as a mean over the first ones."""
    check_batch(length_of(task.train_data), loader.global_batch)
    # This reads in a worker, since reading may change a data set, and a resume doesn't count again.
    counting_loader = replace(
        loader, workers=max(1, loader.workers), stream=StreamState(), unread={}
    )
    steps = counting_loader.steps(task.train_data, 0, _COUNTED_STEPS)
    (total,) = loader.world.sum([sum(task.count(batch) for step in steps for batch in step)])
    if total in (0, _COUNTED_STEPS * loader.global_batch):
        raise ConfigError(
            f"{key}: {type(task).__name__} counts samples, not tokens. Give this in samples, or "
            "let the task's count method return the number of tokens in a batch."
        )
    return max(1, round(total / _COUNTED_STEPS))
