"""`Task`: what the training loop needs to know about a problem.

Below the class are the functions that switch a task between training and eval mode, and those that
describe data for its `fingerprint`.
"""

import hashlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.utils.data import default_collate

from trainers.data.protocols import HasFingerprint, Samples, length_of
from trainers.data.splits import SplitDataset, training_split
from trainers.errors import InputError
from trainers.monitor.values import Loggable
from trainers.protocols import offers

if TYPE_CHECKING:
    from PIL.Image import Image

Infer = Callable[[Samples], Any]
PredictEach = Callable[[Samples], Iterator[Any]]
Scores = Mapping[str, Loggable]
Row = Mapping[str, Any]
CenterNames = Sequence[str] | Sequence[int]
#: A task that names `build_model` in place of `model` can offer the model more arguments.
BuildModel = Callable[..., Any]


@dataclass(frozen=True)
class Graph:
    """What `launcher export` writes as ONNX. `Task.graph` returns one.

    Args:
        function: Maps the inputs, in their order, to a tensor or a tuple of them.
        inputs: An example of each input by name, with a batch of two or more. The first size of
            each is the batch size, which is left free.
        outputs: A name for each output.
        about: The file's metadata, as JSON values: how to prepare inputs and read outputs.
        free_axes: Other sizes to leave free, such as `{"input_ids": {1: "tokens"}}`.

    Example::

        def graph(self):
            return Graph(self.model.decoder, {"codes": torch.randn(2, 16)}, ["images"])
    """

    function: Callable[..., Any]
    inputs: Mapping[str, torch.Tensor]
    outputs: Sequence[str]
    about: Mapping[str, Any] = field(default_factory=dict)
    free_axes: Mapping[str, Mapping[int, str]] = field(default_factory=dict)


