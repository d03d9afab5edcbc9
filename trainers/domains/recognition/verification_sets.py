"""The three kinds of verification set: what each embeds, and which scores it gives."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from trainers.data.loader import Request, read_batch
from trainers.data.protocols import Indices, Samples
from trainers.data.splits import existing
from trainers.domains.images.dataset import Selection
from trainers.domains.images.decode import Preprocessing
from trainers.domains.recognition.pairs import (
    Pairs,
    TemplatePairs,
    draw_pairs,
    images_to_compare,
    read_bin,
)
from trainers.domains.recognition.plots import (
    pairs_around,
    roc_plot,
    scores_plot,
    worst_of,
    worst_pairs_plot,
)
from trainers.domains.recognition.scores import (
    FAR_POWERS,
    RETRIEVAL_SCORES,
    Floats,
    Roc,
    ScoredPairs,
    best_threshold,
    compare_all,
    fold_accuracies,
    pair_cosines,
    pooling_weights,
    squared_distances,
)
from trainers.errors import InputError
from trainers.seeds import Keys
from trainers.task import Infer, Scores

log = logging.getLogger(__name__)


#: The most images of a labelled set or of templates that a validation during training embeds.
ROUTINE_IMAGES = 20_000
_MAX_RETRIEVED = 250_000  # the time grows with the square of this


class PairList:
    """A set that lists its pairs of images, as LFW does."""

    #: The score that ranks runs.
    headline = "accuracy"
    #: The names of the `final_scores`, which take too long to be part of every validation.
    final_names: tuple[str, ...] = ()
    #: A rate is left out if it accepts fewer impostors than this, since it is then mostly chance.
    least_accepts = 10
    #: The threshold that the histogram of the cosines shows.
    _plotted_threshold = "threshold"

    def __init__(self, pairs: Pairs) -> None:
        self.pairs = pairs

    def scores(self, infer: Infer) -> Scores:
        embeddings, same = infer(self.pairs.images), self.pairs.same
        distances = _distances(embeddings, self.pairs.members)
        scores = _accuracy(distances, self.pairs)
        if same.any() and not same.all():
            scored = ScoredPairs(self.pairs.members, 1 - distances / 2, same)
            roc = Roc.of(scored.cosines, same)
            scores |= _rates(roc, self.least_accepts)
            scores |= self._plots(roc, scores, self.pairs.images, scored)
        return _if_finite(embeddings, scores)

    def final_scores(self, infer: Infer) -> Scores:
        return {}

    def part(self, images: int) -> "PairList":
        """Return a set with at most this many images, which gives the same kinds of score."""
        part = self._of_part(_some_pairs(self.pairs, images))
        part.least_accepts = 0
        return part

    def _of_part(self, pairs: Pairs) -> "PairList":
        return PairList(pairs)

    def _plots(
        self, roc: Roc, scores: dict[str, Any], images: Samples, pairs: ScoredPairs
    ) -> dict[str, Any]:
        name, threshold = self.pairs.name, self._plotted_threshold
        return {
            "roc": roc_plot(name, roc.far, roc.tar, roc.impostors),
            "scores": scores_plot(name, roc.histograms, threshold, scores[threshold]),
            **worst_pairs_plot(name, images, worst_of(pairs)),
        }


class LabelledSet(PairList):
    """A set of images with identities, and no list of pairs.

    The accuracy is that of pairs drawn at random. The other scores compare all images with each
    other, or `ROUTINE_IMAGES` of them in a larger set.
    """

    def __init__(
        self,
        name: str,
        data: Samples,
        labels: Indices,
        without_damaged: Callable[[Samples, Indices], Selection],
    ) -> None:
        self._data, self._labels, self._without_damaged = data, labels, without_damaged
        drawn = draw_pairs(name, data, labels)
        assert isinstance(drawn.images, Selection)
        used = drawn.images.indices
        chosen = images_to_compare(labels, used, ROUTINE_IMAGES)
        self._compared = without_damaged(Selection(data, chosen, labels[chosen]), labels[chosen])
        # Pairs with a damaged image are dropped, and the others are found among the compared ones.
        readable = chosen[self._compared.indices]
        kept = np.flatnonzero(np.isin(used, readable))
        super().__init__(drawn.among(Selection(drawn.images, kept, labels[used[kept]])))
        self._members = np.searchsorted(readable, used[kept])[self.pairs.members]
        if len(labels) > _MAX_RETRIEVED:
            log.info(f"{name}: retrieval is not scored among more than {_MAX_RETRIEVED:,} images.")
        elif len(labels) > ROUTINE_IMAGES:
            self.final_names = RETRIEVAL_SCORES

    def scores(self, infer: Infer) -> Scores:
        embeddings, same = infer(self._compared), self.pairs.same
        scores = _accuracy(_distances(embeddings, self._members), self.pairs)
        if same.any() and not same.all():
            retrieval, hardest, roc = compare_all(embeddings.nan_to_num(), self._compared.labels)
            assert roc is not None
            scores |= _rates(roc, self.least_accepts)
            worst = pairs_around(
                hardest, embeddings.nan_to_num().float().numpy(), self._compared.labels
            )
            scores |= self._plots(roc, scores, self._compared, worst)
            # Among a part of the images, retrieval would look better than it is.
            if len(self._labels) <= ROUTINE_IMAGES:
                scores |= retrieval
        return _if_finite(embeddings, scores)

    def final_scores(self, infer: Infer) -> Scores:
        if not self.final_names:
            return {}
        images = self._without_damaged(self._data, self._labels)
        log.info(f"{self.pairs.name}: scoring retrieval among {len(images):,} images.")
        embeddings = infer(images)
        retrieval = compare_all(embeddings.nan_to_num(), images.labels, roc=False).retrieval
        return _if_finite(embeddings, retrieval)

    def _of_part(self, pairs: Pairs) -> PairList:
        assert isinstance(self.pairs.images, Selection)
        assert isinstance(pairs.images, Selection)
        labels = self.pairs.images.labels[pairs.images.indices]
        return LabelledSet(pairs.name, pairs.images, labels, self._without_damaged)


class Faces(NamedTuple):
    """A batch of IJB's faces. Their embeddings are weighted for pooling, and not normalised."""

    images: torch.Tensor
    weights: torch.Tensor


