"""Resolves interpolations to values that can be stored, with a message for each that fails.

Frozen text is still in OmegaConf's syntax. What can't be stored, or isn't known until the job
starts, stays an interpolation: the run's folder, an enum, a path, or an object from a resolver.
So do most values from the environment, by the rules in `environment.py`.
"""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum
from functools import reduce
from operator import getitem
from pathlib import Path, PurePath
from typing import Any

import omegaconf
from hydra.core.hydra_config import HydraConfig
from hydra.utils import get_class
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import InterpolationToMissingValueError, OmegaConfBaseException

from launcher.config.environment import HiddenValues, KeyPath, dotted, read_variable, variables_read
from launcher.config.tree import REQUIRED, Tree, escape, unescape
from launcher.config.validate import required

_MARK = "launcher-run-folder"
#: Stands in for the run's folder. Its two parts serve as Hydra's sweep.dir and sweep.subdir.
RUN_FOLDER = f"/{_MARK}/{_MARK}"

# OmegaConf 2.4 has renamed this.
_register = getattr(
    OmegaConf, "register_new_resolver" if omegaconf.__version__ < "2.4" else "register_resolver"
)
_register("launcher.enum", lambda cls, name: get_class(cls)[str(name)], replace=True)  # type: ignore[index]
_register("launcher.path", lambda text: Path(text), replace=True)
_register("oc.env", read_variable, replace=True)


class _NotStorable(Exception):
    pass


class Resolver:
    def __init__(self, config: DictConfig, meta: Tree | None = None) -> None:
        self._config = config
        #: By key.
        self.problems: dict[str, str] = {}
        #: The keys that refer to a `???`, and what to say if it is never given.
        self.waiting: dict[str, str] = {}
        self.hidden_values = HiddenValues(config, meta or {})

    def resolve(self, raw: Any, path: KeyPath = ()) -> Any:
        """`raw` is the part of the config at `path`, as plain containers and unresolved."""
        if isinstance(raw, dict):
            return {_key(name): self.resolve(item, (*path, name)) for name, item in raw.items()}
        if isinstance(raw, list | tuple):
            return [self.resolve(item, (*path, index)) for index, item in enumerate(raw)]
        is_interpolation = isinstance(raw, str) and "${" in raw
        if isinstance(raw, int | float | None) or (isinstance(raw, str) and not is_interpolation):
            return raw if not isinstance(raw, Enum) else _stored(raw)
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
        """For an interpolation that refers to a whole mapping or list."""
        above = (reduce(getitem, path[:depth], self._config) for depth in range(len(path)))
        if any(parent is section for parent in above):
            raise RecursionError("these sections refer to each other")
        return self.resolve(OmegaConf.to_container(section), path)


def _key(name: Any) -> Any:
    return name.name if isinstance(name, Enum) else name


def _stored(value: Any) -> Any:
    if OmegaConf.is_config(value):
        value = OmegaConf.to_container(value, resolve=True, throw_on_missing=False)
    if isinstance(value, dict):
        return {_key(name): _stored(item) for name, item in value.items()}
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
    """For our own keys, which hold a path as text."""
    found = re.fullmatch(r"\$\{launcher\.path:'(.*)'\}", value) if isinstance(value, str) else None
    return found[1].replace(r"\'", "'") if found else value


def schemas_in(node: DictConfig, raw: Tree, prefix: str = "") -> Iterator[tuple[str, str]]:
    """The key and the dataclass of each outermost structured node below the top."""
    for name in (name for name, value in raw.items() if isinstance(value, dict)):
        if (cls := OmegaConf.get_type(node[name])) in (dict, None):
            yield from schemas_in(node[name], raw[name], f"{prefix}{name}.")
        elif name != "hydra":
            yield f"{prefix}{name}", class_path(cls)


@contextmanager
def hydra_config_of(config: DictConfig) -> Iterator[None]:
    """Lets `${hydra:…}` see this config. A caller's own is put back."""
    instance = HydraConfig.instance()
    before = instance.cfg
    instance.set_config(config)
    try:
        yield
    finally:
        instance.cfg = before


def absolute(frozen_path: Any) -> str:
    return os.path.abspath(os.path.expanduser(unescape(str(frozen_path))))
