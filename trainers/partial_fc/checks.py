"""Checks of settings and inputs. None of them makes the host wait for a GPU."""

import math
from collections.abc import Callable, Collection
from numbers import Integral, Real

import torch
from torch import Tensor

from trainers.errors import InputError
from trainers.partial_fc import PADDING, hardware

_LABEL_DTYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def require(condition: Tensor, problem: str, detail: Callable[[], str]) -> None:
    """Raise if the condition is false. On a GPU this is a device-side assertion."""
    if not hardware.on_host(condition):
        torch._assert_async(condition, problem)
    elif not condition:
        raise InputError(f"{problem}: {detail()}")


def check_number(name: str, value: float, interval: str) -> None:
    """Check a number against an interval written as in mathematics, such as "(0, 1]"."""
    low, high = map(float, interval[1:-1].split(","))
    if not (
        isinstance(value, Real)
        and math.isfinite(value)
        and (value >= low if interval[0] == "[" else value > low)
        and (value <= high if interval[-1] == "]" else value < high)
    ):
        raise InputError(f"{name} must be a number in {interval}, not {value!r}.")


def check_count(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
        raise InputError(f"{name} must be a positive integer, not {value!r}.")


def check_choice(name: str, value: str, choices: Collection[str]) -> None:
    if value not in choices:
        raise InputError(f"{name} must be one of {', '.join(choices)}, not {value!r}.")


def check_label_type(labels: Tensor) -> None:
    if not isinstance(labels, Tensor):
        raise InputError(f"Labels must be a tensor, not a {type(labels).__name__}.")
    if labels.dtype not in _LABEL_DTYPES:
        raise InputError(f"Labels must be integers, not {labels.dtype}. Pass labels.long().")
    if labels.ndim != 1 or not len(labels):
        raise InputError(f"Labels must have shape (batch,), batch > 0, not {tuple(labels.shape)}.")


def check_label_range(labels: Tensor, num_classes: int, also: str = "") -> Tensor:
    """Refuse a label that is neither a class nor padding, and return which ones are padding.

    `also` is added to the message.
    """
    is_padding = labels == PADDING
    allowed = (labels.clamp(0, num_classes - 1) == labels) | is_padding
    require(
        allowed.all(),
        f"Labels must be {PADDING} for padding, or in [0, {num_classes}){also}",
        lambda: f"got {int(labels[~allowed][0])}. Renumber them, or raise num_classes.",
    )
    return is_padding


def check_weights_type(weights: Tensor, batch: int) -> None:
    if not isinstance(weights, Tensor):
        raise InputError(f"Weights must be a tensor, not a {type(weights).__name__}.")
    if weights.shape != (batch,):
        raise InputError(
            f"Weights must have shape ({batch},), one for each label, not {tuple(weights.shape)}."
        )
    if weights.requires_grad and torch.is_grad_enabled():
        raise InputError("The head gives its weights no gradient. Pass weights.detach().")


def check_weights_range(weights: Tensor) -> None:
    """Refuse a negative weight. A NaN passes, and shows in the loss as any overflow does."""
    require(~(weights < 0).any(), "Weights must be 0 or more", lambda: f"got {weights.min():g}.")
