"""`launcher diff`: compare two runs."""

import argparse
from pathlib import Path

from launcher.cli.parser import path_argument
from launcher.errors import ConfigError
from launcher.results.rows import Row, read_row
from launcher.results.table import print_diff
from launcher.runs.folder import RunFolder


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", type=path_argument, nargs=2, metavar="RUN", help="A run's folder.")


def run(args: argparse.Namespace) -> int:
    print_diff(*map(_whole_run, args.runs))
    return 0


def _whole_run(folder: Path) -> Row:
    row = read_row(RunFolder.existing(folder).path)
    if row.record["status"] == "damaged":
        raise ConfigError(f"{folder}: {row.record['error']}")
    if not row.config:
        raise ConfigError(f"{folder / 'config.yaml'} is missing or damaged. Restore it to compare.")
    return row
