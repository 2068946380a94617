"""Numbers, times, markers and ids. One cell never decides for a table."""

from datetime import date, datetime
from decimal import Decimal

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ehrscale.cohorts.matching import matched_ids
from ehrscale.core.errors import DataError, SpecError
from tests.promise.helpers import YEAR, labels_of, long_table
from tests.reading.helpers import (
    HEADER,
    NOON,
    advice,
    last_moment,
    lines,
    numbers,
    read,
    read_source,
    run_table,
    with_times,
    with_values,
    workbook,
)
from tests.support import cohort_of

GRAVITIES = [f"1.0{n}" for n in range(10, 30)]


@pytest.mark.parametrize("strays", [["3,4"], ["3,4", "5,6", "7,8"]])
def test_b1_stray_commas_multiply_nothing(project, strays):
    project.write("events/a.csv", with_values(*GRAVITIES, *strays))
    _, point = advice(lambda: read(project), "decimal")
    events = read(project, **point)
    assert numbers(events) == [*map(float, GRAVITIES), *[None] * len(strays)]
    assert events["text_value"].drop_nulls().to_list() == strays


def test_b1_a_stray_point_multiplies_nothing(project):
    project.write("events/a.csv", with_values("3.4", "1,012", "1,020"))
    comma, _ = advice(lambda: read(project), "decimal")
    assert numbers(read(project, **comma)) == [None, 1.012, 1.02]


def test_b1_a_stored_file_does_not_outvote_a_larger_new_one(project):
    assert numbers(read(project, with_values("3,4", "5,6"))) == [3.4, 5.6]
    with pytest.raises(DataError, match=r"b\.csv, line 2.*`decimal"):
        read(project, with_values(*GRAVITIES), "b.csv")


@pytest.mark.parametrize("options", [{}, {"decimal": ","}, {"recode": {"numeric_value": {"x": 1}}}])
def test_b2_typed_numbers_are_not_parsed_again(project, options):
    rows = [[n, NOON, "K", cell] for n, cell in enumerate([1.025, "4,5", "5,5", 1e-12])]
    events = read(project, workbook(HEADER.split(","), *rows), "a.xlsx", **options)
    assert events["numeric_value"].to_list() == pytest.approx(
        [1.025, 4.5, 5.5, 1e-12], abs=0, rel=1e-6
    )


def test_b2_parquets_numbers_are_not_parsed_again_beside_a_text_column(project):
    rows = pl.DataFrame({"subject_id": [1, 2], "a": [1.025, None], "b": [None, "4,5"]})
    rows = rows.with_columns(time=datetime(2024, 1, 1, 8), code=pl.lit("K"))
    assert numbers(read(project, rows, "a.parquet", value=["a", "b"], decimal=",")) == [1.025, 4.5]
    assert numbers(read(project, value="-{a}", decimal=",")) == [-1.025, None]


def test_b2_typed_dates_need_not_fit_the_time_format(project):
    times = [datetime(2024, 2, 1, 8, 30), "03/04/24 09:00", datetime(2024, 2, 2)]
    content = workbook(HEADER.split(","), *([n, time, "K", 1] for n, time in enumerate(times)))
    events = read(project, content, "a.xlsx", time_format="%d/%m/%y %H:%M")
    assert events["time"].to_list() == [times[0], datetime(2024, 4, 3, 9), times[2]]


def test_b2_a_time_format_does_not_swap_a_typed_dates_day_and_month(project):
    times = [datetime(2024, 2, 1, 8, 30), "2024-03-04 09:00:00"]
    content = workbook(HEADER.split(","), *([n, time, "K", 1] for n, time in enumerate(times)))
    swapped = {"time_format": "%Y-%d-%m %H:%M:%S"}
    expected = [times[0], datetime(2024, 4, 3, 9)]
    assert read(project, content, "a.xlsx", **swapped)["time"].to_list() == expected
    rows = pl.DataFrame({"subject_id": [0, 1], "a": [times[0], None], "b": times[1], "code": "K"})
    path = project.write("typed.parquet", rows)
    assert read(project, path=path, time=["a", "b"], **swapped)["time"].to_list() == expected


