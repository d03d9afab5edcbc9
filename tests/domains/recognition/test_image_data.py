"""Runs on several data sets, on images that aren't square, and on lists with landmarks."""

import json
import re

import numpy as np
import pytest
import torch
from PIL import Image

from tests.command import assert_same_run
from tests.domains.images.formats import (
    insightface,
    noise,
    open_data,
    write_files,
    write_people,
    write_rec,
)
from tests.domains.images.test_alignment import TEMPLATE, pixels_of, write_faces, write_list
from tests.domains.images.using import metadata_of

FOLDER = (
    *("dataset=image_folder", "dataset.image_size=8", "model.widths=[4]", "model.embedding_size=8"),
    *("trainer.batch_size=8", "trainer.duration=12steps", "eval.every=12", "log.every=1"),
)
LIST = (
    *("dataset=image_list", "dataset.image_size=8", "model.widths=[4]", "model.embedding_size=8"),
    *("trainer.batch_size=8", "trainer.duration=4steps", "eval.every=4", "log.every=1"),
    *("dataset.holdout=0.3", "dataset.augment.crop=0.7"),
)


def test_a_balanced_run_on_a_folder_and_a_rec_resumes_exactly_and_keeps_each_hold_out(launcher):
    write_people(launcher.cwd / "a", 12, each=3)
    labels = [0] * 12 + [*np.arange(1, 9).repeat(2).tolist()]
    write_rec(launcher.cwd / "b", insightface(labels, map(noise, range(100, 100 + len(labels)))))
    settings = ("dataset.path=[a,b/train.rec]", "dataset.balance=1", "dataset.holdout=0.3")
    whole = launcher.train(*settings, base=FOLDER, into="whole")
    run = launcher.train(*settings, "trainer.stop_after=7", base=FOLDER)
    (launcher.cwd / "moved").mkdir()
    (launcher.cwd / "a").rename(launcher.cwd / "moved/a")
    launcher("resume", "run", "dataset.path=[moved/a,b]")
    assert_same_run(run, whole)
    even = launcher.train("dataset.path=[moved/a,b]", settings[2], base=FOLDER, into="even")
    assert even.series("train/loss") != whole.series("train/loss")

    alone = launcher.train("dataset.path=moved/a", settings[2], base=FOLDER, into="alone")
    held, own = (json.loads((x.dir / "holdout.json").read_text())["held_out"] for x in (run, alone))
    assert [name for name in held if name.startswith("a/")] == [f"a/{name}" for name in own]
    write_files(launcher.cwd / "moved/a", {"p00/0.jpg": noise(999)})
    assert "p00/0.jpg" in launcher.refused("eval", "run")


def test_tall_images_train_and_export(launcher):
    names = write_people(launcher.cwd / "a", 8, each=3)
    launcher.train(
        "dataset.path=a", "dataset.image_size=[16,8]", "trainer.duration=2steps", base=FOLDER
    )
    launcher("export", "run", "--out", "model.onnx")
    how = metadata_of(launcher.cwd / "model.onnx")["preprocessing"]
    assert (how["height"], how["width"]) == (16, 8)
    launcher("predict", "run", "a", "--out", "run.npy")
    launcher("predict", "model.onnx", "a", "--out", "onnx.npy")
    ours, theirs = (np.load(launcher.cwd / name) for name in ("run.npy", "onnx.npy"))
    assert ours.shape == (len(names), 8)
    np.testing.assert_allclose(ours, theirs, atol=1e-5)


def test_training_eval_and_predict_see_the_crops(launcher):
    faces = write_faces(launcher.cwd, 40)
    file = write_list(launcher.cwd / "list.csv", faces)
    (launcher.cwd / "crops").mkdir()
    crops = pixels_of(open_data("image_list", file, image_size=112, channels=3).train)
    for (name, *_), crop in zip(faces, crops, strict=True):
        Image.fromarray(crop).save(launcher.cwd / "crops" / name)
    plain = [(name, label, None, np.zeros(0)) for name, label, *_ in faces]
    write_list(launcher.cwd / "crops/list.csv", plain, "path,label")

    run = launcher.train("dataset.path=list.csv", base=LIST)
    expected = launcher.train("dataset.path=crops/list.csv", base=LIST, into="cropped")
    torch.testing.assert_close(run.weights, expected.weights, rtol=0, atol=0)
    assert run.series("val/auc") == expected.series("val/auc")
    scores = json.loads(launcher("eval", "run").out)
    assert scores["val/auc"] == pytest.approx(expected.series("val/auc")[4])
    launcher("predict", "cropped", "list.csv", "--out", "a.npy")
    assert "used whole" in launcher("predict", "run", "crops", "--out", "b.npz").err
    whole = np.load(launcher.cwd / "b.npz")
    order = np.argsort([int(name[:-4]) for name in whole["path"]])
    np.testing.assert_allclose(
        np.load(launcher.cwd / "a.npy"), whole["embedding"][order], atol=1e-6
    )
    launcher("export", "run", "--out", "model.safetensors")
    launcher("export", "model.safetensors", "--out", "again.safetensors")
    for name in ("model.safetensors", "again.safetensors"):
        how = metadata_of(launcher.cwd / name)["preprocessing"]["alignment"]
        assert how == {"by": "landmarks", "side": 112, "landmarks": TEMPLATE.tolist()}
    (launcher.cwd / "boxes.csv").write_text("path,x,y,w,h\n0.png,1,2,30,30")
    boxed = launcher("predict", "model.safetensors", "boxes.csv", "--out", "c.npy")
    assert "by their box" in boxed.err


def test_a_run_that_began_without_alignment_goes_on_without_it(launcher):
    write_list(launcher.cwd / "list.csv", write_faces(launcher.cwd, 40))
    settings = ("dataset.path=list.csv", "dataset.align=false")
    expected = launcher.train(*settings, base=LIST, into="whole")
    run = launcher.train(*settings, "trainer.stop_after=2", base=LIST)
    # An older format had no such key, and says so in data.json.
    for file in (run.dir / "config.yaml", run.dir / "run.json"):
        file.write_text(re.sub(r'"?align"?: false,?', "", file.read_text()))
    metadata = json.loads((run.dir / "data.json").read_text()) | {"reader_format": 2}
    (run.dir / "data.json").write_text(json.dumps(metadata))
    launcher("resume", "run")
    torch.testing.assert_close(run.weights, expected.weights, rtol=0, atol=0)
    as_begun, told = (
        json.loads(launcher("eval", "run", *x).out)
        for x in ([], ["dataset.align=true", "data=current"])
    )
    assert as_begun["val/auc"] == pytest.approx(expected.series("val/auc")[4])
    assert told["val/auc"] != as_begun["val/auc"]
