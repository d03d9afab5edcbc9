"""A folder at an fsspec URL, such as the one that `remote_dir` names."""

import hashlib
import os
import re
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from omegaconf import OmegaConf

from launcher.config.tree import Tree, escape, is_program
from launcher.errors import ConfigError
from launcher.extras import require_extra
from launcher.secrets import without_secrets
from trainers.system.atomic_write import partial_path, replacing, sync

_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}
#: These have no folders to list, so they can only name a single file of weights.
_WEB_PROTOCOLS = ("http", "https")


class RemoteError(ConfigError):
    """A remote folder can't be reached, read or written. It may work again later."""


class RemoteFile(NamedTuple):
    size: int
    version: str  # changes whenever the file is written


def is_remote(source: object) -> bool:
    """Return whether this is the URL of a file or a folder that fsspec reads."""
    protocol, is_url, _ = str(source).partition("://")
    return bool(is_url) and protocol not in _WEB_PROTOCOLS


def remote_of(config: Tree) -> "RemoteFolder | None":
    """Return the folder that a frozen config's `remote_dir` names, if it names one."""
    if is_program(config) or not config["remote_dir"]:
        return None
    return RemoteFolder(OmegaConf.create({"url": config["remote_dir"]}).url)


def in_subfolder(config: Tree, name: str) -> Tree:
    """Return the config of a sweep's job, whose copy lies under this name in the sweep's."""
    if is_program(config) or not config["remote_dir"]:
        return config
    return config | {"remote_dir": f"{config['remote_dir'].rstrip('/')}/{escape(name)}"}


