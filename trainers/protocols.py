"""What a user's model or module may offer to the trainer, and `offers`, which asks for it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from inspect import get_annotations
from typing import TYPE_CHECKING, Any, Protocol, TypeGuard, TypeVar

if TYPE_CHECKING:
    from torch import Tensor, nn

P = TypeVar("P")


class UpdatesItself(Protocol):
    """A module that is its own optimizer, as a `PartialFC` is.

    Any parameters that it holds directly are trained by the run's optimizer, at the module's rate,
    and are not clipped.
    """

    #: Its learning rate, as a multiple of the run's.
    lr_scale: float
    #: The number of steps so far. The trainer corrects it after a skipped step.
    steps: int

    def step(self, lr: float, grad_scale: float) -> None:
        """Apply the step's gradients, which are those of the loss times `grad_scale`."""

    def set_momentum(self, momentum: float) -> None:
        """Follow a scheduler that changes the momentum."""

    def zero_grad(self) -> None:
        """Drop the gradients of a step that is skipped."""


class HasShardedState(Protocol):
    """A module with tables whose rows are split over the ranks, as a `PartialFC`'s centers are.

    Each rank saves its own rows, and any number of ranks can load them.
    """

    @property
    def sharded(self) -> bool:
        """False if every rank holds all rows."""

    @property
    def first_row(self) -> int:
        """Where this rank's rows begin among those of all ranks."""

    @property
    def total_rows(self) -> int:
        """The number of rows on all ranks together."""

    def rows(self) -> dict[str, Tensor]:
        """Return this rank's live tables by name: the weights first, then their optimizer state."""


class HasEmbeddingSize(Protocol):
    """A model that gives features and not logits, so `classification` adds a linear layer."""

    embedding_size: int


class RecomputesActivations(Protocol):
    """A model that repeats forward passes in the backward pass, where buffers must not change."""

    recomputes_activations: bool


class KeepsFp32(Protocol):
    """A model with submodules whose weights and outputs stay in fp32 under any `amp`."""

    fp32_modules: Sequence[str]


class HasStride(Protocol):
    """A speech model that gives one output for every `stride` frames."""

    stride: int


class HasVocabulary(Protocol):
    """A speech model with its own tokens, in place of the training text's characters."""

    vocabulary: Any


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


def self_updating_modules(task: nn.Module) -> dict[str, UpdatesItself]:
    """Return the modules that are their own optimizers, by their names in the task."""
    return {name: part for name, part in task.named_modules() if offers(part, UpdatesItself)}


def sharded_modules(task: nn.Module) -> dict[str, HasShardedState]:
    """Return the modules that hold sharded state, by their names in the task."""
    return {name: part for name, part in task.named_modules() if offers(part, HasShardedState)}


def recomputes_activations(model: object) -> bool:
    return offers(model, RecomputesActivations) and model.recomputes_activations
