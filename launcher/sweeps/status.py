"""A sweep's progress on stderr: a line for each job that ends, and a live table on a terminal."""

import sys
import time
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from typing import Self

from rich.console import Console
from rich.live import Live
from rich.table import Table
from rich.text import Text

from launcher.errors import ConfigError
from launcher.job.job import Job
from launcher.runs.folder import Record, RunFolder


class Status:
    def __init__(self, total: int) -> None:
        self._total, self._drawn = total, 0.0
        self._ended: Counter[str] = Counter()
        self._live = Live(console=Console(stderr=True), transient=True, auto_refresh=False)

    def __enter__(self) -> Self:
        if sys.stderr.isatty():
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._live.stop()

    def ended(self, job: Job, status: str, detail: str = "") -> None:
        self._ended[status] += 1
        count = f"[{self._ended.total()}/{self._total}]"
        with suppress(OSError):
            print(f"{count} {status:<11} {job.directory.name}  {detail}".rstrip(), file=sys.stderr)

    def draw(self, active: Collection[Job]) -> None:
        if not self._live.is_started or time.monotonic() - self._drawn < 0.5:
            return
        self._drawn = time.monotonic()
        counts = ", ".join(f"{count} {status}" for status, count in self._ended.items())
        left = self._total - self._ended.total()
        table = Table("running", "step", "loss", "objective", box=None, caption_justify="left")
        table.caption = f"{left} to go" + (f"; {counts}" if counts else "")
        for job in list(active)[:100]:
            if (record := _record(job)).get("launch") == job.id:
                scores = (
                    record["metrics"].get(n) for n in ("train/loss", record["objective"]["name"])
                )
                table.add_row(
                    Text(job.directory.name),
                    f"{record['step']}/{record['timeline']['total_steps']}",
                    *("" if score is None else f"{score:.4g}" for score in scores),
                )
        self._live.update(table, refresh=True)


def _record(job: Job) -> Record:
    with suppress(OSError, ConfigError):
        return RunFolder(job.directory).read_record()
    return {}
