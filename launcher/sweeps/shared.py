"""The settings that a whole sweep shares, read before its jobs are composed."""

import os
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from hydra.types import RunMode

from launcher.config.choices import RECIPES
from launcher.config.compose import Composer
from launcher.config.freeze import (
    Draft,
    Resolver,
    absolute,
    hydra_config_of,
    is_customized,
    plain_path,
)
from launcher.config.overrides import key_of
from launcher.config.tree import Tree, leaves, select, to_tree
from launcher.config.validate import SchemaCheck
from launcher.errors import ConfigError


class SharedSettings:
    """`fixed` are the overrides that all jobs have, and `first` the others of the first job."""

    def __init__(self, composer: Composer, fixed: Sequence[str], first: Sequence[str] = ()) -> None:
        recipes = [text for text in first if key_of(text) in RECIPES]
        try:
            draft = _draft(composer, [*fixed, *recipes])
        except ConfigError:  # a fixed choice may need a swept one
            draft = _draft(composer, [*fixed, *first])
        self._typed = {override.key for override in draft.overrides}
        self._mistakes = [text for text in draft.problems if text.startswith("sweep.")]
        self._raw, self.config = to_tree(draft.config), draft.config
        self.config.hydra.runtime.cwd = os.getcwd()

    @property
    def is_multirun(self) -> bool:
        is_search = bool(select(self._raw, "sweep.trials"))
        return is_search or self._raw["hydra"]["mode"] is RunMode.MULTIRUN

    @property
    def uses_plugins(self) -> bool:
        chosen = self._raw["hydra"]["runtime"]["choices"]
        return any(chosen[f"hydra/{kind}"] != "basic" for kind in ("sweeper", "launcher"))

    def params(self) -> list[str]:
        """The overrides in hydra.sweeper.params."""
        params = self._value("hydra.sweeper.params") or {}
        return [f"{key}={'null' if value is None else value}" for key, value in leaves(params)]

    def sweep(self) -> Tree:
        section = {"sweep": self._value("sweep")}
        if problems := [*self._mistakes, *SchemaCheck(section).problems.values()]:
            raise ConfigError(*problems)
        return section["sweep"]

    def folder(self) -> str | None:
        """The sweep's folder, if the user has named one."""
        keys = [f"hydra.{key}" for key in ("sweep.dir", "run.dir") if is_customized(self._raw, key)]
        refers_to_job = "${hydra" in str(self._raw["output_dir"])
        if self._raw["output_dir"] is not None and not refers_to_job:
            keys.insert("output_dir" not in self._typed and "hydra.sweep.dir" in keys, "output_dir")
        return absolute(plain_path(self._value(keys[0]))) if keys else None

    def _value(self, key: str) -> Any:
        resolver = Resolver(self.config)
        with hydra_config_of(self.config):
            value = resolver.resolve(select(self._raw, key), tuple(key.split(".")))
        if problems := resolver.problems | resolver.waiting:
            raise ConfigError(*problems.values())
        return value


def _draft(composer: Composer, overrides: Sequence[str]) -> Draft:
    with suppress(ConfigError):  # the jobs can use this composition again
        return composer.draft(overrides)
    return composer.draft(overrides, skip_missing=True)


def asks_for_sweep(composer: Composer, overrides: Sequence[str]) -> bool:
    """Whether the config makes this a sweep, without -m, as a file that sets sweep.trials does."""
    others = [text for text in overrides if key_of(text) != "sweep.trials"]
    with suppress(ConfigError):  # composing reports it, together with every other problem
        return SharedSettings(composer, others).is_multirun
    return False
