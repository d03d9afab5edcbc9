"""`launcher schema`: a JSON Schema of the config, for editors to check and complete YAML."""

import argparse
import json
from typing import Any

from launcher.config.built_in import option_defaults
from launcher.config.keys import INSTANTIATE_KEYS
from launcher.config.schema import OPTIONS
from launcher.config.schema.root import NAMED, Config
from trainers.schema.base import Component, Section, Setting, members_of

_FILLED_IN_LATER = {"type": "string", "pattern": r"\$\{|^\?\?\?$"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def run(args: argparse.Namespace) -> int:
    header = {"$schema": "http://json-schema.org/draft-07/schema#", "title": "launcher config"}
    print(json.dumps(header | _section(Config, is_closed=False), indent=1))
    return 0


def _section(cls: type[Section], is_closed: bool = True) -> dict[str, Any]:
    properties = {name: _member(name, member) for name, member in members_of(cls).items()}
    if issubclass(cls, Component):
        properties |= {key: {} for key in INSTANTIATE_KEYS}
    return {"type": "object", "properties": properties, "additionalProperties": not is_closed}


def _member(name: str, member: Setting | type[Section]) -> dict[str, Any]:
    if isinstance(member, Setting):
        return {"description": member.help, "anyOf": [member.type.json_schema, _FILLED_IN_LATER]}
    if name == "groups":
        group = _section(NAMED["optimizer.groups"], is_closed=False)
        return {"type": "object", "additionalProperties": {"anyOf": [group, {"const": None}]}}
    if name in NAMED:
        shipped = {option: _section(cls) for option, cls in OPTIONS.get(name, {}).items()}
        return {"type": "object", "properties": shipped}
    return _group(name, member) if issubclass(member, Component) else _section(member)


def _group(group: str, base: type[Section]) -> dict[str, Any]:
    """The `_target_` decides on the keys. A recipe has none, and may set those of any option."""
    cases, of_any = [], dict[str, list[Any]]()
    for name, cls in OPTIONS[group].items():
        target = option_defaults(group, name)["_target_"]
        schema = _section(cls, is_closed=target.startswith("trainers."))
        has_target = {"required": ["_target_"], "properties": {"_target_": {"const": target}}}
        cases.append({"if": has_target, "then": schema})
        for key, declared in schema["properties"].items():
            of_any[key] = [*(x for x in of_any.get(key, []) if x != declared), declared]
    any_option = {key: x[0] if len(x) == 1 else {"anyOf": x} for key, x in of_any.items()}
    cases.append({"if": {"required": ["_target_"]}, "else": {"properties": any_option}})
    return _section(base, is_closed=False) | {"allOf": cases}
