"""The pictures of a verification set. `launcher report` redraws each from its `data`."""

import base64
import io
from collections.abc import Callable, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from trainers.data.loader import Request, read_batch
from trainers.data.protocols import Indices, Samples
from trainers.domains.images.dataset import Selection, are_images, as_pictures
from trainers.domains.images.files import EncodedImages
from trainers.domains.recognition.scores import ScoredPairs
from trainers.monitor.plots import Floats, Plot, chart

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

WORST_OF_EACH_KIND = 6
_POINTS_PER_DECADE = 20
_FEWEST_BINS = 40
_INCHES = 4.8, 3.6
_SIDE, _GAP, _ROW = 96, 16, 170  # the layout of the worst pairs, in pixels
_COLOURS = {"genuine": "#0ba5bd", "impostor": "#d6336c"}


class ShownPair(NamedTuple):
    same: bool
    cosine: float
    names: Sequence[str]
    images: Sequence[Image.Image]


def roc_plot(name: str, far: Floats, tar: Floats, impostors: int) -> Plot:
    """Plot the true accept rate against the false accept rate, which is on a log axis."""
    least = -np.log10(np.clip(impostors, 10, 10**7))
    # The points include each power of ten, at which the run reports its TAR.
    steps = np.arange(np.floor(least * _POINTS_PER_DECADE + 1e-6) + 1, 1)
    rates = 10 ** np.append(least, steps / _POINTS_PER_DECADE)
    accepted = tar[np.searchsorted(far, rates * (1 + 1e-9), "right") - 1]

    def draw(figure: "Figure") -> None:
        axes = _axes(figure, name, "false accept rate", "true accept rate")
        # Matplotlib's own log axis typesets its labels as formulas, which is slow.
        axes.plot(np.log10(rates), accepted)
        powers = range(int(np.ceil(least)), 1)
        axes.set_xticks(powers, [f"1e{power}" if power else "1" for power in powers])
        axes.set(xlim=(least, 0), ylim=(0, 1.01))
        axes.grid(alpha=0.4)

    data = {"kind": "roc", "set": name, "far": _rounded(rates), "tar": _rounded(accepted, 8)}
    return Plot(lambda: chart(_INCHES, draw), lambda: data, shows_data=False)


