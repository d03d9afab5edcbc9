"""The bases of every data set, model, task, head and loss, and the settings that several share."""

from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar, Literal

from trainers.schema.base import OPTIONS, Component, Section, rule, setting
from trainers.schema.field_types import FilePath, NameOrPath


class Dataset(Component):
    #: What `trainer.duration=auto` stands for. Files take epochs, so that a run covers them.
    auto_duration: ClassVar[str] = "600steps"
    #: The keys that set the shape of an input, and so may change which weights fit the model.
    shape_keys: ClassVar[tuple[str, ...]] = ()
    #: Whether `dataset.path` is also needed to read `dataset.val_path`.
    val_needs_path: ClassVar[bool] = False


class Model(Component):
    pass


#: The modules that draw a plot, for a task's `preloaded`.
PLOTTING = ("matplotlib.backends.backend_agg", "matplotlib.figure")


class Task(Component):
    #: For a shipped task, the classes of the options that fit it.
    datasets: ClassVar[tuple[type[Dataset], ...]] = (Dataset,)
    models: ClassVar[tuple[type[Model], ...]] = (Model,)
    #: The option that `dataset=synthetic` stands for.
    synthetic: ClassVar[str] = "synthetic"
    #: What `trainer.duration=auto` stands for on generated data, in place of the data set's own.
    generated_duration: ClassVar[str | None] = None
    #: The data set that reads the user's files for a weights file, if nothing names another.
    default_reader: ClassVar[str]
    #: False if the trained model doesn't depend on its classes. Exports then omit their names.
    keeps_classes: ClassVar[bool] = True
    #: Whether the task has a method `audit`, for `launcher audit`.
    has_audit: ClassVar[bool] = False
    #: The `_target_` that runs an ONNX file as the task's model, if one does, and its settings.
    onnx_model: ClassVar[str | None] = None
    onnx_settings: ClassVar[tuple[str, ...]] = ()
    #: The slow modules that a sweep imports once for all jobs. None may touch CUDA on import.
    preloaded: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def fitting(cls, group: str) -> list[str]:
        """Return the names of the shipped data sets or models that fit the task."""
        classes = cls.datasets if group == "dataset" else cls.models
        return [name for name, other in OPTIONS[group].items() if issubclass(other, classes)]

    @classmethod
    def readers_for(cls, path: Path) -> list[str]:
        """Return the shipped data sets that could read this path, or none if it doesn't tell."""
        return []


class TaskEval(Section):
    """The keys that a task adds to the section `eval`. A domain declares them in a subclass.

    The task's YAML file gives their defaults, and its constructor gets them as arguments. Those
    with `resume="data"` and `inference="eval"` give validation data, as `dataset.val_path` does.
    """

    #: An override that gives validation data, for error messages.
    example: ClassVar[str | None] = None
    #: An export records the validation scores whose names begin with this.
    exported_score: ClassVar[str | None] = None

    @classmethod
    def kept_with(cls, given: Mapping[str, list[str]]) -> Collection[str]:
        """Return the keys of a run's validation data that stay when the user gives new data.

        Args:
            given: The paths that the user has given, by key.
        """
        return ()

    @classmethod
    def cleared_by(cls, command: str, given: Collection[str]) -> Collection[str]:
        """Return the run's other keys that don't apply under this command and these overrides."""
        return ()

    @classmethod
    def fit_to_onnx(cls, values: dict[str, Any], path: Path, metadata: Mapping[str, Any]) -> None:
        """Change the section's `values` to suit an ONNX file, or raise an `InputError`."""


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


class Balances(Dataset):
    balance: float = setting(
        "Draw each class in proportion to its size to the power 1 − balance. 1 draws all alike.",
        ge=0,
        le=1,
        training_only=True,
    )


class HoldsOut(Dataset):
    holdout: float | Literal["auto"] = setting(
        "Share of the training data to validate on, if no validation data is given. "
        "auto takes about a tenth, but no more than scoring needs.",
        ge=0,
        lt=1,
    )
    folds: int | None = setting(
        "For cross-validation, cut the training data into this many disjoint parts, and hold out "
        "one of them in place of the share dataset.holdout.",
        ge=2,
    )
    fold: int = setting("Which of dataset.folds to hold out, counted from 0.", ge=0)

    @rule
    def fold_exists(self, config: Section) -> Iterator[str]:
        if self.fold and not self.folds:
            yield "dataset.fold: also give the number of parts, as in dataset.folds=5."
        elif self.folds and self.fold >= self.folds:
            yield f"dataset.fold={self.fold}: the folds are numbered from 0 to {self.folds - 1}."


class Generated(Dataset):
    num_samples: int = setting("Number of samples to generate.", ge=1)


class Dropout(Model):
    dropout: float = setting("Dropout probability.", ge=0, lt=1)


class Layers(Dropout):
    widths: list[int] = setting("Channels or units of each hidden layer.", ge=1)


class Checkpointing(Model):
    checkpointing: bool = setting(
        "Recompute activations in the backward pass, to save memory.", training_only=True
    )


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
