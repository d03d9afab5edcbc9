"""`hydra/sweeper=launcher`, with the Hydra program in tests/program, run as a user runs it."""

import csv
import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch

import launcher as package
from launcher.runs.code import own_module
from launcher.runs.program_scores import returned_scores
from launcher.scores import FOLDER_VARIABLE, RESTART_MARK
from tests.command import Command, Run, all_gone, wait_until
from tests.sweeps.test_slurm import slurm  # noqa: F401

SECRET = "s3cr3t-0f-the-user"


class Program:
    def __init__(self, folder):
        self.dir = shutil.copytree(Path(__file__).parent.parent / "program", folder / "program")
        self.command = Command(self.dir)

    def start(self, *overrides, into="out", **environment):
        """A test that depends on what the program has imported sets NEW_INTERPRETER."""
        arguments = ["train.py", "-m", "hydra/sweeper=launcher", *overrides]
        folder = [f"hydra.sweep.dir={into}"] if into else []
        return self.command.start(*arguments, *folder, **environment)

    def __call__(self, *overrides, code=0, **keywords):
        result = self.start(*overrides, **keywords).wait()
        assert result.code == code, result.err
        assert code != 2 or "Traceback" not in result.err
        return result.out + result.err

    def lines(self, name):
        file = self.dir / name
        return file.read_text().splitlines() if file.exists() else []

    def run(self, pattern):
        (record,) = self.dir.glob(f"**/{pattern}/run.json")
        return Run(record.parent)

    def holding(self, x, *overrides, **keywords):
        """Start a sweep, and return its process once the job with this x waits at step 2."""
        (self.dir / f"hold-{x:.1f}").touch()
        process = self.start(*overrides, **keywords)
        wait_until(lambda: (self.dir / "held").exists() or not process.running)
        return process


@pytest.fixture
def program(tmp_path):
    program = Program(tmp_path)
    yield program
    program.command.kill_all()


def test_a_killed_sweep_resumes_and_extends_without_repeating_a_finished_job(program, launcher):
    process = program.holding(2, "x=1,2,4", into=None)
    process.signal(signal.SIGKILL, whole_group=True)
    (folder,) = program.dir.glob("multirun/*/*")  # Hydra's default, which has the time in it
    assert f"add hydra.sweep.dir={folder}" in process.wait().err
    (program.dir / "hold-2.0").unlink()
    listed = {x["status"]: x for x in json.loads(launcher("runs", folder, "--json").out)}
    assert listed["interrupted"]["step"] == 2

    # Nobody has said whether a high or a low score is better.
    assert "To rank the jobs, add hydra.sweeper.mode=max or min." in launcher("resume", folder).err
    assert "has no best run" in launcher("diff", folder, folder, code=2).err
    rows = list(csv.DictReader(program.lines(folder / "results.csv")))
    assert [(x["rank"], float(x["metrics.value"])) for x in rows] == [("", 4), ("", 1), ("", 1)]
    assert program.lines("calls") == ["1.0", "2.0", "2.0", "4.0"]
    assert [event["val/loss"] for event in program.run("x-2_*").events] == [3, 2, 1]

    # Neither the order of the values, the way of ranking nor a comment makes a job a new one.
    with (program.dir / "helper.py").open("a") as file:
        file.write("# a comment\n")
    ranking = ["hydra.sweeper.objective=val/loss", "hydra.sweeper.mode=max"]
    shown = program(
        "x=0,1,2,4", *ranking, "hydra.sweeper.expect=['val/loss<5']", into=folder, code=1
    )
    assert program.lines("calls")[4:] == ["0.0"]
    assert "Expected val/loss<5, but val/loss is 9." in shown
    rows = list(csv.DictReader(program.lines(folder / "results.csv")))
    assert [(x["mode"], float(x["value"])) for x in rows] == [("max", x) for x in (9, 4, 1, 1)]
    assert package.load_run(folder).config.x == 0
    launcher("report", folder, "--out", "report.html")
    assert "x-4_" in (launcher.cwd / "report.html").read_text()
    assert "your own Hydra program" in launcher("eval", folder, code=2).err
    weights = program.run("x-4_*").dir / "model.safetensors"  # as if the program had saved it
    shutil.copy(launcher.train().dir / "model.safetensors", weights)
    launcher.train(f"weights={weights}", into="fine-tuned")
    assert "another program's sweep" in launcher("-m", f"output_dir={folder}", code=2).err


