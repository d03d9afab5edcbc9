"""Finds a job's input files, and compares them with those that its run has recorded."""

import logging
from pathlib import Path

from launcher.config.built_in import built_in_option
from launcher.config.tree import Tree, select
from launcher.errors import ConfigError
from launcher.job.named_files import NamedFiles
from launcher.runs.differences import describe, differences
from launcher.runs.folder import Record, RunFolder
from launcher.runs.input_files import (
    FILE,
    Changes,
    InputFiles,
    WrittenFiles,
    compare_files,
    digests,
    location,
    read_input_files,
    stamp_files,
    stamp_in_place,
    starting_files,
    write_input_files,
)
from launcher.runs.inputs import (
    SPLITS,
    STARTING_POINTS,
    acceptance,
    accepts_changes,
    record_acceptance,
    refusal,
)
from trainers.checkpoint.store import saved_steps
from trainers.checkpoint.weights_file import download
from trainers.data.file_sets import FileSet
from trainers.data.protocols import ListsFiles
from trainers.data.splits import Splits, file_sets_of
from trainers.loop import Trainer
from trainers.offers import offers
from trainers.task import Task
from trainers.world import World

log = logging.getLogger(__name__)

#: The fingerprint that covers what a split's tables say, however they are laid out or saved.
_COVERED_BY = {"train": "training data", "val": "validation data"}


class JobInputs:
    """Create this before the job's objects are built. Only rank 0 holds the files' stamps."""

    def __init__(
        self, config: Tree, folder: RunFolder, earlier: Record | None, world: World
    ) -> None:
        self._config, self._folder, self._earlier = config, folder, earlier or {}
        self._written = WrittenFiles(config, folder.path)
        self.named = NamedFiles(config, folder.path, self._written, world.is_main)
        self._files = InputFiles()
        self._digests: dict[str, str] = {}
        self._accepted: list[Tree] = list(select(earlier, "inputs.accepted", []))
        #: What `data=current` has let in at this launch.
        self.changes: Changes | None = None
        self._is_finished = self._earlier.get("status") == "finished"
        self._is_trained = self._is_finished or bool(saved_steps(folder.path / "checkpoints"))

    def check(self, trainer: Trainer) -> None:
        """Refuse inputs other than the run's, unless `data=current` is given. For all ranks."""
        fingerprint, task = trainer.state.fingerprint, trainer.task
        listed = []
        if not built_in_option("dataset", self._config["dataset"]) and _lists_files(task):
            listed.append("dataset.")
        if not built_in_option("task", self._config["task"]) and offers(task, ListsFiles):
            listed.append("task.")
        trainer.world.together(lambda: self.named.watch_training(tuple(listed)))
        trainer.world.on_main(lambda: self._compare(task, fingerprint))

    def for_record(self) -> Tree:
        """Return the entries `files` and `accepted` of the record's `inputs`."""
        return {"files": self._digests, "accepted": self._accepted}

    def save(self) -> None:
        """Write the list of files to the run's folder, after the record."""
        if self._files:
            write_input_files(self._folder.path, self._files)
        self._written.save_in_run()

    def save_acceptance(self) -> None:
        """For a finished run, record any change that `data=current` has let in."""
        if self.changes is not None:
            record_acceptance(self._folder, self.changes)
            self.save()

    def note_outputs(self) -> None:
        """Take the files that have turned out to be outputs out of the hashes, as the job ends."""
        self.named.note_new_files()
        self._written.reload()
        named = {k: x for k, x in self._files.items() if k not in (*SPLITS, *STARTING_POINTS)}
        inputs = {k: [self._written.leave_out(k, x) for x in sets] for k, sets in named.items()}
        others = {label: x for label, x in self._digests.items() if label not in named}
        self._digests = others | digests(inputs)

    def _compare(self, task: Task, fingerprint: dict[str, str]) -> None:
        self._written.reload()
        sets = _listed_files(task) | self.named.file_sets() | self._starting_files()
        stored = read_input_files(self._folder.path, sets) if self._earlier else {}
        was = stored or {}
        if not self._is_trained:  # the run starts anew, from the weights that are there now
            was = {label: x for label, x in was.items() if label not in STARTING_POINTS}
        now = stamp_files(sets, was, self._written)
        unnamed = {k: x for k, x in was.items() if k not in (*now, "val", "test", "targets")}
        now |= stamp_in_place(unnamed, self._written)
        self._files, self._digests = now, digests(now)
        if not self._earlier:
            return

        recorded = select(self._earlier, "inputs.files", {})
        if self._is_trained:  # the starting weights are not loaded again
            self._digests = {k: x for k, x in self._digests.items() if k not in STARTING_POINTS}
            self._digests |= {k: x for k, x in recorded.items() if k in STARTING_POINTS}
        changes = self._changed_files(was, fingerprint)
        if stored is None and not recorded:
            changes[str(self._folder.path / FILE)] = True
        changed_data = differences(self._earlier["fingerprint"], fingerprint)
        if "classes" in changed_data:
            raise ConfigError(
                f"Can't continue {self._folder.path}: its data has changed, and has other classes."
                f"\n{describe(changed_data)}\nRestore the data, or start a new run with weights=."
            )
        if not changes and not changed_data:
            return
        if not accepts_changes(self._config):
            raise refusal(self._folder.path, changes, describe(changed_data))
        log.warning("data=current: going on with inputs that differ from the run's.")
        self.changes = changes
        before = {"data": self._earlier["fingerprint"], "files": recorded}
        step = self._earlier["step"]
        self._accepted.append(acceptance(step, changes, before if self._is_trained else None))

    def _starting_files(self) -> dict[str, list[FileSet]]:
        """A run with a checkpoint has no need of these. They are compared where they were."""
        sets = {}
        for key in STARTING_POINTS:
            source = self._config[key]
            if not source or (self._is_trained and not self._is_finished):
                continue
            if "://" not in source:
                sets[key] = starting_files(key, Path(source))
            elif not self._is_finished:
                sets[key] = starting_files(key, download(source))
        return sets

    def _changed_files(self, was: InputFiles, fingerprint: dict[str, str]) -> Changes:
        now, recorded = dict(self._files), select(self._earlier, "inputs.files")
        changes = Changes()
        if not self._is_finished:  # nothing in the run depends on the test data yet
            now.pop("test", None)
        elif recorded is not None and ("test" in now) != ("test" in recorded):
            changes |= {location(x): True for x in now.get("test", was.get("test", ()))}
        for label, digest in (recorded or {}).items():  # for a run that has lost its list of files
            if label in now and label not in was and self._digests.get(label) != digest:
                changes |= {location(x): True for x in now[label] if label not in STARTING_POINTS}

        changes |= compare_files(was, now, self._written)
        for label, name in _COVERED_BY.items():
            for stamps in now.get(label, ()) if name in fingerprint else ():
                if stamps.files.parsed:
                    changes.pop(location(stamps), None)
        # A sample that stopped the run was never trained on, and its user was told to replace it.
        error = self._earlier.get("error") or ""
        whole = {location(stamps) for sets in now.values() for stamps in sets}
        return {path: x for path, x in changes.items() if path not in error or path in whole}


