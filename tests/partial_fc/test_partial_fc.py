"""The head's numbers, against plain autograd and torch.optim."""

import math

import pytest
import torch

from tests.partial_fc.reference import (
    MARGINS,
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
from trainers.partial_fc.dense import DenseHead
from trainers.partial_fc.margin import AdaFace

# With 101 classes: one tile; several, of which some are kept; several, all computed twice.
WORKSPACES = [64, 0.007, 0.001]


@pytest.mark.usefixtures("either_path")
@pytest.mark.parametrize(
    ("rule", "margin", "workspace_mb"),
    [(rule, "arcface", size) for rule in RULES for size in WORKSPACES]
    # A margin is applied after the passes over the tiles.
    + [("sgd", name, 0.007) for name in MARGINS if name != "arcface"],
)
def test_unsampled_training_matches_autograd(rule, margin, workspace_mb):
    margin, rule = MARGINS[margin], RULES[rule]
    head = spread(
        PartialFC(101, 8, 1.0, Margin(**margin), workspace_mb=workspace_mb, seed=0, **rule)
    )
    centers = head.centers.double().requires_grad_()
    optimizer = optimizer_for(centers, 0.01, **rule)
    for step, size in enumerate([12, 12, 1, 5]):
        embeddings, labels = make_batch(size, 101, seed=step)
        before = centers.detach().clone()
        loss, gradient = train_step(head, embeddings, labels)

        expected = margin_loss(embeddings.requires_grad_(), centers, labels, **margin)
        optimizer.zero_grad()
        expected.backward()
        optimizer.step()
        assert_near(loss, expected)
        assert_near(gradient, embeddings.grad, 1e-4)
        assert_near(head.centers - before, centers - before, 2e-4)


@pytest.mark.usefixtures("either_path")
@pytest.mark.parametrize("workspace_mb", WORKSPACES)
@pytest.mark.parametrize("rule", RULES)
def test_each_sampled_row_follows_its_own_optimizer_and_the_rest_stay(rule, workspace_mb):
    rule = RULES[rule] | {"weight_decay": 0.1}
    head = spread(PartialFC(101, 8, 0.4, workspace_mb=workspace_mb, seed=0, **rule))
    rows = [row.double().requires_grad_() for row in head.centers]
    optimizers = [optimizer_for(row, 0.01, **rule) for row in rows]
    for step in range(3):
        embeddings, labels = make_batch(12, 101, seed=step)
        labels[:3] = labels[3]
        before = snapshot(head)
        loss, gradient = train_step(head, embeddings, labels)

        sampled = changed_rows(head, before)
        assert len(sampled) == len(labels.unique()) + math.ceil(0.4 * 101)
        rest = ~torch.isin(torch.arange(101), sampled)
        for name, table in head.rows().items():
            assert_same(table[rest], before[name][rest])

        centers = torch.stack([rows[row] for row in sampled])
        slots = torch.searchsorted(sampled, labels)
        expected = margin_loss(embeddings.requires_grad_(), centers, slots)
        expected.backward()
        for row in sampled:
            optimizers[row].step()
            optimizers[row].zero_grad()
        assert_near(loss, expected)
        assert_near(gradient, embeddings.grad, 1e-4)
        assert_near(head.centers, torch.stack(rows), 1e-5)


@pytest.mark.usefixtures("either_path")
@pytest.mark.parametrize("workspace_mb", WORKSPACES)
@pytest.mark.parametrize("rate", [0.3, 1.0])
def test_accumulation_equals_one_batch(rate, workspace_mb):
    whole, split = (
        spread(PartialFC(101, 8, rate, AdaFace(momentum=0.1), workspace_mb=workspace_mb, seed=0))
        for _ in range(2)
    )
    for step in range(3):
        embeddings, labels = make_batch(12, 101, seed=step)
        _, gradient = train_step(whole, embeddings, labels)

        split.sample(labels)
        embeddings.requires_grad_()
        for part in (slice(0, 4), slice(4, 5), slice(5, 12)):
            (split(embeddings[part], labels[part]) * len(labels[part]) / 12).backward()
        split.step(0.01)
        assert_near(embeddings.grad, gradient, 1e-4)
        for name, value in snapshot(whole).items():
            assert_near(split.state_dict()[name], value, 1e-4)


@pytest.mark.usefixtures("either_path")
@pytest.mark.parametrize("loss_scale", [2.0**-20, 2.0**16, 2.0**60])
def test_the_loss_scale_cancels(loss_scale):
    plain, scaled = (PartialFC(50, 8, 0.5, seed=0) for _ in range(2))
    batch = make_batch(6, 50)
    assert_same(train_step(scaled, *batch, loss_scale=loss_scale), train_step(plain, *batch))
    assert_same(scaled.rows(), plain.rows())


@pytest.mark.usefixtures("either_path")
def test_only_backward_records_and_twice_counts_twice():
    once, twice = (PartialFC(50, 8, 0.5, seed=0) for _ in range(2))
    embeddings, labels = make_batch(6, 50)
    (2 * once(embeddings, labels)).backward()
    once.step(0.01)

    twice(*make_batch(6, 50, seed=1))
    loss = twice(embeddings, labels)
    loss.backward(retain_graph=True)
    with torch.inference_mode():
        twice(*make_batch(9, 50, seed=2))
    loss.backward()
    twice.step(0.01)
    assert_same(twice.rows(), once.rows())


@pytest.mark.usefixtures("either_path")
@pytest.mark.parametrize("settings", [{}, {"sample_rate": 0.3, "rule": "adam", "dtype": "bf16"}])
@pytest.mark.parametrize("bad", [math.inf, math.nan])
@pytest.mark.parametrize("where", ["embedding", "gradient"])
def test_a_non_finite_step_changes_nothing(where, bad, settings):
    head = PartialFC(50, 8, margin=AdaFace(), seed=0, **settings)
    embeddings, labels = make_batch(6, 50)
    train_step(head, embeddings, labels)
    before = snapshot(head)

    head.sample(labels)
    head(embeddings, labels).backward()
    if where == "embedding":
        embeddings[2, 3] = bad
    (head(embeddings, labels) * (bad if where == "gradient" else 1)).backward()
    head.step(0.1)
    assert_same(snapshot(head), before)
    assert head.steps == 2

    assert train_step(head, *make_batch(6, 50))[0].isfinite()
    assert head.centers.isfinite().all()
    assert len(changed_rows(head, before))


@pytest.mark.usefixtures("either_path")
@pytest.mark.parametrize("kind", [PartialFC, DenseHead])
@pytest.mark.parametrize("margin", [Margin(m2=0.5), Margin(m1=1.35), AdaFace()], ids=repr)
def test_extreme_cosines_and_zero_vectors_stay_finite(kind, margin):
    head = kind(4, 8, margin=margin, seed=0)
    centers = head.rows()["centers"]
    centers[3] = 0
    embeddings = torch.stack([centers[0], -centers[1], torch.zeros(8), centers[2]])
    loss, gradient = train_step(head, embeddings, torch.arange(4))
    assert all(value.isfinite().all() for value in (loss, gradient, head.centers))


@pytest.mark.usefixtures("either_path")
@pytest.mark.parametrize("kind", [PartialFC, DenseHead])
def test_the_loss_is_not_clamped_and_survives_a_large_scale(kind):
    head = kind(2, 2, margin=Margin(scale=256, m3=0.5))
    head.rows()["centers"].copy_(torch.tensor([[1.0, 0.0], [-1.0, 0.0]]))
    assert head(torch.tensor([[-1.0, 0.0]]), torch.tensor([0])).item() == pytest.approx(256 * 2.5)
    # Every logit is far below the scale, where a fixed shift would underflow.
    head.rows()["centers"].copy_(torch.tensor([[1.0, 0.0], [1.0, 0.0]]))
    assert head(torch.tensor([[-1.0, 0.0]]), torch.tensor([0])).item() == pytest.approx(256 * 0.5)


@pytest.mark.parametrize("margin", MARGINS)
def test_the_dense_head_matches_autograd(margin):
    head = DenseHead(30, 8, Margin(**MARGINS[margin]), seed=0)
    embeddings, labels = make_batch(12, 30)
    inputs = [embeddings.requires_grad_(), *head.parameters()]
    loss, expected = head(embeddings, labels), margin_loss(*inputs, labels, **MARGINS[margin])
    assert_near(loss, expected)
    for pair in zip(
        *(torch.autograd.grad(value, inputs) for value in (loss, expected)), strict=True
    ):
        assert_near(*pair, 1e-4)
