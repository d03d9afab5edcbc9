"""Builds the report: one HTML page that needs no other file and no network.

A domain may draw its own plots. It then has a module `report`, with a function `read_plots`, and
the files report.js, report.html and report.css, which become part of the page.
"""

import base64
import hashlib
import json
import pkgutil
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cache
from importlib import import_module, resources
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from numpy.typing import NDArray

from launcher.results import cells
from launcher.results.ranking import Entry, Ranking, rank_runs
from launcher.results.rows import RunRow
from launcher.runs.folder import RunFolder
from trainers import domains

#: To keep the page small, all of its curves together have about this many points.
_PAGE_POINTS = 150_000
#: The limits for one curve.
_FEWEST_POINTS, _MOST_POINTS = 24, 300
#: This many of a ranking's best runs get the most points, and only they show large plots.
_RUNS_IN_FULL = 8

#: "x" and "y", in which None is a gap; where points were merged, also "low" and "high".
Curve = dict[str, list[float | None]]


def report_html(title: str, rows: Sequence[RunRow]) -> str:
    curves = sum(len(row.record.get("metrics", {})) for row in rows)
    points = max(_FEWEST_POINTS, min(_MOST_POINTS, _PAGE_POINTS // max(curves, 1)))
    rankings = rank_runs(rows)
    script = _asset("chart.js") + _domain_assets("report.js") + _asset("report.js")
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    environment.filters["printable"] = cells.printable
    return environment.from_string(_asset("report.html")).render(
        title=title,
        statuses=Counter(row.record["status"] for row in rows).most_common(),
        rankings=rankings,
        data=[_chart_data(ranking, points) for ranking in rankings],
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


def _read_plots(run: Path, in_full: bool) -> dict[str, Any]:
    """Return what the domains make of a run's `plots.json`. A missing or damaged one is empty."""
    try:
        saved = json.loads((run / "plots.json").read_bytes())
    except (OSError, ValueError):
        return {}
    plots: dict[str, Any] = {}
    for package in _domains_with_plots():
        plots |= import_module(f"{package}.report").read_plots(saved, in_full)
    return plots


def _chart_data(ranking: Ranking, points: int) -> dict[str, Any]:
    objective = ranking.objective.name if ranking.objective else None
    runs = [
        _run_data(entry, ranking.keys, points, in_full=place < _RUNS_IN_FULL)
        for place, entry in enumerate(ranking.entries)
    ]
    metrics = {name for run in runs for name in run["curves"]}
    return {
        "objective": objective,
        "metrics": sorted(metrics, key=lambda name: (name != objective, _chart_order(name), name)),
        "keys": ranking.keys,
        "swept": ranking.swept_keys,
        "runs": runs,
    }


def _run_data(entry: Entry, keys: list[str], points: int, in_full: bool) -> dict[str, Any]:
    return {
        "name": cells.printable(entry.name),
        "score": entry.score if entry.is_final else None,
        "settings": [cells.setting(entry.settings, key) for key in keys],
        "curves": read_curves(entry.row.dir, _MOST_POINTS if in_full else points),
        "plots": _read_plots(entry.row.dir, in_full),
    }


def _chart_order(metric: str) -> int:
    """Return a sort key that puts the loss and the rate first, then scores, then the rest."""
    if metric == "train/loss":
        return 0
    if metric == "lr":
        return 1
    return 2 if metric.startswith(("val/", "test/")) else 3


def read_curves(run: Path, points: int) -> dict[str, Curve]:
    """Return each metric in a run's `metrics.jsonl` as a curve of at most this many points."""
    series: dict[str, list[float | None]] = defaultdict(list)  # step, value, step, value, ...
    for event in RunFolder(run).read_events():
        if (step := event.pop("step", None)) is not None:
            for name, value in event.items():
                series[name] += step, value
    return {
        name: _thinned(np.array(values, dtype=float).reshape(-1, 2), points)
        for name, values in series.items()
    }


def _thinned(series: NDArray[np.float64], points: int) -> Curve:
    """Merge neighbouring points into their mean and range, so that a spike stays visible."""
    steps, values = series.T
    if len(steps) <= points:
        return {"x": _rounded(steps, 12), "y": _rounded(values)}
    # The first and the last point stay as they are.
    starts = np.r_[0, np.linspace(1, len(steps) - 1, points - 1).astype(int)]
    counts = np.add.reduceat(np.isfinite(values), starts, dtype=int)
    with np.errstate(invalid="ignore", over="ignore"):
        means = np.add.reduceat(np.nan_to_num(values), starts) / counts
    middles = np.add.reduceat(steps, starts) // np.diff(starts, append=len(steps))
    return {
        "x": _rounded(middles, 12),
        "y": _rounded(means),
        "low": _rounded(np.fmin.reduceat(values, starts)),
        "high": _rounded(np.fmax.reduceat(values, starts)),
    }


def _rounded(values: NDArray[np.float64], digits: int = 5) -> list[float | None]:
    kept = zip(values.tolist(), np.isfinite(values).tolist(), strict=True)
    return [float(f"{value:.{digits}g}") if finite else None for value, finite in kept]
