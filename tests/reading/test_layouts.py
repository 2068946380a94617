"""What a table means does not depend on which file comes first, or on what is stored already."""

from datetime import date, datetime

import polars as pl
import pytest

from ehrscale.core.errors import DataError, SpecError
from tests.promise.helpers import YEAR, labels_of, long_table, mimic, omop
from tests.reading.helpers import (
    HEADER,
    NOON,
    advice,
    last_moment,
    lines,
    numbers,
    read,
    read_source,
    with_times,
    with_values,
)
from tests.support import cohort_of

FIRSTS = [f"{month:02}/01/2024" for month in range(2, 13)] * 1200
UNLIKE_FILES = {
    "a file that shows no mark": (
        with_values(*["4,5"] * 1100),
        with_values(*["1.012"] * 20),
        "decimal",
    ),
    "too few show the order": (
        with_times(*["21/01/2024"] * 1100),
        with_times(*FIRSTS),
        "day_first",
    ),
    "another separator": (
        lines(*[f"1;{NOON};K;4,5"] * 3, header=HEADER.replace(",", ";")),
        with_values("1.025"),
        "decimal",
    ),
}


@pytest.mark.parametrize("names", ["ab", "ba"])
@pytest.mark.parametrize("case", UNLIKE_FILES)
def test_one_file_does_not_decide_for_another(project, case, names):
    first, second, key = UNLIKE_FILES[case]
    read(project, first, f"{names[0]}.csv")
    project.write(f"events/{names[1]}.csv", second)
    for name in ("p", "fresh"):
        with pytest.raises(DataError, match=f"`{key}"):
            project.run(table={}, name=name)


def test_a_new_file_that_shows_the_mark_gives_what_a_clean_store_does(project):
    assert numbers(read(project, with_values("250.000"), "b.csv")) == [250]
    assert numbers(read(project, with_values(*["4,5"] * 9), "a.csv"))[:2] == [4.5, 250_000]


def test_a_first_file_without_numbers(project):
    project.write("events/a.csv", with_values(""))
    assert numbers(read(project, with_values("4,5"), "b.csv")) == [None, 4.5]


def test_one_column_does_not_decide_for_another(project):
    project.write(
        "events/a.csv", lines(*[f"1;{NOON};4,5;3,2;1.025"] * 3, header="subject_id;time;K;Ca;SG")
    )
    with pytest.raises(DataError, match="`decimal"):
        read(project, columns="*")


@pytest.mark.parametrize("files", [1, 2])
def test_a_filter_reads_numbers_alike_in_any_number_of_files(project, files):
    rows = [f'1,{NOON},"{dose}"' for dose in ["4,5"] * 10 + ["1.500"] * 3]
    for name, file_rows in enumerate([rows] if files == 1 else [rows[:10], rows[10:]]):
        project.write(f"events/{name}.csv", lines(*file_rows, header="subject_id,time,dose"))
    table = {"event": "K", "where": {"dose": {"max": 100}}}
    comma, _ = advice(lambda: read(project, **table), "decimal")
    assert len(read(project, **table, **comma)) == 10


def test_a_bound_meets_a_limit_in_a_typed_file(project):
    ages = pl.Series(["> 89", "12"], dtype=pl.Categorical)
    rows = pl.DataFrame({"subject_id": [1, 2], "time": NOON, "code": "K", "age": ages})
    assert read(project, rows, "a.parquet", where={"age": {"min": 18}})["subject_id"].to_list() == [
        1
    ]


def test_one_time_of_day_does_not_make_times_of_a_files_dates(project):
    times = read(project, with_times(*["2020-01-05 00:00:00"] * 50, "2020-01-05 14:02:00"))["time"]
    assert times.dt.hour().to_list() == [23] * 50 + [14]


def test_a_column_of_midnights_holds_dates_behind_one_of_times(project):
    rows = "1,2020-01-05 00:00,", "2,2020-01-05 08:00,", "3,,2020-01-05 00:00"
    events = read(
        project, lines(*rows, header="subject_id,stamp,day"), event="K", time=["stamp", "day"]
    )
    assert events["time"].dt.hour().to_list() == [0, 8, 23]


