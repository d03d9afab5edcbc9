"""Passes all that a job writes to descriptors 1 and 2 through a process that masks it.

That covers subprocesses and C libraries. The filter is a process of its own, so that the last
output of a job that crashes still arrives.
"""

import json
import os
import signal
import socket
import subprocess
import sys
import termios
import tty
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path

from launcher import masking
from trainers.system.signals import STOP_SIGNALS


class MaskedOutput:
    """Starts the filter, which writes to `log`, or else to this process's stdout and stderr."""

    def __init__(self, masks: Mapping[str, str], log: Path | None = None) -> None:
        if log:
            targets = [os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)]
        elif os.path.sameopenfile(1, 2):  # one channel keeps the order of the two streams
            targets = [os.dup(1)]
        else:
            targets = [os.dup(1), os.dup(2)]
        sources, inputs = zip(*map(_channel_like, targets), strict=True)
        ends = [Connection(descriptor, readable=False) for descriptor in inputs]
        #: The job's stdout and stderr. Unlike bare descriptors, these can be sent to its process.
        self.streams = [ends[0], ends[-1]]
        self._control, theirs = socket.socketpair()
        # The filter inherits the blocked signals, and so outlives one that goes to the whole job.
        before = signal.pthread_sigmask(signal.SIG_BLOCK, [*STOP_SIGNALS, signal.SIGUSR2])
        try:
            self._filter = subprocess.Popen(
                [sys.executable, "-I", "-S", masking.__file__],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                pass_fds=[*sources, *targets],
                start_new_session=True,
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)
            theirs.close()
            for descriptor in (*sources, *targets):
                os.close(descriptor)
        request = {"masks": masks, "channels": list(zip(sources, targets, strict=True))}
        self._control.sendall(json.dumps(request).encode() + b"\n")

    def close(self) -> None:
        """Wait until all that has been written so far has arrived."""
        for stream in self.streams:
            stream.close()
        with self._control, suppress(OSError):
            self._control.shutdown(socket.SHUT_WR)
            self._control.recv(1)
        # The filter runs on while a process that the job has left behind may still write.
        with suppress(subprocess.TimeoutExpired):
            self._filter.wait(0.1)


def write_to(streams: Sequence[Connection]) -> None:
    """Make these streams this process's stdout and stderr."""
    for descriptor, stream in enumerate(streams, start=1):
        os.dup2(stream.fileno(), descriptor)


@contextmanager
def masked_here(masks: Mapping[str, str]) -> Iterator[None]:
    """Mask this process's own output for a while."""
    originals = [Connection(os.dup(descriptor), readable=False) for descriptor in (1, 2)]
    output = MaskedOutput(masks)
    write_to(output.streams)
    try:
        yield
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        write_to(originals)
        output.close()


def _channel_like(target: int) -> tuple[int, int]:
    """Return the reading and writing ends of a pipe, or of a pty if `target` is a terminal."""
    if not os.isatty(target):
        return os.pipe()
    reader, writer = os.openpty()
    tty.setraw(writer)  # the real terminal translates the line ends
    termios.tcsetwinsize(writer, termios.tcgetwinsize(target))
    return reader, writer
