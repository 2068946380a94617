"""The canonical order of events, which makes results independent of the order of a source."""

import numpy as np

from ehrscale.kernels.jit import Array, inlined, kernel


@kernel
def order_by_subject(
    subject: Array, subjects: int, major: Array, minor: Array, tiebreak: Array
) -> tuple[Array, Array]:
    """A stable order by subject rank and three integer keys.

    Also says of each position whether its row equals the one before. Rows are first dealt
    out by subject, so each of the many small sorts runs within the cache.
    """
    n = len(subject)
    ends = np.zeros(subjects + 1, np.int64)
    for row in range(n):
        ends[subject[row] + 1] += 1
    longest = ends.max()
    ends = np.cumsum(ends)
    keys = np.empty((n, 4), np.int64)
    for row in range(n):
        place = ends[subject[row]]
        keys[place, 0], keys[place, 1] = major[row], minor[row]
        keys[place, 2], keys[place, 3] = tiebreak[row], row
        ends[subject[row]] += 1

    order, repeats = np.empty(n, np.int64), np.zeros(n, np.bool_)
    places, spare = np.empty(longest, np.uint64), np.empty(longest, np.uint64)
    start = 0
    for stop in ends[:subjects]:
        size = stop - start
        for i in range(size):
            places[i] = start + i
        width = 1
        while width < size:
            for low in range(0, size, 2 * width):
                _merge(keys, places, spare, low, min(low + width, size), min(low + 2 * width, size))
            places, spare, width = spare, places, 2 * width
        for i in range(size):
            order[start + i] = keys[places[i], 3]
            repeats[start + i] = i > 0 and not _before(keys, places[i - 1], places[i])
        start = stop
    return order, repeats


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
