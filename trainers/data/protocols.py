"""What a data set may offer. Only `Samples` is required; ask for the others with `offers`.

A user's attribute may have one of these names and mean something else. So `offers` checks an
attribute when it is asked for, and refuses it by name. One that no code asks for is left alone.
The checks come first in this file, and then the protocols. A domain declares its own protocols.
"""

import inspect
import logging
import os
import reprlib
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from dataclasses import dataclass, field
from functools import lru_cache
from numbers import Real
from types import MethodType
from typing import Any, Literal, Protocol, TypeGuard, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset

from trainers.data.file_sets import FileSet
from trainers.errors import InputError
from trainers.protocols import offers
from trainers.seeds import Keys

log = logging.getLogger(__name__)

_OUR_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep

P = TypeVar("P", bound=type)
#: Is given an attribute's value and its owner, and says whether the value is what we take it for.
Fits = Callable[[Any, Any], bool]

Indices = NDArray[np.int64]
Share = float | Literal["auto"]


@dataclass(frozen=True)
class Fold:
    """One of the `count` disjoint parts of a cross-validation. They are numbered from 0."""

    index: int
    count: int


def must_be(meaning: str, fits: Fits) -> Callable[[P], P]:
    """Return a decorator that makes `offers` check the one member of a protocol."""

    def add_check(protocol: P) -> P:
        members = (*vars(protocol), *inspect.get_annotations(protocol))
        (name,) = (member for member in members if not member.startswith("_"))

        def check(owner: object) -> None:
            value = getattr(owner, name)
            if not fits(value, owner):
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
    """Return a check that a value can be called with this many arguments."""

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
    shape = _numbers(value, "iu")
    return shape is not None and shape.ndim == 1


def is_number_for_each_sample(value: object, data: Sized) -> bool:
    numbers = _numbers(value, "iuf")
    return numbers is not None and numbers.shape == (len(data),)


def is_weight_for_each_sample(value: Any, data: Sized) -> bool:
    weights = _numbers(value, "biuf")
    if weights is None or weights.shape != (len(data),):
        return False
    return bool(np.isfinite(weights).all() and weights.min() >= 0 and weights.any())


def is_share(value: Any, data: object) -> bool:
    is_valid = 0 <= float(value) < 1 if isinstance(value, Real) else str(value) == "auto"
    return is_valid and not (value and isinstance(data, IterableDataset))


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


def is_built_in(thing: object) -> bool:
    """Return whether its class is ours. A user's folder `trainers` shares our package's name."""
    module = sys.modules.get(type(thing).__module__)
    return (getattr(module, "__file__", None) or "").startswith(_OUR_FOLDER)


class Samples(Protocol):
    """A map-style data set."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


# For any task.


@must_be("a method of (indices, keys)", takes(2))
class ReadsBatches(Protocol):
    """Reads a whole batch at once, in place of `__getitem__` and the task's `collate`."""

    def read_batch(self, indices: Indices, keys: Keys | None, /) -> Any:
        """`keys` has a seed for each sample's augmentation, and is None in evaluation."""


class GetsItems(Protocol):
    """Reads a batch's samples in one call, as under torch's `DataLoader`. See `gets_items`."""

    def __getitems__(self, indices: list[int], /) -> Any: ...


@must_be("a number for each sample", is_number_for_each_sample)
class HasLengths(Protocol):
    """Is trained on in batches of similar length."""

    lengths: ArrayLike


@must_be("a number from 0 up for each sample, and not all 0", is_weight_for_each_sample)
class HasSampleWeights(Protocol):
    """Has each training sample drawn in proportion to its weight. They are read once."""

    sample_weights: ArrayLike


@must_be("True or False", is_bool)
class ChoosesGrouping(Protocol):
    """With `grouped` false, `lengths` only sorts the samples within each step."""

    grouped: bool


@must_be("True or False", is_bool)
class MayReadEarly(Protocol):
    """Says that nothing in training affects its samples, so they may be read some steps ahead."""

    may_read_early: bool


@must_be("a method that names the content", takes(0))
class HasFingerprint(Protocol):
    """Names its content, so that a resume notices a change."""

    def fingerprint(self) -> str: ...


@must_be("a method that lists the files", takes(0))
class ListsFiles(Protocol):
    """Names the files that it reads, so that a run notices when one changes."""

    def file_sets(self) -> list[FileSet]: ...


class NamesSamples(Protocol):
    """Tells `launcher replay` what to call a sample, which is otherwise its index."""

    def name(self, index: int, /) -> str: ...


@dataclass
class Damage:
    """The damaged samples that a run skips, up to the number that is allowed."""

    allowed: int = 0
    skipped: dict[str, str] = field(default_factory=dict)  # a sample's key, and what is wrong

    def skip(self, problem: str, key: str | None = None) -> None:
        """List a sample, or raise if it is one too many. `problem` names its file."""
        if (key or problem) in self.skipped:
            return
        if len(self.skipped) >= self.allowed:
            raise self.refusal(problem)
        self.skipped[key or problem] = problem
        log.warning("Skipped (%d of at most %d): %s", len(self.skipped), self.allowed, problem)

    def refusal(self, problem: str) -> InputError:
        if not self.allowed:
            return InputError(f"{problem} To skip such samples, set dataset.max_damaged.")
        return InputError(f"{problem} That is more than dataset.max_damaged={self.allowed} allows.")


