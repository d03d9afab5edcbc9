"""Weights from a file or its shards on disk, or from a file at a URL."""

import hashlib
import shutil
import uuid
from base64 import b64encode
from http.client import HTTPException
from pathlib import Path
from urllib.error import URLError
from urllib.parse import SplitResult, unquote_to_bytes, urlsplit
from urllib.request import BaseHandler, Request, build_opener

import torch

from trainers.checkpoint.result import read_result
from trainers.checkpoint.shards import files_of
from trainers.checkpoint.torch_file import StateDict, read_torch_file
from trainers.errors import InputError

_STALL_SECONDS = 30
#: By the words in torch's refusal.
_UNSAFE = {"TorchScript": "a TorchScript program", "legacy .tar": "in torch's early tar format"}


def read_weights(path: Path) -> StateDict:
    """Read all the state in a safetensors or `torch.save` file. No code in the file is run.

    Nested entries get dotted names, and `matching.load_matching` finds a model's among them.

    Args:
        path: The file, or a folder as Hugging Face's libraries save it. For a model in several
            shards, it may be their index or any one of them.
    """
    state = StateDict()
    for shard in map(_read_file, files_of(path)):
        state.update(shard)
        state._metadata.update(shard._metadata)
        state.unreadable += shard.unreadable
        state.is_ours = shard.is_ours
    if not any(isinstance(value, torch.Tensor) for value in state.values()):
        raise InputError(
            f"weights: {path} holds no dense tensors. Other objects are not loaded, since that "
            "could run code. Save the model's state_dict(), or use safetensors."
        )
    return state


def _read_file(path: Path) -> StateDict:
    try:
        with path.open("rb") as file:
            start = file.read(32)
    except OSError as error:
        raise InputError(f"weights: {path} can't be read: {error.strerror}.") from error
    if start.startswith(b"version https://git-lfs"):
        raise InputError(f"weights: {path} is only a Git LFS pointer. Fetch it with git lfs pull.")
    if start[8:9] == b"{":  # the JSON header of safetensors, after that header's length
        result = read_result(path)
        return StateDict(result.state, is_ours=result.is_ours)
    try:
        return read_torch_file(path)
    except Exception as error:  # it raises many kinds on damaged files
        for words, kind in _UNSAFE.items():
            if words in str(error):
                raise InputError(
                    f"weights: {path} is {kind}, and loading it could run code. If you trust it, "
                    "load it with torch, and save its state dict with torch.save."
                ) from error
        raise InputError(f"weights: {path} is damaged, or not a weights file.") from error


def download(url: str) -> Path:
    """Return the URL's file in the cache, and fetch it the first time.

    A user and password in an HTTP URL are sent as basic authentication.
    """
    public = _without_credentials(url)
    name = f"{hashlib.sha256(public.encode()).hexdigest()[:16]}-{Path(urlsplit(public).path).name}"
    path = Path(torch.hub.get_dir()) / "launcher" / name
    if path.is_file():
        return path
    fresh = path.with_name(f"{uuid.uuid4().hex}-{name}")  # other jobs may be at it too
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        # torch.hub's own downloader takes no timeout. urllib reads the credentials only for FTP.
        request = Request(
            url if url.startswith("ftp:") else public, headers={"User-Agent": "launcher"}
        )
        opener = build_opener(_BasicAuth(urlsplit(url)))
        with opener.open(request, timeout=_STALL_SECONDS) as response, fresh.open("wb") as file:
            shutil.copyfileobj(response, file)
        read_weights(fresh)  # an error page or half a file must not be cached
        fresh.replace(path)
    except (OSError, HTTPException, ValueError) as error:
        raise InputError(
            f"weights: could not fetch {shown_url(url)}: {_cause(error)}. Try again, or download "
            "the file and give its path."
        ) from error
    finally:
        fresh.unlink(missing_ok=True)
    return path


def shown_url(url: str) -> str:
    """Return the URL for a message: without credentials, and without a query that may be signed."""
    return _without_credentials(url).partition("?")[0]


def _without_credentials(url: str) -> str:
    try:
        parts = urlsplit(url)
        parts.port  # noqa: B018 (a / ? or # in a password ends the host early, and so fails here)
    except ValueError:
        raise InputError(
            "weights: the URL has no valid host and port. In a user name or password, write "
            "/ ? # [ ] as %2F %3F %23 %5B %5D."
        ) from None
    return url.replace(parts.netloc, parts.netloc.rpartition("@")[2], 1)


class _BasicAuth(BaseHandler):
    """Sends a URL's credentials to its own server, and to no other that it redirects to.

    urllib's own handler would also follow a redirect from HTTPS to plain HTTP with them.
    """

    def __init__(self, url: SplitResult) -> None:
        self._url = url

    def http_request(self, request: Request) -> Request:
        ours, theirs = self._url, urlsplit(request.full_url)
        is_same_server = (theirs.hostname, theirs.port) == (ours.hostname, ours.port)
        if ours.username is not None and is_same_server and theirs.scheme in (ours.scheme, "https"):
            token = b64encode(unquote_to_bytes(f"{ours.username}:{ours.password or ''}"))
            request.add_unredirected_header("Authorization", f"Basic {token.decode()}")
        return request

    https_request = http_request


def _cause(error: Exception) -> object:
    if isinstance(error.reason if isinstance(error, URLError) else error, TimeoutError):
        return f"the server sent nothing for {_STALL_SECONDS:g} seconds"
    return "it is not a whole file of tensors" if isinstance(error, InputError) else error
