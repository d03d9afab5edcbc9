"""Several gloo ranks on loopback, against one process. Each world runs all its cases at once."""

import multiprocessing
import os
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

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
from trainers.checkpoint.store import Checkpoint, CheckpointWriter
from trainers.errors import InputError
from trainers.partial_fc import hardware
from trainers.partial_fc.dense import DenseHead
from trainers.partial_fc.margin import AdaFace

NOISY = {"sub_centers": 3, "filter_threshold": 0.5}
CLASSES = 101  # Divides by neither 2 nor 3.
BATCH = 12


class Model(nn.Module):
    def __init__(self, kind, **settings):
        super().__init__()
        torch.manual_seed(0)
        self.backbone = nn.Linear(8, 8)
        self.head = spread(kind(CLASSES, 8, seed=1, **{"margin": AdaFace(momentum=0.1)} | settings))

    def forward(self, inputs, labels):
        return self.head(self.backbone(inputs), labels)


def own(batch):
    if not dist.is_initialized():
        return batch
    return [part.chunk(dist.get_world_size())[dist.get_rank()] for part in batch]


def train(kind, accumulate=1, **settings):
    model = Model(kind, **settings)
    wrapped = DistributedDataParallel(model) if dist.is_initialized() else model
    losses = []
    # In the second step, only the first shard has positives.
    for step, highest in enumerate([CLASSES, 5, CLASSES]):
        inputs, labels = own(make_batch(BATCH, highest, seed=step))
        model.head.sample(labels)
        losses.append(0)
        for part in zip(inputs.chunk(accumulate), labels.chunk(accumulate), strict=True):
            loss = wrapped(*part) / accumulate
            loss.backward()
            losses[-1] += loss.detach()
        model.head.step(0.01)
        for parameter in model.parameters():
            parameter.data -= 0.01 * parameter.grad
        model.zero_grad()
    return {"losses": torch.stack(losses), **model.state_dict()}


def sampled_step():
    head = spread(PartialFC(CLASSES, 8, 0.25, seed=0))
    before = snapshot(head)
    loss, gradient = train_step(head, *own(make_batch(BATCH, 5)))
    rows = changed_rows(head, before)
    return {"loss": loss, "gradient": gradient, "rows": rows, "first": head.first_class}


def noisy_steps(**settings):
    """Unsampled steps with both settings for noisy labels. The last filters every other class."""
    head = spread(PartialFC(CLASSES, 8, seed=0, **NOISY, **settings))
    steps = [train_step(head, *own(make_batch(BATCH, CLASSES, seed=seed))) for seed in range(2)]
    centers = head.centers.clone()
    head.centers.add_(100)
    return steps, centers, train_step(head, *own((torch.ones(BATCH, 8), torch.arange(BATCH))))


#: By name: which samples are padding, and whether the others have weights.
PADDED = {"some": (slice(1, None, 3), True), "a rank": (slice(6), True), "plain": (slice(5), False)}


def padded_step(case, **settings):
    head, (padding, is_weighted) = spread(PartialFC(CLASSES, 8, seed=0, **settings)), PADDED[case]
    embeddings, labels, weights = own(padded_batch(BATCH, CLASSES, padding=padding))
    # A rank that has only padding needn't pass weights.
    weights = weights if is_weighted and (labels != -100).any() else None
    return *train_step(head, embeddings, labels, weights), head.centers


def weighted_by_count():
    """Each rank multiplies its loss by its share of the real labels, as the trainer does."""
    head = spread(PartialFC(CLASSES, 8, seed=0, margin=Learned()))
    embeddings, labels, _ = own(padded_batch(BATCH, CLASSES, padding=slice(5)))
    share = (labels != -100).sum() / (BATCH - 5) * BATCH / len(labels)
    (head(embeddings.requires_grad_(), labels) * share).backward()
    head.step(0.01)
    return embeddings.grad, head.margin.size.grad, head.centers


