"""What a dashboard implements to be a `tracker` option."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from PIL.Image import Image


@dataclass(frozen=True)
class RunInfo:
    name: str
    directory: Path
    first_step: int  # events from this step on were lost with an earlier launch, and come again
    settings: Mapping[str, object]  # dotted config keys
    objective: str


class Tracker(Protocol):
    def start(self, run: RunInfo) -> None: ...

    def log(self, step: int, values: Mapping[str, float | Image]) -> None: ...

    def flush(self) -> None: ...

    def close(self) -> None: ...
