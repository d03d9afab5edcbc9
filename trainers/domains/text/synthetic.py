"""Generated passages of one-letter words, the same under every seed.

A passage takes its letters from its topic, which is its label, and most hold a number, which
answers its question.
"""

import random
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from trainers.domains.text.squad import Questions
from trainers.domains.text.texts import LabelledTexts, Texts

_TOPICS = {"early": "bcdef", "middle": "klmno", "late": "vwxyz"}
_VAL_SAMPLES = 200


class SyntheticText(LabelledTexts):
    classes = tuple(_TOPICS)

    def __init__(self, num_samples: int) -> None:
        super().__init__()
        self._sizes = {"train": num_samples, "val": _VAL_SAMPLES}

    @cached_property
    def metadata(self) -> dict[str, Any]:
        return {"unanswerable": True}

    @cached_property
    def train(self) -> Texts:
        return self._texts("train")

    @cached_property
    def val(self) -> Texts:
        return self._texts("val")

    def documents(self, split: str) -> Iterator[str] | None:
        return (text for text, _, _ in self._passages(split)) if split in self._sizes else None

    def questions(self, split: str) -> Questions | None:
        if split not in self._sizes:
            return None
        questions = Questions()
        for text, _, number in self._passages(split):
            questions.append("", "number?", text, [number] if number else [], text.find(number))
        return questions

    def _texts(self, split: str) -> Texts:
        texts = Texts("synthetic_text", self.columns)
        for line, (text, topic, _) in enumerate(self._passages(split), 1):
            texts.append(line, {"text": text}, topic)
        return texts

    def _passages(self, split: str) -> Iterator[tuple[str, str, str]]:
        draw = random.Random(split)
        for _ in range(self._sizes[split]):
            topic = draw.choice(self.classes)
            words = draw.choices(_TOPICS[topic], k=draw.randint(6, 14))
            number = str(draw.randrange(100)) if draw.random() < 0.75 else ""
            words.insert(draw.randrange(len(words)), number)
            yield " ".join(filter(None, words)), topic, number
