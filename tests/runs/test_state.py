"""State beside the weights, and which weights and scores are a run's result."""

import json
import shutil
import socket
from itertools import product
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from tests.command import TINY, assert_same_run
from trainers import Task
from trainers.checkpoint.objects import stateful_in
from trainers.checkpoint.store import Checkpoint
from trainers.errors import InputError
from trainers.world import World

REGRESSION = ("-cd", "conf", "task=regression", "trainer.duration=8steps", "log.every=1")
KEEPING = (*REGRESSION, "task._target_=stateful.KeepingRegression", "optimizer=custom")


@pytest.mark.parametrize("optimizer", ["Lookahead", "Wrapper", "Averaging"])
def test_all_state_of_a_task_and_its_optimizer_is_resumed_and_forked(launcher, optimizer):
    base = (*KEEPING, f"optimizer._target_=stateful.{optimizer}")
    unbroken = launcher.train(base=base, into="unbroken")
    launcher.train("trainer.stop_after=3", base=base)
    fork = launcher.train("fork_from=run", base=base, into="fork")
    torch.testing.assert_close(fork.weights, unbroken.weights, rtol=0, atol=0)
    assert_same_run(launcher.train(base=base), unbroken)


def test_state_is_resumed_from_any_depth_and_any_length_of_list(launcher):
    base = (*REGRESSION, "task._target_=stateful.KeepingDeeply")
    unbroken = launcher.train(base=base, into="unbroken")
    launcher.train("trainer.stop_after=3", base=base)
    resumed = launcher.train(base=base)
    for name in (f"train/total_{number}" for number in range(6)):
        assert resumed.series(name)[8] == unbroken.series(name)[8] > 0


def test_the_search_for_state_does_not_read_a_data_sets_samples():
    class Rows(list):
        def __iter__(self):
            raise AssertionError("the samples were read")

    rows = Rows([("a.png", 0)] * 2000)
    task = Task(torch.nn.Identity(), SimpleNamespace(train=SimpleNamespace(rows=rows)))
    task.held_out = torch.utils.data.Subset(Rows(rows[:]), [0])
    assert stateful_in(task) == {}


def test_an_optimizer_with_an_eval_mode_has_those_weights_scored_and_kept(launcher):
    settings = ("optimizer=custom", "optimizer._target_=stateful.Averaging", "optimizer.lr=0.1")
    run = launcher.train(*settings, base=REGRESSION)
    saved = Checkpoint(run.checkpoint()).read_state()["optimizers"]["optimizer"]["state_dict"]
    assert torch.equal(run.weights["weight"], saved["state"][0]["mean"])
    assert json.loads(launcher("eval", "run").out).items() <= run.record["metrics"].items()


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        ("object", "can't hold task.helpers.recent.0.hook"),
        ("optimizer", "can't hold optimizer.state.last"),
        ("late", "task.late has state, but appears only after"),
    ],
)
def test_state_that_would_be_lost_is_refused_by_the_first_step(launcher, kind, message):
    base = (*KEEPING, "optimizer._target_=stateful.Wrapper")
    run = launcher.train(base=base, code=2, UNSTORABLE=kind)
    assert message in run.result.err
    assert run.step < 1
    assert run.dir.exists() == (kind != "object")


def test_a_checkpoint_of_format_1_is_migrated_with_its_optimizers_state():
    folder = Path(__file__).parent / "format-1/paused/checkpoints/step-3"
    stored = load_file(folder / "state.safetensors")
    optimizer = Checkpoint(folder).read_state()["optimizers"]["optimizer"]
    migrated = {
        f"optimizer.{optimizer['parameters'][index]}.{key}": value
        for index, entry in optimizer["state_dict"]["state"].items()
        for key, value in entry.items()
    }
    assert migrated
    expected = {name: x for name, x in stored.items() if name.startswith("optimizer.")}
    torch.testing.assert_close(migrated, expected, rtol=0, atol=0)


