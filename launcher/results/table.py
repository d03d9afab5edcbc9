"""The tables of runs and of their means, in each form that `launcher runs` prints.

Where a function takes `metrics`, those are shown in place of the usual ones. `over` names the keys
to average over, in place of the seed and the fold.
"""

import json
from collections.abc import Sequence
from typing import Any, Literal

from launcher.config.tree import show
from launcher.csv_cells import csv_line
from launcher.results import cells
from launcher.results.cells import printable
from launcher.results.comparison import Settings, differing_runs
from launcher.results.layout import Column, as_latex, as_markdown, for_terminal, wrapped
from launcher.results.means import Means, average_runs
from launcher.results.ranking import Entry, Ranking, rank_runs
from launcher.results.rows import RunRow

_CSV_FIELDS = ("rank", "dir", "status", "step", "objective", "mode", "value")


def print_table(
    rows: Sequence[RunRow], metrics: Sequence[str] = (), over: Sequence[str] = ()
) -> None:
    """Print each ranking for a terminal, followed by its means and its errors."""
    for index, ranking in enumerate(rank_runs(rows)):
        if index > 0:
            print()
        print(wrapped(f"{ranking.title}:"))
        print(for_terminal(_run_columns(ranking, metrics)))
        if any(entry.score is not None and not entry.is_final for entry in ranking.entries):
            print(wrapped("(In parentheses: the latest score of an unfinished run.)"))
        means = average_runs(ranking, over)
        if means.input_note:
            print(wrapped(means.input_note))
        if over or means.has_repeats:
            objective = ranking.objective[:1] if ranking.objective else ()
            shown = list(dict.fromkeys([*objective, *(metrics or ranking.main_metrics)]))
            scores, count, settings = _mean_columns(means, shown)
            print(f"\n{wrapped(means.title)}:")
            print(for_terminal([*scores, count, *settings]))
        troubled = [entry for entry in ranking.entries if entry.cause]
        if troubled:
            print("\nErrors:")
        for entry in troubled:
            print(wrapped(f"{entry.name}: {entry.cause}", hanging="  "))


def markup_text(
    rows: Sequence[RunRow],
    form: Literal["markdown", "latex"],
    metrics: Sequence[str] = (),
    over: Sequence[str] = (),
) -> str:
    """Return a table for each ranking: of its means if `over` is given, or else of its runs."""
    tables = []
    for ranking in rank_runs(rows):
        if over:
            means = average_runs(ranking, over)
            scores, count, settings = _mean_columns(means, metrics or ranking.main_metrics)
            columns = [*settings, *scores, count]
        else:
            columns = _run_columns(ranking, metrics, score_title=None)
        tables.append(f"{as_latex(columns) if form == 'latex' else as_markdown(columns)}\n")
    return "\n".join(tables)


def csv_text(rows: Sequence[RunRow], metrics: Sequence[str] = (), over: Sequence[str] = ()) -> str:
    """Return a line for each mean if `over` is given, or else for each run. The best is first."""
    rankings = rank_runs(rows)
    metrics = metrics or sorted({name for ranking in rankings for name in ranking.metric_names})
    lines = _mean_lines(rankings, metrics, over) if over else _run_lines(rankings, metrics)
    return "".join(csv_line(map(_csv_cell, line)) for line in lines)


def json_text(rows: Sequence[RunRow]) -> str:
    """Return the runs' records as a JSON list in ranked order, with a run on each line."""
    entries = _entries_of(rank_runs(rows))
    objects = (entry.row.record | {"dir": str(entry.row.dir)} for entry in entries)
    return "[" + ",\n ".join(map(json.dumps, objects)) + "]\n"


def _entries_of(rankings: Sequence[Ranking]) -> list[Entry]:
    return [entry for ranking in rankings for entry in ranking.entries]


