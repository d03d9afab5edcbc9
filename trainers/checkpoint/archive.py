"""One checkpoint folder: files of tensors and JSON, and a manifest of their checksums."""

import json
import os
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from trainers.atomic_write import write_synced
from trainers.checkpoint.migrations import MIGRATIONS, extra_state_beside_the_model
from trainers.checkpoint.packing import Packer, unpack
from trainers.checkpoint.state_file import State, deserialise, serialise
from trainers.errors import InputError

FORMAT = len(MIGRATIONS) + 1
MANIFEST = "manifest.json"
FROZEN = "frozen"  # the folder beside `checkpoints/`, and the manifest's list of files in it
_TIED = " = "


class DamagedCheckpoint(InputError):
    pass


class ArchiveWriter:
    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self.checksums: dict[str, str] = {}
        self.frozen: list[str] = []

    def write_tensors(self, name: str, state: Mapping[str, Any]) -> None:
        self._write(f"{name}.safetensors", serialise(state))

    def write_model(self, state: Mapping[str, Any]) -> None:
        """Write the model's file as a run's result is written, so that it can replace one."""
        self._write("model.safetensors", serialise(state, about={}))

    def write_tree(self, name: str, tree: Mapping[str, Any]) -> None:
        packer = Packer()
        packed = {key: packer.pack(value, key) for key, value in tree.items()}
        self._write(f"{name}.json", json.dumps(packed, indent=1).encode())
        self.write_tensors(name, packer.tensors)

    def write_manifest(self, checksums: Mapping[str, str]) -> None:
        manifest = {"format": FORMAT, "crc32": dict(sorted(checksums.items()))}
        manifest |= {FROZEN: sorted(self.frozen)} if self.frozen else {}
        write_synced(self._directory / MANIFEST, json.dumps(manifest, indent=1).encode())

    def _write(self, file: str, data: bytes) -> None:
        write_synced(self._directory / file, data)
        self.checksums[file] = checksum(data)


class Archive:
    """Checks each file against the manifest as it is read."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        try:
            manifest = json.loads(self._bytes(MANIFEST))
            version, self._checksums = int(manifest["format"]), dict(manifest["crc32"])
            self._frozen = [f"{int(crc, 16):08x}" for crc in manifest.get(FROZEN, ())]
        except DamagedCheckpoint:
            raise
        except (ValueError, KeyError, TypeError) as error:
            raise DamagedCheckpoint(f"{directory / MANIFEST} is damaged.") from error
        self.format = version
        if version > FORMAT:
            raise InputError(
                f"{directory} has checkpoint format {version}, and this release reads up to "
                f"{FORMAT}. Upgrade launcher."
            )

    @property
    def files(self) -> list[str]:
        return list(self._checksums)

    def read_model(self) -> State:
        """Return the whole state of the model's file, with its frozen weights and extra state."""
        return self._read_file("model") | extra_state_beside_the_model(self.format, self)

    def read_tensors(self, name: str) -> dict[str, torch.Tensor]:
        """The tensors of "model" are whole, also where the frozen ones are stored apart."""
        return {k: x for k, x in self._read_file(name).items() if isinstance(x, torch.Tensor)}

    def read_tree(self, name: str) -> dict[str, Any]:
        return unpack(json.loads(self._verified(f"{name}.json")), self.read_tensors(name))

    def read_state(self) -> dict[str, Any]:
        """The tree "state", in the newest format."""
        return self._migrated(self.read_tree("state"))

    def read_plain_state(self) -> dict[str, Any]:
        """The tree "state" with an empty tensor in place of each, which is much less to read."""
        packed = json.loads(self._verified("state.json"))
        return self._migrated(unpack(packed, None))

    def verify(self) -> None:
        """Check every file of the checkpoint, one at a time."""
        for file in self._checksums:
            self._verified(file)

    def _migrated(self, tree: dict[str, Any]) -> dict[str, Any]:
        for migrate in MIGRATIONS[self.format - 1 :]:
            tree = migrate(tree)
        return tree

    def _read_file(self, name: str) -> State:
        if name == "model" and self._is_split:
            frozen = {k: x for crc in self._frozen for k, x in self._read_frozen(crc).items()}
            return frozen | self._read_file("trained")
        return deserialise(self._verified(f"{name}.safetensors"))

    @property
    def _is_split(self) -> bool:
        return "trained.safetensors" in self._checksums

    def _read_frozen(self, crc: str) -> dict[str, torch.Tensor]:
        # Either the checkpoint or `checkpoints/` may be a link.
        places = (Path(os.path.abspath(self.directory)), self.directory.resolve())
        files = [frozen_file(place.parent.parent / FROZEN, crc) for place in places]
        if not (file := next(filter(Path.is_file, files), None)):
            raise DamagedCheckpoint(
                f"{files[0]} is missing. It holds the frozen weights of {self.directory.name}, so "
                "copy a whole run folder, and not its checkpoints alone."
            )
        if checksum(data := file.read_bytes()) != crc:
            raise DamagedCheckpoint(f"{file} is damaged: its checksum is wrong.")
        return load_frozen(data)

    def _verified(self, file: str) -> bytes:
        data = self._bytes(file)
        if checksum(data) != self._checksums.get(file):
            raise DamagedCheckpoint(f"{self.directory / file} is damaged: its checksum is wrong.")
        return data

    def _bytes(self, file: str) -> bytes:
        try:
            return (self.directory / file).read_bytes()
        except FileNotFoundError as error:
            raise DamagedCheckpoint(f"{self.directory / file} is missing.") from error


def frozen_file(directory: Path, crc: str) -> Path:
    return directory / f"{crc}.safetensors"


def serialise_frozen(tensors: Mapping[str, torch.Tensor]) -> bytes:
    """A tied weight, such as a language model's embedding, is stored once under all its names."""
    tied: dict[object, list[str]] = {}
    for name, x in tensors.items():
        tied.setdefault((x.data_ptr(), x.dtype, x.shape, x.stride()), []).append(name)
    return serialise({_TIED.join(names): tensors[names[0]] for names in tied.values()})


def load_frozen(data: bytes) -> dict[str, torch.Tensor]:
    stored = deserialise(data)
    return {name: tensor for names, tensor in stored.items() for name in names.split(_TIED)}


def checksum(data: bytes) -> str:
    return f"{zlib.crc32(data):08x}"
