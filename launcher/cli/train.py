"""`launcher` with no command, which trains one run or a sweep, and `launcher resume`."""

import argparse
from pathlib import Path

from launcher.cli import show
from launcher.config.compose import Composer
from launcher.config.overrides import Override, key_of, quoted
from launcher.config.schema.root import why_not_local
from launcher.config.tree import unescape
from launcher.errors import ConfigError
from launcher.execution.launch import launch, torchrun_sizes
from launcher.results.outcomes import (
    check_junit_path,
    is_main_rank,
    print_training_outcome,
    write_junit,
)
from launcher.runs.folder import RunFolder
from launcher.runs.remote import RemoteFolder, is_remote
from launcher.source import Source
from launcher.sweeps.matrix import asks_for_sweep


def define_train(parser: argparse.ArgumentParser) -> None:
    show.add_flags(parser)
    parser.set_defaults(handler=_train_or_sweep)


def _train_or_sweep(args: argparse.Namespace) -> int:
    source, overrides = show.source_of(args), args.overrides
    composer = source.composer(overrides)
    if show.show_if_asked(args, composer, overrides):
        return 0
    if args.multirun or asks_for_sweep(composer, overrides):
        from launcher.sweeps.command import sweep

        return sweep(source, composer, overrides, args.junit)
    return _train(composer, overrides, junit=args.junit)


def _train(composer: Composer, overrides: list[str], *implied: str, junit: Path | None) -> int:
    """Train one run. The `implied` overrides are the command's own, and are not recorded."""
    sizes = [f"trainer.{name}={size}" for name, size in torchrun_sizes().items()]
    config = composer.compose([*sizes, *implied, *overrides])
    for text in overrides:
        if key_of(text).startswith("sweep."):
            raise ConfigError(f"{text}: this is for sweeps. Add -m.")
    composer.print_notes()
    check_junit_path(junit, [config], unescape(config["output_dir"] or ""))
    outcome = launch(config, overrides)
    exit_code = print_training_outcome(outcome, config)
    if is_main_rank():
        write_junit(junit, "launcher", [(config["name"], outcome)])
    return exit_code


def define_resume(parser: argparse.ArgumentParser) -> None:
    show.add_flags(parser)
    parser.set_defaults(handler=_resume)


def _resume(args: argparse.Namespace) -> int:
    if args.help:
        show.show_if_asked(args, Source(args.config_dir).composer(), [])
        return 0
    if not args.overrides or args.saved or args.multirun:
        raise ConfigError("resume: name one run or sweep, as in: launcher resume DIR")
    source, *overrides = args.overrides
    if is_remote(source):
        folder, overrides = _fetch(RemoteFolder(source), overrides)
    else:
        folder = Path(source).expanduser().absolute()
    if any(key_of(text) in ("output_dir", "hydra.run.dir") for text in overrides):
        raise ConfigError("output_dir: resume stays in the run's folder. To leave, use fork_from=.")
    if (folder / "sweep.json").is_file():
        if args.cfg or args.info or args.shell_completion:
            raise ConfigError(f"resume: {folder} is a sweep. To see a config, name a job's folder.")
        from launcher.sweeps.command import resume_sweep

        return resume_sweep(folder, overrides, args.config_dir, args.junit)
    saved = RunFolder.existing(folder).read_config()
    composer = Source(args.config_dir).composer(overrides, saved)
    if show.show_if_asked(args, composer, overrides):
        return 0
    return _train(composer, overrides, f"output_dir={quoted(str(folder))}", junit=args.junit)


def _fetch(remote: RemoteFolder, overrides: list[str]) -> tuple[Path, list[str]]:
    """Fetch the run or the sweep at a URL. Return its folder, and the overrides to resume it with.

    `output_dir` among the given overrides says where to put it.
    """
    from launcher.runs.remote_copy import default_folder, fetch_any

    folder = default_folder(remote)
    for text in (text for text in overrides if key_of(text) == "output_dir"):
        named = str(Override.parse(text).verbatim_value(is_list=False))
        if problems := list(why_not_local("output_dir", named)):
            raise ConfigError(*problems)
        folder = Path(named).expanduser().absolute()
    fetch_any(remote, folder)
    others = [text for text in overrides if key_of(text) != "output_dir"]
    return folder, [f"remote_dir={quoted(remote.url)}", *others]
