"""`metrics.jsonl`: one strict JSON object per event."""

import json
import math
import os
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path


def finite_or_none(values: Mapping[str, float]) -> dict[str, float | None]:
    return {name: value if math.isfinite(value) else None for name, value in values.items()}


class EventLog:
    def __init__(self, path: Path, keep: int) -> None:
        """Keep the first events, up to the checkpoint that the run continues from."""
        path.touch()
        with path.open("r+b") as file:
            lengths = [len(line) for line in islice(file, keep) if line.endswith(b"\n")]
            file.truncate(sum(lengths))
        self._path = path
        self.count = len(lengths)

    def read(self, first: int) -> Iterator[tuple[int, dict[str, float]]]:
        """Yield each event's step and values, from this event on. A null becomes NaN."""
        with self._path.open("rb") as file:
            for line in islice(file, first, None):
                event = json.loads(line)
                step = event.pop("step")
                yield step, {name: math.nan if x is None else x for name, x in event.items()}

    def append(self, step: int, values: Mapping[str, float]) -> None:
        with self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps({"step": step, **finite_or_none(values)}) + "\n")
        self.count += 1

    def sync(self) -> None:
        with self._path.open("ab") as file:
            os.fsync(file.fileno())
