"""`metrics.jsonl`: one strict JSON object per event."""

import json
import math
import os
import weakref
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path

from trainers.errors import TrainingError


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
        # Held open, so that no event goes to another run that has taken the folder's place.
        self._file = path.open("ab", buffering=0)
        weakref.finalize(self, self._file.close)
        self.count = len(lengths)

    def read(self, first: int) -> Iterator[tuple[int, dict[str, float]]]:
        """Yield each event's step and values, from this event on. A null becomes NaN."""
        with self._path.open("rb") as file:
            for line in islice(file, first, None):
                event = json.loads(line)
                step = event.pop("step")
                yield step, {name: math.nan if x is None else x for name, x in event.items()}

    def append(self, step: int, values: Mapping[str, float]) -> None:
        line = (json.dumps({"step": step, **finite_or_none(values)}) + "\n").encode()
        while line:  # a disk that fills up takes only a part, and raises at the next attempt
            line = line[self._file.write(line) :]
        self.check_is_in_place()
        self.count += 1

    def sync(self) -> None:
        os.fsync(self._file.fileno())
        self.check_is_in_place()

    def check_is_in_place(self) -> None:
        """Stop the run before it writes anything else to a folder that is no longer its own."""
        with suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(self._file.fileno()), self._path.stat()):
                return
        raise TrainingError(f"{self._path} was deleted or moved while its job was running.")
