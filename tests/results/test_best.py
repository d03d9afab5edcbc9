"""A sweep's folder stands for its best run, and `checkpoints/best` for a run's best step."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import launcher as api
from launcher.runs.sources import resolve_source
from tests.command import Run

LINE = ("-cd", "conf", "task=regression", "tracker=none", "trainer.duration=8steps", "eval.every=2")


def test_the_best_step_is_named_and_can_be_used(launcher):
    run = launcher.train(base=LINE, SCORES="9 5 1 3 4")
    assert run.record["best"] == {"step": 4, "value": 1}
    assert (
        "best checkpoint is that of step 4, with val/mse 1." in (run.dir / "train.log").read_text()
    )
    assert api.load_run(run.dir).history == run.events

    best = load_file(run.checkpoint(4) / "model.safetensors")
    assert not torch.equal(best["weight"], run.weights["weight"])
    assert launcher("eval", "run/checkpoints/best").out == launcher("eval", run.checkpoint(4)).out
    tuned = launcher.train(
        "weights=run/checkpoints/best", "trainer.duration=0steps", base=LINE, into="tuned"
    )
    torch.testing.assert_close(tuned.weights, best, rtol=0, atol=0)
    assert tuned.record["inputs"]["config"]["weights"] == str(run.checkpoint(4))
    assert tuned.record["best"] is None
    assert "weights: " in launcher.refused(*LINE, "weights=tuned/checkpoints/best")

    forked = launcher.train("fork_from=run/checkpoints/best", base=LINE, into="forked")
    torch.testing.assert_close(forked.weights, run.weights, rtol=0, atol=0)
    shutil.rmtree(run.checkpoint(4))
    assert "step-4, was removed" in launcher.refused("eval", "run/checkpoints/best")


def test_a_sweep_stands_for_its_best_run(launcher):
    launcher("-m", *LINE, "optimizer.lr=0.001,0.1,0.01", "output_dir=sweep")
    sweep = launcher.cwd / "sweep"
    runs = [Run(file.parent) for file in sweep.glob("*/run.json")]
    best = min(runs, key=lambda run: run.record["objective"]["value"])
    scores = json.loads(launcher("eval", "sweep").out)
    assert scores["val/mse"] == best.record["objective"]["value"]
    assert api.load_run(sweep).dir == best.dir
    assert api.load_config(sweep, config_dir=launcher.cwd / "conf").optimizer.lr == 0.1
    assert f"A: {best.dir}" in launcher("diff", "sweep", runs[0].dir).out
    tuned = launcher.train("weights=sweep", "trainer.duration=0steps", base=LINE)
    torch.testing.assert_close(tuned.weights, best.weights, rtol=0, atol=0)
    file = resolve_source(sweep / "checkpoints" / "best" / "model.safetensors")
    assert file == best.checkpoint(8) / "model.safetensors"

    for run, mode in zip(runs, ("min", "max", "min"), strict=True):
        record = run.record
        record["objective"]["mode"] = mode
        (run.dir / "run.json").write_text(json.dumps(record))
    assert "several objectives" in launcher.refused("eval", "sweep")


@pytest.mark.parametrize(
    ("run", "step"), [("runs/format-1/paused", 3), ("stored/format-2/finished/recognition", 6)]
)
def test_an_older_run_has_a_best_checkpoint_too(run, step):
    checkpoints = Path(__file__).parents[1] / run / "checkpoints"
    assert resolve_source(checkpoints / "best") == checkpoints / f"step-{step}"


def test_a_sweep_without_a_finished_run_is_refused(launcher):
    paused = Path(__file__).parents[1] / "stored" / "format-2" / "grid"
    assert "no run has finished" in launcher.refused("eval", paused)
