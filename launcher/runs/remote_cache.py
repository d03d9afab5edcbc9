"""The local copies of runs and weights that a command reads from an fsspec URL.

A copy has the run's own layout, but only the checkpoints that were asked for. Each use compares it
with the remote folder, so it is never out of date.
"""

import json
import shutil
from collections.abc import Iterable
from pathlib import Path

import platformdirs

from launcher.errors import ConfigError
from launcher.runs.remote import RemoteFolder
from launcher.runs.remote_copy import (
    MANIFEST,
    RUN,
    SWEEP,
    in_parallel,
    is_copied,
    transfer_lock,
    whole_checkpoints,
)
from trainers.system.atomic_write import replace_file

_VERSIONS = ".versions.json"


def locate(url: str) -> tuple[RemoteFolder, str]:
    """Return the run or sweep that a URL leads into, and the path within it.

    For any other file or folder, return that itself, and an empty path.
    """
    whole = RemoteFolder(url)
    before, found, after = f"{whole.url}/".rpartition("/checkpoints/")
    parent, _, name = whole.url.rpartition("/")
    candidates = [(whole, "")]
    if found:
        candidates.append((RemoteFolder(before), f"checkpoints/{after}".rstrip("/")))
    elif name == "model.safetensors":
        candidates.append((RemoteFolder(parent), name))
    for folder, rest in candidates:
        if folder.read(RUN) is not None or folder.read(SWEEP) is not None:
            return folder, rest
    return whole, ""


class CachedFolder:
    """The cache's copy of a remote folder. Use it within its `lock`, since jobs share the cache."""

    def __init__(self, remote: RemoteFolder) -> None:
        self.remote, self.files = remote, remote.files()
        if not self.files:
            raise ConfigError(f"{remote} does not exist.")
        self.path = platformdirs.user_cache_path("launcher") / "remote" / remote.local_name
        self.lock = transfer_lock(self.path)
        self.checkpoints = whole_checkpoints(self.files)

    def fetch_as_it_is(self) -> Path:
        """Fetch what is no run, such as a file of weights or a Hugging Face model's folder."""
        if "" in self.files:
            return self.fetch([""])[0]
        self.fetch(name for name in self.files if "/" not in name)
        return self.path

    def fetch_records(self) -> None:
        """Fetch the record of a run, or of a sweep and its runs."""
        self.fetch(name for name in self.files if name.rpartition("/")[2] in (RUN, SWEEP))

    def fetch_outlines(self) -> None:
        """Fetch what tells the step and the scores of each checkpoint, without its tensors."""
        small = ("/state.json", f"/{MANIFEST}")
        self.fetch(x for names in self.checkpoints.values() for x in names if x.endswith(small))

    def fetch_run(self, steps: Iterable[int]) -> None:
        """Fetch a run with the checkpoints of these steps."""
        self.fetch(filter(is_copied, self.files))
        self.fetch(name for step in steps for name in self.checkpoints.get(step, ()))

    def fetch(self, names: Iterable[str]) -> list[Path]:
        """Fetch those of these files that are new, and delete all that the remote folder lacks."""
        file, paths = self.path / _VERSIONS, {name: self._path_of(name) for name in names}
        versions: dict[str, str] = json.loads(file.read_bytes()) if file.exists() else {}
        for name, version in list(versions.items()):
            if name not in self.files or self.files[name].version != version:
                self._path_of(name).unlink(missing_ok=True)
                del versions[name]
        for checkpoint in self.path.glob("checkpoints/step-*"):
            if int(checkpoint.name.removeprefix("step-")) not in self.checkpoints:
                shutil.rmtree(checkpoint)
        new = [name for name, path in paths.items() if name not in versions or not path.exists()]
        try:
            in_parallel(lambda name: self._download(name, versions), new)
        finally:
            replace_file(file, json.dumps(versions).encode())
        return list(paths.values())

    def _download(self, name: str, versions: dict[str, str]) -> None:
        self.remote.download(name, self._path_of(name))
        versions[name] = self.files[name].version

    def _path_of(self, name: str) -> Path:
        return self.path / (name or str(self.remote).rpartition("/")[2])
