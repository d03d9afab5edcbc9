"""Text classification, question answering and masked language models, with their data sets."""

import os
from collections.abc import Iterator
from typing import Literal

from trainers.schema.base import Section, option, rule, setting
from trainers.schema.components import (
    Balances,
    Files,
    Generated,
    HoldsOut,
    NamesClasses,
    Pretrained,
    SkipsDamage,
    SmoothsLabels,
    Task,
    Tokenized,
)
from trainers.schema.field_types import FilePath


@option("dataset/synthetic_text")
class SyntheticText(Generated):
    pass


@option("dataset/glue")
class Glue(SkipsDamage, Files):
    name: Literal["cola", "mnli", "mrpc", "qnli", "qqp", "rte", "sst2", "stsb", "wnli"] = setting(
        "The GLUE task."
    )


@option("dataset/squad")
class Squad(HoldsOut, SkipsDamage, Files):
    pass


@option("dataset/text")
class TextFiles(Balances, NamesClasses, HoldsOut, SkipsDamage, Files):
    columns: list[str] = setting("The column of the text, or two columns for pairs of texts.")
    label_column: str = setting("The column of the labels.")
    regression: bool = setting("The labels are numbers to predict, not classes.")

    @rule
    def one_text_or_a_pair(self, config: Section) -> Iterator[str]:
        if len(self.columns) not in (1, 2):
            yield "dataset.columns: name one column of text, or two for pairs."

    @rule
    def only_classes_are_balanced(self, config: Section) -> Iterator[str]:
        if self.balance and (self.regression or isinstance(config.task, MaskedLM)):
            yield "dataset.balance: this task has no classes to balance. Set it to 0."


@option("model/transformer")
class Transformer(Tokenized, Pretrained):
    extra = "text"
    config: FilePath | None = setting(
        "Build an untrained model from this configuration file.", exists="either"
    )

    @rule
    def one_source(self, config: Section) -> Iterator[str]:
        if self.config and self.name:
            yield (
                "model.config: this builds an untrained model, and model.name loads a trained one. "
                "Set one of them to null."
            )
        elif self.config and not self.tokenizer and not os.path.isdir(self.config):
            yield (
                "model.tokenizer: a configuration file brings no vocabulary. Give a name such as "
                "google-bert/bert-base-uncased, a folder or a SentencePiece file."
            )


class TextTask(Task):
    models = (Transformer,)
    synthetic = "synthetic_text"
    default_reader = "text"
    max_tokens: int = setting("Longest input in tokens, with its special tokens.", ge=8)


@option("task/text_classification")
class TextClassification(TextTask, SmoothsLabels):
    datasets = (SyntheticText, Glue, TextFiles)
    group_by_length: bool = setting("Train in batches of similar length, which need less padding.")

    @rule
    def labels_are_not_inputs(self, config: Section) -> Iterator[str]:
        if (label := config.dataset.label_column) in config.dataset.columns:
            yield f"dataset.columns: {label} is dataset.label_column. Name only columns of text."

    @rule
    def only_classes_are_smoothed(self, config: Section) -> Iterator[str]:
        data = config.dataset
        numbers = data.name == "stsb" if isinstance(data, Glue) else data.regression
        if numbers and self.label_smoothing:
            yield "task.label_smoothing: these labels are numbers, not classes. Set it to 0."


@option("task/question_answering")
class QuestionAnswering(TextTask):
    datasets = (SyntheticText, Squad)
    default_reader = "squad"
    stride: int = setting("Tokens between the starts of two windows on a long passage.", ge=1)
    max_answer_tokens: int = setting("Longest answer in tokens.", ge=1, inference="predict")
    no_answer_threshold: float | None = setting(
        "Give no answer if that outscores the best span by this much. "
        "Default: 0 if the training data has unanswerable questions, else always answer.",
        inference="predict",
    )

    @rule
    def windows_overlap(self, config: Section) -> Iterator[str]:
        if self.stride >= self.max_tokens:
            yield (
                f"task.stride: windows of task.max_tokens={self.max_tokens} would not overlap, "
                f"and answers would be cut in two. Try task.stride={self.max_tokens // 3}."
            )


@option("task/masked_lm")
class MaskedLM(TextTask):
    datasets = (SyntheticText, TextFiles)
    mask_rate: float = setting("Share of the tokens that are hidden and predicted.", gt=0, le=1)

    @rule
    def no_labels(self, config: Section) -> Iterator[str]:
        if config.dataset.label_column != "label":
            yield "dataset.label_column: task=masked_lm reads no labels. Leave this out."
        if config.dataset.regression:
            yield "dataset.regression: task=masked_lm reads no labels. Leave this out."
