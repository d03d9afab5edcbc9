"""Picks the runs, the metrics and the keys that the arguments of `launcher runs` name."""

import os
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any

from launcher.config.overrides import parse_with_hydra, split_items
from launcher.config.schema.conditions import no_such_metric
from launcher.config.tree import show
from launcher.errors import ConfigError
from launcher.results.cells import setting
from launcher.results.comparison import Settings, all_settings
from launcher.results.rows import RunRow
from trainers.errors import nearest, suggest

_STATUSES = (
    "finished",
    "failed",
    "running",
    "pending",
    "paused",
    "pruned",
    "interrupted",
    "damaged",
)


def matching_rows(rows: Sequence[RunRow], filters: Sequence[str]) -> list[RunRow]:
    """Return the runs that pass every filter. `KEY=A,B` passes a run that has either value."""
    if not filters:
        return list(rows)
    runs = [(row, _settings_of(row) | {"status": row.record["status"]}) for row in rows]
    keys = {key: None for _, settings in runs for key in settings}
    for text in filters:
        key, _, values = text.partition("=")
        _check_key(text, key, list(keys))
        wanted = split_items(values)
        if not wanted:
            raise ConfigError(f"{text}: give a value after the =. For an empty text, write \"''\".")
        for status in wanted if key == "status" else ():
            if status not in _STATUSES:
                raise ConfigError(f"{text}: no such status. {suggest(status, _STATUSES)}")
        runs = [run for run in runs if any(_has(run[1], key, x) for x in (values, *wanted))]
    return [row for row, _ in runs]


def matching_metrics(rows: Sequence[RunRow], globs: Sequence[str]) -> list[str]:
    """Return the metrics that have these names or match these globs, in the order given."""
    known = sorted({name for row in rows for name in row.record.get("metrics", {})})
    found = []
    for glob in globs:
        names = [glob] if glob in known else [name for name in known if fnmatchcase(name, glob)]
        if not names:
            raise ConfigError(f"--metric: {no_such_metric(glob, known)}")
        found += names
    return list(dict.fromkeys(found))


def check_averaged_keys(rows: Sequence[RunRow], keys: Sequence[str]) -> None:
    for key in keys:
        if not any(key in _settings_of(row) for row in rows):
            _check_key("--mean-over", key, [*_settings_of(rows[0])])


def _check_key(argument: str, key: str, known: Sequence[str]) -> None:
    """Refuse a key that no run has, since a typo would look like an answer."""
    if key in known:
        return
    longer = [name for name in known if name.endswith(f".{key}")]
    close = " or ".join(longer) or nearest(key, known)
    hint = f"Did you mean {close}?" if close else "A run's config.yaml lists its settings."
    raise ConfigError(f"{argument}: none of these runs has the setting {key}. {hint}")


def _settings_of(row: RunRow) -> Settings:
    return all_settings(row.config) if row.config else {}


def _has(settings: Settings, key: str, text: str) -> bool:
    """Return whether the setting has this value, or is shown in the table as this text."""
    if key not in settings:
        return False
    value = settings[key]
    if text in (show(value), setting(settings, key)):
        return True
    if value == os.path.abspath(os.path.expanduser(text)):  # a config holds absolute paths
        return True
    parsed = parse_with_hydra(f"key={text}")
    return bool(parsed and not parsed.is_sweep_override() and _equal(value, parsed.value()))


def _equal(first: Any, second: Any) -> bool:
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and all(map(_equal, first, second))
    return first == second and isinstance(first, bool) == isinstance(second, bool)
