"""`eval.gallery`, against a plain version of identification that shares no code with it."""

import csv
import json
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from tests.command import Command
from trainers.domains.recognition import identification
from trainers.domains.recognition.identification import Nearest

SMALL = (
    *("dataset=image_folder", "dataset.path=train", "dataset.image_size=8", "model.widths=[4]"),
    *("model.embedding_size=8", "trainer.batch_size=16", "trainer.duration=4steps", "eval.every=4"),
)
GALLERY, PROBES = "eval.gallery=gallery", "dataset.val_path=probes"


def plain_ranking(probe, gallery, names):
    """Each identity with its best cosine, the nearest first."""
    best = {}
    for embedding, name in zip(gallery, names, strict=True):
        best[name] = max(best.get(name, -2), float(probe @ embedding))
    return sorted(best.items(), key=lambda item: -item[1])


def plain_scores(probes, gallery):
    """The scores, given what `predict` writes for both sets without a gallery."""
    ranks, best_of_known, best_of_strangers = [], [], []
    for probe, name in zip(probes["embedding"], probes["label"], strict=True):
        others = ~np.isclose(gallery["embedding"], probe, atol=1e-6).all(axis=1)
        ranking = plain_ranking(probe, gallery["embedding"][others], gallery["label"][others])
        if name in dict(ranking):
            ranks.append([*dict(ranking)].index(name) + 1)
            best_of_known.append(ranking[0][1])
        else:
            best_of_strangers.append(ranking[0][1])
    ranks, known, strangers = map(np.array, (ranks, best_of_known, best_of_strangers))
    scores = {"rank1": np.mean(ranks == 1), "rank5": np.mean(ranks <= 5)}
    for power in (1, 2):
        if len(strangers) >= 10**power:
            allowed = [t for t in strangers if np.sum(strangers > t) * 10**power <= len(strangers)]
            rates = [np.mean((ranks == 1) & (known > t)) for t in allowed]
            scores[f"tpir_at_fpir_1e-{power}"] = max(rates)
    return scores


