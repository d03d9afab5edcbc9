"""`--help`: the commands, each group's options, and each key with its value."""

from collections.abc import Iterator

from launcher.config.kinds import show
from launcher.config.library import Library
from launcher.config.schema import KEYS, PARTS
from launcher.config.tree import Tree, leaves

_INTRODUCTION = """\
Overrides are GROUP=OPTION or KEY=VALUE, as in: launcher optimizer=adamw optimizer.lr=1e-3
A duration is 500steps, 20epochs, 1e6samples or 10%; an interval may also be 30min."""


def help_text(usage: str, library: Library, config: Tree) -> str:
    return "\n".join([usage, _INTRODUCTION, "", *_groups(library), *_keys(config)])


def _groups(library: Library) -> Iterator[str]:
    order = {name: position for position, name in enumerate(PARTS)}
    for group in sorted(library.groups, key=lambda name: order.get(name, len(order))):
        yield f"{group}="
        for option in library.options(group):
            yield f"  {option:<14} {_purpose(library, f'{group}/{option}')}".rstrip()


def _purpose(library: Library, config_path: str) -> str:
    """The comment that opens the file."""
    file = library.file(config_path)
    lines = file.read_text(encoding="utf-8-sig", errors="replace").splitlines() if file else []
    first = next((line for line in lines if "@package" not in line), "")
    return first.lstrip("# ") if first.startswith("#") else ""


def _keys(config: Tree) -> Iterator[str]:
    yield "\nKeys, with their values under the chosen options:"
    section = ""
    for key, value in leaves(config):
        if key.endswith("._target_"):
            continue
        if section != (section := key.partition(".")[0] if "." in key else ""):
            yield ""
        yield f"  {f'{key}={show(value)}':<34} {KEYS[key].meaning if key in KEYS else ''}".rstrip()
