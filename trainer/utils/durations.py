"""Lengths of time, as users give them."""

import re
from datetime import timedelta

Duration = str | timedelta | dict[str, float]

_UNITS = ("weeks", "days", "hours", "minutes", "seconds", "milliseconds", "microseconds")


def to_seconds(duration: Duration, name: str = "duration") -> float:
    """The seconds in `"DD:HH:MM:SS"`, a `timedelta`, or a dict of `timedelta`'s arguments."""
    if isinstance(duration, str) and re.fullmatch(r"\d+(:\d+){3}", duration.strip()):
        days, hours, minutes, seconds = map(int, duration.split(":"))
        duration = timedelta(days=days, hours=hours, minutes=minutes, seconds=seconds)
    elif isinstance(duration, dict) and set(duration) <= set(_UNITS):
        duration = timedelta(**duration)
    if not isinstance(duration, timedelta) or duration < timedelta(0):
        raise ValueError(
            f'{name} expected "DD:HH:MM:SS", a timedelta, or a dict such as {{"hours": 12}}, received '
            f"{duration!r}."
        )
    return duration.total_seconds()
