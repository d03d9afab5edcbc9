import json
import shutil

import numpy as np
import pytest
import soundfile

from tests.domains.speech.corpus import (
    build_on,
    chord,
    evaluator,
    whole_batch,
    write_lines,
    write_manifest,
)
from trainers.data.protocols import Damage
from trainers.domains.speech.data import find_clips, read_manifest
from trainers.errors import InputError


def read(path, hz=8000, allowed=0):
    return read_manifest(path, hz, Damage(allowed), transcribed=True)


@pytest.mark.parametrize(
    ("name", "hz", "gains"),
    [("a.wav", 8000, [1]), ("a.flac", 44100, [1.5, 0.5]), ("größe 1.WAV", 16000, [0, 2])],
)
def test_any_rate_format_and_channels_give_the_same_wave(tmp_path, name, hz, gains):
    soundfile.write(tmp_path / name, np.outer(chord(1, hz), gains), hz)
    whole = {"audio_filepath": name, "text": "a"}
    part = {"audio_filepath": str(tmp_path / name), "text": "b", "offset": 0.25, "duration": 0.5}
    rest = whole | {"offset": 0.5, "duration": 0.55}  # rounded up, past the end
    clips = read(write_lines(tmp_path / "m.json", whole, part, rest), hz=16000)
    expected = chord(1, 16000)
    for index, wanted in enumerate([expected, expected[4000:12000], expected[8000:]]):
        assert clips.samples[index] == len(clips[index]) == len(wanted)
        np.testing.assert_allclose(clips[index][300:-300], wanted[300:-300], atol=2e-3)


def test_an_untidy_copy_elsewhere_is_the_same_data(tmp_path):
    clean = read(write_manifest(tmp_path / "m.json", ["café au lait", "007"]))
    (tmp_path / "b" / "c").mkdir(parents=True)
    for number in (0, 1):
        shutil.copy(tmp_path / f"m-{number}.wav", tmp_path / "b" / "c" / f"{number}.wav")
    first = {"audio_filepath": "c\\0.wav", "duration": "0.5", "text": " cafe\u0301  au\tlait\n"}
    second = {"text": "007", "speaker": 4, "offset": None, "audio_filepath": "./c/1.wav"}
    content = f"\ufeff{json.dumps(first)}\r\n\r\n  {json.dumps(second)}"
    (tmp_path / "b" / "m.json").write_bytes(content.encode())
    untidy = read(tmp_path / "b" / "m.json")
    assert [untidy.text(0), untidy.text(1)] == ["café au lait", "007"]
    assert untidy.fingerprint() == clean.fingerprint()
    soundfile.write(tmp_path / "m-1.wav", chord(0.5), 8000)
    assert untidy.fingerprint() != clean.fingerprint()


def test_nemos_other_fields_and_other_tables_are_the_same_data(tmp_path):
    clean = read(write_manifest(tmp_path / "m.json", ["a b", "c", "d"]))
    (tmp_path / "0.txt").write_text("a\r\nb\n")
    other = write_lines(
        tmp_path / "other.json",
        {"audio_filename": "m-0.wav", "text_filepath": "0.txt", "normalized_text": "no"},
        {"audio_file": "m-1.wav", "normalized_text": "c"},
        {"audio_filepath": "m-2.wav", "text": "d", "normalized_text": "no"},
    )
    table = "audio_filename;duration;text\nm-0.wav;0,5;a b\nm-1.wav;;c\nm-2.wav;0.5;d"
    (tmp_path / "m.csv").write_text(table)
    assert (
        read(other).fingerprint() == read(tmp_path / "m.csv").fingerprint() == clean.fingerprint()
    )
    assert bytes(tmp_path / "0.txt") in read(other).file_sets()[0]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("m-0.wav,0.5,hello", "malformed"),
        ('{"path": "m-0.wav", "text": "a"}', "no audio_filepath"),
        ('{"audio_filepath": "m-0.wav"}', "no text"),
        ('{"audio_filepath": "m-0.wav", "text": ["a"]}', "no text"),
        ('{"audio_filepath": "m-0.wav", "text_filepath": "gone.txt"}', "no file .*gone.txt"),
        ('{"audio_filepath": "m-0.wav", "text": "a", "offset": -1}', "its offset is '-1'"),
        ('{"audio_filepath": "m-0.wav", "text": "a", "offset": 0.5}', "lasts 0.50 s"),
        ('{"audio_filepath": "m-0.wav", "text": "a", "duration": 500}', "in seconds"),
        ('{"audio_filepath": "gone.wav", "text": "a"}', "gone.wav: no such file"),
        ('{"audio_filepath": "m.json", "text": "a"}', "can't be read as audio"),
        ('{"audio_filepath": "empty.wav", "text": "a"}', "holds no audio"),
        ('{"audio_filepath": "long.wav", "text": "a"}', "the limit is 1,200"),
    ],
)
def test_a_bad_line_is_named_and_skipped_only_if_allowed(tmp_path, line, cause):
    path = write_manifest(tmp_path / "m.json", ["a"])
    soundfile.write(tmp_path / "empty.wav", np.zeros(0), 8000)
    soundfile.write(tmp_path / "long.wav", np.zeros(12010), 10)
    path.write_text(f"{path.read_text()}\n{line}\n")
    with pytest.raises(InputError, match=f"m.json, line 3: .*{cause}.*max_damaged"):
        read(path)
    assert len(read(path, allowed=1)) == 1


