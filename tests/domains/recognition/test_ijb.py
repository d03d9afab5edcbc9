import json
import re
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from launcher import compose
from tests.domains.images.formats import encode, write_files
from tests.domains.recognition import ijb, plain
from trainers.domains.images.decode import Preprocessing
from trainers.domains.recognition.scores import pair_cosines
from trainers.domains.recognition.verification_sets import read_target
from trainers.errors import InputError

POWERS = range(1, 7)
# With this limit, 150 images are as many as IJB-C's 470,000.
MODEL = """
from torch import nn
from trainers.domains.recognition import verification_sets

verification_sets.ROUTINE_IMAGES = 64

def coarse():
    return nn.Sequential(nn.AvgPool2d(28), nn.Flatten(), nn.Linear(48, 16))
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return ijb.write_ijb(tmp_path_factory.mktemp("ijb") / "IJBC")


@pytest.fixture(scope="module")
def crops(folder):
    return ijb.crops(folder)


def read(folder, shape=(3, 112, 112)):
    return read_target(str(folder), None, Preprocessing(shape))


def test_faces_are_warped_bilinearly_and_on_black(folder, crops):
    aligned = read(folder).images.read_images(np.arange(len(crops))).permute(0, 2, 3, 1).numpy()
    difference = np.abs(aligned.astype(int) - crops)
    assert (crops == 0).all(axis=-1).mean() > 0.02
    assert difference.max() <= 1
    assert difference.mean() < 1e-3
    grey = read(folder, (1, 112, 112)).images[0][0][0].numpy().astype(int)
    assert np.abs(grey - Image.fromarray(crops[0]).convert("L")).max() <= 1


def test_large_sets_are_scored_once_and_by_the_protocol(launcher, folder, crops):
    labels = np.arange(70) // 7
    images = {f"{label}/{n:02}.png": encode(crops[n]) for n, label in enumerate(labels)}
    write_files(launcher.cwd / "faces", images)
    write_files(launcher.cwd / "train", images)
    write_files(launcher.cwd, {"coarse.py": MODEL.encode()})
    write_files(launcher.cwd, {"conf/model/coarse.yaml": b"_target_: coarse.coarse"})
    settings = (
        *("--config-dir", "conf", "model=coarse", "dataset=image_folder", "dataset.path=train"),
        *("dataset.val_path=faces", "dataset.image_size=112", f"eval.targets=[{folder}]"),
        *("trainer.duration=2steps", "trainer.batch_size=16", "eval.every=1", "trainer.device=cpu"),
    )
    assert "scored only after the last step" in launcher.refused(*settings, "trainer.patience=1")
    run = launcher.train(base=settings)
    weight, bias = (run.weights[f"2.{name}"].double().numpy() for name in ("weight", "bias"))

    def embed(images):
        blocks = (images / 127.5 - 1).reshape(-1, 4, 28, 4, 28, 3).mean(axis=(2, 4))
        return blocks.transpose(0, 3, 1, 2).reshape(-1, 48) @ weight.T + bias

    def check(scores, embeddings):
        pairs = ijb.template_cosines(folder, embeddings)
        rates, thresholds = plain.rates(*pairs, POWERS), plain.thresholds(*pairs, POWERS)
        assert len(set(rates.values())) > 3
        assert {name: scores[f"val/{name}"] for name in rates} == pytest.approx(rates, abs=1e-9)
        found = {name: scores[f"val/{name}"] for name in thresholds}
        assert found == pytest.approx(thresholds, abs=1e-5)

    scores = run.record["metrics"]
    check(scores, embed(crops) + embed(crops[:, :, ::-1]))
    assert run.record["objective"]["value"] == scores["val/IJBC/tar_at_far_1e-4"]
    units = embed(crops[:70]) / np.linalg.norm(embed(crops[:70]), axis=1, keepdims=True)
    for name, value in plain.retrieval(units, labels).items():
        assert run.series(f"val/val_path/{name}") == {2: pytest.approx(value)}
    assert [list(run.series(f"val/{x}/auc")) for x in ("IJBC", "val_path")] == [[2], [0, 1, 2]]

    launcher("export", "run", "--out", "model.onnx")
    exported = json.loads(launcher("eval", "model.onnx", f"eval.targets=[{folder}]").out)
    assert exported == pytest.approx({name: scores[name] for name in exported}, abs=1e-6)
    again = ("run", f"eval.targets=[{folder}]", "eval.flip=false", "trainer.devices=2")
    check(json.loads(launcher("eval", *again).out), embed(crops))


@pytest.mark.parametrize("rows", [1, 7, 512])
def test_pairs_get_their_cosines_in_any_order_and_block(monkeypatch, rows):
    monkeypatch.setattr("trainers.domains.recognition.scores._BLOCK_ROWS", rows)
    draw = np.random.default_rng(0)
    units, members = draw.normal(size=(60, 8)), draw.integers(50, size=(300, 2), dtype=np.uint8)
    expected = (units[members[:, 0]] * units[members[:, 1]]).sum(axis=1)
    assert pair_cosines(torch.from_numpy(units), members) == pytest.approx(expected)


@pytest.fixture
def edited(folder, tmp_path):
    shutil.copytree(folder / "meta", tmp_path / "meta")
    (tmp_path / "loose_crop").symlink_to(folder / "loose_crop")

    def edit(number, change):
        file = tmp_path / f"meta/ijbc_{ijb.FILES[number]}.txt"
        file.write_bytes("\n".join(change(file.read_text().splitlines())).encode())
        return tmp_path

    return edit


def test_untidy_metadata_reads_the_same(folder, edited):
    edited(0, lambda lines: [re.sub(r"\.(?=\d)", ",", x.replace(" ", ";")) for x in lines])
    edited(1, lambda lines: ["\ufeffimage tid mid", "", *(f"{x} \r" for x in lines)])
    copy = edited(2, lambda lines: [", ".join(f"{int(n):e}" for n in x.split()) for x in lines])
    (copy / "meta/._ijbc_name_5pts_score.txt").touch()
    clean, untidy = (
        (x.members, x.same, x.templates, x.media, x.detector_scores, x.images.landmarks)
        for x in map(read, (folder, copy))
    )
    assert all(map(np.array_equal, clean, untidy))


def third(text):
    return lambda lines: [*lines[:2], text, *lines[3:]]


@pytest.mark.parametrize(
    ("number", "change", "message"),
    [
        (0, third("3.jpg" + " 5" * 11), r"score\.txt, line 3: the landmarks are one point"),
        (0, third("3.jpg 1" + " nan" * 10), r"score\.txt, line 3: a number is not finite"),
        (0, third("3.jpg 1 2"), r"score\.txt, line 3: expected a number"),
        (1, third("3.jpg 1 1.5"), r"mid\.txt, line 3: .* whole numbers"),
        (2, lambda lines: [], r"label\.txt has no row"),
        (1, third("4.jpg 1 1"), r"mid\.txt, line 3: .* another image"),
        (1, lambda lines: lines[:-1], r"mid\.txt has 149 faces, but .* 150"),
        (2, third("999999 1 0"), r"label\.txt, line 3: .* no such template"),
        (2, third("1 1 2"), r"label\.txt, line 3: the label is neither"),
        (2, lambda lines: [x for x in lines if x[-1] == "0"], "pairs with the label 1"),
    ],
)
def test_wrong_metadata_is_refused_with_its_line(edited, number, change, message):
    with pytest.raises(InputError, match=message):
        read(edited(number, change))


def test_missing_files_are_found_before_training(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "IJBC")
    assert compose(f"eval.targets=[{copy}]").eval.images is None
    for file, message in [
        ("meta/ijbc_template_pair_label.txt", r"ijbc_template_pair_label\.txt"),
        ("loose_crop/7.jpg", r"line 7: there is no image .*loose_crop/7\.jpg"),
        ("meta/ijbc_name_5pts_score.txt", r"has 0 files named meta/.*dataset\.val_path"),
    ]:
        (copy / file).rename(tmp_path / "aside")
        with pytest.raises(InputError, match=message):
            read(copy)
        (tmp_path / "aside").rename(copy / file)
