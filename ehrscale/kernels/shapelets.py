"""Edit distances from shapelets to words, and the information that they give.

Distances are Myers' bit-parallel ones, with Hyyrö's blocks past 64 symbols. A column of the usual
table of distances runs down a word, and is held as two bitmaps: where it rises by one, and where
it falls by one. Each symbol of the shapelet gives the next column. So all words take the same
steps, and many go side by side in the processor's vector lanes.
"""

from typing import NamedTuple

import numpy as np
lazy from numba.cpython.unsafe.numbers import trailing_zeros

from ehrscale.kernels.bits import count_ones
from ehrscale.kernels.jit import Array, borrowing, inlined, kernel

# What a missing series counts as. The option `strategy` explains them.
PLAIN, MC, LR = range(3)
EQUAL_GAINS = 1e-12  # Gains that are closer than this are tied.

_LANES = 128
_LONG_WORD = 1 << 41  # The bit of a sort key that marks a word too long to be packed into it.
_NO_WINDOW = np.int32(1 << 24)  # As a bound, it is more than any distance.
_ZERO, _ONE = np.uint64(0), np.uint64(1)


class Words(NamedTuple):
    """Series, written in one alphabet.

    Attributes:
        code: Each word's code.
        edges: Those of each word's symbols.
        symbols: uint8 levels, end to end.
    """

    code: Array
    edges: Array
    symbols: Array


class Shapelets(NamedTuple):
    """The shapelets of one alphabet, in the order of their codes.

    Attributes:
        by_code: The edges of each code's shapelets.
        edges: Those of each shapelet's symbols.
        symbols: uint8 levels, end to end.
        alphabet: The number of distinct symbols.
        sliding: Whether a distance is to the nearest window of the shapelet's length in a word.
            Otherwise, and for a shorter word, it is to the whole word.
    """

    by_code: Array
    edges: Array
    symbols: Array
    alphabet: int
    sliding: bool


class _Lanes(NamedTuple):
    """Words side by side, each in blocks of 64 symbols."""

    masks: Array  # Blocks by symbols by lanes: where each symbol stands.
    plus: Array  # Blocks by lanes: where the latest column of distances rises.
    minus: Array  # Blocks by lanes: where it falls.
    carries: Array  # What one block hands to the next, at each symbol of the shapelet.


class _Least(NamedTuple):
    """Each lane's most promising window."""

    bound: Array
    start: Array


@kernel
def count_distances(
    words: Words, labels: Array, shapelets: Shapelets, starts: Array, counts: Array
) -> None:
    """Add words to the histograms of their code's shapelets. Equal words are measured once.

    Args:
        words: The words.
        labels: A boolean for each word.
        shapelets: The shapelets.
        starts: The first bin of each shapelet's histogram, which is for the distance 0.
        counts: Bins by classes: the histograms, end to end.
    """
    order, group_edges = _group_equal_words(words, shapelets.alphabet)
    tally = np.zeros((len(group_edges) - 1, 2), np.int64)
    for group in range(len(tally)):
        for word in order[group_edges[group] : group_edges[group + 1]]:
            tally[group, np.int64(labels[word])] += 1
    for first_group, shapelet, distances in _distances(words, order[group_edges[:-1]], shapelets):
        for lane in range(len(distances)):
            counts[starts[shapelet] + distances[lane], 0] += tally[first_group + lane, 0]
            counts[starts[shapelet] + distances[lane], 1] += tally[first_group + lane, 1]


@kernel
def measure_distances(words: Words, shapelets: Shapelets, ranks: Array, out: Array) -> None:
    """Measure each word's distance to each shapelet of its code.

    Args:
        words: The words.
        shapelets: The shapelets.
        ranks: Each shapelet's row of `out`.
        out: Ranks by words. Cells that have no shapelet are left as they are.
    """
    order, group_edges = _group_equal_words(words, shapelets.alphabet)
    for first_group, shapelet, distances in _distances(words, order[group_edges[:-1]], shapelets):
        for lane in range(len(distances)):
            group = first_group + lane
            for word in order[group_edges[group] : group_edges[group + 1]]:
                out[ranks[shapelet], word] = distances[lane]


