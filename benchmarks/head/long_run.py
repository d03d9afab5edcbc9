"""Train on many generated classes for long, to see whether the rounding of int8 centers adds up.

A sample is its class's code plus noise, mixed with as many numbers that mean nothing. The score is
the share of new samples whose nearest center, among all, is that of their own class.
"""

import argparse
import math
import statistics
from typing import Any

import torch
from torch import Tensor, nn

from trainers import Margin, PartialFC

CODE, WIDTH, BATCH, NOISE, TEST_SAMPLES = 32, 64, 256, 0.7, 20_000
LR, WEIGHT_DECAY, SAMPLE_RATE = 0.1, 5e-4, 0.02
#: The head's settings, and its rate as a multiple of the model's.
HEADS: dict[str, tuple[dict[str, Any], float]] = {
    "fp32": ({}, 1),
    "fp32-no-momentum": ({"momentum": 0.0}, 10),
    "int8-no-momentum": ({"momentum": 0.0, "dtype": "int8"}, 10),
}


class Classes:
    """The generated data, which is the same for every seed."""

    def __init__(self, count: int) -> None:
        generator = torch.Generator().manual_seed(0)
        self.codes = torch.randn(count, CODE, generator=generator)
        self.mixing = torch.linalg.qr(torch.randn(2 * CODE, 2 * CODE, generator=generator)).Q

    def draw(self, size: int) -> tuple[Tensor, Tensor]:
        labels = torch.randint(len(self.codes), (size,))
        numbers = torch.randn(size, 2 * CODE)
        numbers[:, :CODE].mul_(NOISE).add_(self.codes[labels])
        return (numbers @ self.mixing / 2).tanh(), labels


def accuracy(data: Classes, name: str, seed: int, steps: int) -> float:
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(2 * CODE, 128), nn.PReLU(), nn.Linear(128, WIDTH))
    optimizer = torch.optim.SGD(model.parameters(), LR, 0.9, weight_decay=WEIGHT_DECAY, fused=True)
    settings, lr_scale = HEADS[name]
    margin = Margin(scale=24, m3=0.1)
    head = PartialFC(
        len(data.codes), WIDTH, SAMPLE_RATE, margin, weight_decay=WEIGHT_DECAY, **settings
    )
    for step in range(steps):
        lr = LR * (1 + math.cos(math.pi * step / steps)) / 2
        optimizer.param_groups[0]["lr"] = lr
        inputs, labels = data.draw(BATCH)
        head(model(inputs), labels).backward()
        optimizer.step()
        optimizer.zero_grad()
        head.step(lr * lr_scale)
    torch.manual_seed(-1)
    inputs, labels = data.draw(min(TEST_SAMPLES, len(data.codes)))
    _, nearest = head.topk(model(inputs), 1)
    return float((nearest[:, 0] == labels).float().mean())


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.head.long_run", description=__doc__)
    parser.add_argument("--classes", type=int, default=100_000)
    parser.add_argument("--steps", type=int, default=20_000)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--only", nargs="+", choices=HEADS, default=list(HEADS))
    arguments = parser.parse_args()
    data = Classes(arguments.classes)
    print("| Head | Accuracy of each seed | Mean | Standard deviation |\n|---|---|---|---|")
    for name in arguments.only:
        scores = [accuracy(data, name, seed, arguments.steps) for seed in arguments.seeds]
        each, mean = ", ".join(f"{score:.4f}" for score in scores), statistics.mean(scores)
        spread = f"{statistics.stdev(scores):.4f}" if len(scores) > 1 else ""
        print(f"| {name} | {each} | {mean:.4f} | {spread} |", flush=True)


if __name__ == "__main__":
    main()
