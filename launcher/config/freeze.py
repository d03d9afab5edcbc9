"""Turns a composed config into plain values, for a job to run on and a run to keep.

Frozen text is still in OmegaConf's syntax. What can't be stored, or isn't known until the job
starts, stays an interpolation: the run's folder, an enum, a path, or an object from a resolver. So
do most values from the environment, by the rules in `hidden.py`.

Hydra's own section is not kept. Before resolving, we fill it in as Hydra's runner would. The few
settings in it that a job follows, such as `hydra.job.chdir`, are then stored under `META`.
"""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import cache, reduce
from importlib import resources
from operator import getitem
from pathlib import Path, PurePath
from typing import Any

import omegaconf
import yaml
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from hydra.utils import get_class
from omegaconf import DictConfig, OmegaConf, flag_override, open_dict
from omegaconf.errors import InterpolationToMissingValueError, OmegaConfBaseException

from launcher.config.hidden import (
    HiddenValues,
    KeyPath,
    dotted,
    is_harmless,
    read_variable,
    variables_read,
)
from launcher.config.keys import explain_unknown, similar_name
from launcher.config.overrides import Override
from launcher.config.schema import SETTINGS
from launcher.config.schema.root import Config
from launcher.config.search_path import BUILT_IN_ROOT, JOB_NAME
from launcher.config.tree import (
    META,
    REQUIRED,
    Tree,
    assign,
    escape,
    has,
    leaves,
    select,
    to_tree,
    unescape,
)
from launcher.config.validate import required
from launcher.config.yaml_files import QuickLoader
from launcher.secrets import found_in, is_secret, redact_override
from trainers.schema.base import members_of

_MARK = "launcher-run-folder"
#: Stands in for the run's folder. Its two parts serve as Hydra's sweep.dir and sweep.subdir.
RUN_FOLDER = f"/{_MARK}/{_MARK}"

# OmegaConf 2.4 has renamed this.
register_resolver = getattr(
    OmegaConf, "register_new_resolver" if omegaconf.__version__ < "2.4" else "register_resolver"
)
register_resolver("launcher.enum", lambda cls, name: get_class(cls)[str(name)], replace=True)  # type: ignore[index]
register_resolver("launcher.path", lambda text: Path(text), replace=True)
register_resolver("oc.env", read_variable, replace=True)
#: Hydra's settings that a job follows, each with the values that count as its default.
_JOB_SETTINGS: Tree = {
    "job.name": (JOB_NAME,),
    "job.config_name": ("config", BUILT_IN_ROOT, None),
    "job.chdir": (None, False),
    "job.env_set": ({},),
    "job.num": ("???",),
    "verbose": (False,),
    "callbacks": ({},),
    "output_subdir": (None, ".hydra"),
}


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


class _NotStorable(Exception):
    """A value has no form that a YAML file can hold."""


class Resolver:
    """Resolves interpolations to values that can be stored, and collects the failures."""

    def __init__(self, config: DictConfig, meta: Tree | None = None) -> None:
        self._config = config
        #: What is wrong, by key.
        self.problems: dict[str, str] = {}
        #: The keys that refer to a `???`, and what to say if it is never given.
        self.waiting: dict[str, str] = {}
        self.hidden_values = HiddenValues(config, meta or {})

    def resolve(self, raw: Any, path: KeyPath = ()) -> Any:
        """Return the part of the config at `path`, resolved. `raw` is that part, unresolved."""
        if isinstance(raw, dict):
            return {
                _stored_key(name): self.resolve(item, (*path, name)) for name, item in raw.items()
            }
        if isinstance(raw, list | tuple):
            return [self.resolve(item, (*path, index)) for index, item in enumerate(raw)]
        is_interpolation = isinstance(raw, str) and "${" in raw
        if isinstance(raw, int | float | str | None) and not is_interpolation:
            return _stored(raw) if isinstance(raw, Enum) else raw
        key = dotted(path)
        try:
            return self._interpolate(raw, path) if is_interpolation else _stored(raw)
        except _NotStorable:
            if not is_interpolation:
                self.problems[key] = f"{key}: a {type(raw).__name__} can't be saved. Give text."
        except InterpolationToMissingValueError as error:
            awaited = re.search(r"mandatory value: (\S+)", str(error))
            self.waiting[key] = required(awaited[1] if awaited else key)
        except (OmegaConfBaseException, RecursionError) as error:
            self.problems[key] = f"{key}: can't resolve {raw}: {str(error).splitlines()[0]}."
        return raw

    def _interpolate(self, raw: str, path: KeyPath) -> Any:
        with variables_read() as read:
            try:
                value = reduce(getitem, path, self._config)
                if OmegaConf.is_config(value) and not read:  # each item is judged by its own key
                    return self._resolve_section(value, path)
                value = _stored(value)
            except _NotStorable:
                self.hidden_values.note_object(raw, path, read)
                raise
            except OmegaConfBaseException as error:
                hidden = self.hidden_values.to_hide(dotted(path), raw, read)
                is_waiting = isinstance(error, InterpolationToMissingValueError)
                if not hidden or is_waiting or "Environment variable" in str(error):
                    raise
                # A parser's message quotes pieces of the value, which no mask would match.
                names = ", ".join(variable.name for variable in hidden)
                cause = f"{type(error).__name__}, with the hidden value of {names}"
                raise OmegaConfBaseException(cause) from None
        return self.hidden_values.freeze(raw, path, value, read)

    def _resolve_section(self, section: Any, path: KeyPath) -> Any:
        """Resolve an interpolation that refers to a whole mapping or list."""
        above = (reduce(getitem, path[:depth], self._config) for depth in range(len(path)))
        if any(parent is section for parent in above):
            raise RecursionError("these sections refer to each other")
        return self.resolve(OmegaConf.to_container(section), path)


