"""Edit distances from shapelets to words, and the information that they give.

Distances are Myers' bit-parallel ones, with Hyyrö's blocks past 64 symbols. The words are the
bits and the shapelet is the text, so many words take the same steps in the processor's lanes.
"""

from typing import NamedTuple

import numpy as np

from ehrscale.kernels.bits import count_ones
from ehrscale.kernels.jit import Array, inlined, kernel

PLAIN, MC, LR = range(3)
EQUAL_GAINS = 1e-12
_LANES = 128
_LONG, _BOUND = 1 << 41, 1 << 24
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


class _Lanes(NamedTuple):
    masks: Array  # Blocks by symbols by lanes: where each symbol stands.
    plus: Array  # Blocks by lanes: where the last column of distances rises,
    minus: Array  # and where it falls.
    carries: Array  # From one block to the next, at each step.


@kernel
def count_distances(
    words: Words, labels: Array, shapelets: Shapelets, places: Array, counts: Array
) -> None:
    """Add each word to `counts[places[shapelet] + distance, label]`. Twins are measured once."""
    order, firsts = _grouped(words, shapelets.alphabet)
    tally = np.zeros((len(firsts) - 1, 2), np.int64)
    for group in range(len(tally)):
        for word in order[firsts[group] : firsts[group + 1]]:
            tally[group, np.int64(labels[word])] += 1
    for start, shapelet, found in _distances(words, order[firsts[:-1]], shapelets):
        for lane in range(len(found)):
            counts[places[shapelet] + found[lane], 0] += tally[start + lane, 0]
            counts[places[shapelet] + found[lane], 1] += tally[start + lane, 1]


@kernel
def measure_distances(words: Words, shapelets: Shapelets, ranks: Array, out: Array) -> None:
    """Write each word's distance to each shapelet of its code to `out[rank, word]`."""
    order, firsts = _grouped(words, shapelets.alphabet)
    for start, shapelet, found in _distances(words, order[firsts[:-1]], shapelets):
        for lane in range(len(found)):
            for word in order[firsts[start + lane] : firsts[start + lane + 1]]:
                out[ranks[shapelet], word] = found[lane]


@kernel
def _grouped(words: Words, alphabet: int) -> tuple[Array, Array]:
    """An order by code and length in which twins lie together, and where each such run starts."""
    keys, longest = np.empty(len(words.code), np.int64), int(40 / np.log2(alphabet))
    for word in range(len(keys)):
        size, key = words.edges[word + 1] - words.edges[word], 1
        for place in range(words.edges[word], words.edges[word + 1] if size <= longest else 0):
            key = key * alphabet + words.symbols[place]
        # A long word is nearly always alone, and is taken to be.
        keys[word] = np.int64(words.code[word]) << 42 | (key if size <= longest else _LONG + size)
    order = np.argsort(keys, kind="mergesort")
    is_first = np.ones(len(keys) + 1, np.bool_)
    for place in range(1, len(keys)):
        is_first[place] = keys[order[place]] != keys[order[place - 1]] or keys[order[place]] & _LONG
    return order, np.flatnonzero(is_first)


@kernel
def _distances(words: Words, distinct: Array, shapelets: Shapelets) -> list[tuple[int, int, Array]]:
    """For runs of the distinct words and each shapelet of their code, the distances."""
    found, start = [(0, 0, np.empty(0, np.int32))][:0], 0
    while start < len(distinct):
        code, stop = words.code[distinct[start]], start + 1
        while stop < min(len(distinct), start + _LANES) and words.code[distinct[stop]] == code:
            stop += 1
        first, last = shapelets.by_code[code], shapelets.by_code[code + 1]
        if first < last:
            table = _of_run(words, distinct[start:stop], shapelets, first, last)
            found += [(start, first + row, table[row]) for row in range(last - first)]
        start = stop
    return found


@kernel
def _of_run(words: Words, run: Array, shapelets: Shapelets, first: int, last: int) -> Array:
    """The least distance to a window of each shapelet's own length.

    One sweep that may start anywhere in a word bounds all its windows from below. The most
    promising window is then measured, and after it only those that could still beat it.
    """
    lengths, n = words.edges[run + 1] - words.edges[run], len(run)
    longest, most = lengths.max(), np.diff(shapelets.edges[first : last + 1]).max()
    whole, windows = (
        _lanes(longest, shapelets.alphabet, most),
        _lanes(longest, shapelets.alphabet, most),
    )
    for lane in range(n):
        for place in range(lengths[lane]):
            symbol = words.symbols[words.edges[run[lane]] + place]
            whole.masks[place >> 6, symbol, lane] |= _ONE << np.uint64(place & 63)
    found, bounds = np.empty((last - first, n), np.int32), np.empty((longest + 1, _LANES), np.int32)
    jobs, least = np.empty((2, n * (longest + 1)), np.int32), np.empty(_LANES, np.int64)
    for shapelet in range(first, last):
        text, best = (
            shapelets.symbols[shapelets.edges[shapelet] : shapelets.edges[shapelet + 1]],
            found[shapelet - first],
        )
        size = len(text)
        for lane in range(n):
            whole.plus[:, lane] = _ZERO if shapelets.sliding and lengths[lane] > size else ~_ZERO
        _sweep(whole, (longest + 63) >> 6, n, text)
        for lane in range(n):
            best[lane] = size + _rise(whole, lane, lengths[lane])
        if not shapelets.sliding or longest <= size:
            continue
        _bound_windows(whole, lengths, size, bounds, least)
        count = 0
        for lane in range(n):
            if lengths[lane] > size:
                best[lane], jobs[0, count], jobs[1, count] = (
                    size * (least[lane] >= _BOUND),
                    lane,
                    least[lane] % _BOUND,
                )
                count += best[lane] > 0
        _measure_windows(whole, windows, jobs, count, text, best)
        for job in range(count):
            bounds[jobs[1, job], jobs[0, job]] = size
        count = 0
        for start in range(longest - size + 1):
            for lane in range(n):
                jobs[0, np.uint64(count)], jobs[1, np.uint64(count)] = lane, start
                count += bounds[start, lane] < best[lane]
        _measure_windows(whole, windows, jobs, count, text, best)
    return found


