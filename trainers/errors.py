"""Failures whose message says everything, and hints for mending them."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """A setting or a file is wrong. The message names it, and the fix."""


class DamagedSample(InputError):
    """One sample can't be read. `dataset.max_damaged` lets a run go on without it."""


class TrainingError(RuntimeError):
    """The run can't go on, for a reason that the message explains."""


def nearest(name: str, valid: Iterable[str], cutoff: float = 0.6) -> str | None:
    by_lower_case = {candidate.lower(): candidate for candidate in valid}
    close = difflib.get_close_matches(name.lower(), by_lower_case, n=1, cutoff=cutoff)
    return by_lower_case[close[0]] if close else None


def suggest(name: str, valid: Iterable[str]) -> str:
    valid = list(valid)
    if not valid:
        return "There are none to choose from."
    close = nearest(name, valid)
    return f"Did you mean {close}?" if close else f"Choose from: {', '.join(valid)}."


def in_units(size: float) -> str:
    """Return a number of bytes as text for a message."""
    return f"{size / 2**30:,.2f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"
