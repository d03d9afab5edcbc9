"""No key is accepted and ignored: under each option that has it, another value trains otherwise."""

import copy
import re
from contextlib import closing
from functools import cache
from pathlib import Path

import pytest
import torch

from launcher.config.built_in import option_defaults
from launcher.config.schema import COMPONENTS, OPTIONS, SETTINGS
from launcher.config.tree import leaves, select
from launcher.job import build
from tests.composing import COMPOSER, task_for
from trainers.protocols import sharded_modules
from trainers.world import World

SMALL = {
    "trainer.duration": "6steps",
    "trainer.batch_size": 4,
    "dataset.num_classes": 21,
    "dataset.samples_per_class": 3,
    "dataset.num_samples": 300,
    "dataset.image_size": 8,
    "scheduler.warmup": 1,
}
#: What else a key needs, to matter within a few steps.
NEEDS = {
    "dataset.fold": "dataset.folds=5",
    "amp.backoff": "amp.init_scale=1e7",
    "amp.growth_factor": "amp.growth_interval=1",
    "amp.max_scale": "amp.growth_interval=1",
    "amp.dynamic": "amp.growth_interval=1",
    "optimizer.amsgrad": "optimizer.betas=[0.5,0.1]",
    "optimizer.no_decay": "optimizer.weight_decay=0.1",
    "scheduler=exponential": "scheduler.every=2",
    "scheduler=constant scheduler.min_lr": "scheduler.start_step=4",
    "scheduler=inverse_sqrt scheduler.min_lr": "scheduler.start_step=4",
    "dataset.augment.freq_width": "dataset.augment.freq_masks=2",
    "dataset.augment.time_width": "dataset.augment.time_masks=2",
    "model=timm": "model.name=test_resnet model.pretrained=false",
}
#: Another value, where half of the default is none.
OTHER = {
    "amp.force_fp32": "[embed]",
    "amp.max_scale": "2048",
    "amp.growth_factor": "3",
    "amp.growth_interval": "1",
    "amp.backoff_interval": "2",
    "optimizer.betas": "[0.7,0.7]",
    "optimizer.eps": "0.1",
    "optimizer.adamw.betas": "[0.7,0.7]",
    "optimizer.adamw.eps": "0.1",
    "optimizer.adjust_lr_fn": "original",
    "optimizer.no_decay": "[*weight]",
    "scheduler.warmup": "3",
    "scheduler.hold": "2",
    "scheduler.every": "1",
    "scheduler.min_lr": "0.009",
    "scheduler.boundaries": "[2]",
    "scheduler.start_step": "1",
    "scheduler.d_model": "64",
    "scheduler.reference_batch": "512",
    "head.dtype": "bf16",
    "head.momentum": "0",
    "head.rule": "adam",
    "head.sample_rate": "1",
    "head.weight_decay": "0.5",
    "loss.margin": "1.2",
    "dataset.channels": "1",
    "dataset.augment.freq_masks": "2",
    "dataset.augment.time_masks": "2",
    "dataset.holdout": "0.3",
    "dataset.folds": "3",
    "dataset.fold": "1",
    "dataset.samples_per_class": "4",
    "model.embedding_size": "5",
    "model.blocks": "2",
    "model.widths": "[6,6,6]",
    "model.kernels": "[3,3,3]",
    "model.moving_average": "3",
}
#: Keys that leave a short run's numbers alone, or need files. They are tested with their features.
ELSEWHERE = {
    "amp.force_half",
    "amp.level",
    "dataset.date_format",
    "dataset.decimal",
    "dataset.transform",
    "head.backend",
    "head.workspace_mb",
    "model.checkpointing",
    "model.config",
    "model.lower_case",
    "model.name",
    "model.pretrained",
    "model.stage",
    "model.tokenizer",
    "task.group_by_length",
    "task.max_answer_tokens",
    "task.max_tokens",
    "task.no_answer_threshold",
    "task.stride",
}
#: Options that differ from a walked one only in size or defaults, or that need files.
NOT_WALKED = {
    *("iresnet34", "iresnet50", "iresnet100", "quartznet15x5", "custom", "auto"),
    *(name for name in OPTIONS["dataset"] if "path" in option_defaults("dataset", name)),
}
CASES = [
    (f"{group}={option}", key)
    for group in COMPONENTS
    for option in OPTIONS[group]
    for key, _ in leaves({group: option_defaults(group, option)})
    if option not in NOT_WALKED and key in SETTINGS and key not in ELSEWHERE
]


