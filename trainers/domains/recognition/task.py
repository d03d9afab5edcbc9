"""`task=recognition`: learns embeddings with a margin softmax, and verifies unseen identities."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol, TypeVar

import numpy as np
import torch
from torch import nn
from torch.utils.data import IterableDataset

from trainers.data.file_sets import FileSet
from trainers.data.holdout import (
    ENOUGH_SAMPLES,
    NO_KEYS,
    USUAL_SHARE,
    Holdout,
    Mask,
    in_fold,
    keys_of,
    limit_held,
    lowest_keys,
    without_dominant_group,
)
from trainers.data.loader import problem_of
from trainers.data.migrations import SplitHistory
from trainers.data.protocols import (
    Fold,
    Indices,
    Samples,
    Share,
    damage_of,
    holdout_of,
    is_bool,
    must_be,
    split_of,
)
from trainers.data.splits import KEY_OF, existing, file_sets_of
from trainers.domains.images.dataset import (
    HasPreprocessing,
    Selection,
    are_images,
    class_names_of,
    labels_of,
)
from trainers.domains.images.decode import Preprocessing
from trainers.domains.images.files import EncodedImages
from trainers.domains.images.splits import ImageSplits
from trainers.domains.images.task import Batch, ImageTask, open_images, scaled
from trainers.domains.recognition.data_sets import (
    data_sets_in,
    fingerprints_of_parts,
    rename_identities,
)
from trainers.domains.recognition.gallery import USUAL_FPIR_POWER, Gallery, HashedImages, ProbeSet
from trainers.domains.recognition.pairs import TemplatePairs, can_draw_pairs
from trainers.domains.recognition.verification_sets import (
    Faces,
    LabelledSet,
    PairList,
    TemplateSet,
    read_target,
)
from trainers.errors import InputError
from trainers.monitor.values import numbers_in
from trainers.partial_fc.base import Head
from trainers.protocols import offers
from trainers.seeds import Keys, Purpose, derive
from trainers.task import (
    CenterNames,
    Graph,
    Infer,
    PredictEach,
    Row,
    Scores,
    classes_fingerprint,
    digest,
    fingerprint_of,
)

log = logging.getLogger(__name__)

_EMBEDDED_AT_ONCE = 2**16

ScoredSet = TypeVar("ScoredSet", PairList, ProbeSet)


@must_be("True or False, unless eval.flip is set", is_bool)
class Mirrors(Protocol):
    """The `augment` of a data set, which says whether training mirrors the images."""

    flip: bool


class Recognition(ImageTask):
    """Trains the model through a head with a center for each identity.

    Args:
        model: Maps images to embeddings.
        dataset: Images with their identities as labels.
        head: Builds the head. A trained run is used without one.
        targets: The value of `eval.targets`.
        images: The value of `eval.images`.
        flip: The value of `eval.flip`.
        split_history: What the hold-out takes over from an earlier run.
        gallery: The value of `eval.gallery`.
        gallery_threshold: The value of `eval.gallery_threshold`.
    """

    score_modes: Mapping[str, str] = {
        **dict.fromkeys(("accuracy", "auc", "tar_at_far_*", "rank1", "rank5", "map_at_r"), "max"),
        "tpir*": "max",
        **dict.fromkeys(("accuracy_std", "fpir"), "min"),
    }

    keeps_heads = False  # it scores embeddings, and the centers may take many gigabytes
    shares_classes = False

    def __init__(
        self,
        model: nn.Module,
        dataset: Any,
        head: Callable[..., Head] | None,
        targets: Sequence[str],
        images: str | None,
        flip: bool | None,
        split_history: SplitHistory | None = None,
        gallery: str | None = None,
        gallery_threshold: float | None = None,
    ) -> None:
        super().__init__(model, dataset)
        self.split_history = split_history or SplitHistory()  # the head's size depends on it
        self._targets, self._images = targets, images
        self._gallery_path, self._gallery_threshold = gallery, gallery_threshold
        self._flip = _trains_mirrored(dataset) if flip is None else flip
        self._flip_templates = flip is not False  # as IJB's protocol does
        if head:
            self.head = head(num_classes=self._trained_classes, embedding_size=self.output_width())

    @cached_property
    def objective(self) -> tuple[str, str]:  # type: ignore[override]
        probes, _ = self._val_probes, self._test_probes  # bad data is refused before training
        return ("val/gallery/rank1", "max") if probes and not self._val else super().objective

    @property
    def headline(self) -> tuple[str, str]:  # type: ignore[override]
        return f"val/{self._val[0].headline}", "max"

    @property
    def shown_scores(self) -> list[str]:  # type: ignore[override]
        of_gallery = ["gallery/rank1", "gallery/tpir_at_fpir_1e-2"] if self._gallery_path else []
        if len(self._val) > 1:
            return [*(f"{each.pairs.name}/{each.headline}" for each in self._val), *of_gallery]
        return ["accuracy", "tar_at_far_1e-3", "tar_at_far_1e-4", *(of_gallery or ["rank1"])]

    @cached_property
    def train_data(self) -> Samples:
        return self._kept if self.holdout else self.source

    def begin_step(self, batches: Sequence[Batch]) -> None:
        if len(batches) > 1:
            self.head.sample(torch.cat([batch[1] for batch in batches]))
        elif not self.head.centers.is_cpu:
            # For a single batch the head samples in its forward, which saves a collective.
            self.head.check_labels(batches[0][1])

    def forward(self, batch: Batch) -> torch.Tensor:
        return self.head(self.run_model(scaled(batch[0])), batch[1])

    def predict(self, batch: Batch) -> Any:
        if isinstance(batch, HashedImages):
            return self._embed(scaled(batch.images)), batch.hashes
        if isinstance(batch, Faces):
            embeddings = self._outputs(scaled(batch.images), self._flip_templates)
            return embeddings * batch.weights[:, None]
        return self._embed(scaled(batch[0]))

    def evaluate(self, split: str, infer: Infer) -> Scores:
        if split == "val":
            scores = _scores_by_set(self._limited(self._val), lambda each: each.scores(infer))
            probes = [each for each in self._limited(self._val_probes) if not each.final_names]
        else:
            sets, probes = self._limited(self._test), self._limited(self._test_probes)
            scores = _scores_by_set(sets, lambda x: {**x.scores(infer), **x.final_scores(infer)})
        return {**scores, **_gallery_scores(probes, infer)}

    @property
    def final_names(self) -> list[str]:
        sets = self._limited(self._val)
        names = _scores_by_set(sets, lambda each: dict.fromkeys(each.final_names, 0.0))
        return [*names, *(x for each in self._limited(self._val_probes) for x in each.final_names)]

    def evaluate_final(self, infer: Infer) -> Scores:
        scores = _scores_by_set(self._limited(self._val), lambda each: each.final_scores(infer))
        probes = [each for each in self._limited(self._val_probes) if each.final_names]
        return {**scores, **_gallery_scores(probes, infer)}

    def predict_file(self, path: Path, stream: PredictEach) -> Iterator[Row]:
        outputs = self.labelled_outputs(path, stream)
        if self._gallery:
            yield from self._gallery.identify(outputs, stream, self._threshold(stream))
            return
        for name, label, embedding in outputs:
            row = {"path": name, "embedding": embedding}
            yield row if label is None else row | {"label": label}

    def graph(self) -> Graph:
        return self.image_graph(self._embed, "embeddings", flip=self._flip)

    def fingerprint(self) -> dict[str, str]:
        gallery = {"gallery": fingerprint_of(self._gallery.images.data)} if self._gallery else {}
        parts = fingerprints_of_parts(self.source) if isinstance(self.source, EncodedImages) else {}
        return gallery | {
            "training data": fingerprint_of(self.source),
            **parts,
            "classes": self._classes_fingerprint(),
            "validation data": "; ".join(
                f"{fingerprint_of(p.images)}, pairs {digest(p.members.tobytes() + bytes(p.same))}"
                for p in (each.pairs for each in self._val)
            ),
        }

    @property
    def _all_classes(self) -> CenterNames:
        names = self.class_names
        return range(self.num_classes) if names is None else [*map(str, names)]

    def center_names(self, head: str) -> CenterNames | None:
        classes = self._all_classes
        if self.holdout:
            return [classes[label] for label in np.unique(self._labels[self.holdout.kept]).tolist()]
        return None if isinstance(classes, range) else classes[: self.num_classes]

    def classes_in_order(self, count: int) -> CenterNames | None:
        """Name the data's classes if it has this many, or else those of the one set that has."""
        if len(self._all_classes) == count:
            return self._all_classes
        parts = data_sets_in(self.source) if isinstance(self.source, EncodedImages) else {}
        fitting = [prefix for prefix, part in parts.items() if part.num_classes == count]
        if len(fitting) != 1:
            return None
        return [fitting[0] + label for label in parts[fitting[0]].written_classes()]

    def rename_centers(
        self,
        names: CenterNames,
        fingerprint: Mapping[str, str],
        settings: tuple[Mapping[str, Any], Mapping[str, Any]],
    ) -> Sequence[str | int | None]:
        """Return what this task calls each of an earlier run's centers, or None for the others."""
        if not isinstance(self.source, EncodedImages):
            return names if self.class_names else ()  # a label's number is no name
        is_alike = fingerprint.get("classes") == self._classes_fingerprint()
        if is_alike and list(names) == list(self.center_names("head") or ()):
            return names
        renamed = rename_identities(names, fingerprint, settings, self.source)
        return renamed if self.class_names else [name and int(name) for name in renamed]

    def mean_embeddings(
        self, wanted: Mask, infer: Infer
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Yield some of the wanted rows of the head at a time, with their mean embeddings."""
        if isinstance(self.source, IterableDataset):
            return
        data, labels = self.train_data, self._kept.labels if self.holdout else self._labels
        samples = np.flatnonzero(wanted[labels])
        if damage_of(self.dataset).allowed:  # training counts them, when it meets them
            samples = samples[[not problem_of(data, index) for index in samples.tolist()]]
        if not len(samples):
            return
        samples = samples[np.argsort(labels[samples], kind="stable")]
        log.info("Embedding %s samples, to start the centers of new classes.", f"{len(samples):,}")
        # Each part begins with a class's first sample, so that no class is in two parts.
        ordered = labels[samples]
        starts = np.unique(np.searchsorted(ordered, ordered[::_EMBEDDED_AT_ONCE]))
        for part in np.split(samples, starts[1:]):
            embeddings = infer(self.select(data, part, labels[part]))
            rows, row_of, sizes = torch.from_numpy(labels[part]).unique(
                return_inverse=True, return_counts=True
            )
            sums = embeddings.new_zeros(len(rows), embeddings.shape[1])
            yield rows, sums.index_add_(0, row_of, embeddings) / sizes[:, None]

    def file_sets(self) -> list[FileSet]:
        """Return the files of `eval.targets` and `eval.gallery`. The data set lists its own."""
        sets = [each.pairs.images for each in self._val]
        if self._gallery:
            sets.append(self._gallery.images.data)
        return [files for images in sets for files in file_sets_of(images)]

    def _limited(self, sets: list[ScoredSet]) -> list[ScoredSet]:
        """Return the sets, each cut down to `eval.max_samples` images if that is set."""
        limit = self.max_eval_samples
        return [each.part(limit) for each in sets] if limit else sets

    def _embed(self, images: torch.Tensor) -> torch.Tensor:
        """Return embeddings of unit length, so that a dot product is the cosine."""
        return nn.functional.normalize(self._outputs(images, self._flip))

    def _outputs(self, images: torch.Tensor, flip: bool) -> torch.Tensor:
        if flip and not isinstance(images, torch.Tensor):
            raise InputError(
                "eval.flip: only a single tensor can be mirrored. Set eval.flip=false."
            )
        embeddings = self.run_model(images).float()
        return embeddings + self.run_model(images.flip(-1)) if flip else embeddings

    @cached_property
    def holdout(self) -> Holdout | None:
        share = holdout_of(self.dataset)
        if not share or self._targets or split_of(self.dataset, "val") is not None:
            return None
        names, seen = self._identity_names(), self.split_history.seen
        if self.split_history.legacy_holdout:
            if holdout := self.split_history.legacy_identities(self._labels, names, share):
                return holdout
            self.split_history = SplitHistory(seen=seen)  # the old rule picks seen people
        return hold_out_identities(self._labels, names, share, seen, self.training_keys())

    def training_keys(self) -> Keys | None:
        # One of several data sets keeps the hold-out that it would have alone.
        source = self.source
        is_files = isinstance(source, EncodedImages)
        names = source.written_classes() if is_files else self._identity_names()
        return None if names is None else keys_of(names)

    def _identity_names(self) -> list[str] | None:
        names = class_names_of(self.source)
        if names is None and isinstance(self.source, EncodedImages):
            return list(map(str, range(self.source.num_classes)))  # as its files call them
        return None if names is None else list(map(str, names))

    @cached_property
    def _labels(self) -> Indices:
        return labels_of(self.source)

    def _renumbered(self, indices: Indices) -> Selection:
        """Return these training samples, with their identities numbered from 0."""
        labels = np.unique(self._labels[indices], return_inverse=True)[1]
        return self.select(self.source, indices, labels)

    @cached_property
    def _kept(self) -> Selection:
        assert self.holdout is not None
        return self._renumbered(self.holdout.kept)

    @cached_property
    def _trained_classes(self) -> int:
        return int(self._kept.labels.max()) + 1 if self.holdout else self.num_classes

    def _classes_fingerprint(self) -> str:
        """Describe the identities that stay in training, which are the head's rows."""
        if self.holdout and self.holdout.trained is not None:
            return classes_fingerprint(
                self._trained_classes, digest(self.holdout.trained.tobytes())
            )
        return self.classes_fingerprint(self._trained_classes)

    @cached_property
    def _val(self) -> list[PairList]:
        if self.holdout:
            return self._labelled("holdout", self._renumbered(self.holdout.held))
        return [
            *self._read_targets(),
            *self._labelled("val_path", split_of(self.dataset, "val")),
        ]

    @cached_property
    def _test(self) -> list[PairList]:
        return self._labelled("test_path", split_of(self.dataset, "test"))

    def _labelled(self, name: str, data: Samples | None) -> list[PairList]:
        if data is None:
            return []
        labels = labels_of(data)
        if self._gallery_path and not can_draw_pairs(labels):  # probes need no pairs
            return []
        images = self.select(data, np.arange(len(data)), labels)
        return [LabelledSet(name, images, labels, self.without_damaged)]

    def _read_targets(self) -> list[PairList]:
        """Open `eval.targets`. Sets with the same name are told apart by their numbers."""
        if not self._targets:
            return []
        preprocessing = self._preprocessing_for("eval.targets")
        sets = [read_target(target, self._images, preprocessing) for target in self._targets]
        names = [pairs.name for pairs in sets]
        for number, pairs in enumerate(sets, start=1):
            if names.count(pairs.name) > 1:
                pairs.name += f"_{number}"
            if pairs.same.all() or not pairs.same.any():
                log.warning(
                    "%s has only %s pairs, so it gives no AUC, TAR or threshold. To get those, add "
                    "pairs of the other kind.",
                    self._targets[number - 1],
                    "matching" if pairs.same.all() else "mismatching",
                )
        return [TemplateSet(p) if isinstance(p, TemplatePairs) else PairList(p) for p in sets]

    def _preprocessing_for(self, key: str) -> Preprocessing:
        """Return how the image files that a setting names become the model's inputs."""
        if not are_images(self.example):
            raise InputError(f"{key}: this takes images, and this data set's inputs aren't.")
        channels_and_size: Any = self.input_shape
        if offers(self.dataset, HasPreprocessing):
            return self.dataset.preprocessing
        return Preprocessing(channels_and_size)

    @cached_property
    def _gallery(self) -> Gallery | None:
        if not self._gallery_path:
            return None
        key, dataset = "eval.gallery", self.dataset
        path = existing(key, self._gallery_path)
        files = open_images(path, self._preprocessing_for(key), damage_of(dataset), dataset, key)
        if not files.labelled:
            raise InputError(
                f"{key}: not every image in {path} has an identity. Give a folder with a subfolder "
                "for each, as in alice/1.jpg, or a list with a column named label."
            )
        return Gallery(self.without_damaged(files, files.labels), files.written_classes())

    @cached_property
    def _val_probes(self) -> list[ProbeSet]:
        if not self._gallery:
            return []
        if self.holdout:
            held = self.holdout.held
            images = self.select(self.source, held, self._labels[held])
            return [self._probes("the hold-out", images, images.labels, self._identity_names())]
        probes = self._probes_of("val")
        if not probes and not self._test_probes:
            raise InputError("eval.gallery: give labelled images to identify, as dataset.val_path.")
        return probes

    @cached_property
    def _test_probes(self) -> list[ProbeSet]:
        return self._probes_of("test") if self._gallery else []

    def _probes_of(self, split: str) -> list[ProbeSet]:
        data = split_of(self.dataset, split)
        if data is None:
            return []
        return [self._probes(KEY_OF[split], data, labels_of(data), class_names_of(data))]

    def _probes(
        self, key: str, data: Samples, labels: Indices, names: Sequence[str] | None
    ) -> ProbeSet:
        """Return these images as probes. Those whose identity the gallery lacks are strangers."""
        gallery = self._gallery
        assert gallery is not None
        written = [*map(str, range(labels.max() + 1) if names is None else names)]
        exact = isinstance(self.dataset, ImageSplits) and self.dataset.exact_labels
        probes = self.without_damaged(data, gallery.numbers_of(written, exact)[labels])
        found = ProbeSet(key, probes, gallery, self._gallery_threshold)
        if found.strangers == len(probes):
            raise InputError(
                f"eval.gallery: it has none of the identities in {key}, such as "
                f"{written[labels[0]]}. It has {gallery.names[0]}, for example. Give probes with "
                "the gallery's labels as dataset.val_path."
            )
        log.info(
            f"eval.gallery: it has {len(gallery.names):,} identities. {found.strangers:,} of the "
            f"{len(probes):,} probes in {key} are strangers."
        )
        return found

    def _threshold(self, stream: PredictEach) -> float:
        """Return the threshold for `predict`: the given one, or else the one that `eval` finds."""
        if self._gallery_threshold is not None:
            return self._gallery_threshold
        name = f"gallery/threshold_at_fpir_1e-{USUAL_FPIR_POWER}"

        def infer(data: Samples) -> tuple[torch.Tensor, ...]:
            return tuple(map(torch.stack, zip(*stream(data), strict=True)))

        try:
            probes = [each for each in self._val_probes if each.strangers >= 10**USUAL_FPIR_POWER]
        except InputError:  # the run's validation data has gone, or is of other identities
            probes = []
        if not probes:
            raise InputError(
                "eval.gallery_threshold: no threshold is known for this gallery, and those of "
                "verification would give many strangers a name. To measure one, run launcher eval "
                "with eval.gallery, and with other images of its identities and of strangers as "
                f"dataset.val_path. Then give its val/{name} here. With -1, every probe is named."
            )
        threshold = _gallery_scores(probes, infer)[name]
        log.info(f"Measured on {probes[0].key}: eval.gallery_threshold={threshold}")
        return threshold


def hold_out_identities(
    labels: Indices,
    names: Sequence[str] | None,
    asked: Share | Fold,
    seen: Keys = NO_KEYS,
    keys: Keys | None = None,
) -> Holdout:
    """Hold out whole classes, from among those that have a pair to verify.

    `keys` take the place of the hashed `names`. Classes that share a key stay together.
    """
    sizes = np.bincount(labels, minlength=len(names or ()))
    eligible = sizes > 1
    if keys is None:
        keys = derive(Purpose.SPLIT, np.arange(len(sizes))) if names is None else keys_of(names)
    if isinstance(asked, Fold):
        distinct = np.unique(keys)
        chosen = in_fold(distinct, np.isin(distinct, keys[eligible]), asked, seen, 2, "identities")
        is_held = eligible & np.isin(keys, distinct[chosen])
    elif names is None:
        is_held = _first_identities(keys, sizes, eligible, asked)
    else:
        eligible = without_dominant_group(eligible, sizes, asked, fewest=2)
        is_held = lowest_keys(keys, sizes, eligible, asked, seen, 2, ENOUGH_SAMPLES, "identities")
        is_held = limit_held(is_held, keys, int(np.count_nonzero(sizes)) - 2)
    if np.count_nonzero(is_held) < 2 or np.count_nonzero(sizes[~is_held]) < 2:
        raise InputError(
            f"dataset.holdout={asked}: validation needs two identities with two images each, and "
            f"training two more, but the data has {np.count_nonzero(sizes)}, "
            f"{np.count_nonzero(sizes > 1)} of them with several images. Give eval.targets, or "
            "set dataset.holdout=0."
        )

    def held_names() -> list[str]:
        return [str(n) if names is None else names[n] for n in np.flatnonzero(is_held).tolist()]

    trained = None if names is None else keys[~is_held]
    return Holdout.of(is_held[labels], "identities", held_names, trained)


def _first_identities(keys: Keys, sizes: Indices, eligible: Mask, asked: Share) -> Mask:
    """Choose exactly the share of the eligible identities, for data without names."""
    candidates = np.flatnonzero(eligible)
    share = USUAL_SHARE if asked == "auto" else asked
    held = candidates[np.argsort(keys[candidates])[: max(2, round(share * len(candidates)))]]
    if asked == "auto":
        held = held[: max(2, np.count_nonzero(np.cumsum(sizes[held]) <= ENOUGH_SAMPLES))]
    return np.isin(np.arange(len(keys)), held)


def _trains_mirrored(dataset: object) -> bool:
    augment = getattr(dataset, "augment", None)
    return offers(augment, Mirrors) and augment.flip


def _gallery_scores(sets: list[ProbeSet], infer: Infer) -> dict[str, float]:
    return {name: value for each in sets for name, value in each.scores(infer).items()}


def _scores_by_set(sets: list[PairList], score: Callable[[PairList], Scores]) -> Scores:
    """Return the first set's scores under their plain names.

    If there are several sets, each one's scores are also given as SET/NAME.
    """
    if not sets:
        return {}
    scores = dict(score(sets[0]))
    if len(sets) > 1:
        for each in sets:
            # Only the first set's numbers are repeated, so that no picture is drawn twice.
            own = numbers_in(scores) if each is sets[0] else score(each)
            scores |= {f"{each.pairs.name}/{key}": value for key, value in own.items()}
    return scores
