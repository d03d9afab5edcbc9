"""Sets part of the training data aside for validation, the same part under every seed.

Each identity, speaker or sample has a key, which is a hash of its name. It is held out if its key
is among the lowest share of all possible keys, whichever others the data has. Data without names,
such as generated data, has keys that follow from the positions, and gives exactly the share.

For cross-validation, the keys are sorted and cut into folds of equal size.
"""

import hashlib
import logging
import unicodedata
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from trainers.data.protocols import Fold, Indices, Share
from trainers.errors import InputError
from trainers.seeds import Keys, Purpose, derive

log = logging.getLogger(__name__)

Mask = NDArray[np.bool_]

NO_KEYS: Keys = np.zeros(0, np.uint64)
USUAL_SHARE = 0.1
#: The most samples that `auto` holds out, which is about the size of a benchmark's validation set.
ENOUGH_SAMPLES = 10_000


@dataclass(frozen=True)
class Holdout:
    """The indices of the samples that are trained on, and of those that are held out."""

    kept: Indices
    held: Indices
    #: What is held out, such as "identities", and their names.
    unit: str = "samples"
    names: Callable[[], list[str]] | None = None
    #: The keys of those that stay in training, if the data has names.
    trained: Keys | None = None

    @classmethod
    def of(
        cls,
        is_held: Mask,
        unit: str = "samples",
        names: Callable[[], list[str]] | None = None,
        trained: Keys | None = None,
    ) -> "Holdout":
        return cls(np.flatnonzero(~is_held), np.flatnonzero(is_held), unit, names, trained)


def hold_out_samples(
    labels: Indices,
    keys: Keys | None,
    name: Callable[[int], str],
    asked: Share | Fold,
    seen: Keys = NO_KEYS,
    unit: str = "samples",
    enough: int = ENOUGH_SAMPLES,
) -> Holdout:
    """Hold out single samples, and leave each class at least one to train on.

    Args:
        labels: The class of each sample.
        keys: The key of each sample, or None if they have no names.
        name: Gives what the run's record calls a sample.
        asked: The value of `dataset.holdout`, or the fold.
        seen: The keys of those that the starting weights were trained on.
        unit: What the samples are, for messages.
        enough: The most samples that "auto" holds out.
    """
    if isinstance(asked, Fold):
        is_held = _samples_in_fold(labels, keys, asked, seen, unit)
    else:
        is_held = _samples_in_share(labels, keys, asked, seen, unit, enough)
    trained = None if keys is None else keys[~is_held]
    return Holdout.of(is_held, unit, lambda: _named(is_held, name), trained)


def _samples_in_fold(labels: Indices, keys: Keys | None, fold: Fold, seen: Keys, unit: str) -> Mask:
    """Choose a fold in which each class has its share. Repeats of a name are in the same fold."""
    if keys is None:
        keys, seen = derive(Purpose.SPLIT, np.arange(len(labels))), NO_KEYS
    distinct, first, position = np.unique(keys, return_index=True, return_inverse=True)
    classes = labels[first]
    eligible = np.bincount(classes)[classes] > 1
    return in_fold(distinct, eligible, fold, seen, 1, unit, classes)[position]


def _samples_in_share(
    labels: Indices, keys: Keys | None, asked: Share, seen: Keys, unit: str, enough: int
) -> Mask:
    if keys is not None:
        highest = np.zeros(labels.max() + 1, np.uint64)
        np.maximum.at(highest, labels, keys)
        eligible = keys < highest[labels]
        if not eligible.any() and np.bincount(labels).max() > 1:  # as in a toy file
            log.warning(
                "dataset.holdout: the %s of each class are all the same, so validation scores "
                "copies of the training data. Add distinct ones, or give dataset.val_path.",
                unit,
            )
            keys = None
    if keys is None:
        share = min(USUAL_SHARE, enough / len(labels)) if asked == "auto" else asked
        is_held = exact_share(labels, share)
    else:
        sizes = np.broadcast_to(1, len(keys))
        is_held = lowest_keys(keys, sizes, eligible, asked, seen, 1, enough, unit)
        is_held[is_held] = ~np.isin(keys[is_held], highest)  # a name may occur in two classes
    if not is_held.any():
        raise InputError(
            f"dataset.holdout={asked}: of {len(labels)} {unit}, that leaves none to validate on. "
            "Raise it, give dataset.val_path, or set dataset.holdout=0."
        )
    return is_held


def hold_out_groups(
    groups: Iterable[str],
    name: Callable[[int], str],
    asked: Share | Fold,
    seen: Keys,
    unit: str,
    enough: int = ENOUGH_SAMPLES,
) -> Holdout | None:
    """Hold out whole groups of samples, such as speakers. Return None if there is only one.

    Args:
        groups: The name of each sample's group. A sample with an empty one stays in training.
        name: Gives what the run's record calls the group of a sample.
        asked: The value of `dataset.holdout`, or the fold.
        seen: The keys of the groups that the starting weights were trained on.
        unit: What the groups are, for messages.
        enough: The most samples that "auto" holds out.
    """
    keys, first, group_of, sizes = np.unique(
        keys_of(groups), return_index=True, return_inverse=True, return_counts=True
    )
    eligible = keys != keys_of([""])
    count = int(np.count_nonzero(eligible))
    if count < 2:
        return None
    if isinstance(asked, Fold):
        is_held = in_fold(keys, eligible, asked, seen, 1, unit)
    else:
        eligible = without_dominant_group(eligible, sizes, asked, fewest=1)
        is_held = lowest_keys(keys, sizes, eligible, asked, seen, 1, enough, unit)
        is_held = limit_held(is_held, keys, count - 1)
    members = np.sort(first[is_held]).tolist()
    return Holdout.of(is_held[group_of], unit, lambda: [*map(name, members)], keys[~is_held])


