"""The speech data sets: audio files that a NeMo manifest lists, and generated speech."""

import hashlib
import os
import re
import unicodedata
from array import array
from collections.abc import Collection, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import soxr

from trainers.data.delimited import place, quoted, read_text, reading
from trainers.data.file_sets import FileSet, Listing
from trainers.data.protocols import Damage, Indices, Share
from trainers.data.ragged import Strings
from trainers.data.splits import SplitDataset, file_sets_of, overlap_error, refuse_shared
from trainers.data.tables import Columns, has_columns
from trainers.domains.speech.features import LogMel, SpecAugment, Wave
from trainers.errors import DamagedSample, InputError
from trainers.seeds import Purpose, derive

_MAX_SECONDS = 1200
_SLACK_SECONDS = 0.1  # manifests round their durations
_HASHED_FILES = 1024
_HASHED_BYTES = 2**16

_AUDIO_SUFFIXES = (
    *(".wav", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".aif", ".aiff", ".au", ".caf", ".sph"),
    *(".m4a", ".aac", ".wma", ".webm", ".amr"),  # unreadable, but not to be passed over in silence
)
_EXAMPLE = '{"audio_filepath": "a.wav", "duration": 1.5, "text": "hello"}'
_SPEAKER_COLUMNS = ("speaker", "speaker_id", "client_id")  # the last is Common Voice's
_MANIFEST_COLUMNS = Columns(
    ["audio_filepath"],
    ["text", "text_filepath", "normalized_text", "offset", "duration", *_SPEAKER_COLUMNS],
    f"Write each line as {_EXAMPLE}.",
    aliases=[("audio_filepath", "audio_filename"), ("audio_filepath", "audio_file")],
    keeps_nan=("offset", "duration"),
)

_WORDS = ("a", "at", "in", "no", "on", "to", "it", "is", "see", "too", "ten", "one", "sea", "not")
_LETTERS = sorted(set("".join(_WORDS)))
_WORDS_PER_CLIP = 2
_LETTER_SECONDS = (0.06, 0.09)  # the quickest and the slowest speaker's


class Clips:
    """Mono recordings at one rate, with their transcripts."""

    #: The exact length of each clip.
    samples: Indices

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> Wave:
        raise NotImplementedError

    def text(self, index: int) -> str:
        raise NotImplementedError

    def speakers(self) -> Indices:
        """Return a number from 0 for each clip's speaker, or −1 where none is named."""
        return np.full(len(self), -1)

    def speaker(self, index: int) -> str:
        """Return the speaker's name as it is written, or an empty one."""
        return ""

    def clip_names(self) -> Iterator[str] | None:
        """Return names that stay the same when the data moves, or None for generated clips."""
        return None

    def where(self, index: int) -> str:
        """Return what messages call the clip."""
        raise NotImplementedError

    def fingerprint(self) -> str:
        raise NotImplementedError


class SpeechDataset(SplitDataset[Clips]):
    """The base of the data sets that `task=speech` reads."""

    def __init__(
        self, sample_hz: int, holdout: Share, augment: dict[str, Any], *files: Any
    ) -> None:
        super().__init__(*files)
        self.sample_hz, self.holdout = sample_hz, holdout
        self.log_mel, self.augment = LogMel(sample_hz), SpecAugment(**augment)

    @cached_property
    def metadata(self) -> dict[str, Any]:
        written: set[str] = set()
        lowered: set[str] = set()  # not a function of `written`: Σ depends on its place in a word
        for text in map(self.train.text, range(len(self.train))):
            written.update(text)
            lowered.update(text.lower())
        return {"characters": sorted(written), "lower_case_characters": sorted(lowered)}


