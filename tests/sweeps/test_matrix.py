"""Expanding and checking sweeps, which starts no job."""

import itertools
import xml.etree.ElementTree as ET

import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import OmegaConf

from launcher.source import Source
from launcher.sweeps.folder import SweepFolder
from launcher.sweeps.matrix import TrainingMatrix, asks_for_sweep
from tests.command import TINY
from tests.composing import COMPOSER


def points(*arguments, composer=None):
    return TrainingMatrix(composer or COMPOSER, arguments).points()


def labels(*arguments, **options):
    return [point.label for point in points(*arguments, **options)]


def test_a_grid_has_hydras_jobs_in_hydras_order():
    arguments = ["optimizer=sgd,adam", "seed=range(0,6,2)", "model.widths=[4,8],[2]"]
    arguments += ["loss.margin=choice(0.1,0.2)"]
    parsed = OverridesParser.create().parse_overrides(arguments)
    axes = [[f"{o.key_or_group}={value}" for value in o.sweep_string_iterator()] for o in parsed]
    expected = [list(job) for job in itertools.product(*axes)]
    assert [point.overrides for point in points(*arguments)] == expected


def test_a_grid_of_options_gives_each_job_as_it_is_alone(tmp_path):
    files = {"experiment/x": "scheduler: {min_lr: 0.01}", "tuned/adam_fp32": "seed: 7"}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir()
        (tmp_path / f"{name}.yaml").write_text(f"# @package _global_\n{text}")
    defaults = "defaults: [_launcher_, {optional tuned: '${optimizer}_${amp}'}]"
    (tmp_path / "config.yaml").write_text(defaults)
    swept = ["optimizer=sgd,adam", "amp=auto,fp32", "scheduler=cosine,constant"]
    last = points("experiment=x", *swept, composer=Source([str(tmp_path)]).composer())[-1]
    alone = Source([str(tmp_path)]).composer()
    draft = alone.draft(last.overrides)
    assert last.config == alone.finish(draft, complete=True, job_number=7)
    assert last.notes == draft.notes
    assert last.config["seed"] == 7


def test_dicts_of_one_key_merge_and_other_values_replace():
    grid = points("log={every:1},{every:2}", "log={memory:true}", "seed=1,2", "seed=3")
    found = [(p.config["log"]["every"], p.config["log"]["memory"], p.config["seed"]) for p in grid]
    assert found == [(1, True, 3), (2, True, 3)]


def test_two_dicts_of_one_key_are_two_axes_of_a_grid_or_a_search(launcher):
    axes = ("optimizer={lr:0.1},{lr:0.2}", "optimizer={weight_decay:0.3},{weight_decay:0.4}")
    sweep = ("-m", *TINY, "trainer.duration=0steps", *axes)

    def settings(folder):
        configs = map(OmegaConf.load, launcher.cwd.glob(f"{folder}/*/config.yaml"))
        return sorted((x.optimizer.lr, x.optimizer.weight_decay) for x in configs)

    launcher(*sweep, "output_dir=grid")
    assert settings("grid") == list(itertools.product((0.1, 0.2), (0.3, 0.4)))
    for trials in (1, 2):
        launcher(*sweep, f"sweep.trials={trials}", "output_dir=search")
        assert len(settings("search")) == trials
    assert set(settings("search")) <= set(settings("grid"))


def test_values_keep_their_spelling():
    names = [point.config["name"] for point in points("name=1.10,größe (1),'a,b',it's")]
    assert names == ["1.10", "größe (1)", "a,b", "it's"]


def test_glob_lists_options_only():
    assert labels("amp=glob(*,exclude=auto)") == ["amp=bf16", "amp=fp16", "amp=fp32"]


def test_paired_lists_advance_together():
    paired = "sweep.paired=[seed,optimizer.lr]"
    assert labels("seed=1,2", "amp=fp32,bf16", "optimizer.lr=0.1,0.2", paired) == [
        "seed=1 amp=fp32 optimizer.lr=0.1",
        "seed=1 amp=bf16 optimizer.lr=0.1",
        "seed=2 amp=fp32 optimizer.lr=0.2",
        "seed=2 amp=bf16 optimizer.lr=0.2",
    ]


def test_a_key_applies_where_it_exists(launcher):
    sweep = ("optimizer=sgd,adamw", "optimizer.momentum=0.7,0.8")
    assert [point.config["optimizer"].get("momentum") for point in points(*sweep)] == [
        0.7,
        0.8,
        None,
    ]
    assert "optimizer.momentum exists under only some options" in launcher("check", *sweep).err


def test_a_recipe_can_hold_the_sweep(tmp_path):
    (tmp_path / "experiment").mkdir()
    recipe = "# @package _global_\nhydra:\n  sweeper:\n    params:\n      optimizer.lr: 0.1,0.2\n"
    (tmp_path / "experiment" / "x.yaml").write_text(recipe)
    composer = Source([str(tmp_path)]).composer()
    assert labels("experiment=x", composer=composer) == ["optimizer.lr=0.1", "optimizer.lr=0.2"]


