"""Predicts a label or a number for a text or a pair of texts, and scores it as GLUE does."""

import logging
import math
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional as F

from trainers.data.delimited import row_name
from trainers.data.holdout import Holdout, hold_out_samples, keys_of
from trainers.data.labels import class_numbers, label_key, merge_labels, refuse_lists
from trainers.data.protocols import Indices, holdout_of
from trainers.domains.text.data import LabelledTexts, Texts
from trainers.domains.text.task import Batch, TextTask, Tokens, wrong_dataset
from trainers.errors import InputError, nearest
from trainers.monitor.plots import confusion
from trainers.seeds import Keys
from trainers.task import (
    BuildModel,
    Graph,
    Infer,
    PredictEach,
    Row,
    Scores,
    classes_fingerprint,
    fingerprint_of,
)

log = logging.getLogger(__name__)

_MAX_CLASSES = 100_000

#: Of two classes, the one that F1 is about. Without one of these, F1 is the mean over classes.
_POSITIVE = (1, "true", "yes", "positive")


class TextClassification(TextTask):
    """`task=text_classification`: trains with cross-entropy, or squared error for regression."""

    dataset: LabelledTexts
    class_weights = ("classifier.", "score.", "classification_head.")

    def __init__(
        self,
        build_model: BuildModel,
        dataset: Any,
        max_tokens: int,
        group_by_length: bool,
        label_smoothing: float,
        run_folder: Path | None,
    ) -> None:
        if not isinstance(dataset, LabelledTexts):
            raise wrong_dataset(dataset, "dataset=text or dataset=glue")
        dataset.has_labels = True
        labels = None if run_folder else _class_names(dataset)
        model = build_model(head="SequenceClassification", labels=labels)
        super().__init__(model, dataset, max_tokens)
        self._grouped, self._smoothing = group_by_length, label_smoothing
        self._names = [name for _, name in sorted(self.model.config.id2label.items())]
        if dataset.regression:
            # In bf16, the numbers from 256 to 512 would all be even.
            self.model.fp32_modules = [
                name
                for name, module in self.model.named_modules()
                if isinstance(module, torch.nn.Linear) and module.out_features == 1
            ]
        usual = "pearson" if dataset.regression else "accuracy"
        self.headline = (f"val/{dataset.headline or usual}", "max")

    @cached_property
    def train_data(self) -> Tokens:
        data = self._train.select(self.holdout.kept) if self.holdout else self._train
        return replace(data, grouped=self._grouped)

    def forward(self, batch: Batch) -> dict[str, torch.Tensor]:
        logits, labels = self._logits(batch), batch["label"]
        values = {"loss": self._losses(logits, labels, self._smoothing).mean()}
        if not self.dataset.regression:
            values["accuracy"] = (logits.argmax(dim=1) == labels).float().mean()
        return values

    def predict(self, batch: Batch) -> dict[str, torch.Tensor]:
        logits = self._logits(batch)
        output = {"label": logits[:, 0]}
        if not self.dataset.regression:
            output["probability"], output["label"] = logits.softmax(dim=1).max(dim=1)
        return output | ({"loss": self._losses(logits, batch["label"])} if "label" in batch else {})

    def evaluate(self, split: str, infer: Infer) -> Scores:
        sets = self._val if split == "val" else self._test
        return {
            prefix + name: value
            for prefix, data in sets.items()
            for name, value in self._scores(data.by_length(), infer).items()
        }

    def predict_file(self, path: Path, stream: PredictEach) -> Iterator[Row]:
        texts = self.dataset.inputs(path)
        for index, output in enumerate(stream(self._cut(texts))):
            if not self.dataset.regression:
                output["label"] = self._names[output["label"]]
            yield self.dataset.prediction(texts, index, output)

    def graph(self) -> Graph:
        about = {} if self.dataset.regression else {"classes": self._names}
        return self.text_graph(self._logits, ["logits"], **about)

    def fingerprint(self) -> dict[str, str]:
        return super().fingerprint() | {
            "validation data": "; ".join(map(fingerprint_of, self._val.values())),
            "classes": classes_fingerprint(len(self._names), self._names),
        }

    def _logits(self, batch: Batch) -> torch.Tensor:
        return self.outputs(batch).logits.float()

    def _losses(
        self, logits: torch.Tensor, labels: torch.Tensor, smoothing: float = 0
    ) -> torch.Tensor:
        if self.dataset.regression:
            return F.mse_loss(logits[:, 0], labels, reduction="none")
        return F.cross_entropy(logits, labels, reduction="none", label_smoothing=smoothing)

    def _scores(self, data: Tokens, infer: Infer) -> Scores:
        output = infer(data)
        truth = data.targets["label"][data.rows[: len(output["label"])]]
        guesses, loss = output["label"].numpy(), float(output["loss"].double().mean())
        if self.dataset.regression:
            return correlations(truth, guesses) | {"loss": loss}
        scores: dict[str, Any] = class_scores(truth, guesses, self._names) | {"loss": loss}
        if math.isnan(loss):
            return dict.fromkeys(scores, math.nan)
        return scores | confusion(truth, guesses, self._names)

    @cached_property
    def _train(self) -> Tokens:
        return self._tokens(self.dataset.train)

    @cached_property
    def holdout(self) -> Holdout | None:
        share = holdout_of(self.dataset)
        if not share or self.dataset.val is not None:
            return None
        texts, labels = self.dataset.train, self._train.targets["label"]
        if self.dataset.regression:
            labels = np.zeros(len(texts), np.int64)
        if self.split_history.legacy_holdout:
            return self.split_history.legacy_samples(labels, share)
        return hold_out_samples(
            labels,
            self.training_keys(),
            lambda i: row_name(texts.lines[i]),
            share,
            self.split_history.seen,
            "texts",
        )

    def training_keys(self) -> Keys:
        # A row's name is its text, so that its repeats stay on the same side of the hold-out.
        texts = self.dataset.train
        return keys_of("\t".join(texts[index]) for index in range(len(texts)))

    @cached_property
    def _val(self) -> dict[str, Tokens]:
        """The validation sets, by the prefix of their scores."""
        if self.dataset.val is None:
            return {"": self._train.select(self.holdout.held)} if self.holdout else {}
        more = {f"{name}/": texts for name, texts in self.dataset.more_val.items()}
        return {prefix: self._tokens(x) for prefix, x in ({"": self.dataset.val} | more).items()}

    @cached_property
    def _test(self) -> dict[str, Tokens]:
        return {} if self.dataset.test is None else {"": self._tokens(self.dataset.test)}

    def _tokens(self, texts: Texts) -> Tokens:
        if self.dataset.regression:
            labels = np.fromiter(map(float, texts.labels), np.float32)
        else:
            labels = np.array(class_numbers(texts.labels, self._names), np.int64)
            index = int(labels.argmin())
            if labels[index] < 0:
                close = nearest(texts.labels[index], self._names)
                raise InputError(
                    f"{texts.place(index)}: the training data has no class {texts.labels[index]}. "
                    f"{f'Change it to {close}, or remove' if close else 'Remove'} the row."
                )
        return replace(self._cut(texts), targets={"label": labels})

    def _cut(self, texts: Texts) -> Tokens:
        tokens = self.encoder.cut(texts[index] for index in range(len(texts)))
        if cut := np.count_nonzero(tokens.lengths == self.encoder.max_tokens):
            log.info("%s: %d of %d rows fill task.max_tokens.", texts.source, cut, len(texts))
        return tokens


