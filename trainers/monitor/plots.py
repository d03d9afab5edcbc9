"""Charts for dashboards. Each is drawn only if it is shown, since that takes a while."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from PIL.Image import Image

Floats = NDArray[np.float64]

_MAX_CLASSES, _MAX_COUNTED_CLASSES, _MAX_COLUMNS = 50, 20, 8


@dataclass(frozen=True)
class Plot:
    """A picture that is drawn only when `render` is called."""

    render: Callable[[], "Image"]
    #: Gives what the run keeps of this plot for `launcher report`, as JSON values.
    data: Callable[[], Mapping[str, Any]] | None = None
    #: Whether it shows the user's samples and not only scores. `log.images` says where those go.
    shows_data: bool = True


def chart(inches: tuple[float, float], draw: Callable[["Figure"], None]) -> "Image":
    """Return the picture of a matplotlib figure of this size, which `draw` fills."""
    from matplotlib import rc_context
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from matplotlib.figure import Figure
    from PIL.Image import fromarray

    # Names are users' text, in which $ is no formula and letters may be missing from the font.
    plain = rc_context({"text.parse_math": False, "text.usetex": False, "font.size": 8})
    with plain, warnings.catch_warnings(action="ignore"):
        canvas = FigureCanvasAgg(Figure(inches, dpi=100))
        draw(canvas.figure)
        canvas.draw()
    return fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")


def confusion(
    truth: NDArray[np.int64], guesses: NDArray[np.int64], names: Sequence[str]
) -> dict[str, Plot]:
    """Return a confusion matrix under the name "confusion", or nothing for too many classes.

    A cell's shade is its share of the true class.
    """
    size = len(names)

    def draw(figure: "Figure") -> None:
        counts = np.bincount(truth * size + guesses, minlength=size**2).reshape(size, size)
        shares = counts / counts.sum(axis=1, keepdims=True).clip(min=1)
        figure.set_layout_engine("constrained")
        axes = figure.add_subplot(xlabel="predicted", ylabel="true")
        axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
        labels = [_one_line(name, 20) for name in names]
        axes.set_xticks(range(size), labels, rotation=90)
        axes.set_yticks(range(size), labels)
        if size > _MAX_COUNTED_CLASSES:
            return
        for row, column in np.argwhere(counts):
            ink = "white" if shares[row, column] > 0.5 else "black"
            axes.text(column, row, counts[row, column], color=ink, ha="center", va="center")

    side = min(8.0, 4 + size / 6)
    plot = Plot(lambda: chart((side, side), draw), shows_data=False)
    return {"confusion": plot} if size <= _MAX_CLASSES else {}


def forecast_plot(truth: Floats, forecast: Floats, names: Sequence[str]) -> Plot:
    """A panel for each of the first columns. `forecast` stands for the last rows of `truth`."""
    names, lookback = names[:_MAX_COLUMNS], len(truth) - len(forecast)

    def draw(figure: "Figure") -> None:
        steps = np.arange(len(truth)) - lookback + 1
        panels = figure.subplots(len(names), sharex=True, squeeze=False)[:, 0]
        for column, (name, axes) in enumerate(zip(names, panels, strict=True)):
            axes.plot(steps, truth[:, column], "dimgrey", linewidth=1, label="actual")
            # From the last known value, so that even one step makes a line.
            guess = np.append(truth[lookback - 1, column], forecast[:, column])
            axes.plot(steps[lookback - 1 :], guess, label="forecast")
            axes.set_ylabel(_one_line(name, 16))
        panels[0].legend(loc="upper left")
        panels[-1].set_xlabel("steps after the last known value")

    return Plot(lambda: chart((7.2, 2.4 + len(names)), draw))


def _one_line(name: str, length: int) -> str:
    return " ".join(name.split())[:length]