@pytest.mark.parametrize(("content", "cause"), [(b"\n", "is empty"), (b"\xff\xfe{\0", "UTF-8")])
def test_a_file_that_is_no_manifest_is_refused(tmp_path, content, cause):
    (tmp_path / "m.json").write_bytes(content)
    with pytest.raises(InputError, match=cause):
        read(tmp_path / "m.json")


def test_a_clip_is_too_short_exactly_when_its_loss_would_be_infinite(tmp_path):
    # 0.09 s give 10 frames, and 5 outputs. Doubled letters need a blank between them.
    path = write_manifest(tmp_path / "m.json", ["seven", "three", "", "see", "twelve"], [0.09] * 5)
    with pytest.raises(InputError, match=r"line 2: .*m-1.wav is too short.*needs 6.*2 of 5"):
        whole_batch(build_on(path))
    with pytest.raises(InputError, match=r"line 5: .*max_damaged=1"):
        whole_batch(build_on(path, "dataset.max_damaged=1"))
    task = build_on(path, "dataset.max_damaged=2")
    assert task.train_data.references() == ["seven", "", "see"]
    assert task(whole_batch(task)).isfinite()


@pytest.mark.parametrize("damage", ["cut", "nan"])
def test_damaged_test_audio_is_found_before_training(tmp_path, damage):
    train = write_manifest(tmp_path / "m.json", ["a"])
    bad = tmp_path / ("bad.flac" if damage == "cut" else "bad.wav")
    if damage == "cut":
        soundfile.write(bad, chord(3), 8000)
        bad.write_bytes(bad.read_bytes()[:-4000])
    else:
        soundfile.write(bad, np.full(800, np.nan), 8000, subtype="FLOAT")
    lines = [{"audio_filepath": name, "text": "a"} for name in ("m-0.wav", bad.name)]
    test = f"dataset.test_path={write_lines(tmp_path / 'test.json', *lines)}"
    with pytest.raises(InputError, match=f"test.json, line 2: .*{bad.name}"):
        build_on(train, test)
    assert evaluator(build_on(train, test, "dataset.max_damaged=1")).scores("test")["test/loss"] > 0


def test_the_holdout_is_apart_from_training_and_yields_to_validation_data(tmp_path):
    path = write_manifest(tmp_path / "m.json", "abcdefgh", [0.1] * 8)
    task = build_on(path, "dataset.holdout=0.25")
    assert len(task._val) == 2
    assert sorted(task.train_data.references() + task._val.references()) == list("abcdefgh")
    assert len(build_on(path, "dataset.holdout=0.25", f"dataset.val_path={path}").train_data) == 8
    assert build_on(path).objective == ("train/loss", "min")
    assert len(build_on(path, "dataset.holdout=0.001")._val) == 1


def test_a_folder_gives_its_audio_once_in_order(tmp_path):
    (tmp_path / "sub").mkdir()
    for name in ("b.WAV", "sub/a.flac", "a.ogg"):
        soundfile.write(tmp_path / name, chord(0.1), 8000)
    for name in ("._b.WAV", "notes.txt"):
        (tmp_path / name).write_text("not audio")
    (tmp_path / "sub" / "loop").symlink_to(tmp_path)
    clips = find_clips(tmp_path, 8000, Damage())
    assert [clips.names[i] for i in range(len(clips))] == ["a.ogg", "b.WAV", "sub/a.flac"]
    (tmp_path / "memo.m4a").write_text("not for libsndfile")
    with pytest.raises(InputError, match=r"memo\.m4a can't be read"):
        find_clips(tmp_path, 8000, Damage())
