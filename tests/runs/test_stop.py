"""`launcher stop` on this machine. The tests of Slurm have their own."""

import signal

from tests.command import Run, wait_until
from tests.runs.test_healing import ENDLESS
from tests.sweeps.test_programs import Program


def test_stop_saves_a_run_and_leaves_a_later_resume_alone(launcher):
    launch, run = launcher.start(*ENDLESS, "output_dir=run"), Run(launcher.cwd / "run")
    wait_until(lambda: run.step >= 2)
    assert "To continue: launcher resume" in launcher("stop", "run").err
    assert (run.record["status"], run.saved_steps) == ("interrupted", [run.record["step"]])
    assert launch.wait().code == 143
    assert "No job is running" in launcher("stop", "run").err
    launcher("resume", "run", "trainer.stop_after=1s")
    assert run.record["status"] == "paused"
    assert "not the folder of a run or a sweep" in launcher.refused("stop", "conf")


def test_stop_ends_one_job_of_a_sweep_or_all(launcher):
    launch = launcher.start("-m", *ENDLESS, "seed=0,1,2", "output_dir=sweep")

    def runs():
        return [Run(path.parent) for path in sorted(launcher.cwd.glob("sweep/*/run.json"))]

    wait_until(runs)
    launcher("stop", runs()[0].dir)
    wait_until(lambda: len(runs()) == 2)
    launcher("stop", "sweep")
    assert launch.wait().code == 143
    for run in runs():
        assert (run.record["status"], run.saved_steps) == ("interrupted", [run.record["step"]])
    assert len(runs()) == 2


def test_stop_reaches_the_jobs_of_a_users_program(launcher):
    program = Program(launcher.cwd)
    process = program.holding(1, "x=1,2")
    launcher("stop", program.dir / "out")
    assert process.wait().code == 128 + signal.SIGTERM
    assert program.run("x-1_*").record["status"] == "interrupted"
    assert program.lines("calls") == ["1.0"]
