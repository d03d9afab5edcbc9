"""Builds the report: one HTML page that needs no other file and no network.

A domain may draw its own plots. It then has a module `report`, with a function `read_plots`, and
the files report.js, report.html and report.css, which become part of the page.
"""

import base64
import hashlib
import json
import pkgutil
from collections import Counter
from collections.abc import Sequence
from datetime import datetime
from functools import cache
from importlib import import_module, resources
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import jinja2

from launcher.config.hidden import hidden_in
from launcher.config.tree import show
from launcher.results import cells
from launcher.results.comparison import all_settings
from launcher.results.curves import read_curves
from launcher.results.means import Means, average_runs
from launcher.results.ranking import Entry, Ranking, rank_runs
from launcher.results.rows import RunRow
from trainers import domains

#: To keep the page small, its main curves together have about this many points, as do the others.
_PAGE_POINTS = 75_000
#: The limits for one curve.
_FEWEST_POINTS, _MOST_POINTS = 24, 300
#: This many of a ranking's best runs get the most points in all of their curves.
_RUNS_IN_FULL = 8
#: The most metrics that get a column.
_METRIC_COLUMNS = 2


def report_html(title: str, rows: Sequence[RunRow]) -> str:
    tables = [average_runs(ranking) for ranking in rank_runs(rows)]
    reader = _RunReader(rows)
    rankings = [_ranking_data(means, reader) for means in tables]
    statuses = Counter(_status(entry) for means in tables for entry in means.ranking.entries)
    script = "".join(map(_asset, ("chart.js", "filter.js", "tables.js")))
    script += _domain_assets("report.js") + _asset("report.js")
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    environment.filters["printable"] = cells.printable
    return environment.from_string(_asset("report.html")).render(
        title=title,
        written=f"{datetime.now():%Y-%m-%d %H:%M}",
        statuses=statuses.most_common(),
        sections=list(zip(tables, rankings, strict=True)),
        data={"rankings": rankings, "images": list(reader.images)},
        cells=cells,
        style=_asset("report.css") + _domain_assets("report.css"),
        domain_templates=_domain_assets("report.html"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _asset(name: str) -> str:
    return (resources.files("launcher.results") / "page" / name).read_text(encoding="utf-8")


@cache
def _domains_with_plots() -> list[str]:
    """Return the package of each domain that has a part in the page."""
    packages = (
        f"{domains.__name__}.{each.name}" for each in pkgutil.iter_modules(domains.__path__)
    )
    return [package for package in packages if find_spec(f"{package}.report")]


def _domain_assets(name: str) -> str:
    files = (resources.files(package) / name for package in _domains_with_plots())
    return "".join(file.read_text(encoding="utf-8") for file in files)


class _RunReader:
    """Reads the runs' curves and plots, in a size that suits the number of runs."""

    def __init__(self, rows: Sequence[RunRow]) -> None:
        #: The number of each picture. Runs share many, and the page holds each once.
        self.images: dict[str, int] = {}
        curves = sum(len(row.record.get("metrics", {})) for row in rows)
        self._main_points, self._other_points = (
            max(_FEWEST_POINTS, min(_MOST_POINTS, _PAGE_POINTS // max(count, 1)))
            for count in (2 * len(rows), curves)
        )

    def curves(self, run: Path, objective: str | None, in_full: bool) -> dict[str, Any]:
        def points(name: str) -> int:
            if in_full:
                return _MOST_POINTS
            return self._main_points if name in (objective, "train/loss") else self._other_points

        return read_curves(run, points)

    def plots(self, run: Path) -> dict[str, Any]:
        """Return what the domains make of a run's `plots.json`, unless it is missing or damaged."""
        try:
            saved = json.loads((run / "plots.json").read_bytes())
        except (OSError, ValueError):
            return {}
        plots: dict[str, Any] = {}
        for package in _domains_with_plots():
            plots |= import_module(f"{package}.report").read_plots(saved, self._number_of)
        return plots

    def _number_of(self, image: str) -> int:
        return self.images.setdefault(image, len(self.images))


def _ranking_data(means: Means, reader: _RunReader) -> dict[str, Any]:
    ranking = means.ranking
    objective = ranking.objective.name if ranking.objective else None
    shared, settings = _settings_to_filter(ranking)
    runs: list[dict[str, Any]] = [
        {
            "name": cells.printable(entry.name),
            "status": _status(entry),
            "cause": cells.printable(entry.cause),
            "finished": entry.is_finished,
            "score": entry.score if entry.is_final else None,
            "step": entry.row.record.get("step"),
            "best": entry.row.record.get("best"),
            "metrics": entry.metrics,
            "cells": [cells.setting(entry.settings, key) for key in ranking.keys],
            "settings": settings[place],
            "curves": reader.curves(entry.row.dir, objective, in_full=place < _RUNS_IN_FULL),
            "plots": reader.plots(entry.row.dir),
        }
        for place, entry in enumerate(ranking.entries)
    ]
    places = {id(entry): place for place, entry in enumerate(ranking.entries)}
    groups = [
        {
            "expected": group.expected,
            "samples": [[places[id(entry)] for entry in sample] for sample in group.samples],
        }
        for group in means.groups
    ]
    curves = {name for run in runs for name in run["curves"]}
    return {
        "objective": objective,
        "mode": ranking.objective.mode if ranking.objective else None,
        "columns": ranking.main_metrics[:_METRIC_COLUMNS],
        "curves": sorted(curves, key=lambda name: (name != objective, _chart_order(name), name)),
        "keys": ranking.keys,
        "swept": means.keys,
        "shared": shared,
        "groups": groups if means.has_repeats else [],
        "runs": runs,
    }


def _status(entry: Entry) -> str:
    """Return the run's status, in which only a run with nothing wrong counts as finished."""
    if not (entry.is_finished and entry.cause):
        return cells.printable(entry.status)
    if entry.has_diverged:
        return "diverged"
    if not entry.is_final:
        return "unscored"
    return "unmet" if entry.row.unmet else "finished"


def _settings_to_filter(ranking: Ranking) -> tuple[dict[str, str], list[dict[str, str] | None]]:
    """Return the settings that all runs share, and each run's others, or None if it has none."""
    runs = [_settings_of(entry) if entry.row.config else None for entry in ranking.entries]
    first, *others = [run for run in runs if run is not None] or [{}]
    shared = {k: x for k, x in first.items() if all(run.get(k, ...) == x for run in others)}
    own = [run and {k: show(x) for k, x in run.items() if k not in shared} for run in runs]
    return {key: show(value) for key, value in shared.items()}, own


def _settings_of(entry: Entry) -> dict[str, Any]:
    """Return a run's settings. A hidden value's hash is among them only if the table shows it."""
    settings = all_settings(entry.row.config)
    for key in hidden_in(entry.row.config):
        settings.pop(key, None)
    return settings | entry.settings


def _chart_order(metric: str) -> int:
    """Return a sort key that puts the loss and the rate first, then scores, then the rest."""
    if metric == "train/loss":
        return 0
    if metric == "lr":
        return 1
    return 2 if metric.startswith(("val/", "test/")) else 3
