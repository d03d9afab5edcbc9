"""Against a stand-in for Slurm's commands, or the real ones under scripts/slurm-test.sh."""

import json
import os
import re
import signal
import subprocess
import time
from contextlib import nullcontext
from pathlib import Path

import pytest

from launcher.execution.slurm import sbatch_settings
from launcher.runs.lock import may_be_locked
from tests.command import TINY, Run, assert_same_run, wait_until
from tests.composing import COMPOSER
from tests.runs.test_healing import BASE as TROUBLED
from tests.runs.test_healing import ENDLESS
from tests.sweeps.warm_nodes import warm_nodes

REAL = "LAUNCHER_TEST_SLURM" in os.environ
LONG = (*TINY, "trainer.duration=800steps", "eval.every=null", "log.every=50")
HELD = (*TINY, "cluster=slurm", "cluster.options=[hold]", "output_dir=out")
SMALL = (*TINY, "tracker=none")
PATIENT = """
import os, signal, time
from mine import Faulty

class Model(Faulty):
    def forward(self, images):
        if self.training and self.passes == 2 and not os.path.exists("waiting"):
            stop, heard = signal.getsignal(signal.SIGTERM), []
            signal.signal(signal.SIGTERM, lambda *got: heard.append(stop(*got)))
            open("waiting", "w").close()
            while not heard:
                time.sleep(0.01)
        return super().forward(images)
"""
only_on_real_slurm = pytest.mark.skipif(not REAL, reason="needs a real Slurm")
only_on_the_stand_in = pytest.mark.skipif(REAL, reason="needs GPUs or several clusters")


@pytest.fixture
def slurm(tmp_path):
    """The environment in which Slurm's commands are found."""
    if REAL:
        return {}
    for folder in ("bin", "queue"):
        (tmp_path / folder).mkdir()
    for command in ("sbatch", "srun", "squeue", "scancel", "scontrol"):
        (tmp_path / "bin" / command).symlink_to(Path(__file__).parent / "fake-slurm.sh")
    return {"PATH": f"{tmp_path / 'bin'}:{os.environ['PATH']}", "FAKE_SLURM": f"{tmp_path}/queue"}


@pytest.fixture
def quick_slurm(tmp_path, slurm):
    """Its nodes don't start a new interpreter, and can't be signalled."""
    with nullcontext() if REAL else warm_nodes(tmp_path / "queue" / ".warm"):
        yield slurm | {"FAKE_SLURM_OWNER": str(os.getpid())}


def start_long_run(launcher, slurm):
    launch = launcher.start(*LONG, "cluster=slurm", "output_dir=run", **slurm)
    run = Run(launcher.cwd / "run")
    wait_until(lambda: run.step > 0 or not launch.running)
    return launch, run, json.loads((run.dir / "slurm" / "run.submitted").read_text())["id"]


def submitted(folder):
    """Slurm's id for each job of a run or a sweep."""
    notes = sorted(folder.glob("slurm/*.submitted"))
    return [json.loads(note.read_text())["id"] for note in notes]


def exit_code(job, slurm):
    shown = subprocess.check_output(["scontrol", "show", "job", job], env=os.environ | slurm)
    return int(re.search(rb"\bExitCode=(\d+)", shown)[1])


def options_of(job, slurm):
    """What Slurm has made of the options, by sbatch's names."""
    if REAL:
        query = ["squeue", "--all", "-h", f"--jobs={job}", "--format=partition=%P account=%a %l"]
        *pairs, limit = subprocess.check_output(query, text=True).split()
        hours, minutes, _ = map(int, limit.split(":"))
        pairs.append(f"time={60 * hours + minutes}")
    else:
        pairs = Path(slurm["FAKE_SLURM"], f".options-{job.split('_')[0]}").read_text().split()
    return dict(pair.split("=", 1) for pair in pairs)


@pytest.fixture
def hold(launcher, slurm):
    """Submits jobs to `out` that never start, and then kills the command."""

    def submit(*overrides, jobs=1, **environment):
        launch = launcher.start(*HELD, *overrides, **slurm, **environment)
        wait_until(lambda: len(submitted(launcher.cwd / "out")) == jobs or not launch.running)
        launch.signal(signal.SIGKILL)
        return launch.wait()

    yield submit
    for job in submitted(launcher.cwd / "out"):
        subprocess.run(["scancel", job], env=os.environ | slurm, capture_output=True)


