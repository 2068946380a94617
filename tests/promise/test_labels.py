"""Who gets a row, and what its label means."""

from datetime import datetime, timedelta

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ehrscale
from ehrscale.core.errors import DataError, SpecError
from tests.promise.helpers import (
    YEAR,
    features_at,
    labels_of,
    long_table,
    losses,
    mimic,
    omop,
    run_cohort,
)
from tests.support import Project, cohort_of, day, windowed

COMPLETE = YEAR | {"follow_up": "complete"}
STAY = {"kind": "outcome", "index": "in", "outcome": "MEDS_DEATH", "until": "out"}
LAST_YEAR = [
    *("1,2020-12-31,index", "1,2021-06-01,outcome", "2,2020-12-31,index"),
    *("3,2021-01-01,index", "3,2021-06-01,outcome", "4,2021-01-01,index"),
    "2,2021-12-31,visit",
]
IN_TIME = {(1, "2020-12-31"): True, (2, "2020-12-31"): False}


def observed(until, subjects=(1, 2, 3, 4)):
    ends = ("2010-01-01", "OBSERVATION_START"), (until, "OBSERVATION_END")
    return [f"{subject},{time},{code}" for subject in subjects for time, code in ends if time]


@pytest.mark.parametrize(
    ("follow_up", "more"),
    [
        ("2021-12-31", []),
        (None, observed("2021-12-31")),
        (None, observed("9999-12-31")),
        (None, [*observed(None), *observed("2015-01-01", [5])]),
        ({"codes": "left"}, ["5,2015-01-01,left"]),
    ],
)
def test_a_window_past_the_extracts_end_is_left_out_whatever_its_outcome(project, follow_up, more):
    events, cohort = long_table(project, *LAST_YEAR, *more), YEAR | {"follow_up": follow_up}
    assert labels_of(project, events, cohort) == IN_TIME
    assert losses(run_cohort(project, events, cohort)) == {
        "its window runs past the extract's end, 2021-12-31": 2
    }


def test_one_mistyped_end_does_not_move_the_extracts_end(project):
    periods = *observed("2021-12-31", range(1, 400)), *observed("2031-12-31", [400])
    assert labels_of(project, long_table(project, *LAST_YEAR, *periods), YEAR) == IN_TIME


def test_enrolment_that_is_planned_ahead_does_not_move_the_extracts_end(project):
    seen = [f"{subject},2021-12-31,visit" for subject in range(1, 200)]
    periods = *observed("2021-12-31", range(1, 190)), *observed("2022-12-31", range(190, 200))
    assert labels_of(project, long_table(project, *LAST_YEAR, *seen, *periods), YEAR) == IN_TIME


