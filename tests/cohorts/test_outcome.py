from datetime import datetime

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ehrscale.core.errors import DataError, SpecError
from tests.reference.cohorts import outcome_rows
from tests.support import Project, cohort_of, day

MONTH = {"kind": "outcome", "index": "index", "outcome": "outcome", "horizon": "30d"}
COMPLETE = MONTH | {"follow_up": "complete"}
STAY = {"kind": "outcome", "index": "in", "outcome": "MEDS_DEATH", "until": "out"}


def build(project, cohort, *events, **more):
    """Events are of a subject, a day, a code, and optionally a value and a day known."""
    project.events(*[(s, d and day(d), *rest[:2], *map(day, rest[2:])) for s, d, *rest in events])
    return project.run_spec(project.pipeline(**more) | {"cohort": cohort})


def labels(project, cohort, *events, **more):
    rows = cohort_of(project, build(project, cohort, *events, **more))
    days = (pl.col("prediction_time") - day(0)).dt.total_minutes() / 1440
    return {(s, d): label for s, d, label in rows.select("subject_id", days, "label").rows()}


def losses(result):
    steps = result.attrition.with_columns(lost=-pl.col("rows").diff()).filter(pl.col("lost") > 0)
    return dict(steps.select("rule", "lost").rows())


@given(
    events=st.lists(
        st.tuples(
            st.integers(1, 6),
            st.integers(1, 20),
            st.sampled_from(["index", "index", "outcome", "outcome", "MEDS_DEATH"]),
        ),
        max_size=40,
    ),
    offset=st.integers(0, 2),
    gap=st.integers(0, 2),
    partitions=st.sampled_from([1, 4]),
)
def test_against_the_reference(tmp_path_factory, events, offset, gap, partitions):
    events = [*events, (0, 1, "index"), (0, 6, "outcome")]
    expected = {
        (subject, time): label
        for subject in range(7)
        for time, label in outcome_rows(
            [event[1:] for event in events if event[0] == subject], offset, gap, 5, 17
        ).items()
    }
    cohort = MONTH | {"offset": f"{offset}d", "gap": f"{gap}d", "horizon": "5d"}
    cohort["follow_up"] = "2024-01-17"
    project = Project(tmp_path_factory.mktemp("outcome"))
    assert labels(project, cohort, *events, partitions=partitions) == expected


def test_follow_up_that_ends_early(project):
    events = [(subject, 1, "index") for subject in (1, 2, 3, 4)]
    events += [(2, 6, "outcome"), (4, 9, "MEDS_DEATH")]
    with pytest.raises(SpecError, match=r"cohort.follow_up: these records do not say"):
        labels(project, MONTH, *events)
    events += [(s, end, "OBSERVATION_END") for s, end in ((1, 11), (2, 7), (3, 61), (4, 9))]
    assert labels(project, MONTH, *events) == {(2, 1): True, (3, 1): False, (4, 1): False}
    assert losses(build(project, MONTH, *events)) == {
        "censored: follow-up ended before the horizon": 1,
    }
    assert labels(project, MONTH | {"on_death": "positive"}, *events)[4, 1] is True


def test_a_gap_between_observation_periods_is_not_followed(project):
    ends = zip((1, 40, 60, 200), ["OBSERVATION_START", "OBSERVATION_END"] * 2, strict=True)
    events = [(1, at, "index") for at in (2, 20, 50, 70)] + [(1, *end) for end in ends]
    assert labels(project, MONTH, *events, (1, 65, "outcome")) == {(1, 2): False, (1, 70): False}


def test_visits_count_by_time_and_not_by_id(project):
    visits = f"id,subject_id,in,out\n900,1,{day(0)},{day(25)}\n100,1,{day(40)},{day(42)}\n"
    path = project.write("visits.csv", visits)
    tables = [{"path": path, "time": name, "event": name} for name in ("in", "out")]
    cohort = COMPLETE | {"index": "out", "outcome": "in", "stay_start": "in"}
    pipeline = {"name": "p", "events": {"format": "table", "tables": tables}, "cohort": cohort}
    rows = cohort_of(project, project.run_spec(pipeline)).drop("subject_id", "split")
    assert rows.rows() == [(day(25), True, day(0)), (day(42), False, day(40))]


def test_an_outcome_at_the_prediction_time_is_never_in_the_future(project):
    events = [(1, 5, "index"), (1, 5, "outcome"), (2, 5, "index"), (2, 35, "outcome")]
    assert labels(project, COMPLETE, *events) == {(2, 5): True}


def test_an_index_event_is_not_its_own_outcome(project):
    cohort = COMPLETE | {"outcome": "index"}
    assert labels(project, cohort, (1, 1, "index"), (1, 9, "index")) == {
        (1, 1): True,
        (1, 9): False,
    }


def test_an_outcome_dated_on_the_day_of_the_prediction_is_left_out(project):
    rows = [f"{s},2024-01-05 08:00,index\n{s},2024-01-0{3 + s},outcome\n" for s in (1, 2, 3)]
    project.write("events/a.csv", "subject_id,time,code\n" + "".join(rows))
    result = project.run_spec(project.pipeline(table={}) | {"cohort": COMPLETE})
    assert cohort_of(project, result).select("subject_id", "label").rows() == [
        (1, False),
        (3, True),
    ]
    assert losses(result) == {"an outcome's date lies on both sides of the prediction": 1}


