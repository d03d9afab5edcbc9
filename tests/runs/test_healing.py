"""Hangs, restarts, and running out of memory."""

import os
import shlex
import signal
import socket
import time

import psutil
import pytest
from filelock import FileLock

from tests.command import TINY, Run, all_gone, assert_same_run, wait_until
from tests.runs.test_nodes import start_nodes

BASE = ("-cd", "conf", "task=regression", "tracker=none", "task._target_=troubles.Task")
BASE += ("model._target_=troubles.Model", "dataset._target_=troubles.Data")
BASE += ("+callbacks.steps._target_=troubles.Steps", "trainer.batch_size=8", "log.every=1")
BASE += ("trainer.duration=8steps", "eval.every=4", "checkpoint.every=2")
ENDLESS = (*BASE, "trainer.duration=1e6steps", "eval.every=null", "checkpoint.every=null")
QUICK = "trainer.timeout=1s"
#: Ranks that start on a busy machine need longer.
RANKS = ("trainer.devices=2", "trainer.timeout=2s")


@pytest.fixture
def impatient(launcher):
    """Shortens the half minute that a job gets after a stop signal."""
    plugin = "from launcher.execution import watchdog\nwatchdog._SECONDS_AFTER_STOP = 1\n"
    (launcher.cwd / "hydra_plugins" / "impatient.py").write_text(plugin)


def has_struck(launcher):
    return (launcher.cwd / "struck-0").exists()


@pytest.mark.parametrize(
    "trouble", ["spins@step3", "holds_the_gil@build", "sleeps@eval4", "holds_the_gil@save2"]
)
def test_a_single_process_that_hangs_is_ended_with_its_stack(launcher, trouble):
    run = launcher.train(QUICK, base=BASE, TROUBLE=trouble, code=1)
    function = trouble.partition("@")[0]
    assert f"error: trainer.timeout=1s: the job, in {function} at " in run.result.err
    assert "in strike\n    globals()[kind]()" in run.result.err
    if "build" not in trouble:
        assert run.record["status"] == "failed"
        assert "in strike" in (run.dir / "train.log").read_text()


@pytest.mark.parametrize(("trouble", "rank"), [("holds_the_gil@step3", "1"), ("sleeps@eval4", "0")])
def test_the_stuck_rank_is_named_and_not_the_one_that_waits(launcher, trouble, rank):
    run = launcher.train(*RANKS, base=BASE, TROUBLE=trouble, TROUBLE_RANK=rank, code=1)
    assert f"=2s: rank {rank}, in {trouble.partition('@')[0]} at " in run.record["error"]
    assert run.result.err.count("Stack of rank") == 1


def test_a_stuck_loader_worker_is_named_and_killed(launcher):
    command = (*BASE, QUICK, "trainer.workers=2", "eval.every=null")
    launch = launcher.start(*command, TROUBLE="holds_the_gil@sample50")
    wait_until(lambda: has_struck(launcher))
    processes, result = launch.descendants(), launch.wait()
    assert (result.code, result.err.count("Stack of loader worker")) == (1, 1), result.err
    assert " of the job, in holds_the_gil at " in result.err
    wait_until(lambda: all_gone(processes), timeout=20)


def test_a_suspended_rank_is_named_and_not_the_worker_that_it_was_waiting_for(launcher):
    settings = (*RANKS, "trainer.workers=1", "eval.every=null", "checkpoint.every=null")
    trouble = " ".join(f"suspends_its_rank@sample{index}" for index in range(48, 56))
    run = launcher.train(*settings, base=BASE, TROUBLE=trouble, TROUBLE_RANK="1", code=1)
    assert "=2s: rank 1, suspended in " in run.record["error"]
    assert run.result.err.count("Stack of rank") == 1


@pytest.mark.slow
def test_a_slow_rank_that_makes_progress_is_not_ended(launcher):
    trouble = {"TROUBLE": "computes@build prints@eval4 writes@save2", "SECONDS": "3"}
    run = launcher.train(*RANKS, base=BASE, **trouble)
    assert (run.record["status"], len([*launcher.cwd.glob("struck-*")])) == ("finished", 3)


def test_a_debugger_at_its_prompt_is_not_ended(launcher):
    os.mkfifo(launcher.cwd / "commands")
    launch = launcher.start(*BASE, QUICK, TROUBLE="debugs@step3")
    with (launcher.cwd / "commands").open("w") as commands:
        time.sleep(2)
        commands.write("continue\n")
    assert launch.wait().code == 0


def test_a_job_that_waits_for_another_jobs_lock_is_not_ended(launcher):
    with FileLock(launcher.cwd / "shared.lock"):
        launch = launcher.start(*BASE, QUICK, TROUBLE="locks@step3")
        wait_until(lambda: has_struck(launcher))
        time.sleep(2)
    assert launch.wait().code == 0


@pytest.mark.parametrize("with_the_command", [False, True])
def test_a_suspended_job_goes_on_when_it_is_woken(launcher, with_the_command):
    launch = launcher.start(*BASE, QUICK, TROUBLE="prints@eval4", SECONDS="0.5")
    wait_until(lambda: has_struck(launcher))
    processes = launch.descendants() + [psutil.Process(launch.pid)] * with_the_command
    for process in processes:
        process.suspend()
    time.sleep(2)
    for process in reversed(processes):
        process.resume()
    assert launch.wait().code == 0


