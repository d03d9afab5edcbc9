"""Blocks of running text, with tokens hidden by BERT's rule."""

from array import array
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch

from trainers.data.protocols import Indices
from trainers.data.ragged import Ragged
from trainers.domains.text.tokens import Batch, Encoder, Tokens, extent
from trainers.seeds import Keys, Purpose, derive

IGNORED = -100


def blocks(encoder: Encoder, documents: Iterable[str]) -> Tokens:
    """Each document is cut into sequences that fit. The target "text" is their extent."""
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
    """Batches also have the hidden tokens' "positions" and "labels", padded to one width."""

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
            fate, random = draw.random(count), draw.integers(self.vocabulary_size, size=count)
            others = np.where(fate < 0.9, random, ids[row, chosen])
            ids[row, chosen] = np.where(fate < 0.8, self.mask_id, others)
        return batch | {"positions": torch.tensor(positions), "labels": torch.tensor(labels)}

    def fingerprint(self) -> str:
        return self.tokens.fingerprint()
