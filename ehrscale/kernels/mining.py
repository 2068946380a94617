"""Sequences of itemsets on vertical bitmaps: one bit for each row, in each step of each item.

A pattern has two masks of steps. One marks the steps after its earliest end, where an item may
follow it. The other marks the steps in which it can end, where an item may join its last itemset.
"""

from typing import NamedTuple

import numpy as np

from ehrscale.kernels.bits import count_ones
from ehrscale.kernels.jit import Array, inlined, kernel

# The columns of a tree of patterns. A pattern of one item has the parent -1.
PARENT, ITEM, SAME_STEP, POSITIVES, NEGATIVES = range(5)
# The two masks, in the order of `SAME_STEP`.
_AFTER, _ENDS = range(2)
_ONE = np.uint64(1)


class Bitmaps(NamedTuple):
    """Which training rows have each item in each step.

    Attributes:
        bits: Items by steps, oldest first, by uint64 words of 64 rows.
        positive_words: The positive rows have this many words, and come first.
    """

    bits: Array
    positive_words: int


@kernel
def set_bits(item: Array, step: Array, position: Array, bits: Array) -> None:
    """Enter items into a bitmap.

    Args:
        item: Each entry's item.
        step: Its step.
        position: The bit of its row.
        bits: Items by steps by words.
    """
    for entry in range(len(item)):
        bit = _ONE << np.uint64(position[entry] & 63)
        bits[item[entry], step[entry], position[entry] >> 6] |= bit


@kernel
def mine(
    bitmaps: Bitmaps, may_start: Array, min_counts: tuple[int, int], longest: int, most: int
) -> Array:
    """Find the patterns that are frequent in either class, depth first.

    As in SPAM, a pattern is extended only by the items that extended its parent.

    Args:
        bitmaps: The training rows.
        may_start: By item, whether a pattern may start with it.
        min_counts: The positive rows, and the negative rows, that make a pattern frequent.
        longest: The most items in a pattern.
        most: The search stops at one more pattern than this.

    Returns:
        A tree: a row for each pattern, with parents first, and the columns `PARENT` to `NEGATIVES`.
    """
    bits, positive_words = bitmaps
    min_positives, min_negatives = min_counts
    items, steps, words = bits.shape
    # The search's stack. Each depth has a pattern, of which the first is empty: its row in the
    # tree, its masks, and its frequent extensions as an item and two counts. Extensions in a
    # later step come before those in the same step.
    node = np.full(longest + 1, -1, np.int32)
    masks = np.zeros((longest + 1, 2, steps, words), np.uint64)
    masks[0, _AFTER] = ~np.uint64(0)
    children = np.empty((longest + 1, 2 * items, 3), np.int32)
    child_count = np.zeros(longest + 1, np.int64)
    later_count = np.zeros(longest + 1, np.int64)
    next_child = np.zeros(longest + 1, np.int64)

    tree = np.empty((1024, 5), np.int32)
    scratch = np.empty(words, np.uint64)
    for item in range(items):
        positives, negatives = _support(masks[0, _AFTER], bits[item], 0, positive_words, scratch)
        if positives >= min_positives or negatives >= min_negatives:
            children[0, child_count[0]] = item, positives, negatives
            child_count[0] += 1
    later_count[0] = child_count[0]
    depth = n = 0
    while depth >= 0 and n <= most:
        child = next_child[depth]
        if child == child_count[depth]:
            depth -= 1
            continue
        next_child[depth] += 1
        item = children[depth, child, 0]
        is_same_step = child >= later_count[depth]
        if depth == 0 and not may_start[item]:
            continue
        if n == len(tree):
            tree = np.concatenate((tree, tree))
        tree[n, PARENT], tree[n, ITEM], tree[n, SAME_STEP] = node[depth], item, is_same_step
        tree[n, POSITIVES] = children[depth, child, 1]
        tree[n, NEGATIVES] = children[depth, child, 2]
        n += 1
        if depth + 1 == longest:
            continue
        first_end = _extend(masks[depth, np.int64(is_same_step)], bits[item], masks[depth + 1])
        count = 0
        for same_step in range(2):
            # The items of one step ascend, so only later siblings can join this item.
            start = child + 1 if same_step else 0
            stop = child_count[depth] if same_step and is_same_step else later_count[depth]
            mask = masks[depth + 1, same_step]
            first_step = first_end + 1 - same_step
            for sibling in range(start, stop if first_step < steps else start):
                added = children[depth, sibling, 0]
                positives, negatives = _support(
                    mask, bits[added], first_step, positive_words, scratch
                )
                if positives >= min_positives or negatives >= min_negatives:
                    children[depth + 1, count, 0] = added
                    children[depth + 1, count, 1] = positives
                    children[depth + 1, count, 2] = negatives
                    count += 1
            if not same_step:
                later_count[depth + 1] = count
        depth += 1
        child_count[depth] = count
        next_child[depth] = 0
        node[depth] = n - 1
    return tree[:n].copy()


