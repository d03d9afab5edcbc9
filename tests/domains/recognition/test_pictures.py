import base64
import io
import json
import re

import numpy as np
import pytest
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from launcher.results.report import report_html
from launcher.results.rows import rows_below
from tests.domains.images.formats import encode, write_files
from tests.domains.recognition import plain
from trainers.domains.recognition.plots import pairs_around, worst_of, worst_pairs_plot
from trainers.domains.recognition.scores import ScoredPairs, compare_all


def test_the_report_and_tensorboard_show_the_weights_that_are_kept(launcher):
    draw, labels = np.random.default_rng(0), np.arange(60) // 5
    faces = draw.integers(160, size=(12, 8, 8))[labels] + draw.integers(96, size=(60, 8, 8))
    names = [f"{label:02}/<b>$é{n:02}$.png" for n, label in enumerate(labels)]
    for folder, images in (("train", faces ^ 1), ("faces", faces)):
        write_files(launcher.cwd / folder, dict(zip(names, map(encode, images), strict=True)))
    settings = (
        *("dataset=image_folder", "dataset.path=train", "dataset.val_path=faces"),
        *("dataset.image_size=8", "model.widths=[4]", "trainer.batch_size=8", "trainer.device=cpu"),
        *("trainer.duration=20steps", "eval.every=2", "trainer.patience=2"),
    )
    run = launcher.train(
        "objective.name=val/map_at_r", "objective.mode=min", base=settings, DRAW_PLOTS="1"
    )
    assert "Keeping the best weights" in run.result.err
    assert "warning" not in run.result.err
    launcher("predict", "run", "faces", "--out", "all.npy")
    embeddings = np.load(launcher.cwd / "all.npy").astype(float)
    cosines, same = plain.all_pairs(embeddings, labels)

    page = report_html("runs", rows_below(run.dir))
    assert "<b>" not in page
    data = json.loads(re.search('application/json">(.*?)</script>', page)[1])
    plots = data["rankings"][0]["runs"][0]["plots"]["val_path (val)"]
    roc = dict(zip(plots["roc"]["far"], plots["roc"]["tar"], strict=True))
    assert (min(roc), roc[1]) == (pytest.approx(1 / 1650, rel=1e-3), 1)
    impostors = np.sort(cosines[~same])[::-1]
    assert roc[min(roc)] == pytest.approx((cosines[same] > impostors[1]).mean(), abs=1e-3)
    for power in (1, 2):
        assert roc[10**-power] == pytest.approx(run.record["metrics"][f"val/tar_at_far_1e-{power}"])

    scores = plots["scores"]
    assert scores["threshold"] == run.record["metrics"]["val/threshold"]
    for kind, chosen in (("genuine", same), ("impostor", ~same)):
        counts = np.histogram(cosines[chosen], scores["edges"])[0]
        assert scores[kind] == pytest.approx(counts / chosen.sum(), abs=1e-3)

    pairs = plots["pairs"]["pairs"]
    assert [pair["same"] for pair in pairs] == [True] * 6 + [False] * 6
    worst = pairs[0]["cosine"], pairs[6]["cosine"]
    assert worst == pytest.approx((cosines[same].min(), impostors[0]), abs=1e-5)
    assert len({frozenset(pair["names"]) for pair in pairs}) == 12
    for pair in pairs:
        first, second = map(names.index, pair["names"])
        assert pair["cosine"] == pytest.approx(embeddings[first] @ embeddings[second], abs=1e-5)
        shown = Image.open(io.BytesIO(base64.b64decode(data["images"][pair["images"][1]]))).convert(
            "L"
        )
        assert np.abs(faces[second] - shown).mean() < 5

    board = EventAccumulator(str(run.dir / "tensorboard")).Reload()
    assert {"val/roc", "val/scores", "val/worst_pairs"} <= set(board.Tags()["images"])


@pytest.mark.parametrize("seed", range(5))
def test_the_worst_pairs_are_the_worst_of_all(seed):
    labels = np.arange(40) // 10
    units = torch.randn(40, 3, generator=torch.Generator().manual_seed(seed))
    units[::10] = units[0] + 1e-2 * units[::10]  # four identities have nearly the same image
    units = torch.nn.functional.normalize(units)
    cosines, same = plain.all_pairs(units.double().numpy(), labels)
    worst = worst_of(pairs_around(compare_all(units, labels).hardest, units.numpy(), labels))
    expected = [*np.sort(cosines[same])[:6], *np.sort(cosines[~same])[::-1][:6]]
    assert worst.cosines == pytest.approx(expected, abs=1e-6)


def test_samples_that_are_no_images_get_no_picture():
    pairs = ScoredPairs(np.array([[0, 1]]), np.zeros(1), np.ones(1, bool))
    assert worst_pairs_plot("set", [(torch.zeros(5), 0)] * 2, pairs) == {}
