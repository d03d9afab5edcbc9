import pickle

import pytest

from tests.command import TINY, Run, assert_same_run
from tests.domains.images.formats import claiming_size, insightface, noise, write_idx, write_rec

SETTINGS = (
    *(override for override in TINY if not override.startswith("dataset.")),
    *("dataset=recordio", "dataset.path=faces", "dataset.image_size=8", "eval.targets=[a.bin]"),
    *("dataset.augment.crop=0.5", "tracker=none"),
)


@pytest.fixture
def train(launcher, cache_home):
    """33 records. One is found damaged on opening, and two only when they are read."""
    images = [noise(seed) for seed in range(33)]
    pairs = (images[:8], [True, False] * 2)
    images[3], images[20] = images[3][:-100], claiming_size(20_000, 20_000)
    folder = launcher.cwd / "faces"
    offsets = write_rec(folder, insightface([key // 11 for key in range(33)], images))
    write_idx(folder, offsets | {12: offsets[12] + 4})
    (launcher.cwd / "a.bin").write_bytes(pickle.dumps(pairs))
    return lambda *overrides, **options: launcher.train(
        *overrides, base=SETTINGS, XDG_CACHE_HOME=str(cache_home), **options
    )


def assert_all_listed(run):
    assert run.series("train/damaged")[6] == 3
    log = (run.dir / "train.log").read_text()
    for key, cause in ((4, "image file is truncated"), (12, "no record"), (21, "it is over")):
        assert f"train.rec, key {key}: can't be read ({cause}" in log


def test_one_too_many_stops_the_run_from_a_worker(train):
    run = train("dataset.max_damaged=2", "trainer.workers=1", code=2)
    assert "train.rec, key" in run.result.err
    assert "more than dataset.max_damaged=2 allows" in run.result.err
    assert "Traceback" not in run.result.err


def test_skipping_is_the_same_with_workers_and_across_a_resume(train):
    unbroken = train("dataset.max_damaged=3", into="unbroken")
    assert_all_listed(unbroken)
    paused = train("dataset.max_damaged=3", "trainer.workers=2", "trainer.stop_after=4")
    assert paused.series("train/damaged")[4] == 3
    train("dataset.max_damaged=3", "trainer.workers=1")
    assert_same_run(Run(paused.dir), unbroken)
    assert_all_listed(paused)


def test_ranks_count_each_others_damaged_samples_once(train):
    assert_all_listed(train("dataset.max_damaged=3", "trainer.devices=2", "trainer.batch_size=4"))
