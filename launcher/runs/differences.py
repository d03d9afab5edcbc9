"""How two configs differ, and which differences change a run's results."""

import glob
import hashlib
import json
import math
import os
from collections.abc import Collection
from typing import Any

from launcher.config.built_in import components
from launcher.config.hidden import comparable, spelled_alike
from launcher.config.schema import SETTINGS
from launcher.config.schema.evaluation import VALIDATION_KEYS
from launcher.config.schema.root import Config, follows_scores
from launcher.config.tree import Tree, is_program, select, show, unescape
from trainers.schema.base import Resume, members_of

#: Data may move while a run is under way. Its fingerprint says whether it is still the same.
DATA_PATHS = tuple(key for key, setting in SETTINGS.items() if setting.resume == "data")
#: A resume may change these, but then doesn't equal an unbroken run bit for bit.
INEXACT = tuple(key for key, setting in SETTINGS.items() if setting.resume == "inexact")
_BATCH = ("batch_size", "accumulate", "devices", "nodes")

#: The old and the new value, by key.
Differences = dict[str, tuple[Any, Any]]


def resume_rule(key: str) -> Resume:
    """Return what a resume may do with a key. An undeclared key has the rule of its section."""
    declared = SETTINGS.get(key) or members_of(Config).get(key.partition(".")[0])
    return declared.resume if declared else "fixed"


def global_batch(config: Tree) -> int:
    return math.prod(config["trainer"][name] for name in _BATCH)


def differences(before: Tree, after: Tree) -> Differences:
    """Return all settings in which two configs differ."""
    old, new = map(comparable, spelled_alike([before, after]))
    pairs = {key: (old.get(key, "not set"), new.get(key, "not set")) for key in old | new}
    changed = {key: (a, b) for key, (a, b) in pairs.items() if a != b and repr(a) != repr(b)}
    # Another option has other keys, which needn't be listed one by one.
    replaced = tuple(f"{key}." for key, _, _ in components(before | after) if key in changed)
    return {key: values for key, values in changed.items() if not key.startswith(replaced)}


def data_moved(before: Tree, after: Tree, hashed: Collection[str]) -> bool:
    """Return whether the inputs are at other paths. See `result_changing` for `hashed`."""
    if any(select(before, key) != select(after, key) for key in DATA_PATHS):
        return True
    changed = differences(before, after)
    return any(_names_other_files(*values) for key, values in changed.items() if key in hashed)


def _names_other_files(old: Any, new: Any) -> bool:
    """Return whether two values differ only in strings, and each new string names a file."""
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return all(a == b or _names_other_files(a, b) for a, b in zip(old, new, strict=True))
    if not (isinstance(old, str) and isinstance(new, str)):
        return False
    path = os.path.expanduser(unescape(new))
    return os.path.exists(path) or any(glob.iglob(path))


def holds_out(config: Tree) -> bool:
    """Return whether validation takes a share of the training data."""
    given = any(select(config, key) for key in VALIDATION_KEYS)
    return bool(select(config, "dataset.holdout")) and not given


def _counts_evaluations(config: Tree) -> bool:
    return bool(config["trainer"]["patience"]) or follows_scores(config["scheduler"])


def result_changing(
    before: Tree, after: Tree, planned_batch: int | None = None, hashed: Collection[str] = ()
) -> Differences:
    """Return the differences that a resume refuses.

    Args:
        before: The run's config.
        after: Today's config.
        planned_batch: The run's global batch, which is accepted.
        hashed: The keys whose files the run has hashed. They may name other paths, since the job
            compares the files there.
    """
    changed = differences(before, after)
    if is_program(after):
        return changed
    fixed = {key for key in changed if resume_rule(key) == "fixed"}
    paths = {key for key in fixed if _names_other_files(*changed[key])}
    if moved := paths.intersection(hashed):
        # A top-level key, such as paths.data, acts only through the keys that refer to it.
        fixed -= moved | {key for key in paths if key.partition(".")[0] not in members_of(Config)}
    if global_batch(after) not in (global_batch(before), planned_batch):
        fixed |= {"trainer.batch_size", "trainer.accumulate"}
    if not _counts_evaluations(after) and None not in changed.get("eval.every", ()):
        fixed.discard("eval.every")
    for key, (old, new) in changed.items():
        if old is None and key in SETTINGS and new == SETTINGS[key].null_means:
            fixed.discard(key)
    return {key: values for key, values in changed.items() if key in fixed}


def settings_hash(config: Tree, also: Collection[str] = ()) -> str:
    """Return a hash of the settings that affect results, and of the keys in `also`."""
    every = comparable(config)
    settings = {key: x for key, x in every.items() if resume_rule(key) in ("fixed", "data")}
    if not is_program(config):
        if not _counts_evaluations(config):
            settings["eval.every"] = config["eval"]["every"] is not None
        settings |= {"trainer.batch_size": global_batch(config)}
    text = json.dumps([sorted(settings.items()), [every.get(key) for key in sorted(also)]])
    return hashlib.sha256(text.encode()).hexdigest()[:10]


def describe(changes: Differences) -> str:
    """Return an indented line for each difference, for a message."""
    return "\n".join(
        f"  {k}: was {show(old)}, now {show(new)}" for k, (old, new) in changes.items()
    )
