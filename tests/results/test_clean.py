import json
import shutil
from pathlib import Path

import pytest
import torch

from tests.command import Run, assert_same_run

LINE = (
    *("-cd", "conf", "task=regression", "tracker=none"),
    *("trainer.duration=8steps", "eval.every=2", "checkpoint.keep=null"),
)


def copy_of(run, name, **fields):
    copy = Run(Path(shutil.copytree(run.dir, run.dir.with_name(name))))
    (copy.dir / "run.json").write_text(json.dumps(run.record | fields))
    return copy


def test_a_finished_run_keeps_only_what_its_result_lacks(launcher):
    last = launcher.train(base=LINE, into="runs/last-is-best")
    earlier = launcher.train(base=LINE, into="runs/earlier-is-best", SCORES="9 5 1 3 4")
    sources = ("runs/last-is-best/checkpoints/best", "runs/earlier-is-best/checkpoints/best")
    scores = [launcher("eval", source).out for source in sources]
    (last.dir / "checkpoints" / ".step-2.partial").mkdir()

    before = last.snapshot()
    planned = launcher("clean", "runs", "--dry-run").out
    assert last.snapshot() == before
    assert launcher("clean", "runs").out == planned.replace("Would remove", "Removed")
    assert (list((last.dir / "checkpoints").iterdir()), earlier.saved_steps) == ([], [4])
    assert [launcher("eval", source).out for source in sources] == scores
    assert json.loads(launcher("resume", last.dir).out)["status"] == "finished"
    # A fork would otherwise begin at step 4 without a word.
    longer = ("fork_from=runs/earlier-is-best", "trainer.duration=10steps", "output_dir=fork")
    assert "no checkpoint of its last step, 8. launcher clean" in launcher.refused(*LINE, *longer)


def test_the_centers_stay_and_a_pruned_run_can_go_on(launcher):
    every_step = ("checkpoint.every=1", "checkpoint.keep=null")
    finished = launcher.train(*every_step, into="runs/finished")
    paused = launcher.train(*every_step, "trainer.stop_after=4", into="runs/paused")
    pruned = copy_of(paused, "pruned", status="pruned")
    launcher("clean", "runs")
    assert finished.saved_steps == sorted({finished.record["best"]["step"], 6})
    assert (paused.saved_steps, pruned.saved_steps) == ([1, 2, 3, 4], [3, 4])
    tuned = launcher.train("weights=runs/finished", "trainer.duration=1steps", "head.lr_scale=0")
    assert torch.equal(tuned.rows()["centers"], finished.rows()["centers"])
    (pruned.dir / "run.json").write_text(json.dumps(paused.record))
    launcher("resume", pruned.dir)
    assert_same_run(pruned, finished)


def test_what_is_needed_or_is_not_ours_stays(launcher, command):
    run = launcher.train(base=LINE, into="runs/run")
    whole = [copy_of(run, status, status=status) for status in ("failed", "running", "interrupted")]
    whole += [copy_of(run, name) for name in ("damaged", "no-result", "linked")]
    damaged, lost, linked = (each.dir for each in whole[-3:])
    (damaged / "model.safetensors").write_bytes((run.dir / "model.safetensors").read_bytes()[:-1])
    (lost / "model.safetensors").unlink()
    (linked / "checkpoints").rename(launcher.cwd / "scratch")
    (linked / "checkpoints").symlink_to(launcher.cwd / "scratch")
    whole.append(Run(copy_of(run, "outside").dir.rename(launcher.cwd / "outside")))
    (launcher.cwd / "runs" / "link").symlink_to(whole[-1].dir)

    (run.checkpoint(2) / "notes.txt").write_text("mine")
    (run.dir / "checkpoints" / "epoch=3.ckpt").write_text("mine")
    start = f"weights={run.checkpoint(4)}/model.safetensors"
    launcher.train(start, "trainer.stop_after=1", base=LINE, into="runs/tuned")
    assert command("clean", launcher.cwd / "runs").splitlines()[:-1] == [
        str(run.checkpoint(step)) for step in (6, 8)
    ]
    assert [each.saved_steps for each in whole] == [[2, 4, 6, 8]] * len(whole)
    assert run.saved_steps == [2, 4]
    assert (run.dir / "checkpoints" / "epoch=3.ckpt").exists()


@pytest.mark.parametrize("stored", ["stored/format-2", "runs/format-1"])
def test_an_older_result_keeps_the_checkpoint_that_completes_it(tmp_path, command, stored):
    root = shutil.copytree(Path(__file__).parents[1] / stored, tmp_path / "old")
    before = sorted(root.rglob("step-*/*"))
    assert command("clean", root).startswith("Removed 0 ")
    assert sorted(root.rglob("step-*/*")) == before


def test_a_job_that_halving_has_stopped_is_promoted_after_a_clean(launcher):
    sweep = ("-m", *LINE, "sweep.halving=2", "checkpoint.every=1", "output_dir=sweep")
    launcher(*sweep, "optimizer.lr=0.1,0.05")
    second = Run(next(launcher.cwd.glob("sweep/lr-0.05*")))
    stopped_at = second.record["step"]
    launcher("clean", "sweep")
    assert (second.record["status"], second.saved_steps) == ("pruned", [stopped_at])
    launcher(*sweep, "optimizer.lr=0.1,0.05,0.002,0.001")
    assert second.record["launches"][1]["step"] == stopped_at < second.record["step"]
