"""The weights of an older run are not scored on the people that it trained on."""

import json
import shutil

from tests.command import Run
from tests.stored.inputs import RUNS, SHORT
from tests.stored.test_format_2 import project  # noqa: F401

#: The people that the release held out in the run `recognition`.
HELD_OUT = {"person1", "person2", "person9"}


def test_a_fine_tune_holds_out_nobody_that_an_older_run_trained_on(project, tmp_path):  # noqa: F811
    fine_tune = (*SHORT.split(), *RUNS["recognition"].split(), "weights=finished/recognition")
    project(*fine_tune, "output_dir=same")
    fingerprint = Run(tmp_path / "finished/recognition").record["fingerprint"]
    assert Run(tmp_path / "same").record["fingerprint"] == fingerprint
    shutil.rmtree(tmp_path / "data/people/person0")
    project(*fine_tune, "output_dir=fewer")
    held = json.loads((tmp_path / "fewer/holdout.json").read_text())["held_out"]
    assert set(held) <= HELD_OUT


def test_an_older_runs_weights_are_scored_on_its_own_hold_out(project):  # noqa: F811
    expected = json.loads(project("eval", "finished/recognition").out)
    project("export", "finished/recognition", "--out", "m.safetensors")
    for file in ("m.safetensors", "finished/recognition/model.safetensors"):
        assert json.loads(project("eval", file, "dataset.path=data/people").out) == expected
