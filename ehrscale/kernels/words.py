"""From series to words of symbols, and pieces drawn from those."""

import numpy as np

from ehrscale.kernels.hashing import splitmix64, uniform_of
from ehrscale.kernels.jit import Array, kernel

# How far float32 can set two equal numbers apart, relative to their size.
ROUNDING = 2e-7


@kernel
def reduce_series(edges: Array, values: Array, width: int, normalise: bool) -> tuple[Array, Array]:
    """Shorten series to means of equal spans (PAA), and perhaps standardise them.

    Args:
        edges: Those of each series' values.
        values: The series, end to end.
        width: The most spans of a series. With 0, every value is kept.
        normalise: Whether to give z-scores, by each series' own mean and deviation. A difference
            from the mean that may be only rounding counts as 0.

    Returns:
        The new edges and values.
    """
    new_edges = np.zeros(len(edges), np.int64)
    out = np.empty(len(values))
    n = 0
    for series in range(len(edges) - 1):
        start, size = edges[series], edges[series + 1] - edges[series]
        spans = min(size, width) if width else size
        for span in range(spans):
            if spans == size:
                out[n + span] = values[start + span]
                continue
            # In units of 1/spans of a point, so that a point on a boundary is split exactly.
            low, high = span * size, (span + 1) * size
            total = 0.0
            for point in range(low // spans, -(-high // spans)):
                overlap = min(high, (point + 1) * spans) - max(low, point * spans)
                total += values[start + point] * overlap
            out[n + span] = total / size
        if normalise:
            mean = largest = squares = 0.0
            for point in range(start, start + size):
                mean += values[point]
                largest = max(largest, abs(values[point]))
            mean /= size
            for point in range(start, start + size):
                squares += (values[point] - mean) ** 2
            deviation = np.sqrt(squares / size)
            noise = ROUNDING * largest
            for i in range(n, n + spans):
                gap = out[i] - mean
                out[i] = gap / deviation if deviation > noise and abs(gap) > noise else 0.0
        else:
            for i in range(n, n + spans):
                out[i] = np.float32(out[i])  # Cuts are rounded likewise.
        n += spans
        new_edges[series + 1] = n
    return new_edges, out[:n]


@kernel
def to_levels(edges: Array, values: Array, code: Array, cuts: Array) -> Array:
    """Cut values into levels.

    Args:
        edges: Those of each series' values.
        values: The series, end to end.
        code: Each series' code.
        cuts: A row for each code, padded with NaN.

    Returns:
        A uint8 for each value: the number of its code's cuts at or below it.
    """
    levels = np.zeros(len(values), np.uint8)
    for series in range(len(code)):
        this_code = np.uint32(code[series])
        for i in range(edges[series], edges[series + 1]):
            level = 0
            for cut in range(cuts.shape[1]):
                level += cuts[this_code, cut] <= values[i]
            levels[i] = level
    return levels


@kernel
def draw_pieces(
    edges: Array, code: Array, keys: Array, deadlines: Array, count: int
) -> tuple[Array, Array, Array]:
    """Draw random pieces of each code's words, in a way that no partitioning changes.

    Each word offers pieces, of a uniform length and start, at the arrival times of a Poisson
    process that its key seeds. The earliest arrivals of all partitions together are then uniform
    draws of words, with replacement.

    Args:
        edges: Those of each word's symbols.
        code: Each word's code.
        keys: A uint64 hash for each word.
        deadlines: By code, the time after which an arrival is too late to be among the earliest.
            They are lowered in place, for the next batch.
        count: How many pieces each code is to have.

    Returns:
        Three arrays of codes by `count`: each piece's arrival, which is infinite for an unused
        slot, and its start and stop among the symbols.
    """
    arrivals = np.full((len(deadlines), count), np.inf)
    start = np.zeros(arrivals.shape, np.int64)
    stop = np.zeros(arrivals.shape, np.int64)
    for word in range(len(code)):
        this_code = code[word]
        size = edges[word + 1] - edges[word]
        state = keys[word]
        arrival = -np.log(uniform_of(state))
        while arrival < deadlines[this_code]:
            slot = arrivals[this_code].argmax()
            for_length = splitmix64(state)
            for_start = splitmix64(for_length)
            length = 1 + int(uniform_of(for_length) * size)
            arrivals[this_code, slot] = arrival
            start[this_code, slot] = edges[word] + int(uniform_of(for_start) * (size - length + 1))
            stop[this_code, slot] = start[this_code, slot] + length
            deadlines[this_code] = min(deadlines[this_code], arrivals[this_code].max())
            state = splitmix64(for_start)
            arrival -= np.log(uniform_of(state))
    return arrivals, start, stop


@kernel
def count_words(edges: Array, symbols: Array, alphabet: int, length: int) -> Array:
    """Count every run of a few symbols in each series.

    Args:
        edges: Those of each series' symbols.
        symbols: The series, end to end.
        alphabet: The number of distinct symbols.
        length: That of a run.

    Returns:
        The possible runs, in alphabetical order, by series. A run that never occurs has NaN.
    """
    counts = np.zeros((alphabet**length, len(edges) - 1), np.float32)
    for series in range(len(edges) - 1):
        run = 0  # The latest symbols, as the digits of a number.
        for i in range(edges[series], edges[series + 1]):
            run = (run * alphabet + symbols[i]) % len(counts)
            counts[run, series] += i - edges[series] + 1 >= length
    return np.where(counts > 0, counts, np.float32(np.nan))
