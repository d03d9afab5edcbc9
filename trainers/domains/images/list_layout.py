"""Finds the columns of the paths and of the labels in a list of images, from its top rows."""

import re
from pathlib import Path

from trainers.data.labels import label_key
from trainers.data.tables.table import Row, Table, folded
from trainers.domains.images.decode import IMAGE_SUFFIX, UNREAD_SUFFIX

SEPARATORS = "\t;|, "
LABEL_NAMES = ("label", "labels", "class", "class_name", "class_id", "target", "identity")
_INDEX_NAMES = ("", "index", "idx", "unnamed: 0")
_PATH_NAMES = ("path", "filepath", "file_path", "image_path", "filename", "file_name", "image")
ends_like_an_image = re.compile(rf'(?i)({IMAGE_SUFFIX}|{UNREAD_SUFFIX})"?$').search


def open_list(path: Path) -> Table:
    """It starts at the first row that names a file, or else at the first that has a label."""
    table = Table(path, _names_a_file, SEPARATORS)
    if not table.start:
        table = Table(path, lambda row: len(row) > 1 and row[-1].isdecimal(), SEPARATORS)
    return table


def find_columns(table: Table, needs_labels: bool) -> list[int]:
    """That of the path, and that of the label if it is clear. Sets how the table is to be split."""
    text, header = table.delimited, table.header()
    rows = [row for line, row in table.head.items() if line not in table.above]
    spaced = bool(text and text.separator == " ")
    if spaced and any(len(row) != len(header) for row in rows):  # any title may have that width
        header = []
    names = list(map(folded, header)) or [""] * len(rows[0])
    path = _path_column(names, rows[0])
    labels = [names.index(name) for name in LABEL_NAMES if name in names]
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
    return [path, *(labels[:1] or (others if len(others) == 1 else []))]


def whole_number(cell: str) -> int | None:
    """A number from 0, in any spelling but `1.000`, which may be a thousand."""
    number = label_key(cell)
    if isinstance(number, str) or re.fullmatch(r"[1-9]\d{0,2}[.,]000", cell):
        return None
    return int(number) if 0 <= number < 10**18 and number == int(number) else None


def _names_a_file(row: Row) -> bool:
    if len(row) == 1:  # a broken first row is no title
        return bool(re.search(rf"{IMAGE_SUFFIX}\b", row[0], re.IGNORECASE))
    *_, name, label = "", "", *filter(None, row)
    is_packed = re.search(r'/\S+$|\.\w+"?$', name) and whole_number(label.strip('"')) is not None
    return bool(is_packed or any(map(ends_like_an_image, row)))


def _path_column(names: Row, first: Row) -> int:
    """By its name or its suffix. PLSC's packed files have neither, and stand before the label."""
    files = [at for at, cell in enumerate(first) if ends_like_an_image(cell)]
    named = [names.index(name) for name in _PATH_NAMES if name in names]
    before_last = [0, 0, *(at for at, cell in enumerate(first) if cell)][-2]
    return [*(at for at in named if at in files or not files), *files, before_last][0]


def _has_index(rows: list[Row], header: Row, path: int, others: list[int], spaced: bool) -> bool:
    """Whether the first column numbers the rows."""
    numbers = [number for row in rows if (number := whole_number(row[0])) is not None]
    if len(set(numbers)) < len(rows):
        return False
    if header:  # beside the path alone, `id` is an identity
        return folded(header[0]) in (*_INDEX_NAMES, *["id"] * (len(others) > 1))
    counts = numbers == [*range(numbers[0], numbers[0] + len(rows))]
    in_a_name = spaced and "/" not in rows[0][path]  # as in "01 intro.jpg"
    return len(others) > 1 and (path > others[-1] or (counts and not in_a_name))


def _is_path_and_label(rows: list[Row], path: int, separator: str, has_others: bool) -> bool:
    """PLSC and PaddleClas quote nothing, so what looks like more columns may be part of a path."""
    after = [whole_number(cell) for cell in rows[0][path + 1 :] if cell]
    has_one_label = len(after) == 1 or not has_others
    if separator == " ":  # rows of uneven width may have names of several words
        return has_one_label or (set(after) == {None} and len(set(map(len, rows))) > 1)
    if path and (separator == "\t" or all(whole_number(row[0]) is not None for row in rows)):
        return False
    has_quoted_name = any(separator in row[-1] for row in rows)
    return has_one_label and None not in after and not has_quoted_name
