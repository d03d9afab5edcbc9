"""Nested state as JSON plus tensors, so that nothing is ever pickled."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from trainers.errors import TrainingError


def pack(value: Any, tensors: dict[str, torch.Tensor], name: str) -> Any:
    """Strict JSON for `value`, whose tensors are moved to `tensors` under their dotted paths."""
    if isinstance(value, torch.Tensor):
        tensors[name] = value
        return {"$tensor": name}
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {"$float": str(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list | tuple):
        items = [pack(item, tensors, f"{name}.{index}") for index, item in enumerate(value)]
        return items if isinstance(value, list) else {"$tuple": items}
    if isinstance(value, Mapping):
        packed = {key: pack(item, tensors, f"{name}.{key}") for key, item in value.items()}
        plain = all(isinstance(key, str) and not key.startswith("$") for key in packed)
        return packed if plain else {"$items": list(packed.items())}
    raise TrainingError(
        f"Can't save {name}, of type {type(value).__name__}. State may hold tensors, numbers, "
        "text, and lists and dicts of those."
    )


def unpack(value: Any, tensors: Mapping[str, torch.Tensor]) -> Any:
    match value:
        case {"$tensor": name}:
            return tensors[name]
        case {"$float": text}:
            return float(text)
        case {"$tuple": items}:
            return tuple(unpack(items, tensors))
        case {"$items": items}:
            return {key: unpack(item, tensors) for key, item in items}
        case dict():
            return {key: unpack(item, tensors) for key, item in value.items()}
        case list():
            return [unpack(item, tensors) for item in value]
    return value
