"""Training through the real command."""

import json
import math
import os
import pty
import re
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from launcher.config.schema import OPTIONS
from launcher.job.build import build_trainer
from tests.command import TINY, Run, assert_same_run
from tests.composing import COMPOSER
from trainers.domains.images.generated import Glyphs
from trainers.world import World

OWN = ("-cd", "conf")
REGRESSION = (*OWN, "task=regression")
POINTS = (*OWN, "dataset=points", "model=mlp", "trainer.batch_size=8", "trainer.duration=6steps")


@pytest.mark.parametrize("optimizer", ["sgd", "adam", "adamw", "novograd", "lamb", "custom"])
def test_every_optimizer_learns_the_default_job(launcher, optimizer):
    length = [] if optimizer == "sgd" else ["trainer.duration=200steps", "tracker=none"]
    if optimizer in ("adam", "adamw", "custom"):  # torch's default rate needs more steps
        length.append("optimizer.lr=5e-3")
    run = launcher.train(f"optimizer={optimizer}", "amp=fp32", "eval.every=100%", *length, base=())
    untrained, trained = run.series("val/accuracy").values()
    assert untrained < 0.75
    assert trained > 0.90
    assert ("the centers use the Adam rule" in run.result.err) == (
        optimizer in ("novograd", "lamb", "custom")
    )


@pytest.mark.parametrize(
    "choice",
    [
        *(f"{g}={o}" for g in ("scheduler", "amp", "head", "loss") for o in sorted(OPTIONS[g])),
        "model=mlp",
        "head.dtype=bf16",
        "trainer.batch_size=1",
        "optimizer=custom optimizer._target_=torch.optim.Adagrad +optimizer.lr_decay=0.1",
    ],
)
def test_every_option_trains(choice):
    config = COMPOSER.compose([*TINY, "tracker=none", "eval.every=null", *choice.split()])
    trainer = build_trainer(config, World(torch.device("cpu")), Path())
    trainer.train_until(3)
    centers = trainer.task.head.centers.clone()
    trainer.train_until(6)
    assert math.isfinite(trainer.progress.metrics["train/loss"])
    assert not torch.equal(trainer.task.head.centers, centers)
    assert (trainer.done, trainer.progress.failures) == (True, 0)


def test_the_run_folder(launcher):
    result = launcher(
        *TINY,
        "trainer.deterministic=true",
        "amp=fp16",
        "log.memory=true",
        "head.lr_scale=2",
        "name=a/b",
    )
    printed = json.loads(result.out)
    run = Run(Path(printed["dir"]))
    assert run.dir.is_relative_to(launcher.cwd / "outputs")
    assert {path.name for path in run.dir.glob("[!.]*")} == {
        *("config.yaml", "run.json", "metrics.jsonl", "train.log"),
        *("tensorboard", "trackers", "checkpoints", "model.safetensors", "plots.json"),
        *("data.json", "holdout.json", "center_names.json"),
    }
    record = run.record
    assert (record["format"], record["status"], record["error"]) == (3, "finished", None)
    assert (record["step"], record["samples"], record["overrides"][-1]) == (6, 48, "name=a/b")
    accuracy = run.series("val/accuracy")
    assert list(accuracy) == [0, 3, 6]
    assert record["objective"] == {"name": "val/accuracy", "mode": "max", "value": accuracy[6]}
    assert record["metrics"] == printed["metrics"]
    assert record["provenance"]["versions"]["torch"] in torch.__version__
    assert record["provenance"]["auto"]["trainer.workers"] == 0

    event = run.events[1]
    assert event.keys() >= {"train/loss", "time/step", "time/data", "samples_per_second"}
    assert (event["lr/head"], event["amp/scale"]) == (2 * event["lr"], run.series("amp/scale")[2])
    line = r"epoch 1/1  step 2/6  loss .* lr .* lr/head .* time/step .* samples/s  memory/.* eta 0:"
    assert re.search(line, result.err)
    assert re.search(line, (run.dir / "train.log").read_text())

    board = EventAccumulator(str(run.dir / "tensorboard"), {"images": 0, "scalars": 0}).Reload()
    losses = {event.step: event.value for event in board.Scalars("train/loss")}
    assert losses == pytest.approx(run.series("train/loss"))
    assert set(board.Tags()["images"]) == {
        "train/inputs",
        "val/roc",
        "val/scores",
        "val/worst_pairs",
    }
    assert b"optimizer.lr" in board.PluginTagToContent("hparams")["_hparams_/session_start_info"]


