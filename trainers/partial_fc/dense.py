"""The plain head: every class on every rank, trained by the model's own optimizer."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainers.partial_fc.base import Head
from trainers.partial_fc.hardware import resolve_device
from trainers.partial_fc.margin import Margin
from trainers.partial_fc.ranks import BatchExchange, Ranks
from trainers.partial_fc.tables import initial_centers


class DenseHead(Head):
    """`centers` is an ordinary parameter, and the loss is the mean of this rank's samples."""

    def __init__(
        self,
        num_classes: int,
        embedding_size: int,
        margin: Margin | None = None,
        *,
        seed: int | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        device = resolve_device(device)
        super().__init__(num_classes, embedding_size, margin, seed, device, Ranks())
        classes, shape = range(num_classes), (embedding_size,)
        tables = initial_centers(classes, shape, self.seed, torch.float32, device)
        self.centers = nn.Parameter(tables["centers"])

    def sample(self, labels: Tensor) -> None:
        self.check_labels(labels)

    def step(self, lr: float, grad_scale: float = 1.0) -> None:
        """Commit the margin's statistics. The model's optimizer updates the centers."""
        self.margin.commit(self._ranks)
        self.steps += 1

    def rows(self) -> dict[str, Tensor]:
        return {"centers": self.centers.detach()}

    def describe(self) -> str:
        return f"dense, {self.num_classes:,} classes, fp32"

    def _loss(
        self, embeddings: Tensor, labels: Tensor, weights: Tensor | None, product_dtype: torch.dtype
    ) -> Tensor:
        batch = BatchExchange(Ranks(alone=True), self.num_classes)(embeddings, labels, weights)
        # Padding has no share of the loss, so any class will do for it.
        classes = batch.labels.clamp(min=0)
        others, own = self._score(F.normalize(batch.embeddings), classes, product_dtype)
        return self._mean_loss(others, own, batch.embeddings, batch)

    def _score(
        self, units: Tensor, labels: Tensor, product_dtype: torch.dtype
    ) -> tuple[Tensor, Tensor]:
        """Return the log-sum-exp of the other classes' logits, and the cosine to the own class."""
        labels = labels[:, None]
        cosines = F.linear(units.to(product_dtype), F.normalize(self.centers).to(product_dtype))
        logits = self.margin.scale * cosines.float()
        logits.scatter_(1, labels, torch.finfo(logits.dtype).min)
        return logits.logsumexp(1), cosines.gather(1, labels).squeeze(1).float()
