"""What the speech data sets share."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np

from trainers.data.protocols import Indices, Share
from trainers.data.splits import SplitDataset
from trainers.domains.speech.features import LogMel, SpecAugment, Wave


class Clips:
    """Mono recordings at one rate, with their transcripts."""

    #: The exact length of each clip.
    samples: Indices

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> Wave:
        raise NotImplementedError

    def text(self, index: int) -> str:
        raise NotImplementedError

    def speakers(self) -> Indices:
        """A number from 0 for each clip's speaker, or −1 where none is named."""
        return np.full(len(self), -1)

    def speaker(self, index: int) -> str:
        """The speaker's name as it is written, or "" where none is named."""
        return ""

    def clip_names(self) -> Iterator[str] | None:
        """Each clip's name, which stays when the data moves. Generated clips have none."""
        return None

    def where(self, index: int) -> str:
        """How messages name the clip."""
        raise NotImplementedError

    def fingerprint(self) -> str:
        raise NotImplementedError


class SpeechSplits(SplitDataset[Clips]):
    def __init__(
        self, sample_hz: int, holdout: Share, augment: dict[str, Any], *files: Any
    ) -> None:
        super().__init__(*files)
        self.sample_hz, self.holdout = sample_hz, holdout
        self.log_mel, self.augment = LogMel(sample_hz), SpecAugment(**augment)

    @cached_property
    def metadata(self) -> dict[str, Any]:
        written: set[str] = set()
        lowered: set[str] = set()  # not a function of `written`: Σ depends on its place in a word
        for text in map(self.train.text, range(len(self.train))):
            written.update(text)
            lowered.update(text.lower())
        return {"characters": sorted(written), "lower_case_characters": sorted(lowered)}
