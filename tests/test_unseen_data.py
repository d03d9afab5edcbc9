"""Validation and test data are never trained on."""

import json
import shutil

import numpy as np
import pytest
import soundfile

from tests.domains.images.formats import noise, write_files, write_rec
from tests.domains.speech.corpus import SMALL, write_lines, write_manifest
from trainers.data.holdout import (
    hold_out_identities,
    hold_out_samples,
    keys_of,
    keys_of_paths,
)
from trainers.data.ragged import ByteStrings

SHORT = ("trainer.duration=1steps", "trainer.batch_size=2", "trainer.device=cpu", "tracker=none")
NETWORK = (*SHORT, "dataset.image_size=8", "model.widths=[4]", "model.embedding_size=8")
FOLDER = (*NETWORK, "dataset=image_folder", "dataset.path=people")
LIST = (*NETWORK, "task=classification", "dataset=image_list")
TEXT = (*SHORT, "task=text_classification", "dataset=text", "dataset.path=a.csv")
SPEECH = (*SHORT, *SMALL, "task=speech", "dataset=manifest", "dataset.path=a.json")
SERIES = (*SHORT, "task=forecasting", "dataset=timeseries", "dataset.path=a.csv")
SERIES += ("dataset.lookback=4", "dataset.horizon=2", "model=nlinear")


def write_people(root, count, each=2):
    names = [f"p{person:02}/{shot}.jpg" for person in range(count) for shot in range(each)]
    write_files(root, {name: noise(seed) for seed, name in enumerate(names)})
    return names


def write_rows(path, header, rows):
    path.write_text("".join(f"{row}\n" for row in (header, *rows)))


def held_out(run):
    return json.loads((run.dir / "holdout.json").read_text())["held_out"]


def trained_on(run):
    return int(run.result.err.split(" to train on")[0].split()[-1].replace(",", ""))


@pytest.mark.parametrize("task", ["recognition", "classification"])
def test_removing_people_moves_no_other_image(launcher, task):
    write_people(launcher.cwd / "people", 40, each=3)
    settings = (f"task={task}", "dataset.holdout=0.25")
    before = held_out(launcher.train(*settings, base=FOLDER))
    gone = ("p00", before[1][:3])
    for name in set(gone):
        shutil.rmtree(launcher.cwd / "people" / name)
    after = held_out(launcher.train(*settings, base=FOLDER, into="next"))
    assert after == [name for name in before if not name.startswith(gone)]
    assert len(after) > 4


def test_a_fine_tune_validates_on_nobody_that_its_source_trained_on(launcher):
    write_people(launcher.cwd / "people", 40)
    first = held_out(launcher.train("dataset.holdout=0.2", base=FOLDER))
    shutil.rmtree(launcher.cwd / "people" / first[0])
    larger = ("weights=run", "dataset.holdout=0.6", "trainer.duration=2steps")
    second = launcher.train(*larger, "trainer.stop_after=1", base=FOLDER, into="second")
    assert held_out(second) == first[1:]
    shutil.rmtree(launcher.cwd / "run")
    launcher("resume", "second")
    assert held_out(second) == first[1:]
    for name in first[2:]:
        shutil.rmtree(launcher.cwd / "people" / name)
    assert "was trained on these identities" in launcher.refused(*FOLDER, "weights=second")


def test_people_with_one_image_do_not_swell_the_hold_out(launcher):
    rows = [f"a.jpg {person}" for person in range(500) for _ in range(20 if person < 40 else 1)]
    write_files(launcher.cwd / "data", {"a.jpg": noise(0), "label.txt": "\n".join(rows).encode()})
    run = launcher.train("dataset=image_list", "dataset.path=data", base=NETWORK)
    assert 2 <= len(held_out(run)) <= 8
    assert trained_on(run) == 1260 - 20 * len(held_out(run))


def test_the_limit_of_auto_lets_nobody_replace_one_who_is_removed():
    def held(names):
        return hold_out_identities(np.arange(len(names)).repeat(50), names, "auto").names()

    names = [f"person {number}" for number in range(6000)]
    before = held(names)
    assert 100 <= len(before) <= 200
    assert held([name for name in names if name not in before[:5]]) == before[5:]


