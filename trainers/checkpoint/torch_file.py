"""The state in a `torch.save` file, whatever else it holds. No code in the file is run."""

import pickle
import warnings
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

# How pickle names a class inside a class, and how dill and cloudpickle define one.
_GIVES_A_CLASS = ("getattr", "_create_type", "_load_type", "_make_skeleton_class", "_builtin_type")
_DTYPES = {name: x for name, x in vars(torch).items() if isinstance(x, torch.dtype)}
_UNREADABLE = object()


class StateDict(dict[str, Any]):
    """Tensors and extra state by dotted names, with the versions that `load_state_dict` reads."""

    def __init__(self, *state: Mapping[str, Any], is_ours: bool = False) -> None:
        super().__init__(*state)
        #: A run or an export wrote it, and so it has no versions but is of the current ones.
        self.is_ours = is_ours
        self._metadata: dict[str, dict[str, Any]] = {}
        #: The names of extra state that is left out, since only the file's code could rebuild it.
        self.unreadable: list[str] = []


def read_torch_file(path: Path) -> StateDict:
    """Name each entry by the keys that lead to it, as in "state_dict.model.fc.weight".

    Sparse, quantized, distributed and meta tensors are left out, since no model can copy them.
    """
    with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
        try:
            content = torch.load(file, "cpu", weights_only=True)
        except (pickle.UnpicklingError, UnicodeDecodeError):
            # TorchScript, which torch would now run, has been refused above with another error.
            file.seek(0)
            # Python 2 wrote NumPy's bytes as text, which only latin1 always decodes.
            content = torch.load(file, "cpu", _INERT_PICKLE, weights_only=False, encoding="latin1")
        if isinstance(content, dict) and {"pytorch-lightning_version", "state_dict"} <= {*content}:
            # Lightning loads this one. Hyperparameters and callbacks may hold other copies.
            content = {"state_dict": content["state_dict"]}
        _flatten(content, (), set(), state := StateDict())
        return state


class _StandIn(dict[Any, Any]):
    """Takes the place of a class or function that a pickle names, and only keeps what it gets."""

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
    """Imports nothing. Even tensors are built only afterwards, from their stand-ins."""

    def find_class(self, module: str, name: str) -> Any:
        return {"OrderedDict": OrderedDict, "set": set}.get(name) or _stand_in_for(name)


_INERT_PICKLE = SimpleNamespace(
    __name__=__name__,
    Unpickler=_InertUnpickler,
    load=lambda file, **options: _InertUnpickler(file, **options).load(),
)


def _flatten(node: Any, keys: tuple[str, ...], seen: set[int], state: StateDict) -> None:
    name = ".".join(keys)
    if keys and keys[-1].rpartition(".")[2] == "_extra_state":
        if (extra := _plain(node)) is _UNREADABLE:
            state.unreadable.append(name)
        else:
            state[name] = extra
        return
    if isinstance(node, _StandIn):
        node = _rebuilt(node)
    if isinstance(node, torch.Tensor):
        is_dense = node.layout == torch.strided and not (node.is_quantized or node.is_nested)
        if is_dense and type(node) in (torch.Tensor, torch.nn.Parameter) and not node.is_meta:
            state[name] = node.detach()
    elif isinstance(node, Mapping | list | tuple) and id(node) not in seen:
        seen.add(id(node))
        if isinstance(metadata := getattr(node, "_metadata", None), Mapping):
            for path, about in metadata.items():
                # An earlier load with assign=True leaves this, which would replace our parameters.
                about = {key: x for key, x in about.items() if key != "assign_to_params_buffers"}
                state._metadata[".".join((*keys, path) if path else keys)] = about
        children = [((*keys, str(key)), value) for key, value in _children(node)]
        for child, value in children:
            _flatten(value, child, seen, state)
        # A load hook may read the numbers and text that stand among a state dict's tensors.
        if any(".".join(child) in state for child, _ in children):
            state |= {".".join(k): x for k, x in children if isinstance(x, int | float | str)}


def _plain(node: Any) -> Any:
    """Rebuild a module's extra state, or return _UNREADABLE if that would take its classes."""
    if isinstance(node, _StandIn):
        return tensor if isinstance(tensor := _rebuilt(node), torch.Tensor) else _UNREADABLE
    if isinstance(node, dict):
        items = [(_plain(key), _plain(value)) for key, value in node.items()]
        is_whole = all(x is not _UNREADABLE for item in items for x in item)
        return type(node)(dict(items)) if is_whole else _UNREADABLE
    if type(node) in (list, tuple, set):
        values = [_plain(value) for value in node]
        return type(node)(values) if all(x is not _UNREADABLE for x in values) else _UNREADABLE
    return _UNREADABLE if isinstance(node, type) else node


def _children(node: Any) -> Iterable[tuple[Any, Any]]:
    if not isinstance(node, Mapping):
        return enumerate(node)
    if not isinstance(node, _StandIn):
        return node.items()
    slots: list[Any] = [node.get(slot) for slot in ("_parameters", "_buffers", "_modules")]
    if all(isinstance(slot, Mapping) for slot in slots):  # an nn.Module gives its state dict
        unsaved = node.get("_non_persistent_buffers_set", ())
        return [(key, x) for slot in slots for key, x in slot.items() if key not in unsaved]
    return [*node.items(), *enumerate(node.arguments)]


def _rebuilt(call: _StandIn) -> Any:
    """The tensor that one of torch's functions would make, without its class or attributes."""
    match call.name, call.arguments:
        case "_rebuild_from_type" | "_rebuild_from_type_v2", (function, _, arguments, _):
            return _rebuilt(_stand_in_for(function.name)(*arguments))
        case "_rebuild_parameter" | "_rebuild_parameter_with_state", (tensor, *_):
            return _rebuilt(tensor)
        case "_rebuild_device_tensor_from_cpu_tensor", (tensor, *_):  # saved on a TPU
            return _rebuilt(tensor)
        case "_rebuild_tensor" | "_rebuild_tensor_v2", (storage, offset, size, stride, *_):
            dtype = storage.dtype
        case "_rebuild_tensor_v3", (storage, offset, size, stride, _, _, named, *_):
            dtype = _DTYPES[named.name]
        case _:
            return None if call.name.startswith("_rebuild_") else call
    return torch.empty(0, dtype=dtype).set_(storage.untyped()).as_strided(size, stride, offset)