@cache
def small_config(choice, needs):
    choices = [*task_for(*choice.split("=")), choice]
    present = dict(leaves(COMPOSER.compose(choices)))
    return (*choices, *(f"{k}={v}" for k, v in SMALL.items() if k in present), *needs.split())


@cache
def composed(overrides):
    return COMPOSER.compose([*overrides, "tracker=none"])


@cache
def outcome(overrides):
    config = copy.deepcopy(composed(overrides))
    trainer = build.build_trainer(config, World(torch.device("cpu")), Path())
    stepper, data, seen = trainer.stepper, trainer.task.train_data, []
    steps = (
        6
        if re.search("optimizer|amp|loss|head", overrides[0])
        else 0
        if "scheduler" in overrides[0]
        else 1
    )
    for step in range(6):
        stepper.scheduler.apply(step)
        seen.append(stepper.optimizers.logged_rates())
    with closing(trainer.loader.steps(data, 0, steps)) as loaded:
        for step, batches in enumerate(loaded):
            result = stepper.step(step, batches)
            seen.append((result.means, stepper.precision.scale))
    seen += [head.centers.sum().item() for head in sharded_modules(trainer.task).values()]
    return repr((len(data), seen))


@pytest.mark.parametrize(("choice", "key"), CASES)
def test_another_value_trains_otherwise(choice, key):
    needs = " ".join(extra for part, extra in NEEDS.items() if part in f"{choice} {key}")
    base = small_config(choice, needs)
    value = select(composed(base), key)
    if key in OTHER:
        other = OTHER[key]
    elif isinstance(value, bool):
        other = not value
    else:
        other = value // 2 + 2 if isinstance(value, int) else value / 2 if value else 0.3
    assert outcome((*base, f"{key}={other}")) != outcome(base)


@pytest.mark.parametrize("choice", dict(CASES))
def test_equal_settings_train_alike(choice):
    """The control for the test above, which would pass for any key if outcomes varied by chance."""
    base = small_config(choice, " ".join(extra for part, extra in NEEDS.items() if part == choice))
    assert outcome((*base, "name=other")) == outcome(base)


@pytest.mark.parametrize("on", [False, True])
def test_the_settings_for_cuda_reach_torch(on, monkeypatch):
    calls, model, cuda = [], torch.nn.Conv2d(3, 3, 3), torch.device("cuda", 0)
    monkeypatch.setattr(torch.cuda, "set_per_process_memory_fraction", lambda *x: calls.append(x))
    monkeypatch.setattr(torch, "use_deterministic_algorithms", calls.append)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":16:8")
    given = [f"trainer.channels_last={on}", f"trainer.deterministic={on}"]
    settings = COMPOSER.compose(given + ["trainer.memory_fraction=0.5"] * on)["trainer"]
    build._set_up_torch(settings, cuda)
    build.choose_memory_format(model, settings, cuda)
    assert (calls, torch.backends.cudnn.benchmark) == ([True, (0.5, cuda)] * on, not on)
    assert model.weight.is_contiguous(memory_format=torch.channels_last) == on


def test_the_objectives_mode_picks_the_best(launcher):
    base = ("-cd", "conf", "task=regression", "trainer.duration=3steps", "eval.every=1")
    run = launcher.train("objective.mode=max", "trainer.patience=5", base=base, SCORES="0 2 9 4")
    assert run.record["objective"] == {"name": "val/mse", "mode": "max", "value": 9}
