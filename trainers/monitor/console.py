"""What a job shows while it runs: its log lines and a progress bar.

Log lines and prints go to stderr, and to train.log in the run's folder.
"""

import logging
import math
import sys
import time
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, TextIO

from rich import progress
from rich.console import Console

from trainers.duration import Timeline
from trainers.system import heartbeat

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_DRAWINGS = 0.25
_CLEAR_LINE = "\r\x1b[K"
StatusText = Callable[[], str]
#: `extra` for the lines that a progress bar replaces.
ROUTINE = {"routine": True}
#: `extra` for the lines that only the file gets, since the command prints them itself.
FILE_ONLY = {"file_only": True}
#: `extra` for the short form of a line that the file has in full.
_CONSOLE_ONLY = {"console_only": True}
#: The most scores in a line on the console, besides those that the task has chosen.
_MAX_SHOWN_SCORES = 5


class ProgressBar:
    """A progress bar on a terminal's last line, which hides when other text is written.

    It is drawn only between steps. Rich's own live display would draw over a debugger's prompt.
    """

    def __init__(self, terminal: TextIO, start: int, total: int) -> None:
        self._terminal, self._console = terminal, Console(file=terminal)
        self._bar = progress.Progress(
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TimeRemainingColumn(),
            progress.TextColumn("{task.description}", markup=False),
            console=self._console,
        )
        self._task = self._bar.add_task("", total=total, completed=start)
        self._drawn_at: float | None = None  # None while the bar is hidden
        self._line_is_free = True

    @staticmethod
    def is_supported(stream: TextIO) -> bool:
        return stream.isatty() and not Console(file=stream).is_dumb_terminal

    def show(self, step: int, status: StatusText) -> None:
        self._bar.update(self._task, completed=step)
        due = (
            self._drawn_at is None or time.monotonic() - self._drawn_at >= _SECONDS_BETWEEN_DRAWINGS
        )
        if self._line_is_free and (due or self._bar.finished):
            self._bar.update(self._task, description=status())
            self._draw()

    def hide_for(self, text: str) -> None:
        """Erase the bar before `text` is written to the terminal. It comes back below the text."""
        if self._drawn_at is not None:
            self._write(_CLEAR_LINE)
        self._drawn_at, self._line_is_free = None, text.endswith("\n")

    def close(self) -> None:
        """Draw the bar a last time, and leave it on the screen."""
        self._draw(end="\n")

    def _draw(self, end: str = "") -> None:
        with suppress(OSError):
            with self._console.capture() as captured:
                self._console.print(self._bar)
            line = captured.get().partition("\n")[0] + end
            self._write(_CLEAR_LINE + line if self._line_is_free else line)
        self._drawn_at = time.monotonic()

    def _write(self, text: str) -> None:
        with suppress(OSError):  # the terminal may have closed
            self._terminal.write(text)
            self._terminal.flush()


class JobLog(logging.Handler):
    """The logging handler of one rank.

    It buffers the file's lines until the run's folder exists.
    """

    def __init__(
        self, level: str, rank: int, shown_ranks: Collection[int], modules: Collection[str] = ()
    ) -> None:
        """Replace the root logger's handlers.

        Only our own loggers and those of the user's `modules` go down to the debug level.
        """
        super().__init__()
        self._is_main, self._shown = rank == 0, rank in shown_ranks
        self._prefix = f"[rank {rank}] " if rank else ""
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
        """Open the log file in this folder, and write the buffered lines."""
        # Held open, so that no line goes to another run that has taken the folder's place.
        self._stream = (directory / self._file).open(
            "a", encoding="utf-8", errors="backslashreplace"
        )
        weakref.finalize(self, self._stream.close)
        self._write_waiting()

    def emit(self, record: logging.LogRecord) -> None:
        heartbeat.note_output()
        if not hasattr(record, "console_only"):
            self._write_to_file(record)
        replaced = self._bar and hasattr(record, "routine")
        if replaced or hasattr(record, "file_only") or not self._shown:
            return
        if self.consoles:
            self._pass_to_consoles(record)
            return
        level = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        with suppress(OSError):
            self._show(_unwrapped(sys.stderr), f"{self._prefix}{level}{record.getMessage()}\n")

    @contextmanager
    def capturing(self, redact: Callable[[str], str]) -> Iterator[None]:
        """Copy what Python code prints, which includes its warnings, to the log file."""
        out = _Tee(sys.stdout, "STDOUT", self, redact)
        err = _Tee(sys.stderr, "STDERR", self, redact)
        try:
            with redirect_stdout(out), redirect_stderr(err):
                yield
        finally:
            out.end_line()
            err.end_line()

    @contextmanager
    def progress_bar(self, start: int, total: int) -> Iterator[Callable[[int, StatusText], None]]:
        """Show a progress bar on a terminal, and yield the function to call after each step."""
        terminal = _unwrapped(sys.stderr)
        if not self._shown or not self._is_main or not ProgressBar.is_supported(terminal):
            yield lambda _step, _status: None
            return
        bar = self._bar = ProgressBar(terminal, start, total)
        bar.show(start, str)
        try:
            yield bar.show
        finally:
            self._bar = None
            bar.close()

    def _pass_to_consoles(self, record: logging.LogRecord) -> None:
        for console in (each for each in self.consoles if record.levelno >= each.level):
            if self._bar:
                self._bar.hide_for("\n")
            with redirect_stdout(_unwrapped(sys.stdout)), redirect_stderr(_unwrapped(sys.stderr)):
                console.handle(record)

    def _show(self, stream: TextIO, text: str) -> None:
        if self._bar and text and stream.isatty():
            self._bar.hide_for(text)
        stream.write(text)

    def _write_to_file(self, record: logging.LogRecord) -> None:
        if self._shown or self._is_main:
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
    """Wraps stdout or stderr, and gives the log a copy of each line."""

    def __init__(
        self, stream: TextIO, label: str, log: JobLog, redact: Callable[[str], str]
    ) -> None:
        self.stream, self._label, self._log, self._redact = stream, label, log, redact
        self._line = ""

    def write(self, text: str) -> int:
        heartbeat.note_output()
        *lines, rest = (self._line + text).split("\n")
        self._line = _after_last_return(rest)
        for line in lines:
            message = self._redact(_after_last_return(line).rstrip("\r"))
            self._log._write_to_file(
                logging.makeLogRecord({"msg": message, "levelname": self._label})
            )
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


