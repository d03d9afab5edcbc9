"""Temporary signal handlers and an immediate exit, for the launcher's processes."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

from trainers.system.signals import handled_signals


@contextmanager
def on_signals(action: Callable[[int], None], numbers: Sequence[int] = ()) -> Iterator[None]:
    """Call `action` on these signals for a while. The default is those that stop a run."""
    numbers = numbers or handled_signals()
    in_main = threading.current_thread() is threading.main_thread()
    before = {n: signal.signal(n, lambda got, _: action(got)) for n in numbers if in_main}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def exit_now(code: int) -> None:
    """Exit without waiting for loader workers and threads, which may hang after a failure."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError):
            stream.flush()
    os._exit(code)
