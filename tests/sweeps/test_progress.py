"""What a sweep shows while it runs, on a terminal and in `launcher runs`."""

import re

import pytest

from launcher.sweeps.progress import _Pace
from tests.command import wait_until
from tests.terminal import on_terminal

HELD = '''
import os, time, mine

class Held(mine.Regression):
    """It waits in its eighth step until there is a file named go."""

    steps = 0

    def forward(self, batch):
        self.steps += 1
        while self.steps == 8 and not os.path.exists("go"):
            open("held", "w").close()
            time.sleep(0.01)
        return super().forward(batch)

    def evaluate(self, split, infer):
        return {"mse": self.steps / 8}
'''
SWEEP = ("-m", "-cd", "conf", "task=regression", "task._target_=held.Held", "tracker=none")
SWEEP += ("log.every=1", "eval.every=5", "output_dir=sweep", "seed=0,1")


@pytest.fixture
def launcher(launcher):
    (launcher.cwd / "held.py").write_text(HELD)
    return launcher


def test_runs_shows_the_latest_step_and_the_jobs_that_wait(launcher):
    sweep = launcher.start(*SWEEP)
    wait_until((launcher.cwd / "held").exists)
    table = launcher("runs", "sweep").out
    (launcher.cwd / "go").touch()
    (running,) = (line.split() for line in table.splitlines() if "seed-0" in line)
    assert {"running", "7"} <= set(running)
    assert "0.625" in " ".join(running)
    assert re.search(r"seed-1\S+ .*pending", table)
    lines = sweep.wait().err.splitlines()  # a pipe gets plain lines
    assert [line.split()[:2] for line in lines[1:]] == [
        ["[1/2]", "finished"],
        ["[2/2]", "finished"],
    ]


def test_a_narrow_terminal_cuts_the_name_and_not_the_numbers(launcher):
    with on_terminal(launcher.cwd, *SWEEP, COLUMNS="34", LINES="10") as terminal:
        row = terminal.read_until("7/40").splitlines()[-1]
        row += terminal.read_until("\n")
        assert re.sub(r"\x1b\[[0-9;?]*\w", "", row).split()[1:3] == ["7/40", "0.625"]
        terminal.read_until("1 running, 1 waiting")
        (launcher.cwd / "go").touch()
        terminal.read_until("Ranked by")
        assert terminal.exit_code() == 0


def test_the_time_left_leaves_out_the_jobs_start(monkeypatch):
    pace, estimates = _Pace(step=0), []
    for now, step in [(0, 0), (60, 10), (70, 30), (73, 30)]:
        monkeypatch.setattr("time.monotonic", lambda now=now: now)
        estimates.append(pace.seconds_left(step, last_step=100))
    assert estimates == [None, None, 35, 32]