def evaluated():
    """`topk` and the loss in eval mode, on batches that differ in size. k exceeds a shard."""
    head = PartialFC(CLASSES, 8, 0.1, seed=0, sub_centers=2, dtype="int8").eval()
    rank = dist.get_rank()
    embeddings, labels = make_batch(1 + 2 * rank, CLASSES, seed=rank)
    with torch.no_grad():
        return head.topk(embeddings, 60), head.topk(embeddings[:rank], 1), head(embeddings, labels)


def reshard(folder):
    """Train, and write a checkpoint of the tables."""
    head = PartialFC(CLASSES, 8, 0.5, seed=0, rule="adam", **NOISY)
    train_step(head, *own(make_batch(BATCH, CLASSES)))
    writer, checksums = CheckpointWriter(folder), [None] * dist.get_world_size()
    writer.write_rows("head", head)
    dist.all_gather_object(checksums, writer.checksums)
    if dist.get_rank() == 0:
        writer.write_manifest({name: x for part in checksums for name, x in part.items()})
    return head.rows()


class Learned(Margin):
    """A user's margin, with a parameter, and a gradient for the embeddings' norms."""

    def __init__(self):
        super().__init__(16)
        self.size = nn.Parameter(torch.tensor(0.05))

    def forward(self, cosine, embeddings):
        return self.scale * (cosine - self.size * embeddings.norm(dim=1))


def overflow_on_last_rank(where):
    head = PartialFC(CLASSES, 8, 0.5, AdaFace(), seed=0)
    before = snapshot(head)
    embeddings, labels = own(make_batch(BATCH, CLASSES))
    factor = torch.inf if dist.get_rank() == dist.get_world_size() - 1 else 1.0
    if where == "embedding":
        embeddings[0] *= factor
    (head(embeddings, labels) * (factor if where == "gradient" else 1)).backward()
    head.step(0.1)
    return before, snapshot(head)


def error_of(action):
    with pytest.raises(InputError) as caught:
        action()
    return str(caught.value)


