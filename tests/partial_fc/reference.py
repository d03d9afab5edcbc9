"""The margin softmax by its definition, in float64 autograd. Shares no code with the heads."""

import torch
import torch.nn.functional as F
from torch.testing import assert_close

RULES = {
    "sgd": {},
    "plain": {"momentum": 0.0, "weight_decay": 0.0},
    "nesterov": {"nesterov": True},
    "dampened": {"dampening": 0.3},
    # A large eps, or Adam would magnify the rounding error of near-zero gradients.
    "adam": {"rule": "adam", "weight_decay": 0.1, "eps": 1e-3},
    "adamw": {"rule": "adamw", "weight_decay": 0.1, "betas": (0.8, 0.9), "eps": 1e-3},
}
MARGINS = {
    "none": {"scale": 16.0, "m2": 0.0},
    "arcface": {"scale": 64.0, "m2": 0.5},
    "cosface": {"scale": 128.0, "m2": 0.0, "m3": 0.4},
    "sphereface": {"scale": 30.0, "m1": 1.35, "m2": 0.0},
    "combined": {"scale": 64.0, "m2": 0.3, "m3": 0.2},
}


def margin_loss(
    embeddings, centers, labels, scale=64.0, m1=1.0, m2=0.5, m3=0.0, threshold=None, weights=None
):
    """`centers` is (classes, width), or (classes, sub-centers, width)."""
    weights = torch.ones(len(labels)) if weights is None else weights
    embeddings, weights, labels = (x[labels != -100] for x in (embeddings, weights, labels))
    units = F.normalize(centers.double(), dim=-1).view(len(centers), -1, centers.shape[-1])
    cosines = torch.einsum("bd,ckd->bck", F.normalize(embeddings.double()), units).max(2).values
    own = cosines.gather(1, labels[:, None])[:, 0]
    target = torch.cos(m1 * own.acos() + m2) - m3
    if threshold is not None:
        cosines = cosines.masked_fill(cosines > threshold, -torch.inf)
    logits = scale * cosines.scatter(1, labels[:, None], target[:, None])
    return (F.cross_entropy(logits, labels, reduction="none") * weights).sum() / weights.sum()


def nearest(embeddings, centers, k):
    """The k largest cosines and their classes, by brute force."""
    units = F.normalize(centers.double(), dim=-1).view(len(centers), -1, centers.shape[-1])
    return torch.einsum("bd,ckd->bck", F.normalize(embeddings.double()), units).amax(2).topk(k)


def float_centers(tables):
    return tables["centers"].double() * tables.get("centers_scale", 1)


def optimizer_for(centers, lr, rule="sgd", **settings):
    defaults = {"weight_decay": 5e-4} | ({"momentum": 0.9} if rule == "sgd" else {})
    kind = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam, "adamw": torch.optim.AdamW}[rule]
    return kind([centers], lr=lr, **defaults | settings)


def make_batch(size, num_classes, embedding_size=8, seed=0):
    generator = torch.Generator().manual_seed(seed)
    embeddings = torch.randn(size, embedding_size, generator=generator)
    return embeddings, torch.randint(num_classes, (size,), generator=generator)


def padded_batch(size, num_classes, embedding_size=8, seed=0, padding=slice(1, None, 3)):
    """Embeddings, labels and weights. The padding's embeddings and weights are NaN."""
    embeddings, labels = make_batch(size, num_classes, embedding_size, seed)
    weights = 3 * torch.rand(size, generator=torch.Generator().manual_seed(seed))
    embeddings[padding], labels[padding], weights[padding] = torch.nan, -100, torch.nan
    return embeddings, labels, weights


def spread(head):
    """Give the centers about unit length, so that a step is small and rounding doesn't grow."""
    head.rows().get("centers_scale", head.rows()["centers"]).mul_(32)
    return head


def train_step(head, embeddings, labels, weights=None, *, lr=0.01, loss_scale=1.0):
    """One step. Returns the loss and the embeddings' gradient."""
    embeddings = embeddings.clone().requires_grad_()
    loss = head(embeddings, labels, weights)
    (loss * loss_scale).backward()
    head.step(lr, grad_scale=loss_scale)
    return loss.detach(), embeddings.grad / loss_scale


def snapshot(head):
    return {name: value.clone() for name, value in head.state_dict().items() if name != "steps"}


def changed_rows(head, before):
    return (head.centers != before["centers"]).flatten(1).any(1).nonzero()[:, 0]


def assert_near(actual, expected, tolerance=2e-5):
    """Equal to within a share of the largest expected value."""
    expected = expected.detach().double().cpu()
    atol = tolerance * float(expected.abs().max()) + 1e-12
    assert_close(actual.detach().double().cpu(), expected, rtol=0, atol=atol)


def assert_same(actual, expected):
    assert_close(actual, expected, rtol=0, atol=0)
