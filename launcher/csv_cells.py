"""Keeps users' text in its cell of a CSV file, and from being run by a spreadsheet."""

import csv
import io
import re
from collections.abc import Iterable

_NUMBER = re.compile(r"[-+][0-9]+(\.[0-9]+)?")


def escape_csv_formula(text: str) -> str:
    """Return a cell's text, after an apostrophe if a spreadsheet would run it as a formula."""
    formula = text.lstrip().startswith(("=", "+", "-", "@")) and not _NUMBER.fullmatch(text)
    return f"'{text}" if formula else text


def csv_line(cells: Iterable[object], delimiter: str = ",") -> str:
    """Return one row, with its formulas escaped, ending in a line feed."""
    line = io.StringIO()
    # The writer quotes a carriage return only if its own line ending has one.
    writer = csv.writer(line, delimiter=delimiter, lineterminator="\r\n")
    writer.writerow(escape_csv_formula(cell) if isinstance(cell, str) else cell for cell in cells)
    return line.getvalue().removesuffix("\r\n") + "\n"