class AudioFiles(Clips):
    """Clips that are parts of audio files, whose names are absolute or relative to `root`."""

    def __init__(self, root: Path, sample_hz: int, manifest: Path | None = None) -> None:
        self._root, self._hz, self._manifest = str(root), sample_hz, manifest
        self.names, self._texts, self.text_files = Strings(), Strings(), Strings()
        self._lines, self._samples = array("q"), array("q")
        self._starts, self._counts, self._rates = array("q"), array("q"), array("q")  # in the file
        self._speakers, self._speaker_numbers = array("q"), {"": -1}
        self._speaker_names = Strings()
        self._header = "", 0, 0

    def add(
        self,
        name: str,
        text: str = "",
        line: int = 0,
        offset: float = 0,
        duration: float = 0,
        speaker: str = "",
    ) -> None:
        """Add a clip, after checking it against its file's header. A duration of 0 takes all."""
        if "\\" in name and not os.path.exists(self._path(name)):
            name = name.replace("\\", "/")
        where = self._where(name, line)
        if name != self._header[0]:  # the parts of a long recording share one
            with _opened(self._path(name), where) as file:
                self._header = name, file.samplerate, file.frames
        _, rate, frames = self._header
        if not frames:
            raise DamagedSample(f"{where} holds no audio. Replace or remove it.")
        if offset >= frames / rate or offset + duration > frames / rate + _SLACK_SECONDS:
            raise DamagedSample(
                f"{where} lasts {frames / rate:.2f} s, too short for offset {offset:g} and "
                f"duration {duration:g}. Correct them; both are in seconds."
            )
        start = min(round(offset * rate), frames - 1)
        count = min(round(duration * rate) or frames, frames - start)
        if count > _MAX_SECONDS * rate:
            raise DamagedSample(
                f"{where}: the clip lasts {count / rate:,.0f} s, and the limit is "
                f"{_MAX_SECONDS:,}. Cut it into parts, with offset and duration in a manifest."
            )
        self.names.append(name)
        self._texts.append(text)
        self._lines.append(line)
        numbers = self._speaker_numbers
        self._speakers.append(numbers.setdefault(speaker, len(numbers) - 1))
        self._speaker_names.append(speaker)
        self._starts.append(start)
        self._counts.append(count)
        self._rates.append(rate)
        self._samples.append(max(1, round(count * self._hz / rate)))

    @property
    def samples(self) -> Indices:  # type: ignore[override]
        return np.frombuffer(self._samples, np.int64)

    def __getitem__(self, index: int) -> Wave:
        where, count = self.where(index), self._counts[index]
        with _opened(self._path(self.names[index]), where) as file:
            file.seek(self._starts[index])
            wave = file.read(count, dtype="float32", always_2d=True).mean(axis=1)
        # An MP3's header may only estimate its length.
        if len(wave) < count - _SLACK_SECONDS * self._rates[index]:
            raise DamagedSample(f"{where} is cut short. Replace or remove it.")
        if not np.isfinite(wave).all():
            raise DamagedSample(f"{where} holds NaN or infinite samples. Replace or remove it.")
        if self._rates[index] != self._hz:
            wave = soxr.resample(wave, self._rates[index], self._hz)
        exact = np.zeros(self._samples[index], np.float32)
        exact[: len(wave)] = wave[: len(exact)]
        return exact

    def text(self, index: int) -> str:
        return self._texts[index]

    def speakers(self) -> Indices:
        return np.frombuffer(self._speakers, np.int64)

    def speaker(self, index: int) -> str:
        return self._speaker_names[index]

    def clip_names(self) -> Iterator[str]:
        root = os.path.abspath(self._root)
        for index, name in enumerate(self.names):
            path = os.path.expanduser(name)
            path = os.path.relpath(path, root) if os.path.isabs(path) else os.path.normpath(path)
            yield f"{os.path.splitext(path)[0]} {self._starts[index] / self._rates[index]:.3f}"

    def refuse_overlap(self, key: str, trained: "AudioFiles") -> None:
        """Refuse clips that share audio with a training clip, or that are mostly copies."""
        spans: dict[tuple[int, int], list[int]] = {}
        for index in range(len(trained)):
            spans.setdefault(trained._file_id(index), []).append(index)
        for index in range(len(self)):
            start, end = self._starts[index], self._starts[index] + self._counts[index]
            for other in spans.get(self._file_id(index), ()):
                first, count = trained._starts[other], trained._counts[other]
                # Neighbouring parts of a recording may overlap at their edges.
                if 2 * (min(end, first + count) - max(start, first)) > min(end - start, count):
                    raise overlap_error(key, f"{self.where(index)} is {trained.where(other)}.")

        def text_and_length(clips: AudioFiles, index: int) -> tuple[str, int]:
            return clips.text(index), clips._counts[index]

        # Only clips of the same text and length are read, to compare their sound.
        candidates = {text_and_length(self, index) for index in range(len(self))}
        alike = [
            index for index in range(len(trained)) if text_and_length(trained, index) in candidates
        ]
        candidates = {text_and_length(trained, index) for index in alike}
        scored: list[Hashable] = [
            self._content(index) if text_and_length(self, index) in candidates else object()
            for index in range(len(self))
        ]
        refuse_shared(key, map(trained._content, alike), scored, "clips", self.where)

    def file_sets(self) -> list[FileSet]:
        names = chain(map(os.path.expanduser, self.names), self.text_files)
        audio = FileSet.of(self._root, dict.fromkeys(names))
        return [audio, FileSet.table(self._manifest)] if self._manifest else [audio]

    def span(self, index: int) -> dict[str, float]:
        rate = self._rates[index]
        return {"offset": self._starts[index] / rate, "duration": self._counts[index] / rate}

    def where(self, index: int) -> str:
        return self._where(self.names[index], self._lines[index])

    def fingerprint(self) -> str:
        """Hash every transcript and span, and the start of some evenly spread files."""
        digest = hashlib.sha256(self._texts.digest())
        for column in (self._starts, self._counts, self._rates):
            digest.update(column)
        for index in range(0, len(self), -(-len(self) // _HASHED_FILES)):
            with open(self._path(self.names[index]), "rb") as file:
                digest.update(file.read(_HASHED_BYTES))
        return digest.hexdigest()

    def _file_id(self, index: int) -> tuple[int, int]:
        status = os.stat(self._path(self.names[index]))
        return status.st_dev, status.st_ino

    def _content(self, index: int) -> Hashable:
        try:
            return self.text(index), hashlib.sha256(self[index].tobytes()).digest()
        except DamagedSample:  # it is reported when it is used
            return object()

    def _path(self, name: str) -> str:
        return os.path.join(self._root, os.path.expanduser(name) if self._manifest else name)

    def _where(self, name: str, line: int) -> str:
        path = self._path(name)
        return f"{place(self._manifest, line)}: {path}" if self._manifest else path


@contextmanager
def _opened(path: str, where: str) -> Iterator[soundfile.SoundFile]:
    if not os.path.isfile(path):
        raise DamagedSample(f"{where}: no such file. Correct the path, or restore the file.")
    try:
        with soundfile.SoundFile(os.fsencode(path)) as file:
            yield file
    except (soundfile.SoundFileError, TypeError) as error:  # the latter for headerless .raw
        cause = str(getattr(error, "error_string", error)).rstrip(".")
        raise DamagedSample(
            f"{where} can't be read as audio ({cause}). Save it as WAV or FLAC."
        ) from error


class Manifest(SpeechDataset):
    """Clips that NeMo's manifests list."""

    def __init__(
        self,
        path: str,
        val_path: str | None,
        test_path: str | None,
        sample_hz: int,
        holdout: Share,
        max_damaged: int,
        augment: dict[str, Any],
    ) -> None:
        super().__init__(sample_hz, holdout, augment, (path, val_path, test_path), max_damaged)

    def files_of(self, split: str) -> list[FileSet]:
        return file_sets_of(self.split(split))

    def open(self, key: str, path: Path) -> AudioFiles:
        if path.is_dir():
            raise InputError(f"{key}: {path} is a folder. Name a manifest, of lines as {_EXAMPLE}.")
        columns = replace(_MANIFEST_COLUMNS, keeps_nan=()) if self.legacy else _MANIFEST_COLUMNS
        split = self.rows_for(key)
        return read_manifest(
            path, self.sample_hz, self.damage, transcribed=True, split=split, columns=columns
        )

    def splits_in(self, path: Path) -> Collection[str]:
        return _MANIFEST_COLUMNS.split_names(path)

    def refuse_overlap(self, key: str, split: str) -> None:
        scored, trained = self.split(split), self.train
        assert isinstance(scored, AudioFiles)
        assert isinstance(trained, AudioFiles)
        scored.refuse_overlap(key, trained)


def read_manifest(
    path: Path,
    sample_hz: int,
    damage: Damage,
    transcribed: bool,
    split: str | None = None,
    columns: Columns = _MANIFEST_COLUMNS,
) -> AudioFiles:
    clips = AudioFiles(path.parent, sample_hz, manifest=path)
    for line, cells in columns.read(path, damage, split):
        try:
            text = _transcript(cells, path.parent, clips.text_files) if transcribed else ""
            offset, duration = _seconds(cells, "offset"), _seconds(cells, "duration")
        except InputError as error:
            damage.skip(f"{place(path, line)}: {error}")
            continue
        speaker = next(filter(None, map(cells.get, _SPEAKER_COLUMNS)), "")
        try:
            clips.add(cells["audio_filepath"], text, line, offset, duration, speaker)
        except DamagedSample as error:
            damage.skip(str(error))
    if not clips:
        raise InputError(f"{path} lists no usable clips. Write each line as {_EXAMPLE}.")
    return clips


def find_clips(path: Path, sample_hz: int, damage: Damage) -> AudioFiles:
    """Return the clips of a manifest, of all audio below a folder, or of one audio file."""
    if not path.is_dir() and (has_columns(path) or path.suffix.lower() == ".manifest"):
        return read_manifest(path, sample_hz, damage, transcribed=False)
    clips = AudioFiles(path if path.is_dir() else path.parent, sample_hz)
    with reading(path):
        below = (name for name in Listing(path).files() if name.lower().endswith(_AUDIO_SUFFIXES))
        names = sorted(below) if path.is_dir() else [path.name]
    for name in names:
        try:
            clips.add(name)
        except DamagedSample as error:
            damage.skip(str(error))
    if not clips:
        raise InputError(f"{path} holds no audio. Name an audio file, their folder or a manifest.")
    return clips


def _transcript(cells: dict[str, str], folder: Path, files: Strings) -> str:
    """Return a row's transcript, from the first of the fields that NeMo looks for."""
    text, name = cells.get("text"), cells.get("text_filepath")
    if text is None and name:
        name = os.path.expanduser(name.replace("\\", "/"))
        # NeMo looks in the working folder.
        file = next(filter(os.path.isfile, (folder / name, Path(name))), None)
        if not file:
            raise InputError(f"there is no file {folder / name}. Correct text_filepath.")
        text = read_text(file)
        files.append(os.path.abspath(file))
    if text is None:
        text = cells.get("normalized_text")
    if text is None:
        raise InputError("it has no text, text_filepath or normalized_text.")
    return " ".join(unicodedata.normalize("NFC", text).split())


def _seconds(cells: dict[str, str], name: str) -> float:
    cell = cells.get(name, "").strip() or "0"
    if not re.fullmatch(r"\d*[.,]?\d+([eE][-+]?\d+)?", cell):
        raise InputError(f"its {name} is {quoted(cell)}. Give a number of seconds, from 0.")
    return float(cell.replace(",", "."))


class SyntheticSpeech(SpeechDataset):
    """Generated speech, in which each letter is a chord and each space a pause."""

    def __init__(
        self, num_samples: int, sample_hz: int, holdout: Share, augment: dict[str, Any]
    ) -> None:
        super().__init__(sample_hz, holdout, augment)
        self._count = num_samples

    @cached_property
    def train(self) -> Clips:
        return _Chords(self._count, self.sample_hz)


class _Chords(Clips):
    """The generated clips, which are the same under every seed."""

    def __init__(self, count: int, sample_hz: int) -> None:
        draws = derive(Purpose.SHAPE, np.arange(count)[:, None], np.arange(_WORDS_PER_CLIP + 1))
        self._hz, self._words = sample_hz, draws[:, 1:] % np.uint64(len(_WORDS))
        seconds = np.interp(draws[:, 0] / 2.0**64, (0, 1), _LETTER_SECONDS)
        self._beats = (seconds * sample_hz).astype(np.int64)
        letters = np.array([len(word) + 1 for word in _WORDS])[self._words].sum(axis=1) + 1
        self.samples = self._beats * letters

    def __getitem__(self, index: int) -> Wave:
        rng, beat = np.random.default_rng(index), self._beats[index]
        letters = np.array([_LETTERS.index(c) if c != " " else -1 for c in f" {self.text(index)} "])
        low, high = 250 + 250 * (letters % 3), 1100 + 300 * (letters // 3)
        tones = np.stack([low, high])[..., None] * rng.uniform(0.97, 1.03) / self._hz
        chords = np.sin((2 * np.pi * tones * np.arange(beat)).astype(np.float32)).sum(axis=0)
        wave = (chords * np.hanning(beat) * (letters >= 0)[:, None]).ravel() * rng.uniform(0.1, 0.4)
        return (wave + rng.uniform(-0.02, 0.02, len(wave))).astype(np.float32)

    def text(self, index: int) -> str:
        return " ".join(_WORDS[word] for word in self._words[index])

    def where(self, index: int) -> str:
        return f"generated clip {index}"

    def fingerprint(self) -> str:
        return f"chords {self._hz}"
