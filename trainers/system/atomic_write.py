"""Writes that survive a crash."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from trainers.system import heartbeat


def sync(file_or_folder: Path) -> None:
    descriptor = os.open(file_or_folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
    heartbeat.beat()  # a slow disk shows no other sign of progress


def partial_path(path: Path) -> Path:
    """Return the hidden name that a file or a folder has while it is not whole."""
    return path.with_name(f".{path.name}.partial")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a file to write, which then replaces `path`. A crash leaves the old or the new one."""
    partial = partial_path(path)
    try:
        yield partial
        sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    sync(path.parent)


def replace_file(path: Path, data: bytes) -> None:
    """Write the file as a whole or not at all."""
    with replacing(path) as partial:
        partial.write_bytes(data)
