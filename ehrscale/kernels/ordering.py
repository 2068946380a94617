"""The canonical order of events, which makes results independent of the order of a source."""

from typing import NamedTuple

import numpy as np

from ehrscale.kernels.jit import Array, borrowing, inlined, kernel
from ehrscale.kernels.tallies import NO_TIME

# The columns of one subject's sort keys. The last is not compared.
_TIME, _CODE_AND_VALUE, _TEXT, _KNOWN_TIME, _EVENT = range(5)
# With up to so many events out of order in time, moving each is quicker than a radix sort.
_MOST_STEPS_BACK = 8
# Past this, an insertion sort would take longer than a merge sort.
_MOST_MOVES_PER_EVENT = 8


class SortKeys(NamedTuple):
    """What a subject's events are sorted by, in this order.

    Attributes:
        time: Microseconds.
        code: As a rank.
        value: Its 32 bits, as an unsigned integer.
        text: As a rank. The array is empty if no event has a text.
        known_time: The array is empty if no event has one.
    """

    time: Array
    code: Array
    value: Array
    text: Array
    known_time: Array


@kernel
def sort_subjects(order: Array, edges: Array, subjects: Array, events: SortKeys) -> None:
    """Sort some subjects' events, stably. Each of these many small sorts runs within the cache.

    Args:
        order: The events' positions, subject by subject. It is sorted in place.
        edges: Those of each subject's stretch of `order`.
        subjects: The subjects to sort, as positions in `edges`.
        events: The keys.
    """
    longest = 0
    for subject in subjects:
        longest = max(longest, edges[subject + 1] - edges[subject])
    keys = np.zeros((longest, 5), np.int64)
    ranked, spare = np.empty(longest, np.uint64), np.empty(longest, np.uint64)
    places = np.empty(257, np.uint32)
    for subject in subjects:
        start = edges[subject]
        size = edges[subject + 1] - start
        steps_back = 0
        for i in range(size):
            event = order[np.uint64(start + i)]
            keys[i, _TIME] = events.time[event]
            keys[i, _CODE_AND_VALUE] = np.int64(events.code[event]) << 32 | events.value[event]
            keys[i, _EVENT] = event
            if len(events.text):
                keys[i, _TEXT] = events.text[event]
            if len(events.known_time):
                keys[i, _KNOWN_TIME] = events.known_time[event]
            ranked[i] = i
            steps_back += keys[max(i - 1, 0), _TIME] > keys[i, _TIME]
        if steps_back > _MOST_STEPS_BACK:
            _sort_roughly_by_time(keys, ranked, spare, places, size)
        # The times now nearly ascend, so only each instant's events and a few late ones move.
        # Where that is still too many, it takes a merge sort.
        if not _try_insertion_sort(keys, ranked, size):
            width = 1
            while width < size:
                for low in range(0, size, 2 * width):
                    middle, high = min(low + width, size), min(low + 2 * width, size)
                    _merge(keys, ranked, spare, low, middle, high)
                ranked, spare = spare, ranked
                width *= 2
        for i in range(size):
            order[np.uint64(start + i)] = keys[ranked[i], _EVENT]


@borrowing
def _sort_roughly_by_time(
    keys: Array, ranked: Array, spare: Array, places: Array, size: int
) -> None:
    """A stable radix sort by the top 32 bits of each time's distance from the earliest."""
    earliest, latest = np.iinfo(np.int64).max, NO_TIME
    for i in range(size):
        earliest = earliest if keys[i, _TIME] == NO_TIME else min(earliest, keys[i, _TIME])
        latest = max(latest, keys[i, _TIME])
    unit = ((latest - earliest) >> 32) + 1
    for i in range(size):
        distance = (max(keys[i, _TIME], earliest) - earliest) // unit
        ranked[i] = np.uint64(distance) << np.uint64(32) | np.uint64(i)
    for digit in range(32, 64, 8):  # After an even number of passes, the result is in `ranked`.
        places[:] = 0
        for i in range(size):
            places[(ranked[i] >> np.uint64(digit) & np.uint64(255)) + np.uint64(1)] += 1
        for value in range(255):
            places[value + 1] += places[value]
        for i in range(size):
            value = ranked[i] >> np.uint64(digit) & np.uint64(255)
            spare[places[value]] = ranked[i]
            places[value] += 1
        ranked, spare = spare, ranked
    for i in range(size):
        ranked[i] &= np.uint64(0xFFFFFFFF)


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
        if moves > _MOST_MOVES_PER_EVENT * size:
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
    if (keys[a, _TIME] == keys[b, _TIME]) & (keys[a, _CODE_AND_VALUE] == keys[b, _CODE_AND_VALUE]):
        return bool((keys[a, _TEXT], keys[a, _KNOWN_TIME]) < (keys[b, _TEXT], keys[b, _KNOWN_TIME]))
    # Equal times are common and follow no pattern, so this has no branch to mispredict:
    # adding 1 to the other time turns "earlier" into "no later".
    has_lower_code = keys[a, _CODE_AND_VALUE] < keys[b, _CODE_AND_VALUE]
    return bool(keys[a, _TIME] < keys[b, _TIME] + has_lower_code)