def test_resources_follow_the_trainer():
    overrides = ["cluster=slurm", "trainer.devices=8", "trainer.nodes=2", "cluster.time=1-00:30:00"]
    overrides += ["cluster.options=[qos=high,--exclusive]", "cluster.memory=64G"]
    settings = sbatch_settings(COMPOSER.compose(overrides))
    expected = {"nodes": 2, "gpus_per_node": 8, "cpus_per_task": 40, "time": 1470, "mem": "64G"}
    assert settings.items() >= expected.items()
    assert settings["additional_parameters"] == {"requeue": True, "qos": "high", "exclusive": True}
    given = ["cluster.account=lab", "cluster.gpus=3", "cluster.cpus=7", "cluster.grace=2min"]
    settings = sbatch_settings(COMPOSER.compose([*overrides, *given]))
    expected = {"account": "lab", "gpus_per_node": 3, "cpus_per_task": 7, "signal_delay_s": 120}
    assert settings.items() >= expected.items()


def test_a_refusal_by_sbatch_is_passed_on(launcher, slurm):
    run = launcher.train("cluster=slurm", "cluster.partition=absent", code=2, **slurm)
    assert "invalid partition" in run.result.err.lower()


@pytest.mark.slow
def test_the_time_limits_warning_saves_and_requeues(launcher, slurm):
    (launcher.cwd / "patient.py").write_text(PATIENT)
    base = ("-cd", "conf", "model=faulty", "model._target_=patient.Model", *SMALL)
    command, run = (*base, "cluster=slurm", "output_dir=run"), Run(launcher.cwd / "run")
    launch = launcher.start(*command, **slurm)
    wait_until(lambda: (launcher.cwd / "waiting").exists() or not launch.running)
    launch.signal(signal.SIGKILL)  # as when a login session drops
    (job,) = submitted(run.dir)
    assert f"scancel {job}" in launcher(*command, "cluster.time=1h", code=2, **slurm).err
    again = launcher.start(*command, **slurm)
    subprocess.run(["scancel", "--signal=USR2", job], env=os.environ | slurm, check=True)
    again = again.wait(400)
    assert (again.code, exit_code(job, slurm)) == (0, 0), again.err
    assert "already in the queue" in again.err
    assert "Continuing from step 3" in (run.dir / "train.log").read_text()
    assert_same_run(run, launcher.train(base=base, into="unbroken"))


def test_a_sweep_is_one_array_and_a_failure_is_its_own(launcher, quick_slurm):
    sweep = ("-m", *SMALL, "trainer.batch_size=8,9999", "cluster=slurm", "output_dir=sweep")
    result = launcher(*sweep, "expect=[train/loss<0]", code=1, **quick_slurm)
    assert "Expected train/loss<0" in result.err
    assert result.err.count("Submitted Slurm job") == 1
    assert "only 296 training samples" in result.err
    (finished,) = launcher.cwd.glob("sweep/*/run.json")
    assert json.loads(finished.read_text())["status"] == "finished"
    assert sorted(exit_code(job, quick_slurm) for job in submitted(launcher.cwd / "sweep")) == [
        1,
        2,
    ]


@pytest.fixture
def broken_squeue(tmp_path, slurm):
    """The environment in which the controller doesn't answer. It leaves a file when asked."""
    (folder := tmp_path / "broken").mkdir()
    (folder / "squeue").write_text('#!/bin/sh\ntouch asked; echo "Socket timed out" >&2; exit 1\n')
    (folder / "squeue").chmod(0o755)
    return slurm | {"PATH": f"{folder}:{(os.environ | slurm)['PATH']}"}


def test_nothing_is_submitted_again_while_squeue_fails(launcher, hold, broken_squeue):
    hold()
    before = submitted(launcher.cwd / "out")
    result = launcher(*HELD, code=2, timeout=20, **broken_squeue)
    assert "squeue failed: Socket timed out" in result.err
    assert submitted(launcher.cwd / "out") == before


def test_a_second_ctrl_c_ends_the_wait_while_squeue_fails(launcher, broken_squeue):
    launch, asked = launcher.start(*HELD, **broken_squeue), launcher.cwd / "asked"
    for _ in range(2):
        wait_until(lambda: asked.exists() and submitted(launcher.cwd / "out"))
        launch.signal(signal.SIGINT)
        asked.unlink()
    result = launch.wait(20)
    assert (result.code, result.err.count("squeue failed")) == (130, 1)
    assert f"Run: scancel {submitted(launcher.cwd / 'out')[0]}" in result.err


def test_a_job_is_found_in_a_hidden_partition_despite_the_users_filters(launcher, slurm, hold):
    hold("cluster.partition=hidden")
    changed = (*HELD, "cluster.partition=hidden", "cluster.time=1h")
    result = launcher(*changed, code=2, timeout=20, **slurm, SQUEUE_PARTITION="main")
    assert "is in the queue with other settings" in result.err


