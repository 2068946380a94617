"""Sequences of itemsets on vertical bitmaps: one bit for each row, in each step of each item."""

from typing import NamedTuple

import numpy as np

from ehrscale.kernels.bits import count_ones
from ehrscale.kernels.jit import Array, inlined, kernel

PARENT, ITEM, SAME_STEP, POSITIVES, NEGATIVES = range(5)
_ONE = np.uint64(1)


class Bitmaps(NamedTuple):
    bits: Array  # Items by steps, oldest first, by words. Positive rows have the first words.
    positive_words: int


@kernel
def set_bits(item: Array, step: Array, place: Array, bits: Array) -> None:
    for entry in range(len(item)):
        bits[item[entry], step[entry], place[entry] >> 6] |= _ONE << np.uint64(place[entry] & 63)


@kernel
def mine(
    bitmaps: Bitmaps, firsts: Array, fewest: tuple[int, int], longest: int, most: int
) -> Array:
    """Depth first, each pattern that starts with one of `firsts` and is frequent in either class.

    A row of the result has a pattern's parent, its last item, and its counts. The search stops
    at one more than `most`. As in SPAM, a child tries only what extended its parent.
    """
    bits, split = bitmaps
    items, steps, words = bits.shape
    # For each depth: where the pattern ends, and the steps after its earliest end.
    masks = np.zeros((longest + 1, 2, steps, words), np.uint64)
    masks[0, 0] = ~np.uint64(0)
    # Its frequent extensions, in later steps and then in the same, with their counts.
    children = np.empty((longest + 1, 2 * items, 3), np.int32)
    later, size = np.zeros(longest + 1, np.int64), np.zeros(longest + 1, np.int64)
    cursor, node = np.zeros(longest + 1, np.int64), np.full(longest + 1, -1, np.int32)
    found, n, scratch = np.empty((1024, 5), np.int32), 0, np.empty(words, np.uint64)
    for item in range(items):
        a, b = _support(masks[0, 0], bits[item], 0, split, scratch)
        if a >= fewest[0] or b >= fewest[1]:
            children[0, size[0]] = item, a, b
            size[0] += 1
    later[0], depth = size[0], 0
    while depth >= 0 and n <= most:
        place = cursor[depth]
        if place == size[depth]:
            depth -= 1
            continue
        cursor[depth] += 1
        item, is_same = children[depth, place, 0], place >= later[depth]
        if depth == 0 and not firsts[item]:
            continue
        if n == len(found):
            found = np.concatenate((found, found))
        found[n, PARENT], found[n, ITEM], found[n, SAME_STEP] = node[depth], item, is_same
        found[n, POSITIVES], found[n, NEGATIVES] = (
            children[depth, place, 1],
            children[depth, place, 2],
        )
        n += 1
        if depth + 1 == longest:
            continue
        first = _extend(masks[depth, np.int64(is_same)], bits[item], masks[depth + 1])
        count = 0
        for same in range(2):
            start = place + 1 if same else 0
            stop = size[depth] if same and is_same else later[depth]
            mask = masks[depth + 1, same]
            for other in range(start, stop if first + 1 - same < steps else start):
                own = children[depth, other, 0]
                a, b = _support(mask, bits[own], first + 1 - same, split, scratch)
                if a >= fewest[0] or b >= fewest[1]:
                    children[depth + 1, count, 0] = own
                    children[depth + 1, count, 1], children[depth + 1, count, 2] = a, b
                    count += 1
            if not same:
                later[depth + 1] = count
        depth += 1
        size[depth], cursor[depth], node[depth] = count, 0, n - 1
    return found[:n].copy()


@inlined
def _extend(mask: Array, bits: Array, out: Array) -> int:
    """Returns the first step in which any row ends."""
    first = len(mask)
    for step in range(len(mask)):
        anywhere = np.uint64(0)
        for word in range(mask.shape[1]):
            out[1, step, word] = mask[step, word] & bits[step, word]
            anywhere |= out[1, step, word]
        if anywhere:
            first = min(first, step)
    for step in range(1, len(mask)):
        for word in range(mask.shape[1]):
            out[0, step, word] = out[0, step - 1, word] | out[1, step - 1, word]
    return first


@inlined
def _support(mask: Array, bits: Array, first: int, split: int, scratch: Array) -> tuple[int, int]:
    for word in range(len(scratch)):
        scratch[word] = mask[first, word] & bits[first, word]
    for step in range(first + 1, len(mask)):
        for word in range(len(scratch)):
            scratch[word] |= mask[step, word] & bits[step, word]
    positives = everyone = 0
    for word in range(split):
        positives += count_ones(scratch[word])
    for word in range(len(scratch)):
        everyone += count_ones(scratch[word])
    return positives, everyone - positives


@kernel
def match(
    row: Array,
    item: Array,
    step: Array,
    items: int,
    tree: Array,
    output: Array,
    entry: int,
    enough: int,
) -> tuple[int, Array, Array]:
    """The next entry, and each row and `output` of the patterns that rows contain.

    `tree` has rows of a parent, an item and whether in the same step, with parents first.
    """
    rows, found = (
        np.empty(enough + len(tree) + 1, np.int32),
        np.empty(enough + len(tree) + 1, np.int32),
    )
    steps_of, n = np.zeros(items, np.uint64), 0
    # The steps after each pattern's earliest end, and its ends. The last row is the root's.
    masks = np.full((len(tree) + 1, 2), ~np.uint64(0))
    while entry < len(row) and n < enough:
        own = row[entry]
        steps_of[:] = 0
        while entry < len(row) and row[entry] == own:
            steps_of[item[entry]] |= _ONE << np.uint64(step[entry])
            entry += 1
        for node in range(len(tree)):
            ends = (
                masks[tree[node, PARENT], tree[node, SAME_STEP]]
                & steps_of[np.uint32(tree[node, ITEM])]
            )
            masks[node, 0], masks[node, 1] = ~(ends ^ (ends - _ONE)), ends
            rows[np.uint64(n)], found[np.uint64(n)] = own, output[node]
            n += (ends != 0) & (output[node] >= 0)
    return entry, rows[:n], found[:n]
