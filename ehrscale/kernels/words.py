"""From series to words of symbols, and pieces drawn from those."""

import numpy as np

from ehrscale.kernels.hashing import splitmix64, uniform_of
from ehrscale.kernels.jit import Array, kernel

# What float32 can make of two equal numbers, relative to their size.
ROUNDING = 2e-7


@kernel
def reduce_series(edges: Array, values: Array, width: int, normalise: bool) -> tuple[Array, Array]:
    """Each series as at most `width` means (PAA; 0 for all its values), optionally as z-scores."""
    new_edges, out, n = np.zeros(len(edges), np.int64), np.empty(len(values)), 0
    for series in range(len(edges) - 1):
        start, size = edges[series], edges[series + 1] - edges[series]
        count = min(size, width) if width else size
        for span in range(count):
            # In units of 1/count of a point, so that a point on a boundary is split exactly.
            low, high, total = span * size, (span + 1) * size, 0.0
            for point in range(low // count, -(-high // count)) if count < size else range(0):
                total += values[start + point] * (
                    min(high, (point + 1) * count) - max(low, point * count)
                )
            out[n + span] = total / size if count < size else values[start + span]
        if normalise:
            mean = largest = squares = 0.0
            for point in range(start, start + size):
                mean, largest = mean + values[point], max(largest, abs(values[point]))
            mean /= size
            for point in range(start, start + size):
                squares += (values[point] - mean) ** 2
            spread, noise = np.sqrt(squares / size), ROUNDING * largest
            for place in range(n, n + count):
                gap = out[place] - mean
                out[place] = gap / spread if spread > noise and abs(gap) > noise else 0.0
        else:
            for place in range(n, n + count):
                out[place] = np.float32(out[place])
        n += count
        new_edges[series + 1] = n
    return new_edges, out[:n]


@kernel
def to_levels(edges: Array, values: Array, code: Array, cuts: Array) -> Array:
    """The number of its code's cuts at or below each value. NaN fills a row of fewer cuts."""
    levels = np.zeros(len(values), np.uint8)
    for series in range(len(code)):
        own = np.uint32(code[series])
        for place in range(edges[series], edges[series + 1]):
            level = 0
            for cut in range(cuts.shape[1]):
                level += cuts[own, cut] <= values[place]
            levels[place] = level
    return levels


@kernel
def draw_pieces(
    edges: Array, code: Array, keys: Array, limits: Array, count: int
) -> tuple[Array, Array, Array]:
    """For each code, `count` draws of a series, a length and a start: when, from and to.

    Each series rings at the times of a Poisson process seeded by its key. The first rings of
    all partitions together are then uniform draws with replacement. `limits` are those of
    earlier batches, and are lowered.
    """
    when = np.full((len(limits), count), np.inf)
    start, stop = np.zeros(when.shape, np.int64), np.zeros(when.shape, np.int64)
    for series in range(len(code)):
        own, state, size = code[series], keys[series], edges[series + 1] - edges[series]
        ring = -np.log(uniform_of(state))
        while ring < limits[own]:
            slot = when[own].argmax()
            for_length = splitmix64(state)
            for_start = splitmix64(for_length)
            length = 1 + int(uniform_of(for_length) * size)
            when[own, slot] = ring
            start[own, slot] = edges[series] + int(uniform_of(for_start) * (size - length + 1))
            stop[own, slot] = start[own, slot] + length
            limits[own] = min(limits[own], when[own].max())
            state = splitmix64(for_start)
            ring -= np.log(uniform_of(state))
    return when, start, stop


@kernel
def count_words(edges: Array, symbols: Array, alphabet: int, length: int) -> Array:
    """Words by series: how often each run of `length` symbols occurs, or NaN for never."""
    counts = np.zeros((alphabet**length, len(edges) - 1), np.float32)
    for series in range(len(edges) - 1):
        word = 0
        for place in range(edges[series], edges[series + 1]):
            word = (word * alphabet + symbols[place]) % len(counts)
            counts[word, series] += place - edges[series] + 1 >= length
    return np.where(counts > 0, counts, np.float32(np.nan))