class RemoteFolder:
    """Reads and writes files by their paths within the folder, which need not exist yet.

    Any method may raise `RemoteError`. A file is always written as a whole or not at all.
    """

    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/")

    def __str__(self) -> str:
        return without_secrets("url", self.url)

    def __truediv__(self, name: str) -> "RemoteFolder":
        return RemoteFolder(f"{self.url}/{name}")

    @property
    def local_name(self) -> str:
        """A name for a local copy, which differs for each URL and has none of its credentials."""
        public = re.sub(r"(?<=://)[^/]*@", "", self.url)
        name = re.sub(r"[^\w.-]+", "-", str(self).rpartition("/")[2])[:40]
        return f"{name}_{hashlib.sha256(public.encode()).hexdigest()[:10]}"

    @property
    def local_path(self) -> Path | None:
        """Where the folder is, if it is on one of this machine's file systems."""
        filesystem, root = self._location
        return Path(root) if _is_local(filesystem) else None

    def read(self, name: str) -> bytes | None:
        """Return a small file's content, or None if there is no such file."""
        with self._connected() as (filesystem, root):
            with suppress(FileNotFoundError, NotADirectoryError):
                return filesystem.cat_file(f"{root}/{name}")
            return None

    def files(self) -> dict[str, RemoteFile]:
        """Return all files at any depth. If the URL names a file, that has the name ""."""
        from fsspec.utils import tokenize

        with self._connected() as (filesystem, root):
            found = {}
            with suppress(FileNotFoundError):
                found = filesystem.find(root, detail=True)
                if root in found:  # some file systems tell nothing about it
                    found[root] = filesystem.info(root)
        files = {
            path.removeprefix(root).lstrip("/"): RemoteFile(info["size"], tokenize(info))
            for path, info in found.items()
            if info["type"] == "file" and not path.endswith("/")
        }
        return {name: file for name, file in files.items() if ".." not in name.split("/")}

    def any_file(self) -> str | None:
        """Return the name of some file that isn't hidden, without listing a whole bucket."""
        with self._connected() as (filesystem, root), suppress(FileNotFoundError):
            for _, _, names in filesystem.walk(root, on_error="raise"):
                if visible := [name for name in names if name and not name.startswith(".")]:
                    return visible[0]
        return None

    def check_writable(self) -> None:
        probe = f".probe-{uuid.uuid4().hex}"
        self.write(probe, b"")
        self.remove([probe])

    def write(self, name: str, content: bytes) -> None:
        with self._writing(name) as (filesystem, path):
            filesystem.pipe_file(path, content)

    def create(self, name: str, content: bytes) -> None:
        """Write a file, unless there is one. S3 and GCS decide that atomically."""
        with self._connected() as (filesystem, root), suppress(FileExistsError):
            if filesystem.async_impl:
                filesystem.pipe_file(f"{root}/{name}", content, mode="create")
            elif not filesystem.exists(f"{root}/{name}"):
                self.write(name, content)

    def upload(self, source: str, name: str) -> None:
        with self._writing(name) as (filesystem, path):
            filesystem.put_file(source, path)

    def download(self, name: str, target: Path) -> None:
        with self._connected() as (filesystem, root):
            target.parent.mkdir(parents=True, exist_ok=True)
            with replacing(target) as partial:
                filesystem.get_file(f"{root}/{name}".rstrip("/"), str(partial))

    def remove(self, names: Iterable[str]) -> None:
        """Delete these files in their order, and the folders that they leave empty.

        If an outage has cut off the write of one, its half-written copy is deleted too.
        """
        with self._connected() as (filesystem, root):
            for path in (f"{root}/{name}" for name in names):
                with suppress(FileNotFoundError):
                    filesystem.rm_file(path)
                if filesystem.async_impl:  # an object store has neither such copies nor folders
                    continue
                with suppress(FileNotFoundError):
                    filesystem.rm_file(_partial_path(path))
                if (folder := os.path.dirname(path)) != root:
                    with suppress(OSError):
                        filesystem.rmdir(folder)

    @cached_property
    def _location(self) -> tuple[Any, str]:
        import fsspec

        protocol = self.url.partition("://")[0]
        if protocol in _EXTRAS:
            require_extra(f"{protocol}://", _EXTRAS[protocol])
        try:
            filesystem, root = fsspec.url_to_fs(self.url)
        except (ImportError, ValueError) as error:  # fsspec names the library that is missing
            raise ConfigError(f"{self}: {error}") from error
        except Exception as error:  # some connect at once
            raise self._error(error) from error
        return filesystem, root.rstrip("/")

    @contextmanager
    def _connected(self) -> Iterator[tuple[Any, str]]:
        """Yield fsspec's file system, and the folder's path in it."""
        filesystem, root = self._location
        filesystem.invalidate_cache()  # others may write there too
        try:
            yield filesystem, root
        except RemoteError:
            raise
        except Exception as error:  # each library has errors of its own
            filesystem.clear_instance_cache()  # so that the next call connects again
            vars(self).pop("_location", None)
            raise self._error(error) from error

    @contextmanager
    def _writing(self, name: str) -> Iterator[tuple[Any, str]]:
        """Yield the file system, and a path whose content will become this file."""
        with self._connected() as (filesystem, root):
            path = f"{root}/{name}"
            # fsspec's asynchronous file systems are the object stores. They have no folders and
            # no rename, and show a file only once it is whole.
            if filesystem.async_impl:
                yield filesystem, path
                return
            folder, partial = os.path.dirname(path), _partial_path(path)
            filesystem.makedirs(folder, exist_ok=True)
            yield filesystem, partial
            if _is_local(filesystem):
                sync(Path(partial))
            filesystem.mv(partial, path)
            if _is_local(filesystem):
                sync(Path(folder))

    def _error(self, error: Exception) -> RemoteError:
        cause = " ".join(str(error).split()).rstrip(".") or type(error).__name__
        return RemoteError(f"{self}: {cause}.")


def _partial_path(path: str) -> str:
    folder, file = os.path.split(path)  # an fsspec path may not survive being made a Path
    return f"{folder}/{partial_path(Path(file))}"


def _is_local(filesystem: Any) -> bool:
    from fsspec.implementations.local import LocalFileSystem

    return isinstance(filesystem, LocalFileSystem)
