"""Predicts tokens that are hidden by BERT's rule, from those around them."""

import re
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from torch.nn import functional as F

from trainers.data.holdout import Holdout, hold_out_groups, hold_out_samples, keys_of
from trainers.data.protocols import Indices, holdout_of, must_be, takes
from trainers.data.ragged import Ragged, Strings
from trainers.domains.text.data import TextFiles
from trainers.domains.text.task import Batch, Encoder, TextTask, Tokens, extent, wrong_dataset
from trainers.errors import InputError
from trainers.protocols import offers
from trainers.seeds import Keys, Purpose, derive
from trainers.task import BuildModel, Graph, Infer, PredictEach, Row, Scores, fingerprint_of

IGNORED = -100

_PARAGRAPHS = "paragraphs"


def cut_into_sequences(encoder: Encoder, documents: Iterable[str]) -> Tokens:
    """Cut each document into sequences that fit. The target "text" is where their text lies."""
    ids, extents = Ragged(), array("q")
    for encoding in encoder.whole([document] for document in documents):
        text, all_ids = extent(encoding.sequence_ids, 0), encoding.ids
        before, after = all_ids[: text.start], all_ids[text.stop :]
        room = encoder.max_tokens - len(before) - len(after)
        for start in text[::room]:
            block = all_ids[start : min(start + room, text.stop)]
            ids.append(before + block + after)
            extents.extend((len(before), len(before) + len(block)))
    rows = np.arange(len(ids))
    return Tokens(encoder.pad_id, ids, None, rows, {"text": np.reshape(extents, (-1, 2))})


@dataclass(frozen=True)
class Masked:
    """Token sequences with some tokens hidden.

    A batch also has the "positions" and "labels" of the hidden tokens, padded to one width.
    """

    tokens: Tokens
    rate: float
    mask_id: int
    vocabulary_size: int

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, index: int) -> Batch:
        return {name: x[0] for name, x in self.read_batch(np.array([index]), None).items()}

    @property
    def lengths(self) -> Indices:
        return self.tokens.lengths

    def read_batch(self, indices: Indices, keys: Keys | None) -> Batch:
        batch = self.tokens.read_batch(indices, keys)
        keys = derive(Purpose.MASKS, self.tokens.rows[indices]) if keys is None else keys
        ids, (starts, stops) = batch["input_ids"].numpy(), batch.pop("text").numpy().T
        counts = np.maximum(1, np.round(self.rate * (stops - starts))).astype(int)
        positions = np.zeros((len(ids), counts.max()), np.int64)
        labels = np.full_like(positions, IGNORED)
        for row, (key, count) in enumerate(zip(keys, counts, strict=True)):
            draw = np.random.default_rng(key)
            chosen = starts[row] + draw.permutation(stops[row] - starts[row])[:count]
            positions[row, :count], labels[row, :count] = chosen, ids[row, chosen]
            # 80% become the mask token, 10% a random one, and 10% stay.
            chance, random = draw.random(count), draw.integers(self.vocabulary_size, size=count)
            others = np.where(chance < 0.9, random, ids[row, chosen])
            ids[row, chosen] = np.where(chance < 0.8, self.mask_id, others)
        return batch | {"positions": torch.tensor(positions), "labels": torch.tensor(labels)}

    def fingerprint(self) -> str:
        return self.tokens.fingerprint()


@must_be("a method of the split's name", takes(1))
class HasDocuments(Protocol):
    """A data set that gives the running text of each split, or None if it lacks the split."""

    def documents(self, split: str) -> Iterator[str] | None: ...


class _SelectPositions:
    """A hook that hands the head only some positions, since the vocabulary is its main cost."""

    positions: torch.Tensor | None = None

    def __call__(self, _module: Any, _inputs: Any, output: Any) -> None:
        if self.positions is not None:
            output.last_hidden_state = output[0].take_along_dim(self.positions[..., None], dim=1)


class MaskedLM(TextTask):
    """`task=masked_lm`: trains on running text, with cross-entropy on the hidden tokens."""

    headline = ("val/loss", "min")

    def __init__(
        self, build_model: BuildModel, dataset: Any, max_tokens: int, mask_rate: float
    ) -> None:
        if not offers(dataset, HasDocuments):
            raise wrong_dataset(dataset, "dataset=text")
        super().__init__(build_model(head="MaskedLM"), dataset, max_tokens)
        if self.tokenizer.mask_token is None:
            raise InputError("model.tokenizer: this one has no mask token. Choose another.")
        self._rate, self._selector = mask_rate, _SelectPositions()
        self.model.base_model.register_forward_hook(self._selector)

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
        tokens = self._val if split == "val" else self._test
        if tokens is None:
            return {}
        sums = {k: x.double().sum() for k, x in infer(self._masked(tokens.by_length())).items()}
        loss, accuracy = sums["loss"] / sums["count"], sums["hits"] / sums["count"]
        return {"loss": float(loss), "accuracy": float(accuracy)}

    def predict_file(self, path: Path, stream: PredictEach) -> Iterator[Row]:
        """Yield each text with every [MASK], or mask token of the model's, filled in."""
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
        self._selector.positions = positions
        try:
            return self.outputs(batch).logits.float()
        finally:
            self._selector.positions = None

    def _sums(self, batch: Batch) -> dict[str, torch.Tensor]:
        """Return each sequence's loss, hits and count, summed over its hidden tokens."""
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

    def _sequences(self, split: str) -> Tokens | None:
        documents = self.dataset.documents(split)
        if documents is None:
            return None
        tokens = cut_into_sequences(self.encoder, documents)
        if not tokens:
            key = "dataset.path" if split == "train" else f"dataset.{split}_path"
            raise InputError(f"{key}: the file holds no text. Check the path.")
        return tokens

    @cached_property
    def _train(self) -> Tokens:
        tokens = self._sequences("train")
        assert tokens is not None
        return tokens

    @cached_property
    def _paragraphs(self) -> Strings:
        """The lines or rows of the training data, or the documents of a user's own data set."""
        paragraphs = Strings()
        for text in self._read_paragraphs():
            paragraphs.append(text)
        return paragraphs

    def _read_paragraphs(self) -> Iterator[str]:
        if isinstance(self.dataset, TextFiles):
            return self.dataset.paragraphs("train")
        return self.dataset.documents("train")

    def training_keys(self) -> Keys | None:
        return keys_of(self._read_paragraphs())

    @cached_property
    def holdout(self) -> Holdout | None:
        """The held-out paragraphs, chosen by their text. Of a single paragraph, some sequences."""
        share = holdout_of(self.dataset)
        if not share or self.dataset.documents("val") is not None:
            return None
        if self.split_history.legacy_holdout:
            return self.split_history.legacy_end(self._train.rows, share, "sequence")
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
        return cut_into_sequences(
            self.encoder, self.dataset.joined("train", texts) if is_files else texts
        )

    @cached_property
    def _val(self) -> Tokens | None:
        return self._part(self.holdout.held) if self.holdout else self._sequences("val")

    @cached_property
    def _test(self) -> Tokens | None:
        return self._sequences("test")