class Task(nn.Module):
    """A model, its training data, a loss and scores. Only `forward` must be written.

    The loop supplies devices, precision, accumulation, checkpoints and logging. It also steps
    and saves any `PartialFC` that is an attribute of the task.

    Args:
        model: The network that the config's `model` describes.
        dataset: The data that the config's `dataset` describes. `trainers.data.protocols` lists
            what it may offer besides `__len__` and `__getitem__`.

    Attributes:
        objective: The name of the score that ranks runs, and "max" or "min".
        shown_scores: The scores that the console shows beside the objective, named as `evaluate`
            names them. By default it shows the first few. The run's files have them all.
        score_modes: "max" or "min" for other scores, by globs of the last part of their names, as
            in `{"ppl": "min"}`. These can then be the objective without an `objective.mode`.
        alternates: Globs of modules that take turns, a step each, as a GAN's two do. The others
            get no gradient in that step.
        turn: The entry of `alternates` that this step trains.
        max_eval_samples: The value of `eval.max_samples`, during training.
        samples_per_batch: The number of samples that the loader draws for a training micro-batch.
        keeps_heads: Whether the task needs the centers of its `PartialFC` to score or predict. They
            are then part of the run's `model.safetensors`. Unset it if only the loss uses them.
        shares_classes: Whether a label means the same class in all data sets of
            `dataset.path=[A,B]`. Set it on the class, since the data is read before it is built.
        train_data: The samples to train on. By default this is `dataset`.

    Example::

        class Regression(Task):
            def forward(self, batch):
                inputs, targets = batch
                return F.mse_loss(self.model(inputs), targets)
    """

    #: The score that ranks runs, and whether its "max" or its "min" is best.
    objective: tuple[str, str] = ("train/loss", "min")
    shown_scores: Sequence[str] = ()
    score_modes: Mapping[str, str] = {}
    alternates: Sequence[str] = ()
    turn: str
    max_eval_samples: int | None = None
    samples_per_batch: int = 1
    keeps_heads: bool = True
    shares_classes: bool | None = None
    #: Prefixes of the weights that `weights=` skips if the data's classes differ. Not public.
    class_weights: tuple[str, ...] = ("task.classifier.",)

    def __init__(self, model: nn.Module, dataset: Any) -> None:
        super().__init__()
        self.model, self.dataset = model, dataset

    @cached_property
    def data_metadata(self) -> Mapping[str, Any]:
        """What a run saves of its training data, to be built again without it. Not public."""
        return self.dataset.metadata if isinstance(self.dataset, SplitDataset) else {}

    @cached_property
    def train_data(self) -> Samples:
        """The data set, unless something else is assigned. Only training asks for it."""
        return training_split(self.dataset)

    def forward(self, batch: Any) -> torch.Tensor | Mapping[str, torch.Tensor]:
        """Compute the training loss of one micro-batch, under autocast.

        Args:
            batch: What `collate` returned, moved to the device.

        Returns:
            The mean loss as a scalar tensor, or a mapping of "loss" and other means to log.
        """
        raise NotImplementedError

    def evaluate(self, split: str, infer: Infer) -> Scores:
        """Score the model. Every rank calls this, in eval mode and without gradients.

        Args:
            split: "val" or "test".
            infer: `infer(data)` runs `predict` on every sample exactly once, shared among the
                devices, and returns the joined outputs in order, on the CPU. With
                `max_eval_samples`, it stops after the batches that hold that many. Tensors whose
                shapes differ from batch to batch come as a list, with one tensor for each sample.

        Returns:
            Numbers and PIL images by name, or nothing if there is no data for this split.
        """
        return {}

    def predict(self, batch: Any) -> Any:
        """Compute the outputs that `evaluate` and `predict_file` work from.

        Args:
            batch: What `collate` returned, moved to the device.

        Returns:
            A tensor or list with an entry per sample, or a tuple or dict of those.
        """
        raise NotImplementedError

    def predict_file(self, path: Path, stream: PredictEach) -> Iterable[Row]:
        """Produce the rows that `launcher predict` writes.

        Args:
            path: The file or folder that was given as the command's input.
            stream: `stream(data)` yields each sample's entry of `predict`, in order.

        Returns:
            For each row, a mapping from column name to text, a number or a tensor.
        """
        raise InputError(f"predict: give {type(self).__name__} a predict_file method.")

    def collate(self, samples: list[Any]) -> Any:
        """Join samples into a batch. This may run in a loader worker.

        Args:
            samples: What the data set returned for each index of the batch.

        Returns:
            Tuples, lists and dicts of tensors, or an object with a method `to(device)`.
        """
        return default_collate(samples)

    def count(self, batch: Any) -> int:
        """Give a micro-batch's weight in the step's loss.

        Args:
            batch: What `collate` returned, still on the CPU.

        Returns:
            How many things the loss is a mean over, such as samples or tokens. By default this
            is the number of samples that were given to `collate`. A batch with 0 weighs nothing,
            even if its loss is NaN.
        """
        return self.samples_per_batch

    def begin_step(self, batches: Sequence[Any]) -> None:
        """Prepare for a step, before its first `forward`.

        Args:
            batches: This rank's micro-batches for the step, still on the CPU.
        """

    def preview(self, batch: Any) -> "Image | None":
        """Draw the run's first training batch for the dashboard.

        Args:
            batch: What `collate` returned, still on the CPU.

        Returns:
            A PIL image, or None to show nothing.
        """
        return None

    def fingerprint(self) -> dict[str, str]:
        """Describe the data in use. A run resumes only while the description stays the same.

        Returns:
            Short texts by name, such as a hash under "training data". The entry "classes" also
            decides whether `weights=` may load a head, or `self.classifier`.
        """
        return {"training data": fingerprint_of(self.train_data)}

    def center_names(self, head: str) -> CenterNames | None:
        """Name the classes of a `PartialFC`, so that `weights=` and `export` can tell them apart.

        Args:
            head: The name of the task's attribute that holds it.

        Returns:
            A distinct name or id for each of its classes in order, or None if they have none.
        """
        return None

    def save_files(self, folder: Path) -> None:
        """Keep the files that are needed to use the weights, such as a tokenizer.

        Args:
            folder: The new run's folder. Under `eval`, `predict` and `export`, a constructor
                that has an argument `run_folder` is given it.
        """

    def inference_model(self) -> nn.Module:
        """Give the module that `launcher.load_model` returns, and that `launcher export` writes.

        Returns:
            A module that takes the same inputs as `self.model`. By default it is `self.model`.
        """
        return self.model

    def graph(self) -> Graph | None:
        """Describe what `launcher export` writes as ONNX, where the default doesn't suit.

        Returns:
            A `Graph`, or None to export `inference_model()` with the inputs that `predict`, or
            else `forward`, gives the model.
        """
        return None


