"""Speech recognition with CTC, and the batches that it trains on."""

import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import chain
from operator import eq
from pathlib import Path
from typing import Any

import jiwer
import numpy as np
import torch
from PIL import Image
from torch.nn import functional as F

from trainers.data.holdout import Holdout, hold_out_groups, hold_out_samples, keys_of
from trainers.data.labels import label_key
from trainers.data.loader import problem_of
from trainers.data.protocols import Damage, Indices, Samples, holdout_of
from trainers.domains.speech.data import Clips, SpeechDataset, find_clips
from trainers.domains.speech.features import BANDS, LogMel, SpecAugment, Wave
from trainers.domains.speech.model import Vocabulary
from trainers.errors import InputError
from trainers.protocols import HasStride, HasVocabulary, offers
from trainers.scored_task import ScoredTask
from trainers.seeds import Keys
from trainers.task import BuildModel, Graph, Infer, PredictEach, Row, Scores, digest, fingerprint_of

log = logging.getLogger(__name__)

Batch = dict[str, Any]

_PAD_TO = 16  # cuDNN and oneDNN plan anew for each shape

_PREVIEWED_CLIPS = 8
#: The most that `dataset.holdout=auto` takes, which is about the size of a LibriSpeech dev set.
_ENOUGH_CLIPS = 3000


