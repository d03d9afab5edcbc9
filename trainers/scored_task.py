"""The base of the built-in tasks."""

from functools import cached_property
from typing import Any

from trainers.data.holdout import Holdout
from trainers.data.migrations import SplitHistory
from trainers.seeds import Keys
from trainers.task import Task


class ScoredTask(Task):
    """A task with validation and test data, and perhaps a hold-out.

    That data is opened on first use, so `predict` and `export` need none.
    """

    #: The objective, if there is validation data.
    headline: tuple[str, str]
    #: What the hold-out takes over from earlier runs. The launcher assigns it beforehand.
    split_history = SplitHistory()

    @cached_property
    def holdout(self) -> Holdout | None:
        """The part of the training data that is set aside for validation, if any is."""
        return None

    def training_keys(self) -> Keys | None:
        """Return the hashed names of all the training data, or None if it has no names.

        A run without a hold-out records them, so that no run which starts from it holds them out.
        """
        return None

    @cached_property
    def objective(self) -> tuple[str, str]:  # type: ignore[override]
        """The `headline` if there is validation data, and otherwise the training loss."""
        # Only training asks, before it starts. Opening the test data now refuses bad data early.
        val, _ = self._val, self._test
        return self.headline if val else Task.objective

    def describe_data(self) -> dict[str, str]:
        """Return the rows about the data in the summary that a run starts with, by their titles."""
        holdout = self.holdout
        if holdout is None:
            return {"held out": "nothing; validation has its own data" if self._val else "nothing"}
        samples = len(holdout.held)
        units = len(holdout.names()) if holdout.names else samples
        text = f"{units:,} {holdout.unit}"
        return {"held out": text if units == samples else f"{text}, with {samples:,} samples"}

    @cached_property
    def _val(self) -> Any:
        return self.dataset.val

    @cached_property
    def _test(self) -> Any:
        return self.dataset.test
