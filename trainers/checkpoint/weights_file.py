"""Reads weights that any program has saved, from disk or from a URL. No code in a file is run."""

import hashlib
import pickle
import shutil
import uuid
import warnings
from base64 import b64encode
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from http.client import HTTPException
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from urllib.error import URLError
from urllib.parse import SplitResult, unquote_to_bytes, urlsplit
from urllib.request import BaseHandler, Request, build_opener

import torch

from trainers.checkpoint.result import Result, read_result
from trainers.checkpoint.shards import files_of
from trainers.errors import InputError
from trainers.module_state import EXTRA_STATE

_STALL_SECONDS = 30
# The files that torch can't load safely, by the words in its refusal.
_UNSAFE_KINDS = {
    "TorchScript": "a TorchScript program",
    "legacy .tar": "in torch's early tar format",
}
# The functions by which pickle names a nested class, and dill and cloudpickle define a class.
_GIVES_A_CLASS = ("getattr", "_create_type", "_load_type", "_make_skeleton_class", "_builtin_type")
_DTYPES = {name: x for name, x in vars(torch).items() if isinstance(x, torch.dtype)}
_UNREADABLE = object()


class StateDict(dict[str, Any]):
    """Tensors and extra state by dotted names, with the versions that `load_state_dict` reads.

    Attributes:
        is_ours: A run or an export wrote it. It then lists no versions, and has the current ones.
        head_prefixes: How the names of its heads begin, if it is ours.
        unreadable: The names of extra state that is left out, since it needs the file's own code.
    """

    def __init__(self, *state: Mapping[str, Any]) -> None:
        super().__init__(*state)
        self.is_ours = False
        self.head_prefixes: tuple[str, ...] = ()
        self.unreadable: list[str] = []
        self._metadata: dict[str, dict[str, Any]] = {}

    @classmethod
    def of(cls, result: Result) -> "StateDict":
        state = cls(result.state)
        state.is_ours, state.head_prefixes = result.is_ours, result.head_prefixes
        return state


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
        state.is_ours, state.head_prefixes = shard.is_ours, shard.head_prefixes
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
        return StateDict.of(read_result(path))
    try:
        return _read_torch_file(path)
    except Exception as error:  # torch and pickle raise many kinds for a damaged file
        for words, kind in _UNSAFE_KINDS.items():
            if words in str(error):
                raise InputError(
                    f"weights: {path} is {kind}, and loading it could run code. If you trust it, "
                    "load it with torch, and save its state dict with torch.save."
                ) from error
        raise InputError(f"weights: {path} is damaged, or not a weights file.") from error


def _read_torch_file(path: Path) -> StateDict:
    """Return the state in a `torch.save` file, whatever else the file holds.

    Each entry is named by the keys that lead to it, as in "state_dict.model.fc.weight". Sparse,
    quantized, distributed and meta tensors are left out, since no model can copy them.
    """
    with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
        try:
            content = torch.load(file, "cpu", weights_only=True)
        except (pickle.UnpicklingError, UnicodeDecodeError):
            # The file names classes of its own, so it is read again with stand-ins for them.
            # TorchScript, which this call would run, fails above with another kind of error.
            file.seek(0)
            # Python 2 wrote NumPy's bytes as text, which only latin1 always decodes.
            content = torch.load(file, "cpu", _INERT_PICKLE, weights_only=False, encoding="latin1")
        if isinstance(content, dict) and {"pytorch-lightning_version", "state_dict"} <= {*content}:
            # Lightning itself loads only this entry. The others may hold copies of the model.
            content = {"state_dict": content["state_dict"]}
        state = StateDict()
        _flatten(content, (), set(), state)
        return state


class _StandIn(dict[Any, Any]):
    """Replaces a class or function that a pickle names. It only records its arguments and state."""

    name = ""
    dtype = torch.uint8  # torch.load asks this of an untyped storage
    arguments: tuple[Any, ...] = ()

    def __new__(cls, *arguments: Any, **_keywords: Any) -> Any:
        if cls.name in _GIVES_A_CLASS:
            return _stand_in_for("")
        self = super().__new__(cls)
        self.arguments = arguments
        return self

    def __init__(self, *_arguments: Any, **_keywords: Any) -> None:
        pass

    def __call__(self, *_arguments: Any) -> "_StandIn":
        return _StandIn()

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)

    def __setstate__(self, state: Any) -> None:
        self.update(state if isinstance(state, dict) else {"state": state})

    def append(self, item: Any) -> None:
        self[len(self)] = item

    def extend(self, items: Iterable[Any]) -> None:
        self.update(enumerate(items, len(self)))


def _stand_in_for(name: str) -> type:
    return type("StandIn", (_StandIn,), {"name": name})


class _InertUnpickler(pickle.Unpickler):
    """An unpickler that imports nothing. Tensors are built afterwards, from their stand-ins."""

    def find_class(self, module: str, name: str) -> Any:
        return {"OrderedDict": OrderedDict, "set": set}.get(name) or _stand_in_for(name)


_INERT_PICKLE = SimpleNamespace(
    __name__=__name__,
    Unpickler=_InertUnpickler,
    load=lambda file, **options: _InertUnpickler(file, **options).load(),
)


