"""The median rule of a search, at equal shares of the trials' lengths.

Optuna's own pruner compares equal steps, which mean nothing if the batch or the duration is swept.
"""

import math
import statistics
from bisect import bisect_left
from collections.abc import Sequence
from pathlib import Path

from launcher.runs.folder import RunFolder, Unreadable

#: A trial's scores, each after the share of the run that was done.
Curve = list[tuple[float, float]]

_MIN_FINISHED_TRIALS = 5


def read_curve(path: Path, objective: str) -> Curve:
    """Leaves out the untrained score, which says nothing about the values being tried."""
    run = RunFolder(path)
    try:
        total_steps = run.read_record()["timeline"]["total_steps"]
    except Unreadable:  # the job has not begun
        return []
    scores = {event["step"]: event[objective] for event in run.read_events(having=objective)}
    return [
        (step / total_steps, math.nan if score is None else score)
        for step, score in scores.items()
        if step > 0
    ]


def is_behind(curve: Curve, finished: Sequence[Curve], mode: str) -> bool:
    """Return whether a trial's best score is worse than the others' median at the same share."""
    share = curve[-1][0]
    if len(finished) < _MIN_FINISHED_TRIALS or share >= 1:
        return False
    if not (scores := [score for _, score in curve if not math.isnan(score)]):
        return True
    others = [x for x in (_score_at(other, share) for other in finished) if not math.isnan(x)]
    if not others:
        return False
    median = statistics.median(others)
    return max(scores) < median if mode == "max" else min(scores) > median


def _score_at(curve: Curve, share: float) -> float:
    """Interpolate between the two nearest scores. Before the first or past the last, it is NaN."""
    place = bisect_left(curve, share, key=lambda point: point[0])
    if place < len(curve) and curve[place][0] == share:
        return curve[place][1]
    if place in (0, len(curve)):
        return math.nan
    (start, before), (end, after) = curve[place - 1], curve[place]
    return before + (after - before) * (share - start) / (end - start)
