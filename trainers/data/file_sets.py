"""Lists the files that a run's data comes from, and notices when they change.

Files are compared by their content, or by their times where there is too much to read. This module
imports no torch, so that a finished run can be checked without starting a job.
"""

import hashlib
import logging
import os
import re
import stat
import uuid
import zlib
from array import array
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from platformdirs import user_cache_path

log = logging.getLogger(__name__)

_IGNORED_PREFIXES = (".", "@eaDir", "lost+found", "__pycache__")

_CHUNK_BYTES = 2**20

#: A set within both limits is hashed whole. Of a larger one, nothing is read.
MAX_HASHED_FILES, MAX_HASHED_BYTES = 200_000, 8 * 2**30
#: The checksums of a smaller set are not worth a file in the user's cache.
_MIN_CACHED_FILES, _MIN_CACHED_BYTES = 5000, 64 * 2**20
UNKNOWN = -1
#: The columns of `Stamps.table`.
SIZE, MTIME, CTIME, CHECKSUM = range(4)

StampTable = NDArray[np.int64]
Mask = NDArray[np.bool_]


def stamp(status: os.stat_result) -> tuple[int, int, int]:
    """Return a file's size and times, which change when the file does."""
    # Copying tools set the modification time back, but can't set the change time.
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


class Listing:
    """Lists the files below a folder in sorted order. It follows links and skips hidden files."""

    def __init__(self, root: Path | str) -> None:
        self._root = root
        #: The stamp of each folder that was listed. It changes with any name in the folder.
        self.stamps: dict[str, tuple[int, int, int]] = {}

    def files(self, folder: str = "", ancestors: tuple[os.stat_result, ...] = ()) -> Iterator[str]:
        """Yield the paths below `folder`, from the root. `folder` is empty or ends in a slash."""
        status = os.stat(os.path.join(self._root, folder))
        if any(os.path.samestat(status, above) for above in ancestors):  # a link back up the tree
            return
        for entry in self.entries(folder, status):
            if entry.is_dir():
                yield from self.files(f"{folder}{entry.name}/", (*ancestors, status))
            else:
                yield folder + entry.name

    def entries(self, folder: str, status: os.stat_result) -> list[os.DirEntry[str]]:
        self.stamps[folder] = stamp(status)
        with os.scandir(os.path.join(self._root, folder)) as entries:
            visible = [entry for entry in entries if not entry.name.startswith(_IGNORED_PREFIXES)]
        return sorted(visible, key=lambda entry: entry.name)


@dataclass(frozen=True)
class FileSet:
    """Files that a run's data comes from. A run notices when one of them changes.

    Make one with `FileSet.of`, and return a list of them from a method `file_sets` of your data set
    or task. The names are packed, so that millions of them take little memory.

    Example::

        def file_sets(self):
            return [FileSet.of(self.root, self.names)]
    """

    root: str
    #: Paths that are absolute or start from the root, each followed by a NUL.
    names: bytes
    #: Whether the task's fingerprint covers what they say, as it does for a table or a list.
    parsed: bool = False
    #: Any other path below the root that matches this regular expression would be data too.
    pattern: str = ""

    @classmethod
    def of(cls, root: Path | str, names: Iterable[str], parsed: bool = False) -> "FileSet":
        """Return the set of these files.

        Args:
            root: The folder that the names start from.
            names: The files' paths as text, either absolute or relative to `root`.
            parsed: Set this only if the task's fingerprint covers all that the files say.
        """
        joined = bytearray()
        for name in names:
            joined += os.fsencode(name) + b"\0"
        return cls(os.path.abspath(root), bytes(joined), parsed)

    @classmethod
    def table(cls, file: Path | str) -> "FileSet":
        """Return the set of one table or list, which the data set parses."""
        return cls.of(Path(file).parent, [Path(file).name], parsed=True)

    @classmethod
    def at(cls, path: Path) -> "FileSet":
        """Return the set of one file, or of all that are below a folder."""
        if not path.is_dir():
            return cls.of(path.parent, [path.name])
        return replace(cls.of(path, Listing(path).files()), pattern="(?s).+")

    def __len__(self) -> int:
        return self.names.count(0)

    def __iter__(self) -> Iterator[bytes]:
        """Yield the names, split a chunk at a time, since a list of them could take gigabytes."""
        start = 0
        while start < len(self.names):
            end = self.names.index(0, min(start + _CHUNK_BYTES, len(self.names) - 1))
            yield from self.names[start:end].split(b"\0")
            start = end + 1

    def path(self, name: bytes) -> str:
        return os.path.join(self.root, os.fsdecode(name))

    def with_new_files(self) -> "FileSet":
        """Return the set with any further files that match its pattern today."""
        found = []
        if self.pattern:
            with suppress(OSError):  # the folder is gone
                found = [*filter(re.compile(self.pattern).fullmatch, Listing(self.root).files())]
        if not found or FileSet.of(self.root, found).names == self.names:
            return self
        known = set(os.fsdecode(self.names).split("\0"))
        new = FileSet.of(self.root, (name for name in found if name not in known))
        return replace(self, names=self.names + new.names)


