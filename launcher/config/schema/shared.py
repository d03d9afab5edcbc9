"""The settings that data sets, models and tasks of several domains have in common."""

from typing import Literal

from launcher.config.schema.base import setting
from launcher.config.schema.field_types import FilePath, NameOrPath
from launcher.config.schema.root import Dataset, Model, Task


class Files(Dataset):
    auto_duration = "20epochs"
    path: FilePath = setting("The training data.", resume="data", inference="eval", exists="either")
    val_path: FilePath | None = setting(
        "Validation data, in the same layout.", resume="data", inference="eval", exists="either"
    )
    test_path: FilePath | None = setting(
        "Test data, in the same layout. It is scored at the end of the run.",
        resume="data",
        inference="eval",
        exists="either",
    )


class SkipsDamage(Dataset):
    max_damaged: int = setting(
        "How many unreadable samples may be skipped.", ge=0, resume="free", inference="predict"
    )


class NamesClasses(Dataset):
    exact_labels: bool = setting(
        "Take each spelling of a label as a class of its own, such as a and A."
    )


class HoldsOut(Dataset):
    holdout: float | Literal["auto"] = setting(
        "Share of the training data to validate on, if no validation data is given. "
        "auto takes about a tenth, but no more than scoring needs.",
        ge=0,
        lt=1,
    )


class Generated(Dataset):
    num_samples: int = setting("Number of samples to generate.", ge=1)


class Dropout(Model):
    dropout: float = setting("Dropout probability.", ge=0, lt=1)


class Layers(Dropout):
    widths: list[int] = setting("Channels or units of each hidden layer.", ge=1)


class Checkpointing(Model):
    checkpointing: bool = setting("Recompute activations in the backward pass, to save memory.")


class Pretrained(Checkpointing):
    name: NameOrPath | None = setting("A timm model, or a Hugging Face model or its folder.")
    dropout: float | None = setting("Dropout probability. Default: the model's own.", ge=0, lt=1)


class Tokenized(Model):
    tokenizer: NameOrPath | None = setting(
        "A tokenizer's Hugging Face name, its folder, or a SentencePiece file."
    )
    lower_case: bool | None = setting("Lower-case the text. Default: as the tokenizer does.")


class SmoothsLabels(Task):
    label_smoothing: float = setting("Share of the target spread over all classes.", ge=0, lt=1)
