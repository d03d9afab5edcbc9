"""Loads state that comes from outside the run, and refuses what fits too poorly.

There are three ways in: `fork_from=` takes all of another run's state, `weights=` takes the weights
to start from, and a file that is scored must fit as a whole.
"""

import copy
import logging
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from pathlib import Path

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from trainers.checkpoint.centers import ARCFACE_CENTERS, Mask, SavedNames, load_centers
from trainers.checkpoint.matching import Match, is_named, load_matching
from trainers.checkpoint.result import (
    TASK_PREFIX,
    Result,
    has_result,
    head_prefixes,
    load_heads,
    read_result,
    tensors_of,
    weights_key,
)
from trainers.checkpoint.state_file import RESULT
from trainers.checkpoint.store import Checkpoint, load_from
from trainers.checkpoint.training import TrainingState
from trainers.checkpoint.weights_file import StateDict, download, read_weights, shown_url
from trainers.errors import InputError, suggest
from trainers.module_state import (
    EXTRA_STATE,
    FitReport,
    first_names,
    is_dense,
    load_state,
    memory_of,
)
from trainers.protocols import HasEmbeddingSize, offers, sharded_modules
from trainers.task import Task, enter_training_mode

log = logging.getLogger(__name__)

_MAX_MISFIT = 0.1  # the share of a model's weights that may differ from a file's
#: The first dimension of these layers' weights is their number of outputs.
_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)


@dataclass(frozen=True)
class Origin:
    """What is known about where some weights come from.

    Attributes:
        source: The path or URL.
        same_model: They were saved from this very model, so a buffer of another shape has grown.
        advice: What to tell the user if they don't fit.
        classes: The fingerprint of the classes that they were trained for, if that is known.
        center_names: The names of their class centers, by head, as far as those are known.
    """

    source: str
    same_model: bool = False
    advice: str = "Choose the model and the size of input that it was saved with."
    classes: str | None = None
    center_names: Mapping[str, SavedNames] = field(default_factory=dict)

    def __str__(self) -> str:
        return shown_url(self.source) if "://" in self.source else self.source


class _Globs:
    """The globs of `weights_skip`, and which of them have matched no name so far."""

    def __init__(self, globs: Sequence[str]) -> None:
        self.all, self.unused = globs, list(globs)

    def match(self, name: str) -> bool:
        """Return whether any glob matches the name, and note those that do as used."""
        self.unused = [glob for glob in self.unused if not is_named(name, [glob])]
        return is_named(name, self.all)


def fork(state: TrainingState, source: str) -> None:
    """Take all state from a checkpoint, or from the newest one of a run."""
    if not load_from(Path(source), state.stepper.world, state.fork):
        raise InputError(f"fork_from: {source} has no checkpoint. Name a run or a step-N folder.")


def load_weights(state: TrainingState, origin: Origin, skip: Sequence[str] = ()) -> dict[str, Mask]:
    """Start training from the weights in a file, a run, a checkpoint or at a URL.

    Args:
        state: What they are loaded into.
        origin: Where they come from.
        skip: Globs of the modules or tensors to leave out, by the model's names or the file's.

    Returns:
        For each head that `skip` doesn't name, which of its rows got no center.
    """
    task, new_rows = state.stepper.task, dict[str, Mask]()
    world, path, is_url = state.stepper.world, Path(origin.source), "://" in origin.source
    # A finished run's result comes before its checkpoints, since it may be of the best step.
    is_finished = not is_url and has_result(path)

    def start(saved: StateDict, result: Result, origin: Origin, same_classes: bool) -> None:
        globs = _Globs(skip)
        heads = [name for name in sharded_modules(task) if not _is_declined(task, name, globs)]
        _start_model(state, saved, origin, same_classes, globs)
        for name in heads:
            names = origin.center_names.get(name)
            new_rows[name] = load_centers(task, name, result, names, same_classes)

    def from_checkpoint(checkpoint: Checkpoint) -> None:
        classes = checkpoint.read_state(tensors=False)["fingerprint"].get("classes")
        same_classes = classes == state.fingerprint.get("classes")
        result, step = Result.of(checkpoint), replace(origin, source=str(checkpoint.directory))
        start(StateDict.of(result), result, step, same_classes)

    def from_file() -> None:
        if is_finished:
            result = read_result(path / RESULT)
            result.is_ours = True
            saved = StateDict.of(result)
        else:
            file = download(origin.source) if is_url else path
            saved = read_weights(file)
            result = Result(saved, file)
        same_classes = origin.classes in (None, state.fingerprint.get("classes", ""))
        start(saved, result, origin, same_classes)

    if is_url or is_finished or not load_from(path, world, from_checkpoint):
        # Rank 0 goes first, so that the others find the download in the cache.
        world.on_main(from_file)
        world.together(lambda: None if world.is_main else from_file())
    return new_rows