def _flatten(node: Any, keys: tuple[str, ...], seen: set[int], state: StateDict) -> None:
    """Add the tensors, extra state and versions below `node` to `state`, under dotted names."""
    name = ".".join(keys)
    if keys and keys[-1].rpartition(".")[2] == EXTRA_STATE:
        extra = _extra_state(node)
        if extra is _UNREADABLE:
            state.unreadable.append(name)
        else:
            state[name] = extra
        return
    if isinstance(node, _StandIn):
        node = _rebuild_tensor(node)
    if isinstance(node, torch.Tensor):
        is_dense = node.layout == torch.strided and not (node.is_quantized or node.is_nested)
        if is_dense and type(node) in (torch.Tensor, torch.nn.Parameter) and not node.is_meta:
            state[name] = node.detach()
    elif isinstance(node, Mapping | list | tuple) and id(node) not in seen:
        seen.add(id(node))
        metadata = getattr(node, "_metadata", None)
        if isinstance(metadata, Mapping):
            for path, about in metadata.items():
                # A load with assign=True leaves this flag, which would replace our parameters.
                about = {key: x for key, x in about.items() if key != "assign_to_params_buffers"}
                state._metadata[".".join((*keys, path) if path else keys)] = about
        children = [((*keys, str(key)), value) for key, value in _children(node)]
        for child, value in children:
            _flatten(value, child, seen, state)
        # A load hook may read the numbers and text that stand among a state dict's tensors.
        if any(".".join(child) in state for child, _ in children):
            state |= {".".join(k): x for k, x in children if isinstance(x, int | float | str)}


def _extra_state(node: Any) -> Any:
    """Rebuild a module's extra state, or return _UNREADABLE if it needs the file's own classes."""
    if isinstance(node, _StandIn):
        tensor = _rebuild_tensor(node)
        return tensor if isinstance(tensor, torch.Tensor) else _UNREADABLE
    if isinstance(node, dict):
        items = [(_extra_state(key), _extra_state(value)) for key, value in node.items()]
        is_whole = all(x is not _UNREADABLE for item in items for x in item)
        return type(node)(dict(items)) if is_whole else _UNREADABLE
    if type(node) in (list, tuple, set):
        values = [_extra_state(value) for value in node]
        return type(node)(values) if all(x is not _UNREADABLE for x in values) else _UNREADABLE
    return _UNREADABLE if isinstance(node, type) else node


def _children(node: Any) -> Iterable[tuple[Any, Any]]:
    """Return the keys and values within a container or a stand-in."""
    if not isinstance(node, Mapping):
        return enumerate(node)
    if not isinstance(node, _StandIn):
        return node.items()
    slots: list[Any] = [node.get(slot) for slot in ("_parameters", "_buffers", "_modules")]
    if all(isinstance(slot, Mapping) for slot in slots):  # an nn.Module gives its state dict
        unsaved = node.get("_non_persistent_buffers_set", ())
        return [(key, x) for slot in slots for key, x in slot.items() if key not in unsaved]
    return [*node.items(), *enumerate(node.arguments)]


def _rebuild_tensor(call: _StandIn) -> Any:
    """Return the plain tensor that a recorded call of one of torch's functions would make.

    Return None for a kind of tensor that no model can copy, and `call` itself if it is no tensor.
    """
    match call.name, call.arguments:
        case "_rebuild_from_type" | "_rebuild_from_type_v2", (function, _, arguments, _):
            return _rebuild_tensor(_stand_in_for(function.name)(*arguments))
        case "_rebuild_parameter" | "_rebuild_parameter_with_state", (tensor, *_):
            return _rebuild_tensor(tensor)
        case "_rebuild_device_tensor_from_cpu_tensor", (tensor, *_):  # saved on a TPU
            return _rebuild_tensor(tensor)
        case "_rebuild_tensor" | "_rebuild_tensor_v2", (storage, offset, size, stride, *_):
            dtype = storage.dtype
        case "_rebuild_tensor_v3", (storage, offset, size, stride, _, _, named, *_):
            dtype = _DTYPES[named.name]
        case _:
            return None if call.name.startswith("_rebuild_") else call
    return torch.empty(0, dtype=dtype).set_(storage.untyped()).as_strided(size, stride, offset)


def download(url: str) -> Path:
    """Return the URL's file in the cache, and fetch it the first time.

    A user and password in an HTTP URL are sent as basic authentication.
    """
    public = _without_credentials(url)
    name = f"{hashlib.sha256(public.encode()).hexdigest()[:16]}-{Path(urlsplit(public).path).name}"
    path = Path(torch.hub.get_dir()) / "launcher" / name
    if path.is_file():
        return path
    partial = path.with_name(f"{uuid.uuid4().hex}-{name}")  # other jobs may fetch it too
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        # torch.hub's own downloader takes no timeout. urllib reads the credentials only for FTP.
        request = Request(
            url if url.startswith("ftp:") else public, headers={"User-Agent": "launcher"}
        )
        opener = build_opener(_BasicAuth(urlsplit(url)))
        with opener.open(request, timeout=_STALL_SECONDS) as response, partial.open("wb") as file:
            shutil.copyfileobj(response, file)
        read_weights(partial)  # an error page or half a file must not be cached
        partial.replace(path)
    except (OSError, HTTPException, ValueError) as error:
        raise InputError(
            f"weights: could not fetch {shown_url(url)}: {_cause(error)}. Try again, or download "
            "the file and give its path."
        ) from error
    finally:
        partial.unlink(missing_ok=True)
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


def _cause(error: Exception) -> str:
    """Return why a download failed, as a clause."""
    reason = error.reason if isinstance(error, URLError) else error
    if isinstance(reason, TimeoutError):
        return f"the server sent nothing for {_STALL_SECONDS:g} seconds"
    return "it is not a whole file of tensors" if isinstance(error, InputError) else str(error)
