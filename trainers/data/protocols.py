"""What a data set may offer. Only `Samples` is required; ask for the others with `offers`.

A user's attribute may have one of these names and mean something else. So `offers` checks an
attribute when it is asked for, and refuses it by name. One that no code asks for is left alone.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any, Literal, Protocol, TypeGuard

import numpy as np
from numpy.typing import ArrayLike, NDArray
from torch.utils.data import DataLoader, IterableDataset, Subset

from trainers.data import checks
from trainers.data.checks import must_be
from trainers.data.damage import Damage
from trainers.data.file_sets import FileSet
from trainers.errors import InputError
from trainers.offers import offers
from trainers.seeds import Keys

Indices = NDArray[np.int64]
Share = float | Literal["auto"]


class Samples(Protocol):
    """A map-style data set."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


# For any task.


@must_be("a method of (indices, keys)", checks.takes(2))
class ReadsBatches(Protocol):
    """Reads a whole batch at once, in place of `__getitem__` and the task's `collate`."""

    def read_batch(self, indices: Indices, keys: Keys | None, /) -> Any:
        """`keys` has a seed for each sample's augmentation, and is None in evaluation."""


class GetsItems(Protocol):
    """Reads a batch's samples in one call, as under torch's `DataLoader`. See `gets_items`."""

    def __getitems__(self, indices: list[int], /) -> Any: ...


@must_be("a number for each sample", checks.is_number_for_each_sample)
class HasLengths(Protocol):
    """Is trained on in batches of similar length."""

    lengths: ArrayLike


@must_be("True or False", checks.is_bool)
class ChoosesGrouping(Protocol):
    """With `grouped` false, `lengths` only sorts the samples within each step."""

    grouped: bool


@must_be("True or False", checks.is_bool)
class MayReadEarly(Protocol):
    """Says that nothing in training affects its samples, so they may be read some steps ahead."""

    may_read_early: bool


@must_be("a method that names the content", checks.takes(0))
class HasFingerprint(Protocol):
    """Names its content, so that a resume notices a change."""

    def fingerprint(self) -> str: ...


@must_be("a method that lists the files", checks.takes(0))
class ListsFiles(Protocol):
    """Names the files that it reads, so that a run notices when one changes."""

    def file_sets(self) -> list[FileSet]: ...


class NamesSamples(Protocol):
    """Tells `launcher replay` what to call a sample, which is otherwise its index."""

    def name(self, index: int, /) -> str: ...


class SkipsDamage(Protocol):
    """Lets a run do without some samples that raise `DamagedSample`."""

    damage: Damage


@must_be('"auto" or a share below 1, of a data set that is no stream', checks.is_share)
class HasHoldout(Protocol):
    """Asks for this share of itself to be set aside, if there is no validation data."""

    holdout: Share


@must_be("a data set with __len__ and __getitem__", checks.is_split)
class HasValidation(Protocol):
    """Brings its own validation split."""

    val: Samples


@must_be("a data set with __len__ and __getitem__", checks.is_split)
class HasTest(Protocol):
    """Brings its own test split."""

    test: Samples


@must_be("a tuple of integers", checks.is_shape)
class HasInputShape(Protocol):
    """Tells a model's constructor the shape of one input, which is otherwise the first sample's."""

    input_shape: Sequence[int]


# For an `IterableDataset`.


@must_be("True or False", checks.is_bool)
class IsSharded(Protocol):
    """Says, if true, that it splits itself over the ranks and their workers."""

    is_sharded: bool


class Stateful(Protocol):
    """Tells where it stands, so that a resume needn't read the epoch again up to that point."""

    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> Any: ...


@must_be("a method of the epoch's number", checks.takes(1))
class SetsEpoch(Protocol):
    """Is told the epoch's number before each pass, so that it can shuffle by it."""

    def set_epoch(self, epoch: int, /) -> Any: ...


# For recognition and classification, whose samples are (input, label).


class HasLabels(Protocol):
    """Tells each sample's class without reading the sample. A sample's own label wins."""

    labels: ArrayLike


class HasTargets(Protocol):
    """The same, under torchvision's name."""

    targets: ArrayLike


@must_be("the number of classes", checks.is_count)
class HasNumClasses(Protocol):
    """Tells the number of classes, which is otherwise the highest label plus one."""

    num_classes: int


@must_be("a list with a name for each class", checks.is_list)
class HasClassNames(Protocol):
    """Names its classes, for predictions and for matching the classes of two splits."""

    class_names: Sequence[str]


@must_be("the Preprocessing of a built-in image data set", checks.is_preprocessing)
class HasPreprocessing(Protocol):
    """Says how an image file becomes an input, which `predict` needs."""

    preprocessing: Any  # an `images.decode.Preprocessing`


class HasAugment(Protocol):
    """Shows its augmentation. If that `Mirrors`, so does evaluation by default."""

    augment: object


@must_be("True or False, unless eval.flip is set", checks.is_bool)
class Mirrors(Protocol):
    flip: bool


# For the text tasks.


@must_be("a method of the split's name", checks.takes(1))
class HasDocuments(Protocol):
    """Serves `masked_lm`."""

    def documents(self, split: str) -> Iterator[str] | None: ...


@must_be("a method of the split's name", checks.takes(1))
class HasQuestions(Protocol):
    """Serves `question_answering`, with a `text.squad.Questions` or None for each split."""

    def questions(self, split: str) -> Any: ...


def check_data_set(data: object) -> None:
    """Refuse what is neither a map-style data set nor a stream, and say what to give instead."""
    if isinstance(data, IterableDataset):
        return
    if checks.is_map_style(data):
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
    elif isinstance(data, Mapping | str):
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
    """A stream need not know its length."""
    return len(data) if isinstance(data, Sized) else None


def split_of(dataset: object, split: str) -> Samples | None:
    """The split "val" or "test", if the data set brings one."""
    if split == "val":
        return dataset.val if offers(dataset, HasValidation) else None
    return dataset.test if offers(dataset, HasTest) else None


def name_of(data: object, index: int) -> str:
    return data.name(index) if names_samples(data) else str(index)


def names_samples(data: object) -> TypeGuard[NamesSamples]:
    """Many data sets have a `name` for themselves, which takes no index."""
    return offers(data, NamesSamples) and checks.takes(1)(data.name, data)


def damage_of(dataset: object) -> Damage:
    """A user's attribute of that name may mean something else."""
    if offers(dataset, SkipsDamage) and isinstance(dataset.damage, Damage):
        return dataset.damage
    return Damage()


def holdout_of(dataset: object) -> Share:
    return dataset.holdout if offers(dataset, HasHoldout) else 0


def may_read_early(data: object) -> bool:
    return offers(data, MayReadEarly) and data.may_read_early
