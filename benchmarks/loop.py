"""The training loop against a bare PyTorch loop, on the default job in fp32.

Both use the same model, head, data and schedule. Ours also logs, writes TensorBoard events and
saves its final checkpoint. They take turns, so that a change in the machine's speed hits both.
"""

import argparse
import logging
import math
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

from launcher.config.compose import Composer
from launcher.config.tree import Tree
from launcher.jobs.build import build_trainer
from trainers.data.loader import Request, read_batch
from trainers.monitor.tracker import RunInfo
from trainers.stopping import StopRequest
from trainers.world import World


def time_ours(config: Tree, world: World, folder: Path) -> float:
    trainer = build_trainer(config, world, folder)
    trainer.recorder.start(RunInfo("bench", folder, 0, {}, "train/loss"), keep_events=0)
    started = time.perf_counter()
    trainer.run(StopRequest(), lambda: None, folder / "model.safetensors")
    seconds = time.perf_counter() - started
    trainer.recorder.close()
    return seconds


def time_bare(config: Tree, world: World, folder: Path) -> float:
    trainer = build_trainer(config, world, folder)
    model, head, data = trainer.task.model, trainer.stepper.heads["head"], trainer.task.train_data
    optimizer, steps = trainer.stepper.optimizer, trainer.plan.timeline.total_steps
    size, peak = config["trainer"]["batch_size"], config["optimizer"]["lr"]
    warmup, per_epoch = steps // 20, len(data) // size

    started = time.perf_counter()
    for step in range(steps):
        if step % per_epoch == 0:
            order = np.random.permutation(len(data))
        first = step % per_epoch * size
        images, labels = read_batch(data, Request(order[first : first + size], None))
        decay = (1 + math.cos(math.pi * (step - warmup) / (steps - warmup))) / 2
        lr = peak * ((step + 1) / (warmup + 1) if step < warmup else decay)
        for group in optimizer.param_groups:
            group["lr"] = lr
        inputs = images.to(world.device).float() / 127.5 - 1
        loss = head(model(inputs), labels.to(world.device))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        head.step(lr)
    loss.item()
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    rounds = parser.parse_args().rounds
    logging.basicConfig(filename="/dev/null", level=logging.INFO)
    config = Composer.create().compose(["amp=fp32", "eval.every=null"])
    world = World.join("auto", 1)

    times: dict[str, list[float]] = {"ours": [], "bare": []}
    contestants = [("ours", time_ours), ("bare", time_bare)]
    for turn in range(rounds + 1):
        for name, measure in contestants[:: 1 if turn % 2 else -1]:
            with tempfile.TemporaryDirectory() as folder:
                times[name].append(measure(config, world, Path(folder)))
    # The first round warms up.
    ratios = [ours / bare for ours, bare in zip(times["ours"], times["bare"], strict=True)][1:]
    print(f"{world.device.type}, {torch.get_num_threads()} threads, {rounds} rounds")
    for name, seconds in times.items():
        print(f"{name}: {statistics.median(seconds[1:]):.2f} s")
    print(f"ours / bare: {statistics.median(ratios):.3f} ({min(ratios):.3f} to {max(ratios):.3f})")


if __name__ == "__main__":
    main()
