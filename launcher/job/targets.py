"""Turns a config node with a `_target_` into a constructor, and checks its arguments."""

import inspect
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from hydra.errors import InstantiationException
from hydra.utils import get_class, instantiate
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from launcher.config.built_in import built_in_option
from launcher.config.search_path import allowing_targets
from launcher.config.targets import targets_in, where_moved
from launcher.config.tree import META, Tree, escape, map_text, select
from launcher.errors import ConfigError
from trainers.errors import InputError, suggest

_NAMED = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


@dataclass(frozen=True)
class Target:
    """A constructor that a config names, with the arguments that the config gives it."""

    key: str
    name: str
    partial: Callable[..., Any]
    parameters: dict[str, inspect.Parameter]  # those that the config leaves open

    @classmethod
    def of(cls, config: Tree, key: str, skip: tuple[str, ...] = ()) -> "Target":
        """Load the section at `key`. `skip` names its keys that are not for the constructor."""
        settings = {k: v for k, v in select(config, key).items() if k not in skip}
        name, group = settings["_target_"], key.partition(".")[0]
        # An optimizer keeps its arguments in its state, which holds only plain values.
        if group == "optimizer" or built_in_option(group, settings):
            settings.setdefault("_convert_", "all")
        # Hydra 1.3 resolves a node twice, and would take this text for an interpolation.
        text = {k: settings.pop(k) for k, v in [*settings.items()] if type(v) is str and "${" in v}
        try:
            with allowing_targets():
                partial = instantiate(_node(config, key, settings), _partial_=True)
            partial.keywords.update(text)
        except (InstantiationException, OmegaConfBaseException) as error:
            cause: BaseException = error
            while cause.__cause__ and not isinstance(cause, InputError):
                cause = cause.__cause__
            reason = str(cause).splitlines()[0]
            for inner_key, target in targets_in(settings, f"{key}."):
                if moved := where_moved(target):
                    raise ConfigError(f"{inner_key}: can't load {target}: {moved}") from error
            if inner := re.search(r"^full_key: (\w+)", str(error), re.M):  # as in dataset.transform
                raise ConfigError(f"{key}.{inner[1]}: can't be built: {reason}.") from error
            raise ConfigError(f"{key}._target_: can't load {name}: {reason}.") from error
        accepted = inspect.signature(partial.func).parameters
        named = {k: p for k, p in accepted.items() if p.kind in _NAMED}
        unknown = [argument for argument in partial.keywords if argument not in named]
        if unknown and not any(p.kind is p.VAR_KEYWORD for p in accepted.values()):
            raise ConfigError(
                *(f"{key}.{k}: {name} takes no such argument. {suggest(k, named)}" for k in unknown)
            )
        remaining = list(named.items())[len(partial.args) :]
        return cls(key, name, partial, {k: p for k, p in remaining if k not in partial.keywords})

    def build(self, **offered: Any) -> Any:
        """Call the constructor, with those of the offered arguments that it names."""
        arguments = {name: value for name, value in offered.items() if name in self.parameters}
        for name, parameter in self.parameters.items():
            if parameter.default is parameter.empty and name not in arguments:
                raise ConfigError(f"{self.key}.{name}: {self.name} needs this. Add it with +.")
        return self.partial(**arguments)


def _node(config: Tree, key: str, settings: Tree) -> DictConfig:
    """Return the settings under the user's ConfigStore schemas, which `_convert_` may need."""
    node = OmegaConf.create(map_text(settings, escape), flags={"allow_objects": True})
    for path, name in select(config, f"{META}.schemas", {}).items():
        if path == key or path.startswith(f"{key}."):
            inner = path.removeprefix(key).lstrip(".")
            with suppress(ImportError):  # defined in a script; the values have their types anyway
                typed = OmegaConf.structured(get_class(name), flags={"allow_objects": True})
                with open_dict(typed):
                    values = OmegaConf.select(node, inner) if inner else node
                    for removed in typed.keys() - values.keys():
                        del typed[removed]
                    typed.merge_with(values)
                if inner:
                    OmegaConf.update(node, inner, typed, merge=False)
                else:
                    node = typed
    return node