@kernel
def _group_equal_words(words: Words, alphabet: int) -> tuple[Array, Array]:
    """An order by code and length in which equal words lie together, and their groups' edges."""
    keys = np.empty(len(words.code), np.int64)
    longest_packed = int(40 / np.log2(alphabet))
    for word in range(len(keys)):
        size = words.edges[word + 1] - words.edges[word]
        if size <= longest_packed:
            key = np.int64(1)
            for i in range(words.edges[word], words.edges[word + 1]):
                key = key * alphabet + np.int64(words.symbols[i])
        else:
            # A long word nearly never has an equal, so it always gets a group of its own.
            key = _LONG_WORD + size
        keys[word] = np.int64(words.code[word]) << 42 | key
    order = np.argsort(keys, kind="mergesort")
    is_first = np.ones(len(keys) + 1, np.bool_)
    for i in range(1, len(keys)):
        is_first[i] = keys[order[i]] != keys[order[i - 1]] or keys[order[i]] & _LONG_WORD
    return order, np.flatnonzero(is_first)


@kernel
def _distances(words: Words, distinct: Array, shapelets: Shapelets) -> list[tuple[int, int, Array]]:
    """Measure the distinct words in runs of one code, which fill the lanes.

    Each result is a run's start in `distinct`, a shapelet, and the distances of the run's words.
    """
    results = [(0, 0, np.empty(0, np.int32))][:0]  # An empty list whose type numba can infer.
    start = 0
    while start < len(distinct):
        code = words.code[distinct[start]]
        stop = start + 1
        while stop < min(len(distinct), start + _LANES) and words.code[distinct[stop]] == code:
            stop += 1
        first, last = shapelets.by_code[code], shapelets.by_code[code + 1]
        if first < last:
            table = _distances_of_run(words, distinct[start:stop], shapelets, first, last)
            results += [(start, first + row, table[row]) for row in range(last - first)]
        start = stop
    return results


@kernel
def _distances_of_run(
    words: Words, run: Array, shapelets: Shapelets, first: int, last: int
) -> Array:
    """The distances of the shapelets from `first` to `last`, by the words of a run.

    One sweep that may start anywhere in a word bounds all its windows from below. The most
    promising window is then measured, and after it only those that could still beat it.
    """
    n = len(run)
    lengths = words.edges[run + 1] - words.edges[run]
    longest_word = lengths.max()
    longest_shapelet = np.diff(shapelets.edges[first : last + 1]).max()
    whole = _new_lanes(longest_word, shapelets.alphabet, longest_shapelet)
    windows = _new_lanes(longest_word, shapelets.alphabet, longest_shapelet)
    for lane in range(n):
        for i in range(lengths[lane]):
            symbol = words.symbols[words.edges[run[lane]] + i]
            whole.masks[i >> 6, symbol, lane] |= _ONE << np.uint64(i & 63)
    distances = np.empty((last - first, n), np.int32)
    bounds = np.empty((longest_word + 1, _LANES), np.int32)
    least = _Least(np.empty(_LANES, np.int32), np.empty(_LANES, np.int32))
    jobs = np.empty((2, n * (longest_word + 1)), np.int32)  # Windows to measure: lane and start.
    for shapelet in range(first, last):
        text = shapelets.symbols[shapelets.edges[shapelet] : shapelets.edges[shapelet + 1]]
        size = len(text)
        best = distances[shapelet - first]
        for block in range(len(whole.plus)):
            for lane in range(n):
                # A first column that does not rise lets a match start anywhere in the word.
                slides = shapelets.sliding & (lengths[lane] > size)
                whole.plus[block, lane] = _ZERO if slides else ~_ZERO
        _sweep(whole, (longest_word + 63) >> 6, n, text)
        for lane in range(n):
            best[lane] = size + _rise(whole, lane, lengths[lane])
        if not shapelets.sliding or longest_word <= size:
            continue
        _bound_windows(whole, lengths, size, bounds, least)
        count = 0
        for lane in range(n):
            if lengths[lane] > size:
                # A bound of 0 is an exact match, and needs no measuring.
                best[lane] = size if least.bound[lane] else 0
                jobs[0, count], jobs[1, count] = lane, least.start[lane]
                count += best[lane] > 0
        _measure_windows(whole, windows, jobs, count, text, best)
        for job in range(count):
            bounds[jobs[1, job], jobs[0, job]] = size  # So it is not measured again.
        count = _list_promising(bounds[: longest_word - size + 1], best, jobs)
        _measure_windows(whole, windows, jobs, count, text, best)
    return distances


