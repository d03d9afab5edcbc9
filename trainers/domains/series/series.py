"""A table as evenly spaced rows of numbers."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa

from trainers.data.tables import SPLIT_COLUMN
from trainers.domains.series.dates import read_times
from trainers.domains.series.layout import Layout
from trainers.domains.series.numbers import Values, read_numbers
from trainers.domains.series.steps import Step, find_step, following, in_order
from trainers.errors import InputError


@dataclass(frozen=True)
class Series:
    time_column: str
    columns: list[str]
    values: Values  # a row per time, oldest first
    step: Step
    last_time: Any
    last_offset: Any = None  # from UTC
    #: For a series from a file: each row's time, and its cell in the column `split`, if any.
    times: Any = None
    splits: pa.ChunkedArray | None = None

    def next_times(self, count: int) -> list[float | str]:
        return following(self.last_time, self.last_offset, self.step, count)


def read_series(
    path: Path,
    time_column: str | None = None,
    columns: Sequence[str] = (),
    date_format: str | None = None,
    decimal: str | None = None,
    step: Step | None = None,
    newest: int = 0,
) -> Series:
    """What isn't given is found in the file. With `newest`, older rows may have gaps."""
    layout = Layout(path, time_column)
    table = layout.table

    def find(name: str, key: str) -> int:
        return layout.find(name, "the training data has it" if step else key)

    time = find(time_column, "dataset.time_column") if time_column else layout.time_column()
    cells, of_time = layout.times(time)
    chosen = [find(name, "dataset.columns") for name in columns or layout.names_beside(of_time)]
    if time in chosen:
        raise InputError(f"dataset.columns: {table.names[time]} is the time column. Leave it out.")
    times = read_times(table, cells, date_format)
    instants = in_order(times)
    if 0 < newest < len(instants):
        # With ties, so that a repeated time at the cut is still seen.
        instants = instants[instants >= instants.iloc[-newest]]
    step, last = find_step(table, times, instants, step), instants.index[-1]
    text = pa.table([layout.cells[at] for at in chosen], [table.names[at] for at in chosen])
    rows = cells.index.get_indexer(instants.index)
    split = table.find(SPLIT_COLUMN)
    return Series(
        time_column=table.names[time],
        columns=text.column_names,
        values=read_numbers(table, layout.lines, text, rows, decimal),
        step=step,
        last_time=times.local[last],
        last_offset=None if times.offsets is None else times.offsets[last],
        times=instants.to_numpy(),
        splits=None if split is None else layout.cells[split].take(rows),
    )
