"""Notices which environment variables an interpolation reads, by whatever route it reads them."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import PurePath
from typing import Any, NamedTuple

from omegaconf.resolvers import oc

from launcher.masking import is_number


class Variable(NamedTuple):
    name: str
    value: str | None  # None if it is not set


_read: ContextVar[list[Variable] | None] = ContextVar("read", default=None)


@contextmanager
def variables_read() -> Iterator[list[Variable]]:
    """Yield a list that gets an entry each time that `${oc.env:…}` is resolved."""
    read: list[Variable] = []
    token = _read.set(read)
    try:
        yield read
    finally:
        _read.reset(token)


def read_variable(name: str, *default: Any) -> str | None:
    """OmegaConf's own `oc.env`, which also reports to `variables_read`."""
    result = oc.env(name, *default)
    if (read := _read.get()) is not None:
        read.append(Variable(name, os.environ.get(name)))
    return result


def is_harmless(value: Any) -> bool:
    """Return whether the value consists of numbers, booleans and paths that exist."""
    if isinstance(value, list):
        return all(map(is_harmless, value))
    if not isinstance(value, str | PurePath):
        return isinstance(value, int | float | None)
    text = str(value)
    if text.lower() in ("", "null", "true", "false") or all(map(is_number, text.split(","))):
        return True
    return os.path.exists(os.path.expanduser(text))
