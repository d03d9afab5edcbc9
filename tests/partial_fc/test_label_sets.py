"""What label sets other than faces need: padding, weights, logq, topk and the full loss."""

import json

import pytest
import torch
import torch.nn.functional as F

from tests.examples import EXAMPLES, copy_example
from tests.partial_fc.reference import (
    assert_near,
    assert_same,
    changed_rows,
    float_centers,
    make_batch,
    margin_loss,
    nearest,
    optimizer_for,
    padded_batch,
    snapshot,
    spread,
    train_step,
)
from trainers import Margin, PartialFC
from trainers.errors import InputError
from trainers.partial_fc import nearest as search
from trainers.partial_fc.dense import DenseHead
from trainers.partial_fc.margin import AdaFace

both_heads = pytest.mark.parametrize("kind", [PartialFC, DenseHead])


@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("settings", [{}, {"sub_centers": 2, "workspace_mb": 0.01}, None])
def test_padding_and_weights_match_autograd(settings, is_weighted, either_path):
    is_dense = settings is None
    head = spread(DenseHead(50, 8, seed=0) if is_dense else PartialFC(50, 8, seed=0, **settings))
    embeddings, labels, weights = padded_batch(9, 50)
    weights = weights if is_weighted else None
    first = head.centers.detach().double()
    centers = first.clone().requires_grad_()
    loss, gradient = train_step(head, embeddings, labels, weights)
    expected = margin_loss(embeddings.requires_grad_(), centers, labels, weights=weights)
    expected.backward()
    assert_near(loss, expected)
    assert_near(gradient, embeddings.grad, 1e-4)
    assert not gradient[labels == -100].any()
    if is_dense:
        assert_near(head.centers.grad, centers.grad, 1e-4)
    else:
        optimizer_for(centers, 0.01).step()
        assert_near(head.centers - first, centers - first, 2e-4)


@pytest.mark.parametrize("classes", [100, 9000])
def test_padding_changes_neither_the_negatives_nor_a_margins_statistics(classes, either_path):
    padded, plain = (
        spread(PartialFC(classes, 8, 0.2, AdaFace(momentum=0.1), logq=True, seed=0))
        for _ in range(2)
    )
    embeddings, labels, _ = padded_batch(9, classes)
    real = labels != -100
    assert_near(
        train_step(padded, embeddings, labels)[0],
        train_step(plain, embeddings[real], labels[real])[0],
    )
    torch.testing.assert_close(padded.state_dict(), plain.state_dict(), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("margin", [Margin(), AdaFace()])
@pytest.mark.parametrize("rate", [0.3, 1.0])
def test_a_batch_of_padding_has_no_loss_and_no_gradient(rate, margin, either_path):
    head = PartialFC(50, 8, rate, margin, weight_decay=0, logq=True)
    before = snapshot(head)
    loss, gradient = train_step(head, *padded_batch(4, 50, padding=slice(None)))
    assert loss == 0
    assert not gradient.any()
    assert_same(snapshot(head), before)


@both_heads
@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ([1, 1], "not a list"),
        (torch.ones(10), r"shape \(2,\), one for each label"),
        (torch.tensor([1, -2]), "0 or more: got -2"),
        (torch.ones(2, requires_grad=True), "detach"),
    ],
)
def test_bad_weights_are_refused(kind, weights, message):
    with pytest.raises(InputError, match=message):
        kind(10, 8)(*make_batch(2, 10), weights)


def test_logq_raises_the_drawn_negatives_alone(either_path):
    head = spread(PartialFC(200, 8, 0.1, Margin(scale=8), logq=True, workspace_mb=0.005, seed=0))
    before, (embeddings, labels) = snapshot(head), make_batch(12, 8)
    loss, gradient = train_step(head, embeddings, labels)
    sampled = changed_rows(head, before)
    centers = before["centers"][sampled].double().requires_grad_()
    drawn = ~torch.isin(sampled, labels)
    assert drawn.sum() == 20
    logits = 8 * F.normalize(embeddings.requires_grad_().double()) @ F.normalize(centers).T
    logits = logits + drawn * torch.tensor((200 - len(labels.unique())) / 20).log()
    expected = F.cross_entropy(logits, torch.searchsorted(sampled, labels))
    expected.backward()
    optimizer_for(centers, 0.01).step()
    assert_near(loss, expected)
    assert_near(gradient, embeddings.grad, 1e-4)
    assert_near(head.centers[sampled], centers)


@pytest.mark.parametrize("logq", [True, False])
def test_only_with_logq_does_the_head_learn_the_share_of_frequent_labels(logq):
    truth, steps = F.normalize(1 / torch.arange(1.0, 2001), p=1, dim=0), 800
    head = spread(PartialFC(2000, 8, 0.02, Margin(scale=8), logq=logq, momentum=0, seed=0))
    embeddings, random = torch.ones(256, 8), torch.Generator().manual_seed(0)
    for step in range(steps):
        labels = truth.multinomial(256, replacement=True, generator=random)
        train_step(head, embeddings, labels, lr=0.5 * (1 - step / steps))
    learned = (8 * F.normalize(head.centers) @ F.normalize(embeddings)[0]).softmax(0)
    error = truth[:10].sum() - learned[:10].sum()
    assert error.abs() < 0.02 if logq else error > 0.2


