"""`dataset=image_list`: images that a table lists with their labels.

`Table` reads the rows. What is particular here is finding the columns of the paths and the labels,
since the lists of PLSC, PaddleClas and im2rec have no header, and don't quote their paths.
"""

import logging
import os
import re
from array import array
from collections.abc import Collection, Iterable
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from trainers.data.delimited import PADDING, place, quoted, to_numpy
from trainers.data.labels import label_key, merge_labels, refuse_lists
from trainers.data.protocols import Indices
from trainers.data.ragged import ByteStrings
from trainers.data.splits import SPLIT_OF, TRAINING, existing
from trainers.data.tables import Cells, Table, folded, lines_by_split, lines_of_others
from trainers.domains.images.alignment import Regions
from trainers.domains.images.decode import IMAGE_SUFFIX, UNREAD_SUFFIX, Preprocessing, Unreadable
from trainers.domains.images.files import ImageFiles, Numbering, ScanProgress
from trainers.domains.images.list_regions import RegionColumns, refuse_unknown_coordinates
from trainers.domains.images.pickles import as_bytes, load_plain
from trainers.domains.images.splits import ImageSplits
from trainers.errors import InputError
from trainers.seeds import derive

log = logging.getLogger(__name__)

_FILES_TO_FIND_THE_FOLDER = 32
_FILES_LOOKED_FOR = 1024

ListPurpose = Literal["train", "score", "predict"]
_EXPECTED = "expected a path and then a label, which is a whole number from 0 or a name"

SEPARATORS = "\t;|, "
_LABEL_NAMES = ("label", "labels", "class", "class_name", "class_id", "target", "identity")
_INDEX_NAMES = ("", "index", "idx", "unnamed: 0")
_PATH_NAMES = ("path", "filepath", "file_path", "image_path", "filename", "file_name", "image")
ends_like_an_image = re.compile(rf'(?i)({IMAGE_SUFFIX}|{UNREAD_SUFFIX})"?$').search


class Listed(NamedTuple):
    """Each row's path, label and line, and perhaps its landmarks or box."""

    names: ByteStrings
    labels: Indices
    lines: np.ndarray
    classes: list[str] | None  # None if the labels are numbers, and empty if there are none
    regions: Regions | None = None


class ListedImages(ImageFiles):
    """The images of one list."""

    def __init__(
        self, file: Path, listed: Listed, packed: bool, preprocessing: Preprocessing
    ) -> None:
        self.numbering = Numbering.of(file, listed.labels)
        super().__init__(file.parent, listed.names, self.numbering.labels(), preprocessing)
        self.class_names = listed.classes or self.numbering.class_names()
        self.labelled, self.is_numbered = listed.classes != [], listed.classes is None
        self.table, self._lines, self._packed = file, listed.lines, packed
        self._regions = listed.regions
        self.aligned_by = listed.regions.kind if listed.regions else None

    def preprocessing_of(self, index: int) -> Preprocessing:
        if self._regions is None:
            return self.preprocessing
        return self._regions.preprocessing_of(index, self.preprocessing)

    def listing(self) -> Iterable[NDArray[np.integer]]:
        regions = [self._regions.coordinates.view(np.int32)] if self._regions else []
        return [*super().listing(), *regions]

    def storage(self) -> NDArray[np.int64]:
        storage = super().storage()
        if self._regions:  # two faces in one photo are two images
            places = derive(storage[:, 0], *self._regions.coordinates.view(np.int32).T)
            storage[:, 0] = np.where(storage[:, 0] == -1, -1, places.view(np.int64))
        return storage

    def line(self, index: int) -> str:
        return place(self.table or "", self._lines[index])

    def place(self, index: int) -> str:
        return f"{self.line(index)}: {self.path(index)}"

    def encoded(self, index: int) -> bytes:
        data = super().encoded(index)
        return _unpack(data) if self._packed else data

    def problem(self, index: int, cause: object) -> str:
        with suppress(Unreadable):
            if not self._packed and _unpack(super().encoded(index)):
                return f"{self.place(index)} is a packed file. Set dataset.packed=true."
        return super().problem(index, cause)