@inlined
def _extend(mask: Array, bits: Array, out: Array) -> int:
    """Write the masks of a pattern with one more item. Return the first step where it can end."""
    first_end = len(mask)
    for step in range(len(mask)):
        in_any_row = np.uint64(0)
        for word in range(mask.shape[1]):
            out[_ENDS, step, word] = mask[step, word] & bits[step, word]
            in_any_row |= out[_ENDS, step, word]
        if in_any_row:
            first_end = min(first_end, step)
    for step in range(1, len(mask)):
        for word in range(mask.shape[1]):
            out[_AFTER, step, word] = out[_AFTER, step - 1, word] | out[_ENDS, step - 1, word]
    return first_end


@inlined
def _support(
    mask: Array, bits: Array, first_step: int, positive_words: int, scratch: Array
) -> tuple[int, int]:
    """The positive and the negative rows that have an item in any step of a mask."""
    for word in range(len(scratch)):
        scratch[word] = mask[first_step, word] & bits[first_step, word]
    for step in range(first_step + 1, len(mask)):
        for word in range(len(scratch)):
            scratch[word] |= mask[step, word] & bits[step, word]
    positives = everyone = 0
    for word in range(positive_words):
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
    code_of_pattern: Array,
    entry: int,
    enough: int,
) -> tuple[int, Array, Array]:
    """Find the patterns that a batch of rows contains. Here a mask is one word, a bit for a step.

    Args:
        row: Each entry's row, ascending.
        item: Its item.
        step: Its step, under 64.
        items: The number of distinct items.
        tree: The columns `PARENT`, `ITEM` and `SAME_STEP` of the patterns, with parents first.
        code_of_pattern: What to report each pattern as, or -1 for one that only leads to others.
        entry: The batch's first entry.
        enough: The size of a batch, in matches.

    Returns:
        The next batch's first entry, and each match's row and code.
    """
    out_row = np.empty(enough + len(tree) + 1, np.int32)
    out_code = np.empty(enough + len(tree) + 1, np.int32)
    n = 0
    steps_of = np.zeros(items, np.uint64)
    # The last masks are those of the root, so the parent -1 finds them.
    masks = np.full((len(tree) + 1, 2), ~np.uint64(0))
    while entry < len(row) and n < enough:
        this_row = row[entry]
        steps_of[:] = 0
        while entry < len(row) and row[entry] == this_row:
            steps_of[item[entry]] |= _ONE << np.uint64(step[entry])
            entry += 1
        for node in range(len(tree)):
            allowed = masks[tree[node, PARENT], tree[node, SAME_STEP]]
            ends = allowed & steps_of[np.uint32(tree[node, ITEM])]
            masks[node, _AFTER] = ~(ends ^ (ends - _ONE))  # The bits above the lowest of `ends`.
            masks[node, _ENDS] = ends
            out_row[np.uint64(n)], out_code[np.uint64(n)] = this_row, code_of_pattern[node]
            n += (ends != 0) & (code_of_pattern[node] >= 0)
    return entry, out_row[:n], out_code[:n]
