"""Which samples are held out."""

import numpy as np
import pytest

from trainers.data.holdout import (
    hold_out_samples,
    keys_of,
)


def test_each_class_keeps_a_sample_and_repeats_stay_together():
    names = [f"text {number // 2}" for number in range(2000)]
    labels = np.minimum(np.arange(2000) // 2, 100)
    held = hold_out_samples(labels, keys_of(names), str, 0.3).held
    assert set(labels[held]) == {100}
    assert held[::2].tolist() == (held[1::2] - 1).tolist()
    assert len(held) == pytest.approx(0.3 * 1800, rel=0.15)