@pytest.mark.parametrize("ends_lost", [0, 0.05])
def test_short_stays_go_with_the_long_ones_that_the_extract_cuts_off(project, ends_lost):
    """A fifth die on the third day, and the others leave on the twentieth."""
    random, events = np.random.default_rng(0), []
    for subject in range(3650):
        start, dies = datetime(2021, 1, 1) + timedelta(subject // 10), subject % 5 == 0
        end = start + timedelta(3 if dies else 20)
        events.append((subject, start, "in"))
        if end.year == 2021 and random.random() >= ends_lost:
            events += [(subject, end, code) for code in ["out", "MEDS_DEATH"][: 1 + dies]]
    project.events(*events)
    pipeline = project.pipeline() | {"cohort": STAY, "partitions": 4}
    rows = cohort_of(project, project.run_spec(pipeline))
    assert datetime(2021, 12, 1) < rows["prediction_time"].max() <= datetime(2021, 12, 11)
    assert rows["label"].mean() == pytest.approx(0.2, abs=0.005)


def test_with_only_dates_a_visit_within_a_stay_does_not_end_it(project):
    rows = "2,2023-01-01,in", "2,2023-01-04,in", "2,2023-01-04,out", "2,2023-01-09,out"
    others = "1,2023-02-01,in", "1,2023-02-09,out"
    events = long_table(project, *rows, "2,2023-01-09,MEDS_DEATH", *others)
    assert labels_of(project, events, STAY) == {(1, "2023-02-01"): False}


def test_intensive_care_may_begin_just_before_the_admission(project):
    stay = "1,2023-01-01 08:00,HOSPITAL_ADMISSION", "1,2023-01-09 08:00,HOSPITAL_DISCHARGE"
    events = long_table(
        project, *stay, *FATAL[2:], "1,2023-01-01 07:20,in", "1,2022-12-01 07:20,in"
    )
    cohort = STAY | {"until": "HOSPITAL_DISCHARGE"}
    assert labels_of(project, events, cohort) == {(1, "2023-01-01"): True}


def test_a_death_with_only_a_date_may_precede_that_days_prediction(project):
    rows = "1,2020-01-01 14:00,index", "2,2020-01-01 14:00,index", "2,2020-03-01 10:00,outcome"
    events = long_table(project, *rows, "1,2020-01-01,MEDS_DEATH", precision="mixed")
    assert labels_of(project, events, COMPLETE) == {(2, "2020-01-01"): True}


def test_limits_on_the_index_date(project):
    events = long_table(project, *LAST_YEAR)
    assert labels_of(project, events, COMPLETE | {"index_between": [None, "2020-12-31"]}) == IN_TIME
    later = labels_of(project, events, COMPLETE | {"index_between": ["2021-01-01", None]})
    assert [subject for subject, _ in later] == [3, 4]


def test_death_competes_with_the_outcome(project):
    rows = [f"{subject},2020-01-01,index" for subject in (1, 2, 3, 4)]
    rows += [f"{subject},2020-03-01,outcome" for subject in (1, 2)]
    events = long_table(project, *rows, "1,2020-06-01,MEDS_DEATH", "3,2020-06-01,MEDS_DEATH")
    assert list(labels_of(project, events, COMPLETE).values()) == [True, True, False, False]
    survivors = labels_of(project, events, COMPLETE | {"on_death": "leave_out"})
    assert survivors == {(2, "2020-01-01"): True, (4, "2020-01-01"): False}


def test_an_adverse_events_index_is_chosen_alike_for_both_labels(project):
    rows = "1,2020-01-02,I95.0", "1,2020-06-01,I95.2", "2,2020-01-02,I95.0", "2,2020-06-01,I95.1"
    cohort = {"kind": "adverse_drug_event", "target": "I95.2", "min_positives": 1}
    found = labels_of(project, long_table(project, *rows), cohort)
    assert found == {(1, "2020-01-01"): True, (2, "2020-01-01"): False}


FATAL = "1,2023-01-01 08:00,in", "1,2023-01-09 08:00,out", "1,2023-01-09 08:00,MEDS_DEATH"


@pytest.mark.parametrize(
    "earlier",
    [
        ["1,2020-01-01 08:00,in"],
        ["1,2020-01-01 08:00,in", "1,2020-01-01 06:00,out"],
        ["1,2020-01-01 08:00,in", "1,2020-01-03,in", "1,2020-01-05,out", "1,2020-01-07,out"],
    ],
    ids=["no discharge", "discharged before it began", "overlapping"],
)
@pytest.mark.parametrize("more", [{}, {"horizon": "5y"}])
def test_no_stay_takes_anothers_end(project, earlier, more):
    events = long_table(project, *earlier, *FATAL)
    assert labels_of(project, events, STAY | more) == {(1, "2023-01-01"): True}
    (rule, count), *others = losses(run_cohort(project, events, STAY | more)).items()
    assert ("cannot be paired" in rule, others) == (True, [])
    assert count == sum(row.endswith(",in") for row in earlier)


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(1, 3), st.booleans()), max_size=8))
def test_every_stay_that_is_kept_has_its_own_end(tmp_path_factory, stays):
    """Stays follow each other, some with no gap, and some lose their discharge."""
    project, now, events, expected = Project(tmp_path_factory.mktemp("stays")), 0, [], {}
    for gap, length, has_end in [*stays, (1, 1, True)]:
        start = now = now + gap
        now += length
        events += [(1, day(start), "in"), (1, day(now), "out" if has_end else "lost")]
        expected[day(start)] = day(now) if has_end else None
    project.events(*events)
    cohort = STAY | {"outcome": "out", "index": "in"}
    result = project.run_spec(project.pipeline() | {"cohort": cohort})
    rows = pl.read_parquet(f"{project.store.url}/{result.manifest.cohort.parts[0].path}")
    found = dict(rows.select("prediction_time", "outcome_time").rows())
    assert found.items() <= expected.items()
    if all(gap for gap, *_ in stays):
        assert found == {start: end for start, end in expected.items() if end}


