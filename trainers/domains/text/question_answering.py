"""The span of a passage that answers a question."""

import math
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from torch.nn import functional as F

from trainers.data.holdout import Holdout, hold_out_groups
from trainers.data.migrations import legacy_end
from trainers.data.protocols import Indices, holdout_of, must_be, takes
from trainers.domains.text.scores import answer_scores
from trainers.domains.text.squad import Questions, questions_to_answer
from trainers.domains.text.task import TextTask, require
from trainers.domains.text.tokens import Batch, Tokens
from trainers.domains.text.windows import Windows, slide
from trainers.errors import InputError
from trainers.graph import Graph
from trainers.offers import offers
from trainers.task import BuildModel, Infer, Row, Scores, Stream, fingerprint_of


@must_be("a method of the split's name", takes(1))
class HasQuestions(Protocol):
    """A data set that gives the questions of each split, or None if it lacks the split."""

    def questions(self, split: str) -> Questions | None: ...


class QuestionAnswering(TextTask):
    """A sample is a window. One that lacks the answer points to its first token."""

    headline = ("val/f1", "max")

    def __init__(
        self,
        build_model: BuildModel,
        dataset: Any,
        max_tokens: int,
        stride: int,
        max_answer_tokens: int,
        no_answer_threshold: float | None,
    ) -> None:
        require(offers(dataset, HasQuestions), dataset, "dataset=squad")
        super().__init__(build_model(head="QuestionAnswering"), dataset, max_tokens)
        self._stride, self._max_answer_tokens = stride, max_answer_tokens
        if no_answer_threshold is None:
            no_answer_threshold = 0.0 if dataset.metadata["unanswerable"] else math.inf
        self._threshold = no_answer_threshold

    @cached_property
    def train_data(self) -> Tokens:
        kept = self.holdout.kept if self.holdout else None
        return self._slide(self.dataset.questions("train"), kept, training=True).tokens

    def forward(self, batch: Batch) -> torch.Tensor:
        # Padding is left out of the softmax, so that the loss doesn't depend on the batch.
        logits = torch.stack(self._logits(batch), dim=2)
        logits = logits.masked_fill(batch["attention_mask"][..., None] == 0, -math.inf)
        # On CUDA, the kernel that also takes the mean is not deterministic.
        return F.cross_entropy(logits, batch["answer"], reduction="none").mean()

    def predict(self, batch: Batch) -> dict[str, torch.Tensor]:
        """Each window's best span and its score, and the score of no answer."""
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
        if not (windows := self._val if split == "val" else self._test):
            return {}
        first = np.arange(len(windows.tokens))[: self.max_eval_samples]
        data = windows.tokens.select(first).by_length()
        output = {name: x.numpy() for name, x in infer(data).items()}
        entries = ({name: x[i] for name, x in output.items()} for i in np.argsort(data.rows))
        found = dict(self._answers(windows, entries))
        guesses = [row["answer"] for row in found.values()]
        scores = answer_scores(guesses, [windows.questions.answers(index) for index in found])
        return dict.fromkeys(scores, math.nan) if np.isnan(output["score"]).any() else scores

    def predict_file(self, path: Path, stream: Stream) -> Iterator[Row]:
        windows = self._slide(questions_to_answer(path, self.dataset.damage))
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
        """As in BERT: the best span of any window, against the lowest score of no answer."""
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
            return legacy_end(np.array(questions.passage_of), share, "passage")
        # The passages of an article resemble each other, so they stay on the same side.
        titles, passages = questions.titles, (questions[i][1] for i in range(len(questions)))
        holdout = hold_out_groups(titles, titles.__getitem__, share, seen, "articles")
        holdout = holdout or hold_out_groups(
            passages, lambda index: questions[index][1][:80], share, seen, "passages"
        )
        if holdout is None:
            raise InputError(
                f"dataset.holdout={share}: the data has just one passage. Add more, give "
                "dataset.val_path, or set dataset.holdout=0."
            )
        return holdout

    @cached_property
    def _val(self) -> Windows | None:
        if self.holdout:
            return self._slide(self.dataset.questions("train"), self.holdout.held)
        return self._slide(given) if (given := self.dataset.questions("val")) else None

    @cached_property
    def _test(self) -> Windows | None:
        return self._slide(given) if (given := self.dataset.questions("test")) else None

    def _slide(
        self, questions: Questions, chosen: Indices | None = None, training: bool = False
    ) -> Windows:
        chosen = np.arange(len(questions)) if chosen is None else chosen
        return slide(self.encoder, questions, chosen, self._stride, training)
