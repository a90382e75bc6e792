"""Retries on remote storage: which errors are transient, how long to pause, when to give up."""

import errno
import time
from collections.abc import Callable
from typing import TypeVar

from .messages import notice, printable

T = TypeVar("T")

LIMIT = 30 * 60.0  # Seconds of failures after which a write is given up.
BRIEF_LIMIT = 2 * 60.0  # For operations that risk no training state, where the URL may simply be wrong.
FIRST_PAUSE, LONGEST_PAUSE = 0.25, 15.0

# What a mounted network file system reports while its server is down.
_NETWORK_ERRORS = frozenset(
    {errno.ESTALE, errno.ETIMEDOUT, errno.ENOTCONN, errno.EHOSTDOWN, errno.EHOSTUNREACH, errno.ECONNRESET}
)
_PERMANENT_ERRORS = frozenset(
    {errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EINVAL, errno.ENAMETOOLONG, errno.ENOSYS}
)
_WRONG_PATH = (PermissionError, FileNotFoundError, FileExistsError, IsADirectoryError, NotADirectoryError)
_WRONG_CALL = (TypeError, ValueError, AttributeError, ImportError, NotImplementedError, MemoryError)
_WRONG_SETUP = ("NoCredentialsError", "PartialCredentialsError", "ParamValidationError")  # botocore's.


def is_transient(error: BaseException, path: str = "://") -> bool:
    """Whether an operation on `path`, by default a URL, that raised `error` may succeed if tried again.

    Each remote library has its own exceptions for a server that is down. So on a URL every error counts
    as transient, except those that are known not to be: no permission, no bucket, no space, a wrong call.
    """
    number = getattr(error, "errno", None)
    if "://" not in path:
        return number in _NETWORK_ERRORS
    is_known = isinstance(error, _WRONG_PATH + _WRONG_CALL) or type(error).__name__ in _WRONG_SETUP
    return not is_known and number not in _PERMANENT_ERRORS


class Outage:
    """Tracks one series of failed attempts, and tells the user when it begins and ends."""

    def __init__(self, briefly: bool = False) -> None:
        self._briefly = briefly
        self._started_at: float | None = None

    def pause_after(self, error: BaseException, path: str) -> float | None:
        """The seconds to wait before trying `path` again, or `None` to give up."""
        if not is_transient(error, path):
            return None
        limit = BRIEF_LIMIT if self._briefly else LIMIT
        if self._started_at is None:
            self._started_at = time.monotonic()
            notice(printable(f"Cannot reach {path} ({error}). Retrying for up to {limit / 60:.0f} minutes."))
        lasted = time.monotonic() - self._started_at
        if lasted >= limit:
            error.add_note(f"Every attempt has failed for {limit / 60:.0f} minutes.")
            return None
        return min(max(lasted / 2, FIRST_PAUSE), LONGEST_PAUSE)

    def end(self, path: str) -> None:
        """Called when an attempt at `path` succeeds. If earlier ones failed, say that the outage is over."""
        if self._started_at is not None:
            notice(printable(f"Reached {path} after {time.monotonic() - self._started_at:.0f} s."))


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