def test_sweep_parallel_spans_arrays_and_earlier_launches(launcher, hold):
    def directive(job, name):
        script = launcher.cwd / "out" / "slurm" / f"{job}_submission.sh"
        return "".join(re.findall(f"#SBATCH --{name}=(.*)", script.read_text()))

    def arrays():
        return sorted({job.split("_")[0] for job in submitted(launcher.cwd / "out")}, key=int)

    hold("-m", "cluster.time=1h,2h,3h", "seed=0,1", "sweep.parallel=3", jobs=6)
    first, second, third = arrays()
    assert [directive(job, "array") for job in arrays()] == ["0-1%2"] * 3
    after = [directive(job, "dependency") for job in arrays()]
    assert after == ["", f"afterany:{first}", f"afterany:{first}:{second}"]
    hold("-m", "seed=2", "sweep.parallel=3", jobs=7)
    assert directive(arrays()[-1], "dependency") == f"afterany:{first}:{second}:{third}"


@pytest.mark.parametrize(("sweep", "jobs"), [((), 1), (("-m", "seed=0,1"), 2)])
def test_settings_beat_sbatch_variables_which_fill_the_rest(launcher, slurm, hold, sweep, jobs):
    profile = {"SBATCH_PARTITION": "urgent", "SBATCH_TIMELIMIT": "5", "SBATCH_ACCOUNT": "usual"}
    hold(*sweep, "cluster.partition=main", "cluster.time=2h", jobs=jobs, **profile)
    options = options_of(submitted(launcher.cwd / "out")[0], slurm)
    assert options.items() >= {"partition": "main", "time": "120", "account": "usual"}.items()


@only_on_the_stand_in
def test_variables_add_no_gpus_and_change_no_signal(launcher, slurm, hold):
    profile = {"SBATCH_GPUS": "1", "SBATCH_GRES": "gpu:a100:1,disk:9", "SBATCH_SIGNAL": "KILL@9"}
    profile |= {"SBATCH_ARRAY_INX": "0-3", "SBATCH_ACCOUNT": "usual", "SBATCH_WCKEY": "mine"}
    hold("cluster.gpus=2", "cluster.account=lab", **profile)
    options = options_of(*submitted(launcher.cwd / "out"), slurm)
    expected = {"gpus-per-node": "2", "gres": "disk:9", "signal": "USR2@120"}
    assert options.items() >= (expected | {"account": "lab", "wckey": "mine"}).items()
    assert options.keys().isdisjoint({"gpus", "array"})


def test_a_job_that_is_submitted_from_another_runs(launcher, quick_slurm):
    outer = {"JOB_ID": "77", "MEM_PER_CPU": "1", "ARRAY_JOB_ID": "76", "ARRAY_TASK_ID": "1"}
    outer |= {"CPU_BIND": "quiet,mask_cpu:0xF000", "NTASKS": "8", "GPUS_PER_TASK": "1"}
    variables = {f"SLURM_{name}": value for name, value in outer.items()} | quick_slurm
    run = launcher.train("cluster=slurm", "cluster.memory=1M", base=SMALL, **variables)
    assert run.record["status"] == "finished"


@only_on_the_stand_in
@pytest.mark.parametrize("variable", [None, "SLURM_CLUSTERS", "SBATCH_CLUSTERS"])
def test_a_job_on_another_cluster_is_found_and_cancelled_there(launcher, slurm, hold, variable):
    option = () if variable else ("cluster.options=[hold,clusters=far]",)
    hold(*option, **({variable: "far,farther"} if variable else {}))
    (job,) = submitted(launcher.cwd / "out")
    queue, elsewhere = Path(slurm["FAKE_SLURM"], ".cluster-far"), {"SLURM_CLUSTERS": "other"}
    assert (queue / job).exists()

    (queue.parent / ".asked").unlink(missing_ok=True)
    again = launcher.start(*HELD, *option, **slurm, **elsewhere)
    asked = queue.parent / ".asked"
    wait_until(lambda: not again.running or (asked.exists() and len(asked.read_text()) > 1))
    again.signal(signal.SIGINT)
    result = again.wait(20)

    assert f"already in the queue as {job}" in result.err
    assert (result.code, submitted(launcher.cwd / "out")) == (130, [job])
    assert not (queue / job).exists()


@only_on_the_stand_in
def test_arrays_that_wait_for_each_other_share_a_cluster(launcher, slurm, hold):
    sweep = ("-m", "cluster.time=1h,2h", "sweep.parallel=1")
    hold(*sweep, jobs=2, SBATCH_CLUSTERS="far,farther")
    first, second = sorted(submitted(launcher.cwd / "out"), key=int)
    expected = {"clusters": "far", "dependency": f"afterany:{first}"}
    assert options_of(second, slurm).items() >= expected.items()
    result = launcher(*HELD, *sweep, "seed=1", code=2, timeout=20, **slurm)
    assert "can't make a job wait for one on another cluster" in result.err