def _run_columns(
    ranking: Ranking, metrics: Sequence[str], score_title: str | None = "score"
) -> list[Column]:
    """Return the table of runs. Without a `score_title`, the objective's column has its name."""
    entries = ranking.entries

    def metric_column(name: str, title: str | None = None, folds: bool = False) -> Column:
        values = [cells.metric(entry, name) for entry in entries]
        return Column(title or name, values, numeric=True, folds=folds)

    columns = [
        Column("run", [entry.name for entry in entries]),
        Column("#", [str(entry.rank or "-") for entry in entries], numeric=True),
    ]
    if ranking.objective:
        columns.append(metric_column(ranking.objective.name, score_title))
        metrics = [name for name in metrics if name != ranking.objective.name]
    else:
        metrics = metrics or ranking.main_metrics
    columns += [metric_column(name, folds=True) for name in metrics]
    columns.append(Column("status", [entry.status for entry in entries]))
    if any(verdicts := [entry.row.verdict for entry in entries]):
        columns.append(Column("verdict", verdicts))
    steps = (entry.row.record.get("step") for entry in entries)
    columns.append(Column("step", ["" if x is None else str(x) for x in steps], numeric=True))
    return columns + _setting_columns(ranking.keys, [entry.settings for entry in entries])


def _mean_columns(
    means: Means, metrics: Sequence[str]
) -> tuple[list[Column], Column, list[Column]]:
    """Return the columns of the metrics, that of the number of runs, and those of the settings."""
    groups = means.groups
    scores = [
        Column(name, [cells.mean(group, name) for group in groups], numeric=True, folds=True)
        for name in metrics
    ]
    count = Column("runs", [cells.count(group) for group in groups], numeric=True)
    return scores, count, _setting_columns(means.keys, [group.settings for group in groups])


def _setting_columns(keys: list[str], runs: list[Settings]) -> list[Column]:
    return [Column(key, [cells.setting(run, key) for run in runs], folds=True) for key in keys]


def _run_lines(rankings: Sequence[Ranking], metrics: Sequence[str]) -> list[list[Any]]:
    entries = _entries_of(rankings)
    differing = differing_runs([entry.row for entry in entries])
    last = ["verdict", "error"] if any(entry.row.verdict for entry in entries) else ["error"]
    fixed = [*_CSV_FIELDS, *last]
    key_titles = _titles(differing.keys, fixed, "config.")
    metric_titles = _titles(metrics, [*fixed, *key_titles], "metrics.")
    lines: list[list[Any]] = [[*_CSV_FIELDS, *key_titles, *metric_titles, *last]]
    for entry, values in zip(entries, differing.values, strict=True):
        record = entry.row.record
        objective = record.get("objective") or {}
        line = [entry.rank, str(entry.row.dir), record["status"], record.get("step")]
        line += [objective.get(field) for field in ("name", "mode", "value")]
        line += map(values.get, differing.keys)
        line += map(entry.metrics.get, metrics)
        if "verdict" in last:
            line.append(entry.row.verdict)
        lines.append([*line, record.get("error")])
    return lines


def _mean_lines(
    rankings: Sequence[Ranking], metrics: Sequence[str], over: Sequence[str]
) -> list[list[Any]]:
    tables = [average_runs(ranking, over) for ranking in rankings]
    keys = list(dict.fromkeys(key for means in tables for key in means.keys))
    fields = (f"{name} {field}" for name in metrics for field in ("mean", "std", "count"))
    titles = _titles(keys, ["objective", "finished", "expected"], "config.")
    lines: list[list[Any]] = [["objective", *titles, "finished", "expected", *fields]]
    for means in tables:
        objective = means.ranking.objective
        for group in means.groups:
            line = [objective and objective.name, *map(group.settings.get, keys)]
            line += [group.finished, group.expected]
            lines.append([*line, *(field for name in metrics for field in group.mean(name))])
    return lines


def _titles(names: Sequence[str], taken: Sequence[str], prefix: str) -> list[str]:
    """Return the names, with a prefix on any that another column has, such as a user's `rank`."""
    return [prefix + name if name in taken else name for name in names]


def _csv_cell(value: Any) -> Any:
    if value is None or type(value) in (int, float):
        return value
    return printable(show(value)) if value != "" else ""
