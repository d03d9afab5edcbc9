"""Ties a child process's life to its parent's."""

import multiprocessing
import os
import signal
import threading


def die_with_parent() -> None:
    """Kill this process as soon as the one that started it is gone, even by SIGKILL."""
    parent, forker = multiprocessing.parent_process(), os.getppid()
    assert parent is not None

    def watch() -> None:
        # Siblings can keep the parent's pipe open, and a fork server can outlive its client.
        while parent.is_alive() and os.getppid() == forker:
            parent.join(timeout=0.1)
        os.kill(os.getpid(), signal.SIGKILL)

    threading.Thread(target=watch, name="die-with-parent", daemon=True).start()
