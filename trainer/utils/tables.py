"""Tables for people: drawn by rich in a terminal or a notebook, and plain in a pipe."""

import math
import multiprocessing
import sys
from collections.abc import Mapping, Sequence
from typing import Literal

from .messages import printable

_MOST_ROWS_FOR_RICH = 300  # It takes a second to lay out a few thousand cells.


def in_notebook() -> bool:
    """Whether output goes to a Jupyter front end. The kernel passes on only plain text from a forked rank."""
    ipython = sys.modules.get("IPython")
    return hasattr(ipython and ipython.get_ipython(), "kernel") and multiprocessing.parent_process() is None


def in_terminal() -> bool:
    """Whether standard output is a terminal."""
    return sys.stdout is not None and sys.stdout.isatty()


def format_number(value: float, digits: int) -> str:
    """A count in full, and any other number to this many significant digits."""
    if math.isfinite(value) and abs(value) < 1e12 and (value == int(value) or abs(value) >= 10**digits):
        return f"{value:.0f}"
    return f"{value:.{digits}g}"


def print_table(
    header: Sequence[str],
    rows: Sequence[Sequence[str]],
    right: Sequence[str] = (),
    spare: Sequence[str] = (),
    footer: str = "",
) -> None:
    """Print rows of text, with the columns named in `right` aligned to the right.

    In a narrow window the table loses its frame, and then the `spare` columns, in their order.
    """
    columns = {
        name: [printable(cell) for cell in (name, *cells)] for name, *cells in zip(header, *rows, strict=True)
    }
    if (in_terminal() or in_notebook()) and len(rows) <= _MOST_ROWS_FOR_RICH:
        _print_rich(columns, right, spare, footer)
        return
    padded = []
    for name, cells in columns.items():
        width, pad = max(map(len, cells)), str.rjust if name in right else str.ljust
        padded.append([pad(cell, width) for cell in (cells[0], "-" * width, *cells[1:])])
    lines = ["  ".join(row).rstrip() for row in zip(*padded, strict=True)]
    print(*lines, *footer.splitlines(), sep="\n", flush=True)


def _print_rich(
    columns: dict[str, list[str]], right: Sequence[str], spare: Sequence[str], footer: str
) -> None:
    from rich import box
    from rich.cells import cell_len
    from rich.console import Console, Group
    from rich.table import Table

    console = Console(markup=False, emoji=False, highlight=False, force_jupyter=in_notebook())
    widths = {name: max(map(cell_len, cells)) for name, cells in columns.items()}
    framed = sum(widths.values()) + 3 * len(widths) + 1 <= console.width
    for name in spare:
        if sum(widths.values()) + 2 * (len(widths) - 1) > console.width:
            widths.pop(name, None)
    table = Table(box=box.ROUNDED if framed else None, border_style="dim", pad_edge=framed)
    for name in widths:
        justify: Literal["left", "right"] = "right" if name in right else "left"
        table.add_column(columns[name][0], justify=justify, overflow="fold", no_wrap=name in right)
    for row in zip(*(columns[name][1:] for name in widths), strict=True):
        table.add_row(*row)
    console.print(Group(table, *footer.splitlines()))


def print_metrics(metrics: Mapping[str, float], title: str) -> None:
    """Print the values that `validate` or `test` found, if any."""
    if metrics:
        rows = [(name, format_number(value, 6)) for name, value in sorted(metrics.items())]
        print_table((title, "Value"), rows, right=["Value"])
