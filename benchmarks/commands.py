"""Whole commands, each as a multiple of `python -c "import torch"` in the same run."""

import itertools
import statistics
import subprocess
import sys
import tempfile
import time
from typing import Any

import hydra

from launcher.config.built_in import CONF
from launcher.config.schema import OPTIONS
from launcher.config.search_path import VERSION_BASE

ONE_STEP = ["trainer.duration=1steps", "eval.every=null"]
MATRIX: dict[str, list[Any]] = {
    "optimizer": ["sgd", "adam", "adamw"],
    "scheduler": [name for name in OPTIONS["scheduler"] if name != "custom"],
    "loss": list(OPTIONS["loss"]),
    "head": list(OPTIONS["head"]),
}
QUICK = {
    "import torch": ["-c", "import torch"],
    "a typo": ["-m", "launcher", "optimizer.lrr=1"],
    "a typo, with options": ["-m", "launcher", "experiment=omniglot", "optimizer=adam", "sed=1"],
    "--help": ["-m", "launcher", "--help"],
    "--cfg job": ["-m", "launcher", "--cfg", "job"],
    "a sweep past the limit": ["-m", "launcher", "-m", "seed=range(1000000000)"],
}
REFUSED = ("a typo", "a typo, with options", "a sweep past the limit")


def seconds(arguments: list[str], exit_code: int = 0) -> float:
    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        done = subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True)
        if done.returncode != exit_code:
            raise SystemExit(done.stderr.decode())
        return time.perf_counter() - started


def grid_against_hydra(name: str, axes: dict[str, list[Any]]) -> None:
    """The whole `check` command, start-up included, against Hydra's calls alone."""
    swept = [f"{key}={','.join(map(str, values))}" for key, values in axes.items()]
    checked = seconds(["-m", "launcher", "check", *swept])
    started = time.perf_counter()
    with hydra.initialize_config_dir(str(CONF), **VERSION_BASE):
        for values in itertools.product(*axes.values()):
            hydra.compose("config", [f"{key}={x}" for key, x in zip(axes, values, strict=True)])
    each = time.perf_counter() - started
    print(f"{name}: check {checked:.1f} s, Hydra {each:.1f} s, {each / checked:.1f}× as fast")


def main() -> None:
    rounds = [
        {name: seconds(command, 2 * (name in REFUSED)) for name, command in QUICK.items()}
        for _ in range(5)
    ]
    medians = {name: statistics.median(times[name] for times in rounds) for name in QUICK}
    for name, median in medians.items():
        print(f"{name:<24} {median:6.2f} s  {median / medians['import torch']:5.2f}×")

    grid_against_hydra("500 values", {"seed": [*range(50)], "loss.scale": [*range(10, 20)]})
    grid_against_hydra("240 combinations of options", MATRIX)
    apart = sum(seconds(["-m", "launcher", *ONE_STEP, f"seed={seed}"]) for seed in range(12))
    swept = seconds(["-m", "launcher", "-m", *ONE_STEP, "seed=range(12)"])
    print(f"12 one-step jobs: {swept:.1f} s swept, {apart:.1f} s apart, {swept / apart:.2f}×")


if __name__ == "__main__":
    main()