def load_whole(task: Task, saved: StateDict, origin: Origin, skip: Sequence[str] = ()) -> None:
    """Load weights that are used as they are, so that all of the file and the model must fit.

    `skip` names what the file holds besides the model. It never applies to the model's own state.
    """
    enter_training_mode(task, task.model)  # as `load_trained` does
    own = tensors_of(task).keys() | task.model.state_dict().keys()
    globs = _Globs(skip)
    match = _load(task, saved, origin, lambda name: name not in own and globs.match(name))
    if globs.unused:
        raise InputError(f"weights_skip: {globs.unused[0]} names nothing in {origin} to leave out.")
    if problem := replace(match.fit, unexpected=[]).problem:
        raise InputError(f"model: {origin} doesn't fit, since {problem}. {origin.advice}")
    _refuse_second_copy(match, origin)
    unused = _unused_weights(match)
    foreign = [name for name in unused if not name.startswith(TASK_PREFIX)]
    if foreign:
        raise InputError(
            f"model: {origin} also holds {first_names(foreign)}. Choose the model that it was "
            f"saved from. If these are no part of it, name them, as in {_skip_override(foreign)}."
        )
    load_heads(task, Result(saved, Path(origin.source)))
    log.info("Using %s.", f"{match.prefix}* in {origin}" if match.prefix else origin)


def _start_model(
    state: TrainingState, saved: StateDict, origin: Origin, same_classes: bool, globs: _Globs
) -> None:
    """Load the weights that fit, and report the others. Refuse a file of another model."""
    task = state.stepper.task
    own = tensors_of(task)
    stale: set[str] = set()  # the weights that suit only other classes
    if not same_classes and not sharded_modules(task):
        log.warning(
            "%s was trained for other classes than this run's. If they should be the same, check "
            "the data.",
            origin,
        )
        stale = {name for name in own if name.startswith(task.class_weights)}
    origin = replace(origin, same_model=origin.same_model and same_classes)
    with state.stepper.precision.masters.in_model():
        match = _load(task, saved, origin, lambda name: globs.match(name) or name in stale)
    if globs.unused:
        glob = globs.unused[0]
        raise InputError(
            f"weights_skip: {glob} names nothing in the model or in {origin}. "
            f"{suggest(glob, dict.fromkeys(name.partition('.')[0] for name in own))}"
        )
    _refuse_poor_fit(task, saved, match, origin, globs.all)
    _refuse_second_copy(match, origin)

    fit, where = match.fit, f"{match.prefix}* in {origin}" if match.prefix else origin
    log.info("Loaded %d of the model's %d tensors from %s.", len(fit.loaded), len(own), where)
    fresh = [*fit.misshapen, *fit.missing, *(name for name in own if name in stale)]
    if fresh:
        log.warning(
            "Not loaded, as they are absent or of another shape: %s. They are trained anew.",
            first_names(fresh),
        )
    if unused := _unused_weights(match):
        log.warning(
            "In the file but not in the model: %s. If it should have them, check its settings.",
            first_names(unused),
        )


def _is_declined(task: Task, head: str, globs: _Globs) -> bool:
    """Return whether `weights_skip` names this head, by any of the names that it goes by."""
    key = f"{head}.{weights_key(sharded_modules(task)[head])}"
    names = [key.removeprefix("model.") if key.startswith("model.") else TASK_PREFIX + key]
    if not any(name.startswith(f"{head}.") for name in task.model.state_dict()):
        names.append(key)  # many models have a `head` of their own, which comes first
    matched = [globs.match(name) for name in (*names, ARCFACE_CENTERS)]
    return any(matched)


