"""Tables as hospitals hold them."""

import io
import zipfile
from datetime import date, datetime

import polars as pl
import pytest
import xlsxwriter

from ehrscale.core.errors import DataError, SpecError
from ehrscale.sources.readers import listing
from tests.support import day, windowed

NOON = datetime(2024, 1, 13, 12)
END_OF_DAY = datetime(2024, 1, 13, 23, 59, 59, 999999)


def run(project, content, name="a.csv", events=None, **table):
    project.write(f"events/{name}", content)
    return project.run(table=table, events=events)


def ingest(project, content, *columns, **table):
    events = project.stored_events(run(project, content, **table))
    return events.select(columns or ["code", "numeric_value", "text_value"]).rows()


def assert_accounted_for(result):
    events = result.summary()["events"]
    fates = events["stored"] + events["set_aside"] + sum(events["left_out"].values())
    assert events["source_rows"] + events["extra_events"] == fates
    return events


WIDE = f"subject_id,time,HR,Smoker,note\n1,{NOON},80,TRUE,\n2,{NOON},-1,,NA\n3,{NOON},0,,NEG\n"
WIDE_EVENTS = [("HR", 80, None), ("Smoker", None, "true"), ("HR", 0, None), ("note", None, "NEG")]


def test_each_column_of_a_wide_table_is_a_code(project):
    assert ingest(project, WIDE, columns="*", missing=-1) == WIDE_EVENTS
    events = assert_accounted_for(run(project, WIDE, columns="*", missing=-1))
    assert (events["source_rows"], events["left_out"]) == (3, {"no event in it": 1})


def test_a_typed_wide_table_gives_the_same(project):
    rows = pl.read_csv(WIDE.encode(), try_parse_dates=True).cast({"HR": pl.Float64})
    assert ingest(project, rows, name="a.parquet", columns="*", missing=-1) == WIDE_EVENTS


def test_a_named_column_gives_its_code_however_the_header_is_spelt(project):
    content = WIDE.replace("HR", " hr ").replace(",", ";").replace("80", "80,5")
    assert ingest(project, content, columns="HR", code="V//{column}")[0] == ("V//HR", 80.5, None)


def test_codes_spread_over_columns(project):
    content = f"subject_id,time,dx1,dx2\n1,{NOON},250.00,I10\n2,{NOON},,007\n"
    events = ingest(project, content, columns="dx*", code="DX//{cell}")
    assert events == [(f"DX//{code}", None, None) for code in ("250.00", "I10", "007")]


def test_several_codes_in_a_cell(project):
    content = f'subject_id,time,icd\n1,{NOON},"414.00, I25.10,"\n2,{NOON},\n3,never,"A, B"\n'
    options = {"code": "DX//{icd}", "split": {"icd": ","}, "events": {"max_bad_rows": 1}}
    assert ingest(project, content, "code", **options) == [("DX//414.00",), ("DX//I25.10",)]
    assert assert_accounted_for(run(project, content, **options))["set_aside"] == 1
    assert project.store.set_aside("p")["code"].to_list() == ["DX//A\nDX//B"]


def test_codes_and_times_built_from_several_columns(project):
    content = "id,day,clock,a,b\n1,2024-01-13,12:00,x,y\n2,2024-01-13,,x,\n"
    options = {"subject": "id", "time": ["{day} {clock}", "day"]}
    events = ingest(project, content, "time", "code", **options, code="{a}//{b|UNK}")
    assert events == [(NOON, "x//y"), (END_OF_DAY, "x//UNK")]
    with pytest.raises(DataError, match="line 3: its code is empty"):
        ingest(project, content, **options, code=["a", "b"])


def test_recoded_bounded_and_implausible_values(project):
    rows = [("age", "> 89"), ("CRP", "<0.5"), ("pH", "735"), ("pH", "7.35"), ("pH", "-999.0")]
    content = "subject_id,time,code,numeric_value\n" + "".join(
        f"{i},{NOON},{code},{value}\n" for i, (code, value) in enumerate(rows)
    )
    options = {"recode": {"numeric_value": {"> 89": 90}}, "bounded": True, "missing": -999}
    options["ranges"] = {"pH": [6.5, 7.35]}
    assert ingest(project, content, **options) == [
        ("age", 90, None),
        ("CRP", 0.5, "<0.5"),
        ("pH", pytest.approx(7.35), None),
    ]
    left_out = assert_accounted_for(run(project, content, **options))["left_out"]
    assert left_out == {"missing marker": 1, "outside its plausible range": 1}


@pytest.mark.parametrize(
    ("condition", "kept"),
    [
        ("FINAL", [1, 2]),
        ({"none_of": ["fin*"]}, [3, 4]),
        ({"empty": True}, [4]),
        ({"min": 2, "max": 3}, [3]),
    ],
)
def test_row_filters(project, condition, kept):
    rows = enumerate(["final", "Final", "2.0", ""], 1)
    content = "subject_id,time,code,status\n" + "".join(f"{i},{NOON},A,{s}\n" for i, s in rows)
    assert ingest(project, content, "subject_id", where={"status": condition}) == [
        (i,) for i in kept
    ]


