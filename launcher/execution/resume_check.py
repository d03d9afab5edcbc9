"""`check --resume`: compares a short unbroken run with one that is stopped and resumed."""

import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors

from launcher.config.tree import Tree, leaves
from launcher.execution.process import run_in_process
from launcher.job.job import ATTRIBUTES_FILE, Job, Outcome
from launcher.runs.folder import RunFolder

#: The length of both runs, and the step at which one of them is stopped.
_STEPS, _STOP = 8, 3
#: The parts of the names of values that rightly differ between any two runs.
_NOT_REPRODUCIBLE = ("time/", "samples_per_second", "tokens_per_second", "memory/")
_MAX_NAMES = 8


def check_resume(config: Tree) -> Outcome:
    """Return a failure that names what differs between an unbroken run and a resumed one."""
    with tempfile.TemporaryDirectory() as scratch:
        unbroken, resumed = Path(scratch, "unbroken"), Path(scratch, "resumed")
        for folder, stop_after in ((unbroken, _STEPS), (resumed, _STOP), (resumed, _STEPS)):
            job = Job(
                _short_config(config, stop_after),
                folder,
                [],
                log=Path(os.devnull),
                lists_attributes=True,
            )
            outcome = run_in_process(job, from_server=True)
            if outcome.exit_code and not outcome.unmet:  # `expect` is for the whole run
                return outcome
        state = _differing(_state(unbroken), _state(resumed))
        lost = _differing(*(_json(run / ATTRIBUTES_FILE) for run in (unbroken, resumed)))
    if not state:
        return Outcome("finished")
    message = f"After a stop at step {_STOP} and a resume, this differs at step {_STEPS}: {state}."
    if lost:
        message += f"\nThese attributes differ too, and no checkpoint holds them: {lost}."
    remedy = "Keep state in a buffer, in get_extra_state(), or in an object with a state_dict()."
    return Outcome("failed", 1, f"{message}\n{remedy}")


def _short_config(config: Tree, stop_after: int) -> Tree:
    """Return the config of a short run. It pauses before the final scores, which can be slow."""
    changes: Tree = {
        "trainer": {"duration": f"{_STEPS + 1}steps", "stop_after": stop_after, "patience": None},
        "eval": {"every": config["eval"]["every"] and _STOP},
        "log": {"every": 1},
        "checkpoint": {"every": None, "keep": 1},
    }
    changes["trainer"] |= {"nodes": 1, "deterministic": True}
    changes = {name: config[name] | values for name, values in changes.items()}
    return config | changes | {"tracker": {}, "fork_from": None}


def _state(run: Path) -> Iterator[tuple[str, Any]]:
    """Yield the entries of the last checkpoint and the logged metrics, with tensors as hashes."""
    # Which weights are stored apart as frozen depends on when a run first saved.
    model = dict[str, int]()
    weights = (*run.glob("model.safetensors"), *run.glob("frozen/*.safetensors"))
    for file in (*weights, *run.glob(f"checkpoints/step-{_STEPS}/*")):
        if file.suffix == ".safetensors":
            tensors = safetensors.deserialize(file.read_bytes())
            hashes = {name: hash(bytes(x["data"])) for name, x in tensors}
            if file.parent.name == "frozen" or file.stem in ("model", "trained"):
                model |= hashes
            else:
                yield from ((f"{file.stem}: {key}", value) for key, value in hashes.items())
        elif file.name != "manifest.json":
            yield from ((f"{file.stem}: {key}", value) for key, value in _json(file))
    yield from ((f"model: {key}", value) for key, value in model.items())
    for event in RunFolder(run).read_events():
        yield from ((f"metric {name}", value) for name, value in event.items())


def _json(file: Path) -> Iterator[tuple[str, Any]]:
    return leaves(json.loads(file.read_bytes()))


def _values_by_name(entries: Iterator[tuple[str, Any]]) -> dict[str, list[Any]]:
    values: dict[str, list[Any]] = {}
    for name, value in entries:
        if not any(part in name for part in _NOT_REPRODUCIBLE):
            values.setdefault(name, []).append(value)
    return values


def _differing(*runs: Iterator[tuple[str, Any]]) -> str:
    """Return the names whose values differ between two runs, as a list for a message."""
    first, second = map(_values_by_name, runs)
    names = sorted(name for name in first | second if first.get(name) != second.get(name))
    # Any other difference changes the weights too, so they are listed last.
    names.sort(key=lambda name: name.startswith(("model:", "head", "state: progress")))
    more = f", and {len(names) - _MAX_NAMES} more" if len(names) > _MAX_NAMES else ""
    return ", ".join(names[:_MAX_NAMES]) + more
