"""How runs of formats 1 and 2 split their data, which they keep when they are continued.

They chose a hold-out by position. Their readers ignored a `split` column, kept the quotes of a GLUE
file, took a duration of NaN for none, and accepted some data that is now refused. They also ignored
an image list's landmarks and boxes, and a data set's `sample_weights`.

The tasks reach the older hold-outs through `SplitHistory`. A reader follows the older rules if its
data set's `legacy` is set, which the launcher takes from `SplitHistory.legacy_reader`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from trainers.data.holdout import NO_KEYS, Holdout, exact_share, keys_of
from trainers.data.protocols import Fold, Indices, Share
from trainers.errors import InputError
from trainers.seeds import Keys, Purpose, derive

_CURRENT = 3
_USUAL_SHARE = 0.1
_ENOUGH = {"sample": 10_000, "sequence": 10_000, "clip": 3000, "passage": 2000}


@dataclass(frozen=True)
class SplitHistory:
    """What a run takes over from its own earlier launches, or from the run that it starts from."""

    holdout_format: int = _CURRENT
    reader_format: int = _CURRENT
    #: The keys of the identities or samples that its weights have been trained on.
    seen: Keys = field(default_factory=lambda: NO_KEYS)

    @classmethod
    def without_metadata(cls, run_format: int) -> "SplitHistory":
        """Return the history of a run without a data.json, which older runs often lacked."""
        return cls() if run_format >= _CURRENT else cls(2, 2)

    @classmethod
    def of(cls, metadata: Mapping[str, Any]) -> "SplitHistory":
        """Return the history that a run's data.json records."""
        knew_no_speakers = "characters" in metadata and not metadata.get("holds_out_speakers")
        holdout_format = metadata.get("holdout_format", 1 if knew_no_speakers else 2)
        return cls(holdout_format, metadata.get("reader_format", 2))

    @property
    def metadata(self) -> dict[str, int]:
        return {"holdout_format": self.holdout_format, "reader_format": self.reader_format}

    @property
    def legacy_holdout(self) -> bool:
        return self.holdout_format < _CURRENT

    @property
    def legacy_reader(self) -> bool:
        return self.reader_format < _CURRENT

    def starting_from_legacy(
        self,
        source: "SplitHistory",
        *,
        task: str | None,
        metadata: Mapping[str, Any],
        fingerprint: Mapping[str, str],
        same_data: bool,
        is_alone: bool,
    ) -> "SplitHistory":
        """Return the history of a run whose starting weights are from one with a legacy hold-out.

        That run recorded no names, but on the same data its own rule finds what it has not seen.

        Args:
            source: That run's history.
            task: The name of its task's option.
            metadata: The content of its data.json.
            fingerprint: The fingerprint of its data.
            same_data: Whether both runs have the same `dataset.path`.
            is_alone: Whether the new run need not share the hold-out of other jobs in a sweep.
        """
        holdout_format, seen = self.holdout_format, NO_KEYS
        if same_data and (is_alone or self.legacy_holdout):
            holdout_format = source.holdout_format
        if task == "recognition" and not self.legacy_reader:
            seen = _legacy_trained_identities(metadata, fingerprint["classes"])
        return replace(self, holdout_format=holdout_format, seen=seen)

    def holds_out_speakers(self, speakers: Indices) -> bool:
        """Return whether a run with a legacy hold-out took whole speakers, and not single clips."""
        return self.holdout_format == 2 and bool(speakers.max() > 0)

    def legacy_samples(self, labels: Indices, asked: Share | Fold, noun: str = "sample") -> Holdout:
        """Hold out that share of each class."""
        asked = _no_fold(asked)
        return _checked(exact_share(labels, _share(asked, len(labels), noun)), asked)

    def legacy_identities(
        self, labels: Indices, names: Sequence[str] | None, asked: Share | Fold
    ) -> Holdout | None:
        """Hold out whole classes. Return None if the starting weights have learnt one of them."""
        holdout = _legacy_identities(labels, _no_fold(asked))
        if names is None:
            return holdout
        held = keys_of(names[label] for label in np.unique(labels[holdout.held]).tolist())
        return None if np.isin(held, self.seen).any() else holdout

    def legacy_clips(self, speakers: Indices, asked: Share | Fold) -> Holdout:
        """Hold out whole speakers or single clips, as the run did."""
        if self.holds_out_speakers(speakers):
            return _legacy_speakers(speakers, _no_fold(asked))
        return self.legacy_samples(np.zeros(len(speakers), np.int64), asked, "clip")

    def legacy_end(self, groups: Indices, asked: Share | Fold, noun: str) -> Holdout:
        """Hold out the last of `groups`, which are rising numbers."""
        asked = _no_fold(asked)
        total = int(groups[-1]) + 1
        count = np.clip(round(_share(asked, total, noun) * total), 1, total - 1)
        return _checked(groups >= total - count, asked)


def _no_fold(asked: Share | Fold) -> Share:
    if isinstance(asked, Fold):
        raise InputError(
            "dataset.folds: this job takes its hold-out from a run of an earlier version, which "
            "had no folds. Use a new sweep, and start from no weights that trained on this data."
        )
    return asked


def _legacy_identities(labels: Indices, asked: Share) -> Holdout:
    """Hold out that share of all classes, from among those that have several images."""
    counts = np.bincount(labels)
    candidates = np.flatnonzero(counts > 1)
    share = _USUAL_SHARE if asked == "auto" else asked
    wanted = max(2, round(share * np.count_nonzero(counts)))
    held = candidates[np.argsort(derive(Purpose.SPLIT, candidates))[:wanted]]
    if asked == "auto":
        held = held[: max(2, np.count_nonzero(np.cumsum(counts[held]) <= _ENOUGH["sample"]))]
    return _checked(np.isin(labels, held), asked)


def _legacy_trained_identities(metadata: Mapping[str, Any], classes_fingerprint: str) -> Keys:
    """Return the keys of the identities that an older recognition run trained on.

    Its fingerprint begins with their number, and it held out the others in a fixed order.
    """
    count = metadata.get("num_classes", 0)
    names = metadata.get("class_names") or list(map(str, range(count)))
    order = np.argsort(derive(Purpose.SPLIT, np.arange(count)))
    held_out = count - int(classes_fingerprint.partition(",")[0])
    return keys_of(names[number] for number in order[held_out:].tolist())


def _legacy_speakers(speakers: Indices, asked: Share) -> Holdout:
    """Hold out whole speakers who have about that share of the clips, but never the speaker −1."""
    counts = np.bincount(speakers[speakers >= 0])
    order = np.argsort(derive(Purpose.SPLIT, np.arange(len(counts))))
    wanted = _share(asked, len(speakers), "clip") * len(speakers)
    order = order[np.argsort(counts[order] > max(2 * wanted, counts.min()), kind="stable")]
    last = np.abs(np.cumsum(counts[order[:-1]]) - wanted).argmin()
    return _checked(np.isin(speakers, order[: last + 1]), asked)


def _share(asked: Share, total: int, noun: str) -> float:
    return min(_USUAL_SHARE, _ENOUGH[noun] / total) if asked == "auto" else asked


def _checked(is_held: np.ndarray, asked: Share) -> Holdout:
    if is_held.all() or not is_held.any():
        raise InputError(
            f"dataset.holdout={asked}: the data is too small for that. Give dataset.val_path, or "
            "set dataset.holdout=0."
        )
    return Holdout.of(is_held)