@pytest.mark.parametrize("settings", [(), ("trainer.devices=2", "trainer.restarts=1")])
def test_a_stop_signal_ends_a_job_that_hangs(launcher, impatient, settings):
    launch = launcher.start(*BASE, *settings, "output_dir=run", TROUBLE="holds_the_gil@step3")
    wait_until(lambda: has_struck(launcher))
    launch.signal(signal.SIGTERM)
    result = launch.wait(20)
    assert (result.code, "in holds_the_gil" in result.err) == (143, True), result.err
    assert "Restart" not in result.err
    assert Run(launcher.cwd / "run").record["status"] == "interrupted"


def test_a_stop_signal_waits_for_a_slow_checkpoint(launcher, impatient):
    launch = launcher.start(*BASE, "output_dir=run", TROUBLE="dozes@save2", SECONDS="3.5")
    wait_until(lambda: has_struck(launcher))
    launch.signal(signal.SIGTERM)
    assert (launch.wait().code, Run(launcher.cwd / "run").saved_steps[-1]) == (143, 3)


@pytest.mark.parametrize("ranks", [1, 2])
def test_restarts_after_a_death_and_a_hang_end_with_an_unbroken_runs_bits(launcher, ranks):
    settings = (*RANKS, f"trainer.devices={ranks}", "trainer.restarts=3")
    trouble = {"TROUBLE": "dies@build dies@step4 sleeps@step8", "TROUBLE_RANK": str(ranks - 1)}
    run = launcher.train(*settings, base=BASE, **trouble)
    assert_same_run(run, launcher.train(f"trainer.devices={ranks}", base=BASE, into="unbroken"))
    causes = [restart["cause"] for restart in run.record["restarts"]]
    assert ["killed by SIGKILL" in cause for cause in causes] == [True, True, False]
    assert "in sleeps" in causes[2]
    assert [launch["restart"] for launch in run.record["launches"]] == [1, 2, 3]
    assert "Restart 3 of 3" in (run.dir / "train.log").read_text()


def test_a_dead_loader_worker_is_restarted_until_the_restarts_are_used_up(launcher):
    settings = ("trainer.restarts=1", "trainer.workers=1", "eval.every=null")
    run = launcher.train(*settings, base=BASE, TROUBLE="dies@sample50 dies@step8", code=1)
    assert "DataLoader worker" in run.record["restarts"][0]["cause"]
    assert "killed by SIGKILL. This was after restart 1." in run.record["error"]


@pytest.mark.parametrize(
    ("trouble", "setting", "code"),
    [
        ("raises@step3", "trainer.devices=2", 1),
        ("exits@step3", "trainer.devices=1", 1),
        ("", "trainer.batch_size=999", 2),
    ],
)
def test_an_exception_or_a_bad_config_is_not_retried(launcher, trouble, setting, code):
    run = launcher.train("trainer.restarts=2", setting, base=BASE, TROUBLE=trouble, code=code)
    assert "Restart" not in run.result.err


def test_two_nodes_name_the_stuck_rank_and_restart_together(launcher):
    trouble = {"TROUBLE": "sleeps@step3 dies@step7", "TROUBLE_RANK": "1"}
    settings = ("trainer.timeout=3s", "trainer.restarts=2", "output_dir=run")
    for result in [node.wait() for node in start_nodes(launcher, *BASE, *settings, **trouble)]:
        assert (result.code, result.err.count("Stack of rank 1")) == (0, 1), result.err
    run = Run(launcher.cwd / "run")
    hang, death = (restart["cause"] for restart in run.record["restarts"])
    assert hang.startswith(f"{socket.gethostname()}: trainer.timeout=3s: rank 1, in sleeps")
    assert "Rank 1 was killed" in death
    assert_same_run(run, launcher.train("trainer.devices=2", base=BASE, into="unbroken"))


def test_a_sweep_restarts_one_job_and_ends_another_that_hangs(launcher):
    sweep = ("-m", *BASE, QUICK, "trainer.restarts=0,1", "output_dir=sweep")
    result = launcher(*sweep, TROUBLE="sleeps@step3 dies@step5", code=1)
    hung, healed = (Run(path.parent) for path in sorted(launcher.cwd.glob("sweep/*/run.json")))
    assert "the job, in sleeps" in result.err
    assert (hung.record["status"], healed.record["status"]) == ("failed", "finished")
    assert len(healed.record["restarts"]) == 1


@pytest.mark.parametrize("limit", ["FITS", "FITS_IN_EVAL"])  # the second is before any folder
def test_the_command_after_running_out_of_memory_keeps_the_global_batch(launcher, limit):
    settings, folder = ("trainer.batch_size=9", "trainer.accumulate=2"), "it's a, run"
    command = (*BASE, *settings, f'output_dir="{folder}"')
    error = launcher(*command, code=1, **{limit: "4"}).err.partition("error: ")[2]
    assert (error.startswith("Out of memory"), "head" in error) == (True, False)
    program, *arguments = shlex.split(error.splitlines()[-1])
    assert (program, arguments[-2:]) == (
        "launcher",
        ["trainer.batch_size=3", "trainer.accumulate=6"],
    )
    launcher(*arguments, **{limit: "4"})
    record = Run(launcher.cwd / folder).record
    assert (record["status"], record["samples"]) == ("finished", 8 * 18)


def test_the_command_repeats_what_a_resume_had_changed_and_names_the_head(launcher):
    faulty = ("-cd", "conf", "model=faulty", "tracker=none")
    run = launcher.train(*faulty, "trainer.devices=2", "trainer.stop_after=2", base=TINY)
    changes = ("trainer.devices=1", "expect=[val/auc>=0]")  # this starts with an evaluation
    error = launcher("resume", "run", *changes, FAULT="memory", code=1).err
    assert "head.sample_rate" in error
    launcher(*shlex.split(error.splitlines()[-1])[1:])
    assert (run.record["samples"], run.record["provenance"]["hardware"]["ranks"]) == (6 * 16, 1)
