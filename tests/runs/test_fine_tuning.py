"""Runs that train only some of their weights, or some at a time."""

import importlib
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from safetensors.torch import load_model as load_safetensors_model
from torch.nn import functional as F
from torch.testing import assert_close

from launcher import load_model
from tests.command import Run, assert_same_run
from tests.lora import lora_project
from trainers.checkpoint.store import Checkpoint, CheckpointStore, DamagedCheckpoint
from trainers.world import World

SMALL = ("-cd", "conf", "task=regression", "tracker=none", "trainer.duration=8steps", "log.every=1")
OWN_MODEL = (*SMALL, "~model.in_features", "~model.out_features")
TUNING = (*OWN_MODEL, "model._target_=tuning.network", "trainer.freeze=[1,2]", "checkpoint.every=1")
PLATEAU = (
    "scheduler=custom",
    "scheduler._target_=torch.optim.lr_scheduler.ReduceLROnPlateau",
    "+scheduler.patience=1",
    "+scheduler.threshold=0.9",
    "eval.every=1",
)


def test_frozen_weights_are_stored_once_and_the_run_opens_whole(launcher):
    base = (*TUNING, *PLATEAU, "amp=bf16", "amp.level=O2", "trainer.ema=0.5")
    unbroken = launcher.train(base=base, into="unbroken")
    paused = launcher.train("trainer.stop_after=4", base=base, into="paused")
    trained = load_file(paused.checkpoint() / "trained.safetensors")
    assert (trained.keys(), paused.saved_steps[-2:]) == ({"3.weight", "3.bias"}, [3, 4])
    assert sum(file.stat().st_size for file in paused.checkpoint().iterdir()) < 64 * 64 * 4

    run = Run(paused.dir.rename(launcher.cwd / "run"))
    assert json.loads(launcher("eval", "run").out)["val/mse"] == run.series("val/mse")[4]
    fork = launcher.train("fork_from=run", base=base, into="fork")
    launcher("resume", "run")
    assert_same_run(run, unbroken)
    assert len(set(run.series("lr").values())) > 2
    assert len(list(run.dir.glob("frozen/*"))) == 1
    assert_close(fork.weights, unbroken.weights, rtol=0, atol=0)

    shutil.rmtree(run.dir)
    assert_close(Checkpoint(fork.checkpoint()).read_model(), fork.weights, rtol=0, atol=0)
    start = (f"weights={fork.checkpoint()}", "trainer.duration=0steps", "seed=1")
    assert_close(launcher.train(*start, base=TUNING).weights, fork.weights, rtol=0, atol=0)


def test_weights_that_are_unfrozen_or_changed_later_are_trained_and_resumed(launcher):
    base = (*TUNING, "task._target_=tuning.Thawing", "scheduler=custom", "checkpoint.keep=null")
    base += ("optimizer=adam",)
    one = launcher.train(base=base, into="one")
    first, third, fourth = (Checkpoint(one.checkpoint(n)).read_model() for n in (1, 3, 4))
    assert torch.equal(first["0.weight"], third["0.weight"])
    # Adam's first update moves each weight by the learning rate.
    moved = (fourth["0.weight"] - third["0.weight"]).abs()
    assert moved.median() == pytest.approx(one.series("lr")[4], rel=1e-3)
    assert not torch.equal(first["task.teacher.weight"], third["task.teacher.weight"])

    base += ("trainer.devices=2", "trainer.batch_size=4", "trainer.ema=0.5")
    two = launcher.train(base=base, into="two")
    trained = Checkpoint(two.checkpoint()).read_state()["task"]
    assert_close(trained["model.0.weight"], one.weights["0.weight"])
    assert not torch.allclose(two.weights["0.weight"], one.weights["0.weight"])
    run = launcher.train("trainer.stop_after=5", base=base)
    assert_same_run(launcher.train(base=base), two)
    assert run.series("lr") == one.series("lr")
    launcher("check", "--resume", *base, "trainer.devices=1", "eval.every=null")


