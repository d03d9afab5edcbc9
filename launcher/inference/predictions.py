"""Writes a task's rows as they come, in the format that a file's name asks for."""

import json
import logging
import math
import shutil
import tempfile
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch

from launcher.csv_cells import csv_line
from launcher.errors import ConfigError
from trainers.system.atomic_write import replace_file, replacing
from trainers.task import Row

log = logging.getLogger(__name__)

_DELIMITERS = {".csv": ",", ".tsv": "\t"}


def write_rows(path: Path, rows: Iterable[Row], columns: Sequence[str] = ()) -> int:
    """Write the rows, and return their number. After a failure, `path` is as it was.

    Having no rows is an error, unless `columns` gives the names for the header.
    """
    suffix, written = path.suffix.lower(), 0

    def convert_and_count() -> Iterator[Row]:
        nonlocal written
        for row in rows:
            written += 1
            yield _as_numpy(row)

    counted = convert_and_count()
    first = next(counted, None)
    if first is None:
        if not columns:
            raise ConfigError("predict: the input holds nothing to predict.")
        header = csv_line(columns, _DELIMITERS[suffix]) if suffix in _DELIMITERS else ""
        replace_file(path, header.encode())
        return 0
    with replacing(path) as unfinished:
        if suffix in (".npy", ".npz"):
            _write_arrays(unfinished, first, chain([first], counted), zipped=suffix == ".npz")
        else:
            _write_text(unfinished, chain([first], counted), suffix)
    return written


def _write_text(path: Path, rows: Iterator[Row], suffix: str) -> None:
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        if suffix == ".jsonl":
            _write_json_lines(file, rows)
        elif suffix == ".json":
            _write_json_object(file, rows)
        else:
            _write_table(file, rows, _DELIMITERS[suffix])


def _as_numpy(row: Row) -> Row:
    def convert(tensor: torch.Tensor) -> Any:
        return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()

    return {name: convert(x) if isinstance(x, torch.Tensor) else x for name, x in row.items()}


def _json_value(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        # Convert through text, since the float32 0.1 would otherwise become 0.10000000149.
        value = (value.astype(str).astype(float) if value.dtype.kind == "f" else value).tolist()
    if isinstance(value, list):
        return [_json_value(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _write_json_lines(file: IO[str], rows: Iterator[Row]) -> None:
    for row in rows:
        file.write(
            json.dumps({k: _json_value(v) for k, v in row.items()}, ensure_ascii=False) + "\n"
        )


def _write_json_object(file: IO[str], rows: Iterator[Row]) -> None:
    """Write one object that maps the first column to the second, such as an id to its answer."""
    seen = set()
    for number, row in enumerate(rows):
        if len(row) < 2:
            raise ConfigError("--out: .json maps one column to another, and there is only one.")
        if number == 0 and len(row) > 2:
            log.info("A .json file leaves out %s. For all, use .jsonl.", ", ".join(list(row)[2:]))
        key, value, *_ = map(_json_value, row.values())
        if key in seen:
            raise ConfigError(f"--out: .json has one entry for {key}, and it has more. Use .jsonl.")
        seen.add(key)
        entry = json.dumps({str(key): value}, ensure_ascii=False)[1:-1]
        file.write(f"{',' if number else '{'}\n{entry}")
    file.write("\n}\n")


def _write_table(file: IO[str], rows: Iterator[Row], delimiter: str) -> None:
    for number, row in enumerate(rows):
        cells: dict[str, Any] = {}
        for name, value in row.items():
            if np.ndim(value):
                cells |= {f"{name}_{i}": x for i, x in enumerate(_json_value(np.ravel(value)))}
            else:
                cells[name] = _json_value(value)
        if number == 0:
            file.write(csv_line(cells, delimiter))
        file.write(csv_line(cells.values(), delimiter))


def _write_arrays(path: Path, first: Row, rows: Iterator[Row], zipped: bool) -> None:
    names = [name for name, value in first.items() if zipped or np.ndim(value)]
    if not zipped and len(names) != 1:
        raise ConfigError("--out: .npy holds one vector per row. For these results, use .npz.")
    with ExitStack() as stack:
        columns = {
            name: _Column(stack.enter_context(tempfile.TemporaryFile(dir=path.parent)), first[name])
            for name in names
        }
        for row in rows:
            for name, column in columns.items():
                column.append(row[name])
        if not zipped:
            columns[names[0]].write(stack.enter_context(path.open("wb")))
            return
        archive = stack.enter_context(zipfile.ZipFile(path, "w"))
        for name, column in columns.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                column.write(file)


class _Column:
    """An array that is collected in a temporary file, since its header must state its length."""

    def __init__(self, spool: IO[bytes], first: Any) -> None:
        self._spool, self._rows = spool, 0
        self._dtype, self._shape = np.asarray(first).dtype, np.shape(first)

    def append(self, value: Any) -> None:
        self._rows += 1
        if self._dtype.kind == "U":
            self._dtype = np.promote_types(self._dtype, np.asarray(value).dtype)
            self._spool.write(json.dumps(_json_value(value)).encode() + b"\n")
        elif np.shape(value) != self._shape or self._dtype.hasobject:
            raise ConfigError("--out: these results don't fit in arrays. Use .jsonl.")
        else:
            self._spool.write(np.asarray(value, self._dtype).tobytes())

    def write(self, file: IO[bytes]) -> None:
        shape = (self._rows, *self._shape)
        header = {"descr": self._dtype.str, "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)
        self._spool.seek(0)
        if self._dtype.kind == "U":
            file.writelines(np.array(json.loads(x), self._dtype).tobytes() for x in self._spool)
        else:
            shutil.copyfileobj(self._spool, file)
