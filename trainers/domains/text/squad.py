"""Reads questions on passages, in the format of SQuAD 1.1 and 2.0 or as `datasets` saves it."""

import hashlib
import re
from array import array
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import Any

import msgspec

from trainers.data.delimited import parse_json, place, read_text
from trainers.data.protocols import Damage, Share
from trainers.data.ragged import Ragged, Strings
from trainers.data.splits import TRAINING, SplitDataset, refuse_shared
from trainers.data.tables import Columns
from trainers.errors import InputError


class Questions:
    """Questions with their passages and answers. One with no answers is unanswerable."""

    def __init__(self) -> None:
        self.ids, self._questions, self._passages = Strings(), Strings(), Strings()
        self._answers, self._answers_of = Strings(), Ragged()
        self.passage_of, self._starts = array("q"), array("q")
        self.titles = Strings()  # of each question's article, or empty

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, index: int) -> tuple[str, str]:
        return self._questions[index], self._passages[self.passage_of[index]]

    def append(
        self,
        id: str,
        question: str,
        passage: str,
        answers: Sequence[str] = (),
        start: int = 0,
        title: str = "",
    ) -> None:
        """Add a question. `start` is the first answer's place in the passage."""
        if not self._passages or passage != self._passages[len(self._passages) - 1]:
            self._passages.append(passage)
        self.passage_of.append(len(self._passages) - 1)
        self.ids.append(id.strip() or str(len(self)))
        self._questions.append(question.strip())
        self._starts.append(start)
        self.titles.append(title.strip())
        self._answers_of.append(range(len(self._answers), len(self._answers) + len(answers)))
        for answer in answers:
            self._answers.append(answer)

    def answers(self, index: int) -> list[str]:
        return [self._answers[number] for number in self._answers_of[index]]

    def span(self, index: int) -> tuple[int, int] | None:
        """Return where the first answer starts and ends, without the spaces around it."""
        answers = self.answers(index)
        if not answers:
            return None
        end = self._starts[index] + len(answers[0].rstrip())
        return end - len(answers[0].strip()), end

    @property
    def has_unanswerable(self) -> bool:
        return not self._answers_of.lengths.all()

    def fingerprint(self) -> str:
        parts = (self._questions, self._passages, self._answers, self._answers_of)
        content = b"".join([*(part.digest() for part in parts), self.passage_of.tobytes()])
        return hashlib.sha256(content).hexdigest()


class _Answer(msgspec.Struct):
    text: str
    answer_start: int


class _Answers(msgspec.Struct):
    """Answers as the `datasets` library saves them, with a list for each field."""

    text: list[str]
    answer_start: list[int]

    def __post_init__(self) -> None:
        if len(self.text) != len(self.answer_start):
            raise ValueError("text and answer_start differ in length")


class _Entry(msgspec.Struct):
    """An article with paragraphs, a paragraph with questions, or a question."""

    paragraphs: "list[_Entry] | None" = None
    qas: "list[_Entry] | None" = None
    title: Any = None
    context: str | None = None
    question: str | msgspec.UnsetType = msgspec.UNSET
    id: str | int = ""
    answers: list[_Answer] | _Answers | None = None
    is_impossible: bool = False


class _File(msgspec.Struct):
    data: list[_Entry]


class Squad(SplitDataset[Questions]):
    """`dataset=squad`: each split is a file in SQuAD's JSON, or a table of questions."""

    def __init__(
        self,
        path: str,
        val_path: str | None,
        test_path: str | None,
        holdout: Share,
        max_damaged: int,
    ) -> None:
        super().__init__((path, val_path, test_path), max_damaged)
        self.holdout = holdout

    @cached_property
    def metadata(self) -> dict[str, Any]:
        return {"unanswerable": self.train.has_unanswerable}

    def open(self, key: str, path: Path) -> Questions:
        return _read(path, self.damage, "train" if key == TRAINING else "score", self.rows_for(key))

    def splits_in(self, path: Path) -> Collection[str]:
        return () if _nested_json(path) else _columns("train").split_names(path)

    def refuse_overlap(self, key: str, split: str) -> None:
        scored = self.split(split)
        assert scored is not None
        trained = map(self.train.__getitem__, range(len(self.train)))
        questions: list[Any] = [scored[index] for index in range(len(scored))]
        refuse_shared(key, trained, questions, "questions", lambda i: f"question {scored.ids[i]}")

    def questions(self, split: str) -> Questions | None:
        return self.split(split)


