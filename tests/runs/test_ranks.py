"""Several processes, over gloo on loopback."""

import json
import os
import signal
import socket
from pathlib import Path

import pytest
import torch

from tests.command import TINY, Command, Run, _context, all_gone, assert_same_run, wait_until

# Drawing a tracker's pictures takes longer than the training.
SMALL = (*TINY, "tracker=none")
FAULTY = ("-cd", "conf", "model=faulty", "trainer.devices=2", "tracker=none")
ENDLESS = (*SMALL, "trainer.duration=1e6steps", "eval.every=null", "output_dir=run")


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"127.0.0.1:{server.getsockname()[1]}"


@pytest.mark.parametrize(
    "settings",
    [
        "head.sample_rate=1",  # 37 classes, which 2 doesn't divide
        "head.sample_rate=1 dataset.num_classes=2000 loss=adaface",
        "head=dense trainer.clip_norm=1",
    ],
)
def test_ranks_and_accumulation_equal_one_big_batch(launcher, settings):
    common = (
        "model=mlp",
        "model.widths=[16]",
        "optimizer.lr=0.01",
        "tracker=none",
        *settings.split(),
    )
    whole = launcher.train(*common, "trainer.batch_size=32", into="whole")
    for name, split in {
        "ranks": ("trainer.batch_size=16", "trainer.devices=2"),
        "accumulated": ("trainer.batch_size=8", "trainer.accumulate=4"),
    }.items():
        run = launcher.train(*common, *split, into=name)
        for series in ("train/loss", "train/grad_norm", "val/auc"):
            assert run.series(series) == pytest.approx(whole.series(series), rel=2e-4)
        torch.testing.assert_close(run.weights, whole.weights, atol=1e-4, rtol=1e-4)
        centers = (each.rows()["centers"] for each in (run, whole))
        torch.testing.assert_close(*centers, atol=1e-4, rtol=1e-4)


def test_a_shard_with_no_positives_equals_one_rank(launcher):
    # Labels 0 to 3 of 6 classes: the third shard never holds one.
    base = ("-cd", "conf", "dataset=points", "dataset.size=4", "model=mlp", *TINY[3:])
    common = ("head.sample_rate=1", "optimizer.lr=0.001", "tracker=none")
    whole = launcher.train(*common, "trainer.batch_size=3", base=base, into="whole")
    run = launcher.train(*common, "trainer.batch_size=1", "trainer.devices=3", base=base)
    assert run.series("train/loss") == pytest.approx(whole.series("train/loss"), rel=1e-4)
    torch.testing.assert_close(run.rows()["centers"], whole.rows()["centers"], atol=1e-4, rtol=0)


def test_evaluation_counts_each_sample_once(launcher):
    base = ("-cd", "conf", "task=regression", "trainer.duration=0steps", "trainer.batch_size=12")
    base += ("tracker=none",)
    one = launcher.train(base=base, into="one").record["metrics"]
    # 23 samples make two batches, so the third rank has none.
    assert launcher.train("trainer.devices=3", base=base).record["metrics"] == one
    assert one["val/count"] == 23


def test_three_ranks_resume_bit_for_bit(launcher):
    settings = ("trainer.devices=3", "model.dropout=0.1", "log.ranks=[0,2]", "tracker=none")
    launcher.train(*settings, "trainer.stop_after=3")
    run = launcher.train(*settings)
    assert_same_run(run, launcher.train(*settings, into="unbroken"))
    assert "[rank 2] epoch" in run.result.err
    assert "[rank 1]" not in run.result.err
    assert "warning" not in run.result.err.lower()


def test_an_overflow_on_one_rank_is_skipped_by_all(launcher):
    settings = ("amp=fp16", "amp.init_scale=4", "log.every=1", "checkpoint.keep=null")
    launcher.train(*FAULTY, *settings, "trainer.stop_after=2")
    fault = {"FAULT": "infinite", "FAULT_RANK": "1", "FAULT_AT": "1-1"}
    run = launcher.train(*FAULTY, *settings, "trainer.stop_after=3", **fault)
    torch.testing.assert_close(run.rows(3), run.rows(2), rtol=0, atol=0)
    models = [(run.checkpoint(step) / "model.safetensors").read_bytes() for step in (2, 3)]
    assert models[0] == models[1]
    launcher.train(*FAULTY, *settings)
    assert list(run.series("train/skipped").values()) == [0, 0, 1, 0, 0, 0]
    assert list(run.series("amp/scale").values()) == [4, 4, 2, 2, 2, 2]
    assert all(table.isfinite().all() for table in run.rows().values())


def test_resuming_on_2_then_3_then_1_ranks_keeps_every_center(launcher):
    common = ("model=mlp", "head.sample_rate=1", "optimizer=adam", "trainer.duration=9steps")
    common += ("tracker=none",)
    whole = launcher.train(*common, "trainer.batch_size=12", into="whole")
    for ranks, stop in ((2, 3), (3, 6), (1, "null")):
        sizes = (f"trainer.devices={ranks}", f"trainer.batch_size={12 // ranks}")
        run = launcher.train(*common, *sizes, f"trainer.stop_after={stop}")
    assert run.series("train/loss") == pytest.approx(whole.series("train/loss"), rel=1e-3)
    torch.testing.assert_close(run.rows(), whole.rows(), atol=1e-4, rtol=1e-2)