@inlined
def _new_lanes(longest_word: int, alphabet: int, longest_shapelet: int) -> _Lanes:
    blocks = (longest_word + 63) // 64 + 1  # With one to spare, for reading past the end.
    plus, minus = np.zeros((blocks, _LANES), np.uint64), np.zeros((blocks, _LANES), np.uint64)
    carries = np.empty((longest_shapelet if longest_word > 64 else 1, 2, _LANES), np.uint64)
    return _Lanes(np.zeros((blocks, alphabet, _LANES), np.uint64), plus, minus, carries)


@borrowing
def _sweep(lanes: _Lanes, blocks: int, n: int, text: Array) -> None:
    """Take `n` lanes from their first column, which `plus` gives, to that of the text's end."""
    for block in range(blocks):
        plus, minus = lanes.plus[block], lanes.minus[block]
        minus[:] = 0
        for i in range(len(text)):
            equal = lanes.masks[block, text[i]]
            if blocks == 1:
                for lane in range(n):
                    plus[lane], minus[lane], _, _ = _step(
                        equal[lane], plus[lane], minus[lane], _ONE, _ZERO
                    )
                continue
            rise, fall = lanes.carries[i, 0], lanes.carries[i, 1]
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
    shifted_up, shifted_down = up << _ONE | rise, down << _ONE | fall
    top = np.uint64(63)
    return shifted_down | ~(vertical | shifted_up), shifted_up & vertical, up >> top, down >> top


@inlined
def _rise(lanes: _Lanes, lane: int, length: int) -> int:
    """How much the latest column rises over a word's first `length` symbols."""
    at, last = np.uint64(lane), np.uint64(length >> 6)
    inside = (_ONE << np.uint64(length & 63)) - _ONE
    total = count_ones(lanes.plus[last, at] & inside) - count_ones(lanes.minus[last, at] & inside)
    for block in range(last):
        total += count_ones(lanes.plus[block, at]) - count_ones(lanes.minus[block, at])
    return total


@kernel
def _bound_windows(whole: _Lanes, lengths: Array, size: int, bounds: Array, least: _Least) -> None:
    """Write each window's bound by its start, and find each lane's least.

    The loops over lanes are short and keep to 32 bits, so that they are vectorised.
    """
    n = len(lengths)
    score, last_start = np.empty(n, np.int32), np.empty(n, np.int32)
    for lane in range(n):
        score[lane] = size + _rise(whole, lane, size - 1)
        last_start[lane] = lengths[lane] - size if lengths[lane] > size else -1
    least_bound, least_start = least
    least_bound[:] = _NO_WINDOW
    for end in range(size - 1, lengths.max()):
        plus, minus = whole.plus[end >> 6], whole.minus[end >> 6]
        bit = np.uint64(end & 63)
        start = np.int32(end - size + 1)
        bound = bounds[start]
        for lane in range(n):
            score[lane] += np.int32(plus[lane] >> bit & _ONE) - np.int32(minus[lane] >> bit & _ONE)
        for lane in range(n):
            this, so_far, at = score[lane], least_bound[lane], least_start[lane]
            this = this if start <= last_start[lane] else _NO_WINDOW
            bound[lane] = this
            least_start[lane] = start if this < so_far else at
            least_bound[lane] = min(this, so_far)


@kernel
def _list_promising(bounds: Array, best: Array, jobs: Array) -> int:
    """Make a job of each window whose bound is below its lane's best. Returns their number."""
    count = 0
    promising = np.empty(len(best), np.uint32)  # A bit for each of 32 starts.
    for first in range(0, len(bounds), 32):
        promising[:] = 0
        for start in range(first, min(first + 32, len(bounds))):
            bound, bit = bounds[start], np.uint32(1 << (start - first))
            for lane in range(len(best)):
                promising[lane] |= bit * np.uint32(bound[lane] < best[lane])
        for lane in range(len(best)):
            bits = np.uint64(promising[lane])
            while bits:
                jobs[0, np.uint64(count)] = lane
                jobs[1, np.uint64(count)] = first + np.int64(trailing_zeros(bits))
                count += 1
                bits &= bits - _ONE  # This clears the lowest set bit.
    return count


