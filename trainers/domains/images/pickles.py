"""Reads pickles of bytes, numbers, lists and integer arrays, and of nothing else.

No name in a pickle is ever imported. NumPy's get stand-ins that only keep their arguments, so a
damaged shape allocates nothing. The unpickler is the one written in Python: the one in C sizes its
tables by what the file claims, and its opcodes can't be restricted.
"""

import io
import pickle
from collections.abc import Callable
from functools import cache
from typing import Any, ClassVar

import numpy as np

from trainers.domains.images.decode import Unreadable

# Without dicts and sets nothing is hashed, so nested tuples can't take exponential time.
_OPCODES = """
    PROTO FRAME STOP MARK POP POP_MARK GET BINGET LONG_BINGET PUT BINPUT LONG_BINPUT MEMOIZE
    NONE NEWTRUE NEWFALSE INT BININT BININT1 BININT2 LONG LONG1 FLOAT BINFLOAT
    STRING BINSTRING SHORT_BINSTRING BINBYTES SHORT_BINBYTES BINBYTES8
    UNICODE BINUNICODE SHORT_BINUNICODE BINUNICODE8 GLOBAL STACK_GLOBAL REDUCE BUILD
    EMPTY_LIST LIST APPEND APPENDS EMPTY_TUPLE TUPLE TUPLE1 TUPLE2 TUPLE3
"""
_INTEGER_TYPES = ("b1", "u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8")
_ONLY = "only bytes, booleans, lists and integer arrays are read"


class _Dtype:
    """The stand-in for `numpy.dtype`."""

    def __init__(self, code: Any, _align: Any, _copy: Any) -> None:
        self.code = code.decode() if isinstance(code, bytes) else code
        if self.code not in _INTEGER_TYPES:
            raise Unreadable(f"it has an array of another type, and {_ONLY}")

    def __setstate__(self, _state: Any) -> None:
        pass  # it gives the byte order, which is taken to be little-endian


class _Array:
    """The stand-in for a NumPy array or scalar."""

    def __init__(self, data: Any = None, dtype: Any = None, shape: Any = ()) -> None:
        self.data, self.dtype, self.shape = data, dtype, shape

    def __setstate__(self, state: Any) -> None:
        _version, self.shape, self.dtype, _fortran, self.data = state

    @property
    def is_flat(self) -> bool:
        typed = isinstance(self.data, bytes) and isinstance(self.dtype, _Dtype)
        return typed and isinstance(self.shape, tuple) and self.shape[1:] in ((), (1,))


class _Opcodes(dict[int, Callable[[Any], None]]):
    def __missing__(self, opcode: int) -> Callable[[Any], None]:
        raise Unreadable(f"it is damaged, not a pickle, or has other things in it; {_ONLY}")


class _Unpickler(pickle._Unpickler):
    dispatch: ClassVar[Any] = _Opcodes(
        (code, pickle._Unpickler.dispatch[code])
        for code in (getattr(pickle, name)[0] for name in _OPCODES.split())
    )
    # A bytearray is read as bytes, since it would be allocated before its length is checked.
    dispatch[pickle.BYTEARRAY8[0]] = pickle._Unpickler.dispatch[pickle.BINBYTES8[0]]

    def __init__(self, data: bytes) -> None:
        super().__init__(io.BytesIO(data), encoding="bytes")
        latin1 = cache(lambda text: text.encode("latin-1"))  # a pickle may repeat one long text

        def to_bytes(value: Any = b"", _encoding: Any = None) -> bytes:
            if not isinstance(value, str | bytes):
                raise TypeError
            return value if isinstance(value, bytes) else latin1(value)

        self._stand_ins: dict[str, Any] = {
            "_codecs.encode": to_bytes,
            "builtins.bytes": to_bytes,
            "builtins.bytearray": to_bytes,
            "numpy.ndarray": None,
            "numpy.dtype": _Dtype,
            "numpy.core.multiarray._reconstruct": lambda _class, _shape, _code: _Array(),
            "numpy.core.multiarray.scalar": lambda dtype, data: _Array(data, dtype),
            "numpy.core.numeric._frombuffer": lambda data, dtype, shape, _order: _Array(
                data, dtype, shape
            ),
        }

    def find_class(self, module: str, name: str) -> Any:
        usual = module.replace("numpy._core", "numpy.core").replace("__builtin__", "builtins")
        if f"{usual}.{name}" not in self._stand_ins:
            raise Unreadable(f"its pickle asks for {f'{module}.{name}'[:80]!r}, and {_ONLY}")
        return self._stand_ins[f"{usual}.{name}"]


def load_plain(data: bytes) -> Any:
    """Return what the pickle holds, or raise `Unreadable`."""
    try:
        return _Unpickler(data).load()
    except Unreadable:
        raise
    except Exception as error:  # a damaged pickle can raise nearly any kind
        raise Unreadable("its pickle is damaged or cut short") from error


def as_bytes(value: Any) -> bytes:
    """Return an encoded image that was pickled as bytes or as a uint8 array."""
    if isinstance(value, _Array) and value.is_flat and value.dtype.code == "u1":
        return value.data
    if not isinstance(value, bytes):
        raise Unreadable("an image is neither bytes nor a flat uint8 array")
    return value


def as_flags(value: Any) -> list[bool]:
    """Return booleans that were pickled as a list or as an array."""
    if isinstance(value, list | tuple):
        return [_as_flag(item) for item in value]
    if isinstance(value, _Array) and value.is_flat:
        size = np.dtype(value.dtype.code).itemsize
        flags = np.frombuffer(value.data, value.dtype.code, len(value.data) // size)
        return [_as_flag(item) for item in flags.tolist()]
    raise Unreadable("the flags are not a list of booleans")


def _as_flag(value: Any) -> bool:
    if isinstance(value, _Array) and value.is_flat and 0 < len(value.data) <= 8:
        value = int.from_bytes(value.data, "little")
    if not isinstance(value, int | float) or value not in (0, 1):
        raise Unreadable("a flag is neither true nor false")
    return bool(value)
