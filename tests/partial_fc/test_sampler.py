import math
from fractions import Fraction

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from trainers.partial_fc import hardware
from trainers.partial_fc.sampler import sample_classes


@given(
    size=st.integers(1, 40) | st.integers(8190, 8300) | st.just(50_000),
    percent=st.integers(1, 100),
    # Some belong to the shards on either side.
    offsets=st.lists(st.integers(-10, 50), min_size=1, max_size=30),
    on_host=st.booleans(),
)
def test_a_sample_is_the_positives_and_the_rate_in_distinct_negatives(
    size, percent, offsets, on_host
):
    labels = torch.tensor(offsets) + 100
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(hardware, "on_host", lambda tensor: on_host)
        sample = sample_classes(labels, range(100, 100 + size), percent / 100, seed=size)
    rows = list(range(size)) if sample.rows is None else sample.rows.tolist()
    live = len(rows) if sample.live is None else min(len(rows), int(sample.live))
    positives = {offset for offset in offsets if 0 <= offset < size}

    assert len(set(rows)) == len(rows)
    assert 0 <= min(rows) <= max(rows) < size
    assert live == min(size, len(positives) + math.ceil(Fraction(percent, 100) * size))
    for offset, slot in zip(offsets, sample.slots_of(labels).tolist(), strict=True):
        if offset in positives:
            assert rows[slot] == offset
            assert slot < min(live, sample.label_slots_end)
        else:
            assert slot == -1


@pytest.mark.parametrize("size", [1000, 9001], ids=["shuffle", "feistel"])
def test_negatives_are_uniform_and_pairwise_independent(size):
    draws, rate = 400, 0.1
    taken = torch.zeros(draws, size)
    for seed in range(draws):
        taken[seed, sample_classes(torch.tensor([0]), range(size), rate, seed).rows] = 1
    taken = taken[:, 1:]

    spread = math.sqrt(draws * rate * (1 - rate))
    deviations = (taken.sum(0) - draws * rate) / spread
    assert deviations.std() == pytest.approx(1, abs=0.08)
    assert deviations.abs().max() < 5
    # Neighbours along either side of the Feistel grid, and on its diagonal.
    for lag in (1, 2, 95, 96):
        assert (taken[:, lag:] * taken[:, :-lag]).mean() == pytest.approx(rate**2, rel=0.08)


def test_sampling_from_a_billion_classes_allocates_for_the_sample_only():
    with torch.profiler.profile(profile_memory=True) as profile:
        sample = sample_classes(torch.tensor([7, 10**9 - 1]), range(10**9), 1e-6, seed=0)
    assert len(sample.rows.unique()) == 1002
    assert max(event.cpu_memory_usage for event in profile.events()) < 4 * 2**20
