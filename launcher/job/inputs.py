"""Finds a job's input files, and compares them with those that its run has recorded.

`JobInputs` does the comparison. `NamedFiles` finds the files that settings name, and watches the
job to tell its outputs from its inputs.
"""

import fnmatch
import functools
import logging
import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import compress
from pathlib import Path
from typing import Any

import psutil
import safetensors.torch
import torch
from platformdirs import user_cache_path

from launcher.config.built_in import CONF, built_in_option
from launcher.config.keys import is_users_own
from launcher.config.schema import COMPONENTS
from launcher.config.tree import Tree, leaves, map_text, select
from launcher.errors import ConfigError
from launcher.runs.differences import describe, differences, resume_rule
from launcher.runs.folder import Record, RunFolder
from launcher.runs.input_files import (
    INPUT_FILES,
    Changes,
    InputFiles,
    WrittenFiles,
    compare_files,
    digests,
    location,
    read_input_files,
    real_paths,
    stamp_files,
    stamp_in_place,
    starting_files,
    state_of,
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
from trainers.data.file_sets import FileSet, Stamps
from trainers.data.protocols import ListsFiles
from trainers.data.splits import SplitDataset, file_sets_of
from trainers.loop import Trainer
from trainers.protocols import offers
from trainers.task import Task
from trainers.world import World

log = logging.getLogger(__name__)

#: The entry of the task's fingerprint that covers the content of each split's tables. A table that
#: was only saved anew, with the same content, therefore doesn't count as changed.
_COVERED_BY = {"train": "training data", "val": "validation data"}
_WILDCARD = re.compile(r"[*?\[{]")


class JobInputs:
    """A job's input files, and how they differ from its run's.

    Create this before the job's objects are built. Only rank 0 holds the files' stamps.
    """

    def __init__(
        self, config: Tree, folder: RunFolder, earlier: Record | None, world: World
    ) -> None:
        self._config, self._folder, self._earlier = config, folder, earlier or {}
        self._written = WrittenFiles(config, folder.path)
        self.named = NamedFiles(config, folder.path, self._written, world.is_main)
        self._files = InputFiles()
        self._digests: dict[str, str] = {}
        self._accepted: list[Tree] = list(select(earlier, "inputs.accepted", []))
        #: The changes that `data=current` has accepted at this launch.
        self.changes: Changes | None = None
        self._is_finished = self._earlier.get("status") == "finished"
        self._is_trained = self._is_finished or bool(saved_steps(folder.path / "checkpoints"))

    def check(self, trainer: Trainer) -> None:
        """Refuse inputs other than the run's, unless `data=current` is given. All ranks call it."""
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
        """Write the list of files to the run's folder. Call this after the record is written."""
        if self._files:
            write_input_files(self._folder.path, self._files)
        self._written.save_in_run()

    def save_acceptance(self) -> None:
        """For a finished run, record any change that `data=current` has accepted."""
        if self.changes is not None:
            record_acceptance(self._folder, self.changes)
            self.save()

    def note_outputs(self) -> None:
        """Recompute the hashes without the files that the job has written. Call this at its end."""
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
        no_longer_named = {
            k: x for k, x in was.items() if k not in (*now, "val", "test", "targets")
        }
        now |= stamp_in_place(no_longer_named, self._written)
        self._files, self._digests = now, digests(now)
        if not self._earlier:
            return

        recorded = select(self._earlier, "inputs.files", {})
        if self._is_trained:  # the starting weights are not loaded again
            self._digests = {k: x for k, x in self._digests.items() if k not in STARTING_POINTS}
            self._digests |= {k: x for k, x in recorded.items() if k in STARTING_POINTS}
        changes = self._changed_files(was, fingerprint)
        if stored is None and not recorded:
            changes[str(self._folder.path / INPUT_FILES)] = True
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
        """Return the files of the starting weights.

        A run that goes on from a checkpoint reads them only if their path has changed, to check
        that they are the same files.
        """
        sets, goes_on = {}, self._is_trained and not self._is_finished
        recorded = self._folder.recorded_config(self._earlier, to_show=True) if goes_on else {}
        for key in STARTING_POINTS:
            source = self._config[key]
            if not source or (goes_on and (source == recorded[key] or "://" in source)):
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
        return {p: x for p, x in changes.items() if p in whole or not _names_file(error, p)}


def _names_file(message: str, path: str) -> bool:
    """Return whether the message has this whole path, and not just a longer one that holds it."""
    pattern = rf"(?<![^\s'\"(]){re.escape(path)}(?=[:,.)'\"]*(\s|$))"
    return path in message and re.search(pattern, message) is not None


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
    if isinstance(task.dataset, SplitDataset):
        sets |= {split: task.dataset.files_of(split) for split in ("val", "test")}
    return sets


def _training_files(task: Task) -> list[FileSet]:
    dataset = task.dataset
    return dataset.files_of("train") if isinstance(dataset, SplitDataset) else file_sets_of(dataset)


def _lists_files(task: Task) -> bool:
    if isinstance(task.dataset, SplitDataset):
        return bool(task.dataset.files_of("train"))
    return offers(task.dataset, ListsFiles)


class NamedFiles:
    """The files that a config's settings name, and which of them the job itself writes.

    Create this before the job's objects are built, and call its methods in their order here.

    Any text among the arguments of a user's class may be a path. What is at that path is an input,
    except for the files that jobs write. While the objects are built, those are the files that
    change. Later, someone else may be editing the data, so they are the files that this job's
    processes open for writing, and those that appear where there was nothing to read.
    """

    def __init__(self, config: Tree, run: Path, written: WrittenFiles, is_main: bool) -> None:
        self._written, self._run = written, os.path.realpath(run)
        self._declared_paths: list[tuple[str, str]] = []  # each with its key
        self._users_paths: list[tuple[str, str]] = []
        # A folder that holds the project or the run changes for other reasons. There, the inputs
        # are the files that are opened for reading while the objects are built.
        self._read: dict[tuple[str, str], set[str]] = {}
        for key, path in _named_paths(config):
            real = os.path.realpath(_fixed_part(path))
            if not is_users_own(config, key):
                self._declared_paths.append((key, path))
            elif _is_in(self._run, real) or _is_in(os.getcwd(), real):
                if os.path.exists(path):  # text such as "[CLS]" or ".*" is seldom meant for files
                    self._read[key, real] = set()
            elif not _is_in(real, self._run):
                self._users_paths.append((key, path))
        self._watched: list[tuple[str, str]] = []
        self._without_input: list[tuple[str, str]] = []
        self._before = [_stamp_times(path) for _, path in self._users_paths] if is_main else []
        self._listed: tuple[str, ...] = ()
        self._is_built, self._began = False, time.time()
        if self._read:
            self._install_hooks()

    def watch_training(self, listed: tuple[str, ...]) -> None:
        """Start to note the job's writes. The sections in `listed` list their files themselves."""
        self._is_built, self._listed = True, listed
        self._watched = [
            (key, os.path.realpath(_fixed_part(path)))
            for key, path in self._users_paths
            if os.path.exists(_fixed_part(path)) and not key.startswith(listed)
        ]
        # A hook can't be removed, and so is added only where there is something to watch.
        if self._watched and not self._read:
            self._install_hooks()
        self.note_open_files()

    def file_sets(self) -> dict[str, list[FileSet]]:
        """Return the named files by key, on rank 0, and note those written during the build."""
        sets: dict[str, list[FileSet]] = {}
        for key, path in self._declared_paths:
            if os.path.exists(path):
                sets.setdefault(key, []).append(FileSet.at(Path(path)))
        for (key, path), before in zip(self._users_paths, self._before, strict=True):
            if key.startswith(self._listed):
                continue
            after = _stamp_times(path)
            changed = real_paths("", map(os.fsencode, after.changes_since(before)))
            self._written.add(key, ((file, state_of(file)) for file in changed))
            if not self._written.leave_out(key, after).present.any():
                self._without_input.append((key, path))
            if os.path.exists(_fixed_part(path)):
                sets.setdefault(key, []).append(after.files)
        self._before = []
        earlier = read_input_files(Path(self._run)) if self._read else None
        for (key, folder), files in self._read.items():
            if not key.startswith(self._listed):
                names = {os.path.relpath(file, folder) for file in files}
                # A job that finds a cache no longer opens the files that it was made from.
                found, was = sets.setdefault(key, []), (earlier or {}).get(key, [])
                if len(found) < len(was):
                    names.update(map(os.fsdecode, was[len(found)].files))
                found.append(FileSet.of(folder, sorted(names)))
        return sets

    def note_open_files(self) -> None:
        """Note the files that are open for writing, also in libraries that the hook doesn't see.

        A database is often opened to be read and written, so that counts only once it has changed.
        """
        if not self._watched:
            return
        this = psutil.Process()
        for process in (this, *this.children(recursive=True)):
            with suppress(psutil.Error, OSError):
                for file in process.open_files():
                    mode = getattr(file, "mode", "r")  # only Linux tells
                    is_changed = os.stat(file.path).st_mtime >= self._began
                    if mode in ("w", "a") or (mode != "r" and is_changed):
                        self._note_write(file.path)

    def note_new_files(self) -> None:
        """Note what has appeared, by the job's end, at the paths where it had nothing to read."""
        for key, path in self._without_input:
            stamps = _stamp_times(path)
            files = real_paths(stamps.files.root, compress(stamps.files, stamps.present))
            self._written.add(key, ((file, state_of(file)) for file in files))

    def _install_hooks(self) -> None:
        """Call `_on_event` for each file that Python opens, or that tensors are saved to."""
        sys.addaudithook(self._on_event)
        # These two open their files in compiled code, which the audit hook doesn't see.
        torch.save = self._noting_writes(torch.save, "f")
        safetensors.torch.save_file = self._noting_writes(safetensors.torch.save_file, "filename")

    def _noting_writes(self, save: Callable[..., None], parameter: str) -> Any:
        """Wrap a function whose second parameter, of that name, is the file to write."""

        @functools.wraps(save)
        def noting(*arguments: Any, **keywords: Any) -> None:
            file = arguments[1] if len(arguments) > 1 else keywords.get(parameter)
            if isinstance(file, str | os.PathLike):
                self._on_event("open", (file, "w", os.O_WRONLY))
            save(*arguments, **keywords)

        return noting

    def _on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Note an opened or renamed file. This audit hook also runs in the forked workers."""
        if event == "open":
            path, _, flags = arguments
            writes = flags & (os.O_WRONLY | os.O_TRUNC | os.O_APPEND)
        elif event == "os.rename":
            path, writes = arguments[1], True
        else:
            return
        if isinstance(path, int) or (self._is_built and not writes):
            return
        (file,) = real_paths("", [os.fsencode(path)])
        if writes:
            self._note_write(file)
        else:
            for (_, folder), files in self._read.items():
                if _is_in(file, folder) and _may_be_data(file, folder):
                    files.add(file)

    def _note_write(self, file: str) -> None:
        watched = self._watched if self._is_built else self._read
        real = os.path.realpath(file)
        for key, path in watched:
            if _is_in(real, path) and not _is_in(file, _cache_folder()):
                self._written.add(key, [(file, None)])


def _named_paths(config: Tree) -> Iterator[tuple[str, str]]:
    """Yield each key that may name a file or a folder, with its absolute path."""
    sections = {name: config[name] for name in (*COMPONENTS, "callbacks") if config.get(name)}
    for key, value in leaves(sections):
        texts: list[str] = []
        map_text(value, texts.append)
        if not texts or key.endswith(("._target_", "._convert_")):
            continue
        if not is_users_own(config, key):
            # Our own keys hold their paths in full, and our data sets list their files.
            texts = [text for text in texts if os.path.isabs(text) and resume_rule(key) == "fixed"]
        for text in texts:
            if text.strip("/") and "\0" not in text:
                yield key, os.path.abspath(os.path.expanduser(text))


def _fixed_part(path: str) -> str:
    """Return the folder in which a pattern such as shards/*.tar begins, or else the path itself."""
    for part in (*reversed(Path(path).parents), Path(path)):
        if _WILDCARD.search(part.name) and not os.path.exists(part):
            return str(part.parent)
    return path


def _files_at(path: str) -> FileSet:
    """Return the files at a path, or those that match a pattern. Braces match any text."""
    root = _fixed_part(path)
    if root == path:
        return FileSet.at(Path(path))
    glob = re.sub(r"\{[^{}]*\}|\*\*/", "*", os.path.relpath(path, root))
    pattern = "|".join(fnmatch.translate(each) for each in (glob, f"{glob}/*"))
    return replace(FileSet.of(root, []), pattern=pattern).with_new_files()


def _stamp_times(path: str) -> Stamps:
    try:
        return Stamps.of_times(_files_at(path))
    except OSError:  # text that is too long for a path, or a folder that can't be listed
        return Stamps.of_times(FileSet.of(path, []))


def _is_in(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder + os.sep)


def _cache_folder() -> str:
    return os.path.realpath(user_cache_path("launcher"))


def _may_be_data(file: str, folder: str) -> bool:
    """Return whether a file may be data, unlike code, hidden files and launcher's own files."""
    if file.endswith((".py", ".pyc")) or "/." in file.removeprefix(folder):
        return False
    if any(_is_in(file, os.path.realpath(other)) for other in (sys.prefix, CONF, _cache_folder())):
        return False
    return os.path.isfile(file) and not RunFolder(Path(file).parent).holds_run
