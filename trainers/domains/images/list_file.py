"""Tables of image paths and their labels."""

import re
from array import array
from collections.abc import Collection
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainers.data.labels import label_key, merge_labels
from trainers.data.protocols import Indices
from trainers.data.ragged import ByteStrings
from trainers.data.tables.delimited import PADDING, to_numpy
from trainers.data.tables.lines import quoted
from trainers.data.tables.split_column import lines_by_split, lines_of_others
from trainers.data.tables.table import Table, folded
from trainers.domains.images.decode import IMAGE_SUFFIX
from trainers.domains.images.list_layout import (
    LABEL_NAMES,
    ends_like_an_image,
    find_columns,
    open_list,
    whole_number,
)
from trainers.domains.images.scans import Progress

Purpose = Literal["train", "score", "predict"]
_EXPECTED = "expected a path and then a label, which is a whole number from 0 or a name"


class Listed(NamedTuple):
    names: ByteStrings
    labels: Indices
    lines: np.ndarray
    classes: list[str] | None  # None if the labels are numbers, and empty if there are none


def splits_in_list(path: Path) -> Collection[str]:
    table = open_list(path)
    if table.head:
        find_columns(table, needs_labels=True)
    return lines_by_split(table).keys()


def parse_list(
    path: Path, purpose: Purpose = "train", exact_labels: bool = False, split: str | None = None
) -> Listed:
    """With `split`, a list that has rows of several splits gives only those of this one."""
    table, needs_labels = open_list(path), purpose != "predict"
    columns = find_columns(table, needs_labels) if table.head else []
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
    words: dict[str, int] = {}
    progress, size = Progress(path), path.stat().st_size >> 20
    for numbers, (paths, *beside) in table.blocks(columns) if columns else ():
        cells = beside[0] if beside else pa.repeat("0", len(paths))
        if len(others):
            wanted = others.take(others.searchsorted(numbers), mode="clip") != numbers
            if not wanted.any():
                continue
            numbers, paths, cells = numbers[wanted], paths.filter(wanted), cells.filter(wanted)
        if table.delimited and table.delimited.split_once and table.delimited.separator == " ":
            paths, cells = _split_after_suffix(paths, cells)
        _, offsets, data = pc.ascii_trim(paths, PADDING).buffers()
        ends = np.frombuffer(offsets, np.int32, len(paths) + 1)
        text = data[: ends[-1]].to_pybytes()
        wrong = (ends[1:] == ends[:-1]) | (to_numpy(cells.is_null(), "int8") > 0)
        if (stray := max(text.find(b"\t"), text.find(b"\0"))) >= 0:
            wrong[np.searchsorted(ends, stray, "right") - 1] = True
        if wrong.any():
            raise table.error(numbers[wrong.argmax()], f"{_EXPECTED}.")
        bounds.frombytes((len(names) + ends[1:].astype(np.int64)).tobytes())
        names += text.replace(b"\\", b"/")
        labels.frombytes(_numbered(pc.ascii_trim(cells, PADDING), words).tobytes())
        lines.frombytes(numbers.astype(np.int32).tobytes())
        progress(min(len(names) >> 20, size), size, "MiB")
    strings = ByteStrings(np.frombuffer(names, np.uint8), np.frombuffer(bounds, np.int64))
    listed = Listed(strings, np.frombuffer(labels, np.int64), np.frombuffer(lines, np.int32), None)
    if len(columns) == 1:
        return listed._replace(classes=[])
    listed = _by_name(table, listed, list(words), exact_labels) if words else listed
    if purpose == "train" and columns and _is_doubtful(table, columns[1], listed):
        raise unclear
    return listed


def _is_doubtful(table: Table, column: int, listed: Listed) -> bool:
    """A column in which nothing repeats may hold the rows' ids, captions or masks."""
    name, classes = folded(table.names[column]) if table.names else "", listed.classes
    is_usual = column > 0 and not (classes and (name or ends_like_an_image(classes[0])))
    if is_usual or name in LABEL_NAMES:
        return False
    return len(np.unique(listed.labels)) == len(listed.labels)


def _split_after_suffix(paths: pa.Array, labels: pa.Array) -> tuple[pa.Array, pa.Array]:
    """The name of a class may hold spaces, as in `a.jpg golden retriever`."""
    is_numbered = pc.all(pc.ascii_is_decimal(labels)).as_py()
    if is_numbered or not pc.any(pc.match_substring(paths, " ")).as_py():
        return paths, labels
    rows = pc.binary_join_element_wise(paths, labels, " ")
    parts = pc.extract_regex(rows, rf'(?i)^(?P<path>.*{IMAGE_SUFFIX}"?) +(?P<label>.*)$').flatten()
    return pc.coalesce(parts[0], paths), pc.coalesce(parts[1], labels)


def _numbered(labels: pa.Array, words: dict[str, int]) -> Indices:
    """Whole numbers as they are. Other labels are kept in `words`, and count down from −1."""
    if pc.all(pc.ends_with(labels, ".000000")).as_py():  # as im2rec writes them
        labels = pc.utf8_slice_codeunits(labels, 0, -7)
    longest = pc.max(pc.binary_length(labels)).as_py()
    if pc.all(pc.ascii_is_decimal(labels)).as_py() and longest <= 18:
        return to_numpy(labels, "int64")
    found, codes = labels.dictionary_encode(), []
    for label in found.dictionary.to_pylist():
        number = None if label in words else whole_number(label)
        codes.append(~words.setdefault(label, len(words)) if number is None else number)
    return np.array(codes)[to_numpy(found.indices, "int32")]


def _by_name(table: Table, listed: Listed, words: list[str], exact: bool) -> Listed:
    codes = np.unique(listed.labels)
    wrong = [x for x in words if re.fullmatch(r"[\d\s.,]*", x) or not isinstance(label_key(x), str)]
    # A stray word among numbers is no class, but A to F beside the digits are.
    named_rows, real = np.count_nonzero(listed.labels < 0), len(words) - len(wrong)
    few = real < 3 or 50 * named_rows < len(listed.labels)
    if not all(map(str.strip, wrong)) or (few and (wrong or 2 * len(words) <= len(codes))):
        word = (wrong or words)[0]
        line = listed.lines[np.argmax(listed.labels == ~words.index(word))]
        raise table.error(line, f"{_EXPECTED}, like the others, but got {quoted(word)}.")
    spellings = [words[~code] if code < 0 else str(code) for code in codes.tolist()]
    merged = merge_labels(spellings, table.path, exact)
    named = np.array([merged[spelling] for spelling in spellings], object)
    classes, numbers = np.unique(named, return_inverse=True)  # sorted, as class folders are
    labels = numbers[np.searchsorted(codes, listed.labels)]
    return listed._replace(labels=labels, classes=classes.tolist())
