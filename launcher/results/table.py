"""Prints runs: ranked in a table, as CSV or as JSON, or two of them side by side."""

import json
from collections.abc import Sequence
from typing import Any

from launcher.config.tree import leaves, show
from launcher.csv_cells import csv_line
from launcher.results import cells
from launcher.results.cells import Column, print_columns, printable, wrapped
from launcher.results.comparison import (
    Settings,
    differing_inputs,
    differing_runs,
    differing_settings,
)
from launcher.results.ranking import Average, Entry, Ranking, rank_runs
from launcher.results.rows import RunRow

_CSV_FIELDS = ("rank", "dir", "status", "step", "objective", "mode", "value")
_ABSENT = "-"


def print_table(rows: Sequence[RunRow]) -> None:
    for index, ranking in enumerate(rank_runs(rows)):
        if index > 0:
            print()
        print(printable(f"{ranking.title}:"))
        print_columns(_run_columns(ranking))
        if any(entry.score is not None and not entry.is_final for entry in ranking.entries):
            print("(In parentheses: the latest score of an unfinished run.)")
        if ranking.input_note:
            print(*wrapped(ranking.input_note), sep="\n")
        if averages := ranking.averages():
            print("\nOver seeds:")
            print_columns(_average_columns(averages, ranking.swept_keys))
        errors = ranking.errors
        if errors:
            print("\nErrors:")
        for name, cause in errors:
            print("\n".join(wrapped(f"{name}: {cause}", hanging="  ")))


def csv_text(rows: Sequence[RunRow]) -> str:
    """Return a line for each run, best first, with the settings that differ and all metrics."""
    entries = _ranked(rows)
    differing = differing_runs([entry.row for entry in entries])
    keys, settings = differing.keys, differing.values
    metrics = sorted({name for row in rows for name in row.record.get("metrics", {})})
    last = ["verdict", "error"] if any(row.verdict for row in rows) else ["error"]
    lines = [csv_line(map(_csv_cell, [*_CSV_FIELDS, *keys, *metrics, *last]))]
    for entry, values in zip(entries, settings, strict=True):
        record = entry.row.record
        objective = record.get("objective") or {}
        line = [entry.rank, str(entry.row.dir), record["status"], record.get("step")]
        line += [objective.get(field) for field in ("name", "mode", "value")]
        line += [values.get(key) for key in keys]
        line += [record.get("metrics", {}).get(name) for name in metrics]
        if "verdict" in last:
            line.append(entry.row.verdict)
        lines.append(csv_line(map(_csv_cell, [*line, record.get("error")])))
    return "".join(lines)


def json_text(rows: Sequence[RunRow]) -> str:
    """Return the runs' records as a JSON list in ranked order, with a run on each line."""
    objects = (entry.row.record | {"dir": str(entry.row.dir)} for entry in _ranked(rows))
    return "[" + ",\n ".join(map(json.dumps, objects)) + "]\n"


def _ranked(rows: Sequence[RunRow]) -> list[Entry]:
    return [entry for ranking in rank_runs(rows) for entry in ranking.entries]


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
    return printable(show(value)) if value != "" else ""


def print_diff(first: RunRow, second: RunRow) -> None:
    """Print the settings, inputs and results that differ between two runs."""
    for label, row in (("A", first), ("B", second)):
        print(printable(f"{label}: {row.dir}"))
        if error := row.record.get("error"):
            print(*wrapped(" ".join(error.split()), indent="   "), sep="\n")
    _, (a, b) = differing_settings([first.config, second.config], with_implied=True)
    _print_section("settings", a, b)
    inputs = differing_inputs([first, second])
    if any(inputs):
        _print_section("inputs", inputs[0], inputs[1])
    _print_section("results", _results(first), _results(second), with_change=True)
    _print_section("environment", _environment(first), _environment(second))


def _results(row: RunRow) -> dict[str, Any]:
    fields = ("status", "step", "samples", "objective")
    head = dict(leaves({field: row.record.get(field) for field in fields}))
    return head | dict(sorted(row.record.get("metrics", {}).items()))


def _environment(row: RunRow) -> dict[str, Any]:
    provenance = row.record.get("provenance")
    return dict(leaves(provenance)) if isinstance(provenance, dict) else {}


def _print_section(
    title: str, a: dict[str, Any], b: dict[str, Any], with_change: bool = False
) -> None:
    keys = [key for key in a | b if a.get(key, ...) != b.get(key, ...)]
    if not with_change:
        keys.sort()
    print()
    if not keys:
        print(f"No difference in {title}.")
        return
    pairs = [_format_pair(a.get(key, ...), b.get(key, ...)) for key in keys]
    columns = [
        Column(title, keys),
        Column("A", [pair[0] for pair in pairs]),
        Column("B", [pair[1] for pair in pairs]),
    ]
    if with_change:
        columns.append(Column("B - A", [_format_change(a.get(key), b.get(key)) for key in keys]))
    print_columns(columns)


def _format_pair(*values: Any) -> list[str]:
    """Format two values, rounded unless rounding would hide their difference."""
    exact = [_ABSENT if value is ... else show(value) for value in values]
    short = [f"{v:.6g}" if isinstance(v, float) else e for v, e in zip(values, exact, strict=True)]
    return exact if short[0] == short[1] else short


def _format_change(a: Any, b: Any) -> str:
    if not (isinstance(a, int | float) and isinstance(b, int | float)):
        return ""
    return f"{b - a:+}" if isinstance(b - a, int) else f"{b - a:+.4g}"