@pytest.mark.slow
def test_a_terminal_gets_a_progress_bar_in_place_of_log_lines(tmp_path):
    reader, writer = pty.openpty()
    command = [sys.executable, "-m", "launcher", *TINY, "output_dir=run"]
    environment = os.environ | {"TERM": "xterm"}
    with subprocess.Popen(command, cwd=tmp_path, stderr=writer, env=environment) as process:
        os.close(writer)
        screen = b""
        with suppress(OSError):
            while chunk := os.read(reader, 4096):
                screen += chunk
    assert process.returncode == 0
    assert "━" in screen.decode()
    assert b"samples/s" not in screen
    assert "samples/s" in (tmp_path / "run" / "train.log").read_text()


def test_seeds_decide_the_run_and_a_saved_config_repeats_it(launcher):
    first = launcher.train("model.dropout=0.3", "dataset.augment.rotate=10")
    result = launcher("--from", first.dir / "config.yaml", "tracker=none", "log.level=error")
    again = Run(Path(json.loads(result.out)["dir"]))
    assert again.dir != first.dir
    assert_same_run(again, first)
    assert not result.err
    assert not (again.dir / "tensorboard").exists()
    other = launcher.train("model.dropout=0.3", "dataset.augment.rotate=10", "seed=1", into="other")
    assert other.series("train/loss") != first.series("train/loss")


def test_the_schedule_advances_once_per_step(launcher):
    schedule = ("scheduler=linear", "scheduler.warmup=2", "scheduler.reference_batch=64")
    run = launcher.train(*schedule, "trainer.accumulate=4", "log.every=1")
    expected = [1 / 3, 2 / 3, 1, 0.75, 0.5, 0.25]
    assert list(run.series("lr").values()) == pytest.approx([0.005 * x for x in expected])


@pytest.mark.parametrize(("duration", "steps"), [("2epochs", 6), ("250samples", 3), ("0steps", 0)])
def test_durations(launcher, duration, steps):
    run = launcher.train(f"trainer.duration={duration}", "trainer.batch_size=96")
    assert (run.record["step"], run.record["samples"]) == (steps, 96 * steps)


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_partial_fc_at_rate_1_trains_as_the_dense_head_does(launcher, optimizer):
    common = (f"optimizer={optimizer}", "head.lr_scale=0.5", "trainer.clip_norm=1", "model=mlp")
    dense = launcher.train("head=dense", *common, into="dense")
    sharded = launcher.train("head.sample_rate=1", *common)
    assert sharded.series("train/loss") == pytest.approx(dense.series("train/loss"), rel=1e-4)
    torch.testing.assert_close(
        sharded.rows()["centers"], dense.rows()["centers"], atol=2e-4, rtol=0
    )


def test_clipping_spares_the_centers(launcher):
    free = launcher.train("trainer.duration=1steps", into="free")
    clipped = launcher.train("trainer.duration=1steps", "trainer.clip_norm=1e-3")
    assert torch.equal(clipped.rows()["centers"], free.rows()["centers"])
    assert not torch.equal(clipped.weights["embed.weight"], free.weights["embed.weight"])


@pytest.mark.slow
def test_a_compiled_model_trains_as_the_plain_one_does(launcher):
    plain = launcher.train(base=REGRESSION, into="plain")
    cache = launcher.cwd / "inductor"
    compiled = launcher.train(
        "trainer.compile=true",
        "eval.every=null",
        base=REGRESSION,
        TORCHINDUCTOR_CACHE_DIR=str(cache),
    )
    assert list(cache.rglob("*.py"))
    torch.testing.assert_close(compiled.weights, plain.weights)


def test_a_users_task_optimizer_and_modules(launcher):
    run = launcher.train("optimizer=rmsprop", "optimizer.lr=0.3", base=REGRESSION)
    assert run.weights["weight"].item() == pytest.approx(3, abs=0.05)
    assert run.record["metrics"].keys() >= {"train/mae", "val/mse", "test/mse"}
    again = launcher("--from", run.dir / "config.yaml")
    assert json.loads(again.out)["objective"] == run.record["objective"]