@pytest.mark.parametrize(
    ("shown", "last_day"),
    [
        (17, "2020-01-31"),
        ("[$-409]mmmm\\ yyyy;@", "2020-01-31"),
        ("yyyy", "2020-12-31"),
        ("d-mmm-yy", "2020-01-01"),
    ],
)
def test_b5_a_workbooks_month_counts_from_its_end(project, shown, last_day):
    rows = [[], [None, *HEADER.split(",")], [None, 1, date(2020, 1, 1), "K", 1]]
    content = workbook(*rows, [None, 2, date(2020, 3, 17), "K", 1], date_format=shown)
    times = read(project, content, "a.xlsx")["time"].to_list()
    assert times == [last_moment(last_day), last_moment("2020-03-17")]


def test_b3_ten_days_in_the_other_order_are_not_spread_over_a_year(project):
    days = [date(2024, month, day) for month in range(1, 13) for day in range(1, 29)]
    project.write("events/a.csv", with_times(*(f"{day:%d/%m/%Y}" for day in days)))
    assert len(read(project, with_times("01/03/2023", "02/03/2023", "04/03/2023"), "b.csv")) == 339
    with pytest.raises(DataError, match=r"b\.csv, line 2.*a table each"):
        read(project, with_times("03/01/2023", "03/02/2023", "03/04/2023"), "b.csv")
    tables = [
        {"path": str(project.folder / "events" / name), "day_first": is_day_first}
        for name, is_day_first in (("a.csv", True), ("b.csv", False))
    ]
    times = read_source(project, {"format": "table", "tables": tables})["time"]
    assert times.filter(times.dt.year() == 2023).dt.month().to_list() == [3, 3, 3]


def test_b3_one_typo_moves_no_dates(project):
    firsts = [f"{month:02}/01/{year}" for year in range(1994, 2024) for month in range(1, 13)]
    project.write("events/a.csv", with_times(*firsts, "21/01/2024"))
    _, month_first = advice(lambda: read(project), "day_first")
    result = run_table(project, **month_first)
    assert project.stored_events(result)["time"].dt.month().to_list() == [*range(1, 13)] * 30
    assert project.store.set_aside("p")["line"].to_list() == [362]
    assert "dates with the month first" in str(result)


def test_b3_the_summary_gives_the_order_and_the_mark(project):
    summary = str(run_table(project, lines('1,13/01/2024,K,"4,5"', '1,14/01/2024,K,"4,6"')))
    assert "dates with the day first" in summary
    assert "numbers with a decimal comma" in summary


def test_b3_a_file_in_the_other_order_is_noticed(project):
    days = [date(2024, month, day) for month in range(1, 13) for day in range(1, 29)]
    project.write("events/a.csv", with_times(*(f"{day:%d/%m/%Y}" for day in days)))
    with pytest.raises(DataError, match=r"b\.csv, line 3.*`day_first"):
        read(project, with_times("01/02/2023", "01/22/2023"), "b.csv")


def test_b4_sparks_far_dates(project):
    times = pa.array([datetime(9999, 12, 31, 8)], pa.timestamp("us"))
    path = project.write("events/a.parquet", b"")
    table = pa.table({"subject_id": [1], "time": times, "code": ["K"]})
    pq.write_table(table, path, use_deprecated_int96_timestamps=True, store_schema=False)
    assert read(project)["time"].to_list() == [datetime(9999, 12, 31, 8)]


def test_b4_a_year_of_two_digits_does_not_fit_a_year_of_four(project):
    content = with_times("13/06/2024", "13/06/24")
    events = read(project, content, events={"max_bad_rows": 1}, time_format="%d/%m/%Y")
    assert events["subject_id"].to_list() == [0]
    assert "%y" in project.store.set_aside("p")["reason"][0]
    both = read(project, time_format=["%d/%m/%Y", "%d/%m/%y"])
    assert both["time"].to_list() == [last_moment("2024-06-13")] * 2


def test_b5_a_partial_date_counts_from_its_end(project):
    ends = {"2020-03-05": "2020-03-05", "2020-02": "2020-02-29", "2020": "2020-12-31"}
    ends |= {"UN-MAR-2020": "2020-03-31", "2020---05": "2020-12-31", "05-UNK-2020": "2020-12-31"}
    assert read(project, with_times(*ends))["time"].to_list() == [*map(last_moment, ends.values())]


