"""A user's own files: tables with named columns, or plain text."""

from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from trainers.data.delimited import quoted, read_lines
from trainers.data.protocols import Share
from trainers.data.splits import refuse_repeats
from trainers.data.tables import SPLIT_COLUMN, Columns, folded, has_columns
from trainers.domains.text.texts import LabelledTexts, Texts
from trainers.errors import InputError

_DOCUMENT_CHARACTERS = 30_000


class TextFiles(LabelledTexts):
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
    ) -> None:
        super().__init__((path, val_path, test_path), max_damaged)
        self.columns, self._label_column = columns, label_column
        self.regression, self.holdout, self.exact_labels = regression, holdout, exact_labels

    def documents(self, split: str) -> Iterator[str] | None:
        """The text alone: a table's rows, or runs of lines."""
        return self.joined(split, self.paragraphs(split)) if self.source(split) else None

    def joined(self, split: str, paragraphs: Iterable[str]) -> Iterator[str]:
        """Return the documents that these paragraphs of the split make up."""
        is_table = has_columns(self.source(split) or Path())
        return iter(paragraphs) if is_table else _runs_of_lines(paragraphs)

    def paragraphs(self, split: str) -> Iterator[str]:
        """Return the texts of a table's rows, or the lines of plain text that aren't blank."""
        if not (path := self.source(split)):
            return iter(())
        if not has_columns(path):
            if split == "train" and self.columns != ["text"]:
                raise InputError(
                    f"dataset.columns: {path} is read as plain text. Leave this out, or give the "
                    "file the ending .csv, .tsv, .jsonl or .parquet."
                )
            return filter(None, map(str.strip, read_lines(path)))
        records = self._texts.read(path, self.damage, None if self.legacy else split)
        return ("\n".join(cells.values()) for _, cells in records)

    def open(self, key: str, path: Path) -> Texts:
        remedy = "Set dataset.columns and dataset.label_column to names in its header."
        table = Columns([*self.columns, self._label_column], [], remedy)
        return self.labelled(path, table, self._label_column, self.rows_for(key))

    def splits_in(self, path: Path) -> Collection[str]:
        is_learnt = folded(self._label_column) == SPLIT_COLUMN
        has_rows = has_columns(path) or self.has_labels
        return self._texts.split_names(path) if has_rows and not is_learnt else ()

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
    def _texts(self) -> Columns:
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
