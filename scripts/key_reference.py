"""Prints docs/keys.md, from the schema and the defaults in conf/."""

import re
from collections.abc import Callable, Iterator

from launcher.config.built_in import option_defaults
from launcher.config.compose import Composer
from launcher.config.schema import OPTIONS, option_key
from launcher.config.schema.root import Config, Scheduler
from launcher.config.tree import REQUIRED, Tree, has, select, show
from trainers.schema.base import Setting, settings_of

_TOP = """\
# Keys

<!-- Written by `make docs`, from launcher/config/schema and conf/. -->

A key of a group exists only under the options that are named with its default. A task or a recipe
may set another value: `launcher --help`, with your overrides, shows those in force.
See also [parameter groups](optimizers.md#parameter-groups) and [callbacks](callbacks.md).

A [resume](runs.md#stopping-and-continuing) may change only the keys that are listed below a table.
It must keep the global batch. It may also change `eval.every`, unless evaluations are counted.
"""

_RESUME = {
    "free": "A resume may change {}.",
    "inexact": "A resume may change {}, but is then not exact.",
    "data": "If the data has moved, a resume may change {}.",
}


def page() -> str:
    lines = [_TOP]
    for section, rows in _sections():
        lines += [f"## {section}\n", "| Key | Meaning | Default |", "|---|---|---|"]
        everyone = {name for defaults in rows.values() for name in defaults}
        for (key, meaning, _), defaults in sorted(rows.items(), key=_order(rows)):
            lines.append(f"| `{key}` | {meaning} | {_defaults(defaults, everyone)} |")
        lines.append("")
        for resume, sentence in _RESUME.items():
            if keys := dict.fromkeys(f"`{key}`" for key, _, kind in rows if kind == resume):
                lines.append(
                    sentence.format("all of these" if len(keys) == len(rows) else ", ".join(keys))
                )
        lines += [""] * bool(lines[-1])
    return "\n".join(lines)


def _meaning(setting: Setting) -> str:
    """With its choices or its upper limit. The default shows the type of the others."""
    is_limited = re.search("enum|[mM]aximum", str(setting.type.json_schema))
    if is_limited:
        return f"{setting.help} It takes {setting.type.expected}."
    return setting.help


_Rows = dict[tuple[str, str, str], Tree]  # each option's default, for each declaration


def _sections() -> Iterator[tuple[str, _Rows]]:
    composer, sections = Composer(), dict[str, _Rows]()

    def add(key: str, setting: Setting, option: str, default: object) -> None:
        rows = sections.setdefault(key.partition(".")[0] if "." in key else "The run", {})
        row = (key, _meaning(setting), setting.resume)
        rows.setdefault(row, {})[option] = default

    for task in OPTIONS["task"]:
        config = composer.compose([f"task={task}"], complete=False)
        for key, setting in settings_of(Config):
            if key.partition(".")[0] not in OPTIONS and has(config, key):
                add(key, setting, task, select(config, key))
    for group in sorted(OPTIONS):
        for name, cls in OPTIONS[group].items():
            for key, setting in settings_of(cls):
                default = select(option_defaults(group, name), key)
                add(f"{option_key(group, name)}.{key}", setting, name, default)
    for key, setting in settings_of(Scheduler):
        add(f"scheduler.{key}", setting, "custom", option_defaults("scheduler", "custom")[key])
    return iter(sections.items())


def _order(rows: _Rows) -> Callable[[tuple[tuple[str, ...], Tree]], int]:
    keys = [row[0] for row in rows]
    return lambda item: keys.index(item[0][0])


def _defaults(by_option: Tree, everyone: set[str]) -> str:
    options: dict[str, list[str]] = {}
    for name, value in by_option.items():
        options.setdefault("required" if value == REQUIRED else f"`{show(value)}`", []).append(name)
    is_shared = len(everyone) > 1 and list(map(set, options.values())) == [everyone]
    return "; ".join(
        x if is_shared else f"{x} ({', '.join(names)})" for x, names in options.items()
    )


if __name__ == "__main__":
    print(page(), end="")
