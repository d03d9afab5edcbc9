import csv
import json
import shutil
from html.parser import HTMLParser

import numpy as np
import torch
from PIL import Image

from launcher.inference.predictions import write_rows
from trainers.domains.images import audit


def test_blocks_give_the_cosines_of_a_plain_loop(tmp_path, monkeypatch):
    monkeypatch.setattr(audit, "_BLOCK_SAMPLES", 16)
    monkeypatch.setattr(audit, "_BLOCK_CLASSES", 4)
    rng = np.random.default_rng(0)
    labels = np.append(2 * rng.integers(9, size=60), 99)  # with gaps, and one that is alone
    vectors = rng.normal(size=(100, 12))[labels] + 1.5 * rng.normal(size=(61, 12))
    found = audit.compare_with_classes(
        torch.tensor(vectors).split(7), labels, torch.device("cpu"), tmp_path
    )

    units, margins = vectors / np.linalg.norm(vectors, axis=1, keepdims=True), []
    for index, label in enumerate(labels[:-1]):
        means = {c: units[(labels == c) & (np.arange(61) != index)].mean(0) for c in set(labels)}
        cosines = {c: units[index] @ mean / np.linalg.norm(mean) for c, mean in means.items()}
        own, nearest = cosines.pop(label), max(cosines, key=cosines.get)
        np.testing.assert_allclose(
            [x[index] for x in found], [own, cosines[nearest], nearest], atol=1e-3
        )
        margins.append(own - cosines[nearest])
    assert found.suspects().tolist() == [i for i in np.argsort(margins) if margins[i] < 0] != []
    assert not list(tmp_path.iterdir())


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.pictures = set(), []
        self.feed(text)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.pictures += [dict(attrs)["title"]] if tag == "img" else []


def test_the_command_lists_a_misfiled_image_with_its_true_class(launcher):
    rng, names = np.random.default_rng(0), ["<b>ann", "=bob", "cy"]
    for name, look in zip(names, rng.integers(200, size=(3, 8, 8, 3)), strict=True):
        (launcher.cwd / "train" / name).mkdir(parents=True)
        for number, noise in enumerate(rng.integers(10, size=(6, 8, 8, 3))):
            Image.fromarray(np.uint8(look + noise)).save(
                launcher.cwd / f"train/{name}/{number}.png"
            )
    shutil.move(launcher.cwd / "train/=bob/5.png", launcher.cwd / "train/<b>ann/wrong.png")
    data = (
        "dataset=image_folder",
        "dataset.path=train",
        "dataset.image_size=8",
        "dataset.holdout=0",
    )
    small = ("trainer.duration=2steps", "trainer.batch_size=8", "model=mlp", "tracker=none")
    launcher.train(base=(*data, *small, "trainer.device=cpu"))

    result = json.loads(launcher("audit", "run", "--out", "audit.csv").out)
    assert (result["rows"], result["images"]) == (1, 18)
    (row,) = csv.DictReader((launcher.cwd / "audit.csv").read_text().splitlines())
    assert (row["path"], row["label"], row["nearest"]) == ("<b>ann/wrong.png", "<b>ann", "'=bob")

    launcher("audit", "run", "--out", "audit.html")
    page = Page((launcher.cwd / "audit.html").read_text())
    assert [name.partition("/")[0] for name in page.pictures] == ["<b>ann"] * 4 + ["=bob"] * 3
    assert page.pictures.count("<b>ann/wrong.png") == 1
    assert "b" not in page.tags


def test_clean_data_gives_a_table_of_no_rows(tmp_path):
    assert write_rows(tmp_path / "audit.tsv", [], ["path", "label"]) == 0
    assert (tmp_path / "audit.tsv").read_text() == "path\tlabel\n"
