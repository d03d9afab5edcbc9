"""The file format: any state as safetensors and JSON, so that nothing is ever pickled.

A state dict is one safetensors file, in which each tensor has its own name. What safetensors can't
hold, such as extra state or a complex128 tensor, is packed as JSON in the file's metadata. Packed
JSON marks each type that JSON lacks with a tag, as in `{"$tuple": [1, 2]}`. A tied weight is
stored under its first name alone, as safetensors' own `save_model` does.

Files are written and read piece by piece, so that their bytes never lie in memory beside the
tensors. safetensors' own writer needs all tensors on the host at once, and gives no checksum.
"""

import json
import math
import os
import zlib
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import torch

from trainers.errors import InputError
from trainers.module_state import State
from trainers.system.atomic_write import replacing

RESULT = "model.safetensors"  # the file with the weights that a run ends with
CHECKSUM = "state_crc32"  # the entry of the metadata that holds the file's own checksum
_PACKED = "packed_state"  # the entry that holds what is no plain tensor
_TIED = "tied_weights"  # the entry that gives, for a name without a tensor, the name that has it
_METADATA = "__metadata__"  # the metadata's key in a safetensors header
CHUNK_BYTES = 4 * 2**20

_COLLECTIONS: dict[str, Any] = {"$tuple": tuple, "$set": set, "$frozenset": frozenset}
# The dtypes that safetensors has, in the order of its files, which keeps every tensor aligned.
# A tensor of any other dtype is stored as its bytes.
_STORABLE_DTYPES = {
    torch.uint64: "U64",
    torch.int64: "I64",
    torch.float64: "F64",
    torch.complex64: "C64",
    torch.float32: "F32",
    torch.uint32: "U32",
    torch.int32: "I32",
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.uint16: "U16",
    torch.int16: "I16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
_SPARSE_LAYOUTS = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc)


class DamagedCheckpoint(InputError):
    """A file of a checkpoint is missing or changed. An earlier checkpoint may still be whole."""


@dataclass(frozen=True)
class StateFile:
    """What a safetensors file will hold. The tensors are not copies, and may be on any device.

    Attributes:
        checks_itself: Whether the metadata also gets a checksum of the content.
    """

    tensors: dict[str, torch.Tensor]
    metadata: dict[str, str]
    checks_itself: bool

    @classmethod
    def of(cls, state: Mapping[str, Any], about: Mapping[str, str] | None = None) -> "StateFile":
        """Return the file for a state dict.

        Args:
            state: What to store.
            about: The metadata of a file that is used on its own. Such a file also gets a checksum
                of its content, since no manifest has one for it.
        """
        tensors = {name: value for name, value in state.items() if _is_storable(value)}
        metadata = {**(about or {}), "format": "pt"}
        others = [name for name in state if name not in tensors]
        if others:
            packer = Packer()
            packed = {name: packer.pack(state[name], name) for name in others}
            metadata[_PACKED] = json.dumps({"state": packed, "tensors": list(packer.tensors)})
            tensors |= packer.tensors
        if tied := _tied_names(tensors):
            metadata[_TIED] = json.dumps(tied)
        stored = {name: x.detach() for name, x in tensors.items() if name not in tied}
        return cls(stored, metadata, about is not None)

    def chunks(self) -> Iterator[bytes | memoryview]:
        """Yield the file's bytes. Each tensor is read only when its turn comes."""
        metadata = dict(self.metadata)
        if self.checks_itself:
            metadata[CHECKSUM] = _checksum(self.tensors, metadata)
        dtypes = list(_STORABLE_DTYPES)
        names = sorted(self.tensors, key=lambda x: (dtypes.index(self.tensors[x].dtype), x))
        header: dict[str, object] = {_METADATA: dict(sorted(metadata.items()))}
        start = 0
        for name in names:
            tensor = self.tensors[name]
            header[name] = {
                "dtype": _STORABLE_DTYPES[tensor.dtype],
                "shape": [*tensor.shape],
                "data_offsets": [start, start + tensor.nbytes],
            }
            start += tensor.nbytes
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)  # which keeps the tensors aligned
        yield len(text).to_bytes(8, "little") + text
        for name in names:
            yield from _bytes_of(self.tensors[name])


def write_state_file(path: Path, state: Mapping[str, Any], about: Mapping[str, str]) -> None:
    """Write a file that is used on its own, as a whole or not at all. `about` is its metadata."""
    with replacing(path) as partial, partial.open("wb") as file:
        file.writelines(StateFile.of(state, about).chunks())


def write_synced(path: Path, chunks: Iterable[bytes | memoryview]) -> str:
    """Put a file on disk, and return its checksum."""
    crc = 0
    with path.open("wb") as file:
        for chunk in chunks:
            crc = zlib.crc32(chunk, crc)
            file.write(chunk)
        file.flush()
        os.fsync(file.fileno())
    return f"{crc:08x}"


def checksum_of(path: Path) -> str:
    crc = 0
    with path.open("rb", buffering=0) as file:
        while chunk := file.read(CHUNK_BYTES):
            crc = zlib.crc32(chunk, crc)
    return f"{crc:08x}"


def read_verified_file(path: Path, mapped: bool = False) -> State:
    """Return the state in a safetensors file, which the caller has already verified.

    Args:
        mapped: Map the file, so that only the rows that are used are read. The caller then keeps
            none of the tensors, since their checkpoint may be deleted.
    """
    with safetensors.safe_open(path, "pt", backend="mmap" if mapped else "pread") as file:
        return _unpacked(file.get_tensors(), file.metadata() or {})