def run_rank(rank, size, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group(
        "gloo", f"file://{folder}/store", timedelta(seconds=60), world_size=size, rank=rank
    )
    torch.manual_seed(rank)
    head = PartialFC(CLASSES, 8)
    alone = [dist.new_group([member]) for member in range(size)][rank]
    results = {
        "seed": head.seed,
        "alone": train_step(PartialFC(CLASSES, 8, seed=0, group=alone), *make_batch(4, CLASSES)),
        "one class each": train_step(PartialFC(size, 8, seed=0), *own(make_batch(size, size)))[0],
        "sgd": train(PartialFC),
        "accumulated": train(PartialFC, 2, rule="adamw", eps=1e-3, workspace_mb=0.001),
        "learned": train(PartialFC, margin=Learned()),
        "noisy torch": noisy_steps(workspace_mb=0.03),
        "saved": (str(folder), reshard(folder)),
        "padded torch": {case: padded_step(case) for case in PADDED},
        "by count": weighted_by_count(),
        "evaluated": evaluated(),
        "bad weight": error_of(lambda: head(*make_batch(2, CLASSES), torch.tensor([1, -rank]))),
        "dense": train(DenseHead),
        "host": sampled_step(),
        "embedding": overflow_on_last_rank("embedding"),
        "gradient": overflow_on_last_rank("gradient"),
        "few classes": error_of(lambda: PartialFC(size - 1, 8)),
        "uneven": error_of(lambda: head(*make_batch(2 + rank, CLASSES))),
        "even": head(*make_batch(2, CLASSES)).detach(),
        "uneven later": error_of(lambda: head(*make_batch(2 + bool(rank), CLASSES))),
        "bad label": error_of(lambda: head.sample(torch.tensor([CLASSES if rank else 0]))),
    }
    hardware.on_host = lambda tensor: False
    results["device"], results["noisy device"] = sampled_step(), noisy_steps()
    results["padded device"] = {case: padded_step(case) for case in PADDED}
    torch.save(results, folder / f"{rank}.pt")
    dist.destroy_process_group()


@pytest.fixture(scope="module", params=[2, 3])
def ranks(request, tmp_path_factory):
    """Each rank's results."""
    size, folder = request.param, tmp_path_factory.mktemp("ranks")
    # A fork server imports torch once, and has none of this process's threads.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "torch._dynamo"])
    processes = [context.Process(target=run_rank, args=(r, size, folder)) for r in range(size)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(120)
        process.kill()
    assert [process.exitcode for process in processes] == [0] * size
    return [torch.load(folder / f"{rank}.pt") for rank in range(size)]


@pytest.mark.parametrize(
    ("case", "settings"), [("sgd", {}), ("accumulated", {"rule": "adamw", "eps": 1e-3})]
)
def test_shards_under_ddp_train_like_one_process(ranks, case, settings):
    sharded = {f"head.{name}" for name in PartialFC(2, 8, **settings).rows()}
    for name, expected in train(PartialFC, **settings).items():
        parts = [results[case][name] for results in ranks]
        for actual in [torch.cat(parts)] if name in sharded else parts:
            assert_near(actual, expected, 1e-4)
    assert all(torch.equal(results[case]["losses"], ranks[0][case]["losses"]) for results in ranks)


def test_a_users_margin_learns_as_on_the_dense_head(ranks):
    expected = train(DenseHead, margin=Learned())
    # Only the first step has the same centers, as the two heads update them differently.
    assert_near(ranks[0]["learned"]["losses"][0], expected["losses"][0])
    alone = train(PartialFC, margin=Learned())
    for name in ("losses", "backbone.weight", "head.margin.size"):
        assert_near(ranks[-1]["learned"][name], alone[name], 1e-4)
        assert_near(alone[name], expected[name], 0.02)


@pytest.mark.parametrize("path", ["torch", "device"])
def test_sub_centers_and_filtering_match_autograd(ranks, path):
    steps, shards, filtered = zip(*(results[f"noisy {path}"] for results in ranks), strict=True)
    first = spread(PartialFC(CLASSES, 8, seed=0, **NOISY)).centers.double()
    centers = first.clone().requires_grad_()
    optimizer = optimizer_for(centers, 0.01)
    for seed, outputs in enumerate(zip(*steps, strict=True)):
        embeddings, labels = make_batch(BATCH, CLASSES, seed=seed)
        expected = margin_loss(embeddings.requires_grad_(), centers, labels, threshold=0.5)
        optimizer.zero_grad()
        expected.backward()
        optimizer.step()
        losses, gradients = zip(*outputs, strict=True)
        assert_near(torch.stack(losses), expected.expand(len(ranks)))
        assert_near(torch.cat(gradients) / len(ranks), embeddings.grad, 1e-4)
    assert_near(torch.cat(shards) - first, centers - first, 2e-4)
    assert all(loss == 0 and not gradient.any() for loss, gradient in filtered)


def assert_padded_step_matches_autograd(case, outputs):
    losses, gradients, shards = zip(*outputs, strict=True)
    padding, is_weighted = PADDED[case]
    embeddings, labels, weights = padded_batch(BATCH, CLASSES, padding=padding)
    first = spread(PartialFC(CLASSES, 8, seed=0)).centers.double()
    centers, weights = first.clone().requires_grad_(), weights if is_weighted else None
    expected = margin_loss(embeddings.requires_grad_(), centers, labels, weights=weights)
    expected.backward()
    optimizer_for(centers, 0.01).step()
    assert_near(torch.stack(losses), expected.expand(len(losses)))
    assert_near(torch.cat(gradients) / len(losses), embeddings.grad, 1e-4)
    assert_near(torch.cat(shards) - first, centers - first, 2e-4)


@pytest.mark.parametrize("path", ["torch", "device"])
@pytest.mark.parametrize("case", PADDED)
def test_padding_and_weights_match_autograd(ranks, case, path):
    assert_padded_step_matches_autograd(case, [x[f"padded {path}"][case] for x in ranks])


def test_ranks_may_weigh_the_loss_by_their_own_counts(ranks):
    gradients, for_margin, shards = zip(*(results["by count"] for results in ranks), strict=True)
    expected = weighted_by_count()
    assert_near(torch.cat(gradients) / len(ranks), expected[0], 1e-4)
    assert_near(sum(for_margin) / len(ranks), expected[1], 1e-4)
    assert_near(torch.cat(shards), expected[2])


def test_topk_and_the_eval_loss_span_all_shards_with_uneven_batches(ranks):
    centers = float_centers(PartialFC(CLASSES, 8, seed=0, sub_centers=2, dtype="int8").rows())
    batches = [make_batch(1 + 2 * rank, CLASSES, seed=rank) for rank in range(len(ranks))]
    embeddings, labels = map(torch.cat, zip(*batches, strict=True))
    for rank, results in enumerate(ranks):
        (cosines, classes), (_, best), loss = results["evaluated"]
        expected = nearest(batches[rank][0], centers, 60)
        assert_near(cosines, expected.values)
        assert_same((classes, best), (expected.indices, expected.indices[:rank, :1]))
        assert_near(loss, margin_loss(embeddings, centers, labels))


def test_a_checkpoint_of_sub_centers_reshards(ranks):
    folders, shards = zip(*(results["saved"] for results in ranks), strict=True)
    head = PartialFC(CLASSES, 8, rule="adam", **NOISY)
    Checkpoint(Path(folders[0])).load_rows("head", head, head.rows())
    assert_same(head.rows(), {key: torch.cat([s[key] for s in shards]) for key in shards[0]})


def test_the_dense_head_under_ddp_trains_like_one_process(ranks):
    expected = train(DenseHead)
    assert_near(sum(r["dense"]["losses"] for r in ranks) / len(ranks), expected.pop("losses"))
    for results in ranks:
        for name, value in expected.items():
            assert_near(results["dense"][name], value, 1e-4)


@pytest.mark.parametrize("path", ["host", "device"])
def test_the_softmax_spans_the_samples_of_all_shards(ranks, path):
    shards = [results[path] for results in ranks]
    classes = torch.cat([shard["first"] + shard["rows"] for shard in shards])
    embeddings, labels = make_batch(BATCH, 5)
    centers = spread(PartialFC(CLASSES, 8, seed=0)).centers[classes]
    expected = margin_loss(
        embeddings.requires_grad_(), centers, torch.searchsorted(classes, labels)
    )
    expected.backward()
    assert_near(shards[-1]["loss"], expected)
    assert_near(torch.cat([s["gradient"] for s in shards]) / len(ranks), embeddings.grad, 1e-4)
    assert len(shards[-1]["rows"]) == {2: 13, 3: 9}[len(ranks)]


def test_ranks_share_a_seed_but_not_their_negatives(ranks):
    assert len({results["seed"] for results in ranks}) == 1
    last, previous = (set(results["host"]["rows"].tolist()) for results in ranks[:-3:-1])
    assert len(last & previous) < len(last) - 2


@pytest.mark.parametrize("where", ["embedding", "gradient"])
def test_all_ranks_skip_when_one_overflows(ranks, where):
    for results in ranks:
        assert_same(*results[where])


def test_a_group_of_one_is_not_sharded(ranks):
    for results in ranks:
        assert_near(
            results["alone"][1],
            train_step(PartialFC(CLASSES, 8, seed=0), *make_batch(4, CLASSES))[1],
        )


def test_one_class_and_one_sample_on_each_rank(ranks):
    embeddings, labels = make_batch(len(ranks), len(ranks))
    expected = margin_loss(embeddings, PartialFC(len(ranks), 8, seed=0).centers, labels)
    assert_near(ranks[0]["one class each"], expected)


def test_mistakes_are_raised_on_every_rank(ranks):
    for results in ranks:
        assert "Use fewer ranks" in results["few classes"]
        assert "same batch size: got [2, 3" in results["uneven"]
        assert "same batch size: got [2, 3" in results["uneven later"]
        assert "Weights must be 0 or more" in results["bad weight"]
        assert "got 101" in results["bad label"]