def scores_plot(name: str, histograms: NDArray[np.int64], label: str, threshold: float) -> Plot:
    """Plot the histograms of the genuine and the impostor cosines, whose bins span −1 to 1."""
    used = np.flatnonzero(histograms.any(axis=0))
    merged = max(1, (used[-1] - used[0]) // _FEWEST_BINS)
    starts = np.arange(used[0], used[-1] + 1, merged)
    shares = np.add.reduceat(histograms, starts, axis=1) / histograms.sum(axis=1, keepdims=True)
    edges = np.append(starts, starts[-1] + merged) * 2 / histograms.shape[1] - 1
    edges, kinds = edges.clip(max=1), dict(zip(_COLOURS, shares, strict=True))

    def draw(figure: "Figure") -> None:
        axes = _axes(figure, name, "cosine", "share of the pairs")
        for kind, values in kinds.items():
            axes.stairs(values, edges, fill=True, alpha=0.5, color=_COLOURS[kind])
        axes.axvline(threshold, color="black", linestyle="--")
        keys = [*_COLOURS.items(), (f"{label} {threshold:.3f}", "black")]
        for left, (text, colour) in zip((0.15, 0.29, 0.44), keys, strict=True):
            figure.text(left, 0.89, text, color=colour, weight="bold")

    data = {"kind": "scores", "set": name, "edges": _rounded(edges)}
    data |= {kind: _rounded(values) for kind, values in kinds.items()}
    marked = data | {"label": label, "threshold": threshold}
    return Plot(lambda: chart(_INCHES, draw), lambda: marked, shows_data=False)


def pairs_plot(name: str, read: Callable[[], list[ShownPair]]) -> Plot:
    """Plot a row of genuine pairs and a row of impostors. They are read only if they are shown."""
    pairs, width = cache(read), _GAP + WORST_OF_EACH_KIND * (2 * _SIDE + _GAP)

    def render() -> Image.Image:
        from matplotlib import get_data_path  # Pillow's own font has no accents

        sheet = Image.new("RGB", (width, 2 * _ROW), "white")
        pen = ImageDraw.Draw(sheet)
        font = ImageFont.truetype(f"{get_data_path()}/fonts/ttf/DejaVuSans.ttf", 11)
        titles = {True: "genuine pairs with the lowest", False: "impostors with the highest"}
        for top, (same, title) in zip((0, _ROW), titles.items(), strict=True):
            pen.text((_GAP, top + 8), f"{name}: {title} cosines", "black", font)
            for column, pair in enumerate(pair for pair in pairs() if pair.same == same):
                left = _GAP + column * (2 * _SIDE + _GAP)
                for side, image in enumerate(pair.images):
                    sheet.paste(_thumbnail(image), (left + side * _SIDE, top + 26))
                names = (text if len(text) < 28 else f"…{text[-26:]}" for text in pair.names)
                caption = "\n".join([f"{pair.cosine:.3f}", *names])
                pen.text((left, top + 28 + _SIDE), caption, "black", font, spacing=2)
        return sheet

    def data() -> dict[str, Any]:
        shown = [pair._asdict() | {"images": list(map(_jpeg, pair.images))} for pair in pairs()]
        return {"kind": "pairs", "set": name, "pairs": shown}

    return Plot(render, data)


def _axes(figure: "Figure", title: str, across: str, up: str) -> "Axes":
    """Add axes with a fixed layout, since matplotlib's search for one takes most of its time."""
    axes = figure.add_axes((0.15, 0.13, 0.81, 0.74), xlabel=across, ylabel=up)
    axes.set_title(title, y=1.07, size=9)
    axes.xaxis.set_label_coords(0.5, -0.1)
    axes.yaxis.set_label_coords(-0.13, 0.5)
    axes.locator_params(nbins=5)
    return axes


def _thumbnail(image: Image.Image) -> Image.Image:
    scale = _SIDE / max(image.size)
    size = max(1, round(scale * image.width)), max(1, round(scale * image.height))
    return image.resize(size, Image.Resampling.BILINEAR)


def _jpeg(image: Image.Image) -> str:
    file = io.BytesIO()
    (_thumbnail(image) if max(image.size) > _SIDE else image).save(file, "jpeg", quality=90)
    return base64.b64encode(file.getvalue()).decode()


def _rounded(values: Floats, digits: int = 4) -> list[float]:
    return [float(f"{value:.{digits}g}") for value in values.tolist()]


def worst_of(pairs: ScoredPairs) -> ScoredPairs:
    """Return the genuine pairs with the lowest cosines, then the impostors with the highest."""
    chosen: list[int] = []
    for kind, sign in ((pairs.same, 1), (~pairs.same, -1)):
        keys = np.where(kind, sign * pairs.cosines, np.inf)
        # Twice as many, since a pair may be listed in both orders.
        count = min(2 * WORST_OF_EACH_KIND, int(kind.sum()))
        worst = np.argpartition(keys, count - 1)[:count]
        worst = worst[np.argsort(keys[worst], kind="stable")]
        firsts = np.unique(np.sort(pairs.members[worst]), axis=0, return_index=True)[1]
        chosen += worst[np.sort(firsts)[:WORST_OF_EACH_KIND]].tolist()
    return ScoredPairs(pairs.members[chosen], pairs.cosines[chosen], pairs.same[chosen])


def pairs_around(hardest: ScoredPairs, units: Floats, labels: Indices) -> ScoredPairs:
    """Return a few pairs that are sure to include the worst of all pairs of the embeddings.

    `hardest` has only each image's worst partners, so it lacks a bad pair whose images both have
    worse ones. Both images of such a pair are in the worst of `hardest`, though.
    """
    images = np.unique(worst_of(hardest).members)
    members = images[np.stack(np.triu_indices(len(images), 1), axis=1)]
    first, second = members.T
    cosines = (units[first] * units[second]).sum(axis=1)
    return ScoredPairs(members, cosines, labels[first] == labels[second])


def worst_pairs_plot(name: str, data: Samples, pairs: ScoredPairs) -> dict[str, Plot]:
    """Return the picture of these pairs as a score, or nothing if the samples aren't images."""
    indices = pairs.members.ravel().astype(np.int64)
    batch = read_batch(data, Request(indices[:1], None))
    if not (isinstance(batch, Sequence) and are_images(batch[0])):
        return {}

    def read() -> list[ShownPair]:
        images = as_pictures(read_batch(data, Request(indices, None))[0])
        names = [_name(data, index) for index in indices.tolist()]
        return [
            ShownPair(bool(same), float(cosine), names[2 * n :][:2], images[2 * n :][:2])
            for n, (same, cosine) in enumerate(zip(pairs.same, pairs.cosines, strict=True))
        ]

    return {"worst_pairs": pairs_plot(name, read)}


def _name(data: Samples, index: int) -> str:
    if isinstance(data, Selection):
        return _name(data.data, int(data.rows[index]))
    return data.name(index) if isinstance(data, EncodedImages) else f"sample {index}"
