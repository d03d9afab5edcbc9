"""Asks whether a user's object has an optional part of an interface."""

from collections.abc import Callable
from functools import cache
from inspect import get_annotations
from typing import Any, TypeGuard, TypeVar

P = TypeVar("P")


def offers(thing: object, protocol: Callable[..., P]) -> TypeGuard[P]:
    """Return whether `thing` has every member of the protocol, and none of them is None.

    `isinstance` is slower, and from Python 3.12 on it misses what `__getattr__` supplies, such as
    a wrapped data set's attributes or a module's submodules. A protocol's `_check`, if it has one,
    raises where a member has the right name and another meaning.
    """
    if any(getattr(thing, name, None) is None for name in _members(protocol)):
        return False
    if check := vars(protocol).get("_check"):
        check(thing)
    return True


@cache
def _members(protocol: Any) -> tuple[str, ...]:
    names = (*vars(protocol), *get_annotations(protocol))
    return tuple(name for name in names if not name.startswith("_"))
