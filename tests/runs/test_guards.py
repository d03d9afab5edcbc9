"""No command replaces a file that isn't its own, or takes the machine down."""

import resource
import subprocess
import sys

import pytest

from launcher.execution import launch
from tests.command import TINY
from tests.composing import COMPOSER

DATA = ("task=forecasting", "dataset=timeseries", "dataset.path=data/train.csv", "tracker=none")
DATA += ("dataset.lookback=4", "dataset.horizon=2", "trainer.duration=1steps", "model=nlinear")
ROWS = [f"2025-01-{1 + hour // 24:02} {hour % 24:02}:00,{hour % 7}" for hour in range(200)]


def test_out_replaces_only_its_own_last_output(launcher):
    (launcher.cwd / "data").mkdir()
    for name in ("data/train.csv", "new.csv"):
        (launcher.cwd / name).write_text("\n".join(["date,load", *ROWS]))
    run = launcher.train(base=DATA)
    launcher(*DATA, "-m", "output_dir=sweep")
    (run.dir / "notes.csv").write_text("mine")
    (run.dir / "index.html").write_text("mine")
    job = next(launcher.cwd.glob("sweep/*/run.json")).parent
    before = {path: path.read_bytes() for path in launcher.cwd.rglob("*.*") if path.is_file()}
    for out in (
        "data/train.csv",
        "new.csv",
        "run/notes.csv",
        "sweep/results.csv",
        job / "run.json",
    ):
        assert "Choose another name" in launcher.refused("predict", "run", "new.csv", "--out", out)
    launcher.refused("export", "run", "--out", job / "model.safetensors")
    launcher.refused("report", "run", "--out", "run/index.html")
    launcher.refused("check", *DATA, "--junit", "data/train.csv")
    assert {path: path.read_bytes() for path in before} == before
    for _ in range(2):
        launcher("predict", "run", "new.csv", "--out", "run/forecast.csv")
        launcher("report", "run", "--out", "run/report.html")


def test_a_sweep_leaves_the_users_results_alone(launcher):
    (launcher.cwd / "results.csv").write_text("mine")
    assert "results.csv" in launcher.refused(*TINY, "-m", "seed=0,1", "output_dir=.")
    assert (launcher.cwd / "results.csv").read_text() == "mine"


@pytest.mark.parametrize(
    "override", ["trainer.devices=5000", "trainer.batch_size=1e9", "experiment=bomb"]
)
def test_absurd_sizes_are_refused_within_little_memory_and_time(tmp_path, override):
    lines = [f"a{i + 1}: &a{i + 1} [{', '.join([f'*a{i}'] * 9)}]" for i in range(10)]
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment" / "bomb.yaml").write_text("\n".join(["a0: &a0 1", *lines]))

    def cap():
        resource.setrlimit(resource.RLIMIT_AS, (2**29, 2**29))
        resource.setrlimit(resource.RLIMIT_CPU, (20, 20))

    command = [sys.executable, "-m", "launcher", "-cd", ".", override]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, preexec_fn=cap)
    assert done.returncode == 2
    assert override.replace("experiment=", "").partition("=")[0] in done.stderr


@pytest.mark.parametrize(
    ("override", "parallel", "key"),
    [
        ("trainer.devices=64", 1, "trainer.devices"),
        ("trainer.workers=999", 1, "trainer.workers"),
        ("trainer.devices=2", 40, "sweep.parallel"),
    ],
)
def test_more_processes_than_fit_in_memory_are_refused(monkeypatch, override, parallel, key):
    monkeypatch.setattr(launch, "host_memory", lambda: 8 * 2**30)
    launch.check_process_count(COMPOSER.compose(["trainer.devices=8", "trainer.workers=8"]))
    with pytest.raises(ValueError, match=key):
        launch.check_process_count(COMPOSER.compose([override]), parallel)


def test_a_file_system_without_locks_is_named(launcher):
    plugin = """if True:
        import errno, fcntl
        def refuse(*_):
            raise OSError(errno.ENOLCK, "No locks available")
        fcntl.flock = fcntl.lockf = refuse
    """
    (launcher.cwd / "hydra_plugins" / "no_locks.py").write_text(plugin)
    assert "has no locks" in launcher.refused(*TINY, "output_dir=run")
