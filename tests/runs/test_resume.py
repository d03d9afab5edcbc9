import json
import os
import pty
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing import event_accumulator, plugin_event_accumulator

from tests.command import TINY, Run, assert_same_run, wait_until

FAULTY = ("-cd", "conf", "model=faulty")
ENDLESS = (*TINY, "trainer.duration=1e6steps", "eval.every=null", "output_dir=run")


@pytest.mark.parametrize(
    "settings",
    [
        "optimizer=adamw amp=fp16 amp.level=O2 amp.growth_interval=2 model.dropout=0.3",
        "optimizer=lamb amp=bf16 loss=adaface head.dtype=bf16",
        "optimizer=novograd optimizer.amsgrad=true head=dense loss=adaface",
        "optimizer=adam head=dense trainer.accumulate=2 trainer.patience=1 eval.every=4",
    ],
)
def test_a_paused_run_continues_bit_for_bit(launcher, settings):
    unbroken = launcher.train(*settings.split(), into="unbroken")
    run = launcher.train(*settings.split(), "trainer.stop_after=3")
    assert (run.record["status"], run.record["step"]) == ("paused", 3)
    moved = Run(run.dir.rename(launcher.cwd / "moved, twice"))
    launcher("resume", moved.dir, "trainer.workers=1")
    assert_same_run(moved, unbroken)


def test_a_users_random_transforms_resume_with_any_worker_count(launcher):
    base = ("-cd", "conf", "dataset=points", "model=mlp", *TINY[3:])
    unbroken = launcher.train(base=base, into="unbroken")
    launcher.train("trainer.stop_after=3", "trainer.workers=2", base=base)
    assert_same_run(launcher.train(base=base), unbroken)


def test_a_pause_by_time(launcher):
    launcher(*ENDLESS, "trainer.stop_after=0.3s", "checkpoint.every=0.05s", "checkpoint.keep=null")
    run = Run(launcher.cwd / "run")
    assert run.record["status"] == "paused"
    assert run.saved_steps[-1] == run.record["step"]


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT", "SIGUSR1", "SIGHUP"])
def test_a_signal_saves_the_step_in_hand(launcher, name):
    run = launcher.train(*FAULTY, FAULT=name, FAULT_AT="4-4", code=128 + signal.Signals[name])
    assert (run.record["status"], run.saved_steps[-1]) == ("interrupted", 4)
    assert "launcher resume" in run.result.err


@pytest.mark.slow
@pytest.mark.parametrize("nohup", [False, True])
def test_a_closed_terminal_saves_the_run_and_under_nohup_leaves_it_running(tmp_path, nohup):
    reader, writer = pty.openpty()
    command = ["nohup"] * nohup + [sys.executable, "-m", "launcher", *ENDLESS, "tracker=none"]
    run, environment = Run(tmp_path / "run"), os.environ | {"TERM": "xterm"}
    with subprocess.Popen(
        command, cwd=tmp_path, stderr=writer, env=environment, start_new_session=True
    ) as process:
        try:
            wait_until(lambda: run.step >= 2)
            os.close(writer)
            os.close(reader)
            os.killpg(process.pid, signal.SIGHUP)
            later = run.step + 20
            wait_until(lambda: run.step > later or process.poll() is not None)
            assert (process.poll() is None) == nohup
        finally:
            process.terminate()
    assert (run.record["status"], run.saved_steps[-1]) == ("interrupted", run.record["step"])


def test_a_second_ctrl_c_does_not_wait(launcher):
    launch = launcher.start(*ENDLESS, *FAULTY, FAULT="hang")
    run = Run(launcher.cwd / "run")
    wait_until(lambda: run.step >= 2)
    wait_until(lambda: launch.signal(signal.SIGINT) or run.record["status"] != "running")
    assert run.record["status"] == "interrupted"


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("raise", "KeyError: 'planted'"),
        ("exit", "SystemExit"),
        ("memory", "Out of memory: RuntimeError"),
        ("SIGSEGV", "killed by SIGSEGV"),
        ("SIGKILL", "killed by SIGKILL. That may have been for lack of memory"),
    ],
)
def test_a_crash_is_recorded_and_each_step_is_logged_once(launcher, fault, cause):
    settings = (*FAULTY, "log.every=1", "eval.every=null", "checkpoint.every=2")
    run = launcher.train(*settings, FAULT=fault, FAULT_AT="4-4", code=1)
    assert run.record["status"] == "failed"
    assert cause in run.record["error"]
    assert cause in run.result.err
    assert cause.partition(".")[0] in (run.dir / "train.log").read_text()
    assert (run.step, run.saved_steps) == (3, [2])

    assert_same_run(launcher.train(*settings), launcher.train(*settings, into="unbroken"))
    assert run.record["error"] is None
    board = str(run.dir / "tensorboard")
    for events in (
        event_accumulator.EventAccumulator(board).Reload().Scalars("train/loss"),
        plugin_event_accumulator.EventAccumulator(board).Reload().Tensors("train/loss"),
    ):
        assert [event.step for event in events] == [1, 2, 3, 4, 5, 6]


