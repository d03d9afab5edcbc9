"""`launcher init` and `launcher schema`, which help to set up a project of one's own."""

import argparse
import json
import os
import re
import shlex
from pathlib import Path
from typing import Any

from launcher.cli.parser import path_argument
from launcher.config.built_in import option_defaults
from launcher.config.keys import INSTANTIATE_KEYS
from launcher.config.schema import OPTIONS
from launcher.config.schema.root import NAMED, Config
from launcher.errors import ConfigError
from trainers.schema.base import Component, Section, Setting, members_of

_TEMPLATE = Path(__file__).with_name("template")
_FILLED_IN_LATER = {"type": "string", "pattern": r"\$\{|^\?\?\?$"}


def define_init(parser: argparse.ArgumentParser) -> None:
    text = "The project's folder. It may exist, but no file in it is overwritten."
    parser.add_argument("dir", type=path_argument, metavar="DIR", help=text)
    parser.set_defaults(handler=_init)


def _init(args: argparse.Namespace) -> int:
    # A template's name ends in .in, and has dot- for a leading dot, so that our own tools skip it.
    files = {
        args.dir / str(path.relative_to(_TEMPLATE).with_suffix("")).replace("dot-", "."): path
        for path in sorted(_TEMPLATE.rglob("*.in"))
    }
    if taken := [path for path in files if os.path.lexists(path)]:
        raise ConfigError(f"init: {taken[0]} exists already. Choose a new folder.")
    name = re.sub(r"[^a-z0-9]+", "-", args.dir.name.lower()).strip("-") or "project"
    try:
        for path, template in files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(template.read_bytes().replace(b"PROJECT_NAME", name.encode()))
    except OSError as error:
        raise ConfigError(f"init: can't write {error.filename}: {error.strerror}.") from error
    print(f"Wrote a project. To train it, run: cd {shlex.quote(str(args.dir))} && launcher")
    return 0


def define_schema(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(handler=_print_schema)


def _print_schema(args: argparse.Namespace) -> int:
    header = {"$schema": "http://json-schema.org/draft-07/schema#", "title": "launcher config"}
    print(json.dumps(header | _section_schema(Config, is_closed=False), indent=1))
    return 0


def _section_schema(cls: type[Section], is_closed: bool = True) -> dict[str, Any]:
    properties = {name: _member_schema(name, member) for name, member in members_of(cls).items()}
    if issubclass(cls, Component):
        properties |= {key: {} for key in INSTANTIATE_KEYS}
    return {"type": "object", "properties": properties, "additionalProperties": not is_closed}


def _member_schema(name: str, member: Setting | type[Section]) -> dict[str, Any]:
    if isinstance(member, Setting):
        return {"description": member.help, "anyOf": [member.type.json_schema, _FILLED_IN_LATER]}
    if name == "groups":
        group = _section_schema(NAMED["optimizer.groups"], is_closed=False)
        return {"type": "object", "additionalProperties": {"anyOf": [group, {"const": None}]}}
    if name in NAMED:
        shipped = {option: _section_schema(cls) for option, cls in OPTIONS.get(name, {}).items()}
        return {"type": "object", "properties": shipped}
    return _group_schema(name, member) if issubclass(member, Component) else _section_schema(member)


def _group_schema(group: str, base: type[Section]) -> dict[str, Any]:
    """Return a group's JSON Schema, in which the `_target_` decides on the keys.

    A task's or an experiment's file has no `_target_`, and may set the keys of any option.
    """
    cases, schemas_by_key = [], dict[str, list[Any]]()
    for name, cls in OPTIONS[group].items():
        target = option_defaults(group, name)["_target_"]
        schema = _section_schema(cls, is_closed=target.startswith("trainers."))
        has_target = {"required": ["_target_"], "properties": {"_target_": {"const": target}}}
        cases.append({"if": has_target, "then": schema})
        for key, declared in schema["properties"].items():
            others = [other for other in schemas_by_key.get(key, []) if other != declared]
            schemas_by_key[key] = [*others, declared]
    any_option = {key: x[0] if len(x) == 1 else {"anyOf": x} for key, x in schemas_by_key.items()}
    cases.append({"if": {"required": ["_target_"]}, "else": {"properties": any_option}})
    return _section_schema(base, is_closed=False) | {"allOf": cases}