def test_no_prediction_comes_before_its_index_is_known(project):
    assert labels(project, COMPLETE, (1, 1, "index", 1, 3), (1, 33, "outcome")) == {(1, 3): True}


def test_steps_through_a_stay_stop_at_the_outcome(project):
    events = [(1, 1, "in"), (1, 4.5, "sepsis"), (1, 9, "out"), (2, 1, "in"), (2, 3, "out")]
    cohort = STAY | {"outcome": "sepsis", "step": "1d", "horizon": "2d"}
    assert labels(project, cohort, *events, (2, 3.5, "sepsis"), (3, 1, "in")) == {
        **{(1, at): at > 2 for at in (1, 2, 3, 4)},
        **{(2, at): False for at in (1, 2)},
    }


def test_each_stay_has_its_own_end(project):
    back_to_back = [(1, 1, "in"), (1, 3, "out"), (1, 3, "in"), (1, 6, "out"), (1, 6, "MEDS_DEATH")]
    instant = [(2, 1, "in"), (2, 1, "out"), (2, 5, "in"), (2, 7, "out"), (2, 8, "MEDS_DEATH")]
    by_row = labels(project, STAY, *back_to_back, *instant, (3, 1, "in"))
    assert by_row == {(1, 1): False, (1, 3): True, (2, 5): False}


def test_a_horizon_for_each_index_code(project):
    events = [(1, 1, "i/short"), (1, 9, "outcome"), (2, 1, "i/long"), (2, 9, "outcome")]
    cohort = COMPLETE | {"index": "i/*", "horizon": {"i/short": "7d", "*": "30d"}}
    assert labels(project, cohort, *events) == {(1, 1): False, (2, 1): True}


@pytest.mark.parametrize(("take", "days"), [("first", [1]), ("last", [3]), ("every", [1, 3])])
def test_which_index_events(project, take, days):
    events = [(1, 1, "index"), (1, 3, "index"), (1, 3, "index"), (1, 99, "outcome")]
    assert [at for _, at in labels(project, COMPLETE | {"take": take}, *events)] == days


RULED = [
    *[(s, 10, "index") for s in (1, 2, 3)],
    (1, -6564, "MEDS_BIRTH"),  # 18 years to the day.
    (2, -6563, "MEDS_BIRTH"),
    (1, None, "SEX//F"),
    (1, 9, "K", 5.5),
    (1, 9, "NA", 140),
    (2, 2, "K", 7.35),
    (3, 9, "K", 6, 11),
    (3, 99, "outcome"),
]


@pytest.mark.parametrize(
    ("rule", "subjects"),
    [
        ({"age": {"min": 18}}, [1]),
        ({"codes": "K", "above": 5.5}, [2]),
        ({"codes": "K", "min": 7.35}, [2]),
        ({"codes": "K", "within": "7d"}, [1]),
        ({"codes": ["K", "NA"], "count": 2}, [1]),
        ({"history": "8d"}, [2]),
        ({"events": 3}, [1]),
        ("SEX//F", [1]),
    ],
)
def test_rules(project, rule, subjects):
    assert [s for s, _ in labels(project, COMPLETE | {"include": rule}, *RULED)] == subjects
    others = [s for s, _ in labels(project, COMPLETE | {"exclude": [rule]}, *RULED)]
    assert sorted(subjects + others) == [1, 2, 3]


def test_an_empty_cohort_shows_where_it_emptied(project):
    with pytest.raises(
        DataError, match=r"empty(.|\n)*0  -3  not included: needs 4 clinical events"
    ):
        labels(project, COMPLETE | {"include": {"events": 4}}, *RULED, partitions=16)
    with pytest.raises(SpecError, match=r"cohort.index: 'indx' matches none.*Did you mean 'index'"):
        labels(project, COMPLETE | {"index": "indx"}, *RULED)


@pytest.mark.parametrize("bad", ["2,never,outcome", "2,2024-01-05,outcome,stray"])
def test_a_lost_row_that_defines_the_cohort_stops_the_run(project, bad):
    good = f"subject_id,time,code\n1,{day(1)},index\n1,{day(2)},outcome\n1,never,other\n"
    pipeline = project.pipeline(table={}, events={"max_bad_rows": 9}) | {"cohort": COMPLETE}
    project.write("events/a.csv", good)
    assert project.run_spec(pipeline).manifest.cohort.rows == 1
    project.write("events/a.csv", f"{good}{bad}\n")
    with pytest.raises(DataError, match=r"defines the cohort(.|\n)*a.csv, line 5"):
        project.run_spec(pipeline)


