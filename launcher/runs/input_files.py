"""The files that a run has read, as `data_files.zip` lists them, and what has changed in them.

Files that jobs have written among their inputs are left out. `written_files.jsonl` lists those.
"""

import hashlib
import io
import json
import os
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np
from platformdirs import user_cache_path

from launcher.config.tree import Tree, select
from launcher.runs.migrate import FORMAT, migrate_input_files
from trainers.checkpoint.shards import files_of, rank_files
from trainers.data.file_sets import FileSet, Stamps
from trainers.errors import InputError
from trainers.system.atomic_write import replacing

INPUT_FILES = "data_files.zip"
WRITTEN_FILES = "written_files.jsonl"

#: The size and modification time with which a job left a file. After any other change, the file is
#: an input again. None is for a file that jobs keep writing to.
FileState = list[int] | None

#: Sets of files, by the split that lists them or by the key that names them.
InputFiles = dict[str, list[Stamps]]
#: The paths of files that differ, each with whether that is certain.
Changes = dict[str, bool]


class WrittenFiles:
    """The files that jobs have written at a path which a setting names, such as a log or a cache.

    They are not inputs of a run. The jobs of a sweep share such paths, so the list for each of the
    user's classes is kept in the user's cache. A run also keeps its entries, for other machines.
    """

    def __init__(self, config: Tree, run: Path) -> None:
        self._config, self._own_file = config, run / WRITTEN_FILES
        self._entries: dict[str, dict[str, FileState]] = {}
        #: The entries that wait for `save_in_run`. After that call, this is None.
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

    def add(self, key: str, files: Iterable[tuple[str, FileState]]) -> None:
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

    def _entries_of(self, key: str) -> dict[str, FileState]:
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
    """Yield each file's path with its folder's links resolved, as `WrittenFiles` stores it."""
    real_folder = cache(os.path.realpath)
    for name in names:
        folder, file = os.path.split(os.path.join(root, os.fsdecode(name)))
        yield os.path.join(real_folder(folder), file)


def state_of(path: str) -> list[int]:
    """Return a file's size and modification time, or nothing if it is gone."""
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
    """Append to a list if possible. A lost entry only makes a later command ask about a file."""
    with suppress(OSError), file.open("ab", buffering=0) as stream:
        stream.write(lines)


def starting_files(key: str, source: Path) -> list[FileSet]:
    """Return the files that `weights=` or `fork_from=` takes from `source`, or none if it is gone.

    A checkpoint's manifest stands for the checkpoint, since it has the checksums of all its files.
    """
    if (manifest := source / "manifest.json").is_file():
        return [FileSet.at(manifest)]
    if key == "fork_from" or not (source / "model.safetensors").is_file():
        folders = [*source.glob("step-*"), *source.glob("checkpoints/step-*")]
        if steps := {int(x.name[5:]): x for x in folders if x.name[5:].isdecimal()}:
            return [FileSet.at(steps[max(steps)] / "manifest.json")]
    with suppress(InputError):  # loading the weights reports what is wrong with them
        if key == "weights" and source.exists():
            files = [x for file in files_of(source) for x in rank_files(file)]
            return [FileSet.of(files[0].parent, [file.name for file in files])]
    return []


def stamp_files(
    sets: Mapping[str, Sequence[FileSet]], earlier: InputFiles, written: WrittenFiles
) -> InputFiles:
    """Return today's stamps. Only the files that were touched since `earlier` are read."""
    stamps = InputFiles()
    for label, file_sets in sets.items():
        known = {each.files: each for each in earlier.get(label, ())}
        for files in file_sets:
            times = written.leave_out(label, Stamps.of_times(files))
            stamps.setdefault(label, []).append(times.hashed(known.get(files)))
    return stamps


def stamp_in_place(earlier: InputFiles, written: WrittenFiles) -> InputFiles:
    """Return today's stamps of the same files. A set that is all gone counts as only moved."""
    sets = {label: [x.files.with_new_files() for x in was] for label, was in earlier.items()}
    return {
        label: [
            now if now.present.any() else was
            for was, now in zip(earlier[label], stamps, strict=True)
        ]
        for label, stamps in stamp_files(sets, earlier, written).items()
    }


def compare_files(earlier: InputFiles, now: InputFiles, written: WrittenFiles) -> Changes:
    """Return what differs under the labels that both have."""
    changes = Changes()
    for label in (label for label in now if label in earlier):
        if len(earlier[label]) != len(now[label]):
            changes |= {location(x): True for x in (*earlier[label], *now[label])}
            continue
        for was, stamps in zip(earlier[label], now[label], strict=True):
            if stamps is not was:
                changes |= stamps.changes_since(written.leave_out(label, was, stamps.files.root))
    return changes


def location(stamps: Stamps) -> str:
    """Return the path of a set's only file, or else of its folder."""
    files = stamps.files
    return files.path(next(iter(files))) if len(files) == 1 else files.root


def digests(files: InputFiles) -> dict[str, str]:
    """Return a short hash for each label that has any files."""
    present = {label: [x for x in sets if x.present.any()] for label, sets in files.items()}
    return {
        label: hashlib.sha256(b"".join(stamps.digest() for stamps in sets)).hexdigest()[:12]
        for label, sets in present.items()
        if sets
    }


def write_input_files(run: Path, files: InputFiles) -> None:
    sets = {f"{label} {n}": x for label, each in files.items() for n, x in enumerate(each)}
    with replacing(run / INPUT_FILES) as partial, zipfile.ZipFile(partial, "w") as archive:

        def add(name: str, content: bytes) -> None:
            # With no date, so that runs on the same data have the same bytes.
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED, compresslevel=1)

        archive.comment = str(FORMAT).encode()
        about = {key: (x.files.root, x.files.parsed, x.files.pattern) for key, x in sets.items()}
        add("sets.json", json.dumps(about).encode())
        for number, stamps in enumerate(sets.values()):
            add(f"{number}.names", stamps.files.names)
            add(f"{number}.int64", stamps.table.T.astype("<i8").tobytes())


def read_input_files(
    run: Path, today: Mapping[str, Sequence[FileSet]] | None = None
) -> InputFiles | None:
    """Return the run's list of files, which may be empty, or None if the list is damaged.

    A job passes the files that it finds `today`, which the labels of an older list must match.
    """
    if not os.path.isfile(run / INPUT_FILES):
        return {}
    files = InputFiles()
    try:
        with zipfile.ZipFile(io.BytesIO((run / INPUT_FILES).read_bytes())) as archive:
            sets = json.loads(archive.read("sets.json"))
            for number, (key, (root, *about)) in enumerate(sets.items()):
                names = FileSet(root, archive.read(f"{number}.names"), *about)
                table = np.frombuffer(archive.read(f"{number}.int64"), "<i8").reshape(4, -1).T
                files.setdefault(key.rpartition(" ")[0], []).append(Stamps(names, table))
    except (zipfile.BadZipFile, zlib.error, KeyError, ValueError):
        return None
    return migrate_input_files(files, bool(archive.comment), today or {})