@pytest.mark.parametrize(("pattern", "cell"), [("%Y", "2020"), ("%Y%m", "202012")])
def test_b5_a_formatted_partial_date_counts_from_its_end_unless_it_is_a_birth(
    project, pattern, cell
):
    events = read(project, lines(f"1,{cell},K,", f"2,{cell},MEDS_BIRTH,"), time_format=pattern)
    start = datetime.strptime(cell, pattern)
    assert events["time"].to_list() == [last_moment("2020-12-31"), start]


def test_b5_an_outcome_in_a_month_is_in_the_future_only_if_all_of_it_is(project):
    outcomes = {1: "2020-03", 2: "2020-05", 3: "2020", 4: "2021-03", 5: "2022-07"}
    rows = [f"{n},2020-03-15 08:00,index" for n in outcomes]
    rows += [f"{n},{time},outcome" for n, time in outcomes.items()]
    labels = labels_of(project, long_table(project, *rows), YEAR | {"follow_up": "2023-01-01"})
    assert labels == {(2, "2020-03-15"): True, (5, "2020-03-15"): False}


@pytest.mark.parametrize("name", ["a.csv", "c.csv"])
def test_b6_a_file_of_midnights_holds_dates_beside_one_of_times(project, name):
    project.write("events/b.csv", lines("2,2024-01-02 00:00,K,", "3,2024-01-02 08:00,K,"))
    result = run_table(project, lines("1,2024-01-01 00:00,K,"), name)
    assert project.stored_events(result)["time"].dt.hour().to_list() == [23, 0, 8]
    assert "read as dates" in str(result)


def test_b6_midnights_are_dates_as_unix_times_and_under_a_format(project):
    end = last_moment("2024-01-01")
    assert read(project, with_times(1704067200), elapsed="s")["time"][0] == end
    assert read(project, with_times("1/1/24 0:00"), time_format="%d/%m/%y %H:%M")["time"][0] == end
    assert read(project, with_times(0, 86400), elapsed="s")["time"].dt.hour().to_list() == [0, 0]


@pytest.mark.parametrize(("marker", "options"), [("NA", {}), ("NULL", {}), ("?", {"missing": "?"})])
def test_b7_a_marker_is_empty_in_every_rule(project, marker, options):
    rows = f"1,{marker},2024-01-13,{marker},{marker}", "2,2024-01-13 08:00,2024-01-13,3,x"
    project.write("events/a.csv", lines(*rows, header="subject_id,stamp,day,month,x"))
    table = {"event": "K", "time": ["stamp", "day"], **options}
    assert read(project, **table)["time"].dt.hour().to_list() == [23, 8]
    assert read(project, **table, where={"x": {"empty": True}})["subject_id"].to_list() == [1]
    events = read(project, **table | {"time": "2024-{month|7}-01"})
    assert events["time"].dt.month().to_list() == [7, 3]


def test_b7_na_is_sodium_as_a_code_a_filter_and_a_key(project):
    names = project.write("names.csv", "code,name\nNA,sodium\nK,potassium\nNULL,a\nNULL,b\n")
    content = lines(f"1,{NOON},NA,140", f"2,{NOON},K,4")
    events = read(
        project, content, where={"code": "NA"}, text="name", join={"path": names, "on": "code"}
    )
    assert events.select("code", "text_value").rows() == [("NA", "sodium")]


def test_b7_an_empty_key_joins_nothing(project):
    stays = project.write("stays.csv", "stay,ward\n7,A\nNA,B\n")
    content = lines(f"1,{NOON},7", f"2,{NOON},NA", header="subject_id,time,stay")
    events = read(project, content, code="{ward|none}", join={"path": stays, "on": "stay"})
    assert events["code"].to_list() == ["A", "none"]


def test_b7_a_joined_table_is_read_by_its_own_keys(project):
    stays = project.write(
        "stays.csv", "stay;left;dose\n7;01/02/2024 08:00;1,025\n8;03/02/2024 08:00;-9\n"
    )
    join = {"path": stays, "on": "stay", "day_first": True, "decimal": ",", "missing": -9}
    content = lines("1,7", "2,8", header="subject_id,stay")
    events = read(project, content, event="K", time="left", value="dose", join=join)
    assert (events["time"].dt.month().to_list(), numbers(events)) == ([2, 2], [1.025, None])


