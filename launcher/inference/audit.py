"""What a job's process does for `audit`: a table or a page of the doubtful training images."""

import base64
import io
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import IterableDataset

from launcher.errors import ConfigError
from launcher.inference.predictions import write_rows
from trainers.atomic_write import replace_file
from trainers.domains.images.audit import Cosines, compare_with_classes
from trainers.domains.images.dataset import Selection
from trainers.domains.images.task import ImageTask, class_names_of, labels_of, scaled
from trainers.evaluation import Evaluator
from trainers.task import Row, evaluating

log = logging.getLogger(__name__)

_COLUMNS = ("path", "label", "nearest", "cosine", "nearest_cosine", "margin")
_PAGE_ROWS, _EXAMPLES, _THUMBNAIL_SIDE = 500, 3, 112


@dataclass(frozen=True)
class _Findings:
    images: Selection
    class_names: Sequence[str] | None
    cosines: Cosines

    def row(self, index: int) -> Row:
        own, other, nearest = (column[index] for column in self.cosines)
        classes = [int(self.images.labels[index]), int(nearest)]
        names = [self.class_names[number] if self.class_names else number for number in classes]
        numbers = [round(float(cosine), 4) for cosine in (own, other, own - other)]
        return dict(zip(_COLUMNS, [self.images.name(index), *names, *numbers], strict=True))

    def examples(self, label: int, besides: int) -> list[int]:
        """The class's most typical images."""
        members = np.flatnonzero(self.images.labels == label)
        members = members[members != besides]
        return members[np.argsort(-self.cosines.own[members], kind="stable")[:_EXAMPLES]].tolist()


def audit(evaluator: Evaluator, out: Path) -> dict[str, int]:
    """Returns what there is to report."""
    task = evaluator.task
    if not isinstance(task, ImageTask):
        raise ConfigError("audit: this takes a run of task=recognition or task=classification.")
    if isinstance(task.source, IterableDataset):
        raise ConfigError("dataset: audit needs a data set with __getitem__, and not a stream.")
    images = task.without_damaged(task.source, labels_of(task.source))
    log.info("Embedding %s images.", f"{len(images):,}")
    with evaluating(task):
        batches = evaluator.outputs(images, lambda batch: task.model(scaled(batch[0])))
        cosines = compare_with_classes(
            batches, images.labels, evaluator.loader.world.device, out.parent
        )
    if alone := int(np.isnan(cosines.own).sum()):
        log.warning("Not judged: %d image(s) that are alone in their class.", alone)
    # Not the run's own names, since the data may have been cleaned since.
    findings = _Findings(images, class_names_of(task.source), cosines)
    suspects = cosines.suspects().tolist()
    if out.suffix.lower() == ".html":
        replace_file(out, _page(findings, suspects).encode(errors="backslashreplace"))
    else:
        write_rows(out, map(findings.row, suspects), _COLUMNS)
    return {"rows": len(suspects), "images": len(images)}


def _page(findings: _Findings, suspects: list[int]) -> str:
    import jinja2  # training imports this module too

    images = findings.images

    def picture(index: int) -> dict[str, str]:
        return {"name": images.name(index), "source": _thumbnail(images[index][0])}

    def entry(index: int) -> dict[str, Any]:
        classes = images.labels[index], findings.cosines.nearest[index]
        own, other = ([*map(picture, findings.examples(int(c), index))] for c in classes)
        return {**findings.row(index), "image": picture(index), "own": own, "other": other}

    if len(suspects) > _PAGE_ROWS:
        log.info("The page shows the worst %d. A .csv file lists them all.", _PAGE_ROWS)
    template = (resources.files("launcher.inference") / "audit.html").read_text(encoding="utf-8")
    return jinja2.Template(template, autoescape=True, undefined=jinja2.StrictUndefined).render(
        entries=[*map(entry, suspects[:_PAGE_ROWS])], suspects=len(suspects), images=len(images)
    )


def _thumbnail(image: Any) -> str:
    """Of the model's input, since that is what was judged."""
    pixels = torch.as_tensor(image)
    if pixels.ndim != 3 or len(pixels) not in (1, 3):
        raise ConfigError("--out: this data set's samples aren't images. Write a .csv file.")
    if pixels.dtype != torch.uint8:  # a user's own data set, normalised in some way
        pixels = pixels.float() - pixels.min()
        pixels = (255 * pixels / pixels.max().clamp(min=1e-12)).byte()
    picture = Image.fromarray(pixels.permute(1, 2, 0).squeeze(2).numpy())
    picture.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
    picture.save(content := io.BytesIO(), "JPEG", quality=85)
    return f"data:image/jpeg;base64,{base64.b64encode(content.getvalue()).decode()}"
