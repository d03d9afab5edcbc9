"""A run's result holds all that its task scores with, and is never used if it is damaged."""

import json
import shutil

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from launcher import load_model
from trainers.errors import InputError

LINEAR = ("-cd", "conf", "task=regression", "tracker=none", "trainer.duration=4steps")
IDENTIFY = (
    *LINEAR,
    *("task._target_=own_tasks.Identify", "dataset._target_=layers.Rows", "trainer.batch_size=4"),
    *("model.in_features=4", "model.out_features=4", "eval.every=1", "optimizer.lr=0.1"),
)
SCORES = {"SCORES": "0 1 3 2 2"}


def test_the_centers_of_the_best_step_are_scored_predicted_exported_and_loaded(
    launcher, monkeypatch
):
    settings = ("trainer.devices=2", "trainer.patience=2", "trainer.ema=0.5")
    run = launcher.train(*settings, base=IDENTIFY, **SCORES)
    centers = run.rows(2)["centers"]
    assert not torch.equal(centers, run.rows(4)["centers"])
    assert torch.equal(run.weights["task.head.centers"], centers)
    total = pytest.approx(centers.sum().item(), abs=1e-5)
    assert run.record["metrics"]["test/centers"] == total

    def scored(*source):
        return json.loads(launcher("eval", *source, **SCORES).out)

    assert scored(run.checkpoint(2)) == {"val/centers": total, "val/score": 3}
    shutil.rmtree(run.dir / "checkpoints")
    assert scored("run") == {"val/centers": total, "val/score": 3}
    launcher("predict", "run", "mine.py", "--out", "centers.npy")
    assert np.array_equal(np.load(launcher.cwd / "centers.npy"), centers)
    tuned = launcher.train(
        "weights=run", "trainer.duration=0steps", base=IDENTIFY, into="b", **SCORES
    )
    assert torch.equal(tuned.weights["task.head.centers"], centers)
    monkeypatch.chdir(launcher.cwd)
    assert torch.equal(load_model("run").head.centers, centers)


@pytest.mark.parametrize(
    "settings",
    [
        ("task._target_=own_tasks.IdentifyByConfig", "+head=partial_fc"),
        ("task._target_=own_tasks.IdentifyByModel", "model._target_=own_tasks.Classifier"),
    ],
)
def test_a_head_from_the_config_or_within_the_model_is_kept_too(launcher, settings):
    run = launcher.train(*settings, base=IDENTIFY, **SCORES)
    expected = pytest.approx(run.record["metrics"]["val/centers"])
    assert expected != run.series("val/centers")[0]
    assert json.loads(launcher("eval", "run", **SCORES).out)["val/centers"] == expected
    tuning = ("weights=run", "trainer.duration=0steps")
    tuned = launcher.train(*settings, *tuning, base=IDENTIFY, into="tuned", **SCORES)
    assert tuned.record["metrics"]["val/centers"] == expected


def test_any_module_with_sharded_state_resumes_on_other_ranks_and_is_kept(launcher):
    base = (*IDENTIFY, "task._target_=own_tasks.KeepsCounts", "model.out_features=1")
    paused = launcher.train("trainer.devices=2", "trainer.stop_after=2", base=base)
    names = {file.stem for file in paused.checkpoint().glob("table-*")}
    assert names == {"table-0-3", "table-3-6"}
    launcher("resume", "run", "trainer.devices=1")
    assert torch.equal(paused.weights["task.table.counts"], 4 * torch.arange(6.0))
    launcher("eval", "run")


def test_the_recognition_task_keeps_its_centers_in_checkpoints_alone(launcher):
    run = launcher.train("tracker=none")
    assert not [name for name in run.weights if "head" in name]
    for file in run.checkpoint().glob("head-*"):
        file.unlink()
    launcher("eval", "run")


def test_every_reader_refuses_a_result_with_one_flipped_bit(launcher, monkeypatch):
    run = launcher.train(base=LINEAR)
    file = run.dir / "model.safetensors"
    content = bytearray(file.read_bytes())
    content[-3] ^= 1
    file.write_bytes(content)
    for arguments in (
        ("eval", "run"),
        ("export", "run", "--out", "out.safetensors"),
        (*LINEAR, "weights=run"),
        (*LINEAR, "weights=run/model.safetensors"),
    ):
        assert "model.safetensors is damaged: its checksum is wrong" in launcher.refused(*arguments)
    monkeypatch.chdir(launcher.cwd)
    with pytest.raises(InputError, match="is damaged"):
        load_model("run")
    found = json.loads(launcher("eval", run.checkpoint()).out)
    assert_close(found["val/mse"], run.record["metrics"]["val/mse"])
