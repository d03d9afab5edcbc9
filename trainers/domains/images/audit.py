"""`launcher audit`: the images whose embedding is nearer to another class than to their own."""

import base64
import io
import logging
import math
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional as F

from trainers.data.protocols import Indices
from trainers.domains.images.dataset import Selection, are_images, as_pictures
from trainers.errors import InputError, TrainingError
from trainers.task import Row

log = logging.getLogger(__name__)

_BLOCK_SAMPLES, _BLOCK_CLASSES = 2048, 4096
_PAGE_ROWS = 500
_EXAMPLES_PER_CLASS = 3
_THUMBNAIL_SIDE = 112


class Cosines(NamedTuple):
    """Each sample's cosines to the means of two classes. NaN if it is alone in its class."""

    #: To the mean of the other samples of its class.
    own: NDArray[np.float32]
    #: To the mean of the nearest other class, which is `nearest`.
    other: NDArray[np.float32]
    nearest: Indices

    def suspects(self) -> Indices:
        """Return the samples that are nearer to another class, worst first."""
        margins = self.own - self.other
        found = np.flatnonzero(margins < 0)
        return found[np.argsort(margins[found], kind="stable")]


def compare_with_classes(
    batches: Iterable[torch.Tensor], labels: Indices, device: torch.device, scratch: Path
) -> Cosines:
    """Compare each embedding with the mean of every class.

    Memory holds only one vector for each class. The embeddings are kept on disk, in half precision.

    Args:
        batches: The samples' embeddings, in order.
        labels: The samples' classes.
        device: Where to compute.
        scratch: A folder for the temporary file.
    """
    classes, numbers, counts = np.unique(labels, return_inverse=True, return_counts=True)
    targets = torch.from_numpy(numbers).to(device)
    own, other = np.full((2, len(labels)), math.nan, np.float32)
    nearest, has_peers = labels.copy(), counts[numbers] > 1
    with tempfile.TemporaryFile(dir=scratch) as spool:
        sums, start = torch.empty(0), 0
        for batch in batches:
            units = F.normalize(batch.to(device, torch.float32)).half()
            if start == 0:
                sums = torch.zeros(len(classes), units.shape[1], device=device)
            sums.index_add_(0, targets[start : start + len(units)], units.float())
            spool.write(units.cpu().numpy().tobytes())
            start += len(units)
        lengths = sums.norm(dim=1, keepdim=True).clamp_(min=1e-12)
        if not lengths.isfinite().all():
            raise TrainingError("audit: the model's embeddings are not finite. Did it diverge?")
        means, width = sums.div_(lengths), sums.shape[1]

        spool.seek(0)
        for start in range(0, len(labels), _BLOCK_SAMPLES):
            stored = np.frombuffer(spool.read(2 * width * _BLOCK_SAMPLES), np.float16)
            judged = np.flatnonzero(has_peers[start : start + _BLOCK_SAMPLES])
            if len(judged) == 0:
                continue
            rows = start + judged
            units = torch.from_numpy(stored.reshape(-1, width)[judged]).to(device).float()
            # A sample would pull its class's mean towards itself, and so hide in a small class.
            rest = means[targets[rows]] * lengths[targets[rows]] - units
            own[rows] = (units * F.normalize(rest)).sum(dim=1).cpu().numpy()
            cosines, places = _nearest_other(units, targets[rows], means)
            other[rows], nearest[rows] = cosines.cpu().numpy(), classes[places.cpu().numpy()]
    return Cosines(own, other, nearest)


def _nearest_other(
    units: torch.Tensor, targets: torch.Tensor, means: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return each sample's highest cosine to the mean of another class, and that mean's index."""
    best, places = units.new_full((len(units),), -math.inf), targets
    for first in range(0, len(means), _BLOCK_CLASSES):
        cosines = units @ means[first : first + _BLOCK_CLASSES].T
        inside = (targets >= first) & (targets < first + cosines.shape[1])
        cosines[inside, targets[inside] - first] = -math.inf
        top, columns = cosines.max(dim=1)
        best, places = best.maximum(top), torch.where(top > best, first + columns, places)
    return best, places


class Findings:
    """The images that look mislabelled, as the rows of a table or as a page."""

    columns = ("path", "label", "nearest", "cosine", "nearest_cosine", "margin")

    def __init__(
        self, images: Selection, class_names: Sequence[str] | None, cosines: Cosines
    ) -> None:
        self._images, self._class_names, self._cosines = images, class_names, cosines
        self._suspects = cosines.suspects().tolist()
        self.summary = {"rows": len(self._suspects), "images": len(images)}
        if alone := int(np.isnan(cosines.own).sum()):
            log.warning(
                "%d image(s) are alone in their class, so the audit can't judge them. Check those "
                "by eye.",
                alone,
            )

    def rows(self) -> Iterator[Row]:
        return map(self._row, self._suspects)

    def page(self) -> str:
        import jinja2  # training imports this module too

        if len(self._suspects) > _PAGE_ROWS:
            log.info("The page shows the worst %d. A .csv file lists them all.", _PAGE_ROWS)
        text = (resources.files(__package__) / "audit.html").read_text(encoding="utf-8")
        return jinja2.Template(text, autoescape=True, undefined=jinja2.StrictUndefined).render(
            entries=[self._entry(index) for index in self._suspects[:_PAGE_ROWS]],
            suspects=len(self._suspects),
            images=len(self._images),
        )

    def _row(self, index: int) -> Row:
        own, other, nearest = (column[index] for column in self._cosines)
        classes = [int(self._images.labels[index]), int(nearest)]
        names = [self._class_names[number] if self._class_names else number for number in classes]
        numbers = [round(float(cosine), 4) for cosine in (own, other, own - other)]
        return dict(zip(self.columns, [self._images.name(index), *names, *numbers], strict=True))

    def _entry(self, index: int) -> dict[str, Any]:
        return {
            **self._row(index),
            "image": self._picture(index),
            "own": self._examples(self._images.labels[index], besides=index),
            "other": self._examples(self._cosines.nearest[index], besides=index),
        }

    def _examples(self, label: int, besides: int) -> list[dict[str, str]]:
        """Return pictures of the class's most typical images."""
        members = np.flatnonzero(self._images.labels == label)
        members = members[members != besides]
        order = np.argsort(-self._cosines.own[members], kind="stable")
        return [self._picture(index) for index in members[order[:_EXAMPLES_PER_CLASS]].tolist()]

    def _picture(self, index: int) -> dict[str, str]:
        # This shows the model's input and not the file, since that is what was judged.
        return {"name": self._images.name(index), "source": _thumbnail(self._images[index][0])}


def _thumbnail(image: Any) -> str:
    """Return a small JPEG of the image, as a data URL."""
    batch = torch.as_tensor(image)[None]
    if not are_images(batch):
        raise InputError("--out: this data set's samples aren't images. Write a .csv file.")
    (picture,) = as_pictures(batch)
    picture.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
    content = io.BytesIO()
    picture.save(content, "JPEG", quality=85)
    return f"data:image/jpeg;base64,{base64.b64encode(content.getvalue()).decode()}"
