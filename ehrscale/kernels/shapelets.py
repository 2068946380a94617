"""Edit distances from shapelets to words, and the information that they give.

Distances are Myers' bit-parallel ones, with Hyyrö's blocks for a shapelet of over 64 symbols.
"""

from typing import NamedTuple

import numpy as np

from ehrscale.kernels.jit import Array, inlined, kernel

PLAIN, MC, LR = range(3)
EQUAL_GAINS = 1e-12
_ZERO, _ONE = np.uint64(0), np.uint64(1)


class Words(NamedTuple):
    code: Array
    edges: Array
    symbols: Array


class Shapelets(NamedTuple):
    """Those of one alphabet, in the order of their codes."""

    by_code: Array  # Edges among the shapelets.
    edges: Array
    symbols: Array
    alphabet: int
    sliding: bool  # Else the distance is to the whole word.


@kernel
def count_distances(
    words: Words, labels: Array, shapelets: Shapelets, places: Array, counts: Array
) -> None:
    """Add each word to `counts[places[shapelet] + distance, label]`. Twins are measured once."""
    order, keys = np.argsort(words.code, kind="mergesort"), _keys(words, shapelets.alphabet)
    masks, state, bounds = _scratch(words, shapelets)
    first = 0
    while first < len(order):
        code, stop = words.code[order[first]], first
        while stop < len(order) and words.code[order[stop]] == code:
            stop += 1
        own = order[first:stop][np.argsort(keys[order[first:stop]])]
        distinct, tally, n = np.empty(len(own), np.int64), np.zeros((len(own), 2), np.int64), 0
        for place in range(len(own)):
            if not place or keys[own[place]] != keys[own[place - 1]]:
                distinct[n] = own[place]
                n += 1
            tally[n - 1, np.int64(labels[own[place]])] += 1
        for shapelet in range(shapelets.by_code[code], shapelets.by_code[code + 1]):
            size = _set_masks(shapelets, shapelet, masks)
            for place in range(n):
                start, end = words.edges[distinct[place]], words.edges[distinct[place] + 1]
                found = _distance(
                    masks, size, words.symbols, start, end, shapelets.sliding, state, bounds
                )
                counts[places[shapelet] + found, 0] += tally[place, 0]
                counts[places[shapelet] + found, 1] += tally[place, 1]
        first = stop


@kernel
def measure_distances(words: Words, shapelets: Shapelets, ranks: Array, out: Array) -> None:
    """Write each word's distance to each shapelet of its code to `out[rank, word]`."""
    masks, state, bounds = _scratch(words, shapelets)
    for word in range(len(words.code)):
        code, start, end = words.code[word], words.edges[word], words.edges[word + 1]
        for shapelet in range(shapelets.by_code[code], shapelets.by_code[code + 1]):
            size = _set_masks(shapelets, shapelet, masks)
            found = _distance(
                masks, size, words.symbols, start, end, shapelets.sliding, state, bounds
            )
            out[ranks[shapelet], word] = found


@kernel
def _keys(words: Words, alphabet: int) -> Array:
    """A short word as a number. A long one is nearly always alone, and gets one of its own."""
    keys, longest = np.empty(len(words.code), np.int64), int(61 / np.log2(alphabet))
    for word in range(len(keys)):
        key = -1 - word
        if words.edges[word + 1] - words.edges[word] <= longest:
            key = 1
            for place in range(words.edges[word], words.edges[word + 1]):
                key = key * alphabet + words.symbols[place]
        keys[word] = key
    return keys


@kernel
def _scratch(words: Words, shapelets: Shapelets) -> tuple[Array, Array, Array]:
    blocks = np.append(np.diff(shapelets.edges), 1).max() // 64 + 1
    bounds = np.empty(np.append(np.diff(words.edges), 1).max(), np.int64)
    return (
        np.empty((blocks, shapelets.alphabet), np.uint64),
        np.empty((blocks, 2), np.uint64),
        bounds,
    )


