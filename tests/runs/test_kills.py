"""Kills real processes at random moments, and expects the same bits as from an unbroken run."""

import random
import shutil
import signal
import time
from collections import Counter
from contextlib import suppress

import psutil
import pytest

from tests.command import TINY, Run, all_gone, assert_same_run, wait_until
from tests.examples import small_gpt
from tests.lora import lora_project

ANY_TASK = ("trainer.accumulate=2", "checkpoint.every=3", "eval.every=20", "log.every=2")
EVERYTHING = (
    *TINY,
    "amp=fp16",
    "amp.init_scale=65536",
    "amp.growth_interval=3",
    "loss=adaface",
    "model.dropout=0.2",
    "dataset.augment={flip:true,rotate:10,shift:0.1}",
    "trainer.workers=1",
    "head.sample_rate=0.3",
    *ANY_TASK,
)
# A wrapping optimizer, a second optimizer with its scheduler, and metrics with state.
STATEFUL = (
    "task._target_=stateful.KeepingRecognition",
    "optimizer=custom",
    "optimizer._target_=stateful.Lookahead",
)
STEPS_PER_KILL = 10


#: Each makes its files in the working folder, and gives its overrides.
JOBS = {
    "default": lambda _: EVERYTHING,
    "stateful": lambda _: (*EVERYTHING, *STATEFUL),
    "gpt": lambda folder: (*small_gpt(folder), *ANY_TASK, "trainer.workers=2"),
    "fsdp": lambda _: (*EVERYTHING, "trainer.strategy=fsdp", "optimizer=adamw", "trainer.ema=0.9"),
    "lora": lambda folder: (*lora_project(folder), *ANY_TASK),
}
#: The kills of each job and number of ranks. `make kills` runs every job on both.
QUICK = {("default", 1): 4, ("stateful", 2): 2, ("gpt", 1): 2}


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("job", JOBS)
def test_a_run_killed_again_and_again_equals_an_unbroken_one(launcher, request, job, ranks):
    if not (kills := request.config.getoption("kills")) and (job, ranks) not in QUICK:
        pytest.skip("make kills runs this")
    kills, chance = kills or QUICK[job, ranks], random.Random(ranks)
    if job == "fsdp":
        ranks *= 2  # one rank would have nothing to split
    settings = (*JOBS[job](launcher.cwd), f"trainer.devices={ranks}")
    settings += (f"trainer.duration={STEPS_PER_KILL * (kills + 2)}steps",)
    run, tally = Run(launcher.cwd / "run"), Counter()

    def saving():
        return any(run.dir.glob("checkpoints/.step-*"))

    for kill in range(kills):
        launch = launcher.start(*settings, "output_dir=run")
        moment = max(run.step, 0) + chance.randint(1, 6)
        wait_until(lambda: run.step >= moment or not launch.running)  # noqa: B023
        if not launch.running:  # on a busy machine, late kills can use up the run
            break
        processes = launch.descendants()
        if kill // 2 % 2:
            wait_until(lambda: saving() or not launch.running)  # noqa: B023
        else:
            time.sleep(chance.uniform(0, 0.02))
        number = (signal.SIGKILL, signal.SIGTERM)[kill % 2]
        in_a_save = saving()
        # As a scheduler or the out-of-memory killer would: every process, in no special order.
        for process in chance.sample(processes, len(processes)):
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)
        launch.signal(number)
        result = launch.wait()
        wait_until(lambda: all_gone(processes))  # noqa: B023
        if run.record["status"] == "finished":
            break
        assert result.code in ((143,) if number == signal.SIGTERM else (-9, 1)), result.err
        tally[f"{number.name} in a {'save' if in_a_save else 'step'}"] += 1

    assert tally.total() >= kills / 2
    for folder in ("run", "unbroken"):  # these last longer the more kills there are
        launcher(*settings, f"output_dir={folder}", timeout=max(180, STEPS_PER_KILL * kills))
    assert_same_run(run, Run(launcher.cwd / "unbroken"))
    assert ("amp=fp16" in settings) == any(run.series("train/skipped").values())
    print(f"\n{job}, {ranks} rank(s), {run.record['step']} steps, equal after {dict(tally)}")


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_run_that_restarts_itself_again_and_again_equals_an_unbroken_one(
    launcher, request, ranks
):
    if not (kills := request.config.getoption("kills")):
        pytest.skip("make kills runs this")
    settings = (*EVERYTHING, f"trainer.devices={ranks}")
    settings += (f"trainer.duration={STEPS_PER_KILL * (kills + 2)}steps",)
    healing = (f"trainer.restarts={kills}", "trainer.timeout=5s")
    launch, run = launcher.start(*settings, *healing, "output_dir=run"), Run(launcher.cwd / "run")
    chance, tally = random.Random(ranks), Counter()

    def has_restarted(times):
        return run.step >= 0 and len(run.record["restarts"]) == times

    for kill in range(kills):
        wait_until(lambda: has_restarted(kill) or not launch.running)  # noqa: B023
        moment = run.step + chance.randint(1, 6)
        wait_until(lambda: run.step >= moment or not launch.running)  # noqa: B023
        if not launch.running:  # on a busy machine, late kills can use up the run
            break
        (agent,) = psutil.Process(launch.pid).children()
        victim = chance.choice(agent.children())
        if kill % 5 != 1:
            victim.kill()
        elif ranks > 1:
            victim.suspend()
        else:  # a job whose only rank is suspended counts as paused
            min(victim.children(), key=psutil.Process.create_time).suspend()
        tally["hang" if kill % 5 == 1 else "SIGKILL"] += 1

    result = launch.wait(max(180, STEPS_PER_KILL * kills))
    assert result.code == 0, result.err
    causes = [restart["cause"] for restart in run.record["restarts"]]
    assert (len(causes), tally.total() >= kills / 2) == (tally.total(), True)
    assert sum("suspended in" in cause for cause in causes) == tally["hang"]
    launcher(*settings, "output_dir=unbroken", timeout=max(180, STEPS_PER_KILL * kills))
    assert_same_run(run, Run(launcher.cwd / "unbroken"))
    print(f"\nrestarts, {ranks} rank(s), {run.record['step']} steps, equal after {dict(tally)}")


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("loses_folder", [False, True])
def test_a_kill_during_a_background_save_loses_nothing(launcher, request, ranks, loses_folder):
    """With `loses_folder`, the machine is gone too, and only the copy in `remote_dir` is left."""
    if not (kills := request.config.getoption("kills")):
        pytest.skip("make kills runs this")
    kills, chance = max(2, kills // 5), random.Random(ranks)
    settings = (*EVERYTHING, "model._target_=disks.OnBadDisk", f"trainer.devices={ranks}")
    settings += (f"trainer.duration={2 * STEPS_PER_KILL * (kills + 2)}steps",)
    run, copy = Run(launcher.cwd / "run"), Run(launcher.cwd / "copy")
    command = (*settings, "output_dir=run", *[f"remote_dir={copy.dir.as_uri()}"] * loses_folder)
    kept = copy if loses_folder else run

    def whole():
        return [int(x.parent.name[5:]) for x in kept.dir.glob("checkpoints/step-*/manifest.json")]

    for _ in range(kills):
        earlier = max(whole(), default=0)
        stuck = 3 * (earlier // 3 + chance.randint(2, 4))  # this checkpoint never becomes whole
        launch = launcher.start(
            *command, DISK="stuck", DISK_STEP=str(stuck), DISK_RANK=str(chance.randrange(ranks))
        )
        wait_until(lambda: max(whole(), default=0) > earlier)  # noqa: B023
        wait_until(lambda: run.step > stuck)  # noqa: B023
        assert (run.dir / f"checkpoints/.step-{stuck}.partial").is_dir()
        newest, processes = max(whole()), launch.descendants()
        launch.signal(signal.SIGKILL, whole_group=True)
        wait_until(lambda: all_gone(processes))  # noqa: B023
        assert newest <= max(whole()) < stuck
        if loses_folder:
            shutil.rmtree(run.dir)

    launcher(*command, timeout=600)
    unbroken = launcher.train(base=settings, into="unbroken")
    assert_same_run(run, unbroken)
    assert_same_run(kept, unbroken)
    starts = [launch["step"] for launch in run.record["launches"]]
    assert len(set(starts)) == kills + 1
    print(f"\n{ranks} rank(s), {loses_folder=}: equal after resuming from steps {starts[1:]}")