class ImageList(ImageSplits):
    """Images that lists name. A split is a list, its folder, or some rows of the training list."""

    option = "image_list"

    def __init__(
        self, label_file: str | None = None, packed: bool = False, **settings: Any
    ) -> None:
        super().__init__(**settings)
        self._label_file, self._packed = label_file, packed

    def open(self, key: str, path: Path, purpose: ListPurpose = "score") -> ListedImages:
        has_own_list = purpose == "predict" or self.paths[SPLIT_OF[key]]
        file = self._list_for(key if has_own_list else TRAINING, path)
        split = None if purpose == "predict" else self.rows_for(key)
        purpose = "train" if key == TRAINING else purpose
        align = not self.legacy if self.align is None else self.align
        listed = parse_list(file, purpose, self.exact_labels, split, align)
        if key == TRAINING and listed.classes and not (self.exact_labels or self.legacy):
            refuse_lists(listed.classes, file)
        images = ListedImages(file, listed, self._packed, self.preprocessing)
        if key == TRAINING:
            stated = self.stated_classes(key)
            images.numbering.check_for_training(stated, self.fewest_classes, images.line)
        self._find_folder(images, [path, Path(self.paths["train"] or "")])
        if not self.damage.allowed:
            # Looking for millions would take too long. The test set is otherwise read only last.
            some = images.evenly_spaced(_FILES_LOOKED_FOR if key == TRAINING else len(images))
            for index in chain(some, [len(images) - 1]):  # the last row may be a total
                if not images.find(index):
                    raise self.damage.refusal(images.problem(index, "there is no such file"))
        return images

    def splits_in(self, path: Path) -> Collection[str]:
        try:
            file = self._list_for(TRAINING, path)
        except InputError:  # a trained run is also used without its training list
            return ()
        table = _open_list(file)
        if table.head:
            _find_columns(table, needs_labels=True)
        return lines_by_split(table).keys()

    def _list_for(self, key: str, path: Path) -> Path:
        if key == TRAINING and self._label_file:
            return existing("dataset.label_file", self._label_file)
        if path.is_file():
            return path
        usual_names = (f"{SPLIT_OF[key]}_list.txt", "label.txt")
        for file in (path / name for name in usual_names):
            if file.is_file():
                return file
        setting = "dataset.label_file" if key == TRAINING else key
        raise InputError(
            f"{key}: {path} has no {' or '.join(usual_names)}. Name the list, with {setting}=FILE."
        )

    def _find_folder(self, images: ListedImages, given: list[Path]) -> None:
        """Set the folder that the list's paths start from: its own split's, or else training's."""
        folders = dict.fromkeys(str(path if path.is_dir() else path.parent) for path in given)
        for folder in folders:
            images.root = folder
            if any(map(images.find, images.evenly_spaced(_FILES_TO_FIND_THE_FOLDER))):
                return
        tried = " or ".join(os.path.join(folder, images.name(0)) for folder in folders)
        raise InputError(
            f"{images.line(0)}: there is no {tried}, nor others of the list. Set dataset.path to "
            "the folder that its paths start from, and dataset.label_file to the training list."
        )


def _unpack(data: bytes) -> bytes:
    """Return the image in PLSC's packed file: a key and then a pickle, each after its length."""
    start = 8 + int.from_bytes(data[:4], "little")
    end = start + int.from_bytes(data[start - 4 : start], "little")
    if end > len(data):
        raise Unreadable("it is cut short, or not packed as dataset.packed=true says")
    return as_bytes(load_plain(data[start:end]))


