"""What a mapping lets through, and when."""

import polars as pl
import pytest

from ehrscale.core.errors import DataError
from tests.promise.helpers import (
    MIMIC_ADMISSIONS,
    YEAR,
    features_at,
    labels_of,
    long_table,
    mimic,
    omop,
)
from tests.support import day, windowed

STAYS = [(subject, "2150-01-01 08:00:00", "2150-01-09 12:00:00") for subject in (1, 2)]


@pytest.mark.parametrize("version", [3, 4])
@pytest.mark.slow
def test_a_culture_counts_once_whatever_grows(project, version):
    header = "subject_id,hadm_id,chartdate,charttime,spec_itemid,org_itemid,ab_itemid"
    taken, reported = "2150-01-02,2150-01-02 10:00:00,70012", ""
    if version == 4:
        header += ",storetime,storedate,spec_type_desc,org_name"
        reported = ",2150-01-06 10:00:00,2150-01-06,Blood,Germ"
    rows = [f"1,1,{taken},,{reported}", *(f"2,2,{taken},80002,{ab}{reported}" for ab in (1, 2, 3))]
    events = mimic(project, version, STAYS, microbiologyevents="\n".join([header, *rows]))
    times = [(s, time) for s in (1, 2) for time in ("2150-01-02 11:00", "2150-01-10")]
    found = features_at(project, events, times)
    assert found["w/CULTURE//70012/all/count"] == [1, 1, 1, 1]
    assert found["w/ORGANISM//80002/all/count"] == [0, 0, 0, 1]


def test_mimics_late_columns_count_from_when_they_were_filled(project):
    stay = "1,1,2150-01-01 08:00:00,2150-01-09 12:00:00,,URGENT,ED,HOME,,,,,,2150-01-01 02:00:00"
    billed = "subject_id,hadm_id,chartdate"
    tables = {
        "admissions": f"{MIMIC_ADMISSIONS}\n{stay}",
        "procedures_icd": f"{billed},icd_code,icd_version\n1,1,2150-01-01,9672,9",
        "hcpcsevents": f"{billed},hcpcs_cd\n1,1,2150-01-01,G0378",
        "prescriptions": "subject_id,pharmacy_id,starttime,drug\n1,7,2150-01-01 03:00:00,Heparin",
        "pharmacy": "pharmacy_id,entertime\n7,2150-01-01 05:00:00",
    }
    times = [(1, time) for time in ("2150-01-01 04:00", "2150-01-02 08:00", "2150-01-09 12:00")]
    found = features_at(project, mimic(project, 4, STAYS[:1], **tables), times)
    assert found["w/PROCEDURE//ICD//9//9672/all/count"] == [0, 0, 1]
    assert found["w/HCPCS//G0378/all/count"] == [0, 0, 1]
    assert found["w/ED_REGISTRATION/all/count"] == [0, 1, 1]
    assert found["w/PRESCRIPTION//Heparin/all/count"] == [0, 1, 1]


def test_omops_late_columns_count_from_when_they_were_filled(project):
    visits = "person_id,visit_occurrence_id,visit_concept_id,visit_start_date,visit_end_date\n"
    visits += "1,5,262,2020-01-01,2020-01-09"
    conditions = "person_id,condition_concept_id,condition_start_date,visit_occurrence_id,"
    conditions += "condition_type_concept_id,condition_status_concept_id\n"
    conditions += "1,1,2020-01-01,5,32817,\n1,2,2020-01-01,5,32855,\n1,3,2020-01-01,5,32817,32896"
    periods = "person_id,observation_period_start_date,observation_period_end_date\n"
    periods += "1,2020-01-01,2020-01-09"
    tables = {"visit_occurrence": visits, "condition_occurrence": conditions}
    events = omop(project, [1], observation_period=periods, **tables)
    found = features_at(project, events, [(1, "2020-01-02"), (1, "2020-01-10")])
    assert [found[f"w/CONDITION//{n}/all/count"] for n in (1, 2, 3)] == [[1, 1], [0, 1], [0, 1]]
    assert {name: found[name] for name in found if "VISIT" in name} == {
        "w/VISIT_END//262/all/count": [0, 1]
    }
    assert "w/OBSERVATION_END/all/count" not in found
    rows = [(1, "2020-01-02"), (1, "2020-01-10")]
    grouped = features_at(project, events, rows, windowed(groups={"visits": "VISIT//*"}))
    assert grouped["w/visits/all/count"] == [1, 1]
    without_visits = features_at(project, events | {"skip_tables": "visit_occurrence"}, rows)
    assert without_visits["w/CONDITION//2/all/count"] == [0, 1]


def test_a_recording_time_that_a_join_does_not_find(project):
    join = {"path": project.write("stays.csv", "stay,left\n1,2020-01-09\n3,\n"), "on": "stay"}
    rows = [f"{s},2020-01-01,DX,{s}" for s in (1, 2, 3)]
    header = "subject_id,time,code,stay"
    events = long_table(project, *rows, header=header, known_time="left", join=join)
    with pytest.raises(DataError, match="line 3: it has no match in the joined table"):
        project.run_spec({"name": "p", "events": events})
    times = [(subject, "2020-02-01") for subject in (1, 2, 3)]
    assert features_at(project, events | {"max_bad_rows": 1}, times)["w/DX/all/count"] == [1, 0, 0]