def _load(task: Task, saved: StateDict, origin: Origin, skip: Callable[[str], bool]) -> Match:
    """Load the model as its own `load_state_dict` does, and then the task's other state."""
    saved = copy.copy(saved)
    for name in [name for name in saved if name.startswith(saved.head_prefixes)]:
        del saved[name]
    heads = head_prefixes(task)
    match = load_matching(
        task.model, saved, lambda name: name.startswith(heads) or skip(name), origin.same_model
    )
    if saved.unreadable and any(name.endswith(EXTRA_STATE) for name in match.fit.missing):
        raise InputError(
            f"weights: {first_names(saved.unreadable)} in {origin} holds objects, and loading "
            "them could run code. Let get_extra_state return only tensors, numbers, text, lists "
            "and dicts."
        )
    _refuse_quantized(task.model, match, origin)
    return replace(match, fit=_load_outside_model(task, match, skip, origin.same_model))


def _load_outside_model(
    task: Task, match: Match, skip: Callable[[str], bool], same_model: bool
) -> FitReport:
    """Load the task's state that is outside its model, and return how the whole task fitted."""
    heads = tuple(f"{name}." for name in sharded_modules(task))

    def is_left_out(name: str) -> bool:
        return name.startswith(("model.", *heads)) or skip(TASK_PREFIX + name)

    state = task.state_dict()
    own = [name for name in state if not is_left_out(name)]
    if not own:
        return match.fit
    saved = [name for name in match.fit.unexpected if name.startswith(TASK_PREFIX)]
    if not saved:
        return replace(match.fit, missing=match.fit.missing + [TASK_PREFIX + x for x in own])
    for name in own:
        del state[name]
    state |= {name.removeprefix(TASK_PREFIX): match.state[name] for name in saved}
    inside, outside = match.fit, load_state(task, state, is_left_out, same_model)
    return FitReport(
        loaded=inside.loaded | {TASK_PREFIX + k: x for k, x in outside.loaded.items()},
        missing=inside.missing + [TASK_PREFIX + name for name in outside.missing],
        misshapen=inside.misshapen | {TASK_PREFIX + k: x for k, x in outside.misshapen.items()},
        unexpected=[name for name in inside.unexpected if name not in saved]
        + [TASK_PREFIX + name for name in outside.unexpected],
    )


def _refuse_poor_fit(
    task: Task, saved: StateDict, match: Match, origin: Origin, skip: Sequence[str]
) -> None:
    """Refuse a file that lacks much of the model, or that holds a deeper one.

    The output layer may differ, and so may a few small layers, such as a pooler or a first layer
    for other channels.
    """
    fit, own = match.fit, task.model.state_dict(keep_vars=True)
    if not any(x.ndim for name, x in fit.loaded.items() if name in own):
        raise InputError(
            f"weights: nothing in {origin} fits this model. It has {first_names(saved)}, "
            f"and the model has {first_names(own)}. {origin.advice}"
        )
    outputs = _output_tensors(task, fit)
    counted = {
        memory_of(x)[0]: name  # a tied weight counts once
        for name, x in own.items()
        if is_dense(x)
        if not (name in outputs or name.startswith(task.class_weights) or is_named(name, skip))
    }
    sizes = {name: own[name].numel() for name in counted.values()}
    for name in sizes.keys() & fit.misshapen.keys():  # a layer that has shrunk loses more
        sizes[name] = max(map(math.prod, fit.misshapen[name]))
    total = sum(sizes.values())
    lacking = [name for name in sizes if name in fit.misshapen or name in fit.missing]
    unused = _unused_weights(match)
    further = [name for name in unused if _continues_a_list(task.model, name)]
    lost = sum(sizes[name] for name in lacking)
    if lost > _MAX_MISFIT * total:
        largest = max(lacking, key=sizes.__getitem__)
        cause = f"it lacks {first_names(name for name in lacking if name in fit.missing)}"
        if largest in fit.misshapen:
            cause = str(FitReport(misshapen={largest: fit.misshapen[largest]}).problem)
        cause, names = f"only {1 - lost / total:.0%} of the model's weights: {cause}", lacking
    elif sum(unused[name].numel() for name in further) > _MAX_MISFIT * total:
        cause, names = f"a deeper model: this one lacks {first_names(further)}", further
    else:
        return
    raise InputError(
        f"weights: {origin} holds {cause}. {origin.advice} To train the rest anew, name what to "
        f"leave out, as in {_skip_override(names)}."
    )


