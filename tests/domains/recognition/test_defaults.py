"""What a run on real data does when nothing is asked for."""

import json

import numpy as np
import pytest
import torch

from launcher.job.tasks import build_task
from tests.command import Run
from tests.composing import COMPOSER
from tests.domains.images.formats import noise, write_files
from trainers.data.holdout import hold_out_samples
from trainers.domains.recognition.models import IResNet18

SMALL = ("dataset.image_size=8", "model.widths=[4]", "model.embedding_size=8", "trainer.device=cpu")


def test_a_long_list_is_covered_and_little_of_it_held_out(launcher):
    lines = "".join(f"a.jpg {number // 50}\n" for number in range(200_000))
    write_files(launcher.cwd / "data", {"a.jpg": noise(0), "label.txt": lines.encode()})
    data = ("dataset=image_list", "dataset.path=data", "eval.every=null", "trainer.stop_after=1")
    launcher(*data, *SMALL, "trainer.batch_size=50", "tracker=none", "output_dir=run")
    timeline = Run(launcher.cwd / "run").record["timeline"]
    held = len(json.loads((launcher.cwd / "run/holdout.json").read_text())["held_out"])
    assert 5000 <= 50 * held <= 10_000
    expected = {"global_batch": 50, "epoch_steps": 4000 - held, "total_steps": 20 * (4000 - held)}
    assert {key: timeline[key] for key in expected} == expected


def test_auto_holds_out_a_tenth_up_to_a_limit_and_a_share_is_taken_as_given():
    def held(samples, share):
        return hold_out_samples(np.arange(samples) % 4, None, str, share).held

    assert np.array_equal(held(1000, "auto"), held(1000, 0.1))
    assert (len(held(300_000, "auto")), len(held(300_000, 0.1))) == (10_000, 30_000)


def test_images_are_mirrored_only_on_request(launcher):
    write_files(launcher.cwd / "data", {f"{n % 4}/{n}.jpg": noise(n) for n in range(8)})
    settings = ("dataset=image_folder", f"dataset.path={launcher.cwd}/data", *SMALL)
    assert build_task(COMPOSER.compose(settings), None).graph().about["flip"] is False
    short = ("trainer.batch_size=2", "trainer.duration=0steps", "tracker=none", "eval.every=null")
    launcher.train("dataset.augment.flip=true", *short, base=settings)
    launcher("export", "run", "--out", "model.safetensors")
    content = (launcher.cwd / "model.safetensors").read_bytes()
    header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
    assert json.loads(header["__metadata__"]["flip"]) is True


def test_the_face_and_photo_recipes_hold_the_published_settings():
    def config(recipe):
        return COMPOSER.compose([f"experiment={recipe}", "dataset.path=/ms1m"], complete=False)

    recipes = {name: config(name) for name in ("ms1mv3_r50", "glint360k_r100", "finetune")}
    assert all(recipe["dataset"]["augment"]["flip"] for recipe in recipes.values())
    # From PLSC's configs/ms1mv3_r50.py, at commit 38c93fb.
    trainer, scheduler = (recipes["ms1mv3_r50"][part] for part in ("trainer", "scheduler"))
    batch = trainer["batch_size"] * trainer["devices"]
    assert (batch, trainer["duration"]) == (1024, "25epochs")
    assert recipes["ms1mv3_r50"]["optimizer"]["lr"] * batch / scheduler["reference_batch"] == 0.2
    assert str(scheduler["warmup"]) in ("0", "0steps")
    assert scheduler["boundaries"] == ["10epochs", "16epochs", "22epochs"]
    plsc = recipes["ms1mv3_r50"]
    assert plsc["eval"]["targets"] == [f"/ms1m/{n}.bin" for n in ("lfw", "cfp_fp", "agedb_30")]
    assert (plsc["loss"]["scale"], plsc["loss"]["margin"]) == (64, 0.5)
    trial = COMPOSER.compose(["experiment=glint360k_r100", "dataset=synthetic"])
    assert (trial["eval"]["targets"], trial["loss"]["margin"]) == ([], 0.4)


def test_iresnets_convolutions_start_as_arcface_torchs_do():
    torch.manual_seed(0)
    for module in IResNet18((3, 16, 16), 8, 0.0, False).modules():
        if isinstance(module, torch.nn.Conv2d):
            assert module.weight.std().item() == pytest.approx(0.1, rel=0.06)
