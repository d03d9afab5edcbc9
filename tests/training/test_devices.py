"""Whole steps of every task on the stand-in for a GPU, which refuses what CUDA would."""

import re
from contextlib import closing
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from launcher.config.schema import OPTIONS
from launcher.job.build import build_trainer
from tests.composing import COMPOSER
from tests.fake_cuda import FakeCuda
from trainers.domains.text.task import TextTask
from trainers.evaluation import Evaluator
from trainers.optim.optimizers import OptimizerFactory
from trainers.parallel import broadcast_buffers
from trainers.world import World

IMAGES = "dataset.num_classes=20 dataset.samples_per_class=4 dataset.image_size=16"
SMALL = {
    "recognition": f"{IMAGES} model.widths=[4]",
    "classification": f"{IMAGES} model.widths=[4]",
    "text_classification": "dataset.num_samples=20",
    # It must abstain, since the span that the stand-in gives is outside the passage.
    "question_answering": "dataset.num_samples=20 task.no_answer_threshold=-1",
    "masked_lm": "dataset.num_samples=20",
    "speech": "dataset.num_samples=20 model.widths=[4,4] model.kernels=[3,3] model.repeats=1",
    "forecasting": "dataset.num_samples=20",
}
CASES = [
    f"task={task} amp={amp} {SMALL[task]}"
    for task in OPTIONS["task"]
    for amp in ("fp32", "bf16", "fp16 amp.level=O2")
]
CASES += [
    f"{IMAGES} amp=bf16 model=iresnet18 model.checkpointing=true loss=adaface optimizer=adamw",
    f"{IMAGES} amp=fp16 model=mobilefacenet head=dense optimizer=lamb",
    f"{IMAGES} amp=bf16 task=classification model=timm model.name=test_vit model.pretrained=false",
    f"{SMALL['recognition']} amp=fp16 amp.force_fp32=[embed] trainer.accumulate=2",
    "task=forecasting model=nlinear trainer.clip_norm=0.1",
]


@pytest.fixture(autouse=True)
def _ctc_for_meta(monkeypatch):
    def ctc_loss(log_probs, tokens, frame_counts, token_counts, **_):
        assert tokens.device == log_probs.device
        assert (frame_counts.is_cpu, token_counts.is_cpu) == (True, True)
        return log_probs.sum(dim=(0, 2))

    monkeypatch.setattr(F, "ctc_loss", ctc_loss)


def build(choices, gpu, folder):
    config = COMPOSER.compose([*choices.split(), "trainer.batch_size=4", "trainer.workers=0"])
    return build_trainer(config, World(gpu.device), folder)


def take_step(trainer):
    with closing(trainer.loader.steps(trainer.task.train_data, 0, 1)) as steps:
        return trainer.stepper.step(0, next(steps))


@pytest.mark.parametrize("choices", CASES, ids=lambda case: re.sub(r"dataset\S+ ?", "", case))
def test_a_step_waits_for_the_device_once_and_validation_runs_on_it(choices, tmp_path):
    with FakeCuda() as gpu:
        trainer = build(choices, gpu, tmp_path)
        gpu.reset()
        assert take_step(trainer).applied
        # transformers reads the attention mask, to see whether it can do without.
        mask = ["_local_scalar_dense"] * isinstance(trainer.task, TextTask)
        assert gpu.waits == [*mask, "copy to the host"]

        loader = replace(trainer.loader, batch_size=1000)
        evaluator = Evaluator(trainer.task, loader, trainer.stepper.precision)
        assert trainer.settings.objective.name in evaluator.scores("val")


def test_a_transposed_buffer_is_broadcast_in_a_layout_that_nccl_takes():
    with FakeCuda(ranks=2) as gpu:
        module = nn.Module()
        module.register_buffer("projection", torch.empty(3, 4, device=gpu.device).T)
        broadcast_buffers(module, World(gpu.device, 0, 2))
    assert gpu.collectives == ["broadcast_"]


def test_sgd_is_not_fused_since_that_kernel_refuses_sparse_gradients(monkeypatch):
    monkeypatch.setattr(nn.Parameter, "is_cuda", True, raising=False)
    optimizer = OptimizerFactory(partial(torch.optim.SGD, lr=1))
    table = nn.Embedding(3, 2, sparse=True)
    assert not optimizer([{"params": [table.weight]}]).defaults["fused"]
