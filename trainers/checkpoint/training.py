"""What a checkpoint holds, and how it gets into and out of the live objects."""

import logging
from collections.abc import Mapping
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import torch

from trainers.callbacks import CallbackRunner
from trainers.checkpoint.dtensors import gather_on_main, put_rows_back, read_own_state, take_rows
from trainers.checkpoint.frozen import FROZEN, FrozenWeights
from trainers.checkpoint.objects import StatefulObjects, stateful_below, stateful_in
from trainers.checkpoint.result import (
    as_file_state,
    as_task_state,
    collect_result,
    tensors_of,
    weights_key,
    weights_shape,
    write_result,
)
from trainers.checkpoint.state_file import DamagedCheckpoint, Packer
from trainers.checkpoint.store import Checkpoint, CheckpointStore, CheckpointWriter
from trainers.data.loader import Loader
from trainers.data.protocols import Stateful
from trainers.dtensors import is_dtensor
from trainers.errors import InputError
from trainers.globs import parameters_by_name
from trainers.module_state import State, is_dense, load_own_state, state_of
from trainers.parallel import state_of_rank
from trainers.progress import Progress
from trainers.protocols import HasShardedState, offers, self_updating_modules, sharded_modules
from trainers.rows import without_scales
from trainers.step import Stepper
from trainers.task import Task, names_in_eval_mode, set_modes

log = logging.getLogger(__name__)

# If a smaller share of the weights is frozen, it is better that a checkpoint stands on its own.
_MIN_FROZEN_SHARE = 0.01


class _HasSeed(Protocol):
    """A module with sharded state that saves its seed. A fork keeps the seed that it was given."""

    seed: int


