"""Small manifests, and the speech task built in this process."""

import json

import numpy as np
import soundfile
import torch

from launcher.job.tasks import build_task
from tests.composing import COMPOSER
from trainers.data.loader import Loader
from trainers.evaluation import Evaluator
from trainers.optim.precision import Precision
from trainers.world import World

SMALL = ("model.widths=[8,8]", "model.kernels=[5,3]")


def chord(seconds, hz=8000):
    time = np.arange(round(seconds * hz)) / hz
    return 0.3 * np.sin(2 * np.pi * 440 * time) + 0.2 * np.sin(2 * np.pi * 1500 * time**2)


def write_lines(path, *lines):
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path


def write_manifest(path, texts, seconds=None):
    """With a WAV file for each text, named as train-0.wav is for train.json."""
    lines = []
    for number, text in enumerate(texts):
        name, duration = f"{path.stem}-{number}.wav", seconds[number] if seconds else 0.5
        noise = np.random.default_rng(number).normal(0, 0.05, round(duration * 8000))
        soundfile.write(path.parent / name, chord(duration) + noise, 8000)
        lines.append({"audio_filepath": name, "duration": duration, "text": text})
    return write_lines(path, *lines)


def build(*overrides, run=None):
    torch.manual_seed(0)
    task = build_task(COMPOSER.compose(["task=speech", *overrides]), None, run)
    assert run or task.objective  # opens the data to score, as training does
    return task


def build_on(manifest, *overrides):
    data = ("dataset=manifest", f"dataset.path={manifest}", "dataset.holdout=0")
    return build(*SMALL, *data, *overrides)


def evaluator(task, batch_size=4, amp="fp32"):
    world = World.join("cpu", 1)
    loader = Loader(world, task.collate, 0, batch_size, 1, 0)
    return Evaluator(task, loader, Precision(amp, world.device))


def whole_batch(task, keys=None):
    return task.train_data.read_batch(np.arange(len(task.train_data)), keys)