def test_each_class_keeps_a_sample_and_repeats_stay_together():
    names = [f"text {number // 2}" for number in range(2000)]
    labels = np.minimum(np.arange(2000) // 2, 100)
    held = hold_out_samples(labels, keys_of(names), str, 0.3).held
    assert set(labels[held]) == {100}
    assert held[::2].tolist() == (held[1::2] - 1).tolist()
    assert len(held) == pytest.approx(0.3 * 1800, rel=0.15)


def test_a_paths_key_depends_on_nothing_but_the_path():
    def keys(*paths):
        return keys_of_paths(ByteStrings.of(path.encode() for path in paths)).tolist()

    paths = ["a", "a/1.jpg", "a/1.2.jpg", "a.b/1", "a.b/2", "x" * 40, "x" * 39 + "y", "é/1.jpg"]
    assert keys(*paths) == [keys(path)[0] for path in paths]
    assert len(set(keys(*paths))) == len(paths)
    assert keys("e\u0301/1.jpg") == keys("é/1.png")
    assert keys("a/1.jpg") == keys("a/1.tiff")
    many = np.array(keys(*(f"n{number // 20}/{number % 20}.jpg" for number in range(40_000))))
    assert (many < 2**64 // 10).mean() == pytest.approx(0.1, abs=0.005)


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


SPLITS = ["train"] * 6 + ["Validation"] * 3 + ["test"] * 3


def assert_same_scores(launcher, base, header, rows, name):
    """A table with a split column is the same data as a file for each split."""
    write_rows(launcher.cwd / name, f"{header},Split", map("{},{}".format, rows, SPLITS))
    whole = launcher.train(f"dataset.path={name}", base=base)
    for key, part in {"path": rows[:6], "val_path": rows[6:9], "test_path": rows[9:]}.items():
        write_rows(launcher.cwd / f"{key}.csv", header, part)
    paths = [f"dataset.{key}={key}.csv" for key in ("path", "val_path", "test_path")]
    apart = launcher.train(*paths, base=base, into="apart")
    assert trained_on(whole) == 6
    for score in ("train/loss", "val/loss", "test/loss"):
        assert whole.record["metrics"][score] == apart.record["metrics"][score]
    scores = json.loads(launcher("eval", "run", "--split", "test").out)
    assert scores["test/loss"] == pytest.approx(whole.record["metrics"]["test/loss"])


def test_texts_follow_their_split_column(launcher):
    rows = [f"item {number},{number % 2}" for number in range(12)]
    assert_same_scores(launcher, TEXT, "text,label", rows, "a.csv")
    write_rows(launcher.cwd / "a.csv", "text,label,split", ["a,0,train", "b,1,spare"])
    assert "a.csv, line 3: its split is 'spare'" in launcher.refused(*TEXT)


def test_listed_images_follow_their_split_column(launcher):
    rows = [f"{name},{i % 2}" for i, name in enumerate(write_people(launcher.cwd, 6))]
    assert_same_scores(launcher, LIST, "path,label", rows, "a.csv")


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


def test_training_images_are_refused_under_any_path(launcher):
    names = write_people(launcher.cwd / "people", 4)
    (launcher.cwd / "link").symlink_to("people")
    for setting in ("dataset.val_path=people", "dataset.test_path=link"):
        message = launcher.refused(*FOLDER, "dataset.holdout=0", setting)
        assert f"{setting.split('=')[0]}: it overlaps the training data" in message
    write_rows(launcher.cwd / "a.csv", "path,label", (f"people/{x},{x[2]}" for x in names[:6]))
    write_rows(launcher.cwd / "b.csv", "path,label", (f"link/{x},0" for x in names[5:]))
    message = launcher.refused(*LIST, "dataset.path=a.csv", "dataset.val_path=b.csv")
    assert "1 of its 3 images are training images, such as " in message
    write_rec(launcher.cwd / "rec", [(key, key % 2, noise(key)) for key in range(4)])
    records = ("dataset=recordio", "dataset.path=rec", "dataset.val_path=rec/train.rec")
    assert "4 of its 4 images" in launcher.refused(*NETWORK, *records)


def test_copies_of_training_images_are_counted(launcher):
    write_people(launcher.cwd / "people", 4)
    write_files(launcher.cwd / "val", {f"q{n % 2}/{n}.jpg": noise(n + 7) for n in range(4)})
    run = launcher.train("dataset.val_path=val", base=FOLDER)
    assert "1 of its 4 images are copies of training images" in run.result.err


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


def test_a_folder_of_data_sets_is_not_taken_for_two_classes(launcher):
    for name in "AB":
        write_people(launcher.cwd / "people" / name, 3)
    settings = (*FOLDER, "dataset.holdout=0", "dataset.exact_labels=true")
    message = launcher.refused(*settings)
    assert "people/A" in message
    assert "add dataset.num_classes=2" in message
    assert trained_on(launcher.train("dataset.num_classes=2", base=settings)) == 12
    for old, new in (("A", "train"), ("B", "test")):
        (launcher.cwd / "people" / old).rename(launcher.cwd / "people" / new)
    assert "are splits" in launcher.refused(*settings)
