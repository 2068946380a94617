"""The canonical order of events, which makes results independent of the order of a source."""

import numpy as np

from ehrscale.kernels.jit import Array, inlined, kernel


@kernel
def order_by_subject(
    subject: Array, subjects: int, time: Array, code: Array, value: Array, tiebreak: Array
) -> tuple[Array, Array]:
    """A stable order by subject rank, time, code rank, the value's bits and any `tiebreak`.

    Also says of each position whether its row equals the one before. Rows are first dealt
    out by subject, so each of the many small sorts runs within the cache.
    """
    n = len(subject)
    ends = np.zeros(subjects + 1, np.int64)
    for row in range(n):
        ends[np.uint32(subject[row]) + 1] += 1
    longest = ends.max()
    ends = np.cumsum(ends)
    order, repeats = np.empty(n, np.uint32), np.zeros(n, np.bool_)
    for row in range(n):
        own = np.uint32(subject[row])
        order[np.uint64(ends[own])] = row
        ends[own] += 1

    keys = np.zeros((longest, 4), np.int64)
    places, spare = np.empty(longest, np.uint64), np.empty(longest, np.uint64)
    start = 0
    for stop in ends[:subjects]:
        size, is_sorted = stop - start, True
        for i in range(size):
            at = order[start + i]
            keys[i, 0], keys[i, 1], keys[i, 3] = time[at], np.int64(code[at]) << 32 | value[at], at
            if len(tiebreak):
                keys[i, 2] = tiebreak[at]
            places[i] = i
            is_sorted &= i == 0 or keys[i - 1, 0] <= keys[i, 0]
        # Where the times ascend, only each instant's few events need sorting.
        if not (is_sorted and _sort_instants(keys, places, size)):
            width = 1
            while width < size:
                for low in range(0, size, 2 * width):
                    _merge(
                        keys, places, spare, low, min(low + width, size), min(low + 2 * width, size)
                    )
                places, spare, width = spare, places, 2 * width
        for i in range(size):
            order[start + i] = keys[places[i], 3]
            repeats[start + i] = i > 0 and not _before(keys, places[i - 1], places[i])
        start = stop
    return order, repeats


@inlined
def _sort_instants(keys: Array, places: Array, size: int) -> bool:
    """An insertion sort, which gives up where it would take long."""
    steps = 0
    for i in range(1, size):
        moving, place = places[i], i
        while place and _before(keys, moving, places[place - 1]):
            places[place] = places[place - 1]
            place -= 1
        places[place] = moving
        steps += i - place
        if steps > 8 * size:
            return False
    return True


@inlined
def _merge(keys: Array, source: Array, target: Array, low: int, middle: int, high: int) -> None:
    left, right = low, middle
    # Sources are mostly in order of time already, and then most runs need only be copied.
    if right < high and not _before(keys, source[right], source[right - 1]):
        middle = right = high
    for place in range(low, high):
        if left == middle or (right < high and _before(keys, source[right], source[left])):
            target[place] = source[right]
            right += 1
        else:
            target[place] = source[left]
            left += 1


@inlined
def _before(keys: Array, a: int, b: int) -> bool:
    return bool((keys[a, 0], keys[a, 1], keys[a, 2]) < (keys[b, 0], keys[b, 1], keys[b, 2]))
