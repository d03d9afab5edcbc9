"""Turns the composed config of a Hydra program's job into what is stored and compared.

The job itself gets the config as Hydra composed it, and resolves its interpolations when it reads
them. Only the secrets in it are replaced, by references to variables.
"""

import copy
import io
import re
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from typing import Any

import cloudpickle
from hydra.core.utils import setup_globals
from omegaconf import DictConfig, OmegaConf, flag_override

from launcher.config.freeze import (
    Resolver,
    describe_job,
    hydra_config_of,
    is_customized,
    plain_path,
    register_resolver,
)
from launcher.config.overrides import Override
from launcher.config.tree import META, PROGRAM, Tree, escape, to_tree
from launcher.secrets import redact_override

#: Two times that differ in every field, for `${now:…}`.
_TIMES = (datetime(2001, 1, 1, 1, 1, 1, 1), datetime(2112, 12, 13, 14, 15, 16, 17))
_ENUM = re.compile(r"\$\{launcher\.enum:.*,'(.*)'\}")


def freeze_program(config: DictConfig, function: str, number: int) -> Tree:
    """Move a job's secrets out of its config, and return its `PROGRAM` and `META` sections.

    A job is the same whenever and wherever it runs. So the config is resolved twice, at two times,
    in two folders and under two job numbers, and a value that differs stays as it is written. So
    does one that can't be resolved, which Hydra allows as long as the program doesn't read it.

    Args:
        config: The job's config, with Hydra's section.
        function: The name of the program's function.
        number: The job's number, for `hydra.sweep.subdir`.
    """
    raw = hide_secrets(config, number)
    settings = {name: value for name, value in raw.items() if name != "hydra"}
    variables = raw["hydra"]["job"]["env_set"]
    copied = raw["hydra"]["job"]["env_copy"]  # jobs inherit these, as they do all others
    settings["hydra"] = {
        "job": {"env_set": {k: variables[k] for k in variables if k not in copied}}
    }
    versions = []
    for index in range(2):
        with _trying_out(config, index):
            resolver = _resolver(config, raw)
            values = resolver.resolve(settings)
            versions.append((values, resolver.hidden_values.compared_texts(values)))
    (first, hidden), (second, _) = versions
    stable = _agreed(settings, first, second)
    choices = raw["hydra"]["runtime"]["choices"].items()
    stable["hydra"]["function"] = function
    stable["hydra"]["choices"] = {k: x for k, x in choices if not re.match("hydra(/|$)", k)}
    meta: Tree = {"hidden": {f"{PROGRAM}.{key}": text for key, text in hidden.items()}}
    if is_customized(raw, "sweep.subdir"):
        with hydra_config_of(config):
            path = ("hydra", "sweep", "subdir")
            subdir = resolver.resolve(raw["hydra"]["sweep"]["subdir"], path)
        meta["hydra"] = {"sweep": {"subdir": subdir}}
    return {PROGRAM: stable, META: meta}


def hide_secrets(config: DictConfig, number: int) -> Tree:
    """Replace the secrets in a config and in its lists of overrides, and return it unresolved."""
    overrides = to_tree(config.hydra.overrides)
    with flag_override(config, "readonly", False):
        _describe(config, overrides, number)
        raw = to_tree(config)
        with _trying_out(config, 0):
            _resolver(config, raw)
        _describe(config, overrides, number)  # the config may have shown more of them to be secret
    return to_tree(config)


def _describe(config: DictConfig, overrides: dict[str, Sequence[str]], number: int) -> None:
    with flag_override(config.hydra, "readonly", False):
        config.hydra.overrides.hydra = [*map(redact_override, overrides["hydra"])]
        describe_job(config, [*map(Override.parse, overrides["task"])], number)


def _resolver(config: DictConfig, raw: Tree) -> Resolver:
    """Return a resolver that knows the config's secrets, and has moved them to variables."""
    resolver = Resolver(config, {PROGRAM: True})
    with flag_override(config, "readonly", False):
        resolver.hidden_values.move_secrets(raw)
    return resolver


@contextmanager
def _trying_out(config: DictConfig, index: int) -> Iterator[None]:
    """Give the config the first or the second of two times, folders and numbers, for a while."""
    cache, raw = copy.copy(OmegaConf.get_cache(config)), to_tree(config.hydra)
    own = (raw["sweep"]["dir"], raw["run"]["dir"], raw["runtime"]["output_dir"], raw["job"]["num"])
    # The folder is a real one, since a program's resolver may write there.
    with tempfile.TemporaryDirectory() as scratch:
        folder = escape(f"{scratch}/{index}")
        _set_place(config, escape(scratch), folder, folder, index)
        OmegaConf.clear_cache(config)
        register_resolver("now", lambda pattern: _TIMES[index].strftime(pattern), replace=True)
        try:
            with hydra_config_of(config):
                yield
        finally:
            setup_globals()  # restores Hydra's own `now`
            OmegaConf.set_cache(config, cache)
            _set_place(config, *own)


def _set_place(config: DictConfig, sweep: str, run: str, output: str, number: int) -> None:
    hydra = config.hydra
    with flag_override(hydra, "readonly", False):
        hydra.sweep.dir, hydra.run.dir, hydra.runtime.output_dir = sweep, run, output
        hydra.job.num, hydra.job.id = number, str(number)


def _agreed(raw: Any, first: Any, second: Any) -> Any:
    """Return the values on which two resolutions agree, and any other as it is written."""
    if isinstance(raw, dict):
        pairs = zip(first, raw.values(), first.values(), second.values(), strict=True)
        return {name: _agreed(*values) for name, *values in pairs}
    if isinstance(raw, list | tuple):
        return [_agreed(*values) for values in zip(raw, first, second, strict=True)]
    return _plain(first if repr(first) == repr(second) else raw)


def _plain(value: Any) -> Any:
    """Return a value with text in place of each enum, path and bytes. No job reads it back."""
    if isinstance(value, dict):
        return {name: _plain(item) for name, item in value.items()}
    if isinstance(value, list):
        return [*map(_plain, value)]
    if isinstance(value, str):
        return enum[1] if (enum := _ENUM.fullmatch(value)) else plain_path(value)
    return value if isinstance(value, int | float | None) else repr(value)


class _ConfigPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles a config whose schema may be a class without a name to import it by.

    The job runs the script again, so the script's classes need only their names. A copy of an enum
    would not equal the script's own.
    """

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type) and value.__module__ == "__main__":
            found: Any = sys.modules["__main__"]
            for name in value.__qualname__.split("."):
                found = getattr(found, name, None)
            if found is value:
                return NotImplemented
        return super().reducer_override(value)


def pickled(config: DictConfig) -> bytes:
    """Return the config in a form that its job can load once it has run the program's script."""
    buffer = io.BytesIO()
    _ConfigPickler(buffer).dump(config)
    return buffer.getvalue()
