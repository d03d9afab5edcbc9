"""Times `launcher runs` and `report` over a thousand runs against `import torch`."""

import argparse
import copy
import json
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from launcher.config.compose import Composer
from launcher.config.tree import to_yaml
from launcher.runs.folder import RunFolder

_OPTIMIZERS = ("sgd", "adamw", "lamb", "novograd")
_ONE_STEP = ("trainer.duration=1steps", "dataset.num_classes=41", "dataset.samples_per_class=8")


def write_runs(root: Path, count: int) -> None:
    """Copies of one real run's record, each with its own score, rate, margin and dropout.

    Each has its plots, and has logged each of its metrics 100 times.
    """
    real = root / "real"
    _seconds("-m", "launcher", *_ONE_STEP, f"output_dir={real}")
    record, draw = RunFolder(real).read_record(), random.Random(0)
    events = ({"step": n} | {k: draw.random() for k in record["metrics"]} for n in range(100))
    log = "".join(f"{json.dumps(event)}\n" for event in events)
    composer = Composer()
    configs = [composer.compose([f"optimizer={name}"]) for name in _OPTIMIZERS]
    for index in range(count):
        config = copy.deepcopy(configs[index % len(configs)])
        config["seed"] = index % 3
        config["optimizer"]["lr"] = 10 ** draw.uniform(-4, 0)
        config["loss"]["margin"] = draw.uniform(0.2, 0.6)
        config["model"]["dropout"] = draw.uniform(0, 0.5)
        record["objective"]["value"] = draw.random()
        record["inputs"]["config"] = config
        folder = root / "runs" / f"trial-{index}"
        (folder / "checkpoints" / "step-1").mkdir(parents=True)
        (folder / "config.yaml").write_text(to_yaml(config))
        (folder / "run.json").write_text(json.dumps(record, indent=2))
        (folder / "metrics.jsonl").write_text(log)
        shutil.copy(real / "plots.json", folder)


def _seconds(*arguments: str) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1000)
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as root:
        write_runs(Path(root), args.runs)
        listing = ("-m", "launcher", "runs", f"{root}/runs")
        commands = {
            "import torch": ("-c", "import torch"),
            "launcher runs": listing,
            "launcher runs --json": (*listing, "--json"),
            "launcher runs --csv": (*listing, "--csv"),
            "launcher runs, means": (
                *listing,
                "optimizer=sgd,adamw",
                "--mean-over=seed",
                "--latex",
            ),
            "launcher report": ("-m", "launcher", "report", f"{root}/runs", f"--out={root}/a.html"),
        }
        # In turns, so that a busy spell of the machine slows all alike.
        rounds = [{n: _seconds(*c) for n, c in commands.items()} for _ in range(args.repeats)]
    print(f"{args.runs} runs; the median of {args.repeats} whole processes")
    medians = {name: statistics.median(times[name] for times in rounds) for name in commands}
    for name, seconds in medians.items():
        print(f"{name:22}{seconds:6.2f} s{seconds / medians['import torch']:6.2f} × import torch")


if __name__ == "__main__":
    main()
