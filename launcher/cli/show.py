"""Hydra's flags, and those among them that show something and run nothing."""

import argparse
from importlib import metadata

from launcher.cli.help import USAGE, help_text
from launcher.cli.parser import add_config_dir, path_argument
from launcher.config.choices import for_hydra, with_needed_plus
from launcher.config.compose import Composer
from launcher.config.freeze import refer_to_copied_variables
from launcher.config.hidden import HiddenValues
from launcher.config.overrides import Override
from launcher.config.tree import select, show, to_tree, to_yaml, without_meta
from launcher.errors import ConfigError
from launcher.source import Source

_TOPICS = ("all", "config", "defaults", "defaults-tree", "plugins", "searchpath")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage, add = USAGE, parser.add_argument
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
    if args.info and "=" in args.info:  # an override that follows a bare --info
        args.overrides, args.info = [*args.overrides, args.info], "all"
    return Source(args.config_dir, args.config_name, args.saved)


def show_if_asked(args: argparse.Namespace, composer: Composer, overrides: list[str]) -> bool:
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
    topics = ["plugins", "searchpath", "defaults-tree", "defaults"] if args.info == "all" else []
    for topic in topics or {args.info} - {None, "config"}:
        choices = for_hydra(with_needed_plus(composer.search_path, composer.root, typed))
        composer.search_path.run_main(composer.root, ["--info", topic, *choices])
    if args.cfg or args.info in ("all", "config"):
        config = {"hydra": hydra, "all": hydra | config}.get(args.cfg, config)
        node = config if args.package in (None, "_global_") else select(config, args.package, ...)
        if node is ...:
            raise ConfigError(f"--package: the config has no {args.package}.")
        print(to_yaml(node) if isinstance(node, dict) else show(node) + "\n", end="")
