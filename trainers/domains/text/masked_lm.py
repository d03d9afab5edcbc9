"""Predicts hidden tokens from those around them."""

import re
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from torch.nn import functional as F

from trainers.data.holdout import Holdout, hold_out_groups, hold_out_samples
from trainers.data.migrations import legacy_end
from trainers.data.protocols import Indices, must_be, takes
from trainers.data.ragged import Ragged, Strings
from trainers.domains.text.masking import IGNORED, Masked, blocks
from trainers.domains.text.task import TextTask, require
from trainers.domains.text.text_files import TextFiles
from trainers.domains.text.tokens import Batch, Tokens
from trainers.errors import InputError
from trainers.graph import Graph
from trainers.offers import offers
from trainers.task import BuildModel, Infer, Row, Scores, Stream, fingerprint_of

_PARAGRAPHS = "paragraphs"


@must_be("a method of the split's name", takes(1))
class HasDocuments(Protocol):
    """A data set that gives the running text of each split, or None if it lacks the split."""

    def documents(self, split: str) -> Iterator[str] | None: ...


class _Gather:
    """A hook that hands the head only some positions, since the vocabulary is its main cost."""

    positions: torch.Tensor | None = None

    def __call__(self, _module: Any, _inputs: Any, output: Any) -> None:
        if self.positions is not None:
            output.last_hidden_state = output[0].take_along_dim(self.positions[..., None], dim=1)


