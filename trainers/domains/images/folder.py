"""`dataset=image_folder`: a folder with a subfolder of images for each class."""

import os
import re
import shlex
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from trainers.data.file_sets import Listing
from trainers.data.labels import merge_labels
from trainers.data.ragged import ByteStrings
from trainers.data.splits import KEY_OF, SPLIT_NAMES, TRAINING
from trainers.domains.images.decode import FORMATS, IMAGE_SUFFIX, UNREAD_SUFFIX, Preprocessing
from trainers.domains.images.files import (
    Arrays,
    ImageFiles,
    ScanProgress,
    cached_scan,
    unchanged,
)
from trainers.domains.images.splits import ImageSplits
from trainers.errors import InputError

_LOOKS_PER_SUFFIX = 8  # how many files with another suffix are opened, to see if they are images
_MOST_SPLITS = 8  # a folder with more subfolders than this is not one of splits
# "eval" may mean either split. A folder's name only leads to a refusal, so here it can count.
_SPLIT_NAMES = SPLIT_NAMES | {"eval": "val", "evaluation": "val"}
#: Matches names such as `val`, `seg_train` and `test2017`.
_SPLIT_FOLDER = re.compile(
    rf"(?:.*[-_ ])?({'|'.join(_SPLIT_NAMES)})(?:[-_ ]?(?:set|data|split|images?|imgs?|\d+))?"
)


class ImageFolder(ImageSplits):
    """Images in a folder for each class. The classes are numbered in the order of their names."""

    option = "image_folder"

    def __init__(self, extensions: list[str] | None = None, **settings: Any) -> None:
        super().__init__(**settings)
        self.extensions = extensions or ()

    def open(self, key: str, path: Path) -> ImageFiles:
        scan = _Scan(path, self.extensions, self.exact_labels)
        try:
            found = cached_scan(path, scan.classes, scan.is_current, scan.settings)
        except OSError as error:
            raise InputError(f"{key}: can't list {error.filename}: {error.strerror}.") from error
        classes = _unpack_names(found["classes"])
        # Most images lie in further folders, as they would if each subfolder were a data set.
        is_nested = 2 * int(found["nested"]) > len(found["labels"])
        is_confirmed = self.confirms_classes
        if not self.legacy and (is_nested or not is_confirmed):
            _refuse_splits(key, path, classes, is_nested)
        if key == TRAINING and not self.legacy:
            _refuse_split_among_classes(path, classes)
        if len(classes) < (self.fewest_classes if key == TRAINING else 1):
            inner = f" Did you mean {path.joinpath(*classes)}?" if classes else ""
            raise InputError(
                f"{key}: {path} has {len(classes)} folder(s) with images. It needs one folder per "
                f"class, as in CLASS/image.jpg, and training needs at least two.{inner}"
            )
        if (stated := self.stated_classes(key)) not in (None, len(classes)):
            raise InputError(
                f"dataset.num_classes={stated}, but {path} has {len(classes)} classes. "
                "Set it to null, or check dataset.path."
            )
        if is_nested and key == TRAINING and not is_confirmed and not self.legacy:
            first = shlex.quote(f"{key}={path / classes[0]}")
            raise InputError(
                f"{key}: the folders in {path} hold further folders, so each may be a data set, "
                f"and not a class. To train on one, name it, as in {first}. "
                f"If they are the classes, add dataset.num_classes={len(classes)}."
            )
        names = ByteStrings(found["names"], found["bounds"])
        files = ImageFiles(path, names, found["labels"], self.preprocessing)
        files.class_names, files.pattern = classes, f"(?i).+/.+{scan.suffix}"
        return files


def find_images(
    path: Path, preprocessing: Preprocessing, extensions: Iterable[str] = ()
) -> ImageFiles:
    """Open one image, or all below a folder. If each lies in a subfolder, that is its class."""
    root, found = path.parent, [path.name]
    if path.is_dir():
        root, found = path, _Scan(path, extensions).images("")
    names = ByteStrings.of(map(os.fsencode, found))
    if not names:
        chosen = f" that match dataset.extensions=[{','.join(extensions)}]" if extensions else ""
        raise InputError(f"{path} holds no images{chosen}.")
    # The first part of each path keeps its slash, which tells a folder from a file.
    numbers: dict[bytes, int] = {}
    tops = (b"".join(names[index].partition(b"/")[:2]) for index in range(len(names)))
    labels = np.fromiter((numbers.setdefault(top, len(numbers)) for top in tops), np.int64)
    files = ImageFiles(root, names, labels, preprocessing)
    files.labelled = all(top.endswith(b"/") for top in numbers)
    files.class_names = [os.fsdecode(top[:-1]) for top in numbers]
    return files


