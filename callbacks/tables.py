"""Tables for people: drawn by rich in a terminal or a notebook, and plain in a pipe."""

import math
import sys
from collections.abc import Mapping, Sequence

from treadle.notices import printable


def in_notebook() -> bool:
    """Whether output goes to a Jupyter front end."""
    ipython = sys.modules.get("IPython")
    return hasattr(ipython and ipython.get_ipython(), "kernel")


def in_terminal() -> bool:
    """Whether standard output is a terminal."""
    return sys.stdout is not None and sys.stdout.isatty()


def format_number(value: float, digits: int) -> str:
    """A count in full, and any other number to this many significant digits."""
    if math.isfinite(value) and abs(value) < 1e12 and (value == int(value) or abs(value) >= 10**digits):
        return f"{value:.0f}"
    return f"{value:.{digits}g}"


def print_table(
    header: Sequence[str], rows: Sequence[Sequence[str]], right: Sequence[str] = (), footer: str = ""
) -> None:
    """Print rows of text, with the columns named in `right` aligned to the right."""
    cells = [[printable(cell) for cell in row] for row in (header, *rows)]
    flush_right = [name in right for name in header]
    if in_terminal() or in_notebook():
        _print_rich(cells, flush_right, footer)
        return
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    layout = "  ".join(f"{{:{'>' if r else '<'}{w}}}" for r, w in zip(flush_right, widths, strict=True))
    print(*(layout.format(*row).rstrip() for row in cells), *footer.splitlines(), sep="\n", flush=True)


def _print_rich(cells: list[list[str]], flush_right: list[bool], footer: str) -> None:
    from rich import box
    from rich.console import Console, Group
    from rich.table import Table

    table = Table(box=box.ROUNDED, border_style="dim")
    for name, right in zip(cells[0], flush_right, strict=True):
        table.add_column(name, justify="right" if right else "left", overflow="fold", no_wrap=right)
    for row in cells[1:]:
        table.add_row(*row)
    console = Console(markup=False, emoji=False, highlight=False, force_jupyter=in_notebook())
    console.print(Group(table, *footer.splitlines()))


def print_metrics(metrics: Mapping[str, float], title: str) -> None:
    """Print the values that `validate` or `test` found, if any."""
    if metrics:
        rows = [(name, format_number(value, 6)) for name, value in sorted(metrics.items())]
        print_table((title, "Value"), rows, right=["Value"])