@pytest.mark.parametrize("table", [None, {}], ids=["meds", "table"])
def test_one_file_without_the_recording_time_stops_the_run(project, table):
    path = project.events((1, day(1), "A", 1, day(5)))
    project.write("events/1.parquet", pl.read_parquet(path).drop("known_time"))
    with pytest.raises(DataError, match=r"1\.parquet has no column for `known_time`"):
        project.run(table=table)


@pytest.mark.parametrize(
    "name",
    [
        *("result_date", "resulted_at", "entry_date", "reported", "noteenteredoffset"),
        *("VerifiedDateTime", "Date Recorded", "RESULT_DTTM", "last_updated", "createdOn"),
        *("ResultDt", "VerifyTS", "result_dts", "result_date_1", "enterdate", "paid_date"),
    ],
)
@pytest.mark.parametrize("wide", [{}, {"columns": "*"}], ids=["long", "wide"])
def test_an_unread_recording_time_stops_the_run(project, name, wide):
    header = f"subject_id,time,code,{name}"
    events = long_table(project, "1,2020-01-01,A,2020-01-05", header=header, **wide)
    with pytest.raises(DataError, match=f"Set `known_time: {name}`"):
        project.run_spec({"name": "p", "events": events})
    events["tables"][0]["known_time"] = name
    assert (
        project.stored_events(project.run_spec({"name": "p", "events": events}))["known_time"]
        .to_list()[0]
        .day
        == 5
    )


def test_columns_that_only_sound_like_recording_times_pass(project):
    names = "reported_by,self_reported,result_format,creatinine_date,viral_load_date,record_id"
    events = long_table(project, "1,2020-01-01,A", header=f"subject_id,time,code,{names}")
    assert project.run_spec({"name": "p", "events": events}).manifest.events.rows == 1


def test_an_unread_recording_time_in_meds(project):
    path = project.events((1, day(1), "A", 1, day(5)))
    project.write("events/0.parquet", pl.read_parquet(path).rename({"known_time": "storetime"}))
    project.labels((1, day(2)), (1, day(6)))
    with pytest.raises(DataError, match="Set `known_time: storetime`"):
        project.run()
    assert project.table(events={"known_time": "storetime"})["w/A/all/count"] == [0, 1]


@pytest.fixture
def concepts(project):
    """Person 1 has the concept 200, and person 2 its child 201. Both lie below 100."""
    ancestors = "ancestor_concept_id,descendant_concept_id\n200,201\n100,201\n100,200\n100,300"
    conditions = "person_id,condition_concept_id,condition_start_date\n"
    conditions += "1,200,2020-01-01\n2,201,2020-01-01\n3,300,2020-01-01"
    measurements = "person_id,measurement_concept_id,measurement_date,value_as_number,"
    measurements += "value_as_concept_id,unit_concept_id,unit_source_value\n"
    measurements += "1,200,2020-02-01,5,,8840,mg/dL\n2,201,2020-02-01,5,,8840,mg/dL"
    tables = {"condition_occurrence": conditions, "measurement": measurements}
    return omop(project, [1, 2, 3], concept_ancestor=ancestors, **tables)


EVERYBODY = [(subject, "2021-01-01") for subject in (1, 2, 3)]


def test_a_measurement_with_a_unit_keeps_its_ancestors(project, concepts):
    outcome = {"codes": "MEASUREMENT//200", "descendants": True}
    cohort = YEAR | {"index": "CONDITION//*", "outcome": outcome, "follow_up": "complete"}
    assert list(labels_of(project, concepts, cohort).values()) == [True, True, False]
    found = features_at(project, concepts, EVERYBODY, windowed(hierarchy="source"))
    assert (
        found["w/MEASUREMENT//200/all/count"] == found["w/MEASUREMENT//100/all/count"] == [1, 1, 0]
    )
    project.store.events("p").to_meds(project.folder / "meds")
    codes = pl.read_parquet(project.folder / "meds/metadata/codes.parquet")
    assert "MEASUREMENT//200" in codes.filter(code="MEASUREMENT//201//mg/dL")["parent_codes"][0]


@pytest.mark.parametrize(
    ("block", "column", "counts"),
    [
        ({"codes": "CONDITION//*"}, "CONDITION//200", [1, 1, 0]),
        ({"codes": "CONDITION//200"}, "CONDITION//200", [1, 1, 0]),
        ({"codes": "CONDITION//200"}, "CONDITION//100", [1, 1, 0]),
        ({"codes": "CONDITION//100"}, "CONDITION//100", [1, 1, 1]),
        ({"groups": {"ill": "CONDITION//200"}}, "ill", [1, 1, 0]),
        ({"groups": {"ill": ["CONDITION//100", "CONDITION//20*"]}}, "ill", [1, 1, 1]),
        ({"codes": "CONDITION//100", "exclude": "CONDITION//201"}, "CONDITION//100", [1, 0, 1]),
    ],
)
def test_a_named_ancestor_takes_in_the_codes_below_it(project, concepts, block, column, counts):
    found = features_at(project, concepts, EVERYBODY, windowed(hierarchy="source", **block))
    assert found[f"w/{column}/all/count"] == counts


