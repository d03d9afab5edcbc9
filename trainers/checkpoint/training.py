"""What a checkpoint holds, and how it gets into and out of the live objects."""

import logging
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

from trainers.atomic_write import replace_file
from trainers.callbacks.runner import Callbacks
from trainers.checkpoint.archive import Archive, ArchiveWriter, DamagedCheckpoint
from trainers.checkpoint.packing import Packer
from trainers.checkpoint.parts import Parts
from trainers.checkpoint.rows import read_rows, write_rows
from trainers.checkpoint.state_file import serialise
from trainers.checkpoint.store import CheckpointStore
from trainers.checkpoint.trained import (
    as_task_state,
    frozen_in,
    model_state_in,
    result_of,
)
from trainers.data.loader import Loader
from trainers.errors import InputError
from trainers.module_modes import names_in_eval_mode, set_modes
from trainers.module_state import State, copy_of, is_dense, load_own_state, state_of
from trainers.offers import offers
from trainers.optim.modes import HasModes
from trainers.parallel import state_of_rank
from trainers.partial_fc.base import Head
from trainers.progress import Progress
from trainers.step import Stepper

log = logging.getLogger(__name__)


class TrainingState:
    def __init__(self, stepper: Stepper, callbacks: Callbacks, loader: Loader) -> None:
        self.stepper, self.progress = stepper, Progress()
        self._callbacks, self._loader, self._stream = callbacks, loader, loader.stream
        self._task, self._world = stepper.task, stepper.world
        self._shared, self._objects = Parts.of(stepper, callbacks.named)
        self._built_for = dict(stepper.optimizers.by_name)

    @property
    def _optimizers(self) -> Parts:
        """Parameters that are unfrozen during the run bring optimizers of their own."""
        if self._built_for != (optimizers := self.stepper.optimizers.by_name):
            self._shared = Parts.of(self.stepper, self._callbacks.named)[0].replacing(self._shared)
            self._built_for = dict(optimizers)
        return self._shared

    @cached_property
    def fingerprint(self) -> dict[str, str]:
        """Asked for by all ranks together."""
        return self._world.on_main(self._task.fingerprint)

    def check(self) -> None:
        """Refuse state that a checkpoint would lose. All ranks ask together."""

        def check_own() -> None:
            known = {**self._optimizers.objects, **self._objects.objects}
            for name in (name for parts in Parts.of(self.stepper, {}) for name in parts.objects):
                if name not in known:
                    raise InputError(
                        f"{name} has state, but appears only after training has begun, so a resume "
                        "could not restore it. Create it in its owner's constructor."
                    )
            state = {f"task.{name}": value for name, value in self._task_state().items()}
            for parts in (self._optimizers, self._objects):
                state |= {name: saved["state_dict"] for name, saved in parts.saved().items()}
            state["scheduler"] = self.stepper.schedule.state_dict()
            state["dataset"] = [*map(vars, self._stream.positions.values())]
            for name, value in state.items():
                Packer().pack(value, name)

        self._world.together(check_own)

    def save(self, store: CheckpointStore) -> None:
        about: dict[str, Any] = {"fingerprint": self.fingerprint}
        if self._stream.groups:
            about["stream"] = self._stream.merged(self._world.gather(self._stream.positions))

        # What may differ between ranks, since each sees other samples.
        own = {"objects": self._objects.saved(), "task": state_of_rank(self._task, self._world)}
        has_own = any(self._world.gather(any(own.values())))
        scored = self._scored_entries()

        def write(writer: ArchiveWriter) -> None:
            if has_own:
                writer.write_tree(f"rank-{self._world.rank}", own)
            if self._world.is_main:
                # Whoever reads the model's file gets the scored weights.
                state = self._task_state()
                model, replaced = (model_state_in(self._task, x) for x in (state, scored))
                store.frozen.write_model(writer, model | replaced, frozen_in(self._task))
                in_model_file = as_task_state(self._task, model).keys() - scored.keys()
                others = {name: x for name, x in state.items() if name not in in_model_file}
                tree = self._shared_tree() | {"task": others} | about
                writer.write_tree("state", tree | {"ranks": self._world.size * has_own})
            for name, head in self.stepper.heads.items():
                if head.sharded or self._world.is_main:
                    write_rows(writer, name, head)

        store.save(self.progress.step, write, self.progress.best_step)

    def resume(self, archive: Archive) -> None:
        self.progress = Progress(**self._restore(archive, forking=False)["progress"])

    def fork(self, archive: Archive) -> None:
        """Like `resume`, but this run has its own settings, log and best score."""
        seeds = {head: head.seed for head in self.stepper.heads.values()}
        saved = self._restore(archive, forking=True)["progress"]
        for head, seed in seeds.items():
            head.seed = seed
        self.progress = Progress(**{k: saved.get(k, 0) for k in ("step", "samples", "tokens")})

    def export_model(self, path: Path) -> None:
        """Write the task's state as the run's result."""
        with self.stepper.masters.in_model():
            result = result_of(self._task, self._world)
        self._world.on_main(lambda: replace_file(path, serialise(result, about={})))

    def return_to(self, checkpoint: Path) -> bool:
        """Take a checkpoint's weights and its scores. If it is damaged, change nothing."""
        heads = self.stepper.heads if self._task.keeps_heads else {}
        try:
            self._world.together(lambda: len(self._read(Archive(checkpoint))))
            if heads:
                self._world.on_main(lambda: Archive(checkpoint).verify())
        except DamagedCheckpoint as error:
            log.warning("%s Keeping the last weights instead of the best.", error)
            return False
        # An optimizer or a callback may hold the scored weights, so those go back too.
        tree = self._restore_without_rows(Archive(checkpoint), forking=False)
        for name, head in heads.items():
            read_rows(Archive(checkpoint), name, head, ["centers"])
        # The best step may have come before the first log line.
        logged = {k: x for k, x in self.progress.metrics.items() if not k.startswith("val/")}
        self.progress.metrics = logged | tree["progress"]["metrics"]
        return True

    def _task_state(self) -> State:
        """Return the task's state at full precision, without the heads' tables."""
        with self.stepper.masters.in_model():
            return state_of(self._task)

    def _scored_entries(self) -> State:
        """Return the entries of the task's state that are scored with other values than it has."""
        if not any(offers(each, HasModes) for each in self.stepper.optimizers.by_name.values()):
            return self._callbacks.replacements()
        trained = set(self.stepper.parameters.values())
        with self.stepper.scored_weights():
            state = self._task_state()
            scored = copy_of({k: x for k, x in state.items() if is_dense(x) and x in trained})
        return scored | self._callbacks.replacements()

    def _shared_tree(self) -> dict[str, Any]:
        scale = self.stepper.precision.loss_scale
        return {
            "progress": asdict(self.progress),
            "loss_scale": scale.state_dict() if scale else None,
            "heads": {name: _layout(head) for name, head in self.stepper.heads.items()},
            "in_eval_mode": names_in_eval_mode(self._task),
            "optimizers": self._optimizers.saved(),
            "scheduler": self.stepper.schedule.state_dict(),
            "trainable": self.stepper.trainable.state_dict(),
        }

    def _read(self, archive: Archive) -> tuple[dict[str, Any], dict[str, Any], State]:
        """The shared state, this rank's own, and the model's file."""
        tree, own = archive.read_state(), dict[str, Any](objects={}, task={})
        if tree["ranks"]:
            own = archive.read_tree(f"rank-{self._world.rank % tree['ranks']}")
        return tree, own, as_task_state(self._task, archive.read_model())

    def _restore(self, archive: Archive, forking: bool) -> dict[str, Any]:
        self._callbacks.start()  # first, or it would undo what is loaded
        tree = self._restore_without_rows(archive, forking)
        for name, head in self.stepper.heads.items():
            self._load_head(archive, name, head, tree)
        if (scale := self.stepper.precision.loss_scale) and tree["loss_scale"]:
            scale.load_state_dict(tree["loss_scale"])
        if "stream" in tree:
            self._stream.load(tree["stream"])
            self._loader.prepare(self._task.train_data)
        return tree

    def _restore_without_rows(self, archive: Archive, forking: bool) -> dict[str, Any]:
        tree, own, model = self._read(archive)
        # A task or a callback may have changed modes. A fork has those of its own settings.
        if not forking and tree["in_eval_mode"] is not None:
            set_modes(self._task, tree["in_eval_mode"])
        self._load_task(model | tree["task"] | own["task"], archive.directory)
        self.stepper.trainable.load_state_dict(tree["trainable"])
        schedule = self.stepper.schedule
        # Before the optimizers, since a scheduler that is built sets their rates.
        (schedule.fork if forking else schedule.load_state_dict)(tree["scheduler"])
        self._optimizers.load(tree["optimizers"], forking)
        self._objects.load(own["objects"], forking)
        return tree

    def _load_task(self, saved: dict[str, Any], source: Path) -> None:
        # A fork may change the loss, and with it the statistics that a head keeps.
        optional = [f"{name}." for name in self.stepper.heads]
        with self.stepper.masters.in_model():
            fit = load_own_state(self._task, saved, optional)
        if fit.problem:
            raise InputError(
                f"{source} is of another model, since {fit.problem}. "
                "Use weights= to load the parts that fit."
            )

    def _load_head(self, archive: Archive, name: str, head: Head, tree: dict[str, Any]) -> None:
        own, saved = _layout(head), tree["heads"].get(name, {"shape": None})
        if own["shape"] != saved["shape"]:
            raise InputError(
                f"{archive.directory} has a {name} whose centers have shape {saved['shape']}, "
                f"but this run needs {own['shape']}. Use weights= to load the model alone."
            )
        keys = own["tables"] if own["tables"] == saved["tables"] else ["centers"]
        if own["tables"] != saved["tables"]:
            log.warning("The %s has another update rule now, so its state starts anew.", name)
        read_rows(archive, name, head, keys)


def _layout(head: Head) -> dict[str, Any]:
    return {"shape": head.centers_shape, "tables": sorted(head.rows())}
