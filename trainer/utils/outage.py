"""When to try again after remote storage has failed, and when to give up."""

import errno
import time
from collections.abc import Callable
from typing import TypeVar

from .messages import notice, printable

T = TypeVar("T")

LIMIT = 30 * 60.0
BRIEF_LIMIT = 2 * 60.0  # Where no state is at stake, and the address may simply be wrong.
FIRST_PAUSE, LONGEST_PAUSE = 0.25, 15.0

# What a mounted network file system reports while its server is away.
_NETWORK_ERRORS = frozenset(
    {errno.ESTALE, errno.ETIMEDOUT, errno.ENOTCONN, errno.EHOSTDOWN, errno.EHOSTUNREACH, errno.ECONNRESET}
)
_PERMANENT_ERRORS = frozenset(
    {errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EINVAL, errno.ENAMETOOLONG, errno.ENOSYS}
)
_WRONG_PLACE = (PermissionError, FileNotFoundError, FileExistsError, IsADirectoryError, NotADirectoryError)
_WRONG_CALL = (TypeError, ValueError, AttributeError, ImportError, NotImplementedError, MemoryError)
_WRONG_SETUP = ("NoCredentialsError", "PartialCredentialsError", "ParamValidationError")  # botocore's.


def is_transient(error: BaseException, path: str = "://") -> bool:
    """Whether an operation on `path`, by default a URL, that raised `error` may succeed if tried again.

    Each remote library has its own exceptions for a server that is away. So on a URL every error counts
    as transient, except those that are known not to be: no permission, no bucket, no space, a wrong call.
    """
    number = getattr(error, "errno", None)
    if "://" not in path:
        return number in _NETWORK_ERRORS
    is_known = isinstance(error, _WRONG_PLACE + _WRONG_CALL) or type(error).__name__ in _WRONG_SETUP
    return not is_known and number not in _PERMANENT_ERRORS


class Outage:
    """The failures since the last success. It tells the user when they begin and end."""

    def __init__(self, briefly: bool = False) -> None:
        self._briefly = briefly
        self._began: float | None = None

    @property
    def is_ongoing(self) -> bool:
        """Whether the latest attempt failed, and is to be repeated."""
        return self._began is not None

    def pause_after(self, error: BaseException, path: str) -> float | None:
        """The seconds to wait before trying `path` again, or `None` to give up."""
        if not is_transient(error, path):
            self._began = None
            return None
        limit = BRIEF_LIMIT if self._briefly else LIMIT
        if self._began is None:
            self._began = time.monotonic()
            notice(printable(f"Cannot reach {path} ({error}). Retrying for up to {limit / 60:.0f} minutes."))
        lasted = time.monotonic() - self._began
        if lasted >= limit:
            self._began = None
            error.add_note(f"Every attempt has failed for {limit / 60:.0f} minutes.")
            return None
        return min(max(lasted / 2, FIRST_PAUSE), LONGEST_PAUSE)

    def end(self, path: str) -> None:
        """Note that an attempt at `path` has succeeded."""
        if self._began is not None:
            notice(printable(f"Reached {path} after {time.monotonic() - self._began:.0f} s."))
            self._began = None


def with_retries(action: Callable[[], T], path: str, briefly: bool = False) -> T:
    """Call `action`, which reads or writes `path`, until it succeeds or the outage has lasted too long.

    This blocks, so it is for the start and the end of a run. `briefly` chooses the shorter limit.
    """
    outage = Outage(briefly)
    while True:
        try:
            result = action()
        except Exception as error:
            if (pause := outage.pause_after(error, path)) is None:
                raise
            time.sleep(pause)
        else:
            outage.end(path)
            return result
