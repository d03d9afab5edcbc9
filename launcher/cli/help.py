"""`--help`: the commands, each group's options, and each key with its value."""

from collections.abc import Iterator

from launcher.cli.parser import COMMANDS
from launcher.config.keys import declaration
from launcher.config.schema import GROUPS
from launcher.config.search_path import FolderSource, SearchPath
from launcher.config.tree import Tree, leaves, show

_FORMS = {
    "[OVERRIDES]": "Train one run.",
    "-m [OVERRIDES]": "Train a sweep.",
    **{f"{name} {arguments}": purpose for name, (arguments, purpose) in COMMANDS.items()},
}
USAGE = "\n       ".join(f"launcher {form:<29} {purpose}" for form, purpose in _FORMS.items())
_INTRODUCTION = """\
An override is GROUP=OPTION or KEY=VALUE, as in: launcher optimizer=adamw optimizer.lr=1e-3
A duration is written as 500steps, 20epochs, 1e6samples or 10%. An interval may also be 30min."""


def help_text(usage: str, search_path: SearchPath, config: Tree) -> str:
    return "\n".join([usage, _INTRODUCTION, "", *_groups(search_path), *_keys(config)])


def _groups(search_path: SearchPath) -> Iterator[str]:
    for group in sorted(search_path.groups(), key=lambda name: (*GROUPS, name).index(name)):
        yield f"{group}="
        for option in search_path.options(group):
            yield f"  {option:<14} {_purpose(search_path, f'{group}/{option}')}".rstrip()


def _purpose(search_path: SearchPath, config_path: str) -> str:
    """The comment that opens the file."""
    source = search_path.source_of(config_path)
    file = source.find(config_path) if isinstance(source, FolderSource) else None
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
        setting = declaration(config, key)
        yield f"  {f'{key}={show(value)}':<34} {setting.help if setting else ''}".rstrip()
