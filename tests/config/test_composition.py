import json
import os

import pytest
from hydra import compose as hydra_compose
from hydra import initialize_config_dir
from hypothesis import given
from hypothesis import strategies as st
from omegaconf import OmegaConf

from launcher.config.built_in import CONF, option_defaults
from launcher.config.schema import OPTIONS, SETTINGS, option_key
from launcher.config.search_path import VERSION_BASE
from launcher.config.tree import leaves, select, to_yaml, without_meta
from tests.composing import COMPOSER, task_for
from trainers.schema.base import settings_of

SEARCH_PATH = COMPOSER.search_path
SHIPPED = [(group, name) for group in SEARCH_PATH.groups() for name in SEARCH_PATH.options(group)]


@pytest.mark.parametrize(("group", "option"), SHIPPED)
def test_every_option_composes_as_in_plain_hydra_and_has_its_schemas_keys(compose, group, option):
    choices = [*task_for(group, option), f"{'+' * (group == 'debug')}{group}={option}"]
    if option == "timm":  # or it would get its own learning rate
        choices.append("model.pretrained=false")
    if select(config := compose(*choices, complete=False), "dataset.path") == "???":
        choices.append("dataset.path=/data")
        config = compose(*choices, complete=False)
    with initialize_config_dir(str(CONF), **VERSION_BASE):
        expected = OmegaConf.to_container(hydra_compose("config", choices), resolve=True)
    assert without_meta(config) == expected

    if group not in ("experiment", "debug") and option not in ("custom", "none"):
        keys = {key for key, _ in leaves(select(expected, option_key(group, option)))}
        assert keys - {"_target_"} == dict(settings_of(OPTIONS[group][option])).keys()
        assert keys == dict(leaves(option_defaults(group, option))).keys()


def test_options_that_share_a_key_agree_on_its_rules():
    for group, options in OPTIONS.items():
        for name, cls in options.items():
            for key, own in settings_of(cls, f"{option_key(group, name)}."):
                assert (own.resume, own.inference) == (
                    SETTINGS[key].resume,
                    SETTINGS[key].inference,
                )


@pytest.mark.parametrize(
    "path", ["/data/größe", "/faces (1)", "/runs/lr=0.1/x", "/a,b", "/it's", "/x[1]", "/a#b", "/顔"]
)
def test_paths_need_no_quotes(compose, path):
    config = compose("dataset=image_folder", f"dataset.path={path}", complete=False)
    assert config["dataset"]["path"] == path


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("name=1.10", "1.10"),
        ("name=007", "007"),
        ("name=true", "true"),
        ("name='a b'", "a b"),
        (r"name=a\ b", "a b"),
        ("name=lr${optimizer.lr}", "lr0.01"),
        ("name=${hydra:runtime.choices.optimizer}", "sgd"),
        ("weights=https://example.org/m.pt?x=1&y=2", "https://example.org/m.pt?x=1&y=2"),
        ("output_dir=~/runs", os.path.expanduser("~/runs")),
        ("trainer.batch_size=1e3", 1000),
        ("trainer.duration=1e6samples", "1e6samples"),
        ("scheduler.warmup=10%", "10%"),
        ("scheduler.warmup=1e3", 1000),
        ("+seed=3", 3),
        ("amp.level=o2", "O2"),
        ("eval.targets=[/a (1).txt, '/b,c', /é]", ["/a (1).txt", "/b,c", "/é"]),
        ("eval.targets=/one.txt", ["/one.txt"]),
        ("optimizer.no_decay=[*.bias,stages.[01].*]", ["*.bias", "stages.[01].*"]),
        ("model.widths.0=5", 5),
    ],
)
def test_values_mean_what_was_typed(compose, override, expected):
    config = compose(override, "eval.images=/", "eval.targets=/x", override, complete=False)
    value = OmegaConf.select(OmegaConf.create(config), override.lstrip("+").partition("=")[0])
    value = list(value) if OmegaConf.is_list(value) else value
    assert (value, type(value)) == (expected, type(expected))


@given(st.text(st.characters(codec="utf-8", exclude_characters="\0\\$'\""), min_size=1))
def test_any_name_survives_the_command_line_and_the_saved_file(name):
    config = COMPOSER.compose([f"name=x{name}"])
    assert OmegaConf.create(to_yaml(config)).name == config["name"] == f"x{name}"


def test_hydras_folder_key_sets_the_output_dir(compose, tmp_path):
    assert compose("hydra.run.dir=a b")["output_dir"] == str(tmp_path / "a b")


RECIPE = "# @package _global_\noptimizer: {lr: 0.7, momentum: 0.5}\nseed: 9\n"


