"""A search compares trials at equal shares of their runs, and survives a crash in its journal."""

import json

from launcher.sweeps.search import is_behind

PACED = '''
import time, mine

class Paced(mine.Regression):
    """Whatever the run's length, its score is the share that is left."""

    def __init__(self, model, dataset, duration):
        super().__init__(model, dataset)
        self.total, self.steps = int(duration.removesuffix("steps")), 0

    def forward(self, batch):
        self.steps += 1
        time.sleep(0.04 if self.total > 4 else 0)
        return super().forward(batch)

    def evaluate(self, split, infer):
        return {"mse": 1 - self.steps / self.total} if split == "val" else {}
'''
SEARCH = ("-m", "-cd", "conf", "task=regression", "tracker=none", "output_dir=sweep")
SEARCH += ("objective.name=val/mse", "objective.mode=min")


def test_a_longer_trial_is_not_compared_with_the_final_scores_of_short_ones(launcher):
    (launcher.cwd / "paced.py").write_text(PACED)
    paced = ("task._target_=paced.Paced", "+task.duration=${trainer.duration}")
    launcher(*SEARCH, *paced, "trainer.duration=4steps,16steps", "sweep.trials=8")
    records = [json.loads(x.read_text()) for x in sorted(launcher.cwd.glob("sweep/*/run.json"))]
    lengths = [record["timeline"]["total_steps"] for record in records]
    assert 16 in lengths[5:]
    assert [record["status"] for record in records] == ["finished"] * 8


def test_the_others_scores_are_interpolated_to_the_trials_share():
    finished = [[(0.25, 4.0 + n), (0.75, 2.0 + n)] for n in range(5)]  # their median at 0.5 is 5
    assert is_behind([(0.5, 5.1)], finished, "min")
    assert not is_behind([(0.5, 4.9)], finished, "min")
    assert not is_behind([(0.1, 99.0)], finished, "min")
    assert not is_behind([(0.5, 99.0)], finished[:4], "min")


def test_a_torn_last_line_of_the_journal_is_dropped(launcher):
    search = (*SEARCH, "trainer.duration=1steps", "optimizer.lr=interval(0.01,0.1)")
    launcher(*search, "sweep.trials=1")
    journal = launcher.cwd / "sweep/study.journal"
    journal.write_bytes(journal.read_bytes()[:-20])
    launcher(*search, "sweep.trials=2")
    assert len([*launcher.cwd.glob("sweep/*/model.safetensors")]) == 2
    journal.write_bytes(b"{\n" + journal.read_bytes())
    assert "study.journal, line 1" in launcher.refused(*search, "sweep.trials=3")
