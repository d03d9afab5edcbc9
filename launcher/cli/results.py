"""`launcher runs`, `diff` and `report`, which only read the folders of runs."""

import argparse
import os
import sys
from pathlib import Path

from launcher.cli.parser import path_argument
from launcher.errors import ConfigError
from launcher.results.cells import printable
from launcher.results.diff import print_diff
from launcher.results.filters import check_averaged_keys, matching_metrics, matching_rows
from launcher.results.rows import RunRow, read_row, rows_below
from launcher.results.table import csv_text, json_text, markup_text, print_table
from launcher.runs.folder import RunFolder
from launcher.runs.outputs import check_output, writing
from launcher.runs.sources import resolve_source
from trainers.system.atomic_write import replace_file

_FORMS = {
    "json": "Print each run.json, with its folder.",
    "csv": "Print a line for each run, with all metrics at full precision.",
    "markdown": "Print the table in Markdown.",
    "latex": "Print the table in LaTeX, for the package booktabs.",
}


def define_runs(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    text = (
        "Folders with runs, and filters such as optimizer.lr=1e-3, seed=0,1 or status=failed. "
        "A run must pass every filter."
    )
    add("words", nargs="+", metavar="DIR|KEY=VALUE", help=text)
    text = "Show this metric, or those that match a glob such as 'test/*'. You may give several."
    add("--metric", action="append", default=[], metavar="NAME", help=text)
    text = (
        "Average over this key, in place of seed and dataset.fold. You may give several. With "
        "this, --csv, --markdown and --latex print the means, and not the runs."
    )
    add("--mean-over", action="append", default=[], metavar="KEY", help=text)
    forms = parser.add_mutually_exclusive_group()
    for form, text in _FORMS.items():
        forms.add_argument(f"--{form}", action="store_const", dest="form", const=form, help=text)
    parser.set_defaults(handler=_list_runs)


def _list_runs(args: argparse.Namespace) -> int:
    # Hydra may put overrides into a folder's name.
    filters = [word for word in args.words if "=" in word and not os.path.isdir(word)]
    try:
        folders = [path_argument(word) for word in args.words if word not in filters]
    except argparse.ArgumentTypeError as error:
        raise ConfigError(f"runs: {error}.") from error
    if not folders:
        raise ConfigError("runs: name a folder, as in: launcher runs outputs optimizer=sgd")
    if args.form == "json" and (args.metric or args.mean_over):
        raise ConfigError("--json prints whole records. With --metric or --mean-over, use --csv.")
    every = rows_below(*folders)
    rows, metrics = matching_rows(every, filters), matching_metrics(every, args.metric)
    over = [key for keys in args.mean_over for key in keys.split(",")]
    check_averaged_keys(every, over)

    if args.form == "json":
        sys.stdout.write(json_text(rows))
    elif args.form == "csv":
        sys.stdout.write(csv_text(rows, metrics, over))
    elif args.form:
        sys.stdout.write(markup_text(rows, args.form, metrics, over))
    else:
        print_table(rows, metrics, over)
    if not rows:
        print(printable(f"None of the {len(every)} runs has {' '.join(filters)}."), file=sys.stderr)
    if over or any(not text.startswith("status=") for text in filters):
        for row in (row for row in every if not row.config):
            note = f"note: {row.dir} is in no mean, and matches no setting. {row.record['error']}"
            print(printable(note), file=sys.stderr)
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
