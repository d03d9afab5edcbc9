"""Lays out columns of text for a terminal, in Markdown or in LaTeX. Users' text stays text."""

import re
import shutil
import sys
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from rich.cells import cell_len, chop_cells

from launcher.results.cells import printable

_GAP, _INDENT = "  ", "    "
_WIDTH_OF_A_PIPE = 200
# An underscore inside a word is no markup, and most names have one.
_MARKDOWN_MARKUP = re.compile(r"[\\`*\[\]|~$!#@:]|(?<![^\W_])_|_(?![^\W_])|(?<=www)\.")
_HTML_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})
_LATEX_MARKUP = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    # After the end of a row, LaTeX would read these as arguments.
    | {character: f"{{{character}}}" for character in "[]*"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "`": r"\textasciigrave{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
    }
)
_LATEX_LIGATURES = re.compile(r"([-',])(?=\1)")


@dataclass(eq=False)
class Column:
    title: str
    cells: list[str]
    numeric: bool = False
    folds: bool = False  # whether it is among the first to give way on a narrow terminal

    @cached_property
    def width(self) -> int:
        return max(map(cell_len, (self.title, *self.cells)))


def for_terminal(columns: Sequence[Column]) -> str:
    """Return aligned columns that fit the terminal. What doesn't fit goes below its row, whole."""
    columns = [_printable_column(column) for column in columns]
    width = _terminal_width()
    first, *others = columns
    name_has_own_line = _width_of([first, *(c for c in others if not c.folds)]) > width
    if name_has_own_line:
        columns = [Column(_INDENT.removesuffix(_GAP), [""] * len(first.cells)), *others]
    while _width_of(columns) > width and len(columns) > 1:
        # The widest goes first, which leaves room for the most columns.
        columns.remove(max(reversed(columns[1:]), key=lambda c: (c.folds, c.width)))
    folded = [column for column in others if column not in columns]

    header, *rows = (_GAP.join(row).rstrip() for row in _padded(columns))
    lines = [first.title, header] if name_has_own_line else [header]
    for index, row in enumerate(rows):
        if name_has_own_line:
            lines += chop_cells(first.cells[index], width)
        pairs = [f"{c.title}={c.cells[index]}" for c in folded if c.cells[index]]
        lines += [row, *_filled(pairs, width)]
    return "\n".join(line for line in lines if line)


def wrapped(text: str, indent: str = "", hanging: str = "") -> str:
    """Break a sentence into lines on a terminal, only at spaces so that paths stay whole."""
    return textwrap.fill(
        printable(text),
        _terminal_width() if sys.stdout.isatty() else sys.maxsize,
        initial_indent=indent,
        subsequent_indent=indent + hanging,
        break_long_words=False,
        break_on_hyphens=False,
    )


def as_markdown(columns: Sequence[Column]) -> str:
    def escape(text: str) -> str:
        return _MARKDOWN_MARKUP.sub(r"\\\g<0>", printable(text)).translate(_HTML_ENTITIES)

    escaped = [replace(c, title=escape(c.title), cells=[*map(escape, c.cells)]) for c in columns]
    header, *rows = (f"| {' | '.join(row)} |" for row in _padded(escaped))
    rules = ("-" * (c.width + 1) + (":" if c.numeric else "-") for c in escaped)
    return "\n".join([header, f"|{'|'.join(rules)}|", *rows])


def as_latex(columns: Sequence[Column]) -> str:
    """Return a `tabular` with the rules of the package booktabs."""

    def escape(text: str, numeric: bool = False) -> str:
        text = _LATEX_LIGATURES.sub(r"\1{}", printable(text).translate(_LATEX_MARKUP))
        return re.sub(r"(?<!e)-", "$-$", text).replace("±", r"$\pm$") if numeric else text

    escaped = [
        replace(c, title=escape(c.title), cells=[escape(cell, c.numeric) for cell in c.cells])
        for c in columns
    ]
    header, *rows = (rf"{' & '.join(row)} \\" for row in _padded(escaped))
    begin = rf"\begin{{tabular}}{{{''.join('r' if c.numeric else 'l' for c in columns)}}}"
    lines = [begin, r"\toprule", header, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}"]
    return "\n".join(lines)


def _terminal_width() -> int:
    return shutil.get_terminal_size((_WIDTH_OF_A_PIPE, 0)).columns


def _printable_column(column: Column) -> Column:
    return replace(column, title=printable(column.title), cells=[*map(printable, column.cells)])


def _width_of(columns: Sequence[Column]) -> int:
    return sum(column.width for column in columns) + len(_GAP) * (len(columns) - 1)


def _padded(columns: Sequence[Column]) -> list[tuple[str, ...]]:
    """Return the header and the rows, with each cell as wide as its column."""

    def pad(text: str, column: Column) -> str:
        space = " " * (column.width - cell_len(text))
        return space + text if column.numeric else text + space

    return list(zip(*([pad(x, c) for x in (c.title, *c.cells)] for c in columns), strict=True))


def _filled(items: Sequence[str], width: int) -> list[str]:
    """Return indented lines with the items. Only an item that is longer than a line is broken."""
    room, lines = max(width - len(_INDENT), 2), list[str]()
    for item in items:
        if lines and cell_len(lines[-1] + _GAP + item) <= room:
            lines[-1] += _GAP + item
        else:
            lines += [item] if cell_len(item) <= room else chop_cells(item, room)
    return [_INDENT + line for line in lines]
