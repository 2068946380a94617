"""Against the values of Casanova et al. (2022), and against brute force."""

import re

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ehrscale
from ehrscale.core.errors import DataError, SpecError
from ehrscale.features.families.discretisers import Discretiser
from ehrscale.features.families.patterns.odds import Odds, PatternSelection
from tests.reference import sequences as reference
from tests.support import REPOSITORY, Project, day

EVERY = {"kind": "patterns", "selection": "frequent", "keep": None, "max_length": 9}
SEQUENCES = st.lists(
    st.lists(st.sets(st.sampled_from("abc")), min_size=5, max_size=5), min_size=1, max_size=6
)


def stored(project, positives, negatives, block, **options):
    """The features of sequences of sets, a day apart, by subject and code."""
    rows = [*positives, *negatives]
    events = [
        (s, day(5 + at), item)
        for s, sequence in enumerate(rows)
        for at, step in enumerate(sequence)
        for item in step
    ]
    project.events(*events, (0, day(1), "a"))
    project.labels(*[(s, day(9), "train", s < len(positives)) for s in range(len(rows))])
    features = project.run(block, **options).features
    return dict(zip(features.columns["code"], features.to_numpy().T.tolist(), strict=True))


def test_the_worked_example(project):
    sequences = [["ab", "c", "a"], ["a", "bc"], ["ab", "c"], ["b", "a", "c"]]
    columns = stored(project, sequences, [[]], EVERY | {"support": 0.5})
    supports = {
        "a": 4,
        "b": 4,
        "c": 4,
        "a & b": 2,
        "a < c": 4,
        "b < a": 2,
        "b < c": 3,
        "a & b < c": 2,
    }
    assert {name: sum(column) for name, column in columns.items()} == supports


@given(SEQUENCES, SEQUENCES, st.sampled_from([0.3, 0.5, 1]), st.sampled_from([1, 4]))
def test_mining_equals_brute_force(tmp_path_factory, positives, negatives, support, partitions):
    project, classes = Project(tmp_path_factory.mktemp("mining")), (positives, negatives)
    fewest = [int(np.ceil(support * len(members) - 1e-9)) for members in classes]
    expected = {
        " < ".join(map(" & ".join, p)): [reference.contains(s, p) for s in positives + negatives]
        for p in reference.frequent(classes, fewest, 4)
    }
    block = EVERY | {"support": support, "max_length": 4}
    assert stored(project, positives, negatives, block, partitions=partitions) == expected


@given(SEQUENCES, SEQUENCES)
def test_intervals_equal_brute_force(tmp_path_factory, positives, negatives):
    by_row = [reference.interval_patterns(sequence, 3) for sequence in positives + negatives]
    classes = by_row[: len(positives)], by_row[len(positives) :]
    names = {
        n
        for members in classes
        for row in members
        for n in row
        if sum(n in r for r in members) >= 0.6 * len(members) - 1e-9
    }
    block = {"kind": "intervals", "lookback": "5d", "step": "1d"}
    columns = stored(Project(tmp_path_factory.mktemp("intervals")), positives, negatives, block)
    assert columns == {name: pytest.approx([row.get(name, 0) for row in by_row]) for name in names}


def test_the_relations_of_intervals(project):
    rows = [["a", "a", "b", "b"], ["a", "a", "ab", "b", "b"], ["a", "ab", "ab", "ab", "ab"]]
    columns = stored(
        project, rows, [[]], {"kind": "intervals", "lookback": "5d", "step": "1d", "support": 0.1}
    )
    assert [columns[f"a ({r}) b"][i] for i, r in enumerate(["before", "overlaps", "contains"])] == [
        4,
        5,
        5,
    ]


