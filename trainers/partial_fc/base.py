"""What both heads share: the margin loss, the nearest classes, input checks and saved state."""

from collections.abc import Callable
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainers.errors import InputError
from trainers.partial_fc import hardware
from trainers.partial_fc.checks import (
    check_count,
    check_label_range,
    check_label_type,
    check_weights_type,
)
from trainers.partial_fc.margin import Margin, arcface
from trainers.partial_fc.nearest import nearest_classes
from trainers.partial_fc.ranks import Batch, Ranks
from trainers.partial_fc.tables import Tables
from trainers.rows import copy_range, with_scale

_COUNTERS = ("seed", "steps")


class Head(nn.Module):
    """A margin softmax over class centers.

    A step is `sample` (needed only to accumulate), then forward and backward for each
    micro-batch, then `step`, or `zero_grad` to drop it.
    """

    centers: Tensor
    first_class = 0
    sharded = False
    backend = "torch"
    workspace_mb: float | None = None
    # For the training loop, which passes `lr * head.lr_scale` to `step`.
    lr_scale = 1.0

    def __init__(
        self,
        num_classes: int,
        embedding_size: int,
        margin: Margin | None,
        seed: int | None,
        device: torch.device,
        ranks: Ranks,
    ) -> None:
        super().__init__()
        check_count("num_classes", num_classes)
        check_count("embedding_size", embedding_size)
        if not isinstance(margin, Margin | None):
            raise InputError(f"margin must be a Margin, such as Margin(m2=0.5), not {margin!r}.")
        if seed is None:
            seed = ranks.broadcast(int(torch.randint(2**62, (), device="cpu")))
        elif not isinstance(seed, int) or not -(2**63) <= seed < 2**63:
            raise InputError(f"seed must be a 64-bit integer or None, not {seed!r}.")
        self.num_classes = int(num_classes)
        self.embedding_size = int(embedding_size)
        self.margin = (arcface() if margin is None else margin).to(device)
        self.seed = seed
        self.steps = 0
        self._ranks = ranks

    @property
    def first_row(self) -> int:
        """This rank's first class, for `HasShardedState`."""
        return self.first_class

    @property
    def total_rows(self) -> int:
        """The number of classes, for `HasShardedState`."""
        return self.num_classes

    def sample(self, labels: Tensor) -> None:
        """Begin a step, given this rank's labels for all of its micro-batches."""
        raise NotImplementedError

    def check_labels(self, labels: Tensor) -> None:
        """Refuse bad labels. Call this on the host, where the error can name the label."""
        check_label_type(labels)
        check_label_range(labels.long(), self.num_classes)

    def forward(self, embeddings: Tensor, labels: Tensor, weights: Tensor | None = None) -> Tensor:
        """Return the weighted mean of the cross-entropy, in fp32."""
        check_label_type(labels)
        if weights is not None:
            check_weights_type(weights, len(labels))
        self._check_embeddings(embeddings, len(labels))
        product_dtype = hardware.product_dtype(embeddings.device)
        with _without_autocast(embeddings):
            return self._loss(embeddings.float(), labels, weights, product_dtype)

    @torch.no_grad()
    def topk(self, embeddings: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """Find each embedding's nearest classes among all, with no margin and in fp32.

        With a sharded head every rank must call this, each with a batch of any size.

        Args:
            embeddings: A tensor of shape (batch, embedding_size). The head normalises it.
            k: How many classes to find for each embedding.

        Returns:
            The cosines and the classes, both of shape (batch, k), with the nearest first.
        """
        check_count("k", k)
        if k > self.num_classes:
            raise InputError(f"k must be at most num_classes, {self.num_classes}, not {k}.")
        self._check_embeddings(embeddings, len(embeddings))
        ranks = self._ranks if self.sharded else Ranks(alone=True)
        with _without_autocast(embeddings):
            tables = Tables(self.rows(), hardware.Scratch(embeddings.device))
            return nearest_classes(embeddings.float(), int(k), tables, self.first_class, ranks)

    def step(self, lr: float, grad_scale: float = 1.0) -> None:
        """End the step. `grad_scale` is the factor by which the loss was multiplied."""
        raise NotImplementedError

    def set_momentum(self, momentum: float) -> None:
        """Follow a scheduler that cycles the momentum. Only a head with its own rule has one."""

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop the step in progress."""
        super().zero_grad(set_to_none)
        self.margin.discard()

    def rows(self) -> dict[str, Tensor]:
        """Return the live tensors that have a row for each of this rank's classes."""
        raise NotImplementedError

    def describe(self) -> str:
        """Return the head's settings in one line."""
        raise NotImplementedError

    def _loss(
        self, embeddings: Tensor, labels: Tensor, weights: Tensor | None, product_dtype: torch.dtype
    ) -> Tensor:
        raise NotImplementedError

    def _mean_loss(self, others: Tensor, own: Tensor, embeddings: Tensor, batch: Batch) -> Tensor:
        """Return the loss, given the log-sum-exp of the other classes and the own cosine."""
        self.margin.is_padding = batch.is_padding
        return batch.mean(F.softplus(others - self.margin(own, embeddings)))

    def _check_embeddings(self, embeddings: Tensor, batch: int) -> None:
        if embeddings.shape != (batch, self.embedding_size):
            raise InputError(
                f"Embeddings must have shape ({batch}, {self.embedding_size}), one row for each "
                f"sample, not {tuple(embeddings.shape)}."
            )
        if not embeddings.is_floating_point():
            raise InputError(f"Embeddings must be floating point, not {embeddings.dtype}.")
        if embeddings.device != self.centers.device:
            raise InputError(
                f"The embeddings are on {embeddings.device}, but the head is on "
                f"{self.centers.device}. Call head.to('{embeddings.device}')."
            )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # Follow a move, but not a cast: `model.half()` must not round the centers.
        device = self._destination(fn)
        return super()._apply(lambda tensor: tensor.to(device), recurse)

    def _destination(self, fn: Callable[[Tensor], Tensor]) -> torch.device:
        """Return the device to which `Module._apply`'s function would move a tensor."""
        return fn(torch.empty(0, device=self.centers.device)).device

    def _plain_state(self) -> dict[str, Tensor]:
        """Return what is saved besides parameters and buffers."""
        return {name: torch.tensor(getattr(self, name), device="cpu") for name in _COUNTERS}

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.update({prefix + name: value for name, value in self._plain_state().items()})

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        state = self._plain_state()
        _convert_centers(state_dict, prefix, state)
        saved = {
            name: state_dict.pop(prefix + name) for name in state if prefix + name in state_dict
        }
        missing_keys += [prefix + name for name in state if name not in saved]
        misfits = [
            f"size mismatch for {prefix}{name}: {tuple(value.shape)} was saved, but this head "
            f"holds {tuple(state[name].shape)}. Use the same classes, embedding size and ranks."
            for name, value in saved.items()
            if value.shape != state[name].shape
        ]
        error_msgs += misfits
        if not misfits:
            for name, value in saved.items():
                state[name].copy_(value.detach())
            self.seed, self.steps = (int(state[name]) for name in _COUNTERS)
            self.zero_grad()
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )


def _without_autocast(like: Tensor) -> torch.autocast:
    return torch.autocast("cpu" if like.is_cpu else "cuda", enabled=False)


def _convert_centers(state_dict: dict[str, Any], prefix: str, own: dict[str, Tensor]) -> None:
    """Give the saved centers the head's own dtype, if just one of the two is int8."""
    key = prefix + "centers"
    saved, centers = state_dict.get(key), own.get("centers")
    if saved is None or centers is None or saved.shape != centers.shape:
        return
    if (saved.dtype == torch.int8) != (centers.dtype == torch.int8):
        source = {name: state_dict.pop(name) for name in with_scale(state_dict, key)}
        state_dict |= {prefix + name: own[name] for name in with_scale(own, "centers")}
        copy_range(key, source, 0, state_dict)