@pytest.mark.parametrize("block", [{"codes": "DX//I95"}, {"groups": {"DX//I95": "DX//I95"}}])
def test_a_named_icd_category_takes_in_a_code_that_is_new(project, block):
    project.events((1, day(1), "DX//I95.2"), (1, day(1), "DX//I10"))
    project.labels((1, day(2)))
    features = project.run(windowed(hierarchy="icd10", **block)).features
    events = [{"time": day(1), "code": code} for code in ("DX//I95.2", "DX//I95.9")]
    assert features.to_polars()["w/DX//I95/all/count"].item() == 1
    assert features.compute(events, day(2))["w/DX//I95/all/count"].item() == 2


@pytest.mark.parametrize(("glob", "counts"), [("DX//F0*", [1, 0]), ("DX//F00-F99", [1, 1])])
def test_a_prefix_does_not_take_in_the_chapter_whose_name_it_fits(project, glob, counts):
    project.events((1, day(1), "DX//F03.9"), (2, day(1), "DX//F32.9"))
    project.labels((1, day(2)), (2, day(2)))
    grouped = project.run(windowed(hierarchy="icd10", groups={"g": glob})).features.to_polars()
    assert grouped["w/g/all/count"].to_list() == counts
    chosen = project.run(windowed(hierarchy="icd10", codes=glob)).features.to_polars()
    assert chosen["w/DX//F00-F99/all/count"].to_list() == counts


def test_two_births_stop_the_run(project):
    events = long_table(project, "1,1950-01-01,MEDS_BIRTH", "1,1990-01-01,MEDS_BIRTH")
    with pytest.raises(DataError, match="several births"):
        project.run_spec({"name": "p", "events": events})


@pytest.mark.parametrize("answers", [("Y", "N"), ("never", "Current")])
def test_other_answers_that_exclude_each_other_stop_the_run(project, answers):
    rows, table = (
        [f"1,{answer}" for answer in answers],
        {"static": True, "code": "SMOKER//{smoker}"},
    )
    events = long_table(project, *rows, header="subject_id,smoker", **table)
    with pytest.raises(DataError, match="several values"):
        project.run_spec({"name": "p", "events": events})


@pytest.mark.parametrize(
    "table", [{"columns": "smoker"}, {"columns": "weight"}, {"code": "SMOKER//{smoker}"}]
)
def test_a_static_fact_with_two_values_stops_the_run(project, table):
    header, rows = "subject_id,smoker,weight", ["1,yes,70", "1,yes,70", "2,no,110"]
    project.run_spec(
        {"name": "p", "events": long_table(project, *rows, header=header, static=True, **table)}
    )
    events = long_table(project, *rows, "1,no,110", header=header, static=True, **table)
    with pytest.raises(DataError, match=r"a\.csv: a subject has several values .* needs a time"):
        project.run_spec({"name": "p", "events": events})


def test_a_static_fact_of_meds_with_two_values_is_not_averaged(project):
    project.events((1, None, "weight", 70), (1, None, "weight", 110), (1, None, "height", 170))
    project.labels((1, day(2)))
    with pytest.raises(DataError, match="several values for the static fact 'weight'"):
        project.run({"kind": "demographics"})
    assert project.table({"kind": "demographics", "exclude": "weight"})["w/height/value"] == [170]


@pytest.mark.parametrize("time", [day(1), None])
def test_meds_values_in_two_units_are_never_averaged(project, time):
    path = project.events((1, time, "T", 37), (1 if time else 2, time, "T", 98.6))
    project.write(
        "events/0.parquet", pl.read_parquet(path).with_columns(unit=pl.Series(["C", "F"]))
    )
    project.labels((1, day(2)))
    block = windowed("all", "mean") if time else {"kind": "demographics"}
    with pytest.raises(DataError, match=r"'T' has values in several units \(C, F\)"):
        project.run(block)
    assert project.run(windowed()).events.profile()["mean"].to_list() == [None]
    assert [37] in project.table(block, events={"unit": "unit"}).values()


@pytest.mark.parametrize("files", [2, 600])
@pytest.mark.slow
def test_extracts_that_overlap_stop_a_first_run(project, files):
    for number in range(files):
        days = [number, 0] if number == 1 else [number]
        rows = [f"1,{day(0, hours)},A" for hours in days]
        project.write(f"events/{number:03}.csv", "\n".join(["subject_id,time,code", *rows]))
    with pytest.raises(DataError, match="already stored from other files"):
        project.run(table={})
    assert project.run(table={}, events={"repeated_rows": "drop"}).manifest.events.rows == files