@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        (10, 0, (98.0519, 24.2060, 397.1818, 98.99)),
        (6, 1, (27.9259, 6.7076, 116.2646, 96.54)),
        (14, 109, (0.4733, 0.2587, 0.8659, 32.12)),
        (14, 1, (72.3014, 23.7094, 220.4813, 98.64)),
        (9, 0, (87.1154, 20.5621, 369.0811, 98.87)),
        (44, 111, (2.4613, 1.5428, 3.9266, 71.11)),
        (23, 56, (2.0664, 1.1956, 3.5716, 67.39)),
        (43, 150, (1.4855, 0.9313, 2.3695, 59.77)),
        (5, 70, (0.2683, 0.1108, 0.6494, 21.15)),
        (35, 176, (0.7725, 0.4811, 1.2404, 43.58)),
        (0, 30, (0.0671, 0.0080, 0.5588, 6.28)),
        (29, 126, (1, 0.6099, 1.6395, 50)),
        (87, 378, (1, 0, np.inf, 50)),
    ],
)
def test_odds_ratios(a, b, expected):
    odds = Odds.of(np.array(a), np.array(b), 87, 378, "miettinen")
    assert (odds.ratio, odds.low, odds.high) == pytest.approx(expected[:3], abs=5e-5)
    assert 100 * odds.risk == pytest.approx(expected[3], abs=0.005)


def test_woolfs_interval():
    odds = Odds.of(np.array(10), np.array(0), 87, 378, "woolf")
    assert (odds.low, odds.high) == pytest.approx((5.67, 1696.57), abs=0.005)


def selected(parent, *children, **options):
    tree = np.array([[-1, 0, 0, *parent], *([0, i, 0, *child] for i, child in enumerate(children))])
    return (
        PatternSelection(**options)
        .selected(tree, Odds.of(tree[:, 3], tree[:, 4], 87, 378, "miettinen"))
        .tolist()
    )


@pytest.mark.parametrize("selection", ["differential", "intervals", "both"])
def test_parents_and_children(selection):
    for pair in (((23, 56), (10, 0)), ((44, 111), (9, 0)), ((14, 109), (6, 1))):
        assert selected(*pair, selection=selection) == [True, True]
    assert selected((43, 150), (5, 70), selection=selection) == [selection == "differential", True]
    family = (23, 56), (9, 0), (20, 50), (10, 0), (10, 0)
    assert selected(*family, selection=selection, extensions="all") == [
        True,
        True,
        False,
        True,
        True,
    ]
    assert selected(*family, selection=selection, keep_parents=False) == [
        False,
        False,
        False,
        True,
        False,
    ]


def test_thresholds_and_jumping_patterns():
    counts = (14, 1), (6, 1), (0, 30), (23, 56)
    assert selected(*counts, selection="threshold") == [True, True, True, False]
    assert selected(*counts, selection="threshold", odds_above=32, odds_below=0.04) == [
        True,
        False,
        False,
        False,
    ]
    assert selected(*counts, selection="jep") == [False, False, True, False]


@pytest.mark.parametrize(
    ("method", "cuts"), [("quantiles", [2.5]), ("equal_width", [5.5]), ("sax", [4])]
)
def test_discretisers(method, cuts):
    values = pl.DataFrame({"code": list("aaaabb"), "value": [3.0, 1, 10, 2, 7, 7]})
    assert Discretiser(method=method, levels=2).fit(values).rows() == [("a", cuts), ("b", [])]


def test_ucpd_cuts_correlated_codes_between_their_clusters():
    hidden = np.repeat(np.arange(6.0), 20) + np.tile(np.linspace(-0.1, 0.1, 20), 6)
    wide = pl.DataFrame({"a": hidden, "b": 100 - 10 * hidden}).with_row_index("step")
    (_, a), (_, b) = (
        Discretiser(method="ucpd").fit(wide.unpivot(index="step", variable_name="code")).rows()
    )
    assert a == pytest.approx(np.arange(5) + 0.5, abs=0.1)
    assert b == pytest.approx(100 - 10 * np.array(a[::-1]))


def test_cuts_are_learned_from_training_rows_and_hold_as_typed(project):
    values = enumerate([1, 2, 3, 4, 1000, 2000])
    project.events(
        *[(s, day(9), "X", v) for s, v in values], (5, day(9), "Z", 1), (0, day(9), "pH", 7.35)
    )
    project.labels(*[(s, day(9), "train" if s < 4 else "test", s % 2 == 0) for s in range(6)])
    discretiser = {"levels": 2, "cuts": {"pH": [7.35, 7.45]}}
    result = project.run(EVERY | {"discretiser": discretiser, "max_length": 1})
    cuts = pl.read_parquet(
        f"{project.store.url}/{result.manifest.features['w'].state['cuts'].path}"
    )
    assert cuts.row(0) == ("X", [2.5])
    assert result.features.columns["description"].to_list() == [
        "X high (2.5 or more)",
        "X low (under 2.5)",
        "pH 7.35 to 7.45",
    ]


