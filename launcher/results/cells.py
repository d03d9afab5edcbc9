"""Formats values as the cells of a table, and prints them in aligned columns."""

import io
import shutil
import sys
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

from launcher.config.tree import show
from launcher.results.comparison import Settings
from launcher.results.ranking import Average, Entry

_GAP = "  "


def printable(text: str) -> str:
    """Return the text with its control characters escaped, so that it can't steer a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def number(value: float | None, like: float | None = None) -> str:
    """Format a number in the notation of `like`, so that a spread lines up with its mean."""
    if value is None:
        return ""
    size = abs(value if like is None else like)
    return f"{value:.4f}" if size == 0 or 0.01 <= size < 1e5 else f"{value:.3e}"


def setting(settings: Settings, key: str) -> str:
    """Format a run's value for a key, or "" if it has none. A search's long floats are rounded."""
    value: Any = settings.get(key)
    if isinstance(value, float) and len(repr(value)) > 12:
        return f"{value:.6g}"
    return printable(show(value)) if key in settings else ""


def score(entry: Entry) -> str:
    """Format a run's score, in parentheses unless it is final."""
    text = number(entry.score)
    return text if entry.is_final or not text else f"({text})"


def seeds(average: Average) -> str:
    missing = average.seeds < average.seeds_tried
    return f"{average.seeds} of {average.seeds_tried}" if missing else str(average.seeds)


@dataclass
class Column:
    title: str
    cells: list[str]
    numeric: bool = False
    folds: bool = False  # on a narrow terminal, moves to a line of title=cell below its row


def print_columns(columns: Sequence[Column]) -> None:
    """Print aligned columns. Nothing is ever cut off, and on a pipe each row is one line."""
    lines, width = _aligned(columns), _terminal_width()
    folded = [column for column in columns if column.folds]
    if folded and width and max(map(cell_len, lines)) > width:
        header, *rows = _aligned([column for column in columns if not column.folds])
        lines = [header]
        for index, row in enumerate(rows):
            pairs = (f"{c.title}={c.cells[index]}" for c in folded if c.cells[index])
            lines += [row, *wrapped(_GAP.join(pairs), indent=" " * 5)]
    print("\n".join(lines))


def wrapped(text: str, indent: str = "", hanging: str = "") -> list[str]:
    """Break the text into lines that fit the terminal, only at spaces so that paths stay whole."""
    return textwrap.wrap(
        printable(text),
        _terminal_width() or sys.maxsize,
        initial_indent=indent,
        subsequent_indent=indent + hanging,
        break_long_words=False,
        break_on_hyphens=False,
    )


def _terminal_width() -> int | None:
    return shutil.get_terminal_size().columns if sys.stdout.isatty() else None


def _aligned(columns: Sequence[Column]) -> list[str]:
    table = Table(box=None, padding=(0, 1), pad_edge=False, show_header=False)
    texts = [[printable(text) for text in (c.title, *c.cells)] for c in columns]
    for column, cells in zip(columns, texts, strict=True):
        justify: Literal["left", "right"] = "right" if column.numeric else "left"
        table.add_column(justify=justify, width=max(map(cell_len, cells)), no_wrap=True)
    # Rich's time goes by the cell, so each column is one cell of many lines.
    table.add_row(*(Text("\n".join(cells)) for cells in texts))
    console = Console(file=(text := io.StringIO()), width=sys.maxsize, color_system=None)
    console.print(table)
    return [line.rstrip() for line in text.getvalue().splitlines()]
