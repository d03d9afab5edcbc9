"""How the globs in settings such as `trainer.freeze` name modules and parameters."""

from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING

from trainers.errors import InputError, nearest

if TYPE_CHECKING:
    from torch import nn


def matches(glob: str, name: str, owner: str | None = None, parents: bool = True) -> bool:
    """Return whether a glob names a module or a tensor.

    Args:
        glob: A pattern such as `layer1` or `*.bias`. A `*` also matches dots.
        name: A dotted name, such as `layer1.0.bias`.
        owner: "model" or "task", if the glob may begin with that.
        parents: Whether naming a module also names all that it holds.
    """
    if owner and glob.partition(".")[0] in ("model", "task"):
        full_name = f"{owner}.{name}".rstrip(".")
        if matches(glob, full_name, parents=parents):
            return True
    return fnmatchcase(name, glob) or (parents and fnmatchcase(name, f"{glob}.*"))


def select(task: "nn.Module", key: str, globs: Iterable[str]) -> set[object]:
    """Return the task's modules and parameters that the globs of the setting `key` name.

    Raises:
        InputError: If a glob names nothing.
    """
    selected: set[object] = set()
    for glob in globs:
        found = {member for owner, name, member in _members(task) if matches(glob, name, owner)}
        if not found:
            raise InputError(f"{key}: {glob!r} matches no module or parameter. {_hint(task, glob)}")
        selected |= found
    return selected


def parameters_by_name(task: "nn.Module") -> dict[str, "nn.Parameter"]:
    """Return each of the task's parameters once, by the name that settings use.

    That is its name in the model, or else in the task. If both have the same name, the task's
    begins with `task.`.
    """
    found = dict(task.named_parameters())
    return {
        f"task.{name}" if f"model.{name}" in found else name.removeprefix("model."): parameter
        for name, parameter in found.items()
    }


def _members(task: "nn.Module") -> Iterator[tuple[str, str, object]]:
    """Yield each module and parameter, after its owner and its name in that owner."""
    modules = task.named_modules(remove_duplicate=False)
    for name, member in (*modules, *task.named_parameters(remove_duplicate=False)):
        first, _, rest = name.partition(".")
        if first == "model":
            yield "model", rest, member
        elif name:
            yield "task", name, member


def _hint(task: "nn.Module", glob: str) -> str:
    names = [name for _, name, _ in _members(task)]
    if any(matches(f"*.{glob}", name) for name in names):
        return f"Did you mean '*.{glob}'?"
    if close := nearest(glob, names, cutoff=0.75):
        return f"Did you mean {close}?"
    examples = list(parameters_by_name(task))
    return f"Their names look like {', '.join(dict.fromkeys(examples[:2] + examples[-2:]))}."
