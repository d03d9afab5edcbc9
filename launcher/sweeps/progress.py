"""What a sweep shows on stderr: a line for each job that ends, and on a terminal a live table."""

import sys
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Self

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Column, Table
from rich.text import Text

from launcher.config.tree import select
from launcher.job.job import Job
from launcher.results.rows import latest_record
from launcher.runs.rungs import rung_step

_SECONDS_BETWEEN_DRAWINGS = 0.5
#: A narrower terminal gets no bars, and no loss.
_WIDE = 100
_BAR_WIDTH, _MIN_NAME_WIDTH = 16, 8


def say(line: str) -> None:
    """Print a line of progress. A closed stderr must not end the sweep."""
    with suppress(OSError):
        print(line, file=sys.stderr)


@dataclass
class _Pace:
    """Estimates a job's time left from the steps that it has been seen to take."""

    step: int
    seen_at: float = 0.0
    #: The step and the time of the first change. What came before includes the job's start.
    first: tuple[int, float] | None = None

    def seconds_left(self, step: int, last_step: int) -> float | None:
        now = time.monotonic()
        if step < self.step:  # it was restarted from a checkpoint
            self.step, self.first = step, None
        elif step > self.step:
            self.step, self.seen_at, self.first = step, now, self.first or (step, now)
        if not self.first or step == self.first[0]:
            return None
        each = (self.seen_at - self.first[1]) / (step - self.first[0])
        return max(0.0, (last_step - step) * each - (now - self.seen_at))


class ProgressDisplay:
    """Shows the progress of a sweep, whose jobs are counted anew in each stage of halving."""

    def __init__(self) -> None:
        self._stage, self._total, self._next_drawing = "", 0, 0.0
        self._ended: Counter[str] = Counter()
        self._paces: dict[str, _Pace] = {}  # by the job's id
        self._console = Console(stderr=True)
        # The table of results goes to stdout, which may be a file.
        self._live = Live(
            console=self._console, transient=True, auto_refresh=False, redirect_stdout=False
        )

    def __enter__(self) -> Self:
        if sys.stderr.isatty() and not self._console.is_dumb_terminal:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        with suppress(OSError):  # the terminal may have closed
            self._live.stop()

    def set_stage(self, stage: str, total: int) -> None:
        self._total = total
        if stage != self._stage:
            self._stage, self._ended = stage, Counter()
            say(f"{stage}: {total} job(s)")

    def ended(self, job: Job, status: str, detail: str = "") -> None:
        self._ended[status] += 1
        self._paces.pop(job.id, None)
        self._next_drawing = 0.0
        count = f"[{self._ended.total()}/{self._total}]"
        say(f"{count} {status:<11} {job.directory.name}  {detail}".rstrip())

    def draw(self, running: Callable[[], Sequence[Job]]) -> None:
        """Draw the table of the running jobs, unless that was done a moment ago."""
        began = time.monotonic()
        if not self._live.is_started or began < self._next_drawing:
            return
        jobs = running()
        shown = jobs[: max(1, self._console.height - 4)]
        counts = {"running": len(jobs), "waiting": self._total - self._ended.total() - len(jobs)}
        summary = ", ".join(f"{n} {what}" for what, n in (counts | self._ended).items() if n > 0)
        lines = [f"and {len(jobs) - len(shown)} more"] if len(jobs) > len(shown) else []
        lines.append(f"{self._stage}: {summary}" if self._stage else summary)
        footer = [Text(line, "dim", no_wrap=True, overflow="ellipsis") for line in lines]
        with suppress(OSError):
            self._live.update(
                Group(*([self._table(shown)] if shown else []), *footer), refresh=True
            )
        # Reading many records from a file server is slow, and must not hold up the sweep.
        now = time.monotonic()
        self._next_drawing = now + max(_SECONDS_BETWEEN_DRAWINGS, 10 * (now - began))

    def _table(self, jobs: Sequence[Job]) -> Table:
        rows = [self._row(job) for job in jobs]
        is_wide = self._console.width >= _WIDE
        names = ["step", "loss", "score", "left"] if is_wide else ["step", "score", "left"]
        widths = {x: max(len(x), *(len(row.cells.get(x, "")) for row in rows)) for x in names}
        # Only the jobs' names are cut to fit, and never a number.
        taken = sum(width + 2 for width in widths.values()) + (_BAR_WIDTH + 2 if is_wide else 0)
        room = max(_MIN_NAME_WIDTH, self._console.width - taken)
        table = Table(Column("job", no_wrap=True, max_width=room), box=None, pad_edge=False)
        if is_wide:
            table.add_column(width=_BAR_WIDTH)
        for name, width in widths.items():
            table.add_column(name, justify="right", no_wrap=True, width=width)
        for job, row in zip(jobs, rows, strict=True):
            bar = [ProgressBar(1, row.share)] if is_wide else []
            cells = (row.cells.get(name, "") for name in names)
            table.add_row(Text(job.directory.name), *bar, *cells)
        return table

    def _row(self, job: Job) -> "_Row":
        record = latest_record(job.directory)
        if record["status"] != "running":
            has_ended = record.get("launch") == job.id
            return _Row({"step": "ending" if has_ended else "starting"}, float(has_ended))
        step, metrics = record.get("step") or 0, record.get("metrics", {})
        row = _Row({"step": str(step)})
        for column, name in (("loss", "train/loss"), ("score", select(record, "objective.name"))):
            if name in metrics:
                row.cells[column] = "nan" if metrics[name] is None else f"{metrics[name]:.4g}"
        if "timeline" in record:  # the length of another program's job is not known
            last = rung_step(record, job.rung) if job.rung else record["timeline"]["total_steps"]
            row.cells["step"], row.share = f"{step}/{last}", step / max(1, last)
            left = self._paces.setdefault(job.id, _Pace(step)).seconds_left(step, last)
            row.cells["left"] = "" if left is None else str(timedelta(seconds=round(left)))
        return row


@dataclass
class _Row:
    """A running job's cells by column, and the share of its steps that it has taken."""

    cells: dict[str, str]
    share: float = 0.0