@dataclass(frozen=True)
class Stamps:
    """The state of a set of files at one time."""

    files: FileSet
    #: A row for each file: its size, two times and checksum. An absent file's is all `UNKNOWN`.
    table: StampTable

    @classmethod
    def of_times(cls, files: FileSet) -> "Stamps":
        """Return the sizes and times of the files, without reading them."""
        table, found, absent = np.full((len(files), 4), UNKNOWN), array("q"), (UNKNOWN,) * 3
        with _opened(files.root) as root:
            if root is None:
                return cls(files, table)
            for name in files:
                try:
                    status = os.stat(name, dir_fd=root)
                    found.extend(stamp(status) if stat.S_ISREG(status.st_mode) else absent)
                except OSError:
                    found.extend(absent)
        table[:, :CHECKSUM] = np.frombuffer(found, np.int64).reshape(-1, 3)
        return cls(files, table)

    def hashed(self, earlier: "Stamps | None" = None) -> "Stamps":
        """Return these stamps with checksums, if the set is small enough to read.

        A file is not read again if `earlier` or the user's cache has its size and both its times.
        """
        table, present = self.table.copy(), self.present
        count, size = int(present.sum()), int(table[present, SIZE].sum())
        # Training reads a parsed file whole anyway, so the limits don't apply to it.
        if not self.files.parsed and (count > MAX_HASHED_FILES or size > MAX_HASHED_BYTES):
            return self
        if earlier and earlier.files == self.files:
            _copy_checksums(earlier.table, table)
        is_large = count >= _MIN_CACHED_FILES or size >= _MIN_CACHED_BYTES
        if is_large and (table[present, CHECKSUM] == UNKNOWN).any():
            with suppress(OSError, ValueError, EOFError):
                _copy_checksums(np.load(_cache_file(self.files)), table)
        unread = present & (table[:, CHECKSUM] == UNKNOWN)
        if unread.any():
            if is_large:
                log.info("Hashing %s file(s) in %s.", f"{unread.sum():,}", self.files.root)
            with _opened(self.files.root) as root:
                names = compress(self.files, unread)
                table[unread, CHECKSUM] = [_checksum(root, name) for name in names]
            if is_large:
                _save_in_cache(self.files, table)
        return Stamps(self.files, table)

    @property
    def present(self) -> Mask:
        return self.table[:, SIZE] != UNKNOWN

    def without(self, left_out: Mask) -> "Stamps":
        """Return these stamps as if the marked files were absent."""
        return Stamps(self.files, np.where(left_out[:, None], UNKNOWN, self.table))

    def digest(self) -> bytes:
        """Return a hash that is equal for sets between which `changes_since` finds nothing."""
        rows = self.table[self.present]
        rows[rows[:, CHECKSUM] != UNKNOWN, MTIME:CHECKSUM] = UNKNOWN
        digest = hashlib.sha256(rows.astype("<i8").tobytes())
        if self.files.pattern:
            for name in compress(self.files, self.present):
                digest.update(name + b"\0")
        return digest.digest()

    def changes_since(self, earlier: "Stamps") -> dict[str, bool]:
        """Return the paths of the files that differ, each with whether that is certain.

        It is not certain for a file that has new times and was not hashed. The set as a whole may
        have moved. The files of a scanned folder are matched by name, and those of a list by place.
        """
        was, now, names = earlier.table, self.table, iter(self.files)
        by_place = len(was) == len(now) and not self.files.pattern
        if not by_place and self.files.names != earlier.files.names:
            rows = {name: row for row, name in enumerate(dict.fromkeys([*names, *earlier.files]))}
            was, now, names = earlier._in_rows(rows), self._in_rows(rows), iter(rows)
        hashed = (was[:, CHECKSUM] != UNKNOWN) & (now[:, CHECKSUM] != UNKNOWN)
        changed = (was[:, SIZE] != now[:, SIZE]) | (hashed & (was[:, CHECKSUM] != now[:, CHECKSUM]))
        touched = ~hashed & (was[:, MTIME:CHECKSUM] != now[:, MTIME:CHECKSUM]).any(axis=1)
        differs = changed | touched
        if not differs.any():
            return {}
        paths = map(self.files.path, compress(names, differs))
        return dict(zip(paths, changed[differs].tolist(), strict=True))

    def _in_rows(self, rows: dict[bytes, int]) -> StampTable:
        table = np.full((len(rows), 4), UNKNOWN)
        table[[rows[name] for name in self.files]] = self.table
        return table


def _copy_checksums(known: StampTable, table: StampTable) -> None:
    """Copy the known checksums into `table`, for the files whose size and times are the same."""
    same = (known[:, :CHECKSUM] == table[:, :CHECKSUM]).all(axis=1)
    table[same, CHECKSUM] = np.maximum(known[same, CHECKSUM], table[same, CHECKSUM])


def _cache_file(files: FileSet) -> Path:
    name = hashlib.sha256(os.fsencode(files.root) + b"\0" + files.names).hexdigest()[:32]
    return user_cache_path("launcher") / "checksums" / f"{name}.npy"


def _save_in_cache(files: FileSet, table: StampTable) -> None:
    file = _cache_file(files)
    partial = file.with_suffix(f".{uuid.uuid4().hex}.npy")  # other jobs may be at it too
    with suppress(OSError):
        file.parent.mkdir(parents=True, exist_ok=True)
        np.save(partial, table)
        partial.replace(file)


@contextmanager
def _opened(folder: str) -> Iterator[int | None]:
    """Yield a descriptor of the folder, or None if it can't be opened."""
    try:
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    except OSError:
        yield None
        return
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _checksum(root: int | None, name: bytes) -> int:
    checksum = 0
    try:
        with open(os.open(name, os.O_RDONLY, dir_fd=root), "rb", buffering=0) as file:
            while block := file.read(_CHUNK_BYTES):
                checksum = zlib.crc32(block, checksum)
    except OSError:
        return UNKNOWN
    return checksum
