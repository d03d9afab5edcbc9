"""A run's `frozen/` folder: weights that don't change, which all of its checkpoints share.

Each tensor is stored once. A file is named by its checksum, is whole before any checkpoint refers
to it, and is never changed. A tensor that changes later goes into each checkpoint.

A finished run's result holds all weights. `CRC.safetensors` then gives way to `CRC.json`, which has
only the tensors' digests, and checkpoints read those tensors from the result.
"""

import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import safetensors
import torch

from trainers.checkpoint.migrations import migrate_frozen
from trainers.checkpoint.state_file import (
    RESULT,
    DamagedCheckpoint,
    StateFile,
    checksum_of,
    read_verified_file,
    tensor_digest,
    write_synced,
)
from trainers.module_state import is_dense
from trainers.system.atomic_write import replace_file, sync

#: The folder beside `checkpoints/`, and the manifest's list of files in it.
FROZEN = "frozen"

Digests = Mapping[str, object]


class FrozenWeights:
    """Writes a run's frozen weights."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        # The digest of each stored tensor, by its file's checksum. The first save reads them.
        self._files: dict[str, Digests] | None = None

    def store(self, model: Mapping[str, Any], frozen: Collection[str]) -> dict[str, set[str]]:
        """Store the tensors named in `frozen`, unless they are here already.

        Return the names of those that a checkpoint may leave out, by their file's checksum.
        """
        if not frozen:
            return {}
        # Compared by content, since a moving average changes weights that have no gradient.
        digests = {name: tensor_digest(model[name]) for name in frozen}
        files = self._files = self._stored(model)
        new = [name for name in frozen if not any(name in stored for stored in files.values())]
        if new:
            crc = self._write_file({name: model[name] for name in new})
            files[crc] = {name: digests[name] for name in new}
        unchanged = {
            crc: {name for name in stored if stored[name] == digests.get(name)}
            for crc, stored in files.items()
        }
        return {crc: names for crc, names in unchanged.items() if names}

    def refer_to_result(self, result: Mapping[str, Any]) -> None:
        """Remove each file whose tensors are all in the run's result, which must be on disk."""
        for crc, stored in self._stored(result).items():
            if all(
                is_dense(result.get(k)) and tensor_digest(result[k]) == stored[k] for k in stored
            ):
                replace_file(self._directory / f"{crc}.json", json.dumps(stored).encode())
                self._path(crc).unlink()

    def _path(self, crc: str) -> Path:
        return self._directory / f"{crc}.safetensors"

    def _stored(self, model: Mapping[str, Any]) -> dict[str, Digests]:
        files = self._find_earlier_files(model) if self._files is None else self._files
        return {crc: digests for crc, digests in files.items() if self._path(crc).is_file()}

    def _find_earlier_files(self, model: Mapping[str, Any]) -> dict[str, Digests]:
        """Return the digests in the files that earlier launches have stored for this model."""
        for leftover in self._directory.glob(".*.partial"):
            leftover.unlink()
        files: dict[str, Digests] = {}
        remaining = set(model)
        for path in sorted(self._directory.glob("*.safetensors")):
            if checksum_of(path) != path.stem:
                continue  # it is damaged, and will be written again
            stored = {name: tensor_digest(x) for name, x in _read_file(path).items()}
            # A run that has begun again from step 0 may have another model.
            if stored.keys() <= remaining and any(
                stored[k] == tensor_digest(model[k]) for k in stored
            ):
                files[path.stem] = stored
                remaining -= stored.keys()
        return files

    def _write_file(self, tensors: Mapping[str, torch.Tensor]) -> str:
        """Store the tensors in a new file, and return its checksum."""
        self._directory.mkdir(exist_ok=True)
        sync(self._directory.parent)
        partial = self._directory / ".new.partial"
        try:
            crc = write_synced(partial, StateFile.of(tensors).chunks())
            partial.replace(self._path(crc))
        finally:
            partial.unlink(missing_ok=True)
        sync(self._directory)
        return crc


def read_frozen(run: Path, crc: str) -> dict[str, torch.Tensor] | None:
    """Return the frozen weights that a run has stored under this checksum, or None if it hasn't."""
    file, digests = (run / FROZEN / f"{crc}{suffix}" for suffix in (".safetensors", ".json"))
    if file.is_file():
        if checksum_of(file) != crc:
            raise DamagedCheckpoint(f"{file} is damaged: its checksum is wrong.")
        return _read_file(file)
    return _read_from_result(run / RESULT, digests) if digests.is_file() else None


def _read_file(path: Path) -> dict[str, torch.Tensor]:
    return migrate_frozen(read_verified_file(path))


def _read_from_result(result: Path, digests: Path) -> dict[str, torch.Tensor]:
    problem = DamagedCheckpoint(
        f"{result} is missing or damaged, and the run's checkpoints read their frozen weights from "
        "it. Restore it."
    )
    try:
        wanted, state = json.loads(digests.read_bytes()), read_verified_file(result)
        tensors = {name: state[name] for name in wanted}
    except (OSError, ValueError, KeyError, safetensors.SafetensorError) as error:
        raise problem from error
    if json.dumps({name: tensor_digest(x) for name, x in tensors.items()}) != json.dumps(wanted):
        raise problem
    return tensors
