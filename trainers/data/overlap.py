"""Refuses validation or test data that the run also trains on."""

import logging
from collections.abc import Callable, Hashable, Iterable

from trainers.errors import InputError

log = logging.getLogger(__name__)

#: Real benchmarks repeat a few of their training samples: CoLA's validation set has 1.5% of them.
_TOLERATED_SHARE = 0.02


def overlap_error(key: str, evidence: str) -> InputError:
    return InputError(
        f"{key}: it overlaps the training data, so its scores would be too good. {evidence} "
        "Remove those from one of the two, or give other data."
    )


def refuse_repeats(key: str, share: float, unit: str, example: str) -> None:
    """Refuse if more of the samples are copies of training samples than in a real benchmark."""
    evidence = f"{share:.1%} of its {unit} are also in training, such as {example}."
    if share > _TOLERATED_SHARE:
        raise overlap_error(key, evidence)
    log.warning("%s: %s", key, evidence)


def refuse_shared(
    key: str,
    trained: Iterable[Hashable],
    scored: list[Hashable],
    unit: str,
    place: Callable[[int], str],
) -> None:
    """Compare samples by their content. `place` names one of `scored`."""
    shared = set(scored).intersection(trained)
    if repeats := [index for index, sample in enumerate(scored) if sample in shared]:
        refuse_repeats(key, len(repeats) / len(scored), unit, place(repeats[0]))
