"""The canonical order of events, which makes results independent of the order of a source."""

import numpy as np

from ehrscale.kernels.jit import Array, inlined, kernel

# The columns of one subject's sort keys. The last is not compared.
_TIME, _CODE_AND_VALUE, _TIEBREAK, _ROW = range(4)


@kernel
def order_by_subject(
    subject: Array, subjects: int, time: Array, code: Array, value: Array, tiebreak: Array
) -> tuple[Array, Array]:
    """Sort rows stably by subject, time, code, value and tiebreak.

    A counting sort first groups the rows by subject, so each of the many small sorts that follow
    runs within the cache.

    Args:
        subject: Each row's subject, as a rank from 0.
        subjects: The number of those ranks.
        time: Each row's time.
        code: Its code, as a rank.
        value: Its value's 32 bits, as an unsigned integer.
        tiebreak: A last integer to sort by, or an empty array.

    Returns:
        The rows in order, and for each of those whether all its keys equal the one's before it.
    """
    n = len(subject)
    ends = np.zeros(subjects + 1, np.int64)
    for row in range(n):
        ends[np.uint32(subject[row]) + 1] += 1
    longest = ends.max()
    ends = np.cumsum(ends)  # Each subject's start, which moves on to its end as rows are placed.
    order = np.empty(n, np.uint32)
    repeats = np.zeros(n, np.bool_)
    for row in range(n):
        rank = np.uint32(subject[row])
        order[np.uint64(ends[rank])] = row
        ends[rank] += 1

    keys = np.zeros((longest, 4), np.int64)
    ranked, spare = np.empty(longest, np.uint64), np.empty(longest, np.uint64)
    start = 0
    for stop in ends[:subjects]:
        size = stop - start
        times_ascend = True
        for i in range(size):
            event = order[start + i]
            keys[i, _TIME], keys[i, _CODE_AND_VALUE], keys[i, _ROW] = (
                time[event],
                np.int64(code[event]) << 32 | value[event],
                event,
            )
            if len(tiebreak):
                keys[i, _TIEBREAK] = tiebreak[event]
            ranked[i] = i
            times_ascend &= i == 0 or keys[i - 1, _TIME] <= keys[i, _TIME]
        # Where the times ascend, only each instant's few events need sorting. Otherwise it takes
        # a merge sort.
        if not (times_ascend and _try_insertion_sort(keys, ranked, size)):
            width = 1
            while width < size:
                for low in range(0, size, 2 * width):
                    middle, high = min(low + width, size), min(low + 2 * width, size)
                    _merge(keys, ranked, spare, low, middle, high)
                ranked, spare = spare, ranked
                width *= 2
        for i in range(size):
            order[start + i] = keys[ranked[i], _ROW]
            repeats[start + i] = i > 0 and not _before(keys, ranked[i - 1], ranked[i])
        start = stop
    return order, repeats


@inlined
def _try_insertion_sort(keys: Array, ranked: Array, size: int) -> bool:
    """Return whether it finished. It gives up where it would take long."""
    moves = 0
    for i in range(1, size):
        moving = ranked[i]
        position = i
        while position and _before(keys, moving, ranked[position - 1]):
            ranked[position] = ranked[position - 1]
            position -= 1
        ranked[position] = moving
        moves += i - position
        if moves > 8 * size:
            return False
    return True


@inlined
def _merge(keys: Array, source: Array, target: Array, low: int, middle: int, high: int) -> None:
    left, right = low, middle
    # Sources are mostly in order of time already, and then most runs need only be copied.
    if right < high and not _before(keys, source[right], source[right - 1]):
        middle = right = high
    for position in range(low, high):
        if left == middle or (right < high and _before(keys, source[right], source[left])):
            target[position] = source[right]
            right += 1
        else:
            target[position] = source[left]
            left += 1


@inlined
def _before(keys: Array, a: int, b: int) -> bool:
    return bool(
        (keys[a, _TIME], keys[a, _CODE_AND_VALUE], keys[a, _TIEBREAK])
        < (keys[b, _TIME], keys[b, _CODE_AND_VALUE], keys[b, _TIEBREAK])
    )