def parse_list(
    path: Path,
    purpose: ListPurpose = "train",
    exact_labels: bool = False,
    split: str | None = None,
    align: bool = True,
) -> Listed:
    """Read a list of images.

    Args:
        path: The list's file.
        purpose: A list to predict needs no labels, and one to train on needs some that repeat.
        exact_labels: Each spelling of a label is a class of its own.
        split: If the list has rows of several splits, only those of this one are read.
        align: Whether to read the columns of landmarks or of a box.
    """
    table, needs_labels = _open_list(path), purpose != "predict"
    columns = _find_columns(table, needs_labels) if table.head else []
    region_columns = _region_columns(table, columns[0], align) if columns else None
    unclear = table.error(
        table.start,
        "it is not clear which column holds the label. "
        "Give the file a header, in which that column is named label.",
    )
    if needs_labels and len(columns) == 1:
        raise unclear
    others = np.sort(lines_of_others(table, split))
    # These grow in place, where joining blocks at the end would need twice the memory.
    names, bounds, labels, lines = bytearray(), array("q", [0]), array("q"), array("i")
    coordinates = array("f")
    words: dict[str, int] = {}
    progress, size = ScanProgress(path), path.stat().st_size >> 20
    more = region_columns.positions if region_columns else []
    for numbers, block in table.blocks([*columns, *more]) if columns else ():
        if len(others):
            wanted = others.take(others.searchsorted(numbers), mode="clip") != numbers
            if not wanted.any():
                continue
            numbers, block = numbers[wanted], [column.filter(wanted) for column in block]
        paths, cells = block[0], block[1] if len(columns) > 1 else pa.repeat("0", len(numbers))
        if region_columns:
            coordinates.frombytes(region_columns.read(numbers, block[len(columns) :]).tobytes())
        if table.delimited and table.delimited.split_once and table.delimited.separator == " ":
            paths, cells = _split_after_suffix(paths, cells)
        _, offsets, data = pc.ascii_trim(paths, PADDING).buffers()
        ends = np.frombuffer(offsets, np.int32, len(paths) + 1)
        text = data[: ends[-1]].to_pybytes()
        wrong = (ends[1:] == ends[:-1]) | (to_numpy(cells.is_null(), "int8") > 0)
        stray = max(text.find(b"\t"), text.find(b"\0"))  # no path has these
        if stray >= 0:
            wrong[np.searchsorted(ends, stray, "right") - 1] = True
        if wrong.any():
            raise table.error(numbers[wrong.argmax()], f"{_EXPECTED}.")
        bounds.frombytes((len(names) + ends[1:].astype(np.int64)).tobytes())
        names += text.replace(b"\\", b"/")
        labels.frombytes(_label_codes(pc.ascii_trim(cells, PADDING), words).tobytes())
        lines.frombytes(numbers.astype(np.int32).tobytes())
        progress(min(len(names) >> 20, size), size, "MiB")
    strings = ByteStrings(np.frombuffer(names, np.uint8), np.frombuffer(bounds, np.int64))
    listed = Listed(strings, np.frombuffer(labels, np.int64), np.frombuffer(lines, np.int32), None)
    if region_columns:
        rows = np.frombuffer(coordinates, np.float32).reshape(-1, len(more))
        listed = listed._replace(regions=Regions(region_columns.kind, rows))
    if len(columns) == 1:
        return listed._replace(classes=[])
    if words:
        listed = _with_named_classes(table, listed, list(words), exact_labels)
    if purpose == "train" and columns and _may_not_be_labels(table, columns[1], listed):
        raise unclear
    return listed


def _region_columns(table: Table, path_column: int, align: bool) -> RegionColumns | None:
    """Return the columns to align the images by, if the list has any and they are wanted."""
    found = RegionColumns.find(table)
    if found and not align:
        log.info(
            "%s: images are used whole. For their %s, set dataset.align=true.",
            table.path,
            found.kind,
        )
    if align and not (found and found.kind == "landmarks"):
        refuse_unknown_coordinates(table, path_column, found.names if found else ())
    return found if align else None


def _may_not_be_labels(table: Table, column: int, listed: Listed) -> bool:
    """Return whether the column may hold ids, captions or masks, since nothing in it repeats."""
    name, classes = folded(table.names[column]) if table.names else "", listed.classes
    is_usual = column > 0 and not (classes and (name or ends_like_an_image(classes[0])))
    if is_usual or name in _LABEL_NAMES:
        return False
    return len(np.unique(listed.labels)) == len(listed.labels)


