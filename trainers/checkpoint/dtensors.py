"""How a checkpoint holds the state that FSDP splits over the ranks.

The weights are gathered on rank 0, so the model's file is the same under every strategy. Of all
other such tensors, each rank writes its own rows to `shard-N.safetensors`, and a placeholder stands
for the tensor in the checkpoint's nested state. Any number of ranks can read those files.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import keystr, tree_leaves, tree_map, tree_map_only, tree_map_with_path

from trainers.checkpoint.store import Checkpoint
from trainers.dtensors import (
    from_own_rows,
    has_split_rows,
    is_dtensor,
    local,
    own_rows,
    split_like,
    whole,
)
from trainers.module_state import State, is_dense
from trainers.world import World

_NAME = "sharded_tensor"  # the entry of a placeholder that names its rows in the ranks' files
_ALIGNMENT = 16  # bytes, which suits every dtype


def gather_on_main(state: Mapping[str, Any], world: World) -> State:
    """Return the state with whole tensors on rank 0's CPU, and nothing on the other ranks.

    All ranks call this. A tied weight is gathered once, and stays one tensor.
    """
    sharded = {id(x): x for x in state.values() if is_dtensor(x)}
    sizes = [x.nbytes + -x.nbytes % _ALIGNMENT if world.is_main else 0 for x in sharded.values()]
    # In one piece, which the system gets back once the file is written.
    places = torch.empty(sum(sizes), dtype=torch.uint8).split(sizes)
    gathered: dict[int, Tensor] = {}
    for (key, value), place in zip(sharded.items(), places, strict=True):
        tensor = whole(value)
        if world.is_main:
            gathered[key] = place[: value.nbytes].view(value.dtype).view(value.shape).copy_(tensor)
    return {k: gathered.get(id(x), x) for k, x in state.items()} if world.is_main else {}


def take_rows(tree: Any, world: World) -> tuple[Any, dict[str, Tensor]]:
    """Return nested state with placeholders for its DTensors, and this rank's rows of those."""
    rows: dict[str, Tensor] = {}
    names: dict[int, str] = {}  # a wrapper and what it wraps may list the same tensor

    def replace(path: Any, value: Any) -> Any:
        if not has_split_rows(value):
            return whole(value)  # such as a norm, of which each rank has a copy
        name = names.setdefault(id(value), keystr(path))
        rows[name] = local(value).detach()
        return {_NAME: name, "shape": [*value.shape], "dtype": value.dtype, "ranks": world.size}

    if not any(map(is_dtensor, tree_leaves(tree))):
        return tree, {}
    return tree_map_with_path(replace, tree), rows


def put_rows_back(tree: Any, checkpoint: Checkpoint, mesh: Any) -> Any:
    """Return what `take_rows` was given.

    Args:
        tree: The nested state with placeholders.
        checkpoint: The checkpoint with the rows, whose files are read one at a time.
        mesh: The `DeviceMesh` to split the tensors over, or None for whole tensors.
    """
    found = {x[_NAME]: x for x in tree_leaves(tree, _is_placeholder) if _is_placeholder(x)}
    if not found:
        return tree
    rank, ranks = (0, 1) if mesh is None else (mesh.get_local_rank(), mesh.size())
    wanted = {name: own_rows(x["shape"][0], rank, ranks) for name, x in found.items()}
    tensors = {
        name: torch.empty(len(wanted[name]), *x["shape"][1:], dtype=x["dtype"])
        for name, x in found.items()
    }
    writers = next(iter(found.values()))["ranks"]
    for writer in range(writers):
        saved: State = {}
        for name, own in wanted.items():
            written = own_rows(found[name]["shape"][0], writer, writers)
            start, stop = max(own.start, written.start), min(own.stop, written.stop)
            if start < stop:
                saved = saved or checkpoint.read_tensors(f"shard-{writer}", mapped=True)
                source = slice(start - written.start, stop - written.start)
                tensors[name][start - own.start : stop - own.start] = saved[name][source]
    if mesh is not None:
        for name, rows in tensors.items():
            tensors[name] = from_own_rows(rows, torch.Size(found[name]["shape"]), mesh)
    return tree_map(
        lambda x: tensors[x[_NAME]] if _is_placeholder(x) else x, tree, is_leaf=_is_placeholder
    )


def read_own_state(checkpoint: Checkpoint, parameters: Mapping[str, Tensor]) -> dict[str, Any]:
    """Return the shared state, with only this rank's rows of any optimizer state that is whole.

    Args:
        checkpoint: One that was written under any strategy.
        parameters: The task's parameters, by the names under which their state is saved.
    """
    sharded = {name: parameter for name, parameter in parameters.items() if is_dtensor(parameter)}
    if not sharded:
        return checkpoint.read_state()
    tree = checkpoint.read_state(mapped=True)
    copies: dict[int, Tensor] = {}
    for entry in tree["optimizers"].values():
        for index, name in enumerate(entry.get("parameters", ())):
            for value in tree_leaves(entry["state_dict"].get("state", {}).get(index)):
                if name in sharded and is_dense(value) and value.shape == sharded[name].shape:
                    copies[id(value)] = split_like(sharded[name], value)

    def copy(value: Tensor) -> Tensor:
        if id(value) not in copies:
            copies[id(value)] = value.clone()
        return copies[id(value)]

    return tree_map_only(Tensor, copy, tree)


def _is_placeholder(value: object) -> bool:
    return isinstance(value, dict) and _NAME in value