@dataclass
class Utterances:
    """Clips as a CTC model takes them: padded features, and tokens."""

    clips: Clips
    indices: Indices
    log_mel: LogMel
    augment: SpecAugment
    vocabulary: Vocabulary

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> Wave:
        return self.clips[int(self.indices[index])]

    @cached_property
    def lengths(self) -> Indices:
        return self.log_mel.frames(self.clips.samples[self.indices])

    def read_batch(self, indices: Indices, keys: Keys | None) -> Batch:
        lengths = self.lengths[indices]
        features = torch.zeros(len(indices), -(-lengths.max() // _PAD_TO) * _PAD_TO, BANDS)
        for row, index in enumerate(indices.tolist()):
            features[row, : lengths[row]] = self.log_mel(self[index])
        frames = torch.from_numpy(lengths)
        tokens = [self.vocabulary.encode(self.clips.text(i)) for i in self.indices[indices]]
        return {
            "features": features if keys is None else self.augment(features, frames, keys),
            "frames": frames,
            "tokens": torch.tensor([*chain.from_iterable(tokens)], dtype=torch.int64),
            # CTC wants these on the host, where arrays stay.
            "frame_counts": lengths,
            "token_counts": np.array([len(row) for row in tokens]),
        }

    def references(self) -> list[str]:
        return [self.vocabulary.normalise(self.clips.text(i)) for i in self.indices]

    def by_length(self) -> "Utterances":
        return replace(self, indices=self.indices[np.argsort(self.lengths, kind="stable")])

    def readable(self, damage: Damage) -> "Utterances":
        """Decode every clip once, and return those that can be read."""
        problems = {i: problem for i in range(len(self)) if (problem := problem_of(self, i))}
        return self._without(problems, damage)

    def alignable(self, stride: int, damage: Damage) -> "Utterances":
        """Return the clips that have enough frames for their text, under a model of this stride."""
        problems, unknown = {}, []
        output_frames = (self.lengths + stride - 1) // stride
        for place, (index, has) in enumerate(zip(self.indices, output_frames, strict=True)):
            tokens = self.vocabulary.encode(self.clips.text(index))
            # Two equal tokens need a blank between them.
            needs = len(tokens) + sum(map(eq, tokens, tokens[1:]))
            if has < needs:
                problems[place] = (
                    f"{self.clips.where(index)} is too short for its transcript: its "
                    f"{self.clips.samples[index] / self.log_mel.sample_hz:.2f} s give {has} "
                    f"output frame(s), and the text needs {needs}. Correct the text or the audio."
                )
            if self.vocabulary.unknown is not None and self.vocabulary.unknown in tokens:
                unknown.append(index)
        if unknown:
            log.warning(
                "model.tokenizer can't spell %d of %d transcripts, first that of %s. "
                "If capitals are the cause, set model.lower_case=true.",
                len(unknown),
                len(self),
                self.clips.where(unknown[0]),
            )
        return self._without(problems, damage)

    def _without(self, problems: dict[int, str], damage: Damage) -> "Utterances":
        try:
            for problem in problems.values():
                damage.skip(problem)
        except InputError as error:
            raise InputError(f"{error} Such clips: {len(problems):,} of {len(self):,}.") from None
        if len(problems) == len(self):
            raise InputError(f"No clip of this split can be used. {problems[0]}")
        return replace(self, indices=np.delete(self.indices, list(problems)))


class Speech(ScoredTask):
    """Trains a model that maps features and their lengths to logits.

    The model may have a `stride`, and a `vocabulary` in place of the training text's characters.
    """

    headline = ("val/wer", "min")
    score_modes = dict.fromkeys(("wer", "cer"), "min")

    def __init__(self, build_model: BuildModel, dataset: Any, run_folder: Path | None) -> None:
        if not isinstance(dataset, SpeechDataset):
            raise InputError("dataset: task=speech needs clips. List yours for dataset=manifest.")
        characters = dataset.metadata["characters"]
        super().__init__(build_model(num_bands=BANDS, num_classes=len(characters) + 1), dataset)
        model = self.model
        self._vocabulary: Vocabulary = (
            model.vocabulary if offers(model, HasVocabulary) else Vocabulary(characters)
        )
        self._stride = model.stride if offers(model, HasStride) else 1
        self._in_training = run_folder is None
        # cuDNN would time its algorithms for every layer again at each new length of a batch.
        torch.backends.cudnn.benchmark = False

    @cached_property
    def train_data(self) -> Samples:
        data = self._utterances(self.dataset.train, self.holdout.kept if self.holdout else None)
        return data.alignable(self._stride, self.dataset.damage)

    def forward(self, batch: Batch) -> torch.Tensor:
        log_probs, _ = self._log_probs(batch["features"], batch["frames"])
        return self._losses(log_probs, batch).mean()

    def count(self, batch: Batch) -> int:
        return len(batch["frames"])

    def predict(self, batch: Batch) -> dict[str, Any]:
        log_probs, lengths = self._log_probs(batch["features"], batch["frames"])
        paths = zip(log_probs.argmax(dim=2).tolist(), lengths.tolist(), strict=True)
        texts = [self._vocabulary.transcript(path[:length]) for path, length in paths]
        return {"text": texts, "loss": self._losses(log_probs, batch)}

    def evaluate(self, split: str, infer: Infer) -> Scores:
        data = self._val if split == "val" else self._test
        if not data:
            return {}
        output = infer(data)
        references = data.references()[: len(output["text"])]
        scores = {
            "wer": jiwer.wer(references, output["text"]),
            "cer": jiwer.cer(references, output["text"]),
            "loss": float(output["loss"].double().mean()),
        }
        return dict.fromkeys(scores, math.nan) if math.isnan(scores["loss"]) else scores

    def predict_file(self, path: Path, stream: PredictEach) -> Iterator[Row]:
        clips = find_clips(path, self.dataset.sample_hz, self.dataset.damage)
        data = self._utterances(clips)
        if self.dataset.damage.allowed:
            data = data.readable(self.dataset.damage)
        for index, output in zip(data.indices.tolist(), stream(data), strict=True):
            yield {"path": clips.names[index], "text": output["text"], **clips.span(index)}

    def preview(self, batch: Batch) -> Image.Image:
        """Draw the spectrograms of some clips, one below the other."""
        rows = batch["features"][:_PREVIEWED_CLIPS].transpose(1, 2).flip(1).flatten(0, 1)
        return Image.fromarray((rows * 48 + 128).clamp(0, 255).byte().numpy()).convert("RGB")

    def fingerprint(self) -> dict[str, str]:
        val, train = self.dataset.val, fingerprint_of(self.dataset.train)
        # The clips' own fingerprint leaves out the speakers and paths that a hold-out follows from.
        history, speakers = self.split_history, self.dataset.train.speakers()
        if self.holdout and (not history.legacy_holdout or history.holds_out_speakers(speakers)):
            train += f", hold-out {digest(self.holdout.held.tobytes())}"
        return {
            "training data": train,
            "validation data": "" if val is None else fingerprint_of(val),
            "classes": self._vocabulary.fingerprint(),
        }

    def save_files(self, folder: Path) -> None:
        self._vocabulary.save(folder)

    def graph(self) -> Graph:
        features = torch.randn(2, 101, BANDS, generator=torch.Generator())
        return Graph(
            self._log_probs,
            {"features": features, "lengths": torch.tensor([101, 60])},
            ["log_probs", "output_lengths"],
            about={
                "preprocessing": self.dataset.log_mel.describe(),
                "vocabulary": self._vocabulary.tokens,
                "blank": self._vocabulary.blank,
            },
            free_axes={"features": {1: "frames"}},
        )

    def _log_probs(
        self, features: torch.Tensor, frames: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        log_probs = self.model(features, frames).float().log_softmax(dim=2)
        return log_probs, (frames + self._stride - 1) // self._stride

    def _losses(self, log_probs: torch.Tensor, batch: Batch) -> torch.Tensor:
        # CUDA has no deterministic kernel for CTC's gradient, and the CPU has.
        exact = torch.are_deterministic_algorithms_enabled() and log_probs.requires_grad
        device = "cpu" if exact else log_probs.device
        return F.ctc_loss(
            log_probs.to(device).transpose(0, 1),
            batch["tokens"].to(device),
            torch.from_numpy(-(-batch["frame_counts"] // self._stride)),
            torch.from_numpy(batch["token_counts"]),
            blank=self._vocabulary.blank,
            reduction="none",
        ).to(log_probs.device)

    @cached_property
    def holdout(self) -> Holdout | None:
        share = holdout_of(self.dataset)
        if not share or self.dataset.val is not None:
            return None
        clips, history = self.dataset.train, self.split_history
        if history.legacy_holdout:
            return history.legacy_clips(clips.speakers(), share)
        speakers = map(_speaker_key, map(clips.speaker, range(len(clips))))
        by_speaker = hold_out_groups(
            speakers, clips.speaker, share, history.seen, "speakers", _ENOUGH_CLIPS
        )
        if by_speaker:
            return by_speaker
        names = clips.clip_names()
        keys = None if names is None else keys_of(names)
        one_class = np.zeros(len(clips), np.int64)
        return hold_out_samples(
            one_class, keys, clips.where, share, history.seen, "clips", _ENOUGH_CLIPS
        )

    def training_keys(self) -> Keys | None:
        clips = self.dataset.train
        names = clips.clip_names()
        speakers = {_speaker_key(clips.speaker(index)) for index in range(len(clips))}
        return None if names is None else keys_of(chain(speakers, names))

    @cached_property
    def _val(self) -> Utterances | None:
        if self.holdout:
            return self._scored(self.dataset.train, self.holdout.held)
        return self._scored(self.dataset.val) if self.dataset.val else None

    @cached_property
    def _test(self) -> Utterances | None:
        return self._scored(self.dataset.test) if self.dataset.test else None

    def _scored(self, clips: Clips, indices: Indices | None = None) -> Utterances:
        damage = self.dataset.damage
        data = self._utterances(clips, indices).alignable(self._stride, damage)
        return (data.readable(damage) if self._in_training or damage.allowed else data).by_length()

    def _utterances(self, clips: Clips, indices: Indices | None = None) -> Utterances:
        chosen = np.arange(len(clips)) if indices is None else indices
        log_mel, augment = self.dataset.log_mel, self.dataset.augment
        return Utterances(clips, chosen, log_mel, augment, self._vocabulary)


@lru_cache(4096)
def _speaker_key(speaker: str) -> str:
    """Return one name for `ann` and `ANN`, or for `7` and `7.0`, which may be one voice."""
    key = label_key(speaker)
    return key if isinstance(key, str) else str(key.normalize())