def test_an_open_stay_is_left_out_whatever_its_outcome(project):
    rows = "2,2023-01-01,in", "2,2023-01-05,MEDS_DEATH", "3,2023-01-01,in"
    assert list(labels_of(project, long_table(project, *FATAL, *rows), STAY)) == [(1, "2023-01-01")]


def test_deaths_without_a_discharge_stop_the_run_until_they_end_stays(project):
    ends = [f"{s},2023-01-05,{'out' if s % 2 else 'MEDS_DEATH'}" for s in range(60)]
    events = long_table(project, *(f"{s},2023-01-01,in" for s in range(60)), *ends)
    with pytest.raises(DataError, match="add MEDS_DEATH to `until`"):
        run_cohort(project, events, STAY)
    assert sum(labels_of(project, events, STAY | {"until": ["out", "MEDS_DEATH"]}).values()) == 30


def test_several_index_events_in_one_stay(project):
    days = {"HOSPITAL_ADMISSION": [1], "in": [1], "lactate": [2, 3, 4], "out": [9]}
    days |= {"HOSPITAL_DISCHARGE": [9], "MEDS_DEATH": [9]}
    rows = [f"{s},2023-01-0{d},{code}" for s in range(30) for code in days for d in days[code]]
    events, cohort = long_table(project, *rows), STAY | {"index": "lactate"}
    with pytest.raises(DataError, match=r"`stay_start`, or .* `index_starts_stay: false`"):
        run_cohort(project, events, cohort)
    for fix in (
        {"stay_start": "in"},
        {"index_starts_stay": False},
        {"until": "HOSPITAL_DISCHARGE"},
    ):
        assert len(labels_of(project, events, cohort | fix)) == 90


def test_a_mimic_admission_without_a_discharge(project):
    stays = [(1, "2150-01-01 08:00", ""), (1, "2153-01-01 08:00", "2153-01-09 08:00")]
    cohort = STAY | {"index": "HOSPITAL_ADMISSION//*", "until": "HOSPITAL_DISCHARGE//*"}
    cohort["outcome"] = "HOSPITAL_DISCHARGE//HOME"
    assert labels_of(project, mimic(project, 4, stays), cohort) == {(1, "2153-01-01"): True}


@pytest.mark.parametrize(
    ("second_start", "is_one"), [("2015-01-01", True), ("2013-01-01", True), ("2015-01-02", False)]
)
def test_observation_periods_that_touch_are_one(project, second_start, is_one):
    periods = "person_id,observation_period_start_date,observation_period_end_date\n"
    periods += f"1,2010-01-01,2014-12-31\n1,{second_start},2019-12-31\n2,2010-01-01,2019-12-31"
    conditions = "person_id,condition_concept_id,condition_start_date\n"
    conditions += "1,7,2014-06-01\n1,7,2015-06-01\n2,7,2015-06-01\n2,8,2015-07-01"
    events = omop(project, [1, 2], observation_period=periods, condition_occurrence=conditions)
    cohort = YEAR | {"index": "CONDITION//7", "outcome": "CONDITION//8"}
    found = labels_of(project, events, cohort | {"include": {"history": "365d"}})
    assert ((1, "2014-06-01") in found, (1, "2015-06-01") in found) == (is_one, is_one)


@pytest.mark.parametrize("bounded", [False, True])
def test_a_result_that_is_only_a_bound(project, bounded):
    results = [">10", ">5.5", "≥ 6", "GREATER THAN 9", "<3", "<=5.5", "4", ">4", ">=5.5", "<8"]
    rows = [f"{s},2020-01-01,index" for s in range(len(results))]
    rows += [f"{s},2020-02-01,K,{result}" for s, result in enumerate(results)]
    events = long_table(project, *rows, bounded=bounded)
    cohort = COMPLETE | {"outcome": {"codes": "K", "above": 5.5}}
    assert list(labels_of(project, events, cohort).values()) == [True] * 4 + [False] * 3
    assert list(losses(run_cohort(project, events, cohort)).values()) == [3]


