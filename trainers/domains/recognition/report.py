"""Recognition's part of `launcher report`: the ROC, the scores and the worst pairs of each set.

The files report.js, report.html and report.css beside this one draw them.
"""

import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Annotated, Any

import msgspec

_Finite = Annotated[float, msgspec.Meta(ge=-sys.float_info.max, le=sys.float_info.max)]


class _Plot(msgspec.Struct, tag_field="kind"):
    set: str


class _Roc(_Plot, tag="roc"):
    far: list[_Finite]
    tar: list[_Finite]


class _Scores(_Plot, tag="scores"):
    edges: list[_Finite]
    genuine: list[_Finite]
    impostor: list[_Finite]
    label: str
    threshold: _Finite


class _Pair(msgspec.Struct):
    same: bool
    cosine: _Finite
    names: list[str]
    images: list[str]  # JPEG, in base 64


class _Pairs(_Plot, tag="pairs"):
    pairs: list[_Pair]


def read_plots(saved: object, number_of: Callable[[str], int]) -> dict[str, dict[str, Any]]:
    """Return the plots in a run's `plots.json`, by the set's title and then by kind.

    `number_of` adds an image to the page, and returns its index in the script's `IMAGES`. Content
    that is damaged, or is another domain's, gives no plots.
    """
    sets: dict[str, dict[str, Any]] = {}
    with suppress(msgspec.ValidationError):
        for name, plot in msgspec.convert(saved, dict[str, _Roc | _Scores | _Pairs]).items():
            data = msgspec.to_builtins(plot)
            for pair in data.get("pairs", ()):
                pair["images"] = [*map(number_of, pair["images"])]
            sets.setdefault(f"{plot.set} ({name.partition('/')[0]})", {})[data["kind"]] = data
    return sets
