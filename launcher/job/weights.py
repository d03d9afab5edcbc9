"""What is known about the run that `weights=` names, or in which the named file lies."""

from dataclasses import replace
from pathlib import Path

from launcher.config.built_in import schema_of
from launcher.config.hidden import comparable
from launcher.config.tree import Tree, show
from launcher.runs.folder import RunFolder
from trainers.checkpoint.sources import Origin
from trainers.schema.components import Dataset


def origin_of_weights(config: Tree) -> Origin:
    origin, path = Origin(config["weights"]), Path(config["weights"])
    if "://" in origin.source or not (run := _run_at(path)):
        return origin
    was, now = comparable(run.read_config()), comparable(config)
    changed = [
        key
        for key in was
        if key.partition(".")[0] in ("model", "dataset") and was[key] != now.get(key, was[key])
    ]
    shape_keys = schema_of(config, "dataset", Dataset).shape_keys
    if causes := [key for key in changed if key.startswith("model") or key in shape_keys]:
        settings = " ".join(f"{key}={show(was[key])}" for key in causes)
        advice = f"Unlike this run, that one had {settings}. Use its model and input size."
        origin = replace(origin, advice=advice)
    classes = run.read_record()["fingerprint"].get("classes", "")
    return replace(origin, same_model=not changed, classes=classes)


def _run_at(path: Path) -> RunFolder | None:
    """Other files that a user keeps in a run's folder say nothing about that run."""
    return RunFolder(path) if RunFolder(path).holds_run else RunFolder.of_weights(path)