def test_one_file_of_a_joined_table_holds_dates_beside_one_of_times(project):
    project.write("stays/a.csv", "stay,left\n1,2020-01-05 00:00:00\n")
    project.write("stays/b.csv", "stay,left\n2,2020-01-05 00:00:00\n3,2020-01-05 08:00:00\n")
    join = {"path": project.folder / "stays", "on": {"subject_id": "stay"}}
    events = read(project, "subject_id,code\n1,K\n2,K\n3,K\n", time="left", join=join)
    assert events["time"].dt.hour().to_list() == [23, 0, 8]


def test_local_midnights_that_were_exported_in_utc(project):
    events = read(project, with_times("2020-01-04 23:00Z"), events={"timezone": "Europe/Berlin"})
    assert events["time"].to_list() == [datetime(2020, 1, 5, 22, 59, 59, 999999)]


def test_one_subjects_partial_date_changes_no_others_label(project):
    rows = "1,2020-12-01 08:00,index", "1,2020-12-31,outcome", "2,2020,outcome"
    rows += "3,2020-12-01 08:00,index", "3,2020,outcome", "4,2020-12-01 08:00,index"
    labels = labels_of(project, long_table(project, *rows), YEAR | {"follow_up": "2023-01-01"})
    assert labels == {(1, "2020-12-01"): True, (4, "2020-12-01"): False}


def test_a_clock_without_its_day_says_nothing(project):
    content = "subject_id,day,clock\n1,2020-03,10:00\n2,2020-03-UN,23:15\n"
    events = read(project, content, event="K", time="{day} {clock}")
    assert events["time"].to_list() == [last_moment("2020-03-31")] * 2


def test_an_attribute_holds_from_the_end_of_its_date(project):
    project.events(*((n, datetime(2020, 1, 1), "K") for n in (1, 2, 3)))
    project.labels(*((n, datetime(2020, 3, 10, 8)) for n in (1, 2, 3)))
    path = project.write("a.csv", "subject_id,t,v\n1,2020-03,a\n2,2020-03-10,b\n3,2020-02,c\n")
    result = project.run(cohort={"attributes": {"a": {"path": path, "time": "t", "value": "v"}}})
    assert cohort_of(project, result)["a"].to_list() == [None, None, "c"]


@pytest.mark.parametrize(
    ("pattern", "cell", "time"),
    [
        ("%-d/%-m/%Y", "1/6/2024", last_moment("2024-06-01")),
        ("%d/%m/%Y %-H:%M", "13/06/2024 8:30", datetime(2024, 6, 13, 8, 30)),
        ("%d/%m/%Y %H:%M %z", "13/06/2024 08:30 +0100", datetime(2024, 6, 13, 7, 30)),
        ("%d/%m/%y %H:%M:%S.%f", "13/06/24 08:30:00.5", datetime(2024, 6, 13, 8, 30, 0, 500_000)),
    ],
)
def test_time_formats(project, pattern, cell, time):
    assert read(project, with_times(cell), time_format=pattern)["time"].to_list() == [time]


def test_formats_that_would_lose_something_are_refused(project):
    project.write("events/a.csv", with_times("01/02/45"))
    with pytest.raises(SpecError, match="century"):
        read(project, event="MEDS_BIRTH", time_format="%d/%m/%y")
    with pytest.raises(SpecError, match="%Z"):
        read(project, time_format="%d/%m/%y %H:%M %Z")
    with pytest.raises(DataError, match="time_format"):
        read(project, time_format=["%d/%m/%y", "%m/%d/%y"])


def test_a_birth_keeps_its_century_under_a_schema(project):
    header = "person_id,year_of_birth,birth_datetime,"
    header += "gender_concept_id,race_concept_id,ethnicity_concept_id"
    events = omop(project, [1]) | {"time_format": "%d-%b-%y"}
    project.write("cdm/person.csv", lines("1,1950,13-JUN-50,0,0,0", header=header))
    assert read_source(project, events)["time"].dt.year().to_list() == [1950]