class TrainingState:
    """All that a run needs to go on from a step. All ranks call each method together.

    Attributes:
        progress: Where the run stands. Loading a checkpoint replaces this object.
    """

    def __init__(self, stepper: Stepper, callbacks: CallbackRunner, loader: Loader) -> None:
        self.stepper, self.progress = stepper, Progress()
        self._callbacks, self._loader, self._stream = callbacks, loader, loader.stream
        self._task, self._world = stepper.task, stepper.world
        self._heads = sharded_modules(self._task)
        self._shared, self._per_rank = self._find_shared_objects(), self._find_per_rank_objects()
        self._known_optimizers = dict(stepper.optimizers.by_name)

    @cached_property
    def fingerprint(self) -> dict[str, str]:
        """The task's fingerprint of its data, as rank 0 computes it."""
        return self._world.on_main(self._task.fingerprint)

    def check(self) -> None:
        """Refuse state that a checkpoint would lose."""

        def check_own() -> None:
            shared = self._shared_objects()
            _refuse_hidden_heads(self._task)
            for name in [*self._find_shared_objects().objects, *stateful_in(self._task)]:
                if name not in shared.objects and name not in self._per_rank.objects:
                    raise InputError(
                        f"{name} has state, but appears only after training has begun, so a resume "
                        "could not restore it. Create it in its owner's constructor."
                    )
            state = {f"task.{name}": value for name, value in self._task_state().items()}
            entries = shared.state_dict() | self._per_rank.state_dict()
            state |= {name: entry["state_dict"] for name, entry in entries.items()}
            state["scheduler"] = self.stepper.scheduler.state_dict()
            state["dataset"] = [*map(vars, self._stream.positions.values())]
            for name, value in state.items():
                Packer().pack(value, name)

        self._world.together(check_own)

    def save(self, store: CheckpointStore, background: bool = False) -> None:
        """Write a checkpoint of the present step. See `CheckpointStore.save` for `background`."""
        about: dict[str, Any] = {"fingerprint": self.fingerprint}
        if self._stream.groups:
            about["stream"] = self._stream.merged(self._world.gather(self._stream.positions))

        # What may differ between ranks, since each sees other samples.
        own = {
            "objects": self._per_rank.state_dict(),
            "task": state_of_rank(self._task, self._world),
        }
        has_own = any(self._world.gather(any(own.values())))
        about["ranks"] = self._world.size if has_own else 0

        # The model's file holds the weights that are scored, such as their moving average.
        # The trained values of those go into the shared state.
        state, scored = self._task_state(), self._callbacks.scored_state()
        model, replaced = (as_file_state(self._task, x) for x in (state, scored))
        in_model_file = as_task_state(self._task, model).keys() - scored.keys()
        others = {name: x for name, x in state.items() if name not in in_model_file}
        shared = self._shared_tree() | {"task": others}
        (shared, own), rows = take_rows((shared, own), self._world)
        model |= replaced
        sharded = [name for name, value in model.items() if is_dtensor(value)]
        store.wait()  # the last checkpoint may still hold its gathered weights
        model = gather_on_main(model, self._world)

        def write(writer: CheckpointWriter) -> None:
            if has_own:
                writer.write_tree(f"rank-{self._world.rank}", own)
            if self._world.is_main:
                writer.adopt(model[name] for name in sharded)
                writer.write_model(model, store.frozen.store(model, _frozen_names(self._task)))
                writer.write_tree("state", shared | about)
            if rows and self._world.is_main and self._world.device.type == "cpu":
                # The gathered weights already lie in the memory that this rank trains in.
                writer.write_uncopied("shard-0", rows)
            elif rows:
                writer.write_tensors(f"shard-{self._world.rank}", rows)
            for name, head in self._heads.items():
                if head.sharded or self._world.is_main:
                    writer.write_rows(name, head)

        store.save(self.progress.step, write, self.progress.best_step, background)

    def resume(self, checkpoint: Checkpoint) -> None:
        """Restore all state, to continue the run that wrote the checkpoint."""
        self.progress = Progress(**self._restore(checkpoint, forking=False)["progress"])

    def fork(self, checkpoint: Checkpoint) -> None:
        """Restore another run's state, but keep this run's settings, log and best score."""
        seeds = [(head, head.seed) for head in self._heads.values() if offers(head, _HasSeed)]
        saved = self._restore(checkpoint, forking=True)["progress"]
        for head, seed in seeds:
            head.seed = seed
        self.progress = Progress(**{key: saved[key] for key in ("step", "samples", "tokens")})

    def export_model(self, path: Path) -> None:
        """Write the task's state as the run's result."""
        with self.stepper.precision.masters.in_model():
            state = gather_on_main(collect_result(self._task, self._world), self._world)

        def write() -> None:
            write_result(self._task, state, path, about={})
            FrozenWeights(path.parent / FROZEN).refer_to_result(state)

        self._world.on_main(write)

    def return_to(self, folder: Path) -> bool:
        """Go back to a checkpoint's weights and scores, and return whether it was whole.

        If it is damaged, nothing changes.
        """

        def verify() -> None:
            checkpoint = Checkpoint(folder)
            self._read(checkpoint)
            if heads and self._world.is_main:
                checkpoint.verify()

        heads = self._heads if self._task.keeps_heads else {}
        try:
            self._world.together(verify)
        except DamagedCheckpoint as error:
            log.warning("%s Keeping the last weights instead of the best.", error)
            return False
        # An optimizer or a callback may hold the scored weights, so those go back too.
        checkpoint = Checkpoint(folder)
        tree = self._restore_without_rows(checkpoint, forking=False)
        for name, head in heads.items():
            checkpoint.load_rows(name, head, [weights_key(head)])
        # The best step may have come before the first log line.
        logged = {k: x for k, x in self.progress.metrics.items() if not k.startswith("val/")}
        self.progress.metrics = logged | tree["progress"]["metrics"]
        return True

    def _find_shared_objects(self) -> StatefulObjects:
        """Return the objects that are the same on all ranks, such as the optimizers."""
        objects: dict[str, Stateful] = {}
        for name, optimizer in self.stepper.optimizers.by_name.items():
            objects[name] = optimizer
            objects |= stateful_below(name, optimizer, skipped=self._task.modules())
        objects |= {name: x for name, x in self._callbacks.named.items() if x.replicated}
        return StatefulObjects(objects, self._parameter_names(), scheduled=True)

    def _find_per_rank_objects(self) -> StatefulObjects:
        """Return the objects that may differ between the ranks, such as the task's metrics."""
        objects = stateful_in(self._task)
        objects |= {name: x for name, x in self._callbacks.named.items() if not x.replicated}
        return StatefulObjects(objects, self._parameter_names(), scheduled=False)

    def _shared_objects(self) -> StatefulObjects:
        """Return the shared objects as they are now. Unfreezing parameters adds optimizers."""
        optimizers = self.stepper.optimizers.by_name
        if self._known_optimizers != optimizers:
            earlier, self._shared = self._shared, self._find_shared_objects()
            self._shared.take_over(earlier)
            self._known_optimizers = dict(optimizers)
        return self._shared

    def _parameter_names(self) -> Mapping[torch.Tensor, str]:
        """Return the name of each parameter, and of each fp32 copy that is trained in its place."""
        named = [*self._task.named_parameters(), *self.stepper.optimizers.parameters.items()]
        return {parameter: name for name, parameter in named}

    def _task_state(self) -> State:
        """Return the task's state at full precision, without the heads' tables."""
        with self.stepper.precision.masters.in_model():
            return state_of(self._task)

    def _shared_tree(self) -> dict[str, Any]:
        scale = self.stepper.precision.loss_scale
        return {
            "progress": asdict(self.progress),
            "loss_scale": scale.state_dict() if scale else None,
            "heads": {name: _layout(head) for name, head in self._heads.items()},
            "in_eval_mode": names_in_eval_mode(self._task),
            "optimizers": self._shared_objects().state_dict(),
            "scheduler": self.stepper.scheduler.state_dict(),
            "trainable": self.stepper.optimizers.state_dict(),
        }

    def _read(self, checkpoint: Checkpoint) -> tuple[dict[str, Any], dict[str, Any], State]:
        """Return the shared state, this rank's own state, and the state in the model's file."""
        tree = read_own_state(checkpoint, parameters_by_name(self._task))
        own: dict[str, Any] = {"objects": {}, "task": {}}
        if tree["ranks"]:
            own = checkpoint.read_rank_state(self._world.rank % tree["ranks"])
        tree, own = put_rows_back((tree, own), checkpoint, self.stepper.parallel.mesh)
        return tree, own, as_task_state(self._task, checkpoint.read_model())

    def _restore(self, checkpoint: Checkpoint, forking: bool) -> dict[str, Any]:
        """Load everything but the progress, and return the checkpoint's shared state."""
        self._callbacks.start()  # first, or it would undo what is loaded
        tree = self._restore_without_rows(checkpoint, forking)
        for name, head in self._heads.items():
            self._load_head(checkpoint, name, head, tree)
        scale = self.stepper.precision.loss_scale
        if scale and tree["loss_scale"]:
            scale.load_state_dict(tree["loss_scale"])
        if "stream" in tree:
            self._stream.load(tree["stream"])
            self._loader.prepare(self._task.train_data)
        return tree

    def _restore_without_rows(self, checkpoint: Checkpoint, forking: bool) -> dict[str, Any]:
        """Load the task, the scheduler and all stateful objects, and return the shared state."""
        tree, own, model = self._read(checkpoint)
        # A task or a callback may have changed modes. A fork has those of its own settings.
        if not forking and tree["in_eval_mode"] is not None:
            set_modes(self._task, tree["in_eval_mode"])
        self._load_task(model | tree["task"] | own["task"], checkpoint.directory)
        self.stepper.optimizers.load_state_dict(tree["trainable"])
        # Before the optimizers, since a scheduler that is built sets their rates.
        if forking:
            self.stepper.scheduler.fork(tree["scheduler"])
        else:
            self.stepper.scheduler.load_state_dict(tree["scheduler"])
        self._shared_objects().load_state_dict(tree["optimizers"], forking)
        self._per_rank.load_state_dict(own["objects"], forking)
        return tree

    def _load_task(self, saved: dict[str, Any], source: Path) -> None:
        # A fork may change the loss, and with it the statistics that a head keeps.
        optional = [f"{name}." for name in self._heads]
        with self.stepper.precision.masters.in_model():
            fit = load_own_state(self._task, saved, optional)
        if fit.problem:
            raise InputError(
                f"{source} is of another model, since {fit.problem}. "
                "Use weights= to load the parts that fit."
            )

    def _load_head(
        self, checkpoint: Checkpoint, name: str, head: HasShardedState, tree: dict[str, Any]
    ) -> None:
        own, saved = _layout(head), tree["heads"].get(name, {"shape": None})
        if own["shape"] != saved["shape"]:
            raise InputError(
                f"{checkpoint.directory} has a {name} whose {weights_key(head)} have shape "
                f"{saved['shape']}, but this run needs {own['shape']}. Use weights= to load the "
                "model alone."
            )
        if own["tables"] == saved["tables"]:
            checkpoint.load_rows(name, head, own["tables"])
        else:
            log.warning("The %s has another update rule now, so its state starts anew.", name)
            checkpoint.load_rows(name, head, [weights_key(head)])


