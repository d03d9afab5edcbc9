"""Generated speech, in which each letter is a chord and each space a pause."""

from functools import cached_property
from typing import Any

import numpy as np

from trainers.data.protocols import Share
from trainers.domains.speech.clips import Clips, SpeechSplits
from trainers.domains.speech.features import Wave
from trainers.seeds import Purpose, derive

_WORDS = ("a", "at", "in", "no", "on", "to", "it", "is", "see", "too", "ten", "one", "sea", "not")
_LETTERS = sorted(set("".join(_WORDS)))
_WORDS_PER_CLIP = 2
_LETTER_SECONDS = (0.06, 0.09)  # the quickest and the slowest speaker's


class SyntheticSpeech(SpeechSplits):
    def __init__(
        self, num_samples: int, sample_hz: int, holdout: Share, augment: dict[str, Any]
    ) -> None:
        super().__init__(sample_hz, holdout, augment)
        self._count = num_samples

    @cached_property
    def train(self) -> Clips:
        return _Chords(self._count, self.sample_hz)


class _Chords(Clips):
    """The same under every seed."""

    def __init__(self, count: int, sample_hz: int) -> None:
        draws = derive(Purpose.SHAPE, np.arange(count)[:, None], np.arange(_WORDS_PER_CLIP + 1))
        self._hz, self._words = sample_hz, draws[:, 1:] % np.uint64(len(_WORDS))
        seconds = np.interp(draws[:, 0] / 2.0**64, (0, 1), _LETTER_SECONDS)
        self._beats = (seconds * sample_hz).astype(np.int64)
        letters = np.array([len(word) + 1 for word in _WORDS])[self._words].sum(axis=1) + 1
        self.samples = self._beats * letters

    def __getitem__(self, index: int) -> Wave:
        rng, beat = np.random.default_rng(index), self._beats[index]
        letters = np.array([_LETTERS.index(c) if c != " " else -1 for c in f" {self.text(index)} "])
        low, high = 250 + 250 * (letters % 3), 1100 + 300 * (letters // 3)
        tones = np.stack([low, high])[..., None] * rng.uniform(0.97, 1.03) / self._hz
        chords = np.sin((2 * np.pi * tones * np.arange(beat)).astype(np.float32)).sum(axis=0)
        wave = (chords * np.hanning(beat) * (letters >= 0)[:, None]).ravel() * rng.uniform(0.1, 0.4)
        return (wave + rng.uniform(-0.02, 0.02, len(wave))).astype(np.float32)

    def text(self, index: int) -> str:
        return " ".join(_WORDS[word] for word in self._words[index])

    def where(self, index: int) -> str:
        return f"generated clip {index}"

    def fingerprint(self) -> str:
        return f"chords {self._hz}"
