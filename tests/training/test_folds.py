"""Cross-validation: `dataset.folds` and `dataset.fold`."""

import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from launcher.job.build import build_trainer
from tests.composing import COMPOSER
from trainers.data.holdout import hold_out_groups, hold_out_samples, keys_of
from trainers.data.protocols import Fold, holdout_of
from trainers.errors import InputError
from trainers.world import World

NOTHING = keys_of([])


def folds_of(labels, names, count):
    keys = keys_of(names)
    return [hold_out_samples(labels, keys, str, Fold(k, count)).held for k in range(count)]


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.lists(st.integers(2, 17), min_size=3, max_size=6), st.integers(2, 6))
def test_folds_are_disjoint_cover_all_and_share_each_class_evenly(sizes, count):
    labels = np.repeat(np.arange(len(sizes)), sizes)
    folds = folds_of(labels, map(str, range(len(labels))), count)
    assert sorted(np.concatenate(folds)) == list(range(len(labels)))
    counts = np.array([np.bincount(labels[held], minlength=len(sizes)) for held in folds])
    assert np.ptp(counts, axis=0).max() <= 1
    assert np.ptp(counts.sum(axis=1)) <= 1


def test_repeats_share_a_fold_and_a_class_of_one_is_always_trained_on():
    names = [f"text {number // 2}" for number in range(40)] + ["rare"]
    folds = folds_of(np.array([0] * 40 + [1]), names, 4)
    assert [set(Counter(names[i] for i in held).values()) for held in folds] == [{2}] * 4
    assert sorted(np.concatenate(folds)) == list(range(40))


def test_a_new_sample_moves_fewer_samples_than_there_are_folds():
    before, after = (folds_of(np.zeros(n, int), map(str, range(n)), 5) for n in (500, 501))
    assert sum(len(set(a) - set(b)) for a, b in zip(before, after, strict=True)) < 5


def test_as_many_folds_as_speakers_leave_one_out_and_more_are_refused():
    speakers = ["ann"] * 9 + ["bo", "cy", "bo", ""]

    def held(fold):
        return hold_out_groups(speakers, speakers.__getitem__, fold, NOTHING, "speakers").names()

    assert sorted(held(Fold(k, 3)) for k in range(3)) == [["ann"], ["bo"], ["cy"]]
    with pytest.raises(InputError, match=r"dataset\.folds=4: .* only 3 speakers"):
        held(Fold(0, 4))


def write_text_data(folder):
    rows = [f"w{n} is word number {n},{'ab'[n % 2]}" for n in range(30)]
    (folder / "rows.csv").write_text("\n".join(["text,label", *rows]))
    answers = [{"text": "word", "answer_start": 2}]
    articles = [
        {
            "title": f"title {n}",
            "paragraphs": [
                {
                    "context": f"a word {n}",
                    "qas": [{"id": str(n), "question": "?", "answers": answers}],
                }
            ],
        }
        for n in range(9)
    ]
    (folder / "squad.json").write_text(json.dumps({"data": articles}))


BERT = Path(__file__).parents[1] / "format-1" / "text_classification"
TEXT = f"model.config={BERT} model.tokenizer={BERT}"
GLYPHS = "dataset=glyphs dataset.num_classes=9 dataset.samples_per_class=4 dataset.image_size=8"


@pytest.mark.parametrize(
    "overrides",
    [
        f"task=recognition {GLYPHS}",
        f"task=classification {GLYPHS}",
        "task=speech dataset.num_samples=12 model.widths=[8,8] model.kernels=[3,3]",
        f"task=text_classification dataset=text dataset.path=rows.csv {TEXT}",
        f"task=masked_lm dataset=text dataset.path=rows.csv task.max_tokens=8 {TEXT}",
        f"task=question_answering dataset=squad dataset.path=squad.json {TEXT} "
        "task.max_tokens=64 task.stride=8",
    ],
    ids=lambda text: text.split()[0],
)
def test_each_task_validates_on_every_sample_once(tmp_path, monkeypatch, overrides):
    write_text_data(tmp_path)
    monkeypatch.chdir(tmp_path)
    held = []
    for fold in range(3):
        own = f"dataset.folds=3 dataset.fold={fold} seed={fold} trainer.batch_size=2 tracker=none"
        config = COMPOSER.compose([*overrides.split(), *own.split()])
        holdout = build_trainer(config, World(torch.device("cpu")), tmp_path / "run").task.holdout
        held += holdout.held.tolist()
    assert sorted(held) == list(range(len(holdout.held) + len(holdout.kept)))


def test_eval_scores_the_runs_fold_and_another_fold_cannot_start_from_it(launcher):
    write_text_data(launcher.cwd)
    base = f"task=text_classification dataset=text dataset.path=rows.csv dataset.folds=3 {TEXT}"
    base = (*base.split(), "trainer.batch_size=4", "trainer.duration=2steps", "tracker=none")
    run = launcher.train("dataset.fold=1", base=base)
    assert len(json.loads((run.dir / "holdout.json").read_text())["held_out"]) == 10
    scores = {k: x for k, x in run.record["metrics"].items() if k.startswith("val/")}
    assert json.loads(launcher("eval", "run").out) == scores
    error = launcher.refused(*base, "dataset.fold=2", "weights=run")
    assert "dataset.fold=2: the run that this one starts from was trained on these texts" in error


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("dataset.fold=1", "dataset.fold: also give the number of parts"),
        ("dataset.folds=3 dataset.fold=3", "numbered from 0 to 2"),
        ("dataset.folds=3 dataset.holdout=0", "dataset.folds: this job holds nothing out"),
        ("dataset.folds=5", "dataset.folds=5: each fold needs at least 2, and only 9 identities"),
    ],
)
def test_a_fold_that_cannot_be_held_out_is_refused(launcher, overrides, message):
    assert message in launcher.refused(*GLYPHS.split(), *overrides.split())


def test_a_subclass_of_a_shipped_data_set_need_not_take_the_keys(launcher):
    (launcher.cwd / "subclass.py").write_text(
        "from trainers.domains.images.generated import Glyphs\nclass Mine(Glyphs): pass\n"
    )
    own = ("dataset._target_=subclass.Mine", "dataset.num_classes=12", "dataset.folds=3")
    assert "4 identities" in launcher.train(*own).result.err


def test_a_data_set_of_ones_own_asks_by_its_attributes():
    class Data:
        holdout, folds, fold = "auto", 4, 3

    assert holdout_of(Data()) == Fold(3, 4)
    Data.folds = [[0], [1]]
    with pytest.raises(InputError, match="rename them"):
        holdout_of(Data())