class SkipsDamage(Protocol):
    """Lets a run do without some samples that raise `DamagedSample`."""

    damage: Damage


@must_be('"auto" or a share below 1, of a data set that is no stream', is_share)
class HasHoldout(Protocol):
    """Asks for this share of itself to be set aside, if there is no validation data."""

    holdout: Share


class HasFolds(Protocol):
    """Asks that its hold-out be the part number `fold` of `folds` disjoint parts."""

    folds: int
    fold: int


@must_be("a data set with __len__ and __getitem__", is_split)
class HasValidation(Protocol):
    """Brings its own validation split."""

    val: Samples


@must_be("a data set with __len__ and __getitem__", is_split)
class HasTest(Protocol):
    """Brings its own test split."""

    test: Samples


@must_be("a tuple of integers", is_shape)
class HasInputShape(Protocol):
    """Tells a model's constructor the shape of one input, which is otherwise the first sample's."""

    input_shape: Sequence[int]


@must_be("the number of classes", is_count)
class HasNumClasses(Protocol):
    """Tells the number of classes, which is otherwise the highest label plus one."""

    num_classes: int


# For an `IterableDataset`.


@must_be("True or False", is_bool)
class IsSharded(Protocol):
    """Says, if true, that it splits itself over the ranks and their workers."""

    is_sharded: bool


class Stateful(Protocol):
    """Tells where it stands, so that a resume needn't read the epoch again up to that point."""

    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> Any: ...


@must_be("a method of the epoch's number", takes(1))
class SetsEpoch(Protocol):
    """Is told the epoch's number before each pass, so that it can shuffle by it."""

    def set_epoch(self, epoch: int, /) -> Any: ...


def check_data_set(data: object) -> None:
    """Refuse what is neither a map-style data set nor a stream, and say what to give instead."""
    if isinstance(data, IterableDataset):
        return
    is_splits = isinstance(data, list | tuple) and any(isinstance(x, Dataset) for x in data[:1])
    if is_map_style(data) and not is_splits:
        if length_of(data) == 0:
            raise InputError(f"dataset: {type(data).__name__} has no samples.")
        return
    if isinstance(data, DataLoader):
        remedy = "Give its data set, and move any collate_fn to your task's `collate`."
    elif hasattr(data, "train_dataloader"):
        remedy = (
            "For a DataModule, let _target_ name a function that calls its setup and returns its "
            "training set, with the validation set as the attribute `val`."
        )
    elif is_splits or isinstance(data, Mapping | str):
        remedy = "Let _target_ name a function that returns the training split."
    elif isinstance(data, Iterable) and not hasattr(data, "__getitem__"):
        remedy = "For a stream, subclass torch.utils.data.IterableDataset."
    else:
        remedy = "It needs __len__ and __getitem__, or else must be an IterableDataset."
    raise InputError(f"dataset: {type(data).__name__} is not a data set of samples. {remedy}")


def gets_items(data: object) -> TypeGuard[GetsItems]:
    """Return whether a data set reads its batches by `__getitems__`.

    A wrapper's `__getattr__` would supply that of the data set inside, and so bypass the wrapper.
    A `Subset` always has one, but only passes the call on.
    """
    method = getattr(type(data), "__getitems__", None)
    if isinstance(data, Subset) and method is Subset.__getitems__:
        return gets_items(data.dataset)
    return method is not None and bool(getattr(data, "__getitems__", None))


def is_sharded(stream: object) -> bool:
    return offers(stream, IsSharded) and bool(stream.is_sharded)


def length_of(data: object) -> int | None:
    """Return the number of samples, or None for a stream that doesn't know it."""
    return len(data) if isinstance(data, Sized) else None


def split_of(dataset: object, split: str) -> Samples | None:
    """Return the split "val" or "test", if the data set brings one."""
    if split == "val":
        return dataset.val if offers(dataset, HasValidation) else None
    return dataset.test if offers(dataset, HasTest) else None


def name_of(data: object, index: int) -> str:
    """Return what messages call a sample."""
    return data.name(index) if names_samples(data) else str(index)


def names_samples(data: object) -> TypeGuard[NamesSamples]:
    """Return whether `name` takes an index. Many data sets have a `name` for themselves."""
    return offers(data, NamesSamples) and takes(1)(data.name, data)


def damage_of(dataset: object) -> Damage:
    """Return the data set's record of damaged samples, or else one that allows none."""
    if offers(dataset, SkipsDamage) and isinstance(dataset.damage, Damage):
        return dataset.damage
    return Damage()


def holdout_of(dataset: object) -> Share | Fold:
    """Return what the data set asks to hold out. By default that is a share of 0."""
    share = dataset.holdout if offers(dataset, HasHoldout) else 0
    if not share or not offers(dataset, HasFolds):
        return share
    folds, fold = dataset.folds, dataset.fold
    if not (is_count(folds, dataset) and folds > 1 and fold in range(folds)):
        raise InputError(
            f"dataset: its `folds` is {reprlib.repr(folds)} and its `fold` is "
            f"{reprlib.repr(fold)}. Give at least 2 folds, and number them from 0. If they mean "
            "something else, rename them."
        )
    return Fold(int(fold), int(folds))


def may_read_early(data: object) -> bool:
    return offers(data, MayReadEarly) and data.may_read_early
