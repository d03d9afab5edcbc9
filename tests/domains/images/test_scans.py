import logging
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.command import wait_until
from tests.domains.images.formats import flat, open_data, shades, write_files, write_idx, write_rec
from trainers.domains.images import files
from trainers.domains.images.recordio import RecordFile
from trainers.errors import InputError

RECORDS = [(key, key % 2, flat(key)) for key in range(4)]
FILES = {"a/1.png": flat(0), "a/deep/2.png": flat(1), "b/1.png": flat(2)}


@pytest.fixture(autouse=True)
def scanned(monkeypatch):
    """Every scan counts as long. Lists the calls that one makes."""
    monkeypatch.setattr(files, "_MIN_SAMPLES", 1)
    calls, heads, scandir = [], RecordFile.heads, os.scandir
    monkeypatch.setattr(RecordFile, "heads", lambda *a: calls.append(a) or heads(*a))
    monkeypatch.setattr(os, "scandir", lambda path: calls.append(path) or scandir(path))
    return calls


def test_a_folder_is_scanned_again_only_when_it_changes(tmp_path, scanned, cache_home):
    write_files(tmp_path, FILES)
    before = sorted(tmp_path.rglob("*"))
    first = open_data("image_folder", tmp_path).train
    assert sorted(tmp_path.rglob("*")) == before
    assert [file.suffix for file in cache_home.glob("launcher/indexes/*")] == [".npz"]
    scanned.clear()
    again = open_data("image_folder", tmp_path).train
    assert not scanned
    assert (again.fingerprint(), again.class_names) == (first.fingerprint(), ["a", "b"])
    write_files(tmp_path, {"a/deep/3.png": flat(7)})
    os.utime(tmp_path / "a/deep", (0, 0))  # in case the clock hasn't ticked
    assert shades(open_data("image_folder", tmp_path).train) == [0, 1, 7, 2]


def test_a_cached_rec_keeps_its_damage_and_notices_a_new_index(tmp_path, scanned):
    offsets = write_rec(tmp_path, RECORDS)
    write_idx(tmp_path, offsets | {1: 4})
    assert shades(open_data("recordio", tmp_path, max_damaged=1).train) == [0, 2, 3]
    scanned.clear()
    assert shades(open_data("recordio", tmp_path, max_damaged=1).train) == [0, 2, 3]
    with pytest.raises(InputError, match="key 1"):
        open_data("recordio", tmp_path).train  # noqa: B018
    assert [call for call in scanned if isinstance(call, tuple)] == []  # no header was read
    (tmp_path / "train.idx").unlink()
    assert shades(open_data("recordio", tmp_path).train) == [0, 1, 2, 3]


def test_a_damaged_or_unwritable_cache_is_harmless(tmp_path, cache_home, monkeypatch, caplog):
    write_rec(tmp_path, RECORDS)
    labels = open_data("recordio", tmp_path).train.labels.tolist()
    (file,) = cache_home.glob("launcher/indexes/*")
    whole, written = file.read_bytes(), np.int32(labels).tobytes()
    for content in (b"", whole[:-30], whole.replace(written, written[::-1])):
        assert content != whole
        file.write_bytes(content)
        assert open_data("recordio", tmp_path).train.labels.tolist() == labels
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "train.rec"))
    assert open_data("recordio", tmp_path).train.labels.tolist() == labels
    assert "Set XDG_CACHE_HOME" in caplog.text


def test_of_several_at_once_only_one_scans(tmp_path, caplog):
    caplog.set_level(logging.INFO, "trainers")
    scanners = []

    def scan():
        scanners.append(threading.get_ident())
        wait_until(lambda: caplog.text.count("Waiting for another") == 2, timeout=20)
        return {"labels": np.arange(3)}

    with ThreadPoolExecutor(3) as pool:
        jobs = [pool.submit(files.cached_scan, tmp_path, scan, bool) for _ in range(3)]
    assert [job.result()["labels"].tolist() for job in jobs] == [[0, 1, 2]] * 3
    assert len(scanners) == 1


def test_a_long_scan_shows_progress(tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "trainers")
    monkeypatch.setattr(files, "_SECONDS_BETWEEN_REPORTS", 0)
    write_files(tmp_path, FILES)
    write_rec(tmp_path, RECORDS)
    assert [len(open_data(o, tmp_path).train) for o in ("image_folder", "recordio")] == [3, 4]
    assert f"Scanning {tmp_path}: 1 of 2 folders." in caplog.messages
    assert f"Scanning {tmp_path}/train.rec: 0 of 2 records." in caplog.messages


def test_a_long_list_is_opened_and_fingerprinted_from_few_files(tmp_path, monkeypatch):
    write_files(tmp_path, FILES | {"label.txt": b"a/1.png 0\nb/1.png 1\n" * 25_000})
    touched, read, isfile = [], files._read, os.path.isfile
    monkeypatch.setattr(files, "_read", lambda path: touched.append(path) or read(path))
    monkeypatch.setattr(os.path, "isfile", lambda path: touched.append(path) or isfile(path))
    monkeypatch.delattr(files, "decode_image")
    assert open_data("image_list", tmp_path).train.fingerprint()
    assert 0 < len(touched) < 2100
