"""Finds a model's state among a file's, under whichever prefix it was saved, and loads it."""

import copy
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from trainers.checkpoint.result import TASK_PREFIX
from trainers.checkpoint.weights_file import StateDict
from trainers.errors import InputError
from trainers.globs import matches
from trainers.module_state import FitReport, load_state

# DistributedDataParallel, torch.compile and others put these at any depth of a name.
_WRAPPERS = re.compile(r"(?<![^.])(module|_orig_mod|_(checkpoint|fsdp)_wrapped_module)\.")


class _Prefixes(NamedTuple):
    """What stands before the same name in the file, and in the model."""

    file: str
    model: str


@dataclass(frozen=True)
class Match:
    """The part of a file that was loaded into a model.

    Attributes:
        fit: How that part fitted.
        state: That part, as it was given to the model's `load_state_dict`.
        prefix: What stands before its names in the file, such as "state_dict.net.".
        other_copy: The prefix of another copy of the model with other values, if the file has one.
    """

    fit: FitReport
    state: StateDict
    prefix: str
    other_copy: str | None


def load_matching(
    model: nn.Module, saved: StateDict, skip: Callable[[str], bool], same_model: bool = False
) -> Match:
    """Load the part of a file that has the most of the model's names.

    The names on either side may have a prefix that the other lacks. The caller must refuse a poor
    fit, and also a second copy of the model, since nothing tells which one the user wants.

    Args:
        model: What to load into.
        saved: The file's content, from `read_weights`.
        skip: Whether to leave out a name of the file's or of the model's.
        same_model: This very model saved the file, so buffers take their saved shapes.
    """
    own = model.state_dict()
    names = [name for name in saved if not skip(name)]
    pairings = _pair_names(names, [name for name in own if not skip(name)])

    def fitting(prefixes: _Prefixes) -> dict[str, Any]:
        """Return the file's tensors that have the model's shapes, by the model's names."""
        found = ((name, saved[file_name]) for name, file_name in pairings[prefixes].items())
        return {name: x for name, x in found if _same_shape(x, own[name])}

    def load(prefixes: _Prefixes) -> Match:
        state = _renamed(saved, prefixes, own, skip)
        if saved.is_ours or same_model:
            # Without the current versions, a module would convert the state as an old layout.
            state._metadata = getattr(own, "_metadata", {})
        fit = load_state(model, state, skip, resize_buffers=same_model)
        values = {name: state[name] for name in fit.loaded if name in state}
        # What lies below the chosen prefix is part of that state dict, and no second model.
        others = (x for x in pairings if not x.file.startswith(prefixes.file))
        copies = (x.file for x in others if _is_other_copy(fitting(x), values))
        return Match(fit, state, prefixes.file, next(copies, None))

    def quality(prefixes: _Prefixes) -> tuple[int, int, bool, int]:
        """Prefer more names, then more shapes, then the whole model, then the outermost prefix."""
        is_whole_model, depth = not prefixes.model, prefixes.file.count(".")
        return len(pairings[prefixes]), len(fitting(prefixes)), is_whole_model, -depth

    best = max(pairings, key=quality, default=_Prefixes(_common_prefix(names), ""))
    pairs_all_names = not best.model and len(pairings.get(best, ())) >= len(own)
    if best != ("", "") and not pairs_all_names:
        # The model's load hooks may know names that we can't pair, so it gets to try them first.
        parameters = dict(model.named_parameters()).keys()
        paired = len(parameters & pairings.get(best, {}).keys())
        before = copy.deepcopy(own)
        for prefix, _ in _splits(best.file):
            with suppress(InputError):
                match = load(_Prefixes(prefix, ""))
                if len(parameters & {*match.fit.loaded, *match.fit.misshapen}) >= max(paired, 1):
                    return match
            load_state(model, before, resize_buffers=True)
    return load(best)


