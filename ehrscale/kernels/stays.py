"""Pairing the starts and ends of stays, by their times alone.

A mark is a start (S) or an end (E). In `S E S E`, each start takes the end after it. In `S S E`,
the first stay has lost its end, and its start is spare. In `S S E E` two stays overlap, and
neither can be paired.
"""

import numpy as np

from ehrscale.kernels.jit import Array, kernel
from ehrscale.kernels.timeline import NEVER

UNPAIRED = -NEVER


@kernel
def order_marks(
    subject: Array, time: Array, starts: Array, ends: Array, is_date: Array
) -> tuple[Array, Array, Array]:
    """Put the starts and ends that share an instant into their most likely order.

    An instant gives at most an end, a start and another end.

    Args:
        subject: Each instant's subject. Instants are distinct, and sorted by subject and time.
        time: Its time.
        starts: The number of starts at it.
        ends: The number of ends at it.
        is_date: Whether only its day is known.

    Returns:
        Each mark's subject, its time, and whether it is a start.
    """
    instant = np.empty(3 * len(time), np.int64)
    is_start = np.zeros(3 * len(time), np.bool_)
    end_follows = np.zeros(len(time), np.bool_)  # Whether the next spare mark is an end.
    for now in range(len(time) - 2, -1, -1):
        if subject[now + 1] == subject[now]:
            surplus = ends[now + 1] - starts[now + 1]
            end_follows[now] = surplus > 0 or (surplus == 0 and end_follows[now + 1])
    count = 0
    for now in range(len(time)):
        is_open = count > 0 and is_start[count - 1] and subject[instant[count - 1]] == subject[now]
        # One start and one end are a transfer if the new stay ends later, and else a day case.
        # With only a date, it may as well be a visit within the stay, so the two then overlap.
        is_day_case = starts[now] == ends[now] and (is_date[now] or not end_follows[now])
        ends_left = ends[now]
        if ends_left and (not starts[now] or (is_open and not is_day_case)):
            instant[count] = now
            count += 1
            ends_left -= 1
        if starts[now]:
            instant[count] = now
            is_start[count] = True
            count += 1
            if ends_left >= starts[now]:
                instant[count] = now
                count += 1
    return subject[instant[:count]], time[instant[:count]], is_start[:count]


@kernel
def pair_marks(subject: Array, time: Array, is_start: Array) -> Array:
    """Find the end of each stay.

    A run is some starts and the ends after them. Its last start takes its first end, unless
    stays overlap, which shows as spare starts that are followed by spare ends.

    Args:
        subject: Each mark's subject, as `order_marks` gives them.
        time: Its time.
        is_start: Whether it is a start.

    Returns:
        A time for each mark. A start has that of its end, or `NEVER` if its stay is still open.
        A start that cannot be paired has `UNPAIRED`, as do all ends.
    """
    paired = np.full(len(time), UNPAIRED, np.int64)
    with_spare_starts = -1  # The last start of the run before, if that had more starts than ends.
    mark = 0
    while mark < len(time):
        first = mark
        while mark < len(time) and subject[mark] == subject[first] and is_start[mark]:
            mark += 1
        first_end = mark
        while mark < len(time) and subject[mark] == subject[first] and not is_start[mark]:
            mark += 1
        starts, ends = first_end - first, mark - first_end
        follows_spare = with_spare_starts >= 0 and subject[with_spare_starts] == subject[first]
        if ends > 1 and follows_spare:
            paired[with_spare_starts] = UNPAIRED
        elif starts and not ends:
            paired[first_end - 1] = NEVER
        elif starts == 1 or (starts and ends == 1):
            paired[first_end - 1] = time[first_end]
        with_spare_starts = first_end - 1 if starts > ends else -1
    return paired
