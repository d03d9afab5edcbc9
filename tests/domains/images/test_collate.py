"""A subclass of an image task makes every batch with its own `collate`."""

import pytest

from launcher.config.built_in import option_defaults
from launcher.config.schema import OPTIONS

# The default collate can't stack these inputs, whose lengths differ.
PROJECT = """
import torch
from torch import nn

from MODULE import BASE


class Uneven:
    def __init__(self, holdout=0, val=False):
        self.holdout, self.val = holdout, Uneven() if val else None

    def __len__(self):
        return 24

    def __getitem__(self, index):
        return torch.arange(4.0 - index % 3) + index, index // 4, "more"


class Pads:
    def collate(self, samples):
        inputs, labels, more = zip(*samples)
        assert set(more) == {"more"}
        padded = [nn.functional.pad(x, (0, 4 - len(x))) for x in inputs]
        return torch.stack(padded), torch.tensor(labels)


class Padded(Pads, BASE):
    pass
"""
SCORES = {"classification": "val/top1", "recognition": "val/accuracy"}


@pytest.mark.parametrize("split", ["+dataset.holdout=0.3", "+dataset.val=true"])
@pytest.mark.parametrize("task", [task for task in SCORES if task in OPTIONS["task"]])
def test_collate_is_used_for_training_and_validation(launcher, task, split):
    module, _, name = option_defaults("task", task)["_target_"].rpartition(".")
    (launcher.cwd / "padding.py").write_text(
        PROJECT.replace("MODULE", module).replace("BASE", name)
    )
    base = (f"task={task}", "task._target_=padding.Padded", "model=mlp", "tracker=none")
    base += ("--config-dir", "conf", "dataset=line", "dataset._target_=padding.Uneven", split)
    run = launcher.train("trainer.batch_size=4", "trainer.duration=2steps", base=base)
    assert 0 <= run.series(SCORES[task])[2] <= 1
