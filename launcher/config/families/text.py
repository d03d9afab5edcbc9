"""Text classification, question answering and masked language models."""

import os
from collections.abc import Iterator

from launcher.config.families.family import Family, Fit, Settings
from launcher.config.kinds import COUNT, FLAG, SHARE, TEXT, Key, number, one_of, whole

_GLUE = ("cola", "mnli", "mrpc", "qnli", "qqp", "rte", "sst2", "stsb", "wnli")
_KEYS = {
    "task.max_tokens": Key(whole(8), "The longest input, with its special tokens."),
    "task.group_by_length": Key(FLAG, "Train in batches of similar length, which pad less."),
    "task.stride": Key(COUNT, "Tokens between the starts of two windows on a long passage."),
    "task.max_answer_tokens": Key(COUNT, "The longest answer."),
    "task.no_answer_threshold": Key(
        number("a number", ge=-1e9).or_(None),
        "Abstain if no answer outscores the best span by this. Null: 0 if training does.",
    ),
    "task.mask_rate": Key(SHARE, "Share of the tokens to predict."),
    "dataset.name": Key(one_of(*_GLUE), f"The GLUE task: {', '.join(_GLUE)}."),
    "dataset.label_column": Key(TEXT, "The column of the labels."),
    "dataset.regression": Key(FLAG, "The labels are numbers to predict, and not classes."),
}


def _one_source_of_the_model(c: Settings) -> Iterator[str]:
    if not (config := c["model.config"]):
        return
    if c["model.name"]:
        yield (
            "model.config: this builds an untrained model, and model.name loads a trained one. "
            "Set one of them to null."
        )
    elif not c["model.tokenizer"] and not os.path.isdir(config):
        yield (
            "model.tokenizer: a configuration file brings no vocabulary. Give a name such as "
            "google-bert/bert-base-uncased, a folder or a SentencePiece file."
        )


def _one_text_or_a_pair(c: Settings) -> Iterator[str]:
    if c.option("dataset") == "text" and len(c["dataset.columns"]) not in (1, 2):
        yield "dataset.columns: name one column of text, or two for pairs."


def _labels_are_not_inputs(c: Settings) -> Iterator[str]:
    label = c["dataset.label_column"]
    if c.option("task") == "text_classification" and label in c["dataset.columns"]:
        yield f"dataset.columns: {label} is dataset.label_column. Name only the columns of text."


def _only_classes_are_smoothed(c: Settings) -> Iterator[str]:
    glue = c.option("dataset") == "glue"
    numbers = c["dataset.name"] == "stsb" if glue else c["dataset.regression"]
    if numbers and c["task.label_smoothing"]:
        yield "task.label_smoothing: these labels are numbers, not classes. Set it to 0."


def _masked_lm_has_no_labels(c: Settings) -> Iterator[str]:
    for key, default in (("dataset.label_column", "label"), ("dataset.regression", False)):
        if c.option("task") == "masked_lm" and c[key] != default:
            yield f"{key}: task=masked_lm reads no labels. Leave this out."


def _windows_overlap(c: Settings) -> Iterator[str]:
    if c["task.stride"] >= c["task.max_tokens"]:
        yield (
            f"task.stride: windows of task.max_tokens={c['task.max_tokens']} would not overlap, "
            f"and answers would be cut in two. Try task.stride={c['task.max_tokens'] // 3}."
        )


FAMILY = Family(
    tasks={
        "text_classification": Fit(("synthetic_text", "glue", "text"), ("transformer",)),
        "question_answering": Fit(("synthetic_text", "squad"), ("transformer",)),
        "masked_lm": Fit(("synthetic_text", "text"), ("transformer",)),
    },
    keys=_KEYS,
    synthetic="synthetic_text",
    extras={"model=transformer": "text"},
    rules=(
        _one_source_of_the_model,
        _one_text_or_a_pair,
        _labels_are_not_inputs,
        _only_classes_are_smoothed,
        _masked_lm_has_no_labels,
        _windows_overlap,
    ),
)
