"""The step, the metrics and the objective of a Hydra program's job, for its record."""

from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from typing import Any

from launcher.config.tree import Tree
from launcher.runs.folder import Record, RunFolder
from launcher.scores import Scores, as_number, numbers_in

#: Among a function's returned scores, the name of a bare number, which is the objective's value.
_BARE = ""
#: What that number is called unless `hydra.sweeper.objective` names it.
UNNAMED = "value"


def returned_scores(value: Any) -> Scores:
    """Return the scores in what the program's function has returned.

    A tuple's first item counts as if it had been returned alone, and its other numbers are named
    by their places.
    """
    if is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in fields(value)}
    elif hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, Mapping):
        return numbers_in(value)
    if isinstance(value, tuple | list) and value:
        others = {f"{UNNAMED}_{place}": item for place, item in enumerate(value[1:], start=1)}
        return returned_scores(value[0]) | numbers_in(others)
    return {} if as_number(value) is None else numbers_in({_BARE: value})


def default_objective(returned: Scores, logged: Scores) -> str | None:
    """Return the name of a finished job's bare number or only score, or None if it has neither."""
    if _BARE in returned:
        return UNNAMED
    names = list(returned or logged)
    return names[0] if len(names) == 1 else None


def scored(folder: RunFolder, record: Record, objective: Tree) -> Record:
    """Return the record with its scores: the last that were logged, and then the returned ones.

    Args:
        folder: The job's folder.
        record: The job's record. Its `returned` scores are None until the function has ended.
        objective: The sweep's `objective` section, whose name may be None. Without a mode, the
            record gets no objective, so that nothing ranks it.
    """
    metrics = Scores()
    for event in folder.read_events():
        metrics |= event
    step, returned = metrics.pop("step", None), dict(record["returned"] or {})
    name = objective["name"]
    is_finished = record["status"] == "finished"
    if not name and is_finished:
        name = default_objective(returned, metrics)
    if _BARE in returned:
        returned[name] = returned.pop(_BARE)
    metrics |= returned
    value = metrics.get(name) if is_finished else None
    ranked_by = {"name": name, "mode": objective["mode"], "value": value}
    return record | {
        "step": None if step is None else int(step),
        "metrics": metrics,
        "objective": ranked_by if name and objective["mode"] else None,
    }
