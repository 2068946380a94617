"""The shapelet search on set a of PhysioNet 2012, against the same search through rapidfuzz.

    python benchmarks/shapelets.py DIR

Both get the same words and candidates, run on one thread, and must count the same histograms.
Ours is timed with all its work, and rapidfuzz only inside `cdist`.
"""

import sys
import tempfile
import time
from collections import defaultdict

import numpy as np
import polars as pl
from common import machine
from rapidfuzz.distance import Levenshtein
from rapidfuzz.process import cdist

import ehrscale
from ehrscale.features.families.symbolic import search


def through_rapidfuzz(words: list[str], labels: np.ndarray, table: pl.DataFrame, counts) -> float:
    """One call for all the distinct words' windows of a length. Gives the seconds in `cdist`."""
    seconds = 0
    distinct, which = np.unique(words, return_inverse=True)
    distinct = distinct.tolist()
    tally = [np.bincount(which, labels == label) for label in (False, True)]
    for (size,), own in table.group_by("size"):
        steps = [max(len(word) - size, 0) + 1 for word in distinct]
        windows = [w[i : i + size] for w, n in zip(distinct, steps, strict=True) for i in range(n)]
        shapelets = own["shapelet"].to_list()
        started = time.perf_counter()
        found = cdist(shapelets, windows, scorer=Levenshtein.distance, dtype=np.uint8)
        seconds += time.perf_counter() - started
        least = np.minimum.reduceat(found, np.cumsum([0, *steps[:-1]]), axis=1)
        for start, row in zip(own["start"], least, strict=True):
            for label in (0, 1):
                counts[start : start + size + 1, label] = np.bincount(row, tally[label], size + 1)
    return seconds


def main() -> None:
    seconds, count = defaultdict(float), ehrscale.Symbolic._count

    def count_both(family, state, candidates, sample):
        count(family, state, candidates.head(1), sample.drawn(0.01, 0))  # Loads the kernels.
        started = time.perf_counter()
        ours = count(family, state, candidates, sample)
        seconds["ehrscale"] += time.perf_counter() - started
        theirs, history = np.zeros_like(ours), sample.history
        (series,) = family.series(history, most=1 << 24)
        for alphabet, (code, edges, symbols) in family._words(series, history, state).items():
            text = search.spelt(symbols)
            for (name,), table in candidates.filter(alphabet=alphabet).group_by("code"):
                own = np.flatnonzero(code == history.codes.index_of(name))
                words = [text[edges[i] : edges[i + 1]] for i in own]
                labels = sample.labels[series.row[own]]
                seconds["rapidfuzz"] += through_rapidfuzz(words, labels, table, theirs)
        assert np.array_equal(ours[:-1], theirs[:-1])
        print(f"{len(candidates):,} candidates, {len(series.row):,} series, equal histograms")
        return ours

    ehrscale.Symbolic._count = count_both
    pipeline = {
        "name": "shapelets",
        "events": {"format": "physionet2012", "path": sys.argv[1], "sets": {"a": "train"}},
        "cohort": {"kind": "labels"},
        "features": {"shapes": {"kind": "symbolic", "lookback": "all"}},
        "partitions": 1,
    }
    with tempfile.TemporaryDirectory() as store:
        ehrscale.run(pipeline, store=store, workers=1, progress=False)
    ours, theirs = seconds["ehrscale"], seconds["rapidfuzz"]
    print(f"{machine()}\nehrscale {ours:.2f} s, cdist {theirs:.2f} s: {theirs / ours:.1f} times")


if __name__ == "__main__":
    main()
