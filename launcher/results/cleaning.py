"""Finds the checkpoints that runs no longer need, and removes them.

A finished run keeps its `model.safetensors`, and a checkpoint only for what that file lacks: the
weights of another, better step, or a head's centers. A pruned run keeps its last and its best
checkpoint. All other runs keep everything.
"""

import json
import os
import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from safetensors import safe_open

from launcher.config.tree import is_program
from launcher.results.rows import RunRow
from launcher.runs.folder import RunFolder
from launcher.runs.lock import lock_folder
from launcher.runs.outputs import paths_in
from launcher.runs.sources import best_step, checkpoints_of, result_is_best
from trainers.checkpoint.result import RESULT, read_result
from trainers.checkpoint.state_file import CHECKSUM
from trainers.checkpoint.store import MANIFEST, Checkpoint
from trainers.errors import InputError
from trainers.system.atomic_write import partial_path

#: What a killed job has left of a checkpoint, or what a resume has set aside.
_LEFTOVER = re.compile(r"\.step-\d+\.partial|damaged-step-\d+")


@dataclass
class Cleaning:
    """What can be removed from one run."""

    row: RunRow
    folders: list[Path] = field(default_factory=list)
    #: Why checkpoints stay that would otherwise go.
    notes: list[str] = field(default_factory=list)

    @property
    def size(self) -> int:
        return sum(file.lstat().st_size for folder in self.folders for file in folder.iterdir())

    def carry_out(self) -> None:
        """Remove the folders, or raise `InputError` if a job has taken up the run meanwhile."""
        hidden: list[Path] = []
        with lock_folder(self.row.dir):
            if RunFolder(self.row.dir).read_record() != self.row.record:
                raise InputError("The run has changed since it was looked at.")
            # Renamed first, so that a half-deleted folder never looks like a checkpoint.
            for folder in self.folders:
                is_leftover = _LEFTOVER.fullmatch(folder.name)
                aside = folder if is_leftover else partial_path(folder)
                if aside in hidden:
                    shutil.rmtree(aside)
                    hidden.remove(aside)
                hidden.append(folder.rename(aside))
        for folder in hidden:
            shutil.rmtree(folder)


def paths_in_use(rows: Sequence[RunRow]) -> dict[Path, Path]:
    """Return each real path that one of the runs reads from elsewhere, with that run's folder."""
    used: dict[Path, Path] = {}
    for row in rows:
        paths = [*paths_in(row.config)]
        paths += [path for path in _checkpoint_paths(row.dir) if path.is_symlink()]
        if forked := row.config.get("fork_from"):  # a run's folder stands for its last checkpoint
            paths += [*checkpoints_of(Path(forked)).values()][-1:]
        used |= {path.resolve(): row.dir for path in paths}
    return used


def plan_cleaning(row: RunRow, used: dict[Path, Path]) -> Cleaning:
    """Return what can be removed from a run.

    Raises:
        InputError: If what the run would keep is missing or damaged.
    """
    plan, saved = Cleaning(row), checkpoints_of(row.dir)
    has_ended = row.record["status"] in ("finished", "pruned")
    if not has_ended or not row.config or is_program(row.config):
        return plan
    paths = _checkpoint_paths(row.dir)
    if any(path.is_symlink() for path in paths):
        plan.notes.append("Its checkpoints are behind a link, so another run may share them.")
        return plan
    plan.folders = [path for path in paths if _LEFTOVER.fullmatch(path.name) and path.is_dir()]
    if not saved:
        return plan

    needed = _needed_steps(RunFolder(row.dir), row, saved)
    spare = [folder for step, folder in saved.items() if step not in needed]
    for step in needed & saved.keys() if spare else ():
        Checkpoint(saved[step]).verify()
    for folder in spare:
        if reason := _reason_to_keep(folder, used):
            plan.notes.append(f"{folder.name} stays, since {reason}.")
        else:
            plan.folders.append(folder)
    return plan


def _checkpoint_paths(run: Path) -> list[Path]:
    folder = run / "checkpoints"
    return [folder, *sorted(folder.iterdir())] if folder.is_dir() else []


def _needed_steps(run: RunFolder, row: RunRow, saved: dict[int, Path]) -> set[int]:
    best = best_step(run, row.record)
    needed = set() if best is None else {best}
    if row.record["status"] == "pruned":
        return needed | {max(saved)}
    file = run.path / RESULT
    if not file.is_file():
        raise InputError(f"Its {RESULT} is missing.")
    result = read_result(file)  # which checks it for damage
    same = result.checkpoint
    if same is None:
        return needed | {max(saved)}
    step = next(step for step, folder in saved.items() if folder == same.directory)
    with safe_open(file, "pt") as opened:
        has_checksum = CHECKSUM in (opened.metadata() or {})
    lacks_heads = same.read_state(tensors=False)["heads"] and not result.head_prefixes
    if lacks_heads or not has_checksum:
        return needed | {step}
    return set() if step == best and result_is_best(run, row.record) else needed


def _reason_to_keep(folder: Path, used: dict[Path, Path]) -> str | None:
    real = folder.resolve()
    for path in (real, real.parent, *real.iterdir()):
        if path in used:
            return f"{used[path]} uses it"
    try:
        ours = {MANIFEST, *json.loads((folder / MANIFEST).read_bytes())["crc32"]}
    except (ValueError, LookupError, TypeError):
        return f"its {MANIFEST} can't be read"
    foreign = sorted(set(os.listdir(folder)) - ours)
    return f"it holds {foreign[0]}, which launcher didn't write" if foreign else None
