"""Durations as people write them: `6h`, `7d`, `1.5 days`."""

import re
from decimal import Decimal

_SECOND = 1_000_000
_DAY = 86_400 * _SECOND
_LONGEST = 1000 * 365 * _DAY
_UNITS_BY_LENGTH = {
    1: ("us",),
    1000: ("ms",),
    _SECOND: ("s", "sec", "second", "seconds"),
    60 * _SECOND: ("min", "mins", "minute", "minutes"),
    3600 * _SECOND: ("h", "hr", "hrs", "hour", "hours"),
    _DAY: ("d", "day", "days"),
    7 * _DAY: ("w", "week", "weeks"),
    365 * _DAY: ("y", "year", "years"),
}
_MICROSECONDS = {unit: length for length, units in _UNITS_BY_LENGTH.items() for unit in units}
_DURATION = re.compile(r"([0-9]{1,18}(?:\.[0-9]{1,9})?) *([a-z]+)")


def microseconds(text: str) -> int:
    """Measure a positive duration.

    Args:
        text: A number and a unit, such as `6h`. A year is 365 days, and months are refused.

    Returns:
        Its length, rounded down.

    Raises:
        ValueError: If it is no duration, or lies outside `1us` to `1000y`.
    """
    amount, unit = _amount_and_unit(text)
    length = int(amount * _MICROSECONDS[unit])
    if not 0 < length <= _LONGEST:
        raise ValueError(f"'{text}' is out of range: a duration lies between 1us and 1000y.")
    return length


def signed_microseconds(text: str) -> int:
    """Measure a duration that may also be zero or negative.

    Args:
        text: Such as `6h`, `-6h`, `0h` or `0`.

    Returns:
        Its length in microseconds, with its sign.
    """
    unsigned = text.strip().removeprefix("-")
    if unsigned == "0":
        return 0
    amount, _ = _amount_and_unit(unsigned)
    if amount == 0:
        return 0
    length = microseconds(unsigned)
    return -length if text.strip().startswith("-") else length


def multiple(text: str, times: int = 1) -> str:
    """Multiply a duration, and keep its unit.

    Args:
        text: A duration.
        times: The factor.

    Returns:
        The product with no spaces: `3days` for twice `1.5 days`.
    """
    amount, unit = _amount_and_unit(text)
    return f"{(amount * times).normalize():f}{unit}"


def normalised(text: str) -> str:
    """Check a positive duration, and spell it as the names of columns do.

    Args:
        text: Such as `7.0 D`.

    Returns:
        The same in lower case, with no spaces or needless zeros: `7d`.
    """
    microseconds(text)
    return multiple(text)


def _amount_and_unit(text: str) -> tuple[Decimal, str]:
    if match := _DURATION.fullmatch(text.strip().lower()):
        amount, unit = match.groups()
        if unit in _MICROSECONDS:
            return Decimal(amount), unit
        if unit in ("m", "mo", "month", "months"):
            raise ValueError(
                f"'{text}' is not a duration: months have no fixed length, and 'm' is ambiguous. "
                "Write days (30d) or minutes (30min)."
            )
    raise ValueError(
        f"'{text}' is not a duration. Write a positive number and a unit, such as 6h or 7d. "
        "The units are us, ms, s, min, h, d, w and y (365 days)."
    )
