"""Where a job's log lines and prints go: stderr, with a progress bar on a terminal, and a file."""

import logging
import sys
import weakref
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import Any, TextIO

from trainers.monitor.progress_bar import ProgressBar

Status = Callable[[], str]
#: `extra` for the lines that a progress bar replaces.
ROUTINE = {"routine": True}
#: `extra` for the lines that only the file gets, since the command prints them itself.
FILE_ONLY = {"file_only": True}


class JobLog(logging.Handler):
    """Holds lines back from the file until the run folder exists."""

    def __init__(
        self, level: str, rank: int, shown_ranks: Collection[int], modules: Collection[str] = ()
    ) -> None:
        """Only our own loggers and those of the user's `modules` go down to the debug level."""
        super().__init__()
        self._prefix, self._shown = f"[rank {rank}] " if rank else "", rank in shown_ranks
        self._file = f"train.rank{rank}.log" if rank else "train.log"
        self._stream: TextIO | None = None
        self._waiting: list[str] = []
        self._bar: ProgressBar | None = None
        #: The user's own handlers for the terminal. If there are any, they print the lines.
        self.consoles: list[logging.Handler] = []
        self._stamp = logging.Formatter("%(asctime)s %(levelname)s %(message)s")
        logging.root.handlers = [self]
        logging.getLogger("matplotlib").setLevel(logging.ERROR)  # it reports on its font cache
        for library in ("httpx", "httpx2", "alembic"):  # a line for each request or migration
            logging.getLogger(library).setLevel(logging.WARNING)
        logging.root.setLevel(max(logging.INFO, logging.getLevelName(level.upper())))
        for package in ("launcher", "trainers", *modules):
            logging.getLogger(package).setLevel(level.upper())

    def write_to(self, directory: Path) -> None:
        # Held open, so that no line goes to another run that has taken the folder's place.
        self._stream = (directory / self._file).open(
            "a", encoding="utf-8", errors="backslashreplace"
        )
        weakref.finalize(self, self._stream.close)
        self._write_waiting()

    def emit(self, record: logging.LogRecord) -> None:
        self._keep(record)
        replaced = self._bar and hasattr(record, "routine")
        if replaced or hasattr(record, "file_only") or not self._shown:
            return
        if self.consoles:
            self._hand_over(record)
            return
        level = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        with suppress(OSError):
            self._show(_unwrapped(sys.stderr), f"{self._prefix}{level}{record.getMessage()}\n")

    @contextmanager
    def capturing(self, redact: Callable[[str], str]) -> Iterator[None]:
        """Also keep what Python code prints, which includes its warnings."""
        out = _Tee(sys.stdout, "STDOUT", self, redact)
        err = _Tee(sys.stderr, "STDERR", self, redact)
        try:
            with redirect_stdout(out), redirect_stderr(err):
                yield
        finally:
            out.end_line()
            err.end_line()

    @contextmanager
    def progress_bar(self, start: int, total: int) -> Iterator[Callable[[int, Status], None]]:
        """Yields a function to call after each step."""
        terminal = _unwrapped(sys.stderr)
        if not self._shown or self._prefix or not ProgressBar.fits(terminal):
            yield lambda _step, _status: None
            return
        bar = self._bar = ProgressBar(terminal, start, total)
        bar.show(start, str)
        try:
            yield bar.show
        finally:
            self._bar = None
            bar.leave()

    def _hand_over(self, record: logging.LogRecord) -> None:
        for console in (each for each in self.consoles if record.levelno >= each.level):
            if self._bar:
                self._bar.make_way("\n")
            with redirect_stdout(_unwrapped(sys.stdout)), redirect_stderr(_unwrapped(sys.stderr)):
                console.handle(record)

    def _show(self, stream: TextIO, text: str) -> None:
        if self._bar and text and stream.isatty():
            self._bar.make_way(text)
        stream.write(text)

    def _keep(self, record: logging.LogRecord) -> None:
        if self._shown or not self._prefix:
            # A full disk must not end the run from inside a log call.
            with suppress(OSError):
                self._waiting.append(self._stamp.format(record) + "\n")
                self._write_waiting()

    def _write_waiting(self) -> None:
        if self._stream and self._waiting:
            lines, self._waiting = self._waiting, []
            self._stream.writelines(lines)
            self._stream.flush()


class _Tee:
    """Stands in for a stream, and gives the log a copy of each line."""

    def __init__(
        self, stream: TextIO, label: str, log: JobLog, redact: Callable[[str], str]
    ) -> None:
        self.stream, self._label, self._log, self._redact = stream, label, log, redact
        self._line = ""

    def write(self, text: str) -> int:
        *lines, rest = (self._line + text).split("\n")
        self._line = _last_drawing(rest)
        for line in lines:
            message = self._redact(_last_drawing(line).rstrip("\r"))
            self._log._keep(logging.makeLogRecord({"msg": message, "levelname": self._label}))
        # In a sweep and on Slurm, the stream is a file too.
        self._log._show(self.stream, self._redact(text))
        return len(text)

    def writelines(self, lines: Iterator[str]) -> None:
        self.write("".join(lines))

    def end_line(self) -> None:
        if self._line:
            with suppress(OSError):
                self.write("\n")

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


def _unwrapped(stream: TextIO) -> TextIO:
    return stream.stream if isinstance(stream, _Tee) else stream


def _last_drawing(line: str) -> str:
    """A bar such as tqdm's draws its line again after each carriage return."""
    return line[line.rstrip("\r").rfind("\r") + 1 :]
