"""How checkpoints lie on disk, and how they are written so that a crash loses none.

A checkpoint is a folder, `checkpoints/step-N`, with these files:

- `model.safetensors`: the weights. If some are frozen, `trained.safetensors` takes its place, and
  the frozen ones are in the run's `frozen/` folder.
- `state.json` and `state.safetensors`: all else that the ranks share.
- `rank-N.json` and `rank-N.safetensors`: what differs between the ranks, if anything does.
- `NAME-A-B.safetensors`: rows A to B of the module with sharded state that is called NAME.
- `shard-N.safetensors`: under FSDP, rank N's rows of the tensors in the other state.
- `manifest.json`: the format, and a checksum of each other file. It is written last.
"""

import errno
import json
import logging
import os
import re
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from trainers.checkpoint.frozen import FROZEN, FrozenWeights, read_frozen
from trainers.checkpoint.migrations import FORMAT, migrate_model, migrate_rank_state, migrate_state
from trainers.checkpoint.snapshot import Snapshot
from trainers.checkpoint.state_file import (
    DamagedCheckpoint,
    Packer,
    StateFile,
    checksum_of,
    read_verified_file,
    unpack,
    write_synced,
)
from trainers.errors import InputError, TrainingError
from trainers.module_state import State
from trainers.protocols import HasShardedState
from trainers.rows import copy_rows
from trainers.system import heartbeat
from trainers.system.atomic_write import sync
from trainers.world import World

log = logging.getLogger(__name__)

MANIFEST = "manifest.json"
_ROW_FILE_BYTES = 64 * 2**20
# Files that are written at once, so that one's checksum and sync overlap with another's write.
_PARALLEL_FILES = 4

Tensors = Mapping[str, torch.Tensor]
Chunks = Iterable[bytes | memoryview]


