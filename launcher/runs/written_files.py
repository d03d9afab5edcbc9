"""The files that jobs have written at a path which a setting names, such as a log or a cache.

They are no inputs of a run. The jobs of a sweep share such paths, so the list for each of the
user's classes is kept in the user's cache. A run also keeps its own entries, for other machines.
"""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np
from platformdirs import user_cache_path

from launcher.config.tree import Tree, select
from trainers.data.stamps import Stamps

FILE = "written_files.jsonl"

#: The size and modification time in which a job left a file. After any other change, the file is
#: an input again. None is for a file that jobs keep writing to.
State = list[int] | None


class WrittenFiles:
    def __init__(self, config: Tree, run: Path) -> None:
        self._config, self._own_file = config, run / FILE
        self._entries: dict[str, dict[str, State]] = {}
        #: This job's entries, until it may write to its run's folder.
        self._unsaved: bytes | None = b""

    def leave_out(self, key: str, stamps: Stamps, root: str | None = None) -> Stamps:
        """Return the stamps of the files that `key` names, without those that jobs have written.

        `root` is where the files are today, if they have moved since they were stamped.
        """
        if not (entries := self._entries_of(key)):
            return stamps
        paths = real_paths(root or stamps.files.root, stamps.files)
        written = [path in entries and entries[path] in (None, state_of(path)) for path in paths]
        return stamps.without(np.array(written, bool))

    def add(self, key: str, files: Iterable[tuple[str, State]]) -> None:
        entries, lines = self._entries_of(key), bytearray()
        for path, state in files:
            if path not in entries or entries[path] not in (None, state):
                entries[path] = state
                lines += json.dumps([key, path, state]).encode() + b"\n"
        if not lines:
            return
        shared = self._shared_file(key)
        with suppress(OSError):
            shared.parent.mkdir(parents=True, exist_ok=True)
        _append(shared, lines)
        if self._unsaved is None:
            _append(self._own_file, lines)
        else:
            self._unsaved += lines

    def save_in_run(self) -> None:
        """Write this job's entries to the run's folder, now and from now on."""
        if self._unsaved:
            _append(self._own_file, self._unsaved)
        self._unsaved = None

    def reload(self) -> None:
        """Take in what other processes have added."""
        self._entries = {}

    def _entries_of(self, key: str) -> dict[str, State]:
        if key not in self._entries:
            entries = self._entries[key] = {}
            lines = _read(self._own_file) + _read(self._shared_file(key)) + (self._unsaved or b"")
            for line in lines.splitlines():
                with suppress(ValueError, TypeError):  # a killed job may leave half a line
                    entry_key, path, state = json.loads(line)
                    if entry_key == key and entries.get(path, []) is not None:
                        entries[path] = state
        return self._entries[key]

    def _shared_file(self, key: str) -> Path:
        target = select(self._config, f"{key.partition('.')[0]}._target_")
        name = hashlib.sha256(f"{target} {key}".encode()).hexdigest()[:32]
        return user_cache_path("launcher") / "written" / f"{name}.jsonl"


def real_paths(root: str, names: Iterable[bytes]) -> Iterator[str]:
    """Yield each file's path with the links among its folders resolved, as entries have it."""
    real_folder = cache(os.path.realpath)
    for name in names:
        folder, file = os.path.split(os.path.join(root, os.fsdecode(name)))
        yield os.path.join(real_folder(folder), file)


def state_of(path: str) -> list[int]:
    try:
        status = os.stat(path)
    except OSError:
        return []
    return [status.st_size, status.st_mtime_ns]


def _read(file: Path) -> bytes:
    with suppress(OSError):
        return file.read_bytes()
    return b""


def _append(file: Path, lines: bytes | bytearray) -> None:
    """Without the entry, a later command stops at this file. That is no reason to stop this one."""
    with suppress(OSError), file.open("ab", buffering=0) as stream:
        stream.write(lines)
