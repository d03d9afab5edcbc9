"""What tells runs apart: their settings, and their data, code and starting weights."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from launcher.config.built_in import built_in_option, option_defaults
from launcher.config.hidden import comparable, spelled_alike
from launcher.config.schema import COMPONENTS, OPTIONS
from launcher.config.tree import META, PROGRAM, Tree, is_program, leaves, select
from launcher.results.rows import RunRow
from launcher.runs.code import syntax_hash
from launcher.runs.differences import DATA_PATHS, resume_rule
from launcher.runs.folder import comparable_configs
from launcher.runs.inputs import SPLITS, versions

Settings = dict[str, Any]  # by dotted key

_WHERE_IT_RAN = ("output_dir", "remote_dir", "sweep", "cluster")
_Input = tuple[str, str]  # its kind and its name
_SPLIT_TITLES = {"train": "training", "val": "validation", "test": "test", "targets": "target"}


def is_bookkeeping(key: str) -> bool:
    """Return whether runs that differ only in this key are the same experiment."""
    return resume_rule(key) == "free"


def differing_settings(
    configs: Sequence[Tree], with_implied: bool = False
) -> tuple[list[str], list[Settings]]:
    """Return the keys that differ, and each config's values for those of them that it has.

    A group's option appears by name, and stands for the values that came with it. `with_implied`
    lists those values too. An empty config is unknown, and differs from nothing.
    """
    flat = [all_settings(config) if config else {} for config in spelled_alike(configs)]
    known = [settings for settings in flat if settings]
    keys = [key for key in {k: None for s in known for k in s} if _varies(key, known)]
    has_programs = any(map(is_program, configs))
    if has_programs and not with_implied:
        keys = [key for key in keys if not _follows_from_option(key, keys, known)]
    for group in COMPONENTS:
        if group in keys and not has_programs:
            changed = {key for config in configs for key in _changed_keys(config, group)}
            inside = (key for key in keys if key.startswith(f"{group}."))
            implied = {k for k in inside if not (with_implied or k in changed)}
            implied.add(target := f"{group}._target_")
            if _varies_within_an_option(target, group, known):
                implied.remove(target)
            keys = [key for key in keys if key not in implied]
    keys.sort(key=lambda key: (key == "seed", key))
    return keys, [{key: s[key] for key in keys if key in s} for s in flat]


def all_settings(config: Tree) -> Settings:
    """Return the settings by dotted key, with each group's option, or else its `_target_`."""
    if is_program(config):
        return _program_settings(config)
    settings = comparable({k: v for k, v in config.items() if k not in _WHERE_IT_RAN})
    own = select(config, f"{META}.own", ())
    for group, name in select(config, f"{META}.options", {}).items():
        if group not in (*COMPONENTS, *_WHERE_IT_RAN):
            settings.setdefault(group, name)
        elif group in settings and (group in own or name not in [*OPTIONS[group], "custom"]):
            if not built_in_option(group, config[group]):
                settings[f"{group}._target_"] = settings[group]
            settings[group] = name
    if isinstance(trackers := config.get("tracker", {}), dict):
        for name in trackers:
            settings.pop(f"tracker.{name}", None)
        settings["tracker"] = ",".join(trackers) or "none"
    return settings


def _program_settings(config: Tree) -> Settings:
    """Return a Hydra program's settings and options, under the names that it gives them."""
    settings = {key.removeprefix(f"{PROGRAM}."): x for key, x in comparable(config).items()}
    for key in [key for key in settings if key.startswith("hydra.choices.")]:
        option = settings.pop(key)
        settings.setdefault(key.removeprefix("hydra.choices."), option)
    return settings


def _follows_from_option(key: str, differing: Sequence[str], runs: Sequence[Settings]) -> bool:
    """Return whether the key lies in a group whose option differs, and tells the key's value."""
    groups = (group for group in differing if key.startswith(f"{group.replace('/', '.')}."))
    return any(not _varies_within_an_option(key, group, runs) for group in groups)


def _varies(key: str, runs: Sequence[Settings]) -> bool:
    first = runs[0].get(key, ...)
    return any(run.get(key, ...) != first for run in runs)


def _varies_within_an_option(key: str, group: str, runs: Sequence[Settings]) -> bool:
    pairs = {(repr(run.get(group)), repr(run.get(key))) for run in runs}
    return len(pairs) > len({option for option, _ in pairs})


def _changed_keys(config: Tree, group: str) -> list[str]:
    """Return a group's keys that aren't at a shipped option's defaults, or all of a user's own."""
    name = built_in_option(group, config.get(group))
    defaults = dict(leaves({group: option_defaults(group, name)})) if name else {}
    return [k for k, x in leaves({group: config.get(group, {})}) if defaults.get(k, ...) != x]


class Differing(NamedTuple):
    """The settings and the inputs in which some runs differ."""

    setting_keys: list[str]
    input_keys: list[str]
    values: list[Settings]  # for each run, under those of the keys that it has

    @property
    def keys(self) -> list[str]:
        """The keys of both, with the seed last."""
        return sorted([*self.setting_keys, *self.input_keys], key=lambda key: key == "seed")


def differing_runs(rows: Sequence[RunRow]) -> Differing:
    """Return the settings that differ, and the inputs that differ where no setting explains it."""
    keys, settings = differing_settings(comparable_configs([row.config or {} for row in rows]))
    inputs = _differing_inputs(rows)
    shown = [
        key
        for key in sorted({k for run in inputs for k in run})
        if _varies_under_same_settings(key, rows, inputs)
    ]
    for values, run in zip(settings, inputs, strict=True):
        values |= {_title(key): run[key] for key in shown if key in run}
    return Differing(keys, [*map(_title, shown)], settings)


def differing_inputs(rows: Sequence[RunRow]) -> list[dict[str, str]]:
    """Return each run's version of each input in which the runs differ, by the input's title."""
    return [{_title(key): value for key, value in run.items()} for run in _differing_inputs(rows)]


def _differing_inputs(rows: Sequence[RunRow]) -> list[dict[_Input, str]]:
    histories = _varying([{k: tuple(x) for k, x in versions(row.record).items()} for row in rows])
    for row, run in zip(rows, histories, strict=True):
        for kind, name in run:
            if kind == "code":  # the files may differ in comments alone
                run[kind, name] = _without_comments(row, name, run[kind, name])
    return [{k: ", then ".join(map(str, x)) for k, x in run.items()} for run in _varying(histories)]


def _varying(runs: list[dict[_Input, tuple[str, ...]]]) -> list[dict[_Input, tuple[str, ...]]]:
    """Keep the inputs that differ. One that a run has not recorded differs from nothing."""
    counts = Counter(key for key, _ in {pair for run in runs for pair in run.items()})
    return [{key: x for key, x in run.items() if counts[key] > 1} for run in runs]


def _without_comments(row: RunRow, file: str, hashes: tuple[str, ...]) -> tuple[str, ...]:
    """Return hashes of a module's stored versions that ignore comments, if they can be read."""
    copies = [*(f"{file}.{earlier}" for earlier in hashes[:-1]), file]
    with suppress(OSError):
        return tuple(syntax_hash((row.dir / "code" / copy).read_bytes()) for copy in copies)
    return hashes


def _varies_under_same_settings(
    key: _Input, rows: Sequence[RunRow], inputs: list[dict[_Input, str]]
) -> bool:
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
