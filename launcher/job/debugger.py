"""Lets a job's code stop in pdb, at a `breakpoint()` or after an error."""

import mmap
import signal
import sys
import traceback
from bdb import BdbQuit
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from trainers.errors import InputError
from trainers.system.signals import StopRequest


class Prompt:
    """A flag, shared by a forked job and its parent, that is set while the job is in a debugger."""

    def __init__(self) -> None:
        self._shared = mmap.mmap(-1, 1)

    @property
    def is_open(self) -> bool:
        return bool(self._shared[0])

    def connect(self) -> None:
        """Give the job's process the terminal's input. Call this in that process."""
        with suppress(OSError):  # multiprocessing has put /dev/null in its place
            sys.stdin = open(0, closefd=False)  # noqa: SIM115
        self.take_ctrl_c()

    def take_ctrl_c(self) -> None:
        """Let Ctrl-C clear the line at a prompt, and stop the run again after `continue`."""
        import pdb

        # Every prompt passes through here, also those of pdb.set_trace() and of ipdb.
        interaction = pdb.Pdb.interaction

        def interact(debugger: Any, *arguments: Any) -> None:
            debugger.nosigint = True
            handler, was_open = signal.getsignal(signal.SIGINT), self._shared[0]
            self._shared[0] = 1
            _handle_ctrl_c(signal.default_int_handler)
            try:
                interaction(debugger, *arguments)
            finally:
                _handle_ctrl_c(handler)
                self._shared[0] = was_open

        pdb.Pdb.interaction = interact  # type: ignore[method-assign, assignment]


@contextmanager
def debugging_errors() -> Iterator[None]:
    """Open pdb where an error was raised. Bad input needs none, since its message says all."""
    import pdb

    Prompt().take_ctrl_c()
    try:
        yield
    except (Exception, KeyboardInterrupt) as error:
        cause: BaseException = error
        while isinstance(cause, InputError) and cause.__cause__:
            cause = cause.__cause__
        if not isinstance(cause, InputError | BdbQuit):
            traceback.print_exception(cause)
            pdb.post_mortem(cause.__traceback__)
        raise


def raise_on_second_ctrl_c(stop: StopRequest) -> None:
    """Let a second Ctrl-C raise, so that the debugger shows where a job hangs."""

    def note(number: int, _frame: object) -> None:
        if stop.signal:
            raise KeyboardInterrupt
        stop.signal = number

    signal.signal(signal.SIGINT, note)


def _handle_ctrl_c(handler: Any) -> None:
    with suppress(ValueError):  # in another thread, such as autograd's
        signal.signal(signal.SIGINT, handler)
