"""A result belongs to its data."""

import os
import shutil

import numpy as np
import pytest

from tests.domains.images.formats import (
    encode,
    insightface,
    noise,
    open_data,
    write_files,
    write_idx,
    write_rec,
)
from trainers.errors import InputError

SMALL = (
    *("dataset.image_size=4", "model.widths=[4]", "model.embedding_size=4", "tracker=none"),
    *("trainer.batch_size=4", "trainer.device=cpu", "trainer.duration=2steps", "eval.every=null"),
)
FOLDER = ("task=classification", "dataset=image_folder", "dataset.path=data", *SMALL)


def bitmap(shade):
    """All have the same size."""
    return encode(np.full((4, 4), shade), "bmp")


def write_folder(root, count):
    write_files(root, {f"{n % 2}/{n:04}.bmp": b for b in [bitmap(0)] for n in range(count)})


def test_a_resume_notices_one_image_of_many_and_accepts_a_copy(launcher):
    write_folder(launcher.cwd / "data", 1100)
    run = launcher.train("trainer.stop_after=1", base=FOLDER)
    shutil.copytree(launcher.cwd / "data", launcher.cwd / "copy", copy_function=shutil.copy)
    before = run.snapshot()
    for folder in ("data", "copy"):
        file = launcher.cwd / folder / "0/0002.bmp"
        times = file.stat().st_atime_ns, file.stat().st_mtime_ns
        file.write_bytes(bitmap(9))
        os.utime(file, ns=times)
        assert str(file) in launcher.refused("resume", "run", f"dataset.path={folder}")
    assert run.snapshot() == before
    file.write_bytes(bitmap(0))
    launcher("resume", "run", "dataset.path=copy")
    assert run.record["status"] == "finished"


def test_a_finished_run_does_not_answer_for_other_data(launcher):
    data = launcher.cwd / "data"
    write_folder(data, 20)
    write_folder(launcher.cwd / "test", 4)
    run = launcher.train("dataset.test_path=test", base=FOLDER)
    for name in ("data/1/0001.bmp", "data/1/new.bmp", "data/2/new.bmp", "test/0/0000.bmp"):
        file = launcher.cwd / name
        original = file.read_bytes() if file.exists() else None
        write_files(launcher.cwd, {name: bitmap(9)})
        assert str(file) in launcher.refused("resume", "run")
        if name == "data/1/0001.bmp":
            assert str(file) in launcher.refused("eval", "run")
            launcher("eval", "run", "data=current")
        file.write_bytes(original) if original else file.unlink()
    write_files(data, {"notes.txt": b"", "0/.DS_Store": b""})
    assert launcher("resume", "run").out == run.result.out


def test_data_current_trains_on_with_more_images_but_not_with_other_classes(launcher):
    write_folder(launcher.cwd / "data", 20)
    run = launcher.train("trainer.stop_after=1", base=FOLDER)
    write_files(launcher.cwd, {"data/2/new.bmp": bitmap(9)})
    assert "other classes" in launcher.refused("resume", "run", "data=current")
    shutil.rmtree(launcher.cwd / "data/2")
    write_files(launcher.cwd, {"data/1/new.bmp": bitmap(9)})
    assert "data=current" in launcher.refused("resume", "run")
    launcher("resume", "run", "data=current")
    (accepted,) = run.record["inputs"]["accepted"]
    assert accepted["paths"] == [str(launcher.cwd / "data/1/new.bmp")]
    assert accepted["before"]["files"]["train"] != run.record["inputs"]["files"]["train"]


def test_the_files_that_a_users_own_data_set_names_are_watched(launcher):
    (launcher.cwd / "own.py").write_text("import mine\ndef line(file): return mine.Line()\n")
    (file := launcher.cwd / "labels.txt").write_text("0 1")
    own = (
        "-cd",
        "conf",
        "task=regression",
        "dataset._target_=own.line",
        "+dataset.file=labels.txt",
    )
    launcher.train("trainer.stop_after=1", base=own)
    file.write_text("1 1")
    assert str(file) in launcher.refused("resume", "run")


def test_an_image_that_stopped_the_run_may_be_replaced(launcher):
    write_folder(launcher.cwd / "data", 1100)
    (file := launcher.cwd / "data/0/0002.bmp").write_bytes(b"junk")
    whole = ("dataset.holdout=0", "trainer.batch_size=1100")
    run = launcher.train(*whole, base=FOLDER, code=2)
    assert str(file) in run.record["error"]
    file.write_bytes(bitmap(0))
    launcher("resume", "run")


@pytest.mark.parametrize("order", [list, sorted])
def test_a_truncated_index_is_refused(tmp_path, order):
    records = insightface([n // 4 for n in range(24)], [noise(n) for n in range(24)])
    offsets = write_rec(tmp_path, records)
    write_idx(tmp_path, dict(order(offsets.items())[:17]))
    with pytest.raises(InputError, match=r"train\.idx is truncated"):
        len(open_data("recordio", tmp_path).train)
