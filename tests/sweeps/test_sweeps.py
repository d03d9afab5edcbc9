"""Sweeps through the real command."""

import csv
import json
import os
import shutil
import signal
from pathlib import Path

import optuna
from optuna.storages.journal import JournalFileBackend, JournalStorage

from launcher.execution.runner import visible_gpus
from launcher.results.rows import read_row
from tests.command import TINY, Run, all_gone, wait_until
from tests.runs.test_expect import junit_cases

MOODY = ("-cd", "conf", "task=regression", "model=moody", "tracker=none")
BRIEF = (*MOODY, "trainer.duration=2steps")
SEARCH = """
# @package _global_
objective: {name: val/mse, mode: min}
sweep: {trials: 2}
hydra:
  sweeper:
    params:
      optimizer.lr: interval(0.0001, 0.1)
      trainer.batch_size: choice(4, 16)
"""


def results(folder):
    with (folder / "results.csv").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def records(folder):
    return {path.parent.name: json.loads(path.read_text()) for path in folder.glob("*/run.json")}


def built(launcher):
    return [line.split() for line in (launcher.cwd / "built.txt").read_text().splitlines()]


def test_jobs_fail_alone_and_a_rerun_retries_only_those(launcher):
    sweep = (*BRIEF, "model.mood=a,raise,b,SIGKILL,c", "-m", "sweep.parallel=2", "output_dir=sweep")
    result, folder = launcher(*sweep, code=1), launcher.cwd / "sweep"
    statuses = [row["status"] for row in results(folder)]
    assert statuses == ["finished"] * 3 + ["failed"] * 2
    for cause in ("KeyError: 'planted'", "killed by SIGKILL"):
        assert cause in result.out
        assert cause in result.err
    assert "Traceback" in next(folder.glob("logs/mood-raise_*.log")).read_text()
    assert len((result.out + result.err).splitlines()) < 25

    launcher(*sweep, "model.mood=new,SIGKILL,c,raise,a", MOODS="off")
    assert sorted(line[0] for line in built(launcher)[5:]) == ["SIGKILL", "new", "raise"]
    assert [row["status"] for row in results(folder)] == ["finished"] * 6


def test_expect_gives_each_job_a_verdict_in_the_table_and_in_junit(launcher):
    sweep = (*BRIEF, "-m", "optimizer.lr=0.1,0.2", "scheduler=constant", "output_dir=sweep")
    result = launcher(*sweep, "expect=[lr<0.15]", "--junit", "sweep.xml", code=1)
    folder, failure = launcher.cwd / "sweep", "Expected lr<0.15, but lr is 0.2."
    verdicts = {row["optimizer.lr"]: (row["status"], row["verdict"]) for row in results(folder)}
    assert verdicts == {"0.1": ("finished", "passed"), "0.2": ("finished", "failed")}
    assert all(text in result.out for text in ("finished  passed", "finished  failed", failure))
    assert [*junit_cases(launcher.cwd / "sweep.xml").values()] == [None, ("failure", failure)]

    launcher("resume", "sweep", code=1)
    launcher("resume", "sweep", "expect=[lr<0.25]", "--junit", "sweep.xml")
    assert [row["verdict"] for row in results(folder)] == ["passed"] * 2
    assert [*junit_cases(launcher.cwd / "sweep.xml").values()] == [None, None]
    assert len(built(launcher)) == 2


def test_side_by_side_jobs_get_their_own_cores(launcher):
    sweep = (*MOODY, "-m", "model.mood=exit,SIGSEGV", "sweep.parallel=2", "model.delay=1")
    result = launcher(*sweep, CUDA_VISIBLE_DEVICES="98,99", code=1)
    assert "exited with code 0 before the run ended" in result.err
    assert "killed by SIGSEGV" in result.err
    (_, _, *first_cores), (_, _, *second_cores) = built(launcher)
    assert not set(first_cores) & set(second_cores) or len(os.sched_getaffinity(0)) == 1


def test_side_by_side_jobs_get_their_own_gpus(launcher):
    (launcher.cwd / "nvidia-smi").write_text("#!/bin/sh\necho GPU-98; echo GPU-99\n")
    (launcher.cwd / "nvidia-smi").chmod(0o755)
    sweep = (*MOODY, "-m", "seed=0,1", "trainer.device=auto", "sweep.parallel=2")
    result = launcher(*sweep, PATH=f"{launcher.cwd}:{os.environ['PATH']}", code=1)
    assert all(f"CUDA_VISIBLE_DEVICES=GPU-{gpu} reserves" in result.err for gpu in (98, 99))


def test_the_visible_gpus_are_those_that_the_variable_lists(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "98, 99")
    assert visible_gpus() == ["98", "99"]