@pytest.mark.parametrize("k", [1, 7, 100])
@pytest.mark.parametrize(
    "settings",
    [None, {}, {"dtype": "bf16"}, {"dtype": "int8"}, {"dtype": "int8", "sub_centers": 3}],
)
def test_topk_equals_brute_force(settings, k, monkeypatch):
    monkeypatch.setattr(search, "_CPU_CENTERS", 16)
    monkeypatch.setattr(search, "_QUERIES", 4)
    head = DenseHead(100, 8, seed=0) if settings is None else PartialFC(100, 8, seed=0, **settings)
    embeddings, _ = make_batch(9, 100)
    with torch.autocast("cpu", torch.bfloat16):
        cosines, classes = head.topk(embeddings.requires_grad_(), k)
    expected = nearest(embeddings, float_centers(head.rows()), k)
    assert_near(cosines, expected.values)
    assert_same(classes, expected.indices)


@both_heads
@pytest.mark.parametrize("k", [0, 11, 2.0])
def test_a_bad_k_is_refused(kind, k):
    with pytest.raises(InputError, match="k must"):
        kind(10, 8).topk(torch.ones(2, 8), k)


def test_in_eval_mode_the_loss_spans_all_classes_and_leaves_a_step_alone(either_path):
    head, plain = (PartialFC(200, 8, 0.1, logq=True, workspace_mb=0.02, seed=0) for _ in range(2))
    batch, (embeddings, labels, weights) = make_batch(6, 200, seed=1), padded_batch(9, 200)
    head.sample(batch[1])
    head(*batch).backward()
    with torch.no_grad():
        loss = head.eval()(embeddings, labels, weights)
    head.topk(batch[0], 3)
    assert_near(loss, margin_loss(embeddings, head.centers, labels, weights=weights))
    head.train().step(0.01)
    train_step(plain, *batch)
    assert_same(head.state_dict(), plain.state_dict())


def test_the_recommender_learns_and_scores_alike_on_one_and_two_ranks(launcher):
    assert len((EXAMPLES / "recommender/recommender.py").read_text().splitlines()) < 100
    copy_example("recommender", launcher.cwd)
    base = "-cd conf task=recommender dataset.items=200 model.width=32 trainer.duration=30steps"
    base = (*base.split(), "trainer.device=cpu", "tracker=none", "eval.every=30")
    # The 2,000 sessions that are scored make an odd number of these batches, with a short one.
    two = ("trainer.devices=2", "trainer.batch_size=48")
    run = launcher.train(*two, base=base)
    recall = run.record["objective"]["value"]
    assert recall > 0.55  # the ten most popular items give about 0.5
    for devices in (1, 2):
        scores = json.loads(launcher("eval", "run", f"trainer.devices={devices}").out)
        assert scores == {"val/recall_at_10": recall}

    # Each shard draws its own negatives, so training itself is the same only without sampling.
    base = (*base, "head.sample_rate=1", "head.dtype=fp32", "trainer.duration=5steps")
    one = launcher.train("trainer.batch_size=96", base=base, into="one")
    split = launcher.train(
        *two[:1], "trainer.batch_size=24", "trainer.accumulate=2", base=base, into="two"
    )
    torch.testing.assert_close(split.weights, one.weights, rtol=1e-3, atol=1e-4)
    assert split.record["objective"] == one.record["objective"]


OWN_TASKS = """
import torch
from torchmetrics.aggregation import SumMetric
from trainers import PartialFC, Task

class Points(torch.utils.data.TensorDataset):
    def __init__(self, size=16):
        inputs = torch.randn(size, 4, generator=torch.Generator().manual_seed(0))
        super().__init__(inputs, torch.arange(size) % 9)

class Scored(Task):
    objective = ("val/loss", "min")

    def __init__(self, model, dataset):
        super().__init__(model, dataset)
        self.head, self.seen = PartialFC(9, 4, 0.2, seed=0), SumMetric()

    def forward(self, batch):
        return self.head(self.model(batch[0]), batch[1])

    def predict(self, batch):
        self.seen.update(len(batch[1]))
        return self(batch).expand(len(batch[1]))

    def evaluate(self, split, infer):
        self.seen.reset()
        losses = {"loss": infer(Points(11)).mean(), "one": infer(Points(1)).mean()}
        return {**losses, "seen": self.seen.compute()}

class Hidden(Task):
    def __init__(self, model, dataset):
        super().__init__(model, dataset)
        self.heads = [PartialFC(9, 4)]

    def forward(self, batch):
        return self.heads[0](self.model(batch[0]), batch[1])
"""
OWN_CONFIG = """# @package _global_
defaults: [/optimizer: sgd, _self_]
task: {_target_: mine.Scored}
dataset: {_target_: mine.Points}
model: {_target_: torch.nn.Linear, in_features: 4, out_features: 4}
trainer: {duration: 2steps, batch_size: 4, device: cpu}
"""


@pytest.fixture
def own(launcher):
    (launcher.cwd / "conf/task/mine.yaml").write_text(OWN_CONFIG)
    (launcher.cwd / "mine.py").write_text(OWN_TASKS)
    return "-cd", "conf", "task=mine", "tracker=none"


def test_predict_may_call_the_head_though_the_ranks_have_unequal_shares(launcher, own):
    pytest.importorskip("torchmetrics")
    run = launcher.train("trainer.devices=2", base=own)
    weights, random = run.weights, torch.Generator().manual_seed(0)
    embeddings = F.linear(torch.randn(11, 4, generator=random), weights["weight"], weights["bias"])
    expected = margin_loss(embeddings, weights["task.head.centers"], torch.arange(11) % 9)
    assert run.record["metrics"]["val/loss"] == pytest.approx(float(expected), rel=1e-5)
    assert run.record["metrics"]["val/seen"] == 12


def test_a_head_in_a_plain_list_is_refused(launcher, own):
    pytest.importorskip("torchmetrics")
    message = launcher.refused(*own, "task._target_=mine.Hidden")
    assert "task.heads.0: this PartialFC is no submodule" in message
    assert "nn.ModuleList" in message