@borrowing
def _measure_windows(
    whole: _Lanes, windows: _Lanes, jobs: Array, count: int, text: Array, best: Array
) -> None:
    """Copy the first `count` jobs' windows into lanes, measure them, and lower `best`."""
    blocks = (len(text) + 63) >> 6
    fits_one_block = len(whole.masks) == 2  # The other one is the spare.
    for first in range(0, count, _LANES):
        n = min(count - first, _LANES)
        words, starts = jobs[0, first : first + n], jobs[1, first : first + n]
        for block in range(blocks):
            windows.plus[block, :n] = ~_ZERO
            for symbol in range(whole.masks.shape[1]):
                source, target = whole.masks[:, symbol], windows.masks[block, symbol]
                for lane in range(n):
                    word, start = np.uint32(words[lane]), np.uint64(starts[lane])
                    if fits_one_block:
                        target[lane] = source[0, word] >> start
                        continue
                    at, shift = np.uint64(block) + (start >> np.uint64(6)), start & np.uint64(63)
                    # In two steps, because a shift by all 64 bits is undefined.
                    high = source[at + _ONE, word] << _ONE << (np.uint64(63) - shift)
                    target[lane] = source[at, word] >> shift | high
        _sweep(windows, blocks, n, text)
        for lane in range(n):
            word = np.uint32(jobs[0, first + lane])
            best[word] = min(best[word], len(text) + _rise(windows, lane, len(text)))


@kernel
def best_splits(
    counts: Array, edges: Array, sizes: Array, class_sizes: Array, strategy: int
) -> Array:
    """Find the distance at which each shapelet best splits the classes.

    Args:
        counts: Bins by classes: the histograms of distances, end to end.
        edges: Those of each shapelet's bins.
        sizes: Each shapelet's length.
        class_sizes: All the negative and positive rows. Those in no bin have no series.
        strategy: `PLAIN`, `MC` or `LR`.

    Returns:
        A row for each shapelet: the information gain in bits, the margin between the distances on
        the two sides, the threshold (the least distance on the far side), and the fill (the
        distance that a missing series gets).
    """
    splits = np.empty((len(sizes), 4))
    for shapelet in range(len(sizes)):
        histogram = counts[edges[shapelet] : edges[shapelet + 1]]
        missing = class_sizes - histogram.sum(axis=0)
        by_distance = histogram.sum(axis=1)
        if strategy == MC:
            commonest = int(by_distance.argmax())
            splits[shapelet] = _split(histogram, np.zeros_like(missing), commonest)
        elif strategy == PLAIN or not by_distance.any():  # No counted row may have the code.
            splits[shapelet] = _split(histogram, missing, sizes[shapelet])
        else:
            near = _split(histogram, missing, 0)
            far = _split(histogram, missing, np.flatnonzero(by_distance)[-1] + 1)
            splits[shapelet] = near if near[0] > far[0] + EQUAL_GAINS else far
    return splits


@kernel
def _split(counts: Array, missing: Array, fill: int) -> tuple[float, float, float, float]:
    """One row of `best_splits`, with the `missing` rows of each class at the distance `fill`."""
    all_0, all_1 = counts[:, 0].sum() + missing[0], counts[:, 1].sum() + missing[1]
    best_gain = best_margin = threshold = 0.0
    left_0 = left_1 = previous = 0
    for distance in range(max(len(counts), fill + 1)):
        here_0 = here_1 = 0
        if distance < len(counts):
            here_0, here_1 = counts[distance, 0], counts[distance, 1]
        if distance == fill:
            here_0, here_1 = here_0 + missing[0], here_1 + missing[1]
        if not here_0 + here_1:
            continue
        if left_0 + left_1:
            after = _entropy_sum(left_0, left_1) + _entropy_sum(all_0 - left_0, all_1 - left_1)
            gain = max((_entropy_sum(all_0, all_1) - after) / (all_0 + all_1), 0.0)
            margin = distance - previous
            is_tied = gain >= best_gain - EQUAL_GAINS
            if gain > best_gain + EQUAL_GAINS or (is_tied and margin > best_margin):
                best_gain, best_margin, threshold = gain, float(margin), float(distance)
        left_0, left_1 = left_0 + here_0, left_1 + here_1
        previous = distance
    return best_gain, best_margin, threshold, float(fill)


@inlined
def _entropy_sum(a: int, b: int) -> float:
    """The entropy of two counts in bits, times their sum."""
    return float(-a * np.log2(a / (a + b)) - b * np.log2(b / (a + b))) if a and b else 0.0
