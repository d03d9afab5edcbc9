import errno
import functools
import http.server
import math
import os
import shutil
import threading
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from launcher.job.build import build_trainer
from tests.command import TINY, Command, Run, assert_same_run
from tests.composing import COMPOSER
from trainers import PartialFC
from trainers.checkpoint.store import Checkpoint, CheckpointStore, CheckpointWriter, load_newest
from trainers.errors import TrainingError
from trainers.world import World

OFTEN = ("checkpoint.every=2", "eval.every=null")


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-9] ^= 1
    path.write_bytes(content)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A finished run with all of its checkpoints. Tests only read it."""
    return Command(tmp_path_factory.mktemp("source")).train(*OFTEN, "checkpoint.keep=null")


@pytest.fixture(scope="module")
def paused(tmp_path_factory):
    return Command(tmp_path_factory.mktemp("paused")).train(*OFTEN, "trainer.stop_after=4")


def copy_of(run, folder, name="run"):
    return Run(shutil.copytree(run.dir, folder / name))


@pytest.mark.parametrize(
    ("file", "damage"),
    [
        ("head-*", flip_a_bit),
        ("state.json", flip_a_bit),
        ("model.safetensors", os.remove),
        ("state.safetensors", lambda path: os.truncate(path, 20)),
        ("manifest.json", lambda path: os.truncate(path, 20)),
    ],
)
def test_a_damaged_checkpoint_falls_back_to_the_one_before(paused, tmp_path, file, damage):
    run, world = copy_of(paused, tmp_path), World(torch.device("cpu"))
    damage(next(run.checkpoint().glob(file)))
    trainer = build_trainer(COMPOSER.compose([*TINY, *OFTEN, "tracker=none"]), world, run.dir)
    assert load_newest(trainer.store.directory, world, trainer.state.resume) == 2
    again = CheckpointStore(tmp_path / "again", world, keep=None)
    trainer.state.save(again)
    manifests = (folder / "manifest.json" for folder in (again.path(2), run.checkpoint(2)))
    assert len(set(map(Path.read_text, manifests))) == 1


def test_a_run_that_has_fallen_back_equals_an_unbroken_one(launcher, paused, source):
    run = copy_of(paused, launcher.cwd)
    flip_a_bit(next(run.checkpoint().glob("head-*")))
    assert "Falling back to step 2" in launcher.train(*OFTEN).result.err
    assert_same_run(run, source)


def test_with_every_checkpoint_damaged_nothing_is_overwritten(launcher, paused):
    run = copy_of(paused, launcher.cwd)
    for step in run.saved_steps:
        flip_a_bit(run.checkpoint(step) / "model.safetensors")
    before = run.snapshot()
    assert "model.safetensors is damaged" in launcher.refused("resume", "run")
    assert run.snapshot() == before
    shutil.rmtree(run.dir / "checkpoints")
    assert "its checkpoints are gone" in launcher.refused("resume", "run")


def test_a_full_disk_leaves_earlier_checkpoints_whole(tmp_path):
    store = CheckpointStore(tmp_path, World(torch.device("cpu")), keep=1)

    def write(writer):
        writer.write_tensors("model", {"x": torch.ones(9)})

    def write_to_full_disk(writer):
        write(writer)
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    store.save(1, write, best=None)
    with pytest.raises(TrainingError, match=r"No space left.*Free some disk space"):
        store.save(2, write_to_full_disk, best=None)
    assert [path.name for path in tmp_path.iterdir()] == ["step-1"]
    assert Checkpoint(store.path(1)).read_model()["x"].sum() == 9


def test_state_of_any_shape_survives_without_pickle(tmp_path):
    shared = torch.arange(6.0).view(2, 3)
    plain = {"nested": {1: (None, True), "$tensor": [-math.inf, 0.1 + 0.2]}}
    writer = CheckpointWriter(tmp_path)
    writer.write_tree("state", plain | {"tied": [shared, shared.T]})
    writer.write_manifest(writer.checksums)
    loaded = Checkpoint(tmp_path).read_tree("state")
    torch.testing.assert_close(loaded.pop("tied"), [shared, shared.T])
    assert loaded == plain


def test_tables_pass_through_bounded_files_and_load_in_place(tmp_path, monkeypatch):
    monkeypatch.setattr("trainers.checkpoint.store._ROW_FILE_BYTES", 2000)
    saved, loaded = (PartialFC(101, 16, rule="adam", seed=seed) for seed in (0, 1))
    saved(torch.randn(4, 16, requires_grad=True), torch.arange(4)).backward()
    saved.step(lr=0.1)
    writer, address = CheckpointWriter(tmp_path), loaded.centers.data_ptr()
    writer.write_rows("head", saved)
    writer.write_manifest(writer.checksums)
    Checkpoint(tmp_path).load_rows("head", loaded, loaded.rows())
    assert max(path.stat().st_size for path in tmp_path.glob("head-*")) < 2500
    assert loaded.centers.data_ptr() == address
    torch.testing.assert_close(loaded.rows(), saved.rows(), rtol=0, atol=0)


def test_a_fork_continues_the_state_and_prints_its_changes(launcher, source):
    source = copy_of(source, launcher.cwd, "source")
    same = launcher.train(*OFTEN, f"fork_from={source.checkpoint(2)}", into="same")
    torch.testing.assert_close(same.weights, source.weights, rtol=0, atol=0)

    changes = ("optimizer=adam", "loss=adaface", "trainer.duration=10steps", "fork_from=source")
    run = launcher.train(*OFTEN, *changes, "trainer.stop_after=8")
    assert "trainer.duration: was 6steps, now 10steps" in run.result.err
    shutil.rmtree(source.dir)
    launcher("resume", "run")
    assert list(run.series("train/loss")) == [8, 10]


def test_a_fork_takes_its_own_seed_and_kind_of_adam(launcher):
    launcher.train("optimizer=adam", "trainer.stop_after=3", into="source")
    run = launcher.train("optimizer=adam", "optimizer.amsgrad=true", "seed=7", "fork_from=source")
    assert "its state starts anew" in run.result.err
    assert Checkpoint(run.checkpoint()).read_tree("state")["task"]["head.seed"] == 7


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("dataset.num_classes=50", "centers have shape (37, 8), but this run needs (45, 8)"),
        ("model.widths=[5]", "is of another model"),
        ("trainer.duration=6steps", "is at step 6"),
    ],
)
def test_a_fork_that_cannot_fit_is_refused(launcher, source, change, message):
    fork = (f"fork_from={source.dir}", "trainer.duration=9steps")
    assert message in launcher.refused(*TINY, *fork, change)


def start_from(launcher, weights, *overrides, into="tuned", **environment):
    overrides = (f"weights={weights}", "trainer.duration=0steps", *overrides)
    return launcher.train(*overrides, into=into, **environment)


def test_the_newest_are_kept_and_weights_come_from_the_highest_step(launcher):
    often = ("checkpoint.every=1", "checkpoint.keep=3", "eval.every=null")
    source = launcher.train(*often, "trainer.duration=10steps", "amp=bf16")
    assert source.saved_steps == [8, 9, 10]
    assert {path.suffix for path in source.checkpoint().iterdir()} == {".json", ".safetensors"}
    os.utime(source.checkpoint(9))
    frozen = ("trainer.duration=1steps", "head.lr_scale=0", "head=dense")
    run = start_from(launcher, "run", "amp=bf16", "amp.level=O2")
    torch.testing.assert_close(run.weights, source.weights, rtol=0, atol=0)
    run = start_from(launcher, "run", *frozen, into="dense")
    assert torch.equal(run.rows()["centers"], source.rows()["centers"])
    other = start_from(launcher, source.checkpoint(9), "dataset.num_classes=50", into="other")
    assert "Not loaded: the head" in other.result.err
    assert torch.equal(
        other.weights["embed.weight"],
        load_file(source.checkpoint(9) / "model.safetensors")["embed.weight"],
    )


def test_weights_come_from_a_url_once(launcher, source):
    wrapped = {"state_dict": {f"module.{name}": x for name, x in source.weights.items()}}
    torch.save(wrapped, launcher.cwd / "model.pt")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=launcher.cwd)
    environment = {"TORCH_HOME": str(launcher.cwd / "cache"), "no_proxy": "127.0.0.1"}
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever).start()
        site = f"http://127.0.0.1:{server.server_port}"
        try:
            start_from(launcher, f"{site}/model.pt?x=1", into="first", **environment)
            for wrong in ("absent.pt", "mine.py"):
                failed = start_from(launcher, f"{site}/{wrong}", code=2, **environment)
                assert "could not fetch" in failed.result.err
        finally:
            server.shutdown()
    cached = start_from(launcher, f"{site}/model.pt?x=1", **environment)
    torch.testing.assert_close(cached.weights, source.weights, rtol=0, atol=0)
    assert len(list((launcher.cwd / "cache").rglob("*.p[ty]*"))) == 1


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("made",)


def test_a_weights_file_cannot_run_code(launcher):
    torch.save({"x": MakesAFolder()}, launcher.cwd / "model.pt")
    assert "could run code" in launcher.refused(*TINY, "weights=model.pt")
    assert not (launcher.cwd / "made").exists()


def test_weights_that_fit_in_part_or_not_at_all(launcher, source):
    copy_of(source, launcher.cwd)
    run = start_from(launcher, "run/model.safetensors", "model.embedding_size=6")
    assert "of another shape: embed.weight" in run.result.err
    assert "nothing in" in launcher.refused(
        *TINY, "weights=run", "model=mlp", "model.embedding_size=6"
    )
