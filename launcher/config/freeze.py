"""Turns a composed config into plain values, for a job to run on and a run to keep."""

import re
from dataclasses import dataclass, field
from typing import Any

from omegaconf import DictConfig, flag_override

from launcher.config import hydra_settings
from launcher.config.built_in import built_in_option, components
from launcher.config.hints import explain_unknown, misspelled
from launcher.config.interpolation import (
    RUN_FOLDER,
    Resolver,
    absolute,
    hydra_config_of,
    plain_path,
)
from launcher.config.overrides import Override
from launcher.config.schema import SETTINGS
from launcher.config.schema.root import Config
from launcher.config.tree import META, Tree, assign, has, leaves, to_tree
from trainers.schema.base import members_of


@dataclass
class Draft:
    """A config with its overrides applied, not yet resolved or checked."""

    config: DictConfig
    meta: Tree
    overrides: list[Override]
    notes: list[str]
    problems: list[str]
    #: The overrides of keys that this config lacks, with a message for each.
    unknown: dict[str, str] = field(default_factory=dict)


def freeze(draft: Draft, job_number: int | None, to_show: bool) -> tuple[Tree, Resolver]:
    """The config as plain values. In a sweep, `output_dir` is the sweep's, and so left out."""
    config, meta, resolver = draft.config, draft.meta, Resolver(draft.config, draft.meta)
    with flag_override(config, "readonly", False):
        hydra_settings.describe_job(config, draft.overrides, job_number)
        raw = to_tree(config)
        followed = hydra_settings.followed_by_job(raw, in_sweep=job_number is not None)
        values = {name: value for name, value in raw.items() if name != "hydra"}
        names_folder = hydra_settings.is_customized(raw, "run.dir")
        interpolations = re.findall(r"\$\{[^}]*", str([values, followed]))
        settings = values | {"hydra": followed}
        if not (interpolations or names_folder):
            resolver.hidden_values.move_secrets(settings)
            frozen = resolver.resolve(settings)
        else:
            hydra_settings.point_at_run_folder(config, raw)
            with hydra_config_of(config):
                resolver.hidden_values.move_secrets(settings)
            folder = _named_folder(config, raw, resolver) if job_number is None else None
            shown = to_show and folder
            config.output_dir = folder if shown else RUN_FOLDER
            with flag_override(config.hydra, "readonly", False):
                config.hydra.runtime.output_dir = absolute(folder) if shown else RUN_FOLDER
            with hydra_config_of(config):
                frozen = resolver.resolve(settings | {"output_dir": None}) | {"output_dir": folder}
    meta["hidden"] = resolver.hidden_values.compared_texts(frozen)
    followed = frozen.pop("hydra")
    if job_number is not None:
        frozen["output_dir"] = None
    for key, value in leaves(frozen) if "launcher.path" in str(frozen) else ():
        if key in SETTINGS:
            assign(frozen, key, plain_path(value))
    meta["own"] += _meant_lookalikes(draft, values, interpolations)
    draft.problems += _misplaced(draft, frozen, interpolations)
    built_in = {key: built_in_option(group, node) for key, group, node in components(frozen)}
    meta |= {"built_in": {key: name for key, name in built_in.items() if name}, "hydra": followed}
    return frozen | {META: {name: value for name, value in meta.items() if value}}, resolver


def _named_folder(config: DictConfig, raw: Tree, resolver: Resolver) -> Any:
    """`output_dir`, or else `hydra.run.dir`. Each may just refer to the other."""
    if raw["output_dir"] is None:
        config.output_dir = RUN_FOLDER
    with hydra_config_of(config):
        folder = resolver.resolve(raw["output_dir"], ("output_dir",))
        if folder is None or "${output_dir}" in str(folder):
            folder = resolver.resolve(raw["hydra"]["run"]["dir"], ("hydra", "run", "dir"))
    return None if "${output_dir}" in str(folder) else plain_path(folder)


def _is_used(name: str, interpolations: list[str]) -> bool:
    return any(re.search(rf"(?<!\w){re.escape(name)}(?!\w)", text) for text in interpolations)


def _meant_lookalikes(draft: Draft, values: Tree, interpolations: list[str]) -> list[str]:
    """Top-level keys close to ours, but referred to, or a file's plural such as `seeds`."""
    ours, typed = list(members_of(Config)), {o.key.partition(".")[0] for o in draft.overrides}
    close = {str(name): misspelled(str(name), ours) for name in values if name not in ours}
    return [
        name
        for name, other in close.items()
        if other and name not in draft.meta["own"]
        if _is_used(name, interpolations)
        or (name not in typed and name.rstrip("s") == other.rstrip("s"))
    ]


def _misplaced(draft: Draft, frozen: Tree, interpolations: list[str]) -> list[str]:
    """`+lr=0.1` would be recorded as a key of the user's, and change nothing."""
    added = (o.key for o in draft.overrides if o.prefix.startswith("+") and o.key in frozen)
    return [
        explain_unknown(frozen, key)
        for key in added
        if key not in members_of(Config)
        and any(has(frozen, f"{section}.{key}") for section in ("trainer", "optimizer"))
        and not _is_used(key, interpolations)
    ]
