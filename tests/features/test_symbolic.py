"""Against the values of Bagattini et al. (2019), their definitions, rapidfuzz and saxpy."""

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from rapidfuzz.distance import Levenshtein
from saxpy.alphabet import cuts_for_asize
from saxpy.paa import paa
from saxpy.sax import ts_to_string
from saxpy.znorm import znorm

from ehrscale.core.errors import DataError
from ehrscale.features.families.discretisers import breakpoints
from ehrscale.features.families.symbolic import search
from ehrscale.kernels import shapelets, words
from tests.reference import shapelets as reference
from tests.support import day

ONE = pl.Series(["c"])


def sax(values, alphabet, width=0):
    edges, scores = words.reduce_series(
        np.array([0, len(values)]), np.array(values, float), width, True
    )
    return search.spelt(
        words.to_levels(edges, scores, np.zeros(1, "i4"), breakpoints(alphabet)[None])
    )


def candidates(*pieces, sliding=True):
    table = pl.DataFrame({"code": "c", "alphabet": 5, "shapelet": pieces, "longest": 999})
    return search.with_histogram_ranges(table, sliding=sliding)


def as_words(texts):
    return shapelets.Words(np.zeros(len(texts), "i4"), *search.symbols_of(texts))


def distances(shapelet, texts, sliding=True):
    laid_out, _ = search.for_kernel(candidates(shapelet), ONE, 5, sliding=sliding)
    out = np.empty((1, len(texts)), "f4")
    shapelets.measure_distances(as_words(texts), laid_out, np.zeros(1, "i8"), out)
    return out[0].tolist()


def chosen(pieces, texts, labels, strategy, keep=1):
    table, labels = candidates(*pieces), np.array(labels, bool)
    counts, has = np.zeros((table["stop"][-1], 2), "i8"), np.array([bool(text) for text in texts])
    laid_out, _ = search.for_kernel(table, ONE, 5, sliding=True)
    shapelets.count_distances(
        as_words([*filter(None, texts)]), labels[has], laid_out, np.array(table["start"]), counts
    )
    return search.choose(table, counts, np.bincount(labels, minlength=2), strategy, keep)


def test_breakpoints_means_and_words():
    assert breakpoints(3) == pytest.approx([-0.430727, 0.430727], abs=1e-6)
    assert breakpoints(4) == pytest.approx([-0.674490, 0, 0.674490], abs=1e-6)
    assert breakpoints(5)[2:] == pytest.approx([0.253347, 0.841621], abs=1e-6)
    means = words.reduce_series(np.array([0, 5]), np.arange(1.0, 6), 2, False)[1]
    assert means == pytest.approx([1.8, 4.2])
    assert [sax([1, 2, 3, 4, 5], a) for a in (2, 3, 5)] == ["aabbb", "aabcc", "abcde"]
    assert [sax([5, 5, 5], a) for a in (2, 3, 5)] == ["bbb", "bbb", "ccc"]
    assert sax(np.float32([1.1, 1.2, 1.3]), 2) == "abb"


@given(st.integers(0, 10**6), st.integers(2, 40), st.integers(2, 12), st.sampled_from([3, 5]))
def test_words_equal_saxpys(seed, size, width, alphabet):
    values = np.random.default_rng(seed).normal(size=size)
    assert sax(values, alphabet) == reference.word(values.tolist(), alphabet)
    means = paa(znorm(values), min(width, size))
    assert sax(values, alphabet, width) == ts_to_string(means, cuts_for_asize(alphabet))


def test_distances():
    assert distances("abba", ["cabbac", "ab", "cc"]) == [0, 2, 4]
    assert distances("abba", ["cabbac"], sliding=False) == [2]
    assert distances("abab", ["baba"]) == distances("aab", ["abaa"]) == [2]


@given(
    st.integers(0, 10**6), st.sampled_from([1, 2, 5, 12, 63, 64, 65, 128, 150]), st.integers(2, 5)
)
def test_distances_equal_rapidfuzzs(seed, size, alphabet):
    random = np.random.default_rng(seed)
    texts = [
        search.spelt(random.integers(alphabet, size=random.integers(1, 2 * size + 9)))
        for _ in range(20)
    ]
    piece = search.spelt(random.integers(alphabet, size=size))
    texts += [f"ab{piece[1:]}{piece[: size // 2]}", piece]
    assert distances(piece, texts) == [
        reference.distance(piece, t, Levenshtein.distance) for t in texts
    ]
    assert distances(piece, texts, sliding=False) == [Levenshtein.distance(piece, t) for t in texts]


@pytest.mark.parametrize(
    ("strategy", "gain", "fill"), [("lr", 0.458106, 0), ("plain", 0.152007, 3), ("mc", 1, 0)]
)
def test_the_authors_example(strategy, gain, fill):
    texts = ["aaabbaacc", "bbbaaaccaa", "aaaabcbcab", "bcbcb", *[""] * 5]
    labels = [1, 0, 1, 0, 1, 1, 1, 0, 1]
    best = chosen(["aaab", "aab", "b"], texts, labels, strategy)
    assert best.select("shapelet", "threshold", "gain", "fill").row(0) == (
        "aab",
        1,
        pytest.approx(gain, abs=1e-6),
        fill,
    )
    assert distances("aab", texts[:4]) == [0, 1, 0, 2]
    assert chosen(["b"], texts, labels, "lr")["gain"][0] == pytest.approx(0.072780, abs=1e-6)


