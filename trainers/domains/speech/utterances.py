"""Clips as a CTC model takes them: padded features, and tokens."""

import logging
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from operator import eq
from typing import Any

import numpy as np
import torch

from trainers.data.loader import problem_of
from trainers.data.protocols import Damage, Indices
from trainers.domains.speech.clips import Clips
from trainers.domains.speech.features import BANDS, LogMel, SpecAugment, Wave
from trainers.domains.speech.vocabulary import Vocabulary
from trainers.errors import InputError
from trainers.seeds import Keys

log = logging.getLogger(__name__)

Batch = dict[str, Any]

_PAD_TO = 16  # cuDNN and oneDNN plan anew for each shape


@dataclass
class Utterances:
    clips: Clips
    indices: Indices
    log_mel: LogMel
    augment: SpecAugment
    vocabulary: Vocabulary

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> Wave:
        return self.clips[int(self.indices[index])]

    @cached_property
    def lengths(self) -> Indices:
        return self.log_mel.frames(self.clips.samples[self.indices])

    def read_batch(self, indices: Indices, keys: Keys | None) -> Batch:
        lengths = self.lengths[indices]
        features = torch.zeros(len(indices), -(-lengths.max() // _PAD_TO) * _PAD_TO, BANDS)
        for row, index in enumerate(indices.tolist()):
            features[row, : lengths[row]] = self.log_mel(self[index])
        frames = torch.from_numpy(lengths)
        tokens = [self.vocabulary.encode(self.clips.text(i)) for i in self.indices[indices]]
        return {
            "features": features if keys is None else self.augment(features, frames, keys),
            "frames": frames,
            "tokens": torch.tensor([*chain.from_iterable(tokens)], dtype=torch.int64),
            # CTC wants these on the host, where arrays stay.
            "frame_counts": lengths,
            "token_counts": np.array([len(row) for row in tokens]),
        }

    def references(self) -> list[str]:
        return [self.vocabulary.normalise(self.clips.text(i)) for i in self.indices]

    def by_length(self) -> "Utterances":
        return replace(self, indices=self.indices[np.argsort(self.lengths, kind="stable")])

    def readable(self, damage: Damage) -> "Utterances":
        """Decodes every clip once, and leaves out those that fail."""
        problems = {i: problem for i in range(len(self)) if (problem := problem_of(self, i))}
        return self._without(problems, damage)

    def alignable(self, stride: int, damage: Damage) -> "Utterances":
        """Without the clips whose loss would be infinite, under a model of this stride."""
        problems, unknown = {}, []
        for place, (index, has) in enumerate(zip(self.indices, -(-self.lengths // stride))):  # noqa: B905
            tokens = self.vocabulary.encode(self.clips.text(index))
            # A blank must part two equal tokens.
            if has < (needs := len(tokens) + sum(map(eq, tokens, tokens[1:]))):
                problems[place] = (
                    f"{self.clips.where(index)} is too short for its transcript: its "
                    f"{self.clips.samples[index] / self.log_mel.sample_hz:.2f} s give {has} "
                    f"output frame(s), and the text needs {needs}. Correct the text or the audio."
                )
            if self.vocabulary.unknown is not None and self.vocabulary.unknown in tokens:
                unknown.append(index)
        if unknown:
            log.warning(
                "model.tokenizer can't spell %d of %d transcripts, first that of %s. "
                "If capitals are the cause, set model.lower_case=true.",
                *(len(unknown), len(self), self.clips.where(unknown[0])),
            )
        return self._without(problems, damage)

    def _without(self, problems: dict[int, str], damage: Damage) -> "Utterances":
        try:
            for problem in problems.values():
                damage.skip(problem)
        except InputError as error:
            raise InputError(f"{error} Such clips: {len(problems):,} of {len(self):,}.") from None
        if len(problems) == len(self):
            raise InputError(f"No clip of this split can be used. {problems[0]}")
        return replace(self, indices=np.delete(self.indices, list(problems)))
