"""Bad settings, bad input, misordered calls, and life inside a larger module."""

import io
import math

import pytest
import torch
from torch import nn

from tests.partial_fc.reference import assert_near, assert_same, make_batch, snapshot, train_step
from trainers import Margin, PartialFC
from trainers.errors import InputError
from trainers.partial_fc.dense import DenseHead
from trainers.partial_fc.margin import AdaFace

both_heads = pytest.mark.parametrize("kind", [PartialFC, DenseHead])


@pytest.mark.parametrize(
    "settings",
    [
        *({"sample_rate": rate} for rate in (0, 5, -0.1, math.nan, "0.1")),
        {"num_classes": 0},
        {"num_classes": 1e3},
        {"embedding_size": -1},
        {"margin": 0.5},
        {"rule": "lamb"},
        {"dtype": "fp16"},
        *({"backend": name} for name in ("cuda", "c")),
        *({"workspace_mb": size} for size in (0, "large")),
        *({"sub_centers": count} for count in (0, 33, 1.5, True)),
        *({"filter_threshold": cosine} for cosine in (0, 1.1, math.nan)),
        {"seed": 1.5},
        {"momentum": 1.0},
        {"weight_decay": -1},
        {"nesterov": True, "momentum": 0},
        {"dampening": 0.1, "momentum": 0},
        {"betas": (0.5, 0.5)},
        {"betas": (0.9, 1.0), "rule": "adam"},
        {"betas": (0.9,), "rule": "adam"},
        {"eps": 0, "rule": "adam"},
        {"momentum": 0.5, "rule": "adamw"},
    ],
    ids=str,
)
def test_a_bad_setting_is_refused_by_name(settings):
    with pytest.raises(InputError, match=next(iter(settings))):
        PartialFC(**{"num_classes": 10, "embedding_size": 8} | settings)


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [(Margin, "scale", 0), (Margin, "m1", 0), (Margin, "m2", math.nan), (AdaFace, "momentum", 1)],
)
def test_a_bad_margin_is_refused_by_name(kind, name, value):
    with pytest.raises(InputError, match=name):
        kind(**{name: value})


@both_heads
@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (torch.tensor([0, 10]), r"\[0, 10\): got 10"),
        (torch.tensor([-1, 0]), "got -1"),
        (torch.tensor([0.0, 1.0]), "integers, not torch.float32"),
        (torch.tensor([True, False]), "integers, not torch.bool"),
        (torch.tensor([[0], [1]]), r"not \(2, 1\)"),
        (torch.tensor([], dtype=torch.long), r"not \(0,\)"),
        ([0, 1], "not a list"),
    ],
)
def test_bad_labels_are_refused(kind, labels, message):
    head = kind(10, 8)
    with pytest.raises(InputError, match=message):
        head.sample(labels)
    with pytest.raises(InputError, match=message):
        head(torch.ones(2, 8), labels)


@both_heads
@pytest.mark.parametrize(
    "embeddings",
    [torch.ones(2, 7), torch.ones(3, 8), torch.ones(2, 8).long(), torch.ones(2, 8, device="meta")],
)
def test_bad_embeddings_are_refused(kind, embeddings):
    with pytest.raises(InputError, match="mbeddings"):
        kind(10, 8)(embeddings, torch.tensor([0, 1]))


@both_heads
def test_inputs_may_be_strided_or_narrow_and_are_left_alone(kind):
    embeddings, labels = make_batch(6, 10)
    expected = kind(1000, 8, seed=0)(embeddings, labels)
    strided = labels.repeat_interleave(2)[::2]
    for given in (strided, labels.to(torch.uint8)):
        assert_near(kind(1000, 8, seed=0)(embeddings.T.contiguous().T, given), expected)
    assert_same((embeddings, strided), make_batch(6, 10))
    assert not embeddings.requires_grad


