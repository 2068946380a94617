"""Moving runs: stretches of an array, such as one subject's events, that stay together."""

import numpy as np

from ehrscale.kernels.jit import Array, kernel


@kernel
def run_positions(starts: Array, lengths: Array) -> Array:
    """List the positions that some runs cover.

    Args:
        starts: Each run's first position.
        lengths: Its length.

    Returns:
        The positions of each run in turn, as uint32.
    """
    positions = np.empty(lengths.sum(), np.uint32)
    filled = 0
    for run in range(len(starts)):
        for step in range(lengths[run]):
            positions[np.uint64(filled + step)] = starts[run] + step
        filled += lengths[run]
    return positions


def take(values: Array, positions: Array) -> Array:
    """Gather values. NumPy would first widen the positions, and then check each.

    Args:
        values: One dimension.
        positions: Unsigned, and within `values`.

    Returns:
        The value at each position.
    """
    # NumPy asks for huge pages and numba does not, which makes fresh memory several times slower.
    taken = np.empty(len(positions), values.dtype)
    _take_into(values, positions, taken)
    return taken


@kernel
def _take_into(values: Array, positions: Array, taken: Array) -> None:
    for i in range(len(positions)):
        taken[i] = values[positions[i]]


@kernel
def copy_runs(source: Array, starts: Array, lengths: Array, target: Array, places: Array) -> None:
    """Copy runs from one array into another.

    Args:
        source: Where they are.
        starts: Each run's first position there.
        lengths: Its length.
        target: Where they go.
        places: Each run's first position there.
    """
    for run in range(len(starts)):
        start, place = starts[run], places[run]
        for step in range(lengths[run]):
            target[np.uint64(place + step)] = source[np.uint64(start + step)]


@kernel
def group_runs(group: Array, groups: int, lengths: Array, order: Array) -> Array:
    """Bring together the runs of each group, by a counting sort.

    Args:
        group: The group of each of an array's runs, from 0. The runs lie end to end.
        groups: How many there are.
        lengths: Each run's length.
        order: It is filled with the array's positions, group by group.

    Returns:
        The edges of the groups in `order`.
    """
    edges = np.zeros(groups + 1, np.int64)
    for run in range(len(group)):
        edges[np.uint32(group[run]) + 1] += lengths[run]
    edges = np.cumsum(edges)
    cursor = edges.copy()
    position = 0
    for run in range(len(group)):
        place = cursor[np.uint32(group[run])]
        for step in range(lengths[run]):
            order[np.uint64(place + step)] = position + step
        position += lengths[run]
        cursor[np.uint32(group[run])] = place + lengths[run]
    return edges


@kernel
def count_each(numbers: Array, count: int) -> Array:
    """Count how often each number occurs. NumPy would first widen them all.

    Args:
        numbers: From 0 up to `count`.
        count: How many different ones there can be.

    Returns:
        A count for each.
    """
    counts = np.zeros(count, np.int64)
    for number in numbers:
        counts[np.uint32(number)] += 1
    return counts


@kernel
def distinct_in_runs(numbers: Array, edges: Array, count: int) -> tuple[Array, Array]:
    """Find which numbers each run has.

    Args:
        numbers: From 0 up to `count`.
        edges: Where each run starts, and where the last one ends.
        count: How many different numbers there can be.

    Returns:
        Pairs of a run and a number, as two arrays, in order of run.
    """
    runs = np.empty(len(numbers), np.uint32)
    distinct = np.empty(len(numbers), np.uint32)
    last_run_of = np.full(count, -1, np.int64)
    found = 0
    for run in range(len(edges) - 1):
        for number in numbers[edges[run] : edges[run + 1]]:
            if last_run_of[number] != run:
                last_run_of[number] = run
                runs[found] = run
                distinct[found] = number
                found += 1
    return runs[:found], distinct[:found]
