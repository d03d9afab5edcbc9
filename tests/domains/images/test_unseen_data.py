"""Validation and test images are never trained on."""

import csv

import numpy as np
import pytest

from tests.domains.images.formats import noise, write_files, write_people, write_rec
from tests.unseen import SHORT, assert_same_scores, held_out, trained_on, write_rows
from trainers.data.ragged import ByteStrings
from trainers.domains.images.files import keys_of_paths

NETWORK = (*SHORT, "dataset.image_size=8", "model.widths=[4]", "model.embedding_size=8")
NETWORK += ("task=classification",)
FOLDER = (*NETWORK, "dataset=image_folder", "dataset.path=people")
LIST = (*NETWORK, "dataset=image_list")


def test_a_paths_key_depends_on_nothing_but_the_path():
    def keys(*paths):
        return keys_of_paths(ByteStrings.of(path.encode() for path in paths)).tolist()

    paths = ["a", "a/1.jpg", "a/1.2.jpg", "a.b/1", "a.b/2", "x" * 40, "x" * 39 + "y", "é/1.jpg"]
    assert keys(*paths) == [keys(path)[0] for path in paths]
    assert len(set(keys(*paths))) == len(paths)
    assert keys("e\u0301/1.jpg") == keys("é/1.png")
    assert keys("a/1.jpg") == keys("a/1.tiff")
    many = np.array(keys(*(f"n{number // 20}/{number % 20}.jpg" for number in range(40_000))))
    assert (many < 2**64 // 10).mean() == pytest.approx(0.1, abs=0.005)


def test_listed_images_follow_their_split_column(launcher):
    rows = [f"{name},{i % 2}" for i, name in enumerate(write_people(launcher.cwd, 6))]
    assert_same_scores(launcher, LIST, "path,label", rows, "a.csv")


def test_an_image_that_is_listed_in_two_spellings_is_held_out_in_both(launcher):
    names = write_people(launcher.cwd, 12)
    rows = [f"{start}{name},{name[:3]}" for name in names for start in ("", "./")]
    write_rows(launcher.cwd / "a.csv", "path,label", rows)
    held = held_out(launcher.train("dataset.path=a.csv", "dataset.holdout=0.4", base=LIST))
    assert held
    assert held[1::2] == [f"./{name}" for name in held[::2]]


def test_a_split_beside_the_classes_is_not_trained_on_as_a_class(launcher):
    write_people(launcher.cwd / "people", 8)
    write_people(launcher.cwd / "people/val", 2)
    assert "people/val has folders of the classes beside it" in launcher.refused(*FOLDER)


def test_training_images_are_refused_under_any_path(launcher):
    names = write_people(launcher.cwd / "people", 4)
    (launcher.cwd / "link").symlink_to("people")
    for setting in ("dataset.val_path=people", "dataset.test_path=link"):
        message = launcher.refused(*FOLDER, "dataset.holdout=0", setting)
        assert f"{setting.split('=')[0]}: it overlaps the training data" in message
    write_rows(launcher.cwd / "a.csv", "path,label", (f"people/{x},{x[2]}" for x in names[:6]))
    write_rows(launcher.cwd / "b.csv", "path,label", (f"link/{x},0" for x in names[5:]))
    message = launcher.refused(*LIST, "dataset.path=a.csv", "dataset.val_path=b.csv")
    assert "1 of its 3 images are training images, such as " in message
    write_rec(launcher.cwd / "rec", [(key, key % 2, noise(key)) for key in range(4)])
    records = ("dataset=recordio", "dataset.path=rec", "dataset.val_path=rec/train.rec")
    assert "4 of its 4 images" in launcher.refused(*NETWORK, *records)


def test_a_folder_of_data_sets_is_not_taken_for_two_classes(launcher):
    for name in "AB":
        write_people(launcher.cwd / "people" / name, 3)
    settings = (*FOLDER, "dataset.holdout=0", "dataset.exact_labels=true")
    message = launcher.refused(*settings)
    assert "people/A" in message
    assert "add dataset.num_classes=2" in message
    assert trained_on(launcher.train("dataset.num_classes=2", base=settings)) == 12
    for old, new in (("A", "train"), ("B", "test")):
        (launcher.cwd / "people" / old).rename(launcher.cwd / "people" / new)
    assert "are splits" in launcher.refused(*settings)


def test_predict_reads_the_runs_extensions_and_keeps_each_name_in_one_row(launcher):
    write_people(launcher.cwd / "people", 4)
    launcher.train("dataset.extensions=[jpg]", base=FOLDER)
    write_files(launcher.cwd / "new", {"a\rb.jpg": noise(0), "a_mask.png": noise(1, kind="png")})

    def predicted(*overrides):
        launcher("predict", "run", "new", "--out", "out.csv", *overrides)
        with (launcher.cwd / "out.csv").open(newline="") as file:
            return [row["path"] for row in csv.DictReader(file)]

    assert predicted() == ["a\rb.jpg"]
    assert predicted("dataset.extensions=[png]") == ["a_mask.png"]
