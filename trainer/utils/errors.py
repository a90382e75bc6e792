"""Marks the errors that a user mends by changing an argument or a file, and not by changing code."""

import sys
from typing import NoReturn, TypeVar

ErrorT = TypeVar("ErrorT", bound=Exception)


def bad_input(error: ErrorT) -> ErrorT:
    """Mark `error` as caused by a run's arguments or files, and return it with its type unchanged.

    The `treadle` command prints only the message of a marked error. Any other keeps its traceback.

    Example:
        >>> raise bad_input(FileNotFoundError(f"There is no checkpoint at {path}."))
    """
    vars(error)["is_bad_input"] = True
    return error


def is_bad_input(error: BaseException) -> bool:
    """Whether `error` was marked by `bad_input`."""
    return "is_bad_input" in vars(error)


def exit_with_error(error: Exception | str) -> NoReturn:
    """End a command that was given bad input, with status 2 and no traceback."""
    print(f"Error: {error}", file=sys.stderr)
    raise SystemExit(2)
