"""The nine GLUE tasks, in the layouts of their TSV files."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from trainers.data.file_sets import FileSet
from trainers.data.tables import Columns
from trainers.domains.text.texts import LabelledTexts, Texts
from trainers.errors import InputError


class _Layout(NamedTuple):
    folder: str
    columns: Sequence[str]
    label: str = "label"
    classes: Sequence[str] | None = ("0", "1")
    headline: str | None = None
    unnamed: Sequence[str] = ()


_PAIR, _ENTAILS = ("sentence1", "sentence2"), ("entailment", "not_entailment")
_LAYOUTS = {
    "cola": _Layout(
        "CoLA", ["sentence"], headline="matthews", unnamed=("source", "label", "mark", "sentence")
    ),
    "mnli": _Layout("MNLI", _PAIR, "gold_label", ("entailment", "neutral", "contradiction")),
    "mrpc": _Layout("MRPC", ("#1 String", "#2 String"), "Quality"),
    "qnli": _Layout("QNLI", ("question", "sentence"), classes=_ENTAILS),
    "qqp": _Layout("QQP", ("question1", "question2"), "is_duplicate"),
    "rte": _Layout("RTE", _PAIR, classes=_ENTAILS),
    "sst2": _Layout("SST-2", ["sentence"]),
    "stsb": _Layout("STS-B", _PAIR, "score", classes=None),
    "wnli": _Layout("WNLI", _PAIR),
}


class Glue(LabelledTexts):
    def __init__(
        self, name: str, path: str, val_path: str | None, test_path: str | None, max_damaged: int
    ) -> None:
        super().__init__((path, val_path, test_path), max_damaged)
        self._name = name
        self._layout = layout = _LAYOUTS[name]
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
        """GLUE's own test files have no labels, so they are for `predict`."""
        if not (path := self.path("test")):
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
        """As GLUE's server takes it."""
        label = result["label"].clamp(0, 5) if self.regression else result["label"]
        return {"index": texts.ids[index], "prediction": label}

    def check_unseen(self) -> None:
        super().check_unseen()
        if not self.paths["val"] and not self.legacy:
            self.refuse_overlap(f"dataset.path (its {Path(self.val.source).name})", "val")

    def _table(self, required: Sequence[str], optional: Sequence[str], remedy: str) -> Columns:
        verbatim: Any = "always" if self.legacy else "unless quoted"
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
        return self.labelled(path, table, layout.label)
