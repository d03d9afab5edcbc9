"""`ImageSplits`, the base of the data sets that read image files: folders, lists and RecordIO."""

import copy
import hashlib
import logging
import math
import pkgutil
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainers.data.file_sets import FileSet
from trainers.data.protocols import Indices, Share
from trainers.data.splits import KEY_OF, TRAINING, SplitDataset, file_sets_of, overlap_error
from trainers.domains.images.augment import Augment, Transform
from trainers.domains.images.decode import Preprocessing, Range, Unreadable, image_shape
from trainers.domains.images.files import EncodedImages
from trainers.domains.images.joined import JoinedImages, data_set_name
from trainers.domains.images.schema import ImageTask
from trainers.errors import InputError

log = logging.getLogger(__name__)

_COMPARED_IMAGES = 5000  # the most that are read to find copies
#: The subclass for each option in conf/dataset. Two of them load pyarrow, and so are only named.
_READERS = {
    "image_folder": "trainers.domains.images.folder.ImageFolder",
    "image_list": "trainers.domains.images.image_list.ImageList",
    "recordio": "trainers.domains.images.recordio.RecordIO",
}


class ImageSplits(SplitDataset[EncodedImages]):
    """The training, validation and test images of a data set. Subclasses write `open`.

    If `path` is a list, each of its paths is read by a data set of its own, and those are joined.
    """

    #: The name of the option in conf/dataset.
    option = ""
    #: The least number of classes to train on. One of several data sets may have fewer.
    fewest_classes = 2

    def __init__(
        self,
        path: str | Sequence[str],
        val_path: str | None = None,
        test_path: str | None = None,
        num_classes: int | None = None,
        image_size: int | Sequence[int] = 112,
        channels: int = 3,
        center_crop: float | None = None,
        pixel_range: Range | None = None,
        holdout: Share = 0,
        max_damaged: int = 0,
        augment: dict[str, Any] | None = None,
        transform: Any = None,
        exact_labels: bool = False,
        align: bool | None = None,
        balance: float = 0,
    ) -> None:
        self._several = [] if isinstance(path, str | Path) else list(path)
        first: Any = self._several[0] if self._several else path
        super().__init__((first, val_path, test_path), max_damaged)
        self.align, self.balance = align, balance
        #: Whether `dataset.num_classes` is given, which says that subfolders are classes.
        self.confirms_classes = num_classes is not None
        self._stated_classes, self.exact_labels = num_classes, exact_labels
        shape = image_shape(channels, image_size)
        self.preprocessing = Preprocessing(shape, center_crop, pixel_range)
        self._transform = Transform.of(transform)
        self.holdout, self.augment = holdout, Augment(**augment or {})

    def source(self, split: str) -> Path | None:
        if self.paths[split] or not self._several:
            return super().source(split)
        return next(filter(None, (part.source(split) for part in self._parts())), None)

    def _reader(self, option: str, path: Path) -> "ImageSplits":
        """Return a data set of the kind `option` at this path, with this one's way of reading."""
        if option == self.option:
            other = copy.copy(self)
            for name in ("train", "val", "test", "metadata", "_splits_in_training_table"):
                vars(other).pop(name, None)
            other.paths = {"train": str(path), "val": None, "test": None}
            other._several, other._stated_classes = [], None
        else:
            other = pkgutil.resolve_name(_READERS[option])(
                path=str(path), exact_labels=self.exact_labels
            )
            other.preprocessing, other.damage = self.preprocessing, self.damage
            other.align, other.confirms_classes = self.align, self.confirms_classes
        return other

    def note_alignment(self, images: EncodedImages, path: Path) -> None:
        """Warn if the model is trained on aligned images, and these aren't aligned that way."""
        # Metadata that isn't there yet would open the training data, which may be gone.
        aligned_by = vars(self).get("metadata", {}).get("aligned_by")
        if aligned_by and not images.aligned_by:
            log.warning(
                f"The training images are cut out by their {aligned_by}, but those of {path} are "
                "used whole. Unless they are such crops already, give a list with those columns."
            )
        elif aligned_by and images.aligned_by != aligned_by:
            log.warning(
                f"The training images are cut out by their {aligned_by}, but those of {path} by "
                f"their {images.aligned_by}, so they will match less well. Give the same columns."
            )

    def files_of(self, split: str) -> list[FileSet]:
        return file_sets_of(self.split(split))

    def refuse_overlap(self, key: str, split: str) -> None:
        """Refuse images that are stored where training images are, and warn of copies."""
        scored = self.split(split)
        assert scored is not None
        places, sizes = scored.storage().T
        trained_places, trained_sizes = self._training_storage.T
        same = np.flatnonzero(np.isin(places, trained_places) & (places != -1))
        if len(same):
            raise overlap_error(
                key,
                f"{len(same):,} of its {len(scored):,} images are training images, such as "
                f"{scored.place(int(same[0]))}.",
            )
        # Only images of equal size are read, and of a large set only some of those.
        alike = np.flatnonzero(np.isin(trained_sizes, sizes))
        alike = alike[:: max(1, math.ceil(len(alike) / _COMPARED_IMAGES))]
        trained = set(_digests(self.train, alike).values())
        candidates = np.flatnonzero(np.isin(sizes, trained_sizes[alike]))[:_COMPARED_IMAGES]
        digests = _digests(scored, candidates)
        copies = [index for index, digest in digests.items() if digest in trained]
        if copies:
            log.warning(
                f"{key}: at least {len(copies)} of its {len(scored)} images are copies of training "
                f"images, such as {scored.place(copies[0])}. Its scores are too good, unless you "
                "remove those."
            )

    def describe_inputs(
        self, shape: Sequence[int | None] | None, given: Collection[str]
    ) -> dict[str, Any]:
        """Resize the images for a model from a file, and return the metadata of its inputs.

        Args:
            shape: The channels, height and width that the file states, with None for any.
            given: The keys that the user has set. Those sizes stay, even if they don't fit.
        """
        if shape:
            keys = ("dataset.channels", "dataset.image_size", "dataset.image_size")
            channels, height, width = (
                configured if size is None or key in given else size
                for key, size, configured in zip(keys, shape, self.preprocessing.shape, strict=True)
            )
            if channels not in (1, 3):
                raise InputError(f"model: it takes {channels} channels, and images have 1 or 3.")
            self.preprocessing = replace(self.preprocessing, shape=(channels, height, width))
        channels, height, width = self.preprocessing.shape
        log.info("Images are resized to %d×%d, with %d channel(s).", height, width, channels)
        return {"input_shape": self.preprocessing.shape}

    def describe_classes(self, count: int | None, split: str) -> dict[str, Any]:
        """Return the data's classes if there are `count` of them, or else classes without names."""
        data = self.train if self.paths["train"] else self.split(split)
        if data is not None and count in (None, data.num_classes):
            return {"num_classes": data.num_classes, "class_names": data.class_names}
        return {"num_classes": count, "class_names": None} if count else {}

    def stated_classes(self, key: str) -> int | None:
        """Return `dataset.num_classes` for the training split. Others may have other classes."""
        return self._stated_classes if key == TRAINING else None

    @cached_property
    def metadata(self) -> dict[str, Any]:
        metadata = {
            "input_shape": self.preprocessing.shape,
            "num_classes": self.train.num_classes,
            "class_names": self.train.class_names,
        }
        return metadata | ({"aligned_by": self.train.aligned_by} if self.train.aligned_by else {})

    @cached_property
    def train(self) -> EncodedImages:
        images = self._joined("train") if self._several else super().train
        images.augment, images.transform = self.augment, self._transform
        return images

    @cached_property
    def val(self) -> EncodedImages | None:
        return self._scored("val")

    @cached_property
    def test(self) -> EncodedImages | None:
        return self._scored("test")

    def _scored(self, split: str) -> EncodedImages | None:
        path = self.source(split)
        if path is None:
            return None
        if self._several and not self.paths[split]:
            return self._joined(split)
        images = self.open(KEY_OF[split], path)
        self.note_alignment(images, path)
        return images

    def _parts(self) -> list["ImageSplits"]:
        """Return a data set for each path. A folder is read as `dataset=` says, if it can be."""
        parts = []
        for path in map(Path, self._several):
            options = ImageTask.readers_for(path)
            if self.option in options:
                options = [self.option]
            if len(options) > 1:
                raise InputError(
                    f"{TRAINING}: {path} can be read as {' or as '.join(options)}. Name its list "
                    "or its .rec file, or set dataset=image_folder for its subfolders."
                )
            part = self._reader(options[0], path)
            part.fewest_classes = 1
            parts.append(part)
        return parts

    def _joined(self, split: str) -> EncodedImages:
        if self.shares_classes is None:
            raise InputError(
                f"{TRAINING}: the task doesn't say whether a label means the same class in all of "
                "these data sets. Give its class the attribute shares_classes = True or False."
            )
        names = (data_set_name(Path(path)) for path in self._several)
        opened = zip(names, (part.split(split) for part in self._parts()), strict=True)
        parts = [(name, images) for name, images in opened if images is not None]
        joined = JoinedImages(parts, self.shares_classes, self.exact_labels)
        count, stated = joined.num_classes, self._stated_classes
        if split == "train" and stated not in (None, count):
            raise InputError(
                f"dataset.num_classes={stated}, but the data sets have {count} classes together. "
                "Set it to null, or check dataset.path."
            )
        if split == "train" and count < self.fewest_classes:
            raise InputError(f"{TRAINING}: these have one class together, and training needs two.")
        return joined

    @cached_property
    def _training_storage(self) -> NDArray[np.int64]:
        return self.train.storage()


def _digests(images: EncodedImages, indices: Indices) -> dict[int, bytes]:
    digests = {}
    for index in indices.tolist():
        with suppress(Unreadable):  # it is reported when it is used
            digests[index] = hashlib.sha256(images.encoded(index)).digest()
    return digests