def test_the_frozen_file_is_checked_and_written_again(tmp_path):
    model = {"base": torch.rand(9), "late": torch.rand(9), "trained": torch.rand(1)}

    def save(step, frozen):
        store = CheckpointStore(tmp_path / "checkpoints", World(torch.device("cpu")), keep=2)
        stored = store.frozen.store(model, frozen)
        store.save(step, lambda writer: writer.write_model(model, stored), None)
        assert_close(Checkpoint(store.path(step)).read_model(), model, rtol=0, atol=0)
        return store.path(step)

    first = save(1, ["base"])
    (file,) = tmp_path.glob("frozen/*")
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(DamagedCheckpoint, match=f"{file.name} is damaged"):
        Checkpoint(first).read_model()
    save(2, ["base"])
    assert Checkpoint(first).read_model().keys() == model.keys()
    last = save(3, ["base", "late"])
    assert load_file(last / "trained.safetensors").keys() == {"trained"}
    with pytest.raises(DamagedCheckpoint, match="copy a whole run folder"):
        Checkpoint(shutil.copytree(last, tmp_path / "a/b/step-3")).read_model()
    (tmp_path / "a/b/best").symlink_to(last)
    assert Checkpoint(tmp_path / "a/b/best").read_model().keys() == model.keys()


def plain_gan(steps):
    model = importlib.import_module("tuning").players()
    generator, judge, x = model.generator, model.discriminator, torch.linspace(-1, 1, 64)[:, None]
    optimizers = [
        torch.optim.SGD(judge.parameters(), 0.1, 0.9, weight_decay=0.1),
        torch.optim.RMSprop(generator.parameters(), 0.01, eps=0.01),
    ]
    for step in range(steps):
        if step % 2:
            loss = F.softplus(-judge(generator(x))).mean()
        else:
            loss = (F.softplus(-judge(3 * x + 1)) + F.softplus(judge(generator(x).detach()))).mean()
        model.zero_grad()
        loss.backward()
        optimizers[step % 2].step()
    return model.state_dict()


def test_two_losses_in_turn_equal_a_plain_loop_and_resume(launcher, own_modules):
    base = (*OWN_MODEL, "task._target_=tuning.GAN", "model._target_=tuning.players")
    base += ("optimizer=sgd", "optimizer.lr=0.1", "optimizer.weight_decay=0.1")
    base += (
        "+optimizer.groups.g={params:generator,_target_:torch.optim.RMSprop,lr:0.01,eps:0.01}",
    )
    base += ("scheduler=constant", "scheduler.warmup=0", "amp=fp16", "amp.level=O2")
    base += ("trainer.devices=2", "trainer.accumulate=2", "trainer.batch_size=16")
    unbroken = launcher.train(base=base, into="unbroken")
    assert_close(unbroken.weights, plain_gan(8), rtol=0, atol=3e-3)
    assert list(unbroken.series("train/generator")) == [2, 4, 6, 8]
    assert set(unbroken.series("lr/g").values()) == {0.01}
    launcher.train("trainer.stop_after=3", base=base)
    assert_same_run(launcher.train(base=base), unbroken)


def test_the_lora_example_trains_its_adapter_alone_and_saves_little_else(launcher):
    base = (*lora_project(launcher.cwd), "trainer.duration=12steps", "log.every=4")
    assert len((launcher.cwd / "lora.py").read_text().splitlines()) < 100
    run = launcher.train(base=base)
    assert run.series("train/loss")[12] < run.series("train/loss")[4]
    weights = {name.removeprefix("base_model.model."): x for name, x in run.weights.items()}
    for name, pretrained in load_file(launcher.cwd / "tiny/model.safetensors").items():
        assert torch.equal(weights[name.replace("c_attn.", "c_attn.base_layer.")], pretrained)
    adapter = sum(x.nbytes for name, x in weights.items() if "lora_" in name)
    # Adam keeps two more numbers for each weight.
    assert sum(file.stat().st_size for file in run.checkpoint().iterdir()) < 2 * (3 * adapter)
    # transformers stores the tied embedding once, and so the whole run should.
    outside = [x for x in run.dir.rglob("*.safetensors") if "checkpoints" not in x.parts]
    pretrained_size = (launcher.cwd / "tiny/model.safetensors").stat().st_size
    assert sum(file.stat().st_size for file in outside) < 1.01 * pretrained_size + adapter
    model = load_model(run.dir)
    assert load_safetensors_model(model, run.dir / "model.safetensors") == (set(), [])
    assert_close(Checkpoint(run.checkpoint()).read_model(), model.state_dict(), rtol=0, atol=0)
    (run.dir / "model.safetensors").rename(launcher.cwd / "moved.safetensors")
    assert "read their frozen weights from it" in launcher.refused("eval", run.checkpoint())
    launcher("check", "--resume", *base)
