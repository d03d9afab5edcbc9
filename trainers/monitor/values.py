"""What a task or a callback can log, and the form in which trackers get it."""

import io
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol, SupportsFloat, TypeGuard, Union

import numpy as np
import torch
from numpy.typing import NDArray

from trainers.errors import InputError
from trainers.monitor.plots import Plot
from trainers.protocols import offers

if TYPE_CHECKING:
    from PIL.Image import Image

_BINS = 64


class Figure(Protocol):
    """A matplotlib figure, which is recognised without importing matplotlib."""

    @property
    def canvas(self) -> Any: ...

    def savefig(self, fname: Any, **options: Any) -> None: ...


@dataclass(frozen=True)
class Histogram:
    counts: list[int]
    edges: list[float]  # one more than there are counts


#: A tensor or an array with one element is a number. Any other is logged as a histogram.
Loggable = Union[float, str, "Image", Figure, Plot, torch.Tensor, NDArray[Any], Histogram]
Values = Mapping[str, Loggable]
Converted = Union[float, str, "Image", Plot, Histogram]


def convert(values: Values) -> dict[str, Converted]:
    """Return copies of the values that no longer depend on a device, a graph or an open figure."""
    if "step" in values:
        raise InputError("Can't log a value named step, since every event has one. Rename it.")
    return {name: _convert(name, value) for name, value in values.items()}


def numbers_in(values: Values) -> dict[str, float]:
    """Return the values that are metrics: they go into metrics.jsonl, and can be an objective."""
    numbers = {name: _as_number(value) for name, value in values.items()}
    return {name: number for name, number in numbers.items() if number is not None}


def is_image(value: object) -> TypeGuard["Image"]:
    """Return whether the value is a PIL image. A job without images never imports PIL."""
    pil = sys.modules.get("PIL.Image")
    return pil is not None and isinstance(value, pil.Image)


def _convert(name: str, value: Loggable) -> Converted:
    if (number := _as_number(value)) is not None:
        return number
    if isinstance(value, str | Plot | Histogram) or is_image(value):
        return value
    if isinstance(value, torch.Tensor):
        return _histogram(value.detach().cpu().double().numpy())
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return _histogram(value.astype(np.float64))
    if offers(value, Figure):
        return _picture(value)
    raise InputError(
        f"Can't log {name}, which is of type {type(value).__name__}. Give a number, text, a PIL "
        "image, a matplotlib figure, or a tensor or an array of numbers for a histogram."
    )


def _as_number(value: Any) -> float | None:
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        value = value.item() if all(size == 1 for size in value.shape) else None
    return float(value) if isinstance(value, SupportsFloat) else None


def _histogram(values: NDArray[np.float64]) -> Histogram:
    finite = values[np.isfinite(values)]
    low, high = (finite.min(), finite.max()) if finite.size else (0.0, 0.0)
    # NumPy refuses a range that is too narrow to divide.
    margin = 0.0 if high - low > 1e-9 * max(1e-30, abs(high)) else 0.5 * (abs(high) or 1)
    counts, edges = np.histogram(finite, _BINS, (low - margin, high + margin))
    return Histogram(counts.tolist(), edges.tolist())


def _picture(figure: Figure) -> "Image":
    import PIL.Image

    png = io.BytesIO()
    figure.savefig(png, format="png")
    if figure.canvas.manager:  # pyplot would keep it for ever
        from matplotlib import pyplot

        pyplot.close(figure.canvas.figure)
    return PIL.Image.open(png).convert("RGB")