@pytest.mark.parametrize("written", ["Thu 01/02/2024 08:00", "1. 2. 2024 08:00"])
def test_a_joined_tables_order_of_dates_holds_against_the_main_tables(project, written):
    stays = project.write("stays.csv", f"stay;left\n7;{written}\n")
    join = {"path": stays, "on": "stay", "day_first": True}
    content = lines("1,7", header="subject_id,stay")
    events = read(project, content, event="K", time="left", day_first=False, join=join)
    assert events["time"].to_list() == [datetime(2024, 2, 1, 8)]


def test_b7_a_numeric_marker_in_any_spelling(project):
    content = with_values("-1", "-1.0", "-1E+00", "\u22121", "(1)", "9,000", "2.5", "3.5", "9")
    assert numbers(read(project, content, missing=[-1, 9], accounting=True)) == [9000, 2.5, 3.5]


def test_b7_limits_and_attributes_read_numbers_as_values_do(project):
    content = with_values("1,200.5", "950.5")
    assert numbers(read(project, content, where={"numeric_value": {"min": 1000}})) == [1200.5]
    project.write("labels.csv", f"subject_id;prediction_time;score\n0;{NOON};0,25\n1;{NOON};NULL\n")
    result = project.run(table={}, cohort={"attributes": {"score": "score"}}, features={})
    assert cohort_of(project, result)["score"].to_list() == ["0.25", None]


def test_b8_a_subject_named_na(project):
    project.write("events/a.csv", lines(f"NA,{NOON},K,", f"NB,{NOON},K,"))
    [fix] = advice(lambda: read(project), "not_missing")
    assert read(project, **fix)["subject_id"].to_list() == ["NA", "NB"]
    project.write("labels.csv", f"subject_id,prediction_time,split\nNA,{NOON},train\n")
    [fix] = advice(lambda: project.run(table=fix), "not_missing")
    assert project.table(table=fix, cohort=fix)["w/K/all/count"] == [1]


@pytest.mark.parametrize("row", ["1.23457E+11,{},K,", '"1,23457E+11",{},K,', "1,{},4.52016E+13,"])
def test_b8_ids_and_codes_that_excel_rounded(project, row):
    with pytest.raises(DataError, match=r"line 3: its (subject|code) is a long number that was"):
        read(project, lines(f"7,{NOON},K,", row.format(NOON)))
    as_text = read(project, lines(f"123456789012,{NOON},45201612345678,"))
    assert as_text.select("subject_id", "code").rows() == [(123456789012, "45201612345678")]


def test_b8_ids_as_r_and_parquet_write_them(project):
    assert read(project, lines(f"1e+05,{NOON},K,"))["subject_id"].to_list() == [100_000]
    rows = pl.DataFrame({"subject_id": [7.0], "time": NOON, "code": "K"})
    assert read(project, rows, "b.parquet")["subject_id"].to_list() == [7, 100_000]
    with pytest.raises(DataError, match="rounded"):
        read(project, rows.with_columns(subject_id=2.0**60), "b.parquet")


def test_b17_parquet_types(project):
    columns = {
        "subject_id": pa.array([Decimal(7)], pa.decimal256(50, 0)),
        "time": pa.array([datetime(2024, 1, 1, 8)], pa.timestamp("us", "+05:30")),
        "code": pa.array([b"K"]),
        "numeric_value": pa.array([Decimal("1.025")], pa.decimal256(60, 20)),
    }
    path = project.write("events/a.parquet", b"")
    pq.write_table(pa.table(columns), path)
    assert read(project).row(0)[:4] == (7, datetime(2024, 1, 1, 8), "K", pytest.approx(1.025))
    pq.write_table(pa.table(columns | {"code": [["K", "NA"]]}), path)
    with pytest.raises(DataError, match="column 'code' holds list"):
        read(project)


def test_b18_more_spellings_of_times(project):
    spellings = ["20240113083000", "13-JAN-2024 08.30.00", "13-JAN-2024 08.30.00.000000 AM"]
    spellings += ["Sat, 13 January 2024 8h30", "Jan 13 2024  8:30:00:000AM", "2024年1月13日 8:30"]
    events = read(project, with_times(*spellings, "2024-06-12 24:00", "13 June 2024 0:00"))
    assert (
        events["time"].to_list() == [datetime(2024, 1, 13, 8, 30)] * 6 + [datetime(2024, 6, 13)] * 2
    )


