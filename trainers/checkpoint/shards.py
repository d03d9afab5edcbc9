"""Finds the files of a model that another program has saved in several, without importing torch."""

import re
from pathlib import Path

import msgspec

from trainers.errors import InputError

_IN_A_FOLDER = ("model.safetensors", "pytorch_model.bin")
_INDEX = ".index.json"
_SHARD = re.compile(r"(.+)-(?!00000)\d{5}-of-(\d{5})(\.\w+)")
_OF_A_RANK = re.compile(r"checkpoint_gpu_(0|[1-9]\d*)\.pt")


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


def files_of(path: Path) -> list[Path]:
    """Return all files of a Hugging Face model, given their folder, their index or any one."""
    if path.is_dir():
        candidates = (path / (name + end) for name in _IN_A_FOLDER for end in ("", _INDEX))
        found = next(filter(Path.is_file, candidates), None)
        if found is None:
            raise InputError(
                f"weights: {path} has no checkpoint and no model.safetensors. "
                "Name a run, or the weights file itself."
            )
        path = found
    if path.name.endswith(_INDEX):
        try:
            index = msgspec.json.decode(path.read_bytes(), type=_Index)
        except msgspec.DecodeError as error:
            raise InputError(f"weights: {path} is no index of shards: {error}.") from error
        names = sorted(set(index.weight_map.values()))
    elif shard := _SHARD.fullmatch(path.name):
        start, count, end = shard.groups()
        names = [f"{start}-{n + 1:05}-of-{count}{end}" for n in range(int(count))]
    else:
        return [path]
    files = [path.parent / Path(name).name for name in names]
    for file in files:
        if not file.is_file():
            raise InputError(
                f"weights: the model is in {len(files)} shards, and {path.parent} lacks "
                f"{file.name}. Put all of them in that folder."
            )
    return files


def rank_files(file: Path) -> list[Path]:
    """Return the checkpoints of all of arcface_torch's ranks in order, given any one of them."""
    if not _OF_A_RANK.fullmatch(file.name):
        return [file]
    matches = (_OF_A_RANK.fullmatch(path.name) for path in file.parent.iterdir())
    ranks = sorted(int(match[1]) for match in matches if match)
    return [file.with_name(f"checkpoint_gpu_{rank}.pt") for rank in ranks]