def test_a_result_that_is_a_number_with_a_flag_or_a_range(project):
    results = [
        "7.1 H",
        "6.5*",
        "7.1 mmol/L",
        "=7",
        "6-7",
        "10+",
        "3.1 L",
        "haemolysed",
        "5-6",
        "2+",
    ]
    rows = [f"{s},2020-01-01,index" for s in range(len(results))]
    rows += [f"{s},2020-02-01,K,{result}" for s, result in enumerate(results)]
    cohort = COMPLETE | {"outcome": {"codes": "K", "above": 5.5}}
    found = labels_of(project, long_table(project, *rows), cohort)
    assert list(found.values()) == [True] * 6 + [False] * 2


def test_omops_operator_makes_a_bound(project):
    rows = ["person_id,measurement_concept_id,measurement_date,operator_concept_id,value_as_number"]
    rows = [f"{rows[0]},value_as_concept_id,unit_concept_id"]
    for person, operator in enumerate([4171756, 4172703, 4172704]):
        rows += [f"{person},1,2020-01-01,,,,", f"{person},2,2020-02-01,{operator},3,,"]
    events = omop(project, range(3), measurement="\n".join(rows))
    cohort = COMPLETE | {"index": "MEASUREMENT//1", "outcome": {"codes": "MEASUREMENT//2"}}
    cohort["outcome"]["below"] = 3
    assert list(labels_of(project, events, cohort).values()) == [True, False, False]


def test_births_and_deaths_that_say_more(project):
    born = datetime(1974, 1, 1)
    project.events(
        *[
            (s, time, code)
            for s in (1, 2)
            for time, code in [(born, "MEDS_BIRTH//home"), (day(1), "index")]
        ],
        (1, day(9), "MEDS_DEATH//cardiac"),
    )
    cohort = COMPLETE | {"outcome": "MEDS_DEATH", "include": {"age": {"min": 50}}}
    cohort |= {"splits": {"train": 1}}
    pipeline = project.pipeline() | {
        "cohort": cohort,
        "features": {"who": {"kind": "demographics"}},
    }
    table = project.run_spec(pipeline).features.to_polars()
    assert table["label"].to_list() == [True, False]
    assert table["who/age"].to_list() == pytest.approx([50, 50], abs=0.01)


@pytest.mark.parametrize("zone", [None, "America/New_York"])
def test_a_newborn_is_0_on_the_day_of_its_birth(project, zone):
    rows = "1,2020-01-01,MEDS_BIRTH", "1,2020-01-01 09:00,index", "1,2020-02-01,outcome"
    events = long_table(project, *rows) | {"timezone": zone}
    found = labels_of(project, events, COMPLETE | {"include": {"age": {"max": 1}}})
    assert found == {(1, "2020-01-01"): True}


def test_what_lies_before_the_birth_is_no_history(project):
    rows = [f"{s},{time}" for s in (1, 2) for time in ("1980-01-01,MEDS_BIRTH", "2020-01-01,index")]
    events = long_table(project, *rows, "1,1900-01-01,A", "2,2018-01-01,A", "2,2020-02-01,outcome")
    cohort = COMPLETE | {"include": {"history": "365d"}}
    assert labels_of(project, events, cohort) == {(2, "2020-01-01"): True}
    assert "before their subject's birth, which no row sees: 1" in str(
        run_cohort(project, events, cohort)
    )
    seen = features_at(project, events, [(1, "2021-01-01"), (2, "2021-01-01")])
    assert seen["w/A/all/count"] == [0, 1]


