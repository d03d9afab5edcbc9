"""`trainer.ema`: an exponential moving average of the weights."""

from typing import Any

import torch
from torch import Tensor, nn

from trainers.callbacks.callback import Callback, Context
from trainers.module_state import EXTRA_STATE, FlatCopy, heads_in, is_dense


class EMA(Callback):
    """Averages the trained parameters and the floating-point buffers in the task's state dict.

    Counters, indices, extra state and a head's centers are scored as they are.
    """

    replicated = True  # ranks differ only in their buffers, and those of rank 0 are scored

    def __init__(self, decay: float) -> None:
        self._decay = decay
        self._averages: dict[str, Tensor] = {}
        self._adds_buffers = True

    def on_start(self, context: Context) -> None:
        self._task, self._parameters = context.task, context.parameters
        self._heads = tuple(f"{name}." for name in heads_in(context.task))
        self._names = {p: name for name, p in context.task.named_parameters()}

    def on_step(self, context: Context) -> None:
        if context.skipped:
            return
        parameters, buffers = self._current()
        self._update(parameters)
        if kept := self._update(buffers):
            # Averaging an infinity, such as a mask's, gives NaN.
            averages = [self._averages[name] for name in kept]
            mended, current = FlatCopy(averages), FlatCopy([buffers[name] for name in kept])
            for average, value in zip(mended.flat, current.flat, strict=True):
                average.copy_(average.where(average.isfinite(), value))
            mended.copy_to(averages)
        for name in self._averages.keys() - parameters.keys() - buffers.keys():
            del self._averages[name]  # a buffer that is None again

    def scored_weights(self) -> dict[str, Tensor]:
        return self._averages

    def state_dict(self) -> dict[str, Any]:
        return {"averages": self._averages, "adds_buffers": self._adds_buffers}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # An average may go by its name in the state dict, or by its name among the parameters.
        live = dict(self._task.named_parameters()) | dict(self._task.named_buffers())
        by_tensor = {id(live[name]): x for name, x in state["averages"].items() if name in live}
        own = self._task.state_dict(keep_vars=True)
        saved = {name: by_tensor[id(x)] for name, x in own.items() if id(x) in by_tensor}
        self._averages = saved = saved | state["averages"]
        self._adds_buffers = state["adds_buffers"]
        parameters, buffers = self._current()
        # A fork may train parameters that its source had frozen.
        self._averages = {
            name: torch.empty_like(x).copy_(saved[name])
            for name, x in (parameters | buffers).items()
            if name in saved and saved[name].shape == x.shape
        }

    def _update(self, current: dict[str, Tensor]) -> list[str]:
        """Move the averages towards these values, and return the names that had an average."""
        kept = []
        for name, value in current.items():
            if name in self._averages and self._averages[name].shape == value.shape:
                kept.append(name)
            else:  # at the first step, for a weight that is unfrozen, or a buffer that is resized
                self._averages[name] = value.clone()
        if kept:
            averages, values = [self._averages[k] for k in kept], [current[k] for k in kept]
            torch._foreach_lerp_(averages, values, 1 - self._decay)
        return kept

    def _current(self) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Return the trained parameters and the buffers. A tied one has only its first name."""
        parameters, buffers, seen = {}, {}, set()
        for name, value in self._task.state_dict(keep_vars=True).items():
            if id(value) in seen or name.startswith(self._heads) or name.endswith(EXTRA_STATE):
                continue
            seen.add(id(value))
            if isinstance(value, nn.Parameter):
                if (master := self._parameters.get(self._names.get(value, name))) is not None:
                    parameters[name] = _at_least_fp32(master)
            elif is_dense(value) and (value.is_floating_point() or value.is_complex()):  # noqa: SIM102
                if self._adds_buffers or name in self._averages:
                    buffers[name] = _at_least_fp32(value)
        return parameters, buffers


def _at_least_fp32(tensor: Tensor) -> Tensor:
    """In half precision, a small share of a change would round to nothing."""
    is_narrow = tensor.is_floating_point() and tensor.element_size() < 4
    return tensor.detach().float() if is_narrow else tensor.detach()