def freeze(draft: Draft, job_number: int | None, to_show: bool) -> tuple[Tree, Resolver]:
    """Return the config as plain values, and the resolver that holds its problems.

    In a sweep, `output_dir` names the sweep's folder, so a job's config leaves it out.
    """
    config, meta, resolver = draft.config, draft.meta, Resolver(draft.config, draft.meta)
    with flag_override(config, "readonly", False):
        describe_job(config, draft.overrides, job_number)
        raw = to_tree(config)
        followed = followed_by_job(raw, in_sweep=job_number is not None)
        values = {name: value for name, value in raw.items() if name != "hydra"}
        names_folder = is_customized(raw, "run.dir")
        interpolations = re.findall(r"\$\{[^}]*", str([values, followed]))
        settings = values | {"hydra": followed}
        if not (interpolations or names_folder):
            resolver.hidden_values.move_secrets(settings)
            frozen = resolver.resolve(settings)
        else:
            point_at_run_folder(config, raw)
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
    for key, value in leaves(frozen):
        if key in SETTINGS and isinstance(value, str) and "launcher.path" in value:
            assign(frozen, key, plain_path(value))
    meta["own"] += _own_keys_like_ours(draft, values, interpolations)
    draft.problems += _misplaced_keys(draft, frozen, interpolations)
    meta["hydra"] = followed
    return frozen | {META: {name: value for name, value in meta.items() if value}}, resolver


def _named_folder(config: DictConfig, raw: Tree, resolver: Resolver) -> Any:
    """Return the folder that `output_dir` or else `hydra.run.dir` names, or None.

    Each of the two keys may just refer to the other.
    """
    if raw["output_dir"] is None:
        config.output_dir = RUN_FOLDER
    with hydra_config_of(config):
        folder = resolver.resolve(raw["output_dir"], ("output_dir",))
        if folder is None or "${output_dir}" in str(folder):
            folder = resolver.resolve(raw["hydra"]["run"]["dir"], ("hydra", "run", "dir"))
    return None if "${output_dir}" in str(folder) else plain_path(folder)


def _is_referred_to(name: str, interpolations: list[str]) -> bool:
    return any(re.search(rf"(?<!\w){re.escape(name)}(?!\w)", text) for text in interpolations)


def _own_keys_like_ours(draft: Draft, values: Tree, interpolations: list[str]) -> list[str]:
    """Return the top-level keys that resemble ours, but are no typos.

    Such a key is one that an interpolation refers to, or a plural in a file, such as `seeds`.
    """
    ours, typed = list(members_of(Config)), {o.key.partition(".")[0] for o in draft.overrides}
    close = {str(name): similar_name(str(name), ours) for name in values if name not in ours}
    return [
        name
        for name, other in close.items()
        if other and name not in draft.meta["own"]
        if _is_referred_to(name, interpolations)
        or (name not in typed and name.rstrip("s") == other.rstrip("s"))
    ]


def _misplaced_keys(draft: Draft, frozen: Tree, interpolations: list[str]) -> list[str]:
    """Return a message for each added key, such as `+lr=0.1`, that belongs in a section.

    At the top level it would be recorded as a key of the user's, and change nothing.
    """
    added = (o.key for o in draft.overrides if o.prefix.startswith("+") and o.key in frozen)
    return [
        explain_unknown(frozen, key)
        for key in added
        if key not in members_of(Config)
        and any(has(frozen, f"{section}.{key}") for section in ("trainer", "optimizer"))
        and not _is_referred_to(key, interpolations)
    ]


def _stored_key(name: Any) -> Any:
    return name.name if isinstance(name, Enum) else name