@pytest.mark.parametrize("pattern", ["%m/%d/%Y %H:%M", "%d%b%Y:%H:%M:%S"])
def test_mimics_oldest_patients_in_any_spelling(project, pattern):
    events = mimic(project, 3, [(1, "2150-01-01 08:00", "2150-01-05 08:00")])
    rows = f"1,F,{date(2108, 1, 15):{pattern}},NA", f"2,NA,{date(1895, 5, 17):{pattern}},NA"
    project.write("mimic/patients.csv", lines(*rows, header="subject_id,gender,dob,dod"))
    stored = read_source(project, events)
    assert stored.filter(code="MEDS_BIRTH")["time"].dt.year().to_list() == [2108, 2105]
    assert "GENDER//NA" not in stored["code"].to_list()


@pytest.mark.parametrize(
    "cells", [("10", "9"), ("01/13/2020", "12/25/2019"), ("03MAR2020", "25JAN2019")]
)
def test_the_smallest_of_several_is_so_by_value(project, cells):
    path = project.write(
        "other.csv", lines(*(f"1,{cell}" for cell in cells), header="subject_id,x")
    )
    join = {"path": path, "on": "subject_id", "several": "smallest"}
    assert read(project, lines(f"1,{NOON},K,"), text="x", join=join)["text_value"][0] == cells[1]


def test_a_row_above_the_header_does_not_vanish(project):
    with pytest.raises(DataError, match="a row above its header"):
        read(project, f"1,{NOON},K,1\n" + lines(f"2,{NOON},K,1"))
    assert len(read(project, lines(f"1,{NOON},K,1", f"2,{NOON},K,1"))) == 2


def test_a_line_of_dashes_is_no_subject(project):
    events = read(project, "subject_id,sex\n----------,---\n1,F\n2,M\n", static=True, columns="sex")
    assert events["subject_id"].to_list() == [1, 2]


def test_a_placeholder_for_a_recording_time_shows_nothing_early(project):
    rows = [f"1,{NOON},K,1,9999-12-31", f"2,{NOON},K,1,NULL", f"3,{NOON},K,1,2024-01-14"]
    project.write("events/a.csv", lines(*rows, header=f"{HEADER},known_time"))
    assert read(project, missing=["9999-12-31", "NULL"])["subject_id"].to_list() == [2, 3]
    assert read(project, also_empty="9999-12-31")["subject_id"].to_list() == [1, 2, 3]


def test_a_repeated_header_is_no_subject(project):
    events = read(project, "subject_id,sex\n1,F\nsubject_id,sex\n2,M\n", static=True, columns="sex")
    assert events["subject_id"].to_list() == [1, 2]


def test_one_stray_byte_garbles_no_other_letter(project):
    content = lines(f"1,{NOON},Hämoglobin,1").encode() + f"2,{NOON},µ,1".encode("cp1252")
    with pytest.raises(DataError, match="`encoding`"):
        read(project, content)


def test_a_placeholder_date_is_missing_as_a_timestamp_too(project):
    rows = pl.DataFrame(
        {"subject_id": [1, 2], "time": [datetime(1900, 1, 1), datetime(2020, 1, 1, 8)]}
    )
    events = read(
        project, rows, "a.parquet", event="MEDS_DEATH", skip_empty=True, missing="1900-01-01"
    )
    assert events["subject_id"].to_list() == [2]


def test_a_sites_own_empty_cell_costs_no_row(project):
    assert read(project, with_values("<null>"), also_empty="<null>").row(0)[3:5] == (None, None)


def test_a_marker_that_a_pipeline_gives_a_meaning(project):
    project.events(*((n, datetime(2020, 1, 1), "K") for n in (1, 2)))
    project.write(
        "labels.csv", f"subject_id,prediction_time,y,split\n1,{NOON},NULL,NA\n2,{NOON},x,train\n"
    )
    cohort = {"label": "y", "values": {"NULL": False, "x": True}, "split_names": {"NA": "held_out"}}
    rows = cohort_of(project, project.run(cohort=cohort))
    assert rows.select("label", "split").rows() == [(False, "held_out"), (True, "train")]


@pytest.mark.parametrize(
    "names",
    [
        ["measurement_0.csv", "measurement_1.csv", "measurement_1_rejected.csv"],
        ["measurements/part-0.csv"],
        ["measurement_20240101000000_20241231235959_final.csv"],
    ],
)
def test_a_file_that_is_nearly_a_shard_is_named(project, names):
    events = omop(project, [1])
    for name in names:
        project.write(f"cdm/{name}", "x\n")
    with pytest.raises(DataError, match=names[-1]):
        read_source(project, events)
