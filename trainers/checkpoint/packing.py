"""Nested state as JSON plus tensors, so that nothing is ever pickled."""

import math
from collections import Counter, deque
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from trainers.errors import InputError

_COLLECTIONS: dict[str, Any] = {"$tuple": tuple, "$set": set, "$frozenset": frozenset}
#: safetensors lacks the others, whose bytes are stored instead.
_STORABLE_DTYPES = {
    *(torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.complex64),
    *(torch.float8_e4m3fn, torch.float8_e5m2, torch.bool),
    *(torch.int64, torch.int32, torch.int16, torch.int8),
    *(torch.uint64, torch.uint32, torch.uint16, torch.uint8),
}
_SPARSE_LAYOUTS = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc)


def is_storable(value: object) -> bool:
    """Return whether this is a tensor that safetensors takes as it is."""
    return (
        isinstance(value, torch.Tensor)
        and value.layout == torch.strided
        and value.dtype in _STORABLE_DTYPES
    )


class Packer:
    """Turns values into strict JSON, and collects their tensors under dotted paths."""

    def __init__(self) -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        self._names: dict[int, str] = {}  # a wrapper and what it wraps may list the same tensor

    def pack(self, value: Any, name: str) -> Any:
        if is_storable(value):
            return {"$tensor": self._keep(value, name)}
        if isinstance(value, torch.Tensor):
            return self._pack_unusual_tensor(value.detach(), name)
        if isinstance(value, torch.dtype):
            return {"$dtype": str(value).removeprefix("torch.")}
        if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
            packed = self.pack(torch.from_numpy(value.copy()), name)
            return {"$array": packed.get("$tensor", packed)}
        if isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, float) and not math.isfinite(value):
            return {"$float": str(value)}
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, bytes):
            return {"$bytes": value.hex()}
        if isinstance(value, Mapping):
            return self._pack_mapping(value, name)
        if isinstance(value, list | tuple | set | frozenset | deque):
            items = [self.pack(item, f"{name}.{index}") for index, item in enumerate(value)]
            if isinstance(value, deque):
                return {"$deque": items, "maxlen": value.maxlen}
            tags = (tag for tag, kind in _COLLECTIONS.items() if isinstance(value, kind))
            return items if isinstance(value, list) else {next(tags): items}
        raise _unstorable(name, f"is of type {type(value).__name__}")

    def _pack_unusual_tensor(self, tensor: torch.Tensor, name: str) -> Any:
        if tensor.layout in _SPARSE_LAYOUTS:
            coo = tensor.to_sparse_coo()
            layout = str(tensor.layout).removeprefix("torch.")
            parts = [coo._indices(), coo._values(), [*coo.shape], coo.is_coalesced(), layout]
            return {"$sparse": self.pack(parts, name)}
        if tensor.layout != torch.strided or tensor.is_quantized:
            raise _unstorable(name, f"is a tensor of {tensor.dtype} and {tensor.layout}")
        content = tensor.resolve_conj().contiguous().reshape(-1).view(torch.uint8)
        return {"$raw": self.pack([content, tensor.dtype, [*tensor.shape]], name)}

    def _pack_mapping(self, mapping: Mapping[Any, Any], name: str) -> Any:
        if any(isinstance(key, torch.Tensor) for key in mapping):
            raise _unstorable(name, "has tensors as its keys")
        packed = {key: self.pack(item, f"{name}.{key}") for key, item in mapping.items()}
        tag = "$counter" if isinstance(mapping, Counter) else "$items"
        if tag == "$items" and all(isinstance(k, str) and not k.startswith("$") for k in packed):
            return packed
        return {tag: [[self.pack(key, name), item] for key, item in packed.items()]}

    def _keep(self, tensor: torch.Tensor, name: str) -> str:
        if id(tensor) not in self._names:
            while name in self.tensors:  # as for the keys 1 and "1"
                name += "'"
            self.tensors[name], self._names[id(tensor)] = tensor, name
        return self._names[id(tensor)]


def unpack(value: Any, tensors: Mapping[str, torch.Tensor] | None) -> Any:
    """The inverse of `Packer.pack`. Without `tensors`, each tensor or array is an empty tensor."""
    match value:
        case {"$tensor": _} | {"$array": _} | {"$raw": _} | {"$sparse": _} if tensors is None:
            return torch.empty(0)
        case {"$tensor": name} if tensors:
            return tensors[name]
        case {"$array": str(name)} if tensors:
            return tensors[name].numpy()
        case {"$array": packed}:
            return unpack(packed, tensors).numpy()
        case {"$dtype": name}:
            return getattr(torch, name)
        case {"$raw": parts}:
            content, dtype, shape = unpack(parts, tensors)
            return content.clone().view(dtype).view(shape)  # the copy is aligned for the dtype
        case {"$sparse": parts}:
            indices, values, shape, coalesced, layout = unpack(parts, tensors)
            coo = torch.sparse_coo_tensor(
                indices, values, shape, is_coalesced=coalesced, check_invariants=True
            )
            return coo.to_sparse(layout=getattr(torch, layout))
        case {"$float": text}:
            return float(text)
        case {"$bytes": text}:
            return bytes.fromhex(text)
        case {"$deque": items, "maxlen": length}:
            return deque(unpack(items, tensors), length)
        case {"$items": items}:
            return dict(unpack(items, tensors))
        case {"$counter": items}:
            return Counter(dict(unpack(items, tensors)))
        case dict():
            for tag in value.keys() & _COLLECTIONS.keys():
                return _COLLECTIONS[tag](unpack(value[tag], tensors))
            return {key: unpack(item, tensors) for key, item in value.items()}
        case list():
            return [unpack(item, tensors) for item in value]
    return value


def _unstorable(name: str, problem: str) -> InputError:
    return InputError(
        f"A checkpoint can't hold {name}, which {problem}. Let its state_dict() give only "
        "tensors, arrays, numbers, text, and lists and dicts of those."
    )
