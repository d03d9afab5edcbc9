"""What the training loop needs to know about a problem."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from PIL.Image import Image
from torch import nn
from torch.utils._pytree import tree_leaves
from torch.utils.data import default_collate

from trainers.data.loader import Samples
from trainers.data.splits import training_split
from trainers.errors import InputError
from trainers.export.graph import Graph

Infer = Callable[[Samples], Any]
Stream = Callable[[Samples], Iterator[Any]]
Scores = Mapping[str, float | Image]
Row = Mapping[str, Any]
#: A task that names `build_model` in place of `model` can offer the model more arguments.
BuildModel = Callable[..., Any]


class Task(nn.Module):
    """A model, its training data, a loss and scores. Only `forward` must be written.

    The loop supplies devices, precision, accumulation, checkpoints and logging. It also steps
    and saves any `PartialFC` that is an attribute of the task.
    """

    #: The score that ranks runs, and whether its "max" or its "min" is best.
    objective: tuple[str, str] = ("train/loss", "min")
    #: Prefixes of the saved weights that suit only these classes. For the built-in tasks.
    class_weights: tuple[str, ...] = ("task.classifier.",)

    def __init__(self, model: nn.Module, dataset: Any) -> None:
        super().__init__()
        self.model, self.dataset = model, dataset

    @cached_property
    def train_data(self) -> Samples:
        """The data set, unless something else is assigned. Only training asks for it."""
        return training_split(self.dataset)

    def forward(self, batch: Any) -> torch.Tensor | Mapping[str, torch.Tensor]:
        """The batch's mean loss, or a mapping of "loss" and other means to log."""
        raise NotImplementedError

    def evaluate(self, split: str, infer: Infer) -> Scores:
        """Numbers and pictures for the split "val" or "test"; none if there is no such data.

        `infer(data)` runs `predict` on every sample exactly once, shared among the devices, and
        returns the joined outputs in order, on the CPU.
        """
        return {}

    def predict(self, batch: Any) -> Any:
        """A tensor or list with an entry per sample, or a tuple or dict of those."""
        raise NotImplementedError

    def predict_file(self, path: Path, stream: Stream) -> Iterable[Row]:
        """For `launcher predict`: rows of column name to text, number or tensor.

        `stream(data)` yields each sample's entry of `predict`, in order, a batch at a time.
        """
        raise InputError(f"predict: give {type(self).__name__} a predict_file method.")

    def collate(self, samples: list[Any]) -> Any:
        """Join samples into tuples, lists and dicts of tensors, or into an object with `to`."""
        return default_collate(samples)

    def count(self, batch: Any) -> int:
        """How many things the loss is a mean over, such as samples or tokens."""
        for leaf in tree_leaves(dict(batch) if isinstance(batch, Mapping) else batch):
            if isinstance(leaf, torch.Tensor):
                return len(leaf)
        raise InputError(f"task: its batches hold no tensor. Give {type(self).__name__} a count.")

    def begin_step(self, batches: Sequence[Any]) -> None:
        """See a step's micro-batches, still on the CPU, before the first `forward`."""

    def preview(self, batch: Any) -> Image | None:
        """A picture of a training batch, for the dashboard."""
        return None

    def fingerprint(self) -> dict[str, str]:
        """Names for the data in use. A run resumes only while they stay the same.

        The entry "classes" also decides whether `weights=` may load a head, or `self.classifier`.
        """
        return {"training data": fingerprint_of(self.train_data)}

    def save_files(self, folder: Path) -> None:
        """Write what using the weights takes, such as a tokenizer, into a new run's folder.

        Under `eval`, `predict` and `export`, a constructor that names `run_folder` gets it back.
        """

    def graph(self) -> Graph | None:
        """What `launcher export` writes as ONNX. For the built-in tasks: this is not public."""
        return None


def fingerprint_of(data: Samples) -> str:
    content = f", hash {data.fingerprint()[:16]}" if hasattr(data, "fingerprint") else ""
    return f"{len(data)} samples{content}"


def classes_fingerprint(count: int, names: object) -> str:
    return f"{count}, hash {digest(ascii(names).encode())}"


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
