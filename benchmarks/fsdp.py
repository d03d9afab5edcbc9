"""A rank's peak memory under FSDP and under DDP, for a transformer that trains with AdamW.

A run builds the model, validates, saves in the background, pauses, resumes and writes its result.
"""

import argparse
import atexit
import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor, nn

from trainers import Task
from trainers.monitor.meters import peak_memory

_ROOT = Path(__file__).parent.parent
_TOKENS = 16


class Tokens(torch.utils.data.TensorDataset):
    def __init__(self) -> None:
        generator = torch.Generator().manual_seed(0)
        super().__init__(torch.randint(256, (64, _TOKENS + 1), generator=generator))


class NextToken(Task):
    objective = ("val/loss", "min")

    def forward(self, batch: list[Tensor]) -> Tensor:
        return self.predict(batch).mean()

    def predict(self, batch: list[Tensor]) -> Tensor:
        logits, targets = self.model(batch[0][:, :-1]).transpose(1, 2), batch[0][:, 1:]
        return nn.functional.cross_entropy(logits, targets, reduction="none").mean(1)

    def evaluate(self, split: str, infer: Any) -> dict[str, float]:
        samples = torch.utils.data.Subset(self.dataset, range(5))
        return {"loss": infer(samples).mean().item()} if split == "val" else {}


def transformer(width: int, depth: int) -> nn.Module:
    """Return the model. When this process ends, it notes how much memory it took from here on."""
    empty = psutil.Process().memory_info().rss / 2**20

    def note_peak() -> None:
        if torch.cuda.is_initialized():
            peak = torch.cuda.max_memory_allocated() / 2**20
        else:
            peak = peak_memory(torch.device("cpu"))["memory/resident_mb"] - empty
        Path(os.environ["BENCHMARK_PEAKS"], str(os.getpid())).write_text(str(peak))

    atexit.register(note_peak)
    layers = (
        nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True, norm_first=True)
        for _ in range(depth)
    )
    return nn.Sequential(nn.Embedding(256, width), *layers, nn.Linear(width, 256))


@dataclass(frozen=True)
class Measured:
    peaks: list[float]  # the largest of any rank in MiB, in the first launch and in the resumed one
    losses: list[float]


def measure(strategy: str, ranks: int, width: int, depth: int, device: str) -> Measured:
    config = {
        "defaults": [{"/optimizer": "adamw"}, "_self_"],
        "task": {"_target_": "benchmarks.fsdp.NextToken"},
        "dataset": {"_target_": "benchmarks.fsdp.Tokens"},
        "model": {"_target_": "benchmarks.fsdp.transformer", "width": width, "depth": depth},
    }
    settings = "task=tokens tracker=none amp=fp32 optimizer.lr=1e-4 trainer.batch_size=2"
    settings += " trainer.duration=3steps trainer.stop_after=2 trainer.workers=0 log.every=1"
    settings += " eval.every=3 checkpoint.every=1 checkpoint.keep=1"
    settings += f" trainer.strategy={strategy} trainer.devices={ranks} trainer.device={device}"
    with tempfile.TemporaryDirectory() as name:
        folder, peaks = Path(name), []
        (folder / "task").mkdir()
        (folder / "task/tokens.yaml").write_text(f"# @package _global_\n{json.dumps(config)}")
        command = [sys.executable, "-m", "launcher", "-cd", name, f"output_dir={folder / 'run'}"]
        for launch in ("first", "resumed"):
            (folder / launch).mkdir()
            environment = os.environ | {"BENCHMARK_PEAKS": str(folder / launch)}
            done = subprocess.run(
                command + settings.split(),
                capture_output=True,
                text=True,
                cwd=_ROOT,
                env=environment,
            )
            if done.returncode:
                raise RuntimeError(" ".join(done.stderr.strip().splitlines()[-2:]))
            peaks.append(max(float(file.read_text()) for file in (folder / launch).iterdir()))
        events = map(json.loads, (folder / "run/metrics.jsonl").read_text().splitlines())
        return Measured(peaks, [event["train/loss"] for event in events if "train/loss" in event])


def compare(ddp: Measured, fsdp: Measured) -> tuple[float, float]:
    """Return FSDP's peak as a share of DDP's, and the largest relative difference of a loss."""
    differences = (abs(a / b - 1) for a, b in zip(fsdp.losses, ddp.losses, strict=True))
    return max(fsdp.peaks) / max(ddp.peaks), max(differences)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fsdp", description=__doc__)
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--width", type=int, default=1024)
    parser.add_argument("--depth", type=int, default=16)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    args = parser.parse_args()
    print(f"About {12 * args.depth * args.width**2 / 1e6:.0f}M parameters on {args.ranks} ranks\n")
    print("| Strategy | Peak, MiB | Peak after a resume, MiB |\n|---|---|---|")
    measured = {}
    for strategy in ("fsdp", "ddp"):
        measured[strategy] = measure(strategy, **vars(args))
        first, resumed = measured[strategy].peaks
        print(f"| {strategy} | {first:,.0f} | {resumed:,.0f} |", flush=True)
    share, difference = compare(**measured)
    print(
        f"\nFSDP takes {share:.2f} of DDP's memory. The losses differ by {difference:.0e} at most."
    )


if __name__ == "__main__":
    main()
