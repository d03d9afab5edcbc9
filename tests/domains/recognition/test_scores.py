import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.domains.images.formats import encode, write_files
from tests.domains.recognition import plain
from trainers.domains.images.dataset import Selection
from trainers.domains.recognition.pairs import Pairs, draw_pairs, images_to_compare
from trainers.domains.recognition.scores import best_threshold, compare_all
from trainers.domains.recognition.verification_sets import LabelledSet, PairList
from trainers.monitor.values import numbers_in

SMALL = ("dataset.image_size=8", "model.widths=[4]", "model.embedding_size=8", "trainer.device=cpu")


def test_a_labelled_set_is_scored_on_all_pairs_at_the_rates_that_they_support(launcher):
    draw, labels = np.random.default_rng(0), np.arange(200) // 5
    faces = draw.integers(160, size=(40, 8, 8))[labels] + draw.integers(96, size=(200, 8, 8))
    images = {f"{n // 5:02}/{n:03}.png": encode(face) for n, face in enumerate(faces)}
    write_files(launcher.cwd / "faces", images)
    write_files(launcher.cwd / "train", images)
    data = ("dataset=image_folder", "dataset.path=train", "dataset.val_path=faces")
    run = launcher.train("trainer.duration=10steps", "eval.every=10", base=(*data, *SMALL))
    launcher("predict", "run", "faces", "--out", "all.npy")
    embeddings = np.load(launcher.cwd / "all.npy").astype(float)
    scores = {k[4:]: v for k, v in run.record["metrics"].items() if k.startswith("val/")}

    drawn = draw_pairs("val", labels, labels)
    first, second = embeddings[drawn.images.indices[drawn.members.T]]
    cosines, threshold = (first * second).sum(axis=1), scores.pop("threshold")
    accuracies = [((cosines > t) == drawn.same).mean() for t in np.linspace(-1, 1, 401)]
    assert ((cosines > threshold) == drawn.same).mean() == max(accuracies) > 0.6
    assert scores.pop("accuracy") == pytest.approx(max(accuracies), abs=scores.pop("accuracy_std"))

    pairs, powers = plain.all_pairs(embeddings, labels), (1, 2, 3)  # of 19,500 impostors
    expected = plain.rates(*pairs, powers) | plain.thresholds(*pairs, powers)
    assert scores == pytest.approx(expected | plain.retrieval(embeddings, labels), abs=1e-6)


@settings(max_examples=25)
@given(st.integers(0, 99), st.sampled_from([2, 9, 70]), st.sampled_from([1, 7, 200]), st.booleans())
def test_blocks_ties_and_lone_images_change_no_score(seed, classes, rows, tied):
    draw = np.random.default_rng(seed)
    labels = draw.integers(classes, size=90)
    units = draw.normal(size=(classes, 16))[labels] + 1.5 * draw.normal(size=(90, 16))
    units = np.sign(units) / 4 if tied else units / np.linalg.norm(units, axis=1, keepdims=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("trainers.domains.recognition.scores._BLOCK_ROWS", rows)
        found, hardest, roc = compare_all(torch.from_numpy(units), labels)
        assert compare_all(torch.from_numpy(units), labels, roc=False)[0] == found
    assert found == pytest.approx(plain.retrieval(units, labels))

    (cosines, same), powers = plain.all_pairs(units, labels), range(1, 5)
    tars = [roc.tar_at(1 / 10**n) for n in powers]
    assert [roc.area(), *tars] == pytest.approx([*plain.rates(cosines, same, powers).values()])
    thresholds = [roc.thresholds[n] for n in powers]
    expected = plain.thresholds(cosines, same, powers)
    assert thresholds == pytest.approx([*expected.values()], abs=1e-6)
    assert [(cosines[same] > threshold).mean() for threshold in thresholds] == tars
    assert roc.histograms.sum(axis=1).tolist() == [same.sum(), roc.impostors]

    first, second = hardest.members.T
    assert hardest.cosines == pytest.approx((units[first] * units[second]).sum(axis=1), abs=1e-6)
    assert np.array_equal(hardest.same, labels[first] == labels[second])
    extremes = hardest.cosines[hardest.same].min(), hardest.cosines[~hardest.same].max()
    assert extremes == pytest.approx((cosines[same].min(), cosines[~same].max()), abs=1e-6)


def test_listed_pairs_give_their_thresholds_unless_they_are_of_one_kind():
    draw, members = np.random.default_rng(0), np.arange(4000).reshape(-1, 2)
    same, units = np.arange(2000) % 2 == 0, draw.normal(size=(4000, 8))
    units[1::4] += units[::4]
    units /= np.linalg.norm(units, axis=1, keepdims=True)
    cosines = (units[::2] * units[1::2]).sum(axis=1)

    def scores(flags):
        pairs = Pairs("set", [(torch.zeros(1), 0)] * 4000, members, flags)
        return numbers_in(PairList(pairs).scores(lambda _: torch.from_numpy(units)))

    found = scores(same)
    expected = plain.rates(cosines, same, (1, 2)) | plain.thresholds(cosines, same, (1, 2))
    assert {name: found.pop(name) for name in expected} == pytest.approx(expected)
    assert set(found) == {"accuracy", "accuracy_std", "threshold"}
    assert set(scores(same | True)) == {"accuracy", "accuracy_std"}


def test_embeddings_that_are_not_finite_give_no_score_and_no_picture():
    def whole(data, labels):
        return Selection(data, np.arange(len(labels)), labels)

    units = torch.eye(40)
    units[3] = torch.nan
    faces = LabelledSet("set", [(torch.zeros(1, 2, 2), 0)] * 40, np.arange(40) // 4, whole)
    scores = faces.scores(lambda _: units)
    assert {"threshold", "rank1"} <= set(scores)
    assert np.isnan(list(scores.values())).all()


def test_a_collapsed_model_retrieves_nothing():
    found = compare_all(torch.full((12, 4), 0.5), np.arange(12) // 4).retrieval
    assert found == {"rank1": 0, "rank5": 0, "map_at_r": 0}


def test_the_threshold_of_separable_pairs_lies_in_the_middle_of_the_gap():
    cosines, same = np.array([0.901, 0.701, 0.299, 0.1]), np.array([True, True, False, False])
    assert best_threshold(2 - 2 * cosines, same) == 0.5


def test_a_large_set_is_compared_in_part_by_whole_identities():
    labels, drawn = np.arange(100_000) // 50, np.arange(0, 100_000, 100)
    chosen = images_to_compare(labels, drawn, 20_000)
    assert len(chosen) == 20_000
    assert np.isin(drawn, chosen).all()
    assert np.count_nonzero(np.bincount(labels[chosen]) == 50) >= 380
