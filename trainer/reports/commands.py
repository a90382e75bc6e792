"""The arguments and the output of `treadle runs` and `treadle inspect`."""

import argparse
import csv
import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ..checkpoint.storage import CheckpointError
from ..utils.errors import exit_with_error, is_bad_input
from ..utils.messages import notice, printable, spreadsheet_text
from ..utils.tables import format_number, print_table
from .listing import Comparison, compare, find_runs
from .summary import to_json

_MOST_METRICS_IN_A_TABLE = 6
_LONGEST_CELL = 40


def main(words: Sequence[str]) -> None:
    """Run the command that `words` start with."""
    command, *args = words
    try:
        {"runs": runs, "inspect": inspect}[command](args)
        sys.stdout.flush()
    except BrokenPipeError:  # The reader, such as `head`, has seen enough. The exit must not flush again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except Exception as error:
        if isinstance(error, CheckpointError) or is_bad_input(error):
            exit_with_error(str(error))
        raise


def runs(args: Sequence[str]) -> None:
    """Compare the runs in a folder, by the settings that differ and by their metrics."""
    parser = argparse.ArgumentParser("treadle runs", description=runs.__doc__)
    parser.add_argument("folder", nargs="?", default=".", help="A folder or URL. By default the current one.")
    parser.add_argument("--sort", metavar="METRIC", help="By default the metric that most runs monitor.")
    parser.add_argument("--mode", choices=("min", "max"), help="Sort by each run's lowest or highest value.")
    formats = parser.add_mutually_exclusive_group()
    formats.add_argument("--json", action="store_true", help="Print a list with one object for each run.")
    formats.add_argument("--csv", action="store_true", help="Print comma-separated values.")
    options = parser.parse_args(args)

    found = find_runs(options.folder)
    if not found:
        notice(printable(f"There are no runs in {options.folder}."))
        if options.json:
            print("[]")
        return
    comparison = compare(found, options.sort, options.mode)
    columns = comparison.columns
    rows = list(zip(*columns.values(), strict=True))
    if options.json:
        print(to_json([dict(zip(columns, row, strict=True)) for row in rows]))
    elif options.csv:
        _print_csv([tuple(columns), *rows])
    else:
        _print_comparison(comparison)


def _print_csv(rows: list[tuple[Any, ...]]) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    for row in rows:
        writer.writerow(spreadsheet_text(printable(cell)) if isinstance(cell, str) else cell for cell in row)


def _print_comparison(comparison: Comparison) -> None:
    """Print the table. Of many metrics, it shows the first and the evaluations'."""
    first, *others = [*comparison.metrics] or [""]
    by_interest = [first, *sorted(others, key=lambda name: ":" not in name)]
    hidden = by_interest[_MOST_METRICS_IN_A_TABLE:]
    metrics = {name: column for name, column in comparison.metrics.items() if name not in hidden}
    columns = replace(comparison, metrics=metrics).columns
    cells = [column if name == "run" else list(map(_short_cell, column)) for name, column in columns.items()]
    numeric = [name for name, column in columns.items() if not any(isinstance(one, str) for one in column)]
    footer = f"{len(hidden)} more metrics are in the output of --csv and --json." if hidden else ""
    rows = list(zip(*cells, strict=True))
    print_table(list(columns), rows, right=numeric, spare=["seconds", *reversed(others)], footer=footer)


def _short_cell(value: Any) -> str:
    text = _cell(value)
    half = _LONGEST_CELL // 2 - 1
    return text if len(text) <= _LONGEST_CELL else f"{text[:half]}…{text[-half:]}"


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return format_number(value, 5)
    return "-" if value is None else str(value)


def inspect(args: Sequence[str]) -> None:
    """Describe a checkpoint, without loading its tensors."""
    parser = argparse.ArgumentParser("treadle inspect", description=inspect.__doc__)
    parser.add_argument("file", help="A checkpoint of Treadle or Lightning, as a path or URL.")
    parser.add_argument("--json", action="store_true", help="Print one JSON object.")
    parser.add_argument(
        "--weights_only",
        type=str.lower,
        choices=("true", "false"),
        default="true",
        help="Pass false to read a file that needs to run code, if you trust it.",
    )
    options = parser.parse_args(args)

    from .inspection import describe_checkpoint  # Imported late, so that `runs` starts without torch.

    sections = describe_checkpoint(options.file, weights_only=options.weights_only == "true")
    if options.json:
        print(to_json(sections))
        return
    for title, entries in sections.items():
        print(title.capitalize())
        width = max(len(printable(name)) for name in entries)
        for name, value in entries.items():
            text = f"{value:,}" if title != "settings" and type(value) is int else _cell(value)
            print(f"  {printable(name):<{width}}  {printable(text)}")
