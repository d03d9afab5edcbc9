"""The command on a GPU."""

import pytest
import torch

from tests.command import assert_same_run

pytestmark = pytest.mark.cuda
GPU = ("trainer.device=cuda", "trainer.deterministic=true", "trainer.workers=2")


@pytest.mark.parametrize("amp", ["auto", "fp16", "bf16", "fp32"])
def test_the_main_job_learns(launcher, amp):
    run = launcher.train(f"amp={amp}", "log.memory=true", "trainer.memory_fraction=0.5", base=())
    assert run.record["provenance"]["auto"]["trainer.device"] == "cuda"
    assert run.record["metrics"]["memory/reserved_mb"] > 0
    assert run.record["objective"]["value"] > 0.9


@pytest.mark.parametrize("optimizer", ["sgd", "adamw", "lamb", "novograd"])
def test_resume_is_exact_with_fused_optimizers_and_channels_last(launcher, optimizer):
    settings = (*GPU, f"optimizer={optimizer}", "amp=fp16", "amp.level=O2", "model.dropout=0.2")
    settings += ("model.widths=[4,4]",)
    launcher.train(*settings, "trainer.stop_after=3")
    assert_same_run(launcher.train(*settings), launcher.train(*settings, into="unbroken"))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_gpus_equal_one(launcher):
    settings = (*GPU, "amp=fp32", "model=mlp", "head.sample_rate=1")
    one = launcher.train(*settings, "trainer.batch_size=16", into="one")
    two = launcher.train(*settings, "trainer.devices=2")
    assert two.series("train/loss") == pytest.approx(one.series("train/loss"), rel=1e-3)
