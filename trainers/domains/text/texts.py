"""Texts, or pairs of them, with their labels as the file spells them."""

import hashlib
import math
import unicodedata
from array import array
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from trainers.data.delimited import place, read_lines
from trainers.data.labels import class_numbers
from trainers.data.protocols import Share
from trainers.data.ragged import Strings
from trainers.data.splits import SplitDataset, refuse_shared
from trainers.data.tables import Columns, Record, has_columns
from trainers.errors import InputError


class Texts:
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
    """What `text_classification` needs of a data set."""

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
        """A file to predict from. Plain text holds one input per line."""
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
        """A row of `launcher predict`, from the label and perhaps its probability."""
        row = {"id": texts.ids[index], **result}
        return row | {name: text[index] for name, text in texts.columns.items() if name not in row}

    def refuse_overlap(self, key: str, split: str) -> None:
        scored = self.split(split)
        assert scored is not None
        trained = map(self.train.__getitem__, range(len(self.train)))
        refuse_shared(key, trained, [scored[i] for i in range(len(scored))], "rows", scored.place)

    def labelled(
        self, path: Path, table: Columns, label_column: str, split: str | None = None
    ) -> Texts:
        texts, total = Texts(path, self.columns), 0.0
        for number, cells in table.read(path, self.damage, split):
            label = unicodedata.normalize("NFC", cells[label_column].strip())
            if problem := self._problem_of(label) or _not_a_sample(cells, label, len(texts), total):
                self.damage.skip(f"{place(path, number)}: {problem}")
            else:
                texts.append(number, cells, label.replace(",", ".") if self.regression else label)
                total += float(label.replace(",", ".")) if _is_number(label) else 0
        if not texts:
            raise InputError(f"{path} has no rows. Check the path.")
        if empty := [name for name, column in texts.columns.items() if not any(column)]:
            raise InputError(f"{path} has no text in the column {empty[0]}. {table.remedy}")
        return texts

    def _problem_of(self, label: str) -> str | None:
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


def _not_a_sample(cells: Mapping[str, str], label: str, above: int, total: float) -> str | None:
    """The rows that spreadsheets put around the data. The rows `above` add up to `total`."""
    text = next(iter(cells.values())).strip().lower()
    if not above and not text and not any(map(str.isalnum, label)):
        return "it has neither a text nor a label. Delete it."
    may_be_total = text in ("", "total", "sum") and above > 2 and total > 1 and _is_number(label)
    if may_be_total and math.isclose(total, float(label.replace(",", ".")), rel_tol=1e-4):
        return "it is the total of the rows above. Delete it."
    return None


def _is_number(text: str) -> bool:
    """A decimal comma counts, unless it might separate thousands."""
    whole, comma, fraction = text.partition(",")
    if comma and len(fraction) == 3 and whole.lstrip("+-") != "0":
        return False
    try:
        return math.isfinite(float(text.replace(",", ".")))
    except ValueError:
        return False
