"""`dataset.balance`, and a data set's own `sample_weights`."""

import numpy as np
import pytest
import torch
from torch.utils.data import default_collate

from trainers.data.loader import Loader
from trainers.domains.images.dataset import Selection
from trainers.errors import InputError
from trainers.world import World


class Weighted:
    """Each sample is its index, and a random number."""

    def __init__(self, count, **attributes):
        self.count = count
        vars(self).update(attributes)

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return index, torch.rand(())


def drawn(data, start, stop, batch=10, rank=0, size=1, **settings):
    loader = Loader(
        World(torch.device("cpu"), rank, size), default_collate, 0, batch, 1, 0, **settings
    )
    batches = [micro for (micro,) in loader.steps(data, start, stop)]
    return [torch.stack(column).numpy() for column in zip(*batches, strict=True)]


@pytest.mark.parametrize("balance", [0.5, 1])
def test_classes_are_drawn_by_a_power_of_their_size(balance):
    sizes = np.array([81, 16, 0, 3])
    labels = np.arange(4).repeat(sizes)
    indices, _ = drawn(Weighted(100, labels=labels), 0, 400, balance=balance)
    expected = sizes ** (1.0 - balance) * (sizes > 0)
    shares = np.bincount(labels[indices.ravel()]) / indices.size
    assert shares == pytest.approx(expected / expected.sum(), abs=0.015)


def test_an_epoch_draws_each_sample_as_often_as_is_due_and_augments_it_anew():
    weights = np.arange(40.0) % 8
    due = 40 * weights / weights.sum()
    indices, randoms = drawn(Weighted(40, sample_weights=torch.tensor(weights)), 0, 8)
    for epoch in (indices[:4], indices[4:]):
        assert np.abs(np.bincount(epoch.ravel(), minlength=40) - due).max() < 1
    assert len(np.unique(randoms)) == randoms.size


@pytest.mark.parametrize("more", [{}, {"lengths": np.arange(40) % 7}])
def test_batches_follow_from_the_step_on_any_number_of_ranks(more):
    data = Weighted(40, sample_weights=np.arange(40), **more)
    whole = np.array(drawn(data, 0, 11))
    shares = [drawn(data, 6, 11, batch=5, rank=rank, size=2) for rank in (0, 1)]
    assert np.array_equal(np.concatenate(shares, axis=2), whole[:, 6:])
    if more:
        assert (np.diff(more["lengths"][whole[0].astype(int)]) >= 0).all()


def test_the_weights_follow_their_samples_through_a_hold_out():
    kept = Selection(
        Weighted(30, sample_weights=np.arange(30) == 25), np.arange(20, 30), np.zeros(10, int)
    )
    loader = Loader(World(torch.device("cpu")), default_collate, 0, 10, 1, 0)
    assert kept.rows[loader.indices(kept, 0)[0]].tolist() == [25] * 10


def test_a_run_of_an_older_format_ignores_them():
    data = Weighted(20, sample_weights=np.arange(20))
    assert np.array_equal(drawn(data, 0, 3, uses_weights=False), drawn(Weighted(20), 0, 3))


@pytest.mark.parametrize("weights", [[1] * 9, [0] * 10, [-1] + [1] * 9, [np.nan] * 10, "auto"])
def test_other_weights_are_refused(weights):
    with pytest.raises(InputError, match="`sample_weights` of Weighted must be"):
        drawn(Weighted(10, sample_weights=weights), 0, 1)


OWN_DATA = """
import torch

class EvenOnly:
    sample_weights, labels, num_classes = [1, 0] * 8, [0, 0, 1, 1] * 4, 2

    def __len__(self):
        return 16

    def __getitem__(self, index):
        return torch.full((3,), float("nan") if index % 2 else index + 1.0), self.labels[index]
"""


def test_a_job_never_draws_a_sample_without_weight(launcher):
    (launcher.cwd / "conf/dataset").mkdir(parents=True, exist_ok=True)
    (launcher.cwd / "conf/dataset/even.yaml").write_text("_target_: even.EvenOnly")
    (launcher.cwd / "even.py").write_text(OWN_DATA)
    settings = ("task=classification", "dataset=even", "model=mlp", "trainer.batch_size=8")
    run = launcher.train("trainer.duration=4steps", "log.every=1", base=("-cd", "conf", *settings))
    assert [*run.series("train/skipped").values()] == [0] * 4