def test_under_early_stopping_the_weights_and_all_scores_are_of_the_best_step(launcher):
    # The objective is turned around, so that the run stops as soon as it learns.
    settings = (
        "trainer.patience=1",
        "objective.name=val/loss",
        "objective.mode=max",
        "eval.every=2",
        "optimizer.lr=5e-3",
    )
    run = launcher.train("task=classification", *settings, "trainer.duration=40steps")
    metrics, best = run.record["metrics"], run.record["step"] - 2
    assert metrics["val/loss"] == run.record["objective"]["value"] == run.series("val/loss")[best]
    assert metrics["train/loss"] == run.series("train/loss")[best]
    assert json.loads(launcher("eval", "run").out).items() <= metrics.items()
    tuned = launcher.train(
        "task=classification", "weights=run", "trainer.duration=0steps", into="b"
    )
    torch.testing.assert_close(tuned.weights, run.weights, rtol=0, atol=0)


def test_weights_bring_the_centers_of_the_step_that_the_run_reports(launcher):
    settings = (
        "trainer.patience=1",
        "objective.name=val/auc",
        "objective.mode=min",
        "eval.every=4",
    )
    run = launcher.train(*settings, "trainer.duration=40steps")
    best = run.record["step"] - 4
    assert run.record["objective"]["value"] == run.series("val/auc")[best]
    tuned = launcher.train("weights=run", "trainer.duration=1steps", "head.lr_scale=0", into="b")
    assert torch.equal(tuned.rows()["centers"], run.rows(best)["centers"])


def test_weights_without_checkpoints_check_the_classes(launcher):
    base = (*REGRESSION, "task._target_=mine.Named", "trainer.duration=0steps")
    run = launcher.train("seed=1", base=base, CLASSES="cat dog")
    shutil.rmtree(run.dir / "checkpoints", ignore_errors=True)
    cases = product(("run", "run/model.safetensors"), (("cat dog", True), ("cow hen", False)))
    for number, (source, (classes, loaded)) in enumerate(cases):
        tuned = launcher.train(f"weights={source}", base=base, into=str(number), CLASSES=classes)
        equal = {name: torch.equal(x, run.weights[name]) for name, x in tuned.weights.items()}
        assert (equal["weight"], equal["task.classifier.weight"]) == (True, loaded)


def test_a_stalled_download_ends(launcher):
    (launcher.cwd / "hasty.py").write_text(
        "from mine import Line\n"
        "from trainers.checkpoint import weights_file\n"
        "weights_file._STALL_SECONDS = 0.2\n"
    )
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}/model.pt"
        environment = {"TORCH_HOME": str(launcher.cwd / "cache"), "no_proxy": "127.0.0.1"}
        arguments = (*REGRESSION, "dataset._target_=hasty.Line", f"weights={url}")
        result = launcher(*arguments, code=2, timeout=20, **environment)
    assert "the server sent nothing for 0.2 seconds" in result.err


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no usable GPU")
def test_auto_stops_at_a_gpu_that_torch_cannot_use(launcher, monkeypatch):
    tool = launcher.cwd / "nvidia-smi"
    tool.write_text("#!/bin/sh\necho 'GPU 0: Tesla T4 (UUID: GPU-0)'\n")
    tool.chmod(0o755)
    auto = (*TINY, "trainer.device=auto", "trainer.duration=0steps")
    error = launcher(*auto, code=2, CUDA_VISIBLE_DEVICES="0").err
    assert "CUDA_VISIBLE_DEVICES=0 reserves a GPU, but torch sees no GPU" in error
    monkeypatch.setenv("PATH", str(launcher.cwd))
    for variable, sign in (
        ("SLURM_JOB_GPUS", "SLURM_JOB_GPUS=3 reserves a GPU"),
        ("UNRELATED", "nvidia-smi lists GPU 0: Tesla T4"),
    ):
        with monkeypatch.context() as patch:
            patch.setenv(variable, "3")
            with pytest.raises(InputError, match=f"{sign}, but torch sees no GPU.*device=cpu"):
                World.join("auto", 1)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert World.join("auto", 1).device.type == "cpu"
