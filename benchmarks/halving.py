"""What `sweep.halving=3` and a search's pruner save of a grid of 27, and which winner they find.

A winner counts as within the seeds' spread if it is no worse than the full grid's winner is on the
worst of five seeds. The pruner's rule is applied to the full grid's curves, in many random orders.
That is the pruner at its best, which stops a job at the very evaluation where it falls behind.
The figures don't depend on the machine's load.
"""

import argparse
import math
import os
import random
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from launcher.results.ranking import Entry, rank_runs
from launcher.results.rows import find_rows
from launcher.sweeps.search import ScoreHistory, is_behind, read_scores

SEEDS, ORDERS = 5, 200
#: Each task's steps, its other settings, and its grid.
TASKS = {
    "spirals": (  # the project that `launcher init` writes
        2700,
        ["dataset.num_classes=8", "dataset.noise=0.15"],
        ["optimizer.lr=1e-3,1e-2,1e-1", "model.width=8,32,64", "optimizer.weight_decay=0,0.1,1"],
    ),
    "forecasting": (
        900,
        ["task=forecasting", "trainer.batch_size=32"],
        [
            "optimizer.lr=1e-4,1e-3,1e-2",
            "optimizer=sgd,adam,lamb",
            "scheduler=constant,cosine,linear",
        ],
    ),
    "recognition": (
        360,
        [
            *("task=recognition", "dataset.image_size=16", "model.widths=[8,16]"),
            *("model.embedding_size=32", "trainer.batch_size=32"),
        ],
        ["optimizer.lr=0.01,0.1,1", "loss.margin=0.1,0.3,0.5", "loss.scale=8,16,64"],
    ),
}


def launcher(project: Path, *arguments: str) -> None:
    command = [sys.executable, "-m", "launcher", *arguments]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, cwd=project, env=environment, capture_output=True, text=True)
    if done.returncode not in (0, 1):  # some jobs may diverge
        raise SystemExit(done.stderr)


def sweep(project: Path, folder: str, *overrides: str) -> list[Entry]:
    """Run a sweep, and return its runs, best first."""
    launcher(project, "-m", *overrides, f"output_dir={folder}")
    return rank_runs(find_rows(project / folder))[0].entries


def pruned_sweep(curves: list[ScoreHistory], mode: str) -> tuple[float, float]:
    """Return the mean share of a run that is trained under the pruner, and the winner's score."""
    finished: list[ScoreHistory] = []
    shares = []
    for curve in filter(None, curves):
        ends = (n for n in range(1, len(curve)) if is_behind(curve[:n], finished, mode))
        share, score = curve[next(ends, len(curve)) - 1]
        shares.append(share)
        if share == 1 and not math.isnan(score):
            finished.append(curve)
    best = max if mode == "max" else min
    return sum(shares) / len(curves), best(curve[-1][1] for curve in finished)


def compare(project: Path, task: str) -> None:
    steps, settings, grid = TASKS[task]
    settings = [*settings, f"trainer.duration={steps}steps", f"eval.every={steps // 9}steps"]
    settings += ["trainer.device=cpu", "tracker=none"]
    full = sweep(project, f"{task}/full", *settings, *grid)
    halved = sweep(project, f"{task}/halved", *settings, *grid, "sweep.halving=3")
    winner = full[0].row.record
    name, mode = winner["objective"]["name"], winner["objective"]["mode"]
    seeds = sweep(project, f"{task}/seeds", *winner["overrides"], f"seed=range(1,{SEEDS})")
    spread = sorted(x.score for x in (full[0], *seeds) if x.score is not None)

    def is_within(score: float | None) -> bool:
        return score is not None and (score >= spread[0] if mode == "max" else score <= spread[-1])

    all_steps = sum(x.row.record["step"] for x in full)
    print(f"{task}: the full grid's best {name} is {full[0].score:.4f}")
    print(f"  on {SEEDS} seeds: {spread[0]:.4f} to {spread[-1]:.4f}")
    unbroken = {x.row.dir.name: x for x in full}
    is_exact = all(
        weights_of(x) == weights_of(unbroken[x.row.dir.name]) for x in halved if x.is_final
    )
    print(
        f"  halving: {sum(x.row.record['step'] for x in halved) / all_steps:.1%} of the steps; "
        f"its winner has {halved[0].score:.4f}, which is number "
        f"{unbroken[halved[0].row.dir.name].rank} of the grid; within the spread: "
        f"{is_within(halved[0].score)}; an unbroken run's weights: {is_exact}"
    )
    curves, order = [read_scores(x.row.dir, name) for x in full], random.Random(0)
    pruned = [pruned_sweep(order.sample(curves, len(curves)), mode) for _ in range(ORDERS)]
    share = statistics.fmean(share for share, _ in pruned) * len(full) * steps / all_steps
    print(
        f"  pruner: {share:.1%} of the steps; its median winner has "
        f"{statistics.median(score for _, score in pruned):.4f}; within the spread in "
        f"{statistics.fmean(is_within(score) for _, score in pruned):.0%} of {ORDERS} orders",
        flush=True,
    )


def weights_of(run: Entry) -> bytes:
    return (run.row.dir / "model.safetensors").read_bytes()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--folder", type=Path, help="keep the runs here, and resume from them")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        project = (options.folder or Path(scratch)).absolute()
        if not (project / "pyproject.toml").exists():
            project.mkdir(parents=True, exist_ok=True)
            launcher(project, "init", ".")
        for task in options.tasks:
            compare(project, task)


if __name__ == "__main__":
    main()