def test_a_stays_later_readings_do_not_decide_whether_it_has_a_row(project):
    stays = [(s, day(at), code) for s in (1, 2, 3) for at, code in ((1, "in"), (9, "out"))]
    readings = [(1, 1, 1.0), (2, 1, 1.0), (2, 5, 2.0), (3, 4, 1.0), (3, 5, 2.0)]
    project.events(*stays, *[(s, day(at), "Cr", value) for s, at, value in readings])
    cohort = {"kind": "acute_kidney_injury", "creatinine": "Cr"}
    cohort |= {"admission": "in", "discharge": "out"}
    rows = cohort_of(project, project.run_spec(project.pipeline() | {"cohort": cohort}))
    assert rows.select("subject_id", "label").rows() == [(1, False), (2, True)]


def test_a_label_file_beside_its_copy_stops_the_run(project):
    project.events((1, day(1), "A"), (2, day(1), "A"))
    for name in ("a.csv", "a (copy).csv"):
        project.write(f"given/{name}", f"subject_id,prediction_time\n1,{day(2)}\n2,{day(2)}\n")
    cohort = {"kind": "labels", "path": project.folder / "given"}
    with pytest.raises(DataError, match=r"a\.csv, line 2: another label file has this row too"):
        project.run_spec(project.pipeline() | {"cohort": cohort})
    cohort["repeated_rows"] = "drop"
    dropped = project.run_spec(project.pipeline() | {"cohort": cohort, "partitions": 8})
    assert dropped.manifest.cohort.rows == 2


def test_a_missing_marker_is_empty_in_attributes_and_the_stays_end(project):
    project.events((1, None, "A", -1), (2, None, "A", 40))
    path = project.write("given.csv", "subject_id,apache,left\n1,-1,-1\n2,40,3000\n")
    attributes = {"own": "apache", "other": {"path": path, "value": "apache"}, "a": {"codes": "A"}}
    cohort = {"kind": "labels", "path": path, "at": "24h", "elapsed": "min", "stay_end": "left"}
    cohort |= {"missing": [-1], "attributes": attributes}
    rows = cohort_of(project, project.run_spec(project.pipeline() | {"cohort": cohort}))
    assert rows.select(*attributes).rows() == [(None,) * 3, ("40",) * 3]


@pytest.mark.parametrize(("cohorts", "studys"), [("person", "hospital"), ("hospital", "person")])
def test_a_studys_groups_and_the_cohorts_both_hold(project, cohorts, studys):
    random, stay = np.random.default_rng(0), np.arange(600)
    project.events(*[(int(s), day(1), "A", random.random()) for s in stay])
    hospital = np.where(random.random(600) < 0.1, stay % 6, stay // 2 % 6)
    labels = pl.DataFrame({"subject_id": stay, "person": stay // 2, "hospital": hospital})
    labels = labels.with_columns(prediction_time=day(2), boolean_value=random.random(600) < 0.3)
    project.write("labels.parquet", labels)
    cohort = {"attributes": {"person": "person", "hospital": "hospital"}, "group_by": cohorts}
    cohort["splits"] = {"train": 1}
    pipeline = project.pipeline(windowed("all", "last"), cohort=cohort, model={"kind": "logistic"})
    study = {"name": "s", "pipeline": pipeline, "folds": 3, "group_by": studys}
    results = ehrscale.compare(study, store=project.store, progress=False)
    folds = results.predictions("s").join(labels, on="subject_id")
    assert len(folds) > 550
    for name in ("person", "hospital"):
        assert folds.group_by(name).agg(pl.col("fold").n_unique())["fold"].max() == 1


def test_an_attribute_is_not_seen_before_it_was_recorded(project):
    project.events((1, day(1), "SOFA", 2), (1, day(2), "SOFA", 9, day(2) + timedelta(days=3)))
    project.labels((1, day(3)))
    result = project.run(cohort={"attributes": {"sofa": {"codes": "SOFA"}}})
    assert cohort_of(project, result)["sofa"].to_list() == ["2"]


def test_one_limit_does_not_hold_for_two_units(project):
    rows = "1,2020-01-01,index", "1,2020-02-01,T,37,C", "1,2020-03-01,T,98.6,F"
    events = long_table(project, *rows, header="subject_id,time,code,numeric_value,u", unit="u")
    with pytest.raises(SpecError, match=r"cohort\.outcome has values in c and f"):
        run_cohort(project, events, COMPLETE | {"outcome": {"codes": "T//*", "above": 38}})
