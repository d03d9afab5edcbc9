import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from launcher.config.schema import SETTINGS
from launcher.errors import ConfigError
from tests.composing import COMPOSER


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("sed=1", "sed: no such key. Did you mean seed?"),
        ("+sed=1", "sed: no such key. Did you mean seed?"),
        ("++sed=1", "Did you mean seed?"),
        ("+optimizer.momentun=0.8", "Did you mean optimizer.momentum?"),
        ("+optimizer.typo=1", "optimizer.typo: no such key. optimizer has lr, momentum"),
        ("lr=0.1", "Did you mean optimizer.lr?"),
        ("optimiser.lr=0.1", "Did you mean optimizer.lr?"),
        ("optimiser=adam", "Did you mean optimizer?"),
        ("+tracker.tensorboard.x=1", "tracker.tensorboard.x: no such key"),
        ("optimizer=adamw optimizer.momentum=0.8", "It belongs to optimizer=sgd or muon."),
        ("amp=bf16 amp.init_scale=8", "It belongs to amp=auto or fp16."),
        ("head=dense head.sample_rate=0.5", "head=dense has no such key"),
        ("optimizer=adamww optimizer.betas=[0.9,0.9]", "Did you mean adamw?"),
        ("amp=false", "Did you mean fp32?"),
        ("amp=null", "Did you mean fp32?"),
        ("optimizer=sgd,adam", "Add -m"),
        ("optimizer=[sgd,adam]", "a run has one optimizer"),
        ("optimizer.lr=0.1,0.2", "Add -m"),
        ("optimizer.lr=-1", "optimizer.lr: expected a number above 0, got -1."),
        ("optimizer.lr=nan", "expected a number above 0"),
        ("optimizer.lr=inf", "expected a number above 0"),
        ("optimizer.lr=fast", "expected a number above 0, got fast."),
        ("optimizer.lr=true", "expected a number above 0"),
        ("optimizer.lr={a:1}", "expected a number above 0"),
        ("optimizer=adam optimizer.betas=[0.9]", "expected a list of 2"),
        ("head.sample_rate=0", "head.sample_rate: expected a number above 0, up to 1"),
        ("head.sample_rate=5", "head.sample_rate: expected a number above 0, up to 1"),
        ("trainer.batch_size=1.5", "expected a whole number"),
        ("trainer.device=cdua", "Did you mean cuda?"),
        ("trainer.duration=100", "a length with its unit"),
        ("trainer.duration=10%", "a length with its unit"),
        ("scheduler.warmup=5min", "scheduler.warmup: expected a duration"),
        ("log.every=0", "log.every: expected a duration above 0"),
        ("trainer=fast", "this is a section"),
        ("dataset.augment=false", "this is a section"),
        ("~optimizer.lr", "can't be removed"),
        ("~task", "can't be removed"),
        ("head=null", "no such option"),
        ("+cluster.time=1h", "add cluster=slurm"),
        ("hydra.sweep.dri=x", "Did you mean hydra.sweep.dir?"),
        ("seed", "expected KEY=VALUE"),
        ("name=${nothing}", "name: can't resolve ${nothing}"),
        ("+lr=0.1", "lr: no such key. Did you mean optimizer.lr?"),
        ("+nmae=a", "Did you mean name?"),
        ("+trainer={batchsize:3}", "Did you mean trainer.batch_size?"),
        ("task=classification head=dense", "task=classification has no head"),
        ("task=classification head.sample_rate=1", "this task has no head"),
        ("dataset=image_folder", "dataset.path: a value is required"),
        ("dataset=image_folder dataset.path=nowhere", "nowhere does not exist"),
        ("cluster.partition=gpu", "add cluster=slurm"),
        ("tracker.wandb.entity=me", "add tracker=wandb"),
        ("cluster=slurm cluster.time=120", "expected a time such as 30min"),
        ("dataset.num_classes=null", "expected a whole number, 2 or more"),
        ("eval.images=.", "give the pairs.txt"),
        ("weights=. fork_from=.", "only one of the two"),
        ("log.ranks=[0,1]", "this run has ranks 0 to 0"),
        ("trainer.patience=2 eval.every=null", "early stopping needs validation"),
        ("trainer.rendezvous=host", "expected HOST:PORT"),
        ("optimizer.nesterov=true optimizer.momentum=0", "needs optimizer.momentum above 0"),
        ("scheduler.min_lr=1", "is above optimizer.lr"),
        ("scheduler.warmup=150%", "longer than the run"),
        ("scheduler=piecewise scheduler.boundaries=[9,3]", "later than the one before"),
        ("amp.init_scale=8 amp.max_scale=4", "above amp.max_scale"),
        ("amp.force_half=[linear] amp.force_fp32=[linear]", "Keep it in one of them"),
        ("loss=sphereface loss.margin=0.5", "expected a number, 1 or more"),
    ],
)
def test_a_mistake_gets_one_short_message(problems, overrides, message):
    (problem,) = problems(*overrides.split())
    assert message in problem
    assert "\n" not in problem