@dataclass
class _WeightedFaces:
    """Some of IJB's faces, as a data set whose batches are `Faces`."""

    source: Samples
    indices: Indices
    weights: Floats

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> Any:
        return self.source[int(self.indices[index])][0], self.weights[self.indices[index]]

    def read_batch(self, indices: Indices, keys: Keys | None) -> Faces:
        chosen = self.indices[indices]
        images, _ = read_batch(self.source, Request(chosen, keys))
        return Faces(images, torch.from_numpy(self.weights[chosen]).float())


class TemplateSet(PairList):
    """A set for IJB's 1:1 protocol. With 800 impostors to each match, it gives no accuracy."""

    pairs: TemplatePairs
    headline = "tar_at_far_1e-4"
    _plotted_threshold = "threshold_at_far_1e-4"

    def __init__(self, pairs: TemplatePairs) -> None:
        super().__init__(pairs)
        if len(pairs.images) > ROUTINE_IMAGES:
            rates = (f"{x}_at_far_1e-{n}" for x in ("tar", "threshold") for n in FAR_POWERS)
            self.final_names = ("auc", *rates)
            faces = f"{pairs.name} has {len(pairs.images):,} faces"
            log.info(f"{faces}, so training scores it only after the last step.")

    def scores(self, infer: Infer) -> Scores:
        return {} if self.final_names else self._score(infer)

    def final_scores(self, infer: Infer) -> Scores:
        return self._score(infer) if self.final_names else {}

    def part(self, images: int) -> PairList:
        """Return a small list of pairs, in which one face stands for each template."""
        pairs = self.pairs
        members = np.unique(pairs.templates, return_index=True)[1][pairs.members]
        return PairList(Pairs(pairs.name, pairs.images, members, pairs.same)).part(images)

    def _score(self, infer: Infer) -> Scores:
        pairs, units = self.pairs, self._pooled(infer)
        cosines = pair_cosines(units.nan_to_num(), pairs.members)
        roc = Roc.of(cosines, pairs.same)
        worst = worst_of(ScoredPairs(pairs.members, cosines, pairs.same))
        scores = _rates(roc, least_accepts=0)  # the benchmark defines every rate
        # A template is shown by the face that the detector was surest of.
        faces = np.lexsort((-pairs.detector_scores, pairs.templates))
        covers = faces[np.searchsorted(pairs.templates[faces], worst.members)]
        scores |= self._plots(roc, scores, pairs.images, worst._replace(members=covers))
        return _if_finite(units, scores)

    def _pooled(self, infer: Infer) -> torch.Tensor:
        """Return each template's embedding.

        The faces are embedded a part at a time, since IJB-C's would take a gigabyte on every rank.
        """
        pairs, total, sums = self.pairs, len(self.pairs.images), torch.zeros(0)
        weights = pooling_weights(pairs.templates, pairs.media, pairs.detector_scores)
        for part in np.split(np.arange(total), range(ROUTINE_IMAGES, total, ROUTINE_IMAGES)):
            if total > ROUTINE_IMAGES:
                log.info(f"{pairs.name}: embedded {part[0]:,} of {total:,} faces.")
            embeddings = infer(_WeightedFaces(pairs.images, part, weights)).double()
            if not len(sums):
                sums = embeddings.new_zeros(pairs.templates.max() + 1, embeddings.shape[1])
            sums.index_add_(0, torch.from_numpy(pairs.templates[part]), embeddings)
        return torch.nn.functional.normalize(sums).float()


