"""Gets the Python stacks of a stuck rank and of its loader workers, from outside."""

import os
import re
import time
from contextlib import suppress
from itertools import pairwise
from traceback import FrameSummary, format_list
from typing import NamedTuple

import psutil

from trainers.system.heartbeat import STACK_SIGNAL

_SECONDS_TO_ANSWER = 5
_SHOWN_FRAMES = 10
_THREAD = re.compile(r"^(?:Current thread|Thread) 0x.*\n", re.M)
_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.M)
_READER = re.compile(r"^Reader (\d+): (.*)$", re.M)
#: The modules of pdb and all debuggers that build on it, and those of editors' debuggers.
_DEBUGGERS = ("bdb.py", "pydevd.py")
#: A background thread that is in one of these files has nothing to do.
_IDLE_IN = ("/threading.py", "/selectors.py", "/system/heartbeat.py", "/system/signals.py")

Frames = list[FrameSummary]  # the outermost first


class Stuck(NamedTuple):
    """A process that makes no progress."""

    name: str
    threads: list[Frames]  # the main one first; empty if the process didn't answer
    was_suspended: bool = False

    @property
    def frames(self) -> Frames:
        return self.threads[0] if self.threads else []

    @property
    def is_in_debugger(self) -> bool:
        return any(os.path.basename(frame.filename) in _DEBUGGERS for frame in self.frames)

    @property
    def waits_for_file_lock(self) -> bool:
        return any("/filelock/" in frame.filename for frame in self.frames)

    @property
    def place(self) -> str:
        """The process's name, and where it is."""
        if not self.frames:
            return f"{self.name}, which doesn't answer a signal,"
        frame = self.frames[-1]
        state = "suspended in" if self.was_suspended else "in"
        return f"{self.name}, {state} {frame.name} at {frame.filename}:{frame.lineno},"

    def format(self) -> str:
        """Return the stacks of the main thread, and of any others that are at work."""
        others = [x for x in self.threads[1:] if x and not x[-1].filename.endswith(_IDLE_IN)]
        stacks = [(f"another thread of {self.name}", frames) for frames in others]
        return "".join(
            f"Stack of {owner} (most recent call last):\n"
            + "".join(format_list(frames[-_SHOWN_FRAMES:]))
            for owner, frames in [*stacks, (self.name, self.frames)]
            if frames
        )


def stuck_in_rank(pid: int, name: str, file: int) -> list[Stuck]:
    """Return the loader workers that a rank waits for, or else the rank itself.

    `file` is the descriptor of the file to which these processes append their stacks.
    """
    try:
        process = psutil.Process(pid)
        children = process.children()
    except psutil.NoSuchProcess:
        return []
    rank = _ask(process, name, file)
    waits_for_data = any(
        frame.filename.endswith("/torch/utils/data/dataloader.py") or frame.name == "in_fork"
        for frame in rank.frames
    )
    if rank.was_suspended or not waits_for_data:
        return [rank]
    names = {int(number): reader for number, reader in _READER.findall(_read(file, 0))}
    readers = [_ask(x, f"{names[x.pid]} of {name}", file) for x in children if x.pid in names]
    return [x for x in readers if x.was_suspended or not _awaits_request(x.frames)] or [rank]


def _awaits_request(frames: Frames) -> bool:
    """Return whether this is the stack of a loader worker that has nothing to read."""
    return any(
        (outer.name, inner.name) == ("_worker_loop", "get") for outer, inner in pairwise(frames)
    )


def _ask(process: psutil.Process, name: str, file: int) -> Stuck:
    start, was_suspended = os.fstat(file).st_size, False
    with suppress(psutil.NoSuchProcess):
        was_suspended = process.status() == psutil.STATUS_STOPPED
        process.send_signal(STACK_SIGNAL)
        process.resume()
    text, deadline = "", time.monotonic() + _SECONDS_TO_ANSWER
    while time.monotonic() < deadline:
        time.sleep(0.1)
        before, text = text, _read(file, start)
        if text and text == before:
            break
    # faulthandler lists the newest thread first, and in each the innermost frame first.
    threads = [
        [
            FrameSummary(_unescaped(path), int(line), _unescaped(function))
            for path, line, function in reversed(_FRAME.findall(part))
        ]
        for part in reversed(_THREAD.split(text)[1:])
    ]
    return Stuck(name, threads, was_suspended)


def _read(file: int, start: int) -> str:
    return os.pread(file, os.fstat(file).st_size - start, start).decode("latin-1")


def _unescaped(text: str) -> str:
    return text.encode("latin-1").decode("unicode_escape", errors="replace")