def test_a_users_trainers_folder_neither_hides_ours_nor_is_hidden(tmp_path):
    (tmp_path / "trainers").mkdir()
    (tmp_path / "trainers" / "__init__.py").write_text("")
    (tmp_path / "trainers" / "nets.py").write_text(
        "from trainers.domains.images.models import MLP as Net"
    )
    command = [sys.executable, "-m", "launcher", *TINY, "model._target_=trainers.nets.Net"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ((*TINY, "model._target_=absent.Net"), "can't load absent.Net: No module named 'absent'"),
        ((*TINY, *OWN, "optimizer=rmsprop", "+optimizer.alfa=1"), "Did you mean alpha?"),
        ((*TINY, *OWN, "optimizer=rmsprop", "optimizer.alpha=-1"), "refused its settings"),
        ((*TINY, "objective.name=val/acuracy"), "Did you mean val/accuracy?"),
        ((*TINY, "objective.name=test/accuracy"), "has no score test/accuracy"),
        ((*TINY, "trainer.duration=0.01epochs"), "less than one step"),
        ((*TINY, "amp.force_fp32=[stage.*]"), "matches no module"),
        ((*TINY, "trainer.batch_size=999"), "only 296 training samples"),
        ((*TINY, "dataset.num_classes=3"), "dataset.holdout"),
        ((*TINY, "dataset.holdout=0", "trainer.patience=1"), "needs a validation score"),
        ((*REGRESSION, "loss=cosface"), "task=regression has no loss"),
        ((*REGRESSION, "+eval.flip=true"), "eval.flip: mine.Regression has no use for this"),
    ],
)
def test_what_only_building_can_find_is_refused_before_the_folder(launcher, overrides, message):
    assert message in launcher.refused(*overrides)


@pytest.mark.parametrize("label", ["6", "-1"])
def test_a_bad_label_stops_the_run(launcher, label):
    run = launcher.train(f"+dataset.bad_label={label}", base=POINTS, code=2)
    assert "label" in run.record["error"].lower()


def test_a_label_that_is_no_integer_is_refused_at_the_start(launcher):
    assert "Points gave the label 2.0" in launcher.refused(*POINTS, "+dataset.bad_label=2.0")


def test_a_loaders_exception_ends_the_job(launcher):
    overrides = ("+dataset.fail_at=50", "trainer.workers=2", "trainer.duration=2epochs")
    run = launcher.train(*overrides, base=POINTS, code=1)
    error = run.result.err.partition("error: ")[2]
    assert re.match(r"Loader worker \d could not read sample 50: LookupError: planted", error)
    assert ("in __getitem__" in error, len(error.splitlines())) == (True, 4)
    assert "planted in the loader" in (run.dir / "train.log").read_text()
    alone = launcher.train(*overrides, "trainer.workers=0", base=POINTS, code=1, into="alone")
    assert "This happened while reading sample 50." in alone.result.err


@pytest.mark.parametrize("amp", ["fp32", "fp16"])
def test_a_loss_that_stays_non_finite_stops_the_run(launcher, amp):
    overrides = (*OWN, "model=faulty", f"amp={amp}", "trainer.duration=900steps", "eval.every=null")
    run = launcher.train(
        *overrides, "checkpoint.every=1", code=1, FAULT="infinite", FAULT_AT="3-900"
    )
    assert (run.record["status"], run.record["step"]) == ("failed", 22)
    assert "the loss is nan. Lower optimizer.lr" in run.result.err
    assert run.series("train/loss")[4] is None
    assert run.saved_steps == [1, 2]


def test_an_overflow_is_skipped_counted_and_logged(launcher):
    run = launcher.train("amp=fp16", "amp.init_scale=1e7", "amp.backoff_factor=1e-5", "log.every=1")
    assert list(run.series("train/skipped").values()) == [1, 0, 0, 0, 0, 0]
    assert run.series("amp/scale")[1] == pytest.approx(100)
    assert "step 1 skipped" in run.result.err


def test_a_fixed_scale_that_always_overflows_stops_the_run(launcher):
    run = launcher.train("amp=fp16", "amp.init_scale=1e7", "amp.dynamic=false", code=1)
    assert "Lower amp.init_scale" in run.record["error"]