@pytest.fixture
def stays(project):
    content = "hadm,subject_id,in,out\n10,1,2024-03-01 06:00,2024-03-05 12:00\n"
    return {"path": project.write("stays.csv", content), "on": {"stay": "hadm"}}


def test_nothing_is_seen_before_it_could_be_known(project, stays):
    project.write("ops.csv", "stay,date,op\n10,2024-03-02,op\n")
    project.write("dx.csv", "stay,icd\n10.0,dx\n")
    tables = [
        {"path": project.folder / "ops.csv", "time": "date", "code": "op", "join": stays},
        {"path": project.folder / "dx.csv", "time": "out", "code": "icd", "join": stays},
    ]
    project.labels(*[(1, datetime(2024, 3, *at)) for at in ((2, 8), (3,), (6,))])
    table = project.table(table={}, events={"tables": tables})
    assert (table["w/op/all/count"], table["w/dx/all/count"]) == ([0, 1, 1], [0, 0, 1])


def test_a_change_to_a_joined_table_is_noticed(project, stays):
    options = {"time": "out", "join": stays}
    assert ingest(project, "stay,code\n10,A\n", "time", **options)[0][0].day == 5
    stays["path"].write_text(stays["path"].read_text().replace("03-05", "03-09"))
    assert project.stored_events(project.run(table=options))["time"][0].day == 9


def test_a_join_neither_loses_nor_multiplies_rows(project, stays):
    content, options = "stay,code\n10,A\n11,B\n", {"time": "out", "join": stays}
    with pytest.raises(DataError, match="line 3: it has no match in the joined table"):
        run(project, content, **options)
    result = run(project, content, time="out", join=stays | {"only_matched": True})
    assert result.summary()["events"]["left_out"] == {"no match in stays.csv": 1}
    stays["path"].write_text(stays["path"].read_text() + "10,1,2024-03-01,2024-03-04 12:00\n")
    with pytest.raises(DataError, match="a join is ambiguous"):
        run(project, content, **options)


@pytest.mark.parametrize("together", [2, 500])
def test_the_subject_from_the_files_name(project, monkeypatch, together):
    monkeypatch.setattr(listing, "_FILES_PER_GROUP", together)
    for number in range(1, 6):
        project.write(f"events/ward/p{number:03}.psv", "HR|ICULOS\n80|1\nNaN|2.5\n")
    options = {"time": "ICULOS", "elapsed": "h", "columns": "*"}
    events = project.stored_events(project.run(table=options | {"subject": "{file}"}))
    assert events.select("subject_id", "time").row(0) == ("p001", datetime(1970, 1, 1, 1))
    numbered = options | {"subject": "n", "from_path": r"p0*(?P<n>\d+)\.psv"}
    assert project.stored_events(project.run(table=numbered))["subject_id"].to_list() == [
        1,
        2,
        3,
        4,
        5,
    ]


@pytest.mark.parametrize(
    ("cell", "options", "time"),
    [
        ("-90", {"elapsed": "min", "origin": "start"}, datetime(2024, 1, 13, 10, 30)),
        ("36:00", {"elapsed": "hh:mm", "origin": "2024-01-12"}, NOON),
        ("1705147200", {"elapsed": "s"}, NOON),
        ("45304", {"elapsed": "d", "origin": "1899-12-30"}, END_OF_DAY),
        ("13/01/24", {"time_format": "%d/%m/%y"}, END_OF_DAY),
        ("2024-01-12 12:00", {"shift": "1d"}, NOON),
    ],
)
def test_other_ways_to_write_a_time(project, cell, options, time):
    content = f"subject_id,time,code,start\n1,{cell},A,{NOON}\n"
    assert ingest(project, content, "time", **options) == [(time,)]


def workbook(*names):
    content = io.BytesIO()
    with xlsxwriter.Workbook(content, {"default_date_format": "dd/mm/yyyy hh:mm"}) as book:
        for name in names:
            sheet = book.add_worksheet(name)
            sheet.write(1, 0, "Lab extract")
            sheet.write_row(3, 0, ["Subject ID", "Time", "Code", "Numeric Value"])
            sheet.write_row(4, 0, [1, NOON, 50912, 1.25])
            sheet.write_row(6, 0, [2, date(2024, 1, 13), name, "NEG"])
            sheet.write_row(7, 0, [3, "never", name, 1])
    return content.getvalue()


def test_a_workbook(project):
    options = {"name": "a.xlsx", "events": {"max_bad_rows": 1}}
    events = ingest(project, workbook("K"), "subject_id", "code", "numeric_value", **options)
    assert events == [(1, "50912", 1.25), (2, "K", None)]
    assert project.store.set_aside("p")["line"].to_list() == [8]
    with pytest.raises(DataError, match=r"has the sheets K, Na. Name one"):
        run(project, workbook("K", "Na"), **options)
    assert ingest(project, workbook("K", "Na"), "time", "code", sheet="Na", **options)[1][1] == "Na"
    with pytest.raises(DataError, match="as a workbook"):
        run(project, b"PK", **options)


