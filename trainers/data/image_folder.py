"""A folder with one subfolder of images per class."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from trainers.data.augment import Augment
from trainers.data.decode import is_image_name
from trainers.data.image_files import ImageFiles
from trainers.data.images import Shape
from trainers.errors import InputError


class ImageFolder(ImageFiles):
    def __init__(
        self,
        path: str,
        val_path: str | None,
        test_path: str | None,
        num_classes: int | None,
        image_size: int,
        channels: int,
        holdout: float,
        augment: dict[str, Any],
    ) -> None:
        shape = (channels, image_size, image_size)
        classes = _scan("dataset.path", path)
        super().__init__(Path(path), *_flatten(classes), shape)
        if num_classes not in (None, self.num_classes):
            raise InputError(
                f"dataset.num_classes={num_classes}, but {path} has {self.num_classes} folders "
                "with images. Leave dataset.num_classes out, or check dataset.path."
            )
        self.class_names = list(classes)
        self.holdout, self.augment = holdout, Augment(**augment)
        self.val = _open("dataset.val_path", val_path, shape)
        self.test = _open("dataset.test_path", test_path, shape)


def _open(key: str, path: str | None, shape: Shape) -> ImageFiles | None:
    return ImageFiles(Path(path), *_flatten(_scan(key, path)), shape) if path else None


def _flatten(classes: dict[str, list[str]]) -> tuple[list[str], Any]:
    labels = np.arange(len(classes)).repeat([len(files) for files in classes.values()])
    return [file for files in classes.values() for file in files], labels


def _scan(key: str, root: str) -> dict[str, list[str]]:
    """The images of each class that has any, relative to `root`, in sorted order."""
    try:
        folders = [entry.name for entry in _visible_entries(root) if entry.is_dir()]
        found = {
            name: list(_images_below(root, name, {os.path.realpath(root)})) for name in folders
        }
    except OSError as error:
        raise InputError(f"{key}: can't list {error.filename}: {error.strerror}.") from error
    classes = {name: files for name, files in found.items() if files}
    if len(classes) < 2:
        inner = f" Did you mean {os.path.join(root, *classes)}?" if classes else ""
        raise InputError(
            f"{key}: {root} has {len(classes)} folder(s) with images. It needs one folder per "
            f"class, as in CLASS/image.jpg, and at least two.{inner}"
        )
    return classes


def _images_below(root: str, folder: str, ancestors: set[str]) -> Iterator[str]:
    real = os.path.realpath(os.path.join(root, folder))
    if real in ancestors:  # a link back up the tree
        return
    for entry in _visible_entries(real):
        if entry.is_dir():
            yield from _images_below(root, f"{folder}/{entry.name}", ancestors | {real})
        elif is_image_name(entry.name):
            yield f"{folder}/{entry.name}"


def _visible_entries(folder: str) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        visible = [entry for entry in entries if not entry.name.startswith((".", "@eaDir"))]
    return sorted(visible, key=lambda entry: entry.name)
