"""The bases of every data set, model, task, head and loss, and the settings that several share."""

from typing import ClassVar, Literal

from trainers.schema.base import OPTIONS, Component, setting
from trainers.schema.field_types import FilePath, NameOrPath


class Dataset(Component):
    #: What `trainer.duration=auto` stands for. Files take epochs, so that a run covers them.
    auto_duration: ClassVar[str] = "600steps"


class Model(Component):
    pass


class Task(Component):
    #: For a shipped task, the classes of the options that fit it.
    datasets: ClassVar[tuple[type[Dataset], ...]] = (Dataset,)
    models: ClassVar[tuple[type[Model], ...]] = (Model,)
    #: The option that `dataset=synthetic` stands for.
    synthetic: ClassVar[str] = "synthetic"

    @classmethod
    def fitting(cls, group: str) -> list[str]:
        """The names of the shipped data sets or models that fit."""
        classes = cls.datasets if group == "dataset" else cls.models
        return [name for name, other in OPTIONS[group].items() if issubclass(other, classes)]


class Head(Component):
    lr_scale: float = setting("The centers' learning rate, as a multiple of the model's.", ge=0)


class Loss(Component):
    pass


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
