"""Upgrades what older releases have stored as it is read, so that no other code knows of them."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

import torch

from trainers.checkpoint.state_file import DamagedCheckpoint, damaged
from trainers.module_state import State

Tree = dict[str, Any]

# The keys of an optimizer's entry that format 3 has renamed.
_RENAMED = {"running": "changed_settings", "loose": "extra_parameters"}


class _Checkpoint(Protocol):
    format: int

    def read_model(self) -> State: ...

    def read_state(self, tensors: bool = True) -> Tree: ...


def _from_format_1(tree: Tree) -> Tree:
    """Format 1 held an optimizer's `state` by parameter name, no other objects, and no tokens."""
    by_name, groups = tree.pop("optimizer"), tree.pop("groups")
    optimizer = {
        "type": tree.pop("optimizer_type"),
        "parameters": list(by_name),
        "running": [],
        "loose": [],
        "state_dict": {"state": dict(enumerate(by_name.values())), "param_groups": groups},
    }
    tree["progress"].setdefault("tokens", 0)
    added = {"ranks": 0, "scheduler": {}, "trainable": {}}
    return tree | {"optimizers": {"optimizer": optimizer}} | added


def _from_format_2(tree: Tree) -> Tree:
    """Format 2 held no modes, and its EMA averaged no buffers but those of torch's norms."""
    if ema := tree["optimizers"].get("trainer.ema"):
        ema["state_dict"] = {"averages": ema["state_dict"], "adds_buffers": False}
    return tree | {"optimizers": _with_renamed_keys(tree["optimizers"]), "in_eval_mode": None}


_MIGRATIONS = (_from_format_1, _from_format_2)
#: The format that this release writes.
FORMAT = len(_MIGRATIONS) + 1


def migrate_state(version: int, tree: Tree) -> Tree:
    """Return the state that all ranks share, in the newest format."""
    for migrate in _MIGRATIONS[version - 1 :]:
        tree = migrate(tree)
    return tree


def migrate_rank_state(version: int, tree: Tree) -> Tree:
    """Return one rank's own state, in the newest format."""
    return tree | {"objects": _with_renamed_keys(tree["objects"])} if version < 3 else tree


def migrate_frozen(stored: State) -> State:
    """Return a frozen file's tensors. Format 2 stored a tied one under all its names, joined."""
    return {name: tensor for names, tensor in stored.items() for name in names.split(" = ")}


def migrate_model(checkpoint: _Checkpoint, state: State) -> State:
    """Return the state of a checkpoint's model file, together with its extra state.

    Before format 3, that file held only tensors, and the rest was part of the shared state.
    """
    if checkpoint.format >= 3:
        return state
    outline = checkpoint.read_state(tensors=False)["task"]
    names = [name for name, value in outline.items() if not isinstance(value, torch.Tensor)]
    if not names:
        return state
    saved = checkpoint.read_state()["task"]
    return state | {
        name.removeprefix("model.") if name.startswith("model.") else f"task.{name}": saved[name]
        for name in names
    }


def migrate_result(
    path: Path, state: State, equal: _Checkpoint | None, candidates: Iterable[_Checkpoint]
) -> State:
    """Return the whole state of a run's result from before format 3, or refuse it as damaged.

    Such a file has no checksum and no extra state. A checkpoint makes up for both.

    Args:
        path: The file.
        state: What it holds.
        equal: The checkpoint with the same weights, if there is one.
        candidates: The checkpoints that the file may have been written from.
    """
    if equal:
        return equal.read_model()
    for checkpoint in candidates:
        with suppress(DamagedCheckpoint):
            checkpoint.read_model()  # a damaged checkpoint says nothing about the file
            if _has_scored_weights(checkpoint):
                raise damaged(path, "it differs from the checkpoint that it was written from")
    return state


def _has_scored_weights(checkpoint: _Checkpoint) -> bool:
    """Return whether a checkpoint's model file is sure to hold the weights that were scored.

    Before format 3, it didn't if a user's own optimizer had an eval mode.
    """
    entries = checkpoint.read_state(tensors=False)["optimizers"].values()
    optimizers = {entry["type"] for entry in entries if "parameters" in entry}
    return checkpoint.format >= 3 or optimizers <= {*torch.optim.__all__, "Lamb", "NovoGrad"}


def _with_renamed_keys(objects: Tree) -> Tree:
    return {
        name: {_RENAMED.get(key, key): value for key, value in entry.items()}
        for name, entry in objects.items()
    }