def test_a_stopped_then_killed_sweep_ends_as_an_unbroken_one(launcher):
    sweep = (*MOODY, "-m", "seed=0,1", "trainer.devices=1,2", "model.delay=0.04", "log.every=2")
    sweep += ("checkpoint.every=5", "trainer.duration=20steps")
    folder = launcher.cwd / "sweep"

    def start_and_reach(jobs):
        launch = launcher.start(*sweep, "output_dir=sweep")
        wait_until(lambda: sum(Run(path).step > 5 for path in folder.glob("seed*")) >= jobs)
        return launch

    launch = start_and_reach(2)
    launch.signal(signal.SIGTERM, whole_group=True)
    assert launch.wait().code == 143
    statuses = sorted(row["status"] for row in results(folder))
    assert statuses == ["finished", "interrupted"] + ["pending"] * 2

    launch = start_and_reach(4)
    processes = launch.descendants()
    launch.signal(signal.SIGKILL)
    wait_until(lambda: all_gone(processes), timeout=20)
    finished = {name: r for name, r in records(folder).items() if r["status"] == "finished"}
    assert len(finished) >= 3

    assert "would change its results" in launcher.refused("resume", "sweep", "optimizer.lr=1")
    launcher(*sweep, "output_dir=unbroken", "sweep.parallel=2", MOODS="off")
    shutil.rmtree(launcher.cwd / "conf")  # the jobs are frozen
    launcher("resume", "sweep", MOODS="off")
    assert {name: records(folder)[name] for name in finished} == finished
    for name, expected in records(launcher.cwd / "unbroken").items():
        assert records(folder)[name]["objective"] == expected["objective"]
        losses = (
            Run(root / name).series("train/loss") for root in (folder, folder.with_name("unbroken"))
        )
        assert next(losses) == next(losses)


def test_a_search_prunes_resumes_and_keeps_its_study(launcher):
    sweep = (*MOODY, "-m", "optimizer.lr=tag(log,interval(1e-4,1e-1))", "optimizer=sgd,adam")
    sweep += ("model.delay=0.02", "eval.every=5", "output_dir=sweep")
    folder = launcher.cwd / "sweep"
    launch = launcher.start(*sweep, "sweep.trials=9")
    wait_until(lambda: any(Run(path).step > 0 for path in folder.glob("trial-002*")))
    launch.signal(signal.SIGKILL, whole_group=True)
    launch.wait()
    assert "other settings or ranges" in launcher.refused(*sweep, "sweep.trials=9", "seed=1")
    launcher("resume", "sweep", "sweep.trials=10")

    storage = JournalStorage(JournalFileBackend(str(folder / "study.journal")))
    study = optuna.load_study(study_name="sweep", storage=storage)
    runs = [record for _, record in sorted(records(folder).items())]
    assert (study.direction.name, len(study.trials), len(runs)) == ("MINIMIZE", 10, 10)
    for trial, run in zip(study.trials, runs, strict=True):
        assert run["status"] == {"COMPLETE": "finished", "PRUNED": "pruned"}[trial.state.name]
        assert f"optimizer.lr={trial.params['optimizer.lr']:.6g}" in run["overrides"]
    assert any(run["status"] == "pruned" and run["step"] < 40 for run in runs)
    assert study.best_value == min(
        r["objective"]["value"] for r in runs if r["status"] == "finished"
    )


def test_a_file_can_hold_a_whole_search_whose_trials_are_judged_again(launcher):
    (group := launcher.cwd / "conf" / "hparams_search").mkdir()
    (group / "lr.yaml").write_text(SEARCH)
    launcher(*BRIEF, "+hparams_search=lr", "output_dir=sweep")
    trials = [read_row(path).config for path in launcher.cwd.glob("sweep/trial-*")]
    assert len({config["optimizer"]["lr"] for config in trials}) == 2
    assert {config["trainer"]["batch_size"] for config in trials} <= {4, 16}

    launcher("resume", "sweep", "expect=[val/mse<0]", "--junit", "search.xml", code=1)
    assert [tag for tag, _ in junit_cases(launcher.cwd / "search.xml").values()] == ["failure"] * 2
    assert len(built(launcher)) == 2


def test_a_third_party_sweeper_gets_the_objective_of_a_job_that_fails_expect(launcher):
    sweep = (*BRIEF, "-m", "hydra/sweeper=climber", "output_dir=sweep")
    result = launcher(*sweep, "expect=['val/mse<0']", "--junit", "sweep.xml", code=1)
    assert junit_cases(launcher.cwd / "sweep.xml")["0"][1].startswith("Expected val/mse<0")
    run = Run(launcher.cwd / "sweep" / "0")
    assert "optimizer.lr=0.02" in run.record["overrides"]
    assert f"returned {run.record['objective']['value']}" in result.out


def test_a_sweep_of_format_1_opens_and_resumes(launcher):
    folder = shutil.copytree(Path(__file__).parent / "format-1", launcher.cwd / "sweep")
    launcher("resume", "sweep")
    assert [row["status"] for row in results(folder)] == ["finished"] * 2
    command = json.loads((folder / "sweep.json").read_text())["jobs"].popitem()[1]["overrides"]
    assert launcher("-m", *command, "output_dir=sweep").err.count("earlier") == 1


def test_a_run_and_a_sweep_cannot_share_a_folder(launcher):
    launcher.train(base=BRIEF)
    assert "holds a single run" in launcher.refused(*TINY, "-m", "output_dir=run")
    shutil.copytree(Path(__file__).parent / "format-1", launcher.cwd / "sweep")
    assert "holds a sweep" in launcher.refused(*TINY, "output_dir=sweep")


WITNESS = """
import os, sys, trainers

assert "matplotlib.figure" in sys.modules and "PYTHONSAFEPATH" not in os.environ
Witness = trainers.Callback
"""


def test_the_fork_server_imports_the_tasks_modules_and_not_the_users_trainers(launcher):
    (launcher.cwd / "witness.py").write_text(WITNESS)
    (launcher.cwd / "trainers").mkdir()
    (launcher.cwd / "trainers/__init__.py").write_text("raise SystemExit(9)")
    job = (*TINY, "tracker=none", "+callbacks.witness._target_=witness.Witness")
    # With this variable, the server is a new interpreter, as it is for a user.
    assert "finished" in launcher("-m", *job, CUDA_VISIBLE_DEVICES="").err
