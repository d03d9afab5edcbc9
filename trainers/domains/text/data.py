"""The text data sets: a user's own tables or plain text, GLUE, and generated passages."""

import hashlib
import math
import random
import unicodedata
from array import array
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple

from trainers.data.delimited import place, quoted, read_lines
from trainers.data.file_sets import FileSet
from trainers.data.labels import class_numbers
from trainers.data.protocols import Share
from trainers.data.ragged import Strings
from trainers.data.splits import SplitDataset, refuse_repeats, refuse_shared
from trainers.data.tables import SPLIT_COLUMN, Columns, Record, folded, has_columns
from trainers.domains.text.squad import Questions
from trainers.errors import InputError

_DOCUMENT_CHARACTERS = 30_000

_TOPICS = {"early": "bcdef", "middle": "klmno", "late": "vwxyz"}
_SYNTHETIC_VAL_SAMPLES = 200


class Texts:
    """The texts or pairs of texts in one file, with their labels as the file spells them."""

    def __init__(self, source: Path | str, columns: Sequence[str]) -> None:
        self.source, self.columns = source, {name: Strings() for name in columns}
        self.ids, self.labels, self.lines = Strings(), Strings(), array("q")

    def __len__(self) -> int:
        return len(self.lines)

    def __getitem__(self, index: int) -> tuple[str, ...]:
        return tuple(column[index] for column in self.columns.values())

    def append(self, line: int, cells: Mapping[str, str], label: str = "", id: str = "") -> None:
        for name, column in self.columns.items():
            column.append(cells[name].strip())
        self.ids.append(id.strip() or str(len(self)))
        self.labels.append(label)
        self.lines.append(line)

    def place(self, index: int) -> str:
        return place(self.source, self.lines[index])

    def fingerprint(self) -> str:
        parts = (*self.columns.values(), self.labels)
        return hashlib.sha256(b"".join(part.digest() for part in parts)).hexdigest()


class LabelledTexts(SplitDataset[Texts]):
    """The base of the data sets that `text_classification` reads."""

    columns: Sequence[str] = ("text",)
    holdout: Share = 0.0
    regression = exact_labels = False
    #: Set by a task that reads labels. Its files are tables, whatever their suffix.
    has_labels = False
    #: The classes, where the format fixes them. Otherwise they are the training labels.
    classes: Sequence[str] | None = None
    #: The score that ranks runs, if it isn't accuracy or Pearson's correlation.
    headline: str | None = None

    @cached_property
    def more_val(self) -> dict[str, Texts]:
        """Further validation sets, by name."""
        return {}

    def inputs(self, path: Path) -> Texts:
        """Read a file to predict from. Plain text holds one input per line."""
        records: Iterable[Record]
        if has_columns(path) or len(self.columns) > 1:
            remedy = "Name the columns as in training."
            records = Columns(self.columns, ["id"], remedy).read(path, self.damage)
        else:
            lines = enumerate(map(str.strip, read_lines(path)), 1)
            records = ((number, {self.columns[0]: line}) for number, line in lines if line)
        texts = Texts(path, self.columns)
        for number, cells in records:
            texts.append(number, cells, id=cells.get("id", ""))
        return texts

    def prediction(self, texts: Texts, index: int, result: dict[str, Any]) -> dict[str, Any]:
        """Return a row for `launcher predict`, from the label and any probability."""
        row = {"id": texts.ids[index], **result}
        return row | {name: text[index] for name, text in texts.columns.items() if name not in row}

    def refuse_overlap(self, key: str, split: str) -> None:
        scored = self.split(split)
        assert scored is not None
        trained = map(self.train.__getitem__, range(len(self.train)))
        refuse_shared(key, trained, [scored[i] for i in range(len(scored))], "rows", scored.place)

    def read_labelled(
        self, path: Path, table: Columns, label_column: str, split: str | None = None
    ) -> Texts:
        texts, total = Texts(path, self.columns), 0.0
        for number, cells in table.read(path, self.damage, split):
            label = unicodedata.normalize("NFC", cells[label_column].strip())
            problem = self._label_problem(label)
            problem = problem or _spreadsheet_row_problem(cells, label, len(texts), total)
            if problem:
                self.damage.skip(f"{place(path, number)}: {problem}")
            else:
                texts.append(number, cells, label.replace(",", ".") if self.regression else label)
                total += float(label.replace(",", ".")) if _is_number(label) else 0
        if not texts:
            raise InputError(f"{path} has no rows. Check the path.")
        if empty := [name for name, column in texts.columns.items() if not any(column)]:
            raise InputError(f"{path} has no text in the column {empty[0]}. {table.remedy}")
        return texts

    def _label_problem(self, label: str) -> str | None:
        if not label:
            return "its label is empty."
        if self.regression and not _is_number(label):
            return f"the label {label[:40]} is not a plain number, such as 1234.5."
        if (
            self.classes
            and label not in self.classes
            and class_numbers([label], self.classes)[0] < 0
        ):
            return f"the label {label[:40]} is none of {', '.join(self.classes)}."
        return None