def exact_share(labels: Indices, share: float) -> Mask:
    """Choose that share of each class by the samples' positions, and leave each class one."""
    order = np.lexsort((derive(Purpose.SPLIT, np.arange(len(labels))), labels))
    counts = np.bincount(labels)
    # Rounding the running total keeps the overall share, even when classes are small.
    quotas = np.diff(np.round(share * np.cumsum(counts)), prepend=0).clip(max=counts - 1)
    rank_in_class = np.arange(len(labels)) - (np.cumsum(counts) - counts)[labels[order]]
    is_held = np.zeros(len(labels), bool)
    is_held[order] = rank_in_class < quotas[labels[order]]
    return is_held


def keys_of(names: Iterable[str]) -> Keys:
    """Hash each name. How its accents are stored makes no difference."""
    digests = bytearray()
    for name in names:
        text = unicodedata.normalize("NFC", name).encode(errors="surrogateescape")
        digests += hashlib.blake2b(text, digest_size=8).digest()
    return np.frombuffer(digests, "<u8")


def lowest_keys(
    keys: Keys,
    sizes: Indices,
    eligible: Mask,
    asked: Share,
    seen: Keys,
    fewest: int,
    enough: int,
    unit: str,
) -> Mask:
    """Return which keys to hold out: the eligible ones in the lowest share of all possible keys.

    Args:
        keys: The key of each sample or group.
        sizes: The number of samples that each key stands for.
        eligible: Which of them may be held out.
        asked: The value of `dataset.holdout`.
        seen: Keys that the starting weights were trained on. The next lowest take their place.
        fewest: The least number of keys to hold out, even if the share has fewer.
        enough: The most samples that "auto" holds out.
        unit: What the keys stand for, for messages.
    """
    bound = np.uint64((USUAL_SHARE if asked == "auto" else asked) * 2**64)
    chosen = np.flatnonzero(eligible & (keys < bound))
    # The bound is halved, since a fixed count would change the choice whenever a sample is removed.
    while asked == "auto" and sizes[chosen].sum() > enough:
        bound >>= np.uint64(1)
        chosen = chosen[keys[chosen] < bound]
    wanted = max(len(chosen), fewest)
    chosen = chosen[~np.isin(keys[chosen], seen[seen < bound])]
    if len(chosen) < wanted and np.count_nonzero(eligible) >= fewest:
        chosen = np.flatnonzero(eligible & ~np.isin(keys, seen))
        if len(chosen) < fewest:
            remedy = "Give dataset.val_path, or set dataset.holdout=0."
            raise _seen_error(f"dataset.holdout={asked}", unit, remedy)
        last = min(wanted, len(chosen)) - 1
        chosen = chosen[keys[chosen] <= np.partition(keys[chosen], last)[last]]
    is_held = np.zeros(len(keys), bool)
    is_held[chosen] = True
    return is_held


def in_fold(
    keys: Keys,
    eligible: Mask,
    fold: Fold,
    seen: Keys,
    fewest: int,
    unit: str,
    classes: Indices | None = None,
) -> Mask:
    """Return which of the distinct `keys` are in the fold. See `lowest_keys` for the arguments.

    The folds' sizes differ by at most one, in all and within each of the `classes`.
    """
    candidates = np.flatnonzero(eligible)
    if len(candidates) < fewest * fold.count:
        raise InputError(
            f"dataset.folds={fold.count}: each fold needs at least {fewest}, and only "
            f"{len(candidates)} {unit} can be held out. Use fewer folds, or more data."
        )
    classes = np.zeros(len(candidates), np.int64) if classes is None else classes[candidates]
    order = np.lexsort((keys[candidates], classes))
    # Dealing in turn gives each fold its number of a class. It takes that many neighbouring keys,
    # so that a new sample moves few others.
    dealt = np.arange(len(candidates)) % fold.count
    fold_of = dealt[np.lexsort((dealt, classes[order]))]
    chosen = candidates[order[fold_of == fold.index]]
    unseen = chosen[~np.isin(keys[chosen], seen)]
    if len(unseen) < fewest:
        raise _seen_error(f"dataset.fold={fold.index}", unit, "Start from a run of the same fold.")
    if len(unseen) < len(chosen):
        log.warning(
            "dataset.fold=%d: the starting weights were trained on %d of its %d %s, so those stay "
            "in training.",
            *(fold.index, len(chosen) - len(unseen), len(chosen), unit),
        )
    return np.isin(np.arange(len(keys)), unseen)


def _seen_error(setting: str, unit: str, remedy: str) -> InputError:
    return InputError(
        f"{setting}: the run that this one starts from was trained on these {unit}, so too few "
        f"unseen ones are left to validate on. {remedy} If they only have the same names, export "
        "that run's weights to a file, and start from the file."
    )


def without_dominant_group(eligible: Mask, sizes: Indices, asked: Share, fewest: int) -> Mask:
    """Keep a group that has most of the samples in training, unless there are too few others."""
    most = 0.5 if asked == "auto" else max(0.5, asked)
    others = eligible & (sizes <= most * sizes.sum())
    return others if np.count_nonzero(others) >= fewest else eligible


def limit_held(is_held: Mask, keys: Keys, count: int) -> Mask:
    """Give those with the highest keys back to training, if more than `count` are held out."""
    if np.count_nonzero(is_held) <= max(count, 0):
        return is_held
    return is_held & (keys < np.sort(keys[is_held])[max(count, 0)])


def _named(is_held: Mask, name: Callable[[int], str]) -> list[str]:
    return [str(name(index)) for index in np.flatnonzero(is_held).tolist()]