def changed_training_files(task: Task, config: Tree, run: Path) -> Changes:
    """Return what differs in a run's training data. No other split is opened: they may be gone."""
    was, written = read_input_files(run) or {}, WrittenFiles(config, run)
    if _lists_files(task):
        now = stamp_files({"train": _training_files(task)}, was, written)
        changes = compare_files(was, now, written)
        # The task's fingerprint covers the tables.
        tables = {location(stamps) for stamps in now.get("train", ()) if stamps.files.parsed}
        return {path: is_certain for path, is_certain in changes.items() if path not in tables}
    named = {k: x for k, x in was.items() if k == "train" or k.startswith("dataset.")}
    return compare_files(was, stamp_in_place(named, written), written)


def _listed_files(task: Task) -> dict[str, list[FileSet]]:
    sets = {"train": _training_files(task), "targets": file_sets_of(task)}
    if isinstance(task.dataset, Splits):
        sets |= {split: task.dataset.files_of(split) for split in ("val", "test")}
    return sets


def _training_files(task: Task) -> list[FileSet]:
    dataset = task.dataset
    return dataset.files_of("train") if isinstance(dataset, Splits) else file_sets_of(dataset)


def _lists_files(task: Task) -> bool:
    if isinstance(task.dataset, Splits):
        return bool(task.dataset.files_of("train"))
    return offers(task.dataset, ListsFiles)
