"""`sweep.halving`: who goes on at a rung, and that a promoted run is an unbroken one."""

import signal
from collections import Counter
from fractions import Fraction

import pytest

from launcher.runs.rungs import rungs_of
from tests.command import TINY, Run, assert_same_run
from tests.sweeps.test_slurm import quick_slurm, slurm  # noqa: F401

SCRIPTED = '''
import os, signal, torch, mine, trainers

class Scripted(mine.Regression):
    """It scores `scores[seed]`, or the last of them. Each step leaves a line in steps.txt."""

    objective = ("val/score", "max")

    def __init__(self, model, dataset, scores, seed):
        super().__init__(model, dataset)
        each = str(scores).split(":")
        self.name, self.score = f"{scores}/{seed}", each[min(seed, len(each) - 1)]
        self.register_buffer("steps", torch.tensor(0))

    def forward(self, batch):
        if self.score == "fails" and "MENDED" not in os.environ:
            raise KeyError("planted")
        self.steps += 1
        with open("steps.txt", "a") as file:
            print(self.name, int(self.steps), file=file)
        return super().forward(batch)

    def evaluate(self, split, infer):
        if os.environ.get("KILL_AT") == f"{self.name} {int(self.steps)}":
            os.killpg(0, signal.SIGKILL)
        return {"score": float(self.score.replace("fails", "99")) / (1 + int(self.steps))}


class Restless(mine.Regression):
    """Its evaluations are counted in its state, and change its loss and its score."""

    def __init__(self, model, dataset):
        super().__init__(model, dataset)
        self.register_buffer("evaluated", torch.tensor(0.0))

    def forward(self, batch):
        return super().forward(batch)["loss"] * (1 + self.evaluated / 10 + torch.rand(()) / 10)

    def evaluate(self, split, infer):
        self.evaluated += 1
        return {"mse": super().evaluate(split, infer)["mse"] + self.evaluated**2 / 10}


class Negate(trainers.Callback):
    def on_evaluate(self, context):
        context.log({"val/negated": -context.metrics["val/score"]})
'''
REGRESSION = ("-m", "-cd", "conf", "task=regression", "tracker=none")
SWEEP = (*REGRESSION, "task._target_=scripted.Scripted", "+task.seed=${seed}", "output_dir=sweep")
SWEEP += ("trainer.duration=9steps", "eval.every=9", "sweep.halving=3")


@pytest.fixture
def launcher(launcher):
    (launcher.cwd / "scripted.py").write_text(SCRIPTED)
    return launcher


def runs_in(folder):
    return [Run(file.parent) for file in sorted(folder.glob("*/run.json"))]


def endings(launcher):
    """Each job's status and step, by its scores and seed."""
    records = [run.record for run in runs_in(launcher.cwd / "sweep")]
    names = ["{scores}/{seed}".format(**x["inputs"]["config"]["task"]) for x in records]
    return {name: f"{x['status']} {x['step']}" for name, x in zip(names, records, strict=True)}


def assert_no_step_is_repeated(launcher):
    assert set(Counter((launcher.cwd / "steps.txt").read_text().splitlines()).values()) == {1}


def test_the_rungs_reach_down_to_an_eighth():
    assert rungs_of(2) == [Fraction(1, 8), Fraction(1, 4), Fraction(1, 2)]
    assert rungs_of(3) == [Fraction(1, 9), Fraction(1, 3)]
    assert rungs_of(8) == [Fraction(1, 8)]


def test_the_best_go_on_through_a_kill_and_an_extension(launcher):
    # The kill comes between a rung's checkpoint and its score.
    launcher(*SWEEP, "+task.scores=1,4,2,3", KILL_AT="3/0 3", code=-signal.SIGKILL)
    table = launcher("resume", "sweep").out
    expected = {"1/0": "pruned 1", "2/0": "pruned 1", "3/0": "pruned 3", "4/0": "finished 9"}
    assert endings(launcher) == expected
    # The scores fall as a run goes on, so by score alone the winner would be last.
    places = [table.index(f"scores-{score}") for score in (4, 3, 2, 1)]
    assert places == sorted(places)

    launcher(*SWEEP, "+task.scores=1,4,2,3,0,-1,5")
    expected |= {"0/0": "pruned 1", "-1/0": "pruned 1", "5/0": "finished 9"}
    assert endings(launcher) == expected
    assert_no_step_is_repeated(launcher)


def test_without_the_key_the_pruned_jobs_go_on_and_with_it_finished_ones_take_no_place(launcher):
    launcher(*SWEEP, "+task.scores=50,60")
    launcher("resume", "sweep", "sweep.halving=null")
    assert endings(launcher) == {"50/0": "finished 9", "60/0": "finished 9"}
    assert_no_step_is_repeated(launcher)

    plain = (*SWEEP, "output_dir=plain")
    launcher(*plain, "+task.scores=70", "sweep.halving=null")
    assert "At rung 1/3, 2 of 2" in launcher(*plain, "+task.scores=70,1").err