def test_misordered_calls_raise_and_leave_the_head_usable():
    head = PartialFC(50, 8, 0.2)
    embeddings, labels = make_batch(6, 50)
    with pytest.raises(RuntimeError, match="backward"):
        head.step(0.1)
    replaced, loss = head(embeddings, labels), head(embeddings, labels)
    with pytest.raises(RuntimeError, match="backward"):
        head.step(0.1)
    with pytest.raises(RuntimeError, match="has ended"):
        replaced.backward()
    loss.backward(retain_graph=True)
    with pytest.raises(RuntimeError, match=r"call head\.sample"):
        head(embeddings, labels)
    with pytest.raises(RuntimeError, match="mid-step"):
        head.sample(labels)
    with pytest.raises(InputError, match="lr"):
        head.step(math.nan)
    head.step(0.1)
    with pytest.raises(RuntimeError, match="has ended"):
        loss.backward()
    head.sample(torch.tensor([1, 2]))
    with pytest.raises(InputError, match=r"not passed to head\.sample\(\): 3"):
        head(embeddings[:2], torch.tensor([2, 3]))


def test_zero_grad_drops_the_step():
    head, plain = (PartialFC(50, 8, 0.2, seed=0) for _ in range(2))
    head(*make_batch(6, 50, seed=1)).backward()
    head.zero_grad()
    for each in (head, plain):
        train_step(each, *make_batch(6, 50))
    assert_same(head.state_dict(), plain.state_dict())


def test_optimizers_and_ddp_see_no_table():
    head = PartialFC(50, 8, rule="adam")
    assert [*head.parameters(), *head.buffers()] == []


@both_heads
def test_a_cast_spares_the_head_but_a_move_takes_it_along(kind):
    model = nn.ModuleDict({"head": kind(50, 8, margin=AdaFace())})
    before = snapshot(model)
    assert_same(snapshot(model.half().to(torch.bfloat16)), before)
    head = model.to("meta", torch.float16)["head"]
    for table in [*head.rows().values(), *head.buffers()]:
        assert (table.device.type, table.dtype) == ("meta", torch.float32)


def test_a_pickled_head_settles_on_the_device_that_it_is_loaded_onto():
    file, (embeddings, labels) = io.BytesIO(), make_batch(4, 100)
    torch.save(PartialFC(100, 8), file)
    head = torch.load(io.BytesIO(file.getvalue()), map_location="meta", weights_only=False)
    assert head(embeddings.to("meta"), labels).is_meta


def test_autograd_notices_the_update():
    head, (embeddings, labels) = PartialFC(300, 8), make_batch(9, 300)
    stale = (embeddings.clone().requires_grad_() @ head.centers.T).sum()
    train_step(head, embeddings, labels)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


@pytest.mark.parametrize("announced", [False, True])
def test_a_head_first_used_for_inference_still_trains(announced):
    head, plain = (PartialFC(50, 8, 0.2, seed=0) for _ in range(2))
    batch = make_batch(6, 50)
    if announced:
        head.sample(batch[1])
    with torch.inference_mode():
        loss = head(*batch)
    assert_same(train_step(head, *batch), train_step(plain, *batch))
    assert not loss.requires_grad


@both_heads
def test_a_compiled_model_may_contain_the_head(kind):
    head, plain = (kind(50, 8, margin=AdaFace(), seed=0) for _ in range(2))
    compiled = torch.compile(lambda x, labels: head(2 * x, labels), backend="eager")
    for step in range(2):
        embeddings, labels = make_batch(6, 50, seed=step)
        compiled(embeddings, labels).backward()
        head.step(0.01)
        train_step(plain, 2 * embeddings, labels)
    assert_same(head.state_dict(), plain.state_dict())


def test_the_summary_names_the_settings():
    head = PartialFC(1200, 8, 0.25, rule="adamw", dtype="bf16")
    assert head.describe() == "Partial FC, 1,200 classes, rate 0.25, adamw, bf16, torch backend"
    head = PartialFC(1200, 8, sub_centers=3, filter_threshold=0.4)
    assert "rate 1, 3 sub-centers, filter threshold 0.4, sgd" in head.describe()
