"""How results print: as a few lines in a terminal, and as tables in a notebook."""

from collections.abc import Iterable, Mapping, Sequence
from html import escape
from typing import NamedTuple

import numpy as np

from ..utils.messages import printable
from .keys import name_of
from .layout import Found, Kind, field_paths
from .store import OutputStore, Rows

_MOST_LINES = 12  # Of metrics, of fields, and of epochs.


class Summary(NamedTuple):
    """What a result shows of itself: a title, its metrics, and other facts by name."""

    title: str
    metrics: Mapping[str, float]
    facts: Mapping[str, str]

    def _rows(self) -> list[tuple[str, str]]:
        metrics = [(name, f"{value:.6g}") for name, value in self.metrics.items()]
        return [*_first_rows(metrics), *_first_rows(list(self.facts.items()))]

    def text(self) -> str:
        """The title, and a line for each of the first few metrics and facts."""
        rows = [(printable(name), printable(value)) for name, value in self._rows()]
        width = max((len(name) for name, _ in rows), default=0)
        return "\n".join([self.title, *(f"  {name:{width}}  {value}" for name, value in rows)])

    def html(self) -> str:
        """The same as a table."""
        return _html_table(self.title, (), self._rows())


def _first_rows(rows: list[tuple[str, str]]) -> list[tuple[str, str]]:
    more = len(rows) - _MOST_LINES
    return [*rows[:_MOST_LINES], ("...", f"{more} more")] if more > 0 else rows


def counted(count: int, noun: str) -> str:
    """For example "1 step" or "1,200 steps"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def describe_fields(store: OutputStore, rows: Rows) -> dict[str, str]:
    """The type and shape of each field in the first step that has it. No output is read."""
    numbers, firsts = np.unique(rows["layout"], return_index=True)
    described: dict[str, str] = {}
    for number in numbers[firsts.argsort()][:_MOST_LINES]:
        layout = store.layouts[number]
        for path in field_paths(
            layout.structure, layout.structure is not None and layout.structure[0] is tuple
        ):
            if (found := layout.find(path)) and (text := _describe(found)):
                described.setdefault(f"output.{name_of(path)}" if path else "output", text)
    return described


def _describe(found: Found) -> str | None:
    if found.structure is not None:
        return f"{found.structure[0].__name__} of {len(found.structure[2])}"
    slot = found.slots[0]
    if slot.kind in (Kind.NONE, Kind.OBJECT):
        return None if slot.kind is Kind.NONE else "object"
    return f"{str(slot.dtype).removeprefix('torch.')} {list(slot.shape) or 'scalar'}"


def history_html(history: Sequence[Mapping[str, float]]) -> str:
    """A table of the first and last epochs' metrics, or nothing if there are none."""
    names = list({name: None for metrics in history for name in metrics})[:_MOST_LINES]

    def row(number: int) -> list[str]:
        return [
            str(number),
            *(f"{history[number][name]:.6g}" if name in history[number] else "" for name in names),
        ]

    numbers, half = range(len(history)), _MOST_LINES // 2
    if len(history) > _MOST_LINES:
        rows = [*map(row, numbers[:half]), ["..."] * (1 + len(names)), *map(row, numbers[-half:])]
    else:
        rows = list(map(row, numbers))
    return _html_table("history", ["", *names], rows) if names else ""


def _html_table(caption: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def cells(tag: str, texts: Sequence[str]) -> str:
        return "".join(f"<{tag}>{escape(printable(text))}</{tag}>" for text in texts)

    lines = [cells("th", header)] if header else []
    lines += [cells("th", row[:1]) + cells("td", row[1:]) for row in rows]
    body = "".join(f"<tr>{line}</tr>" for line in lines)
    # The class keeps Jupyter's MathJax from reading dollar signs in a name as a formula.
    return f'<table class="tex2jax_ignore mathjax_ignore"><caption>{escape(caption)}</caption>{body}</table>'
