"""Stored times, which are microseconds since 1970. ALWAYS is before all, and NEVER after."""

import numpy as np

from ehrscale.core import durations
from ehrscale.kernels.jit import Array
from ehrscale.kernels.timeline import NEVER

ALWAYS = -NEVER
DAY = durations.microseconds("1d")
_QUARTER_HOUR = durations.microseconds("15min")  # Every zone's offset is a multiple of this.


def earliest(times: Array) -> Array:
    """Find when events may have happened at the soonest.

    Args:
        times: Stored times. A date is stored as the last microsecond of its local day.

    Returns:
        The start of the day for a date, and any other time as it is.
    """
    is_date = (times + 1) % _QUARTER_HOUR == 0
    return np.where(is_date, times + 1 - DAY, times)


def day_of(time: int) -> str:
    """Write a time's day for a message.

    Args:
        time: Microseconds since 1970.

    Returns:
        A date such as `2024-12-31`.
    """
    return str(np.datetime64(time, "us").astype("datetime64[D]"))
