"""Prints the settings, inputs and results that differ between two runs."""

from typing import Any

from launcher.config.tree import leaves, show
from launcher.results.cells import printable
from launcher.results.columns import Column, print_columns, wrapped
from launcher.results.inputs import differing_inputs
from launcher.results.rows import Row
from launcher.results.settings import differing

_ABSENT = "-"


def print_diff(first: Row, second: Row) -> None:
    for label, row in (("A", first), ("B", second)):
        print(printable(f"{label}: {row.dir}"))
        if error := row.record.get("error"):
            print(*wrapped(" ".join(error.split()), indent="   "), sep="\n")
    _, (a, b) = differing([first.config, second.config], with_implied=True)
    _print_section("settings", a, b)
    if any(inputs := differing_inputs([first, second])):
        _print_section("inputs", inputs[0], inputs[1])
    _print_section("results", _results(first), _results(second), with_change=True)
    _print_section("environment", _environment(first), _environment(second))


def _results(row: Row) -> dict[str, Any]:
    fields = ("status", "step", "samples", "objective")
    head = dict(leaves({field: row.record.get(field) for field in fields}))
    return head | dict(sorted(row.record.get("metrics", {}).items()))


def _environment(row: Row) -> dict[str, Any]:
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
    pairs = [_pair(a.get(key, ...), b.get(key, ...)) for key in keys]
    columns = [
        Column(title, keys),
        Column("A", [pair[0] for pair in pairs]),
        Column("B", [pair[1] for pair in pairs]),
    ]
    if with_change:
        columns.append(Column("B - A", [_change(a.get(key), b.get(key)) for key in keys]))
    print_columns(columns)


def _pair(*values: Any) -> list[str]:
    """Rounded, unless rounding would hide the difference."""
    exact = [_ABSENT if value is ... else show(value) for value in values]
    short = [f"{v:.6g}" if isinstance(v, float) else e for v, e in zip(values, exact, strict=True)]
    return exact if short[0] == short[1] else short


def _change(a: Any, b: Any) -> str:
    if not (isinstance(a, int | float) and isinstance(b, int | float)):
        return ""
    return f"{b - a:+}" if isinstance(b - a, int) else f"{b - a:+.4g}"