def test_the_second_nodes_error_reaches_the_user(launcher, quick_slurm):
    settings = ("-cd", "conf", "model=faulty", "cluster=slurm", "trainer.nodes=2")
    run = launcher.train(
        *settings, base=SMALL, code=1, FAULT="raise", FAULT_RANK="1", **quick_slurm
    )
    assert "Rank 1: KeyError: 'planted'" in run.result.err
    assert "Rank 1: KeyError: 'planted'" in run.record["error"]
    assert exit_code(*submitted(run.dir), quick_slurm) == 1


def test_the_nodes_of_a_job_restart_a_rank_that_died(launcher, quick_slurm):
    settings = ("cluster=slurm", "trainer.nodes=2", "trainer.restarts=1")
    trouble = {"TROUBLE": "dies@step4", "TROUBLE_RANK": "1"}
    run = launcher.train(*settings, base=TROUBLED, **trouble, **quick_slurm)
    assert "Rank 1 was killed" in run.record["restarts"][0]["cause"]
    assert_same_run(run, launcher.train("trainer.devices=2", base=TROUBLED, into="unbroken"))


def test_stop_saves_a_job_that_no_command_waits_for(launcher, quick_slurm):
    command = (*ENDLESS, "cluster=slurm", "cluster.wait=false", "output_dir=run")
    run = Run(launcher.cwd / "run")
    result = launcher(*command, timeout=20, **quick_slurm)
    assert json.loads(result.out) == {"dir": str(run.dir), "status": "pending"}
    wait_until(lambda: run.step > 0)
    launcher("stop", "run", **quick_slurm)
    assert (run.record["status"], run.saved_steps) == ("interrupted", [run.record["step"]])
    launcher("resume", "run", "cluster.wait=true", "trainer.stop_after=1s", **quick_slurm)
    assert run.record["status"] == "paused"


def test_stop_cancels_the_waiting_jobs_of_a_sweep(launcher, slurm):
    sweep = ("-m", *HELD, "seed=0,1")
    assert "launcher stop" in launcher(*sweep, "cluster.wait=false", timeout=20, **slurm).err
    follower = launcher.start(*sweep, **slurm)
    wait_until(lambda: may_be_locked(launcher.cwd / "out"))
    launcher("stop", "out", timeout=60, **slurm)
    assert follower.wait(20).code == 143
    assert "No job is running" in launcher("stop", "out", **slurm).err
    search = ("cluster.wait=false", "sweep.trials=2", "output_dir=search")
    assert "cluster.wait: a search" in launcher.refused(*sweep, *search)


@only_on_real_slurm
def test_two_arrays_of_a_sweep_take_turns(launcher):
    sweep = ("-m", *TINY, "cluster=slurm", "cluster.time=1h,2h", "sweep.parallel=1")
    launch, most = launcher.start(*sweep, "output_dir=sweep"), 0
    while launch.running:
        running = subprocess.check_output(["squeue", "--noheader", "--states=RUNNING"])
        most = max(most, len(running.splitlines()))
        time.sleep(0.2)
    assert (launch.wait().code, most) == (0, 1)


@only_on_real_slurm
def test_ctrl_c_cancels_the_job_after_it_saves(launcher, slurm):
    launch, run, _ = start_long_run(launcher, slurm)
    launch.signal(signal.SIGINT)
    assert launch.wait().code > 128
    assert (run.record["status"], run.saved_steps) == ("interrupted", [run.record["step"]])


@only_on_real_slurm
def test_a_preempted_job_continues_from_its_checkpoint(launcher, slurm):
    launch, run, _ = start_long_run(launcher, slurm)
    subprocess.run(["srun", "--partition=urgent", "--exclusive", "--nodes=2", "true"], check=True)
    assert launch.wait(400).code == 0
    assert "Continuing from step" in (run.dir / "train.log").read_text()
    assert_same_run(run, launcher.train(base=LONG, into="unbroken"))


@only_on_real_slurm
def test_two_nodes(launcher, slurm):
    run = launcher.train("cluster=slurm", "trainer.nodes=2")
    assert_same_run(run, launcher.train("trainer.devices=2", into="one-node"))


def test_a_secret_reaches_no_file_of_a_submitted_job(launcher, hold):
    hold("+model_api_key=written-s3cr3t", "+source=https://me:url-s3cr3t@example.org/data")
    files = [path for path in (launcher.cwd / "out").rglob("*") if path.is_file()]
    assert any(b"example.org/data" in path.read_bytes() for path in files)
    assert not any(b"s3cr3t" in path.read_bytes() for path in files)