class MaskedLM(TextTask):
    headline = ("val/loss", "min")

    def __init__(
        self, build_model: BuildModel, dataset: Any, max_tokens: int, mask_rate: float
    ) -> None:
        require(offers(dataset, HasDocuments), dataset, "dataset=text")
        super().__init__(build_model(head="MaskedLM"), dataset, max_tokens)
        if self.tokenizer.mask_token is None:
            raise InputError("model.tokenizer: this one has no mask token. Choose another.")
        self._rate, self._gather = mask_rate, _Gather()
        self.model.base_model.register_forward_hook(self._gather)

    @cached_property
    def train_data(self) -> Masked:
        tokens = self._part(self.holdout.kept) if self.holdout else self._train
        return self._masked(tokens)

    def count(self, batch: Batch) -> int:
        return int((batch["labels"] != IGNORED).sum())

    def forward(self, batch: Batch) -> dict[str, torch.Tensor]:
        sums = {name: x.sum() for name, x in self._sums(batch).items()}
        return {"loss": sums["loss"] / sums["count"], "accuracy": sums["hits"] / sums["count"]}

    def predict(self, batch: Batch) -> dict[str, torch.Tensor]:
        if "labels" in batch:
            return self._sums(batch)
        is_mask = batch["input_ids"] == self.tokenizer.mask_token_id
        masks_first = (~is_mask).byte().argsort(dim=1, stable=True)
        logits = self._logits_at(batch, masks_first[:, : int(is_mask.sum(dim=1).max())])
        probabilities, ids = logits[..., : len(self.tokenizer)].softmax(dim=2).max(dim=2)
        return {"ids": ids, "probabilities": probabilities}

    def evaluate(self, split: str, infer: Infer) -> Scores:
        if (tokens := self._val if split == "val" else self._test) is None:
            return {}
        sums = {k: x.double().sum() for k, x in infer(self._masked(tokens.by_length())).items()}
        loss, accuracy = sums["loss"] / sums["count"], sums["hits"] / sums["count"]
        return {"loss": float(loss), "accuracy": float(accuracy)}

    def predict_file(self, path: Path, stream: Stream) -> Iterator[Row]:
        """Each text, with every [MASK] or mask token of the model's filled in."""
        texts, mask = self.dataset.inputs(path), self.tokenizer.mask_token

        def text_of(index: int) -> str:
            return "\n".join(texts[index]).replace("[MASK]", mask)

        ids, kept = Ragged(), []
        for index, encoding in enumerate(
            self.encoder.whole([text_of(i)] for i in range(len(texts)))
        ):
            if self.tokenizer.mask_token_id not in encoding.ids:
                self.dataset.damage.skip(f"{texts.place(index)}: it has no [MASK] to fill.")
            elif len(encoding) > self.encoder.max_tokens:
                self.dataset.damage.skip(
                    f"{texts.place(index)}: its {len(encoding)} tokens are more than the run's "
                    f"task.max_tokens={self.encoder.max_tokens}. Split it."
                )
            else:
                ids.append(encoding.ids)
                kept.append(index)
        data = Tokens(self.encoder.pad_id, ids, None, np.arange(len(ids)))
        for index, output in zip(kept, stream(data), strict=True):
            text = text_of(index)
            probability = output["probabilities"][: text.count(mask)].prod()
            filled = self._filled(text, iter(output["ids"].tolist()))
            yield {"id": texts.ids[index], "filled": filled, "probability": probability}

    def graph(self) -> Graph:
        return self.text_graph(
            lambda batch: self.outputs(batch).logits.float(),
            ["logits"],
            mask_id=self.tokenizer.mask_token_id,
        )

    def fingerprint(self) -> dict[str, str]:
        val = "" if self._val is None else fingerprint_of(self._val)
        return super().fingerprint() | {"validation data": val}

    def _logits_at(self, batch: Batch, positions: torch.Tensor) -> torch.Tensor:
        self._gather.positions = positions
        try:
            return self.outputs(batch).logits.float()
        finally:
            self._gather.positions = None

    def _sums(self, batch: Batch) -> dict[str, torch.Tensor]:
        """Over the hidden tokens of each sequence."""
        logits, labels = self._logits_at(batch, batch["positions"]), batch["labels"]
        losses = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none")
        return {
            "loss": losses.view_as(labels).sum(dim=1),
            "hits": (logits.argmax(dim=2) == labels).sum(dim=1),
            "count": (labels != IGNORED).sum(dim=1),
        }

    def _filled(self, text: str, ids: Iterator[int]) -> str:
        def word(match: re.Match[str]) -> str:
            piece = self.tokenizer.decode([next(ids)]).strip()
            # WordPiece marks a piece that continues a word.
            return piece[2:] if piece.startswith("##") else match[1] + piece

        return re.sub(rf"( ?){re.escape(self.tokenizer.mask_token)}", word, text)

    def _masked(self, tokens: Tokens) -> Masked:
        return Masked(tokens, self._rate, self.tokenizer.mask_token_id, len(self.tokenizer))

    def _blocks(self, split: str) -> Tokens | None:
        if (documents := self.dataset.documents(split)) is None:
            return None
        if not (tokens := blocks(self.encoder, documents)):
            key = "dataset.path" if split == "train" else f"dataset.{split}_path"
            raise InputError(f"{key}: the file holds no text. Check the path.")
        return tokens

    @cached_property
    def _train(self) -> Tokens:
        tokens = self._blocks("train")
        assert tokens is not None
        return tokens

    @cached_property
    def _paragraphs(self) -> Strings:
        """The lines or rows of the training data, or the documents of a user's own data set."""
        paragraphs, is_files = Strings(), isinstance(self.dataset, TextFiles)
        for text in (self.dataset.paragraphs if is_files else self.dataset.documents)("train"):
            paragraphs.append(text)
        return paragraphs

    @cached_property
    def holdout(self) -> Holdout | None:
        """It takes whole paragraphs, by their text. Of a single one, it takes some sequences."""
        if not (share := self.dataset.holdout) or self.dataset.documents("val") is not None:
            return None
        if self.split_history.legacy_holdout:
            return legacy_end(self._train.rows, share, "sequence")
        texts, seen = self._paragraphs, self.split_history.seen
        holdout = hold_out_groups(texts, lambda index: texts[index][:80], share, seen, _PARAGRAPHS)
        return holdout or hold_out_samples(
            np.zeros(len(self._train), np.int64), None, str, share, unit="sequences"
        )

    def _part(self, indices: Indices) -> Tokens:
        """Return the sequences of one side of the hold-out."""
        if self.holdout and self.holdout.unit != _PARAGRAPHS:
            return self._train.select(indices)
        texts = (self._paragraphs[index] for index in indices.tolist())
        is_files = isinstance(self.dataset, TextFiles)
        return blocks(self.encoder, self.dataset.joined("train", texts) if is_files else texts)

    @cached_property
    def _val(self) -> Tokens | None:
        return self._part(self.holdout.held) if self.holdout else self._blocks("val")

    @cached_property
    def _test(self) -> Tokens | None:
        return self._blocks("test")
