"""The files that a config's settings name, and which of them the job itself writes."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import compress
from pathlib import Path
from typing import Any

import psutil
from platformdirs import user_cache_path

from launcher.config.built_in import CONF
from launcher.config.keys import is_users_own
from launcher.config.schema import COMPONENTS
from launcher.config.tree import Tree, leaves, map_text
from launcher.runs.differences import resume_rule
from launcher.runs.folder import RunFolder
from launcher.runs.input_files import WrittenFiles, real_paths, state_of
from trainers.data.file_sets import FileSet
from trainers.data.stamps import Stamps


class NamedFiles:
    """Create this before the job's objects are built, and call its methods in their order here.

    Any text among the arguments of a user's class may be a path. What is at that path is an input,
    except for the files that jobs write. While the objects are built, those are the files that
    change. Later, someone else may be editing the data, so they are the files that this job's
    processes open for writing, and those that appear where there was nothing to read.
    """

    def __init__(self, config: Tree, run: Path, written: WrittenFiles, is_main: bool) -> None:
        self._written, self._run = written, os.path.realpath(run)
        self._ours: list[tuple[str, str]] = []  # keys that we declare, with their paths
        self._own: list[tuple[str, str]] = []
        # A folder that holds the project or the run changes for other reasons. There, the inputs
        # are the files that are opened for reading while the objects are built.
        self._read: dict[tuple[str, str], set[str]] = {}
        for key, path in _named_paths(config):
            real = os.path.realpath(path)
            if not is_users_own(config, key):
                self._ours.append((key, path))
            elif _is_in(self._run, real) or _is_in(os.getcwd(), real):
                self._read[key, real] = set()
            elif not _is_in(real, self._run):
                self._own.append((key, path))
        self._watched: list[tuple[str, str]] = []
        self._without_input: list[tuple[str, str]] = []
        self._before = [_times(path) for _, path in self._own] if is_main else []
        self._listed: tuple[str, ...] = ()
        self._is_built, self._began = False, time.time()
        if self._read:
            sys.addaudithook(self._on_event)

    def watch_training(self, listed: tuple[str, ...]) -> None:
        """Start to note the job's writes. The sections in `listed` list their files themselves."""
        self._is_built, self._listed = True, listed
        self._watched = [
            (key, os.path.realpath(path))
            for key, path in self._own
            if os.path.exists(path) and not key.startswith(listed)
        ]
        # A hook can't be removed, and so is added only where there is something to watch.
        if self._watched and not self._read:
            sys.addaudithook(self._on_event)
        self.note_open_files()

    def file_sets(self) -> dict[str, list[FileSet]]:
        """Return the named files by key, on rank 0, and note those that the building wrote."""
        sets: dict[str, list[FileSet]] = {}
        for key, path in self._ours:
            if os.path.exists(path):
                sets.setdefault(key, []).append(FileSet.at(Path(path)))
        for (key, path), before in zip(self._own, self._before, strict=True):
            if key.startswith(self._listed):
                continue
            after = _times(path)
            changed = real_paths("", map(os.fsencode, after.changes_since(before)))
            self._written.add(key, ((file, state_of(file)) for file in changed))
            if not self._written.leave_out(key, after).present.any():
                self._without_input.append((key, path))
            if os.path.exists(path):
                sets.setdefault(key, []).append(after.files)
        self._before = []
        for (key, folder), files in self._read.items():
            if not key.startswith(self._listed):
                names = (os.path.relpath(file, folder) for file in sorted(files))
                sets.setdefault(key, []).append(FileSet.of(folder, names))
        return sets

    def note_open_files(self) -> None:
        """Note what is held open to be written, also by a library that Python's hook doesn't see.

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
            stamps = _times(path)
            files = real_paths(stamps.files.root, compress(stamps.files, stamps.present))
            self._written.add(key, ((file, state_of(file)) for file in files))

    def _on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Python calls this for each audited action, in this process and in its forked workers."""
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
        for key, path in self._watched if self._is_built else self._read:
            if _is_in(os.path.realpath(file), path) and not _is_in(file, _cache_folder()):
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


def _times(path: str) -> Stamps:
    try:
        return Stamps.of_times(FileSet.at(Path(path)))
    except OSError:  # text that is too long for a path, or a folder that can't be listed
        return Stamps.of_times(FileSet.of(path, []))


def _is_in(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder + os.sep)


def _cache_folder() -> str:
    return os.path.realpath(user_cache_path("launcher"))


def _may_be_data(file: str, folder: str) -> bool:
    """Return false for code, which has its own record, and for what launcher itself reads."""
    if file.endswith((".py", ".pyc")) or "/." in file.removeprefix(folder):
        return False
    if any(_is_in(file, os.path.realpath(other)) for other in (sys.prefix, CONF, _cache_folder())):
        return False
    return os.path.isfile(file) and not RunFolder(Path(file).parent).holds_run