def test_early_stopping_keeps_the_best_weights(launcher):
    overrides = ("trainer.patience=2", "eval.every=2", "checkpoint.keep=1")
    run = launcher.train(*overrides, base=REGRESSION, SCORES="0 5 6 3 4 3 1")
    assert (run.record["step"], run.record["objective"]["value"]) == (10, 3)
    assert run.saved_steps == [6, 10]
    assert (run.dir / "model.safetensors").read_bytes() == (
        run.checkpoint(6) / "model.safetensors"
    ).read_bytes()


def test_the_objective_can_be_any_score(launcher):
    run = launcher.train("objective.name=train/loss")
    value = run.series("train/loss")[6]
    assert run.record["objective"] == {"name": "train/loss", "mode": "min", "value": value}


@pytest.fixture
def folder(launcher):
    """Overrides for 8 classes of 6 images, named as in LFW."""
    still = dict.fromkeys(("flip", "rotate", "shift", "zoom", "shear", "brightness"), 0)
    for index, image in enumerate(Glyphs(8, 6, 12, 0, still).read_images(np.arange(48))):
        path = launcher.cwd / "faces (1)" / f"n{index // 6}" / f"n{index // 6}_{index % 6:04d}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image[0].numpy()).save(path)
    return ("dataset=image_folder", "dataset.path=faces (1)", *TINY[2:])


def test_an_image_folder_with_targets_and_a_test_set(launcher, folder):
    (launcher.cwd / "mixed.txt").write_text("".join(f"n{i} 1 2\nn{i} 1 n7 3\n" for i in range(7)))
    (launcher.cwd / "matches.txt").write_text("n0 1 2\nn1 1 2\n")
    sets = ("eval.targets=[mixed.txt,matches.txt]", "eval.images=faces (1)")
    shutil.copytree(launcher.cwd / "faces (1)", launcher.cwd / "test")
    run = launcher.train(*sets, "dataset.test_path=test", base=folder)
    metrics = run.record["metrics"]
    assert "8 classes" in run.result.err
    assert metrics["val/accuracy"] == metrics["val/mixed/accuracy"]
    assert metrics.keys() >= {"val/mixed/auc", "val/matches/accuracy", "test/accuracy"}
    assert "val/matches/auc" not in metrics
    assert "only matching pairs" in run.result.err


def test_flip_follows_the_augmentation_unless_set(launcher, folder):
    def untrained_auc(flip):
        overrides = (f"eval.flip={flip}", "trainer.duration=0steps", "dataset.holdout=0.5")
        overrides += ("dataset.augment.flip=true",)
        return launcher.train(*overrides, base=folder, into=f"flip-{flip}").record["metrics"][
            "val/auc"
        ]

    assert untrained_auc("null") == untrained_auc("true") != untrained_auc("false")


def test_moved_data_resumes_and_changed_data_is_refused(launcher, folder):
    run = launcher.train("trainer.stop_after=2", base=folder)
    moved = (launcher.cwd / "faces (1)").rename(launcher.cwd / "moved")
    image = moved / "n3" / "n3_0002.png"
    original, before = image.read_bytes(), run.snapshot()
    image.write_bytes(original[:-1] + b"x")
    assert "its inputs have changed" in launcher.refused("resume", "run", "dataset.path=moved")
    assert run.snapshot() == before
    image.write_bytes(original)
    result = launcher("resume", "run", "dataset.path=moved")
    assert run.record["status"] == "finished"

    moved = moved.rename(launcher.cwd / "again")
    assert launcher("resume", "run", "dataset.path=again").out == result.out
    (moved / "n3" / "n3_0002.png").unlink()
    assert "its inputs have changed" in launcher.refused("resume", "run", "dataset.path=again")


def test_weights_bring_a_users_classifier_only_for_the_same_classes(launcher):
    base = (*REGRESSION, "task._target_=mine.Named", "trainer.duration=0steps")
    source = launcher.train("trainer.duration=2steps", base=base, CLASSES="cat-dog").weights
    for classes, loaded in (("cat-dog", True), ("ant-bee", False)):
        run = launcher.train("weights=run", "seed=1", base=base, into=classes, CLASSES=classes)
        assert torch.equal(run.weights["weight"], source["weight"])
        name = "task.classifier.weight"
        assert torch.equal(run.weights[name], source[name]) == loaded