@pytest.mark.parametrize(
    ("aggregation", "item"),
    [
        ("mean", "U[20 to 100]"),
        ("sum", "U[100 or more]"),
        ("last", "U[under 20]"),
        ("present", "U"),
    ],
)
def test_what_a_step_holds(project, aggregation, item):
    project.events((0, day(9, -2), "U", 50), (0, day(9, -2), "U", 60), (0, day(9), "U", 10))
    project.labels((0, day(9), "train", True), (1, day(9)))
    block = EVERY | {"aggregation": aggregation, "discretiser": {"cuts": {"U": [20, 100]}}}
    assert project.run(block).features.columns["code"].to_list() == [item]


def test_a_search_that_explodes_or_cannot_tell_is_refused(project):
    with pytest.raises(SpecError, match=r"Raise `support` \(now 0.08\), lower `max_length`"):
        stored(
            project, [["abcdefghijkl"] * 5], [[]], EVERY | {"max_length": 40, "max_patterns": 5000}
        )
    with pytest.raises(DataError, match="same label"):
        stored(project, [["a"]], [], EVERY)


@pytest.fixture
def hospital():
    cohort = {"kind": "outcome", "index": "HOSPITAL_ADMISSION", "until": "HOSPITAL_DISCHARGE"}
    cuts = {"LAB//pH": [7.35, 7.45], "LAB//lactate": [0.5, 2]}
    block = {"kind": "patterns", "codes": list(cuts), "lookback": "48h", "step": "12h"}
    return {
        "name": "p",
        "events": {"format": "synthetic", "scenario": "hospital", "subjects": 2500},
        "cohort": cohort | {"outcome": "MEDS_DEATH", "offset": "48h"},
        "features": {"w": block | {"discretiser": {"cuts": cuts}}},
        "model": {"kind": "ripper"},
    }


@pytest.mark.needs_jit
def test_the_planted_order_is_found_and_told_in_words(project, hospital):
    hospital["features"]["w"] |= {"selection": "threshold", "odds_above": 3}
    result = project.run_spec(hospital | {"model": {"kind": "logistic"}})
    assert result.metrics["auroc"] > 0.65
    page = project.store.report("p")
    assert re.search(
        r"pH under 7.35, later LAB//lactate 2 or more</td>\s*<td[^>]*>\d+% / \d+%", page
    )


@pytest.mark.needs_jit
def test_mining_inside_folds_finds_nothing_in_shuffled_labels(project, hospital):
    hospital["events"] |= {"signal": 0, "subjects": 1500}
    hospital["features"]["w"] = {
        "kind": "patterns",
        "lookback": "48h",
        "step": "12h",
        "selection": "jep",
        "support": 0.05,
    }
    study = {
        "name": "s",
        "pipeline": hospital | {"model": {"kind": "c45", "min_coverage": 0.005}},
        "folds": 3,
    }
    assert ehrscale.compare(study, store=project.store, progress=False).table()["auroc"][
        0
    ] == pytest.approx(0.5, abs=0.05)


@pytest.mark.slow
@pytest.mark.needs_jit
def test_the_defaults_finish_on_icu_data(project, open_data):
    blocks = {kind: {"kind": kind} for kind in ("patterns", "trend")}
    overrides = {"events.path": open_data("physionet2012"), "features": blocks, "model": None}
    result = project.run_spec(
        REPOSITORY / "pipelines/physionet2012_mortality.yaml", overrides=overrides
    )
    assert result.summary()["features"]["patterns"]["facts"]["kept"] > 100
    assert len(result.features.select(features="trend/HR/*").columns) == 25 * 4


def test_a_dose_that_is_mostly_zero_keeps_two_levels(project):
    project.events(*[(s, day(1), "dose", 5.0 * (s < 4)) for s in range(20)])
    project.labels(*[(s, day(2), "train", s % 2 == 0) for s in range(20)])
    result = project.run({"kind": "patterns", "selection": "frequent", "max_length": 1})
    assert result.features.columns["description"].to_list() == [
        "dose high (5 or more)",
        "dose low (under 5)",
    ]
