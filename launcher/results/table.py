"""Ranked runs as a table for people, as CSV and as JSON."""

import csv
import io
import json
from collections.abc import Sequence
from typing import Any

from launcher.config.tree import show
from launcher.csv_cells import escape_csv_formula
from launcher.results import cells
from launcher.results.columns import Column, print_columns, wrapped
from launcher.results.inputs import differing_runs
from launcher.results.ranking import Average, Entry, Ranking, rank
from launcher.results.rows import Row
from launcher.results.settings import Settings

_CSV_FIELDS = ("rank", "dir", "status", "step", "objective", "mode", "value")


def print_table(rows: Sequence[Row]) -> None:
    for index, ranking in enumerate(rank(rows)):
        if index:
            print()
        print(cells.printable(f"{ranking.title}:"))
        print_columns(_run_columns(ranking))
        if any(entry.score is not None and not entry.is_final for entry in ranking.entries):
            print("(In parentheses: the latest score of an unfinished run.)")
        if ranking.input_note:
            print(*wrapped(ranking.input_note), sep="\n")
        if averages := ranking.averages():
            print("\nOver seeds:")
            print_columns(_average_columns(averages, ranking.swept_keys))
        if errors := ranking.errors:
            print("\nErrors:")
        for name, cause in errors:
            print("\n".join(wrapped(f"{name}: {cause}", hanging="  ")))


def csv_text(rows: Sequence[Row]) -> str:
    """A line for each run, in ranked order, with the settings that differ and every metric."""
    entries = _ranked(rows)
    differing = differing_runs([entry.row for entry in entries])
    keys, settings = differing.keys, differing.values
    metrics = sorted({name for row in rows for name in row.record.get("metrics", {})})
    last = ["verdict", "error"] if any(row.verdict for row in rows) else ["error"]
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(_csv_cell, [*_CSV_FIELDS, *keys, *metrics, *last]))
    for entry, values in zip(entries, settings, strict=True):
        record = entry.row.record
        objective = record.get("objective") or {}
        line = [entry.rank, str(entry.row.dir), record["status"], record.get("step")]
        line += [objective.get(field) for field in ("name", "mode", "value")]
        line += [values.get(key) for key in keys]
        line += [record.get("metrics", {}).get(name) for name in metrics]
        line += [entry.row.verdict] if "verdict" in last else []
        writer.writerow(map(_csv_cell, [*line, record.get("error")]))
    return text.getvalue()


def json_text(rows: Sequence[Row]) -> str:
    """A list in ranked order, with a run on each line."""
    objects = (entry.row.record | {"dir": str(entry.row.dir)} for entry in _ranked(rows))
    return "[" + ",\n ".join(map(json.dumps, objects)) + "]\n"


def _ranked(rows: Sequence[Row]) -> list[Entry]:
    return [entry for ranking in rank(rows) for entry in ranking.entries]


def _run_columns(ranking: Ranking) -> list[Column]:
    entries = ranking.entries
    verdicts = [entry.row.verdict for entry in entries]
    steps = (entry.row.record.get("step") for entry in entries)
    return [
        Column("#", [str(entry.rank or "-") for entry in entries], numeric=True),
        Column("score", [cells.score(entry) for entry in entries], numeric=True),
        Column("status", [entry.row.record["status"] for entry in entries]),
        *([Column("verdict", verdicts)] if any(verdicts) else []),
        Column("step", ["" if step is None else str(step) for step in steps], numeric=True),
        *_setting_columns(ranking.keys, [entry.settings for entry in entries]),
        Column("run", [entry.name for entry in entries]),
    ]


def _average_columns(averages: list[Average], keys: list[str]) -> list[Column]:
    return [
        Column("mean", [cells.number(average.mean) for average in averages], numeric=True),
        Column("std", [cells.number(a.deviation, like=a.mean) for a in averages], numeric=True),
        Column("seeds", [cells.seeds(average) for average in averages], numeric=True),
        *_setting_columns(keys, [average.settings for average in averages]),
    ]


def _setting_columns(keys: list[str], runs: list[Settings]) -> list[Column]:
    return [Column(key, [cells.setting(run, key) for run in runs], folds=True) for key in keys]


def _csv_cell(value: Any) -> Any:
    if value is None or type(value) in (int, float):
        return value
    return escape_csv_formula(cells.printable(show(value)) if value != "" else "")