class _Scan:
    """Lists the images below a folder, in sorted order."""

    def __init__(self, root: Path, extensions: Iterable[str] = (), exact: bool = False) -> None:
        chosen = "|".join(re.escape(each.lstrip("*.")) for each in extensions)
        self.suffix = rf"\.(?:{chosen})" if chosen else IMAGE_SUFFIX
        self.settings = (self.suffix, exact)
        self._exact, self._takes_all = exact, not chosen
        self._is_image = re.compile(rf"(?i){self.suffix}\Z").search
        self._root, self._progress = root, ScanProgress(root)
        self._listing, self._looked_at = Listing(root), Counter[str]()

    def classes(self) -> Arrays:
        """Return the images of all class folders with their labels, as arrays for the cache."""
        status, counts = os.stat(self._root), dict[str, int]()
        folders = [entry.name for entry in self._listing.entries("", status) if entry.is_dir()]
        # macOS stores accents decomposed, which must not change a class's number.
        folders.sort(key=lambda name: unicodedata.normalize("NFC", name))

        nested: list[int] = []  # how many images each folder has in several folders of its own

        def all_images() -> Iterator[bytes]:
            for done, folder in enumerate(folders):
                self._progress(done, len(folders), "folders")
                images = self.images(f"{folder}/", (status,))
                inner = [name.split("/")[1] for name in images if name.count("/") > 1]
                nested.append(len(inner) if len(set(inner)) > 1 else 0)
                for name in images:
                    counts[folder] = counts.get(folder, 0) + 1
                    yield os.fsencode(name)

        names = ByteStrings.of(all_images())
        merged = merge_labels(counts, self._root, self._exact)
        classes = [folder for folder in counts if merged[folder] == folder]
        numbers = {name: number for number, name in enumerate(classes)}
        labels = np.array([numbers[merged[folder]] for folder in counts], np.int64)
        return {
            "names": names.data,
            "bounds": names.bounds,
            "labels": labels.repeat(list(counts.values())),
            "nested": np.array(sum(nested)),
            "classes": _pack_names(classes),
            "folders": _pack_names(self._listing.stamps),
            "stamps": np.array(list(self._listing.stamps.values())),
        }

    def is_current(self, kept: Arrays) -> bool:
        folders = (os.path.join(self._root, name) for name in _unpack_names(kept["folders"]))
        return unchanged(folders, kept["stamps"])

    def images(self, folder: str, ancestors: tuple[os.stat_result, ...] = ()) -> list[str]:
        names = list(self._listing.files(folder, ancestors))
        images = list(filter(self._is_image, names))
        if self._takes_all and len(images) < len(names):
            # A raw photo, or one that was converted, may lie beside its JPEG.
            stems = {os.path.splitext(name)[0] for name in images}
            for name in names:
                if os.path.splitext(name)[0] not in stems:
                    self._refuse_photo(self._root / name)
        return images

    def _refuse_photo(self, file: Path) -> None:
        """Refuse a file that is not listed as an image but is one, so none is lost unnoticed."""
        if is_unread_photo(file):
            raise InputError(
                f"{file}: {file.suffix[1:].upper()} images can't be read. Convert them to JPEG or "
                "PNG under the same names, or move them out of the folder."
            )
        self._looked_at[file.suffix] += 1
        kind = _format_of(file) if self._looked_at[file.suffix] <= _LOOKS_PER_SUFFIX else None
        if kind:
            raise InputError(
                f"{file} is a {kind} image, but isn't named like one. Give such files the suffix "
                "of their format, or move them out of the folder."
            )


def is_unread_photo(file: Path) -> bool:
    """Return whether the suffix is that of an image format which can't be read, such as HEIC."""
    return bool(re.fullmatch(UNREAD_SUFFIX, file.suffix, re.IGNORECASE))


def _format_of(file: Path) -> str | None:
    with suppress(Exception):  # Pillow's parsers raise many kinds on other files
        if file.is_file():
            with Image.open(file, formats=FORMATS) as image:
                return image.format
    return None


def _refuse_splits(key: str, path: Path, folders: list[str], is_nested: bool) -> None:
    """Refuse a folder whose few subfolders are named like splits, and say how to give those."""
    found = [(_SPLIT_FOLDER.fullmatch(name.lower()), name) for name in folders[:_MOST_SPLITS]]
    splits = [(_SPLIT_NAMES[match[1]], name) for match, name in found if match]
    if len(splits) > 1 and len(folders) <= _MOST_SPLITS:
        keys = {KEY_OF[split]: path / name for split, name in splits}
        confirm = "rename them" if is_nested else f"add dataset.num_classes={len(folders)}"
        raise InputError(
            f"{key}: the folders in {path} are splits ({', '.join(folders)}), not classes. Name "
            f"each one: {' '.join(sorted(shlex.quote(f'{k}={x}') for k, x in keys.items()))}. "
            f"If they are classes, {confirm}."
        )


def _refuse_split_among_classes(path: Path, classes: list[str]) -> None:
    """Refuse a folder such as `val` that lies beside the classes, and holds them again."""
    for name in classes:
        if name.lower() in _SPLIT_NAMES and set(os.listdir(path / name)).intersection(classes):
            raise InputError(
                f"{TRAINING}: {path / name} has folders of the classes beside it, so it is a "
                f"split, and would be trained on as one more class. Move it out of {path}."
            )


def _pack_names(names: Iterable[str]) -> NDArray[np.uint8]:
    return np.frombuffer(os.fsencode("\0".join([*names, ""])), np.uint8)


def _unpack_names(joined: NDArray[np.uint8]) -> list[str]:
    return os.fsdecode(joined.tobytes()).split("\0")[:-1]
