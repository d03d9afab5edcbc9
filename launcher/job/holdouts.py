"""What a run records of its hold-out, and what a job takes over from the runs before it."""

import io
import json
from dataclasses import replace
from pathlib import Path

import numpy as np

from launcher.config.built_in import built_in_option
from launcher.config.tree import Tree, select
from launcher.errors import ConfigError
from launcher.runs.differences import holds_out
from launcher.runs.folder import RunFolder
from trainers.data.holdout import NO_KEYS
from trainers.data.migrations import SplitHistory
from trainers.scored_task import ScoredTask
from trainers.system.atomic_write import replace_file
from trainers.task import Task

#: Who was held out, for people to read.
_HOLDOUT_FILE = "holdout.json"
#: The keys of the identities or samples that the run, or one that it started from, trained on.
_TRAINED_FILE = "trained_on.npy"


def history_of(run: RunFolder) -> SplitHistory:
    """Return how this run splits its data."""
    metadata, file = run.read_metadata(), run.path / _TRAINED_FILE
    if metadata is None:
        history = SplitHistory.without_metadata(run.read_record()["format"])
    else:
        history = SplitHistory.of(metadata)
    if not file.exists():
        return history
    try:
        return replace(history, seen=np.load(file, mmap_mode="r"))
    except (OSError, ValueError, EOFError) as error:
        raise ConfigError(f"{file} is damaged. Restore it, or remove it.") from error


def history_for(config: Tree, directory: Path, related: RunFolder | None) -> SplitHistory:
    """Return how a training job splits its data.

    Args:
        config: The job's config.
        directory: The job's folder.
        related: The run whose way of splitting the job must share: its own, the one that it forks
            from, or another of its sweep.
    """
    history = history_of(related) if related else SplitHistory()
    if related and (related.path == directory or config["fork_from"]):
        return history
    source = RunFolder.around(Path(config["weights"])) if config["weights"] else None
    if source is None:
        return replace(history, seen=NO_KEYS)
    theirs = history_of(source)
    if not (theirs.legacy_holdout and holds_out(config) and holds_out(source.read_config())):
        return replace(history, seen=theirs.seen)
    before = source.read_config()
    return history.starting_from_legacy(
        theirs,
        task=built_in_option("task", before["task"]),
        metadata=source.read_metadata() or {},
        fingerprint=source.read_record()["fingerprint"],
        same_data=select(before, "dataset.path") == select(config, "dataset.path"),
        is_alone=related is None,
    )


def write_holdout(folder: Path, task: Task) -> None:
    """Record who was held out, and the keys of all that this run and its sources train on."""
    if not isinstance(task, ScoredTask):
        return
    holdout = task.holdout
    if holdout and holdout.names:
        record = {"unit": holdout.unit, "samples": len(holdout.held), "held_out": holdout.names()}
        text = json.dumps(record, indent=2, ensure_ascii=False) + "\n"
        replace_file(folder / _HOLDOUT_FILE, text.encode(errors="backslashreplace"))
    trained = holdout.trained if holdout else task.training_keys()
    if trained is not None:
        seen, content = task.split_history.seen, io.BytesIO()
        np.save(content, np.union1d(trained, seen) if len(seen) else trained)
        replace_file(folder / _TRAINED_FILE, content.getvalue())
