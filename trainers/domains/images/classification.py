"""`task=classification`: predicts one label for each image."""

import math
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from trainers.data.holdout import Holdout, hold_out_samples, keys_of
from trainers.data.labels import class_numbers
from trainers.data.protocols import (
    Indices,
    Samples,
    holdout_of,
    length_of,
    name_of,
    names_samples,
    split_of,
)
from trainers.domains.images.dataset import LabelledImages, Selection, class_names_of, labels_of
from trainers.domains.images.files import EncodedImages
from trainers.domains.images.task import Batch, ImageTask, scaled
from trainers.errors import InputError, nearest
from trainers.monitor.plots import confusion
from trainers.protocols import HasEmbeddingSize, offers
from trainers.seeds import Keys
from trainers.task import Graph, Infer, PredictEach, Row, Scores, fingerprint_of


class Classification(ImageTask):
    """Trains with cross-entropy.

    A model with an `embedding_size` gets a linear layer on top. Any other gives the logits itself.
    """

    headline = ("val/top1", "max")
    score_modes = dict.fromkeys(("top1", "top5"), "max")
    shares_classes = True

    def __init__(self, model: nn.Module, dataset: Any, label_smoothing: float) -> None:
        super().__init__(model, dataset)
        self._smoothing = label_smoothing
        width = self.output_width()
        self.classifier: nn.Module = nn.Identity()
        if offers(model, HasEmbeddingSize):
            self.classifier = nn.Linear(width, self.num_classes)
        elif width != self.num_classes:
            raise InputError(
                f"model: it gives {width} logits, and the data has {self.num_classes} classes. "
                "Let its constructor take num_classes."
            )

    @cached_property
    def train_data(self) -> Samples:
        return self._selection(self.holdout.kept) if self.holdout else self.source

    @cached_property
    def data_metadata(self) -> Mapping[str, Any]:
        return {
            **super().data_metadata,
            "input_shape": self.input_shape,
            "num_classes": int(self.num_classes),
            "class_names": None if self.class_names is None else [*map(str, self.class_names)],
        }

    def forward(self, batch: Batch) -> dict[str, torch.Tensor]:
        logits, labels = self._logits(scaled(batch[0])), batch[1]
        loss = F.cross_entropy(logits, labels, label_smoothing=self._smoothing)
        return {"loss": loss, "top1": (logits.argmax(dim=1) == labels).float().mean()}

    def predict(self, batch: Batch) -> dict[str, torch.Tensor]:
        log_probabilities = self._logits(scaled(batch[0])).log_softmax(dim=1)
        best = log_probabilities.topk(min(5, self.num_classes))
        loss = F.nll_loss(log_probabilities, batch[1], reduction="none")
        return {"classes": best.indices, "probability": best.values[:, 0].exp(), "loss": loss}

    def evaluate(self, split: str, infer: Infer) -> Scores:
        data = self._val if split == "val" else self._test
        if not data:
            return {}
        output = infer(data)
        guesses, loss = output["classes"].numpy(), float(output["loss"].double().mean())
        labels = data.labels[: len(guesses)]
        hits = guesses == labels[:, None]
        numbers = {"top1": hits[:, 0].mean(), "top5": hits.any(axis=1).mean(), "loss": loss}
        if math.isnan(loss):
            return dict.fromkeys(numbers, math.nan)
        return numbers | confusion(labels, guesses[:, 0], self._names)

    def predict_file(self, path: Path, stream: PredictEach) -> Iterator[Row]:
        for name, given, output in self.labelled_outputs(path, stream):
            label = self._names[output["classes"][0]]
            row = {"path": name, "label": label, "probability": output["probability"]}
            yield row if given is None else row | {"given_label": given}

    def inference_model(self) -> nn.Module:
        if isinstance(self.classifier, nn.Identity):
            return self.model
        return nn.Sequential(OrderedDict(model=self.model, classifier=self.classifier))

    def graph(self) -> Graph:
        return self.image_graph(self._logits, "logits", classes=list(self._names))

    def fingerprint(self) -> dict[str, str]:
        val = split_of(self.dataset, "val")
        return {
            "training data": fingerprint_of(self.source),
            "classes": self.classes_fingerprint(self.num_classes),
            "validation data": "" if val is None else fingerprint_of(val),
        }

    def _logits(self, images: torch.Tensor) -> torch.Tensor:
        return self.classifier(self.run_model(images)).float()

    @cached_property
    def _names(self) -> Sequence[str]:
        return self.class_names or [str(label) for label in range(self.num_classes)]

    @cached_property
    def holdout(self) -> Holdout | None:
        share = holdout_of(self.dataset)
        if not share or split_of(self.dataset, "val") is not None:
            return None
        source, labels = self.source, self._labels
        if self.split_history.legacy_holdout:
            return self.split_history.legacy_samples(labels, share)
        keys, name = self.training_keys(), partial(name_of, source)
        return hold_out_samples(labels, keys, name, share, self.split_history.seen)

    def training_keys(self) -> Keys | None:
        source = self.source
        if isinstance(source, EncodedImages):
            return source.name_keys()
        if names_samples(source):
            return keys_of(str(name_of(source, i)) for i in range(length_of(source) or 0))
        return None

    @cached_property
    def _labels(self) -> Indices:
        return labels_of(self.source)

    def _selection(self, indices: Indices) -> Selection:
        return self.select(self.source, indices, self._labels[indices])

    @cached_property
    def _val(self) -> Selection | None:
        if self.holdout:
            held = self._selection(self.holdout.held)
            return self.without_damaged(held, held.labels)
        return self._labelled_as_in_training("val")

    @cached_property
    def _test(self) -> Selection | None:
        return self._labelled_as_in_training("test")

    def _labelled_as_in_training(self, split: str) -> Selection | None:
        """Return a split with training's class numbers. Its own differ if it lacks a class."""
        data = split_of(self.dataset, split)
        if data is None:
            return None
        labels, names = labels_of(data), class_names_of(data)
        highest = labels.max(initial=0)
        if names is None and isinstance(data, LabelledImages):  # its files number each class
            names = [str(label) for label in range(highest + 1)]
        count = self.num_classes if names is None else len(names)
        if highest >= count:
            counted = "the training data" if names is None else "its `class_names`"
            raise InputError(
                f"dataset: `{split}` has the label {highest}, but {counted} has only {count} "
                "classes. Number the classes of both alike, or give both their `class_names`."
            )
        if names is None:
            return self.without_damaged(data, labels)
        numbers = np.array(class_numbers(names, self._names))
        if (numbers < 0).any():
            unknown = names[int(np.argmax(numbers < 0))]
            close = nearest(unknown, self._names)
            remedy = f"Rename it to {close}, or remove it." if close else "Remove it."
            raise InputError(
                f"dataset.{split}_path: the training data has no class {unknown}. {remedy}"
            )
        return self.without_damaged(data, numbers[labels])