def _output_tensors(task: Task, fit: FitReport) -> set[str]:
    """Return the tensors that weren't loaded only because the model has outputs of its own.

    Those are known in two ways. A layer has another number of outputs than in the file, and no
    layer's inputs have changed to match. Or a layer is absent, and it alone has as many outputs as
    the model has.
    """
    model = task.model
    layers = {
        f"{path}.weight".lstrip("."): layer.weight
        for path, layer in model.named_modules()
        if isinstance(layer, _LAYERS) and not is_lazy(layer.weight)
    }
    inputs = {
        Fraction(now, was)  # a ratio, since flattening multiplies both
        for saved, own in fit.misshapen.values()
        for was, now in zip(saved[1:], own[1:], strict=False)
        if was
    }
    resized = {
        name: (saved[0], own[0])
        for name, (saved, own) in fit.misshapen.items()
        if saved and own and saved[0] and saved[1:] == own[1:]
    }
    widths = {
        x for name, x in resized.items() if name in layers and Fraction(x[1], x[0]) not in inputs
    }
    found = {name for name, change in resized.items() if change in widths}

    width = task.data_metadata.get("num_classes")
    if offers(model, HasEmbeddingSize):
        width = model.embedding_size
    absent = [name for name in fit.missing if name in layers and len(layers[name]) == width]
    if len(absent) == 1:
        own = model.state_dict()
        vectors = (name for name in fit.missing if getattr(own.get(name), "shape", ()) == (width,))
        found |= {*absent, *vectors}
    return found


def _continues_a_list(model: nn.Module, name: str) -> bool:
    """Return whether a name lies past the end of one of the model's lists of layers."""
    for part in name.split(".")[:-1]:
        child = model._modules.get(part)
        if child is None:
            return isinstance(model, nn.Sequential | nn.ModuleList) and part.isdigit()
        model = child
    return False


def _refuse_second_copy(match: Match, origin: Origin) -> None:
    """Refuse a file with two copies of the model, such as the weights and their average."""
    if match.other_copy is not None:
        # A copy that lies inside the other is the only one that a prefix can name.
        inner = match.prefix if match.prefix.startswith(match.other_copy) else match.other_copy
        raise InputError(
            f"weights: {origin} holds two models that fit, {match.prefix}* and "
            f"{match.other_copy}*. Leave one out, as in 'weights_skip=[{inner}*]'."
        )


def _refuse_quantized(model: nn.Module, match: Match, origin: Origin) -> None:
    """Refuse 8-bit weights for a model that has wider ones.

    Without their scales, they would load as numbers of quite another size.
    8-bit floats may also be a plain cast, but only if the file holds nothing that could scale them.
    """
    loaded, may_hold_scales = match.fit.loaded, bool(_unused_weights(match))

    def is_quantized(saved: torch.Tensor, own: torch.Tensor) -> bool:
        if saved.element_size() > 1 or own.element_size() == 1 or not own.is_floating_point():
            return False
        return may_hold_scales or not saved.is_floating_point()

    quantized = [
        name
        for name, own in model.named_parameters()
        if name in loaded and is_quantized(loaded[name], own)
    ]
    if quantized:
        raise InputError(
            f"weights: {origin} is quantized to 8 bits in {first_names(quantized)}, and the "
            "model is not. Use the weights from before quantization."
        )


def _unused_weights(match: Match) -> dict[str, torch.Tensor]:
    """Return what the model has no use for, except counters, indices and other plain values."""
    # A name that a load hook has made is not in the state.
    found = {name: match.state.get(name, torch.zeros(1)) for name in match.fit.unexpected}
    return {
        name: x
        for name, x in found.items()
        if isinstance(x, torch.Tensor) and (x.is_floating_point() or x.is_complex())
    }


def _skip_override(names: Iterable[str]) -> str:
    """Return the override that leaves out the blocks or layers with these tensors."""
    modules = dict.fromkeys(re.sub(r"(\.\d+)\..*|\.[^.]*$", r"\1", name) for name in names)
    return f"'weights_skip=[{','.join(list(modules)[:4])}]'"
