"""Formats values as the cells of a table."""

from typing import Any

from launcher.config.tree import show
from launcher.results.comparison import Settings
from launcher.results.means import Group
from launcher.results.ranking import Entry


def printable(text: str) -> str:
    """Return the text with its control characters escaped, so that it can't steer a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def number(value: float | None, like: float | None = None) -> str:
    """Format a number in the notation of `like`, so that a spread lines up with its mean."""
    if value is None:
        return ""
    size = abs(value if like is None else like)
    return f"{value:.4f}" if size == 0 or 0.01 <= size < 1e5 else f"{value:.3e}"


def setting(settings: Settings, key: str) -> str:
    """Format a run's value for a key, or "" if it has none. A search's long floats are rounded."""
    value: Any = settings.get(key)
    if isinstance(value, float) and len(repr(value)) > 12:
        return f"{value:.6g}"
    return printable(show(value)) if key in settings else ""


def metric(entry: Entry, name: str) -> str:
    """Format a run's last value for a metric, in parentheses unless the run has finished."""
    metrics = entry.metrics
    if name not in metrics:
        return ""
    text = number(metrics[name]) or "nan"
    return text if entry.is_finished else f"({text})"


def count(group: Group) -> str:
    """Format how many of a group's runs have finished."""
    missing = group.finished < group.expected
    return f"{group.finished} of {group.expected}" if missing else str(group.finished)


def mean(group: Group, name: str) -> str:
    """Format a mean with its deviation, and with its own count if a finished run has no value."""
    found = group.mean(name)
    parts = [number(found.value)] if found.samples else []
    if found.deviation is not None:
        parts += ["±", number(found.deviation, like=found.value)]
    if found.samples < group.finished:
        parts.append(f"({found.samples} of {group.expected})")
    return " ".join(parts)
