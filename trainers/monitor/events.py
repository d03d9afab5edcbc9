"""`metrics.jsonl`: one strict JSON object per event."""

import json
import math
import os
from collections.abc import Mapping
from itertools import islice
from pathlib import Path


def finite_or_none(values: Mapping[str, float]) -> dict[str, float | None]:
    return {name: value if math.isfinite(value) else None for name, value in values.items()}


class EventLog:
    def __init__(self, path: Path, keep: int) -> None:
        """Keep the first events, up to the checkpoint that the run continues from."""
        path.touch()
        with path.open("r+b") as file:
            file.truncate(sum(len(line) for line in islice(file, keep) if line.endswith(b"\n")))
        self._path = path

    def append(self, step: int, values: Mapping[str, float]) -> None:
        with self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps({"step": step, **finite_or_none(values)}) + "\n")

    def sync(self) -> None:
        with self._path.open("ab") as file:
            os.fsync(file.fileno())