def _stored(value: Any) -> Any:
    """Return the form in which a resolved value is stored, or raise `_NotStorable`."""
    if OmegaConf.is_config(value):
        value = OmegaConf.to_container(value, resolve=True, throw_on_missing=False)
    if isinstance(value, dict):
        return {_stored_key(name): _stored(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_stored(item) for item in value]
    if isinstance(value, Enum):
        return f"${{launcher.enum:{class_path(type(value))},'{value.name}'}}"
    if isinstance(value, PurePath):
        return "${launcher.path:'" + _stored(str(value)).replace("'", r"\'") + "'}"
    if isinstance(value, str) and value != REQUIRED:
        value = escape(value).replace(RUN_FOLDER, "${output_dir}")
    if not isinstance(value, str | int | float | None) or _MARK in str(value):
        raise _NotStorable
    return value


def class_path(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def plain_path(value: Any) -> Any:
    """Return a stored `Path` as text, which is how our own keys hold paths."""
    found = re.fullmatch(r"\$\{launcher\.path:'(.*)'\}", value) if isinstance(value, str) else None
    return found[1].replace(r"\'", "'") if found else value


def schemas_in(node: DictConfig, raw: Tree, prefix: str = "") -> Iterator[tuple[str, str]]:
    """Yield the key and the dataclass of each outermost structured node below the top."""
    for name in (name for name, value in raw.items() if isinstance(value, dict)):
        if (cls := OmegaConf.get_type(node[name])) in (dict, None):
            yield from schemas_in(node[name], raw[name], f"{prefix}{name}.")
        elif name != "hydra":
            yield f"{prefix}{name}", class_path(cls)


@contextmanager
def hydra_config_of(config: DictConfig) -> Iterator[None]:
    """Let `${hydra:…}` read this config for a while."""
    instance = HydraConfig.instance()
    before = instance.cfg
    instance.set_config(config)
    try:
        yield
    finally:
        instance.cfg = before


def absolute(frozen_path: Any) -> str:
    """Return the absolute path that a frozen value names."""
    return os.path.abspath(os.path.expanduser(unescape(str(frozen_path))))


@cache
def _hydra_default_file(config_path: str) -> Tree:
    return yaml.load((resources.files("hydra.conf") / config_path).read_bytes(), QuickLoader)


def is_customized(raw: Tree, key: str) -> bool:
    """Return whether the user has set Hydra's `run.dir`, `sweep.dir` or `sweep.subdir`."""
    defaults = _hydra_default_file("hydra/output/default.yaml")
    return select(raw["hydra"], key) != select(defaults, key)


def describe_job(config: DictConfig, overrides: Sequence[Override], number: int | None) -> None:
    """Fill in what Hydra's own runner would, for `${hydra:…}` to read."""
    hydra = config.hydra
    task = [o for o in overrides if not o.key.startswith(("hydra.", "hydra/"))]
    task = [replace(o, text="hidden") if _reveals_hidden_value(config, o) else o for o in task]
    refer_to_copied_variables(config)
    hydra.overrides.task = [str(override) for override in task]
    hydra.runtime.cwd, hydra.runtime.output_dir = os.getcwd(), RUN_FOLDER
    if number is not None:
        hydra.job.num, hydra.job.id = number, str(number)
    hydra.mode = RunMode.RUN if number is None else RunMode.MULTIRUN
    if not OmegaConf.is_interpolation(hydra.job, "override_dirname"):  # from Hydra 1.4, it is one
        style = hydra.job.config.override_dirname
        kept = sorted(str(o) for o in task if o.key.partition("@")[0] not in style.exclude_keys)
        hydra.job.override_dirname = style.item_sep.join(kept).replace("=", style.kv_sep)


def refer_to_copied_variables(config: DictConfig) -> None:
    """Replace the values that `hydra.job.env_copy` has copied by references to their variables."""
    for name in config.hydra.job.env_copy:
        variables = config.hydra.job.env_set
        with open_dict(variables):
            variables[name] = f"${{oc.env:{name}}}"


def _reveals_hidden_value(config: DictConfig, override: Override) -> bool:
    """Return whether a folder that is named after this override would give a hidden value away."""
    if redact_override(str(override)) != str(override):
        return True
    if "${" not in (override.text or "").replace("\\${", ""):
        return False
    with variables_read() as read, suppress(OmegaConfBaseException, RecursionError):
        if OmegaConf.is_config(value := OmegaConf.select(config, override.key)):
            OmegaConf.to_container(value, resolve=True)
    if override.key in SETTINGS and not any(found_in(name, text or "") for name, text in read):
        return False
    return any(text and (is_secret(name, text) or not is_harmless(text)) for name, text in read)


def point_at_run_folder(config: DictConfig, raw: Tree) -> None:
    """Set those of Hydra's folders that the user has not set to the run's folder."""
    parent, name = os.path.split(RUN_FOLDER)
    for key, value in {"run.dir": RUN_FOLDER, "sweep.dir": parent, "sweep.subdir": name}.items():
        if not is_customized(raw, key):
            OmegaConf.update(config.hydra, key, value)


def followed_by_job(raw: Tree, in_sweep: bool) -> Tree:
    """Return those of Hydra's settings for a job that are not at their defaults, unresolved."""
    hydra, followed = raw["hydra"], Tree()
    for name in hydra["job"]["env_copy"]:  # jobs inherit these
        hydra["job"]["env_set"].pop(name, None)
    defaults = _JOB_SETTINGS | {
        "job_logging": (_hydra_default_file("hydra/job_logging/default.yaml"),)
    }
    for key, usual in defaults.items():
        if (value := select(hydra, key)) not in usual:
            assign(followed, key, value)
    if in_sweep and is_customized(raw, "sweep.subdir"):
        assign(followed, "sweep.subdir", hydra["sweep"]["subdir"])
    return followed
