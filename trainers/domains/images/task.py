"""The base of the tasks on images: classification and recognition."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from torch.utils._pytree import tree_flatten, tree_unflatten
from torch.utils.data import IterableDataset, default_collate

from trainers.data.loader import Request, problem_of, read_batch
from trainers.data.protocols import (
    Damage,
    Indices,
    Samples,
    check_data_set,
    damage_of,
    is_built_in,
)
from trainers.data.splits import SplitDataset, training_split
from trainers.domains.images.alignment import describe_alignment
from trainers.domains.images.audit import Findings, compare_with_classes
from trainers.domains.images.dataset import (
    HasPreprocessing,
    Selection,
    are_images,
    class_names_of,
    image_grid,
    label_of,
    labels_of,
    num_classes_of,
)
from trainers.domains.images.decode import Preprocessing, is_image_name
from trainers.domains.images.files import EncodedImages
from trainers.domains.images.folder import ImageFolder, find_images, is_unread_photo
from trainers.domains.images.splits import ImageSplits
from trainers.errors import InputError
from trainers.evaluation import Evaluator
from trainers.module_state import forward_undone
from trainers.protocols import offers
from trainers.scored_task import ScoredTask
from trainers.seeds import globals_kept
from trainers.task import Graph, PredictEach, check_model, classes_fingerprint, evaluating

log = logging.getLogger(__name__)

Batch = Sequence[torch.Tensor]  # images and labels

#: The sides of the images with which a model that fails on small ones is tried again.
_USUAL_SIZES = (112, 224, 299)


class ImageTask(ScoredTask):
    """A task whose data set is a built-in one of images, or the user's own of (input, label).

    A user's input may also be a dict or a tuple of tensors, which the model gets as one argument.
    """

    def __init__(self, model: torch.nn.Module, dataset: Any) -> None:
        if not isinstance(dataset, SplitDataset):
            check_data_set(dataset)
        check_model(model)  # already here, since a subclass's constructor tries the model
        super().__init__(model, dataset)

    @cached_property
    def source(self) -> Any:
        """The training data, before any of it is held out."""
        return training_split(self.dataset)

    @cached_property
    def class_names(self) -> Sequence[str] | None:
        if isinstance(self.dataset, SplitDataset):
            return self.dataset.metadata["class_names"]
        names = class_names_of(self.dataset)
        if names is None or len(names) == self.num_classes:
            return names
        # The last classes may have no samples, but a name for each sample is something else.
        if len(names) < self.num_classes or len(set(names)) < len(names):
            raise InputError(
                f"dataset: `class_names` of {type(self.dataset).__name__} has {len(names)} names, "
                f"for {self.num_classes} classes. If it means something else, rename it."
            )
        return names

    @cached_property
    def num_classes(self) -> int:
        if isinstance(self.dataset, SplitDataset):
            return self.dataset.metadata["num_classes"]
        return num_classes_of(self.dataset)

    @cached_property
    def example(self) -> Any:
        """The inputs of a batch of two."""
        if not isinstance(self.dataset, SplitDataset):
            return _example_of(self.dataset)
        shape = self.dataset.metadata["input_shape"]
        if shape is None:
            raise LookupError("The run has saved no shape, since its inputs aren't single tensors.")
        return torch.randint(256, (2, *shape), dtype=torch.uint8, generator=torch.Generator())

    @property
    def input_shape(self) -> tuple[int, ...] | None:
        """The shape of one input, or None if it is not a single tensor."""
        return tuple(self.example.shape[1:]) if isinstance(self.example, torch.Tensor) else None

    def count(self, batch: Batch) -> int:
        return batch[1].shape[0]

    def describe_data(self) -> dict[str, str]:
        rows = super().describe_data()
        if not are_images(self.example):
            return rows
        channels, height, width = self.example.shape[1:]
        colors = "1 channel" if channels == 1 else f"{channels} channels"
        return {"images": f"{height} × {width} pixels, {colors}"} | rows

    def preview(self, batch: Batch) -> Image | None:
        return image_grid(batch[0]) if are_images(batch[0]) else None

    def run_model(self, inputs: Any) -> torch.Tensor:
        """Return the model's vector for each input, and refuse any other kind of output."""
        outputs = self.model(inputs)
        if not isinstance(outputs, torch.Tensor):
            keys = f" with {', '.join(map(str, outputs))}" if isinstance(outputs, Mapping) else ""
            raise InputError(
                f"model: this task needs one tensor, with a vector for each input, but the model "
                f"returned a {type(outputs).__name__}{keys}. Wrap it in a module whose forward "
                "returns the part to use, or write a task of your own."
            )
        return outputs

    def output_width(self) -> int:
        """Return the length of the model's vector for one input, by trying the model."""
        inputs = scaled(self.example)
        with forward_undone(self.model), evaluating(self):
            try:
                shape = self.run_model(inputs).shape
            except InputError:
                raise
            except Exception as error:
                self._explain_failure(inputs, error)
                raise
        if len(shape) != 2:
            raise InputError(
                f"model: this task needs one vector per image, but for 2 images the model "
                f"gave shape {tuple(shape)}. End it with a flatten and a linear layer."
            )
        return shape[1]

    def _explain_failure(self, inputs: Any, error: Exception) -> None:
        """Refuse inputs that don't suit the model. A fault in the model keeps its traceback."""
        if not isinstance(inputs, torch.Tensor):
            reason = f"{type(error).__name__}: {error}".splitlines()[0]
            raise InputError(
                f"model: each input of {type(self.dataset).__name__} is a {type(inputs).__name__}, "
                f"which the model gets as its one argument, and it failed with {reason}. Let its "
                "forward take that, or let the data set give (tensor, label)."
            ) from error
        sides = _USUAL_SIZES if are_images(inputs) else ()
        for side in sides:
            larger = inputs.new_zeros(*inputs.shape[:2], side, side)
            if side > min(inputs.shape[2:]) and self._takes(larger):
                key = "dataset.image_size" if is_built_in(self.dataset) else "dataset"
                size = "×".join(map(str, inputs.shape[2:]))
                raise InputError(
                    f"{key}: {size} is too small for this model, which takes {side}×{side}."
                ) from error
        error.add_note(f"The model was given two inputs, as {inputs.dtype} {tuple(inputs.shape)}.")

    def _takes(self, inputs: torch.Tensor) -> bool:
        try:
            self.model(inputs)
        except Exception:
            return False
        return True

    def classes_fingerprint(self, count: int) -> str:
        return classes_fingerprint(count, self.class_names or type(self.dataset).__name__)

    def select(self, data: Samples, indices: Indices, labels: Indices) -> Selection:
        """Return some samples under these labels, in batches that the task's `collate` makes."""
        return Selection(data, indices, labels, self.collate)

    def without_damaged(self, data: Samples, labels: Indices) -> Selection:
        """Return the samples that can be read. If any may be skipped, each is tried first."""
        readable, damage = np.arange(len(data)), damage_of(self.dataset)
        if damage.allowed:
            problems = {i: problem for i in range(len(data)) if (problem := problem_of(data, i))}
            for problem in problems.values():
                damage.skip(problem)
            readable = np.delete(readable, list(problems))
        return self.select(data, readable, labels[readable])

    def labelled_outputs(
        self, path: Path, stream: PredictEach
    ) -> Iterator[tuple[str, str | None, Any]]:
        """Yield each image's name, its label if the files give one, and its entry of `predict`."""
        if not offers(self.dataset, HasPreprocessing):
            raise InputError(
                f"predict: only {type(self.dataset).__name__} knows how to prepare this run's "
                "inputs. Use launcher export, and feed the model yourself."
            )
        files = open_images(path, self.dataset.preprocessing, damage_of(self.dataset), self.dataset)
        readable = self.without_damaged(files, files.labels)
        names, labels = map(files.name, readable.indices), map(files.label, readable.indices)
        return zip(names, labels, stream(readable), strict=True)

    def audit(self, evaluator: Evaluator, scratch: Path) -> Findings:
        """Find the training images that look mislabelled. `scratch` takes a temporary file."""
        if isinstance(self.source, IterableDataset):
            raise InputError("dataset: audit needs a data set with __getitem__, and not a stream.")
        images = self.without_damaged(self.source, labels_of(self.source))
        log.info("Embedding %s images.", f"{len(images):,}")
        device = evaluator.loader.world.device
        with evaluating(self):
            batches = evaluator.outputs(images, lambda batch: self.model(scaled(batch[0])))
            cosines = compare_with_classes(batches, images.labels, device, scratch)
        # The names are the data's and not the run's, since the data may have been cleaned since.
        return Findings(images, class_names_of(self.source), cosines)

    def image_graph(self, function: Callable[..., Any], output: str, **about: Any) -> Graph:
        """Describe the export of `function`, which takes scaled inputs and gives `output`."""
        if offers(self.dataset, HasPreprocessing):
            scaling = {"layout": "NCHW", "dtype": "float32", "mean": 127.5, "std": 127.5}
            about["preprocessing"] = self.dataset.preprocessing.describe() | scaling
            if aligned_by := self.data_metadata.get("aligned_by"):
                alignment = describe_alignment(aligned_by, self.dataset.preprocessing)
                about["preprocessing"]["alignment"] = alignment
        if isinstance(self.example, torch.Tensor):
            return Graph(function, {"images": scaled(self.example)}, [output], about)
        tensors, structure = tree_flatten(self.example)
        if not all(isinstance(leaf, torch.Tensor) for leaf in tensors):
            raise InputError(
                "--out: ONNX takes only tensors, and this data set's inputs hold more."
            )
        names = [f"input_{number}" for number in range(len(tensors))]
        if isinstance(self.example, dict) and len(self.example) == len(tensors):
            names = [*map(str, self.example)]
        inputs = dict(zip(names, tensors, strict=True))
        return Graph(lambda *x: function(tree_unflatten(x, structure)), inputs, [output], about)


