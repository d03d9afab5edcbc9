"""Prints two runs side by side."""

from typing import Any

from launcher.config.tree import leaves, show
from launcher.results.cells import printable
from launcher.results.comparison import differing_inputs, differing_settings
from launcher.results.layout import Column, for_terminal, wrapped
from launcher.results.rows import RunRow

_ABSENT = "-"


def print_diff(first: RunRow, second: RunRow) -> None:
    """Print the settings, inputs and results that differ between two runs."""
    for label, row in (("A", first), ("B", second)):
        print(printable(f"{label}: {row.dir}"))
        if error := row.record.get("error"):
            print(wrapped(" ".join(error.split()), indent="   "))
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
        Column("A", [pair[0] for pair in pairs], folds=True),
        Column("B", [pair[1] for pair in pairs], folds=True),
    ]
    if with_change:
        columns.append(Column("B - A", [_format_change(a.get(key), b.get(key)) for key in keys]))
    print(for_terminal(columns))


def _format_pair(*values: Any) -> list[str]:
    """Format two values, rounded unless rounding would hide their difference."""
    exact = [_ABSENT if value is ... else show(value) for value in values]
    short = [f"{v:.6g}" if isinstance(v, float) else e for v, e in zip(values, exact, strict=True)]
    return exact if short[0] == short[1] else short


def _format_change(a: Any, b: Any) -> str:
    if not (isinstance(a, int | float) and isinstance(b, int | float)):
        return ""
    return f"{b - a:+}" if isinstance(b - a, int) else f"{b - a:+.4g}"
