"""The lock that lets only one launch at a time use the folder of a run or a sweep."""

import errno
import fcntl
import os
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Self

from launcher.errors import ConfigError
from launcher.runs.stop_request import StopFile

# The processes of a job that was just killed may need a moment to go.
_SECONDS_TO_WAIT = 1
#: The file that is locked while a folder is copied to or from `remote_dir`.
TRANSFER_LOCK = ".remote.lock"


class FolderLock:
    """A held lock on the folder of a run or a sweep."""

    def __init__(self, folder: Path, held: AbstractContextManager[object], stop: StopFile) -> None:
        self._folder, self._held = folder, held
        #: Has the request of a `launcher stop` that has found this lock held.
        self.stop_file = stop
        self._locked_file = os.stat(folder / ".lock")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._held.__exit__(None, None, None)

    @property
    def problem(self) -> str | None:
        """A message if the folder was deleted or moved, since its path may now be another run's."""
        try:
            if os.path.samestat(self._locked_file, os.stat(self._folder / ".lock")):
                return None
        except FileNotFoundError:
            pass
        except OSError:  # a file server that doesn't answer says nothing about the folder
            return None
        return f"{self._folder} was deleted or moved while it was in use, so this launch stops."


def lock_folder(folder: Path) -> FolderLock:
    """Lock a folder, until the lock's `with` block ends, it is dropped, or this process dies."""
    from filelock import FileLock, Timeout  # slow to import, and checks don't need it

    # This is the kernel's lock. A lock that consists of a file would outlive a killed job.
    lock = FileLock(folder / ".lock", thread_local=False, preserve_lock_file=True)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        stop_file = StopFile(folder)
        return FolderLock(folder, lock.acquire(_SECONDS_TO_WAIT), stop_file)
    except Timeout as error:
        raise ConfigError(
            f"output_dir: {folder} is in use by a running job. Wait for it, stop it, "
            "or choose another output_dir."
        ) from error
    except OSError as error:
        if error.errno in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            raise ConfigError(
                f"output_dir: the file system of {folder} has no locks, so two jobs could write "
                "to one run. Choose a folder elsewhere, or mount it with locks (Lustre: -o flock)."
            ) from error
        raise ConfigError(f"output_dir: can't write to {folder}: {error.strerror}.") from error


def may_be_locked(folder: Path, name: str = ".lock") -> bool:
    """Return whether a launch may hold the folder's lock, without writing to the folder."""
    try:
        with (folder / name).open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, FileNotFoundError)
    return False
