import gzip
from datetime import datetime, timedelta

import polars as pl
import pytest

from ehrscale.core.errors import DataError, SpecError
from ehrscale.sources.readers import delimited
from ehrscale.stages import event_writing
from tests.support import day, windowed

HEADER = "subject_id,time,code,numeric_value\n"
CLEAN = HEADER + "007,2024-01-13 08:30:00,250.00,1234.5\n7,2024-02-01 17:05:00,é,-0.25\n"
EXPECTED = [
    ("007", datetime(2024, 1, 13, 8, 30), "250.00", 1234.5, None, None),
    ("7", datetime(2024, 2, 1, 17, 5), "é", -0.25, None, None),
]


def ingest(project, content, name="a.csv", events=None, **table):
    project.write(f"events/{name}", content)
    return project.stored_events(project.run(table=table, events=events))


def respelt(first, second):
    return CLEAN.replace("2024-01-13 08:30:00", first).replace("2024-02-01 17:05:00", second)


VARIANTS = {
    "clean": CLEAN,
    "windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "tabs": CLEAN.replace(",", "\t"),
    "pipes": CLEAN.replace(",", "|"),
    "semicolons": CLEAN.replace(",", ";").replace("1234.5", "1.234,5").replace("0.25", "0,25"),
    "thousands": CLEAN.replace("1234.5", '"1,234.5"'),
    "header case": CLEAN.replace(HEADER, "Subject ID, TIME ,Code,Numeric Value\n"),
    "title": "Lab extract, 2024\n\n" + CLEAN,
    "blank rows": CLEAN.replace("\n7", "\n\n,,,\n  \n7") + "\n\n",
    "spaces": CLEAN.replace(",", " , "),
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "iso": respelt("2024-01-13T08:30:00.000", "2024-02-01T17:05"),
    "american": respelt("1/13/2024 8:30 AM", "2/1/2024 5:05 PM"),
    "day first": respelt("13/01/2024 08:30", "01/02/2024 17:05"),
    "dotted": respelt("13.01.2024 08:30", "01.02.2024 17:05"),
    "named months": respelt("13-Jan-2024 08:30", '"February 1, 2024 17:05"'),
    "sas": respelt("13JAN2024:08:30:00", "01FEB2024:17:05:00"),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_file_as_people_save_it(project, variant):
    assert ingest(project, VARIANTS[variant]).rows() == EXPECTED


def test_gzip(project):
    assert ingest(project, gzip.compress(CLEAN.encode()), "a.CSV.gz").rows() == EXPECTED


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_windows_encodings(project, encoding):
    assert ingest(project, CLEAN.encode(encoding)).rows() == EXPECTED
    assert ("cp1252" in str(project.run(table={}))) == (encoding == "cp1252")
    with pytest.raises(DataError, match="Set `encoding`"):
        ingest(project, CLEAN.encode(encoding), encoding="utf-8")
    assert ingest(project, CLEAN.encode(encoding), encoding=encoding).rows() == EXPECTED


def test_ambiguous_dates_are_not_guessed(project):
    content = respelt("01/02/2024 08:30", "03/04/2024 08:30")
    with pytest.raises(DataError, match="day_first"):
        ingest(project, content)
    assert ingest(project, content, day_first=True)["time"][0] == datetime(2024, 2, 1, 8, 30)
    assert ingest(project, content, day_first=False)["time"][0] == datetime(2024, 1, 2, 8, 30)


def test_ambiguous_numbers_are_not_guessed(project):
    content = HEADER + '1,2024-01-01,A,"1,250"\n'
    with pytest.raises(DataError, match="decimal"):
        ingest(project, content)
    assert ingest(project, content, decimal=",")["numeric_value"][0] == 1.25
    assert ingest(project, content, decimal=".")["numeric_value"][0] == 1250


def test_ids_are_integers_only_if_all_are_canonical(project):
    assert ingest(project, HEADER + "7,2024-01-01,A,\n")["subject_id"].to_list() == [7]
    both = ingest(project, HEADER + "+8,2024-01-01,A,\n", "b.csv")
    assert both["subject_id"].to_list() == ["+8", "7"]


def test_a_value_that_is_text_is_kept(project):
    events = ingest(
        project, HEADER + "1,2024-01-01,NA,NEG\n1,2024-01-02,NA,>6\n1,2024-01-03,NA,6\n"
    )
    assert events.select("code", "numeric_value", "text_value").rows() == [
        ("NA", None, "NEG"),
        ("NA", None, ">6"),
        ("NA", 6, None),
    ]


def test_a_date_counts_from_the_end_of_its_day(project):
    project.write("events/a.csv", HEADER + "1,2024-03-01 06:00,admitted,\n1,2024-03-02,op,\n")
    project.write("labels.csv", "subject_id,prediction_time,split\n1,2024-03-02 08:00,train\n"
                  "1,2024-03-02,train\n1,2024-03-03,train\n")  # fmt: skip
    assert project.table(table={})["w/op/all/count"] == [0, 0, 1]


def test_a_column_of_midnights_holds_dates(project):
    midnight, end = datetime(2024, 1, 1), datetime(2024, 1, 1, 23, 59, 59, 999999)
    content = HEADER + "1,2024-01-01 00:00:00,A,\n"
    assert ingest(project, content)["time"][0] == end
    assert "read as dates" in str(project.run(table={}))
    assert ingest(project, content, precision="time")["time"][0] == midnight
    assert ingest(project, content + "1,2024-01-02 09:00:00,A,\n")["time"][0] == midnight


def test_meds_midnights_are_taken_as_given(project):
    project.events((1, datetime(2024, 1, 1), "A"))
    assert project.stored_events(project.run())["time"][0] == datetime(2024, 1, 1)


def test_offsets_become_utc_and_do_not_mix_with_local_times(project):
    zoned = HEADER + "1,2024-07-01T10:00:00+02:00,A,\n1,2024-07-01 10:00Z,B,\n"
    assert ingest(project, zoned)["time"].dt.hour().to_list() == [8, 10]
    mixed = zoned + "1,2024-07-01 10:00,C,\n"
    with pytest.raises(DataError, match=r"events\.timezone"):
        ingest(project, mixed)
    events = ingest(project, mixed, events={"timezone": "America/New_York"})
    assert events["time"].dt.hour().to_list() == [8, 10, 14]


def test_zoned_parquet(project):
    rows = pl.DataFrame({"subject_id": [1], "time": [datetime(2024, 7, 1, 10)], "code": [5]})
    zoned = rows.with_columns(pl.col("time").dt.replace_time_zone("Europe/Paris"))
    assert ingest(project, zoned, "a.parquet").row(0)[:3] == (1, datetime(2024, 7, 1, 8), "5")


BAD = (
    HEADER + "1,2024-01-02,A,1\n\n1,2024-02-30,A,2\n1,,A,3\n1,2\n,2024-01-02,A,4\n1,24-01-02,A,5\n"
)


def test_bad_rows_stop_the_run_by_file_and_line(project):
    with pytest.raises(DataError, match=r"5 of 7 rows(.|\n)*a.csv, line 4: its time is not a real"):
        ingest(project, BAD)
    assert project.store.ls() == []


def test_no_row_vanishes(project):
    assert len(ingest(project, BAD, events={"max_bad_rows": 5})) == 1
    assert project.store.set_aside("p")["line"].to_list() == [4, 5, 6, 7, 8]
    summary = project.store.describe("p")["events"]
    assert (summary["source_rows"], summary["stored"], summary["set_aside"]) == (7, 1, 5)
    assert summary["left_out"] == {"blank line": 1}
    with pytest.raises(DataError, match="max_bad_rows"):
        ingest(project, BAD, events={"max_bad_rows": 4})


def test_a_large_file_streams_through_many_blocks_and_spills(project, monkeypatch):
    monkeypatch.setattr(delimited, "_BLOCK_BYTES", 20_000)
    monkeypatch.setattr(event_writing, "ROWS_PER_SPILL", 3000)
    lines = [f"{i % 700},{day(i % 50)},C{i % 9},{i}\n" for i in range(10_000)]
    lines[4000], lines[9000], lines[9999] = "1,2\n", "1,never,C,\n", f"x,{day(1)},C,9999\n"
    project.write("events/a.csv.gz", gzip.compress((HEADER + "".join(lines)).encode()))
    events = project.stored_events(project.run(table={}, partitions=8))
    assert sorted(events["numeric_value"]) == sorted({*range(10_000)} - {4000, 9000})
    assert project.store.set_aside("p")["line"].to_list() == [4002, 9002]
    assert not list((project.folder / "store/parts/spills").iterdir())


@pytest.mark.parametrize("below", [1, 5])
@pytest.mark.parametrize("column", range(5))
def test_an_open_quote_swallows_no_rows(project, column, below):
    cells = ["1", "2024-01-01", "note", "A", "5"]
    stray, quoted = ([*cells[:column], cell, *cells[column + 1 :]] for cell in ('"1', '"1"'))
    rows = [stray, *[cells] * (below - 1), quoted, cells]
    content = "subject_id,time,note,code,numeric_value\n" + "".join(
        ",".join(r) + "\n" for r in rows
    )
    with pytest.raises(DataError, match="line 2: a quote opens"):
        ingest(project, content)


def test_a_note_may_run_over_lines(project):
    content = 'subject_id,time,text_value,code\n1,2024-01-01,"BP 120\nHR 80, regular",A\n'
    assert ingest(project, content)["text_value"][0] == "BP 120\nHR 80, regular"


def test_a_table_has_one_decimal_mark_however_it_is_split(project):
    header = HEADER.replace(",", ";")
    project.write("events/b.csv", header + "2;2024-01-01;K;4,5\n2;2024-01-01;K;4,75\n")
    events = ingest(project, header + "1;2024-01-01;PLT;250.000\n")
    assert events["numeric_value"].to_list() == [250_000, 4.5, 4.75]
    with pytest.raises(DataError, match="one decimal mark"):
        ingest(project, header + "3;2024-01-01;K;4.5\n", "c.csv")


@pytest.mark.parametrize("name", ["a.csv", "c.csv"])
def test_dates_in_one_file_make_no_dates_of_anothers_midnights(project, name):
    project.write("events/b.csv", HEADER + "2,2024-01-02 00:00,A,1\n3,2024-01-02 08:00,A,1\n")
    assert ingest(project, HEADER + "1,2024-01-01,DX,\n", name)["time"].dt.hour().to_list() == [
        23,
        0,
        8,
    ]


def test_a_static_table_keeps_the_times_that_it_has(project):
    events = ingest(project, HEADER + "1,1950-01-01,MEDS_BIRTH,\n1,NA,sex//F,NA\n", static=True)
    assert events.select(pl.col("time").dt.year(), "text_value").rows() == [
        (None, None),
        (1950, None),
    ]


def test_elapsed_times_in_parquet(project):
    rows = pl.DataFrame({"subject_id": 1, "time": [timedelta(hours=30), None], "code": "A"})
    events = ingest(project, rows, "a.parquet", events={"max_bad_rows": 1})
    assert events["time"].to_list() == [datetime(1970, 1, 2, 6)]


def test_a_truncated_archive_is_named(project):
    content = gzip.compress(
        (HEADER + "".join(f"{i},2024-01-01,A,1\n" for i in range(9000))).encode()
    )
    with pytest.raises(DataError, match=r"Cannot read .*a\.csv\.gz"):
        ingest(project, content[:-200], "a.csv.gz")


def test_units_are_never_mixed(project):
    header = HEADER.replace("\n", ",unit\n")
    project.write("events/a.csv", header + f"1,{day(1)},T,37,°C\n1,{day(2)},T,98.6,°F\n")
    project.labels((1, day(3)))
    with pytest.raises(DataError, match="several units"):
        project.run(table={})
    table = project.table(windowed("all", "mean"), table={"unit": "unit"})
    assert table["w/T//°C/all/mean"] == [37]
    assert table["w/T//°F/all/mean"] == [pytest.approx(98.6)]


def test_named_columns(project):
    content = "pid,taken,item,result,storetime\n1,2024-01-01 08:00,K,4,2024-01-01 09:00\n"
    names = {"subject": "pid", "time": "taken", "code": "item"}
    with pytest.raises(DataError, match="Set `value: result`"):
        ingest(project, content, **names)
    with pytest.raises(DataError, match="Set `known_time: storetime`"):
        ingest(project, content, **names, value="result")
    events = ingest(project, content, **names, value="result", known_time="storetime")
    assert events.row(0) == (1, datetime(2024, 1, 1, 8), "K", 4, None, datetime(2024, 1, 1, 9))


@pytest.mark.parametrize(
    ("content", "table", "message"),
    [
        (CLEAN.replace("code", "codes"), {}, "no column 'code'. Did you mean 'codes'"),
        (CLEAN, {"value": "amount"}, "no column 'amount'"),
        (CLEAN.replace("numeric_value", "code"), {}, "2 columns named 'code'"),
        (CLEAN.removeprefix(HEADER), {}, "if it has no header"),
        ("", {}, "is empty"),
        (HEADER, {}, "no events"),
    ],
)
def test_a_wrong_header_is_named(project, content, table, message):
    with pytest.raises(DataError, match=message) as caught:
        ingest(project, content, **table)
    assert "007" not in str(caught.value).replace(str(project.folder), "")


def test_a_missing_file_stops_the_run_before_the_store_is_made(project):
    with pytest.raises(DataError, match=r"events\.tables\.0\.path: .*events does not exist"):
        project.run(table={})
    assert not (project.folder / "store").exists()


def test_overlapping_tables_are_refused(project):
    path = project.write("events/a.csv", CLEAN)
    with pytest.raises(SpecError, match="both read"):
        project.run(table={}, events={"tables": [{"path": path}, {"path": f"{path.parent}/*.csv"}]})
