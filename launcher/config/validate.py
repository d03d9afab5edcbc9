"""Checks a frozen config against the schema, and collects every mistake."""

import os
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any

from launcher.config.built_in import built_in_option, components
from launcher.config.keys import (
    INSTANTIATE_KEYS,
    ROOT,
    SectionSchema,
    declaration,
    explain_unknown,
    member_schema,
    similar_name,
)
from launcher.config.schema import COMPONENTS, GROUPS, OPTIONS, task_schemas
from launcher.config.schema.root import NAMED
from launcher.config.tree import META, REQUIRED, Tree, has, leaves, select, show, unescape
from launcher.errors import ConfigError
from launcher.extras import require_extra
from trainers.errors import nearest
from trainers.schema.base import (
    Component,
    Section,
    Setting,
    Unavailable,
    members_of,
    rules_of,
)

_NULLABLE = NAMED.keys() - {"tracker"}


def required(key: str) -> str:
    """Return the message for a key whose value is still `???`."""
    return f"{key}: a value is required. Add {key}=…"


class SchemaCheck:
    """Checks a config when it is constructed, and converts the values to their types in place.

    The keys in `skipped` have been reported already.
    """

    def __init__(self, config: Tree, skipped: Collection[str] = ()) -> None:
        self._config, self._skipped = config, skipped
        self._sections: list[Section] = []
        #: What is wrong, by key.
        self.problems: dict[str, str] = {}
        #: A message for each value or option that must still be given before a job can run.
        self.incomplete: list[str] = []
        root = self._check_section(ROOT, config, "")
        #: The rules that valid values break together.
        self.conflicts = list(self._options_unfit_for_task())
        for section in self._sections:
            for rule in rules_of(type(section)):
                with suppress(Unavailable):
                    self.conflicts.extend(rule(section, root))
        for group in COMPONENTS:
            if group not in config and group not in ("head", "loss"):
                self.incomplete.append(f"{group}: none is chosen. Add {group}=NAME.")

    def _check_section(self, schema: SectionSchema, values: Tree, prefix: str) -> Section:
        """Return an instance of the section with its valid values, for the rules to read."""
        section = schema.cls()
        self._sections.append(section)
        if issubclass(schema.cls, Component):
            vars(section)["_target_"] = values["_target_"]
        for name, value in values.items():
            key = f"{prefix}{name}"
            # null turns off one callback or parameter group, or all of them.
            is_off = value is None and (key in _NULLABLE or prefix[:-1] in _NULLABLE)
            if key == META or key in self._skipped or is_off:
                continue
            member = member_schema(self._config, schema, key) if "." not in str(name) else None
            if isinstance(member, Setting):
                self._check_setting(section, member, values, key)
            elif member and self._check_is_mapping(member, key, value):
                setattr(section, name, self._check_section(member, value, f"{key}."))
            elif not member:
                self._check_undeclared(schema, key, str(name), value)
        return section

    def _check_setting(self, section: Section, setting: Setting, values: Tree, key: str) -> None:
        name, expected = key.rpartition(".")[2], setting.type.expected
        value = values[name]
        if value == REQUIRED:
            self.incomplete.append(required(key))
            return
        try:
            values[name] = setting.type.convert(value)
            setattr(section, name, values[name])
        except ValueError:
            close = nearest(str(value), expected.replace(",", "").split(" or "), 0.7)
            hint = f" Did you mean {close}?" if close else ""
            self.problems[key] = f"{key}: expected {expected}, got {show(value)}.{hint}"

    def _check_is_mapping(self, schema: SectionSchema, key: str, value: Any) -> bool:
        is_built = issubclass(schema.cls, Component)
        if isinstance(value, dict) and (not is_built or isinstance(value.get("_target_"), str)):
            return True
        group = key.partition(".")[0]
        message = f"{key}: expected settings with a _target_, got {show(value)}."
        if group in GROUPS:
            message += f" Choose an option with {group}=NAME, or in a defaults list."
        if key.startswith("optimizer.groups"):
            example = "optimizer.groups.NAME={params:[layer1],lr:1e-4}"
            self.problems[key] = f"{key}: expected settings, as in {example}, got {show(value)}."
        elif isinstance(value, dict) and key in value:
            self.problems[key] = _needs_header(key, key)
        elif isinstance(value, dict) or value == REQUIRED:
            self.incomplete.append(message if is_built else required(key))
        else:
            self.problems[key] = message if is_built else explain_unknown(self._config, key)
        return False

    def _check_undeclared(self, schema: SectionSchema, key: str, name: str, value: Any) -> None:
        ours = list(members_of(schema.cls))
        if schema is ROOT:
            inner = value if isinstance(value, dict) else {}
            is_search = has(inner, "sweep.trials") or has(inner, "hydra.sweeper")
            if is_search or (name == "experiment" and inner.keys() & set(ours)):
                self.problems[key] = _needs_header(f"{key}.{next(iter(value))}", key)
                return
            close = similar_name(name, ours)
            if close and name not in select(self._config, f"{META}.own", ()):
                self.problems[key] = f"{key}: no such key. Did you mean {close}?"
            return
        is_built = issubclass(schema.cls, Component)
        is_known_class = any(schema.cls in options.values() for options in OPTIONS.values())
        is_for_hydra = is_built and name in INSTANTIATE_KEYS
        is_typo = is_known_class and similar_name(name, ours)
        if not is_for_hydra and (schema.is_closed or is_typo):
            self.problems[key] = explain_unknown(self._config, key)
        self.incomplete += [required(k) for k, x in leaves({key: value}) if x == REQUIRED]

    def _options_unfit_for_task(self) -> Iterator[str]:
        tasks = task_schemas()
        task = built_in_option("task", self._config.get("task"))
        if not task:
            return
        for group in ("dataset", "model"):
            option = built_in_option(group, self._config.get(group))
            fitting = tasks[task].fitting(group)
            if option and option not in fitting:
                others = [name for name, cls in tasks.items() if option in cls.fitting(group)]
                yield (
                    f"{group}={option} doesn't fit task={task}, which takes {', '.join(fitting)}. "
                    f"For {option}, add task={' or '.join(others)}."
                )


def _needs_header(key: str, group: str) -> str:
    return f"{key}: no such key. Begin the {group}'s file with the line # @package _global_"


def missing_files(config: Tree, keys: Collection[str]) -> Iterator[str]:
    """Yield a message for each of these keys whose file or folder is not there."""
    for key in keys:
        setting = declaration(config, key)
        if not setting or not setting.exists:
            continue
        value = select(config, key)
        for text in value if isinstance(value, list) else [value]:
            if text in (None, REQUIRED) or "://" in text or "${" in text.replace("\\${", ""):
                continue
            path = unescape(text)
            if not os.path.exists(path):
                yield f"{key}: {path} does not exist.{_similar_path(path)}"
            elif setting.exists not in ("either", "folder" if os.path.isdir(path) else "file"):
                yield f"{key}: expected a {setting.exists}, and {path} isn't one."


def _similar_path(path: str) -> str:
    folder, name = os.path.split(path)
    with suppress(OSError):
        if close := nearest(name, os.listdir(folder), cutoff=0.75):
            return f" Did you mean {os.path.join(folder, close)}?"
    return ""


def missing_extras(config: Tree) -> Iterator[str]:
    """Yield a message for each chosen option whose optional libraries are not installed."""
    for _, group, node in components(config):
        name = built_in_option(group, node)
        cls = OPTIONS[group].get(name or "", Component)
        try:
            if issubclass(cls, Component) and cls.extra:
                require_extra(f"{group}={name}", cls.extra)
        except ConfigError as error:
            yield str(error)
