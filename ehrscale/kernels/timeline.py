"""Questions about each subject's times, which ascend between two edges."""

import numpy as np

from ehrscale.kernels.jit import Array, kernel

_HOUR = 3_600_000_000
NEVER = np.iinfo(np.int64).max // 2


@kernel
def positions_of(code: Array, chosen: Array) -> Array:
    found, count = np.empty(len(code), np.int64), 0
    for position in range(len(code)):
        if chosen[np.uint32(code[position])]:
            found[count] = position
            count += 1
    return found[:count].copy()


@kernel
def positions_after(edges: Array, times: Array, subject: Array, moment: Array) -> Array:
    """For each subject and moment, the position of its first time that is later."""
    found = np.empty(len(subject), np.int64)
    for row in range(len(subject)):
        start, stop = edges[subject[row]], edges[subject[row] + 1]
        found[row] = start + np.searchsorted(times[start:stop], moment[row], side="right")
    return found


@kernel
def enough_known(known: Array, first: Array, stop: Array, moment: Array, needed: int) -> Array:
    """Whether each range of positions has so many that were known by its moment."""
    enough = np.zeros(len(first), np.bool_)
    for row in range(len(first)):
        count = 0
        for position in range(first[row], stop[row]):
            count += known[position] <= moment[row]
            if count == needed:
                enough[row] = True
                break
    return enough


@kernel
def kidney_injuries(
    times: Array,
    values: Array,
    earliest: Array,
    first: Array,
    stop: Array,
    rise: float,
    whole_stay: bool,
) -> Array:
    """For each stay, the position of the first reading that shows injury, or -1.

    A stay's readings are those from `first` to `stop`, and a baseline may reach back to
    `earliest`. Limits have a slack for the rounding of float32.
    """
    onsets = np.full(len(first), -1, np.int64)
    for stay in range(len(first)):
        for now in range(first[stay], stop[stay]):
            two_days = week = np.inf
            for before in range(now - 1, earliest[stay] - 1, -1):
                if times[now] - times[before] > 168 * _HOUR:
                    break
                week = min(week, values[before])
                if times[now] - times[before] <= 48 * _HOUR:
                    two_days = week
            baseline = values[first[stay] : stop[stay]].min() if whole_stay else week
            value = values[now] * (1 + 1e-6)
            if value - two_days >= rise or value >= 1.5 * baseline:
                onsets[stay] = now
                break
    return onsets


@kernel
def count_known(
    edges: Array, times: Array, known: Array, subject: Array, moment: Array
) -> tuple[Array, Array]:
    """For each row, how many events are known by its moment, and the time of the first of those.

    A subject's rows lie together, in order of time.
    """
    counts, firsts = np.zeros(len(subject), np.int64), np.full(len(subject), NEVER, np.int64)
    start = 0
    while start < len(subject):
        stop = start + 1
        while stop < len(subject) and subject[stop] == subject[start]:
            stop += 1
        for event in range(edges[subject[start]], edges[subject[start] + 1]):
            row = start + np.searchsorted(moment[start:stop], known[event])
            if row < stop:
                counts[row] += 1
                firsts[row] = min(firsts[row], times[event])
        for row in range(start + 1, stop):
            counts[row] += counts[row - 1]
            firsts[row] = min(firsts[row], firsts[row - 1])
        start = stop
    return counts, firsts