@given(
    st.lists(st.text("abc", min_size=1, max_size=5), min_size=1, max_size=5, unique=True),
    st.lists(st.tuples(st.text("abc", max_size=7), st.booleans()), max_size=20),
    st.sampled_from(["plain", "mc", "lr"]),
)
def test_gains_equal_the_definition(pieces, rows, strategy):
    texts, labels = zip(*rows, ("ab", True), strict=True)
    best = chosen(pieces, texts, labels, strategy, keep=5)
    expected = {piece: reference.gain_under(strategy, piece, texts, labels) for piece in pieces}
    assert dict(best.select("shapelet", "gain").rows()) == pytest.approx(expected)
    assert best["gain"][0] == pytest.approx(max(expected.values()))
    assert best["gain_lr"][0] >= best["gain_plain"][0] - 1e-12


def test_pieces_are_drawn_uniformly():
    keys = np.array([3, 2**63 + 11], "u8")
    _, start, stop = words.draw_pieces(
        np.array([0, 1, 3]), np.zeros(2, "i4"), keys, np.full(1, np.inf), 4000
    )
    pieces, counts = np.unique(10 * start + stop, return_counts=True)
    assert dict(zip(pieces, counts / 4000, strict=True)) == pytest.approx(
        {1: 0.5, 12: 0.125, 13: 0.25, 23: 0.125}, abs=0.03
    )


SERIES = {1: [1, 5, 1], 2: [2, 9, 2, 2], 3: [1, 2, 3], 4: [7], 5: [], 6: [3, 2, 1]}


@pytest.fixture
def series(project):
    events = [
        (s, day(at), "K", v) for s, values in SERIES.items() for at, v in enumerate(values, 1)
    ]
    project.events(*events, (1, day(1), "rare", 1), (4, day(1), "K"), (2, day(2), "K", 9))
    project.labels(*[(subject, day(9), "train", subject < 3) for subject in SERIES])
    return lambda **options: project.run({"kind": "symbolic", **options})


@pytest.mark.parametrize("method", ["shapelet", "subsequence"])
def test_through_the_store(project, series, method):
    result = series(max_sparsity=0.5, method=method)
    best = pl.read_parquet(
        f"{project.store.url}/{result.manifest.features['w'].state['shapelets'].path}"
    ).row(0, named=True)
    measure = reference.distance if method == "shapelet" else reference.levenshtein
    expected = [
        measure(best["shapelet"], reference.word(v, best["alphabet"])) if v else best["fill"]
        for v in SERIES.values()
    ]
    assert result.features.to_polars().to_dict(as_series=False)[f"w/K/90d/{method}"] == expected
    assert len(result.features.columns) == 1
    assert method != "shapelet" or best["gain"] == pytest.approx(0.918296)


def test_lengths_words_and_pooled_levels(series):
    table = series(method="length", words=2, word_alphabet=2, codes="K").features.to_polars()
    assert table["w/K/90d/length"].to_list() == [3, 4, 3, 1, 0, 3]
    assert table["w/K/90d/word_ab"].to_list() == [1, 1, 1, 0, 0, 0]
    pooled = series(shapelets=0, words=1, word_alphabet=2, scope="code", codes="K")
    assert pooled.features.to_polars()["w/K/90d/word_b"].to_list() == [
        1,
        1,
        1,
        1,
        0,
        1,
    ]  # The mean is 41 / 14.
    assert series(shapelets=2, codes="K").features.columns["aggregation"].to_list() == [
        "shapelet",
        "shapelet_2",
    ]


def test_shapelets_need_labels(project, series):
    project.write("labels.csv", f"subject_id,prediction_time,split\n1,{day(9)},train\n")
    with pytest.raises(DataError, match="learns from training labels"):
        series()


def test_a_rare_code_is_cut_by_its_own_values_whatever_the_sample(project):
    rare = [(7, day(1, hour), "rare", hour) for hour in range(3)]
    project.events(*[(s, day(1), "common", s) for s in range(200)], *rare)
    project.labels(*[(s, day(2), "train", s % 2 == 0) for s in range(200)])
    table = project.table(
        {"kind": "symbolic", "scope": "code", "sample": 5, "shapelets": 0, "words": 1}
    )
    assert [table[f"w/rare/90d/word_{letter}"][7] for letter in "abc"] == [1, 1, 1]
    assert "cuts" in project.store.learned("p", "w")


@pytest.mark.parametrize(("lookback", "length"), [("2d", 1), ("stay", 2), ("all", 3)])
def test_a_series_reaches_back_as_far_as_its_lookback(project, lookback, length):
    project.events(*[(1, day(number), "K", number) for number in (1, 4, 8, 12)])
    project.write(
        "labels.csv", f"subject_id,prediction_time,stay_start,split\n1,{day(9)},{day(4)},train"
    )
    block = {"kind": "symbolic", "lookback": lookback, "method": "length"}
    assert project.table(block)[f"w/K/{lookback}/length"] == [length]
