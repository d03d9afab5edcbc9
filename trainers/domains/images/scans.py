"""Long scans of data: their progress, and their results kept in the user's cache folder."""

import hashlib
import logging
import os
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout
from numpy.typing import NDArray
from platformdirs import user_cache_path

from trainers.data.listing import stamp

log = logging.getLogger(__name__)

Arrays = dict[str, NDArray[Any]]

_FORMAT = 4  # raise it when a scan comes to give other arrays
_MIN_SAMPLES = 20_000
_SECONDS_BETWEEN_REPORTS = 5


class Progress:
    """Says nothing of a short scan."""

    def __init__(self, source: Path) -> None:
        self._source, self._reported = source, time.monotonic()

    def __call__(self, done: int, total: int, unit: str) -> None:
        if time.monotonic() - self._reported >= _SECONDS_BETWEEN_REPORTS:
            self._reported = time.monotonic()
            log.info("Scanning %s: %s of %s %s.", self._source, f"{done:,}", f"{total:,}", unit)


def unchanged(paths: Iterable[str | bytes | Path], stamps: NDArray[np.int64]) -> bool:
    return np.array_equal([stamp(os.stat(path)) for path in paths], stamps)


def cached_scan(
    source: Path,
    scan: Callable[[], Arrays],
    is_current: Callable[[Arrays], bool],
    settings: object = None,
) -> Arrays:
    """The arrays of `scan`, which include "labels". No fault of the cache can stop a run."""
    name = hashlib.sha256(os.fsencode(f"{_FORMAT} {source.resolve()} {settings}")).hexdigest()[:32]
    file = user_cache_path("launcher") / "indexes" / f"{name}.npz"
    if arrays := _load(file, is_current):
        return arrays
    with _alone(file.parent.with_name("locks") / name, source):
        if arrays := _load(file, is_current):
            return arrays
        arrays = scan()
        if len(arrays["labels"]) >= _MIN_SAMPLES:
            _save(file, arrays, source)
    return arrays


def _load(file: Path, is_current: Callable[[Arrays], bool]) -> Arrays | None:
    # The archive has checksums, and its readers raise many kinds of error.
    with suppress(Exception), file.open("rb") as stream, np.load(stream) as archive:
        arrays = dict(archive)
        return arrays if is_current(arrays) else None
    return None


def _save(file: Path, arrays: dict[str, Any], source: Path) -> None:
    partial = file.with_suffix(f".{uuid.uuid4().hex}.npz")  # locks may not reach other nodes
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        np.savez(partial, **arrays)
        partial.replace(file)
        log.info("Kept the index of %s in %s.", source, file)
    except OSError as error:
        log.warning(
            "Can't keep the index of %s in %s (%s), so each start scans again. "
            "Set XDG_CACHE_HOME to a folder that can be written.",
            *(source, file.parent, error.strerror),
        )
    finally:
        with suppress(OSError):
            partial.unlink()


@contextmanager
def _alone(path: Path, source: Path) -> Iterator[None]:
    """Other ranks and jobs wait for the first one's result. Without a lock, each scans."""
    # A soft lock would outlive a killed job.
    lock = FileLock(path, fallback_to_soft=False)
    with ExitStack() as stack:
        with suppress(OSError, NotImplementedError):
            try:
                stack.enter_context(lock.acquire(blocking=False))
            except Timeout:
                log.info("Waiting for another process that is scanning %s.", source)
                stack.enter_context(lock)
        yield
