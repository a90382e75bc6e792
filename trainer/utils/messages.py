"""What Treadle tells the user: notices, warnings and the wording that errors share."""

import difflib
import logging
import os
import re
import sys
import threading
import traceback
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TextIO

REPEAT_EVERY = 1000

_OWN_PACKAGES = ("treadle", "treadle.callbacks", "treadle.loggers")  # In a checkout, they lie side by side.
_NO_LINE = ("<treadle>", 0)
_STANDARD_LIBRARY = os.path.join(os.path.dirname(os.__file__), "")


class TreadleWarning(UserWarning):
    """The category of every warning that Treadle raises."""


class _CurrentStderr(logging.Handler):
    """A handler that looks `sys.stderr` up for each line, since a live progress bar replaces it."""

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):  # The terminal or pipe is gone, which must not end the run.
            print(self.format(record), file=sys.stderr, flush=True)


log = logging.getLogger("treadle")
log.setLevel(logging.INFO)
log.addHandler(_CurrentStderr())
log.propagate = False


def notice(message: str) -> None:
    """Print one line to standard error, through the `treadle` logger."""
    log.info(message)


@contextmanager
def silenced() -> Iterator[None]:
    """Print no notice inside the block."""
    was_disabled, log.disabled = log.disabled, True
    try:
        yield
    finally:
        log.disabled = was_disabled


def first_few(names: Sequence[str]) -> str:
    """The first three names, and how many more there are."""
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def warn(message: str) -> None:
    """Issue a `TreadleWarning` at the line of the user's code that led here, or at no line."""
    for level, (frame, _) in enumerate(traceback.walk_stack(sys._getframe()), 1):
        if _is_users_file(frame.f_code.co_filename):
            warnings.warn(message, TreadleWarning, stacklevel=level)
            return
    warnings.warn_explicit(message, TreadleWarning, *_NO_LINE)


def _users_line() -> tuple[str, int]:
    """The file and line of the innermost call in the user's code."""
    for frame, line in traceback.walk_stack(sys._getframe()):
        if _is_users_file(frame.f_code.co_filename):
            return frame.f_code.co_filename, line
    return _NO_LINE


def _is_users_file(filename: str) -> bool:
    """Whether a file is neither Treadle's, torch's nor Python's, nor an installed command's launcher."""
    if filename.startswith((*_folders_of("torch", *_OWN_PACKAGES), "<frozen")):
        return False
    is_standard = filename.startswith(_STANDARD_LIBRARY) and "-packages" not in filename
    return not is_standard and os.path.basename(filename) != "treadle"


def _folders_of(*names: str) -> tuple[str, ...]:
    """The source folders of those of these packages that have been imported."""
    packages = map(sys.modules.get, names)
    return tuple(os.path.join(package.__path__[0], "") for package in packages if package)


@contextmanager
def throttled_warnings() -> Iterator[None]:
    """Show a repeated warning the first time, then every 1000th time with its count.

    A library's warning that points into Treadle, as its caller, is shown at the user's line instead.
    """
    if threading.current_thread() is not threading.main_thread():  # All threads share the filters.
        yield
        return
    counts: Counter[tuple[str, int, str]] = Counter()
    show = warnings.showwarning

    def show_some(
        message: Warning | str,
        category: type[Warning],
        filename: str,
        lineno: int,
        file: TextIO | None = None,
        line: str | None = None,
    ) -> None:
        key = (filename, lineno, re.sub(r"[-+]?\d[\d.e+-]*", "", str(message)))
        counts[key] += 1
        if filename.startswith(_folders_of(*_OWN_PACKAGES)):
            filename, lineno = _users_line()
        if counts[key] == 1:
            show(message, category, filename, lineno, file, line)
        elif counts[key] % REPEAT_EVERY == 0:
            show(category(f"{message} (seen {counts[key]} times)"), category, filename, lineno, file, line)

    # This filter goes last, so that the user's filters win. `catch_warnings` would also undo the filters
    # that the user adds during the run.
    count_all = ("always", None, Warning, None, 0)
    added = count_all not in warnings.filters
    warnings.simplefilter("always", append=True)
    warnings.showwarning = show_some
    try:
        yield
    finally:
        warnings.showwarning = show
        if added and count_all in warnings.filters:
            warnings.filters.remove(count_all)  # type: ignore[attr-defined]


def did_you_mean(name: str, valid: Iterable[str]) -> str:
    """A sentence, led by a space, that suggests the nearest valid name; empty if none is near."""
    folded = {candidate.casefold(): candidate for candidate in valid}
    nearest = difflib.get_close_matches(name.casefold(), folded, n=1)
    return f" Did you mean {folded[nearest[0]]!r}?" if nearest else ""


def describe(value: object) -> str:
    """A short account of a value, for the "received" half of an error."""
    from torch import Tensor  # `import treadle` imports this module, and must not import torch.

    if isinstance(value, Tensor):
        return f"a {value.dtype} tensor of shape {list(value.shape)}"
    if isinstance(value, dict):
        return f"a {type(value).__name__} with the keys {list(value)}"
    if value is None or isinstance(value, bool | int | float | str):
        return repr(value)
    return f"an object of type {type(value).__name__}"


def spreadsheet_text(text: str) -> str:
    """`text`, escaped so that a spreadsheet does not take it for a formula."""
    return f"'{text}" if text.startswith(("=", "+", "-", "@", "\t", "\r")) else text


def printable(text: str) -> str:
    """`text` with its control characters escaped, so that a terminal shows it and does not obey it."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
