"""What the text tasks share."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn import functional as F

from trainers.domains.text.tokens import Batch, Encoder
from trainers.errors import InputError
from trainers.graph import Graph
from trainers.scored_task import ScoredTask

_INPUTS = ("input_ids", "attention_mask", "token_type_ids")


class TextTask(ScoredTask):
    """`model` is the Hugging Face model itself, so a run's folder opens with `from_pretrained`."""

    model: Any

    def __init__(self, built: tuple[Any, Any], dataset: Any, max_tokens: int) -> None:
        if not isinstance(built, tuple):
            raise InputError(
                "model: a text task needs a pair, of a Hugging Face model and its tokenizer. "
                "Use model=transformer, or let your _target_ return both."
            )
        super().__init__(built[0], dataset)
        self.tokenizer, self.encoder = built[1], Encoder(built[1], max_tokens)
        if max_tokens > (limit := _longest_input(self.model) or max_tokens):
            raise InputError(
                f"task.max_tokens: the model reads at most {limit} tokens, not {max_tokens}. "
                "Lower it."
            )

    def outputs(self, batch: Batch) -> Any:
        """On a GPU, those that have an entry for each token may be longer than the batch."""
        inputs = {name: batch[name] for name in _INPUTS if name in batch}
        length = inputs["input_ids"].shape[1]
        if plans_each_shape(inputs["input_ids"].device):
            extra = min(padded_length(length), self.encoder.max_tokens) - length
            fillers = {"input_ids": self.encoder.pad_id}
            inputs = {k: F.pad(x, (0, extra), value=fillers.get(k, 0)) for k, x in inputs.items()}
        return self.model(**inputs)

    def save_files(self, folder: Path) -> None:
        self.model.config.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)

    def text_graph(
        self, function: Callable[[Batch], Any], outputs: Sequence[str], **about: Any
    ) -> Graph:
        # With padding, since transformers leaves out the mask of a batch that has none.
        example = self.encoder.cut([("a b c", "d e"), ("f", "g")]).read_batch(np.arange(2), None)
        return Graph(
            lambda *inputs: function(dict(zip(example, inputs, strict=True))),
            example,
            outputs,
            {"max_tokens": self.encoder.max_tokens, **about},
            {name: {1: "tokens"} for name in example},
        )


def plans_each_shape(device: torch.device) -> bool:
    """cuDNN's attention makes a plan for each new length, which costs more than some padding."""
    return device.type != "cpu"


def padded_length(length: int) -> int:
    """The next multiple of 16, and past 128 the next of four lengths in each doubling."""
    step = max(16, 2 ** length.bit_length() // 8)
    return -(-length // step) * step


def require(fits: bool, dataset: object, options: str) -> None:
    if not fits:
        raise InputError(f"dataset: this task can't read {type(dataset).__name__}. Use {options}.")


def _longest_input(model: Any) -> int | None:
    # RoBERTa and its kin number their positions from past the padding token's.
    padding = getattr(getattr(model.base_model, "embeddings", None), "padding_idx", None)
    limit = getattr(model.config, "max_position_embeddings", None)
    return limit and limit - (0 if padding is None else padding + 1)
