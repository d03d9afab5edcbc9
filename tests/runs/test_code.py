"""A result belongs to the code that made it."""

import csv
import json
import shutil

import pytest

from tests.command import Run, assert_same_run

BASE = ("-cd", "conf", "task=regression", "trainer.duration=4steps", "tracker=none")
BASE += ("model._target_=lab.nets.Scaled",)
NETS = """
import importlib, os, pathlib, torch
from . import factor

class Scaled(torch.nn.Linear):
    def __init__(self, **sizes):
        super().__init__(**sizes)
        self.shift = importlib.import_module("lab." + "shift").SHIFT
        if edited := os.environ.get("EDIT"):
            pathlib.Path(__file__).with_name(edited).write_text("FACTOR = SHIFT = 9")

    def forward(self, x):
        return factor.FACTOR * super().forward(x) + self.shift
"""


@pytest.fixture
def lab(launcher):
    (folder := launcher.cwd / "lab").mkdir()
    for name, text in {"nets": NETS, "factor": "FACTOR = 1", "shift": "SHIFT = 0"}.items():
        (folder / f"{name}.py").write_text(text)
    return folder


@pytest.mark.parametrize("file", ["factor.py", "shift.py"])
def test_changed_code_stops_a_resume_and_the_copy_continues_exactly(launcher, lab, file):
    unbroken = launcher.train(base=BASE, into="unbroken")
    run = launcher.train("trainer.stop_after=2", base=BASE)
    (lab / file).write_text("FACTOR = SHIFT = 22")
    before = run.snapshot()
    for command in (("resume", "run"), ("eval", "run"), (*BASE, "output_dir=unbroken")):
        message = launcher.refused(*command)
        assert all(word in message for word in (f"lab/{file}", "code=saved", "code=current"))
    assert run.snapshot() == before
    launcher("resume", "run", "code=saved")
    assert_same_run(run, unbroken)


def test_current_code_is_recorded_beside_the_first(launcher, lab):
    run = launcher.train("trainer.stop_after=2", base=BASE)
    (lab / "factor.py").write_text("FACTOR = 22")
    launcher("resume", "run", "code=current")
    first, second = run.record["launches"]
    assert (first["step"], second["step"]) == (0, 2)
    assert [f for f in first["code"] if first["code"][f] != second["code"][f]] == ["lab/factor.py"]
    kept = sorted(path.read_text() for path in run.dir.glob("code/lab/factor.py*"))
    assert kept == ["FACTOR = 1", "FACTOR = 22"]
    (lab / "factor.py").write_text("FACTOR = 333")
    assert "lab/factor.py" in launcher.refused("eval", "run")


def test_comments_and_layout_are_no_change_and_a_run_needs_no_other_copy(launcher, lab):
    run = launcher.train(base=BASE)
    assert set(run.record["code"]) == {"mine.py", "lab/nets.py", "lab/factor.py", "lab/shift.py"}
    (lab / "factor.py").write_text("# Why.\n\nFACTOR   =  (1)\n")
    expected = run.record["metrics"]["val/mse"]
    assert json.loads(launcher("eval", "run").out)["val/mse"] == expected
    shutil.rmtree(lab)
    assert json.loads(launcher("eval", "run").out)["val/mse"] == expected


@pytest.mark.parametrize("file", ["factor.py", "shift.py"])
def test_a_sweeps_later_jobs_run_the_code_of_its_launch(launcher, lab, file):
    sweep = (*BASE, "-m", "output_dir=sweep")
    launcher(*sweep, "+copy=1,2", EDIT=file)
    first, second = map(Run, launcher.cwd.glob("sweep/copy-*"))
    assert first.series("train/loss") == second.series("train/loss")
    assert f"lab/{file}" in launcher.refused(*sweep, "+copy=1,2,3")


def test_runs_of_other_code_are_not_averaged_together(launcher, lab):
    sweep = (*BASE, "-m", "output_dir=sweep")
    launcher(*sweep, "seed=0")
    (lab / "factor.py").write_text("FACTOR = 22")
    assert "Over seeds" not in launcher(*sweep, "seed=1", "code=current").out
    with (launcher.cwd / "sweep" / "results.csv").open() as file:
        assert len({row["lab/factor.py"] for row in csv.DictReader(file)}) == 2


def test_a_module_may_import_main(launcher, lab):
    (lab / "factor.py").write_text(
        "import __main__\nfrom __main__ import __name__ as NAME\nFACTOR = 1"
    )
    run = launcher.train("trainer.stop_after=2", base=BASE)
    launcher("resume", "run")
    assert run.step == 4
    assert not [*(run.dir / "code").rglob("__main__*")]
