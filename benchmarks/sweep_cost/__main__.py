"""Times whole sweeps of the project that `launcher init` writes, start-up included.

One job at a time is compared with Hydra's basic launcher, and several at once with its joblib
launcher. The contenders take turns, and each time is the median of the rounds.
"""

import argparse
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def seconds(arguments: list[str], project: Path) -> float:
    """Run a sweep in the project, and return how long it took."""
    started = time.perf_counter()
    done = subprocess.run([sys.executable, *arguments], cwd=project, capture_output=True)
    elapsed = time.perf_counter() - started
    if done.returncode:
        raise SystemExit(done.stderr.decode())
    return elapsed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=24)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--parallel", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()

    seeds = f"seed=range({options.jobs})"
    ours = ["-m", "launcher", "-m", seeds, f"trainer.duration={options.steps}steps"]
    ours.append("trainer.device=cpu")
    theirs = ["lightning_job.py", "-m", f"+{seeds}", f"+steps={options.steps}", "+lr=5e-3"]
    joblib = ["hydra/launcher=joblib", f"hydra.launcher.n_jobs={options.parallel}"]
    cases = {
        "one at a time, against the basic launcher": (ours, theirs),
        f"{options.parallel} at a time, against the joblib launcher": (
            [*ours, f"sweep.parallel={options.parallel}"],
            [*theirs, *joblib],
        ),
    }
    with tempfile.TemporaryDirectory() as folder:
        project = Path(folder)
        seconds(["-m", "launcher", "init", "."], project)
        shutil.copy(Path(__file__).with_name("lightning_job.py"), project)
        for name, commands in cases.items():
            rounds = [[seconds(each, project) for each in commands] for _ in range(options.rounds)]
            our_time, their_time = map(statistics.median, zip(*rounds, strict=True))
            print(
                f"{name}: ours {our_time:.1f} s, Lightning {their_time:.1f} s, "
                f"{our_time / their_time:.2f}× the time"
            )


if __name__ == "__main__":
    main()
