"""What the first release wrote for a user's own project, and runs whose classes have moved."""

import csv
import json
import shutil
from pathlib import Path

import pytest
import yaml

from tests.command import TINY, Run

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
    module, signature = project.cwd / "own.py", "def net(widths, folder):"
    check = f"{signature}\n    assert type(widths) is list"
    module.write_text(module.read_text().replace(signature, check))
    project("resume", "search", "sweep.trials=2")
    assert len(list(project.cwd.glob("search/trial-*/model.safetensors"))) == 2


def test_a_released_class_is_found_wherever_a_saved_config_names_it(launcher):
    config = yaml.safe_load(launcher(*TINY, "debug=profile", "--cfg", "job").out)
    today = yaml.safe_dump(config)
    config["model"]["_target_"] = "trainers.models.convnet.ConvNet"
    config["callbacks"]["profile"]["_target_"] = "trainers.callbacks.Profile"
    config["nested"] = [{"_target_": "trainers.models.convnet.ConvNet"}]
    (launcher.cwd / "old.yaml").write_text(yaml.safe_dump(config))
    found = yaml.safe_load(launcher("--from", "old.yaml", "--cfg", "job").out)
    assert found.pop("nested") == [{"_target_": found["model"]["_target_"]}]
    assert yaml.safe_dump(found) == today


@pytest.mark.parametrize("command", [(), ("check",)])
def test_an_option_file_that_names_a_moved_class_is_told_the_fix(project, command):
    (project.cwd / "conf/model/old.yaml").write_text("_target_: trainers.models.mlp.MLP\n")
    result = project(*command, *FIT, "model=old", code=2)
    assert "defaults: [mlp]" in result.out + result.err


def test_a_run_whose_class_has_moved_resumes_with_its_copy_of_the_code(project):
    run = project.train("trainer.stop_after=3", base=FIT, into="a")
    (project.cwd / "own.py").rename(project.cwd / "moved.py")
    for file in project.cwd.glob("conf/*/*.yaml"):
        file.write_text(file.read_text().replace("own.", "moved."))
    assert "was own.net, now moved.net" in project.refused(*FIT, "output_dir=a")
    project("resume", "a")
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
    project("resume", "run", "model.token=${oc.env:HF_TOKEN}", HF_TOKEN="hf_12345678")
    assert "hf_12345678" not in config.read_text()
    project("eval", "run", HF_TOKEN="hf_87654321")


def test_null_differs_from_no_value(project):
    project.train(base=FIT, into="a")
    assert "was not set, now null" in project.refused(*FIT, "output_dir=a", "+model.drop=null")


def test_an_old_run_that_is_ranked_by_a_rate_with_too_few_pairs_goes_on_as_a_fork(launcher):
    run = launcher.train("trainer.stop_after=3", "trainer.patience=5", "tracker=none")
    path = run.dir / "config.yaml"
    config = yaml.safe_load(path.read_text())
    config["objective"]["name"], config["_meta_"]["plain"] = "val/tar_at_far_1e-4", True
    path.write_text(yaml.safe_dump(config))
    record = {key: value for key, value in run.record.items() if key != "inputs"}
    (run.dir / "run.json").write_text(json.dumps(record))
    fork = launcher.train(
        "--from", "run", "fork_from=run", "objective.name=val/auc", base=(), into="b"
    )
    assert (fork.record["status"], fork.record["step"]) == ("finished", 6)
