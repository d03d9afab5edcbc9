"""What `eval`, `predict`, `export`, `audit` or `load_model` is asked to do."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Request:
    command: str
    checkpoint: Path | None = None  # in place of the run's own weights
    file: Path | None = None  # weights or ONNX, in place of a run
    given: frozenset[str] = frozenset()  # the keys that the user has overridden
    split: str = "val"
    input: Path = Path()
    out: Path = Path()
