"""Reads a run's curves, and thins them for the report."""

from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from launcher.runs.folder import RunFolder

#: "x" and "y", in which None is a gap; where points were merged, also "low" and "high".
Curve = dict[str, list[float | None]]


def read_curves(run: Path, points: Callable[[str], int]) -> dict[str, Curve]:
    """Return each metric in a run's `metrics.jsonl` as a curve of at most `points(name)` points."""
    series: dict[str, list[float | None]] = defaultdict(list)  # step, value, step, value, ...
    for event in RunFolder(run).read_events():
        if (step := event.pop("step", None)) is not None:
            for name, value in event.items():
                series[name] += step, value
    return {
        name: _thinned(np.array(values, dtype=float).reshape(-1, 2), points(name))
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
