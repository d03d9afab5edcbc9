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

#: The most classes that a confusion matrix shows, and the most whose cells show their counts.
_MAX_CLASSES, _MAX_COUNTED_CLASSES = 50, 20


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
        labels = [one_line(name, 20) for name in names]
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


def one_line(name: str, length: int) -> str:
    """Return a name on one line and cut to this length, as a label in a chart."""
    return " ".join(name.split())[:length]