@inlined
def _set_masks(shapelets: Shapelets, shapelet: int, masks: Array) -> int:
    start, size = (
        shapelets.edges[shapelet],
        shapelets.edges[shapelet + 1] - shapelets.edges[shapelet],
    )
    masks[: size // 64 + 1] = 0
    for place in range(size):
        masks[place >> 6, shapelets.symbols[start + place]] |= _ONE << np.uint64(place & 63)
    return int(size)


@inlined
def _distance(
    masks: Array,
    size: int,
    text: Array,
    start: int,
    end: int,
    sliding: bool,
    state: Array,
    bounds: Array,
) -> int:
    """The least distance to a window of the shapelet's own length.

    One pass that may start anywhere bounds every window from below, and so spares most of them.
    """
    windows = end - start - size + 1
    if not sliding or windows <= 1:
        return _scan(masks, size, text, start, end, True, state, bounds)
    if _scan(masks, size, text, start, end, False, state, bounds) == 0:
        return 0
    best, lower = size, size - 1  # `lower` is where the first window's bound lies.
    while True:
        window = 0
        for other in range(1, windows):
            if bounds[lower + other] < bounds[lower + window]:
                window = other
        if bounds[lower + window] >= best:
            return best
        found = _scan(masks, size, text, start + window, start + window + size, True, state, bounds)
        best = min(best, found)
        # A shift by one changes the distance by two at most.
        for other in range(max(window - found // 2, 0), min(window + found // 2 + 1, windows)):
            bounds[lower + other] = max(bounds[lower + other], found - 2 * abs(other - window))


@inlined
def _scan(
    masks: Array,
    size: int,
    text: Array,
    start: int,
    end: int,
    anchored: bool,
    state: Array,
    bounds: Array,
) -> int:
    """The distance to the whole text. Unanchored, that to its best part ending at each place.

    Those go to `bounds`, and the scan ends early at an exact match.
    """
    score, top, last = size, np.uint64((size - 1) & 63), (size - 1) >> 6
    plus, minus = ~_ZERO, _ZERO
    for block in range(last):
        state[block, 0], state[block, 1] = plus, minus
    for place in range(start, end):
        symbol, rise, fall = text[np.uint64(place)], np.uint64(anchored), _ZERO
        for block in range(last):
            state[block, 0], state[block, 1], up, down = _step(
                masks[block, symbol], state[block, 0], state[block, 1], rise, fall
            )
            rise, fall = up >> np.uint64(63), down >> np.uint64(63)
        plus, minus, up, down = _step(masks[np.uint64(last), symbol], plus, minus, rise, fall)
        score += np.int64(up >> top & _ONE) - np.int64(down >> top & _ONE)  # type: ignore[assignment]
        if not anchored:
            if score == 0:
                return 0
            bounds[np.uint64(place - start)] = score
    return score


@inlined
def _step(
    equal: np.uint64, plus: np.uint64, minus: np.uint64, rise: np.uint64, fall: np.uint64
) -> tuple[np.uint64, np.uint64, np.uint64, np.uint64]:
    """One column of one block: its new vertical steps, and its horizontal ones."""
    vertical = equal | minus
    equal |= fall
    horizontal = (((equal & plus) + plus) ^ plus) | equal
    up, down = minus | ~(horizontal | plus), plus & horizontal
    raised = up << _ONE | rise
    return (down << _ONE | fall) | ~(vertical | raised), raised & vertical, up, down


@kernel
def best_splits(counts: Array, places: Array, sizes: Array, totals: Array, strategy: int) -> Array:
    """Each shapelet's gain, margin, threshold and fill. Rows not counted have no series."""
    found = np.empty((len(sizes), 4))
    for shapelet in range(len(sizes)):
        own = counts[places[shapelet] : places[shapelet + 1]]
        missing, filled = totals - own.sum(axis=0), own.sum(axis=1)
        if strategy == MC:
            found[shapelet] = _split(own, missing * 0, filled.argmax())
        elif strategy == PLAIN:
            found[shapelet] = _split(own, missing, sizes[shapelet])
        else:
            near, far = (
                _split(own, missing, 0),
                _split(own, missing, np.flatnonzero(filled)[-1] + 1),
            )
            found[shapelet] = near if near[0] > far[0] + EQUAL_GAINS else far
    return found


@kernel
def _split(counts: Array, missing: Array, fill: int) -> tuple[float, float, float, float]:
    all_0, all_1 = counts[:, 0].sum() + missing[0], counts[:, 1].sum() + missing[1]
    gain = margin = threshold = 0.0
    left_0 = left_1 = below = 0
    for distance in range(max(len(counts), fill + 1)):
        here_0 = (counts[distance, 0] if distance < len(counts) else 0) + missing[0] * (
            distance == fill
        )
        here_1 = (counts[distance, 1] if distance < len(counts) else 0) + missing[1] * (
            distance == fill
        )
        if not here_0 + here_1:
            continue
        if left_0 + left_1:
            sides = _bits(left_0, left_1) + _bits(all_0 - left_0, all_1 - left_1)
            own = max((_bits(all_0, all_1) - sides) / (all_0 + all_1), 0.0)
            if own > gain + EQUAL_GAINS or (
                own >= gain - EQUAL_GAINS and distance - below > margin
            ):
                gain, margin, threshold = own, float(distance - below), float(distance)
        left_0, left_1, below = left_0 + here_0, left_1 + here_1, distance
    return gain, margin, threshold, float(fill)


@inlined
def _bits(a: int, b: int) -> float:
    """The entropy of two counts, times their sum."""
    return float(-a * np.log2(a / (a + b)) - b * np.log2(b / (a + b))) if a and b else 0.0
