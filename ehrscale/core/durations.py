"""Durations as people write them: `6h`, `7d`, `1.5 days`."""

import re
from decimal import Decimal

_SECOND = 1_000_000
_DAY = 86_400 * _SECOND
_LONGEST = 1000 * 365 * _DAY
_MICROSECONDS = {
    name: length
    for length, names in {
        1: "us",
        1000: "ms",
        _SECOND: "s sec second seconds",
        60 * _SECOND: "min mins minute minutes",
        3600 * _SECOND: "h hr hrs hour hours",
        _DAY: "d day days",
        7 * _DAY: "w week weeks",
        365 * _DAY: "y year years",
    }.items()
    for name in names.split()
}
_DURATION = re.compile(r"([0-9]{1,18}(?:\.[0-9]{1,9})?) *([a-z]+)")


def _split(text: str) -> tuple[Decimal, str]:
    match = _DURATION.fullmatch(text.strip().lower())
    if match and match[2] in _MICROSECONDS:
        return Decimal(match[1]), match[2]
    if match and match[2] in ("m", "mo", "month", "months"):
        raise ValueError(
            f"'{text}' is not a duration: months have no fixed length, and 'm' is ambiguous. "
            "Write days (30d) or minutes (30min)."
        )
    raise ValueError(
        f"'{text}' is not a duration. Write a positive number and a unit, such as 6h or 7d. "
        "The units are us, ms, s, min, h, d, w and y (365 days)."
    )


def microseconds(text: str) -> int:
    amount, unit = _split(text)
    length = int(amount * _MICROSECONDS[unit])
    if not 0 < length <= _LONGEST:
        raise ValueError(f"'{text}' is out of range: a duration lies between 1us and 1000y.")
    return length


def signed(text: str) -> int:
    """A duration that may also be 0, or have a minus sign."""
    body = text.strip().removeprefix("-")
    if body == "0" or _split(body)[0] == 0:
        return 0
    return microseconds(body) * (1 if body == text.strip() else -1)


def multiple(text: str, times: int = 1) -> str:
    """A duration times a number, in its own unit and with no spaces."""
    amount, unit = _split(text)
    return f"{(amount * times).normalize():f}{unit}"


def normalised(text: str) -> str:
    microseconds(text)
    return multiple(text)
