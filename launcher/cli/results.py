"""`launcher runs`, `diff` and `report`, which only read the folders of runs."""

import argparse
import sys
from pathlib import Path

from launcher.cli.parser import path_argument
from launcher.errors import ConfigError
from launcher.results.cells import printable
from launcher.results.rows import RunRow, read_row, rows_below
from launcher.results.table import csv_text, json_text, print_diff, print_table
from launcher.runs.folder import RunFolder
from launcher.runs.outputs import check_output, writing
from launcher.runs.sources import resolve_source
from trainers.system.atomic_write import replace_file


def define_runs(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dir", type=path_argument, metavar="DIR", help="Any folder with runs.")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="Print each run.json, with its folder.")
    form.add_argument("--csv", action="store_true", help="Print a line per run, with all metrics.")
    parser.set_defaults(handler=_list_runs)


def _list_runs(args: argparse.Namespace) -> int:
    rows = rows_below(args.dir)
    if args.json or args.csv:
        sys.stdout.write(json_text(rows) if args.json else csv_text(rows))
    else:
        print_table(rows)
    return 0


def define_diff(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", type=path_argument, nargs=2, metavar="RUN", help="A run's folder.")
    parser.set_defaults(handler=_diff)


def _diff(args: argparse.Namespace) -> int:
    print_diff(*map(_read_undamaged_run, args.runs))
    return 0


def _read_undamaged_run(folder: Path) -> RunRow:
    row = read_row(RunFolder.existing(resolve_source(folder)).path)
    if row.record["status"] == "damaged":
        raise ConfigError(f"{folder}: {row.record['error']}")
    if not row.config:
        raise ConfigError(f"{folder / 'config.yaml'} is missing or damaged. Restore it to compare.")
    return row


def define_report(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("dir", type=path_argument, metavar="DIR", help="Any folder with runs.")
    add("--out", type=path_argument, required=True, metavar="FILE.html", help="The page to write.")
    parser.set_defaults(handler=_write_report)


def _write_report(args: argparse.Namespace) -> int:
    from launcher.results.report import report_html  # imports NumPy and Jinja

    if args.out.suffix.lower() not in (".html", ".htm"):
        raise ConfigError(f"--out: {args.out} would be a web page. Give it a name ending in .html.")
    check_output("--out", args.out, [args.dir])
    page = report_html(args.dir.name, rows_below(args.dir)).encode()
    with writing("--out", args.out):
        replace_file(args.out, page)
    print(printable(str(args.out)))
    return 0
