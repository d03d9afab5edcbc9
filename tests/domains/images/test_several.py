"""`dataset.path=[A,B]`, `dataset.balance`, and images that aren't square."""

import json

import numpy as np
import pytest
import torch
from PIL import Image

from tests.domains.images.formats import (
    flat,
    insightface,
    noise,
    open_data,
    shades,
    write_files,
    write_rec,
)
from trainers.domains.images.augment import Augment, RandomCrop
from trainers.domains.images.decode import Preprocessing
from trainers.errors import InputError
from trainers.seeds import derive

SMALL = (
    *("dataset=image_folder", "dataset.image_size=8", "model.widths=[4]", "model.embedding_size=8"),
    *("trainer.batch_size=8", "trainer.duration=12steps", "eval.every=12", "log.every=1"),
)


def joined(paths, shares_classes, option="image_folder", **settings):
    data = open_data(option, [*map(str, paths)], **settings)
    data.shares_classes = shares_classes
    return data


@pytest.fixture
def three(tmp_path):
    write_files(tmp_path / "zoo/train", {"1/a.png": flat(1), "cat/a.png": flat(2)})
    write_rec(tmp_path / "packed", insightface([0, 1, 1], [flat(3), flat(4), flat(5)]))
    rows = b"path,label,split\na.png,cat,train\nb.png,cat,val"
    write_files(tmp_path, {"a.png": flat(6), "b.png": flat(7), "more.csv": rows})
    return [tmp_path / name for name in ("zoo/train", "packed", "more.csv")]


def labelled(images):
    return dict(zip(shades(images), map(images.label, range(len(images))), strict=True))


@pytest.mark.parametrize("option", ["image_folder", "image_list", "recordio"])
def test_identities_are_kept_apart_under_names_that_no_order_changes(three, option):
    expected = {
        1: "zoo/1",
        2: "zoo/cat",
        3: "packed/0",
        4: "packed/1",
        5: "packed/1",
        6: "more/cat",
    }
    for paths in (three, three[::-1]):
        data = joined(paths, False, option)
        assert labelled(data.train) == expected
        assert labelled(data.val) == {7: "more/cat"}


def test_classes_of_one_name_are_one_class(three):
    data = joined(three, True).train
    assert data.class_names == ["0", "1", "cat"]
    assert labelled(data) == {1: "1", 2: "cat", 3: "0", 4: "1", 5: "1", 6: "cat"}


def test_what_cannot_be_joined_is_refused(three):
    for data, message in (
        (joined(three, None), "shares_classes"),
        (joined([three[1], three[1] / "train.rec"], False), "two of these are called packed"),
        (joined(three, False, num_classes=4), "5 classes together"),
    ):
        with pytest.raises(InputError, match=message):
            data.split("train")
    with pytest.raises(InputError, match="overlaps the training data"):
        joined(three, False, val_path=three[0]).check_unseen()


def test_classification_joins_the_classes(launcher):
    write_files(launcher.cwd / "a", {f"cat/{n}.jpg": noise(n) for n in range(20)})
    write_files(
        launcher.cwd / "b",
        {
            "cat/x.jpg": noise(30),
            "dog/x.jpg": noise(31),
            "dog/y.jpg": noise(32),
            "dog/z.jpg": noise(33),
        },
    )
    settings = (
        "task=classification",
        "dataset.path=[a,b]",
        "dataset.balance=1",
        "dataset.holdout=0",
    )
    run = launcher.train(*settings, "trainer.batch_size=24", base=SMALL)
    assert json.loads((run.dir / "data.json").read_text())["class_names"] == ["cat", "dog"]


def test_crops_and_rotations_of_tall_images_keep_their_shapes():
    pixels = np.random.default_rng(0).integers(256, size=(80, 40), dtype=np.uint8)
    cropped = Preprocessing((1, 40, 20), center_crop=0.5).fit(Image.fromarray(pixels))
    assert np.array_equal(cropped, pixels[20:60, 10:30])

    keys = derive(np.arange(50))
    boxes = np.array([crop.box(400, 800, 0.5) for crop in RandomCrop.for_each(keys, 0.5)])
    width, height = (boxes[:, 2:] - boxes[:, :2]).T
    assert 0.74 < (2 * width / height).min() < (2 * width / height).max() < 1.34

    y, x = np.mgrid[-31.5:32, -15.5:16]
    disc = torch.from_numpy(np.uint8(255 * (np.hypot(x, y) < 10))).expand(50, 1, 64, 32)
    turned = Augment(rotate=90)(disc, keys)
    assert ((turned.float() - disc).abs() > 200).sum() == 0
