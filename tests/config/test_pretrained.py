"""A learning rate stands in a YAML file, or the user gives it. A model's name never chooses it."""

import inspect

import pytest
import torch

from launcher.config.compose import Composer
from launcher.config.search_path import SearchPath
from tests.composing import COMPOSER

TIMM, TEXT = "task=classification model=timm", "task=text_classification"


def rate(overrides, composer=COMPOSER):
    return composer.compose(overrides.split(), complete=False)["optimizer"]["lr"]


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (TIMM, 1e-4),
        (f"{TIMM} optimizer=lamb", 1e-3),
        (f"{TIMM} model.pretrained=false", 1e-3),
        (f"{TIMM} optimizer.lr=1e-3", 1e-3),
        (f"{TIMM} optimizer={{lr:1e-3}}", 1e-3),
        ("model=timm", 0.01),
        ("experiment=finetune", 2e-3),
        (TEXT, 3e-3),
        (f"{TEXT} model.name=bert", 5e-5),
        (f"{TEXT} dataset=text model.name=bert", 3e-5),
        (f"{TEXT} dataset=text model.name=bert optimizer=adam", 5e-5),
    ],
)
def test_a_pretrained_option_carries_its_rate(overrides, expected):
    assert rate(overrides) == expected


def test_a_rate_inside_a_mapping_counts_only_if_it_is_the_optimizers_own():
    assert rate(f"{TIMM} ++optimizer={{lr:0.003}}") == 3e-3
    assert rate(f"{TIMM} ++optimizer={{groups:{{g:{{params:x,lr:0.003}}}}}}") == 1e-4


def test_the_name_of_a_model_has_no_say(launcher):
    for name in ("levit_128", "repvit_m1_0", "resnet50_gn", "vit_base_patch16_224"):
        shown = launcher(*TIMM.split(), f"model.name={name}", "--cfg", "job").out
        assert "  lr: 0.0001\n" in shown


@pytest.mark.parametrize("name", ["Adam", "AdamW"])
def test_a_users_model_gets_torchs_default_rate(launcher, name):
    overrides = ("-cd", "conf", "task=regression", f"optimizer={name.lower()}")
    run = launcher.train("scheduler=constant", "scheduler.warmup=0", base=overrides)
    default = inspect.signature(getattr(torch.optim, name)).parameters["lr"].default
    assert set(run.series("lr").values()) == {default}


def test_other_keys_that_refer_to_the_rate_see_the_new_one():
    assert COMPOSER.compose([*TIMM.split(), "+note=${optimizer.lr}"])["note"] == 1e-4


@pytest.mark.parametrize(
    ("group", "content"),
    [
        ("experiment", "# @package _global_\noptimizer: {lr: 0.001}"),
        ("optimizer", "{_target_: torch.optim.AdamW, lr: 0.001}"),
    ],
)
def test_a_users_file_wins_even_with_the_usual_rate(tmp_path, group, content):
    (tmp_path / group).mkdir()
    (tmp_path / group / "mine.yaml").write_text(content)
    assert rate(f"{TIMM} {group}=mine", Composer(SearchPath([f"file://{tmp_path}"]))) == 1e-3


def test_a_saved_run_keeps_its_rate_until_its_optimizer_is_switched():
    composer = Composer(saved=COMPOSER.compose([*TIMM.split(), "optimizer.lr=1e-3"]))
    assert [rate("", composer), rate("optimizer=adam", composer)] == [1e-3, 1e-4]
