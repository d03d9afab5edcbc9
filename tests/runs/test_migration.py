"""What the first release wrote for a user's own project, and runs whose classes have moved."""

import copy
import csv
import json
import shutil
from pathlib import Path

import pytest
import yaml

from launcher.config.tree import without_meta
from launcher.runs.migrate import continue_as, migrate_stored_config
from tests.command import TINY, Run, assert_same_run
from tests.composing import COMPOSER

FIT = ("-cd", "conf", "task=fit")


@pytest.fixture
def project(launcher):
    shutil.copytree(Path(__file__).parent / "format-1-project", launcher.cwd, dirs_exist_ok=True)
    return launcher


@pytest.mark.parametrize("command", [("resume", "run"), (*FIT, "output_dir=run")])
def test_a_run_continues_and_evaluates(project, command):
    project(*command)
    run, unbroken = Run(project.cwd / "run"), project.train(base=FIT, into="unbroken")
    assert run.record["objective"]["value"] == pytest.approx(unbroken.record["objective"]["value"])
    assert json.loads(project("eval", "run").out) == {"val/mse": run.record["metrics"]["val/mse"]}


def test_a_grid_is_extended_without_repeating_its_jobs(project):
    before = {path.name for path in project.cwd.glob("grid/seed-*")}
    assert "Over seeds" in project(*FIT, "-m", "seed=0,1,2", "output_dir=grid").out
    with (project.cwd / "grid" / "results.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [row["status"] for row in rows] == ["finished"] * 3
    assert before < {Path(row["dir"]).name for row in rows}


def test_a_search_is_extended_but_not_changed(project):
    assert "other settings" in project.refused("resume", "search", "sweep.trials=2", "seed=1")
    project("resume", "search", "sweep.trials=2")
    assert len(list(project.cwd.glob("search/trial-*/model.safetensors"))) == 2


def test_a_shipped_class_is_found_by_its_options_name(launcher):
    unbroken, run = launcher.train(into="unbroken"), launcher.train("trainer.stop_after=3")
    file = run.dir / "config.yaml"
    file.write_text(file.read_text().replace("models.convnet.ConvNet", "old_place.OldName"))
    launcher(*TINY, "output_dir=run")
    assert_same_run(run, unbroken)


@pytest.mark.parametrize("command", [("resume", "a", "-cd", "conf"), (*FIT, "output_dir=a")])
def test_a_users_class_may_move_if_its_option_keeps_its_name(project, command):
    run = project.train("trainer.stop_after=3", base=FIT, into="a")
    (project.cwd / "own.py").rename(project.cwd / "moved.py")
    for file in project.cwd.glob("conf/*/*.yaml"):
        file.write_text(file.read_text().replace("own.", "moved."))
    project(*command)
    assert run.record["status"] == "finished"


def test_another_class_that_exists_beside_the_first_is_a_change(project):
    project.train("trainer.stop_after=3", base=FIT, into="a")
    shutil.copy(project.cwd / "own.py", project.cwd / "second.py")
    message = project.refused(*FIT, "output_dir=a", "model._target_=second.net")
    assert "model: was own.net, now second.net" in message


def test_an_old_run_keeps_plain_arguments_and_loses_its_written_out_secret(project):
    module, config = project.cwd / "own.py", project.cwd / "run" / "config.yaml"
    check = "def net(widths, folder, token):\n    assert type(widths) is list and token"
    module.write_text(module.read_text().replace("def net(widths, folder):", check))
    config.write_text(config.read_text().replace("  folder:", "  token: hf_12345678\n  folder:"))
    project(*FIT, "+model.token=${oc.env:HF_TOKEN}", "output_dir=run", HF_TOKEN="hf_12345678")
    assert "hf_12345678" not in config.read_text()
    project("eval", "run", HF_TOKEN="hf_87654321")


def test_null_differs_from_no_value(project):
    project.train(base=FIT, into="a")
    assert "was not set, now null" in project.refused(*FIT, "output_dir=a", "+model.drop=null")


def test_an_old_runs_command_keeps_the_defaults_that_it_began_with():
    command = ["dataset=image_folder", "dataset.path=/data"]
    old = ["dataset.augment.flip=true", "dataset.holdout=0.1", "trainer.duration=600steps"]
    then = without_meta(COMPOSER.compose([*command, *old], complete=False))
    del then["dataset"]["exact_labels"], then["dataset"]["extensions"]
    stored = migrate_stored_config(copy.deepcopy(then), command)
    read_then = "bmp,gif,jfif,jpeg,jpg,pbm,pgm,png,pnm,ppm,tif,tiff,webp"
    then["dataset"] |= {"exact_labels": True, "extensions": read_then.split(",")}
    for typed, flip in (([], True), (["dataset.augment.flip=false"], False)):
        config = COMPOSER.compose([*command, *typed], complete=False)
        continue_as(stored, config, typed)
        then["dataset"]["augment"]["flip"] = flip
        assert without_meta(config) == then


def test_an_old_run_keeps_a_rate_that_its_pairs_are_too_few_for(launcher):
    run = launcher.train("trainer.stop_after=3", "trainer.patience=5", "tracker=none")
    path = run.dir / "config.yaml"
    config = yaml.safe_load(path.read_text())
    config["objective"]["name"], config["_meta_"]["plain"] = "val/tar_at_far_1e-4", True
    path.write_text(yaml.safe_dump(config))
    record = {key: value for key, value in run.record.items() if key != "inputs"}
    (run.dir / "run.json").write_text(json.dumps(record))
    launcher("resume", "run")
    assert [*run.series("val/tar_at_far_1e-4")] == [6]
