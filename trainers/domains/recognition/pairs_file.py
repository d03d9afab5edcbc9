"""Reads a list of pairs: LFW's `pairs.txt`, or a table of two paths and a flag."""

import logging
import math
import os
import re
import unicodedata
from functools import cache
from itertools import chain
from pathlib import Path

import numpy as np

from trainers.data.delimited import place, quoted
from trainers.data.labels import label_key
from trainers.data.ragged import ByteStrings
from trainers.data.tables import Cells, Table, folded
from trainers.domains.images.decode import Preprocessing, is_image_name
from trainers.domains.images.files import ImageFiles
from trainers.domains.images.image_list import SEPARATORS, ends_like_an_image
from trainers.domains.recognition.pairs import Pairs
from trainers.errors import InputError

log = logging.getLogger(__name__)

Pair = tuple[str, str, bool]  # two paths, of which LFW's have no suffix, and whether they match
_FORMS = "'name i j', 'name1 i name2 j', or two paths and 1 or 0"
_FLAG_NAMES = ("label", "same", "is_same", "issame", "match", "is_match", "target")
_FLAGS: dict[object, bool] = {
    **dict.fromkeys((1, "true", "yes", "same", "match", "genuine"), True),
    **dict.fromkeys((0, -1, "false", "no", "different", "mismatch", "impostor"), False),
}


def read_pairs(path: Path, images: Path, preprocessing: Preprocessing) -> Pairs:
    """Read the list at `path`, whose images are in the folder `images`."""

    @cache
    def listing(folder: str) -> dict[str, str]:
        """Return the folder's entries by name, and its images also by stem."""
        names = sorted(os.listdir(images / folder)) if os.path.isdir(images / folder) else []
        stems = {
            _composed(os.path.splitext(name)[0]): name for name in names if is_image_name(name)
        }
        return stems | {_composed(name): name for name in names}

    @cache
    def find(name: str) -> str | None:
        """Return the image's path as it is stored, with its suffix and accents."""
        if os.path.isfile(images / name):
            return name
        found = "/" if name.startswith("/") else ""
        for part in filter(None, name.split("/")):
            found = os.path.join(found, listing(found).get(_composed(part), part))
        return found if os.path.isfile(images / found) else None

    pairs = parse_pairs(path)
    files: dict[str, int] = {}
    members = []
    for line, pair in pairs.items():
        for name in pair[:2]:
            file = find(name)
            if not file:
                where = place(path, line)
                raise InputError(f"{where}: there is no image {images / name}. Check eval.images.")
            members.append(files.setdefault(file, len(files)))
    names = ByteStrings.of(map(os.fsencode, files))
    found = ImageFiles(images, names, np.zeros(len(names), np.int64), preprocessing)
    found.table = path
    same = np.array([pair[2] for pair in pairs.values()])
    return Pairs(path.stem, found, np.array(members).reshape(-1, 2), same)


def parse_pairs(path: Path) -> dict[int, Pair]:
    """Return each pair by its line.

    LFW's first line, of one or two numbers, promises how many pairs follow. Titles above the pairs
    are passed over, and any other line that is no pair is refused.
    """
    table = Table(path, _pair_in, SEPARATORS, max_gib=1)
    if not table.start:
        table = Table(path, _names_two_images, SEPARATORS)
    header = list(map(folded, table.header()))
    flag = next((header.index(name) for name in _FLAG_NAMES if name in header), None)
    if flag is None and header and re.search("diff|impost|fold|split", header[-1]):
        raise InputError(
            f"{path}: the column {header[-1]} doesn't say that a pair matches. "
            "Give one named same, with 1 for a match and 0 for none."
        )
    rows = table.rows(range(len(table.names) or max(len(header), 16)))
    pairs: dict[int, Pair] = {}
    promised = error = None
    for line, row in chain(table.above.items(), rows):
        row = [(cell or "").strip() for cell in row]
        text = " ".join(row).strip()
        words = re.findall(r"[^\s,;]+", text)
        if pair := _pair_in(row, flag) or _pair_in(text.split()):
            pairs[line] = pair
        elif re.fullmatch(r"[0-9]{1,9}( [0-9]{1,9})?", " ".join(words)) and not pairs:
            promised, error = 2 * math.prod(map(int, words)), None  # what is above it is a title
        elif pairs or any(word.isdecimal() or ends_like_an_image(word) for word in words):
            error = error or table.error(line, f"expected {_FORMS}, got {quoted(text)}.")
        if error and pairs:
            raise error
    if len(pairs) < 2:
        raise error or InputError(
            f"{path}: found {len(pairs)} pair(s), and scoring needs two. "
            f"Write one per line, as {_FORMS}."
        )
    if promised and promised > len(pairs):
        raise InputError(
            f"{path} is truncated: the header promises {promised} pairs, but {len(pairs)} follow. "
            "Restore the file, or correct its header."
        )
    if promised not in (None, len(pairs)):
        log.warning(
            "%s: the header promises %d pairs, but %d follow. All of them are scored. Correct the "
            "header, or remove the extra pairs.",
            path,
            promised,
            len(pairs),
        )
    return pairs


def _names_two_images(row: Cells) -> bool:
    return len([cell for cell in row if ends_like_an_image(cell)]) > 1


def _pair_in(row: Cells, flag: int | None = None) -> Pair | None:
    """Return the pair in a row of any of the three forms. `flag` is the column that says "same"."""
    cells = list(filter(None, row))
    paths = [cell.replace("\\", "/") for cell in cells if ends_like_an_image(cell)]
    if len(paths) == 2:
        flags = [cell for cell in cells if not ends_like_an_image(cell)]
        if flag is not None:
            flags = [row[flag]]
        elif len(flags) == 2 and cells[0].isdecimal() and cells[-1] == flags[1]:  # an index
            del flags[0]
        same = _FLAGS.get(label_key(flags[0])) if len(flags) == 1 else None
        return None if same is None else (paths[0], paths[1], same)
    if len(cells) == 3:
        cells.insert(2, cells[0])
    if len(cells) != 4 or not all(re.fullmatch("[0-9]{1,9}", cell) for cell in cells[1::2]):
        return None
    first, second = (f"{name}/{name}_{int(number):04}" for name, number in (cells[:2], cells[2:]))
    return first, second, _composed(cells[0]) == _composed(cells[2])


def _composed(name: str) -> str:
    """Return the name with its accents composed, since macOS stores them decomposed."""
    return unicodedata.normalize("NFC", name)
