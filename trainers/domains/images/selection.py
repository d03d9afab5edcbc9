"""Part of a labelled data set."""

from dataclasses import dataclass
from typing import Any

import torch

from trainers.data.loader import Request, read_batch
from trainers.data.protocols import Indices, Samples, may_read_early, name_of
from trainers.domains.images.own_labels import confirm_labels
from trainers.seeds import Keys


@dataclass
class Selection:
    """Some samples of a data set of (input, label), under new labels."""

    source: Samples
    indices: Indices
    labels: Indices

    @property
    def may_read_early(self) -> bool:
        return may_read_early(self.source)

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> Any:
        return self.source[int(self.indices[index])][0], int(self.labels[index])

    def name(self, index: int) -> str:
        """Its path or its key in the files, or else its number in the data set."""
        return name_of(self.source, int(self.indices[index]))

    def read_batch(self, indices: Indices, keys: Keys | None) -> tuple[Any, torch.Tensor]:
        chosen = self.indices[indices]
        inputs, own_labels, *_ = read_batch(self.source, Request(chosen, keys))
        confirm_labels(self.source, chosen, own_labels)
        return inputs, torch.from_numpy(self.labels[indices])
