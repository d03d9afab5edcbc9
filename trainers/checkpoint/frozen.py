"""A run's `frozen/` folder: weights that don't change, which all of its checkpoints share.

Each tensor is stored once. A file is named by its checksum, is whole before any checkpoint refers
to it, and is never changed or removed. A tensor that changes later goes into each checkpoint.
"""

from collections.abc import Collection, Mapping
from pathlib import Path

import torch

from trainers.atomic_write import replace_file, sync
from trainers.checkpoint.archive import (
    ArchiveWriter,
    checksum,
    frozen_file,
    load_frozen,
    serialise_frozen,
)
from trainers.checkpoint.state_file import digest

Tensors = Mapping[str, torch.Tensor]


class FrozenWeights:
    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._files: dict[str, Mapping[str, object]] | None = None  # each tensor's digest, by file

    def write_model(self, writer: ArchiveWriter, model: Tensors, frozen: Collection[str]) -> None:
        """Add the model to a checkpoint, but for those `frozen` tensors that this folder holds."""
        if not frozen:
            writer.write_model(model)
            return
        # Compared by content, since a moving average changes weights that have no gradient.
        digests = {name: digest(model[name]) for name in frozen}
        files = self._find(model) if self._files is None else self._files
        files = {crc: x for crc, x in files.items() if frozen_file(self._directory, crc).is_file()}
        if new := [name for name in frozen if not any(name in each for each in files.values())]:
            files[self._store({name: model[name] for name in new})] = {k: digests[k] for k in new}
        self._files, shared = files, set[str]()
        for crc, stored in files.items():
            if same := {name for name in stored if stored[name] == digests.get(name)}:
                writer.frozen.append(crc)
                shared |= same
        # Under another name, so that nobody takes this file for the whole model.
        writer.write_tensors("trained", {k: x for k, x in model.items() if k not in shared})

    def _find(self, model: Tensors) -> dict[str, Mapping[str, object]]:
        """What earlier launches have stored. A file that is damaged is written again."""
        for leftover in self._directory.glob(".*.partial"):
            leftover.unlink()
        files: dict[str, Mapping[str, object]] = {}
        unclaimed = set(model)
        for path in sorted(self._directory.glob("*.safetensors")):
            if checksum(data := path.read_bytes()) == path.stem:
                stored = {name: digest(x) for name, x in load_frozen(data).items()}
                # A run that has begun again from step 0 may have another model.
                if stored.keys() <= unclaimed and any(
                    was == digest(model[name]) for name, was in stored.items()
                ):
                    files[path.stem] = stored
                    unclaimed -= stored.keys()
        return files

    def _store(self, tensors: Tensors) -> str:
        crc = checksum(data := serialise_frozen(tensors))
        self._directory.mkdir(exist_ok=True)
        sync(self._directory.parent)
        replace_file(frozen_file(self._directory, crc), data)
        return crc
