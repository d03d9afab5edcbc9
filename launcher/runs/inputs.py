"""A run's inputs, which are its config, data, code and starting weights, and checks for changes.

`run.json` records them. `inputs.config` is the config, `inputs.files` has a hash of the files of
each split and of each setting that names any, `fingerprint` is the task's summary of its data, and
`code` has a hash of each of the user's modules. `inputs.accepted` lists the changes that
`data=current` has accepted.

The checks here need no job. Those that a job makes are in `launcher.job.inputs`.
"""

import hashlib
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from launcher.config.tree import META, Tree, select, unescape
from launcher.errors import ConfigError
from launcher.runs.differences import data_moved
from launcher.runs.folder import Record, RunFolder, hashed_keys
from launcher.runs.lock import lock_folder

if TYPE_CHECKING:
    from launcher.runs.input_files import Changes, InputFiles

#: The labels of the files that a data set or a task lists. Any other label is a setting's key.
SPLITS = ("train", "val", "test", "targets")
STARTING_POINTS = ("weights", "fork_from")
#: The statuses of a run that no job will continue.
_ENDED = ("finished", "pruned")
_SHOWN_PATHS = 5


def accepts_changes(config: Tree) -> bool:
    """Return whether the command has `data=current`."""
    return select(config, f"{META}.data") == "current"


def versions(record: Record) -> dict[tuple[str, str], list[str]]:
    """Return the versions of each input that the run was trained with, oldest first.

    The keys are ("data", name of a fingerprint), ("files", label) and ("code", file).
    """
    inputs = record.get("inputs", {})
    stages = [entry.get("before", {}) for entry in inputs.get("accepted", ())]
    stages += [{"code": launch.get("code", {})} for launch in record.get("launches", ())]
    code = {file: entry["hash"] for file, entry in record.get("code", {}).items()}
    stages += [
        {"data": record.get("fingerprint", {}), "files": inputs.get("files", {}), "code": code}
    ]
    if "holdout_format" in record:  # each format holds out other samples of the same data
        stages.append({"data": {"hold-out": f"format {record['holdout_format']}"}})
    found: dict[tuple[str, str], list[str]] = {}
    for stage in stages:
        for kind, values in stage.items():
            for name, value in values.items():
                history = found.setdefault((kind, name), [])
                if history[-1:] != [value]:
                    history.append(value)
    return found


def acceptance(step: int, changes: "Changes", before: Tree | None = None) -> dict[str, Any]:
    """Return an entry of `inputs.accepted`. `before` has the hashes of the inputs used so far."""
    time = datetime.now(UTC).isoformat(timespec="seconds")
    entry = {"time": time, "step": step, "paths": [*changes][:_SHOWN_PATHS], "count": len(changes)}
    return entry | ({"before": before} if before else {})


def refusal(run: Path, changes: Mapping[str, bool], details: str = "") -> ConfigError:
    """Return the error for changed inputs. `changes` says of each path whether it is certain."""
    if details or any(changes.values()):
        cause = "its inputs have changed"
        paths = [path for path, is_certain in changes.items() if is_certain]
        remedy = "Restore them, or choose a new output_dir. To accept the change, add data=current."
    else:
        cause = "these files have new times, and there is too much data to compare the content"
        paths = list(changes)
        remedy = "If the content is as it was, add data=current. If not, choose a new output_dir."
    lines = [f"Can't use the run in {run}: {cause}.", *details.splitlines()]
    lines += [f"  {path}" for path in paths[:_SHOWN_PATHS]]
    if len(paths) > _SHOWN_PATHS:
        lines.append(f"  and {len(paths) - _SHOWN_PATHS:,} more")
    return ConfigError("\n".join([*lines, remedy]))


def is_done(folder: RunFolder, record: Record | None, config: Tree) -> bool:
    """Return whether it is certain, without starting a job, that nothing is left to do."""
    if record is None or record["status"] != "finished":
        return False
    if data_moved(folder.recorded_config(record), config, hashed_keys(record)):
        return False
    try:
        InputCheck().check(folder, record, config, accepts_changes(config))
    except LostFileList:
        return False
    return True


class LostFileList(ConfigError):
    """A run's list of files is lost, so that only a job can find and compare them again."""


class InputCheck:
    """Checks runs' files at their recorded paths. Files that runs share are checked only once."""

    def __init__(self) -> None:
        self._seen: dict[object, tuple[InputFiles, Changes]] = {}

    def check(self, folder: RunFolder, record: Record, config: Tree, accept: bool) -> None:
        """Refuse a run whose files have changed, or with `accept` record that they have."""
        if select(record, "inputs.files") == {} and not (folder.path / "data_files.zip").exists():
            return
        from launcher.runs.input_files import write_input_files  # imports NumPy

        try:
            now, changes = self._compare(folder, record, config)
        except LostFileList:
            if accept:
                return
            raise
        if not changes:
            return
        if not accept:
            raise refusal(folder.path, changes)
        if record["status"] in _ENDED:  # any other run's next job records it
            with lock_folder(folder.path):
                record_acceptance(folder, changes)
                write_input_files(folder.path, now)

    def _compare(
        self, folder: RunFolder, record: Record, config: Tree
    ) -> tuple["InputFiles", "Changes"]:
        from launcher.runs import input_files

        # An unfinished run goes on from its own checkpoint, so its starting weights may change.
        is_over = record["status"] in _ENDED
        starts = {key: config[key] for key in STARTING_POINTS if config[key] and is_over}
        lists = (folder.path / input_files.INPUT_FILES, folder.path / input_files.WRITTEN_FILES)
        hashes = [*map(_hash_of, lists)]
        key = (*hashes, *starts.items(), is_over)
        if key in self._seen and hashes[0]:
            return self._seen[key]

        earlier = input_files.read_input_files(folder.path)
        if earlier is None or (select(record, "inputs.files") and not earlier):
            raise LostFileList(
                f"{lists[0]} is missing or damaged, so the run's files can't be compared. "
                "Restore it, or add data=current."
            )
        if not is_over:  # nothing in it depends on the test data yet
            earlier.pop("test", None)
        written = input_files.WrittenFiles(config, folder.path)
        sources = {k: input_files.starting_files(k, Path(unescape(x))) for k, x in starts.items()}
        now = input_files.stamp_files(sources, earlier, written)
        others = {label: sets for label, sets in earlier.items() if label not in now}
        now |= input_files.stamp_in_place(others, written)
        self._seen[key] = now, input_files.compare_files(earlier, now, written)
        return self._seen[key]


def record_acceptance(folder: RunFolder, changes: "Changes") -> None:
    """Record `data=current` in a run that has ended, which keeps its original hashes."""
    record = folder.read_record()
    accepted = record.setdefault("inputs", {}).setdefault("accepted", [])
    accepted.append(acceptance(record["step"], changes))
    folder.write_record(record)


def _hash_of(file: Path) -> bytes:
    with suppress(OSError):
        return hashlib.sha256(file.read_bytes()).digest()
    return b""
