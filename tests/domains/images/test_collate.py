"""A subclass of an image task makes every batch with its own `collate`."""

import pytest

# The default collate can't stack these inputs, whose lengths differ.
PROJECT = """
import torch
from torch import nn

from trainers.domains.images import classification
from trainers.domains.recognition import task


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


class Classification(Pads, classification.Classification):
    pass


class Recognition(Pads, task.Recognition):
    pass
"""


@pytest.mark.parametrize("split", ["+dataset.holdout=0.3", "+dataset.val=true"])
@pytest.mark.parametrize(
    ("task", "score"), [("classification", "val/top1"), ("recognition", "val/accuracy")]
)
def test_collate_is_used_for_training_and_validation(launcher, task, score, split):
    (launcher.cwd / "padding.py").write_text(PROJECT)
    base = (f"task={task}", f"task._target_=padding.{task.title()}", "model=mlp", "tracker=none")
    base += ("--config-dir", "conf", "dataset=line", "dataset._target_=padding.Uneven", split)
    run = launcher.train("trainer.batch_size=4", "trainer.duration=2steps", base=base)
    assert 0 <= run.series(score)[2] <= 1
