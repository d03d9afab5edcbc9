"""What a model may offer besides `forward`. Ask for each with `offers`."""

from collections.abc import Sequence
from typing import Any, Protocol

from trainers.offers import offers


class HasEmbeddingSize(Protocol):
    """Gives features and not logits, so `classification` adds a linear layer."""

    embedding_size: int


class RecomputesActivations(Protocol):
    """Repeats forward passes in the backward pass, where its buffers must not change again."""

    recomputes_activations: bool


class KeepsFp32(Protocol):
    """Names submodules whose weights and outputs stay in fp32 under any `amp`."""

    fp32_modules: Sequence[str]


class HasStride(Protocol):
    """A speech model that gives one output for every `stride` frames."""

    stride: int


class HasVocabulary(Protocol):
    """A speech model with its own tokens, in place of the training text's characters."""

    vocabulary: Any  # a `data.speech.vocabulary.Vocabulary`


def recomputes_activations(model: object) -> bool:
    return offers(model, RecomputesActivations) and model.recomputes_activations
