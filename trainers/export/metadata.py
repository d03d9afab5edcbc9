"""Reads the metadata of a model's file, without importing torch."""

import json
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainers.errors import InputError

if TYPE_CHECKING:
    import onnx


def is_onnx(path: Path) -> bool:
    return path.suffix.lower() == ".onnx"


def read_onnx(path: Path) -> "onnx.ModelProto":
    """Read an ONNX model, without any weights that it keeps in other files."""
    import onnx

    try:
        model = onnx.load(path, "protobuf", load_external_data=False)
    except Exception as error:  # protobuf's errors have no common base with the system's
        raise InputError(f"{path} can't be read as an ONNX file: {error}.") from error
    if not model.graph.output:
        raise InputError(f"{path} is not an ONNX model, since it has no graph.")
    return model


def read_metadata(path: Path) -> dict[str, Any]:
    """Return those entries of a model file's metadata that are JSON, as an export's are."""
    texts: dict[str, str] = {}
    if is_onnx(path):
        texts = {entry.key: entry.value for entry in read_onnx(path).metadata_props}
    elif path.suffix.lower() == ".safetensors":
        from safetensors import SafetensorError, safe_open

        try:
            with safe_open(path, "numpy") as file:
                texts = file.metadata() or {}
        except (SafetensorError, OSError) as error:
            raise InputError(f"{path} can't be read as a safetensors file: {error}.") from error
    values = {}
    for name, text in texts.items():
        with suppress(ValueError):
            values[name] = json.loads(text)
    return values