def _after_last_return(line: str) -> str:
    """Return the final state of a line that a bar such as tqdm's redraws with carriage returns."""
    return line[line.rstrip("\r").rfind("\r") + 1 :]


def training_line(step: int, timeline: Timeline, values: Mapping[str, float]) -> str:
    """Return the log line for the training metrics of a step."""
    position = timeline.position(step, int(values.get("tokens", 0)))
    left = timedelta(seconds=round((timeline.total_steps - position) * values["time/step"]))
    parts = [f"step {step}/{step + timeline.total_steps - position}"]
    if timeline.epoch_steps:  # a stream may have no length
        epoch = math.ceil(step / timeline.epoch_steps)
        epochs = math.ceil(timeline.total_steps / timeline.epoch_steps)
        parts.insert(0, f"epoch {epoch}/{epochs}")
    for name, value in values.items():
        if name.startswith("time/"):
            parts.append(f"{name} {value:.3g}s")
        elif name in ("samples_per_second", "tokens_per_second"):
            parts.append(f"{value:.0f} {name.removesuffix('_per_second')}/s")
        elif name.startswith("memory/") or name == "amp/scale":
            parts.append(f"{name} {round(value, 1):.10g}")
        elif name != "train/skipped" or value:
            parts.append(f"{name.removeprefix('train/')} {value:.4g}")
    return "  ".join([*parts, f"eta {left}"])


def _scores_line(step: int, scores: Mapping[str, float]) -> str:
    return "  ".join([f"step {step}", *(f"{name} {value:.4f}" for name, value in scores.items())])


def log_scores(
    step: int, scores: Mapping[str, float], objective: str, chosen: Collection[str]
) -> None:
    """Log every score to the file, and show only the objective and a few others.

    Args:
        step: The step at which the scores were taken.
        scores: The scores by name, such as "val/loss".
        objective: The name of the run's objective, which is shown first.
        chosen: The task's other scores to show, without their split. If this is empty, the first
            few are shown.
    """

    def is_shown(name: str) -> bool:
        split, _, score = name.partition("/")
        is_of_the_task = split in ("val", "test")
        return not chosen or not is_of_the_task or score in chosen or name == objective

    names = sorted(filter(is_shown, scores), key=lambda name: name != objective)
    shown = {name: scores[name] for name in names[: len(chosen) + _MAX_SHOWN_SCORES]}
    log.info(_scores_line(step, scores), extra=FILE_ONLY)
    if shown:
        log.info(_scores_line(step, shown), extra=_CONSOLE_ONLY)


def status_line(metrics: Mapping[str, float]) -> str:
    """Return the text that the progress bar shows beside itself."""
    formats = {"train/loss": "loss {:.4g}", "lr": "lr {:.3g}", "samples_per_second": "{:.0f}/s"}
    return "  ".join(
        form.format(metrics[name]) for name, form in formats.items() if name in metrics
    )
