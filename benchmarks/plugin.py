"""What `hydra/sweeper=launcher` costs a Hydra program: when it isn't chosen, and for each job."""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PROGRAM = """
import hydra
from hydra.core.plugins import Plugins

@hydra.main(version_base=None)
def main(config):
    print(Plugins.instance().get_stats().modules_import_time["hydra_plugins.launcher_sweeper"])

if __name__ == "__main__":
    main()
"""
REPEATS, JOBS = 5, 20


def run(*arguments: str) -> tuple[float, str]:
    """Run the program in a new folder, and return its seconds and its output."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "program.py").write_text(PROGRAM)
        command, started = [sys.executable, "program.py", *arguments], time.perf_counter()
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True)
        return time.perf_counter() - started, done.stdout


def seconds_per_job(sweeper: str) -> float:
    few, many = (
        run("-m", f"hydra/sweeper={sweeper}", f"+x=range({count})")[0] for count in (1, 1 + JOBS)
    )
    return (many - few) / JOBS


def main() -> None:
    runs = [run() for _ in range(REPEATS)]
    whole = statistics.median(seconds for seconds, _ in runs)
    ours = statistics.median(float(output) for _, output in runs)
    print(f"Not chosen: {1000 * ours:.1f} ms, or {ours / whole:.1%} of an empty program's run.")
    basic, plugin = map(seconds_per_job, ("basic", "launcher"))
    print(f"An empty job: {plugin:.3f} s, or {plugin / basic:.1f} times the basic sweeper's.")


if __name__ == "__main__":
    main()
