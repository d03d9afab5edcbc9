"""The training files that have changed, for `eval`."""

from pathlib import Path

from launcher.config.tree import Tree
from launcher.jobs import inputs
from trainers.tasks.task import Task


def changed_training_files(task: Task, dataset: Tree, run: Path) -> list[str]:
    return list(inputs.changed_training_files(task, {"dataset": dataset}, run))