def _refuse_hidden_heads(task: Task) -> None:
    """Refuse a module that updates itself, but that the task holds outside its submodules."""
    stepped = set(map(id, self_updating_modules(task).values()))
    for path, holder in stateful_in(task).items():
        found = self_updating_modules(holder) if isinstance(holder, torch.nn.Module) else {}
        for head in found.values():
            if id(head) not in stepped:
                raise InputError(
                    f"{path}: this {type(head).__name__} is no submodule of the task, so nothing "
                    "would step it. Hold it in an attribute, an nn.ModuleList or an nn.ModuleDict."
                )


def _layout(head: HasShardedState) -> dict[str, Any]:
    """Return what a checkpoint notes of a head, to tell later whether its rows fit."""
    return {"shape": weights_shape(head), "tables": sorted(without_scales(head.rows()))}


def _frozen_names(task: Task) -> list[str]:
    """Return the tensors to store apart from the checkpoints, if enough of them are frozen."""
    tensors = {name: x for name, x in tensors_of(task).items() if is_dense(x)}
    frozen = {name: x for name, x in tensors.items() if not x.requires_grad}
    size = sum(x.numel() for x in frozen.values() if isinstance(x, torch.nn.Parameter))
    total = sum(x.numel() for x in tensors.values())
    return list(frozen) if size > _MIN_FROZEN_SHARE * total else []
