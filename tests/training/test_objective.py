"""Whether a high or a low objective is best is known, or asked for."""

import json

import pytest

from tests.training.building import REGRESSION
from trainers import Task
from trainers.task import score_mode


class Language(Task):
    objective = ("val/bits", "min")
    score_modes = dict.fromkeys(["top*"], "max")


@pytest.mark.parametrize(
    ("metric", "mode"),
    [
        ("test/bits", "min"),
        ("val/hard/top5", "max"),
        ("val/loss", "min"),
        ("val/ppl", None),
        ("val/gloss", None),
    ],
)
def test_a_task_states_the_modes_of_its_scores(metric, mode):
    assert score_mode(Language(None, []), metric) == mode


def test_a_misspelled_mode_is_not_taken_for_min():
    task = Language(None, [])
    task.objective = ("val/top1", "maximize")
    with pytest.raises(ValueError, match="has the mode 'maximize'"):
        score_mode(task, "val/top1")


def test_an_unknown_mode_is_asked_for(launcher):
    assert "Add objective.mode=max" in launcher.refused(*REGRESSION, "objective.name=val/ppl")


def test_a_run_keeps_the_mode_in_its_record(launcher):
    """Earlier releases chose a mode by the metric's name, and recorded it."""
    settings = ("objective.name=train/loss", "trainer.duration=4steps", "trainer.stop_after=2")
    run = launcher.train(*settings, base=REGRESSION)
    record = run.record
    record["objective"]["mode"] = "max"
    (run.dir / "run.json").write_text(json.dumps(record))
    resumed = launcher.train(*settings, base=REGRESSION)
    assert (resumed.record["step"], resumed.record["objective"]["mode"]) == (4, "max")