def test_a_job_is_reused_only_with_the_same_config_and_code(program):
    program("x=1", "+mine=${oc.env:MINE}", MINE="first value")
    shown = program("x=1", "+mine=${oc.env:MINE}", MINE="second value")
    assert "is a new job" in shown
    assert program.lines("calls") == ["1.0", "1.0"]

    (program.dir / "helper.py").write_text("def loss(x):\n    return -1\n")
    script = program.dir / "train.py"
    script.write_text(script.read_text().replace("ACTIONS[cfg.do](cfg)", "-2"))
    refusal = program("x=5", code=2)
    assert "__main__.py, helper.py changed since. Add hydra.sweeper.code=saved" in refusal
    program("x=5,6", "hydra.sweeper.code=saved")
    assert program.run("x-5_*").record["metrics"]["value"] == 4


def test_each_way_of_ending_gets_its_status_and_stops_no_other_job(program):
    expected = {
        "segfault": ("failed", "killed by SIGSEGV"),
        "raises": ("failed", "ZeroDivisionError"),
        "exit3": ("failed", "sys.exit(3)"),
        "exit0": ("finished", {}),
        "none": ("finished", {}),
        "nan": ("finished", {"value": None}),
        "mapping": ("finished", {"val/loss": 1, "val/accuracy": 0.5}),
    }
    program(f"do={','.join(expected)}", "x=1", "hydra.sweeper.parallel=2", code=1)
    for action, (status, detail) in expected.items():
        record = program.run(f"do-{action}_*").record
        assert record["status"] == status
        assert detail in record["error"] if status == "failed" else record["metrics"] == detail


@pytest.mark.parametrize(
    ("value", "scores"),
    [
        (torch.tensor([2.5], requires_grad=True), {"": 2.5}),
        (torch.tensor(2.5).numpy()[()], {"": 2.5}),
        ((1.5, 7), {"": 1.5, "value_1": 7}),
        (({"a": torch.tensor(1), "b": torch.ones(2), "c": "3"}, object()), {"a": 1}),
        ("0.5", {}),
    ],
)
def test_the_numbers_in_a_return_value_are_its_scores(value, scores):
    assert returned_scores(value) == scores


def test_a_job_sees_what_it_would_under_hydra_and_no_secret_is_written(program):
    program(
        *("do=look", "x=1,2", "colour=BLUE", f"token={SECRET}", "hydra.job.chdir=true"),
        *("hydra.sweep.subdir=x${x}", "+hydra.job.env_set.MINE=${oc.env:THEIRS}"),
        *("+hydra.callbacks.noting._target_=__main__.Noting", "hydra.sweeper.parallel=2"),
        THEIRS="a-hidden-value",
        CUDA_VISIBLE_DEVICES="4,7",
        NEW_INTERPRETER="1",
    )
    folder = program.dir / "out" / "x2.0"
    seen = json.loads((folder / "seen.json").read_text())
    assert seen.pop("name").removeprefix("run-").isdecimal()
    assert seen.pop("gpus") in ("4", "7")
    assert seen == {
        "is_blue": True,
        "schema": True,
        "token_length": len(SECRET),
        "torch": False,
        "cwd": str(folder),
        "original_cwd": str(program.dir),
        "output_dir": f"{folder}/results",
        "number": 1,
        "variable": "a-hidden-value",
        "doubled": 4,
        "seed": "fixed",
        "sweep": 1,
    }
    assert "[mine][INFO] - The token is" in (folder / "train.log").read_text()
    assert "colour: BLUE" in (folder / ".hydra" / "config.yaml").read_text()
    first, *between, last, after = program.lines("events")
    assert (first, last, after) == ("multirun_start", "multirun_end", "after main")
    assert sorted(between) == ["job_end None"] * 2 + ["job_start 1.0", "job_start 2.0"]
    for file in (path for path in (program.dir / "out").rglob("*") if path.is_file()):
        if file.name != "seen.json":
            assert SECRET.encode() not in file.read_bytes(), file
            assert b"a-hidden-value" not in file.read_bytes(), file


def test_a_job_that_returns_when_it_is_stopped_has_not_finished(program):
    process = program.holding(1, "x=1,2", "do=graceful")
    child = psutil.Process(int(program.lines("children")[0]))
    process.signal(signal.SIGTERM)
    assert process.wait().code == 128 + signal.SIGTERM
    assert program.run("x-1_*").record["status"] == "interrupted"
    assert program.lines("calls") == ["1.0"]
    wait_until(lambda: all_gone([child]), timeout=10)