def test_a_calendar_split(project):
    events = [(1, 1, "index"), (1, 70, "index"), (2, 50, "index"), (3, 70, "index")]
    cohort = COMPLETE | {"split_at": {"held_out": "2024-03-01"}}
    result = build(project, cohort, *events, (2, 51, "outcome"))
    assert cohort_of(project, result).select("subject_id", "split").rows() == [
        (1, "train"),
        (3, "held_out"),
    ]
    assert losses(result) == {
        "its subject belongs to an earlier row's period": 1,
        "its label is settled after its period": 1,
    }


def test_attributes_from_events_and_tables(project):
    sites = {"path": project.write("sites.csv", "subject_id,site\n1,A\n2,b\n"), "value": "site"}
    attributes = {"site": sites, "ward": {"codes": "WARD//*"}, "score": {"codes": "SOFA"}}
    events = [(1, 5, "index"), (2, 5, "index"), (1, 99, "outcome"), (1, 1, "WARD//x")]
    events += [(1, 4, "SOFA", 7), (1, 6, "SOFA", 9), (2, None, "WARD//y")]
    splitting = {"group_by": "site", "split_values": {"held_out": "B"}}
    result = build(project, COMPLETE | {"attributes": attributes, **splitting}, *events)
    assert cohort_of(project, result).drop("prediction_time", "label").rows() == [
        (1, "train", "A", "x", "7"),
        (2, "held_out", "b", "y", None),
    ]


def test_a_prediction_before_a_dated_index_sees_nothing_of_that_day(project):
    content = (
        "subject_id,time,code\n1,2024-01-05,index\n1,2024-01-05 09:00,x\n1,2024-01-09,outcome\n"
    )
    project.write("events/a.csv", content)
    cohort = COMPLETE | {"offset": "-1us"}
    rows = cohort_of(project, project.run_spec(project.pipeline(table={}) | {"cohort": cohort}))
    assert rows["prediction_time"][0] == datetime(2024, 1, 4, 23, 59, 59, 999999)


def dated(project, cohort, *rows):
    project.write("events/a.csv", "subject_id,time,code\n" + "\n".join(rows))
    return cohort_of(project, project.run_spec(project.pipeline(table={}) | {"cohort": cohort}))


def test_a_death_dated_on_the_day_of_discharge_is_in_the_stay(project):
    stay = "1,2024-01-01 08:00,in", "1,2024-01-05 10:00,out", "1,2024-01-05,MEDS_DEATH"
    assert dated(project, STAY, *stay)["label"].to_list() == [True]


def test_a_one_day_stay_can_be_followed_by_a_readmission(project):
    cohort = COMPLETE | {"index": "out", "outcome": "in", "stay_start": "in"}
    stays = "1,2024-01-01,in", "1,2024-01-01,out", "1,2024-01-10,in"
    assert dated(project, cohort, *stays)["label"].to_list() == [True]


def test_an_index_that_is_hidden_is_still_not_its_own_outcome(project):
    cohort = COMPLETE | {"outcome": "index", "offset": "-1us"}
    rows = dated(project, cohort, "1,2024-01-01 08:00,index", "1,2024-01-09 08:00,index")
    assert rows["label"].to_list() == [True, False]


def test_a_rule_within_the_stay_sees_no_earlier_event(project):
    stays = [(s, d, code) for s in (1, 2, 3) for d, code in [(5, "in"), (9, "out")]]
    events = [*stays, (1, 4, "line"), (2, 5, "line"), (3, 6, "line"), (3, 8, "MEDS_DEATH")]
    cohort = STAY | {"offset": "2d", "include": {"codes": "line", "within": "stay"}}
    assert labels(project, cohort, *events) == {(2, 7): False, (3, 7): True}


def test_follow_up_to_the_last_event(project):
    events = [(subject, 1, "index") for subject in (1, 2, 3)]
    events += [(1, 40, "seen"), (2, 10, "seen"), (3, 5, "outcome"), (3, 40, "seen")]
    cohort = MONTH | {"follow_up": "last_event"}
    assert labels(project, cohort, *events) == {(1, 1): False, (3, 1): True}


def test_an_outcome_by_its_text(project):
    rows = [f"{subject},{day(1)},index," for subject in (1, 2)]
    rows += [f"1,{day(2)},culture,POSITIVE for MRSA", f"2,{day(2)},culture,negative"]
    project.write("events/a.csv", "\n".join(["subject_id,time,code,text_value", *rows]))
    cohort = COMPLETE | {"outcome": {"codes": "culture", "text": "positive*"}}
    result = project.run_spec(project.pipeline(table={}) | {"cohort": cohort})
    assert cohort_of(project, result)["label"].to_list() == [True, False]


def test_a_visits_end_is_paired_with_its_own_kind_of_visit(project):
    events = [(s, d, code) for s in (1, 2) for d, code in [(1, "VISIT//9201"), (3, "index")]]
    events += [(1, 5, "outcome"), (1, 6, "VISIT_END//9201")]
    events += [(2, 2, "VISIT//9202"), (2, 6, "VISIT_END//9201"), (2, 7, "outcome")]
    cohort = STAY | {"index": "index", "outcome": "outcome", "until": "VISIT_END//9201"}
    assert labels(project, cohort, *events) == {(1, 3): True, (2, 3): False}
