"""Checks that an attribute of a user's data set is what `protocols` takes it for."""

import inspect
import os
import reprlib
import sys
from collections.abc import Callable, Mapping, Sequence, Sized
from functools import lru_cache
from numbers import Real
from types import MethodType
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import IterableDataset

from trainers.errors import InputError

_OUR_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep

P = TypeVar("P", bound=type)
#: Is given an attribute's value and its owner, and says whether the value is what we take it for.
Fits = Callable[[Any, Any], bool]


def must_be(meaning: str, fits: Fits) -> Callable[[P], P]:
    """Have `offers` check the one member of a protocol."""

    def add_check(protocol: P) -> P:
        members = (*vars(protocol), *inspect.get_annotations(protocol))
        (name,) = (member for member in members if not member.startswith("_"))

        def check(owner: object) -> None:
            if not fits(value := getattr(owner, name), owner):
                raise InputError(
                    f"dataset: `{name}` of {type(owner).__name__} must be {meaning}, but it is "
                    f"{_shown(value)}. If it means something else, rename it."
                )

        setattr(protocol, "_check", check)  # noqa: B010
        return protocol

    return add_check


def _shown(value: object) -> str:
    if inspect.ismethod(value):
        return f"a method that takes {inspect.signature(value)}"
    if isinstance(value, Real | Sequence) and not isinstance(value, str):
        return reprlib.repr(value)
    return f"a {type(value).__name__}"


def takes(count: int) -> Fits:
    def fits(value: object, _owner: object) -> bool:
        if isinstance(value, MethodType):
            return _binds(value.__func__, 1 + count)
        return callable(value) and _binds.__wrapped__(value, count)

    return fits


@lru_cache
def _binds(function: Callable[..., Any], count: int) -> bool:
    """Return whether it takes so many arguments. This is asked for every batch, and so cached."""
    try:
        inspect.signature(function).bind(*range(count))
    except TypeError:
        return False
    except ValueError:  # a function that is written in C may have no signature
        return True
    return True


def _numbers(value: Any, kinds: str) -> NDArray[Any] | None:
    """Return the value as an array, if it holds only numbers of these NumPy kinds."""
    try:
        array = np.asarray(value)
    except ValueError:  # it is ragged
        return None
    return array if array.dtype.kind in kinds else None


def is_bool(value: object, _owner: object) -> bool:
    return isinstance(value, int | np.bool_) and value in (False, True)


def is_count(value: object, _owner: object) -> bool:
    count = _numbers(value, "iu")
    return count is not None and count.ndim == 0 and bool(count > 0)


def is_shape(value: object, _owner: object) -> bool:
    return (shape := _numbers(value, "iu")) is not None and shape.ndim == 1


def is_number_for_each_sample(value: object, data: Sized) -> bool:
    return (numbers := _numbers(value, "iuf")) is not None and numbers.shape == (len(data),)


def is_share(value: Any, data: object) -> bool:
    is_share = 0 <= float(value) < 1 if isinstance(value, Real) else str(value) == "auto"
    return is_share and not (value and isinstance(data, IterableDataset))


def is_split(value: Any, _owner: object) -> bool:
    if isinstance(value, Sequence):  # of samples, and not of their indices or paths
        return len(value) > 0 and isinstance(value[0], list | tuple)
    return is_map_style(value) and not isinstance(value, np.ndarray | Tensor)


def is_map_style(data: object) -> bool:
    if isinstance(data, IterableDataset | str | bytes) or not isinstance(data, Sized):
        return False
    if isinstance(data, Mapping):
        return 0 in data
    return hasattr(type(data), "__getitem__") or hasattr(type(data), "__getitems__")


def is_list(value: object, _owner: object) -> bool:
    return isinstance(value, Sequence | np.ndarray) and not isinstance(value, str)


def is_preprocessing(value: object, _owner: object) -> bool:
    return is_built_in(value)


def is_built_in(thing: object) -> bool:
    """Return whether its class is ours. A user's folder `trainers` shares our package's name."""
    module = sys.modules.get(type(thing).__module__)
    return (getattr(module, "__file__", None) or "").startswith(_OUR_FOLDER)
