"""The training loop against a bare PyTorch loop, in fp32 and without validation.

There are two cases: the default job, and the project that `launcher init` writes, whose steps are
so short that they show what the loop itself costs. Both loops use the same model, data, optimizer
and schedule. Ours also logs and writes TensorBoard events. They take turns at each step, so that a
noisy machine slows both alike.
"""

import logging
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import chdir
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from launcher.config.compose import Composer
from launcher.config.search_path import SearchPath
from launcher.config.tree import Tree
from launcher.job.build import build_trainer
from trainers import PartialFC
from trainers.data.loader import Request, read_batch
from trainers.loop import Trainer
from trainers.monitor.tracker import RunInfo
from trainers.system.signals import StopRequest
from trainers.world import World

SETTINGS = ["amp=fp32", "eval.every=null"]
BareLoop = Callable[[Trainer, Tree], Iterator[None]]


def race(config: Tree, bare_loop: BareLoop, world: World, folder: Path) -> tuple[float, float]:
    """Return the mean seconds of a step in our loop, and in the bare one."""
    trainer = build_trainer(config, world, folder)
    bare_steps = bare_loop(build_trainer(config, world, folder), config)
    ours: list[float] = []
    bare: list[float] = []
    started = time.perf_counter()

    def take_a_bare_step() -> None:
        nonlocal started
        middle = time.perf_counter()
        ours.append(middle - started)
        next(bare_steps)
        if world.device.type == "cuda":
            torch.cuda.synchronize()
        started = time.perf_counter()
        bare.append(started - middle)

    trainer.recorder.start(RunInfo("bench", folder, 0, {}, "train/loss"), keep_events=0)
    trainer.run(StopRequest(), take_a_bare_step, folder / "model.safetensors")
    trainer.recorder.close()
    # The first step warms up, and our last one saves a checkpoint.
    return statistics.mean(ours[1:-1]), statistics.mean(bare[1:-1])


def warmup_and_cosine(step: int, steps: int) -> float:
    warmup = steps // 20
    if step < warmup:
        return (step + 1) / (warmup + 1)
    return (1 + math.cos(math.pi * (step - warmup) / (steps - warmup))) / 2


def bare_default_job(trainer: Trainer, config: Tree) -> Iterator[None]:
    device = trainer.world.device
    model, head, data = trainer.task.model, trainer.task.head, trainer.task.train_data
    assert isinstance(head, PartialFC)
    optimizer, steps = trainer.stepper.optimizers.main, trainer.settings.timeline.total_steps
    size = config["trainer"]["batch_size"]
    per_epoch = len(data) // size

    for step in range(steps):
        if step % per_epoch == 0:
            order = np.random.permutation(len(data))
        first = step % per_epoch * size
        images, labels = read_batch(data, Request(order[first : first + size], None))
        lr = config["optimizer"]["lr"] * warmup_and_cosine(step, steps)
        for group in optimizer.param_groups:
            group["lr"] = lr
        inputs = images.to(device).float() / 127.5 - 1
        loss = head(model(inputs), labels.to(device))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        head.step(lr)
        yield


def bare_new_project(trainer: Trainer, config: Tree, fused: bool | None = None) -> Iterator[None]:
    """Train as a PyTorch tutorial would. Only the model and the data set come from `trainer`."""
    model, device = trainer.task.model, trainer.world.device
    data: Any = trainer.task.dataset
    steps = trainer.settings.timeline.total_steps
    loader = DataLoader(data, config["trainer"]["batch_size"], shuffle=True, drop_last=True)
    optimizer = torch.optim.AdamW(model.parameters(), config["optimizer"]["lr"], fused=fused)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda t: warmup_and_cosine(t, steps))
    while True:
        for points, labels in loader:
            loss = torch.nn.functional.cross_entropy(model(points.to(device)), labels.to(device))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
            yield


def compare(name: str, config: Tree, bare_loop: BareLoop) -> None:
    world, ratios = World.join("auto", 1), []
    for _ in range(3):
        with tempfile.TemporaryDirectory() as folder:
            ours, bare = race(config, bare_loop, world, Path(folder))
        ratios.append(ours / bare)
        print(f"{name}: ours {ours * 1e3:.2f} ms, bare {bare * 1e3:.2f} ms, {ratios[-1]:.3f}×")
    print(f"{name}: median on {world.device.type}: {statistics.median(ratios):.3f}×")


def compare_new_project() -> None:
    with tempfile.TemporaryDirectory() as project, chdir(project):
        subprocess.run(
            [sys.executable, "-m", "launcher", "init", "."], check=True, capture_output=True
        )
        sys.path.insert(0, project)
        composer = Composer(SearchPath([f"file://{project}/conf"]), root="train")
        config = composer.compose(SETTINGS)
        compare("new project", config, bare_new_project)
        # We choose AdamW's fused kernel, which hides some of our own cost in the case above.
        compare("new project, both fused", config, partial(bare_new_project, fused=True))


def main() -> None:
    logging.basicConfig(filename=os.devnull, level=logging.INFO)
    compare("default job", Composer().compose(SETTINGS), bare_default_job)
    compare_new_project()


if __name__ == "__main__":
    main()
