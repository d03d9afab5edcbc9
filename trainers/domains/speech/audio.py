"""Clips that are parts of audio files."""

import hashlib
import os
from array import array
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path

import numpy as np
import soundfile
import soxr

from trainers.data.delimited import place
from trainers.data.file_sets import FileSet
from trainers.data.protocols import Indices
from trainers.data.ragged import Strings
from trainers.data.splits import overlap_error, refuse_shared
from trainers.domains.speech.clips import Clips
from trainers.domains.speech.features import Wave
from trainers.errors import DamagedSample

_MAX_SECONDS = 1200
_SLACK_SECONDS = 0.1  # manifests round their durations
_HASHED_FILES = 1024
_HASHED_BYTES = 2**16


class AudioFiles(Clips):
    """Names are absolute, or relative to `root`."""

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
        """Checks the clip against its file's header. With no duration, it runs to the end."""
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

        def outline(clips: AudioFiles, index: int) -> tuple[str, int]:
            return clips.text(index), clips._counts[index]

        # Only clips of the same text and length are read, to compare their sound.
        outlines = {outline(self, index) for index in range(len(self))}
        alike = [index for index in range(len(trained)) if outline(trained, index) in outlines]
        outlines = {outline(trained, index) for index in alike}
        scored: list[Hashable] = [
            self._content(index) if outline(self, index) in outlines else object()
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
        """Covers every transcript and span, and the start of evenly spread files."""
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
