"""Centers in int8, and the centers' own rule."""

import pytest
import torch

from tests.command import assert_same_run
from tests.partial_fc.reference import (
    RULES,
    assert_near,
    assert_same,
    float_centers,
    make_batch,
    margin_loss,
    optimizer_for,
    snapshot,
    spread,
    train_step,
)
from trainers import PartialFC
from trainers.partial_fc.memory import table_bytes

QUIET = ("eval.every=null", "tracker=none")
INT8 = ("head.dtype=int8", "head.momentum=0", "head.lr_scale=10", *QUIET)


def test_a_class_of_512_dimensions_takes_516_bytes():
    for settings in ({"rule": "adam", "momentum": 0.9}, {"rule": "sgd", "momentum": 0}):
        tables = PartialFC(10, 512, dtype="int8", **settings).rows().values()
        size = table_bytes(
            shard_size=10, sub_centers=1, embedding_size=512, dtype="int8", **settings
        )
        assert sum(table.nbytes for table in tables) == size
    assert size == 10 * 516


@pytest.mark.parametrize("sub_centers", [1, 3])
@pytest.mark.parametrize("rule", RULES)
def test_a_step_is_autograds_to_within_one_level(rule, sub_centers, either_path):
    settings = {"dtype": "int8", "sub_centers": sub_centers, "workspace_mb": 0.02, **RULES[rule]}
    head, (embeddings, labels) = (
        spread(PartialFC(40, 16, seed=0, **settings)),
        make_batch(9, 40, 16),
    )
    centers = float_centers(head.rows()).requires_grad_()
    loss, gradient = train_step(head, embeddings, labels, lr=0.05)
    expected = margin_loss(embeddings.requires_grad_(), centers, labels)
    expected.backward()
    optimizer_for(centers, 0.05, **RULES[rule]).step()
    assert_near(loss, expected)
    assert_near(gradient, embeddings.grad, 1e-4)
    levels = (float_centers(head.rows()) - centers) / head.rows()["centers_scale"]
    assert 0.3 < levels.abs().max() < 1.01
    assert (head.centers.abs().amax(-1) >= 126).all()


def test_rounding_is_unbiased_and_follows_the_seed_and_the_step():
    head = spread(PartialFC(4, 16, momentum=0, dtype="int8", seed=0))
    start, (embeddings, labels) = head.state_dict(), make_batch(8, 4, 16)
    start = {name: value.clone() for name, value in start.items()}
    centers = float_centers(start).requires_grad_()
    margin_loss(embeddings, centers, labels).backward()
    optimizer_for(centers, 2e-4, momentum=0).step()

    def after(seed, step):
        head.load_state_dict(start)
        head.seed, head.steps = seed, step
        train_step(head, embeddings, labels, lr=2e-4)
        return float_centers(head.rows())

    level, outcomes = start["centers_scale"], torch.stack([after(0, n) for n in range(400)])
    # Rounding to the nearest level would undo most of this step.
    assert 0.1 < ((centers - float_centers(start)) / level).abs().mean() < 0.4
    errors = (outcomes.mean(0) - centers) / level
    assert errors.abs().max() < 4 * 0.5 / 400**0.5
    assert errors.mean().abs() < 0.01
    assert_same(after(0, 7), outcomes[7])
    assert not torch.equal(after(1, 7), outcomes[7])


def test_an_overflow_changes_no_row(either_path):
    head, (embeddings, labels) = PartialFC(50, 8, 0.5, dtype="int8"), make_batch(6, 50)
    before = snapshot(head)
    train_step(head, embeddings * torch.inf, labels)
    assert_same(snapshot(head), before)


@pytest.mark.parametrize(("saved", "loaded"), [("fp32", "int8"), ("int8", "fp32")])
def test_a_state_dict_loads_into_the_other_dtype(saved, loaded):
    source = spread(PartialFC(30, 8, dtype=saved, sub_centers=2, seed=0))
    head = PartialFC(30, 8, dtype=loaded, sub_centers=2, seed=1)
    head.load_state_dict(source.state_dict())
    assert_near(float_centers(head.rows()), float_centers(source.rows()), 0.5 / 127)


def test_a_run_resumes_exactly_and_on_other_ranks_and_forks_into_fp32(launcher):
    whole = launcher.train(*INT8, into="whole")
    paused = launcher.train(*INT8, "trainer.stop_after=2")
    rows = paused.rows()
    assert rows.keys() == {"centers", "centers_scale"}

    still = (*QUIET, "head.momentum=0", "head.lr_scale=0")
    for source in ("fork_from=run", "weights=run"):
        wide = launcher.train(source, *still, into=source[:4])
        assert_near(wide.rows()["centers"], float_centers(rows), 1e-6)
    narrow = launcher.train(
        "weights=fork", *still, "head.dtype=int8", "trainer.devices=2", into="b"
    )
    assert_near(float_centers(narrow.rows()), float_centers(rows), 1e-5)
    on_two = launcher.train(
        "fork_from=run", *still, "head.dtype=int8", "trainer.devices=2", into="c"
    )
    assert_near(float_centers(on_two.rows()), float_centers(rows), 1e-5)

    launcher("resume", "run")
    assert_same_run(paused, whole)


@pytest.mark.parametrize("optimizer", ["lamb", "muon", "novograd"])
def test_the_centers_take_their_own_rule_under_any_optimizer(launcher, optimizer):
    run = launcher.train(
        f"optimizer={optimizer}", "head.rule=sgd", *INT8, "trainer.duration=2steps"
    )
    assert run.rows().keys() == {"centers", "centers_scale"}
    assert "sgd without momentum, int8" in run.result.err
    assert "the centers use the SGD rule" in run.result.err


@pytest.mark.parametrize(
    ("own", "same"),
    [
        (
            "optimizer.nesterov=true head.momentum=0 head.weight_decay=0.1",
            "optimizer.momentum=0 optimizer.weight_decay=0.1",
        ),
        (
            "head.rule=adamw head.momentum=0.5",
            "optimizer=adamw optimizer.betas=[0.5,0.999] optimizer.weight_decay=5e-4",
        ),
        ("optimizer=adam head.rule=sgd", "optimizer.weight_decay=0"),
    ],
)
def test_an_own_rule_trains_the_centers_as_that_optimizer_would(launcher, own, same):
    # The model stands still, so that only the centers' rule matters.
    common = (*QUIET, "trainer.duration=3steps", "optimizer.lr=1e-30", "head.lr_scale=1e28")
    first = launcher.train(*own.split(), *common, into="own")
    torch.testing.assert_close(first.rows(), launcher.train(*same.split(), *common).rows())


def test_check_counts_the_centers_own_rule(launcher):
    sizes = "dataset=synthetic", "dataset.num_classes=120e6", "model.embedding_size=512"
    out = launcher("check", *sizes, "optimizer=lamb", "head.rule=sgd", *INT8).out
    assert "head memory: 58." in out