def _pair_names(saved: Iterable[str], own: Iterable[str]) -> dict[_Prefixes, dict[str, str]]:
    """For each pair of prefixes under which names agree, map the model's names to the file's."""
    anywhere, near_top = defaultdict(list), defaultdict(list)
    for name in own:
        for start, ending in _splits(_without_wrappers(name)):
            anywhere[ending].append((start, name))
            if start.count(".") <= 1:
                near_top[ending].append((start, name))
    pairings: dict[_Prefixes, dict[str, str]] = defaultdict(dict)
    for file_name in saved:
        for prefix, ending in _splits(_without_wrappers(file_name)):
            # With long prefixes on both sides, every two layers would pair up.
            for start, name in (near_top if prefix else anywhere).get(ending, ()):
                pairings[_Prefixes(prefix, start)][name] = file_name
    return dict(pairings)


def _renamed(
    saved: StateDict, prefixes: _Prefixes, own: Collection[str], skip: Callable[[str], bool]
) -> StateDict:
    """Take the state under the file's prefix, and give it the model's prefix and wrappers."""
    paths = {start for name in own for start, _ in _splits(name)}
    # The longest comes last, and so wins: that is the module inside any wrappers.
    modules = {_without_wrappers(path): path for path in sorted(paths, key=len)}

    def rename(name: str) -> str | None:
        """Return the model's name for one of the file's, or None if it lies outside the prefix."""
        for start, ending in _splits(name):
            if _without_wrappers(start) == prefixes.file:
                own_name = prefixes.model + ending
                if own_name in own or own_name in paths:
                    return own_name
                if ending.startswith(TASK_PREFIX):
                    return ending
        # Any other name goes below the deepest of its modules that the model has.
        for wrapped, ending in reversed(list(_splits(name))):
            start = _without_wrappers(wrapped)
            if start.startswith(prefixes.file):
                path = prefixes.model + start.removeprefix(prefixes.file)
                if path in modules:
                    return modules[path] + ending
        return None

    state = StateDict()
    for file_name, value in saved.items():
        name = rename(file_name)
        if name is not None and not skip(file_name) and not skip(name):
            # Of "x" and "module.x", the one with the model's own name is loaded.
            state[file_name if name in saved and prefixes == ("", "") else name] = value
    for path, about in saved._metadata.items():
        name = rename(f"{path}." if path else "")
        if name is not None:
            state._metadata[name.removesuffix(".")] = about
    return state


def _common_prefix(names: Sequence[str]) -> str:
    """Return the longest dotted prefix that all the names have, apart from wrappers."""
    starts = [{start for start, _ in _splits(_without_wrappers(name))} for name in names]
    return max(set.intersection(*starts), key=len) if starts else ""


def _same_shape(saved: object, own: object) -> bool:
    if not isinstance(saved, torch.Tensor) or not isinstance(own, torch.Tensor):
        return False
    return is_lazy(own) or saved.shape == own.shape


def _is_other_copy(other: Mapping[str, torch.Tensor], loaded: Mapping[str, torch.Tensor]) -> bool:
    """Return whether `other` has most of the weights that were loaded, with other values."""
    shared = other.keys() & loaded.keys()
    if 2 * sum(loaded[name].numel() for name in shared) <= sum(map(torch.numel, loaded.values())):
        return False
    return not all(torch.equal(other[name].to(loaded[name]), loaded[name]) for name in shared)


def is_named(name: str, globs: Sequence[str]) -> bool:
    """Return whether a glob names this tensor, or a module that holds it."""
    spellings = (name, _without_wrappers(name)) if globs else ()
    return any(matches(glob, spelling) for spelling in spellings for glob in globs)


def _without_wrappers(name: str) -> str:
    return _WRAPPERS.sub("", name)


def _splits(name: str) -> Iterator[tuple[str, str]]:
    """For "a.b", yield ("", "a.b") and ("a.", "b")."""
    return ((name[: cut.end()], name[cut.end() :]) for cut in re.finditer(r"^|\.", name))
