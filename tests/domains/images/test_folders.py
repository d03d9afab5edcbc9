import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import default_collate

from tests.domains.images.formats import flat, open_data, shades, write_files, write_rec
from trainers.data.loader import Loader
from trainers.data.protocols import Damage
from trainers.domains.images import files
from trainers.domains.images.augment import Augment
from trainers.domains.images.decode import Preprocessing
from trainers.domains.images.generated import Glyphs
from trainers.domains.images.task import open_images
from trainers.errors import InputError
from trainers.seeds import derive
from trainers.world import World

STILL = dict.fromkeys(("flip", "rotate", "shift", "zoom", "shear", "brightness"), 0)
GREY = np.arange(24, dtype=np.uint8).reshape(4, 6) * 10


@pytest.mark.parametrize("kind", STILL)
def test_each_augmentation_changes_images(kind):
    images = Glyphs(4, 4, 16, 0, STILL).read_images(np.arange(16))
    amount = {"flip": True, "rotate": 30, "shear": 30}.get(kind, 0.3)
    changed = Augment(**STILL | {kind: amount})(images.clone(), derive(np.arange(16)))
    assert changed.dtype == torch.uint8
    assert (changed != images).any()
    if kind == "flip":
        assert all(a.equal(b) or a.equal(b.flip(-1)) for a, b in zip(changed, images, strict=True))


def write_images(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(GREY).save(root / name, "png")


def open_folder(path, num_classes=None):
    return open_data("image_folder", path, num_classes=num_classes).train


def test_a_folders_litter_is_passed_over(tmp_path):
    write_images(tmp_path, "b/1.PNG", "b/deep/2.png", "é x/1.png", "b/._1.png", "loose.png")
    write_images(tmp_path, ".ipynb_checkpoints/1.png", "b/.ipynb_checkpoints/1.png")
    (tmp_path / "b" / "Thumbs.db").write_text("x")
    write_images(tmp_path, "lost+found/1.png", "__MACOSX/b/._1.png")
    (tmp_path / "empty").mkdir()
    (tmp_path / "link").symlink_to(tmp_path / "é x")
    (tmp_path / "b" / "loop").symlink_to(tmp_path)
    data = open_folder(tmp_path)
    assert (data.class_names, data.labels.tolist()) == (["b", "link", "é x"], [0, 0, 1, 2])


def test_a_validation_folder_may_have_one_class(tmp_path):
    write_images(tmp_path, "b/1.png")
    assert open_data("image_folder", "gone", val_path=tmp_path).val.class_names == ["b"]


def test_no_photo_is_left_out_unnoticed(tmp_path):
    write_images(tmp_path, "a/1.png", "b/1.png")
    write_files(tmp_path, {"a/1.CR2": b"raw", "a/1.json": b"{}", "a/README": b"Photos"})
    for suffix in ("avif", "jp2", "tga", "qoi", "jpe"):
        Image.fromarray(GREY).convert("RGB").save(tmp_path / f"b/2.{suffix}")
    assert open_folder(tmp_path).read_images(np.arange(7)).shape == (7, 1, 4, 4)
    for name, content, message in (
        ("c/IMG_1.HEIC", b"", r"IMG_1\.HEIC: HEIC images can't be read"),
        ("a/deep/2.dcm", b"", "DCM images"),
        ("a/2", flat(0), "a/2 is a PNG image"),
        ("a/2.png_large", flat(0), "png_large is a PNG image"),
    ):
        write_files(tmp_path, {name: content})
        with pytest.raises(InputError, match=message):
            open_folder(tmp_path)
        (tmp_path / name).unlink()


@pytest.mark.parametrize(
    "names",
    ["train val", "Training Validation Test", "seg_train seg_test seg_pred", "train2017 val2017"],
)
def test_splits_are_not_taken_for_classes(tmp_path, names):
    write_images(tmp_path, *(f"{name}/{kind}/1.png" for name in names.split() for kind in "ab"))
    with pytest.raises(InputError, match=rf"dataset\.path={tmp_path}/{names.split()[0]} dataset"):
        open_folder(tmp_path, num_classes=2)


def test_two_spellings_of_a_class_are_merged_or_refused(tmp_path):
    write_images(tmp_path, *(f"{name}/1.png" for name in (" train", "1", "1.0", "car", "train")))
    data = open_folder(tmp_path)
    assert (data.class_names, data.labels.tolist()) == (["1", "car", "train"], [2, 0, 0, 1, 2])
    write_images(tmp_path, "Car/1.png")
    with pytest.raises(InputError, match=r"'Car' and 'car'.*dataset\.exact_labels=true"):
        open_folder(tmp_path)
    exact = open_data("image_folder", tmp_path, exact_labels=True, num_classes=6).train
    assert exact.class_names == [" train", "1", "1.0", "Car", "car", "train"]


def test_extensions_choose_the_files_also_where_a_scan_was_cached(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_MIN_SAMPLES", 0)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    write_images(root := tmp_path / "data", "a/1.JPG", "a/1_mask.png", "b/2.jpg")
    assert len(open_folder(root)) == 3
    for spelling in ("jpg", ".JPG", "*.jpg"):
        data = open_data("image_folder", root, extensions=[spelling]).train
        assert [*map(data.name, range(len(data)))] == ["a/1.JPG", "b/2.jpg"]
    write_files(root, {"a/3.heic": b""})
    assert len(open_data("image_folder", root, extensions=["jpg"]).train) == 2


def test_any_path_opens_as_images_with_names_and_labels(tmp_path):
    write_files(tmp_path, {"a/1.png": flat(1), "b/2.png": flat(2), "x.txt": b"b/2.png 7\n"})
    write_rec(tmp_path / "rec", [(5, 3, flat(4))])
    unlabelled = {
        "bare.txt": b"./b/2.png",
        "named.csv": b"path\n./b/2.png",
        "wide.csv": b"./b/2.png,4,4",
    }
    write_files(tmp_path, unlabelled)
    expected = {
        "": [("a/1.png", "a", 1), ("b/2.png", "b", 2)],
        "a": [("1.png", None, 1)],
        "b/2.png": [("2.png", None, 2)],
        "x.txt": [("b/2.png", "7", 2)],
        "rec": [("5", "3", 4)],
        **{name: [("./b/2.png", None, 2)] for name in unlabelled},
    }
    write_files(tmp_path / "spaces", {"b c/2 3.png": flat(2), "found.txt": b"./b c/2 3.png"})
    expected["spaces/found.txt"] = [("./b c/2 3.png", None, 2)]
    expected[""].append(("spaces/b c/2 3.png", "spaces", 2))
    for name, rows in expected.items():
        data = open_images(tmp_path / name, Preprocessing((1, 4, 4)), Damage())
        assert [(data.name(i), data.label(i), x) for i, x in enumerate(shades(data))] == rows


def test_a_wrong_folder_is_explained(tmp_path):
    write_images(tmp_path, "train/a/1.png", "train/b/1.png")
    with pytest.raises(InputError, match=f"Did you mean {tmp_path}/train"):
        open_folder(tmp_path)
    with pytest.raises(InputError, match="has 2 classes"):
        open_folder(tmp_path / "train", num_classes=3)
    (tmp_path / "train/b/1.png").write_bytes(b"junk")
    loader = Loader(World(torch.device("cpu")), default_collate, 0, 2, 1, workers=1)
    with pytest.raises(InputError, match=r"b/1\.png: can't be read"):
        list(loader.steps(open_folder(tmp_path / "train"), 0, 1))