def test_all_mistakes_are_reported_at_once(problems):
    found = problems("sed=1", "amp=fp61", "optimizer.lr=-1", "+log.levl=info", "log.ranks=[4]")
    assert sorted(problem.split(":")[0] for problem in found) == [
        "amp=fp61",
        "log.levl",
        "log.ranks",
        "optimizer.lr",
        "sed",
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("# @package _global_\ndefaults:\n  - override /amp: off\n", "'fp32' turns mixed"),
        ("# @package _global_\ndefaults:\n  - override /amp: fp61\n", "Did you mean fp16?"),
        ("# @package _global_\ntrainer:\n  batchsize: 3\n", "Did you mean trainer.batch_size?"),
        ("# @package _global_\namp: false\n", "amp=NAME"),
        ("# @package _global_\ntrainer: 3\n", "this is a section"),
        ("# @package _global_\nname: 1.10\n", "quote it"),
        ("seed: 1\n", "# @package _global_"),
        ("# @package _global_\nseed: 1\n\tname: x\n", "x.yaml, line 3"),
        ("# @package _global_\nseed: 1\nseed: 2\n", "duplicate key seed"),
        ("- 1\n", "not a list"),
        (b"name: gr\xf6\xdfe\n", "not UTF-8"),
    ],
)
def test_a_mistake_in_a_file_is_named(problems, content, message):
    (problem,) = problems("experiment=x", files={"experiment/x.yaml": content})
    assert message in problem


def test_one_mistake_is_not_suggested_for_another(problems):
    files = {"config.yaml": "trainer: {min_epochs: 1, max_epochs: 9}"}
    least, most = problems(files=files)
    assert "max_epochs" not in least
    assert "Use trainer.duration=20epochs" in most


@pytest.mark.parametrize("group", ["+hparams_search", "experiment"])
def test_an_option_in_a_folder_that_isnt_searched_is_pointed_out(problems, tmp_path, group):
    (folder := tmp_path / "conf" / group.lstrip("+")).mkdir(parents=True)
    (folder / "lr.yaml").touch()
    assert "add --config-dir conf" in problems(f"{group}=lr")[0]


def test_a_typo_in_a_users_file_for_a_known_class_is_caught(problems):
    files = {"optimizer/mine.yaml": "_target_: torch.optim.SGD\nlr: 0.1\nmomentun: 0.9\n"}
    assert "Did you mean optimizer.momentum?" in problems("optimizer=mine", files=files)[0]


def test_overrides_of_a_users_own_class_follow_hydra(compose, problems):
    files = {"model/mine.yaml": "_target_: my.Net\ndepth: 3\ntag: a\n"}
    model = compose("model=mine", "model.depth=deep", "model.tag=/é (1)", "+model.x=1", files=files)
    assert model["model"] == {"_target_": "my.Net", "depth": "deep", "tag": "/é (1)", "x": 1}
    for override, message in {
        "model.dept=1": "Did you mean model.depth?",
        "model.other=1": "write +model.other=1",
        "+model.depth=1": "exists already",
        "model.depth=[1,2": "can't read this value",
        "~model.depth=4": "the value of model.depth is 3",
    }.items():
        assert message in problems("model=mine", override, files=files)[0]


_NAMES = [
    *SETTINGS,
    "optimizer",
    "tracker",
    "task",
    "experiment",
    "trainer",
    "hydra",
    "log.ranks.0",
]
_VALUES = st.text("01.e-,[]{}:'\"\\$?()*% a/~é") | st.sampled_from(["null", "[]", "{}", "???"])


@given(st.lists(st.tuples(st.sampled_from(["", "+", "~"]), st.sampled_from(_NAMES), _VALUES)))
def test_any_overrides_give_a_config_or_our_own_error(overrides):
    try:
        outcome = COMPOSER.compose([f"{p}{key}={value}" for p, key, value in overrides])
    except ConfigError as error:
        outcome = error.problems
    assert outcome


def test_a_recipe_that_lacks_its_path_asks_for_that_alone(problems):
    assert problems("experiment=ms1mv3_r50") == [
        "dataset.path: a value is required. Add dataset.path=…"
    ]


def test_options_that_dont_fit_the_task_are_refused_with_those_that_do(problems):
    (dataset,) = problems("task=speech", "dataset=glyphs")
    assert "takes synthetic_speech, manifest. For glyphs, add task=classification or rec" in dataset
    assert "For dlinear, add task=forecasting" in problems("model=dlinear")[0]


def test_a_missing_extra_gives_its_install_command(problems, monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    assert problems("model=timm") == [
        'model=timm needs timm. In the checkout, run: pip install ".[timm]"'
    ]
