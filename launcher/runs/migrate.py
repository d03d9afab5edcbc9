"""Upgrades stored configs and sweeps as they are read. All other code knows only today's format.

Format 2 added the `META` section to configs, with the user's own top-level keys, and to records
the copy of the user's code and the list of launches.
"""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from launcher.config.built_in import built_in_option, components, fill_defaults, option_defaults
from launcher.config.hidden import copy_setting, hidden_in, spelled_alike
from launcher.config.overrides import key_of
from launcher.config.schema import COMPONENTS, OPTIONS
from launcher.config.schema.root import Config
from launcher.config.targets import class_name, why_not_found
from launcher.config.tree import META, Tree, assign, escape, has, leaves, map_text, select
from launcher.errors import ConfigError
from launcher.secrets import MASK, PREFIX
from trainers.schema.base import members_of

if TYPE_CHECKING:
    from trainers.data.stamps import Stamps

FORMAT = 3
#: In `META`: the config was stored without the user's own top-level keys.
_PARTIAL = "partial"
_EXTENSIONS = "bmp gif jfif jpeg jpg pbm pgm png pnm ppm tif tiff webp".split()  # noqa: SIM905
#: The keys that format 1 lacked and whose default would read its data otherwise, by data set.
_IMPLIED: dict[str | None, Tree] = {
    "image_folder": {"exact_labels": True, "extensions": _EXTENSIONS},
    "text": {"exact_labels": True},
}
#: The values that each had in format 1, and those that it has now.
_CHANGED_DEFAULTS: dict[str, tuple[list[Any], list[Any]]] = {
    "dataset.exact_labels": ([True], [False]),
    "dataset.extensions": ([_EXTENSIONS], [None]),
    "dataset.augment.flip": ([True], [False]),
    "dataset.holdout": ([0.1, 0.2], ["auto"]),
    "head.workspace_mb": ([256], ["auto"]),
    "trainer.duration": (["600steps", "100steps"], ["auto"]),
}
#: How format 2 stored a value with a secret: it reads a variable, or another key that does.
_REFERS_TO_SECRET = re.compile(r"(?<!\\)\$\{oc\.env:|^\$\{(?!output_dir\})[\w.]+\}$")
_VARIABLE = re.compile(r"(\$\{oc\.decode:)?\$\{oc\.env:[^{}]*\}(?(1)\})")
_OUR_PACKAGES = tuple(
    f"trainers.{name}." for name in ("data", "models", "tasks", "heads", "optim", "precision")
)


def migrate_config(config: Tree) -> Tree:
    """For any saved config, such as the output of `--cfg job`."""
    if not isinstance(meta := config.setdefault(META, {}), dict):
        raise ConfigError(f"{META}: launcher writes this section. Leave it out.")
    is_named = "options" in meta
    for key, group, node in components(config):
        target, name = str(node.get("_target_")), select(meta, "built_in", {}).get(key)
        if "_target_" in node and not built_in_option(group, node):
            name = name or (
                _by_class_name(group, target) if target.startswith(_OUR_PACKAGES) else None
            )
            if name in OPTIONS[group] and _has_moved(
                target, option_defaults(group, name)["_target_"]
            ):
                node["_target_"] = option_defaults(group, name)["_target_"]
        name = built_in_option(group, node)
        if (
            not is_named
            and name
            and key == group
            and node.keys() <= option_defaults(group, name).keys()
        ):
            meta.setdefault("options", {})[group] = name
    return config


def migrate_stored_config(config: Tree, overrides: Sequence[str]) -> Tree:
    """For the config of a run, or of a sweep's job, which was started with these overrides."""
    is_format_1 = META not in config
    migrate_config(config)
    if is_format_1:
        config[META] |= {_PARTIAL: True, "plain": True}
        config["dataset"] |= deepcopy(
            _IMPLIED.get(built_in_option("dataset", config["dataset"]), {})
        )
        for key, _, name in (text.lstrip("+").partition("=") for text in overrides):
            if name and "." not in key and (key in COMPONENTS or key not in config):
                config[META].setdefault("options", {}).setdefault(key, name)
    config.setdefault("tracker", {})
    if select(config, "head.backend") == "c" and built_in_option("head", config["head"]):
        config["head"]["backend"] = "auto"  # Formats 1 and 2 had a backend in C.
    fill_defaults(config)
    return config


def migrate_sweep(content: dict[str, Any]) -> dict[str, Any]:
    for job in content["jobs"].values():
        config = map_text(job["config"], escape) if content["format"] == 1 else job["config"]
        job["config"] = migrate_stored_config(config, job["overrides"])
    if content["format"] == 1 and (search := content["command"].get("search")):
        search["axes"] = [entry for entry in search.pop("space") if "=" in entry]
    if typed := select(content, "command.search.overrides"):
        typed[:] = ["head.backend=auto" if text == "head.backend=c" else text for text in typed]
    return content


def check_is_whole(config: Tree, record: Tree) -> None:
    """Raise ValueError for a config that has lost its end. Since format 2, `META` stands there."""
    must_have_meta = META in config or record.get("format", 1) > 1
    if must_have_meta and not isinstance(config.get(META), dict):
        raise ValueError("it is cut short")


