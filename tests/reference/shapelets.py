"""Words, distances and gains, by their definitions."""

from collections import Counter
from math import log2
from statistics import NormalDist, fmean, pstdev


def word(values, alphabet):
    mean, spread, noise = fmean(values), pstdev(values), 2e-7 * max(map(abs, values))
    cuts = [NormalDist().inv_cdf(k / alphabet) for k in range(1, alphabet)]
    scores = [(v - mean) / spread if min(spread, abs(v - mean)) > noise else 0 for v in values]
    return "".join(chr(ord("a") + sum(cut <= z for cut in cuts)) for z in scores)


def levenshtein(a, b):
    row = list(range(len(b) + 1))
    for i, x in enumerate(a, 1):
        above, row = row, [i]
        for j, y in enumerate(b):
            row.append(min(above[j] + (x != y), above[j + 1] + 1, row[j] + 1))
    return row[-1]


def distance(shapelet, text, measure=levenshtein):
    starts = range(max(len(text) - len(shapelet), 0) + 1)
    return min(measure(shapelet, text[start : start + len(shapelet)]) for start in starts)


def entropy(labels):
    return -sum(n / len(labels) * log2(n / len(labels)) for n in Counter(labels).values())


def gain(distances, labels):
    pairs = [(d, label) for d, label in zip(distances, labels, strict=True) if d is not None]
    gains = [0]
    for cut in sorted({d for d, _ in pairs})[1:]:
        sides = [[label for d, label in pairs if (d < cut) == side] for side in (True, False)]
        rest = sum(len(side) / len(pairs) * entropy(side) for side in sides)
        gains.append(entropy([label for _, label in pairs]) - rest)
    return max(gains)


def gain_under(strategy, shapelet, words, labels):
    found = [distance(shapelet, text) if text else None for text in words]
    far = max(d for d in found if d is not None) + 1
    fills = {"plain": [len(shapelet)], "mc": [None], "lr": [0, far]}[strategy]
    return max(gain([fill if d is None else d for d in found], labels) for fill in fills)
