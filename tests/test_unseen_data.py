"""Validation and test data are never trained on."""

import json
import shutil

import numpy as np
import pytest
import soundfile

from tests.domains.speech.corpus import SMALL, write_lines, write_manifest
from tests.unseen import SHORT, assert_same_scores, held_out, trained_on, write_rows
from trainers.data.holdout import (
    hold_out_samples,
    keys_of,
)

TEXT = (*SHORT, "task=text_classification", "dataset=text", "dataset.path=a.csv")
SPEECH = (*SHORT, *SMALL, "task=speech", "dataset=manifest", "dataset.path=a.json")
SERIES = (*SHORT, "task=forecasting", "dataset=timeseries", "dataset.path=a.csv")
SERIES += ("dataset.lookback=4", "dataset.horizon=2", "model=nlinear")


def test_each_class_keeps_a_sample_and_repeats_stay_together():
    names = [f"text {number // 2}" for number in range(2000)]
    labels = np.minimum(np.arange(2000) // 2, 100)
    held = hold_out_samples(labels, keys_of(names), str, 0.3).held
    assert set(labels[held]) == {100}
    assert held[::2].tolist() == (held[1::2] - 1).tolist()
    assert len(held) == pytest.approx(0.3 * 1800, rel=0.15)


@pytest.mark.parametrize("task", ["text_classification", "masked_lm"])
def test_removing_texts_moves_no_other(launcher, task):
    rows = [f"item {number},{number % 2}" for number in range(60)]

    def held(rows, into):
        write_rows(launcher.cwd / "a.csv", "text,label", rows)
        names = held_out(launcher.train(f"task={task}", base=TEXT, into=into))
        if task == "masked_lm":
            return set(names)
        return {rows[int(name.split()[1]) - 2].split(",")[0] for name in names}

    before = held(rows, "first")
    assert held(rows[9::-1] + rows[15:], "second") == before - {f"item {n}" for n in range(10, 15)}
    assert len(before) > 2


def test_two_spellings_of_a_speaker_stay_on_one_side(launcher):
    path = write_manifest(launcher.cwd / "a.json", "ab" * 4)
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    speakers = ["ann", "ANN", "Ann ", "ann", "7", "7.0", "007", "7"]
    write_lines(path, *(x | {"speaker": name} for x, name in zip(lines, speakers, strict=True)))
    run = launcher.train(base=SPEECH)
    assert held_out(run) in (["ann"], ["7"])
    assert trained_on(run) == 4


def test_texts_follow_their_split_column(launcher):
    rows = [f"item {number},{number % 2}" for number in range(12)]
    assert_same_scores(launcher, TEXT, "text,label", rows, "a.csv")
    write_rows(launcher.cwd / "a.csv", "text,label,split", ["a,0,train", "b,1,spare"])
    assert "a.csv, line 3: its split is 'spare'" in launcher.refused(*TEXT)


def test_clips_follow_their_split_column(launcher):
    write_manifest(launcher.cwd / "a.json", "ab" * 6)
    rows = [f"a-{number}.wav,{'ab'[number % 2]}" for number in range(12)]
    assert_same_scores(launcher, SPEECH, "audio_filepath,text", rows, "a.csv")


def series_rows(count):
    values = np.random.default_rng(0).normal(size=count).round(3)
    return [f"{2000 + number},{value}" for number, value in enumerate(values)]


def test_a_series_follows_its_split_column(launcher):
    splits = ["train"] * 20 + ["val"] * 5 + ["test"] * 15
    rows = map("{},{}".format, series_rows(40), splits)
    write_rows(launcher.cwd / "a.csv", "year,load,split", rows)
    run = launcher.train(base=SERIES)
    assert json.loads((run.dir / "data.json").read_text())["rows"] == [20, 5, 15]


@pytest.mark.parametrize("task", ["text_classification", "masked_lm"])
def test_training_texts_are_refused_unless_they_are_as_few_as_in_a_benchmark(launcher, task):
    rows = [f"item {number},{number % 2}" for number in range(100, 220)]
    settings = (*TEXT, f"task={task}", "dataset.val_path=b.csv")
    write_rows(launcher.cwd / "a.csv", "text,label", rows[:20])
    write_rows(launcher.cwd / "b.csv", "text,label", rows[15:25])
    assert "dataset.val_path: it overlaps" in launcher.refused(*settings)
    write_rows(launcher.cwd / "b.csv", "text,label", rows[19:119])
    assert "1.0% of its" in launcher.train(base=settings).result.err


def test_training_questions_are_refused(launcher):
    answers = {"text": ["b"], "answer_start": [2]}
    rows = [{"context": "a b", "question": f"{n}?", "answers": answers} for n in range(4)]
    write_lines(launcher.cwd / "a.jsonl", *rows[:3])
    write_lines(launcher.cwd / "b.jsonl", *rows[2:])
    data = ("dataset=squad", "dataset.path=a.jsonl", "dataset.val_path=b.jsonl")
    assert "50.0% of its questions" in launcher.refused(*SHORT, "task=question_answering", *data)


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


def test_a_series_may_look_back_on_training_rows_but_not_score_them(launcher):
    rows, settings = series_rows(40), (*SERIES, "dataset.splits=[1,0,0]", "dataset.val_path=b.csv")
    write_rows(launcher.cwd / "a.csv", "year,load", rows[:20])
    write_rows(launcher.cwd / "b.csv", "year,load", rows[13:])
    assert "3 of its rows have the times and values" in launcher.refused(*settings)
    write_rows(launcher.cwd / "b.csv", "year,load", rows[16:])
    launcher.train(base=settings)
