"""Text is tokenised once, when it is opened. Loader workers only pad, and need no tokenizer."""

import copy
import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray

from trainers.data.protocols import Indices
from trainers.data.ragged import Ragged
from trainers.seeds import Keys

Batch = dict[str, torch.Tensor]
_TEXTS_AT_ONCE = 256


@dataclass(frozen=True)
class Tokens:
    """The `rows` of some sequences, each with an entry of every target."""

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

    def select(self, indices: Indices) -> Self:
        return replace(self, rows=self.rows[indices])

    def by_length(self) -> Self:
        """For evaluation, which then pads little."""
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
        """An `Encoding` of each text or pair, with the special tokens, however long it is."""
        return self._encodings(texts, cut=False)

    def cut(self, texts: Iterable[Sequence[str]]) -> Tokens:
        """A sequence for each text or pair. Of a pair that is too long, the longer is cut first."""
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
            self._backend.enable_truncation(
                self.max_tokens
            ) if cut else self._backend.no_truncation()
            yield from self._backend.encode_batch(chunk)


def extent(sequence_ids: list[int | None], part: int) -> range:
    """Where the first (0) or second (1) text of an encoding lies, without the special tokens."""
    start = sequence_ids.index(part) if part in sequence_ids else len(sequence_ids)
    return range(start, start + sequence_ids.count(part))
