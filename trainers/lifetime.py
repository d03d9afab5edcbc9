"""Ties a child process's life to its parent's."""

import os
import signal
import threading
import time


def die_with(parent: int) -> None:
    """Kill this process as soon as `parent` is gone, even if that was by SIGKILL."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.1)
        os.kill(os.getpid(), signal.SIGKILL)

    threading.Thread(target=watch, name="die-with-parent", daemon=True).start()