@inlined
def _lanes(longest: int, alphabet: int, steps: int) -> _Lanes:
    blocks = longest // 64 + 2
    plus, minus = np.zeros((blocks, _LANES), np.uint64), np.zeros((blocks, _LANES), np.uint64)
    carries = np.empty((steps if longest > 64 else 1, 2, _LANES), np.uint64)
    return _Lanes(np.zeros((blocks, alphabet, _LANES), np.uint64), plus, minus, carries)


@kernel
def _sweep(lanes: _Lanes, blocks: int, n: int, text: Array) -> None:
    """Take the first column, which `plus` gives, through the text."""
    for block in range(blocks):
        plus, minus = lanes.plus[block], lanes.minus[block]
        minus[:] = 0
        for place in range(len(text)):
            equal = lanes.masks[block, text[place]]
            if blocks == 1:
                for lane in range(n):
                    plus[lane], minus[lane], _, _ = _step(
                        equal[lane], plus[lane], minus[lane], _ONE, _ZERO
                    )
                continue
            rise, fall = lanes.carries[place, 0], lanes.carries[place, 1]
            if block == 0:
                rise[:], fall[:] = 1, 0
            for lane in range(n):
                plus[lane], minus[lane], rise[lane], fall[lane] = _step(
                    equal[lane], plus[lane], minus[lane], rise[lane], fall[lane]
                )


@inlined
def _step(
    equal: np.uint64, plus: np.uint64, minus: np.uint64, rise: np.uint64, fall: np.uint64
) -> tuple[np.uint64, np.uint64, np.uint64, np.uint64]:
    """One column of one block: its new vertical steps, and the horizontal one at its end."""
    vertical = equal | minus
    equal |= fall
    horizontal = (((equal & plus) + plus) ^ plus) | equal
    up, down = minus | ~(horizontal | plus), plus & horizontal
    raised, top = up << _ONE | rise, np.uint64(63)
    return (down << _ONE | fall) | ~(vertical | raised), raised & vertical, up >> top, down >> top


@inlined
def _rise(lanes: _Lanes, lane: int, length: int) -> int:
    """How much the last column rises over its first places."""
    total = 0
    for block in range((length + 63) >> 6):
        inside = ~_ZERO >> np.uint64(max(64 * block + 64 - length, 0))
        total += count_ones(lanes.plus[block, lane] & inside) - count_ones(
            lanes.minus[block, lane] & inside
        )
    return total


@kernel
def _bound_windows(whole: _Lanes, lengths: Array, size: int, bounds: Array, least: Array) -> None:
    """Each window's bound by its start, and each lane's least as bound * _BOUND + start."""
    score, n = np.empty(len(lengths), np.int32), len(lengths)
    for lane in range(n):
        score[lane], least[lane] = size + _rise(whole, lane, size - 1), (size + 1) * _BOUND
    for place in range(size - 1, lengths.max()):
        plus, minus, bit = whole.plus[place >> 6], whole.minus[place >> 6], np.uint64(place & 63)
        start = place - size + 1
        own = bounds[start]
        for lane in range(n):
            score[lane] += np.int32(plus[lane] >> bit & _ONE) - np.int32(minus[lane] >> bit & _ONE)
            own[lane] = score[lane] if (place < lengths[lane]) & (size < lengths[lane]) else _BOUND
            least[lane] = min(least[lane], np.int64(own[lane]) * _BOUND + start)


@kernel
def _measure_windows(
    whole: _Lanes, windows: _Lanes, jobs: Array, count: int, text: Array, best: Array
) -> None:
    """A job is a word's lane and the start of a window."""
    blocks = (len(text) + 63) >> 6
    for first in range(0, count, _LANES):
        n = min(count - first, _LANES)
        for lane in range(n):
            word, start = np.uint32(jobs[0, first + lane]), np.uint32(jobs[1, first + lane])
            shift = np.uint64(start & 63)
            for block in range(blocks):
                own = np.uint64(block + (start >> 6))
                for symbol in range(whole.masks.shape[1]):
                    spill = whole.masks[own + _ONE, symbol, word] << _ONE << (np.uint64(63) - shift)
                    windows.masks[block, symbol, lane] = (
                        whole.masks[own, symbol, word] >> shift | spill
                    )
        windows.plus[:blocks] = ~_ZERO
        _sweep(windows, blocks, n, text)
        for lane in range(n):
            word = np.uint32(jobs[0, first + lane])
            best[word] = min(best[word], len(text) + _rise(windows, lane, len(text)))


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
