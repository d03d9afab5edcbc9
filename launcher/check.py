"""`launcher check`: say whether a config would run, and leave nothing behind."""

from collections.abc import Sequence
from pathlib import Path

from launcher.config.tree import Tree, select
from launcher.jobs.job import Job
from launcher.jobs.memory import head_memory, in_units
from launcher.runs.folder import RunFolder
from launcher.train import report, run_job


def check(config: Tree, overrides: Sequence[str], build: bool) -> int:
    if config["output_dir"]:
        RunFolder(Path(config["output_dir"])).admit(config)
    if build:
        outcome = run_job(Job(config, Path(), list(overrides), rehearsal=True))
        if outcome.exit_code:
            return report(outcome) if outcome.error else outcome.exit_code
    print(f"ok{describe_head(config)}")
    return 0


def describe_head(config: Tree) -> str:
    if "head" not in config:
        return ""
    classes, width = select(config, "dataset.num_classes"), select(config, "model.embedding_size")
    if not (isinstance(classes, int) and isinstance(width, int)):
        return "; to see the head's memory, give dataset.num_classes or --build"
    device = "cuda" if config["trainer"]["device"] == "cuda" else "cpu"
    size = head_memory(config, classes, width, device)
    return f"; head memory: {in_units(size)} per device, for {classes:,} classes" if size else ""