def check_model(model: object) -> None:
    """Refuse a model that is no module, such as a pair of a network and its transform."""
    if not isinstance(model, nn.Module):
        raise InputError(
            f"model: expected an nn.Module, but got a {type(model).__name__}. Let model._target_ "
            "name a class or a function that returns only the network."
        )


def score_mode(task: Task, metric: str) -> str | None:
    """Return whether the "max" or the "min" of a metric is best, or None if the task doesn't say.

    Only the last part of the name counts, so `val/f1` and `test/hard/f1` have the same mode.
    """
    score = metric.rpartition("/")[2]
    objective, objective_mode = task.objective
    for mode in (objective_mode, *task.score_modes.values()):
        if mode not in ("max", "min"):
            raise InputError(
                f"task: {type(task).__name__} has the mode {mode!r} in its objective or "
                'score_modes. Write "max" or "min".'
            )
    if score == objective.rpartition("/")[2]:
        return objective_mode
    for glob, mode in task.score_modes.items():
        if fnmatchcase(score, glob):
            return mode
    return "min" if score == "loss" else None


def names_in_eval_mode(module: nn.Module) -> list[str]:
    """Return the names of the parts that are in eval mode."""
    return [name for name, part in module.named_modules() if not part.training]


def set_modes(module: nn.Module, eval_names: Collection[str]) -> None:
    """Put the named parts in eval mode, and all others in training mode."""
    eval_names = set(eval_names)
    # Outer parts come first, since `train` also sets the mode of all that a part holds.
    for name, part in module.named_modules():
        training = name not in eval_names
        if part is module or part.training != training:
            part.train(training)


def enter_training_mode(task: nn.Module, model: nn.Module) -> None:
    """Call `task.train()`, as a plain loop does before its first step.

    A part that was built in eval mode stays in it, as a teacher should, unless it lies in the
    model and has parameters to train.
    """
    of_model = set(model.modules())
    kept_in_eval_mode: list[nn.Module] = []

    def find_parts_in_eval_mode(module: nn.Module) -> None:
        for part in module.children():
            if part.training:
                find_parts_in_eval_mode(part)
            elif part not in of_model or not any(p.requires_grad for p in part.parameters()):
                kept_in_eval_mode.append(part)

    find_parts_in_eval_mode(task)
    task.train()
    for part in kept_in_eval_mode:
        part.eval()


@contextmanager
def evaluating(task: Task) -> Iterator[None]:
    """Put the task in eval mode, without gradients, for the length of the block."""
    before = names_in_eval_mode(task)
    task.eval()
    # A plain loop calls `model.eval()`, whereas `task.eval()` only reaches the model's `train`.
    for part in task.children():
        if type(part).eval is not nn.Module.eval:
            part.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        set_modes(task, before)


def fingerprint_of(data: Samples) -> str:
    """Return the data's size as text, with a hash of its content if it offers one."""
    content = f", hash {data.fingerprint()[:16]}" if offers(data, HasFingerprint) else ""
    return f"{'a stream of' if (size := length_of(data)) is None else size} samples{content}"


def classes_fingerprint(count: int, names: object) -> str:
    """Return the number of classes as text, with a hash of their names."""
    return f"{count}, hash {digest(ascii(names).encode())}"


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