def _spreadsheet_row_problem(
    cells: Mapping[str, str], label: str, above: int, total: float
) -> str | None:
    """Return why a row is no sample, if it is a spreadsheet's filler or total.

    `above` is the number of rows before it, and `total` the sum of their labels.
    """
    text = next(iter(cells.values())).strip().lower()
    if not above and not text and not any(map(str.isalnum, label)):
        return "it has neither a text nor a label. Delete it."
    may_be_total = text in ("", "total", "sum") and above > 2 and total > 1 and _is_number(label)
    if may_be_total and math.isclose(total, float(label.replace(",", ".")), rel_tol=1e-4):
        return "it is the total of the rows above. Delete it."
    return None


def _is_number(text: str) -> bool:
    """Return whether this is a finite number. A comma that may separate thousands makes it none."""
    whole, comma, fraction = text.partition(",")
    if comma and len(fraction) == 3 and whole.lstrip("+-") != "0":
        return False
    try:
        return math.isfinite(float(text.replace(",", ".")))
    except ValueError:
        return False


class TextFiles(LabelledTexts):
    """A user's own files: tables with named columns, or plain text."""

    def __init__(
        self,
        path: str,
        val_path: str | None,
        test_path: str | None,
        columns: list[str],
        label_column: str,
        regression: bool,
        holdout: Share,
        max_damaged: int,
        exact_labels: bool = False,
        balance: float = 0,
    ) -> None:
        super().__init__((path, val_path, test_path), max_damaged)
        self.columns, self._label_column, self.balance = columns, label_column, balance
        self.regression, self.holdout, self.exact_labels = regression, holdout, exact_labels

    def documents(self, split: str) -> Iterator[str] | None:
        """Return the split's text without labels: a table's rows, or runs of lines."""
        return self.joined(split, self.paragraphs(split)) if self.source(split) else None

    def joined(self, split: str, paragraphs: Iterable[str]) -> Iterator[str]:
        """Return the documents that these paragraphs of the split make up."""
        is_table = has_columns(self.source(split) or Path())
        return iter(paragraphs) if is_table else _runs_of_lines(paragraphs)

    def paragraphs(self, split: str) -> Iterator[str]:
        """Return the texts of a table's rows, or the lines of plain text that aren't blank."""
        path = self.source(split)
        if not path:
            return iter(())
        if not has_columns(path):
            if split == "train" and self.columns != ["text"]:
                raise InputError(
                    f"dataset.columns: {path} is read as plain text. Leave this out, or give the "
                    "file the ending .csv, .tsv, .jsonl or .parquet."
                )
            return filter(None, map(str.strip, read_lines(path)))
        records = self._text_columns.read(path, self.damage, None if self.legacy else split)
        return ("\n".join(cells.values()) for _, cells in records)

    def open(self, key: str, path: Path) -> Texts:
        remedy = "Set dataset.columns and dataset.label_column to names in its header."
        table = Columns([*self.columns, self._label_column], [], remedy)
        return self.read_labelled(path, table, self._label_column, self.rows_for(key))

    def splits_in(self, path: Path) -> Collection[str]:
        split_is_label = folded(self._label_column) == SPLIT_COLUMN
        has_rows = has_columns(path) or self.has_labels
        return self._text_columns.split_names(path) if has_rows and not split_is_label else ()

    def refuse_overlap(self, key: str, split: str) -> None:
        if self.has_labels:
            super().refuse_overlap(key, split)
            return
        # Headings and other short lines recur in any text, so each counts by its length.
        scored = list(self.paragraphs(split))
        if shared := set(scored).intersection(filter(None, self.paragraphs("train"))):
            share = sum(len(text) for text in scored if text in shared) / sum(map(len, scored))
            refuse_repeats(key, share, "characters", quoted(max(sorted(shared), key=len)))

    @property
    def _text_columns(self) -> Columns:
        return Columns(self.columns, [], "Set dataset.columns.")


def _runs_of_lines(lines: Iterable[str]) -> Iterator[str]:
    run, size = [], 0
    for line in lines:
        run.append(line)
        size += len(line)
        if size >= _DOCUMENT_CHARACTERS:
            yield "\n".join(run)
            run, size = [], 0
    if run:
        yield "\n".join(run)


class _GlueLayout(NamedTuple):
    folder: str
    columns: Sequence[str]
    label: str = "label"
    classes: Sequence[str] | None = ("0", "1")
    headline: str | None = None
    unnamed: Sequence[str] = ()


