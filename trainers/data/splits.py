"""The base of the built-in data sets that read files."""

import os
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Generic, TypeVar

from trainers.data.damage import Damage
from trainers.data.file_sets import FileSet
from trainers.data.protocols import ListsFiles, Samples
from trainers.errors import InputError
from trainers.offers import offers

Split = TypeVar("Split", bound=Samples)
TRAINING = "dataset.path"
_KEYS = {"train": TRAINING, "val": "dataset.val_path", "test": "dataset.test_path"}
SPLIT_OF = {key: split for split, key in _KEYS.items()}


class Splits(Generic[Split]):
    """Constructing one reads nothing, so a trained run can be used without its training data.

    Each split is opened on first use. Subclasses write `open`, or override the properties.
    """

    #: Read the files as an older run did. `trainers.data.migrations` lists the differences.
    legacy = False

    def __init__(self, paths: Sequence[str | None] = (None,) * 3, max_damaged: int = 0) -> None:
        self.paths = dict(zip(_KEYS, paths, strict=True))
        self.damage = Damage(max_damaged)

    def open(self, key: str, path: Path) -> Split:
        """One split. `key` is the setting that gave its path."""
        raise NotImplementedError

    def path(self, split: str) -> Path | None:
        return existing(_KEYS[split], path) if (path := self.paths[split]) else None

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
        for split in () if self.legacy else ("val", "test"):
            if self.source(split):
                key = _KEYS[split] if self.paths[split] else f"{TRAINING} (its split {split})"
                self.refuse_overlap(key, split)

    def refuse_overlap(self, key: str, split: str) -> None:
        """Compare "val" or "test" with the training data. `key` names it in the message."""

    def files_of(self, split: str) -> list[FileSet]:
        """Where "train", "val" or "test" is read from. By default that is one table."""
        path = self.path(split)
        if path and path.is_dir():  # as the `datasets` library saves one
            return [*map(FileSet.table, sorted(path.glob("data-*.arrow")))]
        return [FileSet.table(path)] if path else []

    def split(self, name: str) -> Split | None:
        return self.train if name == "train" else self.val if name == "val" else self.test

    def keep_split_of(self, metadata: Mapping[str, Any]) -> None:
        """Make the same choices in the data as the run that saved this metadata."""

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
        return self.open(_KEYS["val"], path) if (path := self.source("val")) else None

    @cached_property
    def test(self) -> Split | None:
        return self.open(_KEYS["test"], path) if (path := self.source("test")) else None

    @cached_property
    def _splits_in_training_table(self) -> Collection[str]:
        path = self.paths["train"]
        # A trained run is also used without its training data.
        return (
            self.splits_in(Path(path)) if path and os.path.exists(path) and not self.legacy else ()
        )


def training_split(dataset: Any) -> Any:
    """A user's own data set is its own training split."""
    return dataset.train if isinstance(dataset, Splits) else dataset


def file_sets_of(data: object) -> list[FileSet]:
    return data.file_sets() if offers(data, ListsFiles) else []


def existing(key: str, path: str) -> Path:
    """Data may have moved since the config was checked."""
    if not path:  # a weights file is used without its run
        raise InputError(f"{key}: the weights alone don't say enough. Add the training data here.")
    if not os.path.exists(path):
        raise InputError(f"{key}: {path} does not exist. If it has moved, add {key}=NEW_PLACE.")
    return Path(path)