def _split_after_suffix(paths: pa.Array, labels: pa.Array) -> tuple[pa.Array, pa.Array]:
    """Split the rows again after the image's suffix, as `a.jpg golden retriever` needs."""
    is_numbered = pc.all(pc.ascii_is_decimal(labels)).as_py()
    if is_numbered or not pc.any(pc.match_substring(paths, " ")).as_py():
        return paths, labels
    rows = pc.binary_join_element_wise(paths, labels, " ")
    parts = pc.extract_regex(rows, rf'(?i)^(?P<path>.*{IMAGE_SUFFIX}"?) +(?P<label>.*)$').flatten()
    return pc.coalesce(parts[0], paths), pc.coalesce(parts[1], labels)


def _label_codes(labels: pa.Array, words: dict[str, int]) -> Indices:
    """Return whole numbers as they are. Any other label is added to `words`, and is −1, −2, …."""
    if pc.all(pc.ends_with(labels, ".000000")).as_py():  # as im2rec writes them
        labels = pc.utf8_slice_codeunits(labels, 0, -7)
    longest = pc.max(pc.binary_length(labels)).as_py()
    if pc.all(pc.ascii_is_decimal(labels)).as_py() and longest <= 18:
        return to_numpy(labels, "int64")
    found, codes = labels.dictionary_encode(), []
    for label in found.dictionary.to_pylist():
        number = None if label in words else _whole_number(label)
        codes.append(~words.setdefault(label, len(words)) if number is None else number)
    return np.array(codes)[to_numpy(found.indices, "int32")]


def _with_named_classes(table: Table, listed: Listed, words: list[str], exact: bool) -> Listed:
    """Number the classes of a list in which some labels are `words`, as `_label_codes` left it."""
    codes = np.unique(listed.labels)
    # These are blank, or numbers that aren't whole.
    wrong = [x for x in words if re.fullmatch(r"[\d\s.,]*", x) or not isinstance(label_key(x), str)]
    # A stray word among numbers is no class, but A to F beside the digits are.
    named_rows, real_words = np.count_nonzero(listed.labels < 0), len(words) - len(wrong)
    words_are_rare = real_words < 3 or 50 * named_rows < len(listed.labels)
    has_blank = not all(map(str.strip, wrong))
    if has_blank or (words_are_rare and (wrong or 2 * len(words) <= len(codes))):
        word = (wrong or words)[0]
        line = listed.lines[np.argmax(listed.labels == ~words.index(word))]
        raise table.error(line, f"{_EXPECTED}, like the others, but got {quoted(word)}.")
    spellings = [words[~code] if code < 0 else str(code) for code in codes.tolist()]
    merged = merge_labels(spellings, table.path, exact)
    named = np.array([merged[spelling] for spelling in spellings], object)
    classes, numbers = np.unique(named, return_inverse=True)  # sorted, as class folders are
    labels = numbers[np.searchsorted(codes, listed.labels)]
    return listed._replace(labels=labels, classes=classes.tolist())


def _open_list(path: Path) -> Table:
    """Open the table from its first row that names a file, or else the first that has a label."""
    table = Table(path, _names_a_file, SEPARATORS)
    if not table.start:
        table = Table(path, lambda row: len(row) > 1 and row[-1].isdecimal(), SEPARATORS)
    if not table.start and len(table.head) == 1:
        (row,) = table.head.values()
        if any(folded(cell) in _PATH_NAMES for cell in row):  # a header without rows
            table.head = {}
    return table


