"""The rungs of successive halving: the shares of a run at which it is paused and scored.

A record's `rungs` has the objective's value at each, as in `{"1/9": 0.61}`. It is null where the
value was not finite.
"""

import math
from fractions import Fraction

from launcher.runs.folder import Record

#: The first rung is at most this share of a run.
_FIRST_RUNG = Fraction(1, 8)


def rungs_of(factor: int) -> list[Fraction]:
    """Return the rungs for this `sweep.halving`, first to last.

    They don't depend on the number of jobs, so that a sweep can be extended.
    """
    rungs = [Fraction(1, factor)]
    while rungs[0] > _FIRST_RUNG:
        rungs.insert(0, rungs[0] / factor)
    return rungs


def rung_step(record: Record, rung: Fraction) -> int:
    """Return the step of a rung. A fork's rungs are shares of the steps that it takes itself."""
    first = record["launches"][0].get("step", 0)
    return first + math.ceil((record["timeline"]["total_steps"] - first) * rung)


def rung_scores(record: Record) -> dict[Fraction, float | None]:
    return {Fraction(rung): score for rung, score in record.get("rungs", {}).items()}


def how_far(record: Record) -> tuple[Fraction, bool]:
    """Return a run's last rung and whether it went on from there, which orders runs by length."""
    if not (scores := rung_scores(record)):
        return Fraction(0), False
    last = max(scores)
    return last, record["step"] > rung_step(record, last)
