"""The types of value that a setting can take, and how each is checked."""

import os
import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import msgspec

from trainers.duration import Duration

#: For each kind of bound, its words in a message and its keyword in JSON Schema.
_BOUNDS = {
    "ge": (", {:,} or more", "minimum"),
    "gt": (" above {:,}", "exclusiveMinimum"),
    "le": (", up to {:,}", "maximum"),
    "lt": (", below {:,}", "exclusiveMaximum"),
}


@dataclass(frozen=True, eq=False)
class FieldType:
    """What a setting accepts."""

    expected: str  # in words, for error messages
    convert: Callable[[Any], Any]  # returns the value in its normal form, or raises ValueError
    json_schema: dict[str, Any]
    is_text: bool = False  # on the command line, 1.10 and a,b stay as they were typed
    is_list: bool = False
    is_integer: bool = False
    is_path: bool = False  # it may name a file or a folder
    is_open: bool = False  # the keys inside it are the user's own


def field_type(annotation: Any, bounds: Mapping[str, float]) -> FieldType:
    """Return the type for an annotation. `bounds` apply to its numbers, also inside a list."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return arguments[1]
    if origin in (Union, UnionType) and get_origin(arguments[1]) in (list, tuple):
        return _one_or_list(*(field_type(each, bounds) for each in arguments))
    if origin in (Union, UnionType):
        special = None if arguments[1] is NoneType else get_args(arguments[1])[0]
        return _or(field_type(arguments[0], bounds), special)
    if origin in (list, tuple):
        return _list(field_type(arguments[0], bounds), len(arguments) if origin is tuple else None)
    if origin is Literal:
        return _choice(arguments)
    if annotation is bool:
        return _checked("true or false", bool, {"type": "boolean"})
    return _TEXT if annotation is str else _number(annotation, bounds)


def _checked(expected: str, annotation: Any, json_schema: dict[str, Any]) -> FieldType:
    return FieldType(expected, lambda x: msgspec.convert(x, annotation, strict=False), json_schema)


def _number(kind: type, bounds: Mapping[str, float]) -> FieldType:
    words = "".join(_BOUNDS[name][0].format(bound) for name, bound in bounds.items())
    schema: dict[str, Any] = {"type": "integer" if kind is int else "number"}
    schema |= {_BOUNDS[name][1]: bound for name, bound in bounds.items()}
    # Bounds on both sides are what refuse nan and inf.
    largest = 2**63 - 1 if kind is int else sys.float_info.max
    limits: dict[str, Any] = dict(bounds)
    if "lt" not in limits:
        limits.setdefault("le", largest)
    if "gt" not in limits:
        limits.setdefault("ge", -largest)
    noun = "a whole number" if kind is int else "a number"
    number = _checked(noun + words, Annotated[kind, msgspec.Meta(**limits)], schema)
    return replace(number, is_integer=kind is int)


def _choice(options: tuple[Any, ...]) -> FieldType:
    exact = _checked(" or ".join(map(str, options)), Literal[options], {"enum": list(options)})
    spellings = {str(option).lower(): option for option in options}
    return replace(exact, convert=lambda x: exact.convert(spellings.get(str(x).lower(), x)))


def _or(main: FieldType, special: str | None) -> FieldType:
    """Return a type that also accepts one special value, such as null or "auto"."""
    return replace(
        main,
        expected=f"{main.expected}, or {special or 'null'}",
        convert=lambda value: special if value == special else main.convert(value),
        json_schema={"anyOf": [main.json_schema, {"const": special}]},
    )


def _list(item: FieldType, length: int | None) -> FieldType:
    def convert(value: Any) -> list[Any]:
        if value is None:
            value = []
        values = value if isinstance(value, list) else [value]
        if length not in (None, len(values)):
            raise ValueError(value)
        return [item.convert(each) for each in values]

    schema: dict[str, Any] = {"type": "array", "items": item.json_schema}
    if length:
        schema |= {"minItems": length, "maxItems": length}
    else:
        schema = {"anyOf": [schema, item.json_schema, {"const": None}]}
    noun = f"a list of {length}" if length else "a list"
    expected = f"{noun}, each {item.expected}"
    return FieldType(expected, convert, schema, item.is_text, is_list=True, is_path=item.is_path)


def _one_or_list(one: FieldType, several: FieldType) -> FieldType:
    """Return a type that takes one value or a list of them, and leaves one value as it is."""

    def convert(value: Any) -> Any:
        return several.convert(value) if isinstance(value, list) and value else one.convert(value)

    array = several.json_schema.get("anyOf", [several.json_schema])[0]
    return replace(
        one,
        expected=f"{one.expected}, or {several.expected.partition(',')[0]} of those",
        convert=convert,
        json_schema={"anyOf": [one.json_schema, array]},
        is_list=True,
    )


def _text(value: Any) -> str:
    # YAML has already turned 1.10 into 1.1, so only integers can be trusted as text.
    if type(value) not in (str, int) or value == "" or "\0" in str(value):
        raise ValueError(value)
    return str(value)


def _path(value: Any) -> str:
    if _text(value).startswith("${"):  # the job fills this in
        return value
    return os.path.abspath(os.path.expanduser(_text(value)))


def _name_or_path(value: Any) -> str:
    path = _path(value)
    saved = (os.path.join(path, name) for name in ("config.json", "tokenizer_config.json"))
    is_local = _text(value).startswith(("~", ".")) or any(map(os.path.isfile, (path, *saved)))
    return path if is_local else _text(value)


def _slurm_time(value: Any) -> str:
    # Slurm's [D-]HH:MM:SS. YAML reads 2:00:00 as 7200, so a bare number is too ambiguous to take.
    if clock := re.fullmatch(r"(?:(\d+)-)?(\d+):(\d\d):(\d\d)", str(value), re.ASCII):
        days, hours, minutes, seconds = (int(part or 0) for part in clock.groups())
        if seconds:  # Slurm rounds up to whole minutes
            minutes += 1
        value = f"{(24 * days + hours) * 60 + minutes}min"
    return _TIME.convert(value)


def _with_target(value: Any) -> Any:
    if not (isinstance(value, dict) and isinstance(value.get("_target_"), str)):
        raise ValueError(value)
    return value


def _textual(expected: str, convert: Callable[[Any], str]) -> FieldType:
    return FieldType(expected, convert, {"type": ["string", "integer"]}, is_text=True)


def _path_like(expected: str, convert: Callable[[Any], str]) -> FieldType:
    return replace(_textual(expected, convert), is_path=True)


def _duration(expected: str, allowed: Callable[[Duration, str], bool]) -> FieldType:
    def convert(value: Any) -> str | int:
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        if not allowed(Duration.parse(value), str(value)):
            raise ValueError(value)
        return int(value) if str(value).isdecimal() else value

    return FieldType(expected, convert, {"type": ["string", "integer"]})


_TEXT = _textual("text (in YAML, quote it)", _text)
_TIME = _duration("a time such as 90s, 30min or 24h", lambda d, _: d.is_time and d.amount > 0)
_LENGTH = _duration("a duration such as 500steps, 2epochs or 10%", lambda d, _: not d.is_time)
_PERIOD = _duration(
    "a duration above 0, such as 500steps or 1epochs", lambda d, _: d.amount > 0 and not d.is_time
)
_INTERVAL = _duration(
    "a duration above 0, such as 500steps, 1epochs, 10% or 30min", lambda d, _: d.amount > 0
)
_RUN_LENGTH = _duration(
    "a length with its unit, such as 500steps, 20epochs or 1e6samples",
    lambda d, text: d.unit not in ("%", "seconds") and text.strip()[-1].isalpha(),
)
_URL = _path_like("a path or URL", lambda value: value if "://" in _text(value) else _path(value))
_INSTANCE = FieldType("settings with a _target_", _with_target, {"type": "object"}, is_open=True)

Instance = Annotated[Any, _INSTANCE]
FilePath = Annotated[str, _path_like("a path", _path)]
NameOrPath = Annotated[str, _path_like("a name or a path", _name_or_path)]
#: Like `FilePath`, but a URL stays as it is, for a rule to refuse it with its own advice.
LocalPath = Annotated[str, replace(_URL, expected="a path")]
PathOrUrl = Annotated[str, _URL]
SlurmTime = Annotated[str, _textual("a time such as 30min, 24h or 1-12:00:00", _slurm_time)]
Time = Annotated[str, _TIME]
Length = Annotated[str | int, _LENGTH]
Period = Annotated[str | int, _PERIOD]
Interval = Annotated[str | int, _INTERVAL]
RunLength = Annotated[str, _RUN_LENGTH]
