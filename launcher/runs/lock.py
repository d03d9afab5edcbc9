"""One launch at a time in a folder."""

import fcntl
import time
from contextlib import suppress
from pathlib import Path
from typing import IO

from launcher.errors import ConfigError

_ATTEMPTS = 20


def lock_folder(folder: Path) -> IO[bytes]:
    """Locked until the file is closed or this process dies. Children don't inherit the lock."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / ".lock").open("ab")
    except OSError as error:
        raise ConfigError(f"output_dir: can't write to {folder}: {error.strerror}.") from error
    # The processes of a job that was just killed may need a moment to go.
    for _ in range(_ATTEMPTS):
        with suppress(BlockingIOError, PermissionError):
            fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return lock
        time.sleep(0.05)
    lock.close()
    raise ConfigError(
        f"output_dir: {folder} is in use by a running job. Wait for it, stop it, "
        "or choose another output_dir."
    )
