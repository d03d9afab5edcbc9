"""How settings are declared: a dataclass for each section and option. Defaults are in conf/."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, fields
from functools import cache
from typing import Any, ClassVar, Literal, TypeVar

from trainers.schema.field_types import FieldType, field_type

#: What a resume may do with a setting. A "fixed" one must stay, and a "free" one may change. An
#: "inexact" one may change, but the run then loses bit-for-bit equality with an unbroken one. A
#: "data" one may point to the same data in another place.
Resume = Literal["fixed", "free", "inexact", "data"]
#: The commands that use a trained run. Each accepts its own settings and those of the ones before.
INFERENCE_COMMANDS = ("export", "predict", "eval")


@dataclass(frozen=True)
class Setting:
    """One key of the config. `setting` explains the fields."""

    help: str
    type: FieldType
    resume: Resume
    inference: str | None
    exists: str | None
    training_only: bool
    null_means: Any


def setting(
    help: str,
    *,
    resume: Resume | None = None,
    inference: Literal["export", "predict", "eval"] | None = None,
    exists: Literal["file", "folder", "either"] | None = None,
    training_only: bool = False,
    null_means: Any = None,
    **bounds: float,
) -> Any:
    """Declare a field of a `Section`.

    Args:
        help: Whole sentences, for `--help`, docs/keys.md and editors.
        resume: What a resume may do with it. Only "fixed" and "data" settings tell the jobs of a
            sweep apart. The default is the section's.
        inference: The first of `INFERENCE_COMMANDS` that lets it differ from the run's value.
        exists: What must be at this path before a job starts.
        training_only: Whether it has no effect on a trained model, although it is a setting of
            the task, data set or model. It is then refused for a weights file.
        null_means: The value that null stands for. A resume may write it out.
        **bounds: `ge`, `gt`, `le` or `lt`, for numbers.
    """
    arguments = {"help": help, "inference": inference, "exists": exists, "null_means": null_means}
    # `members_of` adds the type and the section's defaults, which aren't known here.
    return field(
        metadata={
            "arguments": arguments,
            "bounds": bounds,
            "resume": resume,
            "training_only": training_only,
        }
    )


class Unavailable(AttributeError):
    """Raised when a rule reads a key that is missing or invalid. The rule is then skipped."""


class Section:
    """A mapping of settings. A field whose type is a `Section` is a mapping inside it."""

    #: The defaults for the section's settings.
    resume: ClassVar[Resume] = "fixed"
    training_only: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        dataclass(init=False, repr=False, eq=False)(cls)

    def __getattr__(self, name: str) -> Any:
        raise Unavailable(name)

    @classmethod
    def settings_for_file(cls, metadata: Mapping[str, Any], is_onnx: bool) -> dict[str, Any]:
        """Return the values, by dotted key, that suit a weights or ONNX file with this metadata."""
        return {}


class Component(Section):
    """A section that builds an object from its `_target_`.

    Each group has a direct subclass, which holds the keys that apply to a user's own class too.
    """

    #: The extra of pyproject.toml that the option needs.
    extra: ClassVar[str | None] = None
    #: An export records no setting that may hold a path, except for these.
    exported_names: ClassVar[tuple[str, ...]] = ()


_Class = TypeVar("_Class", bound=type[Section])
_Function = TypeVar("_Function", bound=Callable[..., Any])
#: The class of each shipped option, by group and name.
OPTIONS: dict[str, dict[str, type[Section]]] = defaultdict(dict)
_RULES: set[object] = set()
# mypy doesn't take a class for a hashable argument of `cache`.
_cached: Callable[[_Function], _Function] = cache  # type: ignore[assignment]


def option(*paths: str) -> Callable[[_Class], _Class]:
    """Make a class the schema of the files in conf/ with these paths, such as "optimizer/sgd"."""

    def register(cls: _Class) -> _Class:
        for group, name in (path.split("/") for path in paths):
            OPTIONS[group][name] = cls
        return cls

    return register


def rule(method: _Function) -> _Function:
    """Mark a method that is given the whole config, and yields a message for each conflict."""
    _RULES.add(method)
    return method


@_cached
def rules_of(cls: type) -> list[Callable[..., Iterator[str]]]:
    """Return the methods of a section that are marked with `rule`, inherited ones included."""
    members = {name: x for base in reversed(cls.__mro__) for name, x in vars(base).items()}
    return [member for member in members.values() if callable(member) and member in _RULES]


@_cached
def members_of(cls: type[Section]) -> dict[str, Setting | type[Section]]:
    """Return the settings and the sections that lie directly inside a section, by name."""
    members: dict[str, Any] = {}
    for member in fields(cls):  # type: ignore[arg-type]
        if declared := member.metadata:
            members[member.name] = Setting(
                type=field_type(member.type, declared["bounds"]),
                resume=declared["resume"] or cls.resume,
                training_only=declared["training_only"] or cls.training_only,
                **declared["arguments"],
            )
        else:
            members[member.name] = member.type
    return members


def settings_of(cls: type[Section], prefix: str = "") -> Iterator[tuple[str, Setting]]:
    """Yield the dotted key and the declaration of each setting, at any depth."""
    for name, member in members_of(cls).items():
        if isinstance(member, Setting):
            yield prefix + name, member
        else:
            yield from settings_of(member, f"{prefix}{name}.")
