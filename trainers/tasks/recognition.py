"""Learn embeddings with a margin softmax, and verify pairs of unseen identities."""

import hashlib
import logging
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from torch import nn

from trainers.data.loader import Indices, Request, Samples, read_batch
from trainers.data.pairs import Pairs, draw_pairs
from trainers.data.pairs_file import read_pairs
from trainers.data.selection import hold_out_identities
from trainers.errors import InputError
from trainers.heads.base import Head
from trainers.monitor.pictures import image_grid, roc_plot
from trainers.tasks.task import Infer, Scores, Task, fingerprint_of
from trainers.tasks.verification import Roc, fold_accuracies, squared_distances

log = logging.getLogger(__name__)

Batch = Sequence[torch.Tensor]  # images and labels
_FARS = {"1e-2": 1e-2, "1e-3": 1e-3, "1e-4": 1e-4}


class Recognition(Task):
    def __init__(
        self,
        model: nn.Module,
        dataset: Any,
        head: Callable[..., Head],
        targets: Sequence[str],
        images: str | None,
        flip: bool | None,
    ) -> None:
        super().__init__(model, dataset)
        self._source = dataset
        example = read_batch(dataset, Request(np.zeros(2, np.int64), None))[0]
        self._pairs = {split: _pairs_in(dataset, split) for split in ("val", "test")}
        self._pairs["val"][:0] = _read_targets(targets, images, example.shape[1:])

        labels = _labels_of(dataset)
        self._classes = getattr(dataset, "num_classes", None) or int(labels.max()) + 1
        if not self._pairs["val"] and (share := getattr(dataset, "holdout", 0)):
            self.train_data, held = hold_out_identities(dataset, labels, share)
            self._classes = int(self.train_data.labels.max()) + 1
            self._pairs["val"] = [draw_pairs("holdout", held, held.labels)]
        if self._pairs["val"]:
            self.objective = ("val/accuracy", "max")

        trains_mirrored = getattr(getattr(dataset, "augment", None), "flip", False)
        self._flip = trains_mirrored if flip is None else flip
        self.head = head(num_classes=self._classes, embedding_size=self._embedding_size(example))

    def count(self, batch: Batch) -> int:
        return batch[1].shape[0]

    def begin_step(self, batches: Sequence[Batch]) -> None:
        # Alone on a CPU, a batch needs no announcing. For a GPU, this checks labels on the host.
        if len(batches) > 1 or not self.head.centers.is_cpu:
            self.head.sample(torch.cat([labels for _, labels in batches]))

    def forward(self, batch: Batch) -> torch.Tensor:
        images, labels = batch
        return self.head(self._embed(images), labels)

    def predict(self, batch: Batch) -> torch.Tensor:
        embeddings = self._embed(batch[0]).float()
        return embeddings + self._embed(batch[0].flip(-1)) if self._flip else embeddings

    def evaluate(self, split: str, infer: Infer) -> Scores:
        """The first target's scores go by plain names; with several, each also has its own."""
        results = {p.name: _score(p, infer(p.images)) for p in self._pairs[split]}
        scores = dict(next(iter(results.values()), {}))
        if len(results) > 1:
            for name, result in results.items():
                scores |= {f"{name}/{key}": value for key, value in result.items()}
        return scores

    def preview(self, batch: Batch) -> Image | None:
        images = batch[0]
        return image_grid(images) if images.ndim == 4 and images.shape[1] in (1, 3) else None

    def fingerprint(self) -> dict[str, str]:
        names = getattr(self._source, "class_names", type(self._source).__name__)
        return {
            "training data": fingerprint_of(self._source),
            "classes": f"{self._classes}, hash {_digest(ascii(names).encode())}",
            "validation data": "; ".join(
                f"{fingerprint_of(p.images)}, pairs {_digest(p.members.tobytes() + bytes(p.same))}"
                for p in self._pairs["val"]
            ),
        }

    def _embed(self, images: torch.Tensor) -> torch.Tensor:
        if images.dtype == torch.uint8:
            images = images.float().div_(127.5).sub_(1)
        return self.model(images)

    @torch.no_grad()
    def _embedding_size(self, example: torch.Tensor) -> int:
        self.model.eval()
        shape = self._embed(example).shape
        self.model.train()
        if len(shape) != 2:
            raise InputError(
                f"model: recognition needs one embedding per image, but for 2 images the model "
                f"gave shape {tuple(shape)}. End it with a flatten and a linear layer."
            )
        return shape[1]


def _labels_of(dataset: Any) -> Indices:
    labels = getattr(dataset, "labels", getattr(dataset, "targets", None))
    if labels is None:
        if getattr(dataset, "num_classes", None) and not getattr(dataset, "holdout", 0):
            return np.zeros(0, np.int64)
        raise InputError(
            f"dataset: give {type(dataset).__name__} an attribute `labels`, with the class of "
            "each sample, or `num_classes` if nothing is to be held out."
        )
    labels = np.asarray(labels)
    limit = getattr(dataset, "num_classes", None) or math.inf
    wrong = (labels < 0) | (labels >= limit) | (labels.dtype.kind not in "iu")
    if wrong.any():
        raise InputError(
            f"dataset: sample {wrong.argmax()} has the label {labels[wrong.argmax()]}. "
            "Labels must be integers from 0 to num_classes − 1."
        )
    return labels.astype(np.int64, copy=False)


def _pairs_in(dataset: Samples, split: str) -> list[Pairs]:
    data = getattr(dataset, split, None)
    return [draw_pairs(split, data, _labels_of(data))] if data is not None else []


def _read_targets(targets: Sequence[str], images: str | None, shape: Any) -> list[Pairs]:
    sets = [read_pairs(Path(target), Path(images or ""), tuple(shape)) for target in targets]
    names = [pairs.name for pairs in sets]
    for number, pairs in enumerate(sets, start=1):
        if names.count(pairs.name) > 1:
            pairs.name += f"_{number}"
        if pairs.same.all() or not pairs.same.any():
            log.warning(
                "%s has only %s pairs, so AUC and TAR at FAR are undefined for it.",
                targets[number - 1],
                "matching" if pairs.same.all() else "mismatching",
            )
    return sets


def _score(pairs: Pairs, embeddings: torch.Tensor) -> dict[str, float | Image]:
    first, second = embeddings.double().numpy()[pairs.members.T]
    distances = squared_distances(first, second)
    accuracies = fold_accuracies(distances, pairs.same)
    numbers = {"accuracy": float(accuracies.mean()), "accuracy_std": float(accuracies.std())}
    pictures = {}
    if pairs.same.any() and not pairs.same.all():
        roc = Roc.of(-distances, pairs.same)
        numbers["auc"] = roc.area()
        numbers |= {f"tar_at_far_{name}": roc.tar_at(far) for name, far in _FARS.items()}
        pictures["roc"] = roc_plot(*roc)
    if not np.isfinite(distances).all():
        return dict.fromkeys(numbers, math.nan)
    return {**numbers, **pictures}


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
