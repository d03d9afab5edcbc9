"""Rows of unequal length in one buffer.

Forked loader workers share a buffer. Each would copy a list, by changing its reference counts.
"""

import hashlib
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from trainers.data.protocols import Indices


class Ragged:
    """Rows of integers, of one of `array`'s types."""

    def __init__(self, typecode: str = "i") -> None:
        self._values, self._bounds = array(typecode), array("q", [0])

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def __getitem__(self, index: int) -> "array[int]":
        return self._values[self._bounds[index] : self._bounds[index + 1]]

    def append(self, row: Iterable[int]) -> None:
        self._values.extend(row)
        self._bounds.append(len(self._values))

    @property
    def lengths(self) -> Indices:
        return np.diff(self._bounds)

    def padded(self, indices: Indices, filler: int) -> torch.Tensor:
        """Return these rows as one tensor, with `filler` after the end of each."""
        rows = [self[index] for index in indices]
        block = np.full((len(rows), max(1, *map(len, rows))), filler, np.int64)
        for line, row in zip(block, rows, strict=True):
            line[: len(row)] = row
        return torch.from_numpy(block)

    def digest(self) -> bytes:
        return hashlib.sha256(self._values).digest() + hashlib.sha256(self._bounds).digest()


class Strings:
    """A list of strings in one buffer."""

    def __init__(self) -> None:
        self._bytes = Ragged("B")

    def __len__(self) -> int:
        return len(self._bytes)

    def __getitem__(self, index: int) -> str:
        return self._bytes[index].tobytes().decode(errors="surrogateescape")

    def __iter__(self) -> Iterator[str]:
        return map(self.__getitem__, range(len(self)))

    def append(self, text: str) -> None:
        self._bytes.append(array("B", text.encode(errors="surrogateescape")))

    def digest(self) -> bytes:
        return self._bytes.digest()


@dataclass(frozen=True)
class ByteStrings:
    """A list of byte strings over two finished arrays, as a parser or a cache gives them."""

    data: NDArray[np.uint8]
    bounds: Indices  # string i is data[bounds[i] : bounds[i + 1]]

    @classmethod
    def of(cls, strings: Iterable[bytes]) -> "ByteStrings":
        data, bounds = bytearray(), array("q", [0])
        for string in strings:
            data += string
            bounds.append(len(data))
        return cls(np.frombuffer(data, np.uint8), np.frombuffer(bounds, np.int64))

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def __getitem__(self, index: int) -> bytes:
        return self.data[self.bounds[index] : self.bounds[index + 1]].tobytes()