def test_choosing_an_option_discards_the_recipes_values_for_that_group(compose):
    files = {"experiment/x.yaml": RECIPE}
    assert compose("experiment=x", files=files)["optimizer"]["lr"] == 0.7
    config = compose("experiment=x", "optimizer=adamw", files=files)
    assert config["optimizer"] == compose("optimizer=adamw")["optimizer"]
    assert config["seed"] == 9


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("x.yml", RECIPE),
        ("x.yaml", "---\n" + RECIPE),
        ("x.yaml", "\ufeff" + RECIPE),
        ("x.yaml", RECIPE.replace("\n", "\r\n").rstrip()),
        ("x.yaml", "# My recipe.\n\n" + RECIPE),
        ("x.yaml", RECIPE.replace("9", "${nine}") + "nine: 9\n"),
    ],
)
def test_files_as_people_save_them_work(compose, name, content):
    assert compose("experiment=x", files={f"experiment/{name}": content})["seed"] == 9


def test_a_users_file_wins_over_ours(compose):
    files = {"optimizer/sgd.yaml": "_target_: torch.optim.SGD\nlr: 0.5\n"}
    assert compose(files=files)["optimizer"] == {"_target_": "torch.optim.SGD", "lr": 0.5}


def test_a_users_root_config_extends_ours(compose):
    files = {"mine.yaml": "defaults: [config, {override optimizer: adam}, _self_]\nseed: 4\n"}
    config = compose(files=files, root="mine")
    assert (config["seed"], config["optimizer"]["_target_"]) == (4, "torch.optim.Adam")


def test_a_root_configs_folder_is_continued_but_not_that_of_from(compose, tmp_path):
    (tmp_path / "run.json").write_text("{}")
    files = {"mine.yaml": "output_dir: .\n"}
    assert compose(files=files, root="mine")["output_dir"] == str(tmp_path)
    assert compose(saved=tmp_path / "conf" / "mine.yaml")["output_dir"] is None


def test_a_typed_starting_point_replaces_the_saved_one(compose, tmp_path):
    def start(saved, *typed):
        (tmp_path / "saved.yaml").write_text(saved + "\ntrainer: {stop_after: 50%}")
        config = compose(*typed, saved="saved.yaml", complete=False)
        keys = ("weights", "weights_skip", "fork_from", "trainer.stop_after")
        return [select(config, key) for key in keys]

    tuned = "weights: /a\nweights_skip: [fc]"
    assert start(tuned) == ["/a", ["fc"], None, "50%"]
    assert start(tuned, "fork_from=/b") == [None, [], "/b", None]
    assert start(tuned, "weights=/b") == ["/b", [], None, "50%"]
    assert start("weights_skip: [fc]", "weights=/b") == ["/b", ["fc"], None, "50%"]
    assert start("fork_from: /a", "weights=/b") == ["/b", [], None, "50%"]


def test_the_custom_optimizer_takes_any_argument(compose):
    assert compose("optimizer=custom", "+optimizer.alpha=0.5")["optimizer"]["alpha"] == 0.5


def test_trackers_take_a_list(compose):
    assert list(compose("tracker=[tensorboard,none]")["tracker"]) == ["tensorboard"]
    assert compose("tracker=none")["tracker"] == {}


@pytest.mark.parametrize("form", ["yaml", "json", "config-dir"])
def test_a_saved_config_loads_back_equal(compose, tmp_path, form):
    config = compose("optimizer=lamb", "amp=bf16", "head=dense", "tracker=none", "name=1e3")
    if form == "config-dir":
        assert compose(files={"config.yaml": to_yaml(config)}) == config
    else:
        path = tmp_path / f"saved.{form}"
        path.write_text(to_yaml(config) if form == "yaml" else json.dumps(config, indent="\t"))
        assert compose(saved=path) == config


def test_saved_json_is_read_as_json_and_an_empty_file_is_refused(compose, problems, tmp_path):
    (tmp_path / "a.json").write_text(json.dumps({"name": "🙂", "log": {"every": "3"}}))
    assert compose(saved=tmp_path / "a.json") == compose("name=🙂", "log.every=3")
    (tmp_path / "b.yaml").write_text("")
    assert "holds no settings" in problems(saved=tmp_path / "b.yaml")[0]


def test_a_saved_config_takes_overrides_and_may_be_partial(compose, tmp_path):
    path = tmp_path / "saved.json"
    path.write_text('{"optimizer": {"lr": 0.7}, "trainer.batch_size": 5}')
    assert compose("seed=2", saved=path) == compose(
        "seed=2", "optimizer.lr=0.7", "trainer.batch_size=5"
    )
    assert compose("optimizer=adam", saved=path)["optimizer"]["lr"] != 0.7
