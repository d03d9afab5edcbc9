"""Upgrades a checkpoint's state as it is read, so that other code knows only the newest format."""

from typing import Any, Protocol

import torch

Tree = dict[str, Any]


def _from_format_1(tree: Tree) -> Tree:
    """Format 1 held an optimizer's `state` by parameter name, and no other objects."""
    by_name, groups = tree.pop("optimizer"), tree.pop("groups")
    optimizer = {
        "type": tree.pop("optimizer_type"),
        "parameters": list(by_name),
        "running": [],
        "loose": [],
        "state_dict": {"state": dict(enumerate(by_name.values())), "param_groups": groups},
    }
    added = {"ranks": 0, "scheduler": {}, "trainable": {}}
    return tree | {"optimizers": {"optimizer": optimizer}} | added


def _from_format_2(tree: Tree) -> Tree:
    """Format 2 held no modes, and its EMA averaged no buffers but those of torch's norms."""
    if ema := tree["optimizers"].get("trainer.ema"):
        ema["state_dict"] = {"averages": ema["state_dict"], "adds_buffers": False}
    return tree | {"in_eval_mode": None}


MIGRATIONS = (_from_format_1, _from_format_2)


def has_scored_weights(version: int, tree: Tree) -> bool:
    """Return whether a checkpoint's model file is sure to hold the weights that were scored.

    Before format 3, it didn't if a user's own optimizer had an eval mode.
    """
    kinds = {saved["type"] for saved in tree["optimizers"].values() if "running" in saved}
    return version >= 3 or kinds <= {*torch.optim.__all__, "Lamb", "NovoGrad"}


class _Checkpoint(Protocol):
    def read_state(self) -> Tree: ...

    def read_plain_state(self) -> Tree: ...


def extra_state_beside_the_model(version: int, checkpoint: _Checkpoint) -> Tree:
    """Return the entries that a model's file lacks, since it held only tensors before format 3."""
    saved = checkpoint.read_plain_state()["task"] if version < 3 else {}
    if not (names := [name for name, x in saved.items() if not isinstance(x, torch.Tensor)]):
        return {}
    saved = checkpoint.read_state()["task"]
    return {
        name.removeprefix("model.") if name.startswith("model.") else f"task.{name}": saved[name]
        for name in names
    }
