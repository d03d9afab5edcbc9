import math

import pytest
import torch
import torch.nn.functional as F

from tests.partial_fc.reference import assert_near, assert_same, make_batch, snapshot, train_step
from trainers import Margin, PartialFC
from trainers.partial_fc.dense import DenseHead
from trainers.partial_fc.margin import AdaFace, arcface, cosface, sphereface

# Computed in float64 from the definition, s·(cos(m1·θ + m2) − m3), and cross-checked against
# arcface_torch/losses.py of insightface commit 7fadd42. Some of the angles pass π.
EMBEDDINGS = [
    [0.224, -0.474, -0.958, -0.087, -0.029],
    [-0.519, -0.746, 0.916, -0.467, -1.626],
    [1.277, -0.641, -1.457, -0.624, 1.878],
    [1.278, -0.666, 1.857, -1.146, 0.78],
    [0.26, 1.209, 0.354, -0.151, 1.131],
    [-1.836, -0.595, -1.281, 1.015, -0.607],
]
CENTERS = [
    [1.631, 0.696, 1.093, -0.794, 0.457],
    [-0.675, -0.765, -0.658, -0.091, 0.506],
    [1.055, -0.643, -1.193, -1.12, -0.598],
    [0.163, -1.595, -0.477, 0.204, -1.727],
    [1.087, -0.384, 1.428, -0.658, -1.731],
    [0.664, -0.419, 1.811, 0.071, 0.555],
]
LABELS = [2, 3, 2, 5, 3, 0]
# The margin, the mean loss, and its gradient for the first embedding.
CASES = [
    (arcface(64, 0.5), 48.013054, [-10.88356, -3.66094, -1.53653, 6.33334, 7.52996]),
    (cosface(64, 0.4), 56.778392, [-9.39698, -3.5227, -1.03696, 4.28853, 6.38418]),
    (Margin(64, m2=0.3, m3=0.2), 54.082984, [-10.4143, -3.61731, -1.37883, 5.68786, 7.16828]),
    (sphereface(64, 1.35), 33.255756, [-3.39525, -1.08482, -0.52518, 2.16244, 2.36761]),
]

both_heads = pytest.mark.parametrize("kind", [PartialFC, DenseHead])


@both_heads
@pytest.mark.parametrize(("margin", "expected_loss", "expected_gradient"), CASES)
def test_reference_numbers(kind, margin, expected_loss, expected_gradient):
    head = kind(6, 5, margin=margin)
    head.rows()["centers"].copy_(torch.tensor(CENTERS))
    loss, gradient = train_step(head, torch.tensor(EMBEDDINGS), torch.tensor(LABELS))
    assert loss.item() == pytest.approx(expected_loss, rel=1e-5)
    assert_near(gradient[0], torch.tensor(expected_gradient), 1e-4)


def adaface_loss(embeddings, centers, labels, mean, std, scale=64, margin=0.4, h=0.333):
    """The margin of Kim et al., "AdaFace", 2022, for given statistics of the norms."""
    quality = ((embeddings.detach().norm(dim=1) - mean) / ((std + 1e-3) / h)).clamp(-1, 1)
    cosines = F.normalize(embeddings.double()) @ F.normalize(centers.double()).T
    own = F.one_hot(labels, len(centers)) * quality.new_ones(1)
    angles = (cosines.acos() - own * margin * quality[:, None]).clamp(1e-3, math.pi - 1e-3)
    return F.cross_entropy(scale * (angles.cos() - own * margin * (quality[:, None] + 1)), labels)


@both_heads
def test_adaface_follows_the_paper_with_the_statistics_of_earlier_steps(kind):
    head = kind(30, 8, margin=AdaFace(momentum=0.01), seed=0)
    mean, std = 20, 100
    for step in range(4):
        embeddings, labels = make_batch(12, 30, seed=step)
        embeddings[0] *= 1 + step**2  # In the end, far enough out to be clipped.
        centers = head.rows()["centers"].clone()
        loss, gradient = train_step(head, embeddings, labels)

        expected = adaface_loss(embeddings.requires_grad_(), centers, labels, mean, std)
        expected.backward()
        assert_near(loss, expected)
        assert_near(gradient, embeddings.grad, 1e-4)
        norms = embeddings.detach().norm(dim=1)
        mean, std = 0.01 * mean + 0.99 * norms.mean(), 0.01 * std + 0.99 * norms.std()
        assert_near(head.state_dict()["margin.norm_mean"], mean)
        assert_near(head.state_dict()["margin.norm_std"], std)


@both_heads
def test_adaface_counts_only_training_steps_that_are_taken(kind):
    head, plain = (kind(30, 8, margin=AdaFace(), seed=0) for _ in range(2))
    embeddings, labels = make_batch(12, 30)
    before = snapshot(head.margin)

    head(embeddings, labels).backward()
    assert_same(snapshot(head.margin), before)
    head.zero_grad()
    train_step(head.eval(), embeddings, labels, lr=0)
    train_step(head.train(), embeddings, labels, lr=0, loss_scale=1e39)
    assert_same(snapshot(head.margin), before)

    head(5 * embeddings, labels)  # No backward pass follows.
    train_step(head, embeddings, labels)
    train_step(plain, embeddings, labels)
    assert_same(snapshot(head.margin), snapshot(plain.margin))


def test_adaface_keeps_its_spread_through_a_batch_of_one():
    head = PartialFC(30, 8, margin=AdaFace(momentum=0.5))
    train_step(head, torch.full((1, 8), 8**-0.5), torch.tensor([3]))
    assert (head.margin.norm_mean, head.margin.norm_std) == pytest.approx((10.5, 100))