def test_a_search_in_a_file_is_a_sweep_and_its_mistakes_are_explained(tmp_path):
    def composer(text):
        (tmp_path / "hparams_search" / "x.yaml").write_text(text)
        return Source([str(tmp_path)]).composer()

    (tmp_path / "hparams_search").mkdir()
    header, choice = "# @package _global_\n", "+hparams_search=x"
    space = "hydra:\n  sweeper:\n    params:\n      seed: choice(1, 2)\n      name: a,b\n"
    assert not asks_for_sweep(composer(header + space), [choice])
    assert asks_for_sweep(composer(header + space + "  mode: MULTIRUN"), [choice])
    search = composer(header + space + "sweep: {trials: 7}")
    assert asks_for_sweep(search, [choice])
    assert asks_for_sweep(search, [choice, "sweep.trials=3"])
    assert not asks_for_sweep(search, ["sweep.trials=3"])
    matrix = TrainingMatrix(search, [choice, "name=fixed", "sweep.trials=9"])
    assert ([axis.key for axis in matrix.swept], matrix.shared.sweep()["trials"]) == (["seed"], 9)
    with pytest.raises(ValueError, match="# @package _global_"):
        composer(space + "sweep: {trials: 7}").compose([choice])
    with pytest.raises(ValueError, match=r"set sweep\.trials, .* in place of n_trials"):
        composer(header + "defaults:\n  - override /hydra/sweeper: optuna\n").compose([choice])


def test_recipes_that_only_split_the_batch_differently_are_two_jobs(tmp_path):
    (tmp_path / "experiment").mkdir()
    for name, split in {"a": "batch_size: 64", "b": "batch_size: 8, accumulate: 8"}.items():
        recipe = f"# @package _global_\ntrainer: {{{split}}}\n"
        (tmp_path / "experiment" / f"{name}.yaml").write_text(recipe)
    jobs = SweepFolder(tmp_path).register_jobs(
        points("experiment=a,b", composer=Source([str(tmp_path)]).composer())
    )
    assert len({job.directory.name.rpartition("_")[2] for job in jobs}) == 2


def test_an_interval_of_a_whole_key_gives_integers():
    axes = TrainingMatrix(COMPOSER, ["seed=interval(1,9)", "loss.scale=interval(8,64)"]).swept
    assert [axis.values.is_integer for axis in axes] == [True, False]


def test_a_job_keeps_its_folder_whatever_else_is_typed(tmp_path):
    def folders(*arguments):
        return [job.directory.name for job in folder.register_jobs(points(*arguments))]

    folder = SweepFolder(tmp_path)
    first = folders("seed=0,1")
    assert first[0].startswith("seed-0_")
    assert folders("amp=auto,bf16", "log.every=7", "seed=1,0")[:2] == first[::-1]
    assert len(set(folders("trainer.workers=0,1", "seed=5"))) == 2
    assert not set(folders("seed=0,1", "optimizer.lr=0.5")) & set(first)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("optimizer.lr=0.1,-1", "got -1. (1 job(s), such as optimizer.lr=-1)"),
        ("seed=1,2 optimizer.typo=1", "optimizer.typo: no such key"),
        ("seed=range(1000000000000)", "the limit is 10,000"),
        ("seed=range(999) trainer.batch_size=range(1,999) log.every=range(1,999)", "the limit is"),
        ("optimizer.lr=interval(0.1,1)", "Add sweep.trials"),
        ("optimizer.lr=tag(log,interval(0,1)) sweep.trials=3", "above 0 to be log"),
        ("model.dropout=interval(0.0,1.0) sweep.trials=3", "model.dropout: expected"),
        ("sweep.trials=3", "give a key several values"),
        ("seed=1,2 amp=fp32,bf16,fp16 sweep.paired=[seed,amp]", "seed has 2, amp has 3"),
        ("seed=1,2 sweep.paired=[sed]", "Did you mean seed?"),
        ("optimizer=glob(x*)", "gives no values"),
        ("seed=1,2 hydra.launcher.n_jobs=4", "hydra.launcher.n_jobs: no such key"),
        ("output_dir=a,b", "the whole sweep shares this"),
        ("seed=1,2 trainer.nodes=2", "only with cluster=slurm"),
    ],
)
def test_a_wrong_sweep_is_refused_before_any_job_starts(launcher, arguments, message):
    assert message in launcher.refused("-m", *arguments.split())


def test_sweep_keys_need_the_flag(launcher):
    assert "Add -m" in launcher.refused("sweep.parallel=2")
    assert "Add -m" in launcher.refused("++sweep.parallel=2")
    assert "give a key several values" in launcher.refused("check", "sweep.trials=3")


def test_check_gives_every_job_a_verdict_and_junit(launcher):
    result = launcher("check", "optimizer.lr=0.1,-1", "name=<a>,b", "--junit", "x/y.xml", code=2)
    assert result.out.splitlines()[-1] == "2 of 4 jobs are ok"
    cases = ET.parse(launcher.cwd / "x" / "y.xml").findall(".//testcase")
    assert [(case.get("name"), len(case)) for case in cases[1:3]] == [
        ("optimizer.lr=0.1 name=b", 0),
        ("optimizer.lr=-1 name=<a>", 1),
    ]


def test_check_builds_each_job_apart(launcher):
    result = launcher("check", "--build", *TINY, "trainer.batch_size=8,999", code=2)
    assert "ok      trainer.batch_size=8" in result.out
    assert "only 296 training samples" in result.out
    assert not (launcher.cwd / "outputs").exists()


def test_several_overrides_of_a_key_apply_in_order():
    first, _ = points("+opts={a:1}", "~opts", "++opts={z:1}", "+n=1", "n=2,3")
    assert (first.config["opts"], first.config["n"]) == ({"z": 1}, 2)
