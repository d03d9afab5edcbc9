"""`launcher resume`: continue a run or a sweep from its saved settings."""

import argparse
from pathlib import Path

from launcher.cli import show
from launcher.cli.train import train
from launcher.config.overrides import key_of, quoted
from launcher.errors import ConfigError
from launcher.runs.folder import RunFolder
from launcher.source import Source

add_arguments = show.add_arguments


def run(args: argparse.Namespace) -> int:
    if args.help:
        return int(not show.show_if_asked(args, Source(args.config_dir).composer(), []))
    if not args.overrides or args.saved or args.multirun:
        raise ConfigError("resume: name one run or sweep, as in: launcher resume DIR")
    folder, overrides = Path(args.overrides[0]).expanduser().absolute(), args.overrides[1:]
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
    return train(composer, overrides, f"output_dir={quoted(str(folder))}", junit=args.junit)
