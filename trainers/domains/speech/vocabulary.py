"""Between transcripts and a CTC model's classes: a class per token, and then the blank."""

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path

import sentencepiece

from trainers.atomic_write import replace_file
from trainers.errors import InputError

_FILE = "tokenizer.model"


class Vocabulary:
    """Single characters."""

    def __init__(self, tokens: Sequence[str], lower_case: bool = False) -> None:
        if not tokens:
            raise InputError("dataset.path: every transcript is empty. Fill in `text`.")
        self.tokens, self.blank, self._lower_case = list(tokens), len(tokens), lower_case
        self._numbers = {token: number for number, token in enumerate(tokens)}
        self.unknown: int | None = None

    def normalise(self, text: str) -> str:
        """The transcript as the model should write it."""
        return text.lower() if self._lower_case else text

    def encode(self, text: str) -> list[int]:
        """Only validation and test data can have other characters. Their loss ignores those."""
        return [self._numbers[c] for c in self.normalise(text) if c in self._numbers]

    def decode(self, numbers: list[int]) -> str:
        return "".join(self.tokens[number] for number in numbers)

    def transcript(self, path: Sequence[int]) -> str:
        """From the best class of each frame."""
        changes = [now for before, now in zip([-1, *path], path, strict=False) if now != before]
        return " ".join(self.decode([now for now in changes if now != self.blank]).split())

    def fingerprint(self) -> str:
        digest = hashlib.sha256(ascii(self.tokens).encode()).hexdigest()
        return f"{len(self.tokens)} tokens, hash {digest[:16]}"

    def save(self, folder: Path) -> None:
        """Characters are among the data's metadata, which the run keeps anyway."""


class Pieces(Vocabulary):
    """Those of a SentencePiece file, or of the tokenizer.model in a folder."""

    def __init__(self, source: str | Path, lower_case: bool | None) -> None:
        path = Path(os.path.expanduser(source))
        path = path / _FILE if path.is_dir() else path
        self._pieces = sentencepiece.SentencePieceProcessor()
        try:
            self._content = path.read_bytes()
            self._pieces.LoadFromSerializedProto(self._content)
        except (OSError, RuntimeError) as error:
            cause = getattr(error, "strerror", "Not in SentencePiece's format")
            raise InputError(
                f"model.tokenizer: {path}: {cause}. Name a SentencePiece .model file, "
                "or set it to null for characters."
            ) from error
        if lower_case is False and self._pieces.normalize("A") == self._pieces.normalize("a"):
            raise InputError(f"model.lower_case=false, but {path} folds case. Set it to null.")
        super().__init__(self._pieces.id_to_piece([*range(len(self._pieces))]), bool(lower_case))
        self.unknown = self._pieces.unk_id()

    def normalise(self, text: str) -> str:
        return self._pieces.normalize(super().normalise(text)).replace("▁", " ").strip()

    def encode(self, text: str) -> list[int]:
        return self._pieces.encode(super().normalise(text))

    def decode(self, numbers: list[int]) -> str:
        return self._pieces.decode(numbers)

    def save(self, folder: Path) -> None:
        replace_file(folder / _FILE, self._content)