class CheckpointWriter:
    """Writes one rank's files of a checkpoint.

    Once a method has returned, its tensors may change. Either they are on disk by then, or the
    snapshot has a copy of them, and `flush` will write that.

    Attributes:
        checksums: The checksum of each file that it has written.
        frozen: The checksums, and so the names, of the frozen files that the checkpoint needs.
    """

    def __init__(self, directory: Path, snapshot: Snapshot | None = None) -> None:
        self._directory, self._snapshot = directory, snapshot
        self._waiting: dict[str, Chunks] = {}
        self._adopted: set[int] = set()
        self.checksums: dict[str, str] = {}
        self.frozen: list[str] = []

    def adopt(self, tensors: Iterable[torch.Tensor]) -> None:
        """Take note of tensors on the host that nothing will change, so that they need no copy."""
        self._adopted |= {tensor.data_ptr() for tensor in tensors}

    def write_tensors(self, name: str, state: Mapping[str, Any]) -> None:
        self.write_files({name: StateFile.of(state)})

    def write_uncopied(self, name: str, state: Mapping[str, Any]) -> None:
        """Write tensors before this returns, even if the snapshot has room for a copy."""
        self._write({f"{name}.safetensors": StateFile.of(state).chunks()})

    def write_model(self, state: Mapping[str, Any], frozen: Mapping[str, set[str]]) -> None:
        """Write the model, but for what `FrozenWeights.store` has returned as `frozen`."""
        if not frozen:  # as a run's result is written, so that it can replace one
            self.write_files({"model": StateFile.of(state, about={})})
            return
        self.frozen += frozen
        shared = set().union(*frozen.values())
        # The rest gets another name than "model", so that nobody takes it for the whole model.
        self.write_tensors("trained", {k: x for k, x in state.items() if k not in shared})

    def write_tree(self, name: str, tree: Mapping[str, Any]) -> None:
        """Write nested state as a JSON file, and a file with its tensors."""
        packer = Packer()
        packed = {key: packer.pack(value, key) for key, value in tree.items()}
        text = {f"{name}.json": [json.dumps(packed, indent=1).encode()]}
        if self._snapshot:
            self._waiting |= text
        else:
            self._write(text)
        self.write_tensors(name, packer.tensors)

    def write_rows(self, name: str, module: HasShardedState) -> None:
        """Write this rank's rows of a module's tables, in small files that are named by range."""
        tables, first = module.rows(), module.first_row
        count = _count_rows(tables)
        per_file = max(1, _ROW_FILE_BYTES // sum(table[0].nbytes for table in tables.values()))
        files = {}
        for start in range(0, count, per_file):
            stop = min(start + per_file, count)
            rows = {key: table[start:stop] for key, table in tables.items()}
            files[f"{name}-{first + start}-{first + stop}"] = StateFile.of(rows)
        self.write_files(files)

    def write_files(self, files: Mapping[str, StateFile]) -> None:
        """Write safetensors files by name. The snapshot copies either all of them or none."""
        files = {f"{name}.safetensors": file for name, file in files.items()}
        tensors = [tensor for file in files.values() for tensor in file.tensors.values()]
        tensors = [tensor for tensor in tensors if not self._is_adopted(tensor)]
        copies = self._snapshot.copy(min(files), tensors) if self._snapshot and files else None
        if copies is None:
            self._write({name: file.chunks() for name, file in files.items()})
            return
        remaining = iter(copies)
        for name, file in files.items():
            copied = {
                k: x if self._is_adopted(x) else next(remaining) for k, x in file.tensors.items()
            }
            self._waiting[name] = replace(file, tensors=copied).chunks()

    def flush(self) -> dict[str, str]:
        """Write the files that the snapshot has copied, and return the checksums of all files."""
        waiting, self._waiting = self._waiting, {}
        self._write(waiting)
        return self.checksums

    def write_manifest(self, checksums: Mapping[str, str]) -> None:
        """Write the manifest, given the checksums of all ranks' files."""
        manifest = {"format": FORMAT, "crc32": dict(sorted(checksums.items()))}
        if self.frozen:
            manifest[FROZEN] = sorted(self.frozen)
        write_synced(self._directory / MANIFEST, [json.dumps(manifest, indent=1).encode()])

    def _is_adopted(self, tensor: torch.Tensor) -> bool:
        return tensor.is_cpu and tensor.data_ptr() in self._adopted

    def _write(self, files: Mapping[str, Chunks]) -> None:
        paths = [self._directory / name for name in files]
        with ThreadPoolExecutor(_PARALLEL_FILES, "checkpoint-file") as threads:
            each = threads.map if len(files) > 1 else map
            checksums = each(write_synced, paths, files.values())
            self.checksums.update(zip(files, checksums, strict=True))


class Checkpoint:
    """Reads a checkpoint's folder, and checks each file against the manifest as it does.

    Any method raises `DamagedCheckpoint` for a file that is missing or changed.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        try:
            manifest = json.loads((directory / MANIFEST).read_bytes())
            self.format, self._checksums = int(manifest["format"]), dict(manifest["crc32"])
            self._frozen = [f"{int(crc, 16):08x}" for crc in manifest.get(FROZEN, ())]
        except FileNotFoundError as error:
            raise DamagedCheckpoint(f"{directory / MANIFEST} is missing.") from error
        except (ValueError, KeyError, TypeError) as error:
            raise DamagedCheckpoint(f"{directory / MANIFEST} is damaged.") from error
        if self.format > FORMAT:
            raise InputError(
                f"{directory} has checkpoint format {self.format}, and this release reads up to "
                f"{FORMAT}. Upgrade launcher."
            )

    def read_model(self) -> State:
        """Return the whole state of the model's file, with its frozen weights and extra state."""
        if "trained.safetensors" not in self._checksums:
            return migrate_model(self, self.read_tensors("model"))
        frozen = {name: x for crc in self._frozen for name, x in self._read_frozen(crc).items()}
        return migrate_model(self, frozen | self.read_tensors("trained"))

    def read_state(self, tensors: bool = True, mapped: bool = False) -> dict[str, Any]:
        """Return the state that all ranks share.

        Args:
            tensors: If false, each tensor is left empty, which is much less to read.
            mapped: See `read_verified_file`.
        """
        return migrate_state(self.format, self.read_tree("state", tensors, mapped))

    def read_rank_state(self, rank: int) -> dict[str, Any]:
        """Return the state that one rank had for itself."""
        return migrate_rank_state(self.format, self.read_tree(f"rank-{rank}"))

    def read_tensors(self, name: str, mapped: bool = False) -> State:
        with self.verified(f"{name}.safetensors") as path:
            return read_verified_file(path, mapped)

    def read_tree(self, name: str, tensors: bool = True, mapped: bool = False) -> dict[str, Any]:
        """Return what `write_tree` has written, in the format that it was written in."""
        with self.verified(f"{name}.json") as path:
            packed = json.loads(path.read_bytes())
        return unpack(packed, self.read_tensors(name, mapped) if tensors else None)

    def row_files(self, name: str) -> list[tuple[range, str]]:
        """Return the files with a module's rows in order, each after the rows that it holds."""
        pattern = re.compile(rf"({re.escape(name)}-(\d+)-(\d+))\.safetensors")
        matches = filter(None, map(pattern.fullmatch, self._checksums))
        files = [(range(int(match[2]), int(match[3])), match[1]) for match in matches]
        return sorted(files, key=lambda file: file[0].start)

    @torch.no_grad()
    def load_rows(self, name: str, module: HasShardedState, keys: Collection[str]) -> None:
        """Copy this rank's rows into the module's tables with these keys, one file at a time.

        Any number of ranks may have written the files.
        """
        tables, first = module.rows(), module.first_row
        count, loaded = _count_rows(tables), 0
        for rows, file in self.row_files(name):
            start, stop = max(first, rows.start), min(first + count, rows.stop)
            if start < stop:
                saved = self.read_tensors(file)
                source = slice(start - rows.start, stop - rows.start)
                for key in keys:
                    copy_rows(key, saved, source, tables, slice(start - first, stop - first))
                loaded += stop - start
        if loaded != count:
            raise DamagedCheckpoint(f"{self.directory} lacks some of the {name}'s rows.")

    def verify(self) -> None:
        """Check every file of the checkpoint, one at a time."""
        for file in self._checksums:
            with self.verified(file):
                pass

    @contextmanager
    def verified(self, file: str) -> Iterator[Path]:
        """Check one file, and yield its path to read it. A running job may prune it meanwhile."""
        path = self.directory / file
        try:
            if checksum_of(path) != self._checksums.get(file):
                raise DamagedCheckpoint(f"{path} is damaged: its checksum is wrong.")
            yield path
        except FileNotFoundError as error:
            raise DamagedCheckpoint(f"{path} is missing.") from error

    def _read_frozen(self, crc: str) -> dict[str, torch.Tensor]:
        # Either the checkpoint or `checkpoints/` may be a link.
        places = (Path(os.path.abspath(self.directory)), self.directory.resolve())
        for place in places:
            if (tensors := read_frozen(place.parent.parent, crc)) is not None:
                return tensors
        raise DamagedCheckpoint(
            f"{places[0].parent.parent / FROZEN} lacks the frozen weights of "
            f"{self.directory.name}, so copy a whole run folder, and not its checkpoints alone."
        )


class CheckpointStore:
    """A run's `checkpoints/` folder.

    A checkpoint is written under a hidden name, synced and renamed. Only then are older ones
    deleted, down to the newest `keep` and the best. One checkpoint is written at a time.

    Args:
        spare_memory: Returns how many more bytes this process could take, even at its peak.
    """

    def __init__(
        self,
        directory: Path,
        world: World,
        keep: int | None,
        spare_memory: Callable[[], int] = lambda: 0,
    ) -> None:
        self.directory, self._world, self._keep = directory, world, keep
        self.frozen = FrozenWeights(directory.parent / FROZEN)
        self._snapshot = Snapshot(world.device, spare_memory)
        self._in_flight: Future[None] | None = None

    def path(self, step: int) -> Path:
        return self.directory / f"step-{step}"

    @property
    def has_failed(self) -> bool:
        """Whether the write in the background has failed. All ranks must then call `wait`."""
        writing = self._in_flight
        return writing is not None and writing.done() and writing.exception() is not None

    def save(
        self,
        step: int,
        write: Callable[[CheckpointWriter], None],
        best: int | None,
        background: bool = False,
    ) -> None:
        """Write a checkpoint. All ranks call this together.

        Args:
            step: The step that it is named after.
            write: Adds this rank's files. It is called at once, in the caller's thread.
            best: The step whose checkpoint is never deleted.
            background: Whether to return as soon as the state is copied, and let a thread write it.
                What is too large to copy is written before this returns.
        """
        self.wait()
        partial = self._partial_path(step)
        writer = CheckpointWriter(partial, self._snapshot if background else None)

        def write_own() -> None:
            if not partial.is_dir():
                raise TrainingError(f"output_dir: all nodes must share {self.directory.parent}.")
            write(writer)

        if background:
            self._snapshot.begin()
        with self._reporting_failure(step):
            self._world.on_main(lambda: partial.mkdir(parents=True))
            self._world.together(write_own)
        if not background:
            self._commit(step, writer, best, self._world)
            return
        self._snapshot.complete()
        thread = ThreadPoolExecutor(1, "checkpoint")
        self._in_flight = thread.submit(self._commit, step, writer, best, self._writers)
        thread.shutdown(wait=False)

    def wait(self) -> None:
        """Wait for the write in the background, if there is one, and raise its error."""
        writing, self._in_flight = self._in_flight, None
        if writing:
            writing.result()

    @cached_property
    def _writers(self) -> World:
        """The ranks' writer threads, whose exchanges must not mix with those of training."""
        return self._world.for_another_thread()

    @heartbeat.saving()
    def _commit(self, step: int, writer: CheckpointWriter, best: int | None, world: World) -> None:
        """Write what is left, and give the checkpoint its name once all ranks have done so."""
        partial = self._partial_path(step)

        def finish(checksums: list[dict[str, str]]) -> None:
            writer.write_manifest({file: crc for own in checksums for file, crc in own.items()})
            sync(partial)
            partial.rename(self.path(step))
            sync(self.directory)
            self._prune(best)

        with self._reporting_failure(step):
            checksums = world.together(writer.flush)
            self._snapshot.release()
            world.on_main(lambda: finish(checksums))
        log.debug("Saved %s", self.path(step))

    @contextmanager
    def _reporting_failure(self, step: int) -> Iterator[None]:
        """If a write fails, remove what there is of the checkpoint, and say what to do."""
        try:
            yield
        except OSError as error:
            if self._world.is_main:
                shutil.rmtree(self._partial_path(step), ignore_errors=True)
            full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
            remedy = "Free some disk space or lower checkpoint.keep" if full else "Fix that"
            raise TrainingError(
                f"Could not write {self.path(step)}: {error.strerror}. Earlier checkpoints are "
                f"whole. {remedy}, then run the same command to continue."
            ) from error

    def _partial_path(self, step: int) -> Path:
        return self.directory / f".step-{step}.partial"

    def _prune(self, best: int | None) -> None:
        if not self._keep:
            return
        for step in saved_steps(self.directory)[self._keep :]:
            if step != best:
                # Renamed first, so that a half-deleted folder never looks like a checkpoint.
                hidden = self.path(step).rename(self._partial_path(step))
                shutil.rmtree(hidden, ignore_errors=True)

    def tidy(self, step: int, best: int | None) -> None:
        """Prepare to continue from `step`. Later checkpoints are damaged, and are set aside."""
        for later in saved_steps(self.directory):
            if later > step:
                aside = self.directory / f"damaged-step-{later}"
                shutil.rmtree(aside, ignore_errors=True)
                self.path(later).rename(aside)
        for leftover in self.directory.glob(".step-*.partial"):
            shutil.rmtree(leftover)
        self._prune(best)


def saved_steps(directory: Path) -> list[int]:
    """Return the steps that have a checkpoint in `directory`, newest first."""
    matches = (re.fullmatch(r"step-(0|[1-9]\d*)", path.name) for path in directory.glob("step-*"))
    return sorted((int(match[1]) for match in matches if match), reverse=True)


def load_newest(directory: Path, world: World, load: Callable[[Checkpoint], None]) -> int | None:
    """Load the newest whole checkpoint, and return its step, or None if there is none at all."""
    steps, damage = world.on_main(lambda: saved_steps(directory)), []
    for step in steps:
        try:
            world.together(lambda: load(Checkpoint(directory / f"step-{step}")))  # noqa: B023
        except DamagedCheckpoint as error:
            damage.append(str(error))
        else:
            for cause in damage:
                log.warning("%s Falling back to step %d.", cause, step)
            return step
    if damage:
        raise InputError(
            f"{damage[0]} No earlier checkpoint is whole. Restore one from a backup, or move "
            f"{directory} away to start again from step 0."
        )
    return None


def load_from(folder: Path, world: World, load: Callable[[Checkpoint], None]) -> bool:
    """Load a checkpoint, or the newest in a run or in its `checkpoints/`.

    Return whether the folder had any.
    """
    if (folder / MANIFEST).is_file():
        world.together(lambda: load(Checkpoint(folder)))
        return True
    parent = folder if saved_steps(folder) else folder / "checkpoints"
    return load_newest(parent, world, load) is not None


def _count_rows(tables: Tensors) -> int:
    return len(next(iter(tables.values())))
