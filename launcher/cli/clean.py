"""`launcher clean`: removes the checkpoints that finished and pruned runs no longer need."""

import argparse
import sys

from launcher.cli.parser import path_argument
from launcher.results.cells import printable
from launcher.results.rows import rows_below
from trainers.errors import InputError, in_units


def define_clean(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dir", type=path_argument, metavar="DIR", help="Any folder with runs.")
    parser.add_argument("--dry-run", action="store_true", help="Only list what would be removed.")
    parser.set_defaults(handler=_clean)


def _clean(args: argparse.Namespace) -> int:
    rows = rows_below(args.dir)
    from launcher.results.cleaning import paths_in_use, plan_cleaning  # imports torch

    used, root = paths_in_use(rows), args.dir.resolve()
    verb, count, size = "Would remove" if args.dry_run else "Removed", 0, 0
    for row in rows:
        if not row.dir.resolve().is_relative_to(root):
            _note(f"{row.dir} is left as it is, since a link leads to it.")
            continue
        try:
            plan = plan_cleaning(row, used)
            freed = plan.size
            if plan.folders and not args.dry_run:
                plan.carry_out()
        except (InputError, OSError) as error:
            _note(f"{row.dir} was not cleaned. {error}")
            continue
        for note in plan.notes:
            _note(f"{row.dir}: {note}")
        for folder in plan.folders:
            print(printable(str(folder)))
        count, size = count + len(plan.folders), size + freed
    print(f"{verb} {count} checkpoint(s), with {in_units(size)}.")
    return 0


def _note(text: str) -> None:
    print(printable(f"note: {text}"), file=sys.stderr)
