"""The base of the built-in data sets, with their training, validation and test splits.

It also refuses validation or test data that is also trained on.
"""

import logging
import os
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Generic, TypeVar

from trainers.data.file_sets import FileSet
from trainers.data.protocols import Damage, ListsFiles, Samples
from trainers.errors import InputError
from trainers.protocols import offers

log = logging.getLogger(__name__)

Split = TypeVar("Split", bound=Samples)
TRAINING = "dataset.path"
#: The setting that gives each split's path.
KEY_OF = {"train": TRAINING, "val": "dataset.val_path", "test": "dataset.test_path"}
SPLIT_OF = {key: split for split, key in KEY_OF.items()}
#: The words by which a table's column or a folder's name says that it is a split.
SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev", "development"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}

#: Real benchmarks repeat a few of their training samples: CoLA's validation set has 1.5% of them.
_TOLERATED_SHARE = 0.02


class SplitDataset(Generic[Split]):
    """A data set with a training split, and optionally a validation and a test split.

    Constructing one reads nothing, so a trained run can be used without its training data. Each
    split is opened on first use. Subclasses write `open`, or override the properties.
    """

    #: Read the files as an older run did. `trainers.data.migrations` lists the differences.
    legacy = False
    #: The value of `dataset.balance`, which the loader applies.
    balance = 0.0
    #: The task's `shares_classes`, for a data set that joins several.
    shares_classes: bool | None = None

    def __init__(self, paths: Sequence[str | None] = (None,) * 3, max_damaged: int = 0) -> None:
        self.paths = dict(zip(KEY_OF, paths, strict=True))
        self.damage = Damage(max_damaged)

    def open(self, key: str, path: Path) -> Split:
        """Read one split. `key` is the setting that gave its path."""
        raise NotImplementedError

    def path(self, split: str) -> Path | None:
        """Return the path that is set for this split, if any, and check that it exists."""
        path = self.paths[split]
        return existing(KEY_OF[split], path) if path else None

    def source(self, split: str) -> Path | None:
        """Return the split's own file, or else the training table if that has rows for it."""
        if path := self.path(split):
            return path
        return self.path("train") if split in self._splits_in_training_table else None

    def splits_in(self, path: Path) -> Collection[str]:
        """Return the splits that the `split` column of the training table names, if several."""
        return ()

    def rows_for(self, key: str) -> str | None:
        """Return the split whose rows are read from this setting's table, or None for all rows."""
        return None if self.legacy else SPLIT_OF[key]

    def check_unseen(self) -> None:
        """Refuse validation and test data that overlaps the training data."""
        if self.legacy:
            return
        for split in ("val", "test"):
            if self.source(split):
                key = KEY_OF[split] if self.paths[split] else f"{TRAINING} (its split {split})"
                self.refuse_overlap(key, split)

    def refuse_overlap(self, key: str, split: str) -> None:
        """Compare "val" or "test" with the training data. `key` names it in the message."""

    def files_of(self, split: str) -> list[FileSet]:
        """Return the files that a split is read from. By default that is one table."""
        path = self.path(split)
        if path and path.is_dir():  # as the `datasets` library saves one
            return [*map(FileSet.table, sorted(path.glob("data-*.arrow")))]
        return [FileSet.table(path)] if path else []

    def split(self, name: str) -> Split | None:
        """Return the split "train", "val" or "test"."""
        return getattr(self, name)

    def keep_choices_of(self, metadata: Mapping[str, Any]) -> None:
        """Take over what another run found in the data, such as the columns of a series."""

    @cached_property
    def metadata(self) -> dict[str, Any]:
        """What the model and the task must know of the training data, as JSON values.

        A run saves them, and `eval`, `predict` and `export` assign the saved ones. A model's
        constructor gets those that it names.
        """
        return {}

    @cached_property
    def train(self) -> Split:
        return self.open(TRAINING, existing(TRAINING, self.paths["train"] or ""))

    @cached_property
    def val(self) -> Split | None:
        path = self.source("val")
        return self.open(KEY_OF["val"], path) if path else None

    @cached_property
    def test(self) -> Split | None:
        path = self.source("test")
        return self.open(KEY_OF["test"], path) if path else None

    @cached_property
    def _splits_in_training_table(self) -> Collection[str]:
        path = self.paths["train"]
        # A trained run is also used without its training data.
        if self.legacy or not path or not os.path.exists(path):
            return ()
        return self.splits_in(Path(path))


def training_split(dataset: Any) -> Any:
    """Return the training split. A user's own data set is its own training split."""
    return dataset.train if isinstance(dataset, SplitDataset) else dataset


def file_sets_of(data: object) -> list[FileSet]:
    return data.file_sets() if offers(data, ListsFiles) else []


def existing(key: str, path: str) -> Path:
    """Return the path, or raise if it is gone, as data may move after the config is checked."""
    if not path:  # a weights file is used without its run
        raise InputError(f"{key}: the weights alone don't say enough. Add the training data here.")
    if not os.path.exists(path):
        raise InputError(f"{key}: {path} does not exist. If it has moved, add {key}=NEW_PLACE.")
    return Path(path)


def overlap_error(key: str, evidence: str) -> InputError:
    return InputError(
        f"{key}: it overlaps the training data, so its scores would be too good. {evidence} "
        "Remove those from one of the two, or give other data."
    )


def refuse_repeats(key: str, share: float, unit: str, example: str) -> None:
    """Refuse if more of the samples are copies of training samples than in a real benchmark."""
    evidence = f"{share:.1%} of its {unit} are also in training, such as {example}."
    if share > _TOLERATED_SHARE:
        raise overlap_error(key, evidence)
    log.warning("%s: %s Its scores are a little too good, unless you remove those.", key, evidence)


def refuse_shared(
    key: str,
    trained: Iterable[Hashable],
    scored: list[Hashable],
    unit: str,
    place: Callable[[int], str],
) -> None:
    """Refuse scored samples that equal training samples. `place` names one of `scored`."""
    shared = set(scored).intersection(trained)
    repeats = [index for index, sample in enumerate(scored) if sample in shared]
    if repeats:
        refuse_repeats(key, len(repeats) / len(scored), unit, place(repeats[0]))
