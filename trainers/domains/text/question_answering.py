"""Finds the span of a passage that answers a question, and scores it as SQuAD does.

A long passage is cut into sliding windows. Each holds the question, and as much of the passage as
fits.
"""

import math
import re
import string
from array import array
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, groupby
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from torch.nn import functional as F

from trainers.data.holdout import Holdout, hold_out_groups, keys_of
from trainers.data.protocols import Indices, holdout_of, must_be, takes
from trainers.data.ragged import Ragged
from trainers.domains.text.squad import Questions, questions_to_answer
from trainers.domains.text.task import Batch, Encoder, TextTask, Tokens, extent, wrong_dataset
from trainers.errors import InputError
from trainers.protocols import offers
from trainers.seeds import Keys
from trainers.task import BuildModel, Graph, Infer, PredictEach, Row, Scores, fingerprint_of

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLE = re.compile(r"\b(?:a|an|the)\b")


@dataclass(frozen=True)
class Windows:
    """The sliding windows of some questions."""

    questions: Questions
    #: The windows. The target "passage" is its first token and the one past its last. "answer" is
    #: the answer's first and last token, or 0 and 0 unless the window holds all of it.
    tokens: Tokens
    question_of: Indices
    #: The first character and the end of each of a window's passage tokens, in turn.
    characters: Ragged

    def text(self, window: int, first: int, last: int) -> tuple[str, int]:
        """Return what these tokens of a window spell, and where that starts in the passage."""
        offset, characters = self.tokens.targets["passage"][window, 0], self.characters[window]
        start, end = characters[2 * (first - offset)], characters[2 * (last - offset) + 1]
        text = self.questions[self.question_of[window]][1][start:end]
        return text.strip(), end - len(text.lstrip())