def read_state_file(path: Path) -> tuple[State, dict[str, str]]:
    """Return the state and the metadata of any safetensors file. Verify any checksum in it."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise damaged(path, "it is no whole safetensors file") from error
    if CHECKSUM in metadata and metadata[CHECKSUM] != _checksum(tensors, metadata):
        raise damaged(path, "its checksum is wrong")
    return _unpacked(tensors, metadata), metadata


def damaged(path: Path, reason: str) -> InputError:
    """Return the error for a damaged weights file."""
    is_result = (path.parent / "checkpoints").is_dir()
    remedy = f", or name a folder in {path.parent / 'checkpoints'}" if is_result else ""
    return InputError(f"{path} is damaged: {reason}. Restore it{remedy}.")


def tensor_digest(tensor: torch.Tensor) -> tuple[str, tuple[int, ...], int]:
    """Return a tensor's dtype, its shape, and a checksum of its values."""
    crc = 0
    for chunk in _bytes_of(tensor.detach()):
        crc = zlib.crc32(chunk, crc)
    return str(tensor.dtype), tuple(tensor.shape), crc


def _bytes_of(tensor: torch.Tensor) -> Iterator[memoryview]:
    """Yield a tensor's values in row-major order, in pieces that are cheap to bring to the host."""
    if tensor.nbytes <= CHUNK_BYTES:
        if tensor.numel():
            values = tensor.cpu().resolve_conj().resolve_neg().contiguous()
            # Unlike `reshape`, this gives a single element the stride that `view` demands.
            yield values.as_strided([values.numel()], [1]).view(torch.uint8).numpy().data
    elif len(tensor) == 1:
        yield from _bytes_of(tensor[0])
    else:
        for rows in tensor.split(max(1, CHUNK_BYTES // tensor[0].nbytes)):
            yield from _bytes_of(rows)


def _checksum(tensors: Mapping[str, torch.Tensor], metadata: Mapping[str, str]) -> str:
    texts = {name: text for name, text in metadata.items() if name != CHECKSUM}
    contents = json.dumps(
        [{name: tensor_digest(x) for name, x in tensors.items()}, texts], sort_keys=True
    )
    return str(zlib.crc32(contents.encode()))  # a number, since an export's entries are all JSON


def _unpacked(tensors: dict[str, torch.Tensor], metadata: Mapping[str, str]) -> State:
    """Return a file's tensors together with the state that is packed in its metadata."""
    tied = json.loads(metadata.get(_TIED, "{}"))
    tensors = tensors | {name: tensors[first] for name, first in tied.items()}
    if _PACKED not in metadata:
        return tensors
    packed = json.loads(metadata[_PACKED])
    parts = {name: tensors.pop(name) for name in packed["tensors"]}
    return tensors | {name: unpack(value, parts) for name, value in packed["state"].items()}


def _tied_names(tensors: Mapping[str, torch.Tensor]) -> dict[str, str]:
    """Return, for each further name of a tensor, its first name."""
    first_name: dict[object, str] = {}
    tied = {}
    for name, x in tensors.items():
        view = x.device, x.data_ptr(), x.dtype, x.shape, x.stride(), x.is_conj(), x.is_neg()
        if x.data_ptr() and first_name.setdefault(view, name) != name:
            tied[name] = first_name[view]
    return tied


def _is_storable(value: object) -> bool:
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
        """Return the value as JSON. `name` is its path, which names its tensors and any error."""
        if _is_storable(value):
            return {"$tensor": self._add_tensor(value, name)}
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
            for tag, kind in _COLLECTIONS.items():
                if isinstance(value, kind):
                    return {tag: items}
            return items
        raise _unstorable(name, f"is of type {type(value).__name__}")

    def _pack_unusual_tensor(self, tensor: torch.Tensor, name: str) -> Any:
        """Pack a sparse tensor as its indices and values, and one of a rare dtype as its bytes."""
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
        has_json_keys = all(isinstance(key, str) and not key.startswith("$") for key in packed)
        if has_json_keys and not isinstance(mapping, Counter):
            return packed
        tag = "$counter" if isinstance(mapping, Counter) else "$items"
        return {tag: [[self.pack(key, name), item] for key, item in packed.items()]}

    def _add_tensor(self, tensor: torch.Tensor, name: str) -> str:
        """Add a tensor to `tensors` unless it is there already, and return its name there."""
        if id(tensor) not in self._names:
            while name in self.tensors:  # the keys 1 and "1" give the same path
                name += "'"
            self.tensors[name], self._names[id(tensor)] = tensor, name
        return self._names[id(tensor)]


def unpack(value: Any, tensors: Mapping[str, torch.Tensor] | None) -> Any:
    """Rebuild what `Packer.pack` packed. Without `tensors`, each tensor or array is left empty."""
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
            for tag, kind in _COLLECTIONS.items():
                if tag in value:
                    return kind(unpack(value[tag], tensors))
            return {key: unpack(item, tensors) for key, item in value.items()}
        case list():
            return [unpack(item, tensors) for item in value]
    return value


def _unstorable(name: str, problem: str) -> InputError:
    return InputError(
        f"A checkpoint can't hold {name}, which {problem}. Let its state_dict() give only "
        "tensors, arrays, numbers, text, and lists and dicts of those."
    )
