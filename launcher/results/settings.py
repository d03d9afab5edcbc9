"""The settings that tell runs apart."""

from collections.abc import Sequence
from typing import Any

from launcher.config.built_in import built_in_option, option_defaults
from launcher.config.hidden import comparable, spelled_alike
from launcher.config.schema import COMPONENTS, OPTIONS
from launcher.config.tree import META, Tree, leaves, select
from launcher.runs.differences import resume_rule

Settings = dict[str, Any]  # by dotted key

_PLACEMENT = ("output_dir", "sweep", "cluster")


def is_bookkeeping(key: str) -> bool:
    """Whether runs that differ only in this key are the same experiment."""
    return resume_rule(key) == "free"


def differing(
    configs: Sequence[Tree], with_implied: bool = False
) -> tuple[list[str], list[Settings]]:
    """The keys that differ, and each config's values for those of them that it has.

    A group's option appears by name, and stands for the values that came with it.
    `with_implied` lists those values too. Empty configs are unknown, and differ from nothing.
    """
    flat = [_flatten(config) if config else {} for config in spelled_alike(configs)]
    known = [settings for settings in flat if settings]
    keys = [key for key in {k: None for s in known for k in s} if _varies(key, known)]
    for group in COMPONENTS:
        if group in keys:
            changed = {key for config in configs for key in _changed_keys(config, group)}
            inside = (key for key in keys if key.startswith(f"{group}."))
            implied = {k for k in inside if not (with_implied or k in changed)}
            keys = [key for key in keys if key not in implied | {f"{group}._target_"}]
    keys.sort(key=lambda key: (key == "seed", key))
    return keys, [{key: s[key] for key in keys if key in s} for s in flat]


def _flatten(config: Tree) -> Settings:
    """Each group's key holds the name of its option, or the `_target_` if no option has it."""
    settings = comparable({k: v for k, v in config.items() if k not in _PLACEMENT})
    own = select(config, f"{META}.own", ())
    for group, name in select(config, f"{META}.options", {}).items():
        if group not in (*COMPONENTS, *_PLACEMENT):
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


def _varies(key: str, runs: Sequence[Settings]) -> bool:
    first = runs[0].get(key, ...)
    return any(run.get(key, ...) != first for run in runs)


def _changed_keys(config: Tree, group: str) -> list[str]:
    """Those that aren't at a shipped option's defaults. Of the user's own option, all."""
    name = built_in_option(group, config.get(group))
    defaults = dict(leaves({group: option_defaults(group, name)})) if name else {}
    return [k for k, x in leaves({group: config.get(group, {})}) if defaults.get(k, ...) != x]
