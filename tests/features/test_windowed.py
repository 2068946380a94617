from datetime import timedelta

import numpy as np
import pytest

from ehrscale.core.errors import SpecError
from tests.support import cells_of, day, windowed


def test_window_edges(project):
    project.events(("p1", day(3), "X", 1), ("p1", day(5), "X", 2), ("p1", day(10), "X", 4))
    project.labels(("p1", day(10)))
    table = project.table(windowed("7d", ["count", "sum"]))
    assert (table["w/X/7d/count"], table["w/X/7d/sum"]) == ([2], [6])


def test_a_result_counts_once_it_is_recorded(project):
    project.events((1, day(1), "K", 4, day(3)), (1, day(2), "K", 5))
    project.labels((1, day(3) - timedelta(microseconds=1)), (1, day(3)))
    table = project.table(windowed("all", ["count", "first", "last"]))
    assert table["w/K/all/count"] == [1, 2]
    assert table["w/K/all/first"] == [5, 4]
    assert table["w/K/all/last"] == [5, 5]


def test_the_future_changes_no_row(project):
    lactate = [(p, day(at), "lactate", v) for p in ("p1", "p2") for at, v in ((1, 2), (3, 9))]
    project.events(*lactate, ("p1", day(4), "MEDS_DEATH"))
    project.labels(("p1", day(2)), ("p2", day(2)))
    features = project.run(windowed("all", ["count", "last", "recency"])).features
    assert features.to_numpy().tolist() == [[1, 2, 1], [1, 2, 1]]


def test_held_out_rows_choose_no_column(project):
    project.events((1, day(1), "A", 1), (1, day(9), "later"), (2, day(1), "Z", 1000))
    project.labels((1, day(2)), (2, day(2), "held_out"))
    assert project.run().features.columns["name"].to_list() == ["w/A/all/count"]


@pytest.mark.parametrize("others", [0, 30])
def test_a_row_does_not_depend_on_its_batch(project, others):
    crowd = [(i + 2, day(i % 4), "A", i) for i in range(others)]
    project.events((1, day(2), "A", 2), *crowd, (1, day(1), "A", 1))
    project.labels(*[(i + 1, day(3)) for i in range(others + 1)])
    table = project.table(windowed("all", ["last", "slope"]), partitions=4)
    assert (table["w/A/all/last"][0], table["w/A/all/slope"][0]) == (2, 1)


def test_slope_under_irregular_sampling(project):
    project.events((1, day(1, 0), "A", 10), (1, day(1, 1), "A", 12), (1, day(1, 10), "A", 30))
    project.labels((1, day(2)))
    assert project.table(windowed("all", "slope"))["w/A/all/slope"] == [pytest.approx(48)]


def test_simultaneous_events_stay_apart(project):
    project.events((1, day(1), "Na", 140), (1, day(1), "K", 4), (1, day(1), "K", 5))
    project.labels((1, day(2)))
    table = project.table(windowed("all", ["max", "last", "count"]))
    assert [table[f"w/K/all/{name}"] for name in ("max", "last", "count")] == [[5], [4.5], [2]]


def test_a_wild_value_spoils_no_later_window(project):
    pulses = [(1, 1e7), (8, 70.1), (9, 70.2), (10, 70.3)]
    project.events(*[(1, day(at), "pulse", value) for at, value in pulses])
    project.labels((1, day(2)), (1, day(11)))
    table = project.table(windowed("5d", ["mean", "std"]))
    assert table["w/pulse/5d/mean"] == pytest.approx([1e7, 70.2])
    assert table["w/pulse/5d/std"] == [None, pytest.approx(0.1, rel=1e-4)]


def test_features_stay_finite(project):
    project.events((1, day(1), "A", 1e30), (1, day(1), "A", float("inf")))
    project.labels((1, day(2)))
    values = project.run(windowed("all", ["count", "value_count", "sum_squares"])).features
    assert values.to_numpy().tolist() == [[2, 1, np.finfo(np.float32).max]]


