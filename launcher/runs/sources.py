"""Finds the run or the checkpoint that a sweep, `checkpoints/best` or a URL stands for."""

import json
import re
from pathlib import Path
from typing import TYPE_CHECKING

from launcher.errors import ConfigError
from launcher.runs.folder import Record, RunFolder
from launcher.runs.remote import is_remote
from trainers.progress import Objective

if TYPE_CHECKING:
    from launcher.runs.remote_cache import CachedFolder


def resolve_source(path: Path | str, whole_state: bool = False) -> Path:
    """Return the path with a sweep's best run, and a run's best checkpoint, written out.

    For a URL, it is the path of a local copy. Any other path is returned as it is.

    Args:
        path: What the user has named. It may go on, as `SWEEP/checkpoints/best/model.safetensors`.
        whole_state: Whether more than the weights is needed, so that only a checkpoint will do.
    """
    if is_remote(path):
        return fetch_source(str(path), whole_state)[0]
    path = Path(path)
    if _is_sweep(path):
        return best_run(path)
    if path.exists():
        return path
    folder = next((parent for parent in path.parents if parent.exists()), path)
    if folder.name == "checkpoints" and RunFolder(folder.parent).holds_run:
        folder = folder.parent
    rest = path.relative_to(folder).parts
    if _is_sweep(folder) and rest[0] in ("checkpoints", "model.safetensors"):
        folder = best_run(folder)
    if rest[:2] == ("checkpoints", "best") and RunFolder(folder).holds_run:
        return _best_checkpoint(RunFolder(folder), whole_state).joinpath(*rest[2:])
    return folder.joinpath(*rest)


def fetch_source(url: str, whole_state: bool = False) -> tuple[Path, str]:
    """Fetch what a URL stands for. Return its local path, and a URL that will always mean it."""
    from launcher.runs.remote_cache import CachedFolder, locate  # few commands need it

    remote, rest = locate(url)
    cache = CachedFolder(remote)
    with cache.lock:
        if not {"run.json", "sweep.json"} & cache.files.keys():
            return cache.fetch_as_it_is(), url
        cache.fetch_records()
        try:
            if _is_sweep(cache.path):
                run = remote / str(best_run(cache.path).relative_to(cache.path))
                return fetch_source(f"{run.url}/{rest}", whole_state)
            path = _fetch_from_run(cache, rest, whole_state)
        except ConfigError as error:
            raise ConfigError(str(error).replace(str(cache.path), str(remote))) from error
    return path, "/".join([remote.url, *path.relative_to(cache.path).parts])


def _fetch_from_run(cache: "CachedFolder", rest: str, whole_state: bool) -> Path:
    """Fetch a run with the one checkpoint that the path within it needs, and return that path."""
    run = RunFolder(cache.path)
    record, path = run.read_record(), run.path / rest
    cache.fetch_outlines()
    if rest.startswith("checkpoints/best"):
        path = resolve_source(path, whole_state)
    elif rest == "checkpoints" or (not rest and record["status"] != "finished"):
        if not cache.checkpoints:
            raise ConfigError(f"{run.path} has no checkpoint yet.")
        path = run.path / f"checkpoints/step-{max(cache.checkpoints)}"

    saved = checkpoints_of(run.path)
    steps = [step for step, folder in saved.items() if path.is_relative_to(folder)]
    if path == run.path and whole_state:
        steps = [record["step"]]
    elif path == run.path:
        step = record["best"]["step"] if result_is_best(run, record) else record["step"]
        # The result may lack the heads, which are then read from its checkpoint.
        if step in saved and json.loads((saved[step] / "state.json").read_bytes())["heads"]:
            steps = [step]
    cache.fetch_run(steps)
    if not path.exists():
        raise ConfigError(f"{path} does not exist.")
    return path


def best_run(sweep: Path) -> Path:
    """Return the finished run that comes first in a sweep's ranking."""
    try:
        names = list(json.loads((sweep / "sweep.json").read_bytes())["jobs"])
    except (ValueError, LookupError, TypeError) as error:
        raise ConfigError(f"{sweep / 'sweep.json'} is damaged. Name one of its runs.") from error
    scores: dict[Objective, dict[str, float]] = {}
    records = {
        x: RunFolder(sweep / x).read_record() for x in names if RunFolder(sweep / x).holds_run
    }
    finished = {
        name: x.get("objective") for name, x in records.items() if x["status"] == "finished"
    }
    for name, found in finished.items():
        if found and found["value"] is not None:
            scores.setdefault(Objective(found["name"], found["mode"]), {})[name] = found["value"]
    remedy = "Name one of its runs; launcher runs lists them."
    if finished and not any(finished.values()):
        raise ConfigError(
            f"{sweep} has no best run, since nothing ranks its jobs. Resume it with "
            "hydra.sweeper.mode and hydra.sweeper.objective, or name one of its runs."
        )
    if not scores:
        raise ConfigError(f"{sweep} is a sweep in which no run has finished with a score. {remedy}")
    if len(scores) > 1:
        objectives = " and ".join(f"{each.mode} {each.name}" for each in scores)
        raise ConfigError(f"{sweep} is a sweep with several objectives, {objectives}. {remedy}")
    objective, by_name = scores.popitem()
    choose = max if objective.mode == "max" else min
    return sweep / choose(sorted(by_name), key=by_name.__getitem__)


def checkpoints_of(run: Path) -> dict[int, Path]:
    """Return the folder of each of a run's checkpoints by its step, oldest first."""
    manifests = run.glob("checkpoints/step-*/manifest.json")
    folders = (x.parent for x in manifests if re.fullmatch(r"step-\d+", x.parent.name))
    return dict(sorted((int(folder.name.removeprefix("step-")), folder) for folder in folders))


def best_step(run: RunFolder, record: Record) -> int | None:
    """Return the step of the validation with the best objective, or None if there was none."""
    if record.get("best") and record["status"] not in ("running", "failed"):
        return int(record["best"]["step"])
    # The record may lag behind the checkpoints, or be ahead of them.
    saved = checkpoints_of(run.path)
    if not saved:
        return None
    file = saved[max(saved)] / "state.json"
    try:
        return json.loads(file.read_bytes())["progress"]["best_step"]
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise ConfigError(f"{file} is damaged, so the run's best step is unknown.") from error


def result_is_best(run: RunFolder, record: Record) -> bool:
    """Return whether the run's `model.safetensors` holds the weights of its best step."""
    best = record.get("best")
    if record["status"] != "finished" or not best or best["value"] != record["objective"]["value"]:
        return False
    if best["step"] == record["step"]:
        return True
    return bool(run.recorded_config(record)["trainer"]["patience"])


def _best_checkpoint(run: RunFolder, whole_state: bool) -> Path:
    record, saved = run.read_record(), checkpoints_of(run.path)
    step = best_step(run, record)
    if step is None:
        raise ConfigError(
            f"{run.path} has no best checkpoint, since none of its checkpoints has a finite "
            "validation score for the objective. To use its last weights, name the run's folder."
        )
    if step in saved:
        return saved[step]
    if not whole_state and result_is_best(run, record):  # `launcher clean` keeps only one copy
        return run.path
    raise ConfigError(
        f"{run.path}: its best checkpoint, step-{step}, was removed, as by launcher clean. For "
        "the weights that the run ended with, name its folder, and use weights= in place of "
        "fork_from=."
    )


def _is_sweep(path: Path) -> bool:
    return (path / "sweep.json").is_file()
