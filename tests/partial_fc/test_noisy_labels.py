"""Sub-centers and inter-class filtering, against plain autograd. test_ranks.py shards them."""

import math

import pytest
import torch

from tests.partial_fc.reference import (
    RULES,
    assert_near,
    assert_same,
    changed_rows,
    make_batch,
    margin_loss,
    optimizer_for,
    snapshot,
    spread,
    train_step,
)
from trainers import Margin, PartialFC

pytestmark = pytest.mark.usefixtures("either_path")


# With 53 classes, the workspaces give one tile; several, of which some are kept; and none kept.
@pytest.mark.parametrize(
    ("count", "threshold", "rule", "workspace_mb"),
    [
        (3, None, "sgd", 64),
        (1, 0.4, "sgd", 64),
        (1, 0.4, "nesterov", 0.001),
        (2, 0.5, "adam", 0.02),
        (5, 0.6, "dampened", 0.001),
        (32, 0.8, "adamw", 64),
    ],
)
def test_unsampled_training_matches_autograd(count, threshold, rule, workspace_mb):
    settings = {"sub_centers": count, "filter_threshold": threshold, "workspace_mb": workspace_mb}
    head = spread(PartialFC(53, 8, 1.0, Margin(16, m2=0.5), seed=0, **settings, **RULES[rule]))
    centers = head.centers.double().requires_grad_()
    optimizer = optimizer_for(centers, 0.01, **RULES[rule])
    for step, size in enumerate([12, 1, 7]):
        embeddings, labels = make_batch(size, 53, seed=step)
        before = centers.detach().clone()
        loss, gradient = train_step(head, embeddings, labels)

        expected = margin_loss(
            embeddings.requires_grad_(), centers, labels, 16, threshold=threshold
        )
        optimizer.zero_grad()
        expected.backward()
        optimizer.step()
        assert_near(loss, expected)
        assert_near(gradient, embeddings.grad, 1e-4)
        assert_near(head.centers - before, centers - before, 3e-4)


def test_accumulated_steps_sample_whole_classes():
    settings = {"sub_centers": 3, "filter_threshold": 0.5, "weight_decay": 0.1, "seed": 0}
    head = spread(PartialFC(201, 8, 0.4, workspace_mb=0.03, **settings))
    before, (embeddings, labels) = snapshot(head), make_batch(12, 201)
    labels[:3] = labels[3]
    head.sample(labels)
    for part in zip(embeddings.requires_grad_().chunk(2), labels.chunk(2), strict=True):
        (head(*part) / 2).backward()
    head.step(0.1)

    sampled = changed_rows(head, before)
    assert len(sampled) == len(labels.unique()) + math.ceil(0.4 * 201)
    inputs = embeddings.detach().requires_grad_(), before["centers"][sampled].requires_grad_()
    margin_loss(*inputs, torch.searchsorted(sampled, labels), threshold=0.5).backward()
    assert_near(embeddings.grad, inputs[0].grad, 1e-4)
    assert_near(head.rows()["momentum"][sampled], inputs[1].grad + 0.1 * inputs[1], 1e-4)


def test_a_class_with_equal_sub_centers_counts_once():
    plain, copies = (
        PartialFC(20, 8, sub_centers=count, weight_decay=0, seed=0) for count in (1, 3)
    )
    copies.centers.copy_(plain.centers[:, None])
    batch = make_batch(6, 20)
    for pair in zip(train_step(copies, *batch), train_step(plain, *batch), strict=True):
        assert_near(*pair)
    assert_near(copies.rows()["momentum"].sum(1), plain.rows()["momentum"])


def test_a_sample_whose_other_classes_are_all_filtered_teaches_nothing():
    head = PartialFC(20, 8, filter_threshold=0.5, weight_decay=0, seed=0)
    before = head.centers.add_(1).clone()
    loss, gradient = train_step(head, torch.ones(2, 8), torch.tensor([0, 1]))
    assert_same((loss, gradient, head.centers), (torch.zeros(()), torch.zeros(2, 8), before))


def test_both_passes_agree_on_cosines_at_the_threshold():
    # A class that the loss left out, and the update did not, would get an enormous gradient.
    head = PartialFC(200, 2, filter_threshold=0.8, weight_decay=0, seed=0)
    angles = math.acos(0.8) + torch.linspace(-1e-6, 1e-6, 200, dtype=torch.float64)
    angles[0] = 3
    head.centers.copy_(torch.stack([angles.cos(), angles.sin()], dim=1))
    train_step(head, torch.tensor([[1.0, 0.0]]), torch.tensor([0]))
    # The probabilities of the classes that count add up to 1.
    assert_near(head.rows()["momentum"][1:].norm(dim=1).sum(), torch.tensor(64 * 0.6), 1e-4)


def test_a_broken_sub_center_shows_in_the_loss():
    for place in range(2):
        head = PartialFC(30, 8, sub_centers=2, filter_threshold=0.5)
        head.centers[20, place, 3] = torch.nan
        assert head(*make_batch(4, 10)).isnan()
