"""Hydra's flags, and those that only show something: --help, --cfg and --info."""

import argparse
from collections.abc import Iterator
from importlib import metadata

from launcher.cli.parser import COMMANDS, add_config_dir, path_argument
from launcher.config.choices import for_hydra, with_needed_plus
from launcher.config.compose import Composer
from launcher.config.freeze import refer_to_copied_variables
from launcher.config.hidden import HiddenValues
from launcher.config.keys import declaration
from launcher.config.overrides import Override
from launcher.config.schema import GROUPS
from launcher.config.search_path import FolderSource, SearchPath
from launcher.config.tree import Tree, leaves, select, show, to_tree, to_yaml, without_meta
from launcher.errors import ConfigError
from launcher.source import Source

_TOPICS = ("all", "config", "defaults", "defaults-tree", "plugins", "searchpath")
_FORMS = {
    "[OVERRIDES]": "Train one run.",
    "-m [OVERRIDES]": "Train a sweep.",
    **{f"{name} {each.arguments}": each.purpose for name, each in COMMANDS.items()},
}
USAGE = "\n       ".join(f"launcher {form:<29} {purpose}" for form, purpose in _FORMS.items())
_INTRODUCTION = """\
An override is GROUP=OPTION or KEY=VALUE, as in: launcher optimizer=adamw optimizer.lr=1e-3
A duration is written as 500steps, 20epochs, 1e6samples or 10%. An interval may also be 30min."""


def add_flags(parser: argparse.ArgumentParser) -> None:
    """Add the overrides and Hydra's flags, which training, `resume` and `check` all take."""
    parser.usage = USAGE
    add = parser.add_argument
    add("overrides", nargs="*", help=argparse.SUPPRESS)
    add("-h", "--help", action="store_true", help="Show this text, for the chosen options.")
    add("-m", "--multirun", action="store_true", help="Sweep over a,b or range(…) or glob(*).")
    text = "Also write each job's verdict as JUnit XML, for CI."
    add("--junit", type=path_argument, metavar="FILE", help=text)
    add("--version", action="store_true", help="Print the version.")
    add("--from", dest="saved", metavar="FILE", help="Start from a saved config, YAML or JSON.")
    add_config_dir(parser)
    add("-cn", "--config-name", metavar="NAME", help="Your own primary config.")
    add("-c", "--cfg", choices=("job", "hydra", "all"), help="Print the resolved config.")
    add("-p", "--package", metavar="KEY", help="With --cfg, print only this part.")
    add("--resolve", action="store_true", help=argparse.SUPPRESS)  # --cfg always resolves
    topics = f"Print Hydra's view. The topics are {', '.join(_TOPICS)}."
    add("-i", "--info", nargs="?", const="all", metavar="TOPIC", help=topics)
    completion = 'For tab completion, run: eval "$(launcher -sc install=bash)"'
    add("-sc", "--shell-completion", action="store_true", help=completion)


def source_of(args: argparse.Namespace) -> Source:
    """Return where the flags say that the config comes from."""
    if args.info and "=" in args.info:  # an override that follows a bare --info
        args.overrides, args.info = [*args.overrides, args.info], "all"
    return Source(args.config_dir, args.config_name, args.saved)


def show_if_asked(args: argparse.Namespace, composer: Composer, overrides: list[str]) -> bool:
    """Answer a flag that only shows something, such as --cfg. Return whether there was one."""
    if args.info not in (None, *_TOPICS):
        args.parser.error(f"--info takes one of {', '.join(_TOPICS)}")
    if args.multirun and (args.cfg or args.info):
        args.parser.error("-m doesn't go with --cfg or --info; launcher check lists a sweep's jobs")
    if args.junit and (args.cfg or args.info):
        args.parser.error("--junit doesn't go with --cfg or --info")
    if (args.package or args.resolve) and not (args.cfg or args.help):
        args.parser.error("--package and --resolve go with --cfg")
    if args.version:
        print(f"launcher {metadata.version('launcher')}")
    elif args.help:
        config = composer.finish(composer.draft(overrides, skip_missing=True), complete=False)
        print(help_text(args.parser.format_help(), composer.search_path, config))
    elif args.shell_completion:
        try:
            composer.search_path.run_main(composer.root, ["--shell-completion", *overrides])
        except ConfigError as error:
            raise ConfigError('-sc: use eval "$(launcher -sc install=bash)".') from error
    elif args.cfg or args.info:
        _show_config(args, composer, overrides)
    else:
        return False
    return True


def _show_config(args: argparse.Namespace, composer: Composer, overrides: list[str]) -> None:
    draft = composer.draft(overrides)
    refer_to_copied_variables(draft.config)
    hydra = {"hydra": to_tree(draft.config.hydra)}
    if args.cfg in ("hydra", "all"):
        HiddenValues(draft.config, draft.meta).move_secrets(hydra)
    config = without_meta(composer.finish(draft, complete=False, to_show=True))
    composer.print_notes()
    typed = [o for o in map(Override.parse, overrides) if composer.is_choice(o)]
    topics = [] if args.info in (None, "config") else [args.info]
    if args.info == "all":
        topics = ["plugins", "searchpath", "defaults-tree", "defaults"]
    for topic in topics:
        choices = for_hydra(with_needed_plus(composer.search_path, composer.root, typed))
        composer.search_path.run_main(composer.root, ["--info", topic, *choices])
    if args.cfg or args.info in ("all", "config"):
        config = {"hydra": hydra, "all": hydra | config}.get(args.cfg, config)
        node = config if args.package in (None, "_global_") else select(config, args.package, ...)
        if node is ...:
            raise ConfigError(f"--package: the config has no {args.package}.")
        print(to_yaml(node) if isinstance(node, dict) else show(node) + "\n", end="")


def help_text(usage: str, search_path: SearchPath, config: Tree) -> str:
    """Return the text of `--help`: the commands, each group's options, and each key's value."""
    return "\n".join([usage, _INTRODUCTION, "", *_groups(search_path), *_keys(config)])


def _groups(search_path: SearchPath) -> Iterator[str]:
    for group in sorted(search_path.groups(), key=lambda name: (*GROUPS, name).index(name)):
        yield f"{group}="
        for option in search_path.options(group):
            yield f"  {option:<14} {_purpose(search_path, f'{group}/{option}')}".rstrip()


def _purpose(search_path: SearchPath, config_path: str) -> str:
    """Return the comment that opens an option's file."""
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
        previous = section
        section = key.partition(".")[0] if "." in key else ""
        if section != previous:
            yield ""
        setting = declaration(config, key)
        yield f"  {f'{key}={show(value)}':<34} {setting.help if setting else ''}".rstrip()
