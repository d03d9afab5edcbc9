"""How a process ends: on a signal that asks it to save and stop, or with its parent."""

import ctypes
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP)
_PR_SET_PDEATHSIG = 1


def handled_signals() -> list[signal.Signals]:
    """Return the stop signals to handle. Under nohup, SIGHUP is not one of them."""
    nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [number for number in STOP_SIGNALS if not (nohup and number == signal.SIGHUP)]


def handle_stop_signals(handler: Callable[[int, Any], None] | signal.Handlers) -> None:
    for number in handled_signals():
        signal.signal(number, handler)


class StopRequest:
    """Notes the first stop signal, for the loop to act on at the end of its step."""

    def __init__(self) -> None:
        self.signal = 0

    def listen(self) -> None:
        handle_stop_signals(self._note)

    def _note(self, number: int, _frame: object) -> None:
        self.signal = self.signal or number


@contextmanager
def stop_signals_blocked() -> Iterator[None]:
    """Delay stop signals. Processes started meanwhile inherit the block."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def die_with_parent() -> None:
    """Kill this process as soon as the one that started it is gone, even by SIGKILL."""
    # After a bare os.fork(), multiprocessing knows of no parent, or only of the grandparent.
    parent, forker = multiprocessing.parent_process(), os.getppid()
    if sys.platform == "linux":  # unlike the thread below, this works while C code holds the GIL
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)

    def watch() -> None:
        # Siblings can keep the parent's pipe open, and a fork server can outlive its client.
        while os.getppid() == forker and (parent is None or parent.is_alive()):
            if parent:
                parent.join(timeout=0.1)
            else:
                time.sleep(0.1)
        os.kill(os.getpid(), signal.SIGKILL)

    threading.Thread(target=watch, name="die-with-parent", daemon=True).start()
