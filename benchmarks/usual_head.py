"""The usual Partial FC as a `head` option, to compare accuracy with ours on one device."""

import torch
from torch import Tensor
from torch.nn import functional as F

from trainers.partial_fc.dense import DenseHead
from trainers.partial_fc.margin import Margin


class UsualHead(DenseHead):
    """Indexes a dense parameter, so the optimizer decays and moves every row in every step."""

    def __init__(
        self, num_classes: int, embedding_size: int, margin: Margin, seed: int, sample_rate: float
    ) -> None:
        super().__init__(num_classes, embedding_size, margin, seed=seed)
        self._sample_size = int(sample_rate * num_classes)

    def _score(
        self, units: Tensor, labels: Tensor, product_dtype: torch.dtype
    ) -> tuple[Tensor, Tensor]:
        priority = torch.rand(self.num_classes, device=units.device).index_fill_(0, labels, 2)
        chosen = priority.topk(max(self._sample_size, len(labels))).indices.sort().values
        own = torch.searchsorted(chosen, labels)[:, None]
        cosines = F.linear(units, F.normalize(self.centers[chosen]))
        others = (self.margin.scale * cosines).scatter(1, own, -torch.inf)
        return others.logsumexp(1), cosines.gather(1, own).squeeze(1)
