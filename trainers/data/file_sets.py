"""The files that a run's data comes from. Imports no torch."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from trainers.data.listing import Listing

_CHUNK_BYTES = 2**20


@dataclass(frozen=True)
class FileSet:
    root: str
    #: Paths that are absolute or start from the root, each followed by a NUL.
    names: bytes
    #: Whether the task's fingerprint covers what they say, as it does for a table or a list.
    parsed: bool = False
    #: Any other path below the root that matches this regular expression would be data too.
    pattern: str = ""

    @classmethod
    def of(cls, root: Path | str, names: Iterable[str], parsed: bool = False) -> "FileSet":
        joined = bytearray()
        for name in names:
            joined += os.fsencode(name) + b"\0"
        return cls(os.path.abspath(root), bytes(joined), parsed)

    @classmethod
    def table(cls, file: Path | str) -> "FileSet":
        return cls.of(Path(file).parent, [Path(file).name], parsed=True)

    @classmethod
    def at(cls, path: Path) -> "FileSet":
        """One file, or all that are below a folder."""
        if not path.is_dir():
            return cls.of(path.parent, [path.name])
        return replace(cls.of(path, Listing(path).files()), pattern="(?s).+")

    def __len__(self) -> int:
        return self.names.count(0)

    def __iter__(self) -> Iterator[bytes]:
        """A chunk at a time, since a list of millions of names would take gigabytes."""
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
