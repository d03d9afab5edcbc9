"""Reads a run's curves, and thins them for the report."""

from collections import defaultdict
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from launcher.runs.folder import RunFolder

_DIGITS = 5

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
        return {"x": steps.astype(int).tolist(), "y": _rounded(values)}
    starts, sizes = _spans(len(steps), points)
    finite = np.isfinite(values)
    with np.errstate(invalid="ignore", over="ignore"):
        sums = np.add.reduceat(np.where(finite, values, 0), starts)
        means = sums / np.add.reduceat(finite, starts, dtype=int)
    ranges = np.fmin.reduceat(values, starts), np.fmax.reduceat(values, starts)
    y, low, high = _rounded(np.array([means, *ranges]))
    x = np.add.reduceat(steps, starts) // sizes
    return {"x": x.astype(int).tolist(), "y": y, "low": low, "high": high}


@lru_cache
def _spans(length: int, points: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return where each merged point begins, and its size. The two ends stay as they are."""
    starts = np.r_[0, np.linspace(1, length - 1, points - 1).astype(int)]
    return starts, np.diff(starts, append=length)


def _rounded(values: NDArray[np.float64]) -> list[Any]:
    """Return the values as lists, with `_DIGITS` significant digits and None for NaN."""
    with np.errstate(all="ignore"):
        decimals = (_DIGITS - 1 - np.floor(np.log10(np.abs(values)))).clip(max=300)
        up, down = 10 ** decimals.clip(min=0), 10 ** -decimals.clip(max=0)
        rounded = np.rint(values * up / down) * down / up
    return np.where(np.isfinite(rounded), rounded, np.array(None)).tolist()