def _find_columns(table: Table, needs_labels: bool) -> list[int]:
    """Return the column of the paths, and that of the labels if it is clear.

    This also tells the table the names of its columns, or how to split its lines.
    """
    text, header = table.delimited, table.header()
    rows = [row for line, row in table.head.items() if line not in table.above]
    spaced = bool(text and text.separator == " ")
    if spaced and any(len(row) != len(header) for row in rows):  # any title may have that width
        header = []
    names = list(map(folded, header)) or [""] * len(rows[0])
    path = _path_column(names, rows[0])
    labels = [names.index(name) for name in _LABEL_NAMES if name in names]
    filled = {at for row in rows for at, cell in enumerate(row[: len(names)]) if cell} - {path}
    others = [at for at in sorted(filled) if labels or names[at] not in ("fold", "split")]

    if text and spaced and "/" in rows[0][0] and path == len(rows[0]) - 1 and not needs_labels:
        text.separator = "\t"  # each line is one path
        return [0]
    if not labels and 0 in others and _has_index(rows, header, path, others, spaced):
        # im2rec writes an index, one label or several, and the path.
        others = others[1:2] if not header and path > others[-1] else others[1:]
    elif text and len(header) < 3 and (others or (needs_labels and not header)):
        text.split_once = _is_path_and_label(rows, path, text.separator, bool(others))
        if text.split_once:
            return [0, 1]
    table.names = header or names
    if labels:
        return [path, labels[0]]
    return [path, *others] if len(others) == 1 else [path]


def _whole_number(cell: str) -> int | None:
    """Return the cell's whole number from 0, or None. `1.000` is none, as it may be a thousand."""
    number = label_key(cell)
    if isinstance(number, str) or re.fullmatch(r"[1-9]\d{0,2}[.,]000", cell):
        return None
    return int(number) if 0 <= number < 10**18 and number == int(number) else None


def _names_a_file(row: Cells) -> bool:
    if len(row) == 1:  # a broken first row is no title
        return bool(re.search(rf"{IMAGE_SUFFIX}\b", row[0], re.IGNORECASE))
    name, label = ["", "", *filter(None, row)][-2:]
    is_packed = re.search(r'/\S+$|\.\w+"?$', name) and _whole_number(label.strip('"')) is not None
    return bool(is_packed or any(map(ends_like_an_image, row)))


def _path_column(names: Cells, first: Cells) -> int:
    """Return the column of the paths, found by its name or by the suffix in the first row."""
    files = [at for at, cell in enumerate(first) if ends_like_an_image(cell)]
    named = [names.index(name) for name in _PATH_NAMES if name in names]
    for column in named:
        if column in files or not files:
            return column
    if files:
        return files[0]
    # PLSC's packed files have neither a header nor an image's suffix, and stand before the label.
    filled = [at for at, cell in enumerate(first) if cell]
    return filled[-2] if len(filled) > 1 else 0


def _has_index(
    rows: list[Cells], header: Cells, path: int, others: list[int], spaced: bool
) -> bool:
    """Return whether the first column numbers the rows."""
    numbers = [number for row in rows if (number := _whole_number(row[0])) is not None]
    if len(set(numbers)) < len(rows):
        return False
    if header:  # beside the path alone, `id` is an identity
        name = folded(header[0])
        return name in _INDEX_NAMES or (name == "id" and len(others) > 1)
    counts = numbers == [*range(numbers[0], numbers[0] + len(rows))]
    in_a_name = spaced and "/" not in rows[0][path]  # as in "01 intro.jpg"
    return len(others) > 1 and (path > others[-1] or (counts and not in_a_name))


def _is_path_and_label(rows: list[Cells], path: int, separator: str, has_others: bool) -> bool:
    """Return whether each row is a path and then a label, with nothing else.

    PLSC and PaddleClas quote nothing, so what looks like more columns may be part of a path.
    """
    after = [_whole_number(cell) for cell in rows[0][path + 1 :] if cell]
    has_one_label = len(after) == 1 or not has_others
    if separator == " ":  # rows of uneven width may have names of several words
        return has_one_label or (set(after) == {None} and len(set(map(len, rows))) > 1)
    if path and (separator == "\t" or all(_whole_number(row[0]) is not None for row in rows)):
        return False
    has_quoted_name = any(separator in row[-1] for row in rows)
    return has_one_label and None not in after and not has_quoted_name
