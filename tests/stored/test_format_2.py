"""What release 369f5bd wrote still resumes, with the hold-out and the rates that it began with."""

import json
import re
import shutil
from functools import partial
from pathlib import Path

import pytest
import yaml

from launcher import load_run
from tests.command import Run
from tests.stored.inputs import ENVIRONMENT, ORIGIN, RUNS, SHORT, SWEEPS, write_data

FIXTURE = Path(__file__).parent / "format-2"
OLD_RATE = "optimizer.lr=5e-3"  # AdamW's default in that release
EXPECTED = json.loads((FIXTURE / "expected.json").read_text())


@pytest.fixture
def project(launcher):
    shutil.copytree(FIXTURE, launcher.cwd, dirs_exist_ok=True)
    write_data(launcher.cwd / "data")
    for file in (*launcher.cwd.rglob("config.yaml"), *launcher.cwd.rglob("sweep.json")):
        file.write_text(file.read_text().replace(ORIGIN, str(launcher.cwd)))
    return partial(launcher, **ENVIRONMENT)


def close(numbers):
    """Other hardware and versions round differently."""
    return pytest.approx(numbers, rel=2e-3, abs=1e-4)


def scores(metrics, name):
    return {key: metrics.get(key) for key in EXPECTED[name]["scores"] if key.startswith("val/")}


def assert_ends_as_it_did(folder, name):
    run, expected = Run(folder), EXPECTED[name]
    assert [*run.series("train/loss").values()] == close(expected["train/loss"])
    assert scores(run.record["metrics"], name) == close(scores(expected["scores"], name))


@pytest.mark.parametrize("name", RUNS)
def test_a_paused_run_resumes(project, tmp_path, name):
    project("resume", f"paused/{name}")
    assert_ends_as_it_did(tmp_path / "paused" / name, name)


@pytest.mark.parametrize("name", ["classification", "own"])
def test_its_own_command_resumes_it_at_no_other_rate(project, tmp_path, name):
    command = (*SHORT.split(), *RUNS[name].split(), f"output_dir=paused/{name}")
    assert "optimizer.lr: was 0.005, now 0.001" in project(*command, code=2).err
    project(*command, OLD_RATE)
    assert_ends_as_it_did(tmp_path / "paused" / name, name)


def test_a_finished_run_is_scored_on_its_own_hold_out(project):
    found = json.loads(project("eval", "finished/recognition").out)
    assert found == close(EXPECTED["recognition"]["scores"])


def test_a_finished_run_is_scored_with_the_centers_and_extra_state_in_its_checkpoint(project):
    found = json.loads(project("eval", "finished/own").out)
    assert found == close(scores(EXPECTED["own"]["scores"], "own"))


def test_without_its_checkpoint_it_is_refused_and_not_scored_with_new_centers(project, tmp_path):
    shutil.rmtree(tmp_path / "finished/own/checkpoints")
    assert "lacks the centers of the task's head" in project("eval", "finished/own", code=2).err


def test_a_flipped_bit_in_its_weights_is_found_by_its_checkpoint(project, tmp_path):
    file = tmp_path / "finished/recognition/model.safetensors"
    content = bytearray(file.read_bytes())
    content[-3] ^= 1
    file.write_bytes(content)
    assert "model.safetensors is damaged" in project("eval", "finished/recognition", code=2).err


def test_a_grid_resumes_and_is_extended(project, tmp_path):
    before = set(tmp_path.glob("grid/seed-*"))
    grid = SWEEPS["grid"].replace("0,1", "0,1,2").split()
    refusal = project(*SHORT.split(), *grid, "output_dir=grid", code=2).err
    assert "optimizer.lr: was 0.005, now 0.001" in refusal
    project(*SHORT.split(), *grid, OLD_RATE, "output_dir=grid")
    after = set(tmp_path.glob("grid/seed-*"))
    assert before < after
    assert [Run(folder).record["status"] for folder in after] == ["finished"] * 3
    assert len({Run(folder).series("lr")[2] for folder in after}) == 1
    assert len({Run(folder).series("train/loss")[1] for folder in after}) == 3


def test_a_new_seed_with_todays_hold_out_is_not_averaged_with_it(project, tmp_path):
    shutil.copytree(tmp_path / "paused/classification", tmp_path / "seeds/old")
    project("resume", "seeds/old")
    project("--from", "seeds/old", "seed=1", "output_dir=seeds/new")
    out = project("runs", "seeds").out
    assert "different inputs (hold-out)" in out
    assert "Over seeds" not in out


def test_a_search_is_extended(project, tmp_path):
    project("resume", "search", "sweep.trials=2")
    assert len([*tmp_path.glob("search/trial-*/run.json")]) == 2


def test_a_search_that_left_the_rate_to_its_default_keeps_that_rate(project, tmp_path):
    for file in (tmp_path / "search/sweep.json", *tmp_path.glob("search/trial-*/config.yaml")):
        text = file.read_text().replace("optimizer.lr=", "optimizer.weight_decay=")
        text = re.sub(r'(weight_decay"?: )0.01\b', r"\g<1>0.0593932", text)
        file.write_text(re.sub(r'(lr"?: )0.0593932', r"\g<1>0.005", text))
    project("resume", "search", "sweep.trials=2")
    configs = tmp_path.glob("search/trial-*/config.yaml")
    assert [yaml.safe_load(file.read_text())["optimizer"]["lr"] for file in configs] == [0.005] * 2


def test_classification_on_generated_data_keeps_its_old_default_length(project, tmp_path):
    file = tmp_path / "paused/glyphs/config.yaml"
    config = yaml.safe_load(file.read_text())
    config["trainer"]["duration"] = "auto"
    config["task"] = {"_target_": "trainers.tasks.classification.Classification"}
    file.write_text(yaml.safe_dump(config))
    assert load_run(file.parent).config.trainer.duration == "600steps"
