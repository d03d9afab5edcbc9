"""The training loop against a bare PyTorch loop, on the default job in fp32.

Both use the same model, head, data and schedule. Ours also logs, writes TensorBoard events and
saves its final checkpoint. They take turns at each step, so that a noisy machine slows both alike.
"""

import logging
import math
import os
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from launcher.config.compose import Composer
from launcher.config.tree import Tree
from launcher.job.build import build_trainer
from trainers.data.loader import Request, read_batch
from trainers.loop import Trainer
from trainers.monitor.tracker import RunInfo
from trainers.stopping import StopRequest
from trainers.world import World


def race(config: Tree, world: World, folder: Path) -> tuple[float, float]:
    """Seconds in our loop, and in the bare one."""
    ours = build_trainer(config, world, folder)
    bare_steps, bare = bare_loop(build_trainer(config, world, folder), config), 0.0

    def take_a_bare_step() -> None:
        nonlocal bare
        started = time.perf_counter()
        next(bare_steps)
        if world.device.type == "cuda":
            torch.cuda.synchronize()
        bare += time.perf_counter() - started

    ours.recorder.start(RunInfo("bench", folder, 0, {}, "train/loss"), keep_events=0)
    started = time.perf_counter()
    ours.run(StopRequest(), take_a_bare_step, folder / "model.safetensors")
    both = time.perf_counter() - started
    ours.recorder.close()
    return both - bare, bare


def bare_loop(trainer: Trainer, config: Tree) -> Iterator[None]:
    device = trainer.world.device
    model, head, data = trainer.task.model, trainer.stepper.heads["head"], trainer.task.train_data
    optimizer, steps = trainer.stepper.optimizer, trainer.plan.timeline.total_steps
    size, peak = config["trainer"]["batch_size"], config["optimizer"]["lr"]
    warmup, per_epoch = steps // 20, len(data) // size

    for step in range(steps):
        if step % per_epoch == 0:
            order = np.random.permutation(len(data))
        first = step % per_epoch * size
        images, labels = read_batch(data, Request(order[first : first + size], None))
        decay = (1 + math.cos(math.pi * (step - warmup) / (steps - warmup))) / 2
        lr = peak * ((step + 1) / (warmup + 1) if step < warmup else decay)
        for group in optimizer.param_groups:
            group["lr"] = lr
        inputs = images.to(device).float() / 127.5 - 1
        loss = head(model(inputs), labels.to(device))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        head.step(lr)
        yield


def main() -> None:
    logging.basicConfig(filename=os.devnull, level=logging.INFO)
    config = Composer().compose(["amp=fp32", "eval.every=null"])
    world, ratios = World.join("auto", 1), []
    for _ in range(3):
        with tempfile.TemporaryDirectory() as folder:
            ours, bare = race(config, world, Path(folder))
        ratios.append(ours / bare)
        print(f"ours {ours:.2f} s, bare {bare:.2f} s, {ratios[-1]:.3f}×")
    print(f"median on {world.device.type}: {statistics.median(ratios):.3f}×")


if __name__ == "__main__":
    main()