def test_a_finished_run_prints_its_result_and_does_nothing(launcher):
    run = launcher.train()
    before = run.snapshot()
    assert launcher.train().result.out == launcher("resume", "run").out == run.result.out
    assert run.snapshot() == before


def test_a_change_of_results_is_refused_and_the_folder_untouched(launcher):
    run = launcher.train("trainer.stop_after=2")
    before = run.snapshot()
    changes = {
        "optimizer=adam": "optimizer: was sgd, now adam",
        "trainer.batch_size=4": "trainer.batch_size: was 8, now 4",
        "trainer.duration=9steps": "was 6steps, now 9steps",
        "dataset.num_classes=50": "was 41, now 50",
    }
    for command in (
        (*TINY, "output_dir=run"),
        ("resume", "run"),
        ("check", *TINY, "output_dir=run"),
    ):
        message = launcher.refused(*command, *changes)
        assert [text for text in changes.values() if text not in message] == []
        assert "optimizer.lr: was 0.01, now 0.2" in launcher.refused(*command, "optimizer.lr=0.2")
    assert run.snapshot() == before


def test_operational_keys_and_the_split_of_the_batch_may_change(launcher):
    launcher.train("trainer.stop_after=2")
    changes = ("name=x", "log.every=1", "checkpoint.keep=1", "tracker=none", "eval.every=5")
    run = launcher.train(*changes, "trainer.batch_size=4", "trainer.accumulate=2")
    assert list(run.series("train/loss")) == [2, 3, 4, 5, 6]
    assert "won't equal an unbroken one" in run.result.err


def test_a_resume_notices_when_auto_becomes_something_else(launcher):
    run = launcher.train("trainer.stop_after=2", "trainer.device=auto", CUDA_VISIBLE_DEVICES="")
    record = run.record
    record["provenance"]["auto"] |= {"trainer.device": "cuda", "amp": "bf16"}
    (run.dir / "run.json").write_text(json.dumps(record))
    assert "was on a GPU" in launcher("resume", "run", CUDA_VISIBLE_DEVICES="", code=2).err
    assert "amp: was bf16, now fp32" in launcher("resume", "run", "trainer.device=cpu").err


def test_a_folder_in_use_is_locked_until_its_job_dies(launcher):
    first = launcher.start(*ENDLESS, "trainer.workers=2")
    run = Run(launcher.cwd / "run")
    wait_until(lambda: run.step > 0)
    assert "in use by a running job" in launcher.refused(*ENDLESS)
    assert run.record["status"] == "running"
    first.signal(signal.SIGKILL)
    launcher(*ENDLESS, "trainer.stop_after=2")
    assert run.record["status"] == "paused"


def test_a_folder_with_other_peoples_files_is_left_alone(launcher):
    (launcher.cwd / "config.yaml").write_text("mine")
    assert "would overwrite" in launcher.refused(*TINY, "output_dir=.")


@pytest.mark.parametrize("file", ["run.json", "checkpoints/step-2/manifest.json"])
def test_a_newer_format_is_refused(launcher, file):
    path = launcher.train("trainer.stop_after=2").dir / file
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 99}))
    assert "Upgrade launcher" in launcher.refused("resume", "run")


def test_a_run_of_format_1_opens_and_resumes(launcher):
    fixture = Path(__file__).parent / "format-1"
    run = Run(shutil.copytree(fixture / "paused", launcher.cwd / "run"))
    assert "Continuing from step 3" in launcher("resume", "run").err
    # Other hardware and versions round differently.
    expected = Run(fixture / "finished")
    assert run.series("train/loss") == pytest.approx(expected.series("train/loss"), rel=1e-3)
    # Batch norm cancels this bias, so its gradient is rounding noise, which Adam magnifies.
    noise = ("embed.bias", "norm.running_mean")
    weights = [
        {k: v for k, v in each.weights.items() if k not in noise} for each in (run, expected)
    ]
    torch.testing.assert_close(*weights, atol=1e-3, rtol=1e-3)


def test_a_new_run_never_overwrites_a_users_tokenizer(launcher):
    (launcher.cwd / "mine").mkdir()
    (launcher.cwd / "mine/tokenizer.json").write_text("{}")
    assert "tokenizer.json that a run would overwrite" in launcher.refused("output_dir=mine")
