"""`launcher` with no command: train one run, or with -m a sweep."""

import argparse
import os
from pathlib import Path

from launcher.cli import show
from launcher.config.compose import Composer
from launcher.config.tree import unescape
from launcher.errors import ConfigError
from launcher.execution.launch import launch, report, torchrun_sizes
from launcher.results.junit import check_junit_path, write_junit
from launcher.sweeps.matrix import asks_for_sweep

add_arguments = show.add_arguments


def run(args: argparse.Namespace) -> int:
    source, overrides = show.source_of(args), args.overrides
    composer = source.composer(overrides)
    if show.show_if_asked(args, composer, overrides):
        return 0
    if args.multirun or asks_for_sweep(composer, overrides):
        from launcher.sweeps.command import sweep

        return sweep(source, composer, overrides, args.junit)
    return train(composer, overrides, junit=args.junit)


def train(composer: Composer, overrides: list[str], *implied: str, junit: Path | None) -> int:
    sizes = [f"trainer.{name}={size}" for name, size in torchrun_sizes().items()]
    config = composer.compose([*sizes, *implied, *overrides])
    if idle := [text for text in overrides if text.startswith("sweep.")]:
        raise ConfigError(f"{idle[0]}: this is for sweeps. Add -m.")
    composer.print_notes()
    check_junit_path(junit, [config], unescape(config["output_dir"] or ""))
    outcome = launch(config, overrides)
    code = report(outcome)
    if os.environ.get("RANK", "0") == "0":
        write_junit(junit, "launcher", [(config["name"], outcome)])
    return code
