"""A model's blocks: the modules that are sharded, or computed again, one at a time."""

from collections import Counter
from collections.abc import Iterator, Sequence

import torch
from torch import nn

from trainers.errors import InputError
from trainers.globs import select


def named_blocks(task: nn.Module, key: str, globs: Sequence[str]) -> list[nn.Module]:
    """Return the outermost modules that the globs of the setting `key` name.

    A module that can't be called, such as a `ModuleList`, stands for its members.
    """
    named: set[object] = set()
    for glob in globs:
        found = select(task, key, [glob])
        if not any(isinstance(each, nn.Module) for each in found):
            raise InputError(f"{key}: {glob!r} matches only parameters. Name their modules.")
        if any(isinstance(each, torch.jit.ScriptModule) for each in found):
            raise InputError(f"{key}: {glob!r} covers a TorchScript module. Name other modules.")
        named |= found

    def outermost(module: nn.Module) -> Iterator[nn.Module]:
        for part in module.children():
            yield from _callable_parts(part) if part in named else outermost(part)

    return list(dict.fromkeys(outermost(task)))


def repeated_blocks(module: nn.Module) -> list[nn.Module]:
    """Return the blocks that a model repeats, such as a transformer's layers or a ResNet's units.

    These are the outermost members of a `ModuleList`, or those of a `Sequential` or `ModuleDict`
    whose class occurs there more than once. A stage that is mostly a `Sequential` of such blocks
    gives way to them. Any other member of a `Sequential` that has layers but no blocks is one too.
    """
    blocks = []
    repeated = _repeated_members(module)
    for part in module.children():
        if isinstance(part, torch.jit.ScriptModule) or not _size(part):
            continue
        if part not in repeated:
            is_lone_block = isinstance(module, nn.Sequential) and _has_layers(part)
            blocks += repeated_blocks(part) or (_callable_parts(part) if is_lone_block else [])
            continue
        for block in filter(_size, _callable_parts(part)):
            inner = _blocks_of_stage(block)
            blocks += inner if 2 * sum(map(_size, inner)) > _size(block) else [block]
    return list(dict.fromkeys(blocks))


def _repeated_members(module: nn.Module) -> list[nn.Module]:
    members = list(module.children())
    if isinstance(module, nn.ModuleList):
        return members
    if not isinstance(module, nn.Sequential | nn.ModuleDict):
        return []
    counts = Counter(map(type, members))
    return [member for member in members if counts[type(member)] > 1]


def _blocks_of_stage(stage: nn.Module) -> list[nn.Module]:
    """Return the repeated members of its `Sequential`s, other than layers and plain chains."""
    chains = (part for part in (stage, *stage.children()) if isinstance(part, nn.Sequential))
    return [
        member
        for chain in chains
        for member in _repeated_members(chain)
        if _has_layers(member) and not isinstance(member, nn.Sequential)
    ]


def _callable_parts(module: nn.Module) -> list[nn.Module]:
    if type(module).forward is not nn.Module.forward:
        return [module]
    return [each for part in module.children() for each in _callable_parts(part)]


def _has_layers(module: nn.Module) -> bool:
    return any(map(_size, module.children()))


def _size(module: nn.Module) -> int:
    return sum(p.numel() for p in module.parameters() if not nn.parameter.is_lazy(p))
