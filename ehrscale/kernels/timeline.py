"""Questions that cohorts ask of events, which are sorted by subject and time."""

import numpy as np

from ehrscale.kernels.jit import Array, kernel

_HOUR = 3_600_000_000
# Later than any time. There is room to add a duration to it.
NEVER = np.iinfo(np.int64).max // 2


@kernel
def positions_of(code: Array, chosen: Array) -> Array:
    """Find the events of some codes.

    Args:
        code: Each event's code.
        chosen: A flag for each code.

    Returns:
        The positions of the events whose code is chosen, ascending.
    """
    positions = np.empty(len(code), np.int64)
    count = 0
    for position in range(len(code)):
        if chosen[np.uint32(code[position])]:
            positions[count] = position
            count += 1
    return positions[:count].copy()


@kernel
def last_times(edges: Array, times: Array, is_chosen: Array, default: int) -> Array:
    """Find the time of each subject's last chosen event.

    Args:
        edges: Those of each subject's events.
        times: Ascending within each subject.
        is_chosen: A flag for each event.
        default: For a subject with none.

    Returns:
        A time for each subject.
    """
    last = np.full(len(edges) - 1, default, np.int64)
    for subject in range(len(last)):
        for position in range(edges[subject + 1] - 1, edges[subject] - 1, -1):
            if is_chosen[position]:
                last[subject] = times[position]
                break
    return last


@kernel
def positions_after(edges: Array, times: Array, subject: Array, moment: Array) -> Array:
    """Find a subject's first time after a moment, for many rows.

    Args:
        edges: Those of each subject's `times`.
        times: Ascending within each subject.
        subject: Each row's subject, as a position in `edges`.
        moment: Each row's moment.

    Returns:
        A position in `times` for each row. If no time is later, it is the end of the subject's.
    """
    positions = np.empty(len(subject), np.int64)
    for row in range(len(subject)):
        start, stop = edges[subject[row]], edges[subject[row] + 1]
        positions[row] = start + np.searchsorted(times[start:stop], moment[row], side="right")
    return positions


@kernel
def enough_known(known: Array, first: Array, stop: Array, moment: Array, needed: int) -> Array:
    """Say whether enough events of a range were known by a moment, for many rows.

    Args:
        known: When each event became known.
        first: Each row's first event.
        stop: The position after its last.
        moment: Each row's moment. An event that became known just then counts.
        needed: How many are enough. It is at least 1.

    Returns:
        A boolean for each row.
    """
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
    """Find the onset of acute kidney injury in each stay, from creatinine.

    A reading shows injury if it is `rise` above the lowest of the 48 hours before it, or 1.5
    times the baseline.

    Args:
        times: The readings' times.
        values: Their values.
        earliest: For each stay, the first reading that a later one may be compared with.
        first: Its first reading.
        stop: The position after its last.
        rise: In the unit of `values`.
        whole_stay: Whether the baseline is the stay's lowest value, or else that of the week
            before each reading.

    Returns:
        For each stay, the position of the first reading that shows injury, or -1.
    """
    onsets = np.full(len(first), -1, np.int64)
    for stay in range(len(first)):
        for now in range(first[stay], stop[stay]):
            lowest_in_48h = lowest_in_week = np.inf
            for before in range(now - 1, earliest[stay] - 1, -1):
                if times[now] - times[before] > 168 * _HOUR:
                    break
                lowest_in_week = min(lowest_in_week, values[before])
                if times[now] - times[before] <= 48 * _HOUR:
                    lowest_in_48h = lowest_in_week
            baseline = values[first[stay] : stop[stay]].min() if whole_stay else lowest_in_week
            value = values[now] * (1 + 1e-6)  # The slack makes up for rounding to float32.
            if value - lowest_in_48h >= rise or value >= 1.5 * baseline:
                onsets[stay] = now
                break
    return onsets


@kernel
def count_known(
    edges: Array, times: Array, known: Array, subject: Array, moment: Array
) -> tuple[Array, Array]:
    """Count the events that each row's subject has by the row's moment.

    Args:
        edges: Those of each subject's events.
        times: When each event happened.
        known: When it became known, which decides whether it counts.
        subject: Each row's subject, as a position in `edges`. A subject's rows lie together.
        moment: Each row's moment, ascending within a subject.

    Returns:
        For each row the count, and the earliest time of any event known by then or `NEVER`.
    """
    counts = np.zeros(len(subject), np.int64)
    firsts = np.full(len(subject), NEVER, np.int64)
    start = 0
    while start < len(subject):
        stop = start + 1
        while stop < len(subject) and subject[stop] == subject[start]:
            stop += 1
        # An event is added to the first row that knows it, and then carried to the later rows.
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
