"""Validation data is never trained on, and no file is taken for other data than it holds."""

import json
import shutil

import numpy as np
import pytest
import soundfile

from tests.domains.speech.corpus import SMALL, write_lines, write_manifest
from tests.unseen import SHORT, assert_same_scores, held_out, trained_on

SPEECH = (*SHORT, *SMALL, "task=speech", "dataset=manifest", "dataset.path=a.json")


def test_two_spellings_of_a_speaker_stay_on_one_side(launcher):
    path = write_manifest(launcher.cwd / "a.json", "ab" * 4)
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    speakers = ["ann", "ANN", "Ann ", "ann", "7", "7.0", "007", "7"]
    write_lines(path, *(x | {"speaker": name} for x, name in zip(lines, speakers, strict=True)))
    run = launcher.train(base=SPEECH)
    assert held_out(run) in (["ann"], ["7"])
    assert trained_on(run) == 4


def test_clips_follow_their_split_column(launcher):
    write_manifest(launcher.cwd / "a.json", "ab" * 6)
    rows = [f"a-{number}.wav,{'ab'[number % 2]}" for number in range(12)]
    assert_same_scores(launcher, SPEECH, "audio_filepath,text", rows, "a.csv")


def test_training_clips_are_refused_and_other_parts_of_their_recording_are_not(launcher):
    soundfile.write(launcher.cwd / "a.wav", np.random.default_rng(0).normal(0, 0.1, 16000), 8000)
    shutil.copy(launcher.cwd / "a.wav", launcher.cwd / "copy.wav")

    def clip(offset, name="a.wav"):
        return {"audio_filepath": name, "offset": offset, "duration": 0.5, "text": "a"}

    write_lines(launcher.cwd / "a.json", clip(0), clip(0.5))
    for shared in (clip(0.6, "./a.wav"), clip(0.5, "copy.wav")):
        write_lines(launcher.cwd / "b.json", clip(1.5), shared)
        assert "b.json, line 2" in launcher.refused(*SPEECH, "dataset.val_path=b.json")
    write_lines(launcher.cwd / "b.json", clip(1))
    launcher.train("dataset.val_path=b.json", base=SPEECH)


@pytest.mark.parametrize("field", ["duration", "offset"])
def test_a_time_of_nan_is_refused(launcher, field):
    path = write_manifest(launcher.cwd / "a.json", "ab")
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    write_lines(path, lines[0], lines[1] | {field: float("nan")})
    assert f"a.json, line 2: its {field} is 'NaN'" in launcher.refused(*SPEECH)


def test_a_fine_tune_holds_out_no_clip_of_a_source_that_had_no_hold_out(launcher):
    write_manifest(launcher.cwd / "a.json", "ab" * 3)
    launcher.train("dataset.holdout=0", base=SPEECH)
    assert "was trained on these clips" in launcher.refused(*SPEECH, "weights=run")