def scaled(inputs: Any) -> Any:
    """Return uint8 images as floats in [−1, 1], and any other inputs as they are."""
    if isinstance(inputs, torch.Tensor) and inputs.dtype == torch.uint8:
        return inputs.float().div_(127.5).sub_(1)
    return inputs


def open_images(
    path: Path,
    preprocessing: Preprocessing,
    damage: Damage,
    like: object = None,
    key: str = "dataset.val_path",
) -> EncodedImages:
    """Open one image, a folder, a list or a `.rec`, as `launcher predict` is given them.

    Args:
        path: The file or folder.
        preprocessing: How an image becomes the model's input.
        damage: Counts the records that are left out.
        like: The run's data set. A folder shares its extensions. A list may share its folder of
            images, and its packing.
        key: The setting that messages name.
    """
    try:
        images = _open_by_kind(path, preprocessing, damage, like, key)
    except OSError as error:
        raise InputError(f"Can't read {error.filename or path}: {error.strerror}.") from error
    if isinstance(like, ImageSplits):
        like.note_alignment(images, path)
    return images


def _open_by_kind(
    path: Path, preprocessing: Preprocessing, damage: Damage, like: object, key: str
) -> EncodedImages:
    # These load pyarrow, which training on a folder or on generated images doesn't need.
    from trainers.domains.images.image_list import ImageList
    from trainers.domains.images.recordio import Records, find_rec

    if path.suffix in (".rec", ".idx") or (path.is_dir() and any(path.glob("[!.]*.rec"))):
        return Records(find_rec(key, path), damage, preprocessing)
    if path.is_dir() or is_image_name(path.name) or is_unread_photo(path):
        extensions = like.extensions if isinstance(like, ImageFolder) else ()
        return find_images(path, preprocessing, extensions)
    if isinstance(like, ImageList):
        return like.open(key, path, "predict")
    lists = ImageList(path=str(path), align=like.align if isinstance(like, ImageSplits) else None)
    lists.preprocessing, lists.damage = preprocessing, damage
    return lists.open(key, path, "predict")


def _example_of(dataset: Samples) -> Any:
    """Return the inputs of a batch that has the data set's first sample twice."""

    def collate(samples: list[Any]) -> Any:
        name = type(dataset).__name__
        if not samples:
            raise InputError(f"dataset: {name} gave no samples.")
        label_of(samples[0], dataset)
        try:
            return default_collate(samples)
        except TypeError as error:
            raise InputError(
                f"dataset: {name} gave a {type(samples[0][0]).__name__} as an input, of which "
                "torch can't make a batch. Convert it to a tensor, as transforms.ToTensor does."
            ) from error

    # Reading seeds the global generators, from which the head's first weights are yet to be drawn.
    with globals_kept():
        return read_batch(dataset, Request(np.zeros(2, np.int64), None), collate)[0]
