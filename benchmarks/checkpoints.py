"""How long a checkpoint holds up training, against `torch.save` and against a plain write.

There are two cases: a model under AdamW, which is copied and then written in the background, and a
head that is too large to copy. Ours and the baseline take turns, and both sync their files.
"""

import argparse
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from launcher.config.compose import Composer
from launcher.job.build import build_trainer
from launcher.runs.provenance import host_memory
from trainers.loop import Trainer
from trainers.monitor.meters import peak_memory
from trainers.protocols import sharded_modules
from trainers.system.isolation import call_isolated
from trainers.world import World

_COMMON = ("dataset.image_size=8", "trainer.batch_size=8", "tracker=none", "eval.every=null")
_LAYERS = 25
_BYTES_PER_CLASS = 2 * 4 * 512  # a center and its momentum


@dataclass
class ModelTimes:
    """The seconds of each save."""

    parameters: int
    held_up: list[float]
    until_whole: list[float]
    torch_save: list[float]

    @property
    def ratios(self) -> tuple[float, float]:
        """The hold-up of the first save and of later ones, as shares of `torch.save`'s time."""
        baseline = statistics.median(self.torch_save)
        return self.held_up[0] / baseline, statistics.median(self.held_up[1:]) / baseline

    def __str__(self) -> str:
        first, later = self.ratios
        return (
            f"{self.parameters / 1e6:.0f}M parameters under AdamW hold up training for "
            f"{self.held_up[0]:.3f} s in the first save and "
            f"{statistics.median(self.held_up[1:]):.3f} s in later ones, and are whole after "
            f"{statistics.median(self.until_whole):.2f} s. torch.save with fsync takes "
            f"{statistics.median(self.torch_save):.2f} s. Ratios: {first:.3f} and {later:.3f}."
        )


def time_model(parameters: float, device: str, folder: Path, rounds: int = 5) -> ModelTimes:
    width = int((parameters / _LAYERS) ** 0.5)
    model = ("task=classification", "model=mlp", f"model.widths={[width] * (_LAYERS + 1)}")
    trainer = _build(device, folder, *model, "optimizer=adamw")
    task, optimizer = trainer.task, trainer.stepper.optimizers.main

    def torch_save() -> None:
        with (folder / "baseline").open("wb") as file:
            torch.save({"model": task.state_dict(), "optimizer": optimizer.state_dict()}, file)
            file.flush()
            os.fsync(file.fileno())

    times = ModelTimes(sum(p.numel() for p in task.parameters()), [], [], [])
    for _ in range(rounds):
        _step(trainer)
        times.held_up.append(_seconds(lambda: trainer.save(background=True)))
        times.until_whole.append(times.held_up[-1] + _seconds(trainer.store.wait))
        _empty(folder)
        times.torch_save.append(_seconds(torch_save))
        _empty(folder)
    return times


def describe_model(parameters: float, folder: str) -> str:
    return str(time_model(parameters, "cpu", Path(folder)))


def describe_head(gibibytes: float, name: str, rounds: int = 5) -> str:
    """Time a head that fills the memory which `trainer.memory_fraction` leaves the job."""
    folder, size = Path(name), gibibytes * 2**30
    trainer = _build(
        "cpu",
        folder,
        "dataset=synthetic",
        f"dataset.num_classes={int(size / _BYTES_PER_CLASS)}",
        "model.embedding_size=512",
        "head.sample_rate=0.01",
        f"trainer.memory_fraction={min(1, 1.5 * size / host_memory())}",
    )
    (head,) = sharded_modules(trainer.task).values()

    def save() -> None:
        trainer.save(background=True)
        trainer.store.wait()

    def plain_write() -> None:
        with (folder / "baseline").open("wb") as file:
            for table in head.rows().values():
                file.write(table.numpy().data)
            file.flush()
            os.fsync(file.fileno())

    _step(trainer)
    Path("/proc/self/clear_refs").write_text("5")  # the peak then counts from here
    before, ours, plain = psutil.Process().memory_info().rss, [], []
    for _ in range(rounds):
        _step(trainer)
        ours.append(_seconds(save))
        _empty(folder)
        plain.append(_seconds(plain_write))
        _empty(folder)
    more = peak_memory(trainer.world.device)["memory/resident_mb"] * 2**20 - before
    saved, written = statistics.median(ours), statistics.median(plain)
    return (
        f"A head of {gibibytes:g} GiB is saved in {saved:.2f} s, and a plain write with fsync "
        f"takes {written:.2f} s. Ratio: {saved / written:.2f}. The peak memory rises by "
        f"{more / 2**20:.0f} MiB, which is {more / size:.1%} of the head."
    )


def _build(device: str, folder: Path, *overrides: str) -> Trainer:
    config = Composer().compose([*overrides, *_COMMON, f"trainer.device={device}"])
    trainer = build_trainer(config, World.join(device, 1), folder)
    trainer.begin()
    return trainer


def _step(trainer: Trainer) -> None:
    trainer.train_until(trainer.progress.step + 1)
    torch.get_device_module(trainer.world.device).synchronize()


def _empty(folder: Path) -> None:
    """Delete what was written, and let the disk finish that before the next timing."""
    shutil.rmtree(folder)
    folder.mkdir()
    os.sync()


def _seconds(action: Callable[[], None]) -> float:
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.checkpoints", description=__doc__)
    add = parser.add_argument
    add("--parameters", type=float, default=100e6, help="of the model")
    add("--head-gib", type=float, default=4, help="the size of the head with its momentum")
    add("--dir", type=Path, default=Path("outputs"), help="a folder on the disk to measure")
    args = parser.parse_args()
    args.dir.mkdir(parents=True, exist_ok=True)
    for case, size in (("model", args.parameters), ("head", args.head_gib)):
        with tempfile.TemporaryDirectory(dir=args.dir) as folder:
            # In a process of its own, since whether to copy depends on the peak memory so far.
            function = f"benchmarks.checkpoints:describe_{case}"
            print(call_isolated(function, size, folder, timeout=1800), flush=True)


if __name__ == "__main__":
    main()