def test_ties_go_on_and_failures_and_nans_dont(launcher):
    scores = ("+task.scores=nan:nan,fails,2,'2.0',3", "objective.mode=min")
    launcher(*SWEEP, *scores, "--junit", "junit.xml", code=1)
    ties = {"2/0": "finished 9", "2.0/0": "finished 9"}
    assert endings(launcher) == ties | {
        "nan:nan/0": "pruned 1",
        "fails/0": "failed 0",
        "3/0": "pruned 1",
    }
    assert (launcher.cwd / "junit.xml").read_text().count("<testcase") == 5
    launcher("resume", "sweep", MENDED="1")
    assert endings(launcher)["fails/0"] == "pruned 1"


def test_the_seeds_of_a_setting_go_on_together_by_their_mean(launcher):
    own_score = ("+callbacks.n._target_=scripted.Negate", "objective={name:val/negated,mode:min}")
    launcher(*SWEEP, "+task.scores=9:0,5:6,99:nan", "seed=0,1", *own_score)
    finished = {name for name, ending in endings(launcher).items() if ending == "finished 9"}
    assert finished == {"5:6/0", "5:6/1"}


def test_a_search_learns_from_the_first_rung_and_extends(launcher):
    import optuna

    search = (*SWEEP, "+task.scores=interval(0,1)")
    launcher(*search, "sweep.trials=2")
    launcher("resume", "sweep", "sweep.trials=4")
    by_score = [x for _, x in sorted(endings(launcher).items(), reverse=True)]
    assert by_score[0] == "finished 9"
    assert by_score[2:] in (["pruned 1", "pruned 1"], ["finished 9", "pruned 1"])
    assert_no_step_is_repeated(launcher)
    journal = optuna.storages.journal.JournalFileBackend(str(launcher.cwd / "sweep/study.journal"))
    trials = optuna.load_study(study_name="sweep", storage=optuna.storages.JournalStorage(journal))
    expected = [pytest.approx(trial.params["task.scores"] / 2, 1e-4) for trial in trials.trials]
    assert [trial.value for trial in trials.trials] == expected
    assert "other settings" in launcher.refused(*search, "sweep.trials=5", "sweep.halving=null")


PLATEAU = ("scheduler=custom", "scheduler._target_=torch.optim.lr_scheduler.ReduceLROnPlateau")
PLATEAU += ("+scheduler.patience=0", "scheduler.monitor=val/mse")


@pytest.mark.parametrize(
    "job",
    [
        pytest.param(
            (
                *(*REGRESSION, "task._target_=scripted.Restless", *PLATEAU, "trainer.ema=0.5"),
                *("trainer.patience=4", "eval.every=3", "log.every=2", "optimizer.lr=0.2"),
            ),
            id="plateau-and-patience",
        ),
        pytest.param(("-m", *TINY, "tracker=none", "trainer.devices=2"), id="two-ranks"),
    ],
)
def test_a_promoted_run_has_the_bits_of_an_unbroken_one(launcher, job):
    launcher(*job, "output_dir=whole")
    launcher(*job, "output_dir=halved", "sweep.halving=3")
    (whole,), (halved,) = runs_in(launcher.cwd / "whole"), runs_in(launcher.cwd / "halved")
    assert_same_run(halved, whole)
    assert halved.record["best"] == whole.record["best"]
    assert len(halved.record["launches"]) == 3
    if "trainer.patience=4" in job:
        assert whole.record["best"]["step"] < 14 < whole.record["step"] < 40
        assert len(set(whole.series("lr").values())) > 1


def test_a_forks_rungs_are_shares_of_its_own_steps_and_a_training_loss_is_scored(launcher):
    job = (*REGRESSION[1:], "eval.every=null", "scheduler=constant", "trainer.duration=18steps")
    launcher(*job, "trainer.stop_after=9", "output_dir=source")
    fork = (*job, "fork_from=source")
    launcher("-m", *fork, "sweep.halving=3", "output_dir=sweep")
    every_step = launcher.train("log.every=1", base=fork).series("train/loss")
    (run,) = runs_in(launcher.cwd / "sweep")
    since_the_fork = sum(every_step[step] for step in (10, 11, 12)) / 3
    assert run.record["rungs"] == {"1/9": every_step[10], "1/3": pytest.approx(since_the_fork)}


def test_halving_runs_on_slurm(launcher, quick_slurm):  # noqa: F811
    result = launcher(*SWEEP, "+task.scores=1,2", "cluster=slurm", **quick_slurm)
    assert result.err.count("Submitted Slurm job") == 3
    assert endings(launcher) == {"1/0": "pruned 1", "2/0": "finished 9"}
    assert_no_step_is_repeated(launcher)
    assert "cluster.wait" in launcher.refused(
        *SWEEP, "+task.scores=1,2", "cluster=slurm", "cluster.wait=false"
    )
