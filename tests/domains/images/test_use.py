"""eval, predict and export, from a run that has moved and lost its training data."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.metrics import top_k_accuracy_score
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from launcher import load_model
from tests.command import Run
from tests.domains.images.using import (
    NAMES,
    SMALL,
    embed,
    metadata_of,
    scaled,
    train_and_move,
    write_classes,
)
from trainers.data.holdout import hold_out_samples


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    return train_and_move(folder, "labels", "task=classification", DRAW_PLOTS="1")


def test_classification_scores_and_labels_match_a_reference(trained):
    run, files = Run(trained.cwd / "labels"), sorted(trained.cwd.glob("val/*/*"))
    layer = [run.weights[f"task.classifier.{name}"] for name in ("weight", "bias")]
    logits = torch.nn.functional.linear(embed(run, files)[0], *layer)
    truth = [NAMES.index(file.parent.name) for file in files]
    expected = {
        f"val/top{k}": top_k_accuracy_score(truth, logits, k=k, labels=range(7)) for k in (1, 5)
    }
    expected["val/loss"] = torch.nn.functional.cross_entropy(logits, torch.tensor(truth)).item()
    assert json.loads(trained("eval", "labels").out) == pytest.approx(expected)
    torch.testing.assert_close(load_model(run.dir)(torch.from_numpy(scaled(files))), logits)
    assert (
        "val/confusion" in EventAccumulator(str(run.dir / "tensorboard")).Reload().Tags()["images"]
    )

    trained("predict", "labels", "val", "--out", "labels.csv")
    rows = list(csv.DictReader((trained.cwd / "labels.csv").read_text().splitlines()))
    assert [row["label"].lstrip("'") for row in rows] == [NAMES[i] for i in logits.argmax(1)]
    assert (rows[0]["path"], rows[0]["given_label"]) == ("'=cmd/=cmd_0001.png", "'=cmd")
    trained("export", "labels", "--out", "m.safetensors")
    assert metadata_of(trained.cwd / "m.safetensors")["classes"] == NAMES
    scores = json.loads(trained("eval", "m.safetensors", "dataset.val_path=val").out)
    assert scores == pytest.approx(expected)


def test_a_damaged_input_stops_predict_unless_it_may_be_skipped(trained):
    shutil.copytree(trained.cwd / "val/c", trained.cwd / "some")
    (trained.cwd / "some/c_0003.png").write_bytes(b"junk")
    (trained.cwd / "old.jsonl").write_text("kept")
    assert "c_0003.png" in trained.refused("predict", "labels", "some", "--out", "old.jsonl")
    assert (trained.cwd / "old.jsonl").read_text() == "kept"
    result = trained("predict", "labels", "some", "--out", "old.jsonl", "dataset.max_damaged=1")
    assert (json.loads(result.out)["rows"], result.err.count("c_0003.png")) == (4, 1)


def test_labels_do_not_fit_in_one_array(trained):
    assert "use .npz" in trained.refused("predict", "labels", "val", "--out", "x.npy")


def test_a_hold_out_takes_its_share_of_each_class_and_leaves_it_one():
    labels = np.repeat(np.arange(5), [10, 20, 1, 30, 39])
    holdout = hold_out_samples(labels, None, str, 0.2)
    train, held = holdout.kept, holdout.held
    assert np.bincount(labels[held]).tolist() == [2, 4, 0, 6, 8]
    assert sorted([*train, *held]) == list(range(100))


def test_a_hold_out_is_scored_only_while_the_training_data_is_the_same(launcher):
    write_classes(launcher.cwd / "train", NAMES[:3], 10, seed=0)
    run = launcher.train("task=classification", "trainer.duration=2steps", base=SMALL)
    assert json.loads(launcher("eval", "run").out)["val/loss"] == run.record["metrics"]["val/loss"]
    (launcher.cwd / "train/b").rename(launcher.cwd / "train/z")
    assert "dataset.val_path" in launcher.refused("eval", "run")

    other = ("task=classification", "trainer.duration=0steps", "weights=run")
    err = launcher.train(*other, into="other", base=SMALL).result.err
    assert "trained for other classes" in err
    assert "absent or of another shape: task.classifier.weight" in err


def test_an_image_that_is_too_small_for_the_model_is_explained(launcher):
    model = (
        "task=classification",
        "model=timm",
        "model.name=densenet121",
        "model.pretrained=false",
    )
    assert "dataset.image_size: 16×16 is too small" in launcher.refused("check", "--build", *model)


def test_a_classifier_of_format_1_predicts_without_its_data(launcher):
    write_classes(launcher.cwd / "new", NAMES[-2:], 3, seed=5)
    launcher("predict", Path(__file__).parent / "format-1", "new", "--out", "labels.json")
    labels = json.loads((launcher.cwd / "labels.json").read_text())
    assert list(labels.values()) == ["f"] * 3 + ["é g"] * 3
