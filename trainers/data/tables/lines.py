"""Reads text files, with errors that name the file and the line."""

import io
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from trainers.errors import InputError

MAX_LINE = 10_000_000
BLOCK_BYTES = 2**20
#: What Python's NaN becomes in a JSON table. Most columns take it for a missing cell.
JSON_NAN = "\0NaN"


def row_name(line: int) -> str:
    """Rows that have no line of their own count down from −1."""
    return f"line {line}" if line >= 0 else f"row {-line}"


def place(path: Path | str, line: int) -> str:
    return f"{path}, {row_name(line)}"


def quoted(cell: str) -> str:
    return repr(cell if len(cell) <= 60 else cell[:60] + "…")


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except (OSError, pa.ArrowException) as error:
        cause = getattr(error, "strerror", None) or str(error).strip().rstrip(".")
        raise InputError(f"{path}: {cause}. Name a file that can be read.") from error


def read_text(path: Path) -> str:
    with reading(path):
        return path.read_text("utf-8-sig")


def read_blocks(path: Path, start: int = 1) -> Iterator[tuple[int, bytes]]:
    """Runs of whole lines from the line `start` on, each with the number of its first."""
    with reading(path), path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        line = 1 + len(list(islice(file, max(start - 1, 0))))
        while text := file.read(BLOCK_BYTES) + (end := file.readline(MAX_LINE)):
            if len(end) == MAX_LINE:
                where = place(path, line + text.count("\n", 0, -1))
                raise InputError(f"{where}: it is over {MAX_LINE:,} characters. Split it.")
            try:
                data = text.encode()
            except UnicodeEncodeError as error:
                where = place(path, line + text.count("\n", 0, error.start))
                raise InputError(f"{where}: not UTF-8 text. Save it as UTF-8.") from error
            yield line, data
            line += int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n")))


def lines_of(blocks: Iterable[tuple[int, bytes]]) -> Iterator[str]:
    return chain.from_iterable(io.StringIO(data.decode()) for _, data in blocks)


def read_lines(path: Path) -> Iterator[str]:
    return lines_of(read_blocks(path))


def standard_json(text: str) -> str:
    """Replace each NaN, which Python writes and JSON doesn't allow, with the text `JSON_NAN`."""
    if "NaN" not in text:
        return text
    return re.sub(r'("(?:[^"\\]++|\\.)*+")|NaN', lambda found: found[1] or r'"\u0000NaN"', text)


def parse_json(path: Path, text: str, kind: Any, expected: str) -> Any:
    try:
        return msgspec.json.decode(text, type=kind, strict=False)
    except (msgspec.DecodeError, RecursionError) as error:
        byte = re.search(r"\(byte (\d+)\)", str(error))
        where = place(path, text.encode().count(b"\n", 0, int(byte[1])) + 1) if byte else path
        raise InputError(f"{where}: it is not {expected}: {error}.") from error
