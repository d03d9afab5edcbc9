"""Small folders of images, and a reference for what a run gives for them."""

import json
import shutil

import numpy as np
import onnx
import torch
from PIL import Image
from safetensors import safe_open

from tests.command import Command
from trainers.domains.images.models import ConvNet

NAMES = ["=cmd", "b", "c", "d", "e", "f", "é g"]


SMALL = (
    *("dataset=image_folder", "dataset.path=train", "dataset.image_size=8", "model.widths=[4]"),
    *("model.embedding_size=8", "trainer.batch_size=8", "trainer.device=cpu"),
)


def write_classes(folder, names, count, seed):
    for name in names:
        (folder / name).mkdir(parents=True)
        look = np.random.default_rng(NAMES.index(name)).integers(256, size=(8, 8, 3))
        for number, noise in enumerate(np.random.default_rng(seed).normal(0, 90, (count, 8, 8, 3))):
            picture = Image.fromarray((look + noise).clip(0, 255).astype(np.uint8))
            picture.save(folder / name / f"{name}_{number + 1:04}.png")


def scaled(files):
    pixels = np.stack([np.asarray(Image.open(file)) for file in files]).transpose(0, 3, 1, 2)
    return (pixels.astype(np.float32) - 127.5) / 127.5


def embed(run, files):
    model = ConvNet((3, 8, 8), [4], 8, 0.0).eval()
    model.load_state_dict({k: v for k, v in run.weights.items() if not k.startswith("task.")})
    with torch.no_grad():
        return model(torch.from_numpy(scaled(files))), model(
            torch.from_numpy(scaled(files)).flip(3)
        )


def metadata_of(file):
    if file.suffix == ".onnx":
        return {p.key: json.loads(p.value) for p in onnx.load(file).metadata_props}
    with safe_open(file, "pt") as opened:
        return {k: json.loads(x) for k, x in opened.metadata().items() if k != "format"}


def train_and_move(folder, name, *overrides, **environment):
    """A command in a folder with the run `name`, which has moved and lost its training data."""
    launcher = Command(folder)
    write_classes(folder / "train", NAMES, 6, seed=0)
    write_classes(folder / "val", NAMES[::2], 5, seed=1)
    common = (
        "dataset.val_path=val",
        "trainer.duration=8steps",
        "eval.every=4",
        "checkpoint.keep=3",
    )
    launcher.train(*common, *overrides, base=SMALL, **environment).dir.rename(folder / name)
    shutil.rmtree(folder / "train")
    return launcher
