"""Helpers for the tests that validation and test data are never trained on."""

import json

import pytest

SHORT = ("trainer.duration=1steps", "trainer.batch_size=2", "trainer.device=cpu", "tracker=none")
SPLITS = ["train"] * 6 + ["Validation"] * 3 + ["test"] * 3


def write_rows(path, header, rows):
    path.write_text("".join(f"{row}\n" for row in (header, *rows)))


def held_out(run):
    return json.loads((run.dir / "holdout.json").read_text())["held_out"]


def trained_on(run):
    return int(run.result.err.split(" to train on")[0].split()[-1].replace(",", ""))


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
