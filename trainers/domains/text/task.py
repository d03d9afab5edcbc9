"""What the text tasks share: tokenised text, and their base class.

Text is tokenised once, when it is opened. Loader workers only pad, and need no tokenizer.
"""

import copy
import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional as F

from trainers.data.protocols import Indices
from trainers.data.ragged import Ragged
from trainers.errors import InputError
from trainers.scored_task import ScoredTask
from trainers.seeds import Keys
from trainers.task import Graph

Batch = dict[str, torch.Tensor]
_TEXTS_AT_ONCE = 256

_INPUTS = ("input_ids", "attention_mask", "token_type_ids")


@dataclass(frozen=True)
class Tokens:
    """A data set of token sequences: the selected `rows` of `ids`, and of each target."""

    pad_id: int
    ids: Ragged
    types: Ragged | None
    rows: Indices
    targets: Mapping[str, NDArray[Any]] = field(default_factory=dict)
    grouped: bool = True

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Batch:
        return {name: x[0] for name, x in self.read_batch(np.array([index]), None).items()}

    @property
    def lengths(self) -> Indices:
        return self.ids.lengths[self.rows]

    @property
    def labels(self) -> NDArray[Any] | None:
        return self.targets["label"][self.rows] if "label" in self.targets else None

    def select(self, indices: Indices) -> Self:
        return replace(self, rows=self.rows[indices])

    def by_length(self) -> Self:
        """Return the sequences with the longest first, so that evaluation pads little."""
        return self.select(np.argsort(-self.lengths, kind="stable"))

    def read_batch(self, indices: Indices, keys: Keys | None) -> Batch:
        rows = self.rows[indices]
        ids = self.ids.padded(rows, -1)
        batch = {"input_ids": ids.where(ids >= 0, self.pad_id), "attention_mask": (ids >= 0).long()}
        if self.types is not None:
            batch["token_type_ids"] = self.types.padded(rows, 0)
        return batch | {name: torch.from_numpy(x[rows]) for name, x in self.targets.items()}

    def fingerprint(self) -> str:
        arrays = (self.rows, *self.targets.values())
        return hashlib.sha256(self.ids.digest() + b"".join(x.tobytes() for x in arrays)).hexdigest()


class Encoder:
    """A Hugging Face tokenizer, free of any padding or truncation that its file prescribes."""

    def __init__(self, tokenizer: Any, max_tokens: int) -> None:
        self.max_tokens, self.pad_id = max_tokens, tokenizer.pad_token_id
        self.has_types = "token_type_ids" in tokenizer.model_input_names
        self._backend = copy.deepcopy(tokenizer.backend_tokenizer)
        self._backend.no_padding()

    def whole(self, texts: Iterable[Sequence[str]]) -> Iterator[Any]:
        """Return an `Encoding` of each text or pair, with special tokens, however long it is."""
        return self._encodings(texts, cut=False)

    def cut(self, texts: Iterable[Sequence[str]]) -> Tokens:
        """Return a sequence for each text or pair. The longer text of a pair is cut first."""
        ids, types = Ragged(), Ragged("b")
        for encoding in self._encodings(texts, cut=True):
            ids.append(encoding.ids)
            types.append(encoding.type_ids)
        return self.tokens(ids, types)

    def tokens(self, ids: Ragged, types: Ragged, **targets: NDArray[Any]) -> Tokens:
        rows = np.arange(len(ids))
        return Tokens(self.pad_id, ids, types if self.has_types else None, rows, targets)

    def _encodings(self, texts: Iterable[Sequence[str]], cut: bool) -> Iterator[Any]:
        inputs = (text[0] if len(text) == 1 else tuple(text) for text in texts)
        while chunk := list(islice(inputs, _TEXTS_AT_ONCE)):
            if cut:
                self._backend.enable_truncation(self.max_tokens)
            else:
                self._backend.no_truncation()
            yield from self._backend.encode_batch(chunk)


def extent(sequence_ids: list[int | None], part: int) -> range:
    """Return where the first (0) or second (1) text of an encoding lies among its tokens."""
    start = sequence_ids.index(part) if part in sequence_ids else len(sequence_ids)
    return range(start, start + sequence_ids.count(part))


class TextTask(ScoredTask):
    """The base of the text tasks.

    `model` is the Hugging Face model itself, so a run's folder opens with `from_pretrained`.
    """

    score_modes = dict.fromkeys(
        ("accuracy", "f1", "exact_match", "matthews", "pearson", "spearman"), "max"
    )

    model: Any

    def __init__(self, built: tuple[Any, Any], dataset: Any, max_tokens: int) -> None:
        if not isinstance(built, tuple):
            raise InputError(
                "model: a text task needs a pair, of a Hugging Face model and its tokenizer. "
                "Use model=transformer, or let your _target_ return both."
            )
        super().__init__(built[0], dataset)
        self.tokenizer, self.encoder = built[1], Encoder(built[1], max_tokens)
        limit = _longest_input(self.model)
        if limit and max_tokens > limit:
            raise InputError(
                f"task.max_tokens: the model reads at most {limit} tokens, not {max_tokens}. "
                "Lower it."
            )

    def outputs(self, batch: Batch) -> Any:
        """Run the model. On a GPU the batch is padded, so its outputs may have more tokens."""
        inputs = {name: batch[name] for name in _INPUTS if name in batch}
        length = inputs["input_ids"].shape[1]
        if plans_each_shape(inputs["input_ids"].device):
            extra = min(padded_length(length), self.encoder.max_tokens) - length
            fillers = {"input_ids": self.encoder.pad_id}
            inputs = {k: F.pad(x, (0, extra), value=fillers.get(k, 0)) for k, x in inputs.items()}
        return self.model(**inputs)

    def save_files(self, folder: Path) -> None:
        self.model.config.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)

    def text_graph(
        self, function: Callable[[Batch], Any], outputs: Sequence[str], **about: Any
    ) -> Graph:
        # With padding, since transformers leaves out the mask of a batch that has none.
        example = self.encoder.cut([("a b c", "d e"), ("f", "g")]).read_batch(np.arange(2), None)
        return Graph(
            lambda *inputs: function(dict(zip(example, inputs, strict=True))),
            example,
            outputs,
            {"max_tokens": self.encoder.max_tokens, **about},
            {name: {1: "tokens"} for name in example},
        )


def plans_each_shape(device: torch.device) -> bool:
    """Return whether attention is planned anew for each length, which is slower than padding."""
    return device.type != "cpu"


def padded_length(length: int) -> int:
    """Round a length up to a multiple of 16, and past 128 to one of four in each doubling."""
    step = max(16, 2 ** length.bit_length() // 8)
    return -(-length // step) * step


def wrong_dataset(dataset: object, options: str) -> InputError:
    return InputError(f"dataset: this task can't read {type(dataset).__name__}. Use {options}.")


def _longest_input(model: Any) -> int | None:
    """Return the most tokens that the model reads, if its config states a limit."""
    # Models like RoBERTa number their positions from past the padding token's.
    padding = getattr(getattr(model.base_model, "embeddings", None), "padding_idx", None)
    limit = getattr(model.config, "max_position_embeddings", None)
    if limit and padding is not None:
        return limit - padding - 1
    return limit
