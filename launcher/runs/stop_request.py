"""How `launcher stop` reaches a job or a sweep: through a file in its folder.

That works from any machine that shares the folder, and needs no process ids.
"""

import os
import time
from contextlib import suppress
from pathlib import Path

from trainers.system.atomic_write import replace_file

_FILE = ".stop"
_SECONDS_BETWEEN_LOOKS = 0.5


def request_stop(folder: Path) -> None:
    """Ask the launches that use this folder now to stop. Later ones ignore the request."""
    replace_file(folder / _FILE, os.urandom(16).hex().encode())


class StopFile:
    """Notices a request that is made after this object was. It may be sent to another machine."""

    def __init__(self, folder: Path) -> None:
        self._file = folder.absolute() / _FILE
        self._stale, self._is_requested, self._last_look = self._read(), False, 0.0

    def is_requested(self, look_now: bool = False) -> bool:
        """Return whether there is a request. To spare the file server, this looks only so often."""
        is_due = look_now or abs(time.time() - self._last_look) > _SECONDS_BETWEEN_LOOKS
        if is_due and not self._is_requested:
            self._last_look = time.time()
            self._is_requested = self._read() not in (None, self._stale)
        return self._is_requested

    def _read(self) -> bytes | None:
        with suppress(OSError):
            return self._file.read_bytes()
        return None