def test_tables_in_an_archive(project):
    with zipfile.ZipFile(project.folder / "x.zip", "w") as archive:
        archive.writestr("in/a.csv", f"subject_id,time,code\n1,{NOON},A\n")
        archive.writestr("__MACOSX/in/._a.csv", "debris")
    for path in ("x.zip", "x.zip/in/a.csv"):
        result = project.run(table={"path": project.folder / path})
        assert result.summary()["events"]["stored"] == 1


def test_codes_keep_their_descriptions_under_any_unit(project):
    names = {"path": project.write("names.csv", "item,label\n1,Sodium\n"), "code": "LAB//{item}"}
    result = run(
        project,
        f"subject_id,time,item,numeric_value,uom\n1,{NOON},1,140,mmol/L\n2,{NOON},1,NEG,\n",
        code="LAB//{item}",
        unit="uom",
        events={"dictionaries": [names | {"description": "label"}]},
    )
    shown = ["code", "description", "prevalence", "max", "texts", "unit"]
    assert result.events.profile().select(shown).rows() == [
        ("LAB//1", "Sodium", 0.5, None, 1, None),
        ("LAB//1//mmol/L", "Sodium", 0.5, 140, 0, "mmol/L"),
    ]


def test_fresh_events_are_read_by_the_tables_own_map(project):
    project.labels((1, day(20)))
    result = run(project, WIDE, columns="*")
    fresh = result.features.compute([{"time": NOON, "HR": 99, "Smoker": True}], day(20))
    assert fresh.select("w/HR/all/count", "w/Smoker//true/all/count").row(0) == (1, 1)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"code": "LAB//{item"}, "stray brace"),
        ({"event": "A", "code": "b"}, "one code"),
        ({"origin": "start"}, "needs `elapsed`"),
        ({"from_path": "p(\\d+)"}, "name at least one group"),
        ({"ranges": {"A": [2, 1]}}, "lower end first"),
    ],
)
def test_a_wrong_map_is_named(project, table, message):
    with pytest.raises(SpecError, match=message):
        project.run(table=table)


@pytest.mark.slow
def test_a_very_wide_table_fits_and_an_endless_line_does_not(project):
    names = [f"gene_{number}" for number in range(3000)]
    content = f"subject_id,time,{','.join(names)}\n1,{NOON},{','.join('1' * 3000)}\n"
    assert len(ingest(project, content, columns="*")) == 3000
    with pytest.raises(DataError, match="first line of over 1 MiB"):
        run(project, "x" * (1 << 21), columns="*")
    with pytest.raises(DataError, match="a row of over 4 MiB"):
        run(project, f"subject_id,time,code\n1,{NOON},{'x' * (10 << 20)}\n")


def test_a_block_past_the_limit_on_columns_is_refused(project):
    project.events(*[(1, day(1), f"C{i}", 1) for i in range(800)])
    project.labels((1, day(2)))
    every = "count present sum sum_squares mean std min max median first last slope recency"
    with pytest.raises(SpecError, match="the limit is 20,000,000"):
        project.run(windowed(None, every.split(), lookback="2000d", step="1d"))


def test_one_patient_does_not_become_two(project):
    ids = {"a.csv": "7", "b.csv": "007"}
    tables = [
        {"path": project.write(n, f"subject_id,time,code\n{i},{NOON},{n}\n")}
        for n, i in ids.items()
    ]
    with pytest.raises(DataError, match="differ only by leading zeros"):
        project.run(table={}, events={"tables": tables})


def test_a_padded_table_with_typed_dates_and_clocks(project):
    rows = {"subject_id": ["1 "], "day": datetime(2024, 1, 13), "clock": NOON.time(), "code": "A  "}
    options = {"name": "a.parquet", "time": "{day} {clock|}", "unit": "unit"}
    events = ingest(
        project, pl.DataFrame(rows | {"unit": " "}), "subject_id", "time", "code", **options
    )
    assert events == [(1, NOON, "A")]


def test_files_that_spell_a_header_differently_share_its_code(project):
    project.write("events/b.csv", f"subject_id,time,hr\n2,{NOON},1\n")
    assert (
        ingest(project, f"subject_id,time,HR\n1,{NOON},1\n", "code", columns="*") == [("HR",)] * 2
    )


def test_a_range_for_no_code_is_refused(project):
    with pytest.raises(SpecError, match="Did you mean 'HR'"):
        run(project, WIDE, columns="*", ranges={"hr": [0, 300]})


def test_a_title_is_not_quoted_for_a_header(project):
    with pytest.raises(DataError, match="Its columns are: a, b, c"):
        run(project, "Patient: Ann Other, MRN 4455667, ward 3\na,b,c\n1,2,3\n")
