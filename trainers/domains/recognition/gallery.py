"""`eval.gallery`: labelled images that probes are identified against, in `eval` and `predict`."""

import hashlib
import logging
import math
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from trainers.data.labels import class_numbers
from trainers.data.loader import Request, read_batch
from trainers.data.protocols import Indices
from trainers.domains.images.dataset import Selection
from trainers.domains.recognition.identification import (
    RANKS,
    Nearest,
    fpir_powers,
    identification_scores,
)
from trainers.domains.recognition.verification_sets import ROUTINE_IMAGES
from trainers.errors import InputError
from trainers.seeds import Keys
from trainers.task import Infer, PredictEach, Row

log = logging.getLogger(__name__)

UNKNOWN = "unknown"
#: `predict` names this share of the strangers, unless it is given a threshold.
USUAL_FPIR_POWER = 2
_IMAGES_AT_ONCE = 2**14
_PARTS_BETWEEN_REPORTS = 4


class HashedImages(NamedTuple):
    """A batch of images, with a hash of each one's pixels. `predict` passes the hashes on."""

    images: torch.Tensor
    hashes: torch.Tensor


@dataclass
class _Hashed:
    """Some images, as a data set whose batches are `HashedImages`.

    The pixels tell a probe that is itself in the gallery, under any path or as a copy.
    """

    source: Selection

    def __len__(self) -> int:
        return len(self.source)

    def __getitem__(self, index: int) -> Any:
        return self.source[index]

    def read_batch(self, indices: Indices, keys: Keys | None) -> HashedImages:
        images = read_batch(self.source, Request(indices, keys))[0]
        digests = (hashlib.sha256(image.numpy().tobytes()).digest()[:8] for image in images)
        return HashedImages(images, torch.frombuffer(bytearray().join(digests), dtype=torch.int64))


@dataclass(frozen=True)
class Gallery:
    """The images of the known identities, whose labels are positions in `names`."""

    images: Selection
    names: Sequence[str]

    def numbers_of(self, names: Sequence[str], exact: bool) -> Indices:
        """Return the gallery's number for each of these identities, or −1 if it lacks that one."""
        if not exact:
            return np.array(class_numbers(names, self.names))
        number_of = {unicodedata.normalize("NFC", name): n for n, name in enumerate(self.names)}
        return np.array([number_of.get(unicodedata.normalize("NFC", name), -1) for name in names])

    def parts(self) -> Iterator[Selection]:
        """Yield the images in parts that are small enough to embed at once."""
        total = len(self.images)
        for number, first in enumerate(range(0, total, _IMAGES_AT_ONCE)):
            if number and number % _PARTS_BETWEEN_REPORTS == 0:
                log.info(f"eval.gallery: searched {first:,} of {total:,} images.")
            yield _some(self.images, np.arange(first, min(first + _IMAGES_AT_ONCE, total)))

    def identify(
        self, probes: Iterable[tuple[str, str | None, Any]], stream: PredictEach, threshold: float
    ) -> Iterator[Row]:
        """Yield the rows of `predict`, given each probe's path, label and embedding."""
        if UNKNOWN in self.names:
            raise InputError(
                f"eval.gallery: it has an identity called {UNKNOWN}, which is what predict calls a "
                "stranger. Rename or remove it."
            )
        paths, labels, embeddings = zip(*probes, strict=True)
        nearest = Nearest(torch.stack(embeddings).numpy(), min(RANKS, len(self.names)))
        del embeddings
        for part in self.parts():
            nearest.add(torch.stack([*stream(part)]).numpy(), part.labels)
        found = zip(paths, labels, nearest.identities, nearest.cosines, strict=True)
        for path, label, identities, cosines in found:
            names = [self.names[number] if number >= 0 else UNKNOWN for number in identities]
            identity = names[0] if float(cosines[0]) > threshold else UNKNOWN
            row = {"path": path, "identity": identity, "nearest": names, "cosines": cosines}
            yield row if label is None else row | {"label": label}


@dataclass(frozen=True)
class ProbeSet:
    """Labelled images that are identified against a gallery, to score the model.

    Args:
        key: The setting that gave the probes, for messages.
        probes: Their labels are the gallery's numbers, or −1 for a stranger.
        gallery: The known identities.
        threshold: The value of `eval.gallery_threshold`.
    """

    key: str
    probes: Selection
    gallery: Gallery
    threshold: float | None

    @property
    def strangers(self) -> int:
        return int(np.count_nonzero(self.probes.labels < 0))

    @property
    def final_names(self) -> list[str]:
        """The names of the scores, if the sets are too large to be part of every validation."""
        if max(len(self.probes), len(self.gallery.images)) <= ROUTINE_IMAGES:
            return []
        names = ["rank1", "rank5"]
        for power in fpir_powers(self.strangers):
            names += [f"tpir_at_fpir_1e-{power}", f"threshold_at_fpir_1e-{power}"]
        if self.threshold is not None:
            names += ["tpir", "fpir"] if self.strangers else ["tpir"]
        return [f"gallery/{name}" for name in names]

    def part(self, images: int) -> "ProbeSet":
        """Return at most this many probes, against at most this many of the gallery's images."""
        truth, enrolled = self.probes.labels, self.gallery.images.labels
        chosen = np.sort(np.lexsort((enrolled, ~np.isin(enrolled, truth)))[:images])
        known = np.flatnonzero(np.isin(truth, enrolled[chosen]))[: images // 2]
        probes = np.union1d(known, np.flatnonzero(truth < 0)[: images // 2])
        gallery = replace(self.gallery, images=_some(self.gallery.images, chosen))
        return replace(self, probes=_some(self.probes, probes), gallery=gallery)

    def scores(self, infer: Infer) -> dict[str, float]:
        """Score identification. No probe is compared with itself, if it is in the gallery too."""
        embeddings, hashes = infer(_Hashed(self.probes))
        truth, is_finite = self.probes.labels, bool(embeddings.isfinite().all())
        probes_by_hash = defaultdict(list)
        for probe, key in enumerate(hashes.tolist()):
            probes_by_hash[key].append(probe)
        # The number of images that the gallery has of each probe's identity, besides the probe.
        sizes = np.bincount(self.gallery.images.labels, minlength=len(self.gallery.names))
        mates = np.where(truth < 0, 0, sizes[truth])
        nearest = Nearest(embeddings.nan_to_num().numpy())
        for part in self.gallery.parts():
            embeddings, hashes = infer(_Hashed(part))
            is_finite = is_finite and bool(embeddings.isfinite().all())
            same = [
                (probe, image)
                for image, key in enumerate(hashes.tolist())
                for probe in probes_by_hash.get(key, ())
            ]
            for probe, image in same:
                if truth[probe] == part.labels[image]:
                    mates[probe] -= 1
            nearest.add(embeddings.nan_to_num().numpy(), part.labels, same)
        if not mates.any():
            raise InputError(
                f"eval.gallery: it has no other image of any identity in {self.key}, and a probe "
                "is not compared with itself. Give other images of these identities."
            )
        scores = identification_scores(nearest, truth, mates > 0, self.threshold)
        return {f"gallery/{name}": x if is_finite else math.nan for name, x in scores.items()}


def _some(images: Selection, indices: Indices) -> Selection:
    return Selection(images, indices, images.labels[indices])