def migrate_stamps(stamps: "Stamps", written_in: bytes) -> "Stamps":
    """Format 2 named no format here, and of a large set of files its checksums were of samples."""
    from trainers.data.stamps import CHECKSUM, SIZE, UNKNOWN  # imports NumPy

    is_small = len(stamps.table) <= 5000 and stamps.table[:, SIZE].sum() <= 128 * 2**20
    if written_in or stamps.files.parsed or is_small:
        return stamps
    table = stamps.table.copy()
    table[:, CHECKSUM] = UNKNOWN
    return replace(stamps, table=table)


def with_named_labels(
    stored: dict[str, list["Stamps"]], today: Mapping[str, Sequence[object]], record: Tree
) -> dict[str, list["Stamps"]]:
    """Format 2 put all that a user's data set names under "train", in the order of its keys."""
    keys = [key for key, sets in today.items() if key.startswith("dataset.") for _ in sets]
    is_old = not has(record, "inputs.files")
    if not is_old or today.get("train") or len(keys) != len(stored.get("train", ())):
        return stored
    relabelled = {label: sets for label, sets in stored.items() if label != "train"}
    for key, stamps in zip(keys, stored.get("train", ()), strict=True):
        relabelled.setdefault(key, []).append(stamps)
    return relabelled


def launches_of(record: dict[str, Any]) -> list[dict[str, Any]]:
    """Format 1 kept only the provenance of a run's last launch."""
    return record.get("launches") or [record["provenance"]]


def in_terms_of(stored: Tree, current: Tree) -> Tree:
    """A stored config to compare with one composed today, without what only seems to differ."""
    stored = map_text(stored, str)
    for key, group, node in components(stored):
        old, new = node.get("_target_"), select(current, f"{key}._target_")
        names = [select(config, f"{META}.options", {}).get(group) for config in (stored, current)]
        is_same_option = bool(names[0]) and names[0] == names[1]
        if old and new and old != new and (is_same_option or class_name(old) == class_name(new)):
            node["_target_"] = new if why_not_found(old) else old
    _accept_unhashed_values(stored, current)
    _, stored = spelled_alike([current, stored])
    return completed(stored, current)


def continue_as(stored: Tree, config: Tree, overrides: Sequence[str]) -> None:
    """Where a command meets a run or a sweep begun in format 1, it gets that format's defaults."""
    if not began_in_format_1(stored):
        return
    config[META]["plain"] = True
    typed = set(map(key_of, overrides))
    was, now = (built_in_option("dataset", each["dataset"]) for each in (stored, config))
    for key, (old, new) in _CHANGED_DEFAULTS.items():
        if key in typed or (key.startswith("dataset.") and not (was and was == now)):
            continue
        if select(stored, key) in old and select(config, key) in new:
            assign(config, key, select(stored, key))


def began_in_format_1(config: Tree) -> bool:
    """Then users' classes get plain lists and dicts, and any objective of that time is scored."""
    return bool(select(config, f"{META}.plain"))


def is_partial(config: Tree) -> bool:
    return has(config, f"{META}.{_PARTIAL}")


def completed(stored: Tree, current: Tree) -> Tree:
    """What format 1 left out, or wrote out where we now keep an interpolation, is `current`'s."""
    if not is_partial(stored):
        return stored
    stored = map_text(stored, str)
    stored |= {name: x for name, x in current.items() if name not in (META, *members_of(Config))}
    for key, value in leaves(current):
        if re.search(r"\$\{(output_dir|oc\.env:)", str(value)) and has(stored, key):
            assign(stored, key, value)
    stored[META]["hidden"] = dict(hidden_in(current))
    return stored


def _accept_unhashed_values(stored: Tree, current: Tree) -> None:
    """Format 2 took values for secrets by their names and lengths, and kept no hash of them.

    Such a setting counts as unchanged if what was kept of it fits today's value.
    """
    rests = select(stored, f"{META}.masked", {})
    for key, value in list(leaves(stored)):
        is_old_secret = key in rests or _REFERS_TO_SECRET.search(str(value))
        if not is_old_secret or key in hidden_in(stored) or not has(current, key):
            continue
        was_typed = PREFIX in str(value)
        if not (was_typed or key in hidden_in(current)):
            continue
        rest = rests.get(key) or (_VARIABLE.sub(MASK, str(value)) if was_typed else MASK)
        with suppress(OmegaConfBaseException):
            today = OmegaConf.create(current | {"output_dir": escape("${output_dir}")})
            pattern = ".*".join(map(re.escape, rest.split(MASK)))
            if re.fullmatch(pattern, str(OmegaConf.select(today, key)), re.DOTALL):
                copy_setting(key, current, stored)


def _by_class_name(group: str, target: str) -> str | None:
    shipped = ((name, option_defaults(group, name)["_target_"]) for name in OPTIONS[group])
    return next((name for name, other in shipped if class_name(other) == class_name(target)), None)


def _has_moved(old: str, new: str) -> bool:
    """Or else someone has edited the `_target_`, to a class of their own."""
    could_be_ours = old.startswith("trainers.") or class_name(old) == class_name(new)
    return could_be_ours and why_not_found(old) is not None
