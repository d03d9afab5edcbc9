"""Seeds, saved state, and bf16 storage."""

import copy

import pytest
import torch
from safetensors.torch import load, save
from torch import nn

from tests.partial_fc.reference import (
    RULES,
    assert_near,
    assert_same,
    changed_rows,
    make_batch,
    snapshot,
    spread,
    train_step,
)
from trainers import PartialFC
from trainers.partial_fc.dense import DenseHead
from trainers.partial_fc.margin import AdaFace
from trainers.partial_fc.tables import initial_centers


def test_first_centers_depend_on_the_seed_and_the_class_only():
    centers = PartialFC(3000, 8, seed=5).centers
    assert_same(DenseHead(3000, 8, seed=5).rows()["centers"], centers)
    assert_same(PartialFC(3000, 8, seed=5, dtype="bf16").centers, centers.bfloat16())
    shard = initial_centers(range(1000, 2100), (8,), 5, centers.dtype, centers.device)
    assert_same(shard["centers"], centers[1000:2100])
    assert len(torch.cat([centers, PartialFC(3000, 8, seed=6).centers]).unique(dim=0)) == 6000
    assert centers.std() == pytest.approx(0.01, rel=0.05)


def test_only_a_missing_seed_uses_the_global_generator():
    torch.manual_seed(0)
    first, second = PartialFC(10, 8), PartialFC(10, 8)
    torch.manual_seed(0)
    train_step(PartialFC(10_000, 8, 0.1, seed=0, dtype="bf16"), *make_batch(4, 10))
    assert PartialFC(10, 8).seed == first.seed != second.seed


def test_the_step_number_picks_the_negatives():
    head, samples = PartialFC(500, 8, 0.1, seed=0), []
    for steps in (7, 8, 7):
        before, head.steps = snapshot(head), steps
        train_step(head, *make_batch(4, 500))
        samples.append(changed_rows(head, before).tolist())
    assert samples[0] == samples[2] != samples[1]


@pytest.mark.usefixtures("either_path")
@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
@pytest.mark.parametrize("rule", ["sgd", "dampened", "adamw"])
def test_a_reloaded_head_continues_bit_for_bit(rule, dtype):
    def build(seed):
        head = PartialFC(
            200, 8, 0.3, AdaFace(), dtype=dtype, workspace_mb=0.01, seed=seed, **RULES[rule]
        )
        return nn.ModuleDict({"head": head})

    original, resumed = build(0), build(1)
    # A larger batch leaves the original with buffers that the other never had.
    train_step(original.head, *make_batch(40, 200))
    resumed.load_state_dict(load(save(original.state_dict())))
    copied = copy.deepcopy(original)
    for step in range(3):
        batch = make_batch(9, 200, seed=step)
        expected = train_step(original.head, *batch)
        for model in (resumed, copied):
            assert_same(train_step(model.head, *batch), expected)
            assert_same(model.state_dict(), original.state_dict())


@pytest.mark.parametrize("kind", [PartialFC, DenseHead])
def test_state_holds_the_live_rows_and_loads_without_them(kind):
    head, other = kind(20, 8, margin=AdaFace(), seed=0), kind(20, 8, margin=AdaFace(), seed=1)
    train_step(head, *make_batch(4, 20))
    state, centers = head.state_dict(), other.centers.clone()
    for name, table in head.rows().items():
        assert state.pop(name).data_ptr() == table.data_ptr()

    assert set(other.load_state_dict(state, strict=False).missing_keys) == set(head.rows())
    assert (other.seed, other.steps, other.margin.norm_mean) == (0, 1, head.margin.norm_mean)
    assert_same(other.centers, centers)


@pytest.mark.parametrize("kind", [PartialFC, DenseHead])
@pytest.mark.parametrize("shape", [(21, 8), (1, 8), (20, 4)])
def test_a_table_of_another_size_is_refused(kind, shape):
    with pytest.raises(RuntimeError, match="size mismatch for centers"):
        kind(20, 8).load_state_dict(kind(*shape).state_dict(), strict=False)


def test_the_state_of_another_rule_is_refused():
    with pytest.raises(RuntimeError, match=r'(?s)Missing.*"momentum".*Unexpected.*"exp_avg"'):
        PartialFC(20, 8).load_state_dict(PartialFC(20, 8, rule="adam").state_dict())


def test_a_table_on_huge_pages_trains_and_saves():
    head = PartialFC(40_000, 128, 0.01, seed=0)
    before = snapshot(head)
    train_step(head, *make_batch(1, 40_000, 128))
    assert len(changed_rows(head, before)) == 401
    assert torch.equal(load(save(head.state_dict()))["momentum"], head.rows()["momentum"])


@pytest.mark.usefixtures("either_path")
@pytest.mark.parametrize("rate", [0.3, 1.0])
@pytest.mark.parametrize("rule", RULES)
def test_bf16_stores_a_neighbour_of_the_fp32_result(rule, rate):
    narrow = spread(PartialFC(101, 8, rate, dtype="bf16", workspace_mb=0.01, seed=0, **RULES[rule]))
    wide = PartialFC(101, 8, rate, workspace_mb=0.01, **RULES[rule])
    for step in range(2):
        wide.load_state_dict(narrow.state_dict())
        batch = make_batch(12, 101, seed=step)
        assert_same(train_step(narrow, *batch), train_step(wide, *batch))
        for name, exact in wide.rows().items():
            stored = narrow.rows()[name]
            assert stored.dtype == (torch.int32 if name == "updates" else torch.bfloat16)
            assert ((stored - exact).abs() <= exact.abs() * 2**-7).all()


@pytest.mark.usefixtures("either_path")
def test_updates_too_small_for_bf16_add_up():
    head = PartialFC(64, 64, momentum=0, weight_decay=1.0, dtype="bf16", seed=0)
    head.centers.fill_(1)[:, ::2] = -1
    for _ in range(100):
        # Only decay acts. Rounding to nearest would undo each step of it.
        (0 * head(*make_batch(1, 64, 64))).backward()
        head.step(lr=5e-4)
    expected = torch.tensor([-1.0, 1.0]) * (1 - 5e-4) ** 100
    assert_near(head.centers.float().view(-1, 2).mean(0), expected, 2e-3)