def test_queued_jobs_keep_the_config_and_code_of_the_launch_beside_a_trainers_package(program):
    (program.dir / "trainers").mkdir()
    (program.dir / "trainers" / "__init__.py").write_text("OFFSET = 10\n")
    helper = "from trainers import OFFSET\ndef loss(x):\n    return x + OFFSET\n"
    (program.dir / "helper.py").write_text(helper)
    process = program.holding(1, "x=1,2", NEW_INTERPRETER="1")
    for file in ("train.py", "helper.py", "trainers/__init__.py", "conf/config.yaml"):
        (program.dir / file).write_text("[ broken")
    (program.dir / "hold-1.0").unlink()
    result = process.wait()
    assert result.code == 0, result.err
    assert program.run("x-2_*").record["metrics"]["value"] == 12


def test_a_library_that_pip_has_installed_in_any_folder_is_not_the_users_code(tmp_path):
    for file in ("library/__init__.py", "mine.py", "library-1.0.dist-info/RECORD"):
        (tmp_path / file).parent.mkdir(exist_ok=True)
        (tmp_path / file).write_text("library/__init__.py,,\n")
    assert not own_module("library", str(tmp_path / "library" / "__init__.py"))
    assert own_module("mine", str(tmp_path / "mine.py"))


def test_a_search_prunes_by_the_logged_curve_and_survives_a_misnamed_objective(program):
    search = ["do=falls_behind", "x=interval(0,1)", "hydra.sweeper.trials=7"]
    assert "hydra.sweeper.mode: nothing says" in program(*search, code=2)
    search.append("hydra.sweeper.mode=min")
    shown = program(*search, "hydra.sweeper.objective=loss", code=2)
    assert "hydra.sweeper.objective: there is no metric loss. Did you mean val/loss?" in shown
    assert len(program.lines("calls")) == 1
    program(*search, "hydra.sweeper.objective=val/loss")
    records = [program.run(f"trial-00{number}_*").record for number in range(7)]
    assert [record["status"] for record in records] == ["finished"] * 6 + ["pruned"]
    scores = [record["objective"]["value"] for record in records[:6]]
    assert scores == [*map(float, program.lines("calls")[:5]), None]


def test_jobs_run_on_slurm(program, slurm):  # noqa: F811
    cluster = ["hydra.sweeper.cluster=slurm", "hydra.sweeper.cluster.time=7min"]
    program("x=1,2", f"token={SECRET}", *cluster, "hydra.sweeper.gpus=0", **slurm)
    assert [program.run(f"x-{x}_*").record["metrics"]["value"] for x in (1, 2)] == [4, 1]
    files = [path.read_bytes() for path in (program.dir / "out" / "slurm").iterdir()]
    assert any(b"--time=7" in content for content in files)
    assert not any(SECRET.encode() in content for content in files)


def test_all_mistakes_are_found_before_any_job_starts(program):
    shown = program("x=1,one", "model=small,smal", code=2)
    assert "model/smal" in shown
    assert "x=one" in shown
    wrong = ["paralel=2", "mode=best", "expect=[loss]", "cluster.tme=1h", "trials=0"]
    shown = program(*(f"hydra.sweeper.{text}" for text in wrong), code=2)
    for text in wrong:
        assert f"error: hydra.sweeper.{text.partition('=')[0]}: " in shown
    assert "error: seed=interval(0,1): " in program("seed=interval(0,1)", code=2)  # its own key
    assert not (program.dir / "out").exists()


def test_without_the_sweeper_a_program_imports_almost_nothing_of_ours(program):
    code = "import runpy, sys; runpy.run_path('train.py', run_name='__main__'); print(*sys.modules)"
    run = [sys.executable, "-c", code, "--config-dir=conf"]
    done = subprocess.run(run, cwd=program.dir, capture_output=True, text=True, check=True)
    ours = {name for name in done.stdout.split() if name.startswith(("launcher", "trainers"))}
    assert ours == {"launcher", "launcher.scores"}
    assert not list(program.dir.rglob("metrics.jsonl"))


def test_a_job_that_continues_from_its_own_checkpoint_keeps_the_curve_before(tmp_path, monkeypatch):
    monkeypatch.setenv(FOLDER_VARIABLE, str(tmp_path))
    for step in (1, 2, 3):
        package.log(step, {"loss": step})
    (tmp_path / RESTART_MARK).touch()
    package.log(2, {"loss": torch.tensor(float("inf"))})
    monkeypatch.setenv("RANK", "1")
    package.log(3, {"loss": 0})
    assert Run(tmp_path).events == [{"step": 1, "loss": 1}, {"step": 2, "loss": None}]
