"""A next-item recommender: a GRU reads a session, and Partial FC scores the items to follow it."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from trainers import PartialFC, Task

Batch = tuple[Tensor, Tensor]  # The items and the ones that follow them, as (sessions, length).
PADDING, MAX_LENGTH = -100, 16


class Sessions(torch.utils.data.Dataset[Tensor]):
    """Generated sessions. The next item is one of three that suit the last, or a popular one."""

    def __init__(self, size: int, items: int, seed: int = 0) -> None:
        self.items, random = items, torch.Generator().manual_seed(0)
        popularity = 1 / torch.arange(1, items + 1)
        related = popularity.multinomial(3 * items, True, generator=random).view(items, 3)
        shape = size, MAX_LENGTH
        random.manual_seed(1 + seed)
        self.sizes = torch.randint(2, MAX_LENGTH + 1, (size,), generator=random)
        self.clicks = popularity.multinomial(size * MAX_LENGTH, True, generator=random).view(shape)
        follows = torch.rand(shape, generator=random) < 0.8
        choices = torch.randint(3, shape, generator=random)
        for i in range(1, MAX_LENGTH):
            suggested = related[self.clicks[:, i - 1], choices[:, i]]
            self.clicks[:, i] = suggested.where(follows[:, i], self.clicks[:, i])

    def __len__(self) -> int:
        return len(self.clicks)

    def __getitem__(self, index: int) -> Tensor:
        return self.clicks[index, : self.sizes[index]]


class Reader(nn.Module):
    def __init__(self, items: int, width: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(items, width)
        self.gru = nn.GRU(width, width, batch_first=True)

    def forward(self, items: Tensor) -> Tensor:
        return self.gru(self.embedding(items))[0]


class NextItem(Task):
    objective = ("val/recall_at_10", "max")

    def __init__(self, model: Reader, dataset: Sessions, head: Callable[..., PartialFC]) -> None:
        super().__init__(model, dataset)
        self.head = head(num_classes=dataset.items, embedding_size=model.gru.hidden_size)

    def collate(self, samples: list[Tensor]) -> Batch:
        # In training, all ranks must give the head as many labels, so pad to one fixed length.
        clicks = torch.full((len(samples), MAX_LENGTH), PADDING)
        for row, session in zip(clicks, samples, strict=True):
            row[: len(session)] = session
        return clicks[:, :-1].clamp(min=0), clicks[:, 1:].contiguous()

    def count(self, batch: Batch) -> int:
        return int((batch[1] != PADDING).sum())

    def begin_step(self, batches: Sequence[Batch]) -> None:
        if len(batches) > 1:  # with trainer.accumulate, all micro-batches share their negatives
            self.head.sample(torch.cat([following.flatten() for _, following in batches]))

    def forward(self, batch: Batch) -> Tensor:
        items, following = batch
        return self.head(self.model(items).flatten(0, 1), following.flatten())

    def predict(self, batch: Batch) -> Tensor:
        """Return whether each session's last item is among the ten that are suggested for it."""
        items, following = batch
        last = torch.arange(len(items), device=items.device), (following != PADDING).sum(1) - 1
        _, suggested = self.head.topk(self.model(items)[last], k=10)
        return (suggested == following[last][:, None]).any(1)

    def evaluate(self, split: str, infer: Callable[[Sessions], Tensor]) -> dict[str, float]:
        unseen = Sessions(2000, self.dataset.items, seed=1 + (split == "test"))
        return {"recall_at_10": infer(unseen).float().mean().item()}
