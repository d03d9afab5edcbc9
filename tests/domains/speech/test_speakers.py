"""The hold-out of a manifest that names its speakers."""

import json

import numpy as np
import pytest

from tests.domains.speech.corpus import SMALL, build_on, write_lines, write_manifest
from trainers.data.holdout import NO_KEYS, hold_out_groups


def manifest(folder, field="speaker"):
    """Three speakers take turns, and each says only one word."""
    path = write_manifest(folder / "train.json", ["a", "b", "c"] * 4)
    lines = map(json.loads, path.read_text().splitlines())
    return write_lines(path, *(line | {field: ord(line["text"])} for line in lines))


@pytest.mark.parametrize("field", ["speaker", "speaker_id", "client_id"])
def test_no_speaker_is_on_both_sides(tmp_path, field):
    task = build_on(manifest(tmp_path, field), "dataset.holdout=0.25")
    trained, held = set(task.train_data.references()), set(task._val.references())
    assert (len(trained), len(held), trained & held) == (2, 1, set())


def test_the_main_speaker_and_unnamed_clips_stay_in_training():
    for main in "abc":
        speakers = np.array([""] * 5 + [*"abc"] * 3 + [main] * 90)
        held = hold_out_groups(speakers, str, "auto", NO_KEYS, "speakers").held
        assert set() < set(speakers[held]) <= {*"abc"} - {main}


def test_a_run_that_held_out_clips_keeps_doing_so(launcher):
    data = ("task=speech", "dataset=manifest", f"dataset.path={manifest(launcher.cwd)}", *SMALL)
    data += ("dataset.holdout=0.25", "trainer.batch_size=1", "trainer.duration=3steps")
    run = launcher.train("trainer.stop_after=1", base=data)
    assert run.record["timeline"]["epoch_steps"] == 8
    # As format 1 wrote it, which knew of no speakers.
    metadata, record = json.loads((run.dir / "data.json").read_text()), run.record
    del metadata["holdout_format"], metadata["reader_format"]
    record["fingerprint"]["training data"] = record["fingerprint"]["training data"].split(", hold")[
        0
    ]
    (run.dir / "data.json").write_text(json.dumps(metadata))
    (run.dir / "run.json").write_text(json.dumps(record))
    assert "9 to train on" in launcher.train("fork_from=run", base=data, into="fork").result.err
    assert "9 to train on" in launcher("resume", "run").err
