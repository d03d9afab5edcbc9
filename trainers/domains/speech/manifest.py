"""NeMo's manifests, and the other inputs of `predict`."""

import os
import re
import unicodedata
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

from trainers.data.delimited import place, quoted, read_text, reading
from trainers.data.file_sets import FileSet, Listing
from trainers.data.protocols import Damage, Share
from trainers.data.ragged import Strings
from trainers.data.splits import file_sets_of
from trainers.data.tables import Columns, has_columns
from trainers.domains.speech.audio import AudioFiles
from trainers.domains.speech.clips import SpeechSplits
from trainers.errors import DamagedSample, InputError

_AUDIO = (
    *(".wav", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".aif", ".aiff", ".au", ".caf", ".sph"),
    *(".m4a", ".aac", ".wma", ".webm", ".amr"),  # unreadable, but not to be passed over in silence
)
_EXAMPLE = '{"audio_filepath": "a.wav", "duration": 1.5, "text": "hello"}'
_SPEAKERS = ("speaker", "speaker_id", "client_id")  # the last is Common Voice's
_COLUMNS = Columns(
    ["audio_filepath"],
    ["text", "text_filepath", "normalized_text", "offset", "duration", *_SPEAKERS],
    f"Write each line as {_EXAMPLE}.",
    aliases=[("audio_filepath", "audio_filename"), ("audio_filepath", "audio_file")],
    keeps_nan=("offset", "duration"),
)


class Manifest(SpeechSplits):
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
        columns = replace(_COLUMNS, keeps_nan=()) if self.legacy else _COLUMNS
        return read_manifest(path, self.sample_hz, self.damage, True, self.rows_for(key), columns)

    def splits_in(self, path: Path) -> Collection[str]:
        return _COLUMNS.split_names(path)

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
    columns: Columns = _COLUMNS,
) -> AudioFiles:
    clips = AudioFiles(path.parent, sample_hz, manifest=path)
    for line, cells in columns.read(path, damage, split):
        try:
            text = _transcript(cells, path.parent, clips.text_files) if transcribed else ""
            offset, duration = _seconds(cells, "offset"), _seconds(cells, "duration")
        except InputError as error:
            damage.skip(f"{place(path, line)}: {error}")
            continue
        speaker = next(filter(None, map(cells.get, _SPEAKERS)), "")
        try:
            clips.add(cells["audio_filepath"], text, line, offset, duration, speaker)
        except DamagedSample as error:
            damage.skip(str(error))
    if not clips:
        raise InputError(f"{path} lists no usable clips. Write each line as {_EXAMPLE}.")
    return clips


def find_clips(path: Path, sample_hz: int, damage: Damage) -> AudioFiles:
    """Those of a manifest, all that are below a folder, or one audio file."""
    if not path.is_dir() and (has_columns(path) or path.suffix.lower() == ".manifest"):
        return read_manifest(path, sample_hz, damage, transcribed=False)
    clips = AudioFiles(path if path.is_dir() else path.parent, sample_hz)
    with reading(path):
        below = (name for name in Listing(path).files() if name.lower().endswith(_AUDIO))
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
    """From the first that NeMo looks for."""
    if (text := cells.get("text")) is None and (name := cells.get("text_filepath")):
        name = os.path.expanduser(name.replace("\\", "/"))
        # NeMo looks in the working folder.
        if not (file := next(filter(os.path.isfile, (folder / name, Path(name))), None)):
            raise InputError(f"there is no file {folder / name}. Correct text_filepath.")
        text = read_text(file)
        files.append(os.path.abspath(file))
    if text is None and (text := cells.get("normalized_text")) is None:
        raise InputError("it has no text, text_filepath or normalized_text.")
    return " ".join(unicodedata.normalize("NFC", text).split())


def _seconds(cells: dict[str, str], name: str) -> float:
    cell = cells.get(name, "").strip() or "0"
    if not re.fullmatch(r"\d*[.,]?\d+([eE][-+]?\d+)?", cell):
        raise InputError(f"its {name} is {quoted(cell)}. Give a number of seconds, from 0.")
    return float(cell.replace(",", "."))