_PAIR = ("sentence1", "sentence2")
_ENTAILS = ("entailment", "not_entailment")
_GLUE_LAYOUTS = {
    "cola": _GlueLayout(
        "CoLA", ["sentence"], headline="matthews", unnamed=("source", "label", "mark", "sentence")
    ),
    "mnli": _GlueLayout("MNLI", _PAIR, "gold_label", ("entailment", "neutral", "contradiction")),
    "mrpc": _GlueLayout("MRPC", ("#1 String", "#2 String"), "Quality"),
    "qnli": _GlueLayout("QNLI", ("question", "sentence"), classes=_ENTAILS),
    "qqp": _GlueLayout("QQP", ("question1", "question2"), "is_duplicate"),
    "rte": _GlueLayout("RTE", _PAIR, classes=_ENTAILS),
    "sst2": _GlueLayout("SST-2", ["sentence"]),
    "stsb": _GlueLayout("STS-B", _PAIR, "score", classes=None),
    "wnli": _GlueLayout("WNLI", _PAIR),
}


class Glue(LabelledTexts):
    """One of the nine GLUE tasks, in the layout of its TSV files."""

    def __init__(
        self, name: str, path: str, val_path: str | None, test_path: str | None, max_damaged: int
    ) -> None:
        super().__init__((path, val_path, test_path), max_damaged)
        self._name = name
        self._layout = layout = _GLUE_LAYOUTS[name]
        self.columns, self.classes, self.headline = layout.columns, layout.classes, layout.headline
        self.regression = layout.classes is None

    @cached_property
    def train(self) -> Texts:
        return self._open(self._file("train.tsv"))

    @cached_property
    def val(self) -> Texts:
        if path := self.path("val"):
            return self._open(path)
        return self._open(self._file("dev_matched.tsv" if self._name == "mnli" else "dev.tsv"))

    @cached_property
    def more_val(self) -> dict[str, Texts]:
        if self._name != "mnli" or self.paths["val"]:
            return {}
        return {"mismatched": self._open(self._file("dev_mismatched.tsv"))}

    @cached_property
    def test(self) -> Texts | None:
        """The file in `dataset.test_path`. GLUE's own test files have no labels to score."""
        path = self.path("test")
        if not path:
            return None
        remedy = "GLUE's test files have no labels: give them to launcher predict."
        return self._open(path, remedy)

    def files_of(self, split: str) -> list[FileSet]:
        more = self.more_val.values() if split == "val" else ()
        return [FileSet.table(texts.source) for texts in (self.split(split), *more) if texts]

    def inputs(self, path: Path) -> Texts:
        remedy = f"Give a file in the layout of GLUE's {self._layout.folder}."
        table = self._table(self.columns, ["index", "id"], remedy)
        texts = Texts(path, self.columns)
        for number, cells in table.read(path, self.damage):
            texts.append(number, cells, id=cells.get("index", cells.get("id", "")))
        return texts

    def prediction(self, texts: Texts, index: int, result: dict[str, Any]) -> dict[str, Any]:
        """Return a row in the form that GLUE's server takes."""
        label = result["label"].clamp(0, 5) if self.regression else result["label"]
        return {"index": texts.ids[index], "prediction": label}

    def check_unseen(self) -> None:
        super().check_unseen()
        if not self.paths["val"] and not self.legacy:
            self.refuse_overlap(f"dataset.path (its {Path(self.val.source).name})", "val")

    def _table(self, required: Sequence[str], optional: Sequence[str], remedy: str) -> Columns:
        verbatim: Literal["always", "unless quoted"] = "always" if self.legacy else "unless quoted"
        return Columns(required, optional, remedy, verbatim, self._layout.unnamed)

    def _file(self, name: str) -> Path:
        folder = self.path("train") or Path()
        for file in (folder / name, folder / self._layout.folder / name):
            if file.is_file():
                return file
        raise InputError(
            f"dataset.path: {folder} holds no {name}. For dataset.name={self._name}, "
            f"name GLUE's {self._layout.folder} folder, or the one above it."
        )

    def _open(self, path: Path, remedy: str = "") -> Texts:
        layout = self._layout
        remedy = remedy or f"Is it {layout.folder}? If not, set dataset.name."
        table = self._table([*self.columns, layout.label], [], remedy)
        return self.read_labelled(path, table, layout.label)


class SyntheticText(LabelledTexts):
    """Generated passages of one-letter words, the same under every seed.

    A passage takes its letters from its topic, which is its label. Most hold a number, which
    answers their question.
    """

    classes = tuple(_TOPICS)

    def __init__(self, num_samples: int) -> None:
        super().__init__()
        self._sizes = {"train": num_samples, "val": _SYNTHETIC_VAL_SAMPLES}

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