def _class_names(dataset: LabelledTexts) -> list[str]:
    """Return the names of the classes, or ["score"] for regression."""
    if dataset.paths["train"] == "":  # a weights file is used without its run
        known = dataset.metadata.get("class_names") or dataset.classes
        if known or dataset.regression:
            return list(known or ["score"])
    texts = dataset.train  # bad data is refused before any download
    if dataset.regression or dataset.classes:
        return list(dataset.classes or ["score"])
    distinct = set(merge_labels(texts.labels, texts.source, dataset.exact_labels).values())
    if not (dataset.exact_labels or dataset.legacy):
        refuse_lists(distinct, texts.source)
    names = sorted(distinct, key=lambda x: (len(x) if x.isdecimal() else math.inf, x))
    if not 2 <= len(names) <= _MAX_CLASSES:
        raise InputError(
            f"dataset.label_column: {texts.source} has {len(names):,} distinct labels, and 2 to "
            f"{_MAX_CLASSES:,} are needed. Is that the right column?"
        )
    more = ", …" if len(names) > 20 else ""
    log.info("%d classes: %s%s", len(names), ", ".join(names[:20]), more)
    if len(names) > max(20, len(texts) / 4):
        log.warning("Most classes have few rows. For numbers, set dataset.regression=true.")
    return names


def class_scores(truth: Indices, guesses: Indices, names: Sequence[str]) -> dict[str, float]:
    """Return the accuracy, F1 and Matthews' correlation."""
    actual, guessed, hits = (
        np.bincount(x, minlength=len(names)).astype(float)
        for x in (truth, guesses, truth[truth == guesses])
    )
    f1 = 2 * hits / np.maximum(actual + guessed, 1)
    positive = [i for i, name in enumerate(names) if label_key(name) in _POSITIVE]
    is_binary = len(names) == 2 and len(positive) == 1
    total = float(len(truth))
    spread = math.sqrt((total**2 - actual @ actual) * (total**2 - guessed @ guessed))
    return {
        "accuracy": hits.sum() / total,
        "f1": f1[positive[0]] if is_binary else f1[actual + guessed > 0].mean(),
        "matthews": (total * hits.sum() - actual @ guessed) / spread if spread else 0.0,
    }


def correlations(truth: NDArray[np.floating], guesses: NDArray[np.floating]) -> dict[str, float]:
    """Return Pearson's and Spearman's correlations, which are NaN if one side is constant."""
    from scipy.stats import rankdata  # takes a second, and only regression needs it

    with warnings.catch_warnings(action="ignore"):
        return {
            "pearson": np.corrcoef(truth, guesses)[0, 1],
            "spearman": np.corrcoef(rankdata(truth), rankdata(guesses))[0, 1],
        }