def test_similar_codes_get_columns_of_their_own(project):
    project.events((1, day(1), "LAB_A"), (1, day(1), "LAB/A"), (2, day(1), "LAB_A"))
    project.labels((1, day(2)), (2, day(2)))
    alone = project.run().features.select(subjects=2)
    assert alone.columns["name"].to_list() == ["w/LAB/A/all/count", "w/LAB_A/all/count"]
    assert alone.to_numpy().tolist() == [[0, 1]]


def test_two_subjects_in_sixteen_partitions(project):
    project.events((1, day(1), "A", 3), (2, day(1), "A", 4))
    project.labels((1, day(2)), (2, day(2)), (3, day(2)))
    assert project.table(partitions=16) == project.table(partitions=1)
    assert project.table(partitions=16)["w/A/all/count"] == [1, 1, 0]


@pytest.fixture
def coded(project):
    common = [(i, day(1), "LAB//[a]") for i in range(100)]
    rare = [(i, day(1), "LAB//b") for i in range(7)]
    project.events(*common, *rare, (0, day(1), "LAB//a"), (0, day(1), "DX//1"))
    project.labels(*[(i, day(2)) for i in range(100)])
    return project


@pytest.mark.parametrize(
    ("choice", "codes"),
    [
        ({"codes": "LAB//[a]"}, ["LAB//[a]"]),
        ({"codes": ["LAB//?", "DX*"]}, ["DX//1", "LAB//a", "LAB//b"]),
        ({"exclude": "LAB*"}, ["DX//1"]),
        ({"min_prevalence": 0.07}, ["LAB//[a]", "LAB//b"]),
        ({"max_codes": 3}, ["DX//1", "LAB//[a]", "LAB//b"]),
    ],
)
def test_choosing_codes(coded, choice, codes):
    assert coded.run(windowed(**choice)).features.columns["code"].to_list() == codes


def test_the_table_of_columns(coded):
    columns = coded.run(
        windowed(["1h", "2d"], ["count", "recency"], codes="LAB//b")
    ).features.columns
    assert columns.select("window", "aggregation", "empty", "prevalence").rows() == [
        ("1h", "count", 0, 0),
        ("1h", "recency", None, 0),
        ("2d", "count", 0, 0.07),
        ("2d", "recency", None, 0.07),
    ]


@pytest.mark.parametrize("key", ["codes", "exclude"])
def test_a_glob_that_matches_nothing(coded, key):
    with pytest.raises(SpecError, match=rf"features.w.{key}: 'lab//\*'.*Did you mean 'LAB//\*'"):
        coded.run(windowed(**{key: ["DX*", "lab//*"]}))
    assert coded.store.ls() == []


def test_stay_needs_its_start(coded):
    with pytest.raises(SpecError, match="stay_start"):
        coded.run(windowed("stay"))


def test_static_facts_fall_in_no_window_and_feed_demographics(project):
    birth = day(10) - timedelta(days=40 * 365.25)
    project.events(
        (1, None, "SEX//F"),
        (1, None, "height", 170),
        (1, None, "late", 1, day(20)),
        (1, birth, "MEDS_BIRTH"),
        (1, day(1), "lab", 2),
        (2, day(30), "MEDS_BIRTH"),
    )
    project.labels((1, day(10)), (2, day(10)))
    features = {"who": {"kind": "demographics"}, "w": windowed()}
    assert cells_of(project.run(features=features).features) == {
        (1, day(10), "who/age"): 40,
        (1, day(10), "who/SEX//F/present"): 1,
        (1, day(10), "who/height/value"): 170,
        (1, day(10), "w/MEDS_BIRTH/all/count"): 1,
        (1, day(10), "w/lab/all/count"): 1,
    }


def test_static_text_becomes_levels(project):
    project.write("events/a.csv", "subject_id,code,numeric_value\n1,sex,F\n2,sex,M\n")
    project.labels((1, day(1)), (2, day(1)))
    table = project.table({"kind": "demographics"}, table={"static": True})
    assert (table["w/sex//F/present"], table["w/sex//M/present"]) == ([1, 0], [0, 1])


def test_demographics_with_nothing_to_see(project):
    project.events((1, day(1), "A"))
    project.labels((1, day(2)))
    result = project.run({"kind": "demographics"})
    assert result.features.to_numpy().shape == (1, 0)
    assert "'w' has no columns" in str(result)
