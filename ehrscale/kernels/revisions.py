"""Finding the few events that have revisions."""

import numpy as np

from ehrscale.kernels.jit import Array, kernel

NO_KEY = np.iinfo(np.int64).min
_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)


@kernel
def shares_key(edges: Array, key: Array) -> Array:
    """Find the events whose key another event of their subject has too.

    Args:
        edges: Those of each subject's events.
        key: Each event's key, or `NO_KEY`.

    Returns:
        A boolean for each event.
    """
    is_shared = np.zeros(len(key), np.bool_)
    longest = np.diff(edges).max() if len(edges) > 1 else 0
    # A hash table of positions. One from an earlier subject counts as a free slot.
    table = np.full(8 * longest + 2, -1, np.int64)
    for subject in range(len(edges) - 1):
        start, stop = edges[subject], edges[subject + 1]
        bits = 1
        while 1 << bits < 4 * (stop - start):
            bits += 1
        mask = np.uint64((1 << bits) - 1)
        for event in range(start, stop):
            if key[event] == NO_KEY:
                continue
            slot = np.uint64(key[event]) * _GOLDEN_RATIO >> np.uint64(64 - bits)
            while table[slot] >= start and key[table[slot]] != key[event]:
                slot = (slot + np.uint64(1)) & mask
            if table[slot] >= start:
                is_shared[event] = is_shared[table[slot]] = True
            table[slot] = event
    return is_shared