def _some_pairs(pairs: Pairs, images: int) -> Pairs:
    """Return the first matches and as many mismatches, with at most this many images."""
    kinds = (np.flatnonzero(kind)[: images // 4] for kind in (pairs.same, ~pairs.same))
    chosen = np.sort(np.concatenate([*kinds]))
    used, members = np.unique(pairs.members[chosen].ravel(), return_inverse=True)
    selection = Selection(pairs.images, used, np.zeros_like(used))
    return Pairs(pairs.name, selection, members.reshape(-1, 2), pairs.same[chosen])


def _distances(embeddings: torch.Tensor, members: Indices) -> Floats:
    first, second = embeddings.nan_to_num().numpy()[members.T].astype(np.float64)
    return squared_distances(first, second)


def _accuracy(distances: Floats, pairs: Pairs) -> dict[str, Any]:
    accuracies = fold_accuracies(distances, pairs.same)
    scores = {"accuracy": float(accuracies.mean()), "accuracy_std": float(accuracies.std())}
    if pairs.same.any() and not pairs.same.all():  # with one kind, it is best to accept all or none
        scores["threshold"] = best_threshold(distances, pairs.same)
    return scores


def _rates(roc: Roc, least_accepts: int) -> dict[str, Any]:
    powers = [n for n in FAR_POWERS if roc.impostors >= least_accepts * 10**n]
    return {
        "auc": roc.area(),
        **{f"tar_at_far_1e-{n}": roc.tar_at(1 / 10**n) for n in powers},
        **{f"threshold_at_far_1e-{n}": roc.thresholds[n] for n in powers},
    }


def _if_finite(embeddings: torch.Tensor, scores: Scores) -> Scores:
    """Return the scores, or NaN for each number if the model has diverged."""
    if embeddings.isfinite().all():
        return scores
    return {name: math.nan for name, value in scores.items() if isinstance(value, float)}


def read_target(path: str, images: str | None, preprocessing: Preprocessing) -> Pairs:
    """Open one of `eval.targets`: a `.bin` file, an IJB folder, or a list of pairs."""
    file = existing("eval.targets", path)
    try:
        if path.lower().endswith(".bin"):
            return read_bin(file, preprocessing)
        # These load pyarrow, which most runs don't need.
        from trainers.domains.recognition.ijb import read_ijb
        from trainers.domains.recognition.pairs_file import read_pairs

        if file.is_dir():
            return read_ijb(file, preprocessing)
        return read_pairs(file, existing("eval.images", images or "."), preprocessing)
    except OSError as error:
        raise InputError(f"eval.targets: can't read {error.filename}: {error.strerror}.") from error
