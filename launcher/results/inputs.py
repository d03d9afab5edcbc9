"""What tells runs apart: their settings, and their data, code and starting weights."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from launcher.config.tree import leaves, select
from launcher.results.rows import Row
from launcher.results.settings import Settings, differing, is_bookkeeping
from launcher.runs.code import digest
from launcher.runs.differences import DATA_PATHS
from launcher.runs.inputs import SPLITS, versions
from launcher.runs.migrate import completed, is_partial

_Input = tuple[str, str]  # its kind and its name
_SPLIT_TITLES = {"train": "training", "val": "validation", "test": "test", "targets": "target"}


class Differing(NamedTuple):
    setting_keys: list[str]
    input_keys: list[str]
    values: list[Settings]  # for each run, under those of the keys that it has

    @property
    def keys(self) -> list[str]:
        """The seed stays last."""
        return sorted([*self.setting_keys, *self.input_keys], key=lambda key: key == "seed")


def differing_runs(rows: Sequence[Row]) -> Differing:
    """Return the settings that differ, and the inputs that differ where no setting explains it."""
    newest = next((row.config for row in rows if row.config and not is_partial(row.config)), {})
    keys, settings = differing([completed(x.config, newest) if x.config else {} for x in rows])
    inputs = _differing_inputs(rows)
    shown = [
        key
        for key in sorted({k for run in inputs for k in run})
        if _varies_alone(key, rows, inputs)
    ]
    for values, run in zip(settings, inputs, strict=True):
        values |= {_title(key): run[key] for key in shown if key in run}
    return Differing(keys, [*map(_title, shown)], settings)


def differing_inputs(rows: Sequence[Row]) -> list[dict[str, str]]:
    """Return each run's version of each input in which the runs differ, by the input's title."""
    return [{_title(key): value for key, value in run.items()} for run in _differing_inputs(rows)]


def _differing_inputs(rows: Sequence[Row]) -> list[dict[_Input, str]]:
    histories = _varying([{k: tuple(x) for k, x in versions(row.record).items()} for row in rows])
    for row, run in zip(rows, histories, strict=True):
        for kind, name in run:
            if kind == "code":  # the files may differ in comments alone
                run[kind, name] = _without_comments(row, name, run[kind, name])
    return [{k: ", then ".join(map(str, x)) for k, x in run.items()} for run in _varying(histories)]


def _varying(runs: list[dict[_Input, tuple[str, ...]]]) -> list[dict[_Input, tuple[str, ...]]]:
    """An input that a run has not recorded is unknown, and differs from nothing."""
    counts = Counter(key for key, _ in {pair for run in runs for pair in run.items()})
    return [{key: x for key, x in run.items() if counts[key] > 1} for run in runs]


def _without_comments(row: Row, file: str, hashes: tuple[str, ...]) -> tuple[str, ...]:
    copies = [*(f"{file}.{earlier}" for earlier in hashes[:-1]), file]
    with suppress(OSError):
        return tuple(digest((row.dir / "code" / copy).read_bytes()) for copy in copies)
    return hashes


def _varies_alone(key: _Input, rows: Sequence[Row], inputs: list[dict[_Input, str]]) -> bool:
    """Return whether the input differs between runs that agree on the settings that choose it."""
    kind, name = key
    if kind == "code":
        return True
    choosing: Sequence[str] = [name]
    if kind == "data":
        choosing = ["dataset", "task", "model", *DATA_PATHS]
    elif name in SPLITS:
        choosing = DATA_PATHS
    first: dict[str, str] = {}
    for row, run in zip(rows, inputs, strict=True):
        if key in run:
            chosen = leaves({each: select(row.config, each) for each in choosing})
            choice = repr(sorted((k, repr(x)) for k, x in chosen if not is_bookkeeping(k)))
            if first.setdefault(choice, run[key]) != run[key]:
                return True
    return False


def _title(key: _Input) -> str:
    kind, name = key
    if kind == "files":
        return f"{_SPLIT_TITLES[name]} files" if name in SPLITS else f"{name} (content)"
    return name