def test_b18_negative_numbers_of_accountants(project):
    project.write("events/a.csv", with_values("(2.25)", "1,200.50-", "\uff13.5"))
    negative, text = advice(lambda: read(project), "accounting")
    assert numbers(read(project, **negative)) == [-2.25, -1200.5, 3.5]
    assert read(project, **text)["text_value"][0] == "(2.25)"


def test_b19_the_nearest_column_is_named_whatever_the_header_looks_like(project):
    content = "eid,53-0.0,4080-0.0\n1,2024-01-01,120\n"
    table = {"subject": "eid", "time": "53-0.0", "event": "SBP"}
    with pytest.raises(DataError, match=r"Did you mean '4080-0\.0'"):
        read(project, content, **table, value="4080-0.1")
    with pytest.raises(DataError, match=r"Did you mean 'eid'") as caught:
        read(project, **table | {"subject": "eidd"})
    assert "no header" not in str(caught.value)
    assert numbers(read(project, **table, value="4080-0.0")) == [120]


@pytest.mark.parametrize("options", [{}, {"elapsed": "h"}, {"elapsed": "d"}, {"elapsed": "hh:mm"}])
def test_b19_a_time_of_zero(project, options):
    events = read(project, "subject_id,age\n1,70\n", columns="age", time=0, **options)
    assert events["time"].to_list() == [datetime(1970, 1, 1)]


@pytest.mark.parametrize("template", ["{HR}/{SBP}", "{HR} * 0.5", "({HR} - {SBP}) / 3"])
def test_b19_a_value_is_no_formula(project, template):
    project.write("events/a.csv", f"subject_id,time,HR,SBP\n1,{NOON},120,80\n")
    with pytest.raises(SpecError, match=r"compute nothing.*`columns`.*`text`"):
        read(project, event="ratio", value=template)
    assert numbers(read(project, columns=["HR", "SBP"])) == [120, 80]
    assert "120" in read(project, event="ratio", text=template)["text_value"][0]


def test_excels_serial_dates_as_the_message_advises(project):
    project.write("events/a.csv", with_times("45304.5"))
    [unit], [origin] = (advice(lambda: read(project), key) for key in ("elapsed", "origin"))
    events = read(project, **unit, origin=str(origin["origin"]))
    assert events["time"].to_list() == [datetime(2024, 1, 13, 12)]


@pytest.mark.parametrize(("event_id", "label_id"), [("7", "7.0"), ("7.0", "7")])
def test_ids_as_pandas_writes_them(project, event_id, label_id):
    project.write("events/a.csv", lines(f"{event_id},{NOON},K,"))
    project.write("labels.csv", f"subject_id,prediction_time,split\n{label_id},{NOON},train\n")
    table = project.table(table={})
    assert (table["subject_id"], table["w/K/all/count"]) == ([7], [1])


def test_ids_that_the_first_release_stored_with_a_point_are_found():
    asked = pl.DataFrame({"subject_id": [7, 8]})
    assert matched_ids(asked, pl.Series(["7.0", "8"])).to_list() == ["7.0", "8"]


def test_an_accent_has_one_spelling(project):
    rows = pl.DataFrame({"subject_id": [3], "time": NOON, "code": "e\u0301"})
    project.write("events/b.parquet", rows)
    events = read(project, lines(f"1,{NOON},é,", f"2,{NOON},e\u0301,"))
    assert events["code"].to_list() == ["é"] * 3


def test_a_rare_number_in_brackets_is_a_remark(project):
    assert read(project, with_values("(4)", *["5"] * 1000))["text_value"][0] == "(4)"


def test_a_bound_in_a_remark_is_not_multiplied(project):
    rows = f"1;{NOON};SG;;>1.050", f"2;{NOON};K;;<0.5", f"3;{NOON};K;4,5;>4,5", f"4;{NOON};K;4,6;>9"
    events = read(project, lines(*rows, header=HEADER.replace(",", ";") + ";note"), bound="note")
    assert events["text_value"].to_list() == [">1.050", "<0.5", ">4.5", None]