def write_people(folder, people, count, seed):
    for person in people:
        (folder / f"p{person}").mkdir(parents=True)
        look = np.random.default_rng(person).integers(256, size=(8, 8, 3))
        noises = np.random.default_rng([seed, person]).normal(0, 35, (count, 8, 8, 3))
        for number, noise in enumerate(noises):
            picture = Image.fromarray((look + noise).clip(0, 255).astype(np.uint8))
            picture.save(folder / f"p{person}/{number}.png")


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A run, a gallery of 12 people, and probes of those and of 40 strangers."""
    launcher = Command(tmp_path_factory.mktemp("gallery"))
    write_people(launcher.cwd / "train", range(100, 112), 4, seed=0)
    write_people(launcher.cwd / "gallery", range(12), 2, seed=1)
    write_people(launcher.cwd / "probes", range(52), 3, seed=2)
    launcher.train(base=SMALL)
    return launcher


def embedded(project, folder):
    project("predict", "run", folder, "--out", f"{folder}.npz")
    return dict(np.load(project.cwd / f"{folder}.npz"))


def gallery_scores(metrics, split="val"):
    prefix = f"{split}/gallery/"
    return {name.removeprefix(prefix): x for name, x in metrics.items() if name.startswith(prefix)}


def scored(project, *overrides):
    return gallery_scores(json.loads(project("eval", "run", *overrides).out))


def without_thresholds(scores):
    return pytest.approx({name: x for name, x in scores.items() if "threshold" not in name})


@pytest.fixture(scope="module")
def sets(project):
    return embedded(project, "probes"), embedded(project, "gallery")


@pytest.fixture(scope="module")
def scores(project):
    return scored(project, GALLERY, PROBES)


@given(st.integers(0, 99), st.integers(1, 30), st.integers(1, 9), st.integers(1, 12))
def test_the_search_in_parts_equals_brute_force(seed, images, identities, part):
    draw = np.random.default_rng(seed)
    probes, gallery = (draw.normal(size=(n, 3)).astype(np.float32) / 4 for n in (7, images))
    labels, nearest = draw.integers(identities, size=images), Nearest(probes)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(identification, "_PROBES_AT_ONCE", 3)
        for first in range(0, images, part):
            left_out = [(4, 0)] if first == 0 else []
            nearest.add(gallery[first : first + part], labels[first : first + part], left_out)
    for number, probe in enumerate(probes):
        start = 1 if number == 4 else 0
        expected = plain_ranking(probe, gallery[start:], labels[start:])[:5]
        found = nearest.identities[number] >= 0
        assert nearest.identities[number, found].tolist() == [name for name, _ in expected]
        assert nearest.cosines[number, found] == pytest.approx([x for _, x in expected], abs=1e-6)


def test_eval_equals_the_plain_version(scores, sets):
    expected = plain_scores(*sets)
    assert expected == without_thresholds(scores)
    assert 0 < expected["tpir_at_fpir_1e-1"] < expected["rank1"] < expected["rank5"]


def test_predict_names_only_as_many_strangers_as_eval_measured(project, scores, sets):
    threshold = f"eval.gallery_threshold={scores['threshold_at_fpir_1e-1']}"
    project("predict", "run", "probes", "--out", "who.npz", GALLERY, threshold)
    found, (probes, gallery) = np.load(project.cwd / "who.npz"), sets
    is_known = np.isin(found["label"], gallery["label"])
    assert np.count_nonzero(found["identity"][~is_known] != "unknown") == 12  # of 120
    rate = np.mean((found["identity"] == found["label"])[is_known])
    assert rate == pytest.approx(scores["tpir_at_fpir_1e-1"])
    for row, probe in enumerate(probes["embedding"]):
        expected = plain_ranking(probe, gallery["embedding"], gallery["label"])[:5]
        assert found["nearest"][row].tolist() == [name for name, _ in expected]
        assert found["cosines"][row] == pytest.approx([x for _, x in expected], abs=1e-5)
    again = scored(project, GALLERY, PROBES, threshold)
    assert (again["tpir"], again["fpir"]) == pytest.approx((rate, 0.1))


def test_a_probe_that_is_in_the_gallery_is_not_its_own_match(project, sets):
    shutil.copytree(project.cwd / "gallery", project.cwd / "leaky")
    for person in (0, 1, 20, 21):  # the last two have no other image there
        (project.cwd / f"leaky/p{person}").mkdir(exist_ok=True)
        shutil.copy(project.cwd / f"probes/p{person}/0.png", project.cwd / f"leaky/p{person}/x.png")
    expected = plain_scores(sets[0], embedded(project, "leaky"))
    assert expected == without_thresholds(scored(project, "eval.gallery=leaky", PROBES))
    expected = plain_scores(sets[0], sets[0])
    assert expected["rank1"] < 1
    assert expected == without_thresholds(scored(project, "eval.gallery=probes", PROBES))


def test_a_run_scores_its_gallery_on_two_ranks_and_predicts_by_that_threshold(project):
    more = ("trainer.devices=2", "trainer.batch_size=8", "dataset.test_path=gallery")
    run = project.train(GALLERY, PROBES, *more, base=SMALL, into="own")
    logged = gallery_scores(run.record["metrics"])
    assert logged == pytest.approx(gallery_scores(json.loads(project("eval", "own").out)), abs=1e-5)
    assert gallery_scores(run.record["metrics"], "test").keys() == {"rank1", "rank5"}
    project("predict", "own", "probes", "--out", "own.csv")
    with (project.cwd / "own.csv").open() as file:
        strangers = [row for row in csv.DictReader(file) if int(row["label"][1:]) >= 12]
    assert sum(row["identity"] != "unknown" for row in strangers) == 1  # of 120


def test_probes_need_no_pairs_and_a_threshold_stays_with_its_gallery(project):
    write_people(project.cwd / "single", range(14), 1, seed=3)
    settings = (GALLERY, "dataset.val_path=single", "eval.gallery_threshold=0.5")
    run = project.train(*settings, "eval.max_samples=8", base=SMALL, into="singles")
    assert run.record["objective"]["name"] == "val/gallery/rank1"
    other = ("predict", "singles", "single", "--out", "x.csv", "eval.gallery=probes")
    assert "eval.gallery_threshold: no threshold is known" in project.refused(*other)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (f"predict run probes --out x.csv {GALLERY}", "eval.gallery_threshold: no threshold"),
        (f"eval run {GALLERY}", "it has none of the identities in the hold-out"),
        (f"eval run eval.gallery=gallery/p0 {PROBES}", "has an identity"),
        ("eval run eval.gallery_threshold=0.5", "also give the known identities"),
    ],
)
def test_mistakes_are_explained(project, words, message):
    assert message in project.refused(*words.split())