def test_fewer_devices_keep_the_global_batch_the_schedule_and_the_centers(launcher):
    settings = ("head.lr_scale=0", "trainer.duration=96samples", "log.every=1", "scheduler=linear")
    settings += ("tracker=none",)
    run = launcher.train(*settings, "trainer.devices=2", "trainer.stop_after=3")
    centers, before = run.rows()["centers"], run.snapshot()
    refusal = launcher.refused("resume", "run", "trainer.devices=3")
    assert "Use 2 device(s) in all, with trainer.batch_size=8 trainer.accumulate=1" in refusal
    assert run.snapshot() == before
    result = launcher("resume", "run", "trainer.devices=1", "trainer.stop_after=5")
    assert "trainer.accumulate is now 2" in result.err
    # With the settings of that launch again, as when Slurm requeues it.
    assert "already past" in launcher.train(*settings, "trainer.stop_after=1").result.err
    assert list(run.series("lr").values()) == pytest.approx([0.01 * (1 - t / 6) for t in range(6)])
    assert run.record["samples"] == 96
    assert torch.equal(run.rows()["centers"], centers)


def test_a_signal_to_one_rank_saves_on_all(launcher):
    run = launcher.train(*FAULTY, FAULT="SIGUSR1", FAULT_RANK="1", FAULT_AT="4-4", code=138)
    assert (run.record["status"], run.saved_steps[-1]) == ("interrupted", 4)


@pytest.mark.parametrize(
    ("fault", "rank", "cause"),
    [
        ("raise", "1", "Rank 1: KeyError: 'planted'"),
        ("SIGKILL", "1", "Rank 1 was killed by SIGKILL"),
        ("SIGKILL", "0", "Rank 0 was killed by SIGKILL"),
    ],
)
def test_a_dead_rank_ends_the_job_with_its_own_error(launcher, fault, rank, cause):
    run = launcher.train(*FAULTY, FAULT=fault, FAULT_RANK=rank, code=1)
    assert run.record["error"].startswith(cause)
    assert f"error: {cause}" in run.result.err
    assert "Connection" not in run.result.err


def test_a_dead_rank_ends_one_that_is_stuck(launcher):
    launch = launcher.start(*ENDLESS, *FAULTY, FAULT="hang")
    wait_until(lambda: Run(launcher.cwd / "run").step >= 2)
    processes = launch.descendants()
    max(processes, key=lambda process: (process.create_time(), process.pid)).kill()
    # The elastic agent alone would wait 30 seconds.
    assert launch.wait(timeout=20).code == 1
    wait_until(lambda: all_gone(processes))


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_killing_the_parent_leaves_no_process(launcher, number):
    launch = launcher.start(*ENDLESS, "trainer.devices=2", "trainer.workers=1")
    wait_until(lambda: Run(launcher.cwd / "run").step >= 2)
    processes = launch.descendants()
    assert len(processes) >= 5
    launch.signal(number)
    assert launch.wait().code == (143 if number == signal.SIGTERM else -9)
    wait_until(lambda: all_gone(processes), timeout=20)


@pytest.mark.slow
def test_where_there_may_be_gpus_ranks_can_still_use_cuda(launcher):
    base = ("-cd", "conf", "task=regression", "model=moody", "trainer.devices=2", "tracker=none")
    run = launcher.train(base=base, CUDA_VISIBLE_DEVICES="98,99")
    assert run.record["status"] == "finished"
    assert "warning" not in run.result.err.lower()


def test_nodes_with_different_settings_are_refused(launcher):
    nodes = ("trainer.nodes=2", f"trainer.rendezvous={free_address()}")
    launches = [launcher.start(*TINY, *nodes, f"seed={n}") for n in (0, 1)]
    for result in (launch.wait() for launch in launches):
        assert (result.code, "seed: was" in result.err) == (2, True), result.err


@pytest.fixture(scope="module")
def on_one_node(tmp_path_factory):
    return Command(tmp_path_factory.mktemp("one-node")).train("trainer.devices=2", base=SMALL)


def test_two_nodes_share_one_dated_folder(launcher, on_one_node):
    nodes = ("trainer.nodes=2", f"trainer.rendezvous={free_address()}")
    launches = [launcher.start(*TINY, *nodes) for _ in range(2)]
    results = [launch.wait() for launch in launches]
    assert [result.code for result in results] == [0, 0], [result.err for result in results]
    (folder,) = launcher.cwd.glob("outputs/*/*")
    assert_same_run(Run(folder), on_one_node)


def torchrun(cwd, arguments):
    """Its ranks are new interpreters, but the agent needn't import torch again."""
    from torch.distributed.run import main

    os.chdir(cwd)
    os.dup2(os.open("printed", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 1)
    main(arguments)


@pytest.mark.slow
def test_two_torchrun_agents_train_as_two_nodes(launcher, on_one_node):
    host, port = free_address().split(":")
    flags = ["--nnodes=2", "--nproc-per-node=1", f"--master-addr={host}", f"--master-port={port}"]
    commands = ([*flags, f"--node-rank={node}", "-m", "launcher", *SMALL] for node in range(2))
    agents = [_context.Process(target=torchrun, args=(launcher.cwd, x)) for x in commands]
    try:
        for agent in agents:
            agent.start()
        wait_until(lambda: not any(agent.is_alive() for agent in agents), timeout=180)
    finally:
        for agent in agents:
            agent.terminate()
    assert [agent.exitcode for agent in agents] == [0, 0]
    folder = Path(json.loads((launcher.cwd / "printed").read_text())["dir"])
    assert list(launcher.cwd.glob("outputs/*/*")) == [folder]
    assert_same_run(Run(folder), on_one_node)
