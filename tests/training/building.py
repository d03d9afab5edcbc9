"""Trainers in this process, for the variants of what one test sends through the real command."""

from pathlib import Path

import torch

from launcher.config.compose import Composer
from launcher.config.search_path import SearchPath
from launcher.job.build import build_trainer
from trainers.world import World

PROJECT = Path(__file__).parent.parent / "project"
REGRESSION = ("-cd", "conf", "task=regression", "tracker=none")
_COMPOSER = Composer(SearchPath([f"file://{PROJECT}/conf"]))


def trainer_of(*overrides, folder=Path()):
    """Needs the fixture `own_modules`."""
    config = _COMPOSER.compose(["task=regression", "tracker=none", *overrides])
    trainer = build_trainer(config, World(torch.device("cpu")), folder)
    trainer.begin()
    return trainer