def cut_into_windows(
    encoder: Encoder, questions: Questions, chosen: Indices, stride: int, training: bool
) -> Windows:
    """Cut the chosen questions into windows.

    For training they record the answers' tokens, and otherwise the characters of each token.
    """
    ids, types, characters = Ragged(), Ragged("b"), Ragged()
    owners, passages, answers = array("q"), array("q"), array("q")
    for index, encoding in zip(chosen, encoder.whole(questions[i] for i in chosen), strict=True):
        parts, all_ids, all_types = encoding.sequence_ids, encoding.ids, encoding.type_ids
        question, passage = extent(parts, 0), extent(parts, 1)
        # A question may take half of the room.
        dropped = question[(encoder.max_tokens - parts.count(None)) // 2 :]
        before = [i for i in range(passage.start) if i not in dropped]
        after = range(passage.stop, len(parts))
        room = encoder.max_tokens - len(before) - len(after)
        offsets = encoding.offsets[passage.start : passage.stop]
        first, last = _answer_tokens(offsets, questions.span(index) if training else None)

        step = min(stride, room)
        for start in range(0, max(1, len(passage) - room + step), step):
            inside = passage[start : start + room]
            kept = [*before, *inside, *after]
            ids.append(all_ids[i] for i in kept)
            types.append(all_types[i] for i in kept)
            owners.append(index)
            passages.extend((len(before), len(before) + len(inside)))
            holds, shift = start <= first <= last < start + len(inside), len(before) - start
            answers.extend((first + shift, last + shift) if holds else (0, 0))
            characters.append(() if training else chain(*offsets[start : start + room]))
    targets = {"passage": np.reshape(passages, (-1, 2)), "answer": np.reshape(answers, (-1, 2))}
    return Windows(questions, encoder.tokens(ids, types, **targets), np.array(owners), characters)


def _answer_tokens(offsets: list[tuple[int, int]], span: tuple[int, int] | None) -> tuple[int, int]:
    if span is None:
        return -1, -1
    first = bisect_right(offsets, span[0], key=lambda token: token[1])
    return first, bisect_left(offsets, span[1], key=lambda token: token[0]) - 1


@must_be("a method of the split's name", takes(1))
class HasQuestions(Protocol):
    """A data set that gives the questions of each split, or None if it lacks the split."""

    def questions(self, split: str) -> Questions | None: ...


class QuestionAnswering(TextTask):
    """Extractive question answering.

    A sample is a window. The target of a window that lacks the answer is its first token.
    """

    headline = ("val/f1", "max")
    shown_scores = ("exact_match",)

    def __init__(
        self,
        build_model: BuildModel,
        dataset: Any,
        max_tokens: int,
        stride: int,
        max_answer_tokens: int,
        no_answer_threshold: float | None,
    ) -> None:
        if not offers(dataset, HasQuestions):
            raise wrong_dataset(dataset, "dataset=squad")
        super().__init__(build_model(head="QuestionAnswering"), dataset, max_tokens)
        self._stride, self._max_answer_tokens = stride, max_answer_tokens
        if no_answer_threshold is None:
            no_answer_threshold = 0.0 if self.dataset.metadata["unanswerable"] else math.inf
        self._threshold = no_answer_threshold

    @cached_property
    def train_data(self) -> Tokens:
        kept = self.holdout.kept if self.holdout else None
        return self._windows(self.dataset.questions("train"), kept, training=True).tokens

    def forward(self, batch: Batch) -> torch.Tensor:
        # Padding is left out of the softmax, so that the loss doesn't depend on the batch.
        logits = torch.stack(self._logits(batch), dim=2)
        logits = logits.masked_fill(batch["attention_mask"][..., None] == 0, -math.inf)
        # On CUDA, the kernel that also takes the mean is not deterministic.
        return F.cross_entropy(logits, batch["answer"], reduction="none").mean()

    def predict(self, batch: Batch) -> dict[str, torch.Tensor]:
        """Return each window's best span and its score, and the score of giving no answer."""
        starts, ends = self._logits(batch)
        none = starts[:, 0] + ends[:, 0]
        places = torch.arange(starts.shape[1], device=starts.device)
        outside = (places < batch["passage"][:, :1]) | (places >= batch["passage"][:, 1:])
        starts, ends = starts.masked_fill(outside, -math.inf), ends.masked_fill(outside, -math.inf)
        width = min(self._max_answer_tokens, len(places))
        spans = starts[..., None] + F.pad(ends, (0, width - 1), value=-math.inf).unfold(1, width, 1)
        score, best = spans.flatten(1).max(dim=1)
        first = best // width
        return {"first": first, "last": first + best % width, "score": score, "none": none}

    def evaluate(self, split: str, infer: Infer) -> Scores:
        windows = self._val if split == "val" else self._test
        if not windows:
            return {}
        first = np.arange(len(windows.tokens))[: self.max_eval_samples]
        data = windows.tokens.select(first).by_length()
        output = {name: x.numpy() for name, x in infer(data).items()}
        entries = ({name: x[i] for name, x in output.items()} for i in np.argsort(data.rows))
        found = dict(self._answers(windows, entries))
        guesses = [row["answer"] for row in found.values()]
        scores = answer_scores(guesses, [windows.questions.answers(index) for index in found])
        return dict.fromkeys(scores, math.nan) if np.isnan(output["score"]).any() else scores

    def predict_file(self, path: Path, stream: PredictEach) -> Iterator[Row]:
        windows = self._windows(questions_to_answer(path, self.dataset.damage))
        for index, row in self._answers(windows, stream(windows.tokens)):
            yield {"id": windows.questions.ids[index], **row}

    def graph(self) -> Graph:
        return self.text_graph(self._logits, ["start_logits", "end_logits"], stride=self._stride)

    def fingerprint(self) -> dict[str, str]:
        val = fingerprint_of(self._val.questions) if self._val else ""
        return super().fingerprint() | {"validation data": val}

    def _logits(self, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        output, length = self.outputs(batch), batch["input_ids"].shape[1]
        return output.start_logits[:, :length].float(), output.end_logits[:, :length].float()

    def _answers(self, windows: Windows, outputs: Iterable[Any]) -> Iterator[tuple[int, Row]]:
        """Yield the best span of each question, or none if that scores higher, as in BERT."""
        for index, group in groupby(enumerate(outputs), lambda x: windows.question_of[x[0]]):
            own = dict(group)
            window = max(own, key=lambda number: float(own[number]["score"]))
            best, answer, start = own[window], "", -1
            lead = float(best["score"]) - min(float(output["none"]) for output in own.values())
            if -lead <= self._threshold and math.isfinite(lead):
                answer, start = windows.text(window, int(best["first"]), int(best["last"]))
            yield int(index), {"answer": answer, "start": start, "score": np.float32(lead)}

    @cached_property
    def holdout(self) -> Holdout | None:
        share = holdout_of(self.dataset)
        if not share or self.dataset.questions("val") is not None:
            return None
        questions, seen = self.dataset.questions("train"), self.split_history.seen
        if self.split_history.legacy_holdout:
            return self.split_history.legacy_end(np.array(questions.passage_of), share, "passage")
        # The passages of an article resemble each other, so they stay on the same side.
        titles, passages = questions.titles, (questions[i][1] for i in range(len(questions)))
        holdout = hold_out_groups(titles, titles.__getitem__, share, seen, "articles")
        holdout = holdout or hold_out_groups(
            passages, lambda index: questions[index][1][:80], share, seen, "passages"
        )
        if holdout is None:
            raise InputError(
                "dataset.holdout: the data has just one passage. Add more, give dataset.val_path, "
                "or set dataset.holdout=0."
            )
        return holdout

    def training_keys(self) -> Keys:
        questions = self.dataset.questions("train")
        passages = (questions[index][1] for index in range(len(questions)))
        return keys_of({*questions.titles, *passages})

    @cached_property
    def _val(self) -> Windows | None:
        if self.holdout:
            return self._windows(self.dataset.questions("train"), self.holdout.held)
        given = self.dataset.questions("val")
        return self._windows(given) if given else None

    @cached_property
    def _test(self) -> Windows | None:
        given = self.dataset.questions("test")
        return self._windows(given) if given else None

    def _windows(
        self, questions: Questions, chosen: Indices | None = None, training: bool = False
    ) -> Windows:
        chosen = np.arange(len(questions)) if chosen is None else chosen
        return cut_into_windows(self.encoder, questions, chosen, self._stride, training)


def answer_scores(guesses: Sequence[str], answers: Sequence[Sequence[str]]) -> dict[str, float]:
    """Return exact match and F1: as in SQuAD 2.0 if any question is unanswerable, else 1.1."""
    answerable = np.array([bool(given) for given in answers])
    version_2 = not answerable.all()
    exact, f1 = np.array(
        [
            _best_match(guess, given, version_2)
            for guess, given in zip(guesses, answers, strict=True)
        ]
    ).T
    scores = {"exact_match": exact.mean(), "f1": f1.mean()}
    if version_2 and answerable.any():
        scores |= {"has_answer/exact_match": exact[answerable].mean()}
        scores |= {"has_answer/f1": f1[answerable].mean()}
        scores |= {"no_answer/exact_match": exact[~answerable].mean()}
    return scores


def _best_match(guess: str, answers: Sequence[str], version_2: bool) -> tuple[float, float]:
    words, references = _words(guess), [_words(answer) for answer in answers]
    if version_2:
        references = [reference for reference in references if reference]
        if not references:
            return float(not words), float(not words)
    return float(words in references), max(_overlap(words, other) for other in references)


def _overlap(ours: list[str], theirs: list[str]) -> float:
    shared = (Counter(ours) & Counter(theirs)).total()
    return 2 * shared / (len(ours) + len(theirs)) if shared else 0.0


def _words(text: str) -> list[str]:
    return _ARTICLE.sub(" ", text.lower().translate(_NO_PUNCTUATION)).split()
