"""A state dict as a safetensors file, in which each tensor has its own name.

What safetensors can't hold, such as extra state or a complex128 tensor, is packed as JSON in the
file's metadata.
"""

import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from trainers.checkpoint.packing import Packer, is_storable, unpack
from trainers.errors import InputError

State = dict[str, Any]
_PACKED, CHECKSUM = "packed_state", "state_crc32"
_METADATA = "__metadata__"  # its place in the header


def serialise(state: Mapping[str, Any], about: Mapping[str, str] | None = None) -> bytes:
    """Return the file's bytes. With `about`, its metadata, it also holds its own checksum."""
    tensors = {name: value for name, value in state.items() if is_storable(value)}
    metadata = {**(about or {}), "format": "pt"}
    if others := [name for name in state if name not in tensors]:
        packer = Packer()
        packed = {name: packer.pack(state[name], name) for name in others}
        metadata[_PACKED] = json.dumps({"state": packed, "tensors": list(packer.tensors)})
        tensors |= packer.tensors
    # Tied weights share memory, which safetensors refuses, so repeats are copied.
    seen, separate = set(), {}
    for name, tensor in tensors.items():
        memory = tensor.untyped_storage().data_ptr()
        values = tensor.detach().resolve_conj().resolve_neg()
        separate[name] = values.to("cpu", copy=memory in seen).contiguous()
        seen.add(memory)
    if about is not None:
        metadata[CHECKSUM] = _checksum(separate, metadata)
    data = safetensors.torch.save(separate, metadata=metadata)
    return data if len(metadata) == 1 else _with_sorted_metadata(data)


def deserialise(data: bytes) -> State:
    """The inverse of `serialise`, for bytes that are known to be whole."""
    return _unpacked(safetensors.torch.load(data), _split(data)[0].get(_METADATA, {}))


def read_state_file(path: Path) -> tuple[State, dict[str, str]]:
    """Return the state and the metadata of any safetensors file, and check its checksum if any."""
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
    is_result = (path.parent / "checkpoints").is_dir()
    remedy = f", or name a folder in {path.parent / 'checkpoints'}" if is_result else ""
    return InputError(f"{path} is damaged: {reason}. Restore it{remedy}.")


def digest(tensor: torch.Tensor) -> tuple[str, tuple[int, ...], int]:
    """Return a tensor's dtype, its shape, and a checksum of its values."""
    values = tensor.detach().resolve_conj().cpu().contiguous().reshape(-1)
    content = values.view(torch.uint8).numpy().data if len(values) else b""
    return str(tensor.dtype), tuple(tensor.shape), zlib.crc32(content)


def _split(data: bytes) -> tuple[dict[str, Any], memoryview]:
    """Return a file's header, and the tensors' bytes."""
    end = 8 + int.from_bytes(data[:8], "little")
    return json.loads(data[8:end]), memoryview(data)[end:]


def _with_sorted_metadata(data: bytes) -> bytes:
    """safetensors writes metadata in a random order, and equal state should give equal files."""
    header, values = _split(data)
    header[_METADATA] = dict(sorted(header[_METADATA].items()))
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)  # which keeps the tensors aligned
    return b"".join([len(text).to_bytes(8, "little"), text, values])


def _checksum(tensors: Mapping[str, torch.Tensor], metadata: Mapping[str, str]) -> str:
    texts = {name: text for name, text in metadata.items() if name != CHECKSUM}
    contents = json.dumps([{name: digest(x) for name, x in tensors.items()}, texts], sort_keys=True)
    return str(zlib.crc32(contents.encode()))  # a number, since an export's entries are all JSON


def _unpacked(tensors: dict[str, torch.Tensor], metadata: Mapping[str, str]) -> State:
    if _PACKED not in metadata:
        return tensors
    packed = json.loads(metadata[_PACKED])
    parts = {name: tensors.pop(name) for name in packed["tensors"]}
    return tensors | {name: unpack(value, parts) for name, value in packed["state"].items()}
