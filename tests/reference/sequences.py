"""Patterns of itemsets and of intervals, by trying everything."""

from collections import defaultdict
from itertools import combinations
from statistics import fmean


def contains(sequence, pattern):
    steps = iter(sequence)
    return all(any(set(itemset) <= step for step in steps) for itemset in pattern)


def frequent(classes, fewest, longest):
    """Each pattern, as a tuple of sorted tuples, with its count in each class of sequences."""
    items = sorted(
        {item for own in classes for sequence in own for step in sequence for item in step}
    )
    found, level = {}, [()]
    for _ in range(longest):
        longer = [(*p, (item,)) for p in level for item in items]
        longer += [
            (*p[:-1], (*p[-1], item)) for p in level for item in items if p and item > p[-1][-1]
        ]
        counts = {p: tuple(sum(contains(s, p) for s in own) for own in classes) for p in longer}
        level = [p for p in longer if any(map(int.__ge__, counts[p], fewest, strict=True))]
        found |= {pattern: counts[pattern] for pattern in level}
    return found


def relation(a, b):
    return "before" if a[1] <= b[0] else "contains" if b[1] <= a[1] or a[0] == b[0] else "overlaps"


def interval_patterns(sequence, longest):
    """Each pattern of one sequence of sets, by name, with its mean duration."""
    intervals = []
    for start, step in enumerate(sequence):
        for symbol in step - (sequence[start - 1] if start else set()):
            end = next(
                (i for i in range(start, len(sequence)) if symbol not in sequence[i]), len(sequence)
            )
            intervals.append((start, end, symbol))
    durations = defaultdict(list)
    for size in range(1, longest + 1):
        for chosen in combinations(sorted(intervals), size):
            name = chosen[0][2] + "".join(
                f" ({', '.join(relation(a, b) for a in chosen[:i])}) {b[2]}"
                for i, b in enumerate(chosen[1:], 1)
            )
            durations[name].append(max(end for _, end, _ in chosen) - chosen[0][0])
    return {name: fmean(each) for name, each in durations.items()}