def questions_to_answer(path: Path, damage: Damage) -> Questions:
    questions, seen = _read(path, damage, "predict"), set()
    for id in questions.ids:
        if id in seen:
            raise InputError(f"{path}: two questions have the id {id}. Give each its own.")
        seen.add(id)
    return questions


def _read(path: Path, damage: Damage, purpose: str, split: str | None = None) -> Questions:
    questions = Questions()
    for where, entry, context in _entries(path, damage, purpose, split):
        answers = [] if entry.is_impossible or purpose == "predict" else entry.answers
        if isinstance(answers, _Answers):
            answers = list(map(_Answer, answers.text, answers.answer_start))
        if entry.question is msgspec.UNSET or context is None:
            damage.skip(f"{where}: it has no {'question' if context else 'context'}.")
        elif answers is None:
            damage.skip(f"{where}: it has no answers. If there is none, set is_impossible.")
        elif purpose == "train" and answers and (problem := _problem_of(answers[0], context)):
            damage.skip(f"{where}: {problem}")
        else:
            start = answers[0].answer_start if answers and purpose == "train" else 0
            texts = [answer.text for answer in answers]
            title = str(entry.title or "")
            questions.append(str(entry.id), entry.question, context, texts, start, title)
    if not questions:
        raise InputError(f"{path} has no questions. Check the path.")
    return questions


def _nested_json(path: Path) -> str | None:
    """Return the file's text if it is in SQuAD's own format, and None if it is a table."""
    text = "" if path.is_dir() or path.suffix in (".parquet", ".arrow") else read_text(path)
    return text if re.search(r'"data"\s*:\s*\[', text) else None


def _columns(purpose: str) -> Columns:
    needed = ["question", "context"] if purpose == "predict" else ["question", "context", "answers"]
    remedy = "Give a file in SQuAD's format, or a table with those columns."
    return Columns(needed, ["id", "title"], remedy, nested=True)


def _entries(
    path: Path, damage: Damage, purpose: str, split: str | None
) -> Iterator[tuple[str, _Entry, str | None]]:
    """Yield each question, with its place in the file and its context."""
    if text := _nested_json(path):
        numbers = count()
        for article in parse_json(path, text, _File, "in SQuAD's format").data:
            for paragraph in [article] if article.paragraphs is None else article.paragraphs:
                for entry in [paragraph] if paragraph.qas is None else paragraph.qas:
                    entry.title, number = article.title, next(numbers)
                    yield f"{path}, question {entry.id or number}", entry, paragraph.context
        return
    for line, cells in _columns(purpose).read(path, damage, split):
        try:
            answers = msgspec.json.decode(cells.get("answers", "null"))
            entry = msgspec.convert(cells | {"answers": answers}, _Entry, strict=False)
        except msgspec.DecodeError as error:
            damage.skip(f"{place(path, line)}: its answers are not in SQuAD's format: {error}.")
        else:
            yield place(path, line), entry, entry.context


def _problem_of(answer: _Answer, context: str) -> str | None:
    text, start = answer.text, answer.answer_start
    if not text.strip():
        return "its answer is empty. If there is none, set is_impossible."
    found = "" if start < 0 else context[start : start + len(text)]
    if found != text:
        return f"the context has {found!r} at {start}, not {text!r}. Correct answer_start."
    return None
